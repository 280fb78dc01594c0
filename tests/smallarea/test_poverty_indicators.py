"""Empirical best prediction of poverty indicators, on invented data."""

import jax
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import integrate, stats

import jaxsurvey as js
from jaxsurvey.smallarea.indicators import api
from jaxsurvey.smallarea.indicators.closed_forms import INDICATORS, PovertyLine

THRESHOLD = 5000.0


def draw_census(rng, area_count=20, size=100):
    area = np.arange(area_count).repeat(size)
    x, is_urban = rng.normal(size=len(area)), rng.random(len(area)) < 0.4
    eta = 0.3 * x + 0.2 * is_urban + rng.normal(8.9, 0.3, area_count)[area]
    place = np.where(is_urban, "urban", "rural")
    return pd.DataFrame(
        {"area": area, "x": x, "place": place, "income": rng.lognormal(eta, 0.5)}
    )


@pytest.fixture(scope="module")
def census():
    return draw_census(np.random.default_rng(1))


@pytest.fixture(scope="module")
def sample(census):
    """All of area 0, none of area 19, and 8 units of each other area."""
    return census[(census.area == 0) | ((census.index % 100 < 8) & (census.area < 19))]


def predict(sample, census, formula="income ~ x + place", **options):
    defaults = {"indicator": "poverty_rate", "threshold": THRESHOLD, "replicates": 10}
    population = census.drop(columns="income", errors="ignore")
    return js.smallarea.predict_indicators(
        formula, sample, population=population, area="area", **defaults | options
    )


@pytest.mark.parametrize(("name", "is_log"), INDICATORS)
def test_closed_forms_equal_numerical_integrals(name, is_log, x64):
    line = PovertyLine(2.0, 0.5 * is_log, np.log(2.5) if is_log else 2.0)

    def evaluate(value):
        income = np.exp(value) - line.shift if is_log else value
        values = {"mean": income + line.shift, "poverty_rate": income < 2}
        return values.get(name, max(0, 1 - income / 2))

    first, second = (
        integrate.quad(
            lambda v, k=k: evaluate(v) ** k * stats.norm.pdf(v, 1.2, 0.7),
            -8,
            12,
            points=[line.transformed],
        )[0]
        for k in (1, 2)
    )
    indicator, values = INDICATORS[name, is_log], np.array([-1.0, 0.5, 3.0])
    moments = jax.jit(indicator.compute_moments)(1.2, 0.7, line)
    assert np.array(moments) == approx([first, second - first**2])
    assert indicator.evaluate(values, line) == approx(
        [1.0 * evaluate(v) for v in values]
    )


def test_the_unlinked_census_gives_the_linked_predictor(sample, census):
    fit = predict(sample, census.sample(frac=1, random_state=1))
    area_variance, residual_variance = fit.variances
    synthetic = np.c_[census.x**0, census.x, census.place == "urban"] @ fit.estimate
    residuals = (np.log(sample.income) - synthetic[sample.index]).groupby(sample.area)
    counts, means = (
        each.reindex(range(20), fill_value=0).to_numpy()
        for each in (residuals.size(), residuals.mean())
    )
    gamma = counts * area_variance / (counts * area_variance + residual_variance)
    deviation = np.sqrt(residual_variance + area_variance * (1 - gamma))[census.area]
    rates = stats.norm.cdf(
        np.log(THRESHOLD), synthetic + (gamma * means)[census.area], deviation
    )
    rates[sample.index] = sample.income < THRESHOLD
    areas = fit.areas.sort_index()
    assert areas.prediction.tolist() == approx(rates.reshape(20, 100).mean(1))
    assert areas.loc[0, ["mse", "lower", "upper"]].tolist() == approx(
        [0, *[rates[:100].mean()] * 2]
    )
    assert areas.status[19] == "unsampled"
    assert fit.reference_levels == {"place": "rural"}


def test_the_mean_on_the_identity_scale_is_the_eblup(sample, census):
    actual = predict(sample, census, indicator="mean", scale="identity", replicates=300)
    expected = js.smallarea.nested_error(
        "income ~ x + place", sample, area="area", population=census
    )
    assert actual.areas.prediction.tolist() == approx(
        expected.areas.prediction.tolist()
    )
    assert actual.areas.mse.mean() == approx(expected.areas.mse.mean(), rel=0.1)
    assert "skewness" in str(actual)


@pytest.mark.parametrize("weights", [None, "2 + (income < 5000)"])
def test_a_function_agrees_with_its_closed_form(sample, census, weights):
    options = {"weights": weights, "replicates": 100, "draws": 500}
    expected = predict(sample, census, **options).areas
    actual = predict(
        sample, census, indicator=lambda y: np.mean(y < THRESHOLD), **options
    ).areas
    assert actual.prediction.tolist() == approx(expected.prediction.tolist(), abs=0.02)
    assert actual.mse.mean() == approx(expected.mse.mean(), rel=0.15)


def test_equal_weights_labels_units_and_a_shift_change_nothing(sample, census):
    def recode(table):
        income = table.income / 100 - 20
        return table.assign(
            area="a" + table.area.astype(str), x=2019 - 5 * table.x, income=income, w=7
        )

    actual = predict(
        js.Design(recode(sample).sample(frac=1, random_state=1), weights="w"),
        recode(census),
        scale="shifted_log",
        shift=20,
        threshold=THRESHOLD / 100 - 20,
        replicates=100,
    )
    expected = predict(sample, census)
    assert actual.variances.tolist() == approx(expected.variances.tolist())
    assert actual.areas.prediction.tolist() == approx(
        expected.areas.prediction.tolist()
    )


def test_a_separate_sample_is_no_part_of_the_indicator(sample, census):
    smaller = census[::5]
    with pytest.raises(
        js.DataError, match=r"Area 0 has more .*sample_in_population=False"
    ):
        predict(sample, smaller)
    areas = predict(sample, smaller, sample_in_population=False).areas
    # Twenty unobserved units leave a binomial variance, at a typical area's rate.
    binomial = (areas.prediction * (1 - areas.prediction)).mean() / 20
    assert 0.5 < areas.mse[0] / binomial < 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": None}, "needs `threshold`"),
        ({"threshold": -1}, "threshold=-1 is outside the log scale"),
        ({"indicator": "poverty"}, "Did you mean 'poverty_"),
        ({"scale": "shifted_log"}, "needs `shift`"),
        ({"scale": "identity", "shift": 1}, "`shift` is for"),
        ({"formula": "np.log(income) ~ x"}, "`scale` transforms it"),
        ({"weights": "x"}, "'x' of the sample is -.* must be positive"),
        ({"indicator": np.sort}, "must return one number"),
        (
            {"indicator": lambda y: np.nan},
            "Area 0 has an `indicator` that is not finite",
        ),
    ],
)
def test_invalid_options_are_refused(sample, census, options, message):
    with pytest.raises(js.SurveyError, match=message):
        predict(sample, census, **options)


def test_invalid_tables_are_refused_by_name(sample, census):
    cases = [
        (
            sample.assign(income=sample.income.mask(sample.index == 2, 0)),
            census,
            r"'income' .* is 0, .* row 3\. Use scale=.shifted_log",
        ),
        (sample, census[census.area != 7], "areas '7' are not in the population"),
        (
            sample,
            census.assign(place="urban"),
            "'place' of the population lacks 'rural'",
        ),
        (
            sample,
            census.assign(place=census.place.mask(census.index == 5, "camp")),
            "'camp'",
        ),
        (
            sample,
            census.assign(x=census.x.mask(census.index == 5)),
            "'x' .* has no value in row 6",
        ),
        (sample, census.drop(columns="x"), "no column 'x' in the population"),
    ]
    for sampled, population, message in cases:
        with pytest.raises(js.DataError, match=message):
            predict(sampled, population)


def test_clusters_that_add_variance_are_refused(census):
    sample = census[census.index % 100 < 40].assign(cluster=lambda t: t.index // 10)
    effects = np.random.default_rng(2).lognormal(0, 0.4, 200)[sample.cluster]
    design = js.Design(
        sample.assign(income=sample.income * effects), clusters="cluster"
    )
    with pytest.raises(js.DataError, match=r"design effect of .*`fay_herriot`"):
        predict(design, census)


@pytest.mark.slow
def test_the_compute_phase_under_vmap_equals_the_public_function(
    sample, census, monkeypatch, x64
):
    compute, calls = api.compute_indicators, []
    monkeypatch.setattr(
        api, "compute_indicators", lambda *args: calls.append(args) or compute(*args)
    )
    expected = [
        predict(sample, census, threshold=t).areas.iloc[:, :4] for t in (4e3, 6e3)
    ]
    lines = jax.tree.map(lambda *each: np.array(each), calls[0][5], calls[1][5])
    actual = jax.jit(jax.vmap(lambda line: compute(*calls[0][:5], line, 10).areas))(
        lines
    )
    actual = np.moveaxis(np.array(actual), 0, -1)[:, :20]
    np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-15)


@pytest.mark.slow
def test_predictions_and_mse_are_unbiased_when_the_poor_are_oversampled():
    rng, rows = np.random.default_rng(3), []
    for seed in range(1000):
        census = draw_census(rng, 40, 200)
        is_poor = census.income < THRESHOLD
        census["w"] = np.where(is_poor, 5, 15)
        sample = census[rng.random(len(census)) < 1 / census.w]
        areas = predict(sample, census, "income ~ x", weights="w", seed=seed).areas
        truth = is_poor.groupby(census.area).mean()
        errors = areas.prediction - truth
        is_covered = truth.between(areas.lower, areas.upper)
        rows.append(np.mean([truth, errors, errors**2, areas.mse, is_covered], 1))
    truth, bias, mse, estimated_mse, coverage = np.mean(rows, 0)
    assert bias / truth == approx(0, abs=0.02)
    assert estimated_mse == approx(mse, rel=0.1)
    assert 0.93 <= coverage <= 0.97
