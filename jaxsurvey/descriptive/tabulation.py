"""Cross-tabulations, and what they share with summary tables."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsurvey.core.errors import SurveyError, check_choice, check_count, positive
from jaxsurvey.core.precision import float64
from jaxsurvey.descriptive.association import chisq_test
from jaxsurvey.descriptive.summaries import Summary
from jaxsurvey.designs.comparison import describe_test
from jaxsurvey.designs.design import Design
from jaxsurvey.designs.domains import Domains
from jaxsurvey.designs.selection import LevelVariable, Selection
from jaxsurvey.tables.covariance import LazyCovariance
from jaxsurvey.tables.estimate import Estimate, Test
from jaxsurvey.tables.export import Cell, FormattedTable, format_number
from jaxsurvey.tables.frames import Table, cross_columns, format_key

MAX_CELLS = 2500
UNRELIABLE_MARK = "†"


class Thresholds(NamedTuple):
    """The limits past which an estimate is flagged as unreliable."""

    min_count: int
    max_cv: float

    @classmethod
    def from_arguments(cls, min_count: Any, max_cv: Any) -> Thresholds:
        if max_cv != np.inf:
            max_cv = positive("max_cv", max_cv)
        return cls(check_count("min_count", min_count, minimum=0), max_cv)

    def describe_flag(self) -> str:
        return (
            f"{UNRELIABLE_MARK} Unreliable: fewer than {self.min_count} sampled rows "
            f"in the denominator, or a coefficient of variation that is above "
            f"{self.max_cv:g} or undefined."
        )


class Factor(NamedTuple):
    """A categorical variable for display. `codes` are -1 in unused rows."""

    title: str
    codes: np.ndarray
    levels: pd.Index

    def build_domains(self, design: Design) -> Domains:
        return Domains(design, np.maximum(self.codes, 0), self.levels)

    def list_indicators(self, row_mask: np.ndarray) -> list[LevelVariable]:
        return [
            LevelVariable(level, self.codes, row_mask, code)
            for code, level in enumerate(self.levels)
        ]


def encode_factor(table: Table, name: str, row_mask: np.ndarray) -> Factor:
    """Read the levels that occur in `row_mask`, under their value labels if any."""
    codes, levels = cross_columns(table, name, row_mask)
    if value_labels := table.get_value_labels(name):
        texts = [value_labels.get(level, format_key(level)) for level in levels]
        levels = pd.Index(texts, name=name)
    title = table.get_variable_label(name) or str(name)
    return Factor(title, np.where(row_mask, codes, -1).astype(np.int32), levels)


def encode_factors(selection: Selection, **variables: Any) -> list[Factor]:
    """Read each variable that is not None, on the rows that have all of them."""
    sources = [
        selection.resolve(variable, parameter)
        for parameter, variable in variables.items()
        if variable is not None
    ]
    for table, name in sources:
        selection.require(table, [name])
    return [encode_factor(*source, selection.inside) for source in sources]


def compute_independence_test(design: Design, a: Factor, b: Factor) -> Test:
    """Run Rao and Scott's test on the rows that have both factors."""
    row_mask, title = (a.codes >= 0) & (b.codes >= 0), "Rao-Scott test of independence"
    if any(np.ptp(each.codes[row_mask]) == 0 for each in (a, b)):
        test = Test(title, np.nan, 0, 0)
        test.notes = ["There is no test, because a variable has only one level."]
        return test
    test = chisq_test(design.subset(row_mask), a.codes, b.codes)
    test.title = title
    return test


class _ReorderedCovariance(LazyCovariance):
    """The covariance of another record's estimates, taken in the given `order`."""

    def __init__(self, record: LazyCovariance, order: np.ndarray) -> None:
        self._record, self._order = record, order

    @cached_property
    def df(self) -> Any:
        return self._record.df[self._order]

    @cached_property
    def from_reference(self) -> Any:
        return np.broadcast_to(self._record.from_reference, len(self._order))[
            self._order
        ]

    def variances(self) -> np.ndarray:
        return self._record.variances()[self._order]

    def covariance(self) -> np.ndarray:
        return self._record.covariance()[np.ix_(self._order, self._order)]

    def combine(self, jacobian: Any, pattern: Any = None) -> LazyCovariance:
        return self._record.combine(jacobian[:, np.argsort(self._order)])


class FlaggedTable(Estimate):
    """Means or shares with sample counts and reliability flags.

    Attributes
    ----------
    count
        The sampled rows of each cell.
    cv
        The coefficients of variation: each standard error over its estimate.
    unreliable
        Whether each cell is past the thresholds that the notes state.
    """

    def __init__(
        self,
        summary: Summary,
        order: np.ndarray,
        index: pd.Index,
        thresholds: Thresholds,
        title: str,
        notes: Sequence[str] = (),
        has_cv: Any = True,
    ) -> None:
        self._summary, self._order = summary, order
        record: Any = summary.covariance_record
        estimate = record.estimate[order]
        super().__init__(
            pd.Series(estimate, index),
            _ReorderedCovariance(record, order),
            title=title,
            notes=[*summary.notes, *notes],
            interval_scale=summary.interval_scale,
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            cv = np.where(has_cv, self._se / np.abs(estimate), np.nan)
        is_unreliable = (record.row_count[order] < thresholds.min_count) | np.where(
            has_cv, ~(cv <= thresholds.max_cv), np.isnan(self._se)
        )
        self.count = self._label(summary.count.to_numpy()[order], "count")
        self.cv = self._label(cv, "cv")
        self.unreliable = self._label(is_unreliable, "unreliable")
        if is_unreliable.any():
            self.notes = [*self.notes, thresholds.describe_flag()]

    def _limits(self, level: float) -> tuple[Any, Any]:
        lower, upper = self._summary._limits(level)
        return lower[self._order], upper[self._order]

    def _build_columns(self, level: float) -> dict[str, Any]:
        extra = (self.count, self.cv, self.unreliable)
        return super()._build_columns(level) | {
            str(s.name): s.to_numpy() for s in extra
        }

    def _format_cells(self, details: Any, scale: Any, digits: Any) -> list[Cell]:
        """Format each estimate, then its `details` in parentheses, then its flag."""
        values = np.column_stack([self.estimate, *details]) * np.reshape(scale, (-1, 1))
        digits, cells = np.broadcast_to(digits, len(values)).tolist(), []
        for row, decimals, is_flagged in zip(
            values, digits, self.unreliable, strict=True
        ):
            estimate, *others = (format_number(value, decimals).text for value in row)
            text = f"{estimate} ({' to '.join(others)})" if all(others) else estimate
            cells.append(Cell(text + UNRELIABLE_MARK * is_flagged))
        return cells


class CrossTabulation(FlaggedTable):
    """Shares by (row level, column level), with Rao and Scott's `test`.

    `statistic` and `pvalue` are those of the test, and NaN for a one-way table.
    """

    def __init__(
        self, factors: Sequence[Factor], test: Test | None, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(*args, notes=describe_test(test) if test else (), **kwargs)
        self._factor_titles = [factor.title for factor in factors]
        self._levels, self.test = [factor.levels for factor in factors], test
        self.statistic = test.statistic if test else np.nan
        self.pvalue = test.pvalue if test else np.nan

    def _format_table(self, digits: int | None) -> FormattedTable:
        shares = self._format_cells(
            self._limits(0.95), 100, 1 if digits is None else digits
        )
        counts = (format_number(count, 0) for count in self.count)
        cells = [cell for pair in zip(counts, shares, strict=True) for cell in pair]
        prefixes = [f"{format_key(v)}: " for levels in self._levels[1:] for v in levels]
        header = [
            prefix + name for prefix in prefixes or [""] for name in ("n", "% (95% CI)")
        ]
        width = len(header)
        rows = [
            [Cell(format_key(level)), *cells[index * width : (index + 1) * width]]
            for index, level in enumerate(self._levels[0])
        ]
        header = [self._factor_titles[0], *header]
        return FormattedTable(self.title, header, rows, 1, self.notes)


@float64
def tabulate(
    design: Design,
    rows: Any,
    columns: Any = None,
    *,
    shares: str = "cell",
    min_count: int = 30,
    max_cv: float = 0.3,
    missing: str = "error",
) -> CrossTabulation:
    """Cross-tabulate two variables, or tabulate one.

    Parameters
    ----------
    rows, columns
        Columns, expressions or values. Levels appear under their value labels, if the
        file had any.
    shares
        What sums to one: every "cell" together, each "row", or each "column".
    min_count, max_cv
        A share is flagged as unreliable if its denominator has fewer than `min_count`
        sampled rows, or its coefficient of variation is above `max_cv` or undefined.
    missing
        With "drop", rows that lack either variable are outside the domain.

    Returns
    -------
    CrossTabulation
        Shares with the intervals of `proportion`, `count`, `cv`, `unreliable` and the
        second-order Rao-Scott test. Combinations without rows have a share of 0.

    Raises
    ------
    SurveyError
        If the table would have more than 2,500 cells.

    Examples
    --------
    >>> design = Design({"a": list("xxxxyy"), "b": list("uuuvuv")})
    >>> float(tabulate(design, "a", "b", shares="row").estimate["x", "u"])
    0.75
    """
    check_choice("shares", shares, ("cell", "row", "column"))
    thresholds = Thresholds.from_arguments(min_count, max_cv)
    if rows is None or (columns is None and shares == "row"):
        raise SurveyError('Give `rows`; shares="row" also needs `columns`.')
    selection = Selection(design, missing)
    design = selection.design
    factors = encode_factors(selection, rows=rows, columns=columns)
    shape = [len(factor.levels) for factor in factors]
    if np.prod(shape) > MAX_CELLS:
        raise SurveyError(
            f"A table can have {MAX_CELLS:,} cells, not {' x '.join(map(str, shape))}. "
            "Merge levels, or use js.proportion with `by`."
        )
    order, domains, counted = np.arange(np.prod(shape)), Domains(design), factors[0]
    index, test, title = counted.levels, None, counted.title
    if len(factors) == 2:
        a, b = factors
        index = pd.MultiIndex(
            [a.levels, b.levels],
            np.divmod(order, shape[1]),
            names=[a.levels.name, b.levels.name],
        )
        test = compute_independence_test(design, a, b)
        title = f"{a.title} by {b.title}: {shares} shares"
        if shares == "cell":
            codes = np.where(selection.inside, a.codes * shape[1] + b.codes, -1)
            counted = Factor("", codes, pd.Index(map(format_key, index)))
        elif shares == "row":
            domains, counted = a.build_domains(design), b
        else:
            domains = b.build_domains(design)
            order = order.reshape(shape[::-1]).T.ravel()
    indicators = counted.list_indicators(selection.inside)
    summary = Summary("", selection, domains, indicators, 1.0)
    return CrossTabulation(factors, test, summary, order, index, thresholds, title)
