"""Two-phase samples, in which a twentieth of the cohort is measured."""

import numpy as np
import pandas as pd
from tasks import Side, Task, first_row, in_r, on_arrays

import jaxsurvey as js

SIZES = 4000, 10**5, 10**6
BINARY = {"selected": "chosen", "outcome": "event", "strata": "stratum"}
SURVEY = """d$id <- seq_len(nrow(d))
design <- twophase(list(~id, ~id), list(NULL, ~interaction(stratum, event)),
                   subset = ~I(chosen == 1), data = d, method = "approx")
fit <- svyglm(event ~ a + b + c, design, family = quasibinomial())
c(tail(coef(fit), 1), tail(SE(fit), 1))"""

DOUBLE_SAMPLING = """d$id <- seq_len(nrow(d))
design <- twophase(list(~id, ~id), list(NULL, ~stratum),
                   subset = ~I(double == 1), data = d, method = "approx")
fit <- svymean(~y, design)
c(coef(fit), SE(fit))"""


def generate_cohort(rows):
    """As many rows are measured in each of 4 x 2 cells."""
    random = np.random.default_rng(1)
    table = pd.DataFrame({name: random.normal(size=rows) for name in "abc"})
    eta = table @ [0.5, 0.3, 0.2]
    table["stratum"] = np.digitize(table.a + random.normal(size=rows), [-1, 0, 1])
    table["y"] = eta + random.normal(size=rows)
    table["event"] = 1 * (eta - 2 > random.logistic(size=rows))
    for name, classes in (("chosen", table.event), ("extreme", table.y > 1.5)):
        table[name] = 1 * (
            table.groupby([table.stratum, classes]).cumcount() < rows // 160
        )
    table["double"] = 1 * (table.groupby("stratum").cumcount() < rows // 80)
    return table


def build_binary_side(method):
    def run(table):
        two = js.twophase.Design(table, **BINARY)
        fit = js.twophase.fit(
            "event ~ a + b + c", two, family="binomial", method=method
        )
        return fit.to_frame().to_numpy()[-1, :2]

    return {"pandas": Side(run)}


def build_continuous_side(method):
    def run(table):
        two = js.twophase.Design(
            table, selected="extreme", outcome="y", strata="stratum", cuts=[1.5]
        )
        fit = js.twophase.fit("y ~ a + b + c", two, method=method)
        return fit.to_frame().to_numpy()[-1, :2]

    return {"pandas": Side(run)}


def extract_measured(table):
    """The measured rows' x, y and stratum; each cell's measured rows, and all."""
    rows = table[table.chosen == 1]
    x = np.stack([np.ones(len(rows)), rows.a, rows.b, rows.c])
    counts = [1.0 * pd.crosstab(t.stratum, t.event).to_numpy() for t in (rows, table)]
    return x, 1.0 * rows.event.to_numpy(), rows.stratum.to_numpy(), *counts


def convert_to_cohort(table):
    x, y, stratum, measured, sizes = extract_measured(table)
    frequencies, unmeasured = np.ones(len(y)), sizes - measured
    return [
        js.twophase.Cohort(
            x.T, y, stratum, y.astype(int), frequencies, np.eye(2), unmeasured
        )
    ]


def fit_profile_on_arrays(rows):
    fit = js.twophase.arrays.fit(rows, method="profile", family="binomial")
    return fit.estimate[-1], fit.se[-1]


def fit_profile_in_numpy(arrays):
    from numpy_profile import profile_fit

    return [each[-1] for each in profile_fit(*arrays)]


def allocate_phase_two(table):
    truth = {"Intercept": 0, "a": 0.5, "log_sigma": 0}
    plan = js.twophase.Plan("a", table.head(50), truth, size=len(table), cuts=[-1, 1])
    plan.allocate(len(table) // 10, "a", method="conditional")
    return []


def estimate_double_sample(table):
    design = js.twophase.Design(table, selected="double", strata="stratum")
    return first_row(js.mean(design, "y"))


TASKS = [
    Task(
        "Double-sampling mean",
        generate_cohort,
        SIZES,
        {"pandas": Side(estimate_double_sample)},
        {"survey": in_r(DOUBLE_SAMPLING)},
        tolerance=1e-2,  # R's faster method approximates the error
        target=10,
    ),
    Task(
        "Two-phase logit, weighted",
        generate_cohort,
        SIZES,
        build_binary_side("weighted"),
        {"survey": in_r(SURVEY)},
        tolerance=1e-2,  # R's faster method approximates the error
        target=10,
    ),
    Task("Conditional logit", generate_cohort, SIZES, build_binary_side("conditional")),
    Task(
        "Binary profile and its test",
        generate_cohort,
        SIZES[:2],
        build_binary_side("profile"),
    ),
    Task(
        "Binary profile",
        generate_cohort,
        SIZES,
        {"arrays": on_arrays(fit_profile_on_arrays, convert_to_cohort)},
        {"NumPy": Side(fit_profile_in_numpy, extract_measured)},
        tolerance=1e-4,
    ),
    Task(
        "Two-phase line, calibrated",
        generate_cohort,
        SIZES,
        build_continuous_side("calibrated"),
    ),
    Task(
        "Estimated likelihood",
        generate_cohort,
        SIZES[1:2],
        build_continuous_side("estimated"),
    ),
    Task(
        "Continuous profile", generate_cohort, SIZES, build_continuous_side("profile")
    ),
    Task(
        "Planning phase two",
        generate_cohort,
        SIZES[:1],
        {"pandas": Side(allocate_phase_two)},
    ),
]
