"""A fitted participation model as the first weighting step of a design."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import ArrayLike

from jaxsurvey.core import linear
from jaxsurvey.core.columns import Columns, Rows, inner
from jaxsurvey.core.execution import jit
from jaxsurvey.core.newton import Matrix, Vector, slope, solve_symmetric
from jaxsurvey.designs.arrays import ArrayDesign, independent
from jaxsurvey.designs.independent_rows import compute_moment_df
from jaxsurvey.designs.steps import Rule, Step
from jaxsurvey.designs.variance_components import Source
from jaxsurvey.nonprob.likelihood import RowLikelihood, compute_odds_against
from jaxsurvey.nonprob.participation import (
    VOLUNTEERS,
    Problem,
    RowWeights,
    Solution,
    solve_participation,
)


class _ParticipationRule(Rule):
    likelihood: RowLikelihood
    reference_probability: Any

    def adjusted(self, eta: Rows, v: Rows) -> Rows:
        odds = compute_odds_against(self.likelihood.link, eta)
        return v * (odds + self.likelihood.method.weight_offset)

    def loss(self, eta: Rows, v: Rows, responded: ArrayLike) -> Rows:
        return -v * self.likelihood.loglik(eta[None], self.reference_probability)

    def score(self, eta: Rows, v: Rows, responded: ArrayLike) -> Rows:
        return slope(lambda eta: self.loss(eta, v, responded))(eta)


class ParticipationStep(Step):
    """The weighting step, with what a replicate needs to fit the model again."""

    problem: Problem = eqx.field(kw_only=True)
    row_weights: RowWeights = eqx.field(kw_only=True)
    solution: Solution = eqx.field(kw_only=True)
    reference: ArrayDesign = eqx.field(kw_only=True)
    moment_df: Any = eqx.field(kw_only=True)  # bounds the df of `uncertainty`
    imbalance_weights: Any = eqx.field(kw_only=True)

    def curvature(self, by_row: Rows) -> Matrix:
        return self.solution.hessian

    def redrawn(self, multipliers: Rows, response: int | None) -> ParticipationStep:
        weights = self.row_weights.resample_reference(
            self.reference, multipliers, response
        )
        return replace(self, row_weights=weights)

    def solve(
        self, copies: Rows, v: Rows, responded: ArrayLike, start: Vector
    ) -> tuple[Vector, Vector]:
        weights = self.row_weights._replace(volunteers=copies * v)
        solution = solve_participation(self.problem, weights, start)
        return solution.theta, jnp.where(solution.ok, 0.0 * start, jnp.inf)


def _compute_reference_df(
    problem: Problem, solution: Solution, weights: Rows, reference_terms: Any
) -> Any:
    """Compute the df of the reference's variance from its rows' terms in the equations.

    A few large weights can carry that variance, whatever the number of rows. One df
    serves all estimates: that of the weighted mean of the linear predictor.
    """
    x = problem.get_columns()
    eta = solution.theta @ x
    centred = eta - eta @ weights / weights.sum()
    gradient = x @ (centred * jnp.maximum(weights - 1, 0))
    roots = solve_symmetric(solution.hessian, gradient) @ reference_terms
    squares = roots * roots
    df = compute_moment_df(squares.sum(), squares @ roots, squares @ squares)
    is_constant = weights @ centred**2 <= 1e-20 * weights.sum()
    return jnp.where(is_constant, jnp.inf, df)


def compute_imbalance_weights(
    problem: Problem, theta: Vector, row_weights: RowWeights, weights: Rows
) -> Rows:
    """Compute g such that g @ y is the imbalance of the weighted total of y.

    That is the change from matching the reference's mean of a regression of y on a
    quadratic in x'theta. With low overlap the volunteers often lack the rows that
    would show this error in the variance, but the reference has them.
    """
    row_mask = row_weights.volunteers
    reference = problem.compute_reference_weights(row_weights)
    volunteer_eta, reference_eta = (theta @ sample.x for sample in problem.samples)
    centre = volunteer_eta @ row_mask / row_mask.sum()
    eta, reference_eta = volunteer_eta - centre, reference_eta - centre
    basis = jnp.stack([eta, eta**2 - eta**2 @ row_mask / row_mask.sum()]) * row_mask
    difference = jnp.stack(
        [
            reference_eta**power @ reference / reference.sum()
            - eta**power @ weights / weights.sum()
            for power in (1, 2)
        ]
    )
    # The ridge removes the terms that a constant or two-valued predictor lacks.
    gram = inner(basis, basis) + 1e-10 * row_mask.sum() * jnp.eye(2)
    is_sample = jnp.count_nonzero(reference) > 1  # totals are a single row
    return is_sample * weights.sum() * solve_symmetric(gram, difference) @ basis


@jit
def _compute_volunteer_rows(
    problem: Problem, solution: Solution, row_weights: RowWeights, derivatives: Any
) -> tuple[Any, Any, Rows, Source, Any, Rows]:
    weights = problem.compute_inverse_probability(solution.theta)
    weights *= row_weights.volunteers
    df = _compute_reference_df(
        problem, solution, weights, derivatives * row_weights.reference
    )
    (source,) = independent(weights).sources
    probability = problem.with_rates(solution.gamma).samples[VOLUNTEERS].y
    columns = None if problem.column_mask is None else problem.get_columns()
    imbalance = compute_imbalance_weights(problem, solution.theta, row_weights, weights)
    return probability, columns, weights, source, df, imbalance


def build_weighted_design(
    problem: Problem,
    row_weights: RowWeights,
    solution: Solution,
    reference: ArrayDesign,
    derivatives: Any,
    reference_covariance: Any,
) -> ArrayDesign:
    """Weight the volunteers.

    `derivatives` are those of the equations in the reference's weights, and
    `reference_covariance` is the covariance that the reference gives the equations.
    """
    probability, columns, weights, source, moment_df, imbalance = (
        _compute_volunteer_rows(problem, solution, row_weights, derivatives)
    )
    step = ParticipationStep(
        _ParticipationRule(
            RowLikelihood(problem.method, problem.link, True), probability
        ),
        Columns(problem.get_columns() if columns is None else columns),
        solution.theta,
        uncertainty=reference_covariance,
        problem=problem,
        row_weights=row_weights,
        solution=solution,
        reference=reference,
        moment_df=moment_df,
        imbalance_weights=imbalance,
    )
    ok = solution.ok & reference.ok
    return ArrayDesign(
        row_weights.volunteers, (source,), weights, ok, (step,), (solution.theta,)
    )


def get_participation_step(design: ArrayDesign) -> ParticipationStep:
    step = design.steps[0]
    assert isinstance(step, ParticipationStep)
    return step


@jit
def compute_coefficient_covariances(design: ArrayDesign) -> tuple[Matrix, Matrix]:
    """Compute the sandwich covariance, and the reference's part of it."""
    step = get_participation_step(design)
    score = step.rule.score(step.x.times(step.solution.theta), design.base, 1.0)
    volunteer_meat = linear.sum_over_blocks(
        lambda block: Columns(block[0]).gram(block[1]),
        (step.x.numeric, design.sources[0].scale * score**2),
    )
    assert step.uncertainty is not None
    inverse = solve_symmetric(step.solution.hessian, jnp.eye(len(volunteer_meat)))
    reference_part = inverse @ step.uncertainty @ inverse.T
    return inverse @ volunteer_meat @ inverse.T + reference_part, reference_part
