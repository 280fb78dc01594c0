"""Two-phase designs in the descriptive estimators, and outcomes of phase two."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import jaxsurvey as js


def get_figures(result):
    return [*result.estimate, *result.se]


@pytest.fixture(scope="module")
def cohort():
    """400 rows, sampled by the stratum h and also by the event e."""
    i = np.arange(400)
    h = 1 * (i % 7 > 1) + (i % 7 > 4)
    y = 2 + h + np.sin(i) + np.cos(3 * i) * (1 + h)
    table = pd.DataFrame({"h": h, "x": np.sin(i), "g": i % 3 == 0, "y": y})
    return table.assign(
        e=1 * (y > 4.5),
        by_stratum=(i * i + 3 * i) % 11 < np.array([8, 3, 1])[h],
        by_event=(y > 4.5) | (i % 5 == 0),
    )


@pytest.fixture(scope="module")
def double(cohort):
    table = cohort.assign(y=cohort.y.where(cohort.by_stratum))
    return js.twophase.Design(table, selected="by_stratum", outcome="y", strata="h")


# The expected values are those of survey 4.1 in R, with twophase(method="full").
@pytest.mark.parametrize(
    ("estimate", "expected"),
    [
        (lambda d: js.mean(d, "y"), [2.991906434862, 0.226683056012]),
        # R's error of a total also treats the cohort's size as random.
        (lambda d: js.total(d, "y"), [1196.762573945, 400 * 0.226683056012]),
        (lambda d: js.ratio(d, "y", "e"), [9.298155336413, 0.884917741839]),
        (
            lambda d: js.mean(d, "y", by="g"),
            [2.758167385787, 3.459062347425, 0.264026972691, 0.414257883910],
        ),
        (lambda d: js.mean(d.subset("g"), "y"), [3.459062347425, 0.414257883910]),
        (
            lambda d: js.glm(d, "y ~ x"),
            [3.007015890703, 1.877877005162, 0.159186578755, 0.139646299401],
        ),
    ],
)
def test_double_sampling_agrees_with_r(double, estimate, expected):
    assert get_figures(estimate(double)) == approx(expected, rel=1e-9)


def test_case_control_sampling_agrees_with_r(cohort):
    whole = js.twophase.Design(cohort, selected="by_event", outcome="e")
    counts = cohort.e.value_counts()
    sample = js.twophase.Design(cohort[cohort.by_event], outcome="e", counts=counts)
    for design in (whole, sample):
        total = get_figures(js.total(design, "x"))
        se = np.sqrt(28.76762400816**2 - 6.80067946026**2 / 400)
        assert total == approx([-6.80067946026, se], rel=1e-9)
        assert get_figures(js.glm(design, "e ~ x", family="binomial")) == approx(
            [-1.366261361140, 0.849832731579, 0.131088825631, 0.249530818359], rel=1e-7
        )


def test_an_outcome_of_phase_two_is_weighted_by_stratum():
    selected = np.r_[np.arange(1800) < 100, np.arange(200) < 100]
    faulty = np.r_[np.arange(1800) < 4, np.arange(200) < 80]
    table = {
        "screen": np.repeat(["pass", "fail"], [1800, 200]),
        "selected": selected,
        "faulty": np.where(selected, faulty, np.nan),
    }
    for outcome in ("faulty", None):
        design = js.twophase.Design(
            table, selected="selected", outcome=outcome, strata="screen"
        )
        assert js.twophase.fit("faulty ~ 1", design).estimate.item() == approx(0.116)
        assert js.proportion(design, "faulty").estimate.item() == approx(0.116)
        logit = js.twophase.fit("faulty ~ 1", design, family="binomial").estimate.item()
        assert logit == approx(np.log(0.116 / 0.884))


def test_the_weighted_fit_is_the_design_based_regression(cohort, double):
    fit, expected = js.twophase.fit("y ~ x", double), js.glm(double, "y ~ x")
    assert fit.estimate.tolist() == approx(expected.estimate.tolist())
    assert fit.se.tolist() == approx(expected.se.tolist())
    counts = cohort.h.value_counts()
    sample = js.twophase.Design(cohort[cohort.by_stratum], strata="h", counts=counts)
    assert get_figures(js.twophase.fit("y ~ x", sample)) == approx(get_figures(fit))


def test_calibration_gives_the_regression_estimator(cohort, double):
    fit = js.twophase.fit("y ~ 1", double, method="calibrated", auxiliaries="x")
    assert fit.weights @ cohort.x[cohort.by_stratum] == approx(cohort.x.sum())
    assert fit.se.item() < 0.8 * js.mean(double, "y").se.item()
    proxy = js.twophase.fit("x ~ 1", double, method="calibrated", influence="x ~ 1")
    assert proxy.estimate.item() == approx(cohort.x.mean())


def test_strata_keep_their_size_when_outcomes_are_partly_missing(cohort):
    table = cohort.assign(y=cohort.y.where(cohort.by_stratum | (cohort.index < 30)))
    design = js.twophase.Design(
        table, selected="by_stratum", outcome="y", strata="h", cuts=[]
    )
    fit, mean = js.twophase.fit("y ~ 1", design), js.mean(design, "y")
    assert fit.estimate.item() == approx(2.991906434862)
    assert get_figures(mean) == approx(
        [fit.estimate.item(), fit.se.item() * (400 / 399) ** 0.5]
    )
    calibrated = js.twophase.fit("y ~ 1", design, method="calibrated", auxiliaries="g")
    assert calibrated.weights.groupby(cohort.h).sum().tolist() == approx(
        [115, 171, 114]
    )


def test_replicates_and_quantiles_take_the_design(double):
    linearised = js.total(double, "y")
    replicated = js.total(double.to_design().with_replicates("jackknife"), "y")
    assert get_figures(replicated) == approx(get_figures(linearised), rel=0.03)
    weights, y = double.to_design().weights, double.table.column("y")
    median = js.quantile(double, "y").estimate.item()
    assert weights[y < median].sum() <= 200 <= weights[y <= median].sum()


@pytest.mark.parametrize("method", ["conditional", "estimated", "profile"])
def test_likelihood_methods_refuse_an_outcome_of_phase_two(double, method):
    with pytest.raises(js.SurveyError, match='use "weighted" or "calibrated"'):
        js.twophase.fit("y ~ 1", double, method=method)


def test_designs_without_weights_are_refused(cohort, double):
    with pytest.raises(js.DataError, match="No unselected row has a value of 'y'"):
        js.twophase.Design(double.table, selected="by_stratum", outcome="y", cuts=[3])
    design = js.twophase.Design(cohort, selected="by_stratum and h < 2", strata="h")
    with pytest.raises(js.DataError, match="h = 2 has nobody selected"):
        js.mean(design, "y")
