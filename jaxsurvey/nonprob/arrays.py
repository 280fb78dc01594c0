"""Nonprobability estimators for `jit`, `vmap` and `grad`. They never raise on data."""

from functools import partial
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxsurvey.core.errors import SurveyError
from jaxsurvey.core.execution import jit
from jaxsurvey.core.families import Family, Rows
from jaxsurvey.core.linear import Regression
from jaxsurvey.core.newton import Matrix, Vector
from jaxsurvey.core.precision import require_float64
from jaxsurvey.core.status import Status
from jaxsurvey.core.student import compute_t_quantile
from jaxsurvey.designs.arrays import ArrayDesign
from jaxsurvey.designs.linearisation import covariance
from jaxsurvey.nonprob import bayes, intervals, means, weighting
from jaxsurvey.nonprob.likelihood import Method, Sample, get_method
from jaxsurvey.nonprob.participation import (
    Problem,
    RowWeights,
    compute_reference_derivatives,
    compute_status,
    solve_participation,
)
from jaxsurvey.nonprob.priors import build_weak_prior


class ArrayFit(eqx.Module):
    """A participation model's coefficients, and the weighted volunteers' `design`.

    If the fit failed, `ok` is false, `status` gives the cause, and the rest is NaN.
    """

    estimate: Vector
    se: Vector
    cov: Matrix
    ok: Bool[Array, ""]
    design: ArrayDesign
    status: Int[Array, ""]


class ArrayMean(eqx.Module):
    """A mean with its interval. If it failed, `ok` is false and the rest is NaN."""

    estimate: Float[Array, ""]
    se: Float[Array, ""]
    lower: Float[Array, ""]
    upper: Float[Array, ""]
    ok: Bool[Array, ""]
    df: Float[Array, ""]
    status: Int[Array, ""]


def fit(
    volunteers: Sample,
    reference: Sample,
    design: ArrayDesign,
    *,
    method: str | Method = "stacked_one_step",
    link: str = "logit",
    start: Float[Any, " columns"] | None = None,
    key: PRNGKeyArray | None = None,
    **sampler_options: int,
) -> ArrayFit:
    """Fit a participation model to arrays; see `jaxsurvey.nonprob.fit`.

    Parameters
    ----------
    volunteers, reference
        The two samples. If they lack `reference_probability`, "ilr" and "bayes"
        model it with the columns `x`.
    design
        The design of the reference, whose weights are `reference.weight`.
    method, link
        As for `jaxsurvey.nonprob.fit`. A `Method` record may be traced, so that one
        compiled program serves several likelihoods.
    start
        Starting values of the coefficients.
    key, **sampler_options
        For "bayes": a random key, and `chains`, `warmup` and `draws`.

    Returns
    -------
    ArrayFit
        The coefficients with their sandwich covariance, and the weights.

    Raises
    ------
    SurveyError
        If an option is invalid, or double precision is off.
    """
    require_float64()
    is_bayes = isinstance(method, str) and method == "bayes"
    if is_bayes and key is None:
        raise SurveyError('method="bayes" needs a random `key`.')
    models_rates = False
    if isinstance(method, str):
        method = get_method(method, link)
        is_known = volunteers.reference_probability is not None
        models_rates = method.uses_reference_probability and not is_known
    return _fit_arrays(
        volunteers,
        reference,
        design,
        method,
        start,
        key if is_bayes else None,
        link,
        models_rates,
        tuple(sampler_options.items()),
    )


@partial(jit, static_argnames=("link", "models_rates", "sampler_options"))
def _fit_arrays(
    volunteers: Sample,
    reference: Sample,
    design: ArrayDesign,
    method: Method,
    start: Vector | None,
    key: PRNGKeyArray | None,
    link: str,
    models_rates: bool,
    sampler_options: tuple[tuple[str, int], ...],
) -> ArrayFit:
    def convert_sample(sample: Sample) -> Regression:
        q = sample.reference_probability
        if q is not None:
            q = jnp.where(method.uses_reference_probability, q, 1.0)
        return Regression(jnp.asarray(sample.x, float).T, q)

    samples = convert_sample(volunteers), convert_sample(reference)
    weights = RowWeights.from_weights(
        jnp.asarray(volunteers.weight, float), jnp.asarray(reference.weight, float)
    )
    problem = Problem(
        method,
        link,
        samples,
        (samples[0].x, samples[1].x) if models_rates else None,
        prior=None
        if key is None
        else build_weak_prior(samples[0].x, weights.volunteers),
    )
    solution = solve_participation(problem, weights, start)
    if key is not None:
        solution = bayes.sample_posterior(
            key, problem, weights, solution, **dict(sampler_options)
        )[0]
    derivatives = compute_reference_derivatives(problem, solution, weights)
    weighted = weighting.build_weighted_design(
        problem,
        weights,
        solution,
        design,
        derivatives[0],
        covariance(design, *derivatives),
    )
    cov = weighting.compute_coefficient_covariances(weighted)[0]
    parts = solution.theta, jnp.sqrt(jnp.diag(cov)), cov
    estimate, se, cov = (jnp.where(weighted.ok, part, jnp.nan) for part in parts)
    status = compute_status(problem, solution, weights)
    status = jnp.where(design.ok, status, int(Status.NOT_OK))
    return ArrayFit(estimate, se, cov, weighted.ok, weighted, status)


def _estimate_mean(
    estimator: means.MeanEstimator,
    fit: ArrayFit,
    reference_df: Any,
    is_share: bool,
    level: float,
) -> ArrayMean:
    design = fit.design
    step = weighting.get_participation_step(design)
    linearised = means.linearise_mean(estimator, step.row_weights)
    estimate, ok, gradient, _ = linearised
    reference_variance = covariance(
        step.reference, gradient.reference[None], gradient.reference_multipliers[None]
    )[0, 0]
    design_df = jnp.minimum(design.base.sum() - 1, reference_df)
    variance, df = intervals.compute_variance_and_df(
        linearised,
        design.sources[0].scale,
        reference_variance,
        jnp.minimum(reference_df, step.moment_df),
        design_df,
        is_share,
    )
    se, ok = jnp.sqrt(variance), ok & design.ok & jnp.isfinite(estimate + variance)
    effective_size = design.weights.sum() ** 2 / (design.weights @ design.weights)
    shape = intervals.IntervalShape(is_share, effective_size)
    limits = intervals.compute_mean_limits(
        estimate, compute_t_quantile(level, df) * se, shape, level
    )
    estimate, se, lower, upper, df = (
        jnp.where(ok, part, jnp.nan) for part in (estimate, se, *limits, df)
    )
    status = jnp.where(fit.ok & ~ok, int(Status.NOT_CONVERGED), fit.status)
    return ArrayMean(estimate, se, lower, upper, ok, df, status)


@partial(jit, static_argnames="level")
def mean(
    fit: ArrayFit, y: Rows, *, df: ArrayLike = jnp.inf, level: float = 0.95
) -> ArrayMean:
    """Estimate the Hájek mean sum(y / pi) / sum(1 / pi) over the volunteers.

    Parameters
    ----------
    fit
        The result of `fit`.
    y
        The volunteers' outcome. A Boolean outcome gets an interval for a share.
    df
        The degrees of freedom of the reference.
    level
        The confidence level.

    Returns
    -------
    ArrayMean
        The mean, with an error that includes the fit and the reference.
    """
    step = weighting.get_participation_step(fit.design)
    estimator = means.AugmentedMean(jnp.asarray(y, float), step)
    return _estimate_mean(estimator, fit, df, y.dtype == bool, level)


@partial(jit, static_argnames=("family", "level"))
def doubly_robust(
    fit: ArrayFit,
    y: Rows,
    x: Float[Array, "rows columns"],
    reference_x: Float[Array, "reference columns"],
    *,
    family: str = "gaussian",
    df: ArrayLike = jnp.inf,
    level: float = 0.95,
) -> ArrayMean:
    """Estimate a doubly robust mean; see `jaxsurvey.nonprob.doubly_robust`.

    Parameters
    ----------
    fit, y, df, level
        As for `mean`.
    x, reference_x
        The outcome model's matrices for the volunteers and the reference.
    family
        "gaussian", "binomial", "poisson" or "gamma".

    Returns
    -------
    ArrayMean
        The mean, with an error that includes both models and the reference.
    """
    step = weighting.get_participation_step(fit.design)
    data = Regression(jnp.asarray(x, float).T, jnp.asarray(y, float))
    outcome = means.fit_outcome_model(
        Family.named(family), data, reference_x.T, step.row_weights.volunteers
    )
    estimator = means.AugmentedMean(data.y, step, outcome)
    is_share = y.dtype == bool or family == "binomial"
    return _estimate_mean(estimator, fit, df, is_share, level)
