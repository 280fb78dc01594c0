"""Student's t quantile for traced degrees of freedom."""

from functools import lru_cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpy.polynomial import Chebyshev, Polynomial
lazy from scipy.special import stdtrit

_DEGREE = 24


@lru_cache(maxsize=64)
def _fit_coefficients(level: float) -> np.ndarray:
    """Interpolate the log quantile as a polynomial in 2 / df - 1, for `polyval`."""
    series = Chebyshev.interpolate(
        lambda x: np.log(-stdtrit(2 / (x + 1), (1 - level) / 2)), _DEGREE
    )
    return series.convert(kind=Polynomial).coef[::-1]


def compute_t_quantile(level: float, df: Any) -> Array:
    """Compute a central interval's half-width in standard errors; NaN if `df` < 1.

    SciPy's quantile is interpolated in 1 / df while tracing. That agrees with it to
    1e-10, and costs a replicate a few multiplications where `betaincinv` iterates.
    """
    df = jnp.asarray(df, float)
    log_quantile = jnp.polyval(_fit_coefficients(level), 2 / df - 1, unroll=_DEGREE + 1)
    return jnp.where(df > 1 - 1e-9, jnp.exp(log_quantile), jnp.nan)
