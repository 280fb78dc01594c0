"""Nonresponse, empirical likelihood and diagnostics."""

import io

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import jaxsurvey as js

ADJUSTMENTS = {
    "propensity": lambda d: d.adjust_nonresponse("answered", formula="group"),
    "cells": lambda d: d.adjust_nonresponse("answered", cells="group"),
    "one stage": lambda d: d.single_stage_weighting(
        "answered", {}, soft={"group": None}, strength=1e6
    ),
}


def samples(fraction, count):
    """Samples of 250, half of whom respond, and the population's mean."""
    random, units = np.random.default_rng(11), int(250 / fraction)
    group = np.arange(units) % 2
    frame = pd.DataFrame({"group": group.astype(str)})
    frame["y"] = 2 * group + random.normal(size=units)
    for _ in range(count):
        rows = frame.assign(answered=random.random(units) < 0.35 + 0.3 * group)
        rows = rows.sample(250, random_state=random)
        yield js.Design(rows, population=units), frame.y.mean()


@pytest.mark.parametrize("fraction", [0.5, 1])
@pytest.mark.slow
def test_intervals_cover_when_half_respond(fraction):
    errors, covered, count = [], 0, 1000
    for d, truth in samples(fraction, count):
        mean = js.mean(ADJUSTMENTS["propensity"](d), "y")
        lower, upper = mean.confint().iloc[0]
        errors.append(mean.estimate.item() - truth)
        covered += lower < truth < upper
    assert covered / count == approx(0.95, abs=3 * np.sqrt(0.95 * 0.05 / count))
    assert abs(np.mean(errors)) < 3 * np.std(errors) / np.sqrt(count)


@pytest.mark.parametrize("name", ["cells", "one stage"])
def test_a_saturated_response_model_is_an_adjustment_by_cells(name):
    ((d, _),) = samples(0.5, 1)
    expected = js.mean(ADJUSTMENTS["propensity"](d), "y").to_frame().to_numpy()
    assert js.mean(ADJUSTMENTS[name](d), "y").to_frame().to_numpy() == approx(expected)


def test_replicates_vary_response_in_a_census():
    ((d, _),) = samples(1, 1)
    adjust = ADJUSTMENTS["cells"]
    exact = js.mean(adjust(d), "y").se.item()
    for made in (
        adjust(d).with_replicates("jackknife"),
        adjust(d.with_replicates("jackknife")),
    ):
        # Leaving out one of a cell's 45 or more respondents inflates by 1 / 44.
        assert exact < js.mean(made, "y").se.item() < exact * (1 + 1 / 44)


def test_groups_that_never_respond_are_refused(people):
    silent = js.Design(people.assign(answered=people.answered & (people.age != "old")))
    with pytest.raises(js.DataError, match="no respondents where age is 'old'"):
        silent.adjust_nonresponse("answered", cells="age")
    with pytest.raises(js.ConvergenceError, match="never respond"):
        silent.adjust_nonresponse("answered", formula="age")


def test_empirical_likelihood_follows_a_skewed_outcome(people):
    d = js.Design(people.assign(y=np.exp(people.y / 2)), weights="w", strata="h")
    profile = js.empirical_likelihood(d, "y", means={"x": 0.0})
    assert profile.p @ people.x == approx(0, abs=1e-9)
    (lower, upper), centre = profile.confint().iloc[0], profile.estimate.item()
    assert upper - centre > centre - lower
    assert upper - lower == approx(2 * 1.96 * profile.se.item(), rel=0.05)

    few = js.Design(people, weights="w", strata="h", clusters="psu")
    on_8_df = js.empirical_likelihood(few, "y", means={"x": 0.0})
    assert np.ptp(on_8_df.confint().to_numpy()) == approx(
        2 * 2.306 * on_8_df.se.item(), rel=0.03
    )

    posterior = js.empirical_likelihood(d, "y", means={"x": 0.0}, method="bayes")
    assert posterior.confint().iloc[0].tolist() == approx(
        [lower, upper], abs=0.4 * profile.se.item()
    )
    with pytest.raises(js.ConvergenceError, match="convex hull"):
        js.empirical_likelihood(d, "y", means={"x": 9.0})


def test_diagnostics_show_each_step(weighted, people):
    found = weighted.diagnose()
    table = found.to_frame()
    assert table.rows.tolist() == [240, *[people.answered.sum()] * 2]
    assert table["sum"].iloc[[0, 2]].tolist() == approx([people.w.sum(), 2400])
    women = found.gaps.xs("f", level="level").iloc[0]
    assert (women.target, women.reached) == approx((1248, 1248))
    assert abs(women.before - 1248) > 1
    found.plot().savefig(io.BytesIO())


def test_cells_are_compared_with_the_finest(survey, people):
    found = js.nonresponse_cells(
        survey, "y", responded="answered", formula="x", cells=[1, 2, 5]
    )
    seen, table = people[people.answered], found.to_frame()
    assert table.estimate[1] == approx(np.average(seen.y, weights=seen.w))
    low = people.x <= js.quantile(survey, "x").estimate.item()
    halves = js.Design(people.assign(low=low), weights="w")
    expected = js.mean(halves.adjust_nonresponse("answered", cells="low"), "y")
    assert table.estimate[2] == approx(expected.estimate.item())
    assert table.difference[1] > 2 * table.difference_se[1] > 0
    assert found.cells.groupby("cells").rows.sum().tolist() == [240] * 3
    found.plot().savefig(io.BytesIO())
