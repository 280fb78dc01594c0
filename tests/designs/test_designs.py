"""Identities and properties of variances, by linearisation and by replicates."""

import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import jaxsurvey as js
from jaxsurvey.core.execution import use_tier
from jaxsurvey.core.execution.tiers import clear_programs

LAYOUT = {"weights": "w", "strata": "h", "clusters": "psu"}
SEXES = {"sex": {"f": 1250, "m": 1150}}


def figures(result):
    return result.to_frame()[["estimate", "se"]].to_numpy()


@pytest.mark.usefixtures("x64")
@pytest.mark.filterwarnings("ignore:After trimming")
def test_influence_is_the_derivative_through_every_step(people):
    d = js.Design(people, **LAYOUT).adjust_nonresponse("answered", formula="x")
    d = d.calibrate(SEXES | {"x": 50}, method="logit", bounds=(0.5, 2)).trim(20)
    y, ones = np.resize(people.y, 256), np.ones(256)
    for response in (None, 0):
        total = jax.jit(lambda m, r=response: js.designs.reweigh(d.arrays, m, r)[0] @ y)
        z = js.designs.influence(d.arrays, y[None], response)[0]
        for step in 1e-5 * np.random.default_rng(1).normal(size=(3, 256)):
            change = (total(ones + step) - total(ones - step)) / 2
            assert float(z @ step) == approx(float(change), rel=1e-6)
    np.testing.assert_allclose(z, jax.jit(jax.grad(total))(ones), 1e-7, 1e-7)


@pytest.mark.parametrize("method", ["jackknife", "brr", "fay"])
def test_replicates_give_a_total_its_exact_variance(people, method):
    d = js.Design(people, **LAYOUT, population=10)
    for by in (None, "age"):
        ours = js.total(d.with_replicates(method), ["x", "y"], by=by)
        assert ours.cov.to_numpy() == approx(js.total(d, ["x", "y"], by=by).cov)


@pytest.mark.parametrize(
    "options",
    [LAYOUT | {"population": [4, 40]}, {"weights": "w", "selection": "poisson"}],
)
def test_each_source_has_replicates_of_its_own(people, options):
    d = js.Design(people, **options)
    exact = js.total(d, "y").se.item()
    assert js.total(d.with_replicates("jackknife"), "y").se.item() == approx(exact)
    bootstrap = d.with_replicates("bootstrap", replicates=5000)
    assert js.total(bootstrap, "y").se.item() == approx(exact, rel=4 / np.sqrt(10_000))


def test_poisson_selection_has_the_horvitz_thompson_variance(people):
    d = js.Design(people, weights="w", selection="poisson")
    variance = (people.w * (people.w - 1) * people.y**2).sum()
    assert js.total(d, "y").se.item() ** 2 == approx(variance)


def test_replicates_redo_the_weighting(weighted):
    """Fay's replicates tend to the derivative as they shrink."""
    small = weighted.with_replicates("fay", rho=0.9999)
    for by in (None, "age"):
        assert js.mean(small, "y", by=by).cov.to_numpy() == approx(
            js.mean(weighted, "y", by=by).cov.to_numpy(), rel=1e-3, abs=1e-6
        )
    assert js.total(small, "sex").se.max() < 1e-4


def test_a_domain_mean_is_a_ratio_a_regression_and_a_subset(weighted, people):
    means, old = js.mean(weighted, "y", by="age"), people.age == "old"
    fit = js.glm(weighted, "y ~ 0 + age")
    assert figures(fit) == approx(figures(means))
    assert fit.cov.to_numpy() == approx(means.cov.to_numpy())
    for other in (
        js.ratio(weighted, people.y * old, 1.0 * old),
        js.mean(weighted.subset(old), "y"),
    ):
        assert figures(other)[0] == approx(figures(means)[1])


@pytest.mark.parametrize("lonely", ["adjust", "average"])
def test_sparse_domains_agree_with_subsets(people, lonely):
    table = people.assign(h=people.h.mask(people.psu == 0, 99), area=people.index % 37)
    d = js.Design(table, **LAYOUT, lonely=lonely).calibrate(SEXES | {"x": 50})
    by_area = js.total(d, "y", by="area")
    for area in (0, 20, 36):
        alone = js.total(d.subset(table.area == area), "y")
        assert figures(by_area)[area] == approx(figures(alone)[0])


def analyse(table, scale=1.0):
    d = js.Design(table, **LAYOUT)
    raked = d.calibrate({"sex": {"f": 0.5, "m": 0.5}}, size=2400 * scale)
    results = js.mean(raked, "y", by="age"), js.quantile(d, "y"), js.glm(d, "y ~ x")
    test = js.chisq_test(d, "sex", "age")
    return np.concatenate([*map(figures, results), [[test.statistic, test.pvalue]]])


@settings(max_examples=15)
@given(seed=st.integers(0, 2**32 - 1), power=st.integers(-6, 9))
def test_order_labels_and_the_scale_of_weights_change_nothing(people, seed, power):
    random = np.random.default_rng(seed)
    changed = people.assign(
        w=people.w * 10.0**power,
        h=[f"stratum {h}" for h in random.permutation(8)[people.h]],
        psu=people.psu % 2 * random.integers(1, 10**12),
    ).sample(frac=1, random_state=random)
    assert analyse(changed, 10.0**power) == approx(analyse(people), rel=1e-8)


def test_polars_frames_give_the_same(people):
    frame = pl.from_pandas(people).with_columns(pl.col("age").cast(pl.Categorical))
    assert analyse(frame) == approx(analyse(people), rel=1e-12)
    over = js.mean(js.Design(frame, **LAYOUT).subset(frame["x"] > 0), frame["y"])
    expected = js.mean(js.Design(people, **LAYOUT).subset(people.x > 0), "y")
    pd.testing.assert_frame_equal(over.to_frame(), expected.to_frame())


def test_polars_columns_keep_their_order_their_digits_and_their_first_values():
    grade = pl.Series(["low", "high"] * 3, dtype=pl.Enum(["low", "high"]))
    firm = [2**60, 2**60, 2**60 + 1, 2**60 + 1, None, None]
    frame = pl.DataFrame({"y": np.arange(6.0), "firm": firm, "list": [[1]] * 6})
    d = js.Design(frame)
    frame[0, "y"] = 99.0
    assert list(js.mean(d, "y", by=grade).estimate.items()) == [("low", 2), ("high", 3)]
    by_firm = js.mean(d, "y", by="firm", missing="drop").estimate
    assert by_firm.to_dict() == {2**60: 0.5, 2**60 + 1: 2.5}
    with pytest.raises(js.DataError, match="'list' has the type"):
        js.mean(d, "y", by="list")


def as_columns(people, replicated, scale=1.0):
    """A design with these replicates as a producer's columns, and their names."""
    (made,) = replicated.replication.sets
    columns = {
        f"r{r}": scale * people.w * made.multipliers(r) for r in range(len(made.scale))
    }
    return js.Design(people.assign(**columns), weights="w"), list(columns)


@pytest.mark.parametrize(
    ("method", "made", "remedy", "message"),
    [
        ("fay", {"rho": 0.3}, {"rho": 0.3}, "rho near 0.3"),
        ("jackknife", {}, {"multiplier": 0.5}, "stratified"),
    ],
)
def test_a_default_scale_that_the_columns_contradict_is_refused(
    people, survey, method, made, remedy, message
):
    d, names = as_columns(people, survey.with_replicates(method, **made))
    with pytest.raises(js.DataError, match=message):
        d.with_replicates(method, columns=names)
    found = js.total(d.with_replicates(method, columns=names, **remedy), "y")
    assert figures(found) == approx(figures(js.total(survey, "y")))


def test_columns_are_weights_or_factors_and_nothing_else(people):
    plain = js.Design(people, weights="w", clusters="psu").with_replicates("jackknife")
    expected = figures(js.total(plain, "y", by="sex"))
    d, names = as_columns(people, plain)
    d = d.with_replicates("jackknife", columns=names)
    assert figures(js.total(d, "y", by="sex")) == approx(expected)
    for scale in (1, 0.1):  # the second makes weights that average one
        table = people.assign(w=people.w * scale)
        d, names = as_columns(table, plain, 1 / table.w)
        with pytest.warns(js.SurveyWarning, match="taken as factors"):
            d = d.with_replicates("jackknife", columns=names)
        assert figures(js.total(d, "y", by="sex")) == approx(scale * expected)
    d, names = as_columns(people, plain, 100)
    with pytest.raises(js.DataError, match="100 times the weights"):
        d.with_replicates("jackknife", columns=names)


@pytest.mark.usefixtures("x64")
def test_an_array_design_flags_codes_that_do_not_fit():
    stratum, cluster = np.arange(8) // 4, np.arange(8) // 2

    def ok(**layout):
        return jax.jit(lambda: js.designs.single_stage(np.ones(8), **layout).ok)()

    layout = {"stratum": stratum, "strata": 2, "cluster": cluster, "clusters": 4}
    assert ok(**layout)
    assert not ok(stratum=stratum)
    assert not ok(cluster=cluster, clusters=3)
    assert not ok(**layout | {"cluster": cluster % 2})
    with pytest.raises(js.SurveyError, match="`clusters`"):
        ok(cluster=cluster)


def test_samples_of_similar_size_share_compiled_code(people, compilations):
    analyse(people)
    compilations.clear()
    for rows in (236, 231, 228):
        analyse(people.head(rows))
    assert not compilations


def test_fifty_sizes_of_sample_compile_five_shapes_of_two_programs(compilations):
    random = np.random.default_rng(2)
    clear_programs()
    for rows in np.geomspace(100, 100_000, 50).astype(int):
        psu = np.arange(rows) // 20
        y, w = random.normal(size=rows), random.uniform(1, 3, rows)
        d = js.Design({"y": y, "w": w, "psu": psu, "h": psu // 3 % 2}, **LAYOUT)
        with use_tier("xla"):
            assert js.mean(d, "y").estimate.item() == approx(w @ y / w.sum())
    assert 0 < len(compilations) <= 10


def test_a_first_mean_loads_no_library_that_it_does_not_use():
    code = """import sys, jaxsurvey as js
assert "jax" not in sys.modules
print(js.mean(js.Design(js.examples.households(), weights="weight"), "age"))
print(*sys.modules)"""
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = "formulaic matplotlib narwhals numpyro optax scipy.optimize scipy.stats"
    assert "jax" in loaded
    assert not set(heavy.split()) & set(loaded)


def test_large_samples_give_what_numpy_gives():
    """Past these sizes rows go through in blocks, and fits start from a subsample."""
    random, rows = np.random.default_rng(5), 270_000
    x, w, psu = random.normal(size=rows), 1 + random.random(rows), np.arange(rows) % 90
    y = random.poisson(np.exp(x / 2))
    d = js.Design({"x": x, "y": y, "w": w, "psu": psu}, weights="w", clusters="psu")
    fit, columns = js.glm(d, "y ~ x", family="poisson"), np.stack([x**0, x])
    mean = np.exp(fit.estimate.to_numpy() @ columns)
    scores = np.array([np.bincount(psu, w * (y - mean) * each) for each in columns])
    assert scores.sum(1) == approx(0, abs=1e-6)
    z = np.linalg.solve((columns * w * mean) @ columns.T, scores)
    assert fit.cov.to_numpy() == approx(z @ z.T * 90 / 89, rel=1e-8)


@pytest.mark.usefixtures("x64")
def test_array_estimators_are_those_of_the_fronts(people, survey):
    arrays, (w, x, y) = js.descriptive.arrays, people[["w", "x", "y"]].to_numpy().T
    columns, layout = np.stack([x**0, x], 1), people[["h", "psu"]].to_numpy().T

    @jax.jit
    @jax.vmap
    def estimates(totals):
        d = js.designs.single_stage(
            w, stratum=layout[0], strata=8, cluster=layout[1], clusters=16
        )
        d = js.designs.calibrated(d, columns, totals, method="raking")
        return arrays.mean(d, y), arrays.ratio(d, x, y), arrays.glm(d, columns, y)

    d = survey.calibrate({"x": 50}, size=2400, method="raking")
    fronts = js.mean(d, "y"), js.ratio(d, "x", "y"), js.glm(d, "y ~ x")
    found = estimates(np.array([[2400.0, 50], [2400, 1e6]]))
    for result, front in zip(found, fronts, strict=True):
        assert np.c_[result.estimate[0], result.se[0]] == approx(figures(front))
        assert result.ok.tolist() == [True, False]
        assert np.isnan(result.estimate[1]).all()
