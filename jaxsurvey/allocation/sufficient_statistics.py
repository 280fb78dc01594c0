"""The sample sums from which every estimator and allocation here is computed.

Arrays hold strata on their first axis, and further axes broadcast. Terms are taken
about a line fitted in each stratum, so that sums of squares keep their digits when
the outcome is far from zero or almost proportional to size.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

PerStratum = Float[Any, "strata ..."]  # NumPy in the API, JAX elsewhere
PerUnit = Float[Array, "units ..."]
Units = Float[Any, " units"]
Labels = Int[Any, " units"]


class Centre(NamedTuple):
    """Two lines close to a stratum's data. Results do not depend on which."""

    x: PerStratum
    y: PerStratum
    slope: PerStratum  # of a line through (x, y)
    ratio: PerStratum  # of a line through the origin


class Terms(NamedTuple):
    """What is added up over units.

    With `c` the centre: t = x - c.x, d = y - c.y - c.slope t, e = y - c.ratio x.
    """

    t: Array
    tt: Array
    spread: Array  # x^b
    precision: Array  # x^(2-b)
    d: Array
    td: Array
    dd: Array
    score: Array  # x^(1-b) e
    misfit: Array  # x^(-b) e^2


class Sums(NamedTuple):
    """A sample's size and summed terms in each stratum."""

    n: PerStratum
    terms: Terms
    centre: Centre

    @property
    def mean_x(self) -> PerStratum:
        return self.centre.x + self.terms.t / self.n

    @property
    def mean_y(self) -> PerStratum:
        shift = self.centre.slope * self.terms.t + self.terms.d
        return self.centre.y + shift / self.n

    def variance_about(self, slope: ArrayLike) -> PerStratum:
        """The sample variance of y - slope x; zero for a single unit."""
        terms, slope_difference = self.terms, self.centre.slope - slope
        squares = terms.dd + slope_difference**2 * terms.tt
        centred = (
            squares
            + 2 * slope_difference * terms.td
            - (terms.d + slope_difference * terms.t) ** 2 / self.n
        )
        centred = _zero_rounding_error(centred, squares, self.n * self.centre.y**2)
        return centred / jnp.maximum(self.n - 1, 1)

    @property
    def variance_y(self) -> PerStratum:
        return self.variance_about(0.0)

    @property
    def variance_about_ratio(self) -> PerStratum:
        return self.variance_about(self.mean_y / self.mean_x)

    @property
    def model_slope(self) -> PerStratum:
        """Least squares through the origin, with weights x^(-b)."""
        return self.centre.ratio + self.terms.score / self.terms.precision

    @property
    def model_rss(self) -> PerStratum:
        """That fit's weighted residual sum of squares."""
        terms = self.terms
        rss = terms.misfit - terms.score**2 / terms.precision
        return _zero_rounding_error(
            rss, terms.misfit, self.centre.ratio**2 * terms.precision
        )


def _zero_rounding_error(difference: Array, subtracted: Array, level: Array) -> Array:
    """Zero what is only rounding error, which would otherwise steer an allocation."""
    noise = 1e-13 * subtracted + 1e-29 * level
    return jnp.where(difference <= noise, 0.0, difference)


def fit_centre(
    x: PerUnit, y: PerUnit, b: ArrayLike, stratum: Labels, strata: int
) -> Centre:
    """Least-squares lines in each stratum. Labels from `strata` up mark padding."""
    sum_strata = partial(jax.ops.segment_sum, segment_ids=stratum, num_segments=strata)

    def divide_sums(numerator: Array, denominator: Array) -> Array:
        return sum_strata(numerator) / jnp.where(
            sum_strata(denominator) > 0, sum_strata(denominator), 1.0
        )

    mean_x, mean_y = divide_sums(x, jnp.ones_like(x)), divide_sums(y, jnp.ones_like(x))
    t, weight = x - mean_x[stratum], x ** (1 - jnp.asarray(b))
    slope = divide_sums(t * (y - mean_y[stratum]), t * t)
    ratio = divide_sums(weight * y, weight * x)
    return lax.stop_gradient(Centre(mean_x, mean_y, slope, ratio))


def compute_unit_terms(
    x: PerUnit, y: PerUnit, b: ArrayLike, stratum: Labels, centre: Centre
) -> Terms:
    unit_centre = Centre(*(field[stratum] for field in centre))
    t = x - unit_centre.x
    d, e, spread = (
        y - unit_centre.y - unit_centre.slope * t,
        y - unit_centre.ratio * x,
        x**b,
    )
    return Terms(
        t,
        t * t,
        spread,
        x * x / spread,
        d,
        t * d,
        d * d,
        x * e / spread,
        e * e / spread,
    )


def compute_sample_sums(
    x: Units, y: Units, b: ArrayLike, stratum: Labels, strata: int
) -> Sums:
    """Add up one sample. Labels from `strata` up mark padding."""
    sum_strata = partial(jax.ops.segment_sum, segment_ids=stratum, num_segments=strata)
    x, y = jnp.asarray(x, float), jnp.asarray(y, float)
    centre = fit_centre(x, y, b, stratum, strata)
    terms = compute_unit_terms(x, y, b, stratum, centre)
    return Sums(sum_strata(jnp.ones_like(x)), Terms(*map(sum_strata, terms)), centre)
