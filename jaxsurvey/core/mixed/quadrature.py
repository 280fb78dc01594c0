"""Logistic and Poisson mixed models, by adaptive Gauss-Hermite quadrature."""

from collections.abc import Callable
from itertools import product

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxsurvey.core.families import Family, Rows
from jaxsurvey.core.linear import (
    Regression,
    compute_row_derivatives,
    compute_starting_values,
)
from jaxsurvey.core.mixed.batched_linalg import (
    CholeskyFactor,
    apply_matrix,
    compute_log_determinant,
    factorize_cholesky,
    solve_lower,
    solve_upper,
)
from jaxsurvey.core.mixed.model import (
    Clustered,
    NaturalParameters,
    Terms,
    build_covariance_factor,
    compute_conditional_variances,
    get_identity_entries,
)
from jaxsurvey.core.newton import Matrix, Vector

_MODE_TOLERANCE, _MAX_MODE_ITERATIONS = 1e-7, 200


def compute_normal_nodes(
    count: int, dimensions: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Compute points and weights that average over a standard normal distribution."""
    points, weights = np.polynomial.hermite_e.hermegauss(count)
    grid = np.array(list(product(range(count), repeat=dimensions)))
    return points[grid], (weights / weights.sum())[grid].prod(1)


def compute_row_scores(family: Family, eta: Rows, y: Rows) -> tuple[Rows, Rows]:
    """Compute each row's score and information in its linear predictor."""
    _, score, curvature = compute_row_derivatives(family, eta[None], y)
    return score[0], -curvature[0, 0]


def damp_step(step: Array, max_change: Array) -> Array:
    """Shorten a Newton step that changes a predictor by up to `max_change`.

    The result cannot overshoot if the third derivative is bounded by the second, as
    it is in the logistic and Poisson families.
    """
    max_change = lax.stop_gradient(max_change) + 1e-300
    return step * (jnp.log1p(max_change) / max_change)


def find_modes(
    compute_step: Callable[[Array], tuple[Array, Array]], start: Array
) -> Array:
    """Iterate damped Newton steps; the result is NaN if they do not converge.

    `compute_step` returns the arguments of `damp_step`.
    """

    def take_step(state: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
        modes, _, iteration = state
        step, max_change = compute_step(modes)
        return modes + damp_step(step, max_change), max_change.max(), iteration + 1

    modes, max_change, _ = lax.while_loop(
        lambda state: (state[1] > _MODE_TOLERANCE) & (state[2] < _MAX_MODE_ITERATIONS),
        take_step,
        (start, jnp.array(jnp.inf, float), 0),
    )
    return jnp.where(max_change <= _MODE_TOLERANCE, modes, jnp.nan)


class _Integrand(eqx.Module):
    """Each cluster's log density as a function of its standardised effects u."""

    family: Family = eqx.field(static=True)
    data: Clustered
    fixed_predictor: Rows
    loadings: Array

    def _compute_predictor(self, u: Array) -> Rows:
        random = (self.loadings * self.data.expand_to_rows(u)).sum(0)
        return self.fixed_predictor + random

    def evaluate(self, u: Array) -> Array:
        logliks = self.family.loglik(self._compute_predictor(u)[None], self.data.y)
        return self.data.totals(logliks) - (u * u).sum(0) / 2

    def factorize_precision(self, u: Array) -> CholeskyFactor:
        eta, loadings = self._compute_predictor(u), self.loadings
        information = compute_row_scores(self.family, eta, self.data.y)[1]
        return factorize_cholesky(
            [
                [
                    self.data.totals(information * loadings[i] * loadings[j]) + (i == j)
                    for j in range(i + 1)
                ]
                for i in range(len(loadings))
            ]
        )

    def compute_step(self, u: Array, precision: CholeskyFactor) -> Array:
        eta = self._compute_predictor(u)
        score = compute_row_scores(self.family, eta, self.data.y)[0]
        gradient = self.data.totals(score * self.loadings) - u
        return solve_upper(precision, solve_lower(precision, gradient))

    def find_mode(self) -> Array:
        """Find the mode, with two exact derivatives: each final step adds one."""
        constant = lax.stop_gradient(self)
        max_loadings = jnp.abs(constant.loadings).max(1, keepdims=True)

        def compute_newton_step(u: Array) -> tuple[Array, Array]:
            step = constant.compute_step(u, constant.factorize_precision(u))
            return step, (jnp.abs(step) * jnp.maximum(max_loadings, 1e-3)).sum(0)

        shape = len(max_loadings), len(self.data.cluster_weights)
        u = find_modes(compute_newton_step, jnp.zeros(shape))
        precision = constant.factorize_precision(u)
        for _ in range(2):
            u += self.compute_step(u, precision)
        return u


class Generalised(eqx.Module):
    """A generalised linear mixed model; one node gives Laplace's approximation.

    The parameters are the coefficients and a lower triangle L. The effects'
    covariance is (basis L)(basis L)'.
    """

    family: Family = eqx.field(static=True)
    nodes: int = eqx.field(static=True)
    data: Clustered
    basis: Matrix

    @property
    def weights(self) -> Array:
        return self.data.cluster_weights

    def start(self) -> Vector:
        data = self.data
        beta = compute_starting_values(
            self.family, Regression(data.x, data.y), data.overall_weights
        )
        return jnp.concatenate([beta, 0.7 * get_identity_entries(len(self.basis))])

    def _split_parameters(self, theta: Vector) -> tuple[Vector, Matrix]:
        beta, entries = jnp.split(theta, [len(self.data.x)])
        return beta, build_covariance_factor(self.basis, entries)

    def transform_parameters(self, theta: Vector) -> NaturalParameters:
        beta, factor = self._split_parameters(theta)
        return NaturalParameters(beta, factor @ factor.T)

    def _evaluate_nodes(self, theta: Vector) -> tuple[Array, CholeskyFactor, Array]:
        """Compute the mode, its precision, and the logarithm of each node's term."""
        (beta, factor), data = self._split_parameters(theta), self.data
        loadings = apply_matrix(factor.T, data.z)
        integrand = _Integrand(self.family, data, beta @ data.x, loadings)
        mode = integrand.find_mode()
        precision = integrand.factorize_precision(mode)

        @jax.checkpoint  # so that memory is proportional to rows, not rows x nodes
        def evaluate_node(point: Array) -> Array:
            u = mode + solve_upper(precision, point)
            return integrand.evaluate(u) + point @ point / 2

        points, weights = compute_normal_nodes(self.nodes, len(factor))
        log_terms = lax.map(evaluate_node, points) + np.log(weights)[:, None]
        return mode, precision, log_terms

    def posterior(self, theta: Vector) -> tuple[Array, Array]:
        """Discretise the effects' posterior: (effect, node, cluster) and weights."""
        mode, precision, log_terms = self._evaluate_nodes(theta)
        points = jnp.asarray(
            compute_normal_nodes(self.nodes, len(mode))[0].T[..., None]
        )
        standardised = mode[:, None] + solve_upper(precision, points)
        factor = self._split_parameters(theta)[1]
        return apply_matrix(factor, standardised), jax.nn.softmax(log_terms, 0)

    def terms(self, theta: Vector) -> Terms:
        mode, precision, log_terms = self._evaluate_nodes(theta)
        factor = self._split_parameters(theta)[1]
        constant = self.data.totals(self.family.log_constant(self.data.y))
        logliks = jax.nn.logsumexp(log_terms, 0) + constant
        return Terms(
            logliks - compute_log_determinant(precision),
            0.0,
            apply_matrix(factor, mode),
            compute_conditional_variances(factor, precision),
        )
