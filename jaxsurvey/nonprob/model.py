"""A participation model from tables: its encoding, its solution and its covariance."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxsurvey.core.errors import SurveyError, positive
from jaxsurvey.core.execution import jit
from jaxsurvey.core.linear import Regression
from jaxsurvey.designs.arrays import ArrayDesign
from jaxsurvey.designs.inference import spread_of_totals
from jaxsurvey.nonprob import reference_scale, weighting
from jaxsurvey.nonprob.encoding import ModelMatrices, SamplePair, select_samples
from jaxsurvey.nonprob.likelihood import get_method
from jaxsurvey.nonprob.participation import (
    REFERENCE,
    Problem,
    Solution,
    compute_reference_derivatives,
)
from jaxsurvey.nonprob.priors import build_weak_prior
from jaxsurvey.tables import formulas
from jaxsurvey.tables.frames import Frame

_compute_inverse_probability = jit(
    Problem.compute_inverse_probability, static_argnums=2
)


@dataclass(frozen=True)
class ParticipationModel:
    """A model as the user specified it, and as arrays."""

    formula: str
    method: str
    samples: SamplePair
    matrices: ModelMatrices
    problem: Problem
    rate_matrices: ModelMatrices | None = None


def encode_model(
    formula: str,
    volunteers: Frame,
    reference: Any,
    method: str,
    link: str,
    reference_probability: str | None,
    reference_formula: str | None,
    population_size: float | None,
    missing: str,
) -> ParticipationModel:
    """Check the arguments of `nonprob.fit`, and encode the samples."""
    record, notes = get_method(method, link), []
    if reference_probability is not None and reference_formula is not None:
        raise SurveyError(
            "Give `reference_probability` or `reference_formula`, not both."
        )
    predictors, rate_predictors = formulas.parse_predictors(formula), None
    shared_terms = [predictors]
    if not record.uses_reference_probability:
        if reference_probability or reference_formula:
            notes = [f"The method {method!r} uses no reference probabilities."]
        reference_probability = None
    elif reference_probability:
        shared_terms.append(f"`{reference_probability}`")
    else:
        rate_predictors = formulas.parse_predictors(reference_formula or formula)
        shared_terms.append(rate_predictors)
    samples = select_samples(
        volunteers, reference, population_size, shared_terms, missing
    )
    if samples.totals is not None and method != "calibrated":
        raise SurveyError(
            f'Population totals support only the method "calibrated", not {method!r}.'
        )

    matrices, rate_matrices = samples.encode_predictors(predictors), None
    if rate_predictors == predictors:
        rate_matrices = matrices
    elif rate_predictors:
        rate_matrices = samples.encode_predictors(rate_predictors)
    probabilities, weight_factor = (None, None), None
    if reference_probability:
        probabilities = samples.read_probabilities(reference_probability)
        weight_factor, notes = reference_scale.compute_weight_factor(
            samples, probabilities[REFERENCE]
        )
    elif population_size is None and samples.totals is None:
        reference_scale.check_absolute_weights(samples)
    samples.notes.extend(notes)
    volunteer_data, reference_data = map(
        Regression, matrices.x, probabilities, strict=True
    )
    problem = Problem(
        record,
        link,
        (volunteer_data, reference_data),
        rate_matrices and rate_matrices.x,
        None
        if population_size is None or samples.totals is not None
        else positive("population_size", population_size),
        weight_factor,
    )
    if method == "bayes":
        walks = tuple(
            (indices[0], indices[-1] + 1)
            for term, indices in matrices.terms.items()
            if term.startswith("bs(") and ":" not in term
        )
        row_mask = samples.row_weights.volunteers
        prior = build_weak_prior(volunteer_data.x, row_mask, walks)
        problem = replace(problem, prior=prior)
    return ParticipationModel(
        formula, method, samples, matrices, problem, rate_matrices
    )


class FittedModel(NamedTuple):
    """A solution with its weights, its covariance and the reference's part of that."""

    model: ParticipationModel
    solution: Solution
    arrays: ArrayDesign
    cov: np.ndarray
    reference_cov: np.ndarray

    def compute_aic(self) -> float:
        """Compute -2 loglik + 2 trace(information @ covariance).

        For "pseudo", the volunteers' part of the trace is the number of parameters.
        """
        if self.model.method == "calibrated":
            return np.nan
        hessian, column_mask = self.solution.hessian, self.model.problem.column_mask
        column_mask = np.ones(len(hessian)) if column_mask is None else column_mask
        penalty = np.vdot(hessian * column_mask, self.cov)
        if self.model.method == "pseudo":
            penalty = column_mask.sum() + np.vdot(
                hessian * column_mask, self.reference_cov
            )
        return 2 * float(penalty - self.solution.loglik)

    def get_reference_weights(self) -> np.ndarray:
        """Return the padded weights of the reference, as the likelihood uses them."""
        row_weights = self.model.samples.row_weights
        return np.asarray(self.model.problem.compute_reference_weights(row_weights))

    def predict_reference_probability(self) -> np.ndarray:
        """Predict the participation probability of each padded reference row."""
        problem, theta = self.model.problem, self.solution.theta
        return 1 / np.asarray(_compute_inverse_probability(problem, theta, REFERENCE))


def build_fitted_model(model: ParticipationModel, solution: Solution) -> FittedModel:
    """Weight the volunteers, and compute the coefficients' covariance."""
    problem, weights = model.problem, model.samples.row_weights
    reference = model.samples.reference
    derivatives = compute_reference_derivatives(problem, solution, weights)
    reference_covariance = spread_of_totals(reference, *derivatives).covariance()
    arrays = weighting.build_weighted_design(
        problem,
        weights,
        solution,
        reference.arrays,
        derivatives[0],
        reference_covariance,
    )
    covariances = weighting.compute_coefficient_covariances(arrays)
    return FittedModel(model, solution, arrays, *covariances)
