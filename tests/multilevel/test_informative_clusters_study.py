import jax
import numpy as np
import pytest

import jaxsurvey as js
from jaxsurvey.studies.informative_clusters.estimators import (
    ESTIMATORS,
    fit_estimators,
    tabulate_fit,
)
from jaxsurvey.studies.informative_clusters.samples import PLANS, draw_sample

pytestmark = pytest.mark.slow
# From an independent simulation of 300 replicates: the biases of the intercept and of
# the two variances, each with about 10 and 30 units a cluster.
BIASES = {
    "unweighted": [0.399, 0.399, -0.009, -0.005, -0.157, -0.160],
    "pseudo_unscaled": [0.058, 0.018, 0.135, 0.033, -0.121, -0.035],
    "pseudo_size": [0.059, 0.018, 0.038, 0.009, -0.044, -0.013],
    "pseudo_effective": [0.062, 0.018, 0.012, -0.002, -0.027, -0.003],
    "h_stated": [0.060, 0.018, 0.145, 0.042, -0.129, -0.044],
}


def test_informative_sampling(tmp_path):
    summary = js.studies.load("informative_clusters").run(out=tmp_path).summary()
    assert not summary.failed.any()
    summary = summary.set_index(["estimator", "target", "design"]).sort_index()
    for name, biases in BIASES.items():
        targets = ["intercept", "cluster_variance", "unit_variance"]
        rows = summary.loc[name].loc[targets, ["units_10", "units_30"], :]
        error = rows.bias_mcse * np.sqrt(1 + 1000 / 300)
        assert (np.abs(rows.bias - biases) < 4 * error + 0.0005).all(), name

    clusters = summary.xs("clusters", level="design")
    assert clusters.coverage["pseudo_size"].between(0.93, 0.97).all()
    assert abs(clusters.bias["h_weighted", "intercept"]) < 0.01
    assert clusters.bias["h_stated", "intercept"] > 0.15
    assert "Share monotone" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.usefixtures("x64")
def test_study_estimators_equal_the_array_functions():
    key, arrays = jax.random.key(1), js.multilevel.arrays
    sample = jax.jit(draw_sample)(key, PLANS["clusters"][0]._replace(unit_tilt=0.5))
    actual = dict(zip(ESTIMATORS, jax.jit(fit_estimators)(sample), strict=True))
    data = sample.convert_to_rows()
    expected = {
        "pseudo_effective": arrays.pseudo(arrays.scaled(data, "effective")),
        "h_weighted": arrays.h_likelihood(arrays.scaled(data), reml=False),
        "h_stated": arrays.h_likelihood(data, form="stated", reml=False),
        "em_corrected": arrays.em(data, np.array([True, False]), correction=True),
    }
    for name, fit in expected.items():
        np.testing.assert_allclose(actual[name], tabulate_fit(fit), 1e-6, err_msg=name)
