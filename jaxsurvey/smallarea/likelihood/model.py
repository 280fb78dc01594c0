"""The records and the interface that area-level and unit-level models share."""

from math import prod
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxsurvey.core.newton import Matrix, Solution, Vector, is_regular
from jaxsurvey.core.status import Status


class FittedParameters(NamedTuple):
    """`variances` are the areas', then any spline's, then any residual variance."""

    beta: Vector
    cov: Matrix
    variances: Vector
    information: Matrix  # about the variances
    deviance: Array  # of the likelihood that was maximised
    ok: Bool[Array, ""]
    loglik: Array  # of the same likelihood, but unrestricted for an area-level model
    joint_cov: Any = None  # of all parameters, where they are not orthogonal


class Predictions(NamedTuple):
    """Predicted area means, on the scale of the linear model."""

    mean: Float[Array, " areas"]
    leading: Float[Array, " areas"]  # the mean squared error at known parameters
    mse: Float[Array, " areas"]
    effects: Float[Array, " areas"]
    boundary_variance: Float[Array, " areas"]  # added to `mse` in an interval


def compute_boundary_variance(
    area_variance: Array, standard_error: Array, slope: Array, g3: Array
) -> Array:
    """The variance that an interval needs beyond the MSE, if A is estimated near zero.

    The estimated MSE is then unbiased but very noisy, and normal intervals cover as
    little as 0.88. The term below vanishes by 3.5 standard errors from zero::

        max(0, slope (0.7 standard_error - 0.2 A) - 2 g3)

    Here `slope` is the derivative of the leading term in A, and 2 `g3` is what the MSE
    already allows for estimating A. The constants were chosen by simulation.
    """
    return jnp.maximum(slope * (0.7 * standard_error - 0.2 * area_variance) - 2 * g3, 0)


def draw_normal(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    """The values of `jax.random.normal`, in a form that XLA compiles and runs faster.

    Under `vmap`, a flat draw compiles in a quarter of the time. The barrier stops XLA
    from recomputing the draws in each of their consumers.
    """
    values = jax.random.normal(key, (prod(shape),))
    return jax.lax.optimization_barrier(values).reshape(shape)


def is_converged(solution: Solution, roots: Array) -> Array:
    """Whether Newton's method found the standardised `roots` of the variances.

    If the score at zero nearly vanishes, the loss is quartic in a root. The solver
    then sees linear convergence, which it takes for divergence.
    """
    sizes = jnp.abs(roots)
    is_near_boundary = (sizes.min() < 0.1) & (sizes.max() < 1e3)
    return solution.ok | (is_near_boundary & jnp.isfinite(solution.theta).all())


def compute_status(fitted: FittedParameters) -> Array:
    """The `Status` code of a fit."""
    failure = jnp.where(is_regular(fitted.cov), Status.NOT_CONVERGED, Status.SINGULAR)
    return jnp.where(fitted.ok, Status.OK, failure)


class SmallAreaModel(Protocol):
    """Everything about a sample except its outcomes `y`."""

    @property
    def row_mask(self) -> Array:
        """One for each outcome that was observed, and zero for padding."""
        ...

    def fit(self, y: Array, free: Any = None) -> FittedParameters:
        """Estimate the parameters; variances that are not `free` are zero."""
        ...

    def compute_df(self, y: Array) -> Array:
        """The degrees of freedom of the coefficients."""
        ...

    def predict(self, y: Array, fitted: FittedParameters) -> Predictions: ...

    def simulate(
        self, key: PRNGKeyArray, y: Array, fitted: FittedParameters
    ) -> tuple[Array, Array]:
        """Draw new outcomes, and the areas' true means."""
        ...

    def compute_marginal_moments(self, fitted: FittedParameters) -> tuple[Array, Array]:
        """Each outcome's mean and variance."""
        ...

    def summarize(self, y: Array) -> Any:
        """The sufficient statistics of `y` for the posterior."""
        ...

    def locate_posterior(self, fitted: FittedParameters) -> Vector:
        """A rough center for the log variances, or for their ratios."""
        ...

    def compute_log_posterior(
        self, summary: Any, log_variances: Vector, prior: str
    ) -> Array:
        """The log density of those, with every other parameter integrated out."""
        ...

    def condition_on_variances(
        self, y: Array, summary: Any, log_variances: Vector
    ) -> tuple[FittedParameters, Predictions]:
        """The posterior moments, given `log_variances`."""
        ...

    def draw_residuals(
        self, key: PRNGKeyArray, y: Array, summary: Any, log_variances: Vector
    ) -> tuple[Vector, Array]:
        """Draw the other parameters; return all variances, and N(0, 1) residuals."""
        ...
