"""An analysis gives the same figures on concrete data and under `jit(vmap(...))`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx

import jaxsurvey as js
from jaxsurvey.core.execution import jit, use_tier
from jaxsurvey.core.status import Status

pytestmark = pytest.mark.usefixtures("x64")

LEVELS = {"h": list("pqrs"), "sex": ["f", "m"], "age": ["young", "middle", "old"]}
LAYOUT = {"weights": "w", "strata": "h", "clusters": "psu"}
MARGINS = {
    "sex": {"f": 0.5, "m": 0.5},
    "age": {"young": 0.3, "middle": 0.4, "old": 0.3},
}


def generate_columns(seed):
    """4 strata of 5 clusters with unequal weights, and a random number of rows."""
    random, psu = np.random.default_rng(seed), np.arange(160) // 8
    x = random.normal(size=160)
    y = np.exp(x / 2 + random.normal(size=20)[psu] / 3 + random.normal(size=160) / 2)
    return {
        "h": psu // 5,
        "psu": 7 * (psu % 5),
        "row": np.arange(160),
        "w": random.lognormal(2, 0.8, 20)[psu],
        "x": x,
        "y": y,
        "partial": np.where(random.random(160) < 0.1, np.nan, y),
        "sex": random.integers(2, size=160),
        "age": random.integers(3, size=160),
        "responded": random.logistic(size=160) < 1 + x / 2,
        "mask": (random.random(160) < 0.9) & (psu != seed % 20),
    }


def collect_figures(analyse, columns):
    table = js.Table(columns, levels=LEVELS, row_mask=columns["mask"])
    figures = []
    for result in analyse(table):
        limits = result.confint(0.9)
        vectors = result.estimate, result.se, result.df, limits["lower"], limits.upper
        figures.append([*(vector.to_numpy() for vector in vectors), result.status])
    return figures


def trace_figures(analyse, samples):
    batch = {name: np.stack([each[name] for each in samples]) for name in samples[0]}
    with use_tier("numpy"):
        return jit(jax.vmap(partial(collect_figures, analyse)))(batch)


def analyse_weighted(table):
    design = js.Design(table, **LAYOUT, population=[12, 30])
    design = design.adjust_nonresponse("responded", formula="x")
    design = design.calibrate(MARGINS, size=1500, method="raking")
    means = js.mean(design.subset("x > -1"), "y", by="age")
    return means, means.contrast({"old": 1, "young": -1})


def analyse_summaries(table):
    design = js.Design(table, **LAYOUT).assign(high="y > 1.5")
    by_sex = js.ratio(design, "partial", "abs(x)", by="sex", missing="drop")
    return (
        js.total(design, ["y", "age"]),
        js.proportion(design, ["high", "y > 99"], by="sex"),
        js.quantile(design, "y", [0.3, 0.5], by="sex"),
        by_sex.apply(lambda e: jnp.log(e["m"] / e["f"])),
    )


def analyse_models(table):
    def compute_loglik(parameters, y, x):
        return -((y - parameters["level"] - parameters["slope"] * x) ** 2)

    design = js.Design(table, **LAYOUT).adjust_nonresponse("responded", cells="sex")
    fit = js.glm(design, "I(y > 1) ~ x + age", family="binomial")
    start = {"level": 0, "slope": 0}
    return (
        fit.exponentiate(),
        fit.predict({"x": [1.0], "age": ["old"]}),
        js.maximize(compute_loglik, start, design, columns=["y", "x"]),
    )


def analyse_replicates(table):
    design = js.Design(table, **LAYOUT).poststratify("sex", {"f": 700, "m": 800})
    return [js.mean(design.with_replicates("jackknife"), "y", by="age")]


def analyse_other_designs(table):
    table = table.assign({"stratum": "where(row < 8, 9, row // 40)"})
    lonely = LAYOUT | {"strata": "stratum", "clusters": "cluster"}
    table = table.assign({"cluster": "row // 8", "inverse": "1 + w"})
    designs = [
        js.Design(table, **lonely, lonely=rule) for rule in ("adjust", "average")
    ]
    designs += [js.Design(table, weights="inverse", selection="poisson").trim(25)]
    return [js.total(design, "y", by="sex") for design in designs]


@pytest.mark.parametrize(
    "analyse",
    [
        analyse_weighted,
        analyse_summaries,
        analyse_models,
        analyse_replicates,
        analyse_other_designs,
    ],
)
def test_traced_figures_equal_concrete_ones(analyse):
    samples = [generate_columns(seed) for seed in (3, 8)]
    traced = trace_figures(analyse, samples)
    for index, columns in enumerate(samples):
        for actual, expected in zip(
            traced, collect_figures(analyse, columns), strict=True
        ):
            assert not actual[-1][index].any()
            actual = np.array([vector[index] for vector in actual[:-1]])
            assert actual == approx(
                np.array(expected[:-1], float), rel=1e-10, abs=1e-12, nan_ok=True
            )


def test_a_failed_replicate_has_its_cause():
    def analyse(table):
        design = js.Design(table, **LAYOUT, df="design")
        return (
            js.mean(design, "y", by="age"),
            js.mean(design.poststratify("sex", {"f": 700, "m": 800}), "x"),
            js.glm(design, "responded ~ x", family="binomial"),
        )

    valid = generate_columns(1)
    samples = [
        valid | {"age": valid["age"] % 2, "sex": 0 * valid["sex"]},
        valid | {"y": valid["partial"], "responded": valid["x"] > 0},
    ]
    means, weighted, fit = trace_figures(analyse, samples)
    assert means[-1].tolist() == [
        [0, 0, Status.EMPTY_DOMAIN],
        [Status.INVALID_DATA] * 3,
    ]
    assert np.isnan(means[0]).tolist() == (means[-1] != 0).tolist()
    assert weighted[-1].tolist() == [[Status.UNMET_CONTROL], [0]]
    assert fit[-1].tolist() == [[0, 0], [Status.SEPARATION] * 2]


def test_a_drawn_design_is_a_pytree_that_gives_the_same_estimates(people):
    sampler = js.sampling.SamplingDesign(
        people.assign(half=people.h < 4).iloc[lambda frame: frame.index % 23 > 3],
        strata="half",
        clusters="psu",
        sizes=[4, 12],
        response_probability=0.8,
    )

    def analyse(design):
        means = js.mean(
            design.adjust_nonresponse("responded", cells="sex"), "y", by="age"
        )
        return means.to_frame().to_numpy()

    def draw_and_analyse(key):
        return sampler(key), analyse(sampler(key))

    with use_tier("numpy"):
        padded, traced = jit(draw_and_analyse)(jax.random.key(5))
    expected = analyse(sampler.draw_sample(seed=5))
    assert traced == approx(expected, rel=1e-10)
    assert analyse(padded) == approx(expected, rel=1e-10)


def test_a_fixed_design_takes_traced_outcomes(weighted, people):
    def estimate(y):
        return js.mean(weighted.assign(y=y), "y", by="sex").to_frame().to_numpy()

    y = people.x.to_numpy() ** 2
    with use_tier("numpy"):
        assert jit(estimate)(y) == approx(estimate(y), rel=1e-10)


def test_a_step_that_cannot_be_traced_names_the_remedy():
    def analyse(table):
        return [js.mean(js.Design(table, **LAYOUT).with_replicates("bootstrap"), "y")]

    with pytest.raises(js.SurveyError, match=r"js\.simulation\.external"):
        trace_figures(analyse, [generate_columns(1)])
