"""Analyses for publication. Every call builds its design anew."""

import numpy as np
from tasks import Side, Task, first_row, in_r

import jaxsurvey as js
from cases.surveys import R_DESIGN, design, in_svy, plain

SIZES = 3000, 10**5, 10**6
FOLLOW_UP = {"time": "time", "event": "event"}
STANDARD = {0: 0.4, 1: 0.3, 2: 0.2, 3: 0.1}
R_TIMEOUT = 20  # seconds


def generate_sample(rows):
    frame, random = plain(rows, a=5, b=4, g=2), np.random.default_rng(4)
    x = (frame.y - 10) / 3 + random.normal(size=rows)
    onset = random.exponential(1000 * np.exp(-0.3 * x - 0.2 * frame.g))
    censoring = random.uniform(100, 1500, rows)
    return frame.assign(
        x=x,
        ill=1.0 * (random.logistic(size=rows) < x / 2 + frame.a / 5 - 1),
        income=np.exp(8 + frame.y / 6),
        time=np.minimum(onset, censoring),
        event=1.0 * (onset < censoring),
    )


def define_task(name, analysis, r_code=None, svy_analysis=None, r_sizes=2, **options):
    """Define a task, whose target is 2 times svy's speed, or else 10 times R's."""
    peers = {}
    if svy_analysis:
        peers["svy"] = in_svy(svy_analysis)
    if r_code:
        limit = f"setTimeLimit(cpu = {R_TIMEOUT}, transient = TRUE);"
        peers["survey"] = in_r(limit + R_DESIGN + r_code, sizes=r_sizes)
    ours = {"pandas": Side(lambda frame: analysis(design(frame)))}
    target = 2 if svy_analysis else 10
    return Task(name, generate_sample, SIZES, ours, peers, target=target, **options)


def get_first_estimate(result):
    return result.estimates[0].est, result.estimates[0].se


def get_difference(result):
    return result.diff[0].diff, result.diff[0].se


def tabulate(sample):
    table = js.tabulate(sample, "a", "b")
    return *first_row(table), table.statistic


def tabulate_with_svy(sample):
    table = sample.categorical.tabulate("a", "b")
    return *get_first_estimate(table), table.stats.f.value


def fit_logistic(sample, terms="x + C(a)"):
    return js.glm(sample, f"ill ~ {terms}", family="binomial")


def estimate_margins_with_svy(sample):
    import svy

    fit = sample.glm.fit("ill", x=["x", svy.Cat("a")], family="binomial")
    return fit.margins(at={"a": list(range(5))}).margin


def pool_means(sample):
    designs = (sample.assign(score=f"y + {k} * x / 10") for k in range(5))
    return first_row(js.pool_imputations([js.mean(d, "score") for d in designs]))


def compute_logistic_loglik(parameters, y, x):
    from jax.nn import softplus

    eta = parameters[0] + parameters[1] * x
    return y * eta - softplus(eta)


def compute_normal_loglik(y, eta):
    return -((y - eta) ** 2) / 2


def average_predictions(sample):
    fit = js.maximize(
        lambda b, y, x: compute_normal_loglik(y, b[0] + b[1] * x),
        [0, 0],
        sample,
        columns=["y", "x"],
    )
    return first_row(fit.estimate_mean(lambda b, x: b[0] + b[1] * x, columns=["x"]))


def total_two_samples(sample):
    return first_row(js.total(js.stack_designs(first=sample, second=sample), "y"))


def sample_posterior(frame):
    arguments = compute_logistic_loglik, [0, 0], design(frame)
    return first_row(js.sample_posterior(*arguments, columns=["ill", "x"]))


TASKS = [
    define_task(
        "Cross-tabulation, 5 x 4, with its test",
        tabulate,
        "c(first_row(svymean(~interaction(a, b), design)),"
        "svychisq(~a + b, design)$statistic)",
        tabulate_with_svy,
    ),
    define_task(
        "Summary table, 3 variables by group",
        lambda d: first_row(js.summarize_variables(d, ["y", "x", "income"], by="g")),
        "svymean(~y + x + income, design); svyttest(y ~ g, design);"
        "svyttest(x ~ g, design); svyttest(income ~ g, design);"
        "means <- svyby(~y + x + income, ~g, design, svymean);"
        "c(coef(means)[1], SE(means)[1, 1])",
    ),
    define_task(
        "t test",
        lambda d: first_row(js.compare_means(d, "y", by="g")),
        "test <- svyttest(y ~ g, design); test$estimate * c(1, 1 / test$statistic)",
        lambda s: get_difference(s.categorical.ttest("y", group="g")),
    ),
    define_task(
        "Rank test",
        lambda d: first_row(js.compare_ranks(d, "y", by="g")),
        "test <- svyranktest(y ~ g, design); test$estimate * c(1, 1 / test$statistic)",
        lambda s: get_difference(
            s.categorical.ranktest("y", group="g", score="kruskal-wallis")
        ),
    ),
    define_task(
        "Standardised means",
        lambda d: first_row(
            js.standardize_mean(d, "y", over="b", standard=STANDARD, by="g")
        ),
        "first_row(svyby(~y, ~g, svystandardize(design, ~b, ~g, 4:1 / 10), svymean))",
        lambda s: get_first_estimate(
            s.weighting.standardize("b", shares=STANDARD, by="g").estimation.mean(
                "y", by="g"
            )
        ),
    ),
    define_task(
        "Covariance",
        lambda d: js.estimate_covariance(d, ["x", "y"]).to_frame().to_numpy()[1, :2],
        "v <- svyvar(~x + y, design); c(v[1, 2], sqrt(vcov(v)[2, 2]))",
        lambda s: get_first_estimate(s.estimation.cov(("x", "y"))),
    ),
    define_task(
        "Correlation",
        lambda d: first_row(js.estimate_correlation(d, "x", "y")),
        svy_analysis=lambda s: get_first_estimate(s.estimation.corr(("x", "y"))),
    ),
    define_task(
        "Logit and 5 predictive margins",
        lambda d: fit_logistic(d).estimate_margins("a").estimate,
        "coef(svypredmeans(svyglm(ill ~ x, design, family = quasibinomial),"
        "~factor(a)))[as.character(0:4)]",
        estimate_margins_with_svy,
    ),
    define_task(
        "Two logits and their likelihood-ratio test",
        lambda d: js.compare_models(fit_logistic(d), fit_logistic(d, "x")).statistic,
        "regTermTest(svyglm(ill ~ x + factor(a), design, family = quasibinomial),"
        "~factor(a), method = 'LRT')$chisq",
    ),
    define_task(
        "Mean of 5 imputations",
        pool_means,
        "first_row(mitools::MIcombine(lapply(0:4, function(k)"
        "svymean(~score, update(design, score = y + k * x / 10)))))",
    ),
    define_task("Gini coefficient", lambda d: first_row(js.estimate_gini(d, "income"))),
    define_task(
        "Poverty rate", lambda d: first_row(js.estimate_poverty_rate(d, "income"))
    ),
    # R's survival errors take quadratic time or memory, so it runs the first size only.
    define_task(
        "Cox regression",
        lambda d: first_row(js.survival.fit_cox(d, "x + g + y", **FOLLOW_UP)),
        "first_row(svycoxph(Surv(time, event) ~ x + g + y, design))",
        r_sizes=1,
        tolerance=1e-4,
    ),
    define_task(
        "Kaplan-Meier, with errors at 3 times (R: without)",
        lambda d: (
            js.survival.estimate_survival(d, **FOLLOW_UP, at=[100, 400, 900]).estimate
        ),
        "km <- svykm(Surv(time, event) ~ 1, design);"
        "km$surv[findInterval(c(100, 400, 900), km$time)]",
    ),
    define_task(
        "Log-rank test",
        lambda d: js.survival.compare_survival(d, **FOLLOW_UP, by="g").statistic,
        "svylogrank(Surv(time, event) ~ g, design, method = 'large')[[2]][1]",
        r_sizes=1,
        tolerance=1e-4,
    ),
    define_task(
        "Regression with a user's density",
        lambda d: first_row(
            js.glm(d, "y ~ x", family=js.Density(compute_normal_loglik))
        ),
        "first_row(svyglm(y ~ x, design))",
    ),
    define_task(
        "A user's likelihood, and the mean of its predictions", average_predictions
    ),
    define_task("Total of two stacked samples", total_two_samples),
    Task(
        "Posterior of a user's likelihood, 4,000 draws",
        generate_sample,
        (1000, 10_000),
        {"pandas": Side(sample_posterior)},
        is_sampler=True,
    ),
]
