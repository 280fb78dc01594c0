import numpy as np
import pytest

import jaxsurvey as js
from jaxsurvey.studies.two_phase.report import compute_efficiencies

pytestmark = pytest.mark.slow
SINGLE_DESIGN = {"effects": 0.5, "sampling": "tails", "faults": []}
# From an independent simulation of 300 cohorts of 1,000: the slope's bias and SD.
SLOPES = {
    "complete": (0.411, 0.086),
    "weighted_known": (0.015, 0.097),
    "weighted": (0.012, 0.091),
    "conditional_known": (0.006, 0.070),
    "conditional": (0.006, 0.066),
    "estimated": (0.007, 0.074),
    "profile_counts": (0.006, 0.065),
    "profile": (0.006, 0.063),
}


def test_small_cohorts_agree_with_an_independent_simulation():
    summary = js.studies.load("two_phase", size=1000, **SINGLE_DESIGN).run().summary()
    summary = (
        summary[summary.target == "slope"].set_index("estimator").loc[list(SLOPES)]
    )
    bias, deviation = np.transpose(list(SLOPES.values()))
    relative_error = np.sqrt(1 / 300 + 1 / 1000)
    assert (np.abs(summary.bias - bias) < 4 * relative_error * deviation).all()
    ratio = np.sqrt(summary.rmse**2 - summary.bias**2) / deviation
    assert (np.abs(ratio - 1) < 4 * relative_error / np.sqrt(2)).all()
    assert summary.failed.max() <= 5


def test_large_cohorts_cover_and_reach_the_asymptotic_efficiency(tmp_path):
    # With these replicates, an efficiency has a Monte Carlo error of 2% or less.
    job = js.studies.load("two_phase", replicates=6000, **SINGLE_DESIGN)
    summary = compute_efficiencies(job.run(out=tmp_path))
    assert summary.coverage.between(0.93, 0.97).all()
    assert (summary.simulated / summary.asymptotic).between(0.9, 1.1).all()
