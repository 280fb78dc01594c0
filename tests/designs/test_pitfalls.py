"""Kinds of fault that users of survey software meet, on one invented table."""

import io

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import jaxsurvey as js

TABLE = pd.read_csv(
    io.StringIO("""h,psu,w,y,x,g,k
A,1,2,3,1,a,u
A,1,3,7,4,b,u
A,2,4,4,2,a,v
A,2,1,10,6,b,v
B,1,5,6,3,a,v
B,1,2,1,1,b,u
B,2,3,8,5,b,v
B,3,4,5,2,b,u
""")
)
MARGINS = {"g": {"a": 12, "b": 18}, "k": {"u": 14, "v": 16}}
LINEAR = [
    1.690140845,
    3.295774648,
    3.718309859,
    1.267605634,
    5.070422535,
    1.690140845,
    3.549295775,
    3.718309859,
]


def design(table=TABLE, **options):
    return js.Design(
        table, **{"weights": "w", "strata": "h", "clusters": "psu"} | options
    )


def with_cell(column, rows, value):
    """Rows count from one."""
    return TABLE.assign(
        **{column: TABLE[column].mask(np.isin(TABLE.index + 1, rows), value)}
    )


def assert_is(result, estimate, se, label=None):
    label = result.estimate.index[0] if label is None else label
    assert (result.estimate[label], result.se[label]) == approx(
        (estimate, se), rel=2e-9
    )


def test_reused_cluster_labels():
    assert design().df == 3
    assert_is(js.mean(design(), "y"), 5.375, 0.5010026839)
    assert_is(js.total(design(), "y"), 129, 10.63014581)


def test_domains_keep_the_other_rows_in_the_design():
    assert_is(
        js.total(design().subset((TABLE.y > 3) & (TABLE.y != 5)), "y"), 101, 27.94637722
    )
    gap = design(with_cell("y", 8, np.nan))
    with pytest.raises(js.DataError, match=r"'y' .* no value in row 8"):
        js.mean(gap, "y")
    assert_is(js.mean(gap, "y", missing="drop"), 5.45, 0.6008171519)


def test_a_missing_group_or_second_variable():
    shares = js.mean(design(with_cell("g", 2, None)), "g", missing="drop")
    assert_is(shares, 0.5238095238, 0.1536939973, "a")
    assert "lack of 'g': 1" in str(shares)
    both = js.mean(design(with_cell("y", 8, np.nan)), ["y", "x"], missing="drop")
    assert both.estimate.tolist() == approx([5.45, 2.833333333])


@pytest.mark.parametrize("estimator", [js.mean, js.total, js.quantile])
def test_an_empty_domain(estimator):
    result = estimator(
        design(with_cell("y", [1, 3, 5], np.nan)), "y", by="g", missing="drop"
    )
    assert result.to_frame().loc["a", "estimate":"upper"].isna().all()
    assert "No rows, so no estimate: 'a'" in str(result)
    if estimator is js.mean:
        assert_is(result, 5.923076923, 1.082727061, "b")


def test_degrees_of_freedom_of_domains():
    assert js.mean(design(df="design"), "y", by="g").df.tolist() == [1, 3]
    one = js.mean(design().subset((TABLE.h == "A") & (TABLE.psu == 1)), "y")
    assert (one.estimate.item(), one.df.item()) == approx((5.4, 0))
    assert one.to_frame()[["se", "lower", "upper"]].isna().all(axis=None)
    assert "one sampled unit" in str(one)


def test_a_stratum_with_one_cluster():
    table = with_cell("h", 8, "C")
    with pytest.raises(js.DataError, match="h = C has only one"):
        design(table)
    for rule, se in {
        "remove": 0.5640410988,
        "adjust": 0.5674932697,
        "average": 0.690806443,
    }.items():
        assert_is(js.mean(design(table, lonely=rule), "y"), 5.375, se)
    census = table.assign(N=table.h.map({"A": 10, "B": 10, "C": 1}))
    assert_is(js.mean(design(census, population="N"), "y"), 5.375, 0.5044936956)


def test_the_meaning_of_a_correction():
    table = TABLE.assign(
        N=[10] * 4 + [6] * 4, f=[0.2] * 4 + [0.5] * 4, few=[10] * 4 + [2] * 4
    )
    for option in ({"population": "N"}, {"fraction": "f"}):
        assert_is(js.mean(design(table, **option), "y"), 5.375, 0.3549967295)
    for option, message in [
        ({"population": "few"}, "h = B has more sampled units"),
        ({"population": "y"}, "h = A has more than one value"),
        ({"population": "f"}, "Give fractions as"),
        ({"fraction": "N"}, "Give counts as"),
    ]:
        with pytest.raises(js.DataError, match=message):
            design(table, **option)


def test_derived_estimates():
    assert_is(js.mean(design(), "y").apply(lambda e: 2 - e["y"]), -3.375, 0.5010026839)
    assert_is(
        js.mean(design(), "y", by="g").contrast({"b": 1, "a": -1}),
        1.195804196,
        1.578692078,
    )
    assert_is(
        js.mean(design(), "g").apply(lambda e: 100 * e["a"]), 45.83333333, 16.50401683
    )


def test_raking_and_its_variance():
    raked = design().calibrate(MARGINS, method="raking")
    assert raked.weights[:3].tolist() == approx(
        [1.985418056, 4.004860648, 4.450925309], rel=1e-9
    )
    assert js.mean(raked, "y").se.item() == approx(0.49046622, rel=2e-8)
    as_in_r = design().calibrate(MARGINS, method="raking", errors="r_survey")
    assert_is(js.mean(as_in_r, "y"), 5.51403171, 0.4771037237)


@pytest.mark.parametrize(
    ("margins", "message"),
    [
        ({"k": {"u": 14, "v": 26}}, "'k' add up to 40, but those for 'g' to 30"),
        ({"g": {"a": 12, "b": 10, "c": 8}}, "'g' have 'c', which the sample lacks"),
        ({"g": {"a": 30}}, "'g' lack 'b', which the sample has"),
        ({"g": {"a": 12, "u": 18}}, "'g' lack 'b'"),
    ],
)
def test_margins_that_cannot_be_met(margins, message):
    with pytest.raises(js.DataError, match=message):
        design().calibrate(MARGINS | margins, method="raking")


def test_levels_are_matched_by_name_and_may_be_shares():
    other = design().calibrate(
        {"k": {"v": 16, "u": 14}, "g": {"b": 0.6, "a": 0.4}}, size=30
    )
    assert other.weights.tolist() == approx(
        design().calibrate(MARGINS).weights.tolist()
    )


def test_scaled_zero_and_redundant_controls():
    d = design(
        TABLE.assign(
            less=TABLE.x - 3, huge=1e9 * TABLE.x, twice=2 * TABLE.x, far=TABLE.x + 1e9
        )
    )
    for controls in (
        {"x": 72},
        {"less": 0},
        {"huge": 72e9},
        {"x": 72, "twice": 144},
        {"far": 24e9 + 72},
    ):
        weighted = d.calibrate(controls, size=24)
        assert weighted.weights.tolist() == approx(LINEAR, rel=1e-9)
        assert js.mean(weighted, "y").se.item() == approx(
            js.mean(d.calibrate({"x": 72}, size=24), "y").se.item()
        )
    with pytest.raises(js.ConvergenceError, match="twice reaches"):
        d.calibrate({"x": 72, "twice": 150}, size=24)


def test_bounds_and_trimming():
    factors = (
        design()
        .calibrate({"x": 72}, size=24, method="logit", bounds=(0.88, 1.3))
        .weights
        / TABLE.w
    )
    assert (factors.min(), factors.max()) == approx(
        (0.8899046098, 1.273062107), rel=1e-9
    )
    for total, options in [
        (30, {"method": "logit", "bounds": (0.8, 1.2)}),
        (30, {"bounds": (0.8, 1.2)}),
        (20, {"method": "raking"}),
    ]:
        with pytest.raises(js.ConvergenceError, match=f"x reaches .* of {total}"):
            design().calibrate({"x": total}, size=24, **options)
    with pytest.raises(js.SurveyError, match="`bounds` go with"):
        design().calibrate(MARGINS, method="raking", bounds=(0.5, 2))
    with pytest.warns(
        js.SurveyWarning, match=r"g = a reaches 11\.7375 of 12; g = b reaches 18\.2625"
    ):
        assert design().calibrate(MARGINS, method="raking").trim(5).weights.max() == 5


def test_negative_calibrated_weights():
    with pytest.warns(
        js.SurveyWarning, match="2 weights are negative, the first in row 4"
    ):
        d = design().calibrate({"x": 30}, size=24)
    assert d.weights[[3, 6]].tolist() == approx([-1.542253521, -2.218309859])
    assert js.mean(d, "y").se.item() == approx(0.46583549, rel=2e-8)
    assert_is(js.glm(d, "y ~ g"), -3.427338305, 4.06907121, "g[T.b]")


def test_bad_and_zero_weights():
    for column, value in [
        ("w", -2),
        ("w", np.nan),
        ("w", np.inf),
        ("h", None),
        ("psu", np.nan),
    ]:
        with pytest.raises(js.DataError, match=f"'{column}' .* in row 1"):
            design(with_cell(column, 1, value))
    controls = {"controls": {"x": 72}, "size": 24}
    assert_is(
        js.mean(design(with_cell("w", 2, 0)).calibrate(**controls), "y"),
        5.627232143,
        0.2220936364,
    )
    assert js.quantile(design(with_cell("w", 4, 0)), "y", 1).estimate.item() == 8
    with pytest.raises(js.DataError, match=r"'x' .* no value in row 2"):
        design(with_cell("x", 2, np.nan)).calibrate(**controls)
    gap = design(with_cell("y", 8, np.nan)).calibrate(**controls)
    assert_is(js.mean(gap, "y", missing="drop"), 5.729166667, 0.3507389617)


def test_the_scale_of_replicates():
    raised = {
        "r1": [1, 2, 5, 6],
        "r2": [1, 2, 7, 8],
        "r3": [3, 4, 5, 6],
        "r4": [3, 4, 7, 8],
    }
    factors = {
        name: 0.5 + np.isin(TABLE.index + 1, rows) for name, rows in raised.items()
    }
    d = design(TABLE.assign(**{name: TABLE.w * each for name, each in factors.items()}))
    for options, se in [
        ({"method": "fay", "rho": 0.5}, 0.5017331074),
        ({"method": "successive_differences"}, 0.5017331074),
        ({"multiplier": 0.25}, 0.2508665537),
        ({"multiplier": 0.3}, 0.2748105408),
    ]:
        assert_is(
            js.mean(d.with_replicates(columns=list(raised), **options), "y"), 5.375, se
        )
    assert (
        js.mean(d.with_replicates(list(raised), multiplier=1, df=7), "y").df.item() == 7
    )
    with pytest.warns(js.SurveyWarning, match="taken as factors"):
        d = design(TABLE.assign(**factors)).with_replicates("fay", columns=list(raised))
    assert_is(js.mean(d, "y"), 5.375, 0.5017331074)


def test_failed_replicates_are_announced():
    rare = design(with_cell("g", 8, "c"))
    controls = {"g": {"a": 10, "b": 10, "c": 4}}
    with pytest.raises(js.ConvergenceError, match="1 of 5 replicates"):
        js.mean(rare.with_replicates("jackknife").calibrate(controls), "y")
    dropped = js.mean(
        rare.calibrate(controls).with_replicates("jackknife", failed="drop"), "y"
    )
    assert dropped.se.item() > 0
    assert "were left out" in str(dropped)
    by_group = js.mean(rare.with_replicates("jackknife"), "y", by="g")
    assert by_group.se.isna().tolist() == [False, False, True]


def test_edges_of_regression():
    line = js.glm(design(), "y ~ x")
    assert_is(line, 1.274647887, 0.7134630212, "Intercept")
    assert_is(line, 1.447183099, 0.2087596192, "x")
    with pytest.raises(js.DataError, match="'twice' is constant, or a combination"):
        js.glm(design(TABLE.assign(twice=2 * TABLE.x)), "y ~ x + twice")
    saturated = js.glm(design(df="design"), "y ~ x + g + k")
    assert saturated.pvalue.isna().all()
    assert np.isnan(saturated.wald_test("g").pvalue)
    for link in ("logit", "probit", "cloglog"):
        with pytest.raises(js.ConvergenceError, match="separate"):
            js.glm(design(), "I(x > 2) ~ x", family="binomial", link=link)


def test_precision_and_invariance():
    assert_is(js.mean(design(), TABLE.y + 1e9), 1e9 + 5.375, 0.5010026839)
    assert_is(js.mean(design(), TABLE.y / 20), 0.26875, 0.02505013419)
    assert_is(
        js.glm(design(), "I(y + 1e9) ~ I(x + 1e9)"),
        1.447183099,
        0.2087596192,
        "I(x + 1000000000.0)",
    )
    logit = js.glm(design(weights=1e6 * TABLE.w), "I(g == 'a') ~ x", family="binomial")
    assert logit.estimate.tolist() == approx([1.495148943, -0.604810499], rel=1e-9)
    mean = js.mean(design(), "y")
    assert (mean.deff().item(), mean.deff(replace=False).item()) == approx(
        (0.3846624382, 0.5769936574)
    )
    assert js.mean(design(weights=TABLE.w / 3), "y").deff(replace=False).isna().all()


def test_boundaries():
    table = js.quantile(design(), "y", [0.5, 0.95]).to_frame()
    assert table.estimate.tolist() == [5, 8]
    assert table.lower[0.95] == 7
    assert np.isnan(table.upper[0.95])
    for share in (
        js.proportion(design(), TABLE.y > 99),
        js.mean(design(), 1.0 * (TABLE.y > 99)),
    ):
        lower, upper = share.confint().iloc[0]
        assert lower == 0
        assert 1 - 0.025 ** (1 / 8) <= upper < 1
    undefined = js.ratio(design(), "y", 0 * TABLE.x)
    assert undefined.estimate.isna().all()
    assert "denominator is zero" in str(undefined)


def test_no_hidden_state():
    table = TABLE.copy()
    d = design(table)
    first = js.mean(d, "y").to_frame()
    js.mean(d.calibrate(MARGINS).subset(table.x > 1), "y", by="g")
    pd.testing.assert_frame_equal(table, TABLE)
    table.loc[0, ["y", "w"]] = 99
    pd.testing.assert_frame_equal(js.mean(d, "y").to_frame(), first, check_exact=True)


# The twentieth kind, redrawn or irreproducible replicates, is in test_simulation.py.
