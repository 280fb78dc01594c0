"""The weighted pairwise likelihood of Rao, Verret and Hidiroglou (2013).

Its parameters are those of `Gaussian` or `Generalised`.
"""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxsurvey.core.families import Family
from jaxsurvey.core.mixed.batched_linalg import apply_matrix
from jaxsurvey.core.mixed.cluster_moments import (
    ClusterMoments,
    compute_cluster_moments,
    compute_quadratic_forms,
)
from jaxsurvey.core.mixed.gaussian import Gaussian, convert_linear_parameters
from jaxsurvey.core.mixed.model import (
    Clustered,
    Evaluation,
    NaturalParameters,
    Terms,
    build_covariance_factor,
    compute_derivatives,
    get_identity_entries,
)
from jaxsurvey.core.mixed.quadrature import Generalised
from jaxsurvey.core.newton import Matrix, Vector
from jaxsurvey.multilevel.inference import ParameterFit, linearize_likelihood
from jaxsurvey.multilevel.likelihood import maximize_model

_DEFAULT_NODES = {1: 7, 2: 5}  # two rows leave the integrand nearly normal; 3 beyond
_LOG_TWO_PI = np.log(2 * np.pi)


def _build_terms(logliks: Array) -> Terms:
    no_effects = jnp.zeros((0, len(logliks)))
    return Terms(logliks, 0.0, no_effects, no_effects)


class InterceptPairs(eqx.Module):
    """All pairs of a linear random-intercept model, through sufficient statistics.

    The sum and the difference of a pair's residuals are independent, and their
    weighted squares follow from totals over the rows.
    """

    weights: Float[Array, " clusters"]
    pair_totals: Float[Array, " clusters"]
    sum_gram: Float[Array, "columns columns clusters"]
    difference_gram: Float[Array, "columns columns clusters"]
    origin: Vector

    @classmethod
    def from_rows(
        cls, data: Clustered, factors: Array, origin: Vector
    ) -> InterceptPairs:
        gram, squared_gram = jnp.split(
            lax.map(
                lambda weights: compute_cluster_moments(data, origin, weights).gram,
                jnp.concatenate([factors, factors**2]),
            ),
            2,
        )
        totals, sums = gram[:, 0, 0], gram[:, 0, 1:]
        squares = (totals[:, None, None] * gram[:, 1:, 1:]).sum(0) / 2
        products = (sums[:, :, None] * sums[:, None]).sum(0) / 2
        return cls(
            data.cluster_weights,
            (totals**2 - squared_gram[:, 0, 0]).sum(0) / 2,
            squares + products - squared_gram[:, 1:, 1:].sum(0),
            squares - products,
            origin,
        )

    def terms(self, theta: Vector) -> Terms:
        contrast = jnp.append(self.origin - theta[:-2], 1.0)
        sum_variance = 1 + 2 * theta[-2] ** 2  # relative to sigma^2
        squares = compute_quadratic_forms(self.difference_gram, contrast)
        squares += compute_quadratic_forms(self.sum_gram, contrast) / sum_variance
        log_scale = _LOG_TWO_PI + theta[-1] + jnp.log(sum_variance) / 2
        return _build_terms(
            -self.pair_totals * log_scale - squares * jnp.exp(-theta[-1]) / 2
        )

    def transform_parameters(self, theta: Vector) -> NaturalParameters:
        return convert_linear_parameters(jnp.eye(1), theta)


class _NormalPairs(eqx.Module):
    """Bivariate normal densities of a linear model whose clusters have two rows."""

    data: Clustered
    basis: Matrix

    @property
    def weights(self) -> Array:
        return self.data.cluster_weights

    def terms(self, theta: Vector) -> Terms:
        data, column_count = self.data, len(self.data.x)
        factor = build_covariance_factor(self.basis, theta[column_count:-1])
        first_z, second_z = jnp.split(apply_matrix(factor.T, data.z), 2, -1)
        first, second = jnp.split(data.y - theta[:column_count] @ data.x, 2)
        first_variance = 1 + (first_z**2).sum(0)
        slope = (first_z * second_z).sum(0) / first_variance
        second_variance = 1 + (second_z**2).sum(0) - slope**2 * first_variance
        squares = first**2 / first_variance
        squares += (second - slope * first) ** 2 / second_variance
        deviances = jnp.log(first_variance * second_variance)
        deviances += squares * jnp.exp(-theta[-1])
        return _build_terms(-deviances / 2 - _LOG_TWO_PI - theta[-1])


class ListedPairs(eqx.Module):
    """Pairs of any model, evaluated a block at a time as clusters of two rows."""

    family: Family = eqx.field(static=True)
    nodes: int = eqx.field(static=True)
    data: Clustered
    basis: Matrix
    factors: Float[Array, "terms rows"]
    pairs: Int[Array, "blocks 2 block_size"]

    @property
    def weights(self) -> Array:
        return self.data.cluster_weights

    def transform_parameters(self, theta: Vector) -> NaturalParameters:
        if self.family.name == "gaussian":
            return convert_linear_parameters(self.basis, theta)
        return self._build_model(self.data).transform_parameters(theta)

    def _build_model(self, data: Clustered) -> Any:
        if self.family.name == "gaussian":
            return _NormalPairs(data, self.basis)
        return Generalised(self.family, self.nodes, data, self.basis)

    def add_block(
        self, theta: Vector, totals: tuple[Array, ...], block: Array
    ) -> tuple[Array, ...]:
        """Add a block's loss, gradient, Hessian and scores to `totals`."""
        data, (first, second), rows = self.data, block, block.ravel()
        pair_weights = (self.factors[:, first] * self.factors[:, second]).sum(0)
        pair_weights *= first != second
        clusters = jnp.asarray(data.cluster)[first]
        pair_data = Clustered(
            data.x[:, rows],
            data.y[rows],
            data.z[:, rows],
            None,
            jnp.ones(len(rows)),
            pair_weights * self.weights[clusters],
        )
        *derivatives, evaluation = compute_derivatives(
            (self._build_model(pair_data), None), theta
        )
        scores = totals[3].at[clusters].add((evaluation.scores * pair_weights).T)
        return *map(jnp.add, totals[:3], derivatives, strict=True), scores


def _accumulate_derivatives(
    problem: tuple[ListedPairs, None], theta: Vector
) -> tuple[Array, Vector, Matrix, Evaluation]:
    model, count = problem[0], len(theta)
    shapes = (), (count,), (count, count), (len(model.weights), count)
    (loss, gradient, hessian, scores), _ = lax.scan(
        lambda totals, block: (model.add_block(theta, totals, block), None),
        tuple(map(jnp.zeros, shapes)),
        model.pairs,
    )
    terms = _build_terms(jnp.zeros(0))
    evaluation = Evaluation(-loss, hessian, scores.T, terms, terms.effects)
    return loss, gradient, hessian, evaluation


def fit_pairwise(
    data: Clustered,
    family: Family,
    factors: Array,
    pairs: Array | None,
    moments: ClusterMoments | None,
    nodes: int | None,
    errors: str,
) -> ParameterFit:
    """Maximise the pairwise likelihood, and predict the effects at its maximum.

    The unit weights of `data`, and for a linear model its `moments`, serve only for
    starting values and predictions. Without `pairs`, `data.z` must be a row of ones.
    """
    weights, basis = data.cluster_weights, data.compute_basis()
    predictor = Generalised(family, 1, data, basis)
    if moments is None:
        start, factor_entries = predictor.start(), slice(len(data.x), None)
    else:
        variance = moments.gram[-1, -1] @ weights / (moments.weight_totals @ weights)
        entries = 0.7 * get_identity_entries(len(basis))
        start = jnp.concatenate(
            [moments.origin, entries, jnp.log(variance / 1.5)[None]]
        )
        factor_entries = slice(len(data.x), -1)
    if pairs is None:
        model = InterceptPairs.from_rows(data, factors, start[: len(data.x)])
        solution, evaluation = maximize_model(model, start, factor_entries)
        is_intercept = ((data.z == 1) | (data.unit_weights == 0)).all()
        solution = replace(solution, ok=solution.ok & is_intercept)
    else:
        nodes = nodes or _DEFAULT_NODES.get(len(basis), 3)
        model = ListedPairs(family, nodes, data, basis, factors, pairs)
        solution, evaluation = maximize_model(
            model, start, factor_entries, None, _accumulate_derivatives
        )
    if moments is not None:
        predictor = Gaussian.from_cluster_moments(moments, weights, moments.origin)

    def predict_effects(theta: Vector) -> tuple[Array, Terms]:
        terms = predictor.terms(theta)
        return terms.effects, terms

    jacobian, terms = jax.jacfwd(predict_effects, has_aux=True)(solution.theta)
    evaluation = evaluation._replace(terms=terms, effect_jacobian=jacobian)
    return linearize_likelihood(model, solution, evaluation, errors)
