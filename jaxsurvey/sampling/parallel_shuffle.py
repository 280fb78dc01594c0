"""All draws of a Fisher-Yates shuffle at once, for devices that dislike long loops.

Each step's random position is known in advance. A step receives the unit that the
latest earlier step moved to that position, which one sort and a few gathers identify.
The units are exactly those of `sparse_shuffle`.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, UInt64

from jaxsurvey.core.loops import reduce_any_over_batch
from jaxsurvey.sampling.random_streams import choose_offset

Steps = Int[Array, " steps"]


def _find_previous_steps(values: Steps, value_limit: int) -> Steps:
    """For each step, the latest earlier one with an equal value, or else -1."""
    step_count = len(values)
    bit_count = (step_count - 1).bit_length()
    dtype = jnp.int32 if value_limit << bit_count <= 2**31 else jnp.int64
    keys = values.astype(dtype) << bit_count | jnp.arange(step_count, dtype=dtype)
    keys = lax.sort(keys, is_stable=False)
    steps = (keys & ((1 << bit_count) - 1)).astype(jnp.int32)
    is_repeated = keys[1:] >> bit_count == keys[:-1] >> bit_count
    previous = jnp.where(is_repeated, steps[:-1], -1)
    return (
        jnp.full(step_count, -1, jnp.int32)
        .at[steps[1:]]
        .set(previous, mode="promise_in_bounds", unique_indices=True)
    )


def draw_all_units(
    stream: UInt64[Array, ""],
    positions: Steps,
    ends: Steps,
    stop_steps: Int[Array, "..."] | int,
    *,
    origin: Int[Array, ""] | int = 0,
    span: int = 2**31,
) -> Steps:
    """Draw at each step one of the units at `positions` to `ends - 1`.

    A stratum's steps are adjacent, have consecutive `positions`, and end before their
    value of `stop_steps`. Every unit lies within `span` of `origin`. Steps past the end
    of their stratum return arbitrary units.
    """
    steps = jnp.arange(len(positions), dtype=jnp.int32)
    offsets = jnp.maximum(choose_offset(stream, positions, ends), 0).astype(jnp.int32)
    positions = (positions - origin).astype(jnp.int32)
    chosen = jnp.minimum(positions + offsets, span - 1)
    # A step moves the unit at its own position, perhaps put there by an earlier step.
    is_moved_again = (offsets > 0) & (offsets < stop_steps - steps)
    destinations = jnp.where(is_moved_again, steps + offsets, len(steps))
    writers = (
        jnp.full(len(steps), -1, jnp.int32).at[destinations].max(steps, mode="drop")
    )
    parents = jnp.where(writers < 0, steps, writers)

    def jump_pointers(state: tuple[Steps, Array]) -> tuple[Steps, Array]:
        ancestors = state[0].at[state[0]].get(mode="promise_in_bounds")
        return ancestors, reduce_any_over_batch((ancestors != state[0]).any())

    state = parents, jnp.array(True)
    roots, _ = lax.while_loop(lambda state: state[1], jump_pointers, state)
    previous = _find_previous_steps(chosen, span)
    units = jnp.where(previous < 0, chosen, positions[roots[jnp.maximum(previous, 0)]])
    return (units + origin).astype(jnp.int32)
