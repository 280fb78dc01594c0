"""Decode text, and split delimited text or a worksheet's rows into columns."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice, zip_longest
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from bs4 import UnicodeDammit

from jaxsurvey.core.errors import DataError
from jaxsurvey.tables.header import HEADER_ROW_LIMIT, Row, find_header, name_columns

_SAMPLE_LENGTH = 1 << 20
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")


class Cells(NamedTuple):
    """Columns of text, the line number of each row, and a worksheet's exact floats."""

    columns: dict[str, Any]
    lines: np.ndarray
    separator: str = ""
    floats: Mapping[str, np.ndarray] = {}
    has_quoted_na: bool = False  # which shows that NA is meant as a label


def decode_text(content: Any, source: object, encoding: str | None = None) -> str:
    """Decode by `encoding`, or else as UTF-8, Windows-1252 or what a BOM declares."""
    with suppress(ValueError, LookupError, TypeError):
        if encoding or not content:
            return str(content, encoding or "utf-8").encode().decode("utf-8-sig")
        raw: Any = memoryview(content).cast("B")
        result = UnicodeDammit(raw, user_encodings=["utf-8", "cp1252"])
        if len(result.tried_encodings) <= 2:  # any later one is a guess
            return result.unicode_markup or ""
    raise DataError(
        f"{source} cannot be read as {encoding or 'Unicode or Windows-1252'}. Name its "
        "`encoding`, or give it the suffix of its format."
    )


def _parse_rows(text: str, separator: str, source: object) -> Iterator[Row]:
    lines = (line[0] for line in _LINE.finditer(text))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    with suppress(csv.Error):
        yield from (Row(cells, reader.line_num) for cells in reader)
        return
    raise DataError(f"Line {reader.line_num} of {source} is inside an unclosed quote.")


def _check_quotes(text: str, rows: list[Row], separator: str, source: object) -> None:
    """Refuse a stray quote, which would join all rows up to the next into one cell."""
    lines, start = _LINE.findall(text), rows[0].line
    for row in rows[1:]:
        try:
            if row.line > start + 1:
                record = lines[start : row.line]
                list(csv.reader(record, delimiter=separator, strict=True))
        except csv.Error:
            raise DataError(
                f"Line {start + 1} of {source} opens a quote that is never closed, or "
                "not at the end of a cell."
            ) from None
        start = row.line


def _score_separator(sample: str, separator: str, required: Sequence[str]) -> Any:
    """Prefer the separator whose header has the required names and fits most rows."""
    with suppress(DataError):
        rows = list(islice(_parse_rows(sample, separator, ""), HEADER_ROW_LIMIT))
        header, body, match_count = find_header(rows, required, "")
        excess = np.array([len(row.cells) - len(header.cells) for row in body] or [0])
        is_wide = len(header.cells) > 1 or (sample[0] == '"' and excess.min() == 1)
        is_regular = is_wide and np.isin(excess, (0, 1)).mean() >= 0.5
        return match_count, is_regular, is_wide, (excess == 0).mean(), -header.line
    return (-1,)


def _transpose_rows(
    rows: Iterable[Row], names: list[str], source: object
) -> tuple[dict[str, Any], np.ndarray]:
    """Refuse ragged rows, unless they differ only by empty cells after the last."""
    rows, width = [row for row in rows if "".join(row.cells).strip()], len(names)
    for cells, line in rows:
        if len(cells) < width or "".join(cells[width:]).strip():
            raise DataError(
                f"Line {line} of {source} has {len(cells)} fields where the header has "
                f"{width}: {cells!r:.80}. Correct or remove that line."
            )
    columns = {
        name: pa.chunked_array([[row.cells[k] for row in rows]], pa.large_string())
        for k, name in enumerate(names)
    }
    return columns, np.array([row.line for row in rows], int)


def split_worksheet(
    values: Sequence[Sequence[Any]], required: Sequence[str], source: object
) -> Cells:
    """Split rows of cell values. A float keeps its value under any decimal mark."""
    grid = list(zip(*zip_longest(*values), strict=True))
    rows = [Row(list(map(_format_cell, row)), k) for k, row in enumerate(grid, 1)]
    header, body, _ = find_header(rows[:HEADER_ROW_LIMIT], required, source)
    names = name_columns(header, body, required, source)
    columns, lines = _transpose_rows(rows[header.line :], names, source)
    floats = {}
    for k, name in enumerate(names):
        cells = (grid[line - 1][k] for line in lines)
        numbers = np.array([c if isinstance(c, float) else np.nan for c in cells])
        floats |= {name: numbers} if np.isfinite(numbers).any() else {}
    return Cells(columns, lines, "", floats)


def _format_cell(value: object) -> str:
    is_whole = isinstance(value, float) and value.is_integer()
    return "" if value is None else str(int(value) if is_whole else value)


def split_text(
    content: Any, encoding: str | None, required: Sequence[str], source: object
) -> Cells:
    """Split delimited text. A bare NA is null in a column whose text is quoted."""
    text = decode_text(content, source, encoding)
    sample = text[:_SAMPLE_LENGTH]
    if "\0" in text or re.match(
        r'\s*(\[\s*)?\{\s*"|<\?xml|(?i:<!doctype|<html)', sample
    ):
        raise DataError(
            f"{source} is not delimited text: it holds NUL characters, JSON or markup. "
            'Give it the suffix of its format, or pass encoding="utf-16-le" for UTF-16.'
        )
    separators = ",;\t|" + " " * bool(re.match(r'"[^"\n]*" "', sample))
    separator = max(separators, key=lambda s: _score_separator(sample, s, required))
    top = list(islice(_parse_rows(sample, separator, source), HEADER_ROW_LIMIT))
    header, body, _ = find_header(top, required, source)
    body = body[: len(body) - (len(text) > len(sample))]  # the last may be cut short
    if body and all(len(row.cells) == len(header.cells) + 1 for row in body):
        if not any(row.cells[-1] for row in body):
            header.cells.append("")
        elif text[0] == '"' or (separator != "," and all(r.cells[-1] for r in body)):
            header.cells.insert(0, "")  # the row names of R's write.table
    names = name_columns(header, body, required, source)

    has_quotes = '"' in text
    with suppress(pa.ArrowInvalid):
        utf8 = (
            content if text.isascii() and len(text) == len(content) else text.encode()
        )
        table = _parse_with_arrow(utf8, names, header.line, separator, has_quotes)
        line_count = header.line + len(table)
        if not has_quotes or (
            text.count("\n") + (text[-1] != "\n") == line_count
            and f'{separator} "' not in text
        ):
            columns = {name: _restore_na(table[name], sample) for name in names}
            lines = np.arange(header.line + 1, line_count + 1)
            return Cells(columns, lines, separator, {}, '"NA"' in sample)
    # Arrow gives no line numbers, which ragged rows and multi-line cells need.
    rows = [
        row for row in _parse_rows(text, separator, source) if row.line >= header.line
    ]
    _check_quotes(text, rows, separator, source)
    columns, lines = _transpose_rows(rows[1:], names, source)
    if text[0] == '"' and '"NA"' not in text:
        columns = {n: replace_by_null(c, ["NA"]) for n, c in columns.items()}
    return Cells(
        {n: _restore_na(c, sample) for n, c in columns.items()}, lines, separator
    )


def open_buffer(content: Any) -> pa.BufferReader:
    """Copy Python's memory, whose release on an Arrow thread can deadlock at exit."""
    if not isinstance(content, pa.Buffer):
        (stream := pa.BufferOutputStream()).write(content)
        content = stream.getvalue()
    return pa.BufferReader(content)


def _parse_with_arrow(
    utf8: Any, names: list[str], skip_rows: int, separator: str, has_quotes: bool
) -> pa.Table:
    return pyarrow.csv.read_csv(
        open_buffer(utf8),
        pyarrow.csv.ReadOptions(
            use_threads=False, skip_rows=skip_rows, column_names=names
        ),
        pyarrow.csv.ParseOptions(
            delimiter=separator, newlines_in_values=has_quotes, ignore_empty_lines=False
        ),
        pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(names, pa.large_string()),
            null_values=["NA"],
            strings_can_be_null=has_quotes,
            quoted_strings_can_be_null=False,
        ),
    )


def _restore_na(column: Any, sample: str) -> Any:
    """Make a bare NA a label again, unless the column quotes all text, as R does."""
    if not column.null_count:
        return column
    labels = column.drop_null()[:100].unique().to_pylist()
    plain = [label for label in labels if not re.search(r'[",;\t|\n]|^$', label)]
    is_quoted = f'"{plain[0]}"' in sample if plain else sample[0] == '"'
    return column if is_quoted else column.fill_null("NA")


def replace_by_null(text: Any, values: Sequence[str]) -> Any:
    return pc.if_else(pc.is_in(text, pa.array(values, text.type)), None, text)


def _find_smallest_byte(text: Any) -> int:
    """Return the smallest signed byte: negative unless `text` is ASCII."""
    data = (np.frombuffer(chunk.buffers()[2] or b"", np.int8) for chunk in text.chunks)
    return min((int(each.min(initial=127)) for each in data), default=127)


def clean_cells(cells: Cells, missing: list[str], source: object) -> Cells:
    """Trim cells, and drop empty rows and the empty columns that have no name."""
    columns, keep = {}, np.zeros(len(cells.lines), bool)
    for k, (name, text) in enumerate(cells.columns.items(), 1):
        if (smallest := _find_smallest_byte(text)) < 0:
            text = pc.utf8_normalize(pc.utf8_trim_whitespace(text), "NFC")
        elif smallest <= ord(" "):
            text = pc.ascii_trim_whitespace(text)
        is_filled = np.True_
        if missing or not pc.min(pc.binary_length(text)).as_py():
            is_filled = np.asarray(pc.not_equal(text, "").fill_null(True))
            text = replace_by_null(text, ["", *missing])
        if is_filled.any() or name != f"column {k}":
            columns[name], keep = text, keep | is_filled
    if not keep.any():
        raise DataError(f"{source} has a header but no rows.")
    floats = {
        name: np.where(columns[name].is_valid(), values, np.nan)[keep]
        for name, values in cells.floats.items()
    }
    columns = columns if keep.all() else {n: c.filter(keep) for n, c in columns.items()}
    return cells._replace(columns=columns, lines=cells.lines[keep], floats=floats)
