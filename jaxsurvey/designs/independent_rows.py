"""Degrees of freedom of a total over independently selected rows."""

from typing import Any

from jaxsurvey.designs.satterthwaite import compute_effective_df

# (z^4 + 2 z^2 - 3) / 18 divided by (z^2 + 1) / 4 at z = 1.96: the two-sided Edgeworth
# correction for a squared skewness of one, expressed as a reciprocal of t's df.
_SKEWNESS_COEFFICIENT = 0.89
_IMBALANCE_FACTOR = 1.25


def compute_moment_df(
    variance: Any,
    third_moment: Any,
    fourth_moment: Any,
    reference_variance: Any = 0.0,
    reference_df: Any = float("inf"),
) -> Any:
    """Compute Welch's degrees of freedom with a skewness term, in NumPy or JAX::

        1 / df = sum(u^4) / V^2 + 0.89 sum(u^3)^2 / V^3 + (V_r / V)^2 / df_r

    Parameters
    ----------
    variance
        The total variance V.
    third_moment, fourth_moment
        sum(u^3) and sum(u^4), where u^2 is one row's contribution to V.
    reference_variance, reference_df
        The part V_r of V that comes from a reference survey, and that survey's df.

    Returns
    -------
    array
        Degrees of freedom between 1 and 1e12.
    """
    variance = variance + (variance == 0)
    reciprocal = (
        fourth_moment / variance / variance
        + _SKEWNESS_COEFFICIENT * (third_moment / variance) ** 2 / variance
        + (reference_variance / variance) ** 2 / (reference_df + 1e-300)
    )
    return 1 / reciprocal.clip(1e-12, 1.0)


def limit_df_by_imbalance(df: Any, variance: Any, imbalance: Any) -> Any:
    """Lower `df` until the 95% margin is at least 1.25 times `imbalance`.

    `imbalance` estimates the error that volunteers show against their reference, and
    that their variance misses when they lack the largest weights. The factor was
    chosen by simulation.
    """
    required = (_IMBALANCE_FACTOR * imbalance / 1.96) ** 2
    bias = (variance + 1e-300) / (required.clip(min=variance) + 1e-300)
    return compute_effective_df(float("inf") + 0 * bias, bias).clip(max=df)
