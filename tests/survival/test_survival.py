"""Survival estimators against quadratic-time definitions, and on invalid input."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxsurvey as js

FOLLOW_UP = {"time": "time", "event": "event"}
fit_cox = partial(js.survival.fit_cox, **FOLLOW_UP)
estimate_survival = partial(js.survival.estimate_survival, **FOLLOW_UP)
compare_survival = partial(js.survival.compare_survival, **FOLLOW_UP)


@pytest.fixture(scope="module")
def patients():
    """Tied integer times, including zero; entry times tie with event times."""
    random, row_count = np.random.default_rng(5), 120
    x = random.normal(size=row_count)
    time = np.floor(random.exponential(6 * np.exp(-x / 2)))
    return pd.DataFrame(
        {
            "x": x,
            "arm": random.choice(["a", "b", "c"], row_count),
            "site": random.integers(2, size=row_count),
            "w": random.uniform(1, 5, row_count),
            "time": time,
            "exit": time + 1,
            "entry": np.floor(random.random(row_count) * time),
            "event": 1 * (random.random(row_count) < 0.7),
        }
    )


@pytest.fixture(scope="module")
def design(patients):
    return js.Design(patients, weights="w")


def compute_direct_score(slope, patients, weights, ties):
    """Sum the score over strata and distinct event times, one risk set at a time."""
    x, time, entry, site, event = (
        patients[name].to_numpy() for name in ("x", "exit", "entry", "site", "event")
    )
    risk, score = weights * np.exp(slope * x), weights @ (event * x)
    for stratum, at in set(zip(site[event == 1], time[event == 1], strict=True)):
        at_risk = (site == stratum) & (entry < at) & (at <= time)
        tied = at_risk & (time == at) & (event == 1)
        for rank in range(tied.sum()):
            share = risk * (at_risk - (ties == "efron") * tied * rank / tied.sum())
            score -= weights[tied].mean() * (share @ x) / share.sum()
    return score


@pytest.mark.parametrize("ties", ["efron", "breslow"])
def test_cox_with_strata_and_delayed_entry_solves_the_score(patients, design, ties):
    fit = fit_cox(design, "x", time="exit", entry="entry", strata="site", ties=ties)
    weights = patients["w"].to_numpy()
    score = partial(compute_direct_score, patients=patients, weights=weights, ties=ties)
    slope = optimize.brentq(score, -3, 3, xtol=1e-13)
    assert_allclose(fit.estimate, slope, rtol=1e-9)

    step = 1e-6
    information = (score(slope - step) - score(slope + step)) / (2 * step)
    perturbed = weights * (1 + step * np.eye(len(weights)))
    influence = [score(slope, weights=row) / step / information for row in perturbed]
    assert_allclose(fit.se, np.std(influence, ddof=1) * len(weights) ** 0.5, rtol=1e-4)


def test_splitting_follow_up_into_episodes_changes_nothing(patients):
    whole = patients.assign(start=0.0, person=range(len(patients)))
    early = whole.assign(exit=whole["exit"] / 2, event=0)
    split = pd.concat([early, whole.assign(start=early["exit"])])
    designs = [js.Design(f, weights="w", clusters="person") for f in (whole, split)]
    options = {"time": "exit", "entry": "start"}
    for analysis in (
        partial(fit_cox, formula="x + arm"),
        partial(estimate_survival, at=[2, 5]),
        partial(compare_survival, by="arm"),
    ):
        first, second = (analysis(each, **options) for each in designs)
        assert_allclose(first.estimate, second.estimate, rtol=1e-9)
        assert_allclose(first.se, second.se, rtol=1e-9)


def test_cox_is_equivariant_in_covariates_and_invariant_in_time(design):
    fit = fit_cox(design, "x + arm")
    moved = fit_cox(design.assign(x="1e6 + 100 * x", time="time**2"), "x + arm")
    assert list(fit.estimate.index) == ["x", "arm[T.b]", "arm[T.c]"]
    assert_allclose(moved.estimate * [100, 1, 1], fit.estimate, rtol=1e-8)
    assert_allclose(moved.se * [100, 1, 1], fit.se, rtol=1e-8)
    assert fit.reference_levels == {"arm": "a"}
    assert_allclose(fit.exponentiate().confint(), np.exp(fit.confint()))


def test_jackknife_refits_without_each_cluster(patients):
    # The last cluster holds the longest times, so its deletion empties risk sets.
    frame = patients.assign(cluster=patients["time"].rank(method="first") // 41)
    design = js.Design(frame, weights="w", clusters="cluster")
    fit = partial(fit_cox, formula="x", ties="breslow", strata="site")
    slopes = [fit(design.subset(f"cluster != {k}")).estimate.item() for k in range(3)]
    assert_allclose(
        fit(design.with_replicates("jackknife")).se ** 2, 2 * np.var(slopes)
    )


def test_cox_models_can_be_compared(design):
    larger, smaller = fit_cox(design, "x + site"), fit_cox(design, "x")
    test = js.compare_models(larger, smaller)
    assert test.pvalue == pytest.approx(larger.pvalue["site"], abs=0.02)
    with pytest.raises(js.SurveyError, match="ties"):
        js.compare_models(larger, fit_cox(design, "x", ties="breslow"))


def test_cox_takes_a_case_cohort_design(patients):
    in_subcohort = np.arange(len(patients)) % 2 == 0
    cohort = patients.assign(selected=in_subcohort | (patients["event"] == 1))
    cohort["x"] = cohort["x"].where(cohort["selected"])
    fit = fit_cox(js.twophase.Design(cohort, outcome="event", selected="selected"), "x")

    sample = cohort[cohort["selected"]]
    fraction = cohort.groupby("event")["selected"].mean()[sample["event"]].to_numpy()
    one_phase = fit_cox(js.Design(sample, weights=1 / fraction), "x")
    assert_allclose(fit.estimate, one_phase.estimate)
    assert_allclose(fit.se, one_phase.se, rtol=0.05)

    census = js.twophase.Design(patients, outcome="event", selected=[True] * 120)
    assert_allclose(
        fit_cox(census, "x").se, fit_cox(js.Design(patients), "x").se, rtol=0.01
    )


def test_unweighted_kaplan_meier_equals_scipy(patients):
    times = [0, 1.5, 4, 9]
    curve = estimate_survival(js.Design(patients), at=times, by="arm")
    for arm, rows in patients.groupby("arm"):
        data = stats.CensoredData.right_censored(rows["time"], rows["event"] == 0)
        expected = stats.ecdf(data).sf
        assert_allclose(curve.estimate[arm], expected.evaluate(times))
        assert curve.median[arm] == expected.quantiles[expected.probabilities <= 0.5][0]
        assert list(curve.at_risk[arm]) == [(rows["time"] >= t).sum() for t in times]


def test_kaplan_meier_without_censoring_is_a_proportion(design):
    curve = estimate_survival(design.assign(event=1), at=4)
    share = js.proportion(design, "time > 4")
    assert_allclose([curve.estimate, curve.se], [share.estimate, share.se])


def test_kaplan_meier_at_its_boundaries(design):
    frame = design.assign(event="where(time > 8, site, event)")
    curve = estimate_survival(frame, time="exit", at=[0.5, 1000], by="site")
    table = curve.to_frame()
    assert (table.loc[(0, 0.5), ["estimate", "upper"]] == 1).all()
    assert 0.9 < table.loc[(0, 0.5), "lower"] < 1
    assert np.isnan(curve.estimate[0, 1000])  # the last row at risk was censored
    assert curve.estimate[1, 1000] == 0
    assert any("last observed time" in note for note in curve.notes)


def test_survival_plot_has_a_full_curve_for_each_group(patients, design):
    axes = estimate_survival(design, at=[2, 5], by="arm").plot().axes[0]
    assert [text.get_text() for text in axes.get_legend().get_texts()] == list("abc")
    events = patients.query("arm == 'a' and event == 1")["time"]
    assert set(axes.lines[0].get_xdata()) >= set(events)


def test_log_rank_score_is_observed_minus_expected(patients):
    test = compare_survival(js.Design(patients), by="site", strata="arm")
    expected = 0.0
    for _, rows in patients.groupby("arm"):
        for event in rows[rows["event"] == 1].itertuples():
            expected += event.site - rows["site"][rows["time"] >= event.time].mean()
    assert_allclose(test.estimate, expected)


def test_log_rank_does_not_depend_on_the_reference_group(design):
    renamed = design.assign(arm="where(arm == 'a', 'z', arm)")
    first, second = (compare_survival(each, by="arm") for each in (design, renamed))
    assert_allclose(first.statistic, second.statistic)


@pytest.mark.parametrize(
    "analysis",
    [
        partial(fit_cox, formula="x"),
        estimate_survival,
        partial(compare_survival, by="arm"),
    ],
)
@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"time": "time - 1"}, {}, r"'time'.* is -1 in row \d+.*not be negative"),
        ({"event": 0}, {}, "no events"),
        ({"event": "event + 1"}, {}, r"'event'.* is 2 in row \d+.*0 .*1"),
        ({}, {"entry": "exit"}, r"'exit'.* in row 1.*less than"),
    ],
)
def test_invalid_follow_up_is_named(design, analysis, changes, options, message):
    with pytest.raises(js.DataError, match=message):
        analysis(design.assign(**changes), **options)


def test_invalid_models_are_named(design):
    with pytest.raises(js.DataError, match="'site' is constant"):
        fit_cox(design, "x + site", strata="site")
    with pytest.raises(js.ConvergenceError, match="no finite"):
        fit_cox(design.assign(event="event * site"), "x + site")
    with pytest.raises(js.SurveyError, match="predictors alone"):
        fit_cox(design, "time ~ x")
    with pytest.raises(js.DataError, match="two groups"):
        compare_survival(design.subset("arm == 'a'"), by="arm")
    with pytest.raises(js.DataError, match="never at risk together"):
        compare_survival(design, by="arm", strata="arm")
    with pytest.raises(js.SurveyError, match="`at`"):
        estimate_survival(design, at=[-1])
