"""Export results to Markdown, LaTeX, HTML and Excel, with user text escaped."""

import html
import io
import re
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsurvey.core.errors import SurveyError, build_missing_extra_error, check_count
from jaxsurvey.tables.frames import format_key
from jaxsurvey.tables.output import write_durably

type OutputPath = str | PathLike[str]

MAX_EXCEL_ROWS, MAX_EXCEL_COLUMNS, MAX_EXCEL_CHARACTERS = 1_048_576, 16_384, 32_767
_MIN_PVALUE = 0.001
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]+")
# Python-Markdown has no backslash escape for these. "<" before a digit opens no tag.
_MARKDOWN_ENTITIES = re.compile(r"[&>~$]|<(?!\d)|^=")
_MARKDOWN_PUNCTUATION = re.compile(r"[\\`*_\[\]{}|]|^[-+#]")
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # After a row's closing \\, these would be parsed as its arguments.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "`": r"\textasciigrave{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "†": r"\textdagger{}",
        "≤": r"$\leq$",
        "≥": r"$\geq$",
        "√": r"$\surd$",
        "∝": r"$\propto$",
    }
)


class Cell(NamedTuple):
    """The text of a table cell. Excel stores `value` instead, if there is one."""

    text: str
    value: float | None = None
    number_format: str = "General"


class FormattedTable(NamedTuple):
    """A table of unescaped text, whose first `label_count` columns are row labels."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    label_count: int
    notes: Sequence[str] = ()


def format_number(value: float, digits: int) -> Cell:
    """Round to `digits` decimals, or to one significant digit if that would give 0.

    >>> [format_number(value, 2).text for value in (1234.567, 0.00012, 1.2e-9)]
    ['1,234.57', '0.0001', '1.2e-09']
    """
    if not np.isfinite(value):
        return Cell("" if np.isnan(value) else str(value))
    if value != 0 and round(value, digits) == 0:
        if abs(value) < 1e-6:
            return Cell(f"{value:.1e}", float(value), "0.0E+00")
        digits = -int(np.floor(np.log10(abs(value))))
    number_format = f"#,##0.{'0' * digits}".removesuffix(".")
    return Cell(f"{value:z,.{digits}f}", float(value), number_format)


def format_pvalue(pvalue: float) -> Cell:
    """Round to three decimals, with a bound in place of 0.000.

    >>> [format_pvalue(pvalue).text for pvalue in (0.04321, 1e-9)]
    ['0.043', '<0.001']
    """
    if np.isnan(pvalue):
        return Cell("")
    text = f"<{_MIN_PVALUE}" if pvalue < _MIN_PVALUE else f"{pvalue:.3f}"
    return Cell(text, float(pvalue), f'[<{_MIN_PVALUE}]"<{_MIN_PVALUE}";0.000')


def _format_value(column: str, value: Any, digits: int) -> Cell:
    if isinstance(value, bool | np.bool_):
        return Cell("yes" if value else "no")
    if not isinstance(value, Real):
        return Cell("" if value is None or value is pd.NA else str(value))
    number = float(value)
    if column == "pvalue":
        return format_pvalue(number)
    if column.split("_")[-1] == "df":
        digits = 0 if number.is_integer() else 1
    return format_number(number, 0 if isinstance(value, Integral) else digits)


def format_frame(
    frame: pd.DataFrame, digits: int, title: str = "", notes: Sequence[str] = ()
) -> FormattedTable:
    """Format each value of `frame`. Its index, unless a range, gives row labels."""
    index = frame.index
    is_unlabelled = isinstance(index, pd.RangeIndex) and index.name is None
    label_count = 0 if is_unlabelled else index.nlevels
    names = [format_key(name) for name in frame.columns]
    columns = [
        [Cell(format_key(label)) for label in index.get_level_values(level)]
        for level in range(label_count)
    ]
    for name, (_, values) in zip(names, frame.items(), strict=True):
        columns.append([_format_value(name, value, digits) for value in values])
    header = ["" if name is None else str(name) for name in index.names[:label_count]]
    rows = list(zip(*columns, strict=True))
    return FormattedTable(title, [*header, *names], rows, label_count, notes)


def _remove_control_characters(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(" ", text).strip()


def _escape_markdown(text: str) -> str:
    text = _MARKDOWN_PUNCTUATION.sub(r"\\\g<0>", _remove_control_characters(text))
    text = re.sub(r"^(\d+)([.)])(?= |$)", r"\1\\\2", text)  # an ordered list's marker
    return _MARKDOWN_ENTITIES.sub(lambda match: f"&#{ord(match[0])};", text)


def escape_latex(text: str) -> str:
    """Escape `text` so that LaTeX typesets it literally."""
    text = _remove_control_characters(text).translate(_LATEX_ESCAPES)
    return re.sub(r"-(?=-)", "-{}", text)  # two hyphens would form a dash ligature


def _escape_html(text: str) -> str:
    return html.escape(_remove_control_characters(text))


def _escape_rows(
    table: FormattedTable, escape: Callable[[str], str]
) -> list[list[str]]:
    """Escape the header and the rows. The text of a number needs no escaping."""
    rows = [table.header, *([cell.text for cell in row] for row in table.rows)]
    return [
        [text if re.fullmatch(r"-?[\d,.]+\d", text) else escape(text) for text in row]
        for row in rows
    ]


def render_markdown(table: FormattedTable) -> str:
    """Render a pipe table, between its title and its notes."""
    rows = _escape_rows(table, _escape_markdown)
    value_count = len(table.header) - table.label_count
    rows.insert(1, [":--"] * table.label_count + ["--:"] * value_count)
    body = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    blocks = [_escape_markdown(table.title), body, *map(_escape_markdown, table.notes)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def render_latex(table: FormattedTable) -> str:
    """Render a `table` environment, with the rules of the booktabs package."""
    header, *rows = (
        " & ".join(re.sub(r"^-(?=\d)", "$-$", text) for text in row) + r" \\"
        for row in _escape_rows(table, escape_latex)
    )
    alignment = ("l" * table.label_count).ljust(len(table.header), "r")
    lines = [r"\begin{table}", r"\centering"]
    if table.title:
        lines.append(rf"\caption{{{escape_latex(table.title)}}}")
    lines += [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule"]
    lines += [*rows, r"\bottomrule", r"\end{tabular}"]
    lines += [rf"\par{{\footnotesize {escape_latex(note)}}}" for note in table.notes]
    return "\n".join([*lines, r"\end{table}", ""])


def render_html(table: FormattedTable) -> str:
    """Render an ASCII `<table>` element, so that it suits a page in any encoding."""
    header, *rows = _escape_rows(table, _escape_html)

    def render_row(tag: str, row: Sequence[str]) -> str:
        cells = (
            f'<{tag} style="padding:0.2em 0.6em;text-align:'
            f'{"left" if index < table.label_count else "right"}">{text}</{tag}>'
            for index, text in enumerate(row)
        )
        return f"<tr>{''.join(cells)}</tr>"

    rule = "1px solid"
    lines = ['<table style="border-collapse:collapse">']
    if table.title:
        lines.append(f"<caption>{_escape_html(table.title)}</caption>")
    lines.append(f'<thead style="border-top:{rule};border-bottom:{rule}">')
    lines += [render_row("th", header), "</thead>"]
    lines.append(f'<tbody style="border-bottom:{rule}">')
    lines += [*(render_row("td", row) for row in rows), "</tbody>"]
    if table.notes:
        notes = "<br>".join(map(_escape_html, table.notes))
        cell = f'<td colspan="{len(header)}"><small>{notes}</small></td>'
        lines.append(f"<tfoot><tr>{cell}</tr></tfoot>")
    text = "\n".join([*lines, "</table>", ""])
    return text.encode("ascii", "xmlcharrefreplace").decode()


def _write_excel_cell(sheet: Any, row: int, column: int, cell: Cell) -> Any:
    target = sheet.cell(row, column)
    if cell.value is not None:
        target.value, target.number_format = cell.value, cell.number_format
    elif text := _remove_control_characters(cell.text):
        if len(text) > MAX_EXCEL_CHARACTERS:
            raise SurveyError(
                f"An Excel cell holds {MAX_EXCEL_CHARACTERS:,} characters, but the "
                f"text in row {row}, column {column} has {len(text):,}. Shorten it."
            )
        target.value = text
        # openpyxl infers a formula from "=..." and an error value from "#N/A".
        target.data_type, target.quotePrefix = "s", True
    return target


def render_excel(sheets: dict[str, FormattedTable]) -> bytes:
    """Render a workbook with one table in each sheet, from row 2 down."""
    try:
        from openpyxl import Workbook
        from openpyxl.styles import Alignment, Font
        from openpyxl.utils import get_column_letter
    except ImportError:
        raise build_missing_extra_error("files", "Excel export") from None
    workbook = Workbook()
    workbook.remove(workbook.active)
    bold, right = Font(bold=True), Alignment(horizontal="right")
    for name, table in sheets.items():
        rows = [[Cell(text) for text in table.header], *table.rows]
        row_count = len(rows) + len(table.notes) + 2
        if row_count > MAX_EXCEL_ROWS or len(table.header) > MAX_EXCEL_COLUMNS:
            raise SurveyError(
                f"The table has {row_count:,} rows and {len(table.header):,} columns, "
                f"but an Excel sheet holds {MAX_EXCEL_ROWS:,} and "
                f"{MAX_EXCEL_COLUMNS:,}. Write to_frame() to Parquet instead."
            )
        sheet = workbook.create_sheet(name)
        _write_excel_cell(sheet, 1, 1, Cell(table.title)).font = bold
        for column, cells in enumerate(zip(*rows, strict=True), 1):
            for row, cell in enumerate(cells, 2):
                target = _write_excel_cell(sheet, row, column, cell)
                if column > table.label_count:
                    target.alignment = right
            sheet.cell(2, column).font = bold
            width = min(max(len(cell.text) for cell in cells), 60) + 3
            sheet.column_dimensions[get_column_letter(column)].width = width
        for row, note in enumerate(table.notes, len(rows) + 3):
            _write_excel_cell(sheet, row, 1, Cell(note))
    buffer = io.BytesIO()
    workbook.save(buffer)
    return buffer.getvalue()


def _write_file(content: bytes, path: OutputPath) -> None:
    try:
        write_durably(content, Path(path))
    except (OSError, TypeError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise SurveyError(f"Cannot write path={str(path)!r}: {reason}.") from None


class Exportable:
    """Export methods for a result that has `title`, `notes` and `to_frame()`.

    Each text method returns its text, and also writes it to `path` if one is given.
    `digits` is the number of decimals: by default 3, and 1 for percentages. Labels
    are escaped, so they are never interpreted as markup or as a formula.
    """

    title: str = ""
    notes: Sequence[str] = ()

    def to_frame(self) -> pd.DataFrame:
        """Return the unrounded values."""
        raise NotImplementedError

    def _format_table(self, digits: int | None) -> FormattedTable:
        digits = 3 if digits is None else digits
        return format_frame(self.to_frame(), digits, self.title, self.notes)

    def _build_table(self, title: str | None, digits: int | None) -> FormattedTable:
        if digits is not None:
            digits = check_count("digits", digits, minimum=0, maximum=15)
        table = self._format_table(digits)
        return table if title is None else table._replace(title=str(title))

    def to_markdown(
        self,
        path: OutputPath | None = None,
        *,
        title: str | None = None,
        digits: int | None = None,
    ) -> str:
        """Export a Markdown pipe table."""
        return _emit_text(render_markdown(self._build_table(title, digits)), path)

    def to_latex(
        self,
        path: OutputPath | None = None,
        *,
        title: str | None = None,
        digits: int | None = None,
    ) -> str:
        """Export a LaTeX `table` environment, which needs the booktabs package."""
        return _emit_text(render_latex(self._build_table(title, digits)), path)

    def to_html(
        self,
        path: OutputPath | None = None,
        *,
        title: str | None = None,
        digits: int | None = None,
    ) -> str:
        """Export an HTML `<table>` element."""
        return _emit_text(render_html(self._build_table(title, digits)), path)

    def to_excel(
        self, path: OutputPath, *, title: str | None = None, digits: int | None = None
    ) -> None:
        """Write an .xlsx workbook. This needs the extra "files".

        The sheet "Table" has the formatted table. If that combines several values
        in a cell, the sheet "Values" has `to_frame()`, with one number in each cell.
        """
        if Path(str(path)).suffix.lower() != ".xlsx":
            raise SurveyError(f"path must end in '.xlsx', not {str(path)!r}.")
        sheets = {"Table": self._build_table(title, digits)}
        if type(self)._format_table is not Exportable._format_table:
            values = Exportable._format_table(self, None)
            sheets["Values"] = values._replace(title=sheets["Table"].title)
        _write_file(render_excel(sheets), path)


def _emit_text(text: str, path: OutputPath | None) -> str:
    if path is not None:
        _write_file(text.encode(), path)
    return text
