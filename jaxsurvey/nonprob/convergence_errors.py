"""Explain why a participation model has no finite fit."""

import numpy as np

from jaxsurvey.core.errors import ConvergenceError, DataError, SurveyError
from jaxsurvey.core.status import Status
from jaxsurvey.nonprob.model import ParticipationModel
from jaxsurvey.nonprob.participation import (
    REFERENCE,
    VOLUNTEERS,
    Solution,
    compute_status,
    solve_participation,
)
from jaxsurvey.tables import formulas
from jaxsurvey.tables.frames import format_level


def solve_or_raise(model: ParticipationModel) -> Solution:
    solution = solve_participation(model.problem, model.samples.row_weights)
    if not solution.ok:
        error = build_fit_error(model, solution)
        status = compute_status(model.problem, solution, model.samples.row_weights)
        vars(error)["status"] = Status(int(status))
        raise error
    return solution


def build_fit_error(model: ParticipationModel, solution: Solution) -> SurveyError:
    """Build an error that names the column or the cell at fault."""
    if not solution.rates_ok:
        return ConvergenceError(
            "The model of the reference probabilities has no finite fit. If every "
            "weight in a category is 1, give `reference_probability` as a column."
        )
    samples, mask = model.samples, model.problem.column_mask
    columns = np.flatnonzero(np.ones(len(solution.theta)) if mask is None else mask)
    names = [model.matrices.names[index] for index in columns]
    prefix = f"{model.formula!r} has no finite fit"
    volunteer_x, reference_x = (
        x[columns, : len(row_mask)][:, row_mask]
        for x, row_mask in zip(model.matrices.x, samples.row_masks, strict=True)
    )
    if error := formulas.find_redundancy_error(
        np.hstack([volunteer_x, reference_x]), names
    ):
        return error
    has_sample = samples.totals is None
    for name, in_volunteers, in_reference in zip(
        names, volunteer_x, reference_x, strict=True
    ):
        is_constant = np.ptp(in_volunteers) == 0
        if name != "Intercept" and is_constant != (
            has_sample and np.ptp(in_reference) == 0
        ):
            sample = "the volunteers" if is_constant else "the reference"
            return DataError(f"{prefix}: {name!r} does not vary in {sample}.")
    size = model.problem.compute_reference_weights(samples.row_weights).sum()
    if volunteer_x.shape[1] >= size:
        return ConvergenceError(
            f"{prefix}: there are {volunteer_x.shape[1]:,} volunteers, and the "
            f"reference's weights add up to {size:,.6g}. Check `population_size`."
        )

    # The coefficients diverge in the direction of the cell at fault.
    theta = solution.theta[columns]
    volunteer_eta, reference_eta = (
        np.nan_to_num(theta @ x) for x in (volunteer_x, reference_x)
    )
    if has_sample and -reference_eta.min() > volunteer_eta.max():
        sample, index = REFERENCE, reference_eta.argmin()
        cause = "there are no volunteers"
    else:
        sample, index = VOLUNTEERS, volunteer_eta.argmax()
        cause = "volunteers outnumber the population that the reference shows"
    table = samples.tables[sample]
    row = np.flatnonzero(samples.row_masks[sample])[index]
    cell = ", ".join(
        f"{name} = {format_level(table.column(name).iloc[row])}"
        for name in formulas.list_variables(model.formula, table)
    )
    column = int(np.abs(theta * volunteer_x.std(1)).argmax())
    return ConvergenceError(
        f"{prefix}: {cause} around {cell} (row {row + 1} of {table.name}); "
        f"{names[column]!r} diverges most. Merge levels, or use fewer terms."
    )
