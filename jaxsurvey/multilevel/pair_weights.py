"""Pairs of units within clusters, and their weights in a pairwise likelihood.

Units that are drawn independently have the pair weight w_j w_k. A cluster of M units
then has a total weight of about M^2, which biases the fit if M is related to the
cluster's effect. So the weights are divided by M (M - 1), or by an estimate of it.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxsurvey.core.errors import SurveyError
from jaxsurvey.core.mixed.model import Clustered
from jaxsurvey.multilevel.likelihood import compute_weight_totals, divide_or_zero

MAX_PAIRS = 1 << 26
BLOCK_SIZE = 2048
# Gauss-Laguerre's rule for (1 - s)^-2, the integral of t exp(-t) exp(t s) over t > 0.
_LAGUERRE_NODES = 3 + np.sqrt(3) * np.array([[-1.0], [1.0]])
_LAGUERRE_WEIGHTS = (1 + np.array([[1.0], [-1.0]]) / np.sqrt(3)) / 2


class PairWeights(NamedTuple):
    """The pair of rows (j, k) has the weight `factors[:, j] @ factors[:, k]`.

    `size_exponent` is the power of the estimated M (M - 1) that divides it.
    """

    factors: Float[Array, "terms rows"]
    size_exponent: Array


def count_pairs(row_counts: np.ndarray) -> int:
    return int(row_counts @ (row_counts - 1)) // 2


def list_pairs(
    cluster: Int[ArrayLike, " rows"], row_mask: ArrayLike | None = None
) -> Int[np.ndarray, "blocks 2 block_size"]:
    """List all pairs of rows within clusters, for `arrays.pairwise`.

    Call it outside `jit`, since the number of pairs depends on the values.

    Parameters
    ----------
    cluster
        Each row's cluster, numbered from zero.
    row_mask
        The rows to pair; by default all.

    Returns
    -------
    numpy.ndarray
        Row indices in blocks. Padding pairs a row with itself.

    Raises
    ------
    SurveyError
        If there are more than 2^26 pairs.

    Examples
    --------
    >>> list_pairs([0, 1, 0, 1, 1])[0, :, :4].tolist()
    [[0, 1, 1, 3], [2, 3, 4, 4]]
    """
    cluster = np.asarray(cluster)
    rows = np.arange(len(cluster)) if row_mask is None else np.flatnonzero(row_mask)
    rows = rows[np.argsort(cluster[rows], kind="stable")].astype(np.int32)
    row_counts = np.bincount(cluster[rows])
    pair_count = count_pairs(row_counts)
    if pair_count > MAX_PAIRS:
        raise SurveyError(
            f"The pairwise likelihood has {pair_count:,} pairs of rows, and the limit "
            f'for this model is {MAX_PAIRS:,}. Pass scaling="size" for pseudo-ML.'
        )
    positions = np.arange(len(rows))
    partner_counts = row_counts.cumsum()[cluster[rows]] - positions - 1
    offsets = partner_counts.cumsum() - partner_counts - positions - 1
    block_count = max(1, -(-pair_count // BLOCK_SIZE))
    step = 1 << max(0, block_count.bit_length() - 3)  # so that sizes share programs
    pairs = np.full((2, -(-block_count // step) * step * BLOCK_SIZE), rows[0])
    pairs[0, :pair_count] = rows.repeat(partner_counts)
    pairs[1, :pair_count] = rows[np.arange(pair_count) - offsets.repeat(partner_counts)]
    return pairs.reshape(2, -1, BLOCK_SIZE).swapaxes(0, 1)


def _estimate_size_exponent(counts: Array, totals: Array, squares: Array) -> Array:
    """Test whether the clusters' weight totals vary more than sampling explains.

    The result rises from 0 to 1 as the variance ratio goes from one to three of its
    standard deviations above 1.
    """
    cluster_count = (counts > 0).sum()
    shares = (counts > 0) / cluster_count

    def compute_variance(values: Array) -> Array:
        return shares @ (values - shares @ values) ** 2

    equal_squares = divide_or_zero(totals**2, counts)
    noise = shares @ divide_or_zero((squares - equal_squares) * counts, counts - 1)
    # The row counts add noise too, up to that of Poisson sampling.
    dispersion = jnp.minimum(compute_variance(counts) / (shares @ counts), 1)
    noise += (dispersion + 1e-12) * (shares @ equal_squares)
    z_score = (compute_variance(totals) / noise - 1) * jnp.sqrt(cluster_count / 2)
    return jnp.clip((z_score - 1) / 2, 0, 1)


def compute_pair_weights(data: Clustered, cluster_sizes: Any = None) -> PairWeights:
    """Compute pair weights that give all clusters about the same expected total.

    Without `cluster_sizes`, M is estimated by the mean weight of the *other* units of
    the cluster. That estimate is independent of the pair's own outcomes, so it brings
    no ratio bias. It is not used if the sizes appear to be equal.
    """
    counts, totals, squares = compute_weight_totals(data)
    weights = data.unit_weights
    if cluster_sizes is not None:
        scales = jnp.sqrt(divide_or_zero(1.0, cluster_sizes * (cluster_sizes - 1.0)))
        factors, exponent = (weights * data.expand_to_rows(scales))[None], jnp.zeros(())
    else:
        exponent = _estimate_size_exponent(counts, totals, squares)
        means = jnp.where(counts > 0, divide_or_zero(totals, counts), 1.0)
        scales = (means * jnp.sqrt(jnp.maximum(counts * (counts - 1), 1))) ** -exponent
        # A cluster of two has no other unit, and counts only if such clusters prevail.
        has_enough_triples = 2 * (counts > 2).sum() >= (counts > 1).sum()
        scales *= jnp.where((counts == 2) & has_enough_triples, 1 - exponent, 1.0)
        # Leaving out j and k multiplies the mean weight by 1 - s_j - s_k.
        means, scales, others = data.expand_to_rows(
            jnp.stack([means, scales, jnp.maximum(counts - 2, 1)])
        )
        shifts = exponent * (weights / means - 1) / others
        factors = weights * scales * np.sqrt(_LAGUERRE_WEIGHTS)
        factors *= jnp.exp(_LAGUERRE_NODES * shifts)
    sums, sums_of_squares = data.sum_by_cluster(jnp.stack([factors, factors**2]))
    pair_totals = (sums**2 - sums_of_squares).sum(0) / 2
    mean_total = pair_totals @ data.cluster_weights / data.cluster_weights.sum()
    return PairWeights(factors / jnp.sqrt(mean_total), exponent)
