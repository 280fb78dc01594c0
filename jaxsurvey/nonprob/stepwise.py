"""Stepwise selection of a participation model's terms."""

from dataclasses import replace

import numpy as np
import pandas as pd

from jaxsurvey.core.errors import ConvergenceError, SurveyError, format_values
from jaxsurvey.nonprob.convergence_errors import build_fit_error, solve_or_raise
from jaxsurvey.nonprob.likelihood import METHODS
from jaxsurvey.nonprob.model import FittedModel, ParticipationModel, build_fitted_model
from jaxsurvey.nonprob.participation import solve_participation
from jaxsurvey.tables import formulas

type Terms = frozenset[str]
_INTERCEPT = "1"


def _restrict_model(model: ParticipationModel, terms: Terms) -> ParticipationModel:
    """Mask the other terms' columns, so that all submodels share compiled code."""
    columns = model.matrices.terms
    column_mask = np.zeros(len(model.matrices.names))
    column_mask[[index for term in terms for index in columns[term]]] = 1.0
    formula = " + ".join(term for term in columns if term in terms)
    return replace(
        model,
        formula=formula.removeprefix("1 + "),
        problem=replace(model.problem, column_mask=column_mask),
    )


def search_terms(model: ParticipationModel) -> tuple[Terms, FittedModel, pd.DataFrame]:
    """Return the terms with the lowest AIC, their fit, and the search path."""
    all_terms, factors = model.matrices.terms, formulas.list_term_factors(model.formula)
    if _INTERCEPT not in all_terms:
        raise SurveyError(
            f"Selection starts from the intercept, which {model.formula!r} lacks."
        )

    def is_hierarchical(terms: Terms) -> bool:
        excluded = all_terms.keys() - terms
        return not any(factors[a] < factors[b] for a in excluded for b in terms)

    best_terms = frozenset([_INTERCEPT])
    submodel = _restrict_model(model, best_terms)
    best = build_fitted_model(submodel, solve_or_raise(submodel))
    aics, path = {best_terms: best.compute_aic()}, [(0, submodel.formula)]
    while candidates := [
        terms
        for term in all_terms
        if term != _INTERCEPT
        and (terms := best_terms ^ {term}) not in aics
        and is_hierarchical(terms)
    ]:
        step = path[-1][0] + 1
        for terms in candidates:
            submodel = _restrict_model(model, terms)
            solution = solve_participation(submodel.problem, model.samples.row_weights)
            fitted = build_fitted_model(submodel, solution) if solution.ok else None
            aics[terms] = np.nan if fitted is None else fitted.compute_aic()
            path.append((step, submodel.formula))
            if fitted is not None and aics[terms] < aics[best_terms]:
                best_terms, best = terms, fitted
    table = pd.DataFrame(path, columns=["step", "formula"])
    return best_terms, best, table.assign(aic=list(aics.values()))


def calibrate_candidates(
    model: ParticipationModel, selected: Terms
) -> tuple[FittedModel, list[str]]:
    """Calibrate the selected model's weights to the totals of every candidate term.

    Adding the candidates to its linear predictor gives the solution of the method
    "calibrated". If that has none, the unselected interactions are left out.
    """
    problem = replace(
        model.problem,
        method=METHODS["calibrated"],
        samples=tuple(sample._replace(y=None) for sample in model.problem.samples),
        rate_columns=None,
    )
    model = replace(model, method="calibrated", problem=problem, rate_matrices=None)
    factors = formulas.list_term_factors(model.formula)
    optional = [t for t in factors if len(factors[t]) > 1 and t not in selected]
    for omitted in ([], optional) if optional else ([],):
        submodel = _restrict_model(model, frozenset(factors.keys() - omitted))
        solution = solve_participation(submodel.problem, model.samples.row_weights)
        if solution.ok:
            exception = f", except {format_values(omitted)}" if omitted else ""
            note = f"The weights are calibrated to every candidate term{exception}."
            return build_fitted_model(submodel, solution), [note]
    raise ConvergenceError(
        "The weights cannot be calibrated to the candidate terms. "
        f"{build_fit_error(submodel, solution)} With calibrate=False the weights are "
        "the selected model's."
    )
