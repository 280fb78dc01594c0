"""The linear mixed model in closed form, from each cluster's moments."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsurvey.core.columns import Columns, inner
from jaxsurvey.core.mixed.batched_linalg import (
    CholeskyFactor,
    apply_matrix,
    compute_log_determinant,
    factorize_cholesky,
    invert_symmetric,
    solve_lower,
    solve_upper,
)
from jaxsurvey.core.mixed.cluster_moments import ClusterMoments
from jaxsurvey.core.mixed.model import (
    Clustered,
    NaturalParameters,
    Terms,
    build_covariance_factor,
    compute_conditional_variances,
    compute_orthonormal_basis,
    get_identity_entries,
    threshold_to_zero,
)
from jaxsurvey.core.newton import (
    Matrix,
    Solution,
    Vector,
    autodiff,
    fix_parameters,
    minimize,
    solve_symmetric,
)

# Past this ratio of standard deviations, sigma^2 is zero up to rounding error.
_MAX_FACTOR_ENTRY = 1e6


class Profile(NamedTuple):
    """The profiled deviance, with the coefficients and variance that attain it."""

    deviance: Array
    beta: Vector
    residual: Array
    cov: Matrix


def factorize_precision(zz: Array, factor: Matrix) -> CholeskyFactor:
    """Factorise I + factor' zz factor for each cluster."""
    half = apply_matrix(factor.T, zz).swapaxes(0, 1)
    identity = np.eye(len(factor))[..., None]
    return factorize_cholesky(apply_matrix(factor.T, half) + identity)


def convert_linear_parameters(basis: Matrix, theta: Vector) -> NaturalParameters:
    """Map the parameters of `Gaussian` to their natural scale."""
    column_count = len(theta) - len(basis) * (len(basis) + 1) // 2 - 1
    factor = build_covariance_factor(basis, theta[column_count:-1])
    variance = jnp.exp(theta[-1])
    return NaturalParameters(
        theta[:column_count], variance * factor @ factor.T, variance
    )


class Gaussian(eqx.Module):
    """Moments of x, z and the residuals r about the coefficients `origin`.

    The parameters are the coefficients, a lower triangle L and log sigma^2. The
    effects' covariance is sigma^2 (basis L)(basis L)'. Since `xx` is pooled, the
    clusters' terms have the right first derivatives at `origin` only; their weighted
    sum is exact everywhere.
    """

    weights: Float[Array, " clusters"]
    sizes: Float[Array, " clusters"]
    basis: Matrix
    xx: Matrix  # over all clusters
    zz: Float[Array, "effects effects clusters"]
    zx: Float[Array, "effects columns clusters"]
    origin: Vector
    zr: Float[Array, "effects clusters"]
    xr: Float[Array, "columns clusters"]
    rr: Float[Array, " clusters"]
    reml: bool = eqx.field(static=True)
    penalised: int = eqx.field(static=True)

    @classmethod
    def from_cluster_moments(
        cls,
        moments: ClusterMoments,
        weights: Array,
        origin: Vector,
        reml: bool = False,
    ) -> Gaussian:
        """Build the model with its residuals about the coefficients `origin`."""
        gram, count = moments.gram, moments.effect_count
        contrast = moments.get_residual_contrast(origin)
        by_residual = jnp.tensordot(contrast, gram[count:], 1)
        pooled = gram @ weights
        mean_zz = pooled[:count, :count] / (moments.weight_totals @ weights)
        return cls(
            weights,
            moments.weight_totals,
            compute_orthonormal_basis(mean_zz),
            pooled[count:-1, count:-1],
            gram[:count, :count],
            gram[:count, count:-1],
            origin,
            by_residual[:count],
            by_residual[count:-1],
            contrast @ by_residual[count:],
            reml,
            0,
        )

    def transform_parameters(self, theta: Vector) -> NaturalParameters:
        return convert_linear_parameters(self.basis, theta)

    def _pool_products(self, whitened: Array) -> Matrix:
        products = [inner(columns * self.weights, columns) for columns in whitened]
        return sum(products[1:], products[0])

    def terms(self, theta: Vector) -> Terms:
        shift = theta[: len(self.xx)] - self.origin
        factor = build_covariance_factor(self.basis, theta[len(self.xx) : -1])
        variance, precision = jnp.exp(theta[-1]), factorize_precision(self.zz, factor)
        zr = self.zr - jnp.einsum("c,eck->ek", shift, self.zx)
        whitened = solve_lower(precision, apply_matrix(factor.T, zr))
        squares = self.rr - 2 * shift @ self.xr - (whitened**2).sum(0)
        deviances = self.sizes * (np.log(2 * np.pi) + theta[-1]) + squares / variance
        shared = -shift @ self.xx @ shift / variance / 2
        if self.reml:
            columns = solve_lower(precision, apply_matrix(factor.T, self.zx))
            information = (self.xx - self._pool_products(columns)) / variance
            shared -= compute_half_log_determinant(information / (2 * np.pi))
        return Terms(
            -deviances / 2 - compute_log_determinant(precision),
            shared,
            apply_matrix(factor, solve_upper(precision, whitened)),
            variance * compute_conditional_variances(factor, precision),
        )

    def profile(self, entries: Vector) -> Profile:
        """Profile out the coefficients and sigma^2.

        `entries` are those of L. With penalised columns, the last is the standard
        deviation of their coefficients divided by sigma.
        """
        scale, ridge = np.ones(len(self.xx)), np.zeros(len(self.xx))
        if self.penalised:
            ridge[-self.penalised :] = 1.0
            entries, scale = entries[:-1], jnp.where(ridge > 0, entries[-1], 1.0)
        factor = build_covariance_factor(self.basis, entries)
        precision = factorize_precision(self.zz, factor)
        zxr = apply_matrix(factor.T, jnp.concatenate([self.zx, self.zr[:, None]], 1))
        explained = self._pool_products(solve_lower(precision, zxr))
        scale_products = scale[:, None] * scale
        xx = (self.xx - explained[:-1, :-1]) * scale_products + np.diag(ridge)
        xr = (self.xr @ self.weights - explained[-1, :-1]) * scale
        # `shift` minimises `squares`, so one step with a constant inverse gives the
        # deviance two exact derivatives.
        inverse = invert_symmetric(xx)
        constant_inverse = jax.lax.stop_gradient(inverse)
        shift = jax.lax.stop_gradient(constant_inverse @ xr)
        shift += constant_inverse @ (xr - xx @ shift)
        squares = self.rr @ self.weights - explained[-1, -1]
        squares -= shift @ (2 * xr - xx @ shift)
        count = self.sizes @ self.weights - self.reml * (len(xx) - self.penalised)
        log_determinant = self.weights @ compute_log_determinant(precision)
        if self.reml:
            log_determinant += compute_half_log_determinant(xx)
        variance = squares / count
        return Profile(
            count * (jnp.log(2 * np.pi * variance) + 1) + 2 * log_determinant,
            self.origin + scale * shift,
            variance,
            variance * inverse * scale_products,
        )

    def best(self, free: Any = None) -> Solution:
        """Minimise the profiled deviance; entries that are not `free` stay zero."""
        identity = get_identity_entries(len(self.basis))
        start = 0.5 * np.append(identity, [1] * bool(self.penalised))

        def compute_derivatives(entries: Vector) -> tuple[Array, Vector, Matrix]:
            value, gradient, hessian = autodiff(
                lambda entries: self.profile(entries).deviance, entries
            )
            if free is not None:
                gradient, hessian = fix_parameters(free, gradient, hessian)
            return value, gradient, hessian

        solution = minimize(
            compute_derivatives,
            jnp.multiply(start, 1.0 if free is None else free),
            convex=False,
            size=self.weights.sum(),
        )
        is_finite = (abs(solution.theta) < _MAX_FACTOR_ENTRY).all()
        return Solution(threshold_to_zero(solution.theta), solution.ok & is_finite)


def compute_half_log_determinant(matrix: Matrix) -> Array:
    return jnp.log(jnp.diag(jnp.linalg.cholesky(matrix))).sum()


def moments(data: Clustered, reml: bool = False, penalised: int = 0) -> Gaussian:
    """Build the model from rows, without a matrix x'x for each cluster.

    The last `penalised` columns have random coefficients, for `profile` by REML.
    """
    weights, x = data.overall_weights, Columns(data.x)
    xx, fixed = x.gram(weights), len(x) - penalised
    origin = solve_symmetric(xx[:fixed, :fixed], x.totals(weights * data.y)[:fixed])
    origin = jnp.pad(origin, (0, penalised))
    residuals = data.y - origin @ data.x
    return Gaussian(
        data.cluster_weights,
        data.totals(1.0),
        data.compute_basis(),
        xx,
        data.totals(data.z[:, None] * data.z),
        data.totals(data.z[:, None] * data.x),
        origin,
        data.totals(data.z * residuals),
        data.totals(data.x * residuals),
        data.totals(residuals**2),
        reml,
        penalised,
    )


def maximize_likelihood(
    cluster_moments: ClusterMoments, weights: Array, reml: bool = False
) -> tuple[Gaussian, Solution]:
    """Maximise the likelihood; the returned model has its origin at the solution."""
    build_model = Gaussian.from_cluster_moments
    model = build_model(cluster_moments, weights, cluster_moments.origin, reml)
    solution = model.best()
    profile = model.profile(solution.theta)
    theta = jnp.concatenate(
        [profile.beta, solution.theta, jnp.log(profile.residual)[None]]
    )
    model = build_model(cluster_moments, weights, profile.beta, reml)
    return model, Solution(theta, solution.ok)
