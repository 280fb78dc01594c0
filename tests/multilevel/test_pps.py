"""Bayesian prediction from PPS samples."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats

import jaxsurvey as js
from jaxsurvey.multilevel import population_mean
from jaxsurvey.multilevel.pps import dirichlet_process, sizes
from jaxsurvey.multilevel.pps.independence_sampler import sample_by_independence
from jaxsurvey.multilevel.pps.likelihood import Clusters, integrate_gaussian
from jaxsurvey.multilevel.pps.streams import Stream

STREAM = Stream(np.uint64(0))
pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize(
    ("model", "distribution"),
    [
        ("negative_binomial", stats.nbinom(4, 4 / 104)),
        ("lognormal", stats.lognorm(0.5, scale=100 / np.exp(0.125))),
    ],
)
def test_size_models_are_the_population_s_distribution_biased_by_size(
    model, distribution
):
    grid = np.arange(1.0, 400)
    density = distribution.pdf(grid) if model == "lognormal" else distribution.pmf(grid)
    log_density = jax.jit(sizes.compute_sampled_log_density, static_argnums=0)
    np.testing.assert_allclose(
        np.exp(log_density(model, 100.0, 0.5, grid)), grid * density / 100, rtol=1e-6
    )

    # A quarter of the clusters are sampled, so a size of 400 is certain.
    unsampled_mass = density * (1 - grid / 400)
    mean = np.average(grid, weights=unsampled_mass)
    deviation = np.sqrt(np.average((grid - mean) ** 2, weights=unsampled_mass))

    @jax.jit
    def draw_sizes(frame):
        points, widths = sizes.build_grid(model, frame)
        mass = jnp.exp(log_density(model, 100.0, 0.5, points)) * widths
        return sizes.draw_unsampled_sizes(STREAM, frame, points, mass, 150_000)[0]

    unsampled = np.asarray(
        draw_sizes(sizes.Sizes(np.full(50_000, 400 - 3 * mean), 200_000, 2e7))
    )
    assert (unsampled.mean(), unsampled.std()) == approx((mean, deviation), rel=0.01)


def test_the_integrated_likelihood_is_the_multivariate_normal_s():
    rng, cluster = np.random.default_rng(0), np.repeat(np.arange(5), [1, 2, 3, 4, 6])
    x, y = rng.normal(size=(16, 2)), rng.normal(size=16)
    frame = sizes.Sizes(rng.uniform(10, 50, 5), 40, 1000.0)
    units = frame.sampled * rng.uniform(1, 3, 5)
    tau, sigma = np.array([0.5, 0.2, 0.9]), 0.7

    @jax.jit
    def compute_loglik():
        data = Clusters.from_rows("gaussian", y, x, cluster, frame, units)
        return integrate_gaussian(data, tau, sigma).loglik

    log_ratios = np.log(units / frame.sampled)
    predictors = np.c_[
        np.ones(5), np.log(frame.sampled / 25), log_ratios - log_ratios.mean()
    ]
    z = np.c_[np.ones(16), x]
    design = (z[..., None] * predictors[cluster, None]).reshape(16, 9) * [2.5, *[1] * 8]
    covariance = design @ design.T + sigma**2 * np.eye(16)
    covariance += (cluster == cluster[:, None]) * (z * tau**2 @ z.T)
    expected = stats.multivariate_normal(cov=covariance).logpdf(y) + 8 * np.log(
        2 * np.pi
    )
    assert compute_loglik() == approx(expected)


def test_the_sampler_finds_a_skewed_target_with_very_unequal_scales():
    def compute_log_density(theta):
        return (
            2 * theta[0]
            - jnp.exp(theta[0])
            - ((theta[1] + 4) / 0.003) ** 2 / 2
            - (theta[2] - theta[0]) ** 2 / 2
        )

    sample = jax.jit(sample_by_independence, static_argnums=(0, 3, 4))
    draws = np.asarray(sample(compute_log_density, np.zeros(3), STREAM, 4, 2000))
    first, second, third = draws[:, ::5].reshape(-1, 3).T
    assert stats.kstest(np.exp(first), stats.gamma(2).cdf).pvalue > 0.001
    assert stats.kstest(second, stats.norm(-4, 0.003).cdf).pvalue > 0.001
    assert stats.kstest(third - first, stats.norm.cdf).pvalue > 0.001


def test_the_dirichlet_process_separates_two_modes_and_ignores_masked_rows():
    rng = np.random.default_rng(0)
    values = rng.normal(np.repeat([-1.0, 1.0, 9.0], [60, 140, 20]), 0.2)
    sample = jax.jit(dirichlet_process.sample_mixture, static_argnums=(3, 4))
    weights, means, precisions = map(
        np.asarray, sample(STREAM, values, values < 5, 2, 200)
    )
    cdf = [
        (weights * stats.norm.cdf(x, means, precisions**-0.5)).sum(-1)
        for x in (-0.3, 0.3, 4)
    ]
    assert np.mean(cdf, (1, 2)) == approx([0.3, 0.3, 1], abs=0.015)
    assert cdf[0].std() == approx(np.sqrt(0.3 * 0.7 / 200), rel=0.15)


@pytest.fixture(scope="module")
def clusters():
    """A population of clusters, and a PPS sample in which the first is certain."""
    rng = np.random.default_rng(3)
    size = rng.gamma(3, 30, 400).round() + 10
    size[0] = 2000
    level = 0.5 * np.log(size / 100) + rng.normal(0, 0.2, 400)
    units = (size**1.2 * rng.uniform(1, 2, 400)).round()
    table = pd.DataFrame({"size": size, "units": units, "level": level})
    with jax.enable_x64(True):
        drawn = np.asarray(js.sampling.pps(jax.random.key(1), size, 80).units)
    options = {"size": "size", "population": 400, "total_size": size.sum()}
    return table, table.loc[drawn].rename_axis("id").reset_index(), options


@pytest.fixture(scope="module")
def pupils(clusters):
    """Ten units a sampled cluster, the options to fit them, and the true mean."""
    (table, sample, options), rng = clusters, np.random.default_rng(5)
    units = table.loc[table.index.repeat(table["size"])].rename_axis("id").reset_index()
    units["x"] = rng.normal(rng.normal(50, 5, 400)[units.id], 10)
    slopes = rng.normal(0.1, 0.02, 400)[units.id]
    units["y"] = rng.normal(units.level + slopes * (units.x - 50), 0.3)
    options = options | {"cluster": "id", "covariate_means": {"x": units.x.mean()}}
    return (
        units[units.id.isin(sample.id)].groupby("id").head(10),
        options,
        units.y.mean(),
    )


def test_a_covariate_sharpens_the_prediction(pupils):
    rows, options, truth = pupils
    result = population_mean("y", rows, **options)
    weighted = js.mean(js.Design(rows, clusters="id"), "y")
    assert abs(result.estimate.item() - truth) < 3 * result.se.item()
    assert result.se.item() < 0.6 * weighted.se.item()


def test_order_labels_and_scales_change_nothing(pupils):
    rows, options, _ = pupils
    expected = population_mean("y", rows, **options)
    changed = rows.assign(y=1e6 + 1e3 * rows.y, x=2000 + rows.x / 7, id=rows.id + 1000)
    changed_options = options | {
        "covariate_means": {"x": 2000 + options["covariate_means"]["x"] / 7}
    }
    result = population_mean(
        "y", changed.sample(frac=1, random_state=0), **changed_options
    )
    np.testing.assert_allclose((result.draws - 1e6) / 1e3, expected.draws, atol=1e-6)
    # In another order, the clusters get other random numbers.
    result = population_mean("y", rows.assign(id=-rows.id), **options)
    assert result.estimate.item() == approx(
        expected.estimate.item(), abs=0.1 * expected.se.item()
    )


def test_the_result_survives_pickling(pupils):
    result = population_mean("y", pupils[0], **pupils[1])
    for duplicate in (copy.deepcopy(result), pickle.loads(pickle.dumps(result))):
        pd.testing.assert_frame_equal(duplicate.to_frame(), result.to_frame())
        pd.testing.assert_series_equal(duplicate.size_check, result.size_check)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariate_means": ["x"]}, "must map at most 3 columns"),
        ({"covariate_means": {"z": 1}}, "no column 'z'"),
        ({"covariate_means": {"x": 2e6}}, r"covariate_means\['x'\] is 2000000"),
        ({"covariate_means": {"one": 1}}, "'one' does not vary"),
        ({"family": "gamma"}, 'Use family="gaussian"'),
        ({"cluster": None}, "need a `cluster`"),
        ({"size_model": "dirichlet"}, "Did you mean 'dirichlet_process'"),
        ({"total_size": 400}, "leaves nothing of `total_size`"),
    ],
)
def test_bad_options_are_named(pupils, options, message):
    with pytest.raises(js.SurveyError, match=message):
        population_mean("y", pupils[0].assign(one=1), **pupils[1] | options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "size_model"),
    [("binomial", "negative_binomial"), ("gamma", "dirichlet_process")],
)
def test_the_posterior_finds_the_mean_over_units(clusters, family, size_model):
    (table, sample, options), rng = clusters, np.random.default_rng(4)
    rows = sample.loc[sample.index.repeat(15)]
    inverse_link = stats.logistic.cdf if family == "binomial" else np.exp
    means = inverse_link(rows.level)
    y = rng.binomial(1, means) if family == "binomial" else rng.gamma(2, means / 2)
    result = population_mean(
        "y",
        rows.assign(y=y),
        **options,
        cluster="id",
        units="units",
        family=family,
        size_model=size_model,
    )
    truth = np.average(inverse_link(table.level), weights=table.units)
    assert abs(result.estimate.item() - truth) < 3 * result.se.item() < 0.2 * truth


def test_the_spline_beats_the_weighted_mean(clusters):
    table, sample, options = clusters
    result = population_mean("level", sample, **options, size_model="bootstrap")
    weighted = js.mean(js.Design(sample, weights=1 / sample["size"]), "level")
    assert abs(result.estimate.item() - table.level.mean()) < 3 * result.se.item()
    assert result.se.item() < weighted.se.item()


def test_spawned_streams_are_independent_normals():
    draw = jax.jit(
        lambda stream: jax.vmap(lambda s: s.draw_normal(50))(stream.spawn(2000))
    )
    draws = np.asarray(draw(STREAM))
    assert len(np.unique(draws)) == draws.size
    assert stats.kstest(draws.ravel(), stats.norm.cdf).pvalue > 0.001
    assert np.abs(np.corrcoef(draws.T) - np.eye(50)).max() < 4.5 / np.sqrt(2000)
