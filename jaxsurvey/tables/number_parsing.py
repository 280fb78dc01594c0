"""Convert each column of text to numbers or Booleans, strictly, on its own evidence."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxsurvey.core.errors import DataError, warn
from jaxsurvey.tables.column import TEXT_DTYPE
from jaxsurvey.tables.header import MISSING_NUMBERS, fold_name
from jaxsurvey.tables.text import Cells, replace_by_null

_GROUPING = {mark: f"[{other} \u00a0\u202f\u2009'’]" for mark, other in (".,", ",.")}
_NUMBER = {
    mark: rf"^[-+−]?((\d+|[1-9]\d{{0,2}}({grouping}\d{{3}})+)([{mark}]\d*)?"
    rf"|[{mark}]\d+)([eE][-+]?\d+)?$"
    for mark, grouping in _GROUPING.items()
}
_CODE = r"^(0\d+(\.\d+)?|-?\d{16,})$"  # a number would lose zeros or digits
_INTEGER = r"^(0|-?[1-9]\d{0,14})$"
_ANSWER_LIST = r"^\d\d?(,[1-9]\d?)*$"
_is_word = re.compile(r"(?!true$|false$).*[a-df-z]", re.IGNORECASE).match


def _match_cells(text: Any, pattern: str, if_null: bool = True) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(text, pattern).fill_null(if_null))


def _convert_to_array(text: Any, dtype: str) -> np.ndarray:
    chunks = text.cast(dtype).chunks
    return np.concatenate([chunk.to_numpy(zero_copy_only=False) for chunk in chunks])


def _cast_plain_numbers(text: Any, dtypes: Sequence[str]) -> np.ndarray | None:
    """Cast a column of plain numbers, unless a cell may be a code or is infinite."""
    for dtype in dtypes:
        with suppress(pa.ArrowInvalid):
            text[:100].cast(dtype)  # a failing cast formats an error for every cell
            values = _convert_to_array(text, dtype)
            small_count = np.count_nonzero((values < 1e15) & (values > -1e15))
            is_long = (
                pc.greater(pc.binary_length(text), 1)
                if dtype == "int64"
                else values >= 1
            )
            is_padded = pc.any(pc.and_(pc.starts_with(text, "0"), is_long)).as_py()
            is_plain = small_count + text.null_count == len(text) and not is_padded
            return values if is_plain else None
    return None


def _parse_by_mark(text: Any, marks: str) -> dict[str, np.ndarray]:
    """Return the numbers under each decimal mark that suits every cell."""
    values_by_mark = {}
    for mark in (mark for mark in marks if _match_cells(text, _NUMBER[mark]).all()):
        plain = pc.replace_substring_regex(text, _GROUPING[mark], "")
        plain = pc.replace_substring(pc.replace_substring(plain, mark, "."), "−", "-")
        is_whole = _match_cells(plain, r"^-?\d{1,18}$").all()
        values_by_mark[mark] = _convert_to_array(
            plain, "int64" if is_whole else "float64"
        )
    return values_by_mark


class ColumnConverter:
    """Converts the columns of one file, and raises for any that is ambiguous."""

    def __init__(self, cells: Cells, decimal: str | None, source: object) -> None:
        self.cells, self.marks, self.source = cells, decimal or ".,", source
        self.sample = pa.concat_arrays(
            [text[:100].combine_chunks() for text in cells.columns.values()]
        )
        # Decimal commas elsewhere never decide a value, but make 1.234 ambiguous.
        self.has_decimal_commas = cells.separator == ";" or (
            cells.separator != "," and self._has_cell(r"^[-\d.]+,(\d\d?|\d{4,})$")
        )

    def _has_cell(self, pattern: str) -> bool:
        return bool(_match_cells(self.sample, pattern, False).any())

    def _build_error(self, name: str, row: int, problem: str) -> DataError:
        value, line = self.cells.columns[name][row].as_py(), self.cells.lines[row]
        return DataError(
            f"Column {name!r} of {self.source} has {value!r} in row {row + 1} "
            f"(line {line}), which {problem}"
        )

    def convert_columns(
        self, numbers: Sequence[str], labels: Sequence[str], *, infer_others: bool
    ) -> dict[str, Any]:
        converted, with_na = {}, {}
        has_na = (
            infer_others and not self.cells.has_quoted_na and self._has_cell("^NA$")
        )
        for name, text in self.cells.columns.items():
            values = None
            if name in numbers or (infer_others and name not in labels):
                values = self._convert_values(name, is_required=name in numbers)
                if has_na and pc.any(pc.equal(text, "NA")).as_py():
                    with_na[values is None] = name
            elif name in labels:
                codes = replace_by_null(text, MISSING_NUMBERS)
                if codes.null_count < len(text) and _match_cells(codes, _INTEGER).all():
                    values = _convert_to_array(codes, "int64")
            converted[name] = (
                TEXT_DTYPE.__from_arrow__(text) if values is None else values
            )
            if values is None and (infer_others or name in labels):
                self._warn_of_spellings(name, text if name in labels else text[:2000])
        if len(with_na) == 2:
            warn(
                f"In {self.source}, NA is missing in {with_na[False]!r} but a label in "
                f'{with_na[True]!r}. Pass missing=["NA"], or name that in `labels`.'
            )
        return converted

    def _warn_of_spellings(self, name: str, text: Any) -> None:
        """Warn of two labels that differ only in case, width or a final period."""
        spellings, distinct = {}, text.drop_null().unique()
        for label in distinct.to_pylist() if len(distinct) <= 300 else ():
            key = fold_name(label).rstrip(".").replace("’", "'")
            if len(key) > 2 and (other := spellings.setdefault(key, label)) != label:
                return warn(
                    f"Column {name!r} of {self.source} has both {other!r} and "
                    f"{label!r}. They are separate levels unless spelt alike."
                )

    def _convert_values(self, name: str, *, is_required: bool) -> Any:
        """Return numbers or Booleans; None for a column that stays text."""
        text, floats = self.cells.columns[name], self.cells.floats.get(name)
        first = text[0].as_py() or ""
        if not is_required and _is_word(first) and first not in MISSING_NUMBERS:
            return None
        if floats is not None:
            text = pc.if_else(np.isfinite(floats), pa.scalar("0", text.type), text)
        is_point = self.marks == "." or (
            self.marks != "," and not self.has_decimal_commas
        )
        dtypes = ("int64", "float64")[: 1 + is_point]
        if text.null_count or (values := _cast_plain_numbers(text, dtypes)) is None:
            text = replace_by_null(text, MISSING_NUMBERS)
            if text.null_count == len(text):
                return np.full(len(text), np.nan) if is_required else None
            if (values := _cast_plain_numbers(text, dtypes)) is None:
                values = self._parse_cells(name, text, is_required=is_required)
        if values is None or floats is None:
            return values
        return np.where(np.isfinite(floats), floats, values)

    def _parse_cells(self, name: str, text: Any, *, is_required: bool) -> Any:
        if _match_cells(text, "^(?i:true|false)$").all():
            flags = pc.match_substring(text, "true", ignore_case=True).to_numpy()
            return pd.array(flags, "boolean") if text.null_count else flags
        if not is_required and _match_cells(text, _CODE, False).any():
            return None
        may_be_list = self.cells.separator == "," and len(self.cells.columns) > 1
        may_be_list &= not is_required and self.marks != ","
        if may_be_list and _match_cells(text, _ANSWER_LIST).all():
            return None
        if not (values := _parse_by_mark(text, self.marks)) and is_required:
            fits = max((_match_cells(text, _NUMBER[m]) for m in self.marks), key=np.sum)
            problem = "is not a number like the others. Correct it, or leave it empty."
            raise self._build_error(name, int(fits.argmin()), problem)
        if len(values) < 2 or not (differs := abs(values["."] - values[","]) > 0).any():
            return next(iter(values.values()), None)
        for grouping, mark in (",.", ".,"):  # 2,300.25 shows the whole file's format
            if self._has_cell(rf"^-?\d{{1,3}}([{grouping}]\d{{3}})+[{mark}]\d+$"):
                return values[mark]
        row = int(differs.argmax())
        if self.has_decimal_commas or "," in text[row].as_py():
            problem = f"could be {values['.'][row]:g} or {values[','][row]:g}."
            raise self._build_error(
                name, row, f'{problem} Set `decimal` to "." or ",".'
            )
        return values["."]
