"""Settings for two-phase samples."""

from functools import cache, partial
from typing import Any

import numpy as np
from harness import BuiltIn, Intervals, Looped, Random
from scipy.special import ndtri

import jaxsurvey as js

SLOPE, COHORT = 0.5, 2000


def _list_fits(
    design: Any, family: str, options: dict[str, dict[str, str]]
) -> Intervals:
    for name, arguments in options.items():
        yield (
            f"`twophase.fit`, {name}",
            lambda arguments=arguments: js.twophase.fit(
                "y ~ x", design(), family=family, **arguments
            ),
            {"x": SLOPE},
        )


def _build_design(random: Random, x: Any, y: Any, probability: Any, **cuts: Any) -> Any:
    selected = random.random(COHORT) < probability
    cohort = {
        "x": np.where(selected, x, np.nan),
        "y": y,
        "proxy": random.normal(x),
        "selected": selected,
    }
    return cache(
        lambda: js.twophase.Design(cohort, selected="selected", outcome="y", **cuts)
    )


def draw_case_control(random: Random) -> Intervals:
    """A logistic model with about 13% of cases. Of them 80% are measured, and 12% of
    the others. The calibration uses a noisy copy of x."""
    x = random.normal(size=COHORT)
    y = 1 * (random.logistic(size=COHORT) < SLOPE * x - 2)
    methods = ("weighted", "conditional", "estimated", "profile")
    options = {method: {"method": method} for method in methods} | {
        "calibrated": {"method": "calibrated", "influence": "y ~ proxy"},
        "profile, jackknife": {"method": "profile", "errors": "jackknife"},
    }
    design = _build_design(random, x, y, np.where(y, 0.8, 0.12))
    yield from _list_fits(design, "binomial", options)


def draw_double_sample(random: Random) -> Intervals:
    """A screening score divides the cohort into three strata, from which 2.5%, 10% and
    50% are measured. The outcomes, known only there, are normal, lognormal, and an
    event with a rate of 4%."""
    x, score, e = random.normal(size=(3, 2 * COHORT))
    stratum = np.digitize(x + score / 2, [0.75, 1.85])
    selected = random.random(2 * COHORT) < np.array([0.025, 0.1, 0.5])[stratum]
    latent = np.where(selected, x + SLOPE * e, np.nan)
    threshold = np.hypot(1, SLOPE) * ndtri(0.96)
    cohort = {
        "x": x,
        "y": latent,
        "skewed": np.exp(latent),
        "rare": latent > threshold,
        "stratum": stratum,
        "selected": selected,
    }
    design = js.twophase.Design(cohort, selected="selected", strata="stratum")
    converted = cache(design.to_design)
    means = {"y": 0, "skewed": np.exp((1 + SLOPE**2) / 2), "rare": 0.04}
    for name, truth in means.items():
        call = partial(lambda name: js.mean(converted(), name), name)
        yield f"`mean` of a two-phase design, {name}", call, truth
    yield "`quantile` of a two-phase design", lambda: js.quantile(converted(), "y"), 0
    yield "`glm` of a two-phase design", lambda: js.glm(converted(), "y ~ x"), {"x": 1}
    fit = partial(js.twophase.fit, "y ~ x", design)
    yield "`twophase.fit`, weighted", fit, {"Intercept": 0, "x": 1}


def draw_sparse_cells(random: Random) -> Intervals:
    """A small second phase with very unequal weights. A linear model has exponential
    errors; 30% of the top tenth are measured, and 2.5% of the rest. A logistic model
    has 2% of cases; all are measured, and 3% of the others."""
    x = random.normal(size=COHORT)
    y = SLOPE * x + random.exponential(size=COHORT)
    linear = _build_design(random, x, y, np.where(y > 2.4, 0.3, 0.025), cuts=[2.4])
    event = 1 * (random.logistic(size=COHORT) < SLOPE * x - 4)
    logistic = _build_design(random, x, event, np.where(event, 1, 0.03))
    yield from _list_fits(linear, "gaussian", {"weighted, skewed errors": {}})
    yield from _list_fits(logistic, "binomial", {"weighted, rare event": {}})


SETTINGS = [
    BuiltIn(
        "tails",
        "730 of 5,000",
        "The `two_phase` study's linear model, with a slope of 0.5. The outcome's "
        "tails are sampled eight times as often as its middle.",
        "two_phase",
        {"effects": [SLOPE], "sampling": ["tails"], "faults": []},
        {
            f"`twophase.fit`, {name}: x": f"estimator == '{name}' and target == 'slope'"
            for name in js.twophase.planning.METHODS
        },
    ),
    Looped("case_control", "420 of 2,000", draw_case_control),
    Looped("double_sampling", "250 of 4,000", draw_double_sample),
    Looped("sparse_cells", "105 of 2,000", draw_sparse_cells),
]
