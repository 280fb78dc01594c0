import json

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxsurvey as js
from jaxsurvey.simulation.execution.chunk_columns import derive_keys
from jaxsurvey.studies.allocation import populations, reference_results, replicates
from jaxsurvey.studies.allocation.report import compute_rmse_increase
from jaxsurvey.studies.allocation.strategy_evaluation import (
    evaluate_strategies,
    write_recommendations,
)


def write_frame_config(directory, table, pilot=30, n=90, **frame):
    table.to_csv(directory / "frame.csv", index=False)
    keys = "".join(f"{key} = {json.dumps(value)}\n" for key, value in frame.items())
    config = (
        f'study = "allocation"\npilot = {pilot}\nn = {n}\n[frame]\npath = "frame.csv"\n'
    )
    (directory / "study.toml").write_text(config + keys)
    return lambda **overrides: js.studies.load(directory / "study.toml", **overrides)


def test_the_built_in_study_reproduces_the_slides(tmp_path):
    summary = js.studies.load("bayesian_allocation").run(out=tmp_path).summary()
    assert len(summary) == 540
    assert (summary.replicates == 1000).all()
    assert not summary.failed.any()
    for strategy, expected in reference_results.RMSE_INCREASE.items():
        assert np.abs(compute_rmse_increase(summary, strategy) - expected).mean() < 9
    main = summary[summary.estimator.isin(reference_results.ALLOCATIONS_25)]
    assert main.coverage.mean() == pytest.approx(0.95, abs=0.005)
    assert main.coverage.min() >= 0.91
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "| 175" in page
    assert "Size class 5" in page


def test_the_populations_have_the_stated_slopes_and_correlations():
    group = populations.generate_populations(seed=1)[2]
    y = group.y[:, group.scenarios.index({"size_measure": 3, "b": 1.0, "scenario": 6})]
    for h in range(5):
        xs, ys = group.frame.x[group.frame.stratum == h], y[group.frame.stratum == h]
        assert np.corrcoef(xs, ys)[0, 1] == pytest.approx(0.5 + 0.1 * h, abs=0.05)
        assert ys.sum() / xs.sum() == pytest.approx(1.4 - 0.2 * h, abs=0.03)


REAL_FRAMES = {
    "hospital": {
        "pilot": 30,
        "n": 60,
        "size": "x",
        "outcomes": "y",
        "cuts": [150, 350],
    },
    "belgium": {
        "pilot": 72,
        "n": 180,
        "size": "Tot03",
        "outcomes": "TaxableIncome",
        "strata": "Province",
        "b": 1.5,
    },
    "swiss_full_stratum": {
        "pilot": 75,
        "n": 500,
        "size": "POPTOT",
        "outcomes": "Airbat",
        "cuts": [500, 1500, 5000, 20000],
    },
}


@pytest.mark.parametrize("name", REAL_FRAMES)
def test_real_frames_agree_with_the_reference(name, reference, tmp_path):
    case = next(
        c
        for c in json.loads((reference / "allocation.json").read_text())
        if c["id"] == name
    )
    job = write_frame_config(
        tmp_path, pd.read_csv(reference / case["data"]), **REAL_FRAMES[name]
    )
    results, values = job(replicates=100_000).run(), case["values"]
    summary, details = (
        table.set_index("estimator").loc[values["strategies"]]
        for table in (results.summary(), results.details())
    )
    assert results.manifest["facts"]["frames"][0]["counts"] == values["stratum_sizes"]
    np.testing.assert_allclose(summary.rmse, values["rmse"], rtol=case["rtol"])
    np.testing.assert_allclose(summary.coverage, values["coverage"], rtol=case["rtol"])
    sizes = details.filter(like="_mean")  # the reference has one decimal
    np.testing.assert_allclose(
        sizes, values["mean_allocation"], rtol=case["rtol"], atol=0.05
    )
    text = " ".join(write_recommendations(results.summary()))
    assert (
        ("no strategy is adequate" in text)
        == ("take_all_above" in text)
        == (name == "belgium")
    )


def test_the_fast_path_gives_what_a_library_user_gets(firms, tmp_path):
    firms = firms.assign(far=firms.sales**2 + 1e9).sort_values("region", kind="stable")
    job = write_frame_config(
        tmp_path, firms, size="staff", outcomes=["sales", "far"], strata="region", b=1.5
    )
    rows = job(replicates=5, seed=3).run().replicates().query("replicate == 4")
    counts = firms.groupby("region").size().to_numpy()
    estimators = {"ht": "horvitz_thompson", "prediction": "prediction"}
    with jax.enable_x64(True):
        pilot_key, main_key = jax.random.split(derive_keys(3, 0, np.array([4]))[0])
        pilot = firms.iloc[
            np.asarray(js.sampling.stratified(pilot_key, counts, [10] * 3).units)
        ]
        for row in rows.itertuples():
            options = {
                "size": "staff",
                "outcome": row.outcome,
                "strata": "region",
                "b": 1.5,
            }
            method = replicates.STRATEGIES[row.estimator].method
            sizes = js.allocation.allocate(
                firms, pilot, **options, n=90, method=method
            ).sizes
            assert sizes.tolist() == [
                row.allocation_1,
                row.allocation_2,
                row.allocation_3,
            ]
            units = np.asarray(
                js.sampling.stratified(main_key, counts, sizes.to_numpy()).units
            )
            estimator = estimators.get(row.estimator.split("_")[1], "ratio")
            mean = js.allocation.estimate(
                firms, firms.iloc[units], **options, method=estimator
            )
            assert row.estimate == pytest.approx(mean.estimate.item(), rel=1e-12)
            assert row.se == pytest.approx(mean.se.item(), rel=1e-8)


def test_degenerate_strata_work_for_any_chunks_and_workers(firms, tmp_path):
    firms.loc[:2, "region"] = ["One", "Two", "Two"]
    firms = firms.assign(
        sales=firms.sales.where(firms.region != "NA", 5.0),
        exact=0.1 * firms.staff,
        zero=0.0,
        offset=firms.sales + 200,
    )
    outcomes = ["sales", "exact", "zero", "offset"]
    job = write_frame_config(
        tmp_path,
        firms,
        pilot=48,
        n=150,
        size="staff",
        outcomes=outcomes,
        strata="region",
        take_all_above=70,
        b=2,
    )(replicates=600)
    expected = job.run(workers=1, out=tmp_path / "out")
    other = job.run(workers=3, chunk_size=7)
    pd.testing.assert_frame_equal(
        expected.replicates(), other.replicates(), rtol=1e-10, atol=1e-12
    )
    columns = ["bias", "rmse", "coverage", "width"]
    np.testing.assert_allclose(
        expected.summary()[columns], other.summary()[columns], rtol=1e-10, atol=1e-12
    )

    evaluated = evaluate_strategies(expected.summary()).set_index(
        ["outcome", "estimator"]
    )
    assert not evaluated.failed.any()
    assert evaluated.adequate["zero"].all()
    assert evaluated.adequate["exact"].drop("neyman_ht").all()
    assert evaluated.biased["offset", "bayes_prediction"]
    assert not evaluated.biased["offset", "bayes_ratio"]
    assert "Biased: bayes_prediction" in (tmp_path / "out" / "report.html").read_text(
        "utf-8"
    )


def test_b_is_estimated_for_each_outcome(firms, tmp_path):
    noise = np.random.default_rng(0).normal(size=len(firms))
    table = firms.assign(wide=firms.staff * (3 + noise))
    job = write_frame_config(
        tmp_path,
        table,
        size="staff",
        outcomes=["sales", "wide"],
        strata=2,
        b="estimate",
    )
    np.testing.assert_allclose(job().study.facts["frames"][0]["b"], [1, 2], atol=0.3)


def test_the_report_recommends_the_best_strategy_without_faults():
    summary = pd.DataFrame(
        {
            "estimator": ["biased", "short", "good", "wide"],
            "bias": [0.3, 0, 0.1, 0],
            "rmse": [1.0, 1.1, 1.2, 1.3],
            "coverage": [0.94, 0.91, 0.95, 0.96],
        }
    ).assign(outcome="y", truth=10.0, failed=0, replicates=1000, coverage_mcse=0.007)
    assert write_recommendations(summary)[0] == (
        "y: we recommend good, with RMSE 1.2 and coverage 95.0%. "
        "Biased: biased (bias 30% of RMSE). Under-covering: short (91.0%)."
    )


def test_the_cited_strategies_join_on_request(firms, tmp_path):
    load = write_frame_config(tmp_path, firms, size="staff", outcomes="sales", strata=3)
    extra = ["pps_greg", "draper_guttman", "rao_ghangurde"]
    config = tmp_path / "study.toml"
    config.write_text(f"extra_strategies = {extra}\n{config.read_text()}")
    results = load(replicates=2000).run(out=tmp_path / "results")
    summary = results.summary().set_index("estimator")
    result = summary.loc[extra]
    assert not result.failed.any()
    assert (result.bias.abs() < 4 * result.bias_mcse).all()
    assert result.coverage.between(0.92, 0.97).all()
    # The first uses the sizes, as the prediction does; the others do not.
    like = summary.rmse[["bayes_prediction", "neyman_ht", "neyman_ht"]]
    assert result.rmse.tolist() == pytest.approx(like.tolist(), rel=0.1)


def test_violations_change_what_they_name():
    names = ["intercept", "curvature", "skewed_errors", "outliers", "wrong_b"]
    group = populations.generate_populations(1, names)[1]
    rows = group.frame.stratum == 0
    x = group.frame.x[rows]
    y = {
        s["violation"]: y[rows]
        for s, y in zip(group.scenarios, group.y.T, strict=True)
        if s["b"] == 0
    }
    assert np.polyfit(x, y["none"], 1)[1] / x.mean() == pytest.approx(0, abs=0.06)
    assert np.polyfit(x, y["intercept"], 1)[1] / x.mean() == pytest.approx(
        0.5, abs=0.06
    )
    assert np.polyfit(x, y["curvature"], 2)[0] * x.mean() > 0.3
    assert (
        stats.skew(y["skewed_errors"] - x) > 3 > 0.15 > abs(stats.skew(y["none"] - x))
    )
    assert stats.kurtosis(y["outliers"] - x) > 20
    exponent = np.polyfit(np.log(x), np.log((y["wrong_b"] - x) ** 2), 1)[0]
    assert exponent == pytest.approx(1, abs=0.2)


@pytest.mark.slow
def test_the_report_says_which_strategy_is_safe_where(tmp_path):
    job = js.studies.load("bayesian_allocation", violations=["intercept", "outliers"])
    rows = evaluate_strategies(job.run(out=tmp_path).summary())
    biased = rows.groupby(["violation", "estimator"]).biased.mean()
    assert biased["intercept", "bayes_prediction"] >= 0.4
    assert biased["intercept", "neyman_ht"] == biased["none", "bayes_ratio"] == 0
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "Which strategy is safe where?" in page
    assert "Without a violation, these are always safe" in page
