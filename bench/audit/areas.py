"""Settings for small areas. A row for `areas` averages over all of them."""

from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
from harness import Intervals, Looped, Random
from scipy.special import expit, ndtri

import jaxsurvey as js

AREA_COUNT, AREA_SIZE = 50, 40
AREAS = np.arange(AREA_COUNT)
X = ndtri((AREAS + 0.5) / AREA_COUNT)
UNIFORM = AREAS * 0.618 % 1  # evenly spaced from 0 to 1, and unrelated to X
SAMPLE_SIZES = (2 + 7 * UNIFORM).astype(int)
AREA_TABLE = pd.DataFrame({"area": AREAS, "x": X})
NODES, NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(20)
NODE_WEIGHTS /= NODE_WEIGHTS.sum()


def _list_intervals(
    name: str, fit: Any, truth: Any, variances: Any = None
) -> Intervals:
    """The areas' intervals; with `variances`, the parameters' too."""
    fit = cache(fit)
    yield f"{name}: areas", lambda: fit().areas, truth
    if variances:
        yield name, fit, {"x": 1.0}
        yield f"{name}, variance", lambda: fit().components, variances


def _draw_seed(rng: Random) -> int:
    return int(rng.integers(2**31))


def _draw_direct_estimates(rng: Random) -> tuple[Any, np.ndarray]:
    truth, variance = rng.normal(X, 2**0.5), 0.5 + 1.5 * UNIFORM
    y = rng.normal(truth, np.sqrt(variance))
    table = {
        "x": X,
        "y": y,
        "D": variance,
        "log": np.exp(y),
        "arcsine": np.sin(0.8 + y / 20) ** 2,
        "small_D": variance / 400,
    }
    options = {"areas": table, "variance": "D", "seed": _draw_seed(rng)}
    return partial(js.smallarea.fay_herriot, **options), truth


def draw_area_level(rng: Random) -> Intervals:
    """Area means x + u, with a variance of 2 for u and known sampling variances from
    0.5 to 2. About a fifth of the estimates are below the threshold."""
    fit, truth = _draw_direct_estimates(rng)
    yield from _list_intervals(
        "`fay_herriot`", partial(fit, "y ~ x"), truth, {"area": 2.0}
    )
    variants: dict[str, Any] = {m: {"method": m} for m in ("ml", "moments", "adjusted")}
    variants |= {
        "bootstrap": {"mse": "bootstrap"},
        "censored": {"censored_below": -1.7},
        "truncated": {"truncated_below": -1.7},
    }
    for name, options in variants.items():
        call = partial(fit, "y ~ x", **options)
        yield from _list_intervals(f"`fay_herriot`, {name}", call, truth)
    for scale, variance, target in (
        ("log", "D", np.exp(truth)),
        ("arcsine", "small_D", np.sin(0.8 + truth / 20) ** 2),
    ):
        options = {"scale": scale, "variance": variance, "transformed_variance": True}
        call = partial(fit, f"`{scale}` ~ x", **options)
        yield from _list_intervals(f"`fay_herriot`, {scale}", call, target)


def draw_weak_effects(rng: Random) -> Intervals:
    """Known sampling variances from 0.5 to 2, and an area variance of 0.08, which is
    one standard error from zero."""
    x, variance = rng.normal(size=400), rng.uniform(0.5, 2, 400)
    truth = rng.normal(x, 0.08**0.5)
    table = {"x": x, "y": rng.normal(truth, np.sqrt(variance)), "D": variance}
    fit = partial(js.smallarea.fay_herriot, "y ~ x", table, variance="D")
    yield from _list_intervals("`fay_herriot`", fit, truth)


def _prepare_direct_fit(units: dict[str, Any], **design: Any) -> Any:
    """`fay_herriot` on the means of y by area, which are computed at most once."""
    estimate = cache(lambda: js.mean(js.Design(units, **design), "y", by="area"))
    return lambda **options: (
        js.smallarea.fay_herriot(
            "y ~ x", AREA_TABLE, direct=estimate(), **options
        ).areas
    )


def draw_skewed_direct(rng: Random) -> Intervals:
    """Lognormal outcomes with a log-scale deviation of 1, around area means
    exp(3 + 0.3 x + u). The deviation of u is 0.3."""
    truth, area = np.exp(rng.normal(3 + 0.3 * X, 0.3)), AREAS.repeat(SAMPLE_SIZES + 1)
    fit = _prepare_direct_fit(
        {"area": area, "y": truth[area] * rng.lognormal(-0.5, 1, len(area))}
    )
    yield "`fay_herriot` of `direct`: areas", fit, truth
    yield "`fay_herriot` of `direct`, log: areas", partial(fit, scale="log"), truth


def draw_rare_direct(rng: Random) -> Intervals:
    """Shares with the logit -2.8 + 0.9 x + u, where u has a deviation of 0.5."""
    truth = expit(rng.normal(-2.8 + 0.9 * X, 0.5))
    area = AREAS.repeat(5 * SAMPLE_SIZES)
    fit = _prepare_direct_fit({"area": area, "y": rng.binomial(1, truth[area])})
    yield "`fay_herriot` of `direct`: areas", fit, truth
    yield (
        "`fay_herriot` of `direct`, arcsine: areas",
        partial(fit, scale="arcsine"),
        truth,
    )


def draw_weighted_direct(rng: Random) -> Intervals:
    """Shares with the logit -1 + 0.5 x + u, where u has a deviation of 0.7. The weights
    are lognormal with a log-scale deviation of 1."""
    truth, area = expit(rng.normal(-1 + 0.5 * X, 0.7)), AREAS.repeat(SAMPLE_SIZES + 1)
    units = {
        "area": area,
        "y": rng.binomial(1, truth[area]),
        "w": rng.lognormal(0, 1, len(area)),
    }
    yield (
        "`fay_herriot` of `direct`: areas",
        _prepare_direct_fit(units, weights="w"),
        truth,
    )


def draw_clustered_direct(rng: Random) -> Intervals:
    """Half of the areas have 3 clusters of 20, and half 30 clusters of 2. The
    intraclass correlation is 0.15, and the area effects have a deviation of 0.3."""
    is_rural, area, truth = AREAS % 2 == 0, AREAS.repeat(60), rng.normal(X, 0.3)
    cluster = 30 * area + np.arange(len(area)) % np.where(is_rural, 3, 30)[area]
    effects = rng.normal(0, 0.15**0.5, 30 * AREA_COUNT)
    units = {
        "area": area,
        "cluster": cluster,
        "y": rng.normal(truth[area] + effects[cluster], 0.85**0.5),
    }
    fit = cache(_prepare_direct_fit(units, strata="area", clusters="cluster"))
    for count, mask in (3, is_rural), (30, ~is_rural):
        name = f"`fay_herriot` of `direct`: areas of {count} clusters"
        yield name, lambda mask=mask: fit()[mask], truth[mask]


def _draw_units(rng: Random) -> tuple[pd.DataFrame, pd.DataFrame, Any]:
    """The census, the sample, and `nested_error` on them."""
    area = AREAS.repeat(AREA_SIZE)
    x, effects = rng.normal(X[area]), rng.normal(0, 0.5**0.5, AREA_COUNT)
    y = rng.normal(x + effects[area])
    census = pd.DataFrame({"area": area, "x": x, "y": y, "bent": y + np.sin(2 * x)})
    sample = census[np.arange(len(area)) % AREA_SIZE < SAMPLE_SIZES[area]]
    sample["w"] = rng.uniform(1, 3, len(sample))
    options = {"area": "area", "population": census, "seed": _draw_seed(rng)}
    return census, sample, partial(js.smallarea.nested_error, data=sample, **options)


def draw_unit_level(rng: Random) -> Intervals:
    """Areas of 40 units, of which 2 to 8 are sampled; the area variance is 0.5 and the
    unit variance 1. The spline's outcome has a sine wave added."""
    census, sample, fit = _draw_units(rng)
    truth, linear = census.groupby("area").mean(), partial(fit, "y ~ x")
    means, variances = truth["y"].to_numpy(), {"area": 0.5, "residual": 1.0}
    yield from _list_intervals("`nested_error`", linear, means, variances)
    variants: dict[str, Any] = {
        "ml": {"method": "ml"},
        "weights": {"weights": "w"},
        "bootstrap of 50": {"mse": "bootstrap", "replicates": 50},
    }
    for name, options in variants.items():
        call = partial(linear, **options)
        yield from _list_intervals(f"`nested_error`, {name}", call, means)
    spline = partial(fit, "bent ~ 1", spline="x", knots=10)
    yield from _list_intervals(
        "`nested_error`, spline", spline, truth["bent"].to_numpy()
    )

    def fit_direct() -> Any:
        design = js.Design(sample, strata="area", population=AREA_SIZE)
        direct = js.mean(design, "y", by="area")
        return js.smallarea.fay_herriot("y ~ x", truth.reset_index(), direct=direct)

    yield from _list_intervals("`fay_herriot`, smoothed `direct`", fit_direct, means)


def draw_hard_units(rng: Random) -> Intervals:
    """Areas of 200 units, of which 2 to 8 are sampled. One outcome is lognormal, one is
    an event with a share of 0.1, and one has lognormal weights of deviation 1."""
    area = AREAS.repeat(200)
    x = rng.normal(X[area] / 2)
    eta = 0.3 * x + rng.normal(0, 0.3, AREA_COUNT)[area]
    outcomes = {
        "skewed": rng.lognormal(eta),
        "rare": rng.binomial(1, expit(2 * eta - 2.4)),
        "weighted": rng.normal(2 * eta),
    }
    mask = np.arange(len(area)) % 200 < SAMPLE_SIZES[area]
    sample = {
        name: values[mask]
        for name, values in (outcomes | {"x": x, "area": area}).items()
    }
    sample["w"] = rng.lognormal(0, 1, mask.sum())
    means = {"area": AREAS, "x": np.bincount(area, x) / 200, "size": 0 * AREAS + 200}
    fit = partial(
        js.smallarea.nested_error, data=sample, area="area", means=means, size="size"
    )
    for name, values in outcomes.items():
        call = partial(fit, f"{name} ~ x", weights="w" if name == "weighted" else None)
        yield from _list_intervals(
            f"`nested_error`, {name}", call, np.bincount(area, values) / 200
        )


def draw_posterior(rng: Random) -> Intervals:
    """As `area_level` and `unit_level`."""
    (fit, truth), (census, _, nested) = _draw_direct_estimates(rng), _draw_units(rng)
    options = {"method": "bayes", "draws": 250}
    for prior, variances in (("flat", {"area": 2.0}), ("matching", None)):
        call = partial(fit, "y ~ x", prior=prior, **options)
        yield from _list_intervals(
            f"`fay_herriot`, bayes, {prior}", call, truth, variances
        )
    yield from _list_intervals(
        "`nested_error`, bayes",
        partial(nested, "y ~ x", **options),
        census.groupby("area")["y"].mean().to_numpy(),
        {"area": 0.5},
    )


def _prepare_integration(rng: Random, small: dict[str, Any], **design: Any) -> Any:
    """`integrate` with a large survey of 20 units an area, and 10 replicates."""
    large = {"area": AREAS[:30].repeat(20), "x": rng.normal(size=600)}
    options = {"area": "area", "replicates": 10, "seed": _draw_seed(rng)}
    return cache(
        lambda: js.smallarea.integrate(
            "y ~ x",
            js.Design(small, **design),
            js.Design(large, strata="area"),
            **options,
        )
    )


def draw_two_surveys(rng: Random) -> Intervals:
    """A logistic model with the intercept -2 and an area deviation of 0.5. The large
    survey has 20 units an area, and the bootstrap has 10 replicates."""
    effects, area, x = (
        rng.normal(-2, 0.5, 30),
        AREAS[:30].repeat(8),
        rng.normal(size=240),
    )
    fit = _prepare_integration(
        rng, {"area": area, "x": x, "y": rng.binomial(1, expit(x + effects[area]))}
    )
    yield (
        "`integrate`: areas",
        lambda: fit().areas,
        expit(effects[:, None] + NODES) @ NODE_WEIGHTS,
    )
    yield "`integrate`", fit, {"x": 1.0}


def draw_complex_small_survey(rng: Random) -> Intervals:
    """As `two_surveys`, with the intercept -0.8. Each area has 2 clusters of 8, whose
    effects have a deviation of 0.8. A fifth of the people, with odds 4.5 times as high,
    are half of the small survey, and cannot be identified in the large one."""
    effects, cluster = rng.normal(-0.8, 0.5, 30), np.arange(60).repeat(8)
    x, is_oversampled = rng.normal(size=480), rng.random(480) < 0.5
    eta = 0.6 * x + 1.5 * is_oversampled + rng.normal(effects.repeat(2), 0.8)[cluster]
    small = {
        "area": cluster // 2,
        "cluster": cluster,
        "x": x,
        "y": rng.binomial(1, expit(eta)),
    }
    small["w"] = np.where(is_oversampled, 1, 4)
    fit = _prepare_integration(
        rng, small, weights="w", strata="area", clusters="cluster"
    )
    others, group = (
        expit(effects[:, None] + NODES + s) @ NODE_WEIGHTS for s in (0, 1.5)
    )
    yield "`integrate`: areas", lambda: fit().areas, 0.8 * others + 0.2 * group


def _list_indicator_intervals(
    rng: Random, area_deviation: float, oversampling: float, indicators: list[str]
) -> Intervals:
    """Areas of 100 units, with a poverty rate near 0.2; five areas are unsampled."""
    area, threshold = AREAS.repeat(100), np.exp(8.5)
    x = rng.normal(X[area] / 2)
    effects = rng.normal(9, area_deviation, AREA_COUNT)
    income = rng.lognormal(0.3 * x + effects[area], 0.5)
    is_poor = income < threshold
    rate = (
        np.where(is_poor, oversampling, 1)
        * (0.015 * SAMPLE_SIZES * (AREAS % 10 > 0))[area]
    )
    rate /= 0.8 + 0.2 * oversampling
    mask = rng.random(len(area)) < rate
    sample = {"area": area[mask], "x": x[mask], "income": income[mask]}
    fit = partial(
        js.smallarea.predict_indicators,
        "income ~ x",
        sample,
        population={"area": area, "x": x},
        area="area",
        threshold=threshold,
        weights=1 / rate[mask] if oversampling > 1 else None,
        replicates=20,
        seed=_draw_seed(rng),
    )
    values = {
        "mean": income,
        "poverty_rate": is_poor,
        "poverty_gap": is_poor * (1 - income / threshold),
    }
    for name in indicators:
        truth = np.bincount(area, values[name]) / 100
        yield from _list_intervals(
            f"`predict_indicators`, {name}", partial(fit, indicator=name), truth
        )


def draw_poverty(rng: Random) -> Intervals:
    """Lognormal incomes with area and unit deviations of 0.25 and 0.5, and a poverty
    rate near 0.2. Areas have 100 units, of which 0 to 12 are sampled on average. The
    bootstrap has 20 replicates."""
    yield from _list_indicator_intervals(
        rng, 0.25, 1, ["mean", "poverty_rate", "poverty_gap"]
    )


def draw_oversampled_poverty(rng: Random) -> Intervals:
    """As `poverty`, but the poor are sampled at three times the rate of the others."""
    yield from _list_indicator_intervals(rng, 0.25, 3, ["poverty_rate"])


def draw_uniform_poverty(rng: Random) -> Intervals:
    """As `poverty`, but with an area deviation of 0.08, often estimated as zero."""
    yield from _list_indicator_intervals(rng, 0.08, 1, ["poverty_rate"])


SETTINGS = [
    Looped("area_level", "50 areas", draw_area_level, 500),
    Looped("weak_area_effects", "400 areas", draw_weak_effects),
    Looped("skewed_direct", "50 × 6", draw_skewed_direct),
    Looped("rare_direct", "50 × 25", draw_rare_direct),
    Looped("weighted_direct", "50 × 6", draw_weighted_direct),
    Looped("clustered_direct", "50 × 60", draw_clustered_direct),
    Looped("unit_level", "50 × 5", draw_unit_level, 500),
    Looped("hard_unit_level", "50 × 5", draw_hard_units),
    Looped("area_posterior", "50 areas", draw_posterior, 250),
    Looped("two_surveys", "30 × 8", draw_two_surveys),
    Looped("complex_small_survey", "30 × 16", draw_complex_small_survey),
    Looped("poverty", "50 × 7", draw_poverty),
    Looped("oversampled_poverty", "50 × 7", draw_oversampled_poverty),
    Looped("uniform_poverty", "50 × 7", draw_uniform_poverty),
]
