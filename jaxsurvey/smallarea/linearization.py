"""Model a link of the area means without transforming their direct estimates.

The log or the arcsine of a noisy estimate is biased. With eta = x'beta and
mu = g^-1(eta), the linear model is instead fitted to::

    z = eta + (y - mu) / mu'        var(z | area) = var(y | area) / mu'^2

and eta is iterated to a fixed point. That is marginal quasi-likelihood. The predicted
mean is a weighted average of y and mu, so it stays within the link's range.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxsurvey.designs.variance_smoothing import DomainSampling, smooth_variances
from jaxsurvey.smallarea.likelihood.area_model import AreaModel
from jaxsurvey.smallarea.scales import Scale

_MAX_ITERATIONS = 200
_TOLERANCE = 1e-11
_CENSUS_VARIANCE_RATIO = 1e-3
# A fitted logit with a larger variance is diverging, as when a group has no events.
_MAX_PREDICTOR_VARIANCE = 100.0


class Linearization(NamedTuple):
    """The working model and outcomes, and the point at which they were computed."""

    model: Any
    z: Array
    eta: Array
    mean: Array
    slope: Array
    smoothed_variances: Array | None  # of y
    power: (
        Array  # of the variance function, to which the variances of y are proportional
    )
    is_penalized: Array
    ok: Array


def floor_census_variances(model: AreaModel) -> AreaModel:
    """Give a census a negligible sampling variance, which keeps the weights finite."""
    is_positive = (model.variance > 0) & (model.row_mask > 0)
    smallest = jnp.where(is_positive, model.variance, jnp.inf).min()
    floor = _CENSUS_VARIANCE_RATIO * smallest
    return replace(model, variance=jnp.where(model.variance > 0, model.variance, floor))


def _smooth_at_means(
    sampling: DomainSampling, scale: Scale, y: Array, mean: Array
) -> Array:
    """Sampling variances in proportion to the variance function at `mean`."""
    expected = scale.compute_variance_function(mean)
    direct_variances = sampling.variance_factors * sampling.unit_variances
    unbiased = scale.compute_variance_function(y) - scale.quadratic * direct_variances
    size = 1.0 if scale.is_share else expected
    # The area effects change the mean of the variance function by this factor.
    ratio = (sampling.df / size) @ unbiased / ((sampling.df / size) @ expected)
    return smooth_variances(sampling, unbiased, size) * ratio * expected


def _decorrelate_variances(
    model: AreaModel, scale: Scale, y: Array, mean: Array
) -> tuple[Array, Array]:
    """Remove from given variances their dependence on the area's own residual.

    An estimated variance of a skewed mean grows with the estimate, and weighting by
    it would favour low estimates. The variances are taken to follow a power, from 0
    to 1, of the variance function. The residuals are the instrument for that power.
    """
    mask = model.row_mask * (model.variance > 0)
    expected, observed = map(scale.compute_variance_function, (mean, y))
    ratios = jnp.where((mask > 0) & (observed > 0), observed / expected, 1.0)
    instrument = (y - mean) * (scale.linear + 2 * scale.quadratic * mean) / expected
    instrument = mask * (instrument - mask @ instrument / mask.sum())
    logs = jnp.log(jnp.where(mask > 0, model.variance / expected, 1.0))
    power = jnp.clip(instrument @ logs / (instrument @ jnp.log(ratios) + 1e-300), 0, 1)
    factors = ratios**power
    return model.variance / factors * (mask @ factors / mask.sum()), power


def linearize(
    model: AreaModel, y: Array, scale: Scale, sampling: DomainSampling | None
) -> Linearization:
    """Iterate to the working model, with Aitken's relaxation.

    `model` has the variances of `y`. With `sampling`, they are smoothed instead.
    """
    mask, overall = model.row_mask, model.row_mask @ y / model.row_mask.sum()

    def expand(eta: Array, area_variance: Array, is_penalized: Array) -> Linearization:
        clipped = scale.clip_predictor(eta, overall)
        mean, slope = jax.jvp(scale.inverse, (clipped,), (jnp.ones_like(eta),))
        if sampling is None:
            variances, power = _decorrelate_variances(model, scale, y, mean)
        else:
            variances, power = _smooth_at_means(sampling, scale, y, mean), jnp.ones(())
        working = floor_census_variances(
            replace(model, variance=jnp.where(mask > 0, variances / slope**2, 1))
        )
        z = eta + jnp.where(mask > 0, (y - mean) / slope, 0)
        if scale.allows_firth_penalty:
            cov = working.fit_coefficients(z, area_variance).cov
            eta_variances = mask * working.compute_synthetic_variances(cov)
            is_penalized |= eta_variances.max() > _MAX_PREDICTOR_VARIANCE
            z += is_penalized * eta_variances * (0.5 - mean)
        smoothed = None if sampling is None else variances
        return Linearization(
            working, z, eta, mean, slope, smoothed, power, is_penalized, jnp.array(True)
        )

    def is_unfinished(state: tuple[Any, ...]) -> Array:
        _, step, _, count = state
        return (jnp.abs(mask * step).max() > _TOLERANCE) & (count < _MAX_ITERATIONS)

    def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
        position, last_step, length, count = state
        point = expand(*position)
        fitted = point.model.fit(point.z)
        step = model.x @ fitted.beta - point.eta
        change = mask * (step - last_step)
        aitken = -length * (last_step @ change) / (change @ change + 1e-300)
        # A negative length means that the last step did not overshoot.
        length = jnp.where((count > 1) & (aitken > 0), jnp.clip(aitken, 0.01, 1), 1.0)
        length = jnp.minimum(length, 2 / jnp.abs(mask * step).max())
        position = point.eta + length * step, fitted.variances[0], point.is_penalized
        return position, step, length, count + 1

    ones = jnp.ones(len(y))
    start = scale.link(overall) * ones, jnp.zeros(()), jnp.array(False)
    position, step, *_ = lax.while_loop(is_unfinished, advance, (start, ones, 1.0, 0))
    return expand(*position)._replace(ok=jnp.abs(mask * step).max() < 1e-6)


def delinearize(
    point: Linearization, scale: Scale, z: Array, area_variance: Array
) -> tuple[Array, Array]:
    """Map predictions of `z` to means; also return the factors for their variances.

    A posterior variance follows the variance function at the posterior mean. The
    factors allow for that, and leave the expected MSE unchanged.
    """
    lower, upper = (bound + 1e-6 * (point.mean - bound) for bound in (0, 1))
    mean = jnp.clip(
        point.mean + point.slope * (z - point.eta),
        lower,
        upper if scale.is_share else None,
    )
    total = area_variance + point.model.variance
    explained = point.model.row_mask * (point.slope * area_variance) ** 2 / total
    at_synthetic = scale.compute_variance_function(point.mean)
    expected = jnp.maximum(
        at_synthetic + scale.quadratic * explained, at_synthetic / 10
    )
    ratio = scale.compute_variance_function(mean) / expected
    return mean, point.slope**2 * ratio**point.power
