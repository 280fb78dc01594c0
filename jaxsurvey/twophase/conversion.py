"""Express the phases of a sample as the variance sources of an ordinary design."""

from dataclasses import replace

import numpy as np

from jaxsurvey.designs.design import Design
from jaxsurvey.designs.stages import Stage, independent_rows
from jaxsurvey.tables.frames import Table, compact


def build_two_phase_design(
    table: Table, cell: np.ndarray, selected: np.ndarray, sizes: np.ndarray
) -> Design:
    """Build the design of independent rows, subsampled within cells of these `sizes`.

    The variance of a total of u, for N rows and weights w, is::

        sum w (u - mean u)^2 + sum_h N_h (w_h - 1) var_h(u)

    Calibration to N changes no weight, and makes influence values w (u - mean u).
    """
    measured = np.bincount(cell[selected], minlength=len(sizes))
    fraction = np.where(selected, (measured / np.maximum(sizes, 1))[cell], 0.0)
    weights = np.divide(1, fraction, out=np.zeros(len(cell)), where=selected)

    # The other rows form one more stratum, which has no variance.
    stratum, cells = compact(np.where(selected, cell, len(sizes)), len(sizes) + 1)
    is_lonely = np.append((measured == 1) & (sizes > 1), False)[cells]
    second_phase = Stage(
        None,
        stratum,
        (1 - fraction) * selected,
        pooled=is_lonely if is_lonely.any() else None,
    )
    first_phase = replace(independent_rows(1 - fraction), counted=np.zeros(1, bool))
    design = Design.from_stages(
        table, weights, (second_phase, first_phase), df="effective"
    )
    return design.calibrate({}, size=sizes.sum())


def build_three_phase_design(
    table: Table,
    stratum: np.ndarray,
    has_outcome: np.ndarray,
    cell: np.ndarray,
    selected: np.ndarray,
) -> Design:
    """Treat having an outcome as a phase before selection, random within strata."""
    codes = {"phase-one stratum": stratum, "phase-two cell": cell}
    design = Design(table.assign(codes), df="effective")
    for responded, cells in zip((has_outcome, selected), codes, strict=True):
        design = design.adjust_nonresponse(responded, cells=cells)
    return design
