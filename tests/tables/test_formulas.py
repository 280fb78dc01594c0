"""Formulas: agreement with formulaic, R's spellings, refusals, and reuse of a fit."""

import pickle
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import formulaic
import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxsurvey as js
from jaxsurvey.tables import formulas, outcomes
from jaxsurvey.tables.column import Column
from jaxsurvey.tables.formulas import Encoder
from jaxsurvey.tables.frames import Table

ALL_ROWS = np.ones(12, bool)
DATA = pd.DataFrame(
    {
        "x": np.linspace(-1, 2, 12),
        "age": np.arange(20, 32, dtype=np.int8),
        "g": list("abc") * 4,
        "h": pd.Categorical(["low", "low", "high"] * 4, ["low", "unused", "high"]),
        "k": np.repeat([1, 2, 3], 4),
        "a~b": np.linspace(1, 2, 12),
        "flag": np.arange(12) % 2 == 0,
        "partial": [np.nan, *range(11)],
    }
)


def encode_formula(formula, data=DATA):
    table, (outcome, predictors) = Table(data), formulas.parse_model_formula(formula)
    for part in (outcome, predictors):
        formulas.list_variables(part, table)
    y = Table.get_numbers(*formulas.evaluate_outcome(outcome, table, ALL_ROWS))
    return y, *Encoder.fit(predictors, table, ALL_ROWS)


def assert_matches_formulaic(predictors):
    data = DATA.assign(h=DATA.h.cat.remove_unused_categories())
    expected = formulaic.model_matrix(predictors, data, context={})
    encoder, columns = Encoder.fit(predictors, Table(DATA))
    assert encoder.names == list(expected.columns)
    indices = expected.model_spec.term_indices
    assert encoder.terms == {str(term): list(indices[term]) for term in indices}
    assert_allclose(np.transpose(columns), expected.to_numpy(float), atol=1e-12)
    restored = pickle.loads(pickle.dumps(encoder))
    assert_allclose(
        restored.encode(Table(DATA[3:4])), np.array(columns)[:, 3:4], atol=1e-12
    )


@pytest.mark.parametrize(
    "predictors",
    [
        "1",
        "x + g + h + flag + `a~b`",
        "-1 + g:h",
        "0 + g*h - g:h + 1",
        "(x + g + h)**2",
        "h %in% g",
        "I(x+1e3) + np.log( `a~b` ) + {x*x} + I((x > 0) & flag)",
        "C(k) + C(flag) + C(age // 10) + C(x > 0)",
        'C(g, contr.treatment("b")) + C(k, Treatment(reference=3)) + C(h, contr.SAS)',
        "C(g, Sum) * C(k, contr.poly) + C(h, contr.helmert(scale=True))",
        "0 + C(g, contr.diff) + C(k, levels=[3, 1, 2])",
        "C(g, [[1, 0], [0, 1], [-1, -1]])",
        "center(x) + scale(age) + standardize(x) + scale(x, center=False)",
        "scale(x, 1, 2) + I(center(x)**2)",
        "bs(x, df=4):g + poly(age, 2) + poly(x, 2, raw=True)",
        "bs(x, df=5, include_intercept=True) + cc(age, df=3)",
        "cr(x, df=3, constraints='center')",
        "I((x - x.mean()) / x.std()) + I(x / np.std(x)) + I(age > age.quantile(0.3))",
        "I((x > 0).astype(int)) + x.clip(0, 1) + g.isin(['a', 'c'])",
    ],
)
def test_columns_match_formulaic(predictors):
    assert_matches_formulaic(predictors)


@given(
    st.sampled_from(["", "0 + "]),
    st.recursive(
        st.sampled_from(["x", "g", "h", "C(k)", "flag"]),
        lambda inner: st.builds(
            str.format,
            st.sampled_from(["{}{}{}", "({}{}{})"]),
            inner,
            st.sampled_from("+*:/"),
            inner,
        ),
        max_leaves=6,
    ),
)
def test_term_algebra_matches_formulaic(prefix, terms):
    try:
        formulas.parse_predictors(terms)
    except js.SurveyError as error:
        assume("for a power" not in str(error))
    assert_matches_formulaic(prefix + terms)


@pytest.mark.parametrize(
    ("r_spelling", "equivalent"),
    [
        ("factor(k) + as.factor(g)", "C(k) + g"),
        ("relevel(factor(k), ref='2')", "C(k, contr.treatment(2))"),
        ("factor(g, levels=c('c', 'a', 'b'))", "C(g, levels=['c', 'a', 'b'])"),
        ("factor(g, c('c', 'a', 'b'))", "C(g, levels=['c', 'a', 'b'])"),
        ("I(age^2) + poly(x, 2, raw=TRUE)", "I(age**2) + x + I(x**2)"),
        ("(x + g)^2", "x * g"),
        ("I(g %in% c('a', 'b') & !flag)", "I(g != 'c' and not flag)"),
        ("ifelse(is.na(partial), 0, partial)", "fillna(partial, 0)"),
    ],
)
def test_r_spelling_gives_the_same_columns(r_spelling, equivalent):
    actual, expected = (
        Encoder.fit(f, Table(DATA))[1] for f in (r_spelling, equivalent)
    )
    assert_allclose(actual, expected)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("age ~ x + x**2", r"write I\(x\*\*2\)"),
        ("age ~ x:x", r"write I\(x\*\*2\)"),
        ("age ~ x - k", r"write I\(a - b\)"),
        ("age ~ x / 100", r"inside I\(\)"),
        ("age ~ x > 0", r"inside I\(\)"),
        ("age ~ x + (1 | g)", 'cluster="g"'),
        ("age ~ .", "list the predictors"),
        ("age ~ x + offset(log(k))", "offset="),
        ("cbind(k, age) ~ x", r"s / \(s \+ f\)"),
        ("age ~ ns(x, 3)", r"cr\(x"),
        ("age ~ x k", "backticks"),
        ("age ~ x ~ k", "'~' is unexpected"),
        ("age ~ agee", "Did you mean 'age'"),
        ("age ~ log(partial)", "'partial' of the data has no value in row 1"),
        ("age ~ C(log(x))", "not finite in row 1"),
        ("age ~ I(g.where(x > 0))", "no value in row 1"),
        ("age ~ C(g, levels=['a', 'b'])", "lacks 'c', which is in row 3"),
        ("age ~ relevel(g, 'z')", "reference level 'z'"),
        ("age ~ x.cumsum()", "no function 'cumsum'"),
        ("age ~ print(x)", "no function 'print'"),
        ("x ~ C(x):C(age):C(`a~b`):g", "5,184 levels"),
        ("x ~ " + "*".join("abcdefghijklmnopqrstuvwxyz"), "10 factors"),
    ],
)
def test_misleading_formula_is_refused(formula, message):
    with pytest.raises(js.SurveyError, match=message):
        encode_formula(formula)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("age - x", DATA.age - DATA.x),
        ("age**2", (1.0 * DATA.age) ** 2),
        ("age / 100", DATA.age / 100),
        ("exp10(x)", 10**DATA.x),
        ("Q('a~b')", DATA["a~b"]),
        ("(x > 0) + (age > 25)", 1 * (DATA.x > 0) + (DATA.age > 25)),
    ],
)
def test_outcomes_and_terms_are_plain_arithmetic(expression, expected):
    y, _, columns = encode_formula(f"{expression} ~ I({expression})")
    assert_allclose(y, expected)
    assert_allclose(columns[1], expected)


def test_statistics_are_those_of_the_fitted_rows_and_of_each_column():
    table = Table({"cost ($)": [1, 3, 50], "cost (€)": [101, 105, 900]})
    predictors = "0 + center(`cost ($)`) + I(`cost (€)` - `cost (€)`.mean())"
    encoder, columns = Encoder.fit(predictors, table, np.array([True, True, False]))
    assert_allclose(columns, [[-1, 1], [-2, 2]])
    assert_allclose(
        encoder.encode(Table({"cost ($)": [6], "cost (€)": [100]})), [[4], [-3]]
    )


def test_levels_of_another_table_are_matched_by_name():
    encoder, _ = Encoder.fit("0 + C(k)", Table(DATA))
    for values in (["3"], [3.0], pd.Categorical([3], [3, 1])):
        assert_allclose(encoder.encode(Table({"k": values})), [[0], [0], [1]])
    with pytest.raises(js.DataError, match="has 4, which the model lacks, in row 2"):
        encoder.encode(Table({"k": [1, 4]}))


def test_handled_missing_values_do_not_exclude_rows():
    predictors = "x + isna(partial) + fillna(partial, 0) + C(g, Sum)"
    assert formulas.list_variables(predictors, Table(DATA)) == ["g", "x"]
    assert formulas.list_variables("partial / 100", Table(DATA)) == ["partial"]


def test_declared_order_sets_event_and_reference_levels():
    table = Table(DATA)
    y, levels = outcomes.encode_outcome("binomial", table, "h", ALL_ROWS)
    assert y.tolist() == (DATA.h == "high").tolist()
    encoder, _ = Encoder.fit("h + relevel(k, 2) + x", table)
    assert outcomes.describe_levels(encoder, "binomial", "h", levels) == [
        "The event is h = 'high', against 'low'.",
        "Reference levels: h = 'low', k = 2.",
    ]


def test_encoding_never_touches_the_warning_filters(monkeypatch):
    predictors = "g * bs(x, df=4) + C(k, Sum)"
    expected = Encoder.fit(predictors, Table(DATA))[1]
    with monkeypatch.context() as patch, ThreadPoolExecutor(4) as pool:
        patch.delattr(warnings.catch_warnings, "__enter__")
        results = list(pool.map(Encoder.fit, [predictors] * 8, [Table(DATA)] * 8))
    for _, columns in results:
        assert_allclose(columns, expected)


def test_ordinary_formula_does_not_import_formulaic():
    script = (
        "import sys; from jaxsurvey.tables.formulas import Encoder, Table;"
        "Encoder.fit('g * log(x) + C(x)', Table({'x': [1, 2], 'g': ['a', 'b']}));"
        "assert 'formulaic' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_encoding_can_be_traced():
    predictors = "g * center(x)"

    def encode(x, codes):
        columns = {"x": Column(x), "g": Column(codes, None, pd.Index(list("abc")))}
        return Encoder.fit(predictors, Table(columns))[1]

    actual = jax.jit(encode)(DATA.x.to_numpy(), np.arange(12) % 3)
    assert_allclose(actual, Encoder.fit(predictors, Table(DATA))[1], atol=1e-6)


ATOMS = ["x", "age", "g", "`a~b`", "flag", "partial", "z", "0", "1", "2.5", "'a'", "."]
ATOMS += ["NA", "[1, 2]", "Sum"]
OPERATORS = ["+", "-", "*", "/", ":", "**", "^", "|", "~", ",", ">", "==", " %in% "]
FUNCTIONS = ["", "I", "C", "Q", "log", "exp", "scale", "poly", "bs", "np.sum", "cut"]
FUNCTIONS += ["where", "fillna", "isna", "relevel", "round", "clip", "sd", "cr"]
TERMS = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: (
        st.tuples(inner, st.sampled_from(OPERATORS), inner).map("".join)
        | st.builds(
            "{}({})".format,
            st.sampled_from(FUNCTIONS),
            st.lists(inner, min_size=1, max_size=3).map(",".join),
        )
    ),
    max_leaves=5,
)


@settings(max_examples=5 * settings().max_examples)
@given(
    st.builds("{} ~ {}".format, st.just("x") | TERMS, TERMS)
    | st.text("xg1 ~+-:()[]{}`'\"\\\n\0é", max_size=12)
)
def test_any_formula_gives_columns_or_a_survey_error(formula):
    with suppress(js.SurveyError):
        y, encoder, columns = encode_formula(formula)
        assert len(set(encoder.names)) == len(columns)
        assert np.isfinite([y, *columns]).all()
        assert_allclose(encoder.encode(Table(DATA)), columns)


def test_zero_padded_text_is_a_code_only_with_few_levels():
    regions = Table({"region": ["02", "04", "16"] * 10})
    assert Encoder.fit("region", regions)[0].reference_levels == {"region": "02"}
    ages = Table({"age": [f"{age:02}" for age in range(5, 35)] * 10})
    with pytest.raises(js.DataError, match=r"'05'.*number\(age\).*C\(age\)"):
        Encoder.fit("age", ages)
    assert Encoder.fit("number(age)", ages)[1][1][:2].tolist() == [5, 6]
    assert len(Encoder.fit("C(age)", ages)[1]) == 30
