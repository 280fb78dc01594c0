"""Small areas. A size counts areas for Fay-Herriot, and otherwise units."""

from functools import partial

import numpy as np
import pandas as pd
from numpy_poverty import time_bootstrap
from tasks import Side, Task, Timed, on_arrays, to_polars

import jaxsurvey as js
from cases.surveys import SIZES, awkward, design, spread, text

X = ["a", "b", "c", "d"]
FORMULA = f"y ~ {' + '.join(X)}"
AREAS = 100, 3000, 30_000
POVERTY_LINE = 5000


def generate_areas(count):
    rng = np.random.default_rng(1)
    table = pd.DataFrame({name: rng.normal(size=count) for name in X})
    table["D"], table["area"] = rng.uniform(0.5, 2, count), np.arange(count)
    return table.assign(y=table[X].sum(axis=1) + rng.normal(0, np.sqrt(1 + table.D)))


def generate_units(rows):
    """An area to 30 generate_units, of very unequal sizes; and the areas' means."""
    rng, means = np.random.default_rng(2), generate_areas(rows // 30)
    area, table = spread(rng, rows, len(means), 1), generate_areas(rows)
    table["y"] += rng.normal(size=len(means))[area]
    return (
        table.assign(area=text("area", area)),
        means[X].assign(area=text("area", means.area)),
    )


def get_first_area(fit):
    return fit.areas[["prediction", "mse"]].to_numpy()[0]


def build_area_side(then=get_first_area, **options):
    def run(table):
        return then(js.smallarea.fay_herriot(FORMULA, table, variance="D", **options))

    return {"pandas": Side(run)}


def build_unit_side(**options):
    def run(tables):
        table, means = tables
        given = {"population": table} if "spline" in options else {"means": means}
        fit = js.smallarea.nested_error(FORMULA, table, area="area", **given, **options)
        return get_first_area(fit)

    return {"pandas": Side(run)}


def fit_area_arrays(x, variance, y):
    predicted = js.smallarea.arrays.fit(js.smallarea.AreaModel(x, variance), y)[1]
    return predicted.mean[0], predicted.mse[0]


def convert_to_arrays(table):
    return (
        np.c_[np.ones(len(table)), table[X]],
        table.D.to_numpy(),
        table.y.to_numpy(),
    )


def run_svy_areas(frame, **options):
    from svy_sae import AreaLevel

    fit = AreaLevel(frame).fh(
        y="y", x=X, variance="D", area="area", method="reml", **options
    )
    first = fit.prediction[0]
    return [first.pred] if options else [first.pred, first.mse]


def run_svy_units(frames):
    """Its MSE lacks most of Prasad and Rao's third term, so is not compared."""
    from svy_sae import UnitLevel

    return UnitLevel(frames[0]).eblup("y", X, "area", frames[1]).prediction[0].pred


def run_samplics(table):
    from samplics import EblupAreaModel, FitMethod

    model, x, area = (
        EblupAreaModel(FitMethod.reml),
        table[X].to_numpy(),
        table.area.to_numpy(),
    )
    model.fit(table.y.to_numpy(), x, area, np.sqrt(table.D.to_numpy()))
    model.predict(x, area)
    return model.area_est[0], model.area_mse[0]


def run_integration(large):
    small = large.sample(len(large) // 10, random_state=1)
    return get_first_area(
        js.smallarea.integrate(
            "answered ~ x", small, design(large), area="job", replicates=50
        )
    )


def generate_census(rows):
    """Areas of 2,000 units on average, and a sample of one unit in fifty."""
    rng, census = np.random.default_rng(3), generate_areas(rows)
    census["area"] = rng.integers(max(rows // 2000, 10), size=rows)
    effects = rng.normal(9, 0.2, rows)[census.area]
    census["income"] = rng.lognormal(0.15 * census[X].sum(axis=1) + effects, 0.5)
    return census[::50], census[[*X, "area"]]


def predict_poverty(tables):
    fit = js.smallarea.predict_indicators(
        f"income ~ {' + '.join(X)}",
        tables[0],
        population=tables[1],
        area="area",
        indicator="poverty_rate",
        threshold=POVERTY_LINE,
    )
    return fit.areas["prediction"].mean()


def simulate_poverty(tables):
    sample, census = tables
    seconds, rates = time_bootstrap(
        np.c_[np.ones(len(census)), census[X]],
        census.area.to_numpy(),
        sample.index.to_numpy(),
        np.log(sample.income.to_numpy()),
        np.log(POVERTY_LINE),
        replicates=200,
    )
    return Timed(seconds, rates.mean())


def build_svy_side(run, prepare=to_polars):
    return {"svy-sae": Side(run, prepare, "svy_sae", 2)}


TASKS = [
    Task(
        "Fay-Herriot",
        generate_areas,
        AREAS,
        build_area_side() | {"arrays": on_arrays(fit_area_arrays, convert_to_arrays)},
        build_svy_side(run_svy_areas)
        | {"samplics": Side(run_samplics, package="samplics", sizes=1)},
        tolerance=1e-3,
        target=10,
    ),
    Task(
        "Its bootstrap MSE, 200 replicates",
        generate_areas,
        AREAS,
        build_area_side(mse="bootstrap"),
        build_svy_side(partial(run_svy_areas, mse="bootstrap", n_reps=200)),
        tolerance=1e-3,
        is_sampler=True,
    ),
    Task(
        "Censored Fay-Herriot",
        generate_areas,
        AREAS,
        build_area_side(censored_below=-2),
    ),
    Task(
        "Bayesian Fay-Herriot",
        generate_areas,
        AREAS[:2],
        build_area_side(method="bayes"),
    ),
    Task(
        "Fay-Herriot and variance test",
        generate_areas,
        AREAS[:2],
        build_area_side(lambda fit: fit.variance_test().statistic),
    ),
    Task(
        "Nested error†",
        generate_units,
        SIZES,
        build_unit_side(),
        build_svy_side(run_svy_units, lambda tables: list(map(to_polars, tables))),
        tolerance=1e-3,
    ),
    Task(
        "Nested error with a spline†",
        generate_units,
        SIZES[:2],
        build_unit_side(spline="a"),
    ),
    Task(
        "Integrating two surveys†",
        awkward,
        (3000, 30_000),
        {"pandas": Side(run_integration)},
        is_sampler=True,
    ),
    Task(
        "Poverty rates, 200 replicates (the baseline's time is scaled from 3)",
        generate_census,
        (10_000, 1_000_000),
        {"pandas": Side(predict_poverty)},
        {"NumPy, 50 draws": Side(simulate_poverty, compiles=False)},
        tolerance=2e-2,
        target=10,
        is_sampler=True,
    ),
]
