"""The internal representation of a column, and the conversion of any input to it."""

from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
lazy import narwhals
lazy import pyarrow as pa

from jaxsurvey.core.errors import DataError
lazy from jaxsurvey.core.tracing import get_namespace, is_traced

TEXT_DTYPE = pd.StringDtype(na_value=np.nan)
_OBJECT_DTYPES = {
    "boolean": np.bool_,
    "integer": np.int64,
    "floating": np.float64,
    "mixed-integer-float": np.float64,
    "decimal": np.float64,
    "empty": np.float64,
}


class Column(NamedTuple):
    """Booleans, numbers or categories, with one mask of missing values.

    Attributes
    ----------
    values
        Booleans, integers or floats; with `levels`, each row's index in them. A
        missing float is NaN, and a missing category is -1.
    missing
        True where the value is missing; None if no value is.
    levels
        The categories, or None. Declared categories need not occur.
    order
        Whether `levels` were "sorted" by value, "declared" by the user, or declared
        as "ordered" from low to high.
    support
        The sorted values that a traced numeric column can take, if they are known.
    """

    values: Any
    missing: Any = None
    levels: pd.Index | None = None
    order: Literal["sorted", "declared", "ordered"] = "sorted"
    support: np.ndarray | None = None

    @property
    def is_boolean(self) -> bool:
        return self.values.dtype == np.bool_

    def select_rows(self, rows: Any) -> Column:
        missing = None if self.missing is None else self.missing[rows]
        return self._replace(values=self.values[rows], missing=missing)

    def recode(self, levels: pd.Index) -> Column:
        """Match categories to `levels` by name. Those not there become -1."""
        assert self.levels is not None
        indices = {format_level(level): k for k, level in enumerate(levels.tolist())}
        codes = [indices.get(format_level(level), -1) for level in self.levels.tolist()]
        table = get_namespace(self.values).asarray(np.array([*codes, -1], np.int32))
        return Column(table[self.values], self.missing, levels, "declared")

    def to_series(self, name: Any = None) -> pd.Series:
        values = self.values
        if self.levels is not None:
            values = pd.Categorical.from_codes(
                values, self.levels, ordered=self.order == "ordered", validate=False
            )
            if self.order == "sorted":
                values = pd.api.extensions.take(
                    self.levels.array, self.values, allow_fill=True
                )
        elif self.missing is not None and self.is_boolean:
            values = pd.arrays.BooleanArray(values, self.missing)
        elif self.missing is not None and values.dtype.kind in "iu":
            values = pd.arrays.IntegerArray(values, self.missing)
        return pd.Series(values, name=name, copy=False)


def format_level(level: object) -> str:
    """The name by which levels are matched across tables: 1, 1.0 and "1" agree."""
    if isinstance(level, float | np.floating) and float(level).is_integer():
        return str(int(level))
    return str(level)


def map_levels(column: Column, values_by_level: Any) -> Any:
    """Give each row its level's value. Missing rows get an arbitrary one."""
    padded = np.append(values_by_level, np.zeros(1, np.asarray(values_by_level).dtype))
    return get_namespace(column.values).asarray(padded)[column.values]


def parse_levels(levels: pd.Index) -> np.ndarray:
    """Convert levels to floats, with NaN for those that are not numbers."""
    values = np.fromiter(levels.tolist(), object, len(levels))
    return np.asarray(pd.to_numeric(values, errors="coerce"), float)


def convert_to_categorical(column: Column, name: str = "a categorical term") -> Column:
    """Declare a column categorical; the levels of a numeric one are sorted."""
    if column.levels is not None:
        order = "ordered" if column.order == "ordered" else "declared"
        return column._replace(order=order)
    if is_traced(column.values, column.missing):
        support = np.array([False, True]) if column.is_boolean else column.support
        if support is None:
            raise DataError(
                f"Inside a study, {name} needs declared levels. Give its codes as "
                'js.Table(..., levels={"g": ["a", "b"]}), or bin numbers with cut().'
            )
        namespace = get_namespace(column.values, column.missing)
        method = "compare_all" if len(support) <= 32 else "scan"
        codes = namespace.searchsorted(support, column.values, method=method)
        if column.missing is not None:
            codes = namespace.where(column.missing, -1, codes)
        return Column(codes, column.missing, pd.Index(support), "declared")
    values = np.atleast_1d(column.values)
    codes, levels = pd.factorize(values, sort=True)
    if column.missing is not None:
        codes = np.where(column.missing, -1, codes)
    return Column(codes.astype(np.int32), column.missing, pd.Index(levels), "declared")


def is_all_finite(values: np.ndarray) -> bool:
    """Test by a dot product, the fastest pass. Overflow gives a false negative."""
    with np.errstate(all="ignore"):
        return bool(np.isfinite(values @ values))


def convert_column(data: Any, name: object) -> Column:
    """Convert a one-dimensional pandas, Polars, Arrow, NumPy or Python sequence.

    None, NaN, NA, NaT, an Arrow null and a masked element all become missing.
    `name` is used in error messages.
    """
    if isinstance(data, Column):
        return _restore_missing(data)
    if isinstance(data, pd.Series | pd.Index):
        data = data.to_numpy() if isinstance(data.dtype, np.dtype) else data.array
    if isinstance(data, np.ndarray):
        return _convert_numpy(data, name)
    if isinstance(data, pd.api.extensions.ExtensionArray):
        return _convert_extension_array(data, name)
    if isinstance(data, list | tuple):
        return _convert_numpy(np.fromiter(data, object, len(data)), name)
    if isinstance(data, pa.Array | pa.ChunkedArray):
        return _convert_arrow(data, name)
    if not hasattr(data, "to_arrow"):
        if is_traced(data):
            return _restore_missing(Column(data))
        return _convert_numpy(np.asarray(data), name)
    series = narwhals.from_native(data, series_only=True)
    if series.dtype in (narwhals.Int128, narwhals.UInt128, narwhals.Object):
        raise _build_type_error(name, series.dtype)
    return _convert_arrow(series.to_arrow(), name)


def _restore_missing(column: Column) -> Column:
    """Derive `missing` from NaN or negative codes; concrete arrays become NumPy's."""
    values, missing = column.values, column.missing
    if is_traced(values, missing):
        if missing is None and column.levels is not None:
            missing = values < 0
        elif missing is None and np.issubdtype(values.dtype, np.floating):
            missing = values != values
        return column._replace(missing=missing)
    values = np.asarray(values)
    if column.levels is not None:
        missing = values < 0 if values.min(initial=0) < 0 else None
    else:
        values, missing, *_ = build_column(
            values, None if missing is None else np.asarray(missing)
        )
    return column._replace(values=values, missing=missing)


def declare_levels(data: Any, levels: Any, name: object) -> Column:
    """Build an ordered categorical from indices in `levels`, or from their names.

    An index of -1 is missing. Anything else that is not in `levels` becomes -2.
    """
    levels = pd.Index([] if isinstance(levels, str) else list(levels))
    if not len(levels) or len(set(map(format_level, levels))) < len(levels):
        raise DataError(f"levels[{name!r}] must be a list of distinct values.")
    column = convert_column(data, name)
    namespace = get_namespace(column.values)
    if column.levels is None:
        codes = column.values
        is_valid = (codes >= -1) & (codes < len(levels)) & (codes % 1 == 0)
    else:
        codes = column.recode(levels).values
        is_valid = codes >= 0
    codes = namespace.where(is_valid, codes, 0).astype(np.int32)
    codes = namespace.where(is_valid, codes, -2)
    if column.missing is not None:
        codes = namespace.where(column.missing, -1, codes)
    return Column(codes, None, levels, "ordered")


def _build_type_error(name: object, dtype: object) -> DataError:
    return DataError(
        f"Column {name!r} has the type {dtype}. Cast it to text or to 64-bit numbers."
    )


def build_column(values: np.ndarray, missing: np.ndarray | None = None) -> Column:
    """Build a numeric or Boolean column, in which NaN is missing too."""
    if missing is not None and not missing.any():
        missing = None
    if values.dtype.kind == "f":
        if missing is not None:
            values = np.where(missing, np.nan, values)
        if not is_all_finite(values) and (is_nan := np.isnan(values)).any():
            missing = is_nan
    return Column(values, missing)


def build_categorical(codes: np.ndarray, levels: Any, order: Any = "sorted") -> Column:
    """Build a categorical column from `codes`, which are -1 where missing."""
    if order == "sorted":
        try:
            permutation = levels.argsort()
        except TypeError:  # text mixed with numbers
            permutation = np.argsort([format_level(level) for level in levels])
        rank = np.full(len(levels) + 1, -1, np.int32)
        rank[permutation] = np.arange(len(levels))
        codes, levels = rank.take(codes), levels[permutation]
    is_plain = isinstance(levels.dtype, np.dtype) and levels.dtype.kind in "bif"
    if not (is_plain or levels.dtype == TEXT_DTYPE):
        levels = list(levels)  # infer the type from the values
    levels = pd.Index(levels, copy=False)
    missing = codes < 0 if codes.min(initial=0) < 0 else None
    return Column(codes.astype(np.int32, copy=False), missing, levels, order)


def _convert_numpy(data: np.ndarray, name: object) -> Column:
    missing = np.ma.getmaskarray(data) if isinstance(data, np.ma.MaskedArray) else None
    data = np.asarray(data, None if data.dtype.isnative else data.dtype.newbyteorder())
    if data.dtype.kind in "biuf":
        return build_column(data, missing)
    if missing is not None:
        data = data.astype(object)
        data[missing] = None
    if data.dtype == object:
        kind = pd.api.types.infer_dtype(data, skipna=True)
        if kind != "string":
            missing = pd.isna(data)
            kind = pd.api.types.infer_dtype(data[~missing])
        if kind in _OBJECT_DTYPES and missing is not None:
            try:
                values = np.where(missing, 0, data).astype(_OBJECT_DTYPES[kind])
                return build_column(values, missing)
            except OverflowError:
                pass  # identifiers beyond 64 bits are categories
    try:
        return build_categorical(*pd.factorize(data))
    except TypeError:
        raise _build_type_error(name, "object, with nested values") from None


def _convert_extension_array(data: Any, name: object) -> Column:
    if isinstance(data, pd.Categorical):
        order = "ordered" if data.ordered else "declared"
        return build_categorical(data.codes, data.categories, order)
    if isinstance(data.dtype, pd.ArrowDtype):
        return _convert_arrow(pa.array(data), name)
    if isinstance(data.dtype, pd.SparseDtype):
        return _convert_numpy(np.asarray(data), name)
    if data.dtype.kind in "biuf":
        dtype = data.dtype.numpy_dtype
        return build_column(data.to_numpy(dtype, na_value=dtype.type(0)), data.isna())
    return build_categorical(*pd.factorize(data))


def _convert_arrow(data: Any, name: object) -> Column:
    dtype = data.type
    if pa.types.is_nested(dtype):
        raise _build_type_error(name, dtype)
    if pa.types.is_dictionary(dtype):
        # An unordered dictionary is a compression, in order of first appearance.
        categorical = data.to_pandas().array
        if dtype.ordered:
            return convert_column(categorical, name)
        categorical = categorical.remove_unused_categories()
        if categorical.categories.dtype.kind in "biuf":
            return _convert_arrow(data.cast(dtype.value_type), name)
        return build_categorical(categorical.codes, categorical.categories)
    if pa.types.is_decimal(dtype) or pa.types.is_null(dtype):
        is_whole = pa.types.is_decimal(dtype) and dtype.scale == 0
        try:
            # Through text, since the direct cast to float64 is not correctly rounded.
            data = data.cast(pa.string()).cast("int64" if is_whole else "float64")
        except pa.ArrowInvalid:
            data = data.cast(pa.string())
    is_boolean = pa.types.is_boolean(data.type)
    if is_boolean or pa.types.is_integer(data.type) or pa.types.is_floating(data.type):
        if not data.null_count:
            return build_column(data.to_numpy(zero_copy_only=False))
        values = data.fill_null(False if is_boolean else 0)
        return build_column(
            values.to_numpy(zero_copy_only=False),
            data.is_null().to_numpy(zero_copy_only=False),
        )
    return convert_column(data.to_pandas(), name)
