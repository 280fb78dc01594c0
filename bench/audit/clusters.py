"""Settings for multilevel models."""

from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
from harness import Intervals, Looped, Random
from scipy.special import expit

import jaxsurvey as js

SLOPE, VARIANCE, ROWS = 0.5, 0.5, 10
WEIGHTS = {"cluster": "school", "cluster_weights": "w"}


def _draw_schools(random: Random, count: int, rows: int = ROWS) -> pd.DataFrame:
    """Schools with a positive effect are drawn twice as often."""
    positive = random.random(count) < 2 / 3
    effects = np.abs(random.normal(0, VARIANCE**0.5, count)) * (2 * positive - 1)
    school = np.arange(count).repeat(rows)
    x, e = random.normal(size=(2, len(school)))
    eta = SLOPE * x + effects[school]
    return pd.DataFrame(
        {
            "school": school,
            "w": np.where(positive, 5.0, 10.0)[school],
            "x": x,
            "gaussian": eta + e,
            "slopes": eta + e + random.normal(0, VARIANCE**0.5, count)[school] * x,
            "binomial": 1 * (random.random(len(school)) < expit(eta)),
            "poisson": random.poisson(np.exp(eta)),
        }
    )


def _list_intervals(name: str, fit: Any, variances: Any) -> Intervals:
    """List the intercept, the slope and the variances of one fit."""
    fit, name = cache(fit), f"`multilevel.fit`, {name}"
    yield name, fit, {"Intercept": 0.0, "x": SLOPE}
    yield f"{name}, variance", lambda: fit().components, variances
    if "residual" in variances:
        yield name, lambda: fit().icc, {"icc": VARIANCE / (1 + VARIANCE)}


def schools(random: Random) -> Intervals:
    """A random intercept of variance 0.5, and a unit variance of 1. Schools with a
    positive effect are twice as likely to be drawn, and are weighted back."""
    data, own = _draw_schools(random, 100), {"Intercept": VARIANCE}
    fit = partial(js.multilevel.fit, data=data, **WEIGHTS)
    linear = partial(fit, "gaussian ~ x")
    yield from _list_intervals("pseudo", linear, own | {"residual": 1.0})
    for method in ("em", "h_likelihood"):
        yield from _list_intervals(method, partial(linear, method=method), own)
    slopes = partial(fit, "slopes ~ x", random="1 + x")
    yield from _list_intervals(
        "random slope", slopes, {"x": VARIANCE, "Intercept, x": 0.0}
    )
    for family in ("binomial", "poisson"):
        yield from _list_intervals(
            family, partial(fit, f"{family} ~ x", family=family), own
        )


def logistic_schools(count: int, rows: int) -> Looped:
    def draw(random: Random) -> Intervals:
        """As `schools`, for the two approximate fits of a logistic model."""
        data = _draw_schools(random, count, rows)
        for method in ("em", "h_likelihood"):
            options = {"family": "binomial", "method": method, **WEIGHTS}
            fit = partial(js.multilevel.fit, "binomial ~ x", data, **options)
            yield from _list_intervals(
                f"binomial {method}", fit, {"Intercept": VARIANCE}
            )

    return Looped("logistic_schools", f"{count} × {rows}", draw)


def _draw_districts(random: Random, correlation: float, count: int) -> pd.DataFrame:
    """Draw schools whose effects have this correlation in groups of four."""
    school = np.arange(count).repeat(4)
    x, e = random.normal(size=(2, len(school)))
    own, common = random.normal(0, VARIANCE**0.5, (2, count))
    effects = (1 - correlation) ** 0.5 * own[school]
    effects += correlation**0.5 * common[school // 4]
    columns = {"school": school, "district": school // 4, "x": x, "effect": effects}
    return pd.DataFrame(columns).assign(y=SLOPE * x + effects + e)


def equal_schools(random: Random) -> Intervals:
    """The model of `schools`, with equal probabilities and no weights."""
    data, variances = _draw_districts(random, 0.0, 120), {"Intercept": VARIANCE}
    fit = partial(js.multilevel.fit, "y ~ x", data, cluster="school")
    yield from _list_intervals("reml", partial(fit, reml=True), variances)
    yield from _list_intervals("block", partial(fit, errors="block"), variances)


CORRELATED = {
    "method": "h_likelihood",
    "correlation": "exchangeable",
    "position": "district",
}


def districts(random: Random) -> Intervals:
    """As `equal_schools`, but the effects of the four schools in a district have a
    correlation of 0.5."""
    data = _draw_districts(random, 0.5, 120)
    fit = partial(js.multilevel.fit, "y ~ x", data, cluster="school", **CORRELATED)
    yield from _list_intervals("correlated", fit, {"Intercept": VARIANCE, "rho": 0.5})


def weighted_districts(random: Random) -> Intervals:
    """As `districts`, but of 160 schools, those with a negative effect are drawn with
    probability 0.5 and the others with certainty."""
    data = _draw_districts(random, 0.5, 160)
    data["w"] = np.where(data.effect < 0, 2.0, 1.0)
    data = data[random.random(160)[data.school] * data.w < 1]
    fit = partial(js.multilevel.fit, "y ~ x", data, **WEIGHTS, **CORRELATED)
    yield from _list_intervals("correlated", fit, {"Intercept": VARIANCE, "rho": 0.5})


def school_posterior(random: Random) -> Intervals:
    """As `schools`."""
    data, seed = _draw_schools(random, 100), int(random.integers(2**31))
    options = {"method": "bayes", "draws": 250, "seed": seed, **WEIGHTS}
    fit = partial(js.multilevel.fit, "gaussian ~ x", data, **options)
    yield from _list_intervals("bayes", fit, {"Intercept": VARIANCE, "residual": 1.0})


def _generate_outcome(random: Random, family: str, eta: np.ndarray) -> np.ndarray:
    if family == "binomial":
        return 1.0 * (random.logistic(size=eta.shape) < eta)
    if family == "poisson":
        return 1.0 * random.poisson(np.exp(eta))
    return eta + random.normal(size=eta.shape)


def _list_default_intervals(
    name: str, data: Any, family: str, truth: dict[str, float], **options: Any
) -> Intervals:
    """List the coefficients in `truth`, and the variances, of a default fit."""
    formula = f"y ~ {' + '.join(list(truth)[1:])}"
    options = {"cluster": "school", "family": family, **options}
    fit = cache(partial(js.multilevel.fit, formula, data, **options))
    variances = {"Intercept": VARIANCE}
    variances |= {"residual": 1.0} if family == "gaussian" else {}
    variances |= {"x": VARIANCE} if "random" in options else {}
    yield f"`multilevel.fit`, {name}", fit, truth
    yield f"`multilevel.fit`, {name}, variance", lambda: fit().components, variances


def few_schools(random: Random) -> Intervals:
    """20 schools without weights, of which 4 are private. The weighted fit has
    lognormal school weights with a log standard deviation of 0.5."""
    school = np.arange(20).repeat(15)
    x, effects = random.normal(size=300), random.normal(0, VARIANCE**0.5, 20)[school]
    data = {"school": school, "x": x, "private": 1.0 * (school < 4)}
    data["w"] = random.lognormal(0, 0.5, 20)[school]
    truth = {"Intercept": 0.0, "x": SLOPE, "private": 0.0}
    for name, family, options in (
        ("default", "gaussian", {}),
        ("weighted", "gaussian", WEIGHTS),
        ("binomial", "binomial", {}),
    ):
        y = _generate_outcome(random, family, SLOPE * x + effects)
        yield from _list_default_intervals(
            name, data | {"y": y}, family, truth, **options
        )


def _sample_units(
    random: Random,
    family: str,
    sample_size: int,
    *,
    is_poisson: bool = False,
    size_slope: float = 0.0,
    slope_variance: float = 0.0,
) -> dict[str, np.ndarray]:
    """Draw units of 100 schools; those above their mean are three times as likely."""
    effects = random.normal(0, VARIANCE**0.5, (100, 1))
    sizes = np.clip(np.round(60 * np.exp(size_slope * effects)), 20, 200)
    x = random.normal(size=(100, int(sizes.max())))
    eta = random.normal(SLOPE, slope_variance**0.5, (100, 1)) * x + effects
    y = _generate_outcome(random, family, eta)
    threshold = {"gaussian": eta, "binomial": 0.5, "poisson": np.exp(eta)}[family]
    measure = np.where(y > threshold, 3.0, 1.0) * (np.arange(x.shape[1]) < sizes)
    if is_poisson:
        probability = sample_size * measure / (2 * sizes)
        is_drawn = random.random(x.shape) < probability
    else:
        probability = sample_size * measure / measure.sum(1, keepdims=True)
        ends = probability.cumsum(1) + random.random((100, 1))
        is_drawn = np.floor(ends) > np.floor(ends - probability + 1e-12)
    return {
        "school": is_drawn.nonzero()[0],
        "x": x[is_drawn],
        "y": y[is_drawn],
        "unit_weight": 1 / probability[is_drawn],
        "w": np.full(is_drawn.sum(), 10.0),
    }


def informative_units(random: Random) -> Intervals:
    """100 schools of 60 pupils, from which 10 are drawn systematically, or about 5
    independently. Pupils whose outcome is above its conditional mean are three times
    as likely to be drawn. With informative sizes, a school has 60 exp(v / 2) pupils,
    where v is its effect."""
    truth = {"Intercept": 0.0, "x": SLOPE}
    for name, family, sample_size, options in (
        ("10 units", "gaussian", 10, {}),
        ("about 5 units", "gaussian", 5, {"is_poisson": True}),
        ("informative sizes, 5 units", "gaussian", 5, {"size_slope": 0.5}),
        ("random slope, 10 units", "gaussian", 10, {"slope_variance": VARIANCE}),
        ("binomial, 6 units", "binomial", 6, {}),
        ("poisson, 6 units", "poisson", 6, {}),
    ):
        data = _sample_units(random, family, sample_size, **options)
        model = {"random": "1 + x"} if "slope_variance" in options else {}
        yield from _list_default_intervals(
            name, data, family, truth, unit_weights="unit_weight", **WEIGHTS, **model
        )


def hard_schools(random: Random) -> Intervals:
    """100 schools. Skewed errors are lognormal with a log standard deviation of 1,
    standardised. The rare outcome has a prevalence of 6%. Unequal schools have 2 to 80
    rows, and weights at both levels with a log standard deviation of 0.8."""
    school = np.arange(100).repeat(10)
    effects, x = random.normal(0, VARIANCE**0.5, 100), random.normal(size=1000)
    data, eta = {"school": school, "x": x}, SLOPE * x + effects[school]
    errors = (random.lognormal(size=1000) - np.e**0.5) / (np.e**2 - np.e) ** 0.5
    truth, skewed = {"Intercept": 0.0, "x": SLOPE}, data | {"y": eta + errors}
    yield from _list_default_intervals("skewed", skewed, "gaussian", truth)
    yield from _list_default_intervals(
        "skewed, em", skewed, "gaussian", truth, method="em"
    )
    rare = data | {"y": _generate_outcome(random, "binomial", eta - 3)}
    yield from _list_default_intervals(
        "rare", rare, "binomial", truth | {"Intercept": -3}
    )

    school = np.arange(100).repeat(
        np.round(2 + 78 * np.linspace(0, 1, 100) ** 7).astype(int)
    )
    x = random.normal(size=len(school))
    unequal = {
        "school": school,
        "x": x,
        "y": _generate_outcome(random, "gaussian", SLOPE * x + effects[school]),
        "w": random.lognormal(2, 0.8, 100)[school],
        "unit_weight": random.lognormal(2, 0.8, len(school)),
    }
    yield from _list_default_intervals(
        "unequal schools", unequal, "gaussian", truth, **WEIGHTS
    )
    yield from _list_default_intervals(
        "unequal schools and units",
        unequal,
        "gaussian",
        truth,
        unit_weights="unit_weight",
        **WEIGHTS,
    )


SETTINGS = [
    Looped("schools", "100 × 10", schools),
    Looped("few_schools", "20 × 15", few_schools),
    Looped("informative_units", "100 × 5 to 10", informative_units),
    Looped("hard_schools", "100 × about 10", hard_schools),
    logistic_schools(100, 20),
    Looped("equal_schools", "120 × 4", equal_schools),
    Looped("districts", "120 × 4", districts),
    Looped("weighted_districts", "about 120 × 4", weighted_districts),
    Looped("school_posterior", "100 × 10", school_posterior, 400),
]
