"""The two-phase methods: for each, a likelihood and a variance rule."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxsurvey.core import newton
from jaxsurvey.core.newton import Matrix, Vector
from jaxsurvey.twophase import likelihood, profile, variance
from jaxsurvey.twophase.cohort import Cohort
from jaxsurvey.twophase.densities import Outcome
from jaxsurvey.twophase.variance import Influence, Objective, Variance

# Convergence then means a step below 1e-5, and the solver takes that step.
_TOLERANCE_FACTOR = 100


class Maximum(NamedTuple):
    """A solution inside a trace. Influence values are computed only on request."""

    theta: Vector
    ok: Array
    loglik: Array
    inverse_information: Matrix
    compute_influence: Callable[[], Influence]
    event_probabilities: Array | None = None


type VarianceRule = Callable[[Maximum, Cohort, Outcome], Variance]


class Method(NamedTuple):
    """An estimator. Without `build_model` it is the profile likelihood."""

    build_model: Callable[[Cohort, Outcome, bool], Any] | None
    variance_rule: VarianceRule  # with estimated selection probabilities
    known_variance_rule: VarianceRule
    needs_every_cell: bool = False

    def build_objective(self, outcome: Outcome, known: bool) -> Objective:
        build_model = self.build_model
        assert build_model is not None
        return lambda theta, cohort: build_model(cohort, outcome, known).compute_loglik(
            theta
        )

    def maximise(
        self, cohort: Cohort, outcome: Outcome, known: bool, start: Vector | None
    ) -> Maximum:
        if self.build_model is None:
            return _maximise_profile(cohort, outcome, start)
        start = outcome.compute_start(cohort) if start is None else start
        model = self.build_model(cohort, outcome, known)
        theta, ok, loglik, inverse = maximise_model(model, start, cohort)
        objective = self.build_objective(outcome, known)
        influence = cache(
            partial(variance.influence, objective, cohort, theta, inverse)
        )
        return Maximum(theta, ok, loglik, inverse, influence)


def invert_information(information: Matrix) -> Matrix:
    return newton.solve_symmetric(information, jnp.eye(len(information)))


def maximise_model(
    model: Any, start: Vector, cohort: Cohort
) -> tuple[Vector, Array, Array, Matrix]:
    """Return theta, `ok`, the log-likelihood and the inverse information."""

    def evaluate(_: None, theta: Vector) -> tuple[Array, Vector, Matrix, Any]:
        value, gradient, hessian = model.differentiate(theta)
        return value, gradient, hessian, (value, hessian)

    solution, (value, hessian) = newton.minimize_with_aux(
        evaluate, None, start, _TOLERANCE_FACTOR * cohort.frequency_weights.sum()
    )
    ok = solution.ok & newton.is_regular(hessian)
    return solution.theta, ok, -value, invert_information(hessian)


def _maximise_profile(
    cohort: Cohort, outcome: Outcome, start: Vector | None
) -> Maximum:
    if start is None:
        # The conditional fit is about one standard error away, so a rough one will do.
        fixed = lax.stop_gradient(cohort)
        start = newton.minimize(
            likelihood.build_conditional_model(fixed, outcome, False).differentiate,
            outcome.compute_start(fixed),
            convex=False,
            size=1e9 * fixed.frequency_weights.sum(),
        ).theta
    point, converged = profile.maximise_profile(outcome, cohort, start)
    inverse = invert_information(point.information)

    def compute_influence() -> Influence:
        events = jnp.einsum("ab,seb->ase", inverse, point.event_scores)
        return Influence(inverse @ point.row_scores, events, 0 * events[..., 0])

    return Maximum(
        point.theta,
        (converged > 0) & newton.is_regular(point.information),
        point.loglik,
        inverse,
        compute_influence,
        point.event_probabilities,
    )


def apply_information_rule(maximum: Maximum, cohort: Cohort, _: Outcome) -> Variance:
    return Variance(maximum.inverse_information)


def apply_jackknife_rule(maximum: Maximum, cohort: Cohort, _: Outcome) -> Variance:
    influence = maximum.compute_influence()
    roots = influence.rows * jnp.sqrt(lax.stop_gradient(cohort.frequency_weights))
    return Variance(influence.covariance(cohort), roots)


def apply_design_rule(maximum: Maximum, cohort: Cohort, outcome: Outcome) -> Variance:
    if cohort.missing_counts is not None:  # having an outcome is a further phase
        return apply_jackknife_rule(maximum, cohort, outcome)
    return variance.compute_design_variance(
        maximum.theta,
        maximum.inverse_information,
        cohort,
        outcome,
        variance.second_phase(cohort),
    )


def apply_conditional_rule(
    maximum: Maximum, cohort: Cohort, outcome: Outcome
) -> Variance:
    inverse = maximum.inverse_information
    gain = variance.compute_fraction_gain(maximum.theta, cohort, outcome)
    cov = inverse - inverse @ gain @ inverse
    # Under a badly misspecified model, that difference need not be positive definite.
    jackknife = maximum.compute_influence().covariance(cohort)
    return Variance(jnp.where(newton.is_regular(cov), cov, jackknife))


METHODS = {
    "complete": Method(
        likelihood.build_complete_model, apply_information_rule, apply_information_rule
    ),
    "weighted": Method(
        likelihood.build_weighted_model, apply_design_rule, apply_jackknife_rule, True
    ),
    "conditional": Method(
        likelihood.build_conditional_model,
        apply_conditional_rule,
        apply_information_rule,
    ),
    "estimated": Method(
        likelihood.build_estimated_model,
        apply_jackknife_rule,
        apply_jackknife_rule,
        True,
    ),
    "profile": Method(None, apply_information_rule, apply_information_rule),
}
