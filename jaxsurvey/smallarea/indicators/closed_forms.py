"""Indicators that average over units, and their moments under a normal model."""

from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.scipy.special import ndtr
from jax.scipy.stats import norm
from jaxtyping import Array

from jaxsurvey.smallarea.scales import SCALES


class PovertyLine(NamedTuple):
    """The model is of income, or of log(income + shift)."""

    threshold: Any
    shift: Any
    transformed: Any  # the threshold on the model's scale


class Indicator(NamedTuple):
    """The mean over an area's units of a function h of income.

    Its callables take values on the model's scale, and a `PovertyLine`.
    """

    evaluate: Callable[[Any, PovertyLine], Any]
    # The mean and variance of h, from the mean and deviation of a normal value.
    compute_moments: Callable[[Array, Array, PovertyLine], tuple[Array, Array]]
    bounds: tuple[float, float] = (-inf, inf)
    # A variance-stabilising transform of the indicator, on which to form intervals.
    stabilize: Callable[[Array], Array] = jnp.asarray
    unstabilize: Callable[[Array], Array] = jnp.asarray
    is_lognormal: bool = False  # whether h is income + shift on the log scale


def _compute_rate_moments(
    mean: Array, sd: Array, line: PovertyLine
) -> tuple[Array, Array]:
    probability = ndtr((line.transformed - mean) / sd)
    return probability, probability * (1 - probability)


def _compute_lognormal_moments(
    mean: Array, sd: Array, _: PovertyLine
) -> tuple[Array, Array]:
    expected = jnp.exp(mean + sd**2 / 2)
    return expected, expected**2 * jnp.expm1(sd**2)


def _compute_normal_gap_moments(
    mean: Array, sd: Array, line: PovertyLine
) -> tuple[Array, Array]:
    z, scale = (line.threshold - mean) / sd, sd / line.threshold
    first = z * ndtr(z) + norm.pdf(z)
    return scale * first, scale**2 * (z * first + ndtr(z) - first**2)


def _compute_lognormal_gap_moments(
    mean: Array, sd: Array, line: PovertyLine
) -> tuple[Array, Array]:
    z, scale = (line.transformed - mean) / sd, 1 + line.shift / line.threshold
    # The moments of (income + shift) / (threshold + shift), among the poor.
    zeroth, first, second = (
        jnp.exp(k * sd * (k * sd / 2 - z)) * ndtr(z - k * sd) for k in range(3)
    )
    gap = zeroth - first
    return scale * gap, scale**2 * (zeroth - 2 * first + second - gap**2)


def _compute_nonnegative_root(values: Array) -> Array:
    return jnp.sqrt(jnp.maximum(values, 0))


def _compute_nonnegative_square(values: Array) -> Array:
    return jnp.maximum(values, 0) ** 2


_RATE = Indicator(
    lambda y, line: 1.0 * (y < line.transformed),
    _compute_rate_moments,
    (0, 1),
    lambda rate: SCALES["arcsine"].link(jnp.clip(rate, 0, 1)),
    SCALES["arcsine"].inverse,
)
# The keys are the indicator's name, and whether the model is on the log scale.
INDICATORS = {
    ("mean", False): Indicator(lambda y, _: y, lambda mean, sd, _: (mean, sd**2)),
    ("mean", True): Indicator(
        lambda y, _: y.__array_namespace__().exp(y),
        _compute_lognormal_moments,
        (0, inf),
        jnp.log,
        jnp.exp,
        is_lognormal=True,
    ),
    ("poverty_rate", False): _RATE,
    ("poverty_rate", True): _RATE,
    ("poverty_gap", False): Indicator(
        lambda y, line: (1 - y / line.threshold).clip(0),
        _compute_normal_gap_moments,
        (0, inf),
        _compute_nonnegative_root,
        _compute_nonnegative_square,
    ),
    ("poverty_gap", True): Indicator(
        lambda y, line: (
            1 - (y.__array_namespace__().exp(y) - line.shift) / line.threshold
        ).clip(0),
        _compute_lognormal_gap_moments,
        (0, inf),
        _compute_nonnegative_root,
        _compute_nonnegative_square,
    ),
}
