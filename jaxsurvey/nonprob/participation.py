"""Fit a participation model, as a function of each row's multiplier."""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsurvey.core import linear, newton
from jaxsurvey.core.columns import map_rows
from jaxsurvey.core.execution import jit
from jaxsurvey.core.families import Family, Rows
from jaxsurvey.core.fit_status import compute_fit_status
from jaxsurvey.core.linear import Regression
from jaxsurvey.core.newton import Matrix, Vector
from jaxsurvey.designs.arrays import ArrayDesign, reweigh
from jaxsurvey.nonprob.likelihood import Method, RowLikelihood, compute_odds_against
from jaxsurvey.nonprob.priors import Prior

VOLUNTEERS, REFERENCE = 0, 1
_RATE_FAMILY = Family.named("poisson")  # of the reference's weights minus one
# Convergence then means a step below 1e-5, and the solver takes that step.
_TOLERANCE_FACTOR = 100


class RowWeights(NamedTuple):
    """Each volunteer's multiplier, and each reference row's weight and multiplier."""

    volunteers: Any
    reference: Any
    reference_multipliers: Any

    @classmethod
    def from_weights(cls, volunteers: Any, reference: Any) -> RowWeights:
        return cls(volunteers, reference, 1.0 * (reference != 0))

    def resample_reference(
        self, design: ArrayDesign, multipliers: Rows, response: int | None
    ) -> RowWeights:
        """Apply a replicate of the reference; NaN if its own weighting fails."""
        row_mask = self.reference_multipliers
        weights, ok = reweigh(design, multipliers, response)
        weights = jnp.where(ok, weights * row_mask, jnp.nan)
        return RowWeights(self.volunteers, weights, multipliers * row_mask)


class Problem(eqx.Module):
    """A participation model and its data. Each sample's `y` is pi_r, or None."""

    method: Method
    link: str = eqx.field(static=True)
    samples: tuple[Regression, Regression]
    rate_columns: tuple[Any, Any] | None = None  # both samples' predictors of pi_r
    population_size: Any = None  # to which the reference's weights are scaled
    weight_factor: Any = None  # multiplies the reference's weights before that
    column_mask: Float[Any, " columns"] | None = None  # 0 fixes a coefficient at 0
    prior: Prior | None = None

    def compute_reference_weights(self, weights: RowWeights) -> Rows:
        scaled = weights.reference
        if self.weight_factor is not None:
            scaled = scaled * self.weight_factor
        if self.population_size is None:
            return scaled
        return scaled * (self.population_size / scaled.sum())

    def get_columns(self, sample: int = VOLUNTEERS) -> Array:
        x = self.samples[sample].x
        return x if self.column_mask is None else x * self.column_mask[:, None]

    def compute_inverse_probability(
        self, theta: Vector, sample: int = VOLUNTEERS
    ) -> Rows:
        odds = compute_odds_against(self.link, theta @ self.samples[sample].x)
        return odds + self.method.weight_offset

    def build_rate_data(self, weights: RowWeights) -> Regression:
        """The mean of pi_r given x is the reciprocal of the sampled weights' mean."""
        assert self.rate_columns is not None
        multipliers = weights.reference_multipliers
        multipliers = jnp.where(multipliers == 0, 1.0, multipliers)
        excess = self.compute_reference_weights(weights) / multipliers - 1
        return Regression(self.rate_columns[REFERENCE], excess)

    def with_rates(self, gamma: Vector | None) -> Problem:
        """Set pi_r to its fitted values at the coefficients `gamma`."""
        if gamma is None or self.rate_columns is None:
            return self
        samples = (
            sample._replace(y=jax.nn.sigmoid(-gamma @ columns))
            for sample, columns in zip(self.samples, self.rate_columns, strict=True)
        )
        return replace(self, samples=tuple(samples))

    def _list_terms(
        self, weights: RowWeights
    ) -> list[tuple[RowLikelihood, Regression, Rows]]:
        row_weights = weights.volunteers, self.compute_reference_weights(weights)
        return [
            (
                RowLikelihood(self.method, self.link, sample == VOLUNTEERS),
                self.samples[sample],
                row_weights[sample],
            )
            for sample in (VOLUNTEERS, REFERENCE)
        ]

    def compute_loglik(self, theta: Vector, weights: RowWeights) -> Array:
        return jnp.add(
            *(
                row_weights @ term.loglik((theta @ data.x)[None], data.y)
                for term, data, row_weights in self._list_terms(weights)
            )
        )

    def compute_gradient(self, theta: Vector, weights: RowWeights) -> Vector:
        """Compute the gradient of the negative log-likelihood."""
        gradient = jnp.add(
            *(
                linear.gradient(term, theta, data, row_weights)
                for term, data, row_weights in self._list_terms(weights)
            )
        )
        return gradient if self.column_mask is None else gradient * self.column_mask

    def compute_derivatives(
        self, theta: Vector, weights: RowWeights
    ) -> tuple[Array, Vector, Matrix]:
        """Compute the negative log posterior, its gradient and its Hessian."""
        parts = [
            linear.derivatives(term, theta, data, row_weights)
            for term, data, row_weights in self._list_terms(weights)
        ]
        if self.prior is not None:
            parts.append(newton.autodiff(self.prior.compute_loss, theta))
        value, gradient, hessian = jax.tree.map(lambda *each: sum(each), *parts)
        if self.column_mask is not None:
            gradient, hessian = newton.fix_parameters(
                self.column_mask, gradient, hessian
            )
        return value, gradient, hessian


class Solution(NamedTuple):
    """The fitted coefficients. `gamma` belongs to the model of pi_r, if any."""

    theta: Vector
    gamma: Vector | None
    hessian: Matrix
    loglik: Array
    ok: Bool[Array, ""]
    rates_ok: Bool[Array, ""]


def _compute_start(problem: Problem, weights: RowWeights) -> Vector:
    """One probability for all rows, if the first column is an intercept."""
    x = problem.samples[VOLUNTEERS].x
    population_size = problem.compute_reference_weights(weights).sum()
    intercept = {
        "logit": jax.scipy.special.logit,
        "probit": jax.scipy.special.ndtri,
        "cloglog": lambda p: jnp.log(-jnp.log1p(-p)),
    }[problem.link](jnp.minimum(weights.volunteers.sum() / population_size, 0.9))
    has_intercept = ((x[0] == 1) | (weights.volunteers == 0)).all()
    return jnp.where(has_intercept & (jnp.arange(len(x)) == 0), intercept, 0.0)


def _evaluate_objective(
    data: tuple[Problem, RowWeights], theta: Vector
) -> tuple[Array, Vector, Matrix, tuple[Array, Matrix]]:
    problem, weights = data
    value, gradient, hessian = problem.compute_derivatives(theta, weights)
    return value, gradient, hessian, (value, hessian)


@jit
def solve_participation(
    problem: Problem, weights: RowWeights, start: Vector | None = None
) -> Solution:
    """Fit the model of pi_r, if there is one, and then the participation model."""
    gamma, rates_ok = None, jnp.array(True)
    if problem.rate_columns is not None:
        data, multipliers = (
            problem.build_rate_data(weights),
            weights.reference_multipliers,
        )
        rate_start = linear.compute_starting_values(_RATE_FAMILY, data, multipliers)
        rates = linear.fit(_RATE_FAMILY, rate_start, data, multipliers)
        gamma, rates_ok = rates.theta, rates.ok
    problem = problem.with_rates(gamma)
    start = _compute_start(problem, weights) if start is None else start
    if problem.method.is_calibration:
        start_weights = weights.volunteers * problem.compute_inverse_probability(start)
        scale = jnp.abs(problem.samples[VOLUNTEERS].x) @ start_weights
        root = newton.find_root(
            lambda theta: problem.compute_gradient(theta, weights),
            start,
            jnp.where(scale > 0, scale, 1.0),
            lambda theta: problem.compute_derivatives(theta, weights)[2],
        )
        value, _, hessian = problem.compute_derivatives(root.theta, weights)
    else:
        size = _TOLERANCE_FACTOR * weights.volunteers.sum()
        root, (value, hessian) = newton.minimize_with_aux(
            _evaluate_objective, (problem, weights), start, size
        )
    ok = root.ok & rates_ok & newton.is_regular(hessian)
    return Solution(root.theta, gamma, hessian, -value, ok, rates_ok)


@jit
def compute_status(problem: Problem, solution: Solution, weights: RowWeights) -> Array:
    """Return the `Status` of a solution."""
    samples = [
        (sample.x, row_weights, solution.theta @ sample.x)
        for sample, row_weights in zip(problem.samples, weights[:2], strict=True)
    ]
    return compute_fit_status(solution.ok, samples)


def evaluate_equations(
    problem: Problem, solution: Solution, fitted: RowWeights, weights: RowWeights
) -> Vector:
    """Evaluate the gradient under `weights` at the `solution` for `fitted` weights.

    `gamma` follows `weights` to first order.
    """
    gamma = solution.gamma
    if gamma is not None:

        def compute_rate_gradient(weights: RowWeights) -> Vector:
            data = problem.build_rate_data(weights)
            return linear.gradient(
                _RATE_FAMILY, gamma, data, weights.reference_multipliers
            )

        hessian = linear.derivatives(
            _RATE_FAMILY,
            gamma,
            problem.build_rate_data(fitted),
            fitted.reference_multipliers,
        )[2]
        change = compute_rate_gradient(weights) - compute_rate_gradient(fitted)
        problem = problem.with_rates(linear.apply_newton_step(gamma, hessian, change))
    return problem.compute_gradient(solution.theta, weights)


@jit
def compute_reference_derivatives(
    problem: Problem, solution: Solution, weights: RowWeights
) -> tuple[Array, Array | None]:
    """Differentiate the equations in the reference's weights and its multipliers."""

    def evaluate(reference: Rows, multipliers: Rows) -> Vector:
        changed = RowWeights(weights.volunteers, reference, multipliers)
        return evaluate_equations(problem, solution, weights, changed)

    row_mask = weights.reference_multipliers
    pullback = jax.vjp(evaluate, weights.reference, row_mask)[1]
    basis = jnp.eye(len(solution.theta))
    if solution.gamma is None:
        return map_rows(lambda unit: pullback(unit)[0] * row_mask, basis), None
    both = map_rows(lambda unit: jnp.stack(pullback(unit)) * row_mask, basis)
    return both[:, 0], both[:, 1]
