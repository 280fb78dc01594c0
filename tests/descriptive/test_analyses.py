"""Identities and invalid input of each analysis for publication."""

import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxsurvey as js
from jaxsurvey.descriptive.model_comparison import compute_saddlepoint_pvalue

STANDARD = {"young": 5, "middle": 3, "old": 2}


@pytest.fixture(scope="module")
def design(people):
    return js.Design(people, weights="w", strata="h", clusters="psu", df="design")


def assert_same_estimates(first, second):
    assert_allclose(first.estimate, second.estimate, rtol=1e-8)
    assert_allclose(first.se, second.se, rtol=1e-8)


def test_table_shares_equal_proportions(design):
    by_row = js.tabulate(design, "sex", "age", shares="row")
    expected = js.proportion(design, "age", by="sex")
    assert_allclose(by_row.to_frame().iloc[:, :5], expected.to_frame())

    by_column = js.tabulate(design, "age", "sex", shares="column")
    assert list(by_column.estimate.index[:2]) == [("middle", "f"), ("middle", "m")]
    swapped = by_column.to_frame().swaplevel().loc[by_row.estimate.index]
    pd.testing.assert_frame_equal(swapped, by_row.to_frame())
    assert_same_estimates(
        by_column.contrast({("old", "m"): 1, ("young", "f"): -1}),
        expected.contrast({("m", "old"): 1, ("f", "young"): -1}),
    )

    cells = js.tabulate(design, "sex", "age")
    cell = js.proportion(design, "sex == 'm' and age == 'old'").to_frame()
    assert_allclose(cells.to_frame().iloc[[4], :5], cell)
    assert cells.pvalue == pytest.approx(js.chisq_test(design, "sex", "age").pvalue)
    assert_same_estimates(js.tabulate(design, "age"), js.proportion(design, "age"))


def test_table_counts_flags_and_empty_cells(people, design):
    table = js.tabulate(design, "x > 1", "x > 0", shares="row", min_count=100)
    expected = pd.crosstab(people["x"] > 1, people["x"] > 0)
    assert list(table.count) == list(expected.to_numpy().ravel())
    assert list(table.unreliable) == [False, False, True, True]
    assert_allclose(table.cv[:2], (table.se / table.estimate)[:2])
    assert table.estimate.iloc[2] == 0 < table.confint()["upper"].iloc[2]
    text = table.to_markdown()
    assert text.count("†") == 3
    assert "fewer than 100 sampled rows" in text
    assert "p <" in text or "p &#60;" in text


def test_table_with_one_level_has_no_test(design):
    table = js.tabulate(design.subset("sex == 'f'"), "sex", "age")
    assert np.isnan(table.pvalue)
    assert "only one level" in table.notes[0]


def test_summary_table_agrees_with_single_analyses(people):
    frame = people.assign(y=people["y"].mask(people["x"] > 1))
    design = js.Design(frame, weights="w", strata="h", clusters="psu")
    table = js.summarize_variables(
        design, ["y", "sex", "answered", "h"], by="age", categorical="h", missing="drop"
    )
    options = {"by": "age", "missing": "drop"}
    assert_allclose(table.se["y"], js.mean(design, "y", **options).se)
    assert_allclose(
        table.confint().loc["answered"],
        js.proportion(design, "answered", **options).confint(),
    )
    assert_allclose(table.overall.estimate["sex"], js.mean(design, "sex").estimate)
    assert table.count["y"].sum() == frame["y"].count()
    assert len(table.estimate["h"]) == 8 * 3
    expected = [
        js.compare_means(design, "y", **options).pvalue,
        js.chisq_test(design, "sex", "age").pvalue,
        js.chisq_test(design, "answered", "age").pvalue,
    ]
    assert_allclose(table.pvalue[:3], expected)


def test_tables_show_the_labels_of_a_file(people, tmp_path):
    frame = people.assign(code=1 + (people["sex"] == "m"))
    frame[["w", "y", "code"]].to_stata(
        tmp_path / "people.dta",
        value_labels={"code": {1: "Woman", 2: "=Man"}},
        variable_labels={"code": "Sex <self-reported>"},
    )
    design = js.Design(js.read(tmp_path / "people.dta"), weights="w").subset("y > 0")
    assert list(js.tabulate(design, "code").estimate.index) == ["Woman", "=Man"]
    table = js.summarize_variables(design, ["y", "code"])
    assert "Sex &lt;self-reported&gt;, % (SE)" in table.to_html()
    table.to_excel(tmp_path / "table.xlsx")
    workbook = openpyxl.load_workbook(tmp_path / "table.xlsx")
    cell = workbook["Table"]["B6"]
    assert (cell.value, cell.data_type) == ("=Man", "s")
    assert workbook["Values"]["C3"].value == pytest.approx(table.estimate.iloc[0])


def test_one_sample_and_paired_t_tests_equal_scipy(people):
    design = js.Design(people, df=len(people) - 1)
    for test, expected in (
        (js.compare_means(design, "y", null=2.2), stats.ttest_1samp(people["y"], 2.2)),
        (js.compare_means(design, "x - y"), stats.ttest_rel(people["x"], people["y"])),
    ):
        assert_allclose([test.statistic, test.pvalue], expected[:2])


def test_comparison_of_three_means_equals_a_regression(design):
    test, fit = js.compare_means(design, "y", by="age"), js.glm(design, "y ~ age")
    assert_allclose(test.to_frame(), fit.to_frame()[1:])
    assert test.pvalue == pytest.approx(fit.wald_test("age").pvalue)
    assert list(test.estimate.index) == ["old - middle", "young - middle"]


def test_comparison_does_not_depend_on_the_reference_group(people):
    rare = np.where(people["psu"] < 4, "a", people["age"])
    tests = [
        js.compare_means(
            js.Design(people.assign(g=g), weights="w", clusters="psu", df="effective"),
            "y",
            by="g",
        )
        for g in (rare, np.char.replace(rare.astype(str), "a", "z"))
    ]
    assert tests[0].pvalue == pytest.approx(tests[1].pvalue)


def test_rank_difference_is_the_mann_whitney_statistic(people):
    grade = pd.cut(people["y"], 5, labels=list("edcba"))
    test = js.compare_ranks(js.Design(people.assign(grade=grade)), "grade", by="sex")
    women, men = (codes for _, codes in grade.cat.codes.groupby(people["sex"]))
    area = stats.mannwhitneyu(men, women).statistic / len(men) / len(women)
    assert_allclose(test.estimate, area - 0.5)

    test = js.compare_ranks(js.Design(people), "y", by="sex", score="van_der_waerden")
    scores = pd.Series(stats.norm.ppf((people["y"].rank() - 0.5) / len(people)))
    assert_allclose(test.estimate, scores.groupby(people["sex"]).mean().diff()["m"])


def test_standardised_mean_equals_a_poststratified_mean(design):
    result = js.standardize_mean(design, "sex", over="age", standard=STANDARD)
    weighted = design.poststratify("age", {k: 100 * v for k, v in STANDARD.items()})
    assert_allclose(result.to_frame(), js.proportion(weighted, "sex").to_frame())


def test_gini_is_half_the_relative_mean_difference(people, design):
    y, w = np.round(people["y"].to_numpy()), people["w"].to_numpy()
    expected = w @ np.abs(y - y[:, None]) @ w / (2 * w.sum() * (w @ y))
    gini = js.estimate_gini(design, y)
    assert_allclose(gini.estimate, expected)
    assert "negative" in gini.notes[0]


def test_domains_share_the_poverty_threshold(design):
    overall = js.estimate_poverty_rate(design, "exp(y)")
    by_age = js.estimate_poverty_rate(design, "exp(y)", by="age")
    line = overall.threshold.estimate.item()
    assert line == pytest.approx(0.6 * js.quantile(design, "exp(y)").estimate.item())
    fixed = js.proportion(design, f"exp(y) <= {line}", by="age")
    assert_allclose(by_age.estimate, fixed.estimate)

    everyone = js.estimate_poverty_rate(design, "exp(y)", by="w > 0")
    assert_same_estimates(everyone, overall)
    rich = js.estimate_poverty_rate(design, "exp(y)", by="y > 3").to_frame().loc[True]
    assert rich["estimate"] == 0 < rich["upper"] < 0.2


def test_undefined_estimates_have_a_note(design):
    correlation = js.estimate_correlation(design, "x", "h / 10 + 0.1", by="h")
    assert correlation.estimate.isna().all()
    assert "A variable is constant" in correlation.notes[0]
    assert "not positive" in js.estimate_gini(design, "y - 9").notes[-1]
    test = js.compare_means(design, "y", by="psu == 3")
    assert np.isnan(test.pvalue)
    assert "one sampled unit" in test.notes[0]


@pytest.mark.parametrize(
    ("formula", "family", "expected"),
    [
        ("y ~ age", "gaussian", "y"),
        ("answered ~ age", "binomial", "answered"),
        ("grade ~ age", "multinomial", "C(grade)"),
    ],
)
def test_margins_of_a_saturated_model_are_domain_means(
    design, formula, family, expected
):
    design = design.assign(grade="1 * (y > 1) + (y > 3)")
    margins = js.glm(design, formula, family=family).estimate_margins("age")
    assert_same_estimates(margins, js.mean(design, expected, by="age"))


@pytest.mark.parametrize(
    ("formula", "family", "variable", "at"),
    [
        ("answered ~ x * sex + I(x**2)", "binomial", "x", [-1, 0.5]),
        ("answered ~ x * sex + I(x**2)", "binomial", "sex", ["m", "f"]),
        ("grade ~ x + sex", "ordinal", "sex", ["f", "m"]),
    ],
)
def test_margins_average_the_predictions(people, design, formula, family, variable, at):
    fit = js.glm(design.assign(grade="1 * (y > 1) + (y > 3)"), formula, family=family)
    margins = fit.estimate_margins(variable, at=at, by="age")
    old = people[people["age"] == "old"]
    for value in at:
        predicted = fit.predict(old.assign(**{variable: value})).estimate.to_numpy()
        expected = np.average(predicted.reshape(len(old), -1), 0, old["w"])
        assert_allclose(margins.estimate.sort_index()["old", value], expected)
    differences = margins.compute_differences(at[1]).estimate.sort_index()
    values = margins.estimate.sort_index()["old"]
    assert_allclose(
        differences["old", f"{at[0]:} - {at[1]:}"],
        np.subtract(values.loc[at[0]], values.loc[at[1]]),
    )


def test_margins_of_additive_models_reproduce_the_coefficient(design):
    fit = js.glm(design, "y ~ x + sex")
    difference = fit.estimate_margins("sex").compute_differences()
    assert_same_estimates(difference, fit.contrast({"sex[T.m]": 1}))
    fit = js.glm(design, "answered ~ x + sex", family="poisson", offset="log(w)")
    ratio = fit.estimate_margins("sex").compute_ratios()
    assert_same_estimates(ratio, fit.contrast({"sex[T.m]": 1}).exponentiate())
    assert list(ratio.estimate.index) == ["m / f"]


def test_odds_ratios_name_their_levels_and_plot(design):
    fit = js.glm(design, "sex ~ x + age", family="binomial")
    assert (fit.event, fit.reference_levels) == ("m", {"age": "middle"})
    ratios = fit.exponentiate()
    assert_allclose(ratios.confint(0.9), np.exp(fit.confint(0.9)))
    assert_allclose(ratios.pvalue, fit.pvalue)
    assert "The event is sex = 'm'" in ratios.to_markdown()
    assert_allclose(fit.contrast({"x": 2}).pvalue, fit.pvalue["x"])

    axes = ratios.plot().axes[0]
    assert axes.get_xscale() == "log"
    labels = [label.get_text() for label in axes.get_yticklabels()]
    assert labels == list(fit.estimate.index[1:])
    limits = np.array(axes.collections[0].get_segments())[..., 0]
    assert_allclose(limits, ratios.confint()[1:])


def test_linear_likelihood_ratio_of_one_constraint_is_the_t_test(design):
    larger = js.glm(design, "y ~ x + w")
    test = js.compare_models(larger, js.glm(design, "y ~ I(2 * x - w + 100)"))
    assert_allclose(test.pvalue, larger.contrast({"x": 1, "w": 2}).pvalue)


@pytest.mark.parametrize("family", ["ordinal", "multinomial"])
def test_categorical_models_can_be_compared(people, family):
    design = js.Design(people).assign(grade="1 * (y > 1) + (y > 3)")
    larger, smaller = (
        js.glm(design, f"grade ~ {terms}", family=family) for terms in ("x + age", "x")
    )
    test, wald = js.compare_models(larger, smaller), larger.wald_test("age")
    assert test.statistic == pytest.approx(2 * (larger.loglik - smaller.loglik))
    assert test.df[0] == wald.df[0]
    assert test.pvalue == pytest.approx(wald.pvalue, abs=0.05)
    # Without weights or clusters, the penalty is close to the ordinary AIC's.
    penalty = test.aic["larger"] + 2 * larger.loglik
    assert penalty == pytest.approx(2 * len(larger.estimate), rel=0.1)


@pytest.mark.parametrize("df", [8, np.inf])
@pytest.mark.parametrize("statistic", [0.5, 6, 40])
def test_saddlepoint_approximates_the_f_distribution(statistic, df):
    expected = stats.f.sf(statistic / 4, 4, min(df, 1e8))
    assert compute_saddlepoint_pvalue(statistic, np.ones(4), df) == pytest.approx(
        expected, rel=0.03
    )


def test_pooling_commutes_with_contrasts_and_exponentiation(design):
    designs = [design.assign(score=f"y + {k} * w / 50") for k in range(3)]
    formulas = ["score ~ x + age", "score ~ age + x", "score ~ x + age"]
    fits = list(map(js.glm, designs, formulas, strict=True))
    pooled, terms = js.pool_imputations(fits), {"x": 1, "Intercept": 2}
    assert_allclose(
        pooled.contrast(terms).to_frame(),
        js.pool_imputations(fit.contrast(terms) for fit in fits)
        .to_frame()
        .iloc[:, :-1],
    )
    ratios = js.pool_imputations([fit.exponentiate() for fit in fits])
    assert_allclose(ratios.confint(), np.exp(pooled.confint()))
    assert pooled.wald_test("age").df[0] == 2

    identical = js.pool_imputations([fits[0]] * 2)
    assert_same_estimates(identical, fits[0])
    assert (identical.missing_information == 0).all()


def test_pooled_share_stays_within_its_bounds(design):
    shares = [js.proportion(design.assign(rare=f"x > {t}"), "rare") for t in (2, 2.6)]
    assert js.pool_imputations(shares).confint()["lower"].item() > 0


def test_several_quantiles_and_the_count_of_rows(people, design):
    both = js.quantile(design, ["x", "y"], [0.25, 0.5])
    assert_allclose(
        both.to_frame().loc["y"], js.quantile(design, "y", [0.25, 0.5]).to_frame()
    )
    assert_allclose(
        js.total(design, by="sex").estimate, people.groupby("sex")["w"].sum()
    )


def test_calibration_is_constant_within_households(people):
    frame = people.assign(household=np.arange(len(people)) // 3, w=people["psu"] + 5)
    design = js.Design(frame, weights="w", strata="h", clusters="psu").calibrate(
        {"sex": {"f": 1600, "m": 1500}}, method="raking", constant_within="household"
    )
    assert_allclose(design.weights.groupby(frame["household"]).std(), 0, atol=1e-12)
    assert_allclose(js.total(design, "sex").estimate, [1600, 1500])


def compare_formulas(design, larger, smaller, **options):
    return js.compare_models(js.glm(design, larger), js.glm(design, smaller, **options))


def standardize(design, standard=STANDARD, **options):
    return js.standardize_mean(design, "y", over="age", standard=standard, **options)


@pytest.mark.parametrize(
    ("analysis", "message"),
    [
        (
            lambda d: standardize(d.subset("sex == 'f' or age != 'old'"), by="sex"),
            "cells 'age = old in sex = m' are empty",
        ),
        (lambda d: standardize(d.subset("age != 'old'")), "cells 'old' are empty"),
        (lambda d: standardize(d, {"young": 1, "old": 1}), "lacks the levels 'middle'"),
        (lambda d: standardize(d, STANDARD | {"old": -1}), "sizes of 0 or more"),
        (lambda d: compare_formulas(d, "y ~ x + w", "y ~ sex"), r"not nested.*sex\[T"),
        (lambda d: compare_formulas(d, "y ~ x", "y ~ x + w"), "larger model first"),
        (lambda d: compare_formulas(d, "y ~ x + w", "h ~ x"), "not nested.*outcome"),
        (lambda d: compare_formulas(d, "y ~ x", "y ~ 1", offset="w"), "their offset"),
        (lambda d: compare_formulas(d, "y ~ x", "y ~ I(x + 1)"), "equivalent"),
        (
            lambda d: js.compare_models(
                js.glm(d.subset("x > -2"), "y ~ x"), js.glm(d, "y ~ 1")
            ),
            r"different rows: 2\d\d and 240",
        ),
        (
            lambda d: js.pool_imputations([js.glm(d, "y ~ x"), js.glm(d, "y ~ w")]),
            "imputation 2 differ.*lacks 'x' and adds 'w'",
        ),
        (lambda d: js.pool_imputations([js.mean(d, "y")]), "2 or more"),
        (lambda d: js.compare_means(d, "y", by="w > 0"), "at least two groups"),
        (lambda d: js.compare_ranks(d, "age", by="sex"), "not a number"),
        (lambda d: js.estimate_poverty_rate(d, "y - 9"), "median of 'y - 9' is -"),
        (lambda d: js.glm(d, "y ~ x").estimate_margins("sex"), "Unknown predictor"),
        (lambda d: js.glm(d, "y ~ x").estimate_margins("x"), "with `at`"),
        (lambda d: js.tabulate(d, "x", "y"), "2,500 cells"),
        (lambda d: js.summarize_variables(d, ["y", "y"]), "each variable once"),
    ],
)
def test_invalid_input_names_its_cause(design, analysis, message):
    with pytest.raises(js.SurveyError, match=message):
        analysis(design)
