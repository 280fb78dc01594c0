"""Expressions: their values, missing values, refusals, and tracing."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy import nan
from numpy.testing import assert_allclose

from jaxsurvey import DataError, SurveyError
from jaxsurvey.tables.column import Column
from jaxsurvey.tables.frames import Table

FRAME = pd.DataFrame(
    {
        "age": [30, 40, 50, 60],
        "cholesterol": [200.0, nan, 250.0, 0.0],
        "sex": ["f", "f", None, "m"],
        "health": pd.Categorical(
            ["poor", "good", "fair", "good"], ["poor", "fair", "good"], ordered=True
        ),
        "cost ($)": np.array([0.1, 0.2, 0.3, 0.4], np.float32),
        "api.stu": np.array([100, 120, 2, 3], np.int8),
        "yield": [1, 0, 1, 0],
        "µg": ["05", "10", "15", "20"],
        "id": 2**53 + np.arange(4),
        "day": pd.to_datetime(["2024-01-01", "2024-02-01", None, "2024-04-01"]),
    }
)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("cholesterol > 240", [0, nan, 1, 0]),
        ("age >= 40 and sex == 'f'", [0, 1, nan, 0]),
        ("age >= 40 & sex != 'f' | age < 35", [1, 0, nan, 1]),
        ("age > 45 and cholesterol > 240", [0, nan, 1, 0]),
        ("notna(cholesterol) and cholesterol > 240", [0, 0, 1, 0]),
        ("!is.na(sex) && sex %in% c('m')", [0, 0, 0, 1]),
        ("cholesterol > 0 and log(cholesterol) > 5.4", [0, nan, 1, 0]),
        ("35 < age <= 50", [0, 1, 1, 0]),
        ("age not in [30, 60]", [0, 1, 1, 0]),
        ("age.between(40, 50)", [0, 1, 1, 0]),
        ("health >= 'fair'", [0, 1, 1, 1]),
        ("'fair' > health", [1, 0, 0, 0]),
        ("`cost ($)` > 0.1", [0, 1, 1, 1]),
        ("api.stu * api.stu", [10_000, 14_400, 4, 9]),
        ("-age^2 / 100", [-9, -16, -25, -36]),
        ("not yield", [0, 1, 0, 1]),
        ("(age > 35) + (age > 45)", [0, 1, 2, 2]),
        ("µg >= 10", [0, 1, 1, 1]),
        ("µg == '05' or µg == 10", [1, 1, 0, 0]),
        ("id == 9007199254740993", [0, 1, 0, 0]),
        ("day >= '2024-02-01'", [0, 1, nan, 1]),
        ("where(cholesterol > 0, 500 / cholesterol, NA)", [2.5, nan, 2, nan]),
        ("age if age < 45 else cholesterol", [30, 40, 250, 0]),
        ("fillna(cholesterol > 240, False)", [0, 0, 1, 0]),
        ("np.minimum(age, 45) + clip(age, upper=35)", [60, 75, 80, 80]),
    ],
)
def test_expression_has_expected_values(expression, expected):
    table, name = Table(FRAME).resolve(expression, "y")
    assert name == expression
    assert_allclose(table.get_numbers(name, allow_missing=True), expected)
    assert table.get_missing_mask(name).tolist() == np.isnan(expected).tolist()


def test_categorical_expressions_keep_their_level_order():
    table = Table(FRAME).assign(
        {
            "band": "cut(age, [0, 40, inf])",
            "group": "where(sex == 'f', 'woman', 'man')",
            "filled": "fillna(sex, 'unknown')",
        }
    )
    assert table.column("band").tolist() == ["(0, 40]"] * 2 + ["(40, inf]"] * 2
    codes, levels = table.get_labels("group", allow_missing=True)
    assert (codes.tolist(), list(levels)) == ([0, 0, -1, 1], ["woman", "man"])
    assert table.column("filled").tolist() == ["f", "f", "unknown", "m"]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("cholestrol", "no column 'cholestrol'.*Did you mean 'cholesterol'"),
        ("cholestrol > 240", "no column 'cholestrol'.*Did you mean 'cholesterol'"),
        ("cost (€)", r"no column 'cost \(€\)'.*Did you mean 'cost \(\$\)'"),
        ("2020", "no column '2020'"),
        ("sex == 'F'", "level 'F'"),
        ("sex > 'f'", "no order"),
        ("sex + 1", "needs numbers, but finds 'f' in row 1"),
        ("log(cholesterol)", "not finite in row 4"),
        ("sqrt(age - 35) > 1", "not finite in row 1"),
        ("age and yield", "true or false, but is 30 in row 1"),
        ("cut(age, [30, 60])", "no interval for 30 in row 1"),
        ("age = 40", "Compare with =="),
        ("age == NA", "isna"),
        ("~yield", "leave out the ~"),
        ("lg(age)", "Did you mean 'log'"),
        ("age > mean(age)", "no function 'mean'"),
        ("age.tofile('x')", "no function 'tofile'"),
        ("print(age)", "no function 'print'"),
        ("age[0]", "not supported"),
        ("age + 9**9**9", "not finite"),
    ],
)
def test_invalid_expression_is_refused(expression, message):
    with pytest.raises(SurveyError, match=message):
        Table(FRAME).resolve(expression, "y")


def test_undefined_result_outside_row_mask_is_missing():
    table, name = Table(FRAME).resolve("log(cholesterol)", "y", FRAME.age.values < 60)
    assert table.get_missing_mask(name).tolist() == [False, True, False, True]


def test_assign_derives_a_table_and_leaves_the_original():
    original = Table(FRAME)
    table = original.assign({"age": "age + 1", "older": "age > 40", "one": 1})
    table = pickle.loads(pickle.dumps(table))
    assert table.rows([0, 1])[["age", "older", "one"]].values.tolist() == [
        [31, False, 1],
        [41, True, 1],
    ]
    assert original.get_numbers("age")[0] == 30
    assert original.columns == list(original.frame) == list(FRAME)


def test_boolean_series_that_hides_missing_values_is_refused():
    table, all_rows = Table(FRAME), np.ones(4, bool)
    with pytest.raises(DataError, match=r"row 2.*cholesterol > 0"):
        table.check_boolean_outcome(FRAME.cholesterol >= 200, all_rows)
    table.check_boolean_outcome(FRAME.cholesterol.isna(), all_rows)
    table.check_boolean_outcome(FRAME.cholesterol > 240, FRAME.age.values != 40)


def test_expression_can_be_traced():
    def evaluate(x, codes):
        table = Table(
            {"x": Column(x, x != x), "g": Column(codes, None, pd.Index(["a", "b"]))}
        )
        table, name = table.resolve("where(x > 1 and g == 'b', log(x), 0)", "y")
        return table.get_column(name)[:2]

    values, missing = jax.jit(evaluate)(np.array([2, 3, nan]), np.array([0, 1, 1]))
    assert_allclose(values[:2], [0, np.log(3)], rtol=1e-6)
    assert missing.tolist() == [False, False, True]
