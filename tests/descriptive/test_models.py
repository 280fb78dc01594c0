"""Regressions, a user's own likelihood, and the test of fit."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy import stats
from pytest import approx

import jaxsurvey as js


def figures(result):
    return result.to_frame()[["estimate", "se"]].to_numpy()


def ordinal(theta, y, x):
    below = jnp.r_[0, stats.norm.cdf(theta[1:] - theta[0] * x), 1]
    return jnp.log(jnp.diff(below)[y.astype(int)])


def multinomial(theta, y, x):
    return jax.nn.log_softmax(jnp.r_[0, theta[::2] + theta[1::2] * x])[y.astype(int)]


def cloglog(theta, y, x):
    return stats.bernoulli.logpmf(y, 1 - jnp.exp(-jnp.exp(theta[0] + theta[1] * x)))


def gamma(theta, y, x):
    return stats.gamma.logpdf(y, 1, scale=jnp.exp(theta[0] + theta[1] * x))


@pytest.mark.parametrize(
    ("options", "loglik", "cuts", "start"),
    [
        ({"family": "ordinal", "link": "probit"}, ordinal, [1, 3], [0, -1, 1]),
        ({"family": "multinomial"}, multinomial, [1, 3], [0] * 4),
        ({"family": "binomial", "link": "cloglog"}, cloglog, [2], [0, 0]),
        ({"family": "gamma"}, gamma, None, [0, 0]),
    ],
)
def test_families_are_their_textbook_likelihoods(people, options, loglik, cuts, start):
    y = np.exp(people.y / 2) if cuts is None else np.digitize(people.y, cuts)
    d = js.Design(people.assign(y=y), weights="w", strata="h", clusters="psu")
    fit = js.glm(d, "y ~ x", **options)
    own = js.maximize(loglik, start, d, columns=["y", "x"])
    assert figures(fit) == approx(figures(own), rel=1e-7)
    if cuts:
        assert fit.loglik == approx(own.loglik)
        chances = fit.predict(people.head(1)).estimate.to_numpy()
        with jax.enable_x64(True):
            last = loglik(own.parameters, jnp.array(len(cuts)), people.x[0])
            assert chances[-1] == approx(np.exp(last))


def test_prediction_offsets_and_wald_tests(survey, people):
    counts = people.assign(y=np.exp(people.y / 2).round(), size=1 + people.psu)
    d = js.Design(counts, weights="w", strata="h", clusters="psu")
    fit = js.glm(d, "y ~ age", family="poisson", offset="log(size)")
    rates = js.ratio(d, "y", "size", by="age")
    new = pd.DataFrame({"age": ["middle", "old", "young"], "size": 1})
    assert figures(fit.predict(new)) == approx(figures(rates))
    with pytest.raises(js.DataError, match="'child', which the model lacks"):
        fit.predict(new.assign(age="child"))

    fit = js.glm(survey, "y ~ age + x + x:sex")
    assert fit.wald_test("x").pvalue == approx(fit.pvalue["x"])
    assert fit.wald_test("age").df == (2, survey.df - 4)


def test_plain_columns_keep_their_place_in_a_formula(survey, people):
    from formulaic import model_matrix

    formula = "w + age + center(x) + h + h:sex + psu"
    x = model_matrix(formula, people)
    fit = js.glm(survey, f"y ~ {formula}")
    assert list(fit.estimate.index) == list(x.columns)
    root = np.sqrt(people.w.to_numpy())
    expected = np.linalg.lstsq(x.to_numpy() * root[:, None], people.y * root)[0]
    assert fit.estimate.to_numpy() == approx(expected)
    assert fit.predict(people.head(9)).estimate.to_numpy() == approx(x[:9] @ expected)


def test_equations_and_the_solver_for_large_fits(weighted):
    def equations(theta, y, x):
        return (y - theta[0] - theta[1] * x) * jnp.array([1, x])

    def loglik(theta, y, x):
        return -((y - theta[0] - theta[1] * x) ** 2)

    expected, options = figures(js.glm(weighted, "y ~ x")), {"columns": ["y", "x"]}
    assert figures(js.solve(equations, [0, 0], weighted, **options)) == approx(expected)
    large = js.maximize(loglik, [0, 0], weighted, **options, solver="lbfgs")
    assert figures(large) == approx(expected)


@pytest.mark.parametrize("solver", ["newton", "lbfgs"])
def test_an_own_fit_without_a_maximum_is_refused(survey, solver):
    def separated(theta, x):
        return jax.nn.log_sigmoid(theta * jnp.abs(x))

    def unidentified(theta, x):
        return -((x - theta.sum()) ** 2)

    for loglik, start in ((separated, 0), (unidentified, [0, 0])):
        with pytest.raises(js.ConvergenceError):
            js.maximize(loglik, start, survey, columns=["x"], solver=solver)


def test_an_own_function_sees_the_current_values_of_what_it_reads(survey):
    shift, table = 0.0, np.zeros(2)

    def equation(theta, y):
        return y + shift + jnp.asarray(table)[1 * (y > -np.inf)] - theta

    fits = [js.solve(equation, 0, survey, columns=["y"])]
    shift = 1e-3
    fits.append(js.solve(equation, 0, survey, columns=["y"]))
    table[1] = 5
    fits.append(js.solve(equation, 0, survey, columns=["y"]))
    for fit, added in zip(fits, (0, 1e-3, 5.001), strict=True):
        expected = js.mean(survey, "y").estimate.item() + added
        assert fit.estimate.item() == approx(expected, rel=1e-9)


def test_faults_in_an_own_function_are_named(survey):
    for function, message in [
        (lambda theta, x: np.sin(theta * x), "use jax.numpy"),
        (lambda theta, x: jnp.log(theta * x), "not finite in row 1"),
        (lambda theta, x: jnp.array([theta, x]), "gives 2 values"),
    ]:
        with pytest.raises(js.SurveyError, match=message):
            js.maximize(function, 0, survey, columns=["x"])


def zero_inflated(p, y, x):
    count = stats.poisson.logpmf(y, jnp.exp(p["a"] + p["b"] * x))
    extra = jnp.where(y == 0, p["zero"], -jnp.inf)
    return jnp.logaddexp(extra, count) - jax.nn.softplus(p["zero"])


@pytest.mark.slow
def test_an_own_likelihood_covers_after_nonresponse_and_raking():
    truth, rows, count = {"a": 0.7, "b": 0.4, "zero": -0.8}, 1000, 600
    random, fits = np.random.default_rng(8), []

    def fit(design):
        return js.maximize(
            zero_inflated, dict.fromkeys(truth, 0), design, columns=["y", "x"]
        )

    for _ in range(count):
        x, sex = random.normal(size=rows), random.integers(2, size=rows)
        y = random.poisson(np.exp(0.7 + 0.4 * x)) * (random.logistic(size=rows) > -0.8)
        answered = random.logistic(size=rows) < 0.3 + 0.3 * x
        table = {"x": x, "y": y, "sex": sex, "answered": answered}
        d = js.Design(table | {"psu": np.arange(rows) % 200}, clusters="psu")
        d = d.adjust_nonresponse("answered", formula="x")
        d = d.calibrate({"sex": {0: 5e4, 1: 5e4}, "x": 0}, method="raking")
        fits.append(fit(d).to_frame().to_numpy())
    estimate, se, lower, upper = np.transpose(fits, (2, 0, 1))[:4]
    true = np.array(list(truth.values()))
    coverage = ((lower < true) & (true < upper)).mean(0)
    assert coverage == approx(0.95, abs=3 * np.sqrt(0.95 * 0.05 / count))
    assert (abs(estimate.mean(0) - true) < 0.2 * estimate.std(0)).all()
    assert fit(d.with_replicates("jackknife")).se.to_numpy() == approx(se[-1], rel=0.05)


@pytest.mark.slow
def test_the_cell_frequency_test_has_its_size_and_some_power():
    random, count = np.random.default_rng(2), 600

    def test(errors):
        x = random.normal(size=200)
        table = {"x": x, "y": x + errors(size=200), "w": random.uniform(1, 2, 200)}
        fit = js.glm(js.Design(table, weights="w"), "y ~ x")
        return js.cell_frequency_test(fit, [-1.2, -0.4, 0.4, 1.2])

    size = np.mean([test(random.normal).pvalue < 0.05 for _ in range(count)])
    assert size == approx(0.05, abs=3 * np.sqrt(0.95 * 0.05 / count))
    assert np.mean([test(random.lognormal).pvalue < 0.05 for _ in range(50)]) > 0.8
    test(random.normal).plot().savefig(io.BytesIO())
