"""The two-level model of the outcome, after Makela, Si and Gelman (2018).

Each of a cluster's effects, its intercept and a slope for each covariate, is normal
about a line in the cluster's predictors: 1, its log size, and if it is known, the log
of its units over its size. The outcome and the covariates are on a standard scale.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import gammaln
from jaxtyping import Array, Float

from jaxsurvey.core.mixed import batched_linalg as linalg
from jaxsurvey.core.vectorised_log import softplus
from jaxsurvey.multilevel.pps.sizes import Sizes

FAMILIES = ("gaussian", "binomial", "gamma")


class Clusters(NamedTuple):
    """Sufficient statistics of the sampled clusters, for z = (1, covariates).

    `second_totals` sums y^2, or log y for the gamma family. `units` is each cluster's
    number of units, if that is not its size.
    """

    sizes: Sizes
    zz: Float[Array, "effects effects clusters"]
    zy: Float[Array, "effects clusters"]
    second_totals: Float[Array, " clusters"]
    units: Any = None

    @classmethod
    def from_rows(
        cls,
        family: str,
        y: Any,
        covariates: Float[Any, "rows covariates"],
        cluster: Any,
        sizes: Sizes,
        units: Any = None,
    ) -> Clusters:
        sum_clusters = partial(
            jax.ops.segment_sum, segment_ids=cluster, num_segments=len(sizes.sampled)
        )
        z = jnp.column_stack([jnp.ones(len(y)), covariates])
        zz, zy = (
            sum_clusters(z[:, None] * z[..., None]).T,
            sum_clusters(z * y[:, None]).T,
        )
        return cls(
            sizes,
            zz,
            zy,
            sum_clusters(jnp.log(y) if family == "gamma" else y * y),
            units,
        )

    @property
    def row_counts(self) -> Array:
        return self.zz[0, 0]

    @property
    def log_unit_ratios(self) -> Array:
        return jnp.log(self.units / self.sizes.sampled)

    def build_predictors(
        self, sizes: Array, units: Any
    ) -> Float[Array, "predictors clusters"]:
        rows = [jnp.ones_like(sizes), self.sizes.compute_log_ratio(sizes)]
        if self.units is not None:
            rows.append(jnp.log(units / sizes) - self.log_unit_ratios.mean())
        return jnp.stack(rows)

    @property
    def predictors(self) -> Float[Array, "predictors clusters"]:
        return self.build_predictors(self.sizes.sampled, self.units)

    @property
    def prior_scales(self) -> np.ndarray:
        """The coefficients' prior deviations, with the axes (effect, predictor)."""
        scales = np.ones((len(self.zy), 2 + (self.units is not None)))
        scales[0, 0] = 2.5
        return scales


def compute_cluster_loglik(
    family: str, data: Clusters, effects: Array, sigma: Any
) -> Array:
    """Each cluster's binomial or gamma log-likelihood, given its intercept."""
    row_counts, totals = data.row_counts, data.zy[0]
    if family == "binomial":
        return totals * effects - row_counts * softplus(effects)
    shape = sigma**-2  # so that sigma is the coefficient of variation
    kernel = row_counts * (jnp.log(shape) - effects) + data.second_totals
    return shape * (kernel - totals * jnp.exp(-effects)) - row_counts * gammaln(shape)


class GaussianConditional(NamedTuple):
    """The normal posterior of the coefficients and effects, given the deviations.

    `loglik` has both integrated out. The coefficients have the precision
    `factor factor'`, and the mean `factor'^-1 projection`. Given those, a cluster's
    standardised effects have the same form in `cluster_factor`, and the projection
    `cluster_projection - loadings prior_mean`.
    """

    loglik: Array
    factor: Array
    projection: Array
    cluster_factor: linalg.CholeskyFactor
    cluster_projection: Float[Array, "effects clusters"]
    loadings: Float[Array, "effects effects clusters"]


def integrate_gaussian(data: Clusters, tau: Array, sigma: Array) -> GaussianConditional:
    """Integrate out the effects, of deviations `tau`, and then the coefficients."""
    zz, zy, predictors = data.zz / sigma**2, data.zy / sigma**2, data.predictors
    scaled = tau[:, None, None] * zz
    cluster_factor = linalg.factorize_cholesky(
        np.eye(len(tau))[..., None] + scaled * tau[:, None]
    )
    loadings = linalg.solve_lower(cluster_factor, scaled)
    cluster_projection = linalg.solve_lower(cluster_factor, tau[:, None] * zy)
    information = zz - (loadings[:, :, None] * loadings[:, None]).sum(0)
    score = zy - (loadings * cluster_projection[:, None]).sum(0)

    scales = data.prior_scales.ravel()
    precision = jnp.einsum(
        "klj,rsj->krls", information, predictors[:, None] * predictors
    )
    factor = jnp.linalg.cholesky(
        precision.reshape(len(scales), -1) + np.diag(scales**-2)
    )
    projection = solve_triangular(factor, (score @ predictors.T).ravel(), lower=True)
    squares = data.second_totals.sum() / sigma**2
    squares -= (cluster_projection**2).sum() + projection @ projection
    log_determinant = (
        data.row_counts.sum() * jnp.log(sigma) + jnp.log(jnp.diag(factor)).sum()
    )
    log_determinant += (
        linalg.compute_log_determinant(cluster_factor).sum() + np.log(scales).sum()
    )
    return GaussianConditional(
        -squares / 2 - log_determinant,
        factor,
        projection,
        cluster_factor,
        cluster_projection,
        loadings,
    )
