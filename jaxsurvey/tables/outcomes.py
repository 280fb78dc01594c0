"""A model's outcome and offset, checked against its family."""

from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from jaxsurvey.core.errors import DataError, SurveyError
from jaxsurvey.core.families import Family
from jaxsurvey.core.padding import pad
from jaxsurvey.core.tracing import always_holds, get_namespace, is_traced, take
from jaxsurvey.tables import formulas
from jaxsurvey.tables.frames import Table, cross_columns

_MAX_LEVELS = 50


def encode_outcome(
    family: str, table: Table, name: str, row_mask: np.ndarray
) -> tuple[np.ndarray, pd.Index | None]:
    """Return the outcome as floats, and its levels if it is categorical.

    A categorical outcome is coded by the index of its level, in the declared or else
    the sorted order. Rows outside `row_mask` hold a copy of a valid value.
    """
    if family in ("multinomial", "ordinal") or (
        family == "binomial" and not table.is_numeric(name)
    ):
        codes, levels = cross_columns(table, name, row_mask)
        if not 2 <= len(levels) <= (2 if family == "binomial" else _MAX_LEVELS):
            raise DataError(
                f"A {family} outcome cannot have {len(levels)} levels, as {name!r} has."
            )
        is_ordered = table.is_numeric(name) or table.get_column(name).order == "ordered"
        if family == "ordinal" and not is_ordered:
            raise DataError(
                f"The levels of {name!r} have no order. Make it an ordered categorical."
            )
        if is_traced(codes):
            codes = get_namespace(codes).where(
                table.get_missing_mask(name), np.nan, codes
            )
            return _fill_unused_rows(codes, row_mask), levels
        return codes.astype(float), levels
    y = table.get_numbers(name, allow_missing=True)
    rules = {
        "binomial": "lie from 0 to 1",
        "poisson": "not be negative",
        "gamma": "be positive",
    }
    if family in rules:
        invalid_mask = (
            y <= 0
            if family == "gamma"
            else (y < 0) | ((y > 1) & (family == "binomial"))
        )
        table.raise_if_invalid(
            name,
            invalid_mask & row_mask,
            "is {value}",
            f"A {family} outcome must {rules[family]}.",
        )
        if is_traced(invalid_mask):  # NaN makes the replicate fail
            y = get_namespace(y).where(invalid_mask, np.nan, y)
    return _fill_unused_rows(y, row_mask), None


def _fill_unused_rows(values: Any, row_mask: Any) -> Any:
    if always_holds(row_mask):
        return values
    first_value = take(values, row_mask.argmax())
    return get_namespace(values, row_mask).where(row_mask, values, first_value)


def name_coefficients(
    family: Family,
    columns: list[str],
    levels: pd.Index | None,
    uncentring_matrix: np.ndarray,
) -> tuple[list[str], np.ndarray]:
    """Return the parameters' names, and the linear map from centred parameters.

    An ordinal model's thresholds replace the intercept, and absorb the centring.
    """
    labels = [] if levels is None else list(levels)
    if family.thresholds:
        if columns[:1] != ["Intercept"] or len(columns) == 1:
            raise SurveyError("An ordinal model needs its intercept, and a predictor.")
        slope_count = len(uncentring_matrix) - 1
        transform = np.eye(slope_count + family.thresholds)
        transform[slope_count:, :slope_count] = -uncentring_matrix[0, 1:]
        return [*columns[1:], *(f"{a}|{b}" for a, b in pairwise(labels))], transform
    if family.name == "multinomial":
        columns = [f"{level}: {name}" for level in labels[1:] for name in columns]
    return columns, np.kron(np.eye(family.predictors), uncentring_matrix)


def describe_levels(
    encoder: formulas.Encoder,
    family: str | None = None,
    outcome: str | None = None,
    levels: pd.Index | None = None,
) -> list[str]:
    """Return sentences that name the modelled event and the reference levels.

    `levels` are those of the outcome, as `read` returns them.
    """
    notes = []
    if levels is not None:
        outcome = outcome or str(levels.name)
        names = [repr(each) for each in levels.tolist()]
        if family == "ordinal":
            notes.append(f"The order of {outcome} is {' < '.join(names)}.")
        elif family == "multinomial":
            notes.append(f"The reference outcome is {outcome} = {names[0]}.")
        else:
            notes.append(f"The event is {outcome} = {names[1]}, against {names[0]}.")
    if encoder.reference_levels:
        pairs = (f"{k} = {level!r}" for k, level in encoder.reference_levels.items())
        notes.append(f"Reference levels: {', '.join(pairs)}.")
    return notes


def encode_offset(
    definition: Any, table: Table, row_mask: np.ndarray, padded_length: int
) -> np.ndarray | None:
    """Evaluate an offset, and pad it. It is zero outside `row_mask`."""
    if definition is None:
        return None
    table, name = (
        formulas.evaluate_outcome(definition, table, row_mask)
        if isinstance(definition, str)
        else table.resolve(definition, "offset")
    )
    table.raise_if_invalid(
        name, table.get_missing_mask(name) & row_mask, "has no value"
    )
    values = table.get_numbers(name, allow_missing=True)
    values = get_namespace(values, row_mask).where(row_mask, values, 0.0)
    return pad(values, padded_length, 0)
