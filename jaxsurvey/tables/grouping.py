"""Number the distinct values of integer codes, and of their combinations."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxsurvey.tables.column import Column


class Labels(NamedTuple):
    """Each row's index in `levels`, or -1 where it is missing."""

    codes: np.ndarray
    levels: pd.Index


def compact(keys: np.ndarray, key_range: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each key's rank, and the distinct keys, which lie in range(key_range)."""
    if key_range > 8 * len(keys):
        codes, distinct = pd.factorize(keys, sort=True)
        return codes.astype(np.int32), np.asarray(distinct)
    is_present = np.zeros(key_range, bool)
    is_present[keys] = True
    distinct = np.flatnonzero(is_present)
    if len(distinct) == key_range:
        return keys.astype(np.int32), distinct
    return (np.cumsum(is_present, dtype=np.int32) - 1).take(keys), distinct


def cross(
    outer: np.ndarray, inner: np.ndarray, inner_count: int
) -> tuple[np.ndarray, ...]:
    """Return each row's pair code, and each distinct pair's outer and inner code."""
    key_range = (int(outer.max(initial=0)) + 1) * inner_count
    if key_range > 8 * len(inner) >= inner_count:
        # Most often each inner code lies within one outer, and no hashing is needed.
        outer_by_inner = np.full(inner_count, -1, np.int32)
        outer_by_inner[inner] = outer
        if (outer_by_inner.take(inner) == outer).all():
            order = np.argsort(outer_by_inner, kind="stable")[
                np.count_nonzero(outer_by_inner < 0) :
            ]
            rank = np.empty(inner_count, np.int32)
            rank[order] = np.arange(len(order))
            return rank.take(inner), outer_by_inner[order].astype(np.int64), order
    keys = np.multiply(outer, inner_count, dtype=np.int64)
    keys += inner
    codes, distinct = compact(keys, key_range)
    return codes, *np.divmod(distinct, inner_count)


def drop_unused_levels(column: Column, row_mask: np.ndarray | None = None) -> Labels:
    """Keep the levels that occur in `row_mask`. Rows of other levels get -1."""
    codes, levels = column.values, column.levels
    assert levels is not None
    is_used = np.zeros(len(levels) + 1, bool)
    is_used[codes if row_mask is None else codes[row_mask]] = True
    is_used[-1] = False
    if is_used[:-1].all():
        return Labels(codes.copy(), levels)
    new_codes = np.where(is_used, np.cumsum(is_used, dtype=np.int32) - 1, np.int32(-1))
    return Labels(new_codes.take(codes), levels[is_used[:-1]])
