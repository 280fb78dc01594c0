"""The Fay-Herriot model with known sampling variances, on invented data."""

import io

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy import optimize, stats

import jaxsurvey as js
from jaxsurvey.core.status import Status
from jaxsurvey.smallarea import AreaModel, arrays


@pytest.fixture(scope="module")
def areas():
    rng = np.random.default_rng(1)
    x, d = rng.normal(size=100), rng.uniform(0.5, 2, 100)
    y = 5 + x + rng.normal(size=100) + rng.normal(0, np.sqrt(d))
    return pd.DataFrame({"x": x, "y": y, "D": d}, [f"a{i}" for i in range(100)])


def fit_areas(table, **options):
    return js.smallarea.fay_herriot("y ~ x", table, variance="D", **options)


@settings(max_examples=15)
@given(seed=st.integers(0, 1000), power=st.integers(-6, 6), shift=st.floats(-1e4, 1e4))
def test_order_units_and_origin_change_nothing(areas, seed, power, shift):
    unit = 10.0**power
    changed = areas.assign(
        y=(areas.y + shift) * unit, D=areas.D * unit**2, x=areas.x / unit + shift / unit
    ).sample(frac=1, random_state=seed)
    actual, expected = (
        fit_areas(changed).areas,
        fit_areas(areas).areas.loc[changed.index],
    )
    for column in "prediction", "lower":
        assert (actual[column] / unit - shift).tolist() == approx(
            expected[column].tolist()
        )
    assert (actual.mse / unit**2).tolist() == approx(expected.mse.tolist())


def test_unsampled_areas_get_the_synthetic_prediction(areas):
    is_absent = areas.x > 1
    fit = fit_areas(areas.assign(y=areas.y.mask(is_absent), D=areas.D.mask(is_absent)))
    x = np.c_[areas.x**0, areas.x][is_absent]
    assert (fit.areas.status == "unsampled").equals(is_absent.rename("status"))
    assert fit.estimate.tolist() == approx(
        fit_areas(areas[~is_absent]).estimate.tolist()
    )
    assert fit.areas.prediction[is_absent].tolist() == approx(x @ fit.estimate)
    synthetic = (x @ fit.cov.to_numpy() * x).sum(1) + fit.variances["area"]
    assert fit.areas.mse[is_absent].tolist() == approx(synthetic)
    assert 3 * fit.benchmark(1400, [3] * 100).prediction.sum() == approx(1400)
    fit.plot().savefig(io.BytesIO())


def test_transformed_estimates_are_averaged_over_the_posterior(areas):
    plain, options = fit_areas(areas), {"transformed_variance": True}
    logged = fit_areas(areas.assign(y=np.exp(areas.y)), scale="log", **options)
    lognormal = np.exp(plain.areas.prediction + plain.conditional_variances / 2)
    assert logged.areas.prediction.tolist() == approx(lognormal.tolist())
    shares = areas.assign(y=np.sin(areas.y / 20 + 0.5) ** 2, D=areas.D / 400)
    actual = fit_areas(shares, scale="arcsine", **options).areas.prediction
    cosine = np.cos(plain.areas.prediction / 10 + 1)
    cosine *= np.exp(-plain.conditional_variances / 200)
    assert actual.tolist() == approx(((1 - cosine) / 2).tolist())


def test_the_adjusted_variance_is_never_zero(areas):
    noisy = areas.assign(D=5 * areas.D)
    assert fit_areas(noisy).on_boundary
    assert 0 < fit_areas(noisy, method="adjusted").variances["area"] < 0.2


@pytest.mark.parametrize("ratio", [1 - 1e-5, 1, 1 + 1e-5])
def test_a_variance_at_the_edge_of_the_boundary_converges(areas, ratio):
    """With equal variances, REML gives the residual variance less D."""
    residuals = areas.y - np.polyval(np.polyfit(areas.x, areas.y, 1), areas.x)
    fit = fit_areas(areas.assign(D=ratio * (residuals @ residuals) / 98))
    assert fit.variances["area"] == approx(0, abs=1e-4)


def test_intervals_widen_only_if_the_variance_is_near_zero(areas):
    def compute_width(table):
        result = fit_areas(table).areas
        return (result.upper - result.prediction) / np.sqrt(result.mse)

    assert compute_width(areas.assign(D=areas.D / 2)).tolist() == approx(
        [1.959964] * 100
    )
    assert (compute_width(areas.assign(D=5 * areas.D)) > 2).all()


def test_the_truncated_fit_maximises_its_likelihood(areas):
    kept = areas[areas.y >= 3.5]

    def compute_loss(p):
        mean, deviation = p[0] + p[1] * kept.x, np.sqrt(p[2] + kept.D)
        lower = (3.5 - mean) / deviation
        return -stats.truncnorm.logpdf(kept.y, lower, np.inf, mean, deviation).sum()

    bounds = [(None, None)] * 2 + [(0, None)]
    best = optimize.minimize(compute_loss, [5, 1, 1], bounds=bounds, tol=1e-13)
    fit = fit_areas(areas, truncated_below=3.5)
    assert [*fit.estimate, *fit.variances] == approx(best.x, rel=1e-4)
    assert (fit.areas.status == "censored").sum() == len(areas) - len(kept)


def test_the_censoring_test_detects_areas_lost_at_random(areas):
    lost = areas.assign(y=areas.y.mask((areas.x > 1) & (areas.D > 0.9)))
    intact, damaged = (
        fit_areas(table, censored_below=4).censoring_test(replicates=59).pvalue
        for table in (areas, lost)
    )
    assert damaged < 0.05 < intact


@pytest.mark.parametrize(("count", "inflation"), [(100, 1), (100, 5), (9, 1)])
def test_the_posterior_agrees_with_a_dense_grid(areas, count, inflation):
    areas = areas[:count].assign(D=inflation * areas.D)
    fit, x = fit_areas(areas, method="bayes"), np.c_[areas.x**0, areas.x]
    y, grid, logs, means, variances = (
        areas.y.to_numpy(),
        np.geomspace(1e-7, 1e5, 600),
        [],
        [],
        [],
    )
    for a in grid:
        w = 1 / (a + areas.D.to_numpy())
        cov = np.linalg.inv(x.T * w @ x)
        r, shrinkage = y - x @ cov @ x.T @ (w * y), 1 - a * w
        logs.append((np.log(w).sum() + np.linalg.slogdet(cov)[1] - w @ r**2) / 2)
        means.append(y - shrinkage * r)
        variances.append(a * shrinkage + shrinkage**2 * (x @ cov * x).sum(1))
    weights = grid * np.exp(logs - np.max(logs))
    mean = np.average(means, 0, weights)
    assert fit.areas.prediction.tolist() == approx(mean, abs=1e-4)
    expected = np.average(variances + (means - mean) ** 2, 0, weights)
    assert fit.areas.mse.tolist() == approx(expected, rel=1e-4)
    assert fit.variances["area"] == approx(np.average(grid, 0, weights), rel=1e-4)
    midpoints = (weights.cumsum() - weights / 2) / weights.sum()
    ranks = np.interp(np.log(fit.components.draws["area"]), np.log(grid), midpoints)
    assert stats.kstest(ranks, "uniform").pvalue > 0.001
    assert (fit.predictive_checks.between(0.001, 0.999).all()) == (inflation == 1)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (-1, "a negative"),
        (np.nan, "an estimate but no"),
        (0, "a sampling variance of zero"),
    ],
)
def test_invalid_variances_name_their_area(areas, value, message):
    with pytest.raises(js.DataError, match=f"Area a7 has {message}"):
        fit_areas(areas.assign(D=areas.D.mask(areas.index == "a7", value)))


def test_a_redundant_column_is_named(areas):
    with pytest.raises(
        js.DataError, match="'z' is constant, or a combination"
    ) as error:
        js.smallarea.fay_herriot("y ~ x + z", areas.assign(z=2 * areas.x), variance="D")
    assert error.value.status == Status.SINGULAR


def test_intervals_for_parameters(areas):
    fit = fit_areas(areas)
    variance, se = fit.variances["area"], fit.components.se["area"]
    logs = stats.norm.interval(0.95, np.log(variance), se / variance)
    assert fit.components.confint().iloc[0].tolist() == approx(np.exp(logs))
    assert fit.df.tolist() == [98, 98]


def test_the_compute_phase_under_vmap_equals_the_public_function(areas, x64):
    model = AreaModel(np.c_[areas.x**0, areas.x], areas.D.to_numpy() * 10)
    outcomes = np.exp(np.array([areas.y, areas.y[::-1]]) / 2)
    specification = arrays.Specification(scale="log")
    result = jax.jit(
        jax.vmap(lambda y: arrays.compute_estimates(specification, None, model, y))
    )(outcomes)
    for index, y in enumerate(outcomes):
        fit = fit_areas(areas.assign(y=y, D=10 * areas.D), scale="log")
        for name, values in result.areas._asdict().items():
            np.testing.assert_allclose(values[index], fit.areas[name], rtol=1e-10)
        np.testing.assert_allclose(result.fitted.beta[index], fit.estimate, rtol=1e-10)
        np.testing.assert_allclose(result.fitted.cov[index], fit.cov, rtol=1e-10)
        assert (result.df[index], result.status[index]) == (fit.df.iloc[0], Status.OK)


@pytest.mark.slow
def test_the_model_checks_hold_their_size(areas):
    rng, pvalues = np.random.default_rng(4), []
    for seed in range(300):
        noise = rng.normal(0, np.sqrt(areas.D))
        table = areas.assign(y=areas.x + noise + rng.normal(size=100))
        options = {"replicates": 99, "seed": seed}
        tests = (
            fit_areas(areas.assign(y=areas.x + noise)).variance_test(seed=seed),
            fit_areas(table).cell_frequency_test(**options),
            fit_areas(table, censored_below=-1.5).censoring_test(**options),
        )
        pvalues.append([test.pvalue for test in tests])
    sizes = (np.array(pvalues) <= 0.05).mean(0)
    assert sizes == approx(0.05, abs=3 * np.sqrt(0.05 * 0.95 / 300))


@pytest.mark.slow
def test_the_study(tmp_path):
    details = js.studies.load("small_areas").run(out=tmp_path).details()
    valid = details[details.estimator != "dropped"]
    assert (valid.average_3_mean / valid.average_2_mean).between(0.9, 1.1).all()
    assert valid.average_4_mean.between(0.93, 0.97).all()
    assert (valid.average_1_mean.abs() < 0.03).all()
    assert (details.average_1_mean[details.estimator == "dropped"] > 0.3).all()
