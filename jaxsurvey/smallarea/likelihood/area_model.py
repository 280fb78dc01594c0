"""The Fay-Herriot model: y = x'beta + u + e, with var(u) = A and var(e) = D known."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import log_ndtr, ndtr, ndtri
from jax.scipy.stats import norm
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsurvey.core import newton
from jaxsurvey.core.columns import Columns
from jaxsurvey.core.mixed.model import threshold_to_zero
from jaxsurvey.core.newton import Matrix, Vector
from jaxsurvey.smallarea.likelihood.model import (
    FittedParameters,
    Predictions,
    compute_boundary_variance,
    draw_normal,
    is_converged,
)
from jaxsurvey.smallarea.likelihood.solvers import (
    find_variance,
    invert_definite,
    prepare_gram,
)


class Method(NamedTuple):
    """How the area variance is estimated."""

    is_restricted: bool = False
    is_adjusted: bool = False  # by Yoshimori and Lahiri's factor
    uses_moments: bool = False
    is_truncated: bool = False


METHODS = {
    "reml": Method(is_restricted=True),
    "ml": Method(),
    "moments": Method(uses_moments=True),
    "adjusted": Method(is_restricted=True, is_adjusted=True),
}
_THRESHOLD_METHODS = {"censored": Method(), "truncated": Method(is_truncated=True)}


class _LeastSquares(NamedTuple):
    beta: Vector
    cov: Matrix
    weights: Array
    residuals: Array
    log_determinant: Array  # of X' V^-1 X


def _compute_normal_tail(z: Array) -> tuple[Array, Array]:
    """log Phi(z), and its derivative phi(z) / Phi(z)."""
    log_tail = log_ndtr(z)
    # Without the barrier, XLA compiles a copy of this code for every consumer.
    return lax.optimization_barrier((log_tail, jnp.exp(norm.logpdf(z) - log_tail)))


class AreaModel(eqx.Module):
    """The Fay-Herriot model of direct estimates with known sampling variances.

    Attributes
    ----------
    x
        The model matrix, with a row for each area.
    variance
        The sampling variances, which must be positive.
    sampled
        Zero for areas without an estimate, and for padding. These must have finite
        values, and are predicted too.
    threshold
        Outcomes below it are known only to be below it.
    method
        "reml", "ml", "moments" or "adjusted". With a `threshold`, it is "censored",
        whose likelihood counts the areas below it, or "truncated".
    """

    x: Float[Any, "areas columns"]
    variance: Float[Any, " areas"]
    sampled: Any = 1.0
    threshold: Any = None
    method: str = eqx.field(static=True, default="reml")

    @property
    def row_mask(self) -> Array:
        return jnp.broadcast_to(jnp.asarray(self.sampled, float), self.variance.shape)

    @property
    def _method(self) -> Method:
        return (METHODS | _THRESHOLD_METHODS)[self.method]

    @property
    def _columns(self) -> Columns:
        return Columns(self.x.T)

    def _find_observed(self, y: Array) -> Array:
        if self.threshold is None:
            return self.row_mask
        return self.row_mask * (y >= self.threshold)

    def compute_df(self, y: Array) -> Array:
        return self._find_observed(y).sum() - self.x.shape[1]

    def _solve_least_squares(
        self, y: Array, area_variance: Array, compute_gram: Any = None
    ) -> _LeastSquares:
        """Loops pass `compute_gram`, so that it is prepared only once."""
        columns = self._columns
        weights = self._find_observed(y) / (area_variance + self.variance)
        cov, log_determinant = invert_definite((compute_gram or columns.gram)(weights))
        beta = (cov * columns.totals(weights * y)).sum(1)
        return _LeastSquares(
            beta, cov, weights, y - columns.times(beta), log_determinant
        )

    def estimate_variance(self, y: Array, is_free: Any = 1.0) -> tuple[Array, Array]:
        """Estimate A in a model without a threshold; also return a success flag.

        Every method equates a weighted sum of squares to its expectation. Their ratio
        is linear in A if the sampling variances are equal, so few steps are needed.
        """
        method, mask = self._method, self.row_mask
        count, compute_gram = mask.sum(), prepare_gram(self.x.T)
        smallest = jnp.where(mask > 0, self.variance, jnp.inf).min()

        def compute_log_adjustment(area_variance: Array) -> Array:
            trace = mask @ (area_variance / (area_variance + self.variance))
            return 2 * jnp.log(jnp.arctan(trace)) / count

        def compute_excess(area_variance: Array) -> Array:
            _, cov, weights, residuals, _ = self._solve_least_squares(
                y, area_variance, compute_gram
            )
            if method.uses_moments:
                return (count - len(cov)) / (weights @ residuals**2) - 1
            expected = mask @ weights
            if method.is_restricted:
                expected -= (cov * compute_gram(weights**2)).sum()
            if method.is_adjusted:
                expected -= jax.grad(compute_log_adjustment)(
                    area_variance + 1e-30 * smallest
                )
            return expected / (weights**2 @ residuals**2) - 1

        area_variance, ok = find_variance(
            compute_excess, mask @ self.variance / count, smallest
        )
        return is_free * area_variance, ok

    def fit_coefficients(
        self, y: Array, area_variance: Array, ok: Any = True
    ) -> FittedParameters:
        """Generalised least squares at a given A."""
        beta, cov, weights, residuals, log_determinant = self._solve_least_squares(
            y, area_variance
        )
        deviance = weights @ residuals**2 + self.row_mask @ jnp.log(
            2 * jnp.pi * (area_variance + self.variance)
        )
        restriction = log_determinant - len(beta) * jnp.log(2 * jnp.pi)
        return FittedParameters(
            beta,
            cov,
            area_variance[None],
            (weights @ weights / 2).reshape(1, 1),
            deviance + restriction if self._method.is_restricted else deviance,
            ok & jnp.isfinite(beta).all(),
            -deviance / 2,
        )

    def _differentiate_threshold_deviance(
        self, y: Array, parameters: Vector, compute_gram: Callable[[Array], Matrix]
    ) -> tuple[Array, Vector, Matrix]:
        """The deviance and its derivatives in (beta, A), by way of each area's two."""
        observed, is_truncated = self._find_observed(y), self._method.is_truncated
        tail_weights = -observed if is_truncated else self.row_mask - observed
        mean, total = (
            self._columns.times(parameters[:-1]),
            parameters[-1] + self.variance,
        )
        precision = total**-0.5
        # An area contributes observed log(density at r) + tail_weight log(Phi(z)).
        r, sign = (y - mean) * precision, -1.0 if is_truncated else 1.0
        z = sign * (self.threshold - mean) * precision
        log_tail, mills = _compute_normal_tail(z)
        first, second = tail_weights * mills, -tail_weights * mills * (mills + z)
        terms = (
            observed * (r**2 + jnp.log(2 * jnp.pi * total))
            - 2 * tail_weights * log_tail
        )
        in_mean = 2 * (sign * first - observed * r) * precision
        in_variance = (observed * (1 - r**2) + first * z) / total
        in_means = 2 * (observed - second) / total
        in_both = (2 * observed * r - sign * (first + second * z)) * precision / total
        in_variances = observed * (2 * r**2 - 1) - z * (3 * first + second * z) / 2
        totals = jnp.stack([in_mean, in_both]) @ self.x
        sums = jnp.stack([terms, in_variance, in_variances / total**2]) @ jnp.ones(
            len(y)
        )
        hessian = jnp.block(
            [[compute_gram(in_means), totals[1, :, None]], [totals[1], sums[2]]]
        )
        return sums[0], jnp.append(totals[0], sums[1]), hessian

    def _fit_with_threshold(self, y: Array, is_free: Any) -> FittedParameters:
        observed, compute_gram = self._find_observed(y), prepare_gram(self.x.T)
        typical = jnp.exp(observed @ jnp.log(self.variance) / observed.sum())
        beta, _, weights, residuals, _ = self._solve_least_squares(
            y, typical, compute_gram
        )
        excess = weights**2 @ (residuals**2 - self.variance) / (weights @ weights)
        start = jnp.maximum(excess, typical / 5)
        is_last = np.arange(len(beta) + 1) == len(beta)
        corner, free = np.outer(is_last, is_last), jnp.where(is_last, is_free, 1.0)

        def replace_last_curvature(hessian: Matrix, value: Array) -> Matrix:
            return hessian * np.outer(~is_last, ~is_last) + value * corner

        def compute_derivatives(_: None, theta: Vector) -> tuple[Any, ...]:
            """In beta and the square root of A / start."""
            parameters = jnp.where(is_last, start * theta[-1] ** 2, theta)
            deviance, score, curvature = self._differentiate_threshold_deviance(
                y, parameters, compute_gram
            )
            chain = jnp.where(is_last, 2 * start * theta[-1], 1.0)
            hessian = (
                curvature * jnp.outer(chain, chain) + 2 * start * score[-1] * corner
            )
            gradient, hessian = newton.fix_parameters(free, score * chain, hessian)
            # The block of beta is positive definite, even where the whole is not.
            fallback = replace_last_curvature(hessian, jnp.abs(hessian[-1, -1]))
            is_definite = jnp.isfinite(jnp.linalg.cholesky(hessian)[-1, -1])
            hessian = jnp.where(is_definite, hessian, fallback)
            return deviance, gradient, hessian, (deviance, curvature)

        solution, (deviance, hessian) = newton.minimize_with_aux(
            compute_derivatives,
            None,
            jnp.append(beta, is_free),
            observed.sum(),
            convex=True,
        )
        area_variance = start * threshold_to_zero(solution.theta[-1:]) ** 2
        # On the boundary the curvature in A can be negative, so use its expectation.
        expected = replace_last_curvature(hessian, observed @ self.variance**-2)
        is_interior = area_variance[0] > 1e-6 * start
        joint_cov = invert_definite(jnp.where(is_interior, hessian, expected) / 2)[0]
        return FittedParameters(
            solution.theta[:-1],
            joint_cov[:-1, :-1],
            area_variance,
            1 / joint_cov[-1:, -1:],
            deviance,
            is_converged(solution, solution.theta[-1]) & jnp.isfinite(joint_cov[0, 0]),
            -deviance / 2,
            joint_cov,
        )

    def fit(self, y: Array, free: Any = None) -> FittedParameters:
        is_free = 1.0 if free is None else free[0]
        if self.threshold is None:
            return self.fit_coefficients(y, *self.estimate_variance(y, is_free))
        return self._fit_with_threshold(y, is_free)

    def _compute_conditional_moments(
        self, y: Array, synthetic: Array, area_variance: Array
    ) -> tuple[Array, Array]:
        """The mean and variance of x'beta + u, given the area's data."""
        total, observed = area_variance + self.variance, self._find_observed(y)
        score, information = observed * (y - synthetic) / total, observed / total
        if self.threshold is not None:
            z = (self.threshold - synthetic) / jnp.sqrt(total)
            mills = (self.row_mask - observed) * _compute_normal_tail(z)[1]
            score -= mills / jnp.sqrt(total)
            information += mills * (mills + z) / total
        return (
            synthetic + area_variance * score,
            area_variance - area_variance**2 * information,
        )

    def compute_synthetic_variances(self, cov: Matrix) -> Array:
        """The variance of x'beta in each area."""
        return (cov @ self.x.T * self.x.T).sum(0)

    def _compute_restricted_information(self, precision: Array, cov: Matrix) -> Array:
        """tr(P^2) / 2, to which an area that is fitted exactly adds nothing."""
        second, third = (cov @ self._columns.gram(precision**k) for k in (2, 3))
        return (
            precision @ precision - 2 * jnp.trace(third) + (second * second.T).sum()
        ) / 2

    def predict(self, y: Array, fitted: FittedParameters) -> Predictions:
        """The mean squared error is Prasad and Rao's, in the method's own form."""
        area_variance, synthetic = fitted.variances[0], self._columns.times(fitted.beta)
        (mean, leading), differentiate = jax.linearize(
            lambda *parameters: self._compute_conditional_moments(y, *parameters),
            synthetic,
            area_variance,
        )
        precision = self.row_mask / (area_variance + self.variance)
        synthetic_variances = self.compute_synthetic_variances(fitted.cov)
        count, first, second = (
            self.row_mask.sum(),
            precision.sum(),
            precision @ precision,
        )
        information = fitted.information[0, 0]
        estimator_variance, bias = 1 / information, 0.0
        if self._method.uses_moments:
            estimator_variance = 2 * count / first**2
            bias = 2 * (count * second - first**2) / first**3
        elif not self._method.is_restricted:
            bias = -(precision**2 @ synthetic_variances) / second
        slope = (1 - area_variance * precision) ** 2
        g3 = slope * estimator_variance * precision
        if fitted.joint_cov is None:
            estimation_error = slope * synthetic_variances + g3
            information = self._compute_restricted_information(precision, fitted.cov)
        else:
            in_mean = differentiate(jnp.ones(len(y)), jnp.zeros(()))[0]
            in_variance = differentiate(jnp.zeros(len(y)), jnp.ones(()))[0]
            jacobian = jnp.vstack([in_mean * self.x.T, in_variance])
            estimation_error = (fitted.joint_cov @ jacobian * jacobian).sum(0)
        mse = leading + estimation_error + g3 - slope * bias
        return Predictions(
            mean,
            leading,
            jnp.maximum(mse, estimation_error),
            mean - synthetic,
            compute_boundary_variance(area_variance, information**-0.5, slope, g3),
        )

    def compute_marginal_moments(self, fitted: FittedParameters) -> tuple[Array, Array]:
        return self._columns.times(fitted.beta), fitted.variances[0] + self.variance

    def simulate(
        self, key: PRNGKeyArray, y: Array, fitted: FittedParameters
    ) -> tuple[Array, Array]:
        mean, total = self.compute_marginal_moments(fitted)
        area_variance, deviation = fitted.variances[0], jnp.sqrt(total)
        residual, remainder = draw_normal(key, (2, len(y)))
        if self._method.is_truncated:  # each area stays on its side of the threshold
            side = jnp.where(y < self.threshold, 1.0, -1.0)
            probability = ndtr(side * (self.threshold - mean) / deviation)
            truncated = side * ndtri(ndtr(residual) * probability)
            residual = jnp.where(self.row_mask > 0, truncated, residual)
        effects = (
            area_variance * residual
            + jnp.sqrt(area_variance * self.variance) * remainder
        ) / deviation
        return mean + deviation * residual, mean + effects

    def summarize(self, y: Array) -> Array:
        return y

    def locate_posterior(self, fitted: FittedParameters) -> Vector:
        return jnp.log(fitted.variances + fitted.information[0] ** -0.5)

    def compute_log_posterior(
        self, summary: Array, log_variances: Vector, prior: str
    ) -> Array:
        """A is flat, or has Datta, Rao and Smith's average moment-matching prior."""
        area_variance = jnp.exp(log_variances[0])
        fitted = replace(self, method="reml").fit_coefficients(summary, area_variance)
        density = log_variances[0] - fitted.deviance / 2
        if prior == "matching":
            weights = self.row_mask / (area_variance + self.variance) ** 2
            density += jnp.log(weights.sum() / (weights @ self.variance**2))
        return density

    def condition_on_variances(
        self, y: Array, summary: Array, log_variances: Vector
    ) -> tuple[FittedParameters, Predictions]:
        area_variance = jnp.exp(log_variances[0])
        fitted = self.fit_coefficients(y, area_variance)
        synthetic, total = self.compute_marginal_moments(fitted)
        gamma = self.row_mask * area_variance / total
        shrinkage = jnp.where(self.row_mask > 0, self.variance / total, 1.0)
        effects, leading = gamma * (y - synthetic), area_variance * shrinkage
        mse = leading + shrinkage**2 * self.compute_synthetic_variances(fitted.cov)
        return fitted, Predictions(synthetic + effects, leading, mse, effects, 0 * mse)

    def draw_residuals(
        self, key: PRNGKeyArray, y: Array, summary: Array, log_variances: Vector
    ) -> tuple[Vector, Array]:
        fitted = self.fit_coefficients(y, jnp.exp(log_variances[0]))
        beta = jax.random.multivariate_normal(key, fitted.beta, fitted.cov)
        mean, total = self.compute_marginal_moments(fitted._replace(beta=beta))
        return fitted.variances, (y - mean) / jnp.sqrt(total)
