"""Every kind of input gives the same columns, missing values and estimates."""

import copy
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxsurvey as js
from jaxsurvey.tables.frames import Table

SCHEMA = pa.schema(
    {"x": pa.float64(), "n": pa.int64(), "flag": pa.bool_(), "g": pa.string()}
)


def build_masked_array(values, dtype):
    data = np.array([1 if value is None else value for value in values], dtype)
    return np.ma.array(data, mask=[value is None for value in values])


def build_inputs(columns):
    """Represent lists, in which None is missing, in every supported way."""
    arrow = pa.table(columns, SCHEMA)
    with_nan = [np.nan if value is None else value for value in columns["x"]]
    decimals = [None if v is None else Decimal(repr(v)) for v in columns["x"]]
    encoded = arrow.set_column(0, "x", pa.array(decimals, pa.decimal128(20, 3)))
    encoded = encoded.set_column(1, "n", arrow["n"].dictionary_encode())
    encoded = encoded.set_column(3, "g", arrow["g"].dictionary_encode())
    dtypes = {"x": "Float64", "n": "Int8", "flag": "boolean", "g": "string"}
    arrow_with_nan = arrow.set_column(0, "x", pa.array(with_nan))
    return {
        "pandas": pd.DataFrame(columns),
        "objects": pd.DataFrame(columns | {"x": decimals}, dtype=object),
        "nullable": pd.DataFrame(
            {k: pd.array(v, dtypes[k]) for k, v in columns.items()}
        ),
        "Arrow-backed": arrow.to_pandas(types_mapper=pd.ArrowDtype),
        "Arrow NaN": arrow_with_nan.to_pandas(types_mapper=pd.ArrowDtype),
        "Arrow encodings": encoded.to_pandas(types_mapper=pd.ArrowDtype),
        "Arrow table": arrow,
        "Polars": pl.DataFrame(arrow),
        "Polars NaN": pl.DataFrame(arrow_with_nan).cast({"g": pl.Categorical}),
        "lists": columns,
        "masked arrays": {
            name: build_masked_array(columns[name], dtype)
            for name, dtype in zip(columns, (float, ">i4", bool, "U2"), strict=True)
        },
    }


@given(
    st.lists(
        st.tuples(
            st.none() | st.integers(-999, 999).map(lambda k: k / 10),
            st.none() | st.integers(-100, 100),
            st.none() | st.booleans(),
            st.none() | st.sampled_from(["b", "a", "É", "NA"]),
        ),
        max_size=5,
    )
)
def test_every_input_gives_the_same_table(rows):
    rows = [(0.5, 3, True, "b"), *rows]
    columns = dict(zip(SCHEMA.names, map(list, zip(*rows, strict=True)), strict=True))
    for kind, frame in build_inputs(columns).items():
        table = pickle.loads(pickle.dumps(Table(frame)))
        assert table.get_column("flag").is_boolean, kind
        for name, values in columns.items():
            assert table.get_missing_mask(name).tolist() == [
                v is None for v in values
            ], kind
            codes, levels = table.get_labels(name, allow_missing=True)
            assert list(levels) == sorted(set(values) - {None}), kind
            assert [None if k < 0 else levels[k] for k in codes] == values, kind
            assert table.is_numeric(name) == (name != "g"), kind
            if name != "g":
                actual = table.get_numbers(name, allow_missing=True)
                assert_array_equal(actual, np.array(values, float), kind)
        assert Table(table.rows([0])).get_numbers("x").tolist() == [0.5], kind


def test_every_input_gives_the_same_estimates():
    random = np.random.default_rng(1)
    columns = {
        "x": random.normal(size=30).round(2).tolist(),
        "n": random.integers(9, size=30).tolist(),
        "flag": (random.random(30) < 0.3).tolist(),
        "g": list("bca") * 10,
    }
    for row, values in enumerate(columns.values()):
        values[row] = None

    def compute_limits(frame):
        design = js.Design(frame)
        results = [
            js.mean(design, "flag", missing="drop"),
            js.mean(design, "n", by="g", missing="drop"),
            js.quantile(design, "x", 0.6, missing="drop"),
            js.glm(design, "x ~ n + flag + g", missing="drop"),
        ]
        return np.concatenate([result.confint() for result in results])

    limits = {
        kind: compute_limits(each) for kind, each in build_inputs(columns).items()
    }
    assert 0 < limits["pandas"][0, 0] < limits["pandas"][0, 1] < 1
    for kind, actual in limits.items():
        assert_allclose(actual, limits["pandas"], rtol=1e-12, err_msg=kind)


@pytest.mark.parametrize(
    "values",
    [
        pd.Series(
            ["High", None, "Normal"],
            dtype=pd.CategoricalDtype(["Normal", "Low", "High"]),
        ),
        pl.Series(["High", None, "Normal"], dtype=pl.Enum(["Normal", "Low", "High"])),
    ],
)
def test_declared_order_of_levels_is_kept(values):
    table = Table(values.to_frame("g"))
    for each in (table, Table(table.rows([0, 1, 2])), copy.deepcopy(table)):
        codes, levels = each.get_labels("g", allow_missing=True)
        assert (codes.tolist(), list(levels)) == ([1, -1, 0], ["Normal", "High"])


def test_long_identifiers_beside_a_missing_one_stay_distinct():
    values = [10**17 + 1, 10**17 + 2, None]
    for column in (
        values,
        pl.Series(values),
        pd.array(values, "Int64"),
        pa.array(values),
    ):
        levels = Table({"id": column}).get_labels("id", allow_missing=True).levels
        assert list(levels) == values[:2]


def test_column_without_values_is_missing():
    for frame in (pl.DataFrame({"x": [None] * 2}), pd.DataFrame({"x": [None] * 2})):
        assert np.isnan(Table(frame).get_numbers("x", allow_missing=True)).all()


def test_later_edits_do_not_reach_a_table():
    for source in ({"x": np.zeros(2)}, pd.DataFrame({"x": np.zeros(2)})):
        table = Table(source)
        source["x"] += 1
        assert table.get_numbers("x").tolist() == [0, 0]


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        ({"x": [1, 2], "y": [1]}, "differ in length"),
        ({"x": [[1], [2]]}, "'x' has the type object"),
        (pl.DataFrame({"x": [[1], [2]]}), "'x' has the type"),
        ({"x": [1, np.inf]}, "infinite in row 2"),
        ([1, 2], "not list"),
    ],
)
def test_invalid_table_is_refused(frame, message):
    with pytest.raises(js.DataError, match=message):
        Table(frame).get_numbers("x")
