"""Encode a frame and a sampling scheme as the plans of `multistage`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsurvey.core.errors import DataError, SurveyError, check_count, format_values
from jaxsurvey.sampling.multistage import StagePlan
from jaxsurvey.sampling.unequal import compute_poisson_capacity
from jaxsurvey.tables.frames import Table, cross, cross_columns, format_key


class EncodedFrame(NamedTuple):
    """`plans` end with a stage of rows, whose units are indices in `row_order`."""

    plans: tuple[StagePlan, ...]
    row_order: np.ndarray


def _read_sizes(size: Any, stratum_names: Sequence[str], stage: int) -> np.ndarray:
    parameter = f"The size of stage {stage}"
    if not isinstance(size, Mapping | pd.Series):
        return np.full(len(stratum_names), check_count(parameter, size))
    sizes = {format_key(stratum): value for stratum, value in size.items()}
    if absent := [name for name in stratum_names if name not in sizes]:
        raise DataError(f"{parameter} lacks the strata {format_values(absent)}.")
    if unknown := sorted(sizes.keys() - set(stratum_names)):
        raise DataError(
            f"{parameter} has the strata {format_values(unknown)}, "
            "which the frame lacks."
        )
    return np.array(
        [check_count(f"{parameter} in stratum {n!r}", sizes[n]) for n in stratum_names]
    )


def _compute_probabilities(
    measure: np.ndarray, stratum: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    """Proportional to `measure` and adding up to `sizes`, with those above 1 capped."""
    is_certain = np.zeros(len(measure), bool)
    while True:
        remaining = sizes - np.bincount(stratum, is_certain, len(sizes))
        total = np.bincount(stratum, measure * ~is_certain, len(sizes))
        rate = remaining / np.where(total > 0, total, 1)
        probability = np.where(is_certain, 1.0, measure * rate[stratum])
        if not (is_capped := ~is_certain & (probability > 1 - 1e-12)).any():
            return probability
        is_certain |= is_capped


def _read_measure(table: Table, size_measure: str, unit: np.ndarray) -> np.ndarray:
    """A value that every cluster repeats in its rows, or else each cluster's total."""
    table, name = table.resolve(size_measure, "size_measure")
    values = table.positive(name)
    measure = np.empty(unit.max() + 1)
    measure[unit] = values
    return measure if (measure[unit] == values).all() else np.bincount(unit, values)


def _read_take_all(table: Table, take_all: str | None, unit: np.ndarray) -> np.ndarray:
    if take_all is None:
        return np.zeros(unit.max() + 1, bool)
    table, name = table.resolve(take_all, "take_all")
    values = table.get_numbers(name)
    is_invalid = (values != 0) & (values != 1)
    table.raise_if_invalid(name, is_invalid, "is {value}", "It must be true or false.")
    return np.bincount(unit, values) > 0


def _plan_first_stage(
    stratum: np.ndarray,
    stratum_names: Sequence[str],
    sizes: np.ndarray,
    is_take_all: np.ndarray,
    measure: np.ndarray | None,
    selection: str,
) -> tuple[StagePlan, np.ndarray]:
    """Return the plan and its order of units. Certain units form further strata."""
    counts = np.bincount(stratum[~is_take_all], minlength=len(sizes))
    sizes = np.where(counts > 0, sizes, 0)
    if (is_short := sizes > counts).any():
        index = int(is_short.argmax())
        raise DataError(
            f"The first stage draws {sizes[index]:,} units from stratum "
            f"{stratum_names[index]!r}, which has {counts[index]:,}. "
            "Give `sizes` by stratum."
        )
    relative = np.ones(len(stratum)) if measure is None else measure
    probability = _compute_probabilities(relative * ~is_take_all, stratum, sizes)
    probability[is_take_all] = 1.0
    group = stratum + len(sizes) * (probability == 1)
    counts = np.bincount(group, minlength=2 * len(sizes))
    sizes = np.rint(np.bincount(group, probability, len(counts))).astype(int)
    if selection != "poisson" and (is_lonely := sizes[: len(stratum_names)] == 1).any():
        raise DataError(
            f"The first stage draws one unit at random from stratum "
            f"{stratum_names[int(is_lonely.argmax())]!r}, which gives no variance. "
            "Draw more, or merge strata."
        )
    order, first_units = np.argsort(group, kind="stable"), np.cumsum(counts) - counts
    if selection == "poisson":
        details = compute_poisson_capacity(probability), selection, probability[order]
    elif measure is None:
        details = int(sizes.sum()), "simple", None
    else:
        details = int(sizes.sum()), "pps", probability[order]
    return StagePlan(first_units, counts, sizes, *details), order


def encode_frame(
    table: Table,
    strata: Sequence[str],
    clusters: Sequence[str],
    sizes: Sequence[Any],
    size_measure: str | None,
    take_all: str | None,
    selection: str,
) -> EncodedFrame:
    """Number the units of each stage; the arguments are those of `SamplingDesign`."""
    if len(sizes) not in (max(len(clusters), 1), len(clusters) + 1):
        raise SurveyError(
            f"`sizes` has {len(sizes)} values for {len(clusters)} columns of "
            "`clusters`. Give one for each, and optionally one more for the rows."
        )
    row_indices = np.arange(len(table))
    row_stratum, stratum_names = np.zeros(len(table), np.int32), ["all"]
    if strata:
        key = strata[0] if len(strata) == 1 else tuple(strata)
        row_stratum, levels = cross_columns(table, key, np.ones(len(table), bool))
        stratum_names = list(map(format_key, levels))

    plans, parent, unit_stratum = [], row_stratum, np.arange(len(stratum_names))
    for stage, name in enumerate([*clusters, None]):
        codes = row_indices if name is None else table.get_labels(name)[0]
        unit, unit_parent, _ = cross(parent, codes, int(codes.max()) + 1)
        if stage < len(sizes):
            parent_sizes = _read_sizes(sizes[stage], stratum_names, stage + 1)[
                unit_stratum
            ]
        elif len(unit_parent) == len(unit_stratum):  # the last clusters are single rows
            break
        else:
            parent_sizes = len(table)
        unit_stratum = unit_stratum[unit_parent]
        if stage:
            counts = np.bincount(unit_parent)
            parent_sizes = np.minimum(parent_sizes, counts)
            capacity = int(np.sort(parent_sizes)[-plans[-1].capacity :].sum())
            plan = StagePlan(np.cumsum(counts) - counts, counts, parent_sizes, capacity)
        else:
            plan, order = _plan_first_stage(
                unit_stratum,
                stratum_names,
                np.asarray(parent_sizes),
                _read_take_all(table, take_all, unit),
                None
                if size_measure is None
                else _read_measure(table, size_measure, unit),
                selection,
            )
            unit, unit_stratum = np.argsort(order)[unit], unit_stratum[order]
        plans.append(plan)
        parent = unit
    return EncodedFrame(tuple(plans), np.argsort(parent))
