from itertools import permutations

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxsurvey as js
from jaxsurvey.sampling.cumulative_sums import sum_nested_samples

pytestmark = pytest.mark.usefixtures("x64")


def select_schedule(monkeypatch, platform):
    """Trace that platform's schedule, whichever device runs it."""
    monkeypatch.setattr("jaxsurvey.core.loops._get_known_platform", lambda: platform)


def many(counts, sizes, replicates, seed=0):
    keys = jax.random.split(jax.random.key(seed), replicates)
    draw = jax.jit(
        jax.vmap(lambda key: js.sampling.stratified(key, counts, sizes).units)
    )
    return np.asarray(draw(keys))


def test_first_and_second_order_inclusion_frequencies():
    counts, sizes, replicates = np.array([7, 3, 90]), np.array([3, 3, 4]), 200_000
    inside = np.zeros((replicates, counts.sum()), np.float32)
    np.put_along_axis(inside, many(counts, sizes, replicates), 1, axis=1)
    stratum = np.repeat(range(3), counts)
    first = (sizes / counts)[stratum]
    pair = (sizes * (sizes - 1) / (counts * (counts - 1)))[stratum]
    expected = np.where(stratum[:, None] == stratum, pair, np.outer(first, first))
    np.fill_diagonal(expected, first)

    found = (inside.T @ inside).astype(int)
    tails = np.minimum(
        stats.binom.cdf(found, replicates, expected),
        stats.binom.sf(found - 1, replicates, expected),
    )
    assert tails.min() > 0.001 / found.size


def test_every_ordered_sample_is_equally_likely():
    found, times = np.unique(many([5], [3], 60_000), axis=0, return_counts=True)
    assert list(map(tuple, found)) == list(permutations(range(5), 3))
    assert stats.chisquare(times).pvalue > 0.001


@given(
    st.lists(
        st.tuples(st.integers(1, 3000), st.integers(0, 40)), min_size=4, max_size=4
    ),
    st.integers(0, 2**31),
)
def test_samples_are_distinct_units_of_their_strata_and_nest(strata, seed):
    counts = np.array([count for count, _ in strata])
    sizes = np.minimum([size for _, size in strata], counts)
    large, small = (
        jax.device_get(
            js.sampling.stratified(jax.random.key(seed), counts, n, rows=160)
        )
        for n in (sizes, sizes // 2)
    )
    real = large.weight > 0
    units = large.units[real]
    assert large.ok
    assert len(set(units)) == sizes.sum()
    assert (np.repeat(range(4), counts)[units] == large.stratum[real]).all()
    assert (large.stratum[~real] == 4).all()
    assert large.weight.sum() == pytest.approx(counts[sizes > 0].sum())
    assert set(small.units[small.weight > 0]) <= set(units)


def test_memory_follows_the_sample_not_the_frame():
    def draw(key):
        return js.sampling.stratified(key, [2_000_000_000], [100]).units

    compiled = jax.jit(draw).lower(jax.random.key(0)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 100_000
    assert (
        stats.kstest(many([2_000_000_000], [100], 50).ravel() / 2e9, "uniform").pvalue
        > 0.001
    )


@pytest.mark.parametrize(("sizes", "rows"), [([6, 1], 7), ([-1, 2], 4), ([3, 3], 4)])
def test_an_impossible_sample_is_marked(sizes, rows):
    sample = js.sampling.stratified(jax.random.key(0), [5, 5], sizes, rows=rows)
    assert not sample.ok
    assert np.isnan(sample.weight).all()


def test_nested_vmap_gives_the_samples_of_single_calls():
    keys = jax.random.split(jax.random.key(1), (2, 3))

    def draw(key):
        return js.sampling.stratified(key, [50, 9], [5, 9]).units

    assert (jax.vmap(jax.vmap(draw))(keys)[1, 2] == draw(keys[1, 2])).all()


@pytest.mark.parametrize(
    "counts", [(40, 12, 300), (40, 12, 9000)], ids=["direct", "hashed"]
)
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_running_sums_are_sums_of_the_same_samples(counts, platform, monkeypatch):
    select_schedule(monkeypatch, platform)
    random = np.random.default_rng(0)
    table = random.normal(size=(sum(counts), 2))
    sizes = random.integers(0, np.minimum(counts, 40)[:, None] + 1, (30, 3, 2))
    keys = jax.random.split(jax.random.key(3), 30)
    found = jax.jit(
        lambda: sum_nested_samples(
            keys,
            table,
            jnp.array(counts),
            sizes,
            lambda look_up, n: look_up(n[:, None], np.arange(2)),
            capacity=40,
            max_count=max(counts),
        )
    )()
    for key, wanted, sums in zip(keys, sizes, found, strict=True):
        sample = jax.device_get(
            js.sampling.stratified(key, counts, wanted[:, 1], rows=92)
        )
        expected = [table[sample.units[sample.stratum == h]].sum(0) for h in range(3)]
        np.testing.assert_allclose(sums[:, 1], expected, atol=1e-12)


def test_array_functions_refuse_single_precision():
    with jax.enable_x64(False), pytest.raises(js.SurveyError, match="enable_x64"):
        js.sampling.stratified(jax.random.key(0), [5], [2])


def test_native_loops_agree_with_plain_ones_at_sizes_that_xla_splits(monkeypatch):
    table = np.random.default_rng(0).normal(size=(3000, 1400))
    keys, sizes = jax.random.split(jax.random.key(0), 40), np.full((40, 2, 2), 60)

    def both():
        sums = sum_nested_samples(
            keys,
            table,
            jnp.array([1000, 2000]),
            sizes,
            lambda look_up, n: look_up(n[:, None], np.arange(1400)),
            capacity=60,
            max_count=2000,
        )
        return sums, js.sampling.stratified(keys[0], [10**6], [50_000]).units

    native = jax.device_get(jax.jit(both)())
    jax.clear_caches()
    monkeypatch.setattr(
        "jaxsurvey.core.loops.set_xla_metadata", lambda state, **_: state
    )
    for found, expected in zip(native, jax.jit(both)(), strict=True):
        np.testing.assert_array_equal(found, expected)
    jax.clear_caches()


def assert_inclusion(draw, probability, replicates=40_000):
    sample = jax.jit(jax.vmap(draw))(jax.random.split(jax.random.key(2), replicates))
    units, weight = np.asarray(sample.units), np.asarray(sample.weight)
    assert sample.ok.all()
    real = weight > 0
    assert weight[real] == pytest.approx(1 / probability[units[real]])
    assert all(len(set(u[r])) == r.sum() for u, r in zip(units, real[:500]))  # noqa: B905
    share = np.bincount(units[real], minlength=len(probability)) / replicates
    error = np.sqrt(probability * (1 - probability) / replicates)
    assert (np.abs(share - probability) <= 4 * error).all()


def test_poisson_and_pps_inclusion_frequencies():
    size = np.array([1.0, 2, 3, 4, 30, 6, 4])
    probability = np.array([0.1, 0.2, 0.3, 0.4, 1, 0.6, 0.4])
    assert_inclusion(lambda key: js.sampling.pps(key, size, 3), probability)
    assert_inclusion(
        lambda key: js.sampling.poisson(key, probability, rows=7), probability
    )
    assert not js.sampling.poisson(jax.random.key(0), np.ones(5), rows=4).ok
    assert not js.sampling.pps(jax.random.key(0), np.array([1.0, 0, 0]), 2).ok


@pytest.mark.parametrize("size", [None, np.array([1.0, 2, 3, 4])])
def test_two_stage_inclusion_frequencies(size):
    counts = np.array([2, 5, 9, 4])
    first = 0.5 if size is None else size / 5
    probability = np.repeat(first * np.minimum(3 / counts, 1), counts)
    assert_inclusion(
        lambda key: js.sampling.two_stage(key, counts, 2, 3, size=size), probability
    )


@pytest.mark.parametrize("counts", [(60, 3, 1, 40), (2_000_000_000, 30, 100, 50)])
def test_the_parallel_shuffle_draws_the_same_units(counts, monkeypatch):
    keys = jax.random.split(jax.random.key(5), 300)
    sizes = np.random.default_rng(5).integers(0, np.minimum(counts, 60) + 1, (300, 4))

    def draw_units(platform):
        select_schedule(monkeypatch, platform)
        jax.clear_caches()
        return jax.vmap(
            lambda key, n: js.sampling.stratified(key, counts, n, rows=200).units
        )(keys, sizes)

    np.testing.assert_array_equal(draw_units("gpu"), draw_units("cpu"))


@pytest.mark.parametrize("dtype", ["int16", "uint8"])
def test_narrow_counts_give_the_sample_of_wide_ones(dtype):
    narrow, wide = (
        js.sampling.two_stage(jax.random.key(0), np.full(400, 200, each), 10, 5)
        for each in (dtype, "int64")
    )
    np.testing.assert_array_equal(narrow.units, wide.units)
    np.testing.assert_array_equal(narrow.weight, wide.weight)


def test_single_precision_inputs_give_the_sample_of_their_doubles():
    size = np.random.default_rng(0).gamma(2, 1000, 5000).astype("float32")
    for draw in (
        lambda size: js.sampling.pps(jax.random.key(0), size, 100),
        lambda size: js.sampling.poisson(jax.random.key(0), size / 2**17, rows=200),
    ):
        single, double = draw(size), draw(size.astype(float))
        assert single.ok
        np.testing.assert_array_equal(single.units, double.units)
        np.testing.assert_array_equal(single.weight, double.weight, strict=True)
