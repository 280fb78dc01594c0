"""Fit a regression to a two-phase design."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxsurvey.core.density import Density
from jaxsurvey.core.errors import ConvergenceError, SurveyError, check_choice
from jaxsurvey.core.padding import pad
from jaxsurvey.core.precision import float64
from jaxsurvey.core.status import Status
from jaxsurvey.designs.design import as_list
from jaxsurvey.tables import formulas
from jaxsurvey.tables.estimate import Test
from jaxsurvey.twophase import arrays
from jaxsurvey.twophase.arrays import ArrayFit
from jaxsurvey.twophase.cohort import Cohort
from jaxsurvey.twophase.design import Design
from jaxsurvey.twophase.encoding import TwoPhaseModel, encode_model
from jaxsurvey.twophase.results import TwoPhaseFit

_LIKELIHOOD_METHODS = ("conditional", "estimated", "profile")
_METHOD_OPTIONS = {
    "weighted": ("probabilities",),
    "mean_score": (),
    "calibrated": ("auxiliaries", "influence", "calibration"),
    "conditional": ("probabilities",),
    "estimated": ("phase_one", "covariates"),
    "profile": ("phase_one", "covariates"),
    "complete": (),
}
_FAILURES = {
    Status.SINGULAR: "Its columns are collinear in the selected rows. Remove a term.",
    Status.SEPARATION: "The predictors separate the outcomes. Merge levels, or use "
    "fewer terms.",
    Status.UNMET_CONTROL: "No weights meet the cohort's totals of the auxiliaries. "
    "Use fewer.",
    Status.NOT_CONVERGED: "This method did not converge. The sampled cells may not "
    'identify every parameter; try method="weighted".',
}


def _check_options(method: str, **options: Any) -> None:
    check_choice("method", method, _METHOD_OPTIONS)
    for option, value in options.items():
        if value is not None and option not in _METHOD_OPTIONS[method]:
            methods = (m for m, names in _METHOD_OPTIONS.items() if option in names)
            raise SurveyError(
                f"`{option}` is for the method {' or '.join(map(repr, methods))}, "
                f"not {method!r}."
            )
    probabilities = options["probabilities"] or "estimated"
    check_choice("probabilities", probabilities, ("estimated", "known"))
    check_choice(
        "phase_one", options["phase_one"] or "outcomes", ("outcomes", "counts")
    )


def _check_cells(model: TwoPhaseModel, method: str) -> None:
    design = model.design
    if method in _LIKELIHOOD_METHODS and design.outcome is None:
        raise SurveyError(
            f"The method {method!r} needs an outcome that is known for the whole "
            'cohort. For an outcome of phase two, use "weighted" or "calibrated".'
        )
    if method == "profile":
        is_unsampled = np.bincount(design.stratum, design.selected) == 0
        design.raise_if_invalid(
            (design.sizes > 0) & is_unsampled.repeat(len(design.classes)),
            "lies in a stratum with nobody selected. Merge that stratum with another",
        )
    elif method not in ("conditional", "complete"):
        design.check_weights(model.measured)


def _check_converged(array_fit: ArrayFit, model: TwoPhaseModel, formula: str) -> None:
    if array_fit.ok:
        return
    status = Status(int(array_fit.status))
    error = ConvergenceError(f"{formula!r} has no finite fit. {_FAILURES[status]}")
    if status == Status.SINGULAR:
        x = model.cohort.x[model.cohort.complete_weights > 0].T
        error = (
            formulas.find_redundancy_error(x, model.encoder.names[-len(x) :]) or error
        )
    vars(error)["status"] = status
    raise error


def _compute_proxy_influence(model: TwoPhaseModel, formula: str) -> np.ndarray:
    """Fit `formula` to the whole cohort, and return its rows' influence values."""
    design, row_mask = model.design, model.design.has_outcome
    options: dict[str, Any] = {"selected": row_mask, "cuts": []}
    if design.outcome is None:
        outcome = formulas.parse_model_formula(formula)[0]
        for name in formulas.list_variables(outcome, design.table):
            design.table.raise_if_invalid(
                name,
                design.table.get_missing_mask(name),
                "has no value",
                "`influence` needs a model of columns that the whole cohort has.",
            )
        options["cuts"] = None
    cohort = Design(design.table, outcome=design.outcome, **options)
    proxy = encode_model(
        formula, cohort, model.options["family"], model.options["link"]
    )
    array_fit = arrays.fit(
        proxy.cohort, method="complete", with_influence=True, **proxy.options
    )
    _check_converged(array_fit, proxy, formula)
    return array_fit.details["influence"].rows[:, : row_mask.sum()]


def _fit_calibrated(
    model: TwoPhaseModel,
    auxiliaries: str | None,
    influence: str | None,
    calibration: str,
    errors: str,
) -> ArrayFit:
    design, row_mask, columns = model.design, model.design.has_outcome, []
    check_choice("errors", errors, ("usual", "r_survey"))
    if not design.is_cohort:
        raise SurveyError("Calibration needs the whole cohort's rows, not `counts`.")
    if not (auxiliaries or influence) and design.outcome and design.cuts is not None:
        centred = model.y[row_mask] - model.y[row_mask].mean()
        columns = [centred, centred**2]
    if auxiliaries:
        encoder, encoded = formulas.Encoder.fit(
            formulas.parse_predictors(auxiliaries), design.table, row_mask
        )
        columns += encoded[encoder.intercept == 0 :]
    if influence:
        columns += list(_compute_proxy_influence(model, influence))
    values = np.zeros((len(columns), len(row_mask)))
    for row, column in zip(values, columns, strict=True):
        row[row_mask] = column - column.mean()
    array_fit = arrays.calibrated(
        model.cohort,
        pad(values[:, design.selected], len(model.cohort.y)).T,
        values.sum(1),
        calibration=calibration,
        r_errors=errors == "r_survey",
        **model.options,
    )
    return array_fit


def _test_against_weighted(
    model: TwoPhaseModel, cohort: Cohort, array_fit: ArrayFit
) -> tuple[Test | None, str]:
    """Return the Hausman test, and a note about it."""
    weighted = arrays.fit(
        cohort, errors="jackknife", with_influence=True, **model.options
    )
    if not weighted.ok:
        note = "There is no weighted fit to test against; a cell may be unsampled."
        return None, note
    statistic, df = map(float, arrays.hausman(cohort, array_fit, weighted))
    if not df:
        return None, "This fit coincides with the weighted one, so there is no test."
    test = Test("Against the weighted fit", statistic, df)
    note = (
        f"{test.title}: chi-square {statistic:.3g} on {df:g} df, p = {test.pvalue:.3g}."
    )
    if test.pvalue < 0.05:
        note += " The model, or the outcome's independence of the strata, is in doubt."
    return test, note


@float64
def fit(
    formula: str,
    design: Design,
    *,
    family: str | Density = "gaussian",
    link: str | None = None,
    method: str = "weighted",
    errors: str = "usual",
    probabilities: str | None = None,
    phase_one: str | None = None,
    covariates: str | Sequence[str] | None = None,
    auxiliaries: str | None = None,
    influence: str | None = None,
    calibration: str | None = None,
) -> TwoPhaseFit:
    """Fit a regression whose variables are complete only in phase two.

    Parameters
    ----------
    formula
        The model. Its outcome must be the design's, if the sample was drawn by one.
    design
        A `twophase.Design`.
    family, link
        "gaussian", "binomial", "ordinal", "multinomial", "poisson" or a `Density`.
    method
        "weighted", "mean_score", "calibrated", "conditional", "estimated", "profile"
        or "complete", which ignores the selection.
    errors
        "jackknife" gives the infinitesimal jackknife. After calibration, "r_survey"
        gives R's convention.
    probabilities
        For "weighted" and "conditional": "estimated" or "known".
    phase_one, covariates
        For "estimated" and "profile": whether to use all "outcomes" or only the cells'
        "counts", and categorical columns of the cohort to use beside the strata.
    auxiliaries, influence, calibration
        For "calibrated": terms that are known for the cohort; a model in such terms,
        whose influence values are used as auxiliaries; and "raking" or "linear".

    Returns
    -------
    TwoPhaseFit
        The coefficients, with errors that include both phases.

    Raises
    ------
    DataError
        If a cell that the method needs has no selected row.
    ConvergenceError
        If there is no finite fit.

    References
    ----------
    Amorim, Wild and Scott, "Efficient analysis with biased samples", which surveys the
    methods.

    Examples
    --------
    >>> import jaxsurvey as js
    >>> cohort = js.examples.cohort()
    >>> two = js.twophase.Design(
    ...     cohort, selected="measured", outcome="pressure", cuts=[110, 150]
    ... )
    >>> list(js.twophase.fit("pressure ~ marker", two).parameters.estimate.index)
    ['Intercept', 'marker', 'log_sigma']
    """
    if not isinstance(design, Design):
        raise SurveyError(f"Expected a twophase.Design, not {type(design).__name__}.")
    _check_options(
        method,
        probabilities=probabilities,
        phase_one=phase_one,
        covariates=covariates,
        auxiliaries=auxiliaries,
        influence=influence,
        calibration=calibration,
    )
    if covariates is not None:
        if not design.is_cohort:
            raise SurveyError("`covariates` needs the cohort's rows, not `counts`.")
        strata = [*design.strata, *as_list(covariates)]
        design = Design(design.table, **design.options, strata=strata)
    model = encode_model(formula, design, family, link)
    _check_cells(model, method)
    cohort = model.cohort
    if "phase_one" in _METHOD_OPTIONS[method] and phase_one != "counts":
        cohort = model.encode_unmeasured_outcomes()
    if method == "calibrated":
        array_fit = _fit_calibrated(
            model, auxiliaries, influence, calibration or "raking", errors
        )
    else:
        array_fit = arrays.fit(
            cohort,
            method=method.replace("mean_score", "weighted"),
            known=probabilities == "known",
            errors=errors,
            with_influence=method in _LIKELIHOOD_METHODS,
            **model.options,
        )
    _check_converged(array_fit, model, formula)
    family_name = family if isinstance(family, str) else "own density"
    result = TwoPhaseFit(model, array_fit, f"{formula} ({family_name}, {method})")
    if method in _LIKELIHOOD_METHODS:
        result.test, note = _test_against_weighted(model, cohort, array_fit)
        result.notes = [*result.notes, note]
    return result
