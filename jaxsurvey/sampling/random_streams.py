"""Counter-based uniform numbers, which take a few instructions each."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray, UInt64


def create_stream(key: PRNGKeyArray) -> UInt64[Array, ""]:
    return jax.random.bits(key, dtype=jnp.uint64)


def draw_uniform(stream: UInt64[Array, ""], counter: Int[Array, "..."]) -> Array:
    """Output number `counter` of SplitMix64 (Steele, Lea and Flood 2014), in [0, 1).

    A Threefry call would cost more than the rest of a draw.
    """
    bits = stream + counter.astype(jnp.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return ((bits ^ (bits >> 31)) >> 11).astype(jnp.int64) * 2.0**-53


def choose_offset(stream: UInt64[Array, ""], position: Array, end: Array) -> Array:
    """The uniform offset, below `end - position`, of a shuffle's swap at `position`."""
    return (draw_uniform(stream, position) * (end - position)).astype(jnp.int64)
