"""A user's likelihood as a regression family, a posterior, and a source of means."""

import pickle
from copy import deepcopy

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy import stats
from numpy.testing import assert_allclose

import jaxsurvey as js

START = {"level": 0.0, "slope": 0.0}
COLUMNS = ["answered", "x"]


def compute_logistic_loglik(parameters, y, x):
    eta = parameters["level"] + parameters["slope"] * x
    return y * eta - jnp.logaddexp(0, eta)


def predict_probability(parameters, x):
    return jax.nn.sigmoid(parameters["level"] + parameters["slope"] * x)


def assert_same_estimates(first, second, rtol=1e-8):
    assert_allclose(first.estimate, second.estimate, rtol=rtol)
    assert_allclose(first.se, second.se, rtol=rtol)


def assert_survives_copies(result):
    for copy in (pickle.loads(pickle.dumps(result)), deepcopy(result)):
        pd.testing.assert_frame_equal(copy.to_frame(), result.to_frame())


def test_density_reproduces_a_built_in_family(survey):
    density = js.Density(lambda y, eta: y * eta - jnp.exp(eta), mean=jnp.exp)
    fit, expected = (
        js.glm(survey, "answered ~ x + sex", family=family, offset="log(w)")
        for family in (density, "poisson")
    )
    assert_allclose(fit.to_frame(), expected.to_frame(), rtol=1e-7)
    assert_same_estimates(fit.estimate_margins("sex"), expected.estimate_margins("sex"))
    assert_survives_copies(fit)
    assert pickle.loads(pickle.dumps(fit)).loglik == pytest.approx(expected.loglik)


def compute_student_logpdf(y, eta, log_scale):
    return stats.t.logpdf(y, 4, eta, jnp.exp(log_scale))


def test_density_with_an_extra_parameter_equals_maximize(survey):
    density = js.Density(compute_student_logpdf, extra={"log_scale": 0.0})
    fit = js.glm(survey, "y ~ x", family=density)
    expected = js.maximize(
        lambda p, y, x: compute_student_logpdf(y, p[0] + p[1] * x, p[2]),
        [2, 1, 0],
        survey,
        columns=["y", "x"],
    )
    assert list(fit.estimate.index) == ["Intercept", "x", "log_scale"]
    assert_same_estimates(fit, expected)
    assert fit.loglik == pytest.approx(expected.loglik)
    assert js.compare_models(fit, js.glm(survey, "y ~ 1", family=density)).pvalue < 1e-3

    # The start of log_scale is then far from the solution.
    moved = js.glm(survey.assign(y="1e6 + 1e4 * y"), "y ~ x", family=density)
    assert_allclose(moved.se / [1e4, 1e4, 1], fit.se, rtol=1e-6)
    with pytest.raises(js.SurveyError, match="give the Density a `mean`"):
        fit.predict({"x": [0.0]})
    with pytest.raises(js.SurveyError, match="takes no `link`"):
        js.glm(survey, "y ~ x", family=density, link="log")


def test_density_reads_current_values_of_its_variables(survey):
    shift = [0.0]
    density = js.Density(lambda y, eta: -((y - eta - shift[0]) ** 2))
    before = js.glm(survey, "y ~ 1", family=density).estimate
    shift[0] = 1.0
    assert_allclose(js.glm(survey, "y ~ 1", family=density).estimate, before - 1)


def test_mean_of_fitted_probabilities_is_the_mean_outcome(survey):
    # With an intercept, the two are equal under any weights, and so are their errors.
    for design in (survey.calibrate({"y": 5000}, size=2400), survey):
        fit = js.maximize(compute_logistic_loglik, START, design, columns=COLUMNS)
        result = fit.estimate_mean(predict_probability, columns=["x"])
        assert_same_estimates(result, js.mean(design, "answered"))
    assert_survives_copies(result)

    by_sex = fit.estimate_mean(
        lambda p, x: {"x": x, "slope": p["slope"]}, columns=["x"], by="sex"
    ).to_frame()
    assert_allclose(by_sex.xs("x", level=1)["se"], js.mean(survey, "x", by="sex").se)
    assert_allclose(by_sex.xs("slope", level=1)["se"], fit.se["slope"])
    with pytest.raises(js.DataError, match=r"not finite in row \d"):
        fit.estimate_mean(lambda p, x: jnp.log(x), columns=["x"])


def test_mean_with_replicates_is_close_to_the_linearised_one(survey):
    means = [
        js.maximize(
            compute_logistic_loglik, START, design, columns=COLUMNS
        ).estimate_mean(predict_probability, columns=["x"])
        for design in (survey, survey.with_replicates("jackknife"))
    ]
    assert_same_estimates(*means, rtol=0.01)


def test_mass_imputation_adds_the_variances_of_two_samples(people, survey):
    volunteers = js.Design(people[["x", "y"]][:100])
    reference = js.Design(people.drop(columns="y"), weights="w", clusters="psu")
    both = js.stack_designs(volunteers=volunteers, reference=reference)
    fit = js.solve(
        lambda b, y, x: (y - b[0] - b[1] * x) * jnp.array([1, x]),
        [0, 0],
        both,
        columns=["y", "x"],
        missing="drop",
    )
    result = fit.estimate_mean(lambda b, x: b[0] + b[1] * x, columns=["x"], by="sample")

    line, mean_x = js.glm(volunteers, "y ~ x"), js.mean(reference, "x")
    prediction = line.predict({"x": mean_x.estimate.to_numpy()})
    variance = prediction.se.item() ** 2 + (line.estimate["x"] * mean_x.se.item()) ** 2
    assert result.estimate["reference"] == pytest.approx(prediction.estimate.item())
    assert result.se["reference"] == pytest.approx(variance**0.5)


def test_posterior_has_the_design_based_covariance(weighted):
    def compute_loglik(p, y, x):  # a constant factor must not matter
        return -50 * (y - p["level"] - p["slope"] * x) ** 2

    def compute_log_prior(p):
        return stats.norm.logpdf(p["slope"], 1.2, 0.05)

    arguments = {"start": START, "design": weighted, "columns": ["y", "x"]}
    fit = js.maximize(compute_loglik, **arguments)
    posterior = js.sample_posterior(
        compute_loglik, **arguments, log_prior=compute_log_prior
    )

    # A normal likelihood and a normal prior have a normal posterior.
    precision, prior_precision = np.linalg.inv(fit.cov), np.diag([0, 0.05**-2])
    covariance = np.linalg.inv(precision + prior_precision)
    mean = covariance @ (precision @ fit.estimate + prior_precision @ [0, 1.2])
    assert_allclose((posterior.estimate - mean) / posterior.se, 0, atol=0.1)
    assert_allclose(posterior.se, np.diag(covariance) ** 0.5, rtol=0.06)
    assert posterior.draws.shape == (4000, 2)
    assert posterior.diagnostics.r_hat < 1.01
    assert posterior.df["slope"] > fit.df["slope"]
    assert_survives_copies(posterior)


@pytest.mark.slow
def test_posterior_without_a_prior_has_the_intervals_of_the_fit(survey):
    arguments = {"start": START, "design": survey, "columns": COLUMNS}
    fit = js.maximize(compute_logistic_loglik, **arguments)
    posterior = js.sample_posterior(compute_logistic_loglik, **arguments, draws=4000)
    assert_allclose(posterior.se, fit.se, rtol=0.05)
    errors = (posterior.confint() - fit.confint()).div(fit.se, axis=0)
    assert_allclose(errors, 0, atol=0.35)


def test_invalid_posteriors_are_refused(people, survey):
    arguments = {"loglik": compute_logistic_loglik, "start": START, "columns": COLUMNS}
    with pytest.raises(js.SurveyError, match="`log_prior` must take the parameters"):
        js.sample_posterior(**arguments, design=survey, log_prior=lambda p: p["absent"])
    with pytest.raises(js.SurveyError, match="one finite number"):
        js.sample_posterior(
            **arguments, design=survey, log_prior=lambda p: jnp.zeros(2)
        )
    with pytest.raises(js.DataError, match="singular"):
        js.sample_posterior(**arguments, design=js.Design(people, clusters="sex"))
