"""Interval limits on a bounded scale."""

from typing import Any

import numpy as np


def compute_log_limits(
    values: Any, margin: Any, positive: Any = True
) -> tuple[Any, Any]:
    """On the log scale where `positive`, and else symmetric; NumPy or JAX."""
    xp = values.__array_namespace__()
    factor = xp.exp(xp.minimum(margin / xp.where(values > 0, values, xp.nan), 700))
    return (
        xp.where(positive, values / factor, values - margin),
        xp.where(positive, values * factor, values + margin),
    )


def compute_logit_limits(shares: np.ndarray, margin: np.ndarray) -> tuple[Any, Any]:
    """An interval for the log odds, mapped back to lie within 0 to 1."""
    with np.errstate(all="ignore"):
        lower, upper = compute_log_limits(
            shares / (1 - shares), margin / (1 - shares) ** 2
        )
        return 1 / (1 + 1 / lower), 1 / (1 + 1 / upper)
