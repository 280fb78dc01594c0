"""Samples from a frame: inclusion frequencies, variances and refusals."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest

import jaxsurvey as js
from jaxsurvey.sampling import SamplingDesign, sampling_design

SCHEMES = {
    "rows": {"sizes": 30},
    "rows by stratum": {"strata": "h", "sizes": {"a": 20, "b": 9}, "take_all": "x > 9"},
    "rows by PPS": {"strata": "h", "sizes": 25, "size_measure": "x"},
    "Poisson rows": {"sizes": 40, "size_measure": "x", "selection": "poisson"},
    "whole clusters": {"strata": "h", "clusters": "district", "sizes": 4},
    "three stages": {
        "strata": "h",
        "clusters": ["district", "school"],
        "sizes": [5, 2, 2],
    },
    "clusters by PPS": {
        "strata": "h",
        "clusters": "district",
        "sizes": [8, 3],
        "size_measure": "x",
    },
    "Poisson clusters": {
        "clusters": "district",
        "sizes": [15, 3],
        "selection": "poisson",
    },
}


@pytest.fixture(scope="module")
def population():
    rng = np.random.default_rng(0)
    district = rng.permutation(np.repeat(np.arange(30), rng.integers(1, 25, 30)))
    row_count = len(district)
    frame = {
        "h": np.where(district < 18, "a", "b"),
        "district": district % 18,  # labels repeat across strata
        "school": rng.integers(4, size=row_count),
        "x": rng.lognormal(0, 1, row_count),
        "y": rng.normal(size=30)[district] + rng.normal(size=row_count),
    }
    return pd.DataFrame(frame)


@pytest.mark.parametrize("name", SCHEMES)
def test_weights_are_inverse_inclusion_frequencies(population, name, x64):
    sampler, replicate_count = SamplingDesign(population, **SCHEMES[name]), 20_000
    draws = jax.vmap(sampling_design._draw, (0, None, None))(
        jax.random.split(jax.random.key(0), replicate_count),
        sampler._frame,
        np.ones(len(population)),
    )
    rows = np.asarray(draws.rows)[draws.stages[-1].probability > 0]
    frequency = np.bincount(rows, minlength=len(population)) / replicate_count
    assert frequency.all()
    for seed in range(5):
        weights = sampler.draw_sample(seed).weights
        assert weights.index.is_unique
        probability = 1 / weights.to_numpy()
        error = np.sqrt(probability * np.abs(1 - probability) / replicate_count)
        assert (
            np.abs(frequency[weights.index] - probability) <= 4.5 * error + 1e-12
        ).all()


def test_the_design_is_the_one_that_a_user_would_declare(population):
    groups = ["h", "district", "school"]
    frame = population.assign(
        districts=population.groupby("h").district.transform("nunique"),
        schools=population.groupby(groups[:2]).school.transform("nunique"),
        pupils=population.groupby(groups).y.transform("size"),
    )
    drawn = SamplingDesign(frame, **SCHEMES["three stages"]).draw_sample(3)
    declared = js.Design(
        drawn.table.frame,
        strata="h",
        clusters=groups[1:],
        population=["districts", "schools", "pupils"],
    )
    for estimator in (js.mean, js.total):
        actual, expected = (
            estimator(d, "y", by="h").to_frame() for d in (drawn, declared)
        )
        pd.testing.assert_frame_equal(actual, expected, rtol=1e-10)


def test_one_row_a_cluster_gives_the_variance_of_sampling_with_replacement(population):
    drawn = SamplingDesign(
        population, strata="h", clusters="district", sizes=[6, 1]
    ).draw_sample(1)
    declared = js.Design(
        drawn.table.frame, weights=drawn.weights, strata="h", clusters="district"
    )
    assert js.total(drawn, "y").se.item() == pytest.approx(
        js.total(declared, "y").se.item()
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", SCHEMES)
def test_totals_and_their_variances_are_unbiased(population, name):
    sampler = SamplingDesign(population, **SCHEMES[name])
    totals = [js.total(sampler.draw_sample(seed), "y") for seed in range(2000)]
    errors = np.array([each.estimate.item() for each in totals]) - population.y.sum()
    excess = np.array([each.se.item() ** 2 for each in totals]) - errors**2
    for values in (errors, excess):
        assert abs(values.mean()) < 4 * values.std() / np.sqrt(len(values))


def test_response_follows_its_probability_and_the_sampler_pickles(population):
    sampler = SamplingDesign(
        population, sizes=200, response_probability="where(x > 1, 1, 0.5)"
    )
    sample = sampler.draw_sample(2).table.frame
    assert sample.responded[sample.x > 1].all()
    assert sample.responded[sample.x <= 1].mean() == pytest.approx(0.5, abs=0.2)
    restored = pickle.loads(pickle.dumps(sampler))
    pd.testing.assert_frame_equal(restored.draw_sample(2).table.frame, sample)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"strata": "h", "clusters": "district", "sizes": 13},
            "13 units from stratum 'b', which has 12",
        ),
        ({"strata": "h", "sizes": {"a": 5}}, "lacks the strata 'b'"),
        (
            {"strata": "h", "sizes": {"a": 5, "b": 5, "c": 5}},
            "'c', which the frame lacks",
        ),
        (
            {"strata": "h", "sizes": {"a": 5, "b": 1}},
            "one unit at random from stratum 'b'",
        ),
        ({"sizes": [5, 5]}, "`sizes` has 2 values"),
        ({"sizes": 5, "size_measure": "y"}, "Column 'y'"),
        ({"sizes": 5, "response_probability": "x"}, "must lie from 0 to 1"),
    ],
)
def test_an_impossible_scheme_is_refused(population, options, message):
    with pytest.raises(js.SurveyError, match=message):
        SamplingDesign(population, **options)
