"""Exported tables keep labels as text, and numbers as numbers."""

import re
from html.parser import HTMLParser

import markdown
import numpy as np
import openpyxl
import pandas as pd
import pytest
from markdown_it import MarkdownIt

import jaxsurvey as js
from jaxsurvey.tables.export import Exportable

LABELS = [
    "=1+1",
    "+44 (0)",
    "-x",
    "@home",
    "#N/A",
    "007",
    "1. first",
    "<b>bold</b> &amp; <5",
    "a|b \\| c",
    "*a* _b_ `c` ~~d~~ [e](f)",
    "$5 to $10, 50% {x}^2",
    "\\textbf{x} -- y",
    "≥65 Zürich",
]
TABLE_TAGS = {"p", "table", "caption", "thead", "tbody", "tfoot", "tr", "th", "td"}


class Result(Exportable):
    def __init__(self, labels):
        self.labels, self.title, self.notes = labels, labels[0], labels

    def to_frame(self):
        index = pd.Index(self.labels, name=self.labels[-1])
        pvalues = np.resize([1e-9, 0.04321, np.nan], len(index))
        return pd.DataFrame({"estimate": -1234.5678, "n": 12, "pvalue": pvalues}, index)


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize(
    "render",
    [
        lambda result: result.to_html(),
        lambda result: markdown.markdown(result.to_markdown(), extensions=["extra"]),
        lambda result: (
            MarkdownIt().enable(["table", "strikethrough"]).render(result.to_markdown())
        ),
    ],
    ids=["html", "python-markdown", "commonmark"],
)
def test_rendered_page_has_each_label_as_text(render):
    page = Page(render(Result(LABELS)))
    assert page.tags <= TABLE_TAGS | {"small", "br"}
    for label in LABELS:
        assert page.texts.count(label) >= 2, label  # in its row, and in a note
    assert {"-1,234.568", "12", "<0.001", "0.043"} <= set(page.texts)


def test_latex_has_only_table_and_symbol_commands():
    source = Result(LABELS).to_latex()
    commands = set(re.findall(r"\\([a-z]+)", source))
    assert "textbf" not in commands
    assert r"\$5 to \$10, 50\% \{x\}\textasciicircum{}2 & $-$1,234.568" in source
    body = source.partition("\\midrule\n")[2].partition("\\bottomrule")[0]
    assert [len(re.findall(r"(?<!\\)&", row)) for row in body.splitlines()] == [3] * 13
    assert not re.search(r"^[\[*]", body, re.MULTILINE)


def test_excel_has_no_formula_and_keeps_full_precision(tmp_path):
    Result(LABELS).to_excel(tmp_path / "table.xlsx")
    sheet = openpyxl.load_workbook(tmp_path / "table.xlsx")["Table"]
    cells = [cell for row in sheet.iter_rows() for cell in row]
    assert {cell.data_type for cell in cells} == {"s", "n"}
    assert [cell.value for cell in sheet["A"][2:15]] == LABELS
    assert [cell.value for cell in sheet[3][1:]] == [-1234.5678, 12, 1e-9]


def test_control_characters_do_not_break_a_row(tmp_path):
    result = Result(["two\nlines\x00"])
    assert "| two lines | -1,234.6 |" in result.to_markdown(digits=1)
    result.to_excel(tmp_path / "table.xlsx")
    assert openpyxl.load_workbook(tmp_path / "table.xlsx").active["A3"].value == (
        "two lines"
    )


def test_text_is_written_to_path_in_utf8(tmp_path):
    text = Result(LABELS).to_markdown(tmp_path / "table.md", title="Table 1")
    assert text.startswith("Table 1\n")
    assert (tmp_path / "table.md").read_text("utf-8") == text


def test_invalid_arguments_are_named(tmp_path):
    result = Result(LABELS)
    with pytest.raises(js.SurveyError, match=r"must end in '\.xlsx'"):
        result.to_excel(tmp_path / "table.xls")
    with pytest.raises(js.SurveyError, match="Cannot write path="):
        result.to_html(tmp_path / "absent" / "table.html")
    with pytest.raises(js.SurveyError, match="digits must be a whole number"):
        result.to_latex(digits=-1)
    with pytest.raises(js.SurveyError, match="An Excel cell holds 32,767"):
        Result(["x" * 40_000]).to_excel(tmp_path / "table.xlsx")
