"""Multilevel models, on invented data."""

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy import stats
from scipy.special import logsumexp

import jaxsurvey as js

PUPILS = js.examples.pupils()
WEIGHTS = {"cluster_weights": "school_weight", "unit_weights": "pupil_weight"}


def fit_schools(table=PUPILS, formula="score ~ hours", **options):
    return js.multilevel.fit(formula, table, cluster="school", **options)


def tabulate_fit(result):
    return (
        pd.concat([result.to_frame(), result.components.to_frame()])
        .iloc[:, :4]
        .to_numpy()
    )


@settings(max_examples=10)
@given(seed=st.integers(0, 1000), unit=st.floats(0.01, 100), shift=st.floats(-1e5, 1e5))
def test_pseudo_ml_ignores_order_labels_origin_and_weight_scale(seed, unit, shift):
    changed = PUPILS.sample(frac=1, random_state=seed).assign(
        school=lambda t: "s" + t.school.astype(str),
        score=lambda t: t.score + shift,
        school_weight=lambda t: 1000 * t.school_weight,
        overall=lambda t: unit * t.pupil_weight * t.school_weight,
    )
    actual = tabulate_fit(
        fit_schools(changed, cluster_weights="school_weight", overall_weights="overall")
    ).copy()
    actual[0] -= [shift, 0, shift, shift]
    assert actual == approx(tabulate_fit(fit_schools(**WEIGHTS)), rel=1e-7)


def test_equal_weights_give_the_unweighted_fit():
    equal = PUPILS.assign(school_weight=7.0, pupil_weight=3.0)
    for scaling in ("size", "effective"):
        assert tabulate_fit(fit_schools(equal, **WEIGHTS, scaling=scaling)) == approx(
            tabulate_fit(fit_schools())
        )


def test_errors_equal_the_stratified_infinitesimal_jackknife():
    table = PUPILS[PUPILS.school < 24]
    for method in ("pseudo", "em"):
        actual, derivatives = (
            fit_schools(table, **WEIGHTS, strata="district", method=method),
            [],
        )
        for school in range(24):
            perturbed_weights = table.school_weight * (
                1 + 1e-4 * (table.school == school)
            )
            other = fit_schools(
                table.assign(school_weight=perturbed_weights), **WEIGHTS, method=method
            )
            derivatives.append(
                (tabulate_fit(other) - tabulate_fit(actual))[:, 0] / 1e-4
            )
        variance = 4 * np.reshape(derivatives, (6, 4, -1)).var(1, ddof=1).sum(0)
        assert tabulate_fit(actual)[:, 1] == approx(np.sqrt(variance), rel=1e-3)


def test_a_poisson_slope_model_maximises_its_integral():
    table = PUPILS.assign(
        count=np.random.default_rng(1).poisson(np.exp(PUPILS.score / 20 - 2))
    )
    actual = fit_schools(
        table, "count ~ hours", random="hours", family="poisson", nodes=9
    )
    grid = np.stack(np.meshgrid(*[np.linspace(-6, 6, 61)] * 2)).reshape(2, -1)
    prior = stats.norm.logpdf(grid).sum(0) + 2 * np.log(0.2)

    def integrate_loglik(values):
        a, b, first, second, both = values
        v = np.linalg.cholesky([[first, both], [both, second]]) @ grid
        mean = np.exp(a + v[0] + table.hours.to_numpy()[:, None] * (b + v[1]))
        rows = pd.DataFrame(stats.poisson.logpmf(table[["count"]], mean))
        return logsumexp(rows.groupby(table.school).sum() + prior, 1).sum()

    best, errors = tabulate_fit(actual)[:, :2].T
    assert actual.loglik == approx(integrate_loglik(best), abs=1e-3)
    for step in 0.1 * np.diag(errors):
        assert (
            integrate_loglik(best + step)
            < integrate_loglik(best)
            > integrate_loglik(best - step)
        )


@pytest.mark.parametrize("method", ["pseudo", "em", "h_likelihood"])
def test_a_variance_on_the_boundary_is_zero(method):
    columns = PUPILS[["score", "hours"]]
    flat = PUPILS.assign(
        **columns - 0.9 * columns.groupby(PUPILS.school).transform("mean")
    )
    actual = fit_schools(flat, **WEIGHTS, method=method)
    assert actual.variances["Intercept"] == 0
    assert actual.on_boundary
    assert "variance of 'Intercept' is zero" in str(actual)
    assert actual.se.gt(0).all()


def test_weighted_h_likelihood_equals_laplace_pseudo_likelihood():
    options = {"formula": "passed ~ hours", "family": "binomial"} | WEIGHTS
    h_likelihood = fit_schools(**options, method="h_likelihood", reml=False)
    assert tabulate_fit(h_likelihood) == approx(
        tabulate_fit(fit_schools(**options, nodes=1)), rel=1e-6
    )


@pytest.mark.parametrize("kind", ["ar1", "matrix"])
def test_correlated_clusters_give_gls_and_blup(kind):
    known = 0.6 ** np.abs(np.arange(61)[:, None] - np.arange(61))
    options = {"correlation": pd.DataFrame(known).iloc[::-1]}
    if kind == "ar1":
        options = {
            "correlation": kind,
            "position": "school",
            "unsampled": {"school": [60]},
        }
    actual = fit_schools(method="h_likelihood", errors="model", **options)
    x, z = np.c_[PUPILS.hours**0, PUPILS.hours], np.eye(61)[PUPILS.school]

    def evaluate_reml(tau2, sigma2, rho=0.6):
        sigma = tau2 * (known ** (np.log(rho) / np.log(0.6)))
        cov = z @ sigma @ z.T + sigma2 * np.eye(len(z))
        information = x.T @ np.linalg.solve(cov, x)
        beta = np.linalg.solve(information, x.T @ np.linalg.solve(cov, PUPILS.score))
        scaled = np.linalg.solve(cov, PUPILS.score - x @ beta)
        logs = (
            np.linalg.slogdet(2 * np.pi * cov)[1]
            + np.linalg.slogdet(information / 2 / np.pi)[1]
        )
        return -(logs + scaled @ PUPILS.score) / 2, beta, sigma @ z.T @ scaled

    best = actual.variances.to_numpy()
    loglik, beta, effects = evaluate_reml(*best)
    assert (actual.loglik, *actual.estimate) == approx((loglik, *beta))
    assert actual.effects.Intercept.to_numpy() == approx(effects)
    assert actual.effects_se.Intercept.idxmax() == 60
    for step in 0.01 * np.diag(best):
        assert evaluate_reml(*best + step)[0] < loglik > evaluate_reml(*best - step)[0]


def test_the_logistic_em_is_near_the_likelihood_and_keeps_every_cluster():
    random, school = np.random.default_rng(2), np.arange(60_000) // 60
    hours, u = random.normal(size=len(school)), random.normal(size=1000)[school]
    eta = 1 + 0.5 * hours + 0.5 * u + random.normal(0, 1, 1000)[school]
    table = pd.DataFrame(
        {
            "school": school,
            "hours": hours,
            "u": u,
            "y": random.logistic(size=len(eta)) < eta,
        }
    )
    actual = fit_schools(
        table, "y ~ hours + u", family="binomial", method="em", correction=True
    )
    assert actual.estimate.tolist() == approx([1, 0.5, 0.5], abs=0.1)
    assert actual.variances.item() == approx(1, abs=0.2)
    is_all_ones = table.groupby("school").y.all()
    assert actual.direct.estimate.isna().equals(is_all_ones.rename("estimate"))
    assert (actual.effects.Intercept[is_all_ones] > 0).all()
    assert f"{is_all_ones.sum()} clusters have no estimate" in str(actual)
    assert actual.trace.iloc[-1] < 1e-10 < actual.trace.iloc[-2]


@pytest.mark.slow
def test_pseudo_posterior_has_the_sandwich_covariance():
    actual, pseudo_ml = fit_schools(**WEIGHTS, method="bayes"), fit_schools(**WEIGHTS)
    assert actual.se.tolist() == approx(pseudo_ml.se.tolist(), rel=0.02)
    widths = [
        each.confint().diff(axis=1).upper.tolist() for each in (actual, pseudo_ml)
    ]
    assert widths[0] == approx(widths[1], rel=0.1)
    assert (
        np.abs(tabulate_fit(actual) - tabulate_fit(pseudo_ml))[:, 0]
        < 0.4 * tabulate_fit(pseudo_ml)[:, 1]
    ).all()


@pytest.mark.usefixtures("x64")
@pytest.mark.slow
def test_array_fits_have_derivatives():
    x = np.array([PUPILS.hours**0, PUPILS.hours])

    @jax.jit
    def fit_scaled(scale):
        data = js.multilevel.Clustered(
            x.T,
            scale * PUPILS.score.values,
            x[:1].T,
            PUPILS.school.values,
            x[0],
            np.ones(60),
        )
        return js.multilevel.arrays.h_likelihood(data)

    value, slope = jax.jvp(lambda scale: fit_scaled(scale).se[1], (1.0,), (1.0,))
    assert float(slope) == approx(float(value))
    batch = jax.tree.map(lambda part: np.stack([part] * 3), fit_scaled(1.0))
    assert batch.estimate.shape == batch.se.shape == (3, 2)


NOT_DEFINITE = np.full((60, 60), -0.3) + 1.3 * np.eye(60)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (
            PUPILS,
            {"cluster_weights": "score"},
            "Cluster 0 has more than one value of 'score'",
        ),
        (PUPILS, {"strata": "passed"}, "has more than one value of 'passed'"),
        (
            PUPILS.assign(school=PUPILS.school.mask(PUPILS.index == 4)),
            {},
            "'school' .* row 5",
        ),
        (PUPILS, {"random": "1 + size"}, "slope 'size' varies within no cluster"),
        (PUPILS, WEIGHTS | {"reml": True}, "REML is for"),
        (PUPILS, {"node": 3}, "Did you mean 'nodes'"),
        (
            PUPILS,
            {"formula": "score ~ I(0 * hours)"},
            "'I\\(0 \\* hours\\)' is constant",
        ),
        (PUPILS, {"formula": "size ~ hours"}, "did not converge"),
        (PUPILS, {"formula": "size ~ hours", "method": "pairwise"}, "not vary within"),
        (PUPILS, {"formula": "size ~ hours", "method": "em"}, "not vary within"),
        (
            PUPILS,
            {"method": "h_likelihood", "correlation": NOT_DEFINITE},
            "not positive definite, from cluster 4",
        ),
        (
            PUPILS,
            {"formula": "I(hours > 0) ~ hours", "family": "binomial", "nodes": 1},
            "'hours' may separate",
        ),
    ],
)
def test_errors_name_their_cause(table, options, message):
    with pytest.raises(js.SurveyError, match=message):
        fit_schools(table, **options)


def test_the_intraclass_correlation_has_an_interval_for_its_log_odds():
    icc = fit_schools(**WEIGHTS).icc
    share, se, df = icc.estimate.item(), icc.se.item(), icc.df.item()
    distribution = stats.t(df, stats.logistic.ppf(share), se / share / (1 - share))
    assert icc.confint().iloc[0].tolist() == approx(
        stats.logistic.cdf(distribution.interval(0.95))
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"formula": "score ~ hours + (1 | school)"}, 'as cluster="school"'),
        ({"weights": "pupil_weight"}, "weights of its own"),
        ({"random": None}, "formula"),
    ],
)
def test_syntax_of_other_packages_gets_a_remedy(options, message):
    with pytest.raises(js.SurveyError, match=message):
        fit_schools(**options)


def test_rho_and_its_limits_lie_between_zero_and_one():
    options = {"method": "h_likelihood", "correlation": "exchangeable"}
    rank = PUPILS.groupby("school").score.transform("mean").rank(method="dense") - 1
    opposites = PUPILS.assign(pair=np.minimum(rank, 59 - rank))
    at_zero = fit_schools(opposites, **options, position="pair")
    assert at_zero.on_boundary
    assert "rho is 0" in str(at_zero)
    assert at_zero.components.confint().loc["rho"].isna().all()
    inside = fit_schools(**options, position="district").components.confint().loc["rho"]
    assert 0 < inside.lower < inside.upper < 1
