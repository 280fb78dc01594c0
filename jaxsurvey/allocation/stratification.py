"""Divide a frame into strata: by columns, by size, or by both."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from jaxsurvey.allocation.estimators import Strata
from jaxsurvey.core.errors import (
    DataError,
    SurveyError,
    check_count,
    format_suggestion,
    positive,
)
from jaxsurvey.tables.frames import Labels, Table, compact, format_level

type StrataSpec = str | int | Sequence[str | int] | None


def to_list(value: Any) -> list[Any]:
    """A sequence as a list, None as an empty list, and a scalar as a list of one."""
    if pd.api.types.is_list_like(value):
        return list(value)
    return [] if value is None else [value]


def list_label_columns(strata: StrataSpec) -> list[str]:
    return [entry for entry in to_list(strata) if isinstance(entry, str)]


def compute_equal_root_cuts(x: np.ndarray, class_count: int) -> np.ndarray:
    """Cut points that give each class about the same total of sqrt(x).

    A cut point belongs to the class above it, so equal sizes stay together.

    >>> compute_equal_root_cuts(np.array([1.0, 1, 1, 1, 4, 4]), 2)
    array([4.])
    """
    x = np.sort(x)
    cumulative = np.cumsum(np.sqrt(x))
    targets = cumulative[-1] * np.arange(1, class_count) / class_count
    cuts = np.unique(x[np.searchsorted(cumulative, targets, side="right")])
    return cuts[cuts > x[0]]


def match_to_frame(table: Table, column: str, levels: pd.Index) -> np.ndarray:
    """Each row's index in the frame's `levels` of a column."""
    codes = table.match(column, levels)
    if codes.min() < 0:
        table.raise_if_invalid(column, table.get_missing_mask(column), "has no value")
        table.raise_if_invalid(column, codes < 0, "has {value}, which the frame lacks,")
    return codes


def _read_sizes(table: Table, size: str | None) -> np.ndarray:
    return np.ones(len(table)) if size is None else table.positive(size)


@dataclass(frozen=True)
class Stratified:
    """A frame in strata. A stratum's key is its labels' codes, then its size class.

    Without a `size` column, every unit has the size 1.
    """

    table: Table
    size: str | None
    x: np.ndarray
    labels: dict[str, Labels]
    cuts: np.ndarray
    take_all_above: float

    @classmethod
    def from_table(
        cls,
        table: Table,
        size: str | None,
        strata: StrataSpec,
        cuts: Sequence[float] | None = None,
        take_all_above: float | None = None,
    ) -> Stratified:
        x = _read_sizes(table, size)
        threshold = np.inf
        if take_all_above is not None:
            threshold = positive("take_all_above", take_all_above)
        class_counts = [n for n in to_list(strata) if not isinstance(n, str)]
        if len(class_counts) + (cuts is not None) > 1:
            raise SurveyError(
                "Cut on size once: give one number in `strata`, or `cuts`."
            )
        points = np.unique([positive("cuts", cut) for cut in to_list(cuts)])
        if size is None and (class_counts or len(points) or threshold < np.inf):
            raise SurveyError(
                "Size classes, `cuts` and `take_all_above` need the column `size`."
            )
        if class_counts and (x < threshold).any():
            class_count = check_count(
                "The number of classes in `strata`", class_counts[0], maximum=len(x)
            )
            points = compute_equal_root_cuts(x[x < threshold], class_count)
        labels = {
            column: table.get_labels(column) for column in list_label_columns(strata)
        }
        return cls(table, size, x, labels, points[points < threshold], threshold)

    def _compute_keys(self, codes: list[np.ndarray], x: np.ndarray) -> np.ndarray:
        if len(codes) == 1 and not len(self.cuts):
            keys = codes[0]
        else:
            size_class = np.searchsorted(self.cuts, x, side="right")
            keys = np.ravel_multi_index([*codes, size_class], self._shape)
        if self.take_all_above == np.inf:
            return keys
        return np.where(x >= self.take_all_above, self._top_key, keys)

    @property
    def _shape(self) -> tuple[int, ...]:
        return *(len(levels) for _, levels in self.labels.values()), len(self.cuts) + 1

    @property
    def _top_key(self) -> int:
        return int(np.prod(self._shape))

    @cached_property
    def _codes_and_keys(self) -> tuple[np.ndarray, np.ndarray]:
        codes = [codes for codes, _ in self.labels.values()]
        keys = self._compute_keys(codes, self.x)
        if codes and keys is codes[0]:  # every level of a single column occurs
            return keys, np.arange(self._top_key)
        return compact(keys, self._top_key + 1)

    @cached_property
    def stratum(self) -> np.ndarray:
        """Each unit's stratum, numbered from zero. Empty crossings get no number."""
        return self._codes_and_keys[0].astype(np.intp, copy=False)

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.stratum)

    @property
    def is_top(self) -> np.ndarray:
        """Marks the stratum of the units from `take_all_above` up."""
        return self._codes_and_keys[1] == self._top_key

    def compute_means(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.stratum, values) / self.counts

    @cached_property
    def mean_x(self) -> np.ndarray:
        return self.compute_means(self.x)

    @property
    def variance_x(self) -> np.ndarray:
        """The variance of the size in each stratum, with the divisor N - 1."""
        squares = np.bincount(self.stratum, (self.x - self.mean_x[self.stratum]) ** 2)
        return squares / np.maximum(self.counts - 1, 1)

    def describe(self, exponents: Sequence[float] | np.ndarray = (1.0,)) -> Strata:
        """The strata's moments, with a column for each value of b."""
        powers = {0.0: np.ones(len(self.counts)), 1.0: self.mean_x}
        for power in {*exponents, *(2 - b for b in exponents)} - set(powers):
            powers[power] = self.compute_means(self.x**power)
        return Strata(
            self.counts[:, None].astype(float),
            self.mean_x[:, None],
            np.column_stack([powers[b] for b in exponents]),
            np.column_stack([powers[2 - b] for b in exponents]),
            np.array(exponents, float),
        )

    @cached_property
    def names(self) -> pd.Index:
        """A single column's own levels; else text such as "North, 150 <= x < 350"."""
        keys, threshold = self._codes_and_keys[1], self.take_all_above
        if len(self.labels) == 1 and not len(self.cuts) and not self.is_top.any():
            return next(iter(self.labels.values())).levels[keys]
        edges = [0.0, *self.cuts, threshold if self.is_top.any() else np.inf]
        factors = [[*map(format_level, levels)] for _, levels in self.labels.values()]
        factors.append([self._format_range(*pair) for pair in pairwise(edges)])

        def format_name(key: int) -> str:
            if key == self._top_key:
                return self._format_range(threshold, np.inf)
            codes = np.unravel_index(key, self._shape)
            names = [names[code] for names, code in zip(factors, codes, strict=True)]
            return ", ".join(filter(None, names)) or "all"

        return pd.Index([format_name(key) for key in keys], name="stratum")

    def _format_range(self, lower: float, upper: float) -> str:
        if upper == np.inf:
            return f"{self.size} >= {lower:.10g}" if lower else ""
        return f"{lower:.10g} <= " * bool(lower) + f"{self.size} < {upper:.10g}"

    def locate_units(self, table: Table) -> tuple[np.ndarray, np.ndarray]:
        """The size and the stratum of each unit of a pilot or a sample."""
        x, frame_keys = _read_sizes(table, self.size), self._codes_and_keys[1]
        codes = [
            match_to_frame(table, column, levels)
            for column, (_, levels) in self.labels.items()
        ]
        keys = self._compute_keys(codes, x)
        stratum = np.searchsorted(frame_keys, keys).clip(max=len(frame_keys) - 1)
        table.raise_if_invalid(
            self.size or next(iter(self.labels), ""),
            frame_keys[stratum] != keys,
            "is {value}",
            "The frame has no such stratum.",
        )
        return x, stratum

    def find_stratum(self, option: str, name: object) -> int:
        if format_level(name) not in self._indices:
            raise SurveyError(
                f"`{option}` names an unknown stratum {format_level(name)!r}. "
                + format_suggestion(name, self._indices)
            )
        return self._indices[format_level(name)]

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {format_level(name): index for index, name in enumerate(self.names)}

    def read_by_stratum(
        self, option: str, value: Any, default: float = np.nan, *, signed: bool = False
    ) -> np.ndarray:
        """A value for each stratum, from a number, a mapping or a column to average.

        Values must be positive, or if `signed`, nonzero.
        """

        def check_number(label: str, number: Any) -> float:
            is_negative = signed and isinstance(number, Real) and number < 0
            return -positive(label, -number) if is_negative else positive(label, number)

        values = np.full(len(self.counts), default)
        if isinstance(value, str):
            read_column = self.table.get_numbers if signed else self.table.positive
            return self.compute_means(read_column(value))
        if isinstance(value, Mapping | pd.Series):
            for name, number in value.items():
                index = self.find_stratum(option, name)
                values[index] = check_number(f"{option}[{name!r}]", number)
        elif value is not None:
            values[:] = check_number(option, value)
        self.raise_if_invalid(np.isnan(values), f"is missing from `{option}`.")
        return values

    def raise_if_invalid(
        self, invalid_mask: np.ndarray, template: str, *columns: np.ndarray
    ) -> None:
        """Raise for the first invalid stratum, whose `columns` fill in `template`."""
        if invalid_mask.any():
            index = int(invalid_mask.argmax())
            for column in columns:
                template = template.replace("{}", format_level(column[index]), 1)
            raise DataError(f"Stratum {format_level(self.names[index])!r} {template}")
