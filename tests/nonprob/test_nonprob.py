"""Nonprobability samples, on invented data."""

import io
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy import stats
from scipy.special import expit

import jaxsurvey as js
from jaxsurvey.core.student import compute_t_quantile
from jaxsurvey.core.vectorised_log import log1p

LAYOUT = {"weights": "w", "strata": "h", "clusters": "psu"}
X = "x + sex"


def get_figures(result):
    return result.to_frame()[["estimate", "se"]].to_numpy()


@pytest.fixture(scope="module")
def panel():
    random = np.random.default_rng(4)
    x, sex = random.normal(size=2400), random.choice(["f", "m"], 2400)
    table = pd.DataFrame({"x": x, "sex": sex, "y": 2 + x + random.normal(size=2400)})
    table["age"] = random.choice(["young", "middle", "old"], 2400)
    return table[random.random(2400) < expit(-2.4 + 0.5 * x)].head(250)


@pytest.fixture(scope="module")
def fit(panel, survey):
    return js.nonprob.fit(X, panel, reference=survey)


def test_two_estimators_of_the_mean_agree(fit, panel):
    by_design = js.mean(fit.design, "y")
    pd.testing.assert_frame_equal(
        js.nonprob.mean("y", fit).to_frame(), by_design.to_frame()
    )
    assert 0 < by_design.reference_se.item() < by_design.se.item()
    means, old = js.mean(fit.design, "y", by="age"), panel.age == "old"
    assert js.glm(fit.design, "y ~ 0 + age").cov.to_numpy() == approx(
        means.cov.to_numpy()
    )
    expected = js.mean(fit.design.subset(old), "y")
    assert expected.to_frame().iloc[0].tolist() == approx(
        means.to_frame().loc["old"].tolist()
    )
    assert js.quantile(fit.design, "y").reference_se.item() > 0


def test_calibrated_weights_inherit_the_error_of_the_reference(panel, weighted):
    """Their total of x is the reference's, after its volunteers weighting steps."""
    fit = js.nonprob.fit(X, panel, reference=weighted, method="calibrated")
    assert get_figures(js.total(fit.design, "x")) == approx(
        get_figures(js.total(weighted, "x"))
    )


@pytest.mark.parametrize("method", ["stacked_one_step", "ilr"])
def test_small_replicates_of_the_reference_give_the_derivative(panel, weighted, method):
    """Here the reference is weighted, and the volunteers are calibrated further."""
    results = []
    for reference in (weighted, weighted.with_replicates("fay", rho=0.9999)):
        fit = js.nonprob.fit(X, panel, reference=reference, method=method)
        d = fit.design.calibrate({"age": {"young": 700, "middle": 900, "old": 800}})
        results.append([*fit.se, js.mean(d, "y").reference_se.item()])
    assert results[1] == approx(results[0], rel=1e-3)
    bootstrap = js.mean(d.with_replicates("bootstrap", replicates=800), "y")
    assert bootstrap.reference_se.item() == approx(results[0][-1], rel=1e-3)
    assert bootstrap.se.item() == approx(js.mean(d, "y").se.item(), rel=0.1)


@pytest.mark.slow
def test_the_bootstrap_agrees_for_every_mean(panel, people):
    reference = js.Design(people, weights="w")
    fit = js.nonprob.fit(X, panel, reference=reference)
    for estimate in (
        lambda **options: js.nonprob.doubly_robust("y ~ x", fit, **options),
        lambda **options: js.nonprob.empirical_likelihood("y", fit, **options),
        lambda **options: js.nonprob.impute(
            "y ~ x", panel, reference=reference, **options
        ),
    ):
        exact, bootstrap = estimate(), estimate(replicates=800)
        assert get_figures(bootstrap) == approx(get_figures(exact), rel=0.1)
        assert bootstrap.reference_se.item() == approx(
            exact.reference_se.item(), rel=0.1
        )


@settings(max_examples=10)
@given(shift=st.floats(-1e6, 1e6), seed=st.integers(0, 1000))
def test_a_shift_moves_the_mean_and_not_its_error(panel, survey, shift, seed):
    def estimate_means(table):
        fit = js.nonprob.fit(X, table, reference=survey)
        results = (
            js.mean(fit.design, "y"),
            js.nonprob.doubly_robust("y ~ x", fit),
            js.nonprob.empirical_likelihood("y", fit),
            js.nonprob.impute("y ~ x", table, reference=survey),
        )
        return np.concatenate([get_figures(each) for each in results])

    shifted = panel.assign(y=panel.y + shift).sample(frac=1, random_state=seed)
    assert estimate_means(shifted) - [shift, 0] == approx(
        estimate_means(panel), abs=1e-8
    )


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("method", ["pseudo", "stacked", "stacked_one_step", "ilr"])
def test_a_fit_maximises_its_public_likelihood(panel, people, method):
    tables = panel.assign(w=1.0, probability=0.1), people.assign(probability=0.1)
    known = {"reference_probability": "probability"} if method == "ilr" else {}
    reference = js.Design(tables[1], **LAYOUT)
    fit = js.nonprob.fit(X, tables[0], reference=reference, method=method, **known)
    samples = [
        js.nonprob.Sample(
            np.c_[t.x**0, t.x, t.sex == "m"], t.w.values, t.probability.values
        )
        for t in tables
    ]
    loglik = jax.value_and_grad(getattr(js.nonprob, f"{method}_loglik"))
    value, gradient = jax.jit(loglik)(fit.estimate.to_numpy(), *samples)
    assert float(value) == approx(fit.loglik)
    np.testing.assert_allclose(gradient, 0, atol=1e-8)


def test_relative_weights_need_the_size(panel, people, fit):
    relative = js.Design(people.assign(w=people.w / people.w.mean()), **LAYOUT)
    with pytest.raises(js.SurveyError, match="Pass `population_size`"):
        js.nonprob.fit(X, panel, reference=relative)
    scaled = js.nonprob.fit(
        X, panel, reference=relative, population_size=people.w.sum()
    )
    assert scaled.estimate.tolist() == approx(fit.estimate.tolist())


def test_totals_come_by_level_or_as_shares(panel):
    for sex in ({"f": 1300, "m": 1100}, {"m": 11 / 24, "f": 13 / 24}):
        totals = {"sex": sex, "x": 12}
        fit = js.nonprob.fit(X, panel, reference=totals, population_size=2400)
        assert js.total(fit.design, ["sex", "x"]).estimate.tolist() == approx(
            [1300, 1100, 12]
        )
    with pytest.raises(js.DataError, match=r"no total for 'age\[T.old\]'"):
        js.nonprob.fit("age", panel, reference=totals, population_size=2400)
    with pytest.raises(js.SurveyError, match='only the family "gaussian"'):
        js.nonprob.doubly_robust("I(y > 2) ~ x", fit, family="binomial")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.drop(columns="sex"), "no column 'sex' in the volunteers"),
        (lambda t: t[t.sex == "f"], "'sex' has 'm' in the reference, but not in"),
        (lambda t: t.assign(sex=t.sex.mask(t.x > 2, "d")), "'d' in the volunteers"),
        (
            lambda t: t.assign(sex=1 * (t.sex == "m")),
            "numbers in the volunteers and text",
        ),
        (lambda t: t.assign(x=t.x + 10), "do not overlap in 'x'"),
        (
            lambda t: t.assign(x=t.x.mask(t.x == t.x.iloc[2])),
            "'x' .* no value in row 3",
        ),
        (
            lambda t: t.assign(probability=0.0),
            "'probability' of the volunteers is 0 in row 1",
        ),
    ],
)
def test_invalid_volunteer_columns_are_named(panel, people, change, message):
    reference = js.Design(people.assign(probability=0.1), **LAYOUT)
    with pytest.raises(js.DataError, match=message):
        js.nonprob.fit(
            X,
            change(panel.assign(probability=0.1)),
            reference=reference,
            reference_probability="probability",
        )


@pytest.mark.parametrize("method", ["pseudo", "stacked_one_step", "calibrated"])
def test_a_cell_with_too_many_volunteers_is_named(panel, people, method):
    small_reference = js.Design(
        people.assign(w=people.w.mask(people.sex == "m", 0.5)), **LAYOUT
    )
    with pytest.raises(js.ConvergenceError, match=r"outnumber .* sex = m"):
        js.nonprob.fit(X, panel, reference=small_reference, method=method)
    two_step = js.nonprob.fit(X, panel, reference=small_reference, method="stacked")
    assert f"{(two_step.probability > 1).sum()} fitted probabilities exceed" in str(
        two_step
    )


def test_a_rare_numeric_code_that_the_reference_lacks_is_named():
    people = js.examples.households()
    reference = js.Design(people, weights="weight")
    with pytest.raises(js.DataError, match=r"T\.12\]' does not vary in the reference"):
        js.nonprob.fit("C(visits)", js.examples.panel(), reference=reference)


def test_dropped_rows_get_no_weight(panel, survey):
    incomplete = panel.assign(x=panel.x.mask(panel.x == panel.x.iloc[0]))
    fit = js.nonprob.fit(X, incomplete, reference=survey, missing="drop")
    without = js.nonprob.fit(X, panel.iloc[1:], reference=survey)
    assert get_figures(js.mean(fit.design, "y")) == approx(
        get_figures(js.mean(without.design, "y"))
    )
    assert "lack of 'x': 1" in str(fit)


def test_selection_finds_the_term_that_matters(panel, survey):
    selected = js.nonprob.select(
        "sex + x + age + x:sex", panel, reference=survey, calibrate=False
    )
    assert "x" in selected.estimate
    assert "sex[T.m]" not in selected.estimate
    formula = selected.path.formula[selected.path.aic.idxmin()]
    expected = js.nonprob.fit(formula, panel, reference=survey, method="pseudo")
    assert get_figures(selected) == approx(get_figures(expected))
    assert (selected.aic, selected.path.aic.min()) == approx(
        (expected.aic, expected.aic)
    )
    assert get_figures(js.mean(selected.design, "y")) == approx(
        get_figures(js.mean(expected.design, "y"))
    )
    robust = [
        js.nonprob.doubly_robust("y ~ sex", each) for each in (selected, expected)
    ]
    assert get_figures(robust[0]) == approx(get_figures(robust[1]))
    assert not selected.path.formula.str.contains(":").any()


def test_diagnostics(fit, panel, people):
    diagnostics, w = fit.diagnose(), fit.design.weights
    assert diagnostics.to_frame().value["effective size"] == approx(
        w.sum() ** 2 / (w @ w)
    )
    means = panel.x.mean(), w @ panel.x / w.sum(), people.w @ people.x / people.w.sum()
    assert diagnostics.balance.loc["x"].tolist()[:3] == approx(means)
    assert (
        abs(diagnostics.balance.gap_after["x"])
        < 0.1
        < diagnostics.balance.gap_before["x"]
    )
    totals = diagnostics.classes(4).sum()
    assert totals.tolist()[:3] == approx([len(panel), w.sum(), people.w.sum()])
    diagnostics.plot().savefig(io.BytesIO())


@pytest.mark.parametrize("sampler", ["nuts", "variational"])
def test_the_posterior_is_near_the_maximum(panel, survey, sampler):
    maximum = js.nonprob.fit(X, panel, reference=survey, method="ilr")
    fit = js.nonprob.fit(X, panel, reference=survey, method="bayes", sampler=sampler)
    assert ((fit.estimate - maximum.estimate).abs() < 0.5 * maximum.se).all()
    assert fit.draws.cov().to_numpy() == approx(fit.cov.to_numpy())
    assert fit.diagnostics.effective_draws > 400
    assert pickle.loads(pickle.dumps(fit)).to_frame().equals(fit.to_frame())
    posterior_mean, maximum_mean = (
        js.mean(each.design, "y") for each in (fit, maximum)
    )
    assert get_figures(posterior_mean) == approx(get_figures(maximum_mean), rel=0.05)


@pytest.mark.usefixtures("x64")
@pytest.mark.slow
def test_the_doubly_robust_mean_is_unbiased_with_one_wrong_model():
    x = stats.norm.ppf((np.arange(5000) + 0.5) / 5000)
    right, y = np.c_[x**0, x, x * x], 1 + x + x * x
    arrays, probability = js.nonprob.arrays, expit(-1.5 + 0.5 * x - 0.2 * x * x)

    def simulate_replicate(key):
        keys = jax.random.split(key, 3)
        volunteers = js.sampling.poisson(keys[0], probability, rows=1100)
        reference = js.sampling.poisson(keys[1], np.full(5000, 0.1), rows=650)
        observed = jnp.asarray(y)[volunteers.units] + jax.random.normal(
            keys[2], (1100,)
        )

        def estimate_means(powers):
            participation, outcome = (
                jnp.asarray(right[:, :2] + p * right[:, ::2] * np.r_[0, 1])
                for p in powers
            )
            fit = arrays.fit(
                js.nonprob.Sample(
                    participation[volunteers.units], jnp.sign(volunteers.weight)
                ),
                js.nonprob.Sample(participation[reference.units], reference.weight),
                js.designs.independent(reference.weight),
            )
            return arrays.doubly_robust(
                fit, observed, outcome[volunteers.units], outcome[reference.units]
            )

        # The second column is x + p x^2, with the right p or with none.
        return jax.lax.map(estimate_means, jnp.array([[-0.4, 0], [0, 1], [0, 0]]))

    results = jax.jit(lambda keys: jax.lax.map(simulate_replicate, keys))(
        jax.random.split(jax.random.key(0), 1000)
    )
    errors = np.asarray(results.estimate) - y.mean()
    ratios = np.abs(errors.mean(0)) / errors.std(0)
    assert (ratios[:2] < 0.2).all()
    assert ratios[2] > 1
    covered = np.mean((results.lower < y.mean()) & (y.mean() < results.upper), 0)
    assert ((covered[:2] > 0.91) & (covered[:2] < 0.97)).all()


@pytest.mark.usefixtures("x64")
def test_the_traced_special_functions():
    x = np.r_[
        0, np.geomspace(1e-300, 1e300, 2001), np.linspace(0, 9, 2001), np.inf, np.nan
    ]
    np.testing.assert_allclose(jax.jit(log1p)(x), np.log1p(x), rtol=1e-15)
    df = np.array([2, 5, 30, np.inf])
    shortfall = 1 - np.asarray(compute_t_quantile(0.95, df)) / stats.t.ppf(0.975, df)
    assert (np.abs(shortfall) < [0.01, 2e-4, 1e-7, 1e-14]).all()


def test_a_cell_in_which_everyone_joined_has_no_finite_fit(panel):
    totals = {"sex": {"f": 1200, "m": (panel.sex == "m").sum()}, "x": 0.0}
    with pytest.raises(js.ConvergenceError, match="sex = m"):
        js.nonprob.fit(X, panel, reference=totals)


def test_a_reference_for_part_of_the_population_gives_a_warning():
    people = js.examples.households()
    older = js.Design(people, weights="weight").subset(people.age > 40)
    with pytest.warns(js.SurveyWarning, match="belong to the reference's population"):
        js.nonprob.fit("age", js.examples.panel(), reference=older)


def test_selection_uses_reference_probabilities(panel, people):
    reference = js.Design(people.assign(probability=0.1), **LAYOUT)
    options = {"reference": reference, "reference_probability": "probability"}
    volunteers = panel.assign(probability=0.1)
    selected = js.nonprob.select(X, volunteers, **options)
    assert selected.method == "ilr"
    assert selected.aic == selected.path.aic.min()
