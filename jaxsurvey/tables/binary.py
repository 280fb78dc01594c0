"""Files that store their own types: Parquet, Feather, Excel, Stata, SPSS and SAS."""

import io
from importlib import import_module
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
lazy import pyarrow.parquet

from jaxsurvey.core.errors import (
    DataError,
    build_missing_extra_error,
    format_suggestion,
)
from jaxsurvey.tables.column import convert_column
from jaxsurvey.tables.text import decode_text, open_buffer
from jaxsurvey.tables.value_labels import attach_labels

ARROW_SUFFIXES = (".parquet", ".pq", ".feather", ".arrow")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
READSTAT_READERS = {".dta": "dta", ".sav": "sav", ".zsav": "sav", ".xpt": "xport"}
READSTAT_READERS |= {".ssp": "xport", ".sas7bdat": "sas7bdat"}


def _import_extra(module: str, source: object) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise build_missing_extra_error("files", f"Reading {source}") from None


def read_arrow(content: bytes | Path, suffix: str) -> pd.DataFrame:
    """Read a Feather file, or a Parquet file or directory, verifying any checksums."""
    file = content if isinstance(content, Path) else open_buffer(content)
    if suffix in (".feather", ".arrow"):
        table = pa.ipc.open_file(file).read_all()
    else:
        table = pyarrow.parquet.read_table(file, page_checksum_verification=True)
    table.validate(full=True)
    frame = table.to_pandas()
    for name, column in zip(table.column_names, table.columns, strict=True):
        is_rounded = pa.types.is_integer(column.type) and column.null_count
        if is_rounded and name in frame and frame[name].abs().ge(2**53).any():
            frame[name] = convert_column(column, name).to_series().array
    return frame.reset_index(drop=not any(frame.index.names))


def read_statistical(
    content: bytes, suffix: str, path: Path, encoding: str | None
) -> pd.DataFrame:
    """Read codes and labels. SAS keeps value labels in a catalog beside the data."""
    library, kind = _import_extra("pyreadstat", path), READSTAT_READERS[suffix]
    # These formats may declare no encoding. Latin-1 passes their bytes through.
    is_raw = kind in ("dta", "xport")
    frame, metadata = getattr(library, f"read_{kind}")(
        io.BytesIO(content), encoding="ISO-8859-1" if is_raw else encoding
    )

    def decode_value(value: Any) -> Any:
        if is_raw and isinstance(value, str) and not value.isascii():
            return decode_text(value.encode("latin-1"), path, encoding)
        return value

    label_sets = metadata.value_labels
    for catalog in (path.with_name("formats.sas7bcat"), path.with_suffix(".sas7bcat")):
        if kind == "sas7bdat" and catalog.is_file():
            label_sets |= library.read_sas7bcat(catalog, encoding)[1].value_labels
    for name in frame.select_dtypes(["object", "string"]):
        values = {v: decode_value(v) for v in frame[name].dropna().unique()}
        frame[name] = frame[name].map(values | {"": None})
    value_labels = {
        decode_value(name): {decode_value(k): decode_value(v) for k, v in codes.items()}
        for name, key in metadata.variable_to_label.items()
        if (codes := label_sets.get(key) or label_sets.get(key.rstrip("0123456789.")))
    }
    titles = metadata.column_names_to_labels.items()
    titles = {decode_value(name): decode_value(text) for name, text in titles if text}
    return attach_labels(frame.rename(columns=decode_value), value_labels, titles)


def read_worksheet(
    content: bytes, path: Path, sheet: str | None
) -> tuple[list[list[Any]], list[str]]:
    """Return a sheet's cell values, errors such as #DIV/0! too, and all sheet names."""

    def load_cells(*, data_only: bool) -> tuple[list[Any], list[str]]:
        load = _import_extra("openpyxl", path).load_workbook
        book = load(io.BytesIO(content), read_only=True, data_only=data_only)
        if sheet is not None and sheet not in book.sheetnames:
            suggestion = format_suggestion(sheet, book.sheetnames)
            raise DataError(f"{path} has no sheet {sheet!r}. {suggestion}")
        worksheet = book.worksheets[0] if sheet is None else book[sheet]
        worksheet.reset_dimensions()  # some programs record them wrongly
        return list(worksheet.rows), book.sheetnames

    rows, sheet_names = load_cells(data_only=False)
    formulas = {
        cell.coordinate for row in rows for cell in row if cell.data_type == "f"
    }
    rows = load_cells(data_only=True)[0] if formulas else rows
    for cell in (cell for row in rows for cell in row if cell.value is None):
        if cell.data_type == "n" and getattr(cell, "coordinate", None) in formulas:
            raise DataError(
                f"Cell {cell.coordinate} of {path} has a formula without a stored "
                "value. Open the workbook in a spreadsheet program, and save it."
            )
    return [[cell.value for cell in row] for row in rows], sheet_names
