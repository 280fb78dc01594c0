"""Evaluate a formula's factors, and code them as numeric columns."""

import ast
from collections.abc import Iterable, Iterator
from itertools import chain, product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsurvey.core.errors import DataError
from jaxsurvey.core.tracing import get_namespace, is_traced
from jaxsurvey.tables.column import (
    Column,
    convert_to_categorical,
    map_levels,
)
from jaxsurvey.tables.expression_syntax import ExpressionError
from jaxsurvey.tables.expressions import (
    convert_literal,
    finalize_column,
    list_columns,
)
from jaxsurvey.tables.formula_syntax import Factor, Term
from jaxsurvey.tables.frames import Table
from jaxsurvey.tables.grouping import drop_unused_levels
from jaxsurvey.tables.transforms import (
    CONTRAST_NAMES,
    Basis,
    CodedColumn,
    Contrast,
    FormulaEvaluator,
    find_level,
)

type Block = tuple[tuple[Factor, bool], ...]  # factors, and whether each is reduced


def list_factor_columns(
    factor: Factor, table: Table, *, only_required: bool
) -> list[str]:
    """List a factor's columns; with `only_required`, those that must not be missing."""
    if factor.code is None:
        return [factor.label]
    optional = set()
    for node in ast.walk(factor.tree) if only_required else ():
        match node:
            case ast.Call(ast.Name(name), arguments):
                name = FormulaEvaluator.aliases.get(name, name)
                guarded = {"isna": arguments, "notna": arguments, "fillna": arguments}
                guarded["where"] = arguments[1:]
                optional.update(*(list_columns(a, ()) for a in guarded.get(name, ())))
            case ast.IfExp(_, if_true, if_false):
                optional.update(list_columns(if_true, ()), list_columns(if_false, ()))
    optional.update(set(CONTRAST_NAMES).difference(table.columns))
    return [n for n in list_columns(factor.tree, table.columns) if n not in optional]


class EvaluatedFactor(NamedTuple):
    """A factor's values in the rows that are in use."""

    values: Any  # floats, indices in `levels`, or a Basis
    levels: pd.Index | None = None
    contrast: Contrast = Contrast("treatment")

    @property
    def spans_intercept(self) -> bool:
        return self.levels is not None or getattr(self.values, "spans_intercept", False)

    @property
    def width(self) -> int:
        """The number of columns before one is dropped."""
        if self.levels is not None:
            return len(self.levels)
        return len(self.values.columns) if isinstance(self.values, Basis) else 1

    def find_reference_index(self) -> int | None:
        """Return the index of the level that indicators leave out, if they do."""
        scheme, arguments, options = self.contrast
        if self.levels is None or scheme not in ("treatment", "SAS"):
            return None
        if {key for key, _ in options} - {"base", "reference"} or len(arguments) > 1:
            raise ExpressionError(f"contr.{scheme} takes only the reference level.")
        for level in (*arguments, *dict(options).values()):
            return find_level(self.levels, level)
        return 0 if scheme == "treatment" else len(self.levels) - 1

    def build_columns(self, label: str, *, is_reduced: bool) -> list[tuple[str, Any]]:
        """Return each column's name and values."""
        if isinstance(self.values, Basis):
            fields = list(self.values.columns.items())[is_reduced:]
            return [(f"{label}[{field}]", values) for field, values in fields]
        if self.levels is None:
            return [(label, self.values)]
        columns = self._code_levels(label, self.levels, is_reduced=is_reduced)
        if is_traced(self.values):  # a missing level must not pass for the reference
            where = get_namespace(self.values).where
            return [(name, where(self.values < 0, np.nan, x)) for name, x in columns]
        return columns

    def _code_levels(
        self, label: str, levels: pd.Index, *, is_reduced: bool
    ) -> list[tuple[str, Any]]:
        if (reference := self.find_reference_index()) is not None:
            return [
                (
                    f"{label}[{'T.' * is_reduced}{level}]",
                    (self.values == k).astype(float),
                )
                for k, level in enumerate(levels.tolist())
                if not (is_reduced and k == reference)
            ]
        template, coding = self.contrast.build_coding(
            levels.tolist(), is_reduced=is_reduced
        )
        return [
            (
                template.format(name=label, field=field),
                map_levels(Column(self.values), v),
            )
            for field, v in coding.items()
        ]


def _check_complete(table: Table, name: str, row_mask: Any) -> None:
    missing = table.get_column(name).missing
    if isinstance(missing, np.ndarray):
        missing = missing if row_mask is None else missing & row_mask
        table.raise_if_invalid(name, missing, "has no value")


def _convert_whole_levels(levels: pd.Index, factor: Factor, table: Table) -> pd.Index:
    """Arithmetic is in floats, but a level of C(age // 10) is named 3, not 3.0."""
    if (
        levels.dtype.kind != "f"
        or (levels % 1 != 0).any()
        or np.abs(levels.to_numpy()).max() > 2**53
    ):
        return levels
    names = list_factor_columns(factor, table, only_required=False)
    is_whole = all(table.get_column(n).values.dtype.kind in "biu" for n in names)
    return levels.astype(np.int64) if is_whole else levels


def evaluate_factor(
    factor: Factor,
    table: Table,
    row_mask: Any,
    state: dict[str, Any],
    fitted_levels: dict[Factor, pd.Index] | None,
) -> EvaluatedFactor:
    """Evaluate `factor` in the rows of `row_mask`, or in all rows if that is None.

    `state` and `fitted_levels` are those of the fit. During the fit itself
    `fitted_levels` is None, and statistics are recorded in `state`. Under a trace
    every row and every declared level is kept.
    """
    is_fit, name = fitted_levels is None, factor.label
    is_concrete = not (table.is_traced or is_traced(row_mask))
    rows = row_mask if is_concrete and row_mask is not None else slice(None)
    contrast = Contrast("treatment")
    for required in list_factor_columns(factor, table, only_required=True):
        _check_complete(table, required, row_mask)
    if factor.code is not None:
        evaluator = FormulaEvaluator(table, row_mask, state, is_fit=is_fit)
        value = evaluator.evaluate(factor.tree)
        if isinstance(value, Basis):
            for values in value.columns.values():
                if not (is_finite := np.isfinite(values)).all():
                    row = np.arange(len(table))[rows][is_finite.argmin()]
                    raise DataError(
                        f"{name} is not finite in {table.format_row(row)} of "
                        f"{table.name}."
                    )
            return EvaluatedFactor(value)
        if isinstance(value, CodedColumn):
            value, contrast = value
        column = finalize_column(convert_literal(value), len(table), row_mask)
        table = table.assign({name: column})
        _check_complete(table, name, row_mask)

    column = table.get_column(name)
    levels = column.levels if fitted_levels is None else fitted_levels.get(factor)
    if levels is None:
        return EvaluatedFactor(table.get_numbers(name, allow_missing=True)[rows])
    if not is_fit:
        codes = convert_to_categorical(column, name).recode(levels).values
        if is_concrete:
            is_unknown = codes < 0 if row_mask is None else (codes < 0) & row_mask
            table.raise_if_invalid(
                name, is_unknown, "has {value}, which the model lacks,"
            )
        return EvaluatedFactor(codes[rows], levels, contrast)
    codes = column.values
    if is_concrete:
        table.check_mistyped_numbers(name, levels, allow_codes=True)
        codes, levels = drop_unused_levels(column, row_mask)
    if factor.code is not None:
        levels = _convert_whole_levels(levels, factor, table)
    return EvaluatedFactor(codes[rows], levels, contrast)


def _merge_blocks(blocks: list[Block]) -> list[Block]:
    """Replace blocks A and A:b, with b reduced, by A:b with b in full, repeatedly."""
    merged: list[Block] = []
    pending = sorted(blocks, key=len)
    while pending:
        block = pending.pop(0)
        for other in merged:
            extra = set(block) - set(other)
            if len(extra) == len(block) - len(other) == 1 and (item := extra.pop())[1]:
                merged.remove(other)
                full = tuple(
                    (item[0], False) if each == item else each for each in block
                )
                merged = _merge_blocks([*merged, full])
                break
        else:
            merged.append(block)
    return merged


def plan_blocks(
    terms: Iterable[Term], spans_intercept: set[Factor]
) -> Iterator[list[Block]]:
    """Yield for each term the blocks of columns that earlier terms do not span.

    A factor whose columns add up to 1 spans the constant and its reduced coding. A
    term therefore spans one block for each subset of such factors. This is the rule
    of patsy and formulaic, and it gives their columns.
    """
    spanned: set[frozenset[tuple[Factor, bool]]] = set()
    for term in terms:
        choices = [
            [((f, True),), ()] if f in spans_intercept else [((f, False),)]
            for f in term
        ]
        blocks = [tuple(chain(*parts)) for parts in product(*choices)]
        blocks = [block for block in blocks if frozenset(block) not in spanned]
        spanned.update(map(frozenset, blocks))
        yield _merge_blocks(blocks)
