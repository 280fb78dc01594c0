"""Standard errors, degrees of freedom and limits from the clusters' influence."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxsurvey.core.confidence_intervals import compute_log_limits
from jaxsurvey.core.mixed.batched_linalg import (
    factorize_cholesky,
    invert_symmetric,
    solve_lower,
)
from jaxsurvey.core.mixed.model import Evaluation, NaturalParameters, Terms
from jaxsurvey.core.newton import Matrix, Solution, Vector, get_diagonal, is_regular
from jaxsurvey.core.status import Status
from jaxsurvey.core.student import compute_t_quantile
from jaxsurvey.designs.arrays import ArrayDesign
from jaxsurvey.designs.linearisation import covariance
from jaxsurvey.multilevel.degrees_of_freedom import (
    compute_coefficient_df,
    compute_empirical_df,
)

ERRORS = ("sandwich", "block", "model")


class ParameterFit(NamedTuple):
    """What every method computes, in its own parameters `solution.theta`."""

    transform_parameters: Callable[[Vector], NaturalParameters]
    solution: Solution
    influence: Float[Array, "p clusters"]  # derivatives in the clusters' multipliers
    terms: Terms
    effect_jacobian: Float[Array, "effects clusters p"]
    loglik: Any
    model_covariance: Matrix | None = None  # if it is to replace the sandwich
    sandwich: Matrix | None = None  # if the method has computed it already
    failure_status: Any = Status.NOT_CONVERGED.value  # unless `solution.ok`


class MultilevelArrayFit(eqx.Module):
    """A multilevel fit as arrays. Unless `status` is zero, the estimates are NaN.

    Attributes
    ----------
    values, cov, df
        The coefficients; the effects' variances, then their covariances; any residual
        variance; and any correlation between clusters.
    influence
        The derivative of each of `values` in a multiplier on each cluster.
    effects, effects_se
        The predicted random effects and their standard errors.
    status
        A `Status` code: zero, or the cause of the failure.
    last_coefficients
        The coefficients of the last iteration, even if the fit failed.
    is_singular
        Whether the effects' covariance is on the boundary.
    details
        Results that are particular to the method.
    """

    values: Vector
    cov: Matrix
    df: Vector
    influence: Float[Array, "values clusters"]
    effects: Float[Array, "clusters effects"]
    effects_se: Float[Array, "clusters effects"]
    loglik: Array
    status: Int[Array, ""]
    last_coefficients: Vector
    is_singular: Bool[Array, ""]
    details: dict[str, Any]

    @property
    def ok(self) -> Bool[Array, ""]:
        return self.status == Status.OK.value

    @property
    def column_count(self) -> int:
        return self.last_coefficients.shape[-1]

    @property
    def estimate(self) -> Vector:
        return self.values[..., : self.column_count]

    @property
    def se(self) -> Vector:
        return self.cov.diagonal(0, -2, -1)[..., : self.column_count] ** 0.5

    @property
    def lower(self) -> Vector:
        return self.compute_limits()[0][..., : self.column_count]

    @property
    def upper(self) -> Vector:
        return self.compute_limits()[1][..., : self.column_count]

    def compute_limits(self, level: float = 0.95) -> tuple[Vector, Vector]:
        """Compute confidence limits of `values`, on the log scale for variances."""
        is_variance = get_variance_mask(
            self.column_count, self.effects.shape[-1], self.values.shape[-1]
        )
        se = jnp.sqrt(self.cov.diagonal(0, -2, -1))
        margin = compute_t_quantile(level, self.df) * se
        return compute_log_limits(jnp.asarray(self.values), margin, is_variance)


def get_variance_mask(column_count: int, effect_count: int, count: int) -> np.ndarray:
    """Mark which of the `count` values are neither coefficients nor covariances."""
    index = np.arange(count) - column_count
    is_covariance = (index >= effect_count) & (
        index < effect_count * (effect_count + 1) // 2
    )
    return (index >= 0) & ~is_covariance


def linearize_likelihood(
    model: Any,
    solution: Solution,
    evaluation: Evaluation,
    errors: str = "sandwich",
    is_free: Any = 1.0,
) -> ParameterFit:
    """Derive the clusters' influence from a likelihood's scores and Hessian."""
    parameters = model.transform_parameters(solution.theta)
    hessian, column_count = evaluation.hessian, len(parameters.coefficients)
    is_linear = parameters.residual_variance is not None
    if errors == "block" or (errors == "model" and is_linear):
        is_coefficient = np.arange(len(hessian)) < column_count
        hessian = hessian * (is_coefficient[:, None] == is_coefficient)
    inverse = invert_symmetric(hessian) * is_free
    return ParameterFit(
        model.transform_parameters,
        solution,
        inverse @ evaluation.scores * model.weights,
        evaluation.terms,
        evaluation.effect_jacobian,
        evaluation.loglik,
        inverse if errors == "model" else None,
    )


def compute_design_covariance(design: ArrayDesign, influence: Array) -> Matrix:
    weights = design.weights
    return covariance(design, influence / jnp.where(weights == 0, 1.0, weights))


def count_design_df(design: ArrayDesign) -> Array:
    """Count the first stage's sampled units less its strata."""
    source = design.sources[0]
    share = 0.0 if source.stratum is None else source.share[source.stratum]
    return jnp.round(jnp.sum((source.scale > 0) * (1 - share)))


def _is_singular(effect_covariance: Matrix) -> Bool[Array, ""]:
    factor = factorize_cholesky(effect_covariance)
    pivots = jnp.stack([row[-1] for row in factor]) ** 2
    return ~(pivots > 1e-9 * get_diagonal(effect_covariance)).all()


def compute_cluster_information(
    gram: Array, parameters: NaturalParameters
) -> Float[Array, "columns columns clusters"]:
    """Compute X'V^-1 X in each cluster, up to the residual variance.

    `gram` has the cross-products of [z, x, y] under the rows' working weights.
    """
    relative = parameters.effect_covariance
    if parameters.residual_variance is not None:
        relative = relative / parameters.residual_variance
    count = len(relative)
    zz, zx, xx = gram[:count, :count], gram[:count, count:-1], gram[count:-1, count:-1]
    # The ridge makes a covariance on the boundary invertible.
    ridge = 1e-9 * (get_diagonal(relative) + 1 / get_diagonal(zz.max(-1)))
    whitener = solve_lower(
        factorize_cholesky(relative + ridge * np.eye(count)), jnp.eye(count)
    )
    precision = factorize_cholesky(zz + (whitener.T @ whitener)[..., None])
    explained = solve_lower(precision, zx)
    return xx - (explained[:, :, None] * explained[:, None]).sum(0)


def summarize_fit(
    fit: ParameterFit,
    working_gram: Array,
    weights: Array,
    design: ArrayDesign,
    coefficient_map: Any = None,
    has_random_weights: bool = False,
    **details: Any,
) -> MultilevelArrayFit:
    """Compute the reported values with their covariance and degrees of freedom.

    `working_gram` is as in `compute_cluster_information`, and `weights` are the
    cluster weights. The reported coefficients are `coefficient_map` times the fit's.
    `has_random_weights` says that the working model misses variation in the clusters'
    influence, so that the coefficients have at most their empirical df.
    """
    theta = fit.solution.theta
    parameters = fit.transform_parameters(theta)
    column_count = len(parameters.coefficients)
    if coefficient_map is None:
        coefficient_map = jnp.eye(column_count)

    def compute_values(theta: Vector) -> tuple[Vector, Vector]:
        parameters = fit.transform_parameters(theta)
        coefficients = coefficient_map @ parameters.coefficients
        values = parameters._replace(coefficients=coefficients).flatten()
        return values, values

    jacobian, values = jax.jacfwd(compute_values, has_aux=True)(theta)
    influence, is_model_based = (
        jacobian @ fit.influence,
        fit.model_covariance is not None,
    )
    cov = fit.model_covariance if is_model_based else fit.sandwich
    if cov is None:
        cov = compute_design_covariance(design, fit.influence)

    design_df, empirical_df = count_design_df(design), compute_empirical_df(influence)
    if is_model_based:  # whose variances are more stable than the sandwich's
        df, variance_df = jnp.full(column_count, design_df), 2 * empirical_df
    else:
        information = compute_cluster_information(working_gram, parameters)
        max_df = empirical_df[:column_count] if has_random_weights else np.inf
        df = compute_coefficient_df(
            information, weights, coefficient_map, design_df, max_df
        )
        variance_df = empirical_df
    variance_df = jnp.minimum(variance_df[column_count:], design_df)
    df = jnp.maximum(jnp.concatenate([df, variance_df]), 1)
    parameter_variances = ((fit.effect_jacobian @ cov) * fit.effect_jacobian).sum(-1)
    effects_se = jnp.sqrt(fit.terms.effect_variances + parameter_variances)
    count = len(parameters.effect_covariance)
    xx = working_gram[count:-1, count:-1] @ weights
    status = jnp.where(design.ok, Status.OK.value, Status.NOT_OK.value)
    for is_failure, code in (
        (~jnp.isfinite(values.sum() + cov.sum()), Status.NOT_FINITE.value),
        (~fit.solution.ok, fit.failure_status),
        (jnp.isfinite(xx.sum()) & ~is_regular(xx), Status.SINGULAR.value),
    ):
        status = jnp.where(is_failure, code, status)
    values, cov, df, effects, effects_se, loglik = (
        jnp.where(status == Status.OK.value, array, jnp.nan)
        for array in (
            values,
            jacobian @ cov @ jacobian.T,
            jax.lax.stop_gradient(df),
            fit.terms.effects.T,
            effects_se.T,
            fit.loglik,
        )
    )
    return MultilevelArrayFit(
        values,
        cov,
        df,
        influence,
        effects,
        effects_se,
        loglik,
        status,
        parameters.coefficients,
        _is_singular(parameters.effect_covariance),
        details,
    )
