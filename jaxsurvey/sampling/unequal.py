"""Poisson, PPS and two-stage samples. The first two visit the whole frame."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxsurvey.core.precision import require_float64
from jaxsurvey.sampling.random_streams import create_stream, draw_uniform
from jaxsurvey.sampling.stratified import Sample, stratified


class ClusterSample(eqx.Module):
    """As `Sample`, with each row's `cluster` numbered in the order drawn."""

    units: Int[Array, " rows"]
    cluster: Int[Array, " rows"]
    weight: Float[Array, " rows"]
    ok: Bool[Array, ""]


def compute_poisson_capacity(probability: np.ndarray) -> int:
    """Rows that a Poisson sample passes about once in a billion draws."""
    deviation = np.sqrt(probability @ (1 - probability))
    return min(
        int(probability.sum() + 6 * deviation + 8) // 64 * 64 + 64, len(probability)
    )


def _find_nth_bit(words: Array, n: Array) -> Array:
    """The index of each word's set bit number `n`, by bisection."""

    def halve(step: Array, bit_index: Array) -> Array:
        candidate = bit_index + (16 >> step).astype(bit_index.dtype)
        below = lax.population_count(words & ((1 << candidate) - 1))
        return jnp.where(below <= n, candidate, bit_index)

    # If it were unrolled, XLA would redo it inside every gather that uses the result.
    return lax.fori_loop(0, 5, halve, jnp.zeros_like(words))


@partial(jax.jit, static_argnames="rows")
def poisson(
    key: PRNGKeyArray, probability: Float[Array, " units"], *, rows: int
) -> Sample:
    """Select each unit independently. If more than `rows` come up, `ok` is false."""
    require_float64()
    probability = jnp.asarray(probability, float)
    # Choices are packed 32 to a word, so that little more than the draws is O(N).
    padded = jnp.pad(probability, (0, -len(probability) % 32)).reshape(-1, 32)
    draws = draw_uniform(
        create_stream(key), jnp.arange(padded.size).reshape(padded.shape)
    )
    words = ((draws < padded) << jnp.arange(32, dtype=jnp.uint32)).sum(1, jnp.uint32)
    sizes, row = lax.population_count(words).astype(jnp.int32), jnp.arange(rows)
    ends = jnp.cumsum(sizes)
    word = jnp.cumsum(jnp.zeros(rows, jnp.int32).at[ends[:-1]].add(1, mode="drop"))
    real, bit_index = (
        row < ends[-1],
        _find_nth_bit(words[word], row - (ends - sizes)[word]),
    )
    units = jnp.where(real, 32 * word.astype(int) + bit_index, 0)
    ok = (ends[-1] <= rows) & ((probability >= 0) & (probability <= 1)).all()
    weight = jnp.where(ok, jnp.where(real, 1 / probability[units], 0.0), jnp.nan)
    return Sample(units, (~real).astype(int), weight, ok)


@jax.jit
def inclusion_probabilities(
    size: Float[Array, " units"], n: ArrayLike
) -> Float[Array, " units"]:
    """Proportional to `size` and adding up to `n`, with those above one capped."""
    require_float64()
    size = jnp.asarray(size, float)

    def rescale(probability: Array) -> Array:
        certain = probability >= 1
        rest = jnp.where(certain, 0.0, size)
        return jnp.where(
            certain, 1.0, rest * (n - certain.sum()) / jnp.maximum(rest.sum(), 1e-300)
        )

    return lax.while_loop(
        lambda p: (p > 1).any(), rescale, rescale(jnp.zeros(size.shape))
    )


@partial(jax.jit, static_argnames="n")
def pps(key: PRNGKeyArray, size: Float[Array, " units"], n: int) -> Sample:
    """Draw `n` distinct units with `inclusion_probabilities(size, n)`.

    The draw is systematic, along a random order of the frame.
    """
    order_key, start_key = jax.random.split(key)
    probability = inclusion_probabilities(size, n)
    order = stratified(order_key, [len(size)], [len(size)]).units
    cumulative = jnp.cumsum(probability[order])
    points = (jnp.arange(n) + jax.random.uniform(start_key)) * cumulative[-1] / n
    units = order[jnp.searchsorted(cumulative, points, side="right")]
    ok = (size >= 0).all() & (jnp.abs(cumulative[-1] - n) < 1e-6)
    return Sample(
        units, jnp.zeros(n, int), jnp.where(ok, 1 / probability[units], jnp.nan), ok
    )


@partial(jax.jit, static_argnames=("clusters", "units"))
def two_stage(
    key: PRNGKeyArray,
    counts: Int[Array, " population"],
    clusters: int,
    units: int,
    *,
    size: Float[Array, " population"] | None = None,
) -> ClusterSample:
    """Draw clusters, equally or by `size`, and then up to `units` units of each.

    The frame is sorted by cluster, and cluster c has `counts[c]` units.
    """
    first_key, second_key = jax.random.split(key)
    counts = jnp.asarray(counts, int)
    first = (
        stratified(first_key, [len(counts)], [clusters])
        if size is None
        else pps(first_key, size, clusters)
    )
    chosen = counts[first.units]
    second = stratified(
        second_key, chosen, jnp.minimum(chosen, units), rows=clusters * units
    )
    moved = (jnp.cumsum(counts) - counts)[first.units] - (jnp.cumsum(chosen) - chosen)
    rows = jnp.where(second.stratum < clusters, second.units + moved[second.stratum], 0)
    return ClusterSample(
        rows,
        second.stratum,
        second.weight * first.weight[second.stratum],
        first.ok & second.ok,
    )
