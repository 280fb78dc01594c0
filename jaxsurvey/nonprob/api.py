"""Fit and select participation models, from data frames."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxsurvey.core.errors import SurveyError, check_choice, check_seed
from jaxsurvey.core.execution import create_key
from jaxsurvey.core.mcmc import check_draws, diagnose
from jaxsurvey.core.precision import float64
from jaxsurvey.nonprob import bayes, stepwise
from jaxsurvey.nonprob.convergence_errors import solve_or_raise
from jaxsurvey.nonprob.likelihood import LIKELIHOODS
from jaxsurvey.nonprob.model import build_fitted_model, encode_model
from jaxsurvey.nonprob.results import BayesianParticipationFit, ParticipationFit
from jaxsurvey.tables.frames import Frame

_MAX_NUTS_VALUES = 500_000  # in both samples' model matrices


@float64
def fit(
    formula: str,
    volunteers: Frame,
    *,
    reference: Any,
    method: str | None = None,
    link: str = "logit",
    reference_probability: str | None = None,
    reference_formula: str | None = None,
    population_size: float | None = None,
    sampler: str | None = None,
    draws: int = 1000,
    seed: int = 1,
    missing: str = "error",
) -> ParticipationFit:
    """Model participation in a nonprobability sample, and weight it by the inverse.

    Parameters
    ----------
    formula
        The predictors of participation, which both samples must have.
    volunteers
        The nonprobability sample.
    reference
        The `Design` of a probability sample, or population totals as for `calibrate`.
    method
        "pseudo", "stacked", "stacked_one_step", "ilr", "calibrated" or "bayes". The
        default is "calibrated" for totals, "ilr" with `reference_probability` or
        `reference_formula`, and otherwise "stacked_one_step".
    link
        "logit", "probit" or "cloglog".
    reference_probability
        A column of both tables: each row's probability of being in the reference.
    reference_formula
        Predictors to model that probability with; by default those of `formula`.
    population_size
        The sum to which the reference's weights are scaled. It is required if they
        average under 2, or add up to less than five times the number of volunteers,
        unless the reference has sampling fractions or probabilities.
    sampler, draws, seed
        For "bayes": "nuts", with `draws` in each of four chains, or "variational",
        which is the default for large samples.
    missing
        "drop" leaves out rows that lack a predictor.

    Returns
    -------
    ParticipationFit
        The coefficients. Its `design` holds the weighted volunteers.

    Raises
    ------
    DataError
        If the samples disagree in a column's type, levels or range.
    ConvergenceError
        If there is no finite fit. The message names the cell at fault.

    References
    ----------
    Gershunskaya and Lahiri (2023), discussion of Kalton, "Probability vs.
    nonprobability sampling", which compares the likelihoods.

    Examples
    --------
    >>> import jaxsurvey as js
    >>> reference = js.Design(js.examples.households(), weights="weight")
    >>> fit = js.nonprob.fit("age + sex", js.examples.panel(), reference=reference)
    >>> list(fit.estimate.index)
    ['Intercept', 'age', 'sex[T.m]']
    """
    if method is None:
        is_ilr = reference_probability or reference_formula
        method = "ilr" if is_ilr else "stacked_one_step"
        method = "calibrated" if isinstance(reference, Mapping | pd.Series) else method
    if sampler is not None:
        check_choice("sampler", sampler, ("nuts", "variational"))
        if method != "bayes":
            raise SurveyError(f'`sampler` is for method="bayes", not {method!r}.')
    rates = reference_probability, reference_formula
    model = encode_model(
        formula, volunteers, reference, method, link, *rates, population_size, missing
    )
    solution = solve_or_raise(model)
    if method != "bayes":
        return ParticipationFit(build_fitted_model(model, solution))
    if sampler is None:
        is_large = sum(x.size for x in model.matrices.x) > _MAX_NUTS_VALUES
        sampler = "variational" if is_large else "nuts"
    solution, theta_draws, output = bayes.sample_posterior(
        create_key(check_seed(seed)),
        model.problem,
        model.samples.row_weights,
        solution,
        sampler,
        draws=check_draws(draws),
    )
    diagnostics = diagnose(output, repr(formula))
    fitted = build_fitted_model(model, solution)
    return BayesianParticipationFit(fitted, np.asarray(theta_draws), diagnostics)


@float64
def select(
    formula: str,
    volunteers: Frame,
    *,
    reference: Any,
    method: str | None = None,
    link: str = "logit",
    reference_probability: str | None = None,
    reference_formula: str | None = None,
    population_size: float | None = None,
    calibrate: bool = True,
    missing: str = "error",
) -> ParticipationFit:
    """Select among the terms of `formula` by the design-adjusted AIC.

    Starting from the intercept, each step adds or drops the term that lowers the AIC
    most. An interaction needs its lower-order terms.

    Parameters
    ----------
    formula
        The candidate terms.
    volunteers, reference, link, reference_probability, reference_formula
        As for `fit`.
    method
        A likelihood; by default "ilr" with reference probabilities, else "pseudo".
    population_size, missing
        As for `fit`.
    calibrate
        Whether to calibrate the weights to the reference's total of every candidate
        term. Without it, a weak predictor that is dropped biases the estimates.

    Returns
    -------
    ParticipationFit
        The selected model's coefficients. Its `path` lists every model fitted.

    Raises
    ------
    ConvergenceError
        If no weights reproduce the totals of the main effects and selected terms.

    Examples
    --------
    >>> import jaxsurvey as js
    >>> reference = js.Design(js.examples.households(), weights="weight")
    >>> fit = js.nonprob.select("age + sex", js.examples.panel(), reference=reference)
    >>> list(fit.path.columns)
    ['step', 'formula', 'aic']
    """
    if method is None:
        method = "ilr" if reference_probability or reference_formula else "pseudo"
    check_choice("method", method, LIKELIHOODS)
    rates = reference_probability, reference_formula
    model = encode_model(
        formula, volunteers, reference, method, link, *rates, population_size, missing
    )
    terms, selected, path = stepwise.search_terms(model)
    weighting, notes = (
        stepwise.calibrate_candidates(model, terms) if calibrate else (None, [])
    )
    result = ParticipationFit(selected, weighting)
    result.path, result.notes = path, [*result.notes, *notes]
    return result
