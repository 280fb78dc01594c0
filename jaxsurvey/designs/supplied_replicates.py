"""A producer's replicate weights: find the columns, and check their scale."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxsurvey.core.errors import (
    DataError,
    SurveyError,
    check_count,
    format_values,
    positive,
    warn,
)
from jaxsurvey.designs.stages import Stage
from jaxsurvey.tables.frames import Table

_CACHED_ROWS = 1 << 15
_CHECKED_ROWS = 500


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SuppliedReplicates:
    """Columns of replicate weights, which are read in place."""

    table: Table
    names: Sequence[str] = field(metadata={"static": True})
    base: np.ndarray
    scale: np.ndarray  # of each replicate's squared deviation
    in_reference: bool = field(default=False, metadata={"static": True})
    # Whether the columns are factors of the base weights, and not weights themselves.
    are_factors: bool = field(default=False, metadata={"static": True})
    response, is_balanced = None, True

    def read_column(self, name: str) -> np.ndarray:
        column = self.table.get_column(name)
        is_float = column.values.dtype == float and column.missing is None
        return column.values if is_float else self.table.get_numbers(name)

    def multipliers(self, number: int) -> np.ndarray:
        weights = self.table.get_numbers(self.names[number])
        if self.are_factors:
            return weights
        return np.divide(
            weights, self.base, out=np.zeros(len(weights)), where=self.base != 0
        )

    def compute_all_multipliers(self) -> np.ndarray:
        return np.array([self.multipliers(r) for r in range(len(self.scale))])

    @cached_property
    def inferred_stage(self) -> Stage:
        """Clusters for the df: rows that every replicate raises or lowers alike."""
        step = max(1, len(self.base) // _CHECKED_ROWS)
        base = np.ones(len(self.base)) if self.are_factors else self.base
        sample = np.array([self.read_column(name)[::step] for name in self.names])
        deviations = np.abs(sample - base[::step]).max(0)[base[::step] != 0]
        deviations /= np.abs(base[::step][base[::step] != 0])
        threshold = 0.4 * np.median(deviations[deviations >= deviations.mean() / 10])
        lower, upper = base * (1 - threshold), base * (1 + threshold)
        key = np.zeros(len(base), np.int64)
        for name in self.names:  # a polynomial hash, in which overflow is intended
            column = self.read_column(name)
            key *= 6_364_136_223_846_793_005
            key += (column > upper).view(np.int8) - (column < lower).view(np.int8)
        unit, keys = pd.factorize(key)
        return Stage(unit, np.zeros(len(keys), np.int32), 1.0 * np.not_equal(keys, 0))

    def totals(self, values: Any, base: np.ndarray) -> np.ndarray:
        """Compute weighted totals of a dense or sparse (column, row) matrix."""
        columns = [self.read_column(name) for name in self.names]
        values = values * base if self.are_factors else values
        totals = np.zeros((len(columns), values.shape[0]))
        step = _CACHED_ROWS if isinstance(values, np.ndarray) else len(base)
        for start in range(0, len(base), step):
            block = values[:, start : start + step] if step < len(base) else values
            for total, column in zip(totals, columns, strict=True):
                total += block @ column[start : start + step]
        if not np.isfinite(totals).all():  # checking every column costs another pass
            for name in self.names:
                self.table.get_numbers(name)
        return totals


def find_columns(table: Table, columns: str | Sequence[str]) -> list[str]:
    """List the given names, or the columns that match a regular expression in full."""
    if not isinstance(columns, str):
        return list(columns)
    try:
        pattern = re.compile(columns)
    except re.error as error:
        raise SurveyError(
            f"columns={columns!r} is not a regular expression: {error}."
        ) from None
    names = [name for name in table.columns if pattern.fullmatch(str(name))]
    if len(names) < 2:
        raise DataError(
            f"columns={columns!r} matches {len(names)} whole column names. Give a list "
            f"of names, or a regular expression such as {columns + '[0-9]+'!r}."
        )
    return names


def read_supplied_replicates(
    table: Table,
    base: np.ndarray,
    names: list[str],
    method: str,
    multiplier: Any,
    rho: float,
) -> SuppliedReplicates:
    """Read a producer's columns. Without `multiplier`, they must fit `method`."""
    count = check_count(
        "The number of replicate columns", len(set(names)), max(2, len(names))
    )
    default_multipliers = {
        "jackknife": (count - 1) / count,
        "brr": 1 / count,
        "fay": 1 / (count * (1 - rho) ** 2),
        "bootstrap": 1 / (count - 1),
        "successive_differences": 4 / count,
    }
    if multiplier is None and method not in default_multipliers:
        raise SurveyError(
            "Name the method of these columns, or give their `multiplier`."
        )
    values: Any = default_multipliers[method] if multiplier is None else multiplier
    if np.ndim(values) and np.size(values) != count:
        raise SurveyError(
            f"`multiplier` has {np.size(values)} values for {count} columns."
        )
    scale = [positive("multiplier", each) for each in np.ravel(values).tolist()]
    supplied = SuppliedReplicates(table, tuple(names), base, np.resize(scale, count))
    columns = list(map(supplied.read_column, names))
    unweighted = np.flatnonzero(base == 0)
    weighted = np.flatnonzero(base) if len(unweighted) else range(len(base))
    rows = np.array(weighted[:: max(1, len(weighted) // _CHECKED_ROWS)])
    sample = np.array([column[rows] for column in columns])
    if not np.isfinite(sample).all():
        for name in names:
            table.get_numbers(name)

    _check_column_totals(names, sample)
    if _are_factors(sample.mean(0), base[rows]):
        warn("The replicate columns average one, so they are taken as factors.")
        supplied = replace(supplied, are_factors=True)
    else:
        sample /= base[rows]
        for name, column in zip(
            names, columns if len(unweighted) else (), strict=False
        ):
            if column[unweighted].any():
                template = "is {value} for a weight of zero"
                table.raise_if_invalid(name, (base == 0) & (column != 0), template)
    _check_constant_columns(names, columns, sample, rows)
    if multiplier is None:
        _check_multiplier(method, scale[0], sample)
    return supplied


def _refuse_columns(names: Sequence[str], is_invalid: Any, reason: str) -> None:
    if np.any(is_invalid):
        invalid = [name for name, flag in zip(names, is_invalid, strict=True) if flag]
        raise DataError(
            f"The column {format_values(invalid)} {reason}, so it is not a replicate "
            "weight. Leave it out of `columns`."
        )


def _check_column_totals(names: Sequence[str], sample: np.ndarray) -> None:
    """Refuse a flag or an identifier: every replicate estimates the same population."""
    totals = np.abs(sample).sum(1)
    if len(names) > 4 and (median := np.median(totals)) > 0:
        low, high = np.quantile(totals, [0.1, 0.9])
        is_invalid = (totals < low / 4) | (totals > 4 * high)
        ratio = totals[is_invalid.argmax()] / median
        _refuse_columns(names, is_invalid, f"sums to {ratio:.3g} times the others")


def _check_constant_columns(
    names: Sequence[str], columns: list[np.ndarray], factors: np.ndarray, rows: Any
) -> None:
    """Refuse a flag on the scale of the weights: its deviations are unlike the rest."""
    deviations = np.mean((factors - 1) ** 2, 1)
    is_flag = np.array([np.isin(column[rows[:1]], (0, 1))[0] for column in columns])
    for index in np.flatnonzero(is_flag):
        values = columns[index][rows]
        is_flag[index] = ((values == 0) | (values == 1)).all()
    if is_flag.mean() < 0.25:
        _refuse_columns(names, is_flag & (deviations > 0), "holds only zeros and ones")


def _are_factors(means: np.ndarray, base: np.ndarray) -> bool:
    """Over the replicates a row's weight averages to its own, and its factor to one."""
    ratio = means.sum() / base.sum()
    like_weights, like_factors = (0.75 < each < 1.33 for each in (ratio, means.mean()))
    if like_weights and like_factors:  # the weights themselves average one
        return np.abs(means - 1).mean() < np.abs(means / base - 1).mean() / 2
    if not (like_weights or like_factors):
        raise DataError(
            f"The replicate columns average {ratio:.3g} times the weights. "
            "Put them on the weights' scale."
        )
    return like_factors


def _check_multiplier(method: str, multiplier: float, factors: np.ndarray) -> None:
    """Refuse a method's multiplier if the columns contradict it.

    In every scheme, the multiplier times a row's sum of (factor - 1)^2 is about one.
    """
    count, squares = len(factors), ((factors - 1) ** 2).sum(0)
    squares = squares[squares > 0.01 * squares.mean()]  # certainty rows do not vary
    if not len(squares):
        raise DataError("The replicate columns all equal the weights.")
    implied, tolerance = 1 / np.median(squares), 1.2 + 1 / count
    remedy = (
        f"They imply a multiplier of about {implied:.3g}, and {method!r} has "
        f"{multiplier:.3g}. Give the producer's `multiplier`, which is not checked."
    )
    if method == "jackknife" and (np.abs(factors - 1) < 1e-9).mean() > 0.4:
        raise DataError(
            "Each column leaves many weights as they are, so this jackknife is "
            "stratified: its multiplier is often 1 for one replicate to a pair of "
            f"units, or else (n - 1) / n for a stratum of n units. {remedy}"
        )
    if not 1 / tolerance < multiplier / implied < tolerance:
        rho = 1 - (implied * count) ** -0.5
        is_fay = method in ("fay", "brr") and rho > -0.05
        raise DataError(
            f"The replicate columns do not fit the method {method!r}. {remedy}"
            + f' They fit "fay" with rho near {max(rho, 0):.2g}.' * bool(is_fay)
        )
