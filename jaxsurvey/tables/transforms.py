"""The functions that a formula has beyond an expression's.

Statistics, knots and orthogonal polynomials are learnt from the rows of a fit, and
reused for every other table. Splines, polynomials and contrasts are formulaic's.
"""

import ast
from functools import partialmethod
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy from formulaic.transforms import TRANSFORMS

from jaxsurvey.core.errors import DataError, format_suggestion
from jaxsurvey.core.tracing import get_namespace, is_traced
from jaxsurvey.tables.column import Column, format_level
from jaxsurvey.tables.expression_syntax import ExpressionError
from jaxsurvey.tables.expressions import ColumnSource, Evaluator
from jaxsurvey.tables.formula_syntax import MAX_COLUMNS

_SCHEMES = ("treatment", "SAS", "sum", "helmert", "diff", "poly", "custom")
CONTRAST_NAMES = {f"contr{mark}{name}": name for name in _SCHEMES for mark in "._"}
CONTRAST_NAMES |= {
    name: name.lower() for name in ("Treatment", "Sum", "Helmert", "Diff", "Poly")
}


class Contrast(NamedTuple):
    """A coding scheme of formulaic's `contr`, and its arguments."""

    scheme: str
    arguments: tuple[Any, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()

    def build_coding(
        self, levels: list[Any], *, is_reduced: bool
    ) -> tuple[str, dict[Any, np.ndarray]]:
        """Return the format of a column's name, and each column's value by level."""
        try:
            scheme = getattr(TRANSFORMS["contr"], self.scheme)
            contrast = scheme(*self.arguments, **dict(self.options))
            matrix = contrast.get_coding_matrix(levels, is_reduced)
            columns = {field: matrix[field].to_numpy(float) for field in matrix}
        except Exception as error:
            raise ExpressionError(f"contr.{self.scheme}: {error}") from None
        return contrast.get_factor_format(levels, is_reduced), columns


class CodedColumn(NamedTuple):
    """A categorical column with a coding other than indicators against its first."""

    column: Column
    contrast: Contrast


class Basis(NamedTuple):
    """Several numeric columns by field, for the rows in use only."""

    columns: dict[Any, np.ndarray]
    spans_intercept: bool


def find_level(levels: Any, level: Any) -> int:
    """Return the index of `level` in `levels`, matching by name."""
    names = [format_level(each) for each in levels]
    if format_level(level) not in names:
        raise DataError(
            f"The reference level {level!r} is in no row. "
            + format_suggestion(level, names)
        )
    return names.index(format_level(level))


class FormulaEvaluator(Evaluator):
    """An `Evaluator` that records its statistics in `state`, or reuses those there."""

    aliases = Evaluator.aliases | {
        "factor": "C",
        "as_factor": "C",
        "as_character": "C",
        "cs": "cr",
    }

    def __init__(
        self,
        table: ColumnSource,
        row_mask: Any = None,
        state: dict[str, Any] | None = None,
        *,
        is_fit: bool = True,
    ) -> None:
        super().__init__(table, row_mask)
        self.state = {} if state is None else state
        self.check_levels = is_fit
        self._model_rows: Any = (
            np.ones(len(table), bool) if self.row_mask is None else self.row_mask
        )

    def evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Name(name) if (
                name in CONTRAST_NAMES and name not in self.table.columns
            ):
                return Contrast(CONTRAST_NAMES[name])
            case ast.Call(ast.Name(name), arguments, keywords) if (
                name in CONTRAST_NAMES
            ):
                return Contrast(
                    CONTRAST_NAMES[name],
                    tuple(map(self._evaluate_literal, arguments)),
                    tuple(
                        (str(k.arg), self._evaluate_literal(k.value)) for k in keywords
                    ),
                )
            case ast.Dict():
                return self._evaluate_literal(node)
        return super().evaluate(node)

    def _evaluate_literal(self, node: ast.expr) -> Any:
        try:
            return ast.literal_eval(node)
        except ValueError, TypeError:
            raise ExpressionError(f"{ast.unparse(node)} must be a literal.") from None

    def _learn_statistic(
        self, node: ast.expr, name: str, value: Any, *arguments: Any, **options: Any
    ) -> Column:
        """Apply the namespace's function nan`name` to the rows of the fit."""
        key = f"{name} {ast.dump(node)}"
        if not all(isinstance(a, int | float) for a in (*arguments, *options.values())):
            raise ExpressionError(
                f"the options of {ast.unparse(node)} must be numbers."
            )
        if key not in self.state:
            column = self.call_number(node, value)
            namespace = get_namespace(column[:2], self._model_rows)
            values = namespace.where(self._model_rows, column.values, np.nan)
            if column.missing is not None:
                values = namespace.where(column.missing, np.nan, values)
            if namespace is np and (
                np.isinf(values).any()
                or np.isfinite(values).sum() <= options.get("ddof", 0)
            ):
                raise DataError(f"{ast.unparse(node)} has no finite {name}.")
            function = getattr(namespace, f"nan{name}")
            self.state[key] = namespace.asarray(function(values, *arguments, **options))
        return Column(self.state[key])

    def call_mean(self, node: ast.expr, value: Any) -> Column:
        return self._learn_statistic(node, "mean", value)

    def call_median(self, node: ast.expr, value: Any) -> Column:
        return self._learn_statistic(node, "median", value)

    def call_min(self, node: ast.expr, value: Any) -> Column:
        return self._learn_statistic(node, "min", value)

    def call_max(self, node: ast.expr, value: Any) -> Column:
        return self._learn_statistic(node, "max", value)

    def call_sum(self, node: ast.expr, value: Any) -> Column:
        return self._learn_statistic(node, "sum", value)

    def call_std(self, node: ast.expr, value: Any, ddof: Any = 0) -> Column:
        return self._learn_statistic(node, "std", value, ddof=ddof)

    call_sd = partialmethod(call_std, ddof=1)

    def call_quantile(self, node: ast.expr, value: Any, q: Any) -> Column:
        if not (isinstance(q, int | float) and 0 <= q <= 1):
            raise ExpressionError("quantile() takes one probability, from 0 to 1.")
        return self._learn_statistic(node, "quantile", value, q)

    def call_scale(
        self,
        node: ast.expr,
        value: Any,
        center: Any = True,
        scale: Any = True,
        ddof: Any = 1,
    ) -> Column:
        """Subtract `center` (the mean), and divide by `scale` (root mean square)."""
        center = self.call_mean(node, value) if center is True else center
        centred = self.apply_function("subtract", node, value, center)
        if scale is True:
            squares = self.apply_function("square", node, centred)
            count = self._learn_statistic(
                ast.Tuple([node]), "sum", self.call_notna(node, value)
            )
            df = self.apply_function("subtract", node, count, ddof)
            variance = self.apply_function(
                "divide", node, self.call_sum(node, squares), df
            )
            scale = self.apply_function("sqrt", node, variance)
        return self.apply_function(
            "divide", node, centred, 1 if scale is False else scale
        )

    def call_center(self, node: ast.expr, value: Any) -> Column:
        return self.call_scale(node, value, scale=False)

    def call_standardize(
        self,
        node: ast.expr,
        value: Any,
        center: Any = True,
        rescale: Any = True,
        ddof: Any = 0,
    ) -> Column:
        return self.call_scale(node, value, center, rescale, ddof)

    def _expand_basis(
        self, name: str, node: ast.expr, value: Any, /, *arguments: Any, **options: Any
    ) -> Basis:
        if self.table.is_traced or is_traced(self._model_rows):
            raise ExpressionError(
                f"{name}() learns from the data, so a study cannot compile it. Write "
                "fixed terms such as I(x**2) or maximum(x - 40, 0), or wrap the "
                "estimator in js.simulation.external."
            )
        for option in (*arguments[:1], options.get("df"), options.get("degree")):
            if isinstance(option, int | float) and not 0 <= option <= MAX_COLUMNS // 10:
                raise ExpressionError(
                    f"{name}() takes a df or degree up to {MAX_COLUMNS // 10}."
                )
        if any(isinstance(each, Column) for each in (*arguments, *options.values())):
            raise ExpressionError(f"the options of {name}() must be literals.")
        column = self.call_number(node, value)
        values = np.where(
            False if column.missing is None else column.missing, np.nan, column.values
        )
        values = np.broadcast_to(values, len(self.table))[self._model_rows]
        transform: Any = TRANSFORMS[name]
        state = self.state.setdefault(ast.dump(node), {})
        try:
            with np.errstate(all="ignore"):
                if not np.isfinite(values).all():
                    raise ValueError("a value is missing or infinite.")
                basis = transform(values, *arguments, _state=state, **options)
        except Exception as error:
            raise DataError(
                f"{ast.unparse(node)} cannot be applied to {self.table.name}: {error}"
            ) from None
        metadata = getattr(basis, "__formulaic_metadata__", None)
        if isinstance(basis, dict):
            return Basis(
                dict(basis.items()), bool(metadata and metadata.spans_intercept)
            )
        matrix = np.asarray(basis).T
        fields = metadata.column_names if metadata else range(len(matrix))
        return Basis(dict(zip(fields, matrix, strict=True)), False)

    call_bs = partialmethod(_expand_basis, "bs")
    call_cr = partialmethod(_expand_basis, "cr")
    call_cc = partialmethod(_expand_basis, "cc")
    call_poly = partialmethod(_expand_basis, "poly")

    def call_C(
        self, node: ast.expr, value: Any, contrasts: Any = None, levels: Any = None
    ) -> Any:
        column = super().call_C(node, value)
        if levels is not None:
            column = self._declare_levels(column, levels)
        if isinstance(contrasts, list | dict):
            if getattr(getattr(node, "func", None), "id", "C") != "C":
                return self._declare_levels(column, contrasts)  # factor(x, c(...))
            contrasts = Contrast("custom", (contrasts,))
        if not isinstance(contrasts, Contrast | None):
            raise ExpressionError("C() takes a coding such as contr.treatment('a').")
        return column if contrasts is None else CodedColumn(column, contrasts)

    def _declare_levels(self, column: Column, levels: Any) -> Column:
        if not (
            isinstance(levels, list)
            and all(isinstance(level, str | int | float) for level in levels)
            and len(set(map(format_level, levels))) == len(levels)
        ):
            raise ExpressionError("`levels` must be a list of distinct values.")
        recoded = column.recode(pd.Index(levels))
        self.check_rows(
            recoded.values < 0, column, "`levels` lacks {value}, which is in {row}."
        )
        return recoded

    def call_relevel(self, node: ast.expr, value: Any, ref: Any) -> CodedColumn:
        return CodedColumn(super().call_C(node, value), Contrast("treatment", (ref,)))
