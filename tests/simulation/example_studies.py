"""Small studies that the tests of the engine share."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import pandas as pd

from jaxsurvey.simulation import Study, grid


def generate_normal(key, scenario):
    return scenario["mu"] + jax.random.normal(key, (scenario["n"],))


STUDY = Study(
    scenarios=grid(n=[10, 30], mu=[0.0, 5.0]),
    generate=generate_normal,
    estimators={
        "mean": lambda y: (y.mean(), y.std(ddof=1) / jnp.sqrt(y.size)),
        "half": lambda y: y[: y.size // 2].mean(),
    },
    truth="mu",
    traced=["mu"],
)
ONE = replace(STUDY, scenarios=[{"n": 30, "mu": 0.0}])
TWO = replace(STUDY, scenarios=grid(n=[10], mu=[0.0, 5.0]))


def assert_same(results, expected):
    for table in ("summary", "replicates")[: 1 + results.manifest["stored"]]:
        pd.testing.assert_frame_equal(
            getattr(results, table)(),
            getattr(expected, table)(),
            rtol=1e-10,
            atol=1e-13,
        )


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
