"""The h-likelihood of a random intercept, whose clusters may be correlated.

Its adjusted profile p_v is Laplace's approximation. That is the product of each
cluster's likelihood given its working estimate, and of the normal density of the
working estimates. Standardised by their own information, these have the covariance
M = I + R Sigma R, where R^2 is the diagonal matrix of that information.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jaxsurvey.core.columns import Columns
from jaxsurvey.core.families import Family
from jaxsurvey.core.linear import Regression, compute_starting_values
from jaxsurvey.core.mixed.cluster_moments import solve_least_squares
from jaxsurvey.core.mixed.gaussian import compute_half_log_determinant
from jaxsurvey.core.mixed.model import Clustered, NaturalParameters, Terms
from jaxsurvey.core.mixed.quadrature import compute_row_scores, find_modes
from jaxsurvey.core.newton import Matrix, Vector
from jaxsurvey.multilevel.inference import ParameterFit, linearize_likelihood
from jaxsurvey.multilevel.likelihood import divide_or_zero, maximize_model


class Correlation(eqx.Module):
    """A known correlation matrix, or rho to the power of the distances in `matrix`.

    Distances are zero or at least one, and infinite between independent clusters.
    `start` is the starting value of rho, or None if the matrix is known.
    """

    matrix: Float[Any, "clusters clusters"]
    start: Any = None

    def evaluate(self, rho: Any) -> Matrix:
        if self.start is None:
            return self.matrix
        is_finite = jnp.isfinite(self.matrix)
        distances = jnp.where(is_finite, self.matrix, 0.0)
        return is_finite * jnp.exp(distances * jnp.log(rho + 1e-150))


class _WorkingModel(NamedTuple):
    """The normal approximation at the effects' mode."""

    sigma: Array  # a matrix, or the variance of independent clusters
    root_information: Array
    covariance: Array  # M, or its diagonal
    factor: Array  # of M
    scores: Array  # standardised, like the estimates
    estimates: Array
    eta: Array
    row_information: Array

    def whiten(self, values: Array, transposed: int = 0) -> Array:
        """Apply the inverse of `factor` along the last axis."""
        if not self.sigma.ndim:
            return values / self.factor
        return solve_triangular(self.factor, values.T, transposed, lower=True).T

    def predict_effects(self) -> Array:
        scores = self.root_information * self.whiten(self.whiten(self.estimates), 1)
        return self.sigma @ scores if self.sigma.ndim else self.sigma * scores

    def compute_effect_variances(self) -> Array:
        if not self.sigma.ndim:
            return self.sigma / self.covariance
        explained = self.whiten(self.sigma * self.root_information)
        return jnp.diag(self.sigma) - (explained**2).sum(1)


class HierarchicalLikelihood(eqx.Module):
    """The parameters are the coefficients, tau / scale, any log sigma^2, and any a
    with rho = sin(a)^2. Clusters without rows have weight zero, and are predicted.
    """

    family: Family = eqx.field(static=True)
    reml: bool = eqx.field(static=True)
    data: Clustered
    correlation: Correlation | None
    scale: Array

    @property
    def weights(self) -> Array:
        return self.data.cluster_weights

    def transform_parameters(self, theta: Vector) -> NaturalParameters:
        beta, rest = jnp.split(theta, [len(self.data.x)])
        has_rho = self.correlation is not None and self.correlation.start is not None
        return NaturalParameters(
            beta,
            ((self.scale * rest[0]) ** 2).reshape(1, 1),
            jnp.exp(rest[1]) if self.family.name == "gaussian" else None,
            jnp.sin(rest[-1]) ** 2 if has_rho else None,
        )

    def _linearize(self, theta: Vector, effects: Array) -> _WorkingModel:
        (beta, tau2, sigma2, rho), data = self.transform_parameters(theta), self.data
        eta = beta @ data.x + data.expand_to_rows(effects)
        by_row = jnp.stack(compute_row_scores(self.family, eta, data.y))
        by_row = by_row if sigma2 is None else by_row / sigma2
        scores, information = data.totals(by_row)
        root, sigma = jnp.sqrt(information + 1e-200), tau2[0, 0]
        if self.correlation is None:
            covariance = 1 + sigma * information
            factor = jnp.sqrt(covariance)
        else:
            sigma = sigma * self.correlation.evaluate(rho)
            covariance = jnp.eye(len(root)) + root[:, None] * sigma * root
            factor = jnp.linalg.cholesky(covariance)
        scores = scores / root
        estimates = root * effects + scores
        return _WorkingModel(
            sigma, root, covariance, factor, scores, estimates, eta, by_row[1]
        )

    def _linearize_at_mode(self, theta: Vector) -> _WorkingModel:
        """The result has two exact derivatives in `theta`."""
        effects = jnp.zeros(len(self.weights))
        if self.family.name == "gaussian":  # whose terms do not depend on the effects
            return self._linearize(theta, effects)
        constant, constant_theta = lax.stop_gradient((self, theta))

        def compute_step(effects: Array) -> tuple[Array, Array]:
            step = constant._linearize(constant_theta, effects).predict_effects()
            step -= effects
            size = jnp.abs(step)
            return step, size if self.correlation is None else size.max()

        effects = find_modes(compute_step, effects)
        for _ in range(2):
            effects = self._linearize(theta, effects).predict_effects()
        return self._linearize(theta, effects)

    def _evaluate_between(
        self, working: _WorkingModel, vectors: Array
    ) -> tuple[Matrix, Array]:
        """Give V A V' and c, if the estimates t have the deviance t'At + c.

        Equal weights give the normal deviance. Unequal ones multiply the mean of each
        cluster's marginal deviance and its deviance given one correlated cluster,
        averaged over those. Neither depends on the order of the clusters.
        """
        weights, covariance = self.weights, working.covariance
        if self.correlation is None:
            return (vectors * weights / covariance) @ vectors.T, weights @ jnp.log(
                covariance
            )
        whitened = working.whiten(vectors)
        exact = whitened @ whitened.T, 2 * jnp.log(jnp.diag(working.factor)).sum()

        is_sampled, variances = weights > 0, jnp.diag(covariance)
        kernel = jnp.abs(self.correlation.evaluate(self.correlation.start))
        kernel *= is_sampled * (1 - np.eye(len(weights)))
        pair_weights = kernel * divide_or_zero(weights / 2, kernel.sum(1))[:, None]
        marginal_weights = weights - pair_weights.sum(1)
        slopes = covariance / variances * (1 - np.eye(len(weights)))
        conditional_variances = variances[:, None] - slopes * covariance
        precisions = pair_weights / conditional_variances
        diagonal = marginal_weights / variances + precisions.sum(1)
        diagonal += (precisions * slopes**2).sum(0)
        cross = vectors @ (precisions * slopes) @ vectors.T
        composite = (
            (vectors * diagonal) @ vectors.T - cross - cross.T,
            marginal_weights @ jnp.log(variances)
            + (pair_weights * jnp.log(conditional_variances)).sum(),
        )
        is_equal = (~is_sampled | (jnp.abs(weights - 1) < 1e-9)).all()
        return jax.tree.map(lambda *both: jnp.where(is_equal, *both), exact, composite)

    def terms(self, theta: Vector) -> Terms:
        working, data = self._linearize_at_mode(theta), self.data
        sigma2 = self.transform_parameters(theta).residual_variance
        logliks = self.family.log_density(
            working.eta[None], 1.0 if sigma2 is None else sigma2, data.y
        )
        logliks = data.totals(logliks) + working.scores**2 / 2
        means = data.totals(working.row_information * data.x) / working.root_information
        form, constant = self._evaluate_between(
            working, jnp.concatenate([means, working.estimates[None]])
        )
        if self.correlation is None:
            deviances = working.estimates**2 / working.covariance
            logliks -= (deviances + jnp.log(working.covariance)) / 2
            shared = jnp.zeros(())
        else:
            shared = -(form[-1, -1] + constant) / 2
        adjustment = jnp.zeros(())
        if self.reml:
            gram = Columns(data.x).gram(data.overall_weights * working.row_information)
            information = gram + form[:-1, :-1] - (means * self.weights) @ means.T
            adjustment = -compute_half_log_determinant(information / (2 * np.pi))
        variances = lax.stop_gradient(working).compute_effect_variances()
        effects = working.predict_effects()
        return Terms(
            logliks, shared + adjustment, effects[None], variances[None], adjustment
        )

    def split_between_score(self, theta: Vector) -> Float[Array, "p clusters"]:
        """Split the score of correlated estimates into uncorrelated parts by cluster.

        With e = M^(-1/2) t, the score is b'e + (e'Be - tr B) / 2. The symmetric root,
        unlike a Cholesky factor, does not depend on the order of the clusters. Each
        product e_i e_j is shared between two clusters, with its variance.
        """
        base = lax.stop_gradient(self._linearize_at_mode(theta))
        eigenvalues, eigenvectors = jnp.linalg.eigh(base.covariance)
        root = (eigenvectors * jnp.sqrt(eigenvalues)) @ eigenvectors.T
        e = eigenvectors @ (base.estimates @ eigenvectors / jnp.sqrt(eigenvalues))

        def evaluate_form(theta: Vector) -> tuple[Matrix, Array]:
            working = self._linearize_at_mode(theta)
            ratios = working.root_information / base.root_information
            vectors = jnp.concatenate([root * ratios, working.estimates[None]])
            return -self._evaluate_between(working, vectors)[0], jnp.log(ratios)

        def split_score(direction: Vector) -> Array:
            form, log_ratios = jax.jvp(evaluate_form, (theta,), (direction,))[1]
            diagonal, products = jnp.diag(form)[:-1], form[:-1, :-1] @ e
            parts = e * (form[-1, :-1] - products) + diagonal * (e**2 - 1) / 2
            parts += e * (products - diagonal * e) / np.sqrt(2)
            # The density of t includes the Jacobian R, which `terms.each` omits.
            return divide_or_zero(parts, self.weights) - log_ratios

        return lax.map(split_score, jnp.eye(len(theta)))


def fit_hierarchical_likelihood(
    data: Clustered,
    family: Family,
    correlation: Correlation | None,
    fixed_variances: Any,
    reml: bool,
    errors: str,
) -> ParameterFit:
    """Maximise the adjusted profile. The cluster weights must average one."""
    weights, scale, rest = data.overall_weights, jnp.ones(()), [jnp.array(0.7)]
    if family.name == "gaussian":
        beta = solve_least_squares(data)
        scale = jnp.sqrt(weights @ (data.y - beta @ data.x) ** 2 / weights.sum())
        rest.append(jnp.log(scale**2 / 2))
    else:
        beta = compute_starting_values(family, Regression(data.x, data.y), weights)
    if correlation is not None and correlation.start is not None:
        rest.append(jnp.arcsin(jnp.sqrt(correlation.start)))
    start = jnp.append(beta, jnp.array(rest))
    is_free = jnp.ones(len(start))
    if fixed_variances is not None:
        tau = jnp.sqrt(fixed_variances[0]) / scale
        fixed = jnp.append(tau, jnp.log(fixed_variances[1:]))
        indices = slice(len(beta), len(beta) + len(fixed))
        start = start.at[indices].set(
            jnp.where(jnp.isnan(fixed), start[indices], fixed)
        )
        is_free = is_free.at[indices].set(jnp.isnan(fixed))
    model = HierarchicalLikelihood(family, reml, data, correlation, scale)
    tau_index = slice(len(beta), len(beta) + 1)
    solution, evaluation = maximize_model(model, start, tau_index, is_free)
    if correlation is not None and errors != "model":
        between = model.split_between_score(solution.theta) * is_free[:, None]
        evaluation = evaluation._replace(scores=evaluation.scores + between)
    return linearize_likelihood(model, solution, evaluation, errors, is_free)
