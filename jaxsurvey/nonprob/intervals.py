"""Degrees of freedom and interval limits of a mean, in NumPy or JAX."""

from typing import Any, NamedTuple

from jaxsurvey.core.confidence_intervals import compute_logit_limits
from jaxsurvey.designs.independent_rows import compute_moment_df, limit_df_by_imbalance
from jaxsurvey.designs.satterthwaite import compute_effective_df
from jaxsurvey.nonprob.means import LinearisedMean


class IntervalShape(NamedTuple):
    """What the limits of a mean depend on, beside its standard error and df."""

    is_share: bool
    effective_size: Any  # Kish's, of the volunteers


def compute_variance_and_df(
    mean: LinearisedMean,
    scale: Any,
    reference_variance: Any,
    reference_df: Any,
    design_df: Any,
    is_share: bool,
) -> tuple[Any, Any]:
    """Add the volunteers' Poisson variance to the reference's, and compute the df."""
    influence = mean.gradient.volunteers[: len(scale)]
    roots = scale.__array_namespace__().sqrt(scale) * influence
    squares = roots**2
    variance = squares.sum() + reference_variance
    third_moment = 0.0 if is_share else squares @ roots  # the logit removes skewness
    df = compute_moment_df(
        variance, third_moment, squares @ squares, reference_variance, reference_df
    )
    df = limit_df_by_imbalance(df, variance, mean.imbalance)
    return variance, compute_effective_df(df, 1.0, design_df)


def compute_mean_limits(
    estimate: Any, margin: Any, shape: IntervalShape, level: float
) -> tuple[Any, Any]:
    """Compute symmetric limits, on the logit scale for a share.

    A share of exactly 0 or 1 has the Clopper-Pearson limits for the effective size.
    """
    lower, upper = estimate - margin, estimate + margin
    if not shape.is_share:
        return lower, upper
    xp = estimate.__array_namespace__()
    is_zero, is_one = xp.abs(estimate) <= 1e-12, xp.abs(estimate - 1) <= 1e-12
    is_interior = (estimate > 1e-12) & (estimate < 1 - 1e-12)
    limits = compute_logit_limits(xp.where(is_interior, estimate, 0.5), margin)
    bound = ((1 - level) / 2) ** (1 / shape.effective_size)
    cases = [is_zero, is_one, is_interior]
    return (
        xp.select(cases, [0.0, bound, limits[0]], lower),
        xp.select(cases, [1 - bound, 1.0, limits[1]], upper),
    )
