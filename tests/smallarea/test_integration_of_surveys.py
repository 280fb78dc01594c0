"""Imputation from a small survey into a large one, on invented data."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.special import expit

import jaxsurvey as js
from jaxsurvey.smallarea.integration.arrays import compute_imputation
from jaxsurvey.smallarea.integration.encoding import encode_surveys


@pytest.fixture(scope="module")
def small():
    """A fifth of the people have a share of 0.9, and are half of the sample."""
    rng, area = np.random.default_rng(1), np.arange(1000) % 20
    x, is_oversampled = rng.normal(size=1000), rng.random(1000) < 0.5
    eta = np.where(is_oversampled, 2.2, -2.2) + 0.3 * x + rng.normal(0, 0.3, 20)[area]
    y, weights = rng.binomial(1, expit(eta)), np.where(is_oversampled, 1.0, 4.0)
    return pd.DataFrame({"area": area, "x": x, "y": y, "w": weights, "id": range(1000)})


@pytest.fixture(scope="module")
def large(small):
    return js.Design(small[["area", "x"]])


def integrate(small, large, **options):
    return js.smallarea.integrate(
        "y ~ x", small, large, area="area", replicates=10, **options
    )


def test_weights_remove_the_bias_of_an_oversampled_group(small, large):
    weighted = integrate(js.Design(small, weights="w"), large)
    expected = np.average(small.y, weights=small.w)
    assert weighted.areas.prediction.mean() == approx(expected, abs=0.01)
    assert integrate(small, large).areas.prediction.mean() == approx(
        small.y.mean(), abs=0.01
    )
    pd.testing.assert_frame_equal(
        integrate(small, large, weights="w").areas, weighted.areas
    )


def test_order_origin_and_weight_scale_change_nothing(small, large):
    changed = small.assign(x=2019 + 10 * small.x, w=small.w / 7).sample(
        frac=1, random_state=1
    )
    actual = integrate(changed, js.Design(changed), weights="w").areas.prediction
    expected = integrate(small, large, weights="w").areas.prediction
    assert actual.tolist() == approx(expected.tolist())


@pytest.mark.slow
def test_copies_within_a_cluster_add_no_information(small, large):
    sample = small[:250].assign(x=0.0)
    copies = js.Design(pd.concat([sample] * 4), clusters="id")
    options = {"area": "area", "replicates": 100}
    actual, expected = (
        js.smallarea.integrate("y ~ 1", each, large, **options).areas
        for each in (copies, sample)
    )
    assert actual.prediction.tolist() == approx(expected.prediction.tolist())
    assert actual.mse.mean() == approx(expected.mse.mean(), rel=0.15)


def test_the_default_area_variance_is_positive_where_the_likelihood_s_is_zero(
    small, large
):
    balanced = small.assign(y=small.id // 20 % 2)
    assert not integrate(balanced, large).on_boundary
    assert integrate(balanced, large, adjusted=False).on_boundary


def test_the_large_survey_s_replicates_give_its_variance(small):
    rng = np.random.default_rng(2)
    columns = {f"r{k}": rng.exponential(size=1000) for k in range(20)}
    table = small.assign(**columns)
    first, second = (
        integrate(
            small, js.Design(table).with_replicates(columns=list(columns), multiplier=m)
        )
        for m in (0.05, 0.5)
    )
    assert (second.areas.mse > first.areas.mse).all()


def test_the_event_is_named_and_the_result_pickles(small, large):
    labelled = small.assign(y=pd.Categorical.from_codes(small.y, ["Normal", "High"]))
    fit = pickle.loads(pickle.dumps(integrate(labelled, large)))
    assert fit.event == "High"
    assert "The event is y = 'High'" in str(fit)
    pd.testing.assert_frame_equal(fit.areas, integrate(small, large).areas)


def test_invalid_surveys_are_refused(small, large):
    with pytest.raises(js.DataError, match="'19' are not in the large survey"):
        integrate(small, large.subset("area < 19"))
    with pytest.raises(js.DataError, match=r"is 0\.5 in row \d+.* must be 0 or 1"):
        integrate(small.assign(y=small.y / 2), large)
    with pytest.raises(js.SurveyError, match="`large` must be a Design"):
        integrate(small, small)


@pytest.mark.slow
def test_the_compute_phase_under_vmap_equals_the_public_function(small, large, x64):
    survey, target, *_ = encode_surveys(
        "y ~ x", js.Design(small), large, "area", "error"
    )

    def impute(y):
        redrawn = survey._replace(data=survey.data._replace(y=y))
        return compute_imputation(
            jax.random.key(1), redrawn, target, True, 2
        ).proportions

    actual = jax.jit(jax.vmap(impute))(np.array([survey.data.y, 1 - survey.data.y]))
    expected = integrate(small, large).areas.prediction
    np.testing.assert_allclose(actual[:, :20], [expected, 1 - expected], rtol=1e-10)


@pytest.mark.slow
def test_imputation_into_volunteers_counts_their_weighting():
    people = js.examples.households()
    reference = js.Design(
        people, weights="weight", strata="stratum", clusters="village"
    )
    volunteers = js.nonprob.fit("age", js.examples.panel(), reference=reference).design
    first, second = (
        js.smallarea.integrate(
            "I(visits > 2) ~ age", people[::6], large, area="region", replicates=20
        ).areas
        for large in (reference, volunteers)
    )
    assert ((first.prediction - second.prediction).abs() < 0.05).all()
    assert not np.allclose(first.mse, second.mse, rtol=0.001)
