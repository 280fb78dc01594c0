"""The mixed-model algebra, against dense matrices and numerical integrals."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit

from jaxsurvey.core.execution import jit
from jaxsurvey.core.families import Family
from jaxsurvey.core.mixed import batched_linalg, gaussian
from jaxsurvey.core.mixed.cluster_moments import compute_cluster_moments
from jaxsurvey.core.mixed.model import Clustered, compute_derivatives
from jaxsurvey.core.mixed.quadrature import Generalised

pytestmark = pytest.mark.usefixtures("x64")
CLUSTER = np.arange(30) % 6


def generate_data(column_count=2, effect_count=2):
    random = np.random.default_rng(1)
    x = np.r_[np.ones((1, 30)), random.normal(size=(column_count - 1, 30))]
    y = random.normal(size=6)[CLUSTER] + random.normal(size=30)
    weights = random.uniform(0.5, 2, 30), random.uniform(1, 3, 6)
    return Clustered(x, y, x[:effect_count], CLUSTER, *weights)


def test_batched_solves_equal_numpy():
    roots = np.random.default_rng(2).normal(size=(5, 3, 4))
    matrices, right = roots @ roots.swapaxes(1, 2), roots[..., 0]

    @jit
    def solve_batch(matrices, right):
        factor = batched_linalg.factorize_cholesky(matrices)
        half = batched_linalg.solve_lower(factor, right)
        solution = batched_linalg.solve_upper(factor, half)
        return solution, batched_linalg.compute_log_determinant(factor)

    solution, log_determinant = solve_batch(matrices.T, right.T)
    assert_allclose(solution.T, np.linalg.solve(matrices, right[..., None])[..., 0])
    assert_allclose(2 * log_determinant, np.linalg.slogdet(matrices)[1])


@pytest.mark.parametrize("size", [1, 4, 5])
def test_symmetric_inverse_is_accurate_at_any_scale(size):
    root = np.random.default_rng(3).normal(size=(size, 9))
    root *= 1e3 ** np.arange(size)[:, None]
    invert = jit(batched_linalg.invert_symmetric)
    assert_allclose(invert(root @ root.T), np.linalg.inv(root @ root.T), rtol=1e-9)
    assert np.isfinite(invert(np.ones((size, size)))).all()


@pytest.mark.parametrize("column_count", [2, 5])
@pytest.mark.parametrize("cluster", [CLUSTER, None])
def test_cluster_moments_are_weighted_cross_products(column_count, cluster):
    data = generate_data(column_count)._replace(cluster=cluster)
    origin = np.arange(column_count) / 3
    moments = jit(compute_cluster_moments)(data, origin)
    columns = np.r_[data.z, data.x, [data.y - origin @ data.x]]
    weights = np.eye(6)[CLUSTER] * data.unit_weights[:, None]
    assert_allclose(moments.gram, np.einsum("ir,jr,rk->ijk", columns, columns, weights))
    assert_allclose(moments.weight_totals, weights.sum(0))


def test_linear_model_equals_the_multivariate_normal():
    data = generate_data()._replace(unit_weights=np.ones(30))
    theta = np.array([0.2, -0.3, 0.8, 0.3, 0.5, 0.1])

    @jit
    def evaluate_model(data):
        moments = compute_cluster_moments(data, np.zeros(2))
        model = gaussian.Gaussian.from_cluster_moments(
            moments, data.cluster_weights, theta[:2]
        )
        from_rows = gaussian.moments(data).profile(theta[2:5]).deviance
        deviances = from_rows, model.profile(theta[2:5]).deviance
        return model.terms(theta), model.transform_parameters(theta), deviances

    terms, (beta, effect_cov, variance, _), deviances = evaluate_model(data)
    assert_allclose(*deviances)
    for index in range(6):
        rows = index == CLUSTER
        z, residuals = data.z[:, rows], (data.y - beta @ data.x)[rows]
        cov = z.T @ effect_cov @ z + variance * np.eye(5)
        gain = effect_cov @ z @ np.linalg.inv(cov)
        conditional = np.diag(effect_cov - gain @ z.T @ effect_cov)
        loglik = stats.multivariate_normal.logpdf(residuals, cov=cov)
        assert_allclose(terms.each[index], loglik)
        assert_allclose(terms.effects[:, index], gain @ residuals)
        assert_allclose(terms.effect_variances[:, index], conditional)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_quadrature_and_its_derivatives_equal_a_fine_grid(family):
    data = generate_data(effect_count=1)
    data = data._replace(y=np.clip(data.y.round(), 0, 1 if family == "binomial" else 9))
    theta, grid = np.array([0.2, -0.3, 0.8]), np.linspace(-8, 8, 801)

    def integrate_clusters(theta):
        eta = (theta[:2] @ data.x)[:, None] + theta[2] * grid
        logliks = (
            stats.bernoulli.logpmf(data.y[:, None], expit(eta))
            if family == "binomial"
            else stats.poisson.logpmf(data.y[:, None], np.exp(eta))
        )
        totals = np.eye(6)[CLUSTER].T * data.unit_weights @ logliks
        return np.log(np.exp(totals) @ stats.norm.pdf(grid) * 0.02)

    def differentiate(function, theta):
        steps = 1e-4 * np.eye(3)
        return (
            np.array([function(theta + h) - function(theta - h) for h in steps]) / 2e-4
        )

    model = Generalised(Family.named(family), 25, data, np.eye(1))
    evaluation = jit(compute_derivatives)((model, None), theta)[3]
    expected_hessian = differentiate(
        lambda theta: -differentiate(integrate_clusters, theta) @ data.cluster_weights,
        theta,
    )
    assert_allclose(evaluation.terms.each, integrate_clusters(theta), rtol=1e-7)
    assert_allclose(
        evaluation.scores, differentiate(integrate_clusters, theta), atol=1e-5
    )
    assert_allclose(evaluation.hessian, expected_hessian, atol=1e-3)
