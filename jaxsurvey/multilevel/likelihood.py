"""The pseudo-likelihood: scaling of unit weights, and its maximisation."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxsurvey.core.families import Family
from jaxsurvey.core.mixed import gaussian
from jaxsurvey.core.mixed.cluster_moments import (
    ClusterMoments,
    compute_cluster_moments,
    solve_least_squares,
)
from jaxsurvey.core.mixed.model import (
    Clustered,
    Evaluation,
    compute_derivatives,
    threshold_to_zero,
)
from jaxsurvey.core.mixed.quadrature import Generalised, compute_row_scores
from jaxsurvey.core.newton import Solution, Vector, minimize_with_aux
from jaxsurvey.core.status import Status
from jaxsurvey.multilevel.inference import ParameterFit, linearize_likelihood

SCALINGS = ("none", "size", "effective")
_DEFAULT_NODES = {1: 13, 2: 7, 3: 5}  # by the number of effects; 3 beyond
_SEPARATED_TERM_SIZE = 3.0


def divide_or_zero(numerator: Any, denominator: Array) -> Array:
    """Divide, with a zero result and finite derivatives in clusters without rows."""
    is_zero = denominator == 0
    return jnp.where(is_zero, 0.0, numerator / jnp.where(is_zero, 1.0, denominator))


def compute_scaling_factors(
    scaling: str, row_counts: Array, weight_totals: Array, squared_weight_totals: Array
) -> Array:
    """Compute the factor by which `scaling` multiplies each cluster's unit weights."""
    if scaling == "size":
        return divide_or_zero(row_counts, weight_totals)
    if scaling == "effective":
        return divide_or_zero(weight_totals, squared_weight_totals)
    return jnp.ones_like(weight_totals)


def compute_weight_totals(data: Clustered) -> Array:
    """Add up the powers 0, 1 and 2 of each cluster's non-zero unit weights."""
    weights = data.unit_weights
    return data.sum_by_cluster(jnp.stack([jnp.sign(weights), weights, weights**2]))


def scale_unit_weights(data: Clustered, scaling: str) -> Clustered:
    if scaling == "none":
        return data
    factors = compute_scaling_factors(scaling, *compute_weight_totals(data))
    return data._replace(unit_weights=data.unit_weights * data.expand_to_rows(factors))


def compute_linear_moments(data: Clustered) -> ClusterMoments:
    return compute_cluster_moments(data, solve_least_squares(data))


def build_generalised_model(
    data: Clustered, family: Family, nodes: int | None
) -> Generalised:
    nodes = nodes or _DEFAULT_NODES.get(len(data.z), 3)
    return Generalised(family, nodes, data, data.compute_basis())


def compute_working_gram(data: Clustered, family: Family, fit: ParameterFit) -> Array:
    """Compute the cross-products of the linear model that approximates the fit.

    If the fit failed, these are the rows' own, which show a singular model matrix.
    """
    coefficients = fit.transform_parameters(fit.solution.theta).coefficients
    effects = (data.z * data.expand_to_rows(fit.terms.effects)).sum(0)
    information = compute_row_scores(family, coefficients @ data.x + effects, data.y)[1]
    weights = data.unit_weights * jnp.where(fit.solution.ok, information, 1.0)
    return compute_cluster_moments(data, jnp.zeros(len(data.x)), weights).gram


def compute_term_sizes(data: Clustered, coefficients: Vector) -> Vector:
    """Compute the standard deviation of each column's part of the predictor."""
    shares = data.unit_weights / data.unit_weights.sum()
    variances = (data.x - (data.x @ shares)[:, None]) ** 2 @ shares
    return abs(coefficients) * variances**0.5


def detect_separation(data: Clustered, fit: ParameterFit) -> ParameterFit:
    """Attribute a failure to separation if some coefficient has grown very large."""
    sizes = compute_term_sizes(data, fit.solution.theta[: len(data.x)])
    is_separated = (sizes >= _SEPARATED_TERM_SIZE).any()
    status = jnp.where(is_separated, Status.SEPARATION.value, fit.failure_status)
    return fit._replace(failure_status=status)


def maximize_model(
    model: Any,
    start: Vector,
    factor_entries: slice,
    is_free: Any = None,
    compute_derivatives: Any = compute_derivatives,
) -> tuple[Solution, Evaluation]:
    """Run Newton's method, and put `factor_entries` that are nearly zero at zero."""
    solution, evaluation = minimize_with_aux(
        compute_derivatives, (model, is_free), start, model.weights.sum()
    )
    theta = solution.theta
    theta = theta.at[factor_entries].set(threshold_to_zero(theta[factor_entries]))
    return Solution(theta, solution.ok), evaluation


def fit_linear_model(
    moments: ClusterMoments,
    weights: Array,
    reml: bool = False,
    errors: str = "sandwich",
) -> ParameterFit:
    model, solution = gaussian.maximize_likelihood(moments, weights, reml)
    evaluation = compute_derivatives((model, None), solution.theta)[3]
    return linearize_likelihood(model, solution, evaluation, errors)


def fit_generalised_model(model: Generalised, errors: str) -> ParameterFit:
    factor_entries = slice(len(model.data.x), None)
    solution, evaluation = maximize_model(model, model.start(), factor_entries)
    return linearize_likelihood(model, solution, evaluation, errors)
