"""Estimators of a mean from both samples, as functions of the rows' multipliers.

With `refit` their models are fitted again, as in a replicate. Without it the models
change to first order, which is sufficient for a derivative.
"""

from typing import Any, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsurvey.core import linear
from jaxsurvey.core.columns import Columns, Rows
from jaxsurvey.core.execution import jit
from jaxsurvey.core.families import Family
from jaxsurvey.core.linear import Regression
from jaxsurvey.core.newton import Matrix, Vector, is_regular
from jaxsurvey.designs.arrays import TOLERANCE
from jaxsurvey.designs.steps import Calibration, Step
from jaxsurvey.nonprob.participation import (
    REFERENCE,
    VOLUNTEERS,
    RowWeights,
    evaluate_equations,
    solve_participation,
)
from jaxsurvey.nonprob.weighting import ParticipationStep, compute_imbalance_weights


class MeanEstimator(Protocol):
    def compute_mean(self, weights: RowWeights, refit: bool) -> tuple[Array, Any]:
        """Return the estimate, and whether every model has a solution."""

    def compute_imbalance(self, weights: RowWeights) -> Array:
        """Estimate the error that curvature in the linear predictor causes."""


def _update_theta(
    step: ParticipationStep, weights: RowWeights, refit: bool
) -> tuple[Vector, Any]:
    problem, solution = step.problem, step.solution
    if refit:
        solution = solve_participation(problem, weights, solution.theta)
        return solution.theta, solution.ok
    gradient = evaluate_equations(problem, solution, step.row_weights, weights)
    change = gradient - jax.lax.stop_gradient(gradient)
    theta = linear.apply_newton_step(solution.theta, solution.hessian, change)
    return theta, solution.ok


def _compute_average(values: Rows, weights: Rows) -> Array:
    """Centre first, so that the derivatives keep their precision far from zero."""
    centre = jax.lax.stop_gradient(values @ weights / weights.sum())
    return centre + (values - centre) @ weights / weights.sum()


class OutcomeModel(eqx.Module):
    """An unweighted regression on the volunteers, and the reference's columns."""

    family: Family = eqx.field(static=True)
    data: Regression
    reference_x: Any
    row_mask: Rows
    beta: Vector
    hessian: Matrix
    ok: Array

    def predict_means(self, multipliers: Rows, refit: bool) -> tuple[Rows, Rows, Any]:
        """Predict for the volunteers and the reference; also return `ok`."""
        family, beta, ok = self.family, self.beta, self.ok
        if refit:
            beta, _, ok = _fit_regression(family, self.data, multipliers)
        else:
            change = linear.gradient(
                family, beta, self.data, multipliers - self.row_mask
            )
            beta = linear.apply_newton_step(beta, self.hessian, change)
        volunteer_means, reference_means = (
            family.mean((beta @ x)[None])[0] for x in (self.data.x, self.reference_x)
        )
        return volunteer_means, reference_means, ok


def fit_outcome_model(
    family: Family, data: Regression, reference_x: Any, row_mask: Any
) -> OutcomeModel:
    solution = _fit_regression(family, data, row_mask)
    return OutcomeModel(family, data, reference_x, row_mask, *solution)


def _regress(
    family: Family, data: Regression, weights: Rows
) -> tuple[Vector, Matrix, Array]:
    start = linear.compute_starting_values(family, data, weights)
    solution = linear.fit(family, start, data, weights)
    hessian = linear.derivatives(family, solution.theta, data, weights)[2]
    return solution.theta, hessian, solution.ok & is_regular(hessian)


_fit_regression = jit(_regress, static_argnums=0)


class AugmentedMean(eqx.Module):
    """The reference's mean prediction, plus the volunteers' weighted mean residual.

    Either model may be absent. The residuals' total is divided by the sum of the
    volunteers' weights, or with `by_reference_size` by that of the reference's.
    """

    y: Any
    step: ParticipationStep | None = None
    outcome: OutcomeModel | None = None
    by_reference_size: bool = eqx.field(static=True, default=False)

    def compute_mean(self, weights: RowWeights, refit: bool) -> tuple[Array, Any]:
        step, mean, residuals, ok = self.step, jnp.zeros(()), self.y, True
        reference_weights = weights.reference
        if step is not None:
            reference_weights = step.problem.compute_reference_weights(weights)
        if self.outcome is not None:
            fitted, predicted, ok = self.outcome.predict_means(
                weights.volunteers, refit
            )
            mean = _compute_average(predicted, reference_weights)
            residuals = self.y - fitted
        if step is None:
            return mean, ok
        theta, theta_ok = _update_theta(step, weights, refit)
        final = weights.volunteers * step.problem.compute_inverse_probability(theta)
        if self.by_reference_size:
            return mean + final @ residuals / reference_weights.sum(), ok & theta_ok
        return mean + _compute_average(residuals, final), ok & theta_ok

    def compute_imbalance(self, weights: RowWeights) -> Array:
        if self.step is None:
            return jnp.zeros(())
        residuals, step = self.y, self.step
        if self.outcome is not None:
            residuals = (
                self.y - self.outcome.predict_means(weights.volunteers, False)[0]
            )
        final = step.problem.compute_inverse_probability(step.solution.theta)
        final *= weights.volunteers
        centred = residuals - _compute_average(residuals, final)
        return step.imbalance_weights @ centred / final.sum()


class EmpiricalMean(eqx.Module):
    """The mean under empirical likelihood weights that match the means of x and pi."""

    y: Any
    step: ParticipationStep

    def compute_weights(self, weights: RowWeights, refit: bool) -> tuple[Rows, Any]:
        """Return weights that sum to one, and whether they meet the constraints."""
        theta, ok = _update_theta(self.step, weights, refit)
        solved = weights if refit else self.step.row_weights
        step, uniform = self._build_calibration(
            theta if refit else self.step.solution.theta, solved
        )
        start = jnp.zeros(len(step.x))
        solution, residuals = step.solve(solved.volunteers, uniform, 1.0, start)

        def adjust(step: Step, base: Rows, multipliers: Rows, solution: Vector) -> Rows:
            eta = jnp.where(multipliers == 0, 0.0, step.x.times(solution))
            return multipliers * step.rule.adjusted(eta, base)

        if not refit:
            before = adjust(step, uniform, solved.volunteers, solution)
            hessian = step.x.gram(before**2 / uniform)
            step, uniform = self._build_calibration(theta, weights)
            after = adjust(step, uniform, weights.volunteers, solution)
            solution = linear.apply_newton_step(
                solution, hessian, step.x.totals(after) - step.totals
            )
        ok &= (jnp.abs(residuals) <= TOLERANCE).all()
        return adjust(step, uniform, weights.volunteers, solution), ok

    def _build_calibration(
        self, theta: Vector, weights: RowWeights
    ) -> tuple[Step, Rows]:
        problem = self.step.problem
        volunteer_x, reference_x = (
            jnp.vstack(
                [
                    problem.get_columns(sample),
                    1 / problem.compute_inverse_probability(theta, sample),
                ]
            )
            for sample in (VOLUNTEERS, REFERENCE)
        )
        reference_weights = problem.compute_reference_weights(weights)
        means = reference_x @ reference_weights / reference_weights.sum()
        uniform = jnp.ones_like(weights.volunteers) / weights.volunteers.sum()
        rule = Calibration("empirical_likelihood")
        return Step(rule, Columns(volunteer_x), means), uniform

    def compute_mean(self, weights: RowWeights, refit: bool) -> tuple[Array, Any]:
        final, ok = self.compute_weights(weights, refit)
        return _compute_average(self.y, final), ok

    def compute_imbalance(self, weights: RowWeights) -> Array:
        final = self.compute_weights(weights, False)[0]
        problem, theta = self.step.problem, self.step.solution.theta
        centred = self.y - _compute_average(self.y, final)
        return compute_imbalance_weights(problem, theta, weights, final) @ centred


class LinearisedMean(NamedTuple):
    """An estimate, with its derivative in each of the `RowWeights`."""

    estimate: Any
    ok: Any
    gradient: RowWeights
    imbalance: Any


@jit
def linearise_mean(estimator: MeanEstimator, weights: RowWeights) -> LinearisedMean:
    (estimate, ok), gradient = jax.value_and_grad(estimator.compute_mean, has_aux=True)(
        weights, False
    )
    reference_mask = weights.reference_multipliers
    masks = weights.volunteers, reference_mask, reference_mask
    gradient = RowWeights(*map(jnp.multiply, gradient, masks, strict=True))
    return LinearisedMean(estimate, ok, gradient, estimator.compute_imbalance(weights))
