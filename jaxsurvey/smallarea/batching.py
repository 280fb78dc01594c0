"""Evaluate bootstrap replicates or quadrature nodes in vectorised blocks."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_BLOCK_ELEMENTS = 1 << 14  # so that a block's temporary arrays stay in a CPU's cache


def accumulate_in_blocks(
    function: Callable[[Any], tuple[Any, Any]], inputs: Any, row_count: int
) -> tuple[Any, Any]:
    """Map `function` over the first axis of `inputs`, tracing it once.

    `function` returns two pytrees. The first is summed, so its memory does not grow
    with the inputs, and the second is stacked. `row_count` is the length of the
    arrays on which it works.
    """
    count = len(jax.tree.leaves(inputs)[0])
    block_count = -(-count // max(1, _BLOCK_ELEMENTS // row_count))
    block_size = -(-count // block_count)
    indices = jnp.arange(block_count * block_size).reshape(block_count, block_size)

    @jax.jit  # caches the trace between `eval_shape` and `scan`
    def evaluate_block(indices: jax.Array) -> tuple[Any, Any]:
        block = jax.tree.map(lambda leaf: leaf[jnp.minimum(indices, count - 1)], inputs)
        terms, outputs = jax.vmap(function)(block)

        def sum_valid(term: jax.Array) -> jax.Array:
            is_valid = (indices < count).reshape(-1, *[1] * (term.ndim - 1))
            return jnp.where(is_valid, term, 0).sum(0)

        return jax.tree.map(sum_valid, terms), outputs

    if block_count == 1:
        return evaluate_block(indices[0])

    def add_block(sums: Any, indices: jax.Array) -> tuple[Any, Any]:
        terms, outputs = evaluate_block(indices)
        return jax.tree.map(jnp.add, sums, terms), outputs

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(evaluate_block, indices[0])[0])
    sums, outputs = lax.scan(add_block, zeros, indices)
    return sums, jax.tree.map(
        lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:count], outputs
    )
