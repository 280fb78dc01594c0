"""Covariances of two-phase estimators: the jackknife's and the design's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsurvey.core import linear
from jaxsurvey.core.columns import inner, map_rows
from jaxsurvey.core.newton import Matrix, Vector
from jaxsurvey.designs import linearisation
from jaxsurvey.designs.arrays import ArrayDesign
from jaxsurvey.designs.independent_rows import compute_moment_df
from jaxsurvey.designs.variance_components import Source
from jaxsurvey.twophase.cohort import Cohort
from jaxsurvey.twophase.densities import Outcome

Objective = Callable[[Vector, Cohort], Array]


class Influence(NamedTuple):
    """The parameters' derivatives in the frequencies of the cohort's rows.

    They are those of one measured row, of one unmeasured row of each event, and of one
    row without an outcome in each stratum.
    """

    rows: Float[Array, "p rows"]
    events: Float[Array, "p strata events"]
    missing: Float[Array, "p strata"]

    def covariance(self, cohort: Cohort) -> Matrix:
        """Compute the infinitesimal jackknife's covariance, over both phases."""
        events = self.events.reshape(len(self.rows), -1)
        total = inner(self.rows * cohort.frequency_weights, self.rows)
        total += inner(events * cohort.unmeasured_counts.ravel(), events)
        if cohort.missing_counts is None:
            return total
        return total + inner(self.missing * cohort.missing_counts, self.missing)


class Variance(NamedTuple):
    """A covariance matrix. A sandwich also has the measured rows' `roots`."""

    cov: Matrix
    roots: Float[Array, "p terms"] | None = None  # their squares are terms of `cov`
    second_phase: Matrix | None = None


def compute_df(variances: Any, roots: Any) -> Any:
    """Compute each parameter's degrees of freedom from the rows' `roots`."""
    squares = roots * roots
    moments = (squares * roots).sum(1), (squares * squares).sum(1)
    return compute_moment_df(variances, *moments)


def influence(
    function: Objective, cohort: Cohort, at: Vector, inverse: Array
) -> Influence:
    """Differentiate the maximiser of an objective in the cohort's frequencies.

    Parameters
    ----------
    function
        The log-likelihood, as a function of the parameters and the cohort.
    cohort
        The data.
    at, inverse
        The maximiser, and the inverse of the information there.

    Returns
    -------
    Influence
        The derivatives.
    """
    missing_counts = cohort.missing_counts

    def differentiate_along(direction: Vector) -> tuple[Array, Array, Array]:
        def compute_score(frequencies: Array, counts: Array, missing: Array) -> Array:
            changed = cohort._replace(
                frequency_weights=frequencies,
                unmeasured_counts=counts,
                missing_counts=None if missing_counts is None else missing,
            )
            return jax.jvp(lambda at: function(at, changed), (at,), (direction,))[1]

        return jax.grad(compute_score, (0, 1, 2))(
            cohort.frequency_weights,
            cohort.unmeasured_counts,
            jnp.zeros(cohort.stratum_count)
            if missing_counts is None
            else missing_counts,
        )

    return Influence(*jax.vmap(differentiate_along)(inverse))


def second_phase(cohort: Cohort) -> ArrayDesign:
    """Describe phase two as simple random samples within the cells.

    Parameters
    ----------
    cohort
        The data. A cell's only measured row is compared with zero.

    Returns
    -------
    ArrayDesign
        The design. `ok` is false if a cell has no measured row.
    """
    measured, sizes = (each.ravel() for each in cohort.count_cells())
    correction = 1 - measured / jnp.maximum(sizes, 1)
    scale = correction * measured / jnp.maximum(measured - 1, 1)
    share = (measured > 1) / jnp.maximum(measured, 1)
    scale = scale[cohort.cell] * cohort.complete_weights
    weights = cohort._replace(missing_counts=None).compute_weights()
    ok = ((measured > 0) | (sizes == 0)).all()
    return ArrayDesign(weights, (Source(None, cohort.cell, scale, share),), weights, ok)


def compute_design_variance(
    theta: Vector,
    inverse: Matrix,
    cohort: Cohort,
    outcome: Outcome,
    design: ArrayDesign,
) -> Variance:
    """Add the variances of both phases for a weighted fit, as R's survey does."""
    data = linear.Regression(cohort.x.T, cohort.y)
    scores = linear.scores(outcome, theta, data, design.weights)
    values = inverse @ map_rows(scores.__getitem__, jnp.arange(len(theta)))
    values *= cohort.expand_to_rows(cohort.compute_outcome_factors())
    first = values * design.weights / jnp.sqrt(jnp.maximum(design.base, 1))
    second = map_rows(design.sources[0].roots, linearisation.influence(design, values))
    second_part = inner(second, second)
    roots = jnp.concatenate([first, second], 1)
    return Variance(inner(first, first) + second_part, roots, second_part)


def compute_fraction_gain(theta: Vector, cohort: Cohort, outcome: Outcome) -> Matrix:
    """Compute the information that estimated fractions add to the conditional fit.

    It is sum (1 / n - 1 / N) a a', for a the gradient of a cell's expected sample.
    """
    fractions = cohort.expand_to_rows(cohort.compute_fractions())

    def compute_expected_samples(theta: Vector) -> Array:
        eta = outcome.compute_predictors(theta, cohort.x)
        joint = fractions * outcome.compute_class_probabilities(
            eta, cohort.class_bounds
        )
        shares = joint / joint.sum(0)
        return cohort.sum_by_stratum(shares, cohort.complete_weights).ravel()

    gradients = jax.jacfwd(compute_expected_samples)(theta)
    measured, sizes = cohort.count_cells()
    scale = jnp.where(measured > 0, 1 / measured - 1 / sizes, 0.0).ravel()
    return gradients.T @ (scale[:, None] * gradients)
