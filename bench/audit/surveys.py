"""Settings for design-based estimates, and weighting."""

from functools import cache, partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from harness import SEED, Intervals, Looped, Random
from scipy import linalg, special, stats

import jaxsurvey as js

STRATA, HOUSEHOLDS, TAKEN = 30, 20, 8
VILLAGES = np.linspace(200, 600, STRATA).astype(int)
SLOPE = 0.5


@cache
def people() -> pd.DataFrame:
    """Each outcome follows its model given x, and is correlated within villages."""
    random, villages = np.random.default_rng(SEED), VILLAGES.sum()
    village = np.arange(villages).repeat(HOUSEHOLDS)
    stratum, rows = np.arange(STRATA).repeat(VILLAGES)[village], len(village)
    x = random.normal(stratum / STRATA - 0.5)
    e = random.normal(0, 0.1**0.5, villages)[village] + random.normal(0, 0.9**0.5, rows)
    eta, u = SLOPE * x, special.ndtr(e)
    latent, odds = eta + special.logit(u), np.exp(eta)
    return pd.DataFrame(
        {
            "stratum": stratum,
            "village": village,
            "weight": VILLAGES[stratum] / 2 * HOUSEHOLDS / TAKEN,
            "x": x,
            "size": 10 + x,
            "sex": random.integers(2, size=rows),
            "group": random.integers(4, size=rows),
            "gaussian": 5 + eta + e,
            "binomial": 1 * (latent > 0),
            "ordinal": np.digitize(latent, [-1, 1]),
            "multinomial": np.digitize(u * (2 + odds), [1, 2]),
            "poisson": stats.poisson.ppf(u, odds),
            "gamma": special.gammaincinv(2, u) * odds,
            "rare": 1 * (e > 1.88),
        }
    )


@cache
def truth() -> dict[str, Any]:
    frame = people()
    y = frame["gaussian"]
    return {
        "mean": y.mean(),
        "total": y.sum(),
        "ratio": y.sum() / frame["size"].sum(),
        "groups": y.groupby(frame["group"]).mean().to_numpy(),
        "quantiles": frame["gamma"].quantile([0.5, 0.9]).to_dict(),
        "means": frame.mean(),
        "controls": frame[["x", "sex"]].sum().to_dict(),
        "cells": frame["group"].value_counts().to_dict(),
    }


def _village_sample(random: Random) -> tuple[pd.DataFrame, js.Design, int]:
    """The rows, their design, and a seed for whatever resamples them."""
    firsts = np.cumsum(VILLAGES) - VILLAGES
    chosen = firsts[:, None] + [random.choice(n, 2, replace=False) for n in VILLAGES]
    inside = random.random((2 * STRATA, HOUSEHOLDS)).argsort(1)[:, :TAKEN]
    rows = people().take((HOUSEHOLDS * chosen.reshape(-1, 1) + inside).ravel())
    rows["responded"] = random.logistic(size=len(rows)) < 1 + 0.7 * rows["x"]
    rows["by_group"] = random.random(len(rows)) < 0.5 + 0.1 * rows["group"]
    rows["linearly"] = random.random(len(rows)) < 1 / (1.6 - 0.3 * rows["sex"])
    design = js.Design(rows, weights="weight", strata="stratum", clusters="village")
    return rows, design, int(random.integers(2**31))


def villages(random: Random) -> Intervals:
    """From 240,000 people, 2 villages in each of 30 strata of unequal size, and 8
    people in each. The intraclass correlation is 0.1. Quantiles and empirical
    likelihood are of a skewed outcome, and a domain holds a quarter of the rows."""
    design, known = _village_sample(random)[1], truth()
    means, groups = known["means"], known["groups"]
    by_group = cache(lambda: js.mean(design, "gaussian", by="group"))
    yield "`mean`", lambda: js.mean(design, "gaussian"), known["mean"]
    yield "`total`", lambda: js.total(design, "gaussian"), known["total"]
    yield "`ratio`", lambda: js.ratio(design, "gaussian", "size"), known["ratio"]
    yield "`mean` by domain", by_group, groups
    yield (
        "`contrast` of domains",
        lambda: by_group().contrast({1: 1, 0: -1}),
        groups[1] - groups[0],
    )
    for interval in ("logit", "beta"):
        call = partial(js.proportion, design, "rare", interval=interval)
        yield f"`proportion` of 0.03, {interval}", call, means["rare"]
    yield (
        "`quantile`",
        lambda: js.quantile(design, "gamma", [0.5, 0.9]),
        known["quantiles"],
    )
    yield (
        "`empirical_likelihood`",
        lambda: js.empirical_likelihood(design, "gamma", means={"x": means["x"]}),
        means["gamma"],
    )


def _logit(p: Any, y: Any, x: Any) -> Any:
    eta = p["level"] + p["x"] * x
    return y * eta - jnp.logaddexp(0, eta)


def _moments(p: Any, y: Any, x: Any) -> Any:
    return (y - jnp.exp(p["level"] + p["x"] * x)) * jnp.array([1, x])


def models(random: Random) -> Intervals:
    """As `villages`. Each outcome follows its regression, with a slope of 0.5."""
    design, start = _village_sample(random)[1], {"level": 0.0, "x": 0.0}
    fit = cache(lambda family: js.glm(design, f"{family} ~ x", family=family))
    for family in ("gaussian", "binomial", "poisson", "gamma", "ordinal"):
        yield f"`glm`, {family}", partial(fit, family), {"x": SLOPE}
    yield (
        "`glm`, multinomial slope",
        lambda: fit("multinomial").confint().tail(1),
        SLOPE,
    )
    yield (
        "`glm`, binomial `predict`",
        lambda: fit("binomial").predict({"x": [1.0]}),
        special.expit(SLOPE),
    )
    yield (
        "`maximize`",
        lambda: js.maximize(_logit, start, design, columns=["binomial", "x"]),
        {"x": SLOPE},
    )
    yield (
        "`solve`",
        lambda: js.solve(_moments, start, design, columns=["poisson", "x"]),
        {"x": SLOPE},
    )


def _mean_after(step: Any, *args: Any, **options: Any) -> Any:
    return lambda: js.mean(step(*args, **options), "gaussian")


def weighting(random: Random) -> Intervals:
    """As `villages`, for the mean. Controls are the true totals of two columns. About
    70% respond, in the way that each adjustment assumes."""
    _, design, seed = _village_sample(random)
    known, size = truth(), len(people())
    steps = {
        f"`calibrate`, {method}": _mean_after(
            design.calibrate, known["controls"], size=size, method=method, bounds=bounds
        )
        for method, bounds in {
            "linear": None,
            "raking": None,
            "empirical_likelihood": None,
            "logit": (0.5, 2),
            "truncated": (0.5, 2),
        }.items()
    }
    adjusted = cache(lambda: design.adjust_nonresponse("responded", formula="x"))
    chain = cache(
        lambda: adjusted().calibrate(known["controls"], size=size, method="raking")
    )
    steps |= {
        "`poststratify`": _mean_after(design.poststratify, "group", known["cells"]),
        "`adjust_nonresponse`, model": _mean_after(adjusted),
        "`adjust_nonresponse`, cells": _mean_after(
            design.adjust_nonresponse, "by_group", cells="group"
        ),
        "`single_stage_weighting`": _mean_after(
            design.single_stage_weighting, "linearly", known["controls"], size=size
        ),
        "Nonresponse, then raking": _mean_after(chain),
        "The same, by 50 bootstrap replicates": _mean_after(
            lambda: chain().with_replicates("bootstrap", replicates=50, seed=seed)
        ),
    }
    for name, call in steps.items():
        yield name, call, known["mean"]


def response_cells(random: Random) -> Intervals:
    """A simple random sample, of which about 70% respond by a logistic model."""
    x, e = random.normal(size=(2, 250))
    rows = {"x": x, "y": SLOPE * x + e, "r": random.logistic(size=250) < 1 + 0.7 * x}
    options = {"responded": "r", "formula": "x", "seed": int(random.integers(2**31))}
    yield (
        "`nonresponse_cells`, 5 cells",
        lambda: js.nonresponse_cells(js.Design(rows), "y", cells=[5], **options),
        0.0,
    )


def replicates(random: Random) -> Intervals:
    """As `villages`, for the ratio."""
    _, design, seed = _village_sample(random)
    for method in ("jackknife", "brr", "fay", "bootstrap"):
        yield (
            f"`with_replicates`, {method}",
            lambda method=method: js.ratio(
                design.with_replicates(method, seed=seed), "gaussian", "size"
            ),
            truth()["ratio"],
        )


@cache
def firms() -> pd.DataFrame:
    random = np.random.default_rng(SEED)
    size = random.gamma(4, 25, 1000) + 10
    sales = 3 * size + 4 * np.sqrt(size) * random.normal(size=1000)
    return pd.DataFrame({"size": size, "y": sales, "town": np.arange(1000) // 20})


def selections(random: Random) -> Intervals:
    """The mean of 1,000 firms in 50 towns. At this sampling fraction the finite
    population correction matters; the last row has a producer's 32 columns."""
    frame, n = firms().copy(), 200
    frame["w"] = frame["size"].sum() / (n * frame["size"])
    shuffled = frame.take(random.permutation(len(frame)))
    passed = np.floor(np.cumsum(1 / shuffled["w"].to_numpy()) + random.random())
    poisson = frame[random.random(len(frame)) * frame["w"] < 1]
    towns = shuffled[shuffled["town"].isin(random.choice(50, 20, replace=False))]
    signs, place = linalg.hadamard(32)[1:], np.arange(40)
    factors = 1 + (signs[place % 31] - signs[(place + 1) % 31]) / 2**1.5
    columns = [f"r{k}" for k in range(32)]
    produced = pd.DataFrame(factors, columns=columns)
    produced["y"] = random.choice(frame["y"], len(place))
    designs = {
        "Simple random": lambda: js.Design(shuffled[:n], population=len(frame)),
        "Two stages": lambda: js.Design(
            towns.groupby("town").head(10).reset_index(),
            clusters=["town", "index"],
            population=[50, 20],
        ),
        "Poisson": lambda: js.Design(poisson, weights="w", selection="poisson"),
        "PPS": lambda: js.Design(
            shuffled[np.diff(passed, prepend=0) > 0], weights="w", selection="pps"
        ),
        "Successive differences of 40": lambda: js.Design(produced).with_replicates(
            "successive_differences", columns=columns
        ),
    }
    for name, design in designs.items():
        yield name, lambda design=design: js.mean(design(), "y"), frame["y"].mean()


def likelihood_posterior(random: Random) -> Intervals:
    """A simple random sample of a gamma outcome with shape 2."""
    design = js.Design({"y": random.gamma(2, size=100)})
    options = {"method": "bayes", "seed": int(random.integers(2**31))}
    call = partial(js.empirical_likelihood, design, "y", **options)
    yield "`empirical_likelihood`, bayes", call, 2.0


SETTINGS = [
    Looped("villages", "60 × 8", villages),
    Looped("selections", "200 firms", selections),
    Looped("models", "60 × 8", models),
    Looped("replicates", "60 × 8", replicates),
    Looped("weighting", "60 × 8", weighting),
    Looped("response_cells", "250", response_cells),
    Looped("likelihood_posterior", "100", likelihood_posterior, 400),
]
