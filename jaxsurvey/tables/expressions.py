"""Evaluate expressions such as `age >= 40 and sex == 'f'` on a table's columns.

The syntax tree is interpreted node by node, so an expression reaches only columns
and the functions listed here. Arithmetic uses the array namespace of the columns;
checks of values are skipped for arrays that are not NumPy's, which may be traced.
"""

import ast
import operator
from collections.abc import Callable, Collection, Sequence
from copy import copy
from functools import reduce
from inspect import signature
from itertools import pairwise
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import pandas as pd

from jaxsurvey.core.errors import DataError, format_suggestion
from jaxsurvey.core.tracing import get_namespace, is_traced
from jaxsurvey.tables.column import (
    Column,
    build_column,
    convert_to_categorical,
    format_level,
    map_levels,
    parse_levels,
)
from jaxsurvey.tables.expression_syntax import (
    ExpressionError,
    iterate_names,
    parse_expression,
)

_MISSING = Column(np.asarray(np.nan), np.asarray(True))
_CONSTANTS: dict[str, Any] = {"TRUE": True, "FALSE": False, "NA": None}
_CONSTANTS |= {"pi": np.pi, "np.pi": np.pi, "np.e": np.e, "np.nan": None}
_CONSTANTS |= {"inf": np.inf, "Inf": np.inf, "np.inf": np.inf}
_ARITHMETIC: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.Pow: "power",
}
_COMPARISONS = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_UNARY_FUNCTIONS = (
    *("abs", "sign", "sqrt", "cbrt", "square", "floor", "ceil", "trunc"),
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("sin", "cos", "tan", "arcsin", "arccos", "arctan"),
    *("sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh"),
)
_ARGUMENT_COUNTS = dict.fromkeys(_UNARY_FUNCTIONS, 1)
_ARGUMENT_COUNTS |= dict.fromkeys(("minimum", "maximum", "power", "hypot"), 2)
_ALIASES = {
    **{"is_na": "isna", "isnull": "isna", "isnan": "isna", "is_null": "isna"},
    **{"notnull": "notna", "ifelse": "where", "coalesce": "fillna"},
    **{"pmin": "minimum", "pmax": "maximum", "ceiling": "ceil", "pow": "power"},
    **{"asin": "arcsin", "acos": "arccos", "atan": "arctan", "asinh": "arcsinh"},
    **{"as_numeric": "number", "float": "number", "absolute": "abs"},
}


class ColumnSource(Protocol):
    """What an expression needs of a `Table`."""

    name: str
    columns: list[Any]
    row_mask: Any

    @property
    def is_traced(self) -> bool: ...

    def __len__(self) -> int: ...
    def get_column(self, name: str) -> Column: ...
    def format_row(self, row: int) -> str: ...


def _combine_missing(*columns: Column) -> Any:
    masks = [column.missing for column in columns if column.missing is not None]
    return reduce(operator.or_, masks) if masks else None


def _get_missing(column: Column) -> Any:
    return np.False_ if column.missing is None else column.missing


def convert_literal(value: Any) -> Column:
    if isinstance(value, Column):
        return value
    if value is None:
        return _MISSING
    if isinstance(value, str):
        return Column(np.asarray(0, np.int32), None, pd.Index([value]))
    if not isinstance(value, int | float):
        raise ExpressionError(
            f"expected a column, a number or text, not {value!r:.40}."
        )
    return Column(np.asarray(float(value) if abs(value) >= 2**63 else value))


def list_columns(node: ast.AST, columns: Collection[Any]) -> list[str]:
    """List the column names that `node` uses, including any that `columns` lacks."""
    names = dict.fromkeys(iterate_names(node))
    return [name for name in names if name in columns or name not in _CONSTANTS]


class Evaluator:
    """Interprets syntax trees on the columns of `table`.

    A method named `call_f` implements the function `f`. A result that is undefined,
    such as log(0), raises DataError in the rows of `row_mask` (None for all rows).
    """

    check_levels = True
    aliases: ClassVar[dict[str, str]] = _ALIASES

    def __init__(self, table: ColumnSource, row_mask: Any = None) -> None:
        self.table, self.row_mask = table, table.row_mask
        if row_mask is not None:
            self.row_mask = self._restrict_rows(row_mask).row_mask

    def _restrict_rows(self, row_mask: Any) -> Self:
        restricted = copy(self)
        restricted.row_mask = (
            row_mask if self.row_mask is None else row_mask & self.row_mask
        )
        return restricted

    def check_rows(self, invalid_mask: Any, column: Column, message: str) -> None:
        """Raise for the first invalid row that is in use and has a value."""
        if get_namespace(invalid_mask, column.missing, self.row_mask) is not np:
            return
        if column.missing is not None:
            invalid_mask = invalid_mask & ~column.missing
        if self.row_mask is not None:
            invalid_mask = invalid_mask & self.row_mask
        if invalid_mask.any():
            row = int(invalid_mask.argmax())
            value = column.values[row] if column.values.ndim else column.values[()]
            value = value if column.levels is None else column.levels[value]
            location = f"{self.table.format_row(row)} of {self.table.name}"
            shown = repr(value) if isinstance(value, str) else format_level(value)
            raise DataError(
                message.replace("{row}", location).replace("{value}", shown)
            )

    def evaluate_column(self, node: ast.expr) -> Column:
        return convert_literal(self.evaluate(node))

    def evaluate(self, node: ast.expr) -> Any:
        """Return a Column, or a Python value for a literal."""
        match node:
            case ast.Constant(None | int() | float() | str() as value):
                return value
            case ast.Name(name):
                if name in _CONSTANTS and name not in self.table.columns:
                    return _CONSTANTS[name]
                return self.table.get_column(name)
            case ast.List(elements) | ast.Tuple(elements) | ast.Set(elements):
                return [self.evaluate(element) for element in elements]
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                factor = -1 if isinstance(sign, ast.USub) else 1
                if isinstance(value := self.evaluate(operand), int | float):
                    return factor * value
                return self.apply_function("multiply", node, factor, value)
            case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
                condition = self._evaluate_condition(operand)
                return condition._replace(values=~condition.values)
            case ast.BinOp(left, operation, right) if type(operation) in _ARITHMETIC:
                operands = self.evaluate(left), self.evaluate(right)
                return self.apply_function(
                    _ARITHMETIC[type(operation)], node, *operands
                )
            case ast.BoolOp(operation, operands):
                return self._combine_conditions(isinstance(operation, ast.Or), operands)
            case ast.Compare(left, operations, right):
                pairs = pairwise(map(self.evaluate, [left, *right]))
                results = [
                    self._compare(operation, node, *pair)
                    for operation, pair in zip(operations, pairs, strict=True)
                ]
                values = reduce(operator.and_, (result.values for result in results))
                return Column(values, _combine_missing(*results))
            case ast.IfExp(condition, if_true, if_false):
                return self._choose_branch(condition, if_true, if_false)
            case ast.Call(ast.Name(name), arguments, keywords):
                return self._call(
                    self.aliases.get(name, name), node, arguments, keywords
                )
        raise ExpressionError(f"{ast.unparse(node)!r} is not supported.")

    def _call(
        self,
        name: str,
        node: ast.expr,
        argument_nodes: Sequence[ast.expr],
        keywords: Sequence[ast.keyword],
    ) -> Any:
        argument_count = 3 if name == "where" else _ARGUMENT_COUNTS.get(name)
        method = getattr(self, f"call_{name}", None)
        if argument_count is None and method is None:
            methods = [n.removeprefix("call_") for n in dir(self) if n[:5] == "call_"]
            known = ["where", *methods, *_ARGUMENT_COUNTS]
            raise ExpressionError(
                f"there is no function {name!r}. {format_suggestion(name, known)}"
            )
        if method is None and (keywords or len(argument_nodes) != argument_count):
            raise ExpressionError(
                f"{name}() takes {argument_count} positional argument(s)."
            )
        if name == "where":
            return self._choose_branch(*argument_nodes)
        arguments = [self.evaluate(argument) for argument in argument_nodes]
        if method is None:
            return self.apply_function(name, node, *arguments)
        options = {str(each.arg): self.evaluate(each.value) for each in keywords}
        try:
            signature(method).bind(node, *arguments, **options)
        except TypeError as error:
            raise ExpressionError(f"{name}(): {error}.") from None
        return method(node, *arguments, **options)

    def apply_function(self, name: str, node: ast.expr, *arguments: Any) -> Column:
        """Apply the namespace's function `name` in floating point."""
        columns = [self.call_number(node, argument) for argument in arguments]
        arrays = [column.values for column in columns]
        namespace = get_namespace(*arrays)
        with np.errstate(all="ignore"):
            result = Column(
                getattr(namespace, name)(*arrays), _combine_missing(*columns)
            )
        if namespace is np and not (is_finite := np.isfinite(result.values)).all():
            self.check_rows(
                ~is_finite,
                result,
                f"{ast.unparse(node)} is not finite in {{row}}. Leave such rows out, "
                "or give them a value with where(condition, a, b).",
            )
        return result

    def call_number(self, node: ast.expr, value: Any) -> Column:
        """Convert to floats, since integers overflow without an error."""
        column = convert_literal(value)
        if column.levels is None:
            return Column(column.values.astype(float, copy=False), column.missing)
        numbers = parse_levels(column.levels)
        if self.table.is_traced and np.isnan(numbers).all():
            raise ExpressionError(f"{ast.unparse(node)} needs numbers, not categories.")
        self.check_rows(
            map_levels(column, np.isnan(numbers)),
            column,
            f"{ast.unparse(node)} needs numbers, but finds {{value}} in {{row}}.",
        )
        return Column(map_levels(column, numbers), column.missing)

    def _evaluate_condition(self, node: ast.expr) -> Column:
        column = self.evaluate_column(node)
        if column.is_boolean:
            return column
        column = self.call_number(node, column)
        self.check_rows(
            (column.values != 0) & (column.values != 1),
            column,
            f"{ast.unparse(node)} must be true or false, but is {{value}} in {{row}}.",
        )
        return Column(column.values == 1, column.missing)

    def _combine_conditions(self, is_or: bool, nodes: Sequence[ast.expr]) -> Column:
        """Missing where any operand is, unless isna() or notna() decides the row."""
        evaluator, operands, is_decided = self, [], np.False_
        for node in nodes:
            operands.append(operand := evaluator._evaluate_condition(node))
            decides = operand.values == is_or
            evaluator = evaluator._restrict_rows(~decides & ~_get_missing(operand))
            while isinstance(node, ast.UnaryOp):
                node = node.operand
            name = getattr(getattr(node, "func", None), "id", "")
            if self.aliases.get(name, name) in ("isna", "notna"):
                is_decided = is_decided | decides
        combine = operator.or_ if is_or else operator.and_
        missing = _combine_missing(*operands)
        return Column(
            reduce(combine, (operand.values for operand in operands)),
            None if missing is None else missing & ~is_decided,
        )

    def _compare(self, operation: Any, node: ast.expr, left: Any, right: Any) -> Column:
        if isinstance(operation, ast.In | ast.NotIn):
            result = self.call_isin(node, left, right)
            return result._replace(
                values=result.values ^ isinstance(operation, ast.NotIn)
            )
        if type(operation) not in _COMPARISONS or left is None or right is None:
            raise ExpressionError("test for missing values with isna(x) or notna(x).")
        compare = _COMPARISONS[type(operation)]
        columns = [convert_literal(left), convert_literal(right)]
        missing = _combine_missing(*columns)
        is_equality = compare in (operator.eq, operator.ne)
        if all(column.levels is None for column in columns):
            # A Python number takes the column's type, so 0.1 equals a float32 0.1.
            arrays = (column.values for column in columns)
            operands = [a if a.ndim or is_traced(a) else a.item() for a in arrays]
            return Column(np.True_ & compare(*operands), missing)
        if (keys := self._align_levels(columns, is_equality)) is None:
            keys = [self.call_number(node, column).values for column in columns]
        return Column(compare(*keys), missing)

    def _align_levels(self, columns: list[Column], is_equality: bool) -> Any:
        """Return comparable keys for two operands; None to compare them as numbers."""
        variable, other = sorted(columns, key=lambda column: not column.values.ndim)
        levels, is_literal = variable.levels, not other.values.ndim
        if levels is None:
            return None
        if levels.inferred_type in ("date", "datetime", "datetime64"):
            return [map_levels(c, _convert_dates(c.levels, levels)) for c in columns]
        if other.levels is None:
            if not (
                is_equality and is_literal and np.isnan(parse_levels(levels)).any()
            ):
                return None
            other = convert_literal(format_level(other.values.item()))
        elif not is_equality and variable.order != "ordered":
            if np.isnan(parse_levels(levels)).all():
                raise ExpressionError(
                    "the levels have no order. Use `in`, or an ordered categorical."
                )
            return None
        indices = {format_level(level): index for index, level in enumerate(levels)}
        names = [format_level(level) for level in other.levels]  # ty: ignore[not-iterable]
        if not is_equality or (is_literal and self.check_levels):
            for name in set(names).difference(indices):
                raise DataError(
                    f"No row of {self.table.name} has the level {name!r}. "
                    + format_suggestion(name, indices)
                )
        keys = [
            variable.values,
            map_levels(other, [indices.get(n, -2) for n in names]),
        ]
        return keys if variable is columns[0] else keys[::-1]

    def _choose_branch(self, *nodes: ast.expr) -> Column:
        condition = self._evaluate_condition(nodes[0])
        is_known = ~_get_missing(condition)
        if_true, if_false = (
            self._restrict_rows(mask & is_known).evaluate_column(node)
            for mask, node in zip(
                (condition.values, ~condition.values), nodes[1:], strict=True
            )
        )
        return _select_values(condition, if_true, if_false)

    def call_isin(self, node: ast.expr, value: Any, candidates: Any) -> Column:
        if not isinstance(candidates, list) or not candidates:
            raise ExpressionError("`in` needs a list of values, such as [1, 2].")
        results = [self._compare(ast.Eq(), node, value, each) for each in candidates]
        values = reduce(operator.or_, (result.values for result in results))
        return Column(values, _combine_missing(*results))

    def call_between(self, node: ast.expr, value: Any, left: Any, right: Any) -> Column:
        above = self._compare(ast.GtE(), node, value, left)
        below = self._compare(ast.LtE(), node, value, right)
        return Column(above.values & below.values, _combine_missing(above, below))

    def call_isna(self, node: ast.expr, value: Any) -> Column:
        column = convert_literal(value)
        return Column(_get_missing(column) | np.zeros(column.values.shape, bool))

    def call_notna(self, node: ast.expr, value: Any) -> Column:
        return Column(~self.call_isna(node, value).values)

    def call_fillna(self, node: ast.expr, column: Any, value: Any) -> Column:
        return _select_values(
            self.call_notna(node, column), *map(convert_literal, (column, value))
        )

    def call_clip(
        self, node: ast.expr, value: Any, lower: Any = None, upper: Any = None
    ) -> Column:
        for name, limit in (("maximum", lower), ("minimum", upper)):
            if limit is not None:
                value = self.apply_function(name, node, value, limit)
        return self.call_number(node, value)

    def call_round(self, node: ast.expr, value: Any, decimals: Any = 0) -> Column:
        if not isinstance(decimals, int) or abs(decimals) > 300:
            raise ExpressionError("round() takes a whole number of decimals.")
        column = self.call_number(node, value)
        return column._replace(values=column.values.round(decimals))

    def call_exp10(self, node: ast.expr, value: Any) -> Column:
        return self.apply_function("power", node, 10, value)

    def call_I(self, node: ast.expr, value: Any) -> Any:
        return value

    def call_C(self, node: ast.expr, value: Any) -> Column:
        """Treat the values as categories."""
        return convert_to_categorical(convert_literal(value), ast.unparse(node))

    def call_cut(
        self,
        node: ast.expr,
        value: Any,
        breaks: Any,
        labels: Any = None,
        right: Any = True,
    ) -> Column:
        """Bin into ordered intervals (a, b], or [a, b) if `right` is false."""
        if not (
            isinstance(breaks, list)
            and all(isinstance(limit, int | float) for limit in breaks)
            and len(breaks) > 1
            and all(a < b for a, b in pairwise(breaks))
        ):
            raise ExpressionError("cut() takes a list of increasing numbers.")
        template = "({}, {}]" if right else "[{}, {})"
        names = [template.format(*map(format_level, pair)) for pair in pairwise(breaks)]
        if labels is not None and not (
            isinstance(labels, list)
            and all(isinstance(label, str | int) for label in labels)
            and len(labels) == len(set(labels)) == len(names)
        ):
            raise ExpressionError(f"cut() needs {len(names)} distinct labels.")
        column = self.call_number(node, value)
        namespace = get_namespace(column.values)
        side = "left" if right else "right"
        codes = (
            namespace.searchsorted(namespace.asarray(breaks), column.values, side) - 1
        )
        self.check_rows(
            (codes < 0) | (codes >= len(names)),
            column,
            "cut() has no interval for {value} in {row}. Extend the breaks, to -inf "
            "or inf if need be.",
        )
        codes = namespace.clip(codes, 0, len(names) - 1)
        return Column(codes, column.missing, pd.Index(labels or names), "ordered")


def _convert_dates(levels: pd.Index | None, reference: pd.Index) -> np.ndarray:
    try:
        dates = pd.to_datetime(
            pd.Index(["?"]) if levels is None else levels, format="ISO8601"
        )
    except ValueError, TypeError:
        raise ExpressionError("compare dates with text such as '2024-01-31'.") from None
    if dates.tz is None:
        dates = dates.tz_localize(getattr(reference, "tz", None))
    return dates.as_unit("us").asi8


def _select_values(condition: Column, if_true: Column, if_false: Column) -> Column:
    """Missing where the condition is, or the branch that it selects."""
    branches, levels = [if_true, if_false], None
    present = [branch for branch in branches if branch is not _MISSING] or branches
    level_sets = [branch.levels for branch in present if branch.levels is not None]
    arrays = [(present[0] if each is _MISSING else each).values for each in branches]
    if level_sets:
        if len(level_sets) < len(present):
            raise ExpressionError(
                "the alternatives must both be text, or both numbers."
            )
        levels = pd.Index(list(dict.fromkeys(x for each in level_sets for x in each)))
        arrays = [
            0
            if each.levels is None
            else map_levels(each, levels.get_indexer(each.levels))
            for each in branches
        ]
    where = get_namespace(condition.values, *arrays).where
    missing = where(condition.values, *map(_get_missing, branches))
    missing = missing | _get_missing(condition)
    order = "sorted" if levels is None else "declared"
    return Column(where(condition.values, *arrays), missing, levels, order)


def finalize_column(column: Column, row_count: int, row_mask: Any) -> Column:
    """Broadcast an intermediate result, and restore the invariants of `Column`."""
    namespace = get_namespace(column.values, column.missing)
    values, missing = namespace.broadcast_to(column.values, (row_count,)), None
    if column.missing is not None:
        missing = namespace.broadcast_to(column.missing, (row_count,))
    if column.levels is not None:
        if missing is not None:
            values = namespace.where(missing, -1, values)
            missing = None if namespace is np and not missing.any() else missing
        return column._replace(values=values.astype(np.int32), missing=missing)
    if namespace is not np:
        return Column(values, missing, support=column.support)
    if values.dtype.kind == "f" and row_mask is not None and not is_traced(row_mask):
        missing = (np.isinf(values) & ~row_mask) | (
            False if missing is None else missing
        )
    return build_column(
        np.array(values), None if missing is None else np.array(missing)
    )


def evaluate_expression(
    text: str,
    table: ColumnSource,
    row_mask: Any = None,
    build_evaluator: Callable[..., Evaluator] = Evaluator,
) -> Column:
    """Evaluate `text` on every row of `table`.

    Parameters
    ----------
    text
        An expression in columns, literals, operators and vetted functions.
    row_mask
        The rows in use. An undefined result, such as log(0), raises only there.

    Returns
    -------
    Column
        The result, which is missing where its inputs are.

    Raises
    ------
    SurveyError
        If `text` is malformed, names an unknown column, function or level, or is
        undefined in a row that is in use.
    """
    try:
        if text.lstrip().startswith("~"):
            raise ExpressionError("leave out the ~, or write `not` for a negation.")
        column = build_evaluator(table, row_mask).evaluate_column(
            parse_expression(text)
        )
    except (ExpressionError, OverflowError) as error:
        raise ExpressionError(
            f"The expression {text!r} is not valid: {error}"
        ) from None
    return finalize_column(column, len(table), row_mask)
