"""Invariance, degrees of freedom, designs, tracing and pickling of multilevel fits."""

import copy
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats

import jaxsurvey as js
from jaxsurvey.core.status import Status

PUPILS = js.examples.pupils()
PUPILS["unit"] = np.random.default_rng(1).uniform(1, 4, len(PUPILS))
PUPILS["private"] = 1.0 * (PUPILS.school % 3 == 0)
WEIGHTS = {"cluster_weights": "school_weight", "unit_weights": "unit"}
CORRELATED = {"method": "h_likelihood", "position": "district"}
MODELS = {
    "pairwise": WEIGHTS,
    "em": WEIGHTS | {"method": "em", "correction": True},
    "logistic em": WEIGHTS | {"method": "em", "family": "binomial"},
    "correlated": CORRELATED | {"correlation": "exchangeable"},
    "weighted correlated": WEIGHTS | CORRELATED | {"correlation": "exchangeable"},
}


def fit_schools(table=PUPILS, formula="score ~ hours", **options):
    if options.get("family") == "binomial":
        formula = formula.replace("score", "passed")
    return js.multilevel.fit(formula, table, cluster="school", **options)


def tabulate_fit(fit):
    table = pd.concat([fit.to_frame(), fit.components.to_frame()])
    return table[["estimate", "se", "lower", "upper", "df"]].to_numpy(copy=True)


@pytest.mark.parametrize("model", MODELS)
def test_fit_ignores_order_labels_origins_and_scales(model):
    labels = np.random.default_rng(2).permutation(60).astype(str)
    changed = PUPILS.sample(frac=1, random_state=3).assign(
        school=lambda table: labels[table.school],
        hours=lambda table: 10 * table.hours + 2019 + 50 * table.private,
        school_weight=lambda table: 1000 * table.school_weight,
        unit=lambda table: table.unit / 7,
    )
    formula = "score ~ private + hours"
    actual = tabulate_fit(fit_schools(changed, formula, **MODELS[model]))
    expected = tabulate_fit(fit_schools(PUPILS, formula, **MODELS[model]))
    actual[2, :4] *= 10
    assert actual[2:] == approx(expected[2:], rel=1e-5)


def test_em_intercept_is_unbiased_with_skewed_errors():
    random, school = np.random.default_rng(4), np.arange(20_000) // 10
    errors = stats.zscore(random.lognormal(size=20_000)) * 2
    score = 1 + stats.zscore(random.normal(size=2000))[school] + errors
    table = {"school": school, "score": score}
    fit = fit_schools(table, "score ~ 1", method="em")
    assert fit.estimate.item() == approx(1)
    assert tabulate_fit(fit)[:, 0] == approx(
        tabulate_fit(fit_schools(table, "score ~ 1"))[:, 0], rel=1e-6
    )


def test_logistic_em_with_equal_weights_is_maximum_likelihood():
    table = PUPILS.groupby("school").head(8)
    actual = tabulate_fit(fit_schools(table, family="binomial", method="em"))
    expected = tabulate_fit(fit_schools(table, family="binomial"))
    assert actual[:, :2] == approx(expected[:, :2], rel=1e-3)


def test_correlated_fit_without_correlation_is_the_independent_fit():
    options = WEIGHTS | {"method": "h_likelihood"}
    actual = tabulate_fit(fit_schools(**options, correlation=np.eye(60)))
    assert actual[:, :2] == approx(tabulate_fit(fit_schools(**options))[:, :2], 1e-6)


def test_few_clusters_reduce_the_degrees_of_freedom():
    random, school = np.random.default_rng(5), np.arange(300) // 15
    score = random.normal(size=20)[school] + random.normal(size=300)
    table = {"school": school, "score": score, "private": 1.0 * (school < 4)}
    assert fit_schools(table, "score ~ 1").df.item() == 19
    fit = fit_schools(table, "score ~ private")
    # Satterthwaite's formula for the two groups' sums of squares, and their bias.
    parts = np.array([3 / 4**2, 15 / 16**2])
    df = parts.sum() ** 2 / (parts**2 / [3, 15]).sum()
    bias = parts.sum() * 20 / 19 / (1 / 4 + 1 / 16)
    expected = stats.t.ppf(0.975, df) * bias ** (-df / (df + 3) / 2)
    assert stats.t.ppf(0.975, fit.df["private"]) == approx(expected, rel=1e-4)


@pytest.mark.parametrize("shortfall", [1e-3, 3e-4, 1e-4])
def test_fit_converges_on_the_boundary_with_a_nearly_zero_score(shortfall):
    random = np.random.default_rng(6)
    errors = stats.zscore(random.normal(size=(20, 5)), 1, ddof=1)
    means = stats.zscore(random.normal(size=(20, 1))) * np.sqrt((1 - shortfall) / 5)
    table = {"school": np.arange(100) // 5, "score": (means + errors).ravel()}
    assert fit_schools(table, "score ~ 1").variances["Intercept"] < 1e-8


def test_strata_reduce_the_degrees_of_freedom():
    table = PUPILS.groupby("school").head(8)
    assert fit_schools(table, "score ~ 1", strata="district").df.item() == 45
    with pytest.raises(js.DataError, match="school = 0 has only one cluster"):
        fit_schools(strata="school")


def test_unit_weights_of_whole_clusters_give_a_warning():
    with pytest.warns(js.SurveyWarning, match="cluster_weights='school_weight'"):
        fit = fit_schools(unit_weights="school_weight")
    assert "have no effect" in str(fit)
    assert "every cluster has the same weight" in str(fit_schools(unit_weights="unit"))


def build_design(**options):
    table = PUPILS.assign(overall=PUPILS.school_weight * PUPILS.unit)
    return js.Design(table, weights="overall", df="design", **options)


def test_design_gives_the_variance_of_its_strata():
    design = build_design(strata="district", clusters="school")
    actual = fit_schools(design, cluster_weights="school_weight")
    expected = fit_schools(**WEIGHTS, strata="district")
    assert tabulate_fit(actual)[:, :2] == approx(tabulate_fit(expected)[:, :2])
    assert actual.df.tolist() == [45, 45]


def test_replicates_refit_the_model():
    design = build_design(clusters="district").with_replicates("jackknife")
    fit = fit_schools(design, cluster_weights="school_weight", scaling="size")
    refits = [
        fit_schools(PUPILS[PUPILS.district != district], **WEIGHTS, scaling="size")
        for district in range(15)
    ]
    variances = 14 * np.var([tabulate_fit(each)[:, 0] for each in refits], 0)
    assert tabulate_fit(fit)[:, 1] == approx(np.sqrt(variances), rel=1e-6)


@pytest.mark.parametrize(
    ("design", "options", "message"),
    [
        ({}, {}, "samples single rows"),
        ({"clusters": "passed"}, {}, "several of the design's first-stage units"),
        ({"clusters": "school"}, {"cluster_weights": None}, "needs `cluster_weights`"),
        ({"clusters": "school"}, {"unit_weights": "unit"}, "supplies the overall"),
        ({"clusters": "school"}, {"method": "bayes"}, "Pass a data frame"),
    ],
)
def test_unsuitable_designs_are_refused(design, options, message):
    with pytest.raises(js.SurveyError, match=message):
        fit_schools(
            build_design(**design), **{"cluster_weights": "school_weight"} | options
        )


def test_replicates_of_single_rows_are_refused():
    design = build_design().with_replicates("bootstrap", replicates=10)
    with pytest.raises(js.DataError, match="replicates split the clusters"):
        fit_schools(design, cluster_weights="school_weight")


def build_arrays(x, y):
    weights = PUPILS.groupby("school").school_weight.first().to_numpy()
    cluster, unit = PUPILS.school.to_numpy(), PUPILS.unit.to_numpy()
    return js.multilevel.Clustered(x, y, x[:, :1], cluster, unit, weights)


@pytest.mark.usefixtures("x64")
def test_array_fit_under_jit_and_vmap_equals_the_public_fit():
    x = np.c_[PUPILS.hours**0, PUPILS.hours]

    def compute_table(x):
        fit = js.multilevel.arrays.pairwise(build_arrays(x, PUPILS.score.to_numpy()))
        se = fit.cov.diagonal() ** 0.5
        return (fit.values, se, *fit.compute_limits(), fit.df), fit.status

    columns, status = jax.jit(jax.vmap(compute_table))(np.stack([x, x**0]))
    expected = tabulate_fit(fit_schools(**WEIGHTS))
    np.testing.assert_allclose(np.array(columns)[:, 0].T, expected, rtol=1e-10)
    assert status.tolist() == [Status.OK, Status.SINGULAR]
    with pytest.raises(js.SurveyError, match=r"needs the shape \(rows, columns\)"):
        js.multilevel.arrays.pseudo(build_arrays(x.T, PUPILS.score.to_numpy()))


def test_result_names_its_event_and_reference_levels():
    table = PUPILS.assign(
        result=pd.Categorical.from_codes(PUPILS.passed, ["Retake", "Pass"]),
        sector=pd.Categorical.from_codes(PUPILS.school % 2, ["State", "Private"]),
    )
    fit = fit_schools(table, "result ~ sector", family="binomial")
    assert (fit.event, fit.reference_levels) == ("Pass", {"sector": "State"})
    assert "The event is result = 'Pass'" in str(fit)
    assert "sector = 'State'" in str(fit)


@pytest.mark.parametrize(
    "options",
    [*MODELS.values(), pytest.param({"method": "bayes"}, marks=pytest.mark.slow)],
)
def test_results_survive_pickle_and_deepcopy(options):
    fit = fit_schools(formula="score ~ private + hours", **options)
    for clone in (pickle.loads(pickle.dumps(fit)), copy.deepcopy(fit)):
        np.testing.assert_array_equal(tabulate_fit(clone), tabulate_fit(fit))
        assert clone.effects_se.equals(fit.effects_se)
        assert clone.wald_test("hours").pvalue == fit.wald_test("hours").pvalue
        assert (
            pickle.loads(pickle.dumps(clone.icc)).to_frame().equals(fit.icc.to_frame())
        )
