"""The frames and mappings that a `Table` reads its columns from."""

from collections.abc import Mapping
from copy import copy
from typing import Any

import pandas as pd
lazy import narwhals

from jaxsurvey.core.errors import DataError
from jaxsurvey.core.tracing import is_traced
from jaxsurvey.tables.column import Column


def copy_values(values: Any) -> Any:
    """Copy one column, so that the user's later edits do not reach it."""
    return values if is_traced(values) else copy(values)


def get_length(values: Any) -> int | None:
    """Return the length of a one-dimensional sequence, or else None."""
    if isinstance(values, Column):
        return len(values.values)
    if isinstance(values, str | bytes | Mapping | set) or not hasattr(
        values, "__len__"
    ):
        return None
    return len(values) if len(getattr(values, "shape", [0])) == 1 else None


def copy_source(frame: Any, name: str) -> tuple[Any, int, list[Any]]:
    """Return a copy that later edits do not reach, its length and its column names."""
    if isinstance(frame, Mapping):
        lengths = {key: get_length(values) for key, values in frame.items()}
        if len(set(lengths.values()) - {None}) > 1:
            raise DataError(f"The columns of {name} differ in length: {lengths}.")
        row_count = next(iter(lengths.values()), 0)
        if row_count is not None and not any(
            isinstance(values, pd.Series) or lengths[key] is None
            for key, values in frame.items()
        ):
            return (
                {key: copy_values(frame[key]) for key in frame},
                row_count,
                list(frame),
            )
        try:
            frame = pd.DataFrame(frame)  # aligns Series, and broadcasts scalars
        except ValueError as error:
            raise DataError(f"The columns of {name} form no table: {error}") from None
    if isinstance(frame, pd.DataFrame):
        return frame.copy(deep=False), len(frame), frame.columns.tolist()
    wrapped = wrap_frame(frame, name)
    return wrapped.clone().to_native(), len(wrapped), wrapped.columns


def wrap_frame(frame: Any, name: str) -> Any:
    try:
        return narwhals.from_native(frame, eager_only=True)
    except TypeError:
        raise DataError(
            f"Expected {name} as a pandas or Polars frame, not {type(frame).__name__}."
        ) from None
