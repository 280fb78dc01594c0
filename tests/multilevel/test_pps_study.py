import pytest
from scipy.special import chdtrc

import jaxsurvey as js

pytestmark = pytest.mark.slow


def test_only_a_wrong_size_model_undercovers(tmp_path):
    summary = js.studies.load("pps_clusters", replicates=40).run(out=tmp_path).summary()
    assert summary.failed.max() <= 2
    is_wrong = summary.estimator.isin(summary.sizes) & (
        summary.estimator != summary.sizes
    )
    assert summary.coverage[is_wrong].min() < 0.8
    overall = (
        summary[~is_wrong].groupby("estimator")[["relative_rmse", "coverage"]].mean()
    )
    assert (overall.relative_rmse[["bootstrap", "dirichlet_process"]] < 1).all()
    assert (overall.coverage > 0.88).all()
    assert "size model matter" in (tmp_path / "report.html").read_text("utf-8")


def test_simulation_based_calibration(tmp_path):
    job = js.studies.load(
        "pps_clusters", replicates=200, calibrate=True, families=["random_slope"]
    )
    results = job.run(out=tmp_path)
    summary, shares = (
        results.summary(),
        results.details().filter(regex=r"rank_\d+_mean"),
    )
    statistics = (200 - summary.failed) * 10 * ((shares - 0.1) ** 2).sum(axis=1)
    assert chdtrc(9, statistics).min() > 0.01 / len(summary)
    assert summary.failed.max() <= 10
    assert summary.coverage.mean() == pytest.approx(0.95, abs=0.02)
    assert "ranks uniform" in (tmp_path / "report.html").read_text("utf-8")
