"""Two-phase samples, on invented data."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy.stats import norm
from pytest import approx

import jaxsurvey as js
from jaxsurvey.twophase.encoding import encode_model

COHORT, CUTS = js.examples.cohort(), [110, 150]
FORMULA = "pressure ~ marker + age"


def build_design(table=COHORT, **options):
    options = {"selected": "measured", "outcome": "pressure", "cuts": CUTS} | options
    return js.twophase.Design(table, **options)


def get_figures(result):
    return result.to_frame()[["estimate", "se"]].to_numpy()


@pytest.fixture(scope="module")
def categories():
    """A cohort of 4,000, in which each of three outcomes has its own sampling rate."""
    random = np.random.default_rng(5)
    x = random.normal(size=4000)
    y = np.digitize(x + random.logistic(size=4000), [2, 3])
    return pd.DataFrame(
        {"x": x, "y": y, "selected": random.random(4000) < np.array([0.1, 1, 0.8])[y]}
    )


@pytest.mark.parametrize("method", ["weighted", "conditional", "estimated", "profile"])
def test_with_everyone_selected_each_method_is_the_cohort_fit(method):
    table = COHORT.dropna()
    expected = js.glm(js.Design(table), FORMULA).estimate
    actual = js.twophase.fit(FORMULA, build_design(table), method=method)
    assert actual.estimate.tolist() == approx(expected.tolist(), rel=1e-9)


def test_mean_score_solves_the_imputed_score():
    fit, rows = (
        js.twophase.fit(FORMULA, build_design(), method="mean_score"),
        COHORT.dropna(),
    )
    x = np.c_[np.ones(len(rows)), rows.marker, rows.age]
    scores = pd.DataFrame(
        x * (rows.pressure.to_numpy() - x @ fit.estimate)[:, None], rows.index
    )
    scores = scores.reindex(COHORT.index)
    means = scores.groupby(np.searchsorted(CUTS, COHORT.pressure)).transform("mean")
    assert scores.fillna(means).sum().tolist() == approx([0, 0, 0], abs=1e-5)
    assert get_figures(fit) == approx(
        get_figures(js.twophase.fit(FORMULA, build_design()))
    )


@pytest.mark.parametrize("method", ["conditional", "profile"])
def test_case_control_sampling_influence_only_the_intercepts(categories, method):
    sample, counts = categories[categories.selected], categories.y.value_counts()
    two = js.twophase.Design(sample, outcome="y", counts=counts)
    naive, fit = (
        js.twophase.fit("y ~ x", two, family="multinomial", method=m)
        for m in ("complete", method)
    )
    assert get_figures(fit)[1::2] == approx(get_figures(naive)[1::2])
    rates = np.log(sample.y.value_counts() / counts).sort_index().to_numpy()
    assert (naive.estimate - fit.estimate)[::2].tolist() == approx(rates[1:] - rates[0])


@pytest.mark.parametrize(
    ("family", "method", "cuts", "truth"),
    [
        ("ordinal", "estimated", [0], [1, 2, 3]),
        ("poisson", "profile", [1], [-0.5, 0.5]),
    ],
)
def test_counts_and_ordered_outcomes_in_coarser_classes(family, method, cuts, truth):
    random = np.random.default_rng(6)
    x = random.normal(size=20_000)
    y = np.digitize(x + random.logistic(size=len(x)), [2, 3])
    y = random.poisson(np.exp(x / 2 - 0.5)) if family == "poisson" else y
    table = {
        "x": x,
        "y": y,
        "selected": random.random(len(x)) < np.where(y > cuts[0], 0.3, 0.05),
    }
    two = js.twophase.Design(table, outcome="y", selected="selected", cuts=cuts)
    fit = js.twophase.fit("y ~ x", two, family=family, method=method)
    assert ((fit.estimate - truth).abs() < 3 * fit.se).all()
    assert (fit.se < 0.06).all()


def test_a_user_density_and_only_the_tails():
    density = js.twophase.Density(
        lambda y, eta, log_sigma: norm.logpdf(y, eta, jnp.exp(log_sigma)),
        lambda y, eta, log_sigma: norm.cdf(y, eta, jnp.exp(log_sigma)),
        {"log_sigma": 4.0},
    )
    tails = build_design(selected=COHORT.measured & ~COHORT.pressure.between(*CUTS))
    fit = js.twophase.fit(FORMULA, tails, method="profile")
    assert ((fit.estimate - [100, 6, 0.5]).abs() < 3 * fit.se).all()
    assert "no weighted fit" in str(fit)
    fits = [
        js.twophase.fit(FORMULA, tails, method="conditional", family=f)
        for f in (density, "gaussian")
    ]
    assert get_figures(fits[0].parameters) == approx(get_figures(fits[1].parameters))
    with pytest.raises(
        js.DataError, match=r"pressure = \(110, 150\] has nobody selected"
    ):
        js.twophase.fit(FORMULA, tails)


def test_the_profile_fit_is_actual_where_few_rows_explain_the_extreme_outcomes():
    """A few rows need masses far above their design weights."""
    sample = COHORT.measured & (COHORT.index < 4000)
    for seed in range(4):
        random = np.random.default_rng(seed)
        marker = random.normal(size=len(COHORT))
        noise = random.normal(0, 6, len(COHORT))
        table = COHORT.assign(marker=marker, pressure=130 + 15 * marker + noise)
        fit = js.twophase.fit(
            FORMULA, build_design(table, selected=sample), method="profile"
        )
        assert abs(fit.estimate["marker"] - 15) < 4 * fit.se["marker"]


def test_the_hausman_test_detects_a_stratum_that_predicts_the_outcome():
    fit = js.twophase.fit(FORMULA, build_design(), method="conditional")
    assert fit.test.pvalue > 0.05
    random = np.random.default_rng(1)
    table = COHORT.assign(guess=COHORT.pressure + random.normal(0, 15, 5000) > 130)
    table["measured"] &= table.guess | (random.random(5000) < 0.4)
    fit = js.twophase.fit(
        FORMULA, build_design(table, strata="guess"), method="conditional"
    )
    assert fit.test.pvalue < 0.001
    assert "in doubt" in str(fit)


def test_influence_values_of_a_perfect_proxy_give_the_cohort_fit():
    actual = js.twophase.fit(
        "pressure ~ age",
        build_design(),
        method="calibrated",
        influence="pressure ~ age",
    )
    expected = js.glm(js.Design(COHORT), "pressure ~ age")
    assert actual.estimate.tolist() == approx(expected.estimate.tolist())
    assert actual.second_phase_se.max() < 1e-6


@given(
    values=st.lists(st.integers(-50, 50), min_size=1, max_size=64),
    shift=st.floats(-1e3, 1e3),
)
def test_condensing_keeps_the_moments(values, shift):
    y, weights = np.resize(values, 64) / 50, 1.0 * (np.arange(64) < len(values))
    with jax.enable_x64(True):
        points, masses = map(
            np.asarray, js.twophase.condense(y + shift, weights, 1 * (y > 0), 2, 4)
        )
    for power in range(8):
        assert (masses * (points - shift) ** power).sum() == approx(
            weights @ y**power, abs=1e-7
        )


def test_condensing_suits_a_user_density_that_is_smooth_in_the_logarithm(x64):
    skewed = COHORT.assign(pressure=np.exp((COHORT.pressure - 130) / 12))
    density = js.twophase.Density(lambda y, eta: norm.logpdf(jnp.log(y), eta))
    cohort = encode_model(
        FORMULA, build_design(skewed, cuts=[1]), density, None
    ).encode_unmeasured_outcomes()
    expected = (np.log(skewed.pressure[~skewed.measured]) ** 2).sum()
    assert (
        cohort.unmeasured_counts * np.log(cohort.event_values) ** 2
    ).sum() == approx(expected)


def test_counts_as_a_cross_table_or_by_the_design_cells():
    whole = build_design(strata="screen").to_frame()
    table = pd.crosstab(COHORT.screen, np.searchsorted(CUTS, COHORT.pressure))
    for counts in (table, whole.cohort):
        two = build_design(
            COHORT.dropna(), selected=None, strata="screen", counts=counts
        )
        pd.testing.assert_frame_equal(two.to_frame(), whole)


def test_a_plan_refuses_a_span_that_misses_outcomes():
    density, x = js.twophase.Density(norm.logpdf, norm.cdf), {"x": [0.0, 1.0]}
    options = {"size": 100, "family": density, "cuts": [0], "span": (-1, 1)}
    with pytest.raises(js.SurveyError, match=r"add up to 0\.6827"):
        js.twophase.Plan("x", x, {"Intercept": 0, "x": 0}, **options)


def test_the_planner_finds_neyman_s_allocation_for_weighting():
    x = np.linspace(-2, 2, 9)
    table = {"x": x, "side": x > 0.2}
    plan = js.twophase.Plan(
        "x",
        table,
        {"Intercept": -2, "x": 1},
        size=1e5,
        family="binomial",
        strata="side",
    )
    p, columns = 1 / (1 + np.exp(2 - x)), np.array([x**0, x])
    influence = np.linalg.solve((columns * p * (1 - p)) @ columns.T, columns)[1]
    deviations = []
    for side in (x < 0.2, x > 0.2):
        for y, probability in ((0, 1 - p), (1, p)):
            variance = np.cov(
                (influence * (y - p))[side], aweights=probability[side], ddof=0
            )
            deviations.append(probability[side].sum() * np.sqrt(variance))
    actual = plan.allocate(1000, "x")
    assert actual.measure.sum() == 1000
    assert actual.measure.tolist() == approx(
        1000 * np.array(deviations) / sum(deviations), abs=1
    )

    efficiency = plan.efficiency(actual.fraction)
    assert (efficiency < 1 + 1e-9).all(axis=None)
    assert (efficiency.loc["weighted_known"] < efficiency.loc["weighted"]).all()
    whole = np.sqrt(
        np.diag(np.linalg.inv((columns * p * (1 - p)) @ columns.T * 1e5 / 9))
    )
    assert plan.standard_errors(1).to_numpy() == approx(np.tile(whole, (7, 1)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cuts": [150, 110]}, "must be finite and increase"),
        ({"cuts": [110, 500]}, r"leave the class \(500, inf\]"),
        ({"cuts": None}, "Give the `cuts`"),
        ({"selected": "age"}, "'age' .* row 1.* 0 or 1"),
        ({"selected": COHORT.age > 0}, "'marker' .* no value in row"),
        (
            {
                "table": COHORT.dropna(),
                "selected": None,
                "counts": {0: 900, 1: 9, 2: 900},
            },
            r"pressure = \(110, 150\] has more sampled rows",
        ),
    ],
)
def test_invalid_options_are_named(options, message):
    with pytest.raises(js.SurveyError, match=message):
        js.twophase.fit(FORMULA, build_design(**options))
