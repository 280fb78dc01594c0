"""Domain means with the scale and degrees of freedom of their intervals."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsurvey.allocation.domains import (
    Domains,
    DomainTotals,
    Observations,
    compute_domain_totals,
    divide_or_zero,
)
from jaxsurvey.allocation.estimators import Strata
from jaxsurvey.core.execution import jit
from jaxsurvey.designs.independent_rows import compute_moment_df
from jaxsurvey.designs.satterthwaite import compute_effective_df

PerDomain = Float[Any, "domains outcomes"]


class DomainMeans(NamedTuple):
    """Estimates whose intervals are `estimate` +- t(`df`) `interval_factor` `se`.

    The factor is 1 except for prediction, whose `se` is the posterior's deviation.
    `relative_bias` is the separate ratio estimator's estimated bias, in units of the
    interval's scale. The covariance of disjoint domains is -sum(`shared` `shared`').
    """

    estimate: PerDomain
    se: PerDomain
    df: PerDomain
    interval_factor: PerDomain
    relative_bias: PerDomain
    shared: Float[Any, "domains strata outcomes"] | None


def _compute_residuals(
    method: str,
    strata: Strata,
    domains: Domains,
    sample: Observations,
    totals: DomainTotals,
) -> tuple[Array, Array, Array]:
    """Each row's root contribution to the variance, its correction, and its bias.

    The correction is the g-weight over sqrt(1 - leverage). The axes are (partition,
    row, outcome).
    """
    sums, stratum, x = totals.sums, sample.stratum, sample.x[:, None]
    count, n = strata.count[stratum], sums.n[stratum]
    scale = jnp.sqrt(count * (count - n) / (n * jnp.maximum(n - 1, 1)))
    correction, bias = jnp.ones_like(x), jnp.zeros_like(x)
    if method == "prediction":
        residual = (sample.y - sums.model_slope[stratum] * x) / x ** (strata.b / 2)
        root = (
            residual
            * divide_or_zero(totals.variances[0], sums.model_rss)[stratum] ** 0.5
        )
        # The posterior variance divides by n - 3, and Student's t allows for that.
        correction = jnp.sqrt(jnp.maximum(n - 3, 1) / jnp.maximum(n - 1, 1))
    elif method == "ratio":
        mean_x = sums.mean_x[stratum]
        residual = sample.y - sums.mean_y[stratum] / mean_x * x
        root, g_weight = scale * residual, strata.mean_x[stratum] / mean_x
        correction = g_weight * jnp.sqrt(divide_or_zero(n - 1, n - x / mean_x))
        bias = -(scale**2) / count * g_weight * residual * x / mean_x
    else:
        root = scale * (sample.y - sums.mean_y[stratum])
    if domains.is_split is None:
        return root[None], correction[None], bias[None]
    x = jnp.ones_like(x) if method == "horvitz_thompson" else x
    residual = sample.y - totals.ratio[sample.domain] * x
    leverage = count / n * x / totals.estimated_x[sample.domain]
    is_split = domains.is_split[sample.domain][..., None]
    return (
        jnp.where(is_split, scale * residual, root),
        jnp.where(is_split, divide_or_zero(1.0, 1 - leverage) ** 0.5, correction),
        jnp.where(is_split, 0.0, bias),
    )


def compute_domain_means(
    method: str, strata: Strata, domains: Domains, sample: Observations
) -> DomainMeans:
    """Estimate each outcome's mean in each domain, by a method of `FORMULAS`.

    The degrees of freedom are the fewer of Welch's over strata and those from the
    residuals' moments. A design-based estimate's are reduced further for leverage and
    bias, unless its interval would be less than 5% wider than with the design's count.
    """
    means, design_df = _compute_means_and_moments(method, strata, domains, sample)
    if method == "prediction":
        return means
    # On concrete data this runs in NumPy, which interpolates far faster than a trace.
    df = compute_effective_df(means.df, means.interval_factor**-2, design_df)
    return means._replace(
        df=df.clip(max=design_df), interval_factor=means.interval_factor**0
    )


@partial(jit, static_argnums=0)
def _compute_means_and_moments(
    method: str, strata: Strata, domains: Domains, sample: Observations
) -> tuple[DomainMeans, Array]:
    """The means with leverage and bias in `interval_factor`, and the design's df."""
    totals = compute_domain_totals(method, strata, domains, sample)
    root, correction, bias = _compute_residuals(method, strata, domains, sample, totals)
    domain_count, stratum_count = domains.counts.shape
    domain = jnp.where(sample.stratum < stratum_count, sample.domain, domain_count)
    corrected = root * correction
    terms = jnp.broadcast_arrays(
        root**2, corrected**2, corrected**3, corrected**4, bias
    )
    terms = jnp.broadcast_to(jnp.stack(terms, 2), (*domain.shape, 5, root.shape[-1]))
    plain, second, third, fourth, bias = jnp.unstack(
        jax.ops.segment_sum(
            terms.reshape(-1, *terms.shape[2:]), domain.ravel(), domain_count
        ),
        axis=1,
    )

    n, variance = totals.sums.n, totals.variances.sum(1)
    design_df = (domains.counts > 0) @ jnp.where(n < strata.count, n - 1, 0.0)
    shares = divide_or_zero(totals.variances, variance[:, None])
    welch_df = 1 / (shares**2 / jnp.maximum(n - 1, 1)).sum(1)
    df = jnp.minimum(compute_moment_df(second, third, fourth), welch_df)
    df = jnp.where(variance > 0, df, design_df)
    factor = jnp.where(variance > 0, jnp.sqrt((second + bias**2) / plain), 1.0)
    unit_count = domains.counts.sum(1)[:, None]
    means = DomainMeans(
        totals.totals / unit_count,
        jnp.sqrt(variance) / unit_count,
        df,
        factor,
        jnp.where(variance > 0, bias / jnp.sqrt(second), 0.0),
        None if totals.shared is None else totals.shared / unit_count[..., None],
    )
    return means, design_df
