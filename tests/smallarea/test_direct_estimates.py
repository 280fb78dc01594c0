"""The Fay-Herriot model of a design's domain means: smoothing, links and censuses."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.special import expit

import jaxsurvey as js

AREA_COUNT = 60
AREAS = pd.DataFrame({"area": range(AREA_COUNT), "x": np.linspace(-2, 2, AREA_COUNT)})
COLUMNS = ["prediction", "mse", "lower", "upper"]


@pytest.fixture(scope="module")
def units():
    """Four clusters of four units in each area."""
    rng, cluster = np.random.default_rng(1), np.arange(4 * AREA_COUNT).repeat(4)
    eta = rng.normal(0.8 * AREAS.x, 0.6)[cluster // 4]
    eta += rng.normal(0, 0.4, 4 * AREA_COUNT)[cluster]
    return pd.DataFrame(
        {
            "area": cluster // 4,
            "cluster": cluster,
            "w": rng.uniform(1, 3, len(eta)),
            "normal": rng.normal(eta),
            "income": rng.lognormal(eta),
            "event": rng.binomial(1, expit(eta - 3)),
        }
    )


def estimate_means(units, outcome, **design):
    design = design or {"weights": "w", "strata": "area", "clusters": "cluster"}
    return js.mean(js.Design(units, **design), outcome, by="area")


def fit_direct(direct, areas=AREAS, formula="y ~ x", **options):
    return js.smallarea.fay_herriot(formula, areas, direct=direct, **options)


def test_smoothing_a_simple_sample_pools_the_unit_variance(units):
    sample = units[np.arange(len(units)) % 16 < 2 + units.area % 7].assign(
        N=lambda t: 10 + t.area
    )
    groups = sample.groupby("area").normal
    n = groups.size()
    pooled = np.average(groups.var(), weights=n - 1)
    actual = estimate_means(sample, "normal", strata="area", population="N")
    expected = pooled / n * (1 - n / (10 + n.index))
    assert actual.smoothed_variances().tolist() == approx(expected.tolist())


def test_smoothing_follows_each_area_s_clusters():
    rng, area = np.random.default_rng(2), np.arange(600).repeat(60)
    cluster = 30 * area + np.arange(len(area)) % np.where(area % 2, 3, 10)
    y = rng.normal(rng.normal(0, 0.2**0.5, 18_000)[cluster], 0.8**0.5)
    units = {"area": area, "cluster": cluster, "y": y}
    direct = estimate_means(units, "y", strata="area", clusters="cluster")
    expected = 0.2 / np.array([10, 3]) + 0.8 / 60
    assert direct.smoothed_variances()[:2].tolist() == approx(expected, rel=0.06)


def test_large_samples_keep_their_own_variances():
    rng, area = np.random.default_rng(3), np.arange(10).repeat(200)
    direct = estimate_means(
        {"area": area, "y": rng.normal(0, 1 + area)}, "y", strata="area"
    )
    assert direct.smoothed_variances().tolist() == approx((direct.se**2).tolist())


@pytest.mark.parametrize(
    ("outcome", "options"),
    [
        ("normal", {}),
        ("normal", {"smooth": False}),
        ("income", {"scale": "log"}),
        ("event", {}),
    ],
)
def test_a_census_is_not_moved(units, outcome, options):
    sample = units.assign(N=np.where(units.area % 6, 400, 16))
    direct = estimate_means(sample, outcome, strata="area", population="N")
    fit = fit_direct(direct, **options)
    census = fit.areas[::6]
    for column in "prediction", "lower", "upper":
        assert census[column].tolist() == approx(direct.estimate[::6].tolist())
    assert (fit.areas.mse == 0).tolist() == [
        area % 6 == 0 for area in range(AREA_COUNT)
    ]
    moved = fit.benchmark(1.1 * fit.areas.prediction.sum(), [1] * AREA_COUNT)
    assert moved.prediction[::6].equals(census.prediction)


def test_ratios_are_used_with_their_own_variances(units):
    direct = js.ratio(js.Design(units), "normal", "income", by="area")
    areas = fit_direct(direct, smooth=False).areas
    assert areas.direct_variance.tolist() == approx((direct.se**2).tolist())
    with pytest.raises(js.SurveyError, match="Smoothing is for the means"):
        fit_direct(direct)


def test_given_shares_with_negative_predictions_get_a_note():
    table = AREAS.assign(y=expit(2 * AREAS.x - 2), D=0.01)
    assert 'scale="logit"' in str(
        js.smallarea.fay_herriot("y ~ x", table, variance="D")
    )


def test_a_lonely_unit_is_not_a_census(units):
    sample = units.drop(index=range(1, 16))
    direct = estimate_means(sample, "normal", strata="area", lonely="remove")
    variances = direct.smoothed_variances()
    assert variances[0] == approx(16 * variances[1], rel=0.2)


@pytest.mark.parametrize("scale", [None, "arcsine", "identity"])
def test_shares_stay_between_zero_and_one(units, scale):
    fit = fit_direct(estimate_means(units, "event"), scale=scale)
    assert fit.areas[["prediction", "lower", "upper"]].stack().between(0, 1).all()
    benchmarked = fit.benchmark(0.5, [1] * AREA_COUNT).prediction
    assert (benchmarked.min(), benchmarked.sum()) == approx((0, 0.5), abs=0.01)
    with pytest.raises(js.SurveyError, match="cannot reach total=61"):
        fit.benchmark(61, [1] * AREA_COUNT)


def test_the_complement_of_a_share_has_the_complementary_prediction(units):
    events, others = (
        fit_direct(estimate_means(units.assign(y=y), "y")).areas
        for y in (units.event, 1 - units.event)
    )
    assert (1 - others.prediction).tolist() == approx(events.prediction.tolist())
    assert (1 - others.upper).tolist() == approx(events.lower.tolist())


def test_a_group_without_events_has_a_small_share(units):
    sample = units.assign(event=units.event * (units.area >= 10))
    areas = AREAS.assign(region=np.where(AREAS.area < 10, "north", "south"))
    fit = fit_direct(estimate_means(sample, "event"), areas, "y ~ region")
    assert "Firth" in str(fit)
    assert fit.reference_levels == {"region": "north"}
    # No event among 160 units rules out shares above 3 / 160.
    assert fit.areas.prediction[:10].between(0, 1 / 160).all()
    assert (fit.areas.upper[:10] > 3 / 160).all()


def test_the_log_link_solves_its_quasi_likelihood_equations(units):
    direct = estimate_means(units, "income")
    fit, x = fit_direct(direct, scale="log"), np.c_[AREAS.x**0, AREAS.x]
    mean = np.exp(x @ fit.estimate)
    weights = 1 / (fit.variances["area"] + fit.areas.direct_variance / mean**2)
    assert x.T @ (weights * (direct.estimate / mean - 1)) == approx([0, 0], abs=1e-7)
    expected = mean + fit.variances["area"] * weights * (direct.estimate - mean)
    assert fit.areas.prediction.tolist() == approx(expected.tolist())


@pytest.mark.parametrize(
    ("outcome", "scale"), [("normal", None), ("income", "log"), ("event", None)]
)
def test_order_labels_and_units_change_nothing(units, outcome, scale):
    unit = 1 if outcome == "event" else 1000
    changed = units.sample(frac=1, random_state=1).assign(
        area=lambda t: (-t.area).astype(str),
        cluster=lambda t: -t.cluster,
        w=lambda t: 1e4 * t.w,
    )
    changed[outcome] *= unit
    areas = AREAS.assign(area=(-AREAS.area).astype(str), x=2019 + AREAS.x / 100)
    actual = fit_direct(estimate_means(changed, outcome), areas, scale=scale).areas
    expected = fit_direct(estimate_means(units, outcome), scale=scale).areas
    factors = [unit, unit**2, unit, unit]
    np.testing.assert_allclose(actual[COLUMNS] / factors, expected[COLUMNS], rtol=1e-6)


@pytest.mark.parametrize(
    ("outcome", "options", "message"),
    [
        ("income", {"formula": "np.log(y) ~ x"}, "see `scale`"),
        ("normal", {"scale": "log"}, "Area 0 has a direct estimate outside the log"),
        ("income", {"transformed_variance": True}, "on the original scale"),
        ("event", {"scale": "arcsine", "censored_below": 0.01}, "Omit the threshold"),
        ("normal", {"censored_below": np.nan}, "`censored_below` must be a finite"),
        ("normal", {"areas": AREAS[1:]}, "areas '0' are not in the area table"),
    ],
)
def test_invalid_options_are_refused(units, outcome, options, message):
    with pytest.raises(js.SurveyError, match=message):
        fit_direct(estimate_means(units, outcome), **options)


@pytest.mark.slow
def test_links_do_not_bias_predictions_from_a_few_units():
    rng, area = (
        np.random.default_rng(4),
        AREAS.area.repeat(3 + AREAS.area % 6).to_numpy(),
    )
    errors = []
    for _ in range(1000):
        means = rng.lognormal(0.3 * AREAS.x, 0.2)
        shares = expit(rng.normal(0.4 * AREAS.x - 2.2, 0.3))
        sample = {
            "area": area,
            "income": means[area] * rng.lognormal(-0.5, 1, len(area)),
            "event": rng.binomial(1, shares[area]),
        }
        incomes, events = (
            estimate_means(sample, y, strata="area") for y in ("income", "event")
        )
        fits = (
            (fit_direct(incomes, scale="log"), means),
            (fit_direct(events), shares),
            (fit_direct(events, scale="arcsine"), shares),
        )
        errors.append([f.areas.prediction.sum() / truth.sum() - 1 for f, truth in fits])
    assert np.mean(errors, 0) == approx(0, abs=0.02)
