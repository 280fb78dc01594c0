"""Invariance, pickling and tracing of the two-phase estimators."""

import copy
import pickle
from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
from pytest import approx

import jaxsurvey as js
from jaxsurvey.core.execution import jit
from jaxsurvey.core.status import Status
from jaxsurvey.twophase.encoding import encode_model

METHODS = ["weighted", "calibrated", "conditional", "estimated", "profile"]


def generate_cohort(seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=900)
    y = x / 2 + random.normal(size=900)
    return pd.DataFrame(
        {
            "x": x,
            "y": y,
            "site": random.choice(["a", "b"], 900),
            "selected": random.random(900) < np.where(y > 1, 0.5, 0.15),
        }
    )


def build_design(table, cut=1):
    return js.twophase.Design(
        table, selected="selected", outcome="y", strata="site", cuts=[cut]
    )


@pytest.mark.parametrize("method", METHODS)
def test_order_labels_and_units_change_nothing(method):
    table = generate_cohort(1)
    changed = table.sample(frac=1, random_state=1).assign(
        x=lambda t: 2019 + 1000 * t.x,
        y=lambda t: 50 + 10 * t.y,
        site=lambda t: t.site.map({"a": 9, "b": 2}),
    )
    expected, actual = (
        js.twophase.fit("y ~ x", design, method=method).to_frame().loc["x"]
        for design in (build_design(table), build_design(changed, 60))
    )
    scale = np.where(expected.index.isin(["df", "pvalue"]), 1, 0.01)
    assert actual.tolist() == approx((scale * expected).tolist(), rel=1e-6)


def test_designs_and_results_survive_pickling():
    design = build_design(generate_cohort(1))
    results = [js.twophase.fit("y ~ x", design, method=method) for method in METHODS]
    results += [design, js.mean(design, "x"), results[-1].test, results[-1].parameters]
    truth = {"Intercept": 0, "x": 1, "log_sigma": 0}
    plan = js.twophase.Plan("x", {"x": [-1, 0, 1]}, truth, size=900, cuts=[1])
    for restore in (copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))):
        for result in results:
            assert restore(result).to_frame().equals(result.to_frame())
        refit = js.twophase.fit("y ~ x", restore(design))
        assert refit.to_frame().equals(results[0].to_frame())
        assert restore(refit).wald_test("x").pvalue == refit.wald_test("x").pvalue
        assert restore(plan).cells.equals(plan.cells)


def test_the_fit_names_its_event_and_reference_levels():
    table = generate_cohort(1)
    labels = pd.Categorical(np.where(table.y > 1, "High", "Normal"), ["Normal", "High"])
    design = js.twophase.Design(
        table.assign(y=labels), selected="selected", outcome="y"
    )
    fit = js.twophase.fit("y ~ x + site", design, family="binomial")
    assert fit.estimate["x"] > 0
    assert "The event is y = 'High'" in str(fit)
    assert "site = 'a'" in str(fit)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("method", ["weighted", "profile"])
def test_a_batch_of_arrays_gives_the_public_results(method):
    designs = [build_design(generate_cohort(seed)) for seed in (1, 2)]
    cohorts = [encode_model("y ~ x", each, "gaussian", None).cohort for each in designs]
    batch = jax.tree.map(lambda *leaves: np.stack(leaves), *cohorts)
    fits = jax.jit(jax.vmap(partial(js.twophase.arrays.fit, method=method)))(batch)
    actual = [fits.estimate, fits.se, fits.df, *fits.confint().values()]
    options = {"phase_one": "counts"} if method == "profile" else {}
    for index, design in enumerate(designs):
        fit = js.twophase.fit("y ~ x", design, method=method, **options)
        expected = [fit.estimate.x, fit.se.x, fit.df.x, *fit.confint().loc["x"]]
        assert [each[index, 1] for each in actual] == approx(expected, rel=1e-10)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_profile_influence_values_are_derivatives():
    model = encode_model("y ~ x", build_design(generate_cohort(1)), "gaussian", None)
    cohort = model.cohort
    fit = partial(js.twophase.arrays.fit, method="profile", with_influence=True)
    influence = fit(cohort).details["influence"]
    row = np.eye(len(cohort.y))[3]
    event = np.array([[0.0, 1.0], [0.0, 0.0]])

    def compute_estimate(change):
        changed = cohort._replace(
            frequency_weights=cohort.frequency_weights + change * row,
            unmeasured_counts=cohort.unmeasured_counts + change * event,
        )
        return fit(changed).estimate

    expected = (compute_estimate(1e-3) - compute_estimate(-1e-3)) / 2e-3
    assert influence.rows[:, 3] + influence.events[:, 0, 1] == approx(
        expected, rel=1e-5
    )
    derivative = jit(jax.jacfwd(compute_estimate))(0.0)
    assert derivative == approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("formula", "method", "status", "message"),
    [
        ("event ~ y", "weighted", Status.SEPARATION, "separate the outcomes"),
        ("event ~ y", "profile", Status.SEPARATION, "separate the outcomes"),
        ("event ~ x + I(2 * x)", "weighted", Status.SINGULAR, "a combination"),
    ],
)
def test_a_failed_fit_gives_its_cause(formula, method, status, message):
    table = generate_cohort(1).assign(event=lambda t: t.y > 1)
    design = js.twophase.Design(table, selected="selected", outcome="event")
    with pytest.raises(js.SurveyError, match=message) as error:
        js.twophase.fit(formula, design, family="binomial", method=method)
    assert error.value.status == status
