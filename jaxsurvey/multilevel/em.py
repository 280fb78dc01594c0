"""The EM algorithm of Kim, Park and Lee for a random intercept (a reconstruction).

The parameters are the coefficients, tau^2 and sigma^2. Cluster-level columns model
the mean of the effects, and the other columns are made orthogonal to them, so that
the fit does not depend on any column's origin.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxsurvey.core.columns import Columns
from jaxsurvey.core.families import Family
from jaxsurvey.core.mixed.batched_linalg import invert_symmetric
from jaxsurvey.core.mixed.cluster_moments import ClusterMoments
from jaxsurvey.core.mixed.model import Clustered, NaturalParameters, Terms
from jaxsurvey.core.mixed.quadrature import (
    Generalised,
    compute_row_scores,
    damp_step,
    find_modes,
)
from jaxsurvey.core.newton import Matrix, Solution, Vector
from jaxsurvey.core.status import Status
from jaxsurvey.multilevel.inference import ParameterFit
from jaxsurvey.multilevel.likelihood import divide_or_zero

MAX_ITERATIONS = 10_000
TOLERANCE = 1e-10
_LOGISTIC_NODES = 9
_LOGIT = Family.named("binomial")
# EM converges slowly where tau^2 is below this share of a direct estimate's variance,
# and never reaches zero. Newton steps, with the same fixed point, take over there.
_MIN_RELIABILITY = 0.5


def _invert_masked(matrix: Matrix, mask: Vector) -> Matrix:
    """Invert the rows and columns that the 0/1 `mask` selects; the rest are zero."""
    selected = jnp.outer(mask, mask)
    return invert_symmetric(matrix * selected + np.eye(len(mask)) * (1 - mask)) * mask


class EMProblem(eqx.Module):
    """The statistics that do not change between iterations.

    `rows` is None for a linear model, which needs only its moments.
    """

    moments: ClusterMoments
    means: Float[Array, "columns clusters"]  # of [x, r]
    within_gram: Float[Array, "columns columns clusters"]  # with squared weights
    row_counts: Float[Array, " clusters"]
    inverse_sizes: Float[Array, " clusters"]  # 1 / effective sample size
    is_cluster_level: Vector
    rows: Clustered | None

    @classmethod
    def from_moments(
        cls,
        moments: ClusterMoments,
        squared_moments: ClusterMoments,
        row_counts: Array,
        weights: Array,
        is_cluster_level: Vector,
        correction: Any,
        rows: Clustered | None = None,
    ) -> EMProblem:
        """Build it from moments with the unit weights and with their squares.

        `correction` adds the variance that the estimated unit-level coefficients give
        each direct estimate, by reducing the cluster's effective size.
        """
        totals, squares = moments.weight_totals, squared_moments.weight_totals
        means = divide_or_zero(moments.gram[0, 1:], totals)

        def centre_gram(moments: ClusterMoments) -> Array:
            half = means[:, None] * (
                moments.gram[0, 1:] - moments.gram[0, 0] * means / 2
            )
            return moments.gram[1:, 1:] - half - half.swapaxes(0, 1)

        within_gram = centre_gram(squared_moments)
        bread = _invert_masked(
            centre_gram(moments)[:-1, :-1] @ weights, 1 - is_cluster_level
        )
        between = (means[:-1] * weights) @ means[:-1].T
        projection = between @ _invert_masked(between, is_cluster_level)
        deviations = bread @ (means[:-1] - projection @ means[:-1])
        added = (deviations * (within_gram[:-1, :-1] @ weights**2 @ deviations)).sum(0)
        inverse_sizes = jnp.where(totals > 0, divide_or_zero(squares, totals**2), 1.0)
        return cls(
            moments,
            means,
            within_gram * divide_or_zero(row_counts, squares),
            row_counts,
            inverse_sizes + jnp.where(correction, added, 0.0),
            is_cluster_level,
            rows,
        )

    def transform_parameters(self, theta: Vector) -> NaturalParameters:
        residual_variance = theta[-1] if self.rows is None else None
        return NaturalParameters(theta[:-2], theta[-2].reshape(1, 1), residual_variance)

    def compute_effective_factors(self) -> Array:
        """Compute the factors that make unit weights add up to the effective sizes."""
        return divide_or_zero(1.0, self.moments.weight_totals * self.inverse_sizes)

    def scale_to_effective_size(self, rows: Clustered) -> Clustered:
        factors = self.compute_effective_factors()
        weights = rows.unit_weights * rows.expand_to_rows(factors)
        return rows._replace(unit_weights=weights)


class _Expectation(NamedTuple):
    """The E step's results, and the unit-level part of the M step.

    `scores` and `precisions` are the first two derivatives of each cluster's marginal
    log-likelihood in the mean of its effect, the second with its sign changed.
    """

    scores: Array
    precisions: Array
    coefficient_step: Vector
    residual_variance: Array


class _Iteration(eqx.Module):
    """One iteration, with the matrices that depend on the cluster weights alone."""

    problem: EMProblem
    weights: Array
    pooled_gram: Matrix
    pooled_within: Matrix
    orthogonaliser: Matrix  # x' times it is orthogonal to the cluster-level columns
    unit_inverse: Matrix
    cluster_inverse: Matrix

    @classmethod
    def from_weights(cls, problem: EMProblem, weights: Array) -> _Iteration:
        mask, means = problem.is_cluster_level, problem.means[:-1]
        pooled_gram = problem.moments.gram[1:, 1:] @ weights
        xx = pooled_gram[:-1, :-1]
        projection_inverse, cluster_inverse, inverse = jax.vmap(_invert_masked)(
            jnp.stack([xx, (means * weights) @ means.T, xx]),
            jnp.stack([mask, mask, jnp.ones_like(mask)]),
        )
        within_df = weights @ jnp.maximum(problem.row_counts - 1, 0)
        return cls(
            problem,
            weights,
            pooled_gram,
            problem.within_gram @ weights / within_df,
            jnp.eye(len(mask)) - projection_inverse @ xx,
            inverse - projection_inverse,
            cluster_inverse,
        )

    def estimate_directly(self, theta: Vector) -> tuple[Array, Array]:
        """Estimate each effect from its own cluster, with that estimate's variance.

        The unit variance is pooled over clusters. A cluster's own would be correlated
        with its estimate if the errors are skewed, which biases the intercept.
        """
        problem = self.problem
        if problem.rows is not None:
            return _estimate_logits(
                problem.scale_to_effective_size(problem.rows), theta
            )
        contrast = problem.moments.get_residual_contrast(theta[:-2])
        unit_variance = contrast @ self.pooled_within @ contrast
        return contrast @ problem.means, unit_variance * problem.inverse_sizes

    def _expect_linear(self, theta: Vector) -> _Expectation:
        moments, tau2 = self.problem.moments, theta[-2]
        direct, variances = self.estimate_directly(theta)
        precisions = 1 / (tau2 + variances)
        effects = tau2 * precisions * direct
        contrast = moments.get_residual_contrast(theta[:-2])
        totals = self.weights * moments.weight_totals
        products = self.pooled_gram @ contrast
        gradient = products[:-1] - self.problem.means[:-1] @ (totals * effects)
        squares = contrast @ products + totals @ (
            effects * (effects - 2 * direct) + tau2 * precisions * variances
        )
        step = self.unit_inverse @ gradient
        return _Expectation(
            precisions * direct, precisions, step, squares / totals.sum()
        )

    def _expect_logistic(self, rows: Clustered, theta: Vector) -> _Expectation:
        """Integrate over the likelihood at its effective size.

        A direct logit is far from normal in small clusters, and may be infinite.
        """
        scaled = self.problem.scale_to_effective_size(rows)
        model = Generalised(_LOGIT, _LOGISTIC_NODES, scaled, jnp.eye(1))
        tau = jnp.sqrt(theta[-2] + 1e-12)
        (points,), probabilities = model.posterior(jnp.append(theta[:-2], tau))
        eta = theta[:-2] @ rows.x + rows.expand_to_rows(points)
        by_row = jnp.stack(
            jax.vmap(compute_row_scores, (None, 0, None))(_LOGIT, eta, rows.y)
        )
        node_scores, node_information = scaled.totals(by_row)
        scores = (probabilities * node_scores).sum(0)
        curvatures = node_information - (node_scores - scores) ** 2
        row_weights = rows.unit_weights * rows.expand_to_rows(self.weights)
        score, information = row_weights * (
            rows.expand_to_rows(probabilities) * by_row
        ).sum(1)
        basis = self.orthogonaliser
        hessian = basis.T @ Columns(rows.x).gram(information) @ basis
        inverse = _invert_masked(hessian, 1 - self.problem.is_cluster_level)
        step = basis @ inverse @ basis.T @ (rows.x @ score)
        step = damp_step(step, jnp.abs(step @ rows.x).max())
        return _Expectation(
            scores, (probabilities * curvatures).sum(0), step, theta[-1]
        )

    def update(self, theta: Vector) -> tuple[Vector, _Expectation]:
        rows, weights, tau2 = self.problem.rows, self.weights, theta[-2]
        expectation = (
            self._expect_linear(theta)
            if rows is None
            else self._expect_logistic(rows, theta)
        )
        scores, precisions = expectation.scores, expectation.precisions
        is_reliable = tau2 * (weights @ precisions) > _MIN_RELIABILITY * weights.sum()
        max_precision = jnp.where(weights > 0, precisions, 0.0).max()
        mean_step = self.cluster_inverse @ self.problem.means[:-1] @ (weights * scores)
        mean_step *= jnp.where(is_reliable, tau2, 1 / max_precision)
        expected_curvature = weights @ precisions**2
        observed_curvature = 2 * weights @ (scores**2 * precisions) - expected_curvature
        step_size = jnp.where(
            is_reliable,
            tau2**2 / weights.sum(),
            1 / jnp.maximum(expected_curvature, observed_curvature),
        )
        tau2 += step_size * (weights @ (scores**2 - precisions))
        variances = jnp.stack([jnp.maximum(tau2, 0.0), expectation.residual_variance])
        coefficients = theta[:-2] + expectation.coefficient_step + mean_step
        return jnp.concatenate([coefficients, variances]), expectation

    def compute_start(self) -> tuple[Vector, Vector]:
        """Compute starting values, and the scale against which changes are measured."""
        moments, xx = self.problem.moments, self.pooled_gram[:-1, :-1]
        total = self.weights @ moments.weight_totals
        coefficients, variance = jnp.zeros(len(xx)), jnp.ones(())
        if self.problem.rows is None:
            shift = invert_symmetric(xx) @ self.pooled_gram[-1, :-1]
            coefficients = moments.origin + shift
            variance = (self.pooled_gram[-1, -1] - shift @ xx @ shift) / total
        scales = jnp.sqrt(variance * total / jnp.diag(xx)) + 1e-4 * jnp.abs(
            coefficients
        )
        variances = jnp.stack([variance, variance])
        return jnp.append(coefficients, variances / 2), jnp.append(scales, variances)


def _estimate_logits(rows: Clustered, theta: Vector) -> tuple[Array, Array]:
    """Maximise each cluster's likelihood; NaN where its outcomes are all equal."""
    is_finite = (rows.totals(rows.y) > 0) & (rows.totals(1 - rows.y) > 0)
    fixed_predictor = theta[:-2] @ rows.x

    def compute_totals(effects: Array) -> Array:
        eta = fixed_predictor + rows.expand_to_rows(effects)
        return rows.totals(jnp.stack(compute_row_scores(_LOGIT, eta, rows.y)))

    def compute_step(effects: Array) -> tuple[Array, Array]:
        step = is_finite * divide_or_zero(*compute_totals(effects))
        return step, jnp.abs(step)

    effects = find_modes(compute_step, jnp.zeros(len(is_finite)))
    variances = 1 / compute_totals(effects)[1]
    return jnp.where(is_finite, effects, jnp.nan), jnp.where(
        is_finite, variances, jnp.nan
    )


class _State(NamedTuple):
    theta: Vector
    change: Array
    iteration: Array
    is_monotone: Array  # whether `change` has fallen at each iteration after the third
    trace: Array


def fit_em(
    problem: EMProblem, weights: Array, trace_length: int = 0
) -> tuple[ParameterFit, dict[str, Array]]:
    """Iterate to the fixed point, whose derivatives give the clusters' influence.

    The details record the first `trace_length` relative changes.
    """
    iteration = _Iteration.from_weights(problem, weights)
    constant = lax.stop_gradient(iteration)
    start, scales = constant.compute_start()

    def take_step(state: _State) -> _State:
        theta, count, trace = constant.update(state.theta)[0], *state[2::2]
        change = jnp.abs((theta - state.theta) / scales).max()
        is_monotone = state.is_monotone & ((change <= state.change) | (count < 3))
        if trace_length:
            trace = trace.at[count].set(change, mode="drop")
        return _State(theta, change, count + 1, is_monotone, trace)

    state = lax.while_loop(
        lambda state: (state.change > TOLERANCE) & (state.iteration < MAX_ITERATIONS),
        take_step,
        _State(
            start,
            jnp.array(jnp.inf, float),
            jnp.array(0),
            jnp.array(True),
            jnp.full(trace_length, jnp.nan),
        ),
    )
    theta = state.theta

    def update_effects(theta: Vector) -> tuple[Any, Any]:
        updated, expectation = iteration.update(theta)
        effects = theta[-2] * expectation.scores
        return (updated, effects), (updated, effects, expectation.precisions)

    (contraction, effect_jacobian), (updated, effects, precisions) = jax.jacfwd(
        update_effects, has_aux=True
    )(theta)
    # Scaled, so that the units of the parameters do not affect the pivoting.
    jacobian = (jnp.eye(len(theta)) - contraction) * scales / scales[:, None]
    if problem.rows is not None:
        jacobian = jacobian.at[-1, -1].set(1.0)
    inverse = jnp.linalg.inv(jacobian) * scales[:, None] / scales
    weight_jacobian = jax.jacrev(
        lambda weights: _Iteration.from_weights(problem, weights).update(theta)[0]
    )(weights)
    tau2 = theta[-2]
    ok = (state.change <= TOLERANCE) & (theta[-1] > 1e-12 * tau2)  # sigma^2 is not zero
    fit = ParameterFit(
        problem.transform_parameters,
        Solution(theta + inverse @ (updated - theta), ok),
        inverse @ weight_jacobian * weights,
        Terms(weights, 0.0, effects[None], (tau2 - tau2**2 * precisions)[None]),
        effect_jacobian[None],
        jnp.nan,
        failure_status=jnp.where(
            state.iteration < MAX_ITERATIONS,
            Status.NOT_CONVERGED.value,
            Status.ITERATION_LIMIT.value,
        ),
    )
    direct, direct_variance = constant.estimate_directly(lax.stop_gradient(theta))
    prior_means = (theta[:-2] * problem.is_cluster_level) @ problem.means[:-1]
    return fit, {
        "iterations": state.iteration,
        "is_monotone": state.is_monotone,
        "trace": state.trace,
        "direct": direct + prior_means,
        "direct_variance": direct_variance,
    }
