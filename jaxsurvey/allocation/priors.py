"""A stated prior, expressed as the sums that a pilot of its size would expect."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxsurvey.allocation.estimators import Strata
from jaxsurvey.allocation.sufficient_statistics import Centre, PerStratum, Sums, Terms


class Prior(NamedTuple):
    """The slope, the correlation of outcome and size, and their worth in units.

    `variance_x` is the frame's variance of the size. A `sample_size` of 0 is no prior.
    """

    slope: PerStratum
    correlation: PerStratum
    sample_size: PerStratum
    variance_x: PerStratum


def add_prior(pilot: Sums, prior: Prior, strata: Strata) -> Sums:
    """Pool the pilot with `sample_size` = m imaginary units that fit the prior exactly.

    Their slope is the prior's, and their residual sum of squares is (m - 1) v, with::

        v = slope^2 Var(x) (1 / correlation^2 - 1) / mean(x^b)

    For the Bayesian model this is the conjugate normal-inverse-gamma update.
    """
    slope, count = prior.slope, prior.sample_size
    own_centre = Centre(strata.mean_x, slope * strata.mean_x, slope, slope)
    centre = jax.tree.map(
        lambda observed, own: jnp.where(pilot.n > 0, observed, own),
        pilot.centre,
        own_centre,
    )
    df = jnp.maximum(count - 1, 0)
    residual_variance = slope**2 * prior.variance_x * (prior.correlation**-2 - 1)
    mean_t = strata.mean_x - centre.x
    mean_d = slope * strata.mean_x - centre.y - centre.slope * mean_t
    squares_x, slope_difference = df * prior.variance_x, slope - centre.slope
    precision, ratio_difference = count * strata.mean_precision, slope - centre.ratio
    terms = Terms(
        count * mean_t,
        squares_x + count * mean_t**2,
        count * strata.mean_spread,
        precision,
        count * mean_d,
        slope_difference * squares_x + count * mean_t * mean_d,
        slope_difference**2 * squares_x + df * residual_variance + count * mean_d**2,
        ratio_difference * precision,
        df * residual_variance / strata.mean_spread + ratio_difference**2 * precision,
    )
    return Sums(pilot.n + count, jax.tree.map(jnp.add, pilot.terms, terms), centre)
