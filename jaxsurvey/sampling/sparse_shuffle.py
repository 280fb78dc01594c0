"""A Fisher-Yates shuffle that stores only the positions it has disturbed.

Drawing n of N units takes time and memory in proportion to n. The first k draws
are a simple random sample for every k, so samples of several sizes can share them.
"""

from dataclasses import replace

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, UInt64

from jaxsurvey.core.loops import read_row, write_row
from jaxsurvey.sampling.random_streams import choose_offset

_MAX_SLOTS_PER_DRAW = 128


class ShuffleState(eqx.Module):
    """An open-addressed hash table from a position to the unit now standing there.

    A tag is the position plus the round times 2**32. Tags of earlier rounds count
    as empty, so a new round starts without clearing the table.
    """

    tags: Int[Array, " slots"]
    units: Int[Array, " slots"]
    # The last draw's slot, tag and unit, stored when the next begins. If a step
    # read the table and then wrote to it, XLA would copy the table at every step.
    pending: tuple[Array, Array, Array]
    can_collide: bool = eqx.field(static=True)


def create_shuffle(draws: int, span: int | None = None) -> ShuffleState:
    """A state for up to `draws` draws a round, among `span` adjacent positions.

    The table is at most a quarter full. If a slot for every position is affordable
    it gets one, and no lookup has to search.
    """
    can_collide = span is None or span > _MAX_SLOTS_PER_DRAW * draws
    slots = 1 << (4 * draws if span is None or can_collide else span).bit_length()
    no_pending = jnp.int64(0), jnp.int64(-1), jnp.int32(0)
    tags, units = jnp.full(slots, -1, jnp.int64), jnp.zeros(slots, jnp.int32)
    return ShuffleState(tags, units, no_pending, can_collide)


def _look_up(
    shuffle: ShuffleState, position: Array, first_tag: Array
) -> tuple[Array, Array]:
    """The slot for `position`, and the unit that stands there."""
    tag, last_slot = first_tag + position, shuffle.tags.size - 1

    def holds_another(slot: Array) -> Array:
        stored_tag = read_row(shuffle.tags, slot)
        return (stored_tag >= first_tag) & (stored_tag != tag)

    slot = position & last_slot
    if shuffle.can_collide:
        slot = lax.while_loop(holds_another, lambda slot: (slot + 1) & last_slot, slot)
    moved = read_row(shuffle.tags, slot) == tag
    return slot, jnp.where(
        moved, read_row(shuffle.units, slot), position.astype(jnp.int32)
    )


def draw_unit(
    shuffle: ShuffleState,
    stream: UInt64[Array, ""],
    position: Int[Array, ""],
    end: Int[Array, ""],
    round_number: Int[Array, ""] | int = 0,
) -> tuple[ShuffleState, Int[Array, ""]]:
    """Draw one of the units at `position` to `end - 1`; next use `position + 1`."""
    slot, tag, unit = shuffle.pending
    tags, units = (
        write_row(shuffle.tags, tag, slot),
        write_row(shuffle.units, unit, slot),
    )
    shuffle = replace(shuffle, tags=tags, units=units)

    first_tag = jnp.int64(round_number) << 32
    chosen = position + choose_offset(stream, position, end)
    _, displaced = _look_up(shuffle, position, first_tag)
    slot, unit = _look_up(shuffle, chosen, first_tag)
    return replace(shuffle, pending=(slot, first_tag + chosen, displaced)), unit
