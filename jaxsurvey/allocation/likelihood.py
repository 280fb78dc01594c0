"""The likelihood of b in Var(y | x) = v x^b, common to all strata."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxsurvey.allocation.sufficient_statistics import (
    Labels,
    Units,
    compute_sample_sums,
)
from jaxsurvey.core.precision import require_float64


def exponent_loglik(
    b: ArrayLike, x: Units, y: Units, stratum: Labels, informative: Array
) -> Float[Array, ""]:
    """Evaluate the log-likelihood of b, with slopes and log v integrated out::

        -1/2 sum_h [b sum log x + log sum x^(2-b) + (n - 1) log RSS(b)]

    Parameters
    ----------
    b
        The exponent.
    x, y, stratum
        The pilot's sizes, outcomes and strata. A stratum past the last marks padding.
    informative
        For each stratum, whether it enters the sum. It needs a positive RSS.

    Returns
    -------
    Float[Array, ""]
        The log-likelihood, up to a constant.
    """
    require_float64()
    stratum_count = len(informative)
    sums = compute_sample_sums(x, y, b, stratum, stratum_count)
    sums = jax.tree.map(lambda field: jnp.where(informative, field, 1.0), sums)
    rss = jnp.where(informative, sums.model_rss, 1.0)
    log_x = jax.ops.segment_sum(jnp.log(x), stratum, stratum_count)
    deviance = b * log_x + jnp.log(sums.terms.precision) + (sums.n - 1) * jnp.log(rss)
    return -0.5 * jnp.where(informative, deviance, 0.0).sum()
