"""Settings for nonprobability samples."""

from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
from harness import SEED, BuiltIn, Intervals, Looped, Random
from scipy.special import expit

import jaxsurvey as js

UNIT_COUNT, INTERCEPT, SLOPE = 10_000, -3.2, 0.5


@cache
def generate_population() -> pd.DataFrame:
    random = np.random.default_rng(SEED)
    x, e = random.normal(size=(2, UNIT_COUNT))
    inclusion = expit(-3.2 + 0.3 * x)
    return pd.DataFrame({"x": x, "y": 1 + x + e, "pi": inclusion, "w": 1 / inclusion})


@cache
def generate_large_population() -> pd.DataFrame:
    x, e, a, b, c = np.random.default_rng(SEED).normal(size=(5, 100_000))
    outcomes = {
        "y": 1 + x + e,
        "curved": 1 + x + x**2 / 2 + e,
        "skewed": np.exp(e - x / 2),
        "rare": x / 2 + e > 2.3,
        "confounded": x + a + b + c + e,
    }
    return pd.DataFrame({"x": x, "a": a, "b": b, "c": c, **outcomes})


def _draw_poisson(random: Random, table: pd.DataFrame, probability: Any) -> Any:
    return table[random.random(len(table)) < probability]


def _draw_simple_reference(random: Random, row_count: int) -> js.Design:
    population = generate_large_population()
    table = population.iloc[random.choice(len(population), row_count, replace=False)]
    return js.Design(table.assign(w=len(population) / row_count), weights="w")


def _draw_panel(random: Random) -> tuple[Any, pd.DataFrame, js.Design, int]:
    """Return `fit` on new samples, the volunteers, the reference and a seed."""
    population, seed = generate_population(), int(random.integers(2**31))
    participation = expit(INTERCEPT + SLOPE * population["x"])
    volunteers = _draw_poisson(random, population, participation)
    sample = _draw_poisson(random, population, population["pi"])
    reference = js.Design(sample, weights="w", selection="poisson")
    fit = partial(js.nonprob.fit, "x", volunteers, reference=reference, seed=seed)
    return cache(fit), volunteers, reference, seed


def _list_slope_and_mean(name: str, fit: Any) -> Intervals:
    mean = generate_population()["y"].mean()
    yield f"`nonprob.fit`, {name}", fit, {"x": SLOPE}
    yield f"`nonprob.fit`, {name}: mean", lambda: js.mean(fit().design, "y"), mean


def _build_mean_row(name: str, fit: Any, outcome: str = "y") -> tuple[str, Any, Any]:
    truth = generate_large_population()[outcome].mean()
    return name, lambda: js.mean(fit().design, outcome), truth


def _build_robust_row(name: str, fit: Any, outcome: str, **options: Any) -> Any:
    truth = generate_large_population()[outcome].mean()
    estimate = partial(js.nonprob.doubly_robust, f"{outcome} ~ x", **options)
    return f"`nonprob.doubly_robust`, {name}", lambda: estimate(fit()), truth


def draw_panel(random: Random) -> Intervals:
    """Of 10,000 people, about 440 volunteer, by a logistic model with a slope of 0.5,
    and 410 are in a Poisson reference. The outcome is linear in x."""
    (fit, volunteers, reference, seed), population = (
        _draw_panel(random),
        generate_population(),
    )
    for method in ("pseudo", "stacked_one_step", "calibrated"):
        yield from _list_slope_and_mean(method, partial(fit, method=method))
    yield from _list_slope_and_mean("ilr", partial(fit, reference_probability="pi"))
    totals = {"Intercept": UNIT_COUNT, "x": population["x"].sum()}
    fit_totals = cache(partial(js.nonprob.fit, "x", volunteers, reference=totals))
    yield from _list_slope_and_mean("totals", fit_totals)
    fit_default, nonprob = partial(fit, method="stacked_one_step"), js.nonprob
    means = {
        "`nonprob.mean`, horvitz_thompson": lambda: nonprob.mean(
            "y", fit_default(), form="horvitz_thompson"
        ),
        "`nonprob.impute`": lambda: nonprob.impute(
            "y ~ x", volunteers, reference=reference
        ),
        "`nonprob.empirical_likelihood`": lambda: nonprob.empirical_likelihood(
            "y", fit_default()
        ),
        "`nonprob.doubly_robust`": lambda: nonprob.doubly_robust(
            "y ~ x", fit_default()
        ),
        "The same, by 50 bootstrap replicates": lambda: nonprob.doubly_robust(
            "y ~ x", fit_default(), replicates=50, seed=seed
        ),
    }
    for name, call in means.items():
        yield name, call, population["y"].mean()
    yield (
        "`quantile` of volunteers",
        lambda: js.quantile(fit_default().design, "y"),
        population["y"].median(),
    )
    yield (
        "`glm` of volunteers",
        lambda: js.glm(fit_default().design, "y ~ x"),
        {"x": np.polyfit(population["x"], population["y"], 1)[0]},
    )


def draw_panel_posterior(random: Random) -> Intervals:
    """As `panel`."""
    fit = partial(_draw_panel(random)[0], method="bayes", reference_probability="pi")
    yield from _list_slope_and_mean("bayes", partial(fit, draws=250))
    yield from _list_slope_and_mean("variational", partial(fit, sampler="variational"))


def draw_low_overlap(random: Random) -> Intervals:
    """Of 100,000 people, about 950 volunteer, with a logistic slope of 1.5, so their
    weights are very unequal. The reference is a simple random sample. The outcome is
    linear or quadratic in x, and every outcome model is linear."""
    population = generate_large_population()
    volunteers = _draw_poisson(random, population, expit(-5.7 + 1.5 * population["x"]))
    reference = _draw_simple_reference(random, 1000)
    fit = cache(partial(js.nonprob.fit, "x", volunteers, reference=reference))
    yield "`nonprob.fit`, default", fit, {"x": 1.5}
    yield _build_mean_row("`mean` of volunteers", fit)
    yield _build_robust_row("correct outcome model", fit, "y")
    yield _build_robust_row("wrong outcome model", fit, "curved")
    yield (
        "`nonprob.empirical_likelihood`, quadratic outcome",
        lambda: js.nonprob.empirical_likelihood("curved", fit()),
        population["curved"].mean(),
    )


def draw_difficult_outcomes(random: Random) -> Intervals:
    """About 530 of 100,000 people volunteer, with a logistic slope of 0.6. One outcome
    is lognormal and largest where participation is lowest. Another is an event with a
    rate of 2%."""
    population = generate_large_population()
    volunteers = _draw_poisson(random, population, expit(-5.4 + 0.6 * population["x"]))
    reference = _draw_simple_reference(random, 1000)
    fit = cache(partial(js.nonprob.fit, "x", volunteers, reference=reference))
    for outcome, family in (("skewed", "gamma"), ("rare", "binomial")):
        yield _build_mean_row(f"`mean` of volunteers, {outcome}", fit, outcome)
        yield _build_robust_row(outcome, fit, outcome, family=family)
        yield (
            f"`nonprob.impute`, {outcome}",
            partial(
                js.nonprob.impute,
                f"{outcome} ~ x",
                volunteers,
                reference=reference,
                family=family,
            ),
            population[outcome].mean(),
        )


def draw_weighted_reference(random: Random) -> Intervals:
    """About 1,600 of 100,000 people volunteer. The reference oversamples x > 1
    fivefold, a third of it does not respond, depending on x, and its weights are
    adjusted by a response model and raked. ILR knows π_r, or models it wrongly."""
    population = generate_large_population()
    population = population.assign(pi=np.where(population["x"] > 1, 0.05, 0.01))
    volunteers = _draw_poisson(random, population, expit(-4.3 + 0.6 * population["x"]))
    sample = _draw_poisson(random, population, population["pi"])
    responded = random.random(len(sample)) < expit(0.5 + 0.6 * sample["x"])
    design = js.Design(sample, weights=1 / sample["pi"], selection="poisson")
    reference = design.adjust_nonresponse(responded, formula="x").calibrate(
        {"a": population["a"].sum()}, size=len(population), method="raking"
    )
    for name, options in {
        "default": {},
        "ilr, known π_r": {"reference_probability": "pi"},
        "ilr, modelled π_r": {"method": "ilr"},
    }.items():
        fit = partial(js.nonprob.fit, "x", volunteers, reference=reference, **options)
        yield _build_mean_row(f"`nonprob.fit`, {name}: mean", fit)


def draw_unequal_reference(random: Random) -> Intervals:
    """About 1,000 of 100,000 people volunteer, with a logistic slope of 0.6. The
    reference's weights are lognormal with a CV of 1.3, and largest where participation
    is highest."""
    population = generate_large_population()
    volunteers = _draw_poisson(random, population, expit(-4.8 + 0.6 * population["x"]))
    inclusion = np.minimum(0.003 * np.exp(-0.6 * population.x + 0.8 * population.a), 1)
    sample = _draw_poisson(random, population.assign(w=1 / inclusion), inclusion)
    reference = js.Design(sample, weights="w")
    fit = cache(partial(js.nonprob.fit, "x", volunteers, reference=reference))
    yield "`nonprob.fit`, default", fit, {"x": 0.6}
    yield _build_mean_row("`mean` of volunteers", fit)
    yield _build_robust_row("correct outcome model", fit, "y")


def draw_weak_confounders(random: Random) -> Intervals:
    """About 1,800 of 100,000 people volunteer. Participation has one strong predictor
    and three weak ones, and the outcome depends on all four equally."""
    population = generate_large_population()
    eta = -4.1 + population[["x", "a", "b", "c"]] @ [0.4, 0.06, 0.06, 0.06]
    volunteers = _draw_poisson(random, population, expit(eta))
    reference = _draw_simple_reference(random, 500)
    fit = partial(js.nonprob.select, "x + a + b + c", volunteers, reference=reference)
    yield _build_mean_row("`nonprob.select`: mean", fit, "confounded")


SETTINGS = [
    Looped("panel", "440 and 410", draw_panel, 2000),
    Looped("panel_posterior", "440 and 410", draw_panel_posterior, 400),
    BuiltIn(
        "references",
        "2,100 and 2,000",
        "The `nonprobability` study at a 10% reference and high overlap, with π_r "
        "modelled, or with a reference of 100 clusters.",
        "nonprobability",
        {
            "fractions": [0.1],
            "overlaps": ["high"],
            "variants": ["modelled", "clusters"],
        },
        {
            f"`nonprob.fit`, {method}, {reference}: mean": f"estimator == '{method}' "
            f"and reference == '{reference}' and target == 'mean'"
            for reference in ("modelled", "clusters")
            for method in ("stacked_one_step", "ilr")
        },
    ),
    Looped("low_overlap", "950 and 1,000", draw_low_overlap),
    Looped("volunteer_outcomes", "530 and 1,000", draw_difficult_outcomes),
    Looped("weighted_reference", "1,600 and 1,150", draw_weighted_reference),
    Looped("unequal_reference", "1,000 and 490", draw_unequal_reference),
    Looped("weak_confounders", "1,800 and 500", draw_weak_confounders),
]
