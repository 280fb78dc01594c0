"""The distribution of unsampled incomes given the sample, and its bootstrap."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxsurvey.core.columns import Columns
from jaxsurvey.core.execution import jit
from jaxsurvey.core.newton import Vector
from jaxsurvey.smallarea.likelihood.model import FittedParameters, compute_status
from jaxsurvey.smallarea.likelihood.unit_model import UnitModel


class IncomeDistribution(NamedTuple):
    """A unit has the value x'beta + u + e, where u and e are normal."""

    beta: Vector
    effects: Array  # the mean of u in each area
    effect_variances: Array
    residual_variance: Array


class IncomeFit(NamedTuple):
    """The parameters of the sample, and the distribution of the other units.

    With weights, the residual variance in `fitted` is that which gives the variance
    of a weighted area mean, and the one in `distribution` is the population's.
    """

    fitted: FittedParameters
    distribution: IncomeDistribution
    interval_inflation: Array  # the ratio of an interval's variance to the MSE
    status: Array


@jit
def compute_relative_weights(model: UnitModel) -> Array:
    """The survey weights, scaled to a mean of one in each area."""
    data = model.group_by_area(model.row_mask, model.weights)
    counts, totals = model.group_by_area(model.row_mask).totals(1.0), data.totals(1.0)
    return data.unit_weights * (counts / jnp.where(totals > 0, totals, 1.0))[model.area]


class _WithinMoments(NamedTuple):
    """Moments of the residuals about their weighted area means."""

    variance: Array  # under the weights
    sampling_variance: Array  # under the squared weights
    sampling_mean: Array  # under the squared weights


def _estimate_within_moments(
    model: UnitModel, y: Array, beta: Vector
) -> _WithinMoments:
    residuals = y - Columns(model.x.T).times(beta)
    sample = model.compute_sample_means(residuals)
    data, counts = model.group_by_area(y, model.weights), sample.counts
    shares = compute_relative_weights(model) / jnp.maximum(counts, 1)[model.area]
    deviations, second = residuals - sample.y[model.area], sample.squared_shares
    sums, squares, third = model.group_by_area(y).totals(
        shares**2 * jnp.stack([deviations, deviations**2, shares])
    )
    return _WithinMoments(
        data.unit_weights @ deviations**2 / (data.totals(1.0) @ (1 - second)),
        counts**2 @ squares / (counts**2 @ (second - 2 * third + second**2)),
        counts @ sums / (counts @ (second - second**2)),
    )


def _weight_parameters(
    model: UnitModel, y: Array, unweighted: FittedParameters
) -> tuple[FittedParameters, Array, Array]:
    """Weight the coefficients and both variances; equal weights change nothing.

    Oversampling the poor distorts the unweighted variances, to which a poverty rate
    is as sensitive as it is to the coefficients. The second result is the population's
    residual variance, and the third is the ratio bias of each weighted area mean.
    """
    fitted = model.weight_coefficients(y, unweighted)
    area_variance, residual_variance = unweighted.variances
    baseline = _estimate_within_moments(
        replace(model, weights=None), y, unweighted.beta
    )
    moments = _estimate_within_moments(model, y, fitted.beta)
    population, sampling = (
        residual_variance * v / baseline.variance for v in moments[:2]
    )
    # One step of the REML equation for the area variance, on the weighted means.
    sample = model.compute_sample_means(y)
    noise = sampling * sample.squared_shares
    precision = (sample.counts > 0) / (area_variance + noise) ** 2
    squares = (sample.y - fitted.beta @ sample.x) ** 2
    squares += (fitted.cov @ sample.x * sample.x).sum(0)
    area_variance = jnp.maximum(precision @ (squares - noise) / precision.sum(), 0)
    fitted = fitted._replace(variances=jnp.stack([area_variance, sampling]))
    bias = -moments.sampling_mean * sample.squared_shares
    return model.weight_coefficients(y, fitted), population, bias


@jit
def fit_incomes(model: UnitModel, y: Array) -> IncomeFit:
    """Fit the nested-error model, and condition each area's effect on its sample."""
    fitted = replace(model, weights=None).fit(y)
    residual_variance, bias = fitted.variances[1], 0.0
    if model.weights is not None:
        fitted, residual_variance, bias = _weight_parameters(model, y, fitted)
    predictions = model.predict(y, fitted)
    gamma = model.compute_sample_means(y).compute_gamma(fitted.variances)
    distribution = IncomeDistribution(
        fitted.beta,
        predictions.effects - gamma * bias,
        (1 - gamma) * fitted.variances[0],
        residual_variance,
    )
    inflation = 1 + predictions.boundary_variance / (predictions.mse + 1e-300)
    ok = fitted.ok & jnp.isfinite(fitted.beta).all() & (residual_variance > 0)
    fitted = fitted._replace(ok=ok)
    return IncomeFit(fitted, distribution, inflation, compute_status(fitted))


class Replicate(NamedTuple):
    """A bootstrap sample, and the true and the refitted law of the other units."""

    y: Array
    truth: IncomeDistribution
    estimate: IncomeDistribution
    ok: Array


@jit
def draw_replicate(
    key: PRNGKeyArray, model: UnitModel, y: Array, fit: IncomeFit
) -> Replicate:
    """Draw new area effects and a new sample from `fit`, and refit the model."""
    y, means = replace(model, sizes=None).simulate(key, y, fit.fitted)
    truth = fit.distribution._replace(
        effects=means - model.means @ fit.fitted.beta, effect_variances=0 * means
    )
    refit = fit_incomes(model, y)
    # The new sample has one residual variance, so restore the ratio of the two.
    ratio = fit.distribution.residual_variance / fit.fitted.variances[1]
    estimate = refit.distribution._replace(
        residual_variance=ratio * refit.distribution.residual_variance
    )
    return Replicate(y, truth, estimate, refit.fitted.ok)
