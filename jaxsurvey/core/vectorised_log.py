"""Logarithms that vectorise. XLA's call the C library for each double on a CPU.

The bodies must have the right derivatives too: for a second derivative through a
loop, JAX drops the custom rules.
"""

from math import log, sqrt

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

_ROOT_HALF = int(np.float64(sqrt(0.5)).view(np.int64))


@jax.custom_jvp
@jax.jit
def log1p(x: Array) -> Array:
    """log(1 + x) for doubles 0 <= x < 1e307, to a few units in the last place."""
    # 1 + x = 2^exponent m, with m between the roots of 1/2 and 2.
    bits = lax.bitcast_convert_type(1 + x, jnp.int64)
    exponent = (bits - _ROOT_HALF) >> 52
    m = (1 + x) * lax.bitcast_convert_type((1024 - exponent) << 52, jnp.float64) / 2
    excess = jnp.where(exponent == 0, x, m - 1)
    s, series = excess / (2 + excess), 0.0
    for odd in range(21, 0, -2):
        series = series * (s * s) + 2 / odd
    value = exponent.astype(jnp.int32) * log(2) + s * series
    return jnp.where(x < jnp.inf, value, x)


log1p.defjvps(lambda change, _, x: change * (1 / (1 + x)))


@jax.custom_jvp
@jax.jit
def softplus(eta: Array) -> Array:
    """As `jax.nn.softplus`, whose derivatives would each cost a logarithm."""
    above = jnp.where(eta > 0, eta, 0.0)
    return above + log1p(jnp.exp(eta - 2 * above))


softplus.defjvps(lambda change, _, eta: change * jax.nn.sigmoid(eta))
