"""Settings for a publication's analyses, and for uses of a user's likelihood."""

from functools import cache, lru_cache, partial

import jax.numpy as jnp
import numpy as np
import pandas as pd
from harness import SEED, Intervals, Looped, Random
from scipy import special, stats

import jaxsurvey as js

STRATUM_COUNT, CLUSTER_SIZE, OLDER_COUNT = 30, 40, 15
CLUSTER_COUNTS = np.linspace(100, 300, STRATUM_COUNT).astype(int)
SAMPLE_SIZES = 10, 6  # older and younger people in a sampled cluster
STANDARD = {0: 55, 1: 45}
FOLLOW_UP = {"time": "time", "event": "event"}
TIMES = [3, 12, 30]


@cache
def generate_population() -> pd.DataFrame:
    """Generate outcomes that do not depend on `arm`, `site` or `noise`."""
    random, cluster_count = np.random.default_rng(SEED), CLUSTER_COUNTS.sum()
    cluster = np.arange(cluster_count).repeat(CLUSTER_SIZE)
    stratum = np.arange(STRATUM_COUNT).repeat(CLUSTER_COUNTS)[cluster]
    row_count = len(cluster)

    def draw_normal(correlation=0.1):
        effect = random.normal(0, correlation**0.5, cluster_count)[cluster]
        return effect + random.normal(0, (1 - correlation) ** 0.5, row_count)

    older = 1 * (np.arange(row_count) % CLUSTER_SIZE < OLDER_COUNT)
    x, sex = draw_normal(), random.integers(2, size=row_count)
    eta = 0.5 * x + 0.4 * older + 0.3 * sex
    onset = np.ceil(-30 * special.log_ndtr(draw_normal()) / np.exp(eta))
    censoring = random.integers(6, 49, row_count)
    probability = np.where(
        older,
        SAMPLE_SIZES[0] / OLDER_COUNT,
        SAMPLE_SIZES[1] / (CLUSTER_SIZE - OLDER_COUNT),
    )
    return pd.DataFrame(
        {
            "stratum": stratum,
            "cluster": cluster,
            "weight": CLUSTER_COUNTS[stratum] / 2 / probability,
            "older": older,
            "sex": sex,
            "x": x,
            "noise": draw_normal(),
            "arm": 1 * (draw_normal(0.3) > 0.25),
            "site": np.digitize(draw_normal(0.3), [-0.7, 0, 0.8]),
            "y": 5 + eta + draw_normal(),
            "ill": 1 * (special.logit(special.ndtr(draw_normal())) < eta - 1.5),
            "income": np.exp(9 + 0.3 * eta + 0.5 * draw_normal()),
            "time": np.minimum(onset, censoring),
            "event": 1 * (onset <= censoring),
            "entry": random.integers(-10, 5, row_count).clip(0),
        }
    )


def draw_design(random: Random) -> js.Design:
    offsets = np.cumsum(CLUSTER_COUNTS) - CLUSTER_COUNTS
    clusters = offsets[:, None] + [
        random.choice(count, 2, replace=False) for count in CLUSTER_COUNTS
    ]
    keys = random.random((2 * STRATUM_COUNT, CLUSTER_SIZE))
    members = np.hstack(
        [
            keys[:, :OLDER_COUNT].argsort(1)[:, : SAMPLE_SIZES[0]],
            keys[:, OLDER_COUNT:].argsort(1)[:, : SAMPLE_SIZES[1]] + OLDER_COUNT,
        ]
    )
    rows = (CLUSTER_SIZE * clusters.reshape(-1, 1) + members).ravel()
    sample = generate_population().take(rows)
    return js.Design(sample, weights="weight", strata="stratum", clusters="cluster")


@cache
def compute_census_values(analysis) -> np.ndarray:
    """Apply `analysis` to the whole population, which defines its target."""
    return analysis(js.Design(generate_population())).estimate.to_numpy()


def encode_test_decision(run_test) -> pd.DataFrame:
    """Encode a test as an interval that covers 0 unless the test rejects at 5%."""
    pvalue = run_test().pvalue
    limit = np.nan if np.isnan(pvalue) else float(pvalue < 0.05)
    return pd.DataFrame({"lower": [limit], "upper": [limit]})


def generate_rows(design, analyses, tests) -> Intervals:
    for name, analysis in analyses.items():
        yield name, partial(analysis, design), compute_census_values(analysis)
    for name, test in tests.items():
        decide = partial(encode_test_decision, partial(test, design))
        yield f"{name}: true null not rejected", decide, 0.0


@lru_cache(1)
def tabulate_cells(design):
    return js.tabulate(design, "site", "ill")


DESCRIPTIONS = {
    "`tabulate`, row shares": lambda d: js.tabulate(d, "site", "ill", shares="row"),
    "`tabulate`, cell shares": tabulate_cells,
    "`summarize_variables`": lambda d: js.summarize_variables(
        d, ["y", "ill"], by="arm"
    ),
    "`compare_means`": lambda d: js.compare_means(d, "y", by="sex"),
    "`compare_ranks`": lambda d: js.compare_ranks(d, "income", by="sex"),
    "`standardize_mean`": lambda d: js.standardize_mean(
        d, "ill", over="older", standard=STANDARD, by="sex"
    ),
    "`estimate_covariance`": lambda d: js.estimate_covariance(d, ["x", "y"]),
    "`estimate_correlation`": lambda d: js.estimate_correlation(d, "x", "y"),
    "`estimate_gini`": lambda d: js.estimate_gini(d, "income"),
    "`estimate_poverty_rate`": lambda d: js.estimate_poverty_rate(d, "income"),
    "`estimate_poverty_rate` by domain": lambda d: js.estimate_poverty_rate(
        d, "income", by="sex"
    ),
}
DESCRIPTIVE_TESTS = {
    "`tabulate`, 4 x 2": tabulate_cells,
    "`compare_means`, 2 groups": lambda d: js.compare_means(d, "y", by="arm"),
    "`compare_means`, 4 groups": lambda d: js.compare_means(d, "y", by="site"),
    "`compare_ranks`, 2 groups": lambda d: js.compare_ranks(d, "income", by="arm"),
    "`compare_ranks`, 4 groups": lambda d: js.compare_ranks(d, "income", by="site"),
}


def draw_descriptions(random: Random) -> Intervals:
    """From 240,000 people, 2 clusters in each of 30 strata, and 16 people in each
    cluster, with the older oversampled. Weights vary eightfold. Intraclass
    correlations are 0.1 for outcomes and 0.3 for groups; income is lognormal. A
    target is the same analysis of the whole population. A test's row gives one minus
    its size at the 5% level."""
    return generate_rows(draw_design(random), DESCRIPTIONS, DESCRIPTIVE_TESTS)


@lru_cache(3)
def fit_logistic(design, terms=""):
    return js.glm(design, f"ill ~ x + older + sex {terms}", family="binomial")


@lru_cache(1)
def estimate_margins(design):
    return fit_logistic(design).estimate_margins("sex")


def compare_logistic(terms, design):
    return js.compare_models(fit_logistic(design, terms), fit_logistic(design))


MODELS = {
    "`exponentiate`, odds ratios": lambda d: fit_logistic(d).exponentiate(),
    "`glm`, log-binomial": lambda d: js.glm(
        d, "ill ~ older + sex", family="binomial", link="log"
    ).exponentiate(),
    "`estimate_margins`": estimate_margins,
    "`estimate_margins`, difference": lambda d: estimate_margins(
        d
    ).compute_differences(),
    "`estimate_margins`, ratio": lambda d: estimate_margins(d).compute_ratios(),
}
MODEL_TESTS = {
    "`compare_models`, 1 term": partial(compare_logistic, "+ noise"),
    "`compare_models`, 4 terms": partial(compare_logistic, "+ noise + C(site)"),
}


def draw_models(random: Random) -> Intervals:
    """As `descriptions`, for a binary outcome with a prevalence of 0.25."""
    return generate_rows(draw_design(random), MODELS, MODEL_TESTS)


SURVIVAL = {
    "`fit_cox`, Efron": lambda d: js.survival.fit_cox(d, "x + sex", **FOLLOW_UP),
    "`fit_cox`, Breslow, strata, delayed entry": lambda d: js.survival.fit_cox(
        d.subset("entry < time"),
        "x + sex",
        **FOLLOW_UP,
        ties="breslow",
        strata="older",
        entry="entry",
    ),
    "`estimate_survival`": lambda d: js.survival.estimate_survival(
        d, **FOLLOW_UP, at=TIMES, by="sex"
    ),
}
SURVIVAL_TESTS = {
    f"`compare_survival`, {count} groups": partial(
        js.survival.compare_survival, **FOLLOW_UP, by=name
    )
    for name, count in (("arm", 2), ("site", 4))
}


def draw_survival(random: Random) -> Intervals:
    """As `descriptions`. Times are whole months, so most are tied, and about 35% of
    them are censored."""
    return generate_rows(draw_design(random), SURVIVAL, SURVIVAL_TESTS)


def draw_imputations(random: Random) -> Intervals:
    """As `descriptions`, but with independent normal errors, and 30% of the outcome
    missing at random given x. It is imputed 5 times from its posterior predictive
    distribution."""
    design = draw_design(random)
    frame = design.table.frame
    x = np.column_stack([np.ones(len(frame)), frame["x"]])
    y = x @ [1, 0.5] + random.normal(size=len(x))
    is_observed = random.logistic(size=len(x)) < 1 + 0.7 * x[:, 1]
    inverse_gram = np.linalg.inv(x[is_observed].T @ x[is_observed])
    coefficients = inverse_gram @ x[is_observed].T @ y[is_observed]
    residuals = (y - x @ coefficients)[is_observed]
    designs = []
    for _ in range(5):
        variance = residuals @ residuals / random.chisquare(len(residuals) - 2)
        drawn = random.multivariate_normal(coefficients, variance * inverse_gram)
        imputed = stats.norm.rvs(x @ drawn, variance**0.5, random_state=random)
        designs.append(design.assign(score=np.where(is_observed, y, imputed)))
    yield (
        "`pool_imputations`",
        lambda: js.pool_imputations([js.glm(d, "score ~ x") for d in designs]),
        {"Intercept": 1.0, "x": 0.5},
    )


def draw_case_cohort(random: Random) -> Intervals:
    """A cohort of 1,500 with proportional hazards and 10% events. The covariate is
    measured on every case, and on a random subcohort of 15%."""
    x = random.normal(size=1500)
    onset = random.exponential(11 * np.exp(-0.5 * x))
    censoring = 2 * random.random(1500)
    is_selected = (onset < censoring) | (random.random(len(x)) < 0.15)
    cohort = {
        "x": np.where(is_selected, x, np.nan),
        "time": np.minimum(onset, censoring),
        "event": 1 * (onset < censoring),
    }
    design = js.twophase.Design(cohort, outcome="event", selected=is_selected)
    yield "`fit_cox`", partial(js.survival.fit_cox, design, "x", **FOLLOW_UP), 0.5


def compute_logistic_loglik(parameters, y, x):
    eta = parameters[0] + parameters[1] * x
    return y * eta - jnp.logaddexp(0, eta)


def predict_probability(parameters, x):
    return 1 / (1 + jnp.exp(-parameters[0] - parameters[1] * x))


def compute_student_loglik(y, eta, log_scale):
    return -2.5 * jnp.log1p(((y - eta) * jnp.exp(-log_scale)) ** 2 / 4) - log_scale


STUDENT = js.Density(compute_student_loglik, extra={"log_scale": 0.0})


def draw_likelihoods(random: Random) -> Intervals:
    """As `descriptions`. The stacked sample is of 300 independent people, with x
    shifted by 0.5. It alone has the binary outcome, whose fitted probabilities are
    averaged over the survey."""
    design = draw_design(random)
    x = random.normal(0.5, 1, 300)
    volunteers = js.Design({"x": x, "z": 1 * (random.logistic(size=len(x)) < x - 1)})

    def impute_mean():
        both = js.stack_designs(volunteers=volunteers, reference=design)
        fit = js.maximize(
            compute_logistic_loglik, [0, 0], both, columns=["z", "x"], missing="drop"
        )
        means = fit.estimate_mean(predict_probability, columns=["x"], by="sample")
        return means.confint().loc[["reference"]]

    truth = special.expit(generate_population()["x"] - 1).mean()
    yield "`estimate_mean` on `stack_designs`", impute_mean, truth
    yield from generate_rows(design, DENSITIES, {})


DENSITIES = {"`glm` with a `Density`": lambda d: js.glm(d, "y ~ x", family=STUDENT)}


def draw_posterior(random: Random) -> Intervals:
    """8 people in each of 30 clusters with unequal weights. A binary outcome follows a
    logistic regression, with a latent intraclass correlation of 0.3. The prior is flat,
    and each chain keeps 250 draws."""
    cluster, x = np.arange(240) // 8, random.normal(size=240)
    latent = random.normal(random.normal(0, 0.3**0.5, 30)[cluster], 0.7**0.5)
    y = 1 * (special.ndtr(latent) < special.expit(0.5 * x - 0.5))
    design = js.Design(
        {"y": y, "x": x, "cluster": cluster},
        weights=1 + cluster % 3,
        clusters="cluster",
    )
    sample = partial(
        js.sample_posterior,
        compute_logistic_loglik,
        [0, 0],
        design,
        columns=["y", "x"],
        draws=250,
        seed=int(random.integers(2**31)),
    )
    yield "`sample_posterior`", sample, np.array([-0.5, 0.5])


SAMPLE = "960 people in 60 clusters"
SETTINGS = [
    Looped("descriptions", SAMPLE, draw_descriptions),
    Looped("model_summaries", SAMPLE, draw_models),
    Looped("imputations", SAMPLE, draw_imputations),
    Looped("survival", SAMPLE, draw_survival),
    Looped("case_cohort", "350 of 1,500 people", draw_case_cohort),
    Looped("user_likelihoods", SAMPLE, draw_likelihoods),
    Looped("pseudo_posterior", "240 people in 30 clusters", draw_posterior),
]
