"""Nonprobability samples. R's nonprobsvy is on neither PyPI nor conda-forge."""

import time

import numpy as np
import pandas as pd
from tasks import Side, Task, Timed, first_row, on_arrays

import jaxsurvey as js
from cases.surveys import SIZES, awkward, design
from jaxsurvey.studies.nonprobability import populations

COVARIATES = [f"x{j}" for j in range(1, 20)]
FORMULA = " + ".join(COVARIATES)


def generate_samples(rows):
    """The population's mean is 1, and the volunteers' 1.38."""
    random, reference_count = np.random.default_rng(1), max(1000, rows // 20)
    volunteers = pd.DataFrame({x: random.normal(0.1, 1, rows) for x in COVARIATES})
    y = 0.2 * sum(volunteers[x] for x in COVARIATES) + random.normal(1, 1, rows)
    reference = pd.DataFrame(
        {x: random.normal(size=reference_count) for x in COVARIATES}
    )
    weights = 50 * rows / reference_count * random.uniform(0.5, 1.5, reference_count)
    return volunteers.assign(y=y), reference.assign(w=weights)


def fit_tables(tables, **options):
    reference = js.Design(tables[1], weights="w")
    return js.nonprob.fit(FORMULA, tables[0], reference=reference, **options)


def build_weighted_side(**options):
    def run(tables):
        fit = fit_tables(tables, **options)
        fit.to_frame()
        return first_row(js.mean(fit.design, "y"))

    return {"pandas": Side(run)}


def convert_to_arrays(tables):
    x = [np.c_[np.ones(len(each)), each[COVARIATES]] for each in tables]
    return *x, tables[1].w.to_numpy(), tables[0].y.to_numpy()


def estimate_from_arrays(x, reference, w, y):
    pair = js.nonprob.Sample(x, np.ones(len(x))), js.nonprob.Sample(reference, w)
    result = js.nonprob.arrays.mean(
        js.nonprob.arrays.fit(*pair, js.designs.single_stage(w)), y
    )
    return result.estimate, result.se


def estimate_with_inps(tables):
    import inps

    weights = inps.psa_weights(*tables, weights_column="w", covariates=COVARIATES)["np"]
    return inps.estimation(tables[0].y, weights)


def generate_panel(rows):
    population = awkward(2 * rows)
    return population[population.x > 1].head(rows), awkward(max(1000, rows // 20))


def build_panel_side(function, formula, **options):
    def run(tables):
        fit = getattr(js.nonprob, function)
        result = fit(formula, tables[0], reference=design(tables[1]), **options)
        return first_row(
            result if function == "impute" else js.mean(result.design, "y")
        )

    return {"pandas": Side(run)}


def get_study_columns():
    """Return x, y and both samples' probabilities, for a 10% reference."""
    frame = populations.build_frame(populations.ReferenceDesign("poisson", 0.1, "high"))
    return populations.X, populations.Y, populations.PARTICIPATION, frame.inclusion


def time_our_replicate(_):
    only = {"fractions": 0.1, "overlaps": "high", "variants": []}

    def run(count):
        job = js.studies.load("nonprobability", replicates=count, **only)
        start, results = time.perf_counter(), job.run(progress=False)
        return time.perf_counter() - start, results.summary().rmse.iloc[-1]

    _, (short, _), (long, rmse) = map(run, (500, 500, 4500))
    return Timed((long - short) / 4000, rmse)


def time_numpy_replicate(_):
    from numpy_nonprob import simulate_replicate

    random, columns = np.random.default_rng(1), get_study_columns()
    start, rows = (
        time.perf_counter(),
        [simulate_replicate(random, *columns) for _ in range(1000)],
    )
    seconds, errors = (
        time.perf_counter() - start,
        np.array(rows)[:, 3, 0] - populations.Y.mean(),
    )
    return Timed(seconds / 1000, np.sqrt(np.mean(errors**2)))


def time_numba_replicate(_):
    from numba_nonprob import simulate

    columns = get_study_columns()
    simulate(*columns, 1)
    start, results = time.perf_counter(), simulate(*columns, 4000)
    seconds, errors = (
        time.perf_counter() - start,
        results[:, 3, 0] - populations.Y.mean(),
    )
    return Timed(seconds / 4000, np.sqrt(np.mean(errors**2)))


def build_inps_task(name, ours):
    """inps gives no errors, and penalises its fit, so the means are only close."""
    peer = {"inps": Side(estimate_with_inps, package="inps", compiles=False)}
    return Task(name, generate_samples, SIZES, ours, peer, tolerance=0.1, target=4)


TASKS = [
    build_inps_task(
        "Volunteers, one-step, 20 columns",
        build_weighted_side()
        | {"arrays": on_arrays(estimate_from_arrays, convert_to_arrays)},
    ),
    build_inps_task(
        "Pseudo-likelihood, probit", build_weighted_side(method="pseudo", link="probit")
    ),
    build_inps_task("ILR, modelled", build_weighted_side(method="ilr")),
    build_inps_task(
        "Calibrated propensities", build_weighted_side(method="calibrated")
    ),
    build_inps_task(
        "Doubly robust",
        {
            "pandas": Side(
                lambda t: first_row(
                    js.nonprob.doubly_robust(f"y ~ {FORMULA}", fit_tables(t))
                )
            )
        },
    ),
    Task(
        "Volunteers' empirical likelihood",
        generate_samples,
        (1000, 100_000),
        {
            "pandas": Side(
                lambda t: first_row(js.nonprob.empirical_likelihood("y", fit_tables(t)))
            )
        },
    ),
    Task(
        "Mass imputation†",
        generate_panel,
        SIZES,
        build_panel_side("impute", "y ~ x + job"),
    ),
    Task(
        "Choosing terms†",
        generate_panel,
        (1000,),
        build_panel_side("select", "x + age"),
    ),
    Task(
        "Bayesian ILR†",
        generate_panel,
        (1000,),
        build_panel_side("fit", "x + age", method="bayes"),
        is_sampler=True,
    ),
    Task(
        "A replicate of four such fits",
        int,
        (1,),
        {"arrays": Side(time_our_replicate)},
        {
            "NumPy": Side(time_numpy_replicate),
            "Numba": Side(time_numba_replicate, package="numba"),
        },
        tolerance=0.1,  # of two simulated RMSEs
    ),
]
