"""Three estimators of a stratified mean, as functions of sample sums."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxsurvey.allocation.sufficient_statistics import PerStratum, Sums
from jaxsurvey.core.execution import jit
from jaxsurvey.core.precision import require_float64


class Strata(NamedTuple):
    """What the frame tells about each stratum, under Var(y | x) = v x^b."""

    count: PerStratum
    mean_x: PerStratum
    mean_spread: PerStratum  # of x^b
    mean_precision: PerStratum  # of x^(2-b)
    b: Float[Any, "..."]


class MeanEstimate(eqx.Module):
    """A population mean. With too few units in a stratum it is NaN, and not `ok`."""

    estimate: Float[Array, "..."]
    se: Float[Array, "..."]
    ok: Bool[Array, "..."]


type Formula = Callable[[Strata, Sums], tuple[PerStratum, PerStratum]]


@partial(jit, static_argnames="strata")
def describe_strata(
    x: Float[Array, "units ..."],
    stratum: Int[Array, " units"],
    strata: int,
    b: ArrayLike = 1.0,
) -> Strata:
    """Summarise a frame for the array functions.

    Parameters
    ----------
    x
        Each unit's positive size.
    stratum
        Each unit's stratum, from 0 to `strata - 1`. Larger values mark padding.
    strata
        The number of strata.
    b
        The exponent in Var(y | x) = v x^b.

    Returns
    -------
    Strata
        Each stratum's unit count, and its means of x, x^b and x^(2-b).

    Examples
    --------
    >>> with jax.enable_x64(True):
    ...     strata = describe_strata(jnp.array([1.0, 3, 8]), jnp.array([0, 0, 1]), 2)
    >>> strata.mean_x.tolist()
    [2.0, 8.0]
    """
    require_float64()
    sum_strata = partial(jax.ops.segment_sum, segment_ids=stratum, num_segments=strata)
    x, b = x.astype(float), jnp.asarray(b, float)
    count = sum_strata(jnp.ones_like(x))
    return Strata(
        count, *(sum_strata(term) / count for term in (x, x**b, x ** (2 - b))), b
    )


def sampling_variance(count: PerStratum, n: PerStratum, variance: PerStratum) -> Array:
    """The variance of an expanded total under simple random sampling."""
    return count * (count - n) / n * variance


def _mask_unestimable(
    strata: Strata, sums: Sums, minimum: int, variance: Array
) -> Array:
    is_estimable = (sums.n >= minimum) & (sums.n < strata.count)
    return jnp.where(
        sums.n == strata.count, 0.0, jnp.where(is_estimable, variance, jnp.nan)
    )


def estimate_expansion_totals(
    strata: Strata, sums: Sums
) -> tuple[PerStratum, PerStratum]:
    variance = sampling_variance(strata.count, sums.n, sums.variance_y)
    return strata.count * sums.mean_y, _mask_unestimable(strata, sums, 2, variance)


def estimate_ratio_totals(strata: Strata, sums: Sums) -> tuple[PerStratum, PerStratum]:
    total = strata.count * strata.mean_x * (sums.mean_y / sums.mean_x)
    variance = sampling_variance(strata.count, sums.n, sums.variance_about_ratio)
    return total, _mask_unestimable(strata, sums, 2, variance)


def model_variance(sums: Sums) -> PerStratum:
    """The posterior mean of v, which exists from four units."""
    return sums.model_rss / jnp.maximum(sums.n - 3, 1)


def predict_totals(strata: Strata, sums: Sums) -> tuple[PerStratum, PerStratum]:
    unsampled_x = strata.count * strata.mean_x - sums.n * sums.mean_x
    unsampled_x = jnp.where(sums.n == strata.count, 0.0, unsampled_x)
    unsampled_spread = jnp.maximum(
        strata.count * strata.mean_spread - sums.terms.spread, 0
    )
    variance = model_variance(sums) * (
        unsampled_spread + unsampled_x**2 / sums.terms.precision
    )
    total = sums.n * sums.mean_y + sums.model_slope * unsampled_x
    return total, _mask_unestimable(strata, sums, 4, variance)


def population_mean(strata: Strata, totals: Array, variances: Array) -> MeanEstimate:
    unit_count = strata.count.sum(0)
    estimate, se = totals.sum(0) / unit_count, jnp.sqrt(variances.sum(0)) / unit_count
    ok = jnp.isfinite(estimate) & jnp.isfinite(se)
    return MeanEstimate(
        jnp.where(ok, estimate, jnp.nan), jnp.where(ok, se, jnp.nan), ok
    )
