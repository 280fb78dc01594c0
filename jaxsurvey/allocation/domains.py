"""Means of domains: their estimators, and their variances as functions of the sizes.

A domain that consists of whole strata, apart from units counted in a census, uses the
estimator of each stratum. A domain that splits a sampled stratum uses the combined
ratio of the outcome to the size, or to 1 where the estimator makes no use of size.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxsurvey.allocation import estimators, methods
from jaxsurvey.allocation.estimators import Formula, Strata, sampling_variance
from jaxsurvey.allocation.methods import Loss, PosteriorLoss
from jaxsurvey.allocation.priors import Prior, add_prior
from jaxsurvey.allocation.sufficient_statistics import Sums, compute_sample_sums
from jaxsurvey.core.execution import jit

PerCell = Float[Any, "domains strata ..."]
FORMULAS: dict[str, Formula] = {
    "ratio": estimators.estimate_ratio_totals,
    "horvitz_thompson": estimators.estimate_expansion_totals,
    "prediction": estimators.predict_totals,
}


class Domains(NamedTuple):
    """The frame's unit count and total size in each cell of domain and stratum.

    `is_split` marks the domains that hold part of a sampled stratum. It is None if no
    domain holds part of any stratum, which saves the sums by cell.
    """

    counts: PerCell
    total_x: PerCell
    is_split: Bool[Any, " domains"] | None

    @property
    def is_whole(self) -> Bool[Any, "domains strata"]:
        """Whether a domain holds the whole stratum. The first is the population."""
        return self.counts == self.counts[0]


def count_required_pilot_units(domains: Domains, is_census: Any) -> PerCell:
    """A split domain needs a variance in each of its cells in a sampled stratum."""
    assert domains.is_split is not None
    return domains.counts.clip(max=2) * domains.is_split[:, None] * ~is_census


class Observations(NamedTuple):
    """A pilot or a sample. Rows whose `stratum` is past the last are padding.

    `domain` has a row for each partition into domains, starting with the population.
    """

    x: Float[Any, " units"]
    y: Float[Any, "units outcomes"]
    stratum: Int[Any, " units"]
    domain: Int[Any, "partitions units"]

    def compute_sums(self, strata: Strata) -> Sums:
        return compute_sample_sums(
            self.x[:, None], self.y, strata.b, self.stratum, len(strata.count)
        )


class _CellMoments(NamedTuple):
    """The sample's count, means and centred sums of products in each cell."""

    count: PerCell
    mean_x: PerCell
    mean_y: PerCell
    xx: PerCell
    xy: PerCell
    yy: PerCell

    def compute_squares_about(self, ratio: Array) -> PerCell:
        """The centred sum of squares of y - ratio x."""
        return jnp.maximum(self.yy - 2 * ratio * self.xy + ratio**2 * self.xx, 0)


def _compute_cell_moments(
    sample: Observations, domains: Domains, uses_size: bool
) -> _CellMoments:
    domain_count, stratum_count = domains.counts.shape
    cell_count, partition_count = domain_count * stratum_count, len(sample.domain)
    cell = sample.domain * stratum_count + sample.stratum
    cell = jnp.where(sample.stratum < stratum_count, cell, cell_count).ravel()
    x = sample.x if uses_size else jnp.ones_like(sample.x)
    x, y = (jnp.tile(values, (partition_count, 1)) for values in (x[:, None], sample.y))
    sum_cells = partial(jax.ops.segment_sum, segment_ids=cell, num_segments=cell_count)
    count = sum_cells(jnp.ones_like(x))
    mean_x, mean_y = (sum_cells(values) / jnp.maximum(count, 1) for values in (x, y))
    x, y = x - mean_x[cell], y - mean_y[cell]
    fields = count, mean_x, mean_y, *map(sum_cells, (x * x, x * y, y * y))
    return _CellMoments(*(f.reshape(domain_count, stratum_count, -1) for f in fields))


def divide_or_zero(numerator: Any, denominator: Array) -> Array:
    return jnp.where(denominator > 0, numerator / denominator, 0.0)


class DomainTotals(NamedTuple):
    """Estimated totals, and each stratum's contribution to their variances.

    The covariance of two disjoint domains is -sum(`shared` `shared`') over the strata.
    `ratio` and its denominator `estimated_x` apply to split domains.
    """

    totals: Float[Any, "domains outcomes"]
    variances: Float[Any, "domains strata outcomes"]
    shared: Float[Any, "domains strata outcomes"] | None
    ratio: Float[Any, "domains outcomes"]
    estimated_x: Float[Any, "domains 1"]
    sums: Sums


def compute_domain_totals(
    method: str, strata: Strata, domains: Domains, sample: Observations
) -> DomainTotals:
    """Estimate each outcome's total in each domain by `method`, a key of `FORMULAS`."""
    sums, is_whole = sample.compute_sums(strata), domains.is_whole[..., None]
    totals, variances = FORMULAS[method](strata, sums)
    totals = jnp.where(is_whole, totals, 0.0).sum(1)
    variances = jnp.where(is_whole, variances, 0.0)
    if domains.is_split is None:
        no_ratio = jnp.zeros_like(totals)
        return DomainTotals(totals, variances, None, no_ratio, no_ratio + 1, sums)

    uses_size = method != "horvitz_thompson"
    cells = _compute_cell_moments(sample, domains, uses_size)
    expanded_count = cells.count * strata.count / sums.n
    totals += jnp.where(is_whole, 0.0, cells.count * cells.mean_y).sum(1)
    known_x = (domains.total_x if uses_size else domains.counts).sum(1)[:, None, None]
    estimated_x = (expanded_count * cells.mean_x).sum(1, keepdims=True)
    ratio = (expanded_count * cells.mean_y).sum(1, keepdims=True) / estimated_x
    residual = cells.mean_y - ratio * cells.mean_x
    squares = cells.compute_squares_about(ratio)
    squares += cells.count * (1 - cells.count / sums.n) * residual**2
    factor = sampling_variance(strata.count, sums.n, (known_x / estimated_x) ** 2)
    factor = jnp.where(sums.n == strata.count, 0.0, factor / (sums.n - 1))
    shared = cells.count * residual * jnp.sqrt(factor / sums.n)
    is_split = domains.is_split[:, None, None]
    return DomainTotals(
        jnp.where(is_split[:, 0], (ratio * known_x)[:, 0], totals),
        jnp.where(is_split, factor * squares, variances),
        jnp.where(is_split, shared, 0.0),
        ratio[:, 0],
        estimated_x[:, 0],
        sums,
    )


class Forecast(NamedTuple):
    """Each total, and its variance in terms of `convex_program.Basis`, before sampling.

    `loss` is the variance of each stratum's own total, with outcomes on its last axis.
    """

    totals: Float[Any, "domains outcomes"]
    variances: Float[Any, "4 domains outcomes strata"]
    loss: Loss

    def compute_variances(self, basis_values: Any) -> Float[Any, "domains outcomes"]:
        return (self.variances * basis_values[:, None, None]).sum((0, 3))


@partial(jit, static_argnums=0)
def compute_forecast(
    method: str,
    strata: Strata,
    domains: Domains,
    pilot: Observations,
    prior: Prior | None = None,
) -> Forecast:
    """What a pilot and a prior predict for the estimator that suits `method`."""
    sums = pilot.compute_sums(strata)
    sums = sums if prior is None else add_prior(sums, prior, strata)
    loss = methods.compute_expected_loss(method, strata, sums)
    uses_size = method not in methods.METHODS_WITHOUT_SIZE
    if method == "bayes":
        slope = sums.model_slope
    else:
        slope = sums.mean_y / (sums.mean_x if uses_size else strata.mean_x)
    # A take-all stratum without pilot units gets the ratio of the other strata.
    observed_x = jnp.where(sums.n > 0, strata.count * strata.mean_x, 0.0)
    slope = jnp.where(sums.n > 0, slope, 0.0)
    pooled_slope = divide_or_zero((observed_x * slope).sum(0), observed_x.sum(0))
    slope = jnp.where(sums.n > 0, slope, pooled_slope)
    totals = domains.total_x[..., None] * slope

    zero = jnp.zeros_like(slope)
    if isinstance(loss, PosteriorLoss):
        coefficients = jnp.stack([zero, zero, loss.noise, loss.slope])
    else:
        coefficients = jnp.stack([zero, loss.variance, zero, zero])
    variances = coefficients.swapaxes(1, 2)[:, None] * domains.is_whole[:, None]
    if domains.is_split is not None:
        cells = _compute_cell_moments(pilot, domains, uses_size)
        counts = domains.counts[..., None]
        known_x = domains.total_x[..., None] if uses_size else counts
        is_split = domains.is_split[:, None, None]
        cell_totals = known_x * divide_or_zero(cells.mean_y, cells.mean_x)
        totals = jnp.where(is_split & (cells.count > 0), cell_totals, totals)
        ratio = totals.sum(1, keepdims=True) / known_x.sum(1, keepdims=True)
        within = divide_or_zero(cells.compute_squares_about(ratio), cells.count - 1)
        between = divide_or_zero((totals - ratio * known_x) ** 2, counts)
        squares = (counts - 1) * within + (1 - counts / strata.count) * between
        if isinstance(loss, PosteriorLoss):  # the posterior mean of a variance
            squares *= (sums.n - 1) / jnp.maximum(sums.n - 3, 1)
        design = divide_or_zero(squares, strata.count - 1).swapaxes(1, 2)
        design = np.eye(4)[1, :, None, None, None] * design
        variances = jnp.where(is_split, design, variances)
    return Forecast(totals.sum(1), variances, loss)
