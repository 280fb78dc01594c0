"""A Table as a pytree: traced encoding equals the encoding of the same rows."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxsurvey as js
from jaxsurvey.tables import formulas, outcomes
from jaxsurvey.tables.frames import Table, cross_columns

ROW_MASK = np.arange(8) % 4 != 1
X = np.where(ROW_MASK, np.arange(1.0, 9), np.nan)
CODES = np.array([0, 7, 1, 2, 1, -1, 0, 2])
FRAME = pd.DataFrame(
    {
        "x": np.arange(1.0, 9),
        "g": list("cabcabca"),
        "region": [30, 10, 20, 10] * 2,
        "flag": pd.array([True, False, None, True] * 2),
        "geometry": [[0, 1]] * 8,
    }
)


@pytest.fixture(autouse=True)
def enable_float64():
    with jax.enable_x64(True):
        yield


def build_table(x=X, codes=CODES, row_mask=ROW_MASK):
    levels = {"g": ["low", "mid", "high"]}
    return Table({"x": x, "g": codes}, levels=levels, row_mask=row_mask)


def encode_model(table, formula, family="gaussian"):
    row_mask = np.ones(len(table), bool) if table.row_mask is None else table.row_mask
    outcome, predictors = formulas.parse_model_formula(formula)
    y, _ = outcomes.encode_outcome(
        family, *formulas.evaluate_outcome(outcome, table, row_mask), row_mask
    )
    _, columns = formulas.Encoder.fit(predictors, table, row_mask)
    x, _ = formulas.build_centred_matrix(columns, row_mask, len(table), None)
    return y, x, outcomes.encode_offset("log(x)", table, row_mask, len(table))


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("x / 2 ~ g * scale(x) + C(g, Sum):I(x > median(x))", "poisson"),
        ("g ~ cut(x, [0, 3, inf]) + C(x > 5) + I(g >= 'mid')", "ordinal"),
    ],
)
def test_traced_encoding_equals_that_of_the_rows_in_the_mask(formula, family):
    expected = encode_model(Table(build_table().to_frame()), formula, family)
    for table in (build_table(), jax.jit(build_table)(X, CODES, ROW_MASK)):
        traced = jax.jit(lambda table: encode_model(table, formula, family))(table)
        for actual, values in zip(traced, expected, strict=True):
            assert np.isfinite(actual).all()
            assert_allclose(np.asarray(actual)[..., ROW_MASK], values, atol=1e-12)


def test_invalid_traced_values_become_nan():
    table = build_table(np.arange(8.0), CODES.clip(max=2), None)
    y, x, _ = jax.jit(lambda table: encode_model(table, "x ~ g", "gamma"))(table)
    assert_array_equal(np.isnan(y), np.arange(8) == 0)
    assert_array_equal(np.isnan(x[1]), CODES < 0)


def test_batch_of_tables_can_be_indexed_and_pickled():
    batch = jax.vmap(build_table, (0, None, None))(
        np.stack([X, 2 * X]), CODES, ROW_MASK
    )
    table = jax.tree.map(lambda leaf: np.asarray(leaf[1]), batch)
    table = pickle.loads(pickle.dumps(table))
    assert not table.is_traced
    assert_array_equal(table["x"], 2 * X)
    pd.testing.assert_frame_equal(table.to_frame(), build_table(2 * X).to_frame())


def test_estimators_ignore_padding_and_accept_padded_values():
    table = build_table()
    result = js.mean(js.Design(table, weights=table["x"]), 2 * table["x"], by="g")
    assert list(result.estimate.index) == ["low", "mid", "high"]
    assert_allclose(result.estimate, [2 * 50 / 8, 2 * 34 / 8, 2 * 80 / 12])


def test_gathered_rows_keep_the_levels_of_the_whole_frame():
    indices, formula = np.array([1, 2, 2, 0]), "x ~ g + C(region) + region"
    sample = jax.jit(Table(FRAME).take_rows)(indices)
    assert sample.columns == ["x", "g", "region", "flag"]
    assert sample.get_missing_mask("flag").tolist() == [False, True, True, False]
    expected = encode_model(Table(FRAME.iloc[indices]), formula)[1]
    assert_allclose(jax.jit(lambda t: encode_model(t, formula)[1])(sample), expected)

    def find_cells(indices):
        table = Table(FRAME).take_rows(indices)
        codes, levels = cross_columns(table, ("g", "region"), np.ones(4, bool))
        assert list(levels[:4]) == [("a", 10), ("a", 20), ("a", 30), ("b", 10)]
        return codes

    assert jax.jit(find_cells)(indices).tolist() == [0, 4, 4, 8]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("x ~ bs(x, df=4)", "cannot compile"),
        ("x ~ C(x)", r"C\(x\) needs declared levels"),
        ("g ~ x", "holds no numbers"),
        ("x ~ I(g == 'medium')", "level 'medium'"),
    ],
)
def test_untraceable_term_is_refused(formula, message):
    with pytest.raises(js.SurveyError, match=message):
        jax.eval_shape(lambda table: encode_model(table, formula), build_table())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"levels": {"g": ["a", "b"]}}, "has 2, which `levels` lacks, in row 2"),
        ({"levels": {"h": ["a"]}}, "no column 'h'"),
        ({"levels": {"g": "abc"}}, "list of distinct values"),
        ({"row_mask": [1, 0]}, "True or False"),
        ({"row_mask": [True]}, "`row_mask` must be"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(js.DataError, match=message):
        Table({"g": [0, 2]}, **options)
