"""Model matrices from formulas, with nothing dropped or recoded in silence."""

import ast
import operator
from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from itertools import chain, product
from math import prod
from typing import Any

import numpy as np
import pandas as pd
lazy from scipy.linalg import qr

from jaxsurvey.core.errors import DataError, SurveyError
from jaxsurvey.core.padding import allocate_aligned, pad
from jaxsurvey.core.tracing import get_namespace, is_traced
from jaxsurvey.tables.expression_syntax import ExpressionError
from jaxsurvey.tables.expressions import evaluate_expression
from jaxsurvey.tables.factors import (
    Block,
    EvaluatedFactor,
    evaluate_factor,
    list_factor_columns,
    plan_blocks,
)
from jaxsurvey.tables.formula_syntax import (
    MAX_COLUMNS,
    Factor,
    format_term,
    parse_terms,
    split_formula,
)
from jaxsurvey.tables.frames import Table
from jaxsurvey.tables.transforms import FormulaEvaluator


def parse_model_formula(formula: str) -> tuple[str, str]:
    """Return the outcome and the predictors of a formula that must have both."""
    outcome, predictors = split_formula(formula)
    if outcome is None:
        raise SurveyError(f"The formula {formula!r} needs an outcome before a ~.")
    return outcome, predictors


def parse_predictors(formula: str) -> str:
    """Return the predictors of a formula that must have no outcome."""
    outcome, predictors = split_formula(formula)
    if outcome is not None:
        raise SurveyError(f"Write the predictors alone, without {outcome!r}.")
    return predictors


def list_variables(
    expression: str, table: Table, *, only_required: bool = True
) -> list[str]:
    """List the columns of predictors, an outcome or an offset.

    With `only_required`, columns whose missing values the expression handles itself,
    as in `fillna(x, 0)`, are left out.
    """
    if expression in table.columns:
        return [expression]
    try:
        used_factors = set(chain(*parse_terms(expression)))
    except SurveyError:  # arithmetic, such as "size / 100"
        used_factors = set(chain(*parse_terms(f"I({expression})")))
    names = (
        list_factor_columns(factor, table, only_required=only_required)
        for factor in used_factors
    )
    return sorted(set(chain(*names)))


def list_term_factors(predictors: str) -> dict[str, set[str]]:
    """Return the labels of each term's factors; none for the intercept."""
    return {format_term(t): {f.label for f in t} for t in parse_terms(predictors)}


def evaluate_outcome(
    expression: str, table: Table, row_mask: np.ndarray
) -> tuple[Table, str]:
    """Return a table that holds an outcome or offset, and its column name there."""
    if (name := expression.strip("`")) in table.columns:
        return table, name
    column = evaluate_expression(expression, table, row_mask, FormulaEvaluator)
    table = table.assign({expression: column})
    table.raise_if_invalid(
        expression, table.get_missing_mask(expression) & row_mask, "has no value"
    )
    return table, expression


@contextmanager
def _name_formula_in_errors(predictors: str) -> Generator[None]:
    try:
        yield
    except (ExpressionError, OverflowError) as error:
        raise SurveyError(
            f"The formula {predictors.strip()!r} is not valid: {error}"
        ) from None


def _get_source_column(factor: Factor) -> str | None:
    """Return the column whose values are the levels, as in `g` or `C(g)`."""
    node = factor.tree
    while True:
        match node:
            case ast.Name(name):
                return name
            case ast.Call(ast.Name(name), [argument, *_]) if (
                FormulaEvaluator.aliases.get(name, name) in ("C", "relevel")
            ):
                node = argument
            case _:
                return None


def _build_block(
    block: Block, evaluated: dict[Factor, EvaluatedFactor], row_count: int
) -> list[tuple[str, Any]]:
    """Multiply the factors' columns in every combination, the first varying fastest."""
    if not block:
        return [("Intercept", np.ones(row_count))]
    parts = [evaluated[f].build_columns(f.label, is_reduced=r) for f, r in block]
    if len(parts) == 1:
        return parts[0]
    columns = []
    for combination in product(*parts[::-1]):
        names, values = zip(*combination[::-1], strict=True)
        with np.errstate(all="ignore"):
            column = reduce(operator.mul, values)
        if isinstance(column, np.ndarray) and not np.isfinite(column).all():
            raise DataError(f"{':'.join(names)} overflows. Rescale its columns.")
        columns.append((":".join(names), column))
    return columns


@dataclass(frozen=True, eq=False)
class Encoder:
    """Turns rows into model columns, with the levels and statistics of a fit.

    Attributes
    ----------
    names
        The name of each model column.
    terms
        The indices of each term's columns. The intercept's term is "1".
    levels
        The levels of each table column that enters as categories.
    reference_levels
        The level that each factor's indicators are compared with.
    """

    predictors: str
    names: list[str]
    terms: dict[str, list[int]]
    levels: dict[str, pd.Index]
    reference_levels: dict[str, Any]
    blocks: list[Block]
    factor_levels: dict[Factor, pd.Index]
    state: dict[str, Any]

    @property
    def intercept(self) -> int | None:
        return 0 if self.blocks[0] == () else None

    @classmethod
    def fit(
        cls, predictors: str, table: Table, row_mask: np.ndarray | None = None
    ) -> tuple[Encoder, list[np.ndarray]]:
        """Learn levels and statistics from the rows of `row_mask`, and encode them.

        Parameters
        ----------
        predictors
            The right-hand side of a formula.
        row_mask
            A mask of rows; by default all.

        Returns
        -------
        tuple
            The encoder, and one array for each model column. Under a trace the
            arrays have every row of the table.

        Raises
        ------
        SurveyError
            If the formula is not valid, a value is missing or not finite, or there
            are more than 2,000 columns.
        """
        parsed_terms, state = parse_terms(predictors), {}
        if any(Factor("Intercept") in term for term in parsed_terms):
            raise DataError(
                "Rename the column 'Intercept': that is the constant's name."
            )
        row_mask, row_count = _count_rows(table, row_mask)
        with _name_formula_in_errors(predictors):
            evaluated = {
                factor: evaluate_factor(factor, table, row_mask, state, None)
                for factor in dict.fromkeys(chain(*parsed_terms))
            }
            spanning = {f for f, value in evaluated.items() if value.spans_intercept}
            plans = list(plan_blocks(parsed_terms, spanning))
            _check_width(predictors, parsed_terms, plans, evaluated)
            columns, terms = [], {}
            for term, blocks in zip(parsed_terms, plans, strict=True):
                start = len(columns)
                for block in blocks:
                    columns += _build_block(block, evaluated, row_count)
                terms[format_term(term)] = list(range(start, len(columns)))
        names = [name for name, _ in columns]
        if len(set(names)) < len(names):
            name, count = Counter(names).most_common(1)[0]
            raise DataError(f"{predictors!r} makes {count} columns named {name!r}.")

        blocks = list(chain(*plans))
        reduced = {factor for factor, is_reduced in chain(*blocks) if is_reduced}
        factor_levels, levels, reference_levels = {}, {}, {}
        for factor, value in evaluated.items():
            if value.levels is None:
                continue
            factor_levels[factor] = value.levels
            if (source := _get_source_column(factor)) is not None:
                levels[source] = value.levels.rename(source)
            if (
                factor in reduced
                and (index := value.find_reference_index()) is not None
            ):
                reference_levels[source or factor.label] = value.levels.tolist()[index]
        encoder = cls(
            predictors,
            names,
            terms,
            levels,
            reference_levels,
            blocks,
            factor_levels,
            state,
        )
        return encoder, [values for _, values in columns]

    def encode(
        self, table: Table, row_mask: np.ndarray | None = None
    ) -> list[np.ndarray]:
        """Encode another table's rows of `row_mask`. A new level raises DataError."""
        row_mask, row_count = _count_rows(table, row_mask)
        with _name_formula_in_errors(self.predictors):
            evaluated = {
                factor: evaluate_factor(
                    factor, table, row_mask, self.state, self.factor_levels
                )
                for factor in dict(chain(*self.blocks))
            }
        blocks = (_build_block(block, evaluated, row_count) for block in self.blocks)
        return [values for _, values in chain(*blocks)]


def _count_rows(table: Table, row_mask: Any) -> tuple[Any, int]:
    """Return the rows in use, or None for all, and the length of a model column."""
    if table.row_mask is not None:
        row_mask = table.row_mask if row_mask is None else row_mask & table.row_mask
    if row_mask is None or table.is_traced or is_traced(row_mask):
        return row_mask, len(table)
    row_count = int(np.count_nonzero(row_mask))
    return None if row_count == len(table) else np.asarray(row_mask), row_count


def _check_width(
    predictors: str,
    terms: Sequence[tuple[Factor, ...]],
    plans: list[list[Block]],
    evaluated: dict[Factor, EvaluatedFactor],
) -> None:
    for term in terms:
        if (level_count := prod(evaluated[f].width for f in term)) > MAX_COLUMNS:
            raise SurveyError(
                f"The term {format_term(term)!r} has {level_count:,} levels, and a "
                f"model can have {MAX_COLUMNS:,} columns."
            )
    width = sum(
        prod(evaluated[factor].width - is_reduced for factor, is_reduced in block)
        for block in chain(*plans)
    )
    if not 0 < width <= MAX_COLUMNS:
        raise SurveyError(
            f"{predictors!r} makes {width:,} columns, not 1 to {MAX_COLUMNS:,}."
        )


def find_redundancy_error(x: np.ndarray, names: Sequence[str]) -> DataError | None:
    """Return an error for the first dependent row of `x`, of shape (columns, rows)."""
    residual_norms = np.zeros(len(x))
    residual_norms[: min(x.shape)] = np.abs(np.diag(qr(x.T, mode="r")[0]))
    is_redundant = residual_norms <= 1e-5 * np.linalg.norm(x, axis=1)
    if not is_redundant.any():
        return None
    return DataError(
        f"The column {names[int(is_redundant.argmax())]!r} is constant, or a "
        "combination of those before it. Remove it."
    )


def build_centred_matrix(
    columns: Sequence[np.ndarray],
    row_mask: np.ndarray,
    padded_length: int,
    intercept: int | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Stack `columns`, less their approximate means if there is an intercept.

    Returns
    -------
    tuple
        The matrix (columns, padded_length), which is zero outside `row_mask`, and T
        in beta = T gamma, where gamma are the coefficients of the centred columns.
        Traced columns are not centred, so that T is a constant.
    """
    uncentring_matrix = np.eye(len(columns))
    if is_traced(row_mask, *columns):
        namespace = get_namespace(row_mask, columns)
        x = namespace.where(row_mask, namespace.stack(columns), 0.0)
        return pad(x, padded_length, 0), uncentring_matrix
    x = allocate_aligned((len(columns), padded_length))
    indices = slice(len(row_mask)) if row_mask.all() else np.flatnonzero(row_mask)
    x[:, len(row_mask) if row_mask.all() else 0 :] = 0.0
    for j, values in enumerate(columns):
        if len(values) == len(row_mask):
            values = values[indices]
        subsample = values[:: max(1, len(values) // 1000)]
        centre = 0.0 if intercept in (None, j) else subsample.mean()
        if isinstance(indices, slice):
            np.subtract(values, centre, out=x[j, indices])
        else:
            x[j, indices] = values - centre
        if intercept is not None:
            uncentring_matrix[intercept, j] -= centre
    return x, uncentring_matrix
