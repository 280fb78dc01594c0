"""Splittable random streams, on the counter-based generator of `sampling`.

Each use of `jax.random` compiles a loop of its own, and the samplers here have dozens.
"""

from collections.abc import Callable
from math import gcd, prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, UInt64

from jaxsurvey.sampling.random_streams import create_stream, draw_uniform


class Stream(NamedTuple):
    """A seed. Like a JAX key, it serves one draw or one split."""

    seed: UInt64[Array, "..."]

    @classmethod
    def from_key(cls, key: PRNGKeyArray) -> Stream:
        return cls(create_stream(key))

    def to_key(self) -> PRNGKeyArray:
        return jax.random.key(self.seed)

    def draw_uniform(self, *shape: int) -> Array:
        """Uniform numbers strictly between 0 and 1."""
        counters = jnp.arange(1, prod(shape) + 1).reshape(shape)
        return jnp.maximum(draw_uniform(self.seed, counters), 2.0**-54)

    def draw_exponential(self, *shape: int) -> Array:
        return -jnp.log(self.draw_uniform(*shape))

    def draw_normal(self, *shape: int) -> Array:
        return 2**0.5 * jax.lax.erf_inv(2 * self.draw_uniform(*shape) - 1)

    def spawn(self, *shape: int) -> Stream:
        """An array of new streams, to map over."""
        seeds = (self.draw_uniform(*shape) * 2.0**53).astype(jnp.uint64)
        # Without the barrier, XLA would recompute a seed for every number drawn.
        return Stream(jax.lax.optimization_barrier(seeds))

    def split(self, count: int = 2) -> list[Stream]:
        return [Stream(seed) for seed in jnp.unstack(self.spawn(count).seed)]


def map_draws(
    function: Callable[[Stream, Any], Any], stream: Stream, draws: Any
) -> Any:
    """Call `function(stream, draw)` for each draw, and keep the axes (chain, draw)."""
    shape = jax.tree.leaves(draws)[0].shape[:2]
    count = prod(shape)
    draws = jax.tree.map(lambda leaf: leaf.reshape(count, *leaf.shape[2:]), draws)
    result = jax.lax.map(
        lambda pair: function(*pair),
        (stream.spawn(count), draws),
        batch_size=gcd(count, 100),
    )
    return jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), result)
