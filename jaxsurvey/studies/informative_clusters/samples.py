"""Samples of 100 clusters from y = 1 + x + v + e, with var(v) = 0.5.

Poisson sampling of 100 units gives a binomial number of independent rows, so only the
sampled rows are generated. They are stored in blocks of 8 rows of one cluster, which
can be added up without a scatter.
"""

from functools import reduce
from math import factorial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ops import segment_sum
from jaxtyping import Array, PRNGKeyArray
from scipy.special import bdtr

from jaxsurvey.core.mixed.cluster_moments import ClusterMoments
from jaxsurvey.core.vectorised_log import log1p
from jaxsurvey.multilevel import Clustered
from jaxsurvey.sampling.random_streams import create_stream, draw_uniform

CLUSTERS, UNITS = 100, 100
BLOCK_ROWS, BLOCKS = 8, 480  # 9 standard deviations above the largest plan's mean
TRUTH = {"intercept": 1.0, "slope": 1.0, "cluster_variance": 0.5, "unit_variance": 1.0}
# The index of each product of the columns [z, x, r] = [1, 1, x, y] among the distinct.
_GRAM_INDICES = np.array([[0, 0, 1, 2], [0, 0, 1, 2], [1, 1, 3, 4], [2, 2, 4, 5]])


class SamplingPlan(NamedTuple):
    """A unit's probability is `probability * (1 + unit_tilt * sign(e))`."""

    row_count_cdf: Any  # (cluster, count)
    probability: Any  # by cluster
    unit_tilt: Any
    cluster_odds: Any  # of being drawn, for v > 0 against v < 0


class BlockedSample(NamedTuple):
    """Rows with the axes (row of a block, block). Padding has weight zero."""

    x: Array
    y: Array
    unit_weights: Array
    cluster: Array  # by block
    cluster_weights: Array

    def convert_to_rows(self) -> Clustered:
        ones = jnp.ones(self.x.size)
        return Clustered(
            jnp.stack([ones, self.x.ravel()], 1),
            self.y.ravel(),
            ones[:, None],
            jnp.tile(self.cluster, BLOCK_ROWS),
            self.unit_weights.ravel(),
            self.cluster_weights,
        )

    def compute_moments(self) -> list[ClusterMoments]:
        """Accumulate moments with the powers 0, 1 and 2 of the unit weights."""
        x, y, weights = self[:3]
        by_block = [
            reduce(jnp.add, row_weights * product)
            for row_weights in (1.0 * (weights > 0), weights, weights**2)
            for product in (1.0, x, y, x * x, x * y, y * y)
        ]
        by_block = jnp.stack(lax.optimization_barrier(by_block), 1)
        totals = segment_sum(by_block, self.cluster, CLUSTERS, indices_are_sorted=True)
        return [
            ClusterMoments(part[_GRAM_INDICES], part[0], jnp.zeros(2))
            for part in jnp.split(totals.T, 3)
        ]


def _build_poisson_plan(mean_sizes: Any) -> SamplingPlan:
    probability = np.broadcast_to(mean_sizes, CLUSTERS) / UNITS
    cdf = bdtr(np.arange(UNITS), UNITS, probability[:, None])
    return SamplingPlan(cdf, probability, 0.5, 1.0)


_THIRTY_ROWS_CDF = np.tile(1.0 * (np.arange(UNITS) >= 30), (CLUSTERS, 1))
PLANS = {
    "units_10": (
        _build_poisson_plan(10),
        "About 10 of each cluster's 100 units; those with e > 0 three times as often",
    ),
    "units_30": (_build_poisson_plan(30), "The same, with about 30"),
    "units_unequal": (
        _build_poisson_plan(np.geomspace(4, 60, CLUSTERS)),
        "The same, with 4 to 60",
    ),
    "clusters": (
        SamplingPlan(_THIRTY_ROWS_CDF, np.ones(CLUSTERS), 0.0, 2.0),
        "30 units of each cluster; clusters with v > 0 twice as often",
    ),
}


def _convert_to_normals(first: Array, second: Array) -> tuple[Array, Array]:
    """Turn two uniforms into a normal and an independent half-normal (Box-Muller).

    The sine is its Taylor series, since XLA's calls the C library for each double.
    """
    radius, angle = jnp.sqrt(2 * log1p(first / (1 - first))), np.pi * (second - 0.5)
    sine = 0.0
    for power in range(21, 0, -2):
        sine = 1 / factorial(power) - sine * angle**2
    sine *= angle
    return radius * sine, radius * jnp.sqrt(jnp.maximum(1 - sine**2, 0))


def draw_sample(key: PRNGKeyArray, plan: SamplingPlan) -> BlockedSample:
    stream, next_counter = create_stream(key), 0

    def draw_uniforms(*shape: int) -> Array:
        nonlocal next_counter
        counters = jnp.arange(np.prod(shape)).reshape(shape) + next_counter
        next_counter += counters.size
        return draw_uniform(stream, counters)

    uniforms = draw_uniforms(4, CLUSTERS)
    is_positive = uniforms[0] * (1 + plan.cluster_odds) > 1
    effects = _convert_to_normals(uniforms[1], uniforms[2])[1]
    effects *= jnp.where(is_positive, 1, -1) * np.sqrt(TRUTH["cluster_variance"])
    row_counts = (plan.row_count_cdf <= uniforms[3, :, None]).sum(1, dtype=jnp.int32)
    row_counts *= row_counts > 1

    block_counts = (row_counts + BLOCK_ROWS - 1) // BLOCK_ROWS
    ends, block = jnp.cumsum(block_counts), jnp.arange(BLOCKS, dtype=jnp.int32)
    cluster = jnp.cumsum(jnp.zeros_like(block).at[ends[:-1]].add(1, mode="drop"))
    remaining_rows = (row_counts + BLOCK_ROWS * (ends - block_counts))[cluster]
    # The barriers keep XLA from repeating the work in every use of a value.
    remaining_rows, effects, inverse_probability = lax.optimization_barrier(
        (
            remaining_rows - BLOCK_ROWS * block,
            effects[cluster],
            (1 / plan.probability)[cluster],
        )
    )
    shape = BLOCK_ROWS, BLOCKS
    x, magnitudes = lax.optimization_barrier(
        _convert_to_normals(draw_uniforms(*shape), draw_uniforms(*shape))
    )
    signs = jnp.where(2 * draw_uniforms(*shape) < 1 + plan.unit_tilt, 1.0, -1.0)
    is_row = jnp.arange(BLOCK_ROWS)[:, None] < remaining_rows
    weights = jnp.where(is_row, inverse_probability / (1 + plan.unit_tilt * signs), 0.0)
    y, weights = lax.optimization_barrier(
        (1 + x + effects + signs * magnitudes, weights)
    )
    cluster_weights = jnp.where(is_positive, 10 / plan.cluster_odds, 10.0)
    return BlockedSample(x, y, weights, cluster, cluster_weights)
