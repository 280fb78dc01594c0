import json

import numpy as np
import pytest

import jaxsurvey as js

FRAMES = {
    "hospital": ("x", "y"),
    "smho98": ("BEDS", "EXPTOTAL"),
    "belgianmunicipalities": ("Tot04", "TaxableIncome"),
}


def assert_agrees(summary, reference, scenarios):
    """`scenarios` maps the reference's names to ours."""
    ours = summary[summary.estimator == "greg"].set_index(["scenario", "n"])
    rows = json.loads((reference / "calibration_study.json").read_text())["rows"]
    rows = [row for row in rows if row["scenario"] in scenarios]
    assert len(rows) >= 2 * len(scenarios)
    for row in rows:
        found = ours.loc[scenarios[row["scenario"]], row["n"]]
        error = np.hypot(found.coverage_mcse, row["mcse"])
        assert abs(found.coverage - row["coverage"]) <= 4 * error, row
        gap = 100 * found.bias / found.truth - row["rel_bias_pct"]
        error = 100 * np.sqrt(2) * found.bias_mcse / found.truth
        assert abs(gap) <= 4 * error + 0.005, row  # it is given to two decimals


def test_the_built_in_study_agrees_with_the_reference(reference, tmp_path):
    summary = js.studies.load("calibration_coverage").run(out=tmp_path).summary()
    assert not summary.failed.any()
    assert_agrees(summary, reference, {name: name for name in summary.scenario})
    assert "Truth above" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize("name", FRAMES)
@pytest.mark.slow
def test_real_frames_agree_with_the_reference(name, reference, tmp_path):
    (x, y), path = FRAMES[name], reference / "data" / f"{name}.csv"
    (tmp_path / "study.toml").write_text(
        'study = "calibration"\nreplicates = 10000\nn = [25, 100]\n[frame]\n'
        f"path = '{path}'\nauxiliaries = '{x}'\noutcomes = '{y}'\n"
    )
    summary = js.studies.load(tmp_path / "study.toml").run().summary()
    assert_agrees(summary, reference, {name: "simple_random"})
