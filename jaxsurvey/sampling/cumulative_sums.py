"""Sums over stratified samples of many sizes at once, from shared draws."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxsurvey.core.loops import read_row, run_native_loop, select_by_device, write_row
from jaxsurvey.sampling.parallel_shuffle import draw_all_units
from jaxsurvey.sampling.random_streams import create_stream
from jaxsurvey.sampling.sparse_shuffle import ShuffleState, create_shuffle, draw_unit

# From sample sizes and columns, which broadcast, to the sums over those samples.
type SumLookup = Callable[[Array, Any], Array]
type Reader = Callable[[SumLookup, Array], Any]
_BLOCK_SIZE = 16


def _take(values: Array, indices: Array) -> Array:
    return values.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _look_up_sums(sums: Array, row: Array, column: Any) -> Array:
    return _take(sums.ravel(), row * sums.shape[1] + column)


def _sum_sequentially(
    read: Reader,
    capacity: int,
    span: int,
    table: Array,
    edges: Array,
    streams: Array,
    sizes: Array,
) -> Any:
    """One draw after another, in buffers that every sample reuses."""

    def sum_sample(job: Array, fixed: tuple[Array, ...], state: tuple[Any, ...]) -> Any:
        table, edges, streams, sizes = fixed
        shuffle, units, sums, outputs = state
        # Finishing a stratum before the next keeps its rows in cache.
        stratum, replicate = lax.div(job, len(streams)), lax.rem(job, len(streams))
        stream, job_sizes = read_row(streams, replicate), read_row(sizes, job)
        start, end = read_row(edges, stratum), read_row(edges, stratum + 1)
        step_count = job_sizes.max().astype(jnp.int64)

        def draw_next(step: Array, state: tuple[ShuffleState, Array]) -> Any:
            shuffle, unit = draw_unit(state[0], stream, start + step, end, job)
            return shuffle, write_row(state[1], unit, step)

        def add_next(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            total = state[1] + read_row(table, read_row(units, step))
            return write_row(state[0], total, step + 1), total

        shuffle, units = lax.fori_loop(0, step_count, draw_next, (shuffle, units))
        sums, _ = lax.fori_loop(
            0, step_count, add_next, (sums, jnp.zeros(table.shape[1]))
        )
        values = read(partial(_look_up_sums, sums), job_sizes)
        outputs = jax.tree.map(partial(write_row, index=job), outputs, values)
        return shuffle, units, sums, outputs

    replicate_count, stratum_count = sizes.shape[:2]
    job_count, sums = (
        replicate_count * stratum_count,
        jnp.zeros((capacity + 1, table.shape[1])),
    )
    sizes = sizes.swapaxes(0, 1).reshape(job_count, *sizes.shape[2:])
    outputs = jax.tree.map(
        lambda leaf: jnp.zeros((job_count, *leaf.shape), leaf.dtype),
        jax.eval_shape(partial(read, partial(_look_up_sums, sums)), sizes[0]),
    )
    state = (
        create_shuffle(capacity, span),
        jnp.zeros(capacity, jnp.int32),
        sums,
        outputs,
    )
    *_, outputs = run_native_loop(
        job_count, sum_sample, (table, edges, streams, sizes), state
    )
    return jax.tree.map(
        lambda leaf: leaf.reshape(stratum_count, -1, *leaf.shape[1:]).swapaxes(0, 1),
        outputs,
    )


def _sum_in_blocks(
    read: Reader,
    capacity: int,
    span: int,
    table: Array,
    edges: Array,
    streams: Array,
    sizes: Array,
) -> Any:
    """All draws at once. Only the cumulative sums of whole blocks are stored."""
    block_count, zero_row = capacity // _BLOCK_SIZE + 1, len(table)
    table = jnp.pad(table, ((0, 1), (0, 0)))
    steps = jnp.arange(block_count * _BLOCK_SIZE)

    def sum_sample(stream: Array, start: Array, end: Array, sizes: Array) -> Any:
        units = draw_all_units(
            stream, start + steps, end, len(steps), origin=start, span=span
        )
        units = lax.optimization_barrier(
            jnp.where(steps < sizes.max(), units, zero_row)
        )
        blocks = units.reshape(block_count, _BLOCK_SIZE)[:-1]
        block_sums = reduce(jnp.add, (_take(table, rows) for rows in blocks.T))
        sums = jnp.cumulative_sum(block_sums, axis=0, include_initial=True)

        def look_up(size: Array, column: Any) -> Array:
            block = lax.div(size, jnp.asarray(_BLOCK_SIZE, size.dtype))
            total = _look_up_sums(sums, block, column)
            for offset in range(_BLOCK_SIZE - 1):
                step = block * _BLOCK_SIZE + offset
                row = jnp.where(step < size, _take(units, step), zero_row)
                total += _look_up_sums(table, row, column)
            return total

        return read(look_up, sizes)

    sum_strata = jax.vmap(sum_sample, (None, 0, 0, 0))
    return jax.vmap(sum_strata, (0, None, None, 0))(
        streams, edges[:-1], edges[1:], sizes
    )


def sum_nested_samples(
    keys: PRNGKeyArray,
    table: Float[Array, "units columns"],
    counts: Int[Array, " strata"],
    sizes: Int[Array, "replicates strata ..."],
    read: Reader,
    *,
    capacity: int,
    max_count: int,
) -> Any:
    """Add up the rows of `table` in the order in which each key draws them.

    The rows are sorted by stratum, and the draws are those of `stratified`. For each
    replicate and stratum, `read(look_up, sizes)` collects what it needs, where
    `look_up(n, column)` is the sum of that column over the first n rows drawn. No size
    may exceed `capacity`, and no count `max_count`. The result has replicates and
    strata as its first axes. `read` must keep to the rules of `run_native_loop`.
    """
    edges = jnp.cumulative_sum(counts.astype(jnp.int64), include_initial=True)
    return select_by_device(
        jnp.asarray(table),
        edges,
        jax.vmap(create_stream)(keys),
        jnp.asarray(sizes),
        cpu=partial(_sum_sequentially, read, capacity, max_count),
        other=partial(_sum_in_blocks, read, capacity, max_count),
    )
