"""Control totals, matched by name to a sample and laid out for a weighting step."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from jaxsurvey.core.columns import Columns
from jaxsurvey.core.errors import DataError, SurveyError, format_values, positive
from jaxsurvey.core.padding import compute_padded_length, pad
from jaxsurvey.core.status import Status
from jaxsurvey.core.tracing import (
    fill_unused_rows,
    get_namespace,
    is_traced,
    take,
)
from jaxsurvey.designs.checks import check_complete, merge_status
from jaxsurvey.designs.stages import cross_codes
from jaxsurvey.tables.frames import Labels, Table, cross_columns, format_key

MAX_CONTROLS = 2000
_MAX_DENSE_VALUES = 1 << 28
# A number for a numeric column, totals by level, or None for the sample's own totals.
Targets = Mapping[Any, float | Mapping[Any, float] | pd.Series | None]


@dataclass
class Controls:
    """Margins of categories, then numeric columns. A NaN total is estimated."""

    rows: int  # padded
    margins: list[Labels] = field(default_factory=list)
    numeric: list[np.ndarray] = field(default_factory=list)
    labels: list[tuple[str, str]] = field(default_factory=list)
    totals: list[float] = field(default_factory=list)
    soft: list[bool] = field(default_factory=list)
    size: float | None = None
    centres: list[float] = field(default_factory=list)  # subtracted from the columns
    status: Any = 0

    def read_margin(self, table: Table, key: Any, rows: Any) -> Labels:
        """Read the combinations of one column or several, which `rows` must have."""
        for name in [key] if isinstance(key, str) else key:
            self.status = merge_status(self.status, check_complete(table, name, rows))
        return cross_columns(table, key, rows)

    def _match_declared(self, margin: Labels, target: Any, rows: Any) -> Any:
        """Give a total of zero to declared levels that lack one, unless they occur."""
        keys = set(map(format_key, target.keys()))
        is_lacking = np.array([format_key(each) not in keys for each in margin.levels])
        has_lacking = (take(is_lacking, margin.codes) & rows).any()
        status = get_namespace(has_lacking).where(
            has_lacking, int(Status.UNMET_CONTROL), 0
        )
        self.status = merge_status(self.status, status)
        return dict(target.items()) | dict.fromkeys(margin.levels[is_lacking], 0.0)

    def _insert(
        self, at: int, labels: list[tuple[str, str]], totals: Any, soft: bool
    ) -> None:
        self.labels[at:at], self.totals[at:at] = labels, totals
        self.soft[at:at] = [soft] * len(labels)
        self.centres[at:at] = [0.0] * len(labels)
        if len(self.labels) > MAX_CONTROLS:
            raise SurveyError(
                f"A weighting step can have at most {MAX_CONTROLS:,} controls."
            )

    def add_margin(
        self, name: str, margin: Labels, totals: Any, soft: bool = False
    ) -> None:
        at = len(self.labels) - len(self.numeric)
        self._insert(
            at, [(name, format_key(level)) for level in margin.levels], totals, soft
        )
        self.margins.append(margin)

    def add_numeric(
        self, name: str, values: np.ndarray, total: float, soft: bool = False
    ) -> None:
        self._insert(len(self.labels), [(name, "")], [total], soft)
        if self.size is not None and not soft and np.isfinite(total):
            # With the size fixed, centring changes no weight, and keeps digits.
            self.centres[-1] = total / self.size
        self.numeric.append(values - self.centres[-1])

    def add(
        self, table: Table, targets: Targets, rows: np.ndarray, *, soft: bool = False
    ) -> None:
        """Add a user's controls, margins first. Only `rows` need values."""
        if not isinstance(targets, Mapping):
            raise SurveyError("Controls are a dict from column names to their totals.")
        numeric = {}
        for key, target in targets.items():
            by_level = isinstance(target, Mapping | pd.Series)
            own = target is None and not (
                isinstance(key, str) and table.is_numeric(key)
            )
            if by_level or own:
                margin, name = self.read_margin(table, key, rows), format_key(key)
                totals = np.full(len(margin.levels), np.nan)
                if by_level and is_traced(margin.codes):
                    target = self._match_declared(margin, target, rows)
                if by_level:
                    totals = self._agree(
                        name, matched(name, margin.levels, target), soft
                    )
                self.add_margin(name, margin, totals, soft)
            else:
                numeric[key] = np.nan if target is None else check_total(key, target)
        for key, total in numeric.items():
            values = table.get_numbers(key, allow_missing=True)
            self.status = merge_status(self.status, check_complete(table, key, rows))
            self.add_numeric(key, fill_unused_rows(values, rows), total, soft)

    def _agree(self, name: str, totals: np.ndarray, soft: bool) -> np.ndarray:
        """Margins must add up to one size; with a size given, they may be shares."""
        total = totals.sum()
        if self.size is None and not soft:
            self.size = positive(f"The sum of the controls for {name!r}", total)
        if self.size is None or (soft and abs(total - 1) > 1e-9):
            return totals
        is_shares = abs(total - 1) <= 1e-9 and ("size", "") in self.labels
        if not is_shares and abs(total - self.size) > 1e-9 * self.size:
            first = (
                "`size` is"
                if ("size", "") in self.labels or not self.labels
                else f"those for {self.labels[0][0]!r} to"
            )
            raise DataError(
                f"The controls for {name!r} add up to {total:.12g}, "
                f"but {first} {self.size:.12g}. If they differ by rounding, divide "
                "each margin by its sum, and pass `size`."
            )
        return totals * (self.size / total)

    def add_size(self, size: float, count: int) -> None:
        self.size = positive("size", size)
        self.add_margin(
            "size", Labels(np.zeros(count, np.int32), pd.Index([""])), [self.size]
        )

    def columns(self) -> Columns:
        numeric = (
            get_namespace(self.numeric)
            .asarray(self.numeric)
            .reshape(len(self.numeric), -1 if self.numeric else 0)
        )
        numeric = pad(numeric, self.rows, 0)
        if not self.margins:
            return Columns(numeric)
        (cell, first), *others = self.margins
        ones, start = [np.arange(len(first))], len(first)
        for codes, levels in others:
            cell, outer, inner, _ = cross_codes(
                cell, len(ones[0]), codes, len(levels), len(codes)
            )
            ones = [*(take(each, outer) for each in ones), start + inner]
            start = start + len(levels)
        padded = get_namespace(ones).asarray(ones, np.int32)
        if not is_traced(cell):
            padded = pad(padded, compute_padded_length(len(ones[0])))
        return Columns(numeric, pad(cell, self.rows, 0, np.int32), padded, start)

    def average_columns(self, group: np.ndarray, weights: np.ndarray) -> Columns:
        """Replace each row's controls by their weighted mean in its group."""
        if len(self.labels) * self.rows > _MAX_DENSE_VALUES:
            raise SurveyError(
                f"With `constant_within`, controls times rows can be at most "
                f"{_MAX_DENSE_VALUES:,}, not {len(self.labels) * len(group):,}."
            )
        sizes = np.bincount(group, weights)
        shares = weights / np.where(sizes == 0, 1.0, sizes)[group]
        indicators = (
            codes == code
            for codes, levels in self.margins
            for code in range(len(levels))
        )
        means = [
            np.bincount(group, shares * column)[group]
            for column in chain(indicators, self.numeric)
        ]
        return Columns(pad(np.array(means), self.rows, 0))

    @property
    def shifts(self) -> np.ndarray:
        return np.array(self.centres) * (self.size or 0.0)


def check_total(name: object, total: Any) -> float:
    if isinstance(total, bool) or not isinstance(total, Real) or not np.isfinite(total):
        raise DataError(f"The control for {name!r} must be a number, not {total!r}.")
    return float(total)


def matched(name: str, levels: pd.Index, given: Any) -> np.ndarray:
    totals = {
        format_key(level): check_total(f"{name} = {format_key(level)}", t)
        for level, t in given.items()
    }
    if len(totals) < len(given):
        raise DataError(f"The controls for {name!r} give a level twice.")
    present = [format_key(level) for level in levels]
    if lacking := [level for level in present if level not in totals]:
        raise DataError(
            f"The controls for {name!r} lack {format_values(lacking)}, "
            "which the sample has."
        )
    if unseen := [level for level in totals.keys() - present if totals[level] != 0]:
        raise DataError(
            f"The controls for {name!r} have {format_values(sorted(unseen))}, "
            "which the sample "
            "lacks. Merge such levels with others."
        )
    if negative := [level for level in present if totals[level] < 0]:
        raise DataError(
            f"The controls for {name!r} are negative for {format_values(negative)}."
        )
    return np.array([totals[level] for level in present])
