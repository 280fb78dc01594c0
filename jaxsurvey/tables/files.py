"""Read a data file into a data frame."""

import io
import zipfile
from collections.abc import Generator, Iterable, Sequence
from contextlib import contextmanager
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxsurvey.core.errors import DataError, SurveyError, check_choice, format_values
from jaxsurvey.tables import binary
from jaxsurvey.tables.header import match_names
from jaxsurvey.tables.number_parsing import ColumnConverter
from jaxsurvey.tables.text import Cells, clean_cells, split_text, split_worksheet
from jaxsurvey.tables.value_labels import apply_value_labels, attach_labels
lazy from jaxsurvey.tables.frames import LINE, Table

_TYPED_SUFFIXES = (*binary.ARROW_SUFFIXES, *binary.READSTAT_READERS)
_DATA_SUFFIXES = (*_TYPED_SUFFIXES, *binary.WORKBOOK_SUFFIXES, ".csv", ".tsv")
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "zstd"}
_UNSUPPORTED = {
    "an R data file": ".rda .rdata .rds",
    "JSON or JSON Lines": ".json .jsonl .ndjson",
    "an Excel 97, binary Excel or OpenDocument workbook": ".xls .xlsb .ods",
    "an archive other than zip": ".tar .tgz .7z .rar",
    "an SPSS portable file": ".por",
}


def read(
    path: str | Path,
    *,
    numbers: Sequence[str] = (),
    labels: Sequence[str] = (),
    encoding: str | None = None,
    decimal: str | None = None,
    missing: Sequence[str] = (),
    sheet: str | None = None,
    member: str | None = None,
    value_labels: bool | Sequence[str] = False,
) -> pd.DataFrame:
    """Read delimited text, Parquet, Feather, Excel, Stata, SPSS or SAS, by suffix.

    Parameters
    ----------
    path
        A file, which may be compressed or zipped, or a directory of Parquet files.
    numbers, labels
        Columns that must be present, in any case or spacing. `numbers` must be
        numeric. `labels` stay text, unless they are all plain integers.
    encoding
        By default UTF-8, Windows-1252, or what a byte-order mark declares.
    decimal
        "." or ",", for a column that leaves open whether 1,234 exceeds 1000.
    missing
        More cell texts that mean a missing value, such as "-99".
    sheet, member
        A workbook's sheet, by default the first; a zip file's member, by default
        its only data file.
    value_labels
        Replace codes by their labels: in these columns, or with True in each column
        whose values all have one. `frame.attrs` holds the labels in any case.

    Returns
    -------
    pandas.DataFrame
        One row for each record.

    Raises
    ------
    DataError
        If the file is damaged or ambiguous. The message names the line or column.
    """
    if not isinstance(path, str | PathLike):
        raise SurveyError(f"Expected a file's path, not {type(path).__name__}.")
    options = numbers, labels, encoding, decimal, missing, sheet, member
    frame = _read_frame(Path(path), *options, infer_others=True)
    if value_labels:
        names = (
            None if value_labels is True else _list_text("value_labels", value_labels)
        )
        for name in names or ():
            Table(frame, str(path)).get_column(name)
        apply_value_labels(frame, names)
    return frame


def read_for_job(path: Path, **options: Any) -> Table:
    """As `read`, but other columns stay as typed, and errors name the file's lines."""
    return Table(_read_frame(path, **options, infer_others=False), str(path))


def _list_text(option: str, value: Any) -> list[str]:
    is_list = isinstance(value, Iterable) and not isinstance(value, str)
    items = list(value) if is_list else [value]
    if not all(isinstance(item, str) for item in items):
        raise SurveyError(f"`{option}` must be a list of text, not {value!r}.")
    return list(map(str, items))


@contextmanager
def _report_damage(path: Path, suffix: str) -> Generator[None]:
    """Libraries raise many types of exception for a damaged file."""
    try:
        yield
    except SurveyError:
        raise
    except Exception as error:
        raise DataError(f"{path} cannot be read as a {suffix} file: {error}") from None


def _unpack_file(path: Path, member: str | None) -> tuple[Any, str]:
    """Return the uncompressed content, and the suffix that gives its format."""
    # Copying a large file into memory would add a fifth to the time.
    is_large, suffix = path.stat().st_size > 1 << 20, path.suffix.lower()
    content = pa.memory_map(str(path)).read_buffer() if is_large else path.read_bytes()
    if suffix in _CODECS:
        codec = import_module(f"compression.{_CODECS[suffix]}")
        return codec.decompress(content), Path(path.stem).suffix.lower()
    if suffix != ".zip":
        return content, suffix
    archive = zipfile.ZipFile(io.BytesIO(content))
    names = [n for n in archive.namelist() if n[-1] != "/" and "__MACOSX" not in n]
    tables = [name for name in names if name.lower().endswith(_DATA_SUFFIXES)] or names
    if member not in names and (member is not None or len(tables) != 1):
        raise DataError(f"{path} holds {format_values(names)}. Name one as `member`.")
    return archive.read(name := member or tables[0]), Path(name).suffix.lower()


def _read_frame(
    path: Path,
    numbers: Sequence[str] = (),
    labels: Sequence[str] = (),
    encoding: str | None = None,
    decimal: str | None = None,
    missing: Sequence[str] = (),
    sheet: str | None = None,
    member: str | None = None,
    *,
    infer_others: bool,
) -> pd.DataFrame:
    check_choice("decimal mark", decimal, (None, ".", ","))
    numbers, labels = _list_text("numbers", numbers), _list_text("labels", labels)
    required, missing = [*numbers, *labels], _list_text("missing", missing)
    if not path.exists():
        raise DataError(f"There is no file {path}.")
    content, suffix = b"", ".parquet" if path.is_dir() else path.suffix.lower()
    with _report_damage(path, suffix):
        if not path.is_dir():
            content, suffix = _unpack_file(path, member)
    for kind in (
        k for k, suffixes in _UNSUPPORTED.items() if suffix in suffixes.split()
    ):
        raise DataError(
            f"{path} is {kind}, which is not read. Save it as CSV or Parquet."
        )
    if sheet is not None and suffix not in binary.WORKBOOK_SUFFIXES:
        raise DataError(f"{path} is no Excel workbook, so it has no sheet {sheet!r}.")

    if suffix in _TYPED_SUFFIXES:
        if missing or decimal == ",":
            raise DataError(f"{path} stores types, so omit `missing` and `decimal`.")
        with _report_damage(path, suffix):
            if suffix in binary.ARROW_SUFFIXES:
                frame = binary.read_arrow(path if path.is_dir() else content, suffix)
            else:
                frame = binary.read_statistical(content, suffix, path, encoding)
        return _check_typed_frame(frame, numbers, required, path)
    if suffix in binary.WORKBOOK_SUFFIXES:
        with _report_damage(path, suffix):
            values, sheet_names = binary.read_worksheet(content, path, sheet)
        if (
            sheet is None
            and len(sheet_names) > 1
            and max(map(len, values), default=0) < 2
        ):
            names = format_values(sheet_names)
            raise DataError(f"{path} has the sheets {names}. Name one as `sheet`.")
        cells = split_worksheet(values, required, path)
    else:
        cells = split_text(content, encoding, required, path)
    cells = clean_cells(cells, missing, path)
    converter = ColumnConverter(cells, decimal, path)
    columns = converter.convert_columns(numbers, labels, infer_others=infer_others)
    _check_totals_row([columns[name] for name in numbers or columns], cells, path)
    index = None if infer_others else pd.Index(cells.lines, name=LINE)
    return pd.DataFrame(columns, index, copy=False)


def _check_typed_frame(
    frame: pd.DataFrame, numbers: list[str], required: list[str], path: Path
) -> pd.DataFrame:
    names = match_names(list(map(str, frame.columns)), required, path)
    renamed, frame.columns = dict(zip(frame.columns, names, strict=True)), names
    value_labels, titles = (
        {renamed[k]: v for k, v in frame.attrs.get(key, {}).items() if k in renamed}
        for key in ("value_labels", "variable_labels")
    )
    table = Table(attach_labels(frame, value_labels, titles), str(path))
    for name in (name for name in numbers if frame[name].dtype.kind not in "biuf"):
        frame[name] = table.get_numbers(name, allow_missing=True)
    return frame


@np.errstate(all="ignore")
def _check_totals_row(columns: list[Any], cells: Cells, path: Path) -> None:
    """Refuse a last row of totals, which would pass for one very large unit."""
    columns = [c for c in columns if c.dtype.kind in "if" and not np.isnan(c[-1])]
    if all(
        np.isclose(np.nansum(c[:-1]), c[-1], rtol=1e-4, atol=0) for c in columns
    ) and any(c[-1] and np.count_nonzero(np.nan_to_num(c[:-1])) > 3 for c in columns):
        raise DataError(
            f"Line {cells.lines[-1]} of {path} holds the totals of the rows above it. "
            "Remove it."
        )
