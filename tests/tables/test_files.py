"""Reading files: layouts, encodings, column types, formats and labels."""

import csv
import io
import pickle
import zipfile
from importlib import import_module

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxsurvey as js
from jaxsurvey.studies.settings import FileSettings
from jaxsurvey.tables.frames import Table

CLEAN = (
    "id,land,beds,cost\n01,NA,10,1.5\n1,Zürich,1200,2300.25\n02,Côte – “Est”,7,-0.125\n"
)
EXPECTED = {
    "id": ["01", "1", "02"],
    "land": ["NA", "Zürich", "Côte – “Est”"],
    "beds": [10, 1200, 7],
    "cost": [1.5, 2300.25, -0.125],
}
NAMED = {"numbers": ["beds", "cost"], "labels": ["id", "land"]}
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
FORMS = {
    "clean": CLEAN,
    "semicolons and decimal commas": EUROPEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "no last line end": CLEAN.strip(),
    "title": "Hospitals, by land\n\n" + CLEAN,
    "title with commas": "Hospitals, all, by land, 2020\n" + EUROPEAN,
    "padded title": "Hospitals,,,\n,,,\n" + CLEAN,
    "metadata": "Source,Census\nExported,2026-01-31\n" + CLEAN,
    "group names": "Unit,,Values,\n" + CLEAN,
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "separator after data rows": CLEAN.replace("5\n", "5,\n"),
    "separator hint": "sep=;\n" + EUROPEAN,
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "empty last column": CLEAN.replace("\n", ",\n"),
    "spaces": CLEAN.replace(",", " , "),
    "grouped digits": CLEAN.replace("1200,2300.25", '"1,200","2,300.25"'),
    "grouped by points": EUROPEAN.replace("1200;2300", "1.200;2.300"),
    "grouped by spaces": EUROPEAN.replace("1200;2300", "1 200;2\u00a0300"),
}


@pytest.fixture
def read(tmp_path):
    def read(text, saved_as="utf-8", **options):
        (tmp_path / "f.csv").write_bytes(text.encode(saved_as))
        return js.read(tmp_path / "f.csv", **options)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("form", FORMS)
def test_layout_and_encoding_do_not_change_the_table(read, form, encoding):
    assert read(FORMS[form], encoding).to_dict("list") == EXPECTED
    assert read(FORMS[form], encoding, **NAMED).to_dict("list") == EXPECTED


def test_named_columns_match_in_any_case_and_spacing(read):
    text = CLEAN.replace("id,land,beds,cost", " ID,Land ,BEDS,\u00a0Cost")
    assert read(text, **NAMED).to_dict("list") == EXPECTED


def test_blanks_are_missing_and_codes_stay_text(read):
    table = read(
        "y,code,part,note\n1,12345678901234567,1.1,a\nNA,2,1.10,\n", labels="part"
    )
    np.testing.assert_array_equal(table.y, [1, np.nan])
    assert table.code.tolist() == ["12345678901234567", "2"]
    assert table.part.tolist() == ["1.1", "1.10"]
    assert table.note.isna().tolist() == [False, True]


def test_options_resolve_ambiguity(read):
    assert read("a;b\n1.234;1\n", decimal=",").a[0] == 1234
    assert read("a;b\n1.234;1\n", decimal=".").a[0] == 1.234
    assert read("a\nŁódź\n", "cp1250", encoding="cp1250").a[0] == "Łódź"
    assert read('a\n"1,5"\n"2,5"\n').a.tolist() == [1.5, 2.5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("x,y\n", "no rows"),
        ("xx,y\n1,2\n", "no column 'x'. Did you mean 'xx'"),
        ("x,x\n1,2\n", "2 columns named 'x'"),
        ("T\n\nx,y\n1,2\n\n1O,2\n", r"'x' of .* has '1O' in row 2 \(line 6\)"),
        ("x,y\n0x10,2\n", "has '0x10'"),
        ("x;y\n1,5;1\n2,5;1\n3.5;1\n", r"has '3.5' in row 3"),
        ("x;y\n1.234;1\n5;1\n", "could be 1.234 or 1234"),
        ('x,y\n"1,234",1\n', "could be 1234 or 1.234"),
        ("x,y\n1,2\n1,2\n3,4,5\n", "Line 4 .* 3 fields where the header has 2"),
        ('x,y\n1,a\n2,"b\n3,c\n', "Line 3 .* quote"),
        ("n,x\na,1\nb,2\nc,3\nd,4\nTotal,10\n", "Line 6 .* totals"),
    ],
)
def test_error_names_its_location(read, text, message):
    with pytest.raises(js.DataError, match=message):
        read(text, numbers=["x"])


@pytest.fixture(scope="module")
def csv_path(tmp_path_factory):
    return tmp_path_factory.mktemp("files") / "f.csv"


@given(
    rows=st.lists(
        st.tuples(
            st.text('ab ,;"\n|é', max_size=6),
            st.floats(allow_nan=False, allow_infinity=False),
        ),
        min_size=1,
        max_size=4,
    ),
    separator=st.sampled_from(",;\t"),
)
def test_csv_writer_round_trip(csv_path, rows, separator):
    rows = [(f"a{text}a", number) for text, number in rows]
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("name", "x"), *rows])
    csv_path.write_bytes(text.getvalue().encode())
    table = js.read(csv_path, numbers=["x"], labels=["name"], decimal=".")
    assert list(table.itertuples(index=False, name=None)) == rows


@given(
    content=st.binary(max_size=60)
    | st.text('x1.,;"\n\r\t -', max_size=40).map(str.encode)
)
def test_any_bytes_give_a_table_or_a_data_error(csv_path, content):
    csv_path.write_bytes(content)
    try:
        assert isinstance(js.read(csv_path), pd.DataFrame)
    except js.DataError as error:
        assert "f.csv" in str(error)


@pytest.mark.parametrize(
    "suffix", ["parquet", "feather", "xlsx", "dta", "sav", "xpt", "ssp"]
)
def test_other_formats_give_the_same_table(tmp_path, suffix):
    table, path = pd.DataFrame(EXPECTED), tmp_path / f"frame.{suffix}"
    table.loc[1, "cost"] = np.nan
    write = {
        "parquet": table.to_parquet,
        "feather": lambda path: write_feather(table, path),
        "ssp": lambda path: pyreadstat.write_xport(table, path),
        "xlsx": lambda path: table.to_excel(path, index=False, startrow=2),
        "dta": lambda path: pyreadstat.write_dta(table, path),
        "sav": lambda path: pyreadstat.write_sav(table, path),
        "xpt": lambda path: pyreadstat.write_xport(table, path),
    }
    write[suffix](path)
    actual = js.read(path, numbers=["beds", "cost"], labels=["id"])
    pd.testing.assert_frame_equal(actual, table, check_dtype=False)
    with pytest.raises(js.DataError, match="'bed'"):
        js.read(path, numbers=["bed"])
    path.write_bytes(b"id,beds\n1,2\n")
    with pytest.raises(js.DataError, match=f"cannot be read as a .{suffix} file"):
        js.read(path)


def write_feather(frame, path):
    table = pa.table(frame)
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write(table)


@pytest.mark.parametrize(
    ("label", "encoding"),
    [("≥65", "utf-8"), ("Ж", "utf-8"), ("Ö", "cp1252"), ("救船", "utf-16")],
)
def test_label_is_decoded(read, label, encoding):
    assert read(f"g,w\na,0\n{label},1\n", encoding).g.tolist() == ["a", label]


def test_large_file_is_read_like_a_small_one(read):
    header, _, body = CLEAN.partition("\n")
    for encoding in ("utf-8-sig", "cp1252"):
        table = read(f"{header}\n{body * 20_000}", encoding)
        assert table.to_dict("list") == {k: v * 20_000 for k, v in EXPECTED.items()}
    table = read("x,y\n" + "1,2\n" * 300_000 + "01,2.5\n")
    assert table.iloc[-1].tolist() == ["01", 2.5]


def test_result_can_be_modified(read):
    table = read("n,x,flag\n1,1.5,true\n")
    table.loc[0, "n"], table.loc[0, "x"], table.loc[0, "flag"] = 2, 2.5, False
    assert table.iloc[0].tolist() == [2, 2.5, False]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "n,y,\n1,5,\n2,6,check\n",
            {"n": [1, 2], "y": [5, 6], "column 3": [None, "check"]},
        ),
        ("n,y,\n1,5,a\n2,6,b\n", {"n": [1, 2], "y": [5, 6], "column 3": ["a", "b"]}),
        (
            "g,h,\na,b,c\nd,e,f\n",
            {"g": ["a", "d"], "h": ["b", "e"], "column 3": ["c", "f"]},
        ),
        (",g\na,u\nb,v\n", {"column 1": ["a", "b"], "g": ["u", "v"]}),
        ('"g"\t"y"\n"1"\t"a"\t5\n', {"column 1": [1], "g": ["a"], "y": [5]}),
        ('"g" "y"\n"1" "a b" 5\n', {"column 1": [1], "g": ["a b"], "y": [5]}),
        ("name\nSmith, J\nJones, K\n", {"name": ["Smith, J", "Jones, K"]}),
        ("g,\na,u\nb,v\n", {"g": ["a", "b"], "column 2": ["u", "v"]}),
        ("y\n1,5\n2\n", {"y": [1.5, 2]}),
        ('"y"\n"a"\t5\n', {"column 1": ["a"], "y": [5]}),
        ("code\n00\n10\n", {"code": ["00", "10"]}),
        ("Sales\ng,2019,2020\na,1,2\n", {"g": ["a"], "2019": [1], "2020": [2]}),
        ('g,y\n"a",1\nNA,NA\n"NA",3\n', {"g": ["a", None, "NA"], "y": [1, None, 3]}),
        ('"g","y"\n"a\nb",1\nNA,2\n', {"g": ["a\nb", None], "y": [1, 2]}),
        (
            'g,y\n"Korea, Rep.",1\nNA,2\nFR,3\n',
            {"g": ["Korea, Rep.", "NA", "FR"], "y": [1, 2, 3]},
        ),
        ("a,b\nTrue,TRUE\nfalse,\n", {"a": [True, False], "b": [True, None]}),
        (
            'a,b\n"1,2","1,250,000"\n"1,10",9\n',
            {"a": ["1,2", "1,10"], "b": [1_250_000, 9]},
        ),
        ("g\nZu\u0308rich\nZürich\n", {"g": ["Zürich", "Zürich"]}),
    ],
)
def test_every_row_is_read_under_its_header(read, text, expected):
    table = read(text).astype(object)
    assert table.where(table.notna(), None).to_dict("list") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            'a,income\n"1,2","12,500"\n3,900\n',
            "'income' .* '12,500' in row 1 .* `decimal`",
        ),
        ("a\tb\n1,5\t1.200\n", "'b' .* could be 1.2 or 1200"),
        ("north,10.5\nsouth,3\n", "Line 1 .* no header"),
        ("id,x\n1,2,5\n2,3,7\n", "Line 2 .* 3 fields"),
        ("g,x,y\n,kg,m\na,1,2\nb,3,4\n", "Line 2 .* units"),
        ('{"a": 1}\n{"a": 2}\n', "JSON"),
        ("a\0,\0b\0", "utf-16-le"),
    ],
)
def test_ambiguous_file_is_refused(read, text, message):
    with pytest.raises(js.DataError, match=message):
        read(text)


def test_doubtful_labels_give_a_warning(read):
    text = "g,y\nNA,1\na,NA\nb,-99\n"
    with pytest.warns(
        js.SurveyWarning, match="NA is missing in 'y' but a label in 'g'"
    ):
        read(text)
    assert read(text, missing=["NA", "-99"]).isna().sum().tolist() == [1, 2]
    with pytest.warns(js.SurveyWarning, match="both 'North' and 'NORTH'"):
        read("g\nNorth\nNORTH\n")


def test_undecodable_text_is_refused(read):
    with pytest.raises(js.DataError, match="`encoding`"):
        read("g\nŤ\n", "cp1250")


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_example_data_survive_a_file(tmp_path, suffix):
    people, path = js.examples.households().head(50), tmp_path / f"people.{suffix}"
    (people.to_csv if suffix == "csv" else people.to_excel)(path, index=False)
    pd.testing.assert_frame_equal(js.read(path), people, check_dtype=False)
    assert js.read(path).responded.dtype == bool


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [("gz", "gzip"), ("bz2", "bz2"), ("xz", "lzma"), ("zst", "zstd")],
)
def test_compressed_text_is_read(tmp_path, suffix, codec):
    content = import_module(f"compression.{codec}").compress(CLEAN.encode())
    (path := tmp_path / f"f.csv.{suffix}").write_bytes(content)
    assert js.read(path).to_dict("list") == EXPECTED
    path.write_bytes(content[:-9])
    with pytest.raises(js.DataError, match=f"cannot be read as a .{suffix} file"):
        js.read(path)


def test_zip_member_is_the_only_table_or_the_named_one(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "f.zip", "w") as archive:
        archive.writestr("README.pdf", "Not a table")
        archive.writestr("data/a.csv", CLEAN)
    assert js.read(path).to_dict("list") == EXPECTED
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("b.parquet", pd.DataFrame({"x": [1]}).to_parquet())
    with pytest.raises(js.DataError, match=r"'b\.parquet'.*`member`"):
        js.read(path)
    assert js.read(path, member="b.parquet").x.tolist() == [1]


@pytest.mark.parametrize(
    ("name", "kind"), [("f.rda", "R data"), ("f.jsonl", "JSON Lines")]
)
def test_unsupported_format_is_named(tmp_path, name, kind):
    (tmp_path / name).write_bytes(b"content")
    with pytest.raises(js.DataError, match=kind):
        js.read(tmp_path / name)


def test_parquet_directory_is_read_and_hashed(tmp_path):
    frame = pd.DataFrame({"x": [1.0, 2.0], "g": ["a", "b"]})
    frame.to_parquet(tmp_path / "parts", partition_cols=["g"])
    assert js.read(tmp_path / "parts").to_dict("list") == frame.to_dict("list")
    _, digest = FileSettings(path="parts").read(tmp_path, ["x"])
    (tmp_path / "parts").rename(tmp_path / "renamed")
    assert FileSettings(path="renamed").read(tmp_path, ["x"])[1] == digest
    (tmp_path / "renamed/g=b").rename(tmp_path / "renamed/g=c")
    assert FileSettings(path="renamed").read(tmp_path, ["x"])[1] != digest


def test_parquet_keeps_identifiers_and_verifies_checksums(tmp_path):
    identifiers, path = [10**17 + 1, 10**17 + 2, None], tmp_path / "f.parquet"
    options = {
        "compression": "none",
        "use_dictionary": False,
        "write_statistics": False,
    }
    pq.write_table(
        pa.table({"id": identifiers}), path, write_page_checksum=True, **options
    )
    assert js.read(path).id.dropna().tolist() == identifiers[:2]
    stored = identifiers[0].to_bytes(8, "little")
    path.write_bytes(path.read_bytes().replace(stored, bytes(8)))
    with pytest.raises(js.DataError, match="checksum"):
        js.read(path)


def test_workbook_errors_name_the_sheet_or_cell(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "f.xlsx"
    book.active.append(["Notes on the data"])
    sheet = book.create_sheet("Data")
    for row in (["id", "y"], [1, 10], [2, "=A3*10"]):
        sheet.append(row)
    book.save(path)
    with pytest.raises(js.DataError, match=r"'Data'.*`sheet`"):
        js.read(path)
    with pytest.raises(js.DataError, match=r"Cell B3 .* formula"):
        js.read(path, sheet="Data")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("suffix", ["dta", "xpt"])
def test_text_without_a_declared_encoding_is_decoded(tmp_path, suffix, encoding):
    stored, path = "Ségou".encode(encoding), tmp_path / f"f.{suffix}"
    placeholder = "@" * len(stored)
    frame, titles = pd.DataFrame({"g": [placeholder, "Kayes"]}), [placeholder]
    if suffix == "dta":
        pyreadstat.write_dta(frame, path, column_labels=titles, version=13)
    else:
        pyreadstat.write_xport(frame, path, column_labels=titles, file_format_version=5)
    path.write_bytes(path.read_bytes().replace(placeholder.encode(), stored))
    assert js.read(path).g.tolist() == ["Ségou", "Kayes"]
    assert Table(js.read(path)).get_variable_label("g") == "Ségou"


@pytest.mark.parametrize("suffix", ["dta", "sav"])
def test_value_labels_are_kept_and_shown_on_request(tmp_path, suffix):
    frame, path = (
        pd.DataFrame({"SEX": [2, 1], "age": [30, 99]}),
        tmp_path / f"f.{suffix}",
    )
    labels = {"SEX": {1: "männlich", 2: "female"}, "age": {99: "refused"}}
    getattr(pyreadstat, f"write_{suffix}")(frame, path, variable_value_labels=labels)
    coded = js.read(path, labels=["sex"])
    assert coded.sex.tolist() == [2, 1]
    coded.to_parquet(tmp_path / "copy.parquet")
    for each in (coded, js.read(tmp_path / "copy.parquet")):
        table = pickle.loads(pickle.dumps(Table(each).assign({"age": "age + 1"})))
        assert table.get_value_labels("sex") == labels["SEX"]
        assert table.get_value_labels("age") == {}
    labelled = js.read(path, value_labels=True)
    assert labelled.to_dict("list") == {"SEX": ["female", "männlich"], "age": [30, 99]}
    assert list(labelled.SEX.cat.categories) == ["männlich", "female"]
    assert js.read(path, value_labels=["age"]).age.tolist() == ["30", "refused"]
