"""Find a table's header, never by skipping a row of data, and name the columns."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

from jaxsurvey.core.errors import DataError, format_suggestion

HEADER_ROW_LIMIT = 100
MISSING_NUMBERS = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", ".")
_is_number = re.compile(r"[-+−]?[.,]?\d[\d.,\s]*([eE][-+]?\d+)?").fullmatch
_is_year = re.compile(r"(19|20)\d\d").fullmatch


class Row(NamedTuple):
    cells: list[str]
    line: int  # on which the row ends

    @property
    def filled_count(self) -> int:
        return len(self.cells) - self.cells.count("")


def fold_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _count_names_over_numbers(row: Row, body: list[Row]) -> int:
    """Count the cells that are text or a year, above numbers that are not years."""
    columns = zip(row.cells, *(each.cells for each in body), strict=False)
    count, blanks = 0, {"", *MISSING_NUMBERS}
    for cell, *below in columns:
        values = set(below) - blanks
        is_name = not _is_number(cell) or (
            _is_year(cell) and not any(map(_is_year, values))
        )
        count += bool(
            is_name and cell not in blanks and values and all(map(_is_number, values))
        )
    return count


def _may_be_data(previous: Row, row: Row, body: list[Row]) -> bool:
    """Whether `row` may be data under the header `previous`, which has fewer names."""
    if any(_is_number(cell) and not _is_year(cell) for cell in row.cells):
        return True
    columns = zip(row.cells, *(each.cells for each in body), strict=False)
    if any(cell and cell in below for cell, *below in columns):
        return True
    return previous.line + 1 == row.line and not _count_names_over_numbers(row, body)


def find_header(
    rows: Sequence[Row], required: Sequence[str], source: object
) -> tuple[Row, list[Row], int]:
    """Return the header, the rows below it, and how many `required` names it has.

    The header is the first row with the most required names. Failing that, it is the
    first that is as full as a typical row, or an earlier one if that may be data.
    """
    rows = [Row([cell.strip() for cell in cells], line) for cells, line in rows]
    if not (rows := [row for row in rows if row.filled_count]):
        raise DataError(f"{source} is empty.")
    names = set(map(fold_name, required))
    counts = [len(names and names & set(map(fold_name, row.cells))) for row in rows]
    # A title may be one of the names.
    index = max(range(len(rows)), key=lambda k: (counts[k], rows[k].filled_count > 1))
    if not counts[index]:
        lower_half = rows[len(rows) // 2 :]
        filled_count = median_low(row.filled_count for row in lower_half)
        filled_count = max(filled_count, min(2, max(r.filled_count for r in rows)))
        width = max(len(row.cells) for row in lower_half)
        fits = [r.filled_count >= filled_count and len(r.cells) <= width for r in rows]
        index = fits.index(max(fits))
        while index and _may_be_data(rows[index - 1], rows[index], rows[index + 1 :]):
            index -= 1
    return rows[index], rows[index + 1 :], max(counts)


def name_columns(
    header: Row, body: list[Row], required: Sequence[str], source: object
) -> list[str]:
    """Name the columns. Without `required` names, refuse a doubtful header."""
    remedy = "Or name a column of the header in `numbers` or `labels`."
    numbers = [cell for cell in header.cells if _is_number(cell)]
    if not required and numbers and not all(map(_is_year, numbers)):
        codes = [int(cell) for cell in numbers if cell.isdecimal() and len(cell) < 9]
        is_series = codes == sorted(set(codes)) and len(codes) == len(numbers) > 1
        if not is_series or len(numbers) == len(header.cells):
            raise DataError(
                f"Line {header.line} of {source} has numbers, and no header above it. "
                f"Add one. {remedy}"
            )
    is_text = len(body) > 2 and not any(map(_is_number, body[0].cells))
    if not required and is_text and _count_names_over_numbers(body[0], body[1:]) > 1:
        raise DataError(
            f"Line {body[0].line} of {source} has text over columns of numbers, like "
            f"units or a second header. Keep one header line. {remedy}"
        )
    return match_names(header.cells, required, source)


def match_names(
    header: Sequence[str], required: Sequence[str], source: object
) -> list[str]:
    """Spell the header as in `required` where only case or spacing differs."""
    names = [cell or f"column {k}" for k, cell in enumerate(header, 1)]
    for name in (name for name in required if name not in names):
        indices = [k for k, n in enumerate(names) if fold_name(n) == fold_name(name)]
        if not indices:
            suggestion = format_suggestion(name, names)
            raise DataError(f"{source} has no column {name!r}. {suggestion}")
        for k in indices:
            if names[k] in required:
                raise DataError(
                    f"{name!r} and {names[k]!r} are one column of {source}."
                )
            names[k] = name
    for name, count in Counter(names).items():
        if count > 1:
            raise DataError(f"{source} has {count} columns named {name!r}. Rename one.")
    return names
