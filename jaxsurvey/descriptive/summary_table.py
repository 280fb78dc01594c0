"""A paper's first table: many variables, overall and by group."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsurvey.core.errors import DataError, SurveyError, format_values
from jaxsurvey.core.precision import float64
from jaxsurvey.descriptive.comparisons import compute_equality_test
from jaxsurvey.descriptive.summaries import Summary
from jaxsurvey.descriptive.tabulation import (
    Factor,
    FlaggedTable,
    Thresholds,
    compute_independence_test,
    encode_factor,
    encode_factors,
)
from jaxsurvey.designs.comparison import MAX_GROUPS
from jaxsurvey.designs.design import Design, as_list
from jaxsurvey.designs.domains import Domains
from jaxsurvey.designs.selection import Selection, Variable, is_binary, list_variables
from jaxsurvey.tables.estimate import Test
from jaxsurvey.tables.export import Cell, FormattedTable, format_number, format_pvalue
from jaxsurvey.tables.frames import format_key

MAX_LEVELS = 200


class _Entry(NamedTuple):
    """One variable's rows of the table. `factor` is None for a numeric variable."""

    name: str
    title: str
    levels: list[Any]
    variables: Sequence[Variable]
    factor: Factor | None
    has_cv: bool


def _encode_entry(
    selection: Selection, variable: Any, categorical: list[Any]
) -> _Entry:
    table, name = selection.resolve(variable, "variables")
    row_mask = selection.having(table, name)
    title = table.get_variable_label(name) or name
    if not row_mask.any():
        raise DataError(f"No rows are left that have a value of {name!r}.")
    if table.is_numeric(name) and name not in categorical:
        values = table.get_numbers(name, allow_missing=True)
        labels = table.get_value_labels(name)
        used_values = values[row_mask]
        # A label on a few values, such as a top code, leaves a variable numeric.
        if not (labels and np.isin(used_values, list(labels)).all()):
            is_share, factor = is_binary(used_values), None
            if is_share:
                codes = np.where(row_mask, values == 1, -1)
                factor = Factor(title, codes, pd.Index([0, 1]))
            variables = [Variable(name, values, row_mask, is_share)]
            level = "share" if is_share else "mean"
            return _Entry(
                name, title, [level], variables, factor, used_values.min() >= 0
            )
    factor = encode_factor(table, name, row_mask)
    if name not in categorical and not table.is_numeric(name):
        table.check_mistyped_numbers(name, factor.levels)
    if len(factor.levels) > MAX_LEVELS:
        raise SurveyError(
            f"Column {name!r} has {len(factor.levels):,} levels, and a summary table "
            f"shows at most {MAX_LEVELS}. Merge them, or use js.proportion."
        )
    variables = factor.list_indicators(row_mask)
    for each in variables:
        each.label = f"{name}={format_key(each.label)}"
    return _Entry(name, title, list(factor.levels), variables, factor, True)


class SummaryTable(FlaggedTable):
    """Means and shares by (variable, level), and by group if there are groups.

    The level is "mean" for a numeric variable, and "share" for a binary one.

    Attributes
    ----------
    overall
        With groups, the table of all groups together; otherwise None.
    tests
        With groups, each variable's test of no difference among them.
    statistic, pvalue
        Those of `tests`, by variable.
    """

    def __init__(
        self,
        selection: Selection,
        entries: Sequence[_Entry],
        groups: Factor | None,
        thresholds: Thresholds,
    ) -> None:
        design = selection.design
        domains = Domains(design) if groups is None else groups.build_domains(design)
        variables = [variable for entry in entries for variable in entry.variables]
        summary = Summary("", selection, domains, variables, 1.0)
        positions = (
            np.arange(domains.count * len(variables)).reshape(domains.count, -1).T
        )
        labels = [(entry.name, level) for entry in entries for level in entry.levels]
        names, title = ["variable", "level"], "Summary of variables"
        if groups is not None:
            labels = [(*label, group) for label in labels for group in groups.levels]
            names, title = [*names, groups.levels.name], f"{title} by {groups.title}"
        sizes = [len(entry.levels) * domains.count for entry in entries]
        super().__init__(
            summary,
            positions.ravel(),
            _build_index(labels, names),
            thresholds,
            title,
            has_cv=np.repeat([entry.has_cv for entry in entries], sizes),
        )
        self._entries, self._groups = entries, groups
        self._group_sizes = domains.sum_rows(selection.inside)
        self.overall: SummaryTable | None = None
        self.tests: dict[str, Test] = {}
        if groups is not None:
            self.overall = SummaryTable(selection, entries, None, thresholds)
            start = 0
            for entry in entries:
                self.tests[entry.name] = (
                    _compare_numeric(design, summary, positions[start])
                    if entry.factor is None
                    else compute_independence_test(design, entry.factor, groups)
                )
                start += len(entry.levels)
            self.notes = list(dict.fromkeys([*self.notes, *self.overall.notes]))
            self.notes.append(
                "p-values are from Wald tests of means and Rao-Scott tests of shares."
            )
        self.statistic, self.pvalue = (
            pd.Series(
                {k: getattr(v, field) for k, v in self.tests.items()},
                dtype=float,
                name=field,
            )
            for field in ("statistic", "pvalue")
        )

    def _build_columns(self, level: float) -> dict[str, Any]:
        columns = super()._build_columns(level)
        if self.tests:
            names = self.estimate.index.get_level_values(0)
            columns["pvalue"] = self.pvalue.loc[names].to_numpy()
        return columns

    def _format_values(self, digits: int | None) -> list[list[Cell]]:
        """Format "estimate (standard error)", with a list of cells for each row."""
        group_count = len(self._group_sizes)
        is_share = np.repeat(
            [entry.factor is not None for entry in self._entries],
            [len(entry.levels) * group_count for entry in self._entries],
        )
        decimals = np.where(is_share, 1, 2) if digits is None else digits
        cells = self._format_cells([self._se], np.where(is_share, 100, 1), decimals)
        return [cells[i : i + group_count] for i in range(0, len(cells), group_count)]

    def _format_table(self, digits: int | None) -> FormattedTable:
        values, sizes = self._format_values(digits), self._group_sizes
        header = ["Variable", "Level", "Overall"]
        if self.overall is not None and self._groups is not None:
            pairs = zip(self.overall._format_values(digits), values, strict=True)
            values = [overall + by_group for overall, by_group in pairs]
            header += [*map(format_key, self._groups.levels), "p"]
            sizes = [sizes.sum(), *sizes]
        blank, remaining = [Cell("")] * bool(self.tests), iter(values)
        counts = [format_number(size, 0) for size in sizes]
        rows = [[Cell("Sampled rows"), Cell(""), *counts, *blank]]
        for entry in self._entries:
            unit = "mean" if entry.factor is None else "%"
            label = Cell(f"{entry.title}, {unit} (SE)")
            pvalue = [format_pvalue(self.pvalue[entry.name])] if self.tests else []
            has_levels = hasattr(entry.variables[0], "code")
            for level in entry.levels:
                level_cell = Cell(format_key(level) if has_levels else "")
                rows.append([label, level_cell, *next(remaining), *pvalue])
                label, pvalue = Cell(""), blank
        return FormattedTable(self.title, header, rows, 2, self.notes)


def _build_index(labels: Sequence[tuple[Any, ...]], names: list[Any]) -> pd.MultiIndex:
    """Build an index whose levels are in order of appearance, not sorted."""
    factorized = [
        pd.factorize(pd.Index(part, object)) for part in zip(*labels, strict=True)
    ]
    codes, levels = zip(*factorized, strict=True)
    return pd.MultiIndex(levels, codes, names=names)


def _compare_numeric(design: Design, summary: Summary, indices: np.ndarray) -> Test:
    indices = indices[summary.estimate.notna().to_numpy()[indices]]
    if len(indices) < 2:
        return Test("Wald test", np.nan, 0, 0)
    return compute_equality_test(design, summary.covariance_record, indices)[1]


@float64
def summarize_variables(
    design: Design,
    variables: Any,
    *,
    by: Any = None,
    categorical: str | Sequence[str] = (),
    min_count: int = 30,
    max_cv: float = 0.3,
    missing: str = "error",
) -> SummaryTable:
    """Describe many variables, overall and by group, as in a paper's first table.

    Parameters
    ----------
    variables
        Columns or expressions. A numeric one gets its mean, and a binary one its share
        of ones. Text, categoricals and codes that all have value labels get the share
        of each level.
    by
        One column, expression or array that defines up to 64 groups.
    categorical
        Those of `variables` whose numbers are codes without value labels.
    min_count, max_cv
        Thresholds for flags, as in `tabulate`. `max_cv` does not apply to a variable
        with negative values.
    missing
        With "drop", each variable is described on the rows that have it.

    Returns
    -------
    SummaryTable
        Estimates by (variable, level, group), the `overall` table, and a p-value for
        each variable.

    Raises
    ------
    SurveyError
        If a variable is listed twice or has more than 200 levels.

    Examples
    --------
    >>> design = Design({"age": [30, 40, 50, 70], "arm": list("aabb")})
    >>> summarize_variables(design, ["age"], by="arm").estimate.tolist()
    [35.0, 60.0]
    """
    thresholds = Thresholds.from_arguments(min_count, max_cv)
    if len(list_variables(by)) > 1:
        raise SurveyError(f"`by` must be one variable, not {by!r}.")
    selection, categorical = Selection(design, missing), as_list(categorical)
    factors = encode_factors(selection, by=next(iter(list_variables(by)), None))
    groups = factors[0] if factors else None
    if groups is not None and len(groups.levels) > MAX_GROUPS:
        raise SurveyError(
            f"`by` gives {len(groups.levels):,} groups, and a summary table shows at "
            f"most {MAX_GROUPS}. Merge them, or use js.mean."
        )
    entries = [
        _encode_entry(selection, each, categorical)
        for each in list_variables(variables)
    ]
    names = [entry.name for entry in entries]
    if not names or len(set(names)) < len(names):
        raise SurveyError(f"`variables` must name each variable once, not {names}.")
    if unknown := [name for name in categorical if name not in names]:
        raise SurveyError(
            f"`categorical` has {format_values(unknown)}, but `variables` does not."
        )
    return SummaryTable(selection, entries, groups, thresholds)
