"""Every benchmarked estimator on its smallest table, in both execution tiers."""

import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

from jaxsurvey.core.execution import tiers, use_tier

sys.path.append(str(Path(__file__).parents[1] / "bench"))
from tasks import FAMILIES, tasks_of

TASKS = {
    task.name: task
    for family in FAMILIES
    for task in tasks_of(family)
    if "pandas" in task.ours and task.sizes[0] <= 10_000 and not task.is_sampler
}


def run_task(name, tier):
    task, side = TASKS[name], TASKS[name].ours["pandas"]
    inputs = side.prepare(task.data(task.sizes[0]))
    with use_tier(tier), warnings.catch_warnings(action="ignore"):
        return np.array(side.run(inputs), float)


@pytest.mark.parametrize("name", TASKS)
def test_a_first_call_compiles_nothing(name, compilations):
    tiers.clear_programs()
    assert np.isfinite(run_task(name, "auto")).all()
    assert compilations == []


@pytest.mark.compiled
@pytest.mark.parametrize("name", TASKS)
def test_the_tiers_agree(name):
    np.testing.assert_allclose(
        run_task(name, "numpy"), run_task(name, "xla"), rtol=1e-8
    )
