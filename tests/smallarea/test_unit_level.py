"""The nested-error model, on invented data."""

import jax
import numpy as np
import pandas as pd
import pytest
from pytest import approx

import jaxsurvey as js
from jaxsurvey.smallarea import UnitModel, arrays
from jaxsurvey.smallarea.encoding.splines import build_basis

FARMS, COUNTIES = js.examples.counties()
COLUMNS = ["prediction", "mse", "lower", "upper"]


def fit_units(table=FARMS, **options):
    options = {"area": "county", "means": COUNTIES, "size": "farms"} | options
    return js.smallarea.nested_error("harvest ~ acres", table, **options)


def test_equal_weights_give_the_eblup_and_a_census_its_mean():
    means, first = COUNTIES.copy(), FARMS[FARMS.county == "01"]
    means.loc[0, ["farms", "acres"]] = len(first), first.acres.mean()
    plain, weighted = (
        fit_units(FARMS.assign(weight=7), means=means, weights=w)
        for w in (None, "weight")
    )
    pd.testing.assert_frame_equal(weighted.areas, plain.areas, atol=1e-6)
    assert plain.areas.iloc[0, :2].tolist() == approx(
        [first.harvest.mean(), 0], abs=1e-8
    )


def test_order_labels_origin_and_weight_scale_change_nothing():
    def recode(table):
        return table.assign(
            county="c" + table.county.str[::-1], acres=2019 + table.acres / 50
        )

    sample = (
        recode(FARMS).assign(weight=FARMS.weight / 1e4).sample(frac=1, random_state=1)
    )
    actual = fit_units(sample, means=recode(COUNTIES), weights="weight").areas
    expected = fit_units(weights="weight").areas
    np.testing.assert_allclose(actual[COLUMNS], expected[COLUMNS], rtol=1e-7)


def test_shares_stay_between_zero_and_one():
    areas = fit_units(FARMS.assign(harvest=FARMS.harvest > 380)).areas
    assert areas[["prediction", "lower"]].min().tolist() == [0, 0]


def test_the_compute_phase_under_vmap_equals_the_public_function(x64):
    model = UnitModel(
        np.c_[FARMS.acres**0, FARMS.acres],
        FARMS.county.astype(int).to_numpy() - 1,
        np.c_[COUNTIES.acres**0, COUNTIES.acres],
        sizes=COUNTIES.farms.to_numpy(float),
        weights=FARMS.weight.to_numpy(),
    )
    outcomes = np.array([FARMS.harvest, FARMS.harvest**2])
    result = jax.jit(
        jax.vmap(
            lambda y: arrays.compute_estimates(arrays.Specification(), None, model, y)
        )
    )(outcomes)
    for index, y in enumerate(outcomes):
        fit = fit_units(FARMS.assign(harvest=y), weights="weight")
        actual = np.transpose([values[index] for values in result.areas])
        np.testing.assert_allclose(actual, fit.areas[COLUMNS], rtol=1e-10)
        np.testing.assert_allclose(result.fitted.beta[index], fit.estimate, rtol=1e-10)
        np.testing.assert_allclose(result.fitted.cov[index], fit.cov, rtol=1e-10)
        assert result.df[index] == fit.df.iloc[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"mse": "bootstrap", "replicates": 1000}, {"method": "bayes", "draws": 100}],
)
def test_other_estimates_of_the_mse_agree_with_the_analytic_one(options):
    analytic, other = fit_units().areas, fit_units(**options).areas
    assert (other.mse / analytic.mse).mean() == approx(1, abs=0.05)
    assert ((other.prediction - analytic.prediction) ** 2 < 0.01 * other.mse).all()


@pytest.fixture(scope="module")
def census():
    rng = np.random.default_rng(2)
    units = pd.DataFrame(
        {"area": np.arange(3000) % 30, "u": rng.random(3000), "v": rng.random(3000)}
    )
    effects = rng.normal(0, 0.3, 30)[units.area]
    return units.assign(y=np.sin(7 * units.u) + effects + rng.normal(0, 0.3, 3000))


def fit_spline(census, spline, **options):
    return js.smallarea.nested_error(
        "y ~ 1",
        census[:200],
        area="area",
        population=census,
        spline=spline,
        knots=12,
        **options,
    )


@pytest.mark.parametrize("spline", [["u"], ["u", "v"]])
def test_a_spline_is_the_dense_mixed_model(census, spline):
    fit, sample = fit_spline(census, spline), census[:200]
    x = np.c_[np.ones(3000), census[spline]]
    z = build_basis(sample[spline].values, 12)(census[spline].values).T
    members = np.eye(30)[census.area]
    parts = [each[:200] @ each[:200].T for each in (members, z)] + [np.eye(200)]
    inverse = np.linalg.inv(np.tensordot(fit.variances, parts, 1))
    gls = np.linalg.solve(x[:200].T @ inverse @ x[:200], x[:200].T @ inverse)
    p = inverse - inverse @ x[:200] @ gls
    r = p @ sample.y
    assert [r @ part @ r for part in parts] == approx(
        [np.vdot(p, part) for part in parts]
    )
    information = [[np.vdot(p @ a, b @ p) / 2 for a in parts] for b in parts]
    assert fit.information.to_numpy() == approx(np.array(information))
    covariance = fit.variances["area"] * members @ members[:200].T
    covariance += fit.variances["spline"] * z @ z[:200].T
    fitted = x @ gls @ sample.y + covariance @ r
    fitted[:200] = sample.y
    assert fit.areas.prediction.tolist() == approx(fitted @ members / 100)


@pytest.mark.slow
def test_a_spline_s_variance_test_and_posterior(census):
    fit, posterior = fit_spline(census, "u"), fit_spline(census, "u", method="bayes")
    assert fit.variance_test("spline", replicates=99).pvalue == 0.01
    assert (posterior.areas.mse / fit.areas.mse).mean() == approx(1, abs=0.05)
    limits = posterior.components.confint()
    assert fit.variances.between(limits.lower, limits.upper).all()


@pytest.mark.parametrize(
    ("means", "message"),
    [
        (pd.concat([COUNTIES, COUNTIES[3:4]]), "Area 04 is listed twice"),
        (COUNTIES[1:], "areas '01' are not in"),
        (COUNTIES.assign(county=COUNTIES.county.astype(int)), "lost its leading zeros"),
        (COUNTIES.assign(farms=2), "Area 01 has more sampled units"),
        (COUNTIES.drop(columns="acres"), "needs a column 'acres'"),
    ],
)
def test_an_invalid_table_of_means_is_refused(means, message):
    with pytest.raises(js.DataError, match=message):
        fit_units(means=means)


def test_dropped_units_count_as_unsampled():
    incomplete = FARMS.assign(acres=FARMS.acres.mask(FARMS.index < 2))
    with pytest.raises(js.DataError, match='missing="drop"'):
        fit_units(incomplete)
    dropped = fit_units(incomplete, missing="drop")
    pd.testing.assert_frame_equal(dropped.areas, fit_units(FARMS[2:]).areas)
    assert "lack of 'acres': 2" in str(dropped)
