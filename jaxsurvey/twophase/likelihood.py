"""Each method's log-likelihood, as a function of the rows' frequencies.

A model's `differentiate` returns the negative log-likelihood, its gradient and its
Hessian.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxsurvey.core import linear
from jaxsurvey.core.columns import sum_rows
from jaxsurvey.core.families import Predictors, Rows
from jaxsurvey.core.newton import Matrix, Vector
from jaxsurvey.core.vectorised_log import log1p
from jaxsurvey.twophase.cohort import Cohort
from jaxsurvey.twophase.densities import Outcome
from jaxsurvey.twophase.mixture import evaluate_mixture, sum_log_probabilities

type Derivatives = tuple[Array, Vector, Matrix]


class RowModel(NamedTuple):
    """A log-likelihood that is a weighted sum over the measured rows."""

    likelihood: Any
    data: linear.Regression
    weights: Rows

    def compute_loglik(self, theta: Vector) -> Array:
        eta = linear.predictors(self.likelihood, theta, self.data.x, None)
        return self.weights @ self.likelihood.loglik(eta, self.data.y)

    def differentiate(self, theta: Vector) -> Derivatives:
        return linear.derivatives(self.likelihood, theta, self.data, self.weights)


def build_row_model(cohort: Cohort, outcome: Outcome, weights: Rows) -> RowModel:
    """sum w log f(y | x)."""
    return RowModel(outcome, linear.Regression(cohort.x.T, cohort.y), weights)


def build_complete_model(cohort: Cohort, outcome: Outcome, known: bool) -> RowModel:
    return build_row_model(cohort, outcome, cohort.complete_weights)


def build_weighted_model(cohort: Cohort, outcome: Outcome, known: bool) -> RowModel:
    return build_row_model(cohort, outcome, cohort.compute_weights(known))


class _ConditionalLikelihood(NamedTuple):
    outcome: Outcome
    class_bounds: Array

    @property
    def predictors(self) -> int:
        return self.outcome.predictors

    def loglik(self, eta: Predictors, y: Any) -> Rows:
        values, fractions, log_fraction = y
        classes = self.outcome.compute_class_probabilities(eta, self.class_bounds)
        odds_against = 1 / sum_rows(fractions * classes) - 1
        return self.outcome.loglik(eta, values) + log_fraction + log1p(odds_against)


def build_conditional_model(cohort: Cohort, outcome: Outcome, known: bool) -> RowModel:
    """sum log(pi_k f(y | x) / sum_l pi_l P_l(x)), for a row of class k."""
    fractions = cohort.compute_fractions(known)
    log_fractions = jnp.log(jnp.where(fractions > 0, fractions, 1.0))
    y = cohort.y, cohort.expand_to_rows(fractions), log_fractions.ravel()[cohort.cell]
    return RowModel(
        _ConditionalLikelihood(outcome, cohort.class_bounds),
        linear.Regression(cohort.x.T, y),
        cohort.complete_weights,
    )


def normalise_masses(cohort: Cohort, masses: Rows) -> Rows:
    """Scale the masses, each counted with its row's frequency, to 1 in each stratum."""
    totals = cohort.sum_by_stratum(masses, cohort.frequency_weights)
    return masses * cohort.expand_to_rows(1 / jnp.where(totals > 0, totals, 1.0))


class EstimatedModel(NamedTuple):
    """Weaver and Zhou's: the full likelihood at the weighted distribution of x."""

    cohort: Cohort
    outcome: Outcome
    masses: Rows

    def compute_loglik(self, theta: Vector) -> Array:
        cohort, outcome, masses = self
        eta = outcome.compute_predictors(theta, cohort.x)
        probabilities = cohort.sum_by_stratum(
            outcome.compute_kernel(eta, cohort), cohort.frequency_weights * masses
        )
        measured = cohort.complete_weights @ outcome.loglik(eta, cohort.y)
        return measured + sum_log_probabilities(cohort, probabilities)

    def differentiate(self, theta: Vector) -> Derivatives:
        mixture = evaluate_mixture(theta, self.masses, self.cohort, self.outcome)
        events = mixture.event_gradients.reshape(-1, len(theta))
        hessian = mixture.row_hessian + events.T @ events
        return -mixture.loglik, -mixture.gradient, hessian


def build_estimated_model(
    cohort: Cohort, outcome: Outcome, known: bool
) -> EstimatedModel:
    fractions = cohort.compute_fractions().ravel()
    masses = (1 / jnp.where(fractions > 0, fractions, 1.0))[cohort.cell]
    masses = normalise_masses(cohort, cohort.has_outcome * masses)
    return EstimatedModel(cohort, outcome, masses)
