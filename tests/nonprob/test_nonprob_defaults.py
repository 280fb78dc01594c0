"""Defaults on difficult data, and invariance, pickling and tracing."""

import copy
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats
from scipy.special import expit

import jaxsurvey as js
from jaxsurvey.core.status import Status

NONPROB = js.nonprob


def get_table(result):
    return result.to_frame()[["estimate", "se", "lower", "upper", "df"]].to_numpy()


def generate_samples(seed):
    """250 volunteers with low overlap, and a reference of 200 with unequal weights."""
    random = np.random.default_rng(seed)
    volunteers, reference = (
        pd.DataFrame(
            {
                "x": random.normal(mean, 1, count),
                "z": random.normal(size=count),
                "g": random.choice(["a", "b"], count),
            }
        ).assign(pi=lambda t: np.where(t.x > 0, 0.02, 0.01))
        for mean, count in ((1.2, 250), (0.2, 200))
    )
    volunteers["y"] = volunteers.x + volunteers.x**2 / 2 + random.normal(size=250)
    reference["responded"] = random.random(200) < expit(1 + reference.x)
    return volunteers, reference.assign(w=1 / reference.pi)


VOLUNTEERS, REFERENCE = generate_samples(1)
SURVEY = js.Design(REFERENCE, weights="w", df="effective")


def estimate_means(volunteers, reference, **options):
    fit = NONPROB.fit("x + g", volunteers, reference=reference, **options)
    return [
        js.mean(fit.design, "y"),
        NONPROB.doubly_robust("y ~ x", fit),
        NONPROB.empirical_likelihood("y", fit),
        NONPROB.impute("y ~ x", volunteers, reference=reference),
    ]


@pytest.mark.parametrize("weights", ["adjusted", "column"])
@pytest.mark.parametrize(
    "options", [{"reference_probability": "pi"}, {"reference_formula": "x"}]
)
def test_ilr_reproduces_the_final_weights_of_the_reference(weights, options):
    """In a saturated model, a cell's weights add up to the reference's."""
    volunteers, table = (
        each.assign(x=1.0 * (each.x > 0)) for each in (VOLUNTEERS, REFERENCE)
    )
    reference = js.Design(table, weights="w").adjust_nonresponse("responded", cells="x")
    if weights == "column":
        reference = js.Design(table.assign(w=reference.weights), weights="w")
    fit = NONPROB.fit("x", volunteers, reference=reference, **options)
    expected = table.w.groupby(table.x).sum().tolist()
    assert fit.weights.groupby(volunteers.x).sum().tolist() == approx(expected)


def test_ilr_takes_a_reference_without_absolute_weights():
    options = {"reference_probability": "pi"}
    expected = NONPROB.fit("x", VOLUNTEERS, reference=SURVEY, **options)
    for weights in (None, REFERENCE.w / REFERENCE.w.mean()):
        reference = js.Design(REFERENCE, weights=weights, df="effective")
        fit = NONPROB.fit("x", VOLUNTEERS, reference=reference, **options)
        for estimate in (lambda f: f, lambda f: NONPROB.doubly_robust("y ~ x", f)):
            assert get_table(estimate(fit)) == approx(get_table(estimate(expected)))


@pytest.mark.parametrize(
    ("weight", "count", "options"),
    [(1.25, 40, {}), (5, 250, {}), (1.25, 40, {"fraction": 0.01})],
)
def test_weights_that_may_be_normalised_need_the_size(weight, count, options):
    reference = js.Design(REFERENCE.assign(w=weight), weights="w", **options)
    for function in (NONPROB.fit, NONPROB.select):
        with pytest.raises(js.SurveyError, match="Pass `population_size`"):
            function("x", VOLUNTEERS.head(count), reference=reference)


def test_sampling_fractions_confirm_small_weights():
    reference = js.Design(REFERENCE, population=1000)
    assert NONPROB.fit("z", VOLUNTEERS, reference=reference).reference_size == 1000


def test_selection_balances_the_terms_that_it_drops():
    fit = NONPROB.select("x + z + g", VOLUNTEERS, reference=SURVEY)
    assert list(fit.estimate.index) == ["Intercept", "x"]
    for variable in ("x", "z", "g"):
        actual, expected = (js.total(each, variable) for each in (fit.design, SURVEY))
        assert get_table(actual)[:, :2] == approx(get_table(expected)[:, :2])
    robust = NONPROB.doubly_robust("y ~ z", fit)
    assert robust.estimate.item() == approx(js.mean(fit.design, "y").estimate.item())


def test_selection_leaves_out_an_interaction_that_cannot_be_calibrated():
    volunteers = VOLUNTEERS.assign(k=(VOLUNTEERS.z > 0) & (VOLUNTEERS.g == "a"))
    table = REFERENCE.assign(k=(REFERENCE.z > 0) & (REFERENCE.g == "a"))
    table.loc[table.index[table.g == "b"][:3], "k"] = True
    fit = NONPROB.select("g * k", volunteers, reference=js.Design(table, weights="w"))
    assert "every candidate term, except 'g:k'" in str(fit)


def test_degrees_of_freedom_follow_the_influence_values():
    """Against known totals and with equal weights, they have a closed form."""
    fit = NONPROB.fit("1", VOLUNTEERS, reference={"Intercept": 10**6})
    u = np.exp(VOLUNTEERS.y) - np.exp(VOLUNTEERS.y).mean()
    reciprocal = (u**4).sum() / (u @ u) ** 2 + 0.89 * (u**3).sum() ** 2 / (u @ u) ** 3
    expected = max(1 / reciprocal, 1)
    assert NONPROB.mean("exp(y)", fit).df.item() == approx(expected)
    assert js.mean(fit.design, "exp(y)").df.item() == approx(expected)


def test_the_margin_allows_for_unbalanced_curvature():
    volunteers = VOLUNTEERS.assign(y=VOLUNTEERS.x**2).query("x > 0")
    fit = NONPROB.fit("x", volunteers, reference=SURVEY)
    for result, outcome in (
        (NONPROB.doubly_robust("y ~ x", fit), REFERENCE.x**2),
        (NONPROB.mean("x", fit), REFERENCE.x),
        (js.mean(fit.design, "x"), REFERENCE.x),
    ):
        estimate, se, _, upper, _ = get_table(result)[0]
        error = abs(np.average(outcome, weights=REFERENCE.w) - estimate)
        assert error > 2 * se
        assert upper - estimate == approx(
            min(1.25 * error, stats.t.ppf(0.975, 1) * se), rel=1e-3
        )


def test_a_share_has_limits_between_zero_and_one():
    volunteers = VOLUNTEERS.assign(rare=VOLUNTEERS.index < 2, never=0)
    fit = NONPROB.fit("x", volunteers, reference=SURVEY)
    estimate, _, lower, upper, _ = get_table(NONPROB.mean("rare", fit))[0]
    assert 0 < lower < estimate < upper < 1
    size = fit.weights.sum() ** 2 / (fit.weights @ fit.weights)
    limits = NONPROB.mean("never", fit).confint().iloc[0].tolist()
    assert limits == approx([0, stats.beta.ppf(0.975, 1, size)])


@pytest.mark.parametrize("method", ["stacked_one_step", "ilr", "calibrated"])
def test_order_labels_and_units_change_no_mean(method):
    def transform(table):
        return table.sample(frac=1, random_state=1).assign(
            x=lambda t: 2019 + 1000 * t.x, g=lambda t: t.g.map({"a": "z", "b": "y"})
        )

    options = {"method": method, "population_size": 15_000}
    expected = estimate_means(VOLUNTEERS, SURVEY, **options)
    table = transform(REFERENCE).assign(w=lambda t: t.w / 70)
    reference = js.Design(table, weights="w", df="effective")
    actual = estimate_means(transform(VOLUNTEERS), reference, **options)
    for pair in zip(actual, expected, strict=True):
        assert get_table(pair[0]) == approx(get_table(pair[1]), rel=1e-7)


def test_results_name_their_event_and_reference_levels():
    labels = np.where(VOLUNTEERS.y > 1, "High", "Normal")
    volunteers = VOLUNTEERS.assign(
        y=pd.Categorical(labels, ["Normal", "High"]),
        g=pd.Categorical(VOLUNTEERS.g, ["b", "a"]),
    )
    fit = NONPROB.fit("center(x) + g", volunteers, reference=SURVEY)
    assert "g[T.a]" in fit.estimate
    assert "g = 'b'" in str(fit)
    share = NONPROB.doubly_robust("y ~ x", fit, family="binomial")
    assert "The event is y = 'High'" in str(share)
    assert share.coefficients["x"] > 0


def test_results_survive_pickling():
    reference = SURVEY.adjust_nonresponse("responded", formula="x")
    fit = NONPROB.fit("x + g", VOLUNTEERS, reference=reference, method="ilr")
    results = [
        fit,
        fit.diagnose(),
        NONPROB.select("x + g", VOLUNTEERS, reference=SURVEY),
        NONPROB.mean("y", fit, replicates=4),
        *estimate_means(VOLUNTEERS, SURVEY),
    ]
    expected = NONPROB.doubly_robust("y ~ x", fit).to_frame()
    for restore in (copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))):
        for result in results:
            assert restore(result).to_frame().equals(result.to_frame())
        assert NONPROB.doubly_robust("y ~ x", restore(fit)).to_frame().equals(expected)
        restored, original = (
            js.mean(d, "y") for d in (restore(fit.design), fit.design)
        )
        assert restored.to_frame().equals(original.to_frame())


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_a_batch_of_arrays_gives_the_public_results():
    pairs = [generate_samples(seed) for seed in (1, 2)]

    def estimate(x, y, reference_x, weights):
        design = js.designs.calibrated(
            js.designs.single_stage(weights), reference_x, [15_000, 0], method="raking"
        )
        samples = (
            NONPROB.Sample(x, np.ones(250)),
            NONPROB.Sample(reference_x, design.weights),
        )
        fit = NONPROB.arrays.fit(*samples, design)
        robust = NONPROB.arrays.doubly_robust(fit, y, x, reference_x, df=199)
        return fit.estimate, fit.se, NONPROB.arrays.mean(fit, y, df=199), robust

    columns = [(np.c_[v.x**0, v.x], v.y, np.c_[r.x**0, r.x], r.w) for v, r in pairs]
    batch = jax.jit(jax.vmap(estimate))(*map(np.stack, zip(*columns, strict=True)))
    for index, (volunteers, table) in enumerate(pairs):
        reference = js.Design(table, weights="w", df="effective")
        reference = reference.calibrate({"x": 0}, size=15_000, method="raking")
        fit = NONPROB.fit("x", volunteers, reference=reference)
        coefficients, errors, *means = jax.tree.map(lambda a, i=index: a[i], batch)
        assert [*coefficients, *errors] == approx([*fit.estimate, *fit.se], rel=1e-10)
        public = js.mean(fit.design, "y"), NONPROB.doubly_robust("y ~ x", fit)
        for mean, expected in zip(means, public, strict=True):
            actual = [mean.estimate, mean.se, mean.lower, mean.upper, mean.df]
            assert actual == approx(
                get_table(expected)[0].tolist(), rel=1e-10, abs=1e-10
            )


def test_a_failed_fit_gives_its_cause():
    with pytest.raises(js.DataError, match="a combination") as error:
        NONPROB.fit("x + I(2 * x)", VOLUNTEERS, reference=SURVEY)
    assert error.value.status == Status.SINGULAR
    table = REFERENCE.assign(w=REFERENCE.w.mask(REFERENCE.g == "b", 0.5))
    with pytest.raises(js.ConvergenceError, match="g = b") as error:
        NONPROB.fit("g", VOLUNTEERS, reference=js.Design(table, weights="w"))
    assert error.value.status == Status.SEPARATION


def test_a_dominant_reference_weight_leaves_few_degrees_of_freedom():
    table = REFERENCE.assign(w=REFERENCE.w.mask(REFERENCE.x == REFERENCE.x.max(), 500))
    fit = NONPROB.fit("x", VOLUNTEERS, reference=js.Design(table, weights="w"))
    assert fit.design.df == 199
    assert fit.df["x"] < 10
    assert NONPROB.mean("y", fit).df.item() < 10
