"""Checks that raise on concrete data, and return a status code under a trace."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsurvey.core.errors import SurveyError
from jaxsurvey.core.status import Status
from jaxsurvey.core.tracing import get_namespace, is_traced
from jaxsurvey.tables.frames import Table


def fail_if(condition: Any, status: Any, build_error: Callable[[], SurveyError]) -> Any:
    """Raise if `condition` holds anywhere; if it is traced, return `status` or 0."""
    if is_traced(condition):
        return jnp.where(condition.any(), jnp.asarray(status, int), 0)
    if np.any(condition):
        error: Any = build_error()
        if int(status) != Status.INVALID_DATA:  # a study stops at invalid concrete data
            error.status = Status(int(status))
        raise error
    return 0


def check_rows(
    table: Table, column: str, invalid_mask: Any, template: str, remedy: str = ""
) -> Any:
    """As `Table.raise_if_invalid`, but return a status code for a traced mask."""
    if is_traced(invalid_mask):
        return jnp.where(invalid_mask.any(), int(Status.INVALID_DATA), 0)
    table.raise_if_invalid(column, invalid_mask, template, remedy)
    return 0


def check_complete(table: Table, column: str, row_mask: Any, remedy: str = "") -> Any:
    """Check that `column` has a value in every row of `row_mask`; None is all rows."""
    if (missing := table.get_column(column).missing) is None:
        return 0
    missing = missing if row_mask is None else missing & row_mask
    return check_rows(table, column, missing, "has no value", remedy)


def merge_status(*codes: Any) -> Any:
    """Return the first code that is not 0, elementwise."""
    merged: Any = 0
    for code in reversed(codes):
        if isinstance(merged, int) and not merged:
            merged = code
        elif not isinstance(code, int) or code:
            merged = get_namespace(code, merged).where(code != 0, code, merged)
    return merged
