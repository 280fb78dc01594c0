"""Every small area result survives pickle and deepcopy with identical figures."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest

import jaxsurvey as js

FARMS, COUNTIES = js.examples.counties()


def fit_direct(**options):
    direct = js.mean(js.Design(FARMS, weights="weight"), "harvest", by="county")
    direct = pickle.loads(pickle.dumps(direct))
    return js.smallarea.fay_herriot("y ~ acres", COUNTIES, direct=direct, **options)


FITS = {
    "area": fit_direct,
    "link": lambda: fit_direct(scale="log", method="bayes"),
    "spline": lambda: js.smallarea.nested_error(
        "harvest ~ 1", FARMS, area="county", population=FARMS, spline="acres", knots=4
    ),
    "function": lambda: js.smallarea.predict_indicators(
        "harvest ~ acres",
        FARMS[::2],
        population=FARMS,
        area="county",
        indicator=lambda incomes: np.median(incomes),
        replicates=2,
        draws=4,
    ),
}


def copy_twice(result):
    return pickle.loads(pickle.dumps(result)), copy.deepcopy(result)


@pytest.mark.parametrize("name", FITS)
def test_a_fit_survives(name):
    fit = FITS[name]()
    for restored in copy_twice(fit):
        assert str(restored) == str(fit)
        pd.testing.assert_frame_equal(restored.areas, fit.areas, check_exact=True)
        pd.testing.assert_frame_equal(restored.cov, fit.cov, check_exact=True)
        if name != "function":
            assert restored.components.confint().equals(fit.components.confint())


def test_a_restored_fit_runs_its_checks():
    fit = fit_direct()
    expected = fit.cell_frequency_test(replicates=9)
    for restored in copy_twice(fit):
        for test in copy_twice(restored.cell_frequency_test(replicates=9)):
            assert (test.statistic, *test.null) == (expected.statistic, *expected.null)
        assert restored.benchmark(7e6, "farms").equals(fit.benchmark(7e6, "farms"))
