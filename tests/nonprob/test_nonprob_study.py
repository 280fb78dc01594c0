import json

import numpy as np
import pytest

import jaxsurvey as js

pytestmark = pytest.mark.slow
METHODS = {
    "clw": "pseudo",
    "two_step": "stacked",
    "one_step": "stacked_one_step",
    "ilr": "ilr",
}
TARGETS = {"theta0": "intercept", "theta1": "slope", "mean": "mean"}


def test_the_study_agrees_with_the_reference(reference, tmp_path):
    results = js.studies.load("nonprobability", replicates=1000).run(out=tmp_path)
    labels = ["reference", "fraction", "overlap", "estimator", "target"]
    summary = results.summary().set_index(labels).sort_index()
    rows = results.replicates()
    medians = (
        (rows.estimate - rows.truth).abs().groupby([rows[c] for c in labels]).median()
    )
    for row in json.loads((reference / "nonprob_study.json").read_text())["rows"]:
        design = "known", row["fraction"], row["overlap"], METHODS[row["method"]]
        for reference_name, target in TARGETS.items():
            actual = summary.loc[*design, target]
            if design[1:] == (0.01, "low", "pseudo"):  # its errors are heavy-tailed
                expected = row["median_abs_error"][reference_name]
                assert medians[*design, target] == pytest.approx(expected, rel=0.25)
                continue
            error = np.hypot(actual.rmse_mcse, row["rmse_mc_se"][reference_name])
            assert abs(actual.rmse - row["rmse"][reference_name]) < 4 * error, (
                row,
                target,
            )
            assert actual.failed <= 2

    means = summary.xs((0.1, "high", "mean"), level=[1, 2, 4]).drop("stacked", level=1)
    assert means.coverage.between(0.91, 0.97).all()
    wrong = summary.loc["wrong_model", 0.1, "top_fifth"].xs("mean", level="target")
    assert wrong.bias[["ilr", "stacked_one_step"]].abs().max() < 0.01
    assert "ILR is best" in (tmp_path / "report.html").read_text("utf-8")


def test_nuts_runs_in_every_replicate():
    options = {"fractions": 0.01, "overlaps": "high", "variants": []}
    job = js.studies.load("nonprobability", replicates=50, bayes=True, **options)
    actual = job.run().summary().query("estimator == 'bayes'")
    assert not actual.failed.any()
    assert actual.relative_rmse.tolist() == pytest.approx([1, 1, 1], abs=0.1)
