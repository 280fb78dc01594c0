import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import jaxsurvey as js
from jaxsurvey.cli import main, process

REFERENCE = Path(__file__).parents[2] / "shared" / "reference"


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def reference():
    """The folder of public data and outside values, which lies beside the project."""
    if not REFERENCE.is_dir():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("the reference cases are not in ../shared/reference")
    return REFERENCE


@pytest.fixture(scope="session")
def cache_home(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def command(tmp_path, cache_home):
    """Run `jaxsurvey` as a process of its own, in the test's folder."""

    def run(*args):
        return subprocess.run(
            [sys.executable, "-m", "jaxsurvey", *map(str, args)],
            cwd=tmp_path,
            env=os.environ | {"XDG_CACHE_HOME": str(cache_home)},
            capture_output=True,
            text=True,
        )

    return run


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Run the command line in this process; give its exit code, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(process, "prepare", lambda: None)

    def run(*args):
        with pytest.raises(SystemExit) as stopped:
            main([str(arg) for arg in args])
        return stopped.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def firms():
    """An invented frame whose `sales` follow the model with b = 1."""
    random, units = np.random.default_rng(7), 600
    staff = np.round(random.lognormal(3, 0.6, units), 1)
    return pd.DataFrame(
        {
            "id": [f"{i:04}" for i in range(units)],
            "region": random.choice(["East", "NA", "Zürich"], units, p=[0.5, 0.3, 0.2]),
            "staff": staff,
            "sales": np.round(
                3 * staff + 2 * np.sqrt(staff) * random.normal(size=units), 2
            ),
        }
    )


@pytest.fixture
def pilot(firms):
    return firms.groupby("region").head(25)


@pytest.fixture
def compilations():
    """A list that gains the function's name with each compilation."""
    seen = []

    def listen(event, _seconds, fun_name=None, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(scope="session")
def people():
    """An invented sample: 8 strata, each with 2 of 10 clusters, of 15 rows each."""
    random, rows = np.random.default_rng(3), 240
    psu, x = np.arange(rows) // 15, random.normal(size=rows)
    return pd.DataFrame(
        {
            "h": psu // 2,
            "psu": psu,
            "w": random.uniform(5, 15, rows),
            "x": x,
            "sex": random.choice(["f", "m"], rows),
            "age": random.choice(["young", "middle", "old"], rows),
            "y": 2 + x + random.normal(size=16)[psu] / 2 + random.normal(size=rows),
            "answered": random.logistic(size=rows) < 1 + x / 2,
        }
    )


@pytest.fixture(scope="session")
def survey(people):
    return js.Design(people, weights="w", strata="h", clusters="psu")


@pytest.fixture(scope="session")
def weighted(survey):
    """The same after two weighting steps."""
    margins = {
        "sex": {"f": 0.52, "m": 0.48},
        "age": {"young": 0.3, "middle": 0.4, "old": 0.3},
    }
    adjusted = survey.adjust_nonresponse("answered", formula="x")
    return adjusted.calibrate(margins, size=2400, method="raking")
