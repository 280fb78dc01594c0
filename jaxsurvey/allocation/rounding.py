"""Turn weights or losses into whole sample sizes within bounds.

Strata are on the first axis. Further axes hold independent problems, which are
solved together.
"""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxsurvey.allocation.sufficient_statistics import PerStratum
from jaxsurvey.core.columns import sum_rows
from jaxsurvey.core.execution import jit
from jaxsurvey.core.loops import read_row

_MAX_PAIRWISE_COUNT = 64  # up to this many items, comparing all pairs beats XLA's sort
_sum_strata = partial(sum_rows, short=8)  # over strata


def _mark_largest(values: Array, count: ArrayLike) -> Array:
    """Mark the `count` largest along the first axis; ties go to the earlier."""
    if len(values) > _MAX_PAIRWISE_COUNT:
        return jnp.argsort(jnp.argsort(-values, axis=0), axis=0) < count
    index = jnp.arange(len(values)).reshape(-1, *[1] * (values.ndim - 1))

    def add_comparison(other: Array, rank: Array) -> Array:
        other_value = read_row(values, other)
        return rank + (
            (other_value > values) | ((other_value == values) & (other < index))
        )

    # A loop, because summing an array of all pairs is several times slower.
    rank = jnp.zeros(values.shape, jnp.int32)
    return lax.fori_loop(0, len(values), add_comparison, rank, unroll=12) < count


def _compute_bounded_shares(
    weights: PerStratum, n: ArrayLike, lower: PerStratum, upper: PerStratum
) -> PerStratum:
    """Solve sum(clip(c * weights, lower, upper)) = n (Bitran and Hax 1981).

    Each pass fixes the strata on the side that is violated more; they stay there
    in the solution.
    """

    def fix_violators(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        shares, is_free, _ = state
        remaining = n - _sum_strata(jnp.where(is_free, 0.0, shares))
        unbounded = weights * (
            remaining / _sum_strata(jnp.where(is_free, weights, 0.0))
        )
        unbounded = jnp.where(is_free, unbounded, shares)
        shares = jnp.clip(unbounded, lower, upper)
        excess = _sum_strata(unbounded - shares)
        is_fixed = (
            is_free & (unbounded != shares) & (excess * (unbounded - shares) >= 0)
        )
        return shares, is_free & ~is_fixed, is_fixed.any()

    start = jnp.zeros_like(weights), jnp.ones(weights.shape, bool), jnp.array(True)
    return lax.while_loop(lambda state: state[2], fix_violators, start)[0]


@jit
def apportion(
    weights: PerStratum, n: ArrayLike, lower: PerStratum, upper: PerStratum
) -> PerStratum:
    """Whole numbers that add up to `n`, proportional to `weights` within bounds.

    Rounding is by largest remainders. Strata of weight zero get more than their
    lower bound only when the others are full.
    """
    largest = weights.max(0)
    weights = weights / jnp.where(largest > 0, largest, 1.0) + 1e-30 * upper
    shares = _compute_bounded_shares(weights, n, lower, upper)
    floors = jnp.floor(shares)
    # Equal remainders must tie, whatever rounding error did to them.
    remainders = jnp.round((shares - floors) * 1e9)
    return floors + _mark_largest(remainders, n - _sum_strata(floors))


def exchange(
    compute_gain: Callable[[PerStratum], PerStratum],
    sizes: PerStratum,
    lower: PerStratum,
    upper: PerStratum,
) -> PerStratum:
    """Move units between strata until no move lowers a convex, separable loss.

    `compute_gain(n)` is what each stratum's loss falls by with its n-th unit. Each
    round keeps the better half of every stratum's last and next unit. For such a loss,
    an allocation that no single move improves is a global minimum.
    """
    count = len(sizes)

    def compute_marginal_gains(sizes: Array) -> tuple[Array, Array]:
        # The margin stops rounding error from swapping equally good units forever.
        last = jnp.where(sizes > lower, compute_gain(sizes) * (1 + 1e-12), jnp.inf)
        return last, jnp.where(sizes < upper, compute_gain(sizes + 1), -jnp.inf)

    def can_improve(state: tuple[Array, tuple[Array, Array]]) -> Array:
        last, following = state[1]
        return (following.max(0) > last.min(0)).any()

    def exchange_units(
        state: tuple[Array, tuple[Array, Array]],
    ) -> tuple[Array, tuple[Array, Array]]:
        sizes, gains = state
        is_kept = _mark_largest(jnp.concatenate(gains), count)
        sizes = sizes - 1 + is_kept[:count] + is_kept[count:]
        return sizes, compute_marginal_gains(sizes)

    return lax.while_loop(
        can_improve, exchange_units, (sizes, compute_marginal_gains(sizes))
    )[0]
