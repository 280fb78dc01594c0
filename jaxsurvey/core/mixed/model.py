"""The data of a mixed model, and the derivatives of its likelihood by cluster."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.ops import segment_sum
from jaxtyping import Array, Float, Int

from jaxsurvey.core.mixed.batched_linalg import (
    CholeskyFactor,
    factorize_cholesky,
    solve_lower,
    solve_upper,
)
from jaxsurvey.core.newton import Matrix, Vector, fix_parameters, get_diagonal

_ZERO_THRESHOLD = 1e-6  # for the standardised Cholesky factor of the effects


class Clustered(NamedTuple):
    """Rows on the last axis, in any order. Padding is finite and has weight zero.

    If `cluster` is None, row r belongs to cluster r modulo the number of clusters.
    That layout needs no gather and no scatter.
    """

    x: Float[Any, "columns rows"]
    y: Float[Any, " rows"]
    z: Float[Any, "effects rows"]
    cluster: Int[Any, " rows"] | None
    unit_weights: Float[Any, " rows"]  # conditional on the cluster
    cluster_weights: Float[Any, " clusters"]

    def sum_by_cluster(self, values: Any) -> Array:
        """Add up `values` within clusters along the last axis, without weights."""
        *shape, row_count = values.shape
        count = len(self.cluster_weights)
        if self.cluster is None:
            slices = jnp.split(values, row_count // count, -1)
            return sum(slices[1:], slices[0])
        by_row = values.reshape(-1, row_count).T
        return segment_sum(by_row, self.cluster, count).T.reshape(*shape, count)

    def totals(self, values: Any) -> Array:
        """Add up `unit_weights * values` within clusters along the last axis."""
        return self.sum_by_cluster(jnp.multiply(self.unit_weights, values))

    def expand_to_rows(self, values: Any) -> Array:
        """Give each row its cluster's entry of `values`, along the last axis."""
        if self.cluster is None:
            return jnp.tile(values, len(self.y) // len(self.cluster_weights))
        return jnp.asarray(values)[..., self.cluster]

    def count_rows(self) -> Array:
        """Count the rows of each cluster whose weight is not zero."""
        return self.sum_by_cluster(jnp.sign(self.unit_weights))

    @property
    def overall_weights(self) -> Array:
        return self.unit_weights * self.expand_to_rows(self.cluster_weights)

    def compute_basis(self) -> Matrix:
        """Compute T such that the columns z T are orthonormal."""
        weights = self.overall_weights
        return compute_orthonormal_basis((self.z * weights) @ self.z.T / weights.sum())


class Terms(NamedTuple):
    """A log-likelihood as `weights @ each + shared`, and the predicted effects."""

    each: Float[Array, " clusters"]
    shared: Any
    effects: Float[Array, "effects clusters"]
    effect_variances: Float[Array, "effects clusters"]
    adjustment: Any = 0.0  # the part of `shared` that restricts an h-likelihood


class NaturalParameters(NamedTuple):
    """The parameters of a mixed model on the scale on which they are reported."""

    coefficients: Vector
    effect_covariance: Matrix
    residual_variance: Array | None = None
    cluster_correlation: Array | None = None

    def flatten(self) -> Vector:
        """Concatenate the fields, with the effects' variances before covariances."""
        coefficients, covariance, *scalars = self
        lower = np.tril_indices(len(covariance), -1)
        parts = [coefficients, get_diagonal(covariance)]
        parts += [covariance[i, j][None] for i, j in zip(*lower, strict=True)]
        return jnp.concatenate(parts + [s[None] for s in scalars if s is not None])


class MixedModel(Protocol):
    """A likelihood whose parameters are the coefficients, then those of variances."""

    @property
    def weights(self) -> Array: ...

    def terms(self, theta: Vector) -> Terms: ...

    def transform_parameters(self, theta: Vector) -> NaturalParameters: ...


class Evaluation(NamedTuple):
    """A likelihood's derivatives at one point; `hessian` is that of its negative."""

    loglik: Array
    hessian: Matrix
    scores: Float[Array, "p clusters"]
    terms: Terms
    effect_jacobian: Float[Array, "effects clusters p"]


def compute_derivatives(
    problem: tuple[MixedModel, Any], theta: Vector
) -> tuple[Array, Vector, Matrix, Evaluation]:
    """Compute the negative log-likelihood, its gradient and its Hessian.

    `problem` is the model and a 0/1 mask of its free parameters, or None for all.
    """
    model, is_free = problem

    def compute_loss(theta: Vector) -> tuple[Array, Terms]:
        terms = model.terms(theta)
        return -(model.weights @ terms.each + terms.shared), terms

    def compute_gradient(theta: Vector) -> tuple[Any, Any]:
        (loss, terms), gradient = jax.value_and_grad(compute_loss, has_aux=True)(theta)
        return (gradient, terms.each, terms.effects), (loss, gradient, terms)

    (hessian, scores, effect_jacobian), (loss, gradient, terms) = jax.jacfwd(
        compute_gradient, has_aux=True
    )(theta)
    if is_free is not None:
        gradient, hessian = fix_parameters(is_free, gradient, hessian)
        scores = scores * is_free
    evaluation = Evaluation(-loss, hessian, scores.T, terms, effect_jacobian)
    return loss, gradient, hessian, evaluation


def compute_orthonormal_basis(second_moments: Matrix) -> Matrix:
    """Compute the upper triangle T with T' `second_moments` T = I."""
    return solve_upper(factorize_cholesky(second_moments), jnp.eye(len(second_moments)))


def build_covariance_factor(basis: Matrix, entries: Vector) -> Matrix:
    """Multiply `basis` by the lower triangle that holds `entries` row by row."""
    if len(basis) == 1:
        return basis * entries
    indices = np.zeros((len(basis),) * 2, int)
    indices[np.tril_indices(len(basis))] = np.arange(1, len(entries) + 1)
    return basis @ jnp.concatenate([jnp.zeros(1), entries])[indices]


def get_identity_entries(size: int) -> np.ndarray:
    return np.eye(size)[np.tril_indices(size)]


def threshold_to_zero(entries: Vector) -> Vector:
    """Set entries near zero to zero: Newton's method only approaches a boundary."""
    return jnp.where(jnp.abs(entries) < _ZERO_THRESHOLD, 0.0, entries)


def compute_conditional_variances(factor: Matrix, precision: CholeskyFactor) -> Array:
    """Compute the variances of `factor @ u`, given u's factorised precision."""
    return (solve_lower(precision, factor.T[..., None]) ** 2).sum(0)
