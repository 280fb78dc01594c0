"""Fit a logistic mixed model to one survey, and average it over another."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ops import segment_sum
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxsurvey.core import newton
from jaxsurvey.core.execution import jit
from jaxsurvey.core.families import Family
from jaxsurvey.core.mixed.model import Clustered, threshold_to_zero
from jaxsurvey.core.mixed.quadrature import Generalised
from jaxsurvey.core.newton import Vector
from jaxsurvey.smallarea.likelihood.model import FittedParameters, compute_status

_NODE_COUNT = 9


class SmallSurvey(NamedTuple):
    """The survey that has the outcome. Its weights add up to effective sample sizes."""

    data: Clustered  # by area
    cluster: Int[Any, " rows"]  # the sampling cluster, from 0 to rows - 1
    partner: Int[Any, " rows"]  # another row of that cluster, if there is one
    correlation: Any  # of the residuals within a cluster


class LargeSurvey(NamedTuple):
    """The survey into which the outcome is imputed."""

    x: Float[Any, "rows columns"]
    area: Int[Any, " rows"]
    shares: Float[Any, " rows"]  # weights that add up to one in each area

    def compute_probabilities(
        self, beta: Vector, effects: Array, weights: Array
    ) -> Array:
        """Average over `effects` with `weights`; both have axes (node, area)."""
        eta = beta @ self.x.T + effects[:, self.area]
        return (weights[:, self.area] * jax.nn.sigmoid(eta)).sum(0)

    def compute_means(self, values: Array, area_count: int) -> Array:
        return segment_sum(self.shares * values, self.area, area_count)


class Imputation(NamedTuple):
    """The fit, and the areas' proportions with the model's part of their MSE."""

    fitted: FittedParameters
    probabilities: Array  # of the large survey's rows
    proportions: Array
    model_mse: Array
    failed_replicate_count: Array
    status: Array


def _compute_derivatives(
    is_adjusted: bool, model: Generalised, theta: Vector
) -> tuple[Any, ...]:
    def compute_loss(theta: Vector) -> Array:
        adjustment = jnp.log(theta[-1] ** 2) if is_adjusted else 0.0
        return -model.weights @ model.terms(theta).each - adjustment

    loss, gradient, hessian = newton.autodiff(compute_loss, theta)
    return loss, gradient, hessian, (loss, hessian)


@partial(jit, static_argnames="is_adjusted")
def _fit_and_impute(
    model: Generalised, large: LargeSurvey, start: Vector, is_adjusted: bool
) -> tuple[newton.Solution, tuple[Array, Array], Array]:
    solution, curvature = newton.minimize_with_aux(
        partial(_compute_derivatives, is_adjusted), model, start, model.weights.sum()
    )
    effects, weights = model.posterior(solution.theta)
    probabilities = large.compute_probabilities(
        solution.theta[:-1], effects[0], weights
    )
    return solution, curvature, probabilities


def _draw_outcomes(key: PRNGKeyArray, small: SmallSurvey, probability: Array) -> Array:
    """Draw binary outcomes with these probabilities, correlated within clusters.

    Each row uses its cluster's uniform variate with some probability, and else its own.
    """
    other = probability[small.partner]
    is_paired = small.partner != jnp.arange(len(other))
    maximum = is_paired @ (jnp.minimum(probability, other) - probability * other)
    target = small.correlation * (is_paired @ (probability * (1 - probability)))
    own, shared, choice = jax.random.uniform(key, (3, len(other)))
    is_shared = choice**2 * maximum < target
    return 1.0 * (jnp.where(is_shared, shared[small.cluster], own) < probability)


@partial(jit, static_argnames=("is_adjusted", "replicates"))
def compute_imputation(
    key: PRNGKeyArray,
    small: SmallSurvey,
    large: LargeSurvey,
    is_adjusted: bool,
    replicates: int,
) -> Imputation:
    """Fit, impute, and bootstrap the errors against each replicate's proportions."""
    data, area_count = small.data, len(small.data.cluster_weights)
    model = Generalised(Family.named("binomial"), _NODE_COUNT, data, jnp.eye(1))
    solution, (loss, hessian), probabilities = _fit_and_impute(
        model, large, model.start(), is_adjusted
    )
    beta, deviation = (
        solution.theta[:-1],
        jnp.abs(threshold_to_zero(solution.theta[-1])),
    )
    start = jnp.append(beta, jnp.maximum(deviation, 0.1))

    def add_replicate(sums: Any, key: PRNGKeyArray) -> tuple[Any, None]:
        effect_key, outcome_key = jax.random.split(key)
        effects = deviation * jax.random.normal(effect_key, (area_count,))
        probability = jax.nn.sigmoid(beta @ data.x + effects[data.cluster])
        redrawn = data._replace(y=_draw_outcomes(outcome_key, small, probability))
        refit, _, imputed = _fit_and_impute(
            replace(model, data=redrawn), large, start, is_adjusted
        )
        truth = large.compute_probabilities(
            beta, effects[None], jnp.ones((1, area_count))
        )
        squares = large.compute_means(imputed - truth, area_count) ** 2
        return (sums[0] + jnp.where(refit.ok, squares, 0), sums[1] + refit.ok), None

    zeros = jnp.zeros(area_count), jnp.zeros((), int)
    squares, count = jax.lax.cond(
        solution.ok,
        lambda: jax.lax.scan(add_replicate, zeros, jax.random.split(key, replicates))[
            0
        ],
        lambda: zeros,
    )
    cov = newton.solve_symmetric(hessian, jnp.eye(len(hessian)))
    loglik = -loss - (jnp.log(deviation**2) if is_adjusted else 0.0)
    fitted = FittedParameters(
        beta,
        cov[:-1, :-1],
        deviation[None] ** 2,
        1 / (4 * deviation**2 * cov[-1:, -1:]),
        2 * loss,
        solution.ok,
        loglik,
    )
    proportions = large.compute_means(probabilities, area_count)
    return Imputation(
        fitted,
        probabilities,
        proportions,
        squares / count,
        replicates - count,
        compute_status(fitted),
    )
