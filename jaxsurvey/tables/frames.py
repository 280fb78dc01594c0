"""A table of checked columns, from a pandas or Polars frame or a mapping of arrays."""

from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from difflib import get_close_matches
from math import prod
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxsurvey.core.errors import (
    DataError,
    SurveyError,
    format_suggestion,
    format_values,
)
from jaxsurvey.core.tracing import get_namespace, is_traced, take
from jaxsurvey.tables.column import (
    Column,
    convert_column,
    convert_to_categorical,
    declare_levels,
    format_level,
    is_all_finite,
    parse_levels,
)
from jaxsurvey.tables.expression_syntax import ExpressionError, parse_expression
from jaxsurvey.tables.expressions import (
    evaluate_expression,
    list_columns,
)
from jaxsurvey.tables.grouping import Labels, compact, cross, drop_unused_levels
from jaxsurvey.tables.sources import copy_source, copy_values, get_length, wrap_frame
from jaxsurvey.tables.value_labels import (
    VALUE_LABELS,
    VARIABLE_LABELS,
    get_level_labels,
)

Frame = Any  # pandas, a mapping of arrays, or any eager frame that Narwhals knows
Key = str | tuple[str, ...]
LINE = "line in file"  # the name of an index that errors should quote
_MAX_SUPPORT_SIZE = 5000
_MAX_TRACED_CELLS = 1_000_000


class Table:
    """Named columns that stand in for a data frame, also inside a compiled study.

    A Table is a JAX pytree whose leaves are its columns, so a study's `generate`
    can return one. `table["y"]` is a column as an array; a categorical column is
    its codes. Errors about the data name the column and the row.

    Parameters
    ----------
    frame
        A mapping of names to one-dimensional arrays, which may be traced; or a
        pandas, Polars or Arrow table.
    name
        What error messages call the table.
    levels
        For each categorical column, its levels in order. The column holds indices
        in them, with -1 for a missing value, or else the levels' names.
    row_mask
        True for the rows that belong to the data. The others are padding, which
        keeps the shape fixed when the number of rows is random.

    Raises
    ------
    DataError
        If the columns differ in length, or a code is not among its levels.

    Examples
    --------
    >>> columns = {"y": [1.5, 2.5, 9.0], "g": [1, 0, 0]}
    >>> table = Table(columns, levels={"g": ["a", "b"]}, row_mask=[True, True, False])
    >>> table.to_frame().to_dict("list")
    {'y': [1.5, 2.5], 'g': ['b', 'a']}
    """

    def __init__(
        self,
        frame: Frame,
        name: str = "the data",
        *,
        levels: Mapping[str, Iterable[Any]] | None = None,
        row_mask: Any = None,
    ) -> None:
        if isinstance(frame, Table):
            is_unchanged = levels is None and row_mask is None
            vars(self).update(vars(frame._drop_padding() if is_unchanged else frame))
        else:
            self._set_source(*copy_source(frame, name), name)
            if not len(self):
                raise DataError(f"There are no rows in {name}.")
        if row_mask is not None:
            mask = self._convert_values(row_mask, "row_mask")
            if not mask.is_boolean or mask.missing is not None:
                raise DataError("`row_mask` must be True or False in every row.")
            self.row_mask = mask.values & (
                True if self.row_mask is None else self.row_mask
            )
        for key, declared in (levels or {}).items():
            column = declare_levels(self.get_column(key), declared, key)
            remedy = "Give each row's index in `levels`, or -1 if it is missing."
            self.raise_if_invalid(
                key, column.values == -2, "has {value}, which `levels` lacks,", remedy
            )
            column = column._replace(values=column.values.clip(-1))
            self._assigned = self._assigned | {key: convert_column(column, key)}

    def _set_source(
        self, source: Any, row_count: int | None, columns: list[Any], name: str
    ) -> None:
        self._source, self._row_count = source, row_count
        self.columns, self.name = columns, name
        self.row_mask: Any = None
        self._converted: dict[Any, Column] = {}  # shared with derived tables
        self._assigned: dict[Any, Column] = {}
        self._gathered_rows: tuple[Table, Any] | None = None  # see `take_rows`
        self._dropped_mask: np.ndarray | None = None  # `row_mask` of the original

    def __len__(self) -> int:
        if self._row_count is None:  # rebuilt from a pytree's leaves
            return np.shape(next(iter(self._source.values())).values)[-1]
        return self._row_count

    def __getitem__(self, name: str) -> Any:
        column = self.get_column(name)
        if column.levels is None and column.missing is not None:
            return get_namespace(column[:2]).where(
                column.missing, np.nan, column.values
            )
        return column.values

    def __contains__(self, name: object) -> bool:
        return name in self.columns

    def __iter__(self) -> Iterator[Any]:
        return iter(self.columns)

    def __repr__(self) -> str:
        return f"Table({format_values(self.columns)})"

    @property
    def is_traced(self) -> bool:
        """Whether a column or the row mask is a JAX tracer."""
        if self._gathered_rows is not None or is_traced(self.row_mask):
            return True
        stored = self._source.values() if isinstance(self._source, dict) else ()
        return any(
            is_traced(*each[:2]) if isinstance(each, Column) else is_traced(each)
            for each in (*stored, *self._assigned.values())
        )

    def named(self, name: str) -> Table:
        table = copy(self)
        table.name = name
        return table

    def to_frame(self) -> pd.DataFrame:
        """Return the rows of `row_mask` as a pandas frame."""
        return self._drop_padding().frame

    def _drop_padding(self) -> Table:
        """Select the rows of `row_mask`, unless the table is traced."""
        if self.row_mask is None or self.is_traced:
            return self
        row_mask = np.asarray(self.row_mask)
        table = Table(self.rows(np.flatnonzero(row_mask)), self.name)
        table._dropped_mask = row_mask
        return table

    def take_rows(self, indices: Any, row_mask: Any = None) -> Table:
        """Gather rows of a concrete table. `indices` and `row_mask` may be traced.

        Under a trace, the levels of every column are those of the whole table.
        """
        if not is_traced(indices):
            return Table(self.rows(np.asarray(indices)), self.name, row_mask=row_mask)
        table = Table.__new__(Table)
        table._set_source({}, len(indices), self.columns, self.name)
        table._gathered_rows, table.row_mask = (self, indices), row_mask
        return table

    def _get_supported_column(self, name: str) -> Column:
        """Return a column with its distinct values, if they may be categories."""
        column = self.get_column(name)
        if column.levels is not None or column.support is not None or self.is_traced:
            return column
        present = (
            column.values if column.missing is None else column.values[~column.missing]
        )
        if len(support := pd.unique(present)) > _MAX_SUPPORT_SIZE:
            return column
        return column._replace(support=np.sort(support))

    @property
    def index(self) -> pd.Index:
        """The row labels of a pandas frame; otherwise 0, 1, 2 and so on."""
        is_pandas = isinstance(self._source, pd.DataFrame)
        return self._source.index if is_pandas else pd.RangeIndex(len(self))

    @property
    def frame(self) -> pd.DataFrame:
        """Every column, as a pandas frame."""
        return self.rows(slice(None))

    def rows(self, indices: Any) -> pd.DataFrame:
        """Select rows by position, as a pandas frame."""
        if self.is_traced:
            raise SurveyError(
                f"This step needs the values of {self.name}, which are traced inside a "
                "study. Wrap the estimator in js.simulation.external."
            )
        source, names = self._source, self._assigned
        if isinstance(source, pd.DataFrame):
            frame = source.iloc[indices]
        elif isinstance(source, dict):
            frame, names = pd.DataFrame(index=self.index[indices]), self.columns
        else:
            frame = wrap_frame(source, self.name)[indices].to_pandas()
            for name in frame.select_dtypes("category"):
                frame[name] = self.column(name).array[indices]
        for name in names:
            frame[name] = self.get_column(name).select_rows(indices).to_series().array
        return frame if names is self._assigned else frame.reset_index(drop=True)

    def _build_unknown_column_error(self, name: object) -> DataError:
        return DataError(
            f"There is no column {name!r} in {self.name}. "
            + format_suggestion(name, self.columns)
        )

    def get_column(self, name: str) -> Column:
        """Return a column in the internal representation, converting it once."""
        if not isinstance(name, str | int):
            raise self._build_unknown_column_error(name)
        if name in self._assigned:
            return self._assigned[name]
        if self._gathered_rows is not None:
            parent, indices = self._gathered_rows
            column = parent._get_supported_column(name)
            missing = None if column.missing is None else take(column.missing, indices)
            return column._replace(values=take(column.values, indices), missing=missing)
        if name not in self._converted:
            if (count := self.columns.count(name)) > 1:
                raise DataError(
                    f"There are several columns named {name!r} in {self.name}."
                )
            if not count:
                raise self._build_unknown_column_error(name)
            source = self._source
            if not isinstance(source, pd.DataFrame | dict):
                source = wrap_frame(source, self.name)
            column = convert_column(source[name], name)
            if is_traced(*column[:2]):
                return column  # a cached tracer could outlive its trace
            self._converted[name] = column
        return self._converted[name]

    def column(self, name: str) -> pd.Series:
        """Return a column as a Series whose type does not depend on the input's."""
        return self.get_column(name).to_series(name).set_axis(self.index)

    def assign(self, columns: Mapping[str, Any], row_mask: Any = None) -> Table:
        """Derive a table with more columns, or with some replaced.

        Parameters
        ----------
        columns
            For each name, an expression, a column's name, a number, or one value for
            each row. An expression may use the names before it.
        row_mask
            The rows in use. An undefined result, such as log(0), raises only there.
        """
        table = self
        for name, definition in columns.items():
            if isinstance(definition, bool | int | float | np.number | np.bool_):
                column = convert_column(np.full(len(self), definition), name)
            elif not isinstance(definition, str):
                column = table._convert_values(definition, name)
            elif definition in table.columns:
                column = table.get_column(definition)
            else:
                column = table._evaluate(definition, row_mask, allow_constant=True)
            table = copy(table)
            table._assigned = table._assigned | {name: column}
            if name not in table.columns:
                table.columns = [*table.columns, name]
        return table

    def _evaluate(self, text: str, row_mask: Any, *, allow_constant: bool) -> Column:
        """Evaluate an expression, unless it is more likely a misspelt column name."""
        try:
            names = list_columns(parse_expression(text), self.columns)
            is_valid = all(name in self.columns for name in names)
        except ExpressionError:
            names, is_valid = None, False
        if not is_valid:
            has_operator = any(symbol in text for symbol in "<>=")
            is_close = get_close_matches(text, map(str, self.columns), 1, 0.8)
            is_text = names is None and not any(symbol in text for symbol in "()*+&|")
            if not has_operator and (is_close or is_text):
                raise self._build_unknown_column_error(text)
        elif not names and not allow_constant:
            raise self._build_unknown_column_error(text)
        return evaluate_expression(text, self, row_mask)

    def _convert_values(self, values: Any, parameter: str) -> Column:
        """Convert one value for each row. A Series is aligned on a pandas index."""
        if isinstance(values, Column):
            return values
        if isinstance(values, pd.Series) and isinstance(self._source, pd.DataFrame):
            index = self.index
            if not values.index.equals(index) and len(values) == len(index):
                if not (values.index.is_unique and index.isin(values.index).all()):
                    raise DataError(
                        f"The index of `{parameter}` is not that of {self.name}."
                    )
                values = values.reindex(index)
        mask, length = self._dropped_mask, get_length(values)
        if mask is not None and length == len(mask):
            return convert_column(
                convert_column(values, parameter).select_rows(mask), parameter
            )
        if length != len(self):
            raise DataError(
                f"`{parameter}` must be a column's name, an expression, or "
                f"{len(self):,} values: one for each row."
            )
        is_series = isinstance(values, pd.Series)
        values = values.copy(deep=True) if is_series else copy_values(values)
        return convert_column(values, parameter)

    def resolve(
        self, variable: Any, parameter: str, row_mask: Any = None
    ) -> tuple[Table, str]:
        """Return a table that holds `variable`, and its column name there.

        Parameters
        ----------
        variable
            A column's name, an expression such as "age >= 40", or one value a row.
        parameter
            The caller's name for it, which also names values that have none.
        row_mask
            The rows in use. An undefined result, such as log(0), raises only there.
        """
        if not isinstance(variable, str):
            name = getattr(variable, "name", None)
            name = name if name and isinstance(name, str) else parameter
            return self.assign({name: self._convert_values(variable, parameter)}), name
        if variable in self.columns:
            return self, variable
        column = self._evaluate(variable, row_mask, allow_constant=False)
        return self.assign({variable: column}), variable

    def list_variables(self, expression: str) -> list[str]:
        """List the columns that a column name or a valid expression uses."""
        if expression in self.columns:
            return [expression]
        return list_columns(parse_expression(expression), self.columns)

    def check_boolean_outcome(self, outcome: Any, row_mask: np.ndarray) -> None:
        """Refuse a Series such as `frame.x > 0`, which is False where x is missing."""
        name = getattr(outcome, "name", None)
        if not isinstance(name, str) or name not in self.columns or self.is_traced:
            return
        column, missing = (
            self._convert_values(outcome, name),
            self.get_missing_mask(name),
        )
        if not column.is_boolean:
            return
        is_test = (column.values == missing).all() or (column.values != missing).all()
        if column.missing is not None or not is_test:
            hidden = missing if column.missing is None else missing & ~column.missing
            self.raise_if_invalid(
                name,
                hidden & row_mask,
                "has no value",
                "A comparison in pandas counts that as False. Pass an expression such "
                f'as "{name} > 0", which is missing where {name!r} is.',
            )

    def get_value_labels(self, name: str) -> dict[Any, str]:
        """Return the text of each labelled code that occurs in a column; {} if none."""
        labels = self._get_attribute(VALUE_LABELS, name)
        if not labels or self.is_traced:
            return {}
        return get_level_labels(
            self.get_labels(name, allow_missing=True).levels, labels
        )

    def get_variable_label(self, name: str) -> str | None:
        """Return the description that the file gave a column, if any."""
        return self._get_attribute(VARIABLE_LABELS, name)

    def _get_attribute(self, key: str, name: str) -> Any:
        if name in self._assigned or not isinstance(self._source, pd.DataFrame):
            return None
        return self._source.attrs.get(key, {}).get(name)

    def is_numeric(self, name: str) -> bool:
        return self.get_column(name).levels is None

    def format_row(self, row: int) -> str:
        has_lines = self.index.name == LINE
        return f"row {row + 1}" + (f" (line {self.index[row]})" if has_lines else "")

    def raise_if_invalid(
        self, column: str, invalid_mask: np.ndarray, template: str, remedy: str = ""
    ) -> None:
        """Raise for the first invalid row. `template` may show its value as {value}.

        Under a trace nothing is known, so the caller must set a status instead.
        """
        if self.row_mask is not None:
            invalid_mask = invalid_mask & self.row_mask
        if is_traced(invalid_mask) or not invalid_mask.any():
            return
        row = int(invalid_mask.argmax())
        value = self.get_column(column).select_rows([row]).to_series().iloc[0]
        shown = repr(value) if isinstance(value, str) else format_level(value)
        location = self.format_row(row)
        if (other_count := int(invalid_mask.sum()) - 1) > 0:
            location += f", and likewise in {other_count:,} more"
        raise DataError(
            f"Column {column!r} of {self.name} {template.replace('{value}', shown)} "
            f"in {location}. {remedy}".strip()
        )

    def get_numbers(self, name: str, *, allow_missing: bool = False) -> np.ndarray:
        """Return finite doubles, with NaN for missing values if they are allowed."""
        values, missing, levels, *_ = self.get_column(name)
        if levels is not None:
            numbers = np.append(parse_levels(levels), np.nan)
            if self.is_traced and np.isnan(numbers).all():
                raise DataError(f"Column {name!r} of {self.name} holds no numbers.")
            values = take(numbers, values)
            self.raise_if_invalid(
                name,
                (values != values) & ~self.get_missing_mask(name),
                "has {value}, which is not a number,",
            )
        values = values.astype(float, copy=False)
        if is_traced(values, missing):
            return (
                values
                if missing is None
                else get_namespace(values, missing).where(missing, np.nan, values)
            )
        if missing is not None:
            values = np.where(missing, np.nan, values)
        if not is_all_finite(values):
            self.raise_if_invalid(name, np.isinf(values), "is infinite")
        if missing is not None and not allow_missing:
            self.raise_if_invalid(name, missing, "has no value")
        return values

    def check_mistyped_numbers(
        self, name: str, levels: pd.Index, *, allow_codes: bool = False
    ) -> None:
        """Refuse text that may be numbers: mistyped in a few rows, or zero-padded.

        With `allow_codes`, zero-padded text is accepted as categories if it has at
        most 20 levels, with at least 10 rows a level on average.
        """
        column = self.get_column(name)
        if len(levels) <= 2 or column.order != "sorted" or column.levels is None:
            return
        numeric_share = 1 - np.isnan(parse_levels(levels)).mean()
        is_code = len(levels) <= min(20, len(self) / 10)
        if 0.75 <= numeric_share < 1:
            self.get_numbers(name, allow_missing=True)
        elif numeric_share == 1 and not (allow_codes and is_code):
            is_padded = column.levels.astype(str).str.match(r"[+-]?0\d")
            quoted = name if str(name).isidentifier() else f"`{name}`"
            self.raise_if_invalid(
                name,
                take(np.append(is_padded, False), column.values),
                "has {value}, which may be a number or a code,",
                f"Write number({quoted}) for numbers, or C({quoted}) for categories.",
            )

    def get_missing_mask(self, name: str) -> np.ndarray:
        missing = self.get_column(name).missing
        return np.zeros(len(self), bool) if missing is None else missing.copy()

    def match(self, name: str, levels: Iterable[object]) -> np.ndarray:
        """Each row's index in `levels`, by name; -1 if it is missing or not there."""
        column = convert_to_categorical(self.get_column(name), repr(name))
        return column.recode(pd.Index(list(levels), object, tupleize_cols=False)).values

    def positive(self, name: str) -> np.ndarray:
        values = self.get_numbers(name)
        self.raise_if_invalid(name, values <= 0, "is {value}", "It must be positive.")
        return values

    def get_labels(self, name: str, *, allow_missing: bool = False) -> Labels:
        """Return the levels that occur: in a categorical's own order, or sorted.

        A traced column has all its declared levels.
        """
        column = self.get_column(name)
        values = column.values
        if column.missing is not None and not allow_missing:
            self.raise_if_invalid(name, column.missing, "has no value")
        if is_traced(*column[:2]):
            codes, _, levels, *_ = convert_to_categorical(column, repr(name))
            return Labels(codes, pd.Index(levels, name=name))
        if (
            column.levels is None
            and column.missing is None
            and values.dtype.kind == "i"
        ):
            minimum, maximum = int(values.min()), int(values.max())
            if maximum - minimum < len(values):
                keys = values - np.int64(minimum) if minimum else values
                codes, distinct = compact(keys, maximum - minimum + 1)
                return Labels(codes, pd.Index(distinct + minimum, name=name))
        codes, levels = drop_unused_levels(convert_to_categorical(column))
        return Labels(codes, levels.rename(name))


def cross_columns(table: Table, key: Key, row_mask: np.ndarray) -> Labels:
    """Number the combinations of the columns `key` that occur in `row_mask`.

    Other rows get the code of the first row in `row_mask`. Under a trace every
    combination of levels is kept, and a missing value has the first level.
    """
    names, codes, level_arrays = [key] if isinstance(key, str) else list(key), None, []
    if names and (table.is_traced or is_traced(row_mask)):
        return _cross_declared_levels(table, names)
    is_every_row = row_mask.all()
    for name in names:
        inner, levels = table.get_labels(name, allow_missing=True)
        if inner.min() < 0:
            table.raise_if_invalid(name, (inner < 0) & row_mask, "has no value")
        if not is_every_row:
            inner = np.where(row_mask, inner, inner[row_mask.argmax()])
        elif codes is None:
            codes, level_arrays = inner, [levels]
            continue
        outer = np.zeros_like(inner) if codes is None else codes
        codes, outer_codes, inner_codes = cross(outer, inner, len(levels))
        level_arrays = [each[outer_codes] for each in level_arrays]
        level_arrays.append(levels[inner_codes])
    if codes is None:
        raise SurveyError("Name at least one column.")
    if len(level_arrays) == 1:
        return Labels(codes, level_arrays[0])
    return Labels(codes, pd.MultiIndex.from_arrays(level_arrays))


def _cross_declared_levels(table: Table, names: list[str]) -> Labels:
    columns = [table.get_labels(name, allow_missing=True) for name in names]
    if (cell_count := prod(len(each.levels) for each in columns)) > _MAX_TRACED_CELLS:
        raise SurveyError(
            f"{format_values(names)} have {cell_count:,} combinations of levels, and a "
            f"study can have {_MAX_TRACED_CELLS:,}. Combine them in one column."
        )
    codes = columns[0].codes.clip(0)
    if len(columns) == 1:
        return Labels(codes, columns[0].levels)
    for inner, levels in columns[1:]:
        codes = codes * len(levels) + inner.clip(0)
    return Labels(codes, pd.MultiIndex.from_product([each.levels for each in columns]))


def format_key(level: Any) -> str:
    return (
        ", ".join(map(format_level, level))
        if isinstance(level, tuple)
        else format_level(level)
    )


def _flatten_table(table: Table) -> tuple[tuple[Any, ...], Any]:
    """Return the leaves and the schema. Only integers and Booleans need a mask."""
    leaves, schema = [], []
    is_rebuilt = table._row_count is None  # its leaves may be batched, or no arrays
    for name in table.columns:
        try:
            is_stored = is_rebuilt and name not in table._assigned
            column = table._source[name] if is_stored else table.get_column(name)
        except DataError:
            continue  # a nested or duplicate column, which no estimator can use
        values, missing, levels, order, support = column
        if not is_stored and missing is not None:
            if levels is None and np.issubdtype(values.dtype, np.floating):
                values, missing = table[name], None
            missing = missing if levels is None else None
        leaves.append((values, missing))
        levels, support = (
            None if a is None else tuple(a.tolist()) for a in (levels, support)
        )
        schema.append((name, levels, order, support))
    return (tuple(leaves), table.row_mask), (table.name, tuple(schema))


def _unflatten_table(static: Any, children: Any) -> Table:
    (name, schema), (leaves, row_mask) = static, children
    source = {
        key: Column(
            *arrays,
            None if levels is None else pd.Index(levels),
            order,
            None if support is None else np.array(support),
        )
        for (key, levels, order, support), arrays in zip(schema, leaves, strict=True)
    }
    table = Table.__new__(Table)
    table._set_source(source, None, list(source), name)
    table.row_mask = row_mask
    return table


jax.tree_util.register_pytree_node(Table, _flatten_table, _unflatten_table)
