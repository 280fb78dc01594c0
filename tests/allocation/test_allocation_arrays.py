from fractions import Fraction
from itertools import combinations, product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

import jaxsurvey as js
from jaxsurvey.allocation import (
    bayes_prediction,
    describe_strata,
    horvitz_thompson,
    sample_sizes,
    separate_ratio,
)
from jaxsurvey.allocation.methods import (
    Limits,
    PosteriorLoss,
    compute_best_sizes,
    compute_expected_loss,
)
from jaxsurvey.allocation.rounding import apportion
from jaxsurvey.allocation.sufficient_statistics import compute_sample_sums

pytestmark = pytest.mark.usefixtures("x64")
ESTIMATORS = [horvitz_thompson, separate_ratio, bayes_prediction]
seeds = st.integers(0, 2**31)


def generate_population(seed, counts=(30, 20, 6), b=1.0):
    rng = np.random.default_rng(seed)
    stratum = np.repeat(range(len(counts)), counts)
    x = rng.uniform(1, 4, len(stratum)) * (1 + stratum)
    return x, 2 * x + x ** (b / 2) * rng.normal(size=len(x)), stratum


def compute_exact_estimates(x, y, stratum, rows, b):
    """The three textbook formulas, in rational arithmetic."""
    x, y = (np.array([Fraction(v) for v in values]) for values in (x, y))
    parts = []
    for h in np.unique(stratum):
        sampled = np.intersect1d(rows, np.flatnonzero(stratum == h))
        unsampled = np.setdiff1d(np.flatnonzero(stratum == h), sampled)
        xs, ys, xr, n = x[sampled], y[sampled], x[unsampled], len(sampled)
        count = n + len(unsampled)
        scale = Fraction(count * (count - n), n * (n - 1))
        ratio, slope = sum(ys) / sum(xs), sum(xs ** (1 - b) * ys) / sum(xs ** (2 - b))
        v = sum((ys - slope * xs) ** 2 / xs**b) / (n - 3)
        parts.append(
            [
                (count * sum(ys) / n, scale * sum((ys - sum(ys) / n) ** 2)),
                (ratio * (sum(xs) + sum(xr)), scale * sum((ys - ratio * xs) ** 2)),
                (
                    sum(ys) + slope * sum(xr),
                    v * (sum(xr**b) + sum(xr) ** 2 / sum(xs ** (2 - b))),
                ),
            ]
        )
    totals, variances = np.array(parts).sum(0).astype(float).T
    return totals / len(x), np.sqrt(variances) / len(x)


@given(seeds, st.sampled_from([0, 1, 2]), st.sampled_from([(0, 0), (1e9, 0), (0, 1e6)]))
def test_estimators_match_exact_arithmetic_far_from_zero(seed, b, shifts):
    x, y, stratum = generate_population(seed)
    y = y + shifts[0] + shifts[1] * x
    rows = np.r_[0:8, 30:35, 50:56]
    strata = describe_strata(x, stratum, 3, float(b))
    result = [each(strata, x[rows], y[rows], stratum[rows]) for each in ESTIMATORS]
    estimates, errors = compute_exact_estimates(x, y, stratum, rows, b)
    np.testing.assert_allclose(
        [each.estimate for each in result], estimates, rtol=1e-13
    )
    np.testing.assert_allclose([each.se for each in result], errors, rtol=1e-6)


def test_horvitz_thompson_and_its_variance_are_unbiased_over_all_samples():
    x, y, stratum = generate_population(1, (6, 5))
    rows = np.array(
        [
            a + b
            for a, b in product(
                combinations(range(6), 3), combinations(range(6, 11), 2)
            )
        ]
    )
    estimate_each = jax.vmap(horvitz_thompson, (None, 0, 0, 0))
    result = estimate_each(
        describe_strata(x, stratum, 2), x[rows], y[rows], stratum[rows]
    )
    assert result.estimate.mean() == pytest.approx(y.mean(), rel=1e-12)
    assert (result.se**2).mean() == pytest.approx(
        float(result.estimate.var()), rel=1e-12
    )


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_census_is_exact_and_a_sparse_stratum_fails(estimator):
    x, y, stratum = generate_population(2, (30, 1, 3))
    strata = describe_strata(x, stratum, 3)
    census = estimator(strata, x, y, stratum)
    assert (census.estimate, census.se, census.ok) == (pytest.approx(y.mean()), 0, True)
    sparse = estimator(strata, x, y, np.where(np.arange(34) < 29, 3, stratum))
    assert not sparse.ok
    assert np.isnan(sparse.estimate)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_gradients_match_differences(estimator):
    x, y, stratum = generate_population(3)
    strata, rows = describe_strata(x, stratum, 3, 0.5), np.r_[0:8, 30:35, 50:56]

    @jax.jit
    def compute_sum(y):
        mean = estimator(strata, x[rows], y, stratum[rows])
        return mean.estimate + mean.se

    numeric = optimize.approx_fprime(y[rows], compute_sum, 1e-7)
    np.testing.assert_allclose(jax.grad(compute_sum)(y[rows]), numeric, atol=1e-6)


def test_the_posterior_variance_is_the_prediction_error_under_the_model():
    x, _, stratum = generate_population(4, (300, 200))
    strata, rng = describe_strata(x, stratum, 2, 2.0), np.random.default_rng(4)
    y = 2 * x + x * rng.normal(size=(20_000, 500))
    rows = np.r_[0:40, 300:340]
    result = jax.vmap(bayes_prediction, (None, None, 0, None))(
        strata, x[rows], y[:, rows], stratum[rows]
    )
    error = np.asarray(result.estimate) - y.mean(1)
    assert abs(error.mean()) < 4 * error.std() / np.sqrt(len(error))
    assert (result.se**2).mean() == pytest.approx(39 / 37 * error.var(), rel=0.04)
    assert np.mean(abs(error) < 1.96 * result.se) == pytest.approx(0.95, abs=0.01)


def test_the_expected_loss_is_the_mean_posterior_variance_of_later_samples():
    x, y, stratum = generate_population(5, (2000,))
    strata, rng = describe_strata(x, stratum, 1), np.random.default_rng(5)
    pilot = compute_sample_sums(x[:20], y[:20], 1.0, stratum[:20], 1)
    v = float(pilot.model_rss[0]) / rng.chisquare(19, (40_000, 1))
    xs = rng.choice(x, (40_000, 30))
    ys = xs + np.sqrt(v * xs) * rng.normal(size=xs.shape)
    later = jax.vmap(bayes_prediction, (None, 0, 0, None))(strata, xs, ys, stratum[:30])
    expected = float(compute_expected_loss("bayes", strata, pilot).at(30.0)[0])
    assert ((2000 * later.se) ** 2).mean() == pytest.approx(expected, rel=0.02)


@given(seeds, st.sampled_from([3, 12, 80]), st.floats(0, 1))
def test_apportionment_rounds_the_bounded_proportional_solution(seed, strata, fraction):
    rng = np.random.default_rng(seed)
    weights = rng.lognormal(0, 2, strata)
    lower = rng.integers(1, 6, strata).astype(float)
    upper = lower + rng.integers(0, 40, strata)
    n = round(lower.sum() + fraction * (upper - lower).sum())
    sizes = np.asarray(apportion(weights, n, lower, upper))

    def compute_shares(log_scale):
        return np.clip(np.exp(log_scale) * weights, lower, upper)

    exact = compute_shares(
        optimize.brentq(lambda s: compute_shares(s).sum() - n, -30, 30)
    )
    assert sizes.sum() == n
    assert ((lower <= sizes) & (sizes <= upper) & (sizes % 1 == 0)).all()
    assert np.ptp(sizes - exact) <= 1 + 1e-6  # the mark of largest remainders


def test_ties_go_to_earlier_strata_and_weightless_ones_fill_last():
    lower, upper = np.full(3, 4.0), np.array([10.0, 10, 50])
    assert apportion(np.full(3, 0.1), 14, lower, upper).tolist() == [5, 5, 4]
    assert apportion(np.array([1.0, 1, 0]), 20, lower, upper).tolist() == [8, 8, 4]
    assert apportion(np.array([1.0, 1, 0]), 30, lower, upper).tolist() == [10, 10, 10]
    assert apportion(np.zeros(3), 35, lower, upper).tolist() == [5, 5, 25]


def generate_problem(seed):
    """A loss, its limits, and every allocation with its loss."""
    rng = np.random.default_rng(seed)
    count = rng.integers(2, 22, 4).astype(float)
    slope = rng.lognormal(0, 1.5, 4) * (rng.random(4) < 0.9)
    noise = slope * rng.uniform(1, 8, 4)
    limits = Limits(np.minimum(4, count), count, rng.uniform(1, 5, 4).round(1))
    n = np.array(list(product(*map(np.arange, limits.lower, count + 1, strict=True))))
    with np.errstate(all="ignore"):
        each = (n - 1) / (n - 3) * ((count - n) * noise + (count - n) ** 2 * slope / n)
    return PosteriorLoss(count, noise, slope), limits, n, np.where(n == count, 0, each)


def find_row(allocations, sizes):
    return np.flatnonzero((allocations == np.asarray(sizes)).all(1)).item()


@given(seeds, st.floats(0, 1), st.booleans())
def test_the_bayesian_allocation_is_the_brute_force_optimum(seed, fraction, with_costs):
    loss, limits, allocations, losses = generate_problem(seed)
    limits = limits if with_costs else limits._replace(cost=np.ones(4))
    totals, objective = allocations.sum(1), (losses / limits.cost).sum(1)
    n = round(totals.min() + fraction * np.ptp(totals))
    result = find_row(allocations, jax.jit(compute_best_sizes)(loss, n, limits))
    assert totals[result] == n
    assert objective[result] == pytest.approx(objective[totals == n].min(), rel=1e-10)


def test_many_strata_leave_no_exchange_that_helps():
    rng = np.random.default_rng(0)
    count = rng.integers(5, 900, 300).astype(float)
    slope = rng.lognormal(0, 1, 300)
    loss = PosteriorLoss(count, 5 * slope, slope)
    n = jax.jit(compute_best_sizes)(
        loss, 40_000, Limits(np.full(300, 4.0), count, np.ones(300))
    )
    assert n.sum() == 40_000
    assert (loss.at(n) - loss.at(n + 1))[n < count].max() <= (
        loss.at(n - 1) - loss.at(n)
    )[n > 4].min()


def test_array_allocation_maps_over_totals_and_marks_impossible_ones():
    x, y, stratum = generate_population(6)
    strata = describe_strata(x, stratum, 3)
    result = jax.vmap(lambda n: sample_sizes(strata, x, y, stratum, n))(
        jnp.array([11, 12, 56, 57])
    )
    assert result.ok.tolist() == [False, True, True, False]
    assert result.sizes[1:3].tolist() == [[4, 4, 4], [30, 20, 6]]
    assert not sample_sizes(strata, x[:53], y[:53], stratum[:53], 20).ok
    with pytest.raises(js.SurveyError, match="neyman"):
        sample_sizes(strata, x, y, stratum, 20, method="neymann")
