"""The pairwise likelihood, and its choice as the default."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats
from scipy.special import expit

import jaxsurvey as js
from jaxsurvey.multilevel import pair_weights


def draw_sample(cluster_count, sample_size, size_slope=0.0):
    """Draw units with a positive error three times as often as the others."""
    random = np.random.default_rng(1)
    effects = stats.zscore(random.normal(size=(cluster_count, 1))) * 0.5**0.5
    sizes = np.clip(np.round(60 * np.exp(size_slope * effects)), 20, 150)
    errors = random.normal(size=(cluster_count, int(sizes.max())))
    measure = np.where(errors > 0, 3, 1) * (np.arange(errors.shape[1]) < sizes)
    probability = sample_size * measure / (2 * sizes)
    is_drawn = random.random(errors.shape) < probability
    cluster = is_drawn.nonzero()[0]
    x = random.normal(size=len(cluster))
    y = 1 + 0.5 * x + (effects + errors)[is_drawn]
    columns = {"c": cluster, "x": x, "y": y, "w": 1 / probability[is_drawn]}
    table = pd.DataFrame(columns).assign(size=sizes[cluster, 0], wc=1 + cluster % 3)
    return table.assign(event=1 * (y > 1), count=np.floor(np.exp(np.minimum(y, 2.5))))


SAMPLE = draw_sample(40, 5)
WEIGHTS = {"cluster": "c", "unit_weights": "w", "cluster_weights": "wc"}


@pytest.mark.parametrize("size_slope", [0.0, 0.5])
def test_default_is_unbiased_with_small_informative_samples(size_slope):
    table = draw_sample(4000, 6, size_slope)
    fit = js.multilevel.fit("y ~ x", table, **WEIGHTS)
    assert fit.method == "pairwise"
    assert [*fit.estimate, *fit.variances] == approx([1, 0.5, 0.5, 1], abs=0.035)
    pseudo_ml = js.multilevel.fit("y ~ x", table, **WEIGHTS, scaling="size")
    assert pseudo_ml.method == "pseudo"
    assert pseudo_ml.estimate["Intercept"] > 1.07


@pytest.mark.parametrize(
    ("outcome", "family", "random"),
    [
        ("y", "gaussian", "1"),
        ("y", "gaussian", "1 + x"),
        ("event", "binomial", "1"),
        ("count", "poisson", "1"),
    ],
)
def test_fit_maximises_the_sum_over_pairs(outcome, family, random):
    table = SAMPLE
    if random != "1":
        table = table.assign(y=table.y + table.x * (table.c % 2))
    options = {"family": family, "random": random, "cluster_size": "size"}
    fit = js.multilevel.fit(f"{outcome} ~ x", table, **WEIGHTS, **options)
    groups = table.groupby("c").indices.values()
    pairs = np.array([pair for rows in groups for pair in combinations(rows, 2)])
    x, y, w, wc = (table[name].to_numpy()[pairs] for name in ("x", outcome, "w", "wc"))
    grid = np.linspace(-6, 6, 121)

    def compute_loglik(values):
        eta = values[0] + values[1] * x
        if family == "gaussian":
            cov = np.full((len(pairs), 2, 2), values[2]) + values[-1] * np.eye(2)
            if random != "1":
                cov += values[3] * x[:, None] * x[..., None]
                cov += values[4] * (x[:, None] + x[..., None])
            squares = np.einsum("pi,pij,pj->p", y - eta, np.linalg.inv(cov), y - eta)
            logliks = -(squares + np.linalg.slogdet(cov)[1]) / 2
        else:
            eta = eta[..., None] + np.sqrt(values[2]) * grid
            densities = (
                stats.bernoulli.pmf(y[..., None], expit(eta))
                if family == "binomial"
                else stats.poisson.pmf(y[..., None], np.exp(eta))
            )
            logliks = np.log(densities.prod(1) @ stats.norm.pdf(grid))
        return wc[:, 0] * w.prod(1) @ logliks

    values, se = np.r_[fit.estimate, fit.variances], np.r_[fit.se, fit.components.se]
    for step in 0.01 * np.diag(se):
        neighbours = compute_loglik(values + step), compute_loglik(values - step)
        assert compute_loglik(values) > max(neighbours)


@pytest.mark.usefixtures("x64")
def test_listed_pairs_equal_the_sufficient_statistics(monkeypatch):
    monkeypatch.setattr(pair_weights, "BLOCK_SIZE", 128)
    table = draw_sample(40, 5, size_slope=0.8)
    x, cluster = np.c_[table.x**0, table.x], table.c.to_numpy()
    data = js.multilevel.Clustered(
        x, table.y.values, x[:, :1], cluster, table.w.values, 1.0 + np.arange(40) % 3
    )
    arrays = js.multilevel.arrays
    expected = arrays.pairwise(data)
    actual = arrays.pairwise(data, pairs=arrays.list_pairs(cluster))
    assert expected.details["size_exponent"] > 0
    for name in ("values", "cov", "effects", "loglik"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), 1e-7)


def test_default_stays_pseudo_ml_if_weights_barely_vary():
    table = SAMPLE.assign(w=(1 + SAMPLE.c % 4) * (1 + SAMPLE.w / 500))
    assert js.multilevel.fit("y ~ x", table, **WEIGHTS).method == "pseudo"


def test_unestimable_cluster_sizes_give_a_warning():
    table = draw_sample(60, 2.5)
    table["w"] *= 10.0 ** (table.c % 2)
    with pytest.warns(js.SurveyWarning, match="`cluster_size`"):
        fit = js.multilevel.fit("y ~ x", table, **WEIGHTS)
    assert "have one row" in str(fit)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "pairwise", "scaling": "size"}, "would bias the pairwise"),
        ({"cluster_size": "wc"}, "more rows than its `cluster_size` 'wc'"),
        ({"family": "binomial"}, 'limit for this model is 100. Pass scaling="size"'),
    ],
)
def test_invalid_options_are_refused(options, message, monkeypatch):
    monkeypatch.setattr(pair_weights, "MAX_PAIRS", 100)
    with pytest.raises(js.SurveyError, match=message):
        js.multilevel.fit("event ~ x", SAMPLE, **WEIGHTS, **options)
