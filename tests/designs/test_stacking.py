"""Each stacked sample keeps its own estimates, and the samples are independent."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsurvey as js


@pytest.fixture(scope="module")
def designs(people):
    options = {"weights": "w", "df": "design"}
    two_stage = js.Design(
        people, strata="h", clusters="psu", population=[4, 40], **options
    )
    controls = {"sex": {"f": 700, "m": 600}, "x": 100}
    return {
        "rows": js.Design(people[:90], strata="age", **options).subset("x > -1"),
        "poisson": js.Design(people[100:], selection="poisson", **options).calibrate(
            controls, method="raking"
        ),
        "two_stage": two_stage.adjust_nonresponse("answered", formula="x").trim(18),
    }


def test_samples_keep_their_estimates_and_are_uncorrelated(designs):
    stacked = js.stack_designs(**designs)
    totals = js.total(stacked, "y", by="sample")
    for name, design in designs.items():
        assert_allclose(totals.to_frame().loc[[name]], js.total(design, "y").to_frame())
    assert_allclose(totals.cov / np.outer(totals.se, totals.se), np.eye(3), atol=1e-12)
    restored = js.total(pickle.loads(pickle.dumps(stacked)), "y", by="sample")
    assert_allclose(restored.se, totals.se, rtol=1e-12)


def test_replicates_redo_each_sample_s_weighting(designs):
    pair = {name: designs[name] for name in ("rows", "poisson")}
    totals = js.total(
        js.stack_designs(**pair).with_replicates("jackknife"), "y", by="sample"
    )
    expected = [
        js.total(d.with_replicates("jackknife"), "y").se.item() for d in pair.values()
    ]
    assert_allclose(totals.se, expected, rtol=1e-3)


def test_designs_that_cannot_be_stacked_are_named(people, survey):
    cases = {
        "two or more": {},
        "'second' already has a column 'sample'": {"second": survey.assign(sample=1)},
        "'second' has replicate weights": {"second": survey.with_replicates("fay")},
        "'sex' is numeric in 'second'": {"second": survey.assign(sex=1)},
        "same `df`": {"second": js.Design(people, df=5)},
    }
    for message, others in cases.items():
        with pytest.raises(js.SurveyError, match=message):
            js.stack_designs(first=survey, **others)
