"""Each cluster's cross-products: the sufficient statistics of linear mixed models."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxsurvey.core.columns import Columns
from jaxsurvey.core.mixed.model import Clustered
from jaxsurvey.core.newton import Vector, solve_symmetric

_MAX_COLUMNS_AT_ONCE = 6  # above this, memory stays proportional to the model matrix


class ClusterMoments(eqx.Module):
    """Weighted cross-products of the columns [z, x, r], where r = y - origin'x.

    An `origin` near the solution keeps the sums of squares from cancelling.
    """

    gram: Float[Array, "columns columns clusters"]
    weight_totals: Float[Array, " clusters"]
    origin: Vector

    @property
    def effect_count(self) -> int:
        return len(self.gram) - len(self.origin) - 1

    def scale_weights(self, factors: Array) -> ClusterMoments:
        """Multiply each cluster's unit weights by its entry of `factors`."""
        return replace(
            self, gram=self.gram * factors, weight_totals=self.weight_totals * factors
        )

    def get_residual_contrast(self, coefficients: Vector) -> Vector:
        """Get the combination of the columns [x, r] that is y - coefficients'x."""
        return jnp.append(self.origin - coefficients, 1.0)


def solve_least_squares(data: Clustered) -> Vector:
    """Regress y on x with the overall weights."""
    weights, columns = data.overall_weights, Columns(data.x)
    return solve_symmetric(columns.gram(weights), columns.totals(weights * data.y))


def compute_cluster_moments(
    data: Clustered, origin: Vector, row_weights: Any = None
) -> ClusterMoments:
    """Accumulate the cross-products with `row_weights`, by default the unit weights."""
    if row_weights is not None:
        data = data._replace(unit_weights=row_weights)
    columns = jnp.concatenate([data.z, data.x, (data.y - origin @ data.x)[None]])
    if len(columns) > _MAX_COLUMNS_AT_ONCE:
        gram = lax.map(lambda column: data.totals(column * columns), columns)
        return ClusterMoments(gram, data.totals(1.0), origin)
    left, right = np.triu_indices(len(columns))
    products = [columns[i] * columns[j] for i, j in zip(left, right, strict=True)]
    totals = data.totals(jnp.stack([*products, jnp.ones_like(columns[0])]))
    indices = np.zeros((len(columns),) * 2, int)
    indices[left, right] = indices[right, left] = np.arange(len(left))
    return ClusterMoments(totals[indices], totals[-1], origin)


def compute_quadratic_forms(gram: Array, contrast: Vector) -> Array:
    """Compute contrast' gram contrast for each cluster."""
    return jnp.tensordot(jnp.outer(contrast, contrast), gram, 2)
