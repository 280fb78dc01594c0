"""Expressions, subsets, lonely strata, and producers' weights and controls."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import linalg

import jaxsurvey as js

LAYOUT = {"weights": "w", "strata": "h", "clusters": "psu"}


def get_figures(result):
    return result.to_frame()[["estimate", "se"]].to_numpy()


def test_expressions_are_missing_where_their_inputs_are(people):
    frame = people.assign(y=people.y.mask(people.index % 5 == 0))
    design, observed = js.Design(frame, **LAYOUT), frame.dropna()
    expected = np.average(observed.y > 2, weights=observed.w)
    for share in (
        js.proportion(design, "y > 2", missing="drop"),
        js.proportion(design.assign(high="y > 2"), "high", missing="drop"),
        js.proportion(design.subset("notna(y)"), frame.y > 2),
    ):
        assert share.estimate.item() == approx(expected)
    for call in (
        lambda: js.proportion(design, frame.y > 2, missing="drop"),
        lambda: js.mean(design, "x", by=frame.y > 2),
    ):
        with pytest.raises(js.DataError, match='expression such as "y > 0"'):
            call()
    assert js.proportion(design, frame.y.isna()).estimate.item() > 0
    with pytest.raises(js.SurveyError, match=r"by=\['h', 'psu'\]"):
        js.mean(design, "x", by="h + psu")


@pytest.mark.parametrize("method", [None, "jackknife"])
def test_a_lonely_stratum_outside_the_domain_adds_nothing(method):
    columns = {"y": [1, 2, 6, 3, 4, 8, 5, 7], "h": [1, 1, 1, 2, 2, 2, 3, 4]}
    design = js.Design(columns, strata="h", lonely="average")
    design = design.with_replicates(method) if method else design
    assert js.mean(design.subset("h == 1"), "y").se.item() == approx(np.sqrt(7 / 3))
    totals = js.total(design, "y", by="h")
    assert totals.se.tolist() == approx([21**0.5, 21**0.5, np.nan, np.nan], nan_ok=True)
    assert js.total(design.subset("h != 2"), "y").se.item() == approx((3 * 21) ** 0.5)
    assert js.total(design, "y").se.item() == approx((2 * 42) ** 0.5)


@pytest.mark.usefixtures("x64")
def test_the_arrays_of_a_subset_describe_the_domain(weighted, people):
    subset = weighted.subset("age == 'old'")
    y = np.resize(people.y, len(subset.arrays.weights))
    for name in ("mean", "total"):
        result = getattr(js.descriptive.arrays, name)(subset.arrays, y)
        expected = get_figures(getattr(js, name)(subset, "y"))[0]
        assert [result.estimate, result.se] == approx(expected)
    with pytest.raises(js.SurveyError, match="whole sample first"):
        js.designs.calibrated(subset.arrays, y[:, None], [1.0])


@pytest.fixture(scope="module")
def build_producer_design():
    """Two clusters in each of 30 strata, with each column post-stratified by sex."""
    random, psu = np.random.default_rng(1), np.arange(240) // 4
    sex, weights = random.integers(2, size=240), random.uniform(50, 150, 240)

    def poststratify(weights):
        return weights * (12_000 / np.bincount(sex, weights))[sex]

    def build(scheme, **extra_columns):
        stratum, sign, signs = psu // 2, 2 * (psu % 2) - 1, linalg.hadamard(64)
        factors = {
            "fay": 1 + 0.5 * sign * signs[:, stratum + 1],
            "differences": 1 + (signs[:, psu + 1] - signs[:, psu + 2]) / 8**0.5,
            "stratified": [
                1 + s * sign * (stratum == h) for h in range(30) for s in (1, -1)
            ],
            "mean_bootstrap": 1
            + sign * random.choice([-1, 1], (25, 50, 30)).mean(0)[:, stratum],
        }[scheme]
        columns = {f"r{r}": poststratify(weights * f) for r, f in enumerate(factors)}
        columns |= {"w": poststratify(weights), "y": sex} | extra_columns
        return js.Design(columns, weights="w")

    return build


@pytest.mark.parametrize(
    ("scheme", "options", "multiplier"),
    [
        ("fay", {"method": "brr"}, 4 / 64),
        ("fay", {"method": "fay", "rho": 0.3}, 4 / 64),
        ("differences", {"method": "jackknife"}, 4 / 64),
        ("stratified", {"method": "jackknife"}, 1 / 2),
        ("mean_bootstrap", {"method": "bootstrap"}, 25 / 49),
    ],
)
def test_a_wrong_scheme_is_refused_with_the_implied_multiplier(
    build_producer_design, scheme, options, multiplier
):
    design = build_producer_design(scheme)
    with pytest.raises(js.DataError, match="imply a multiplier") as refusal:
        design.with_replicates(**options, columns=r"r\d+")
    implied = float(str(refusal.value).split("about ")[1].split(",")[0])
    assert implied == approx(multiplier, rel=0.1)
    trusted = design.with_replicates(**options, columns=r"r\d+", multiplier=9.0)
    assert trusted.replication.sets[0].scale[0] == 9


def test_columns_that_are_not_replicates_are_named(build_producer_design):
    design = build_producer_design("fay", r=np.ones(240))
    assert design.with_replicates("fay", columns=r"r\d+").df == 63
    with pytest.raises(js.DataError, match="column 'r' sums to"):
        design.with_replicates(columns=r"r\d*", multiplier=0.05)
    with pytest.raises(js.DataError, match="matches 1 whole column names"):
        design.with_replicates("fay", columns="r")


def test_blank_and_negative_weights_have_a_remedy(people):
    frame = people.assign(w=people.w.mask(people.index % 3 == 0))
    with pytest.raises(js.DataError, match=r'weights="fillna\(w, 0\)"'):
        js.Design(frame, weights="w")
    observed = frame.dropna()
    mean = js.mean(js.Design(frame, weights="fillna(w, 0)"), "y")
    assert mean.estimate.item() == approx(np.average(observed.y, weights=observed.w))
    with pytest.raises(js.DataError, match='negative_weights="keep"'):
        js.Design(people, weights="w - 6")
    total = js.total(js.Design(people, weights="w - 6", negative_weights="keep"), "y")
    assert total.estimate.item() == approx((people.w - 6) @ people.y)


def test_controls_that_disagree_by_rounding_are_explained(people):
    by_age = dict.fromkeys([(s, a) for s in "fm" for a in set(people.age)], 1e6)
    by_half = {
        ("f", 0): 1500001,
        ("f", 1): 1500000,
        ("m", 0): 1499999,
        ("m", 1): 1500000,
    }
    design = js.Design(people.assign(half=people.psu % 2), weights="2500 * w")
    with pytest.raises(js.ConvergenceError, match="rounding") as refusal:
        design.calibrate({("sex", "age"): by_age, ("sex", "half"): by_half})
    reached, target = (
        str(refusal.value).split("reaches ")[1].split(";")[0].split(" of ")
    )
    assert float(reached) != float(target)


def test_calibration_can_be_constant_within_households(survey, people):
    households = survey.assign(household=people.index // 3, repeated=people.index % 5)
    controls = {"sex": {"f": 1250, "m": 1150}, "x": 50}
    design = households.calibrate(
        controls, method="raking", constant_within="household"
    )
    factors = (design.weights / people.w).groupby(people.index // 3)
    assert (factors.max() - factors.min()).max() < 1e-12
    assert js.total(design, ["sex", "x"]).estimate.tolist() == approx([1250, 1150, 50])
    with pytest.raises(js.DataError, match="also in another cluster"):
        households.calibrate(controls, constant_within="repeated")


def test_a_table_test_takes_series(survey, people):
    by_name = js.chisq_test(survey, "sex", "age")
    assert js.chisq_test(survey, people.sex, people.age).pvalue == by_name.pvalue


def test_a_declared_order_names_the_event_and_the_reference(people):
    levels = ["Normal", "High"]
    frame = people.assign(
        status=pd.Categorical(np.where(people.y > 2, "High", "Normal"), levels),
        age=pd.Categorical(people.age, ["young", "middle", "old"]),
    )
    design = js.Design(frame, **LAYOUT)
    fit = js.glm(design, "status ~ age", family="binomial")
    assert (fit.event, fit.reference_levels) == ("High", {"age": "young"})
    assert "The event is status = 'High'" in str(fit)
    share = js.proportion(design.subset("age == 'young'"), "status").estimate
    assert list(share.index) == levels
    assert fit.exponentiate().estimate["Intercept"] == approx(
        share["High"] / share["Normal"]
    )
