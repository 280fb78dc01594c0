"""Estimators on a design. Every call builds its design anew."""

from functools import partial

import numpy as np
from tasks import Side, Task, first_row, in_r, on_arrays, to_polars

import jaxsurvey as js
from cases.surveys import (
    MILLIONS,
    R_DESIGN,
    SIZES,
    array_design,
    awkward,
    both_peers,
    codes,
    design,
    in_svy,
    plain,
    svy_first,
)

COVARIATES = [f"x{j}" for j in range(1, 20)]
REPLICATES = [f"rep{r}" for r in range(1, 81)]
SLOWER = 1000, 20_000, 200_000


def with_covariates(rows):
    frame, random = plain(rows), np.random.default_rng(3)
    eta = random.normal(-0.5, 0.3, 2000)[frame.psu]
    for name in COVARIATES:
        frame[name] = random.normal(size=rows)
        eta += 0.2 * frame[name].to_numpy()
    return frame.assign(event=1.0 * (random.logistic(size=rows) < eta))


def with_fay_columns(rows):
    frame, random = plain(rows), np.random.default_rng(3)
    for name in REPLICATES:
        frame[name] = frame.w * random.choice([0.5, 1.5], 2000)[frame.psu]
    return frame


def of(estimator, *arguments, prepare=lambda frame: frame, **options):
    """The side that calls `js.<estimator>` on the design."""

    def run(frame):
        return first_row(getattr(js, estimator)(design(frame), *arguments, **options))

    return Side(run, prepare)


def of_arrays(estimator, *columns, **options):
    """Each of `columns` is a name, or a function of the frame."""

    def run(layout, *values):
        function = getattr(js.descriptive.arrays, estimator)
        found = function(array_design(*layout), *values, **options)
        return found.estimate.ravel()[0], found.se.ravel()[0]

    def arrays(frame):
        values = [c(frame) if callable(c) else frame[c].to_numpy() for c in columns]
        return codes(frame), *values

    return on_arrays(run, arrays)


def svy_glm(sample, *arguments, **options):
    first = sample.glm.fit(*arguments, **options).coefs[0]
    return first.est, first.se


def svy_factor(sample):
    import svy

    return svy_glm(sample, "y", x=["x", svy.Cat("job")])


def fay(frame):
    made = js.Design(frame, weights="w").with_replicates("fay", columns=REPLICATES)
    return first_row(js.mean(made, "y"))


def svy_fay(frame):
    import svy

    columns = svy.BrrWgts(prefix="rep", n_reps=80, fay_coef=0.5)
    sample = svy.Sample(frame, svy.Design(wgt="w", rep_wgts=columns))
    return svy_first(sample.estimation.mean("y", method="replication"))


def normal(p, y, x):
    from jax.numpy import exp

    return -(((y - p[0] - p[1] * x) * exp(-p[2])) ** 2) / 2 - p[2]


def normal_equations(p, y, x):
    return y - p[0] - p[1] * x, (y - p[0] - p[1] * x) * x


def own(function, fit, start):
    return Side(
        lambda frame: first_row(
            getattr(js, fit)(function, start, design(frame), columns=["y", "x"])
        )
    )


R_LINE = in_r(R_DESIGN + "first_row(svyglm(y ~ x, design))", sizes=1)
LINE = {"svy": in_svy(lambda s: svy_glm(s, "y", x=["x"])), "survey": R_LINE}
MEAN = both_peers(
    lambda s: svy_first(s.estimation.mean("y")), "first_row(svymean(~y, design))"
)
TASKS = [
    Task(
        "Mean",
        plain,
        MILLIONS,
        {
            "pandas": of("mean", "y"),
            "Polars": of("mean", "y", prepare=to_polars),
            "arrays": of_arrays("mean", "y"),
        },
        MEAN,
    ),
    Task(
        "50 domain means",
        partial(plain, domain=50),
        MILLIONS,
        {"pandas": of("mean", "y", by="domain")},
        both_peers(
            lambda s: svy_first(s.estimation.mean("y", by="domain")),
            "first_row(svyby(~y, ~domain, design, svymean))",
        ),
    ),
    Task(
        "Logit, 20 columns",
        with_covariates,
        SIZES,
        {
            "pandas": of("glm", f"event ~ {'+'.join(COVARIATES)}", family="binomial"),
            "arrays": of_arrays(
                "glm",
                lambda frame: np.c_[np.ones(len(frame)), frame[COVARIATES]],
                "event",
                family="binomial",
            ),
        },
        both_peers(
            lambda s: svy_glm(s, "event", x=COVARIATES, family="binomial"),
            """first_row(svyglm(reformulate(paste0("x", 1:19), "event"), design,
                                family = quasibinomial()))""",
            sizes=3,
        ),
        tolerance=1e-4,
    ),
    Task(
        "Mean, 80 Fay columns",
        with_fay_columns,
        SIZES,
        {"pandas": Side(fay)},
        {"svy": Side(svy_fay, to_polars, "svy")},
        target=1,
    ),
    Task(
        "Mean†",
        awkward,
        SIZES,
        {"pandas": of("mean", "y"), "Polars": of("mean", "y", prepare=to_polars)},
        MEAN,
    ),
    Task(
        "Totals, a domain to 200 rows†",
        awkward,
        SIZES,
        {"pandas": of("total", "y", by="area")},
        both_peers(
            lambda s: svy_first(s.estimation.total("y", by="area")),
            "first_row(svyby(~y, ~area, design, svytotal))",
        ),
    ),
    Task(
        "Ratio†",
        awkward,
        SIZES,
        {"pandas": of("ratio", "y", "x"), "arrays": of_arrays("ratio", "y", "x")},
        both_peers(
            lambda s: svy_first(s.estimation.ratio("y", "x")),
            "first_row(svyratio(~y, ~x, design))",
        ),
    ),
    Task(
        "Shares of 30 levels†",
        awkward,
        SIZES,
        {"pandas": of("proportion", "job")},
        both_peers(
            lambda s: svy_first(s.estimation.prop("job")),
            "first_row(svymean(~job, design))",
        ),
    ),
    Task(
        "Median†",
        awkward,
        SIZES,
        {
            "pandas": of("quantile", "y"),
            "arrays": of_arrays("quantile", "y", lambda _: np.array(0.5)),
        },
        both_peers(
            lambda s: svy_first(s.estimation.median("y"))[:1],
            "coef(svyquantile(~y, design, 0.5))",
        ),
        tolerance=0.05,  # the array form has a normal interval, and not a t
    ),
    Task(
        "Rao-Scott test, 6 × 4†",
        awkward,
        SIZES,
        {"pandas": Side(lambda f: js.chisq_test(design(f), "age", "grade").statistic)},
        both_peers(
            lambda s: s.categorical.tabulate("age", "grade").stats.f.value,
            "svychisq(~age + grade, design)$statistic",
        ),
    ),
    Task(
        "Regression on 30 levels†",
        awkward,
        SIZES,
        {"pandas": of("glm", "y ~ x + job")},
        both_peers(svy_factor, "first_row(svyglm(y ~ x + job, design))"),
    ),
    Task(
        "Ordinal regression†",
        awkward,
        SLOWER,
        {"pandas": of("glm", "grade ~ x + age", family="ordinal")},
        {
            "survey": in_r(
                R_DESIGN + "first_row(svyolr(factor(grade) ~ x + age, design))"
            )
        },
        tolerance=1e-3,
    ),
    Task(
        "Multinomial regression†",
        awkward,
        SLOWER,
        {"pandas": of("glm", "grade ~ x + age", family="multinomial")},
    ),
    Task(
        "Own likelihood, a line†",
        awkward,
        SIZES,
        {"pandas": own(normal, "maximize", [0, 1, 1])},
        LINE,
    ),
    Task(
        "Own equations, a line†",
        awkward,
        SIZES,
        {"pandas": own(normal_equations, "solve", [0, 1])},
        LINE,
    ),
    Task(
        "Jackknife mean, 200 clusters",
        partial(plain, clusters=200),
        SIZES,
        {
            "pandas": Side(
                lambda f: first_row(
                    js.mean(design(f).with_replicates("jackknife"), "y")
                )
            )
        },
        both_peers(
            lambda s: svy_first(
                s.weighting.create_jk_wgts().estimation.mean("y", method="replication")
            ),
            "first_row(svymean(~y, as.svrepdesign(design)))",
        ),
    ),
    Task(
        "Empirical likelihood†",
        awkward,
        (1000, 10_000, 100_000),
        {"pandas": of("empirical_likelihood", "y")},
    ),
    Task(
        "Its posterior†",
        awkward,
        (200,),
        {"pandas": of("empirical_likelihood", "y", method="bayes")},
        is_sampler=True,
    ),
    Task(
        "Regression and cell-frequency test†",
        awkward,
        SLOWER,
        {
            "pandas": Side(
                lambda f: js.cell_frequency_test(js.glm(design(f), "y ~ x")).statistic
            )
        },
    ),
]
