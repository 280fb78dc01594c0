"""Whatever a reader is given, it ends in a result or a SurveyError."""

import json
import tomllib
from contextlib import suppress
from datetime import date

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxsurvey as js
from jaxsurvey.studies.config_registry import built_in_path
from jaxsurvey.studies.loading import load

more_examples = settings(max_examples=5 * settings().max_examples)
DATA = pd.DataFrame(
    {
        "x": np.linspace(-1, 2, 12),
        "g": list("abc") * 4,
    }
)
CELLS = st.sampled_from(
    ["", "x", "Y ", "1", "-2", "01", "1.234", "1,5", "1e999", "inf", "NA", "é", '"']
) | st.text('x1.,;|"\n\r\t -', max_size=4)
NAMES = st.lists(st.sampled_from(["x", "X", "y"]), max_size=2)
OPTIONS = st.fixed_dictionaries(
    {"numbers": NAMES, "labels": NAMES, "decimal": st.sampled_from([None, ".", ","])}
)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def check_read(path, **options):
    with suppress(js.SurveyError, js.SurveyWarning):
        table = js.read(path, **options)
        assert len(table) and table.columns.is_unique
        assert all(table[n].dtype.kind in "biuf" for n in options.get("numbers", ()))


def write_sheet(path, rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path)
    return path


@more_examples
@given(
    rows=st.lists(st.lists(CELLS, min_size=1, max_size=3), max_size=5),
    header=st.sampled_from([[], [["x", "y"]]]),
    separator=st.sampled_from(",;\t"),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-16", "cp1252"]),
    options=OPTIONS,
)
def test_any_text_gives_a_table_or_an_error(
    directory, rows, header, separator, end, encoding, options
):
    text = end.join(map(separator.join, header + rows))
    (directory / "f.csv").write_bytes(text.encode(encoding))
    check_read(directory / "f.csv", **options)


@given(
    rows=st.lists(
        st.lists(
            CELLS | st.floats() | st.sampled_from([None, True, 7, date(2020, 1, 1)]),
            max_size=3,
        ),
        max_size=4,
    ),
    options=OPTIONS,
)
def test_any_worksheet_gives_a_table_or_an_error(directory, rows, options):
    check_read(write_sheet(directory / "f.xlsx", [["x", "y"], *rows]), **options)


@pytest.mark.parametrize("suffix", ["parquet", "xlsx", "dta", "sav", "xpt"])
@given(
    changes=st.dictionaries(st.integers(0, 9999), st.integers(0, 255), max_size=4),
    length=st.none() | st.integers(0, 3000),
)
def test_damaged_binary_file_gives_a_table_or_an_error(
    directory, suffix, changes, length
):
    intact, table = directory / f"intact.{suffix}", DATA
    if not intact.exists():
        {
            "parquet": table.to_parquet,
            "xlsx": table.to_excel,
            "dta": lambda path: pyreadstat.write_dta(table, path),
            "sav": lambda path: pyreadstat.write_sav(table, path),
            "xpt": lambda path: pyreadstat.write_xport(table, path),
        }[suffix](intact)
    content = bytearray(intact.read_bytes())
    for offset, byte in changes.items():
        content[offset % len(content)] = byte
    (directory / f"f.{suffix}").write_bytes(content[:length])
    check_read(directory / f"f.{suffix}", numbers=["x"], labels=["g"])


@given(
    changes=st.dictionaries(
        st.sampled_from(
            [
                "study",
                "seed",
                "areas",
                "variances",
                "other",
                "store",
                "grid.areas",
                "grid.a.b",
                "precision.bias",
                "estimators.e",
            ]
        ),
        st.recursive(
            st.sampled_from([0, -1, 0.5, 20, True, "", "small_areas"]),
            lambda inner: st.lists(inner, max_size=2),
            max_leaves=3,
        ),
        max_size=2,
    ),
    noise=st.just("") | st.text('a1=[]".\n', max_size=6),
)
def test_any_config_gives_a_job_or_an_error(directory, changes, noise):
    keys = tomllib.loads(built_in_path("small_areas").read_text()) | changes
    lines = [f"{key} = {json.dumps(value)}" for key, value in keys.items()]
    (directory / "c.toml").write_text("\n".join([*lines, noise]))
    with suppress(js.SurveyError):
        assert load(directory / "c.toml").config["seed"] == keys["seed"]


@pytest.mark.parametrize("decimal", [None, ","])
def test_worksheet_numbers_need_no_decimal_mark(directory, decimal):
    rows = [["a;b", "x"], [1.234, "1.200"], [-0.5, "2,5"]]
    table = js.read(write_sheet(directory / "f.xlsx", rows), decimal=decimal)
    assert table.to_dict("list") == {"a;b": [1.234, -0.5], "x": [1200, 2.5]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('g,x\n"a,1\nb,2\n"c,3\nd,4\n', "Line 2 .* opens a quote"),
        ('g,x\n"a\nb",1\nc,z\n', r"row 2 \(line 4\)"),
        ('g,x\n"a\nb",1\nc,1,2\n', "Line 4 .* 3 fields"),
        ("g,x\na,inf\nb,2\n", "'inf' in row 1"),
    ],
)
def test_no_row_is_lost_or_misplaced(directory, text, message):
    (directory / "f.csv").write_text(text)
    with pytest.raises(js.DataError, match=message):
        js.read(directory / "f.csv", numbers=["x"])


def test_a_first_row_of_data_is_not_taken_for_the_header(directory):
    (directory / "f.csv").write_text("1,2\n3,4\n")
    with pytest.raises(js.DataError, match="no header"):
        js.read(directory / "f.csv")
