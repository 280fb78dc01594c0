"""Run one piece of sequential code well on both CPUs and accelerators.

A CPU wants one item at a time, in a loop compiled to machine code. A GPU wants
every item to take each step together.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.custom_batching import custom_vmap, sequential_vmap
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, Bool


def _get_known_platform() -> str | None:
    if (device := jax.config.jax_default_device) is not None:
        return getattr(device, "platform", device)
    return "cpu" if jax.default_backend() == "cpu" else None


def select_by_device(
    *args: Any, cpu: Callable[..., Any], other: Callable[..., Any]
) -> Any:
    """Call the schedule that suits the device. Both must give the same result."""
    if platform := _get_known_platform():  # then there is no need to trace both
        return (cpu if platform == "cpu" else other)(*args)
    return lax.platform_dependent(*args, cpu=cpu, default=other)


def run_native_loop(
    steps: int, step: Callable[[Array, Any, Any], Any], fixed: Any, state: Any
) -> Any:
    """Repeat `state = step(i, fixed, state)`; on a CPU, as one native function.

    XLA otherwise dispatches each operation of a loop on large buffers separately.
    It takes our request on trust, so `step` must keep to what its own small loops
    do: use all of `fixed`, hold no scatter or sort, and compute no array above
    100 kB, of which a native function would compute only one thread's share.
    """

    def loop(fixed: Any, state: Any) -> Any:
        return lax.fori_loop(0, steps, lambda i, state: step(i, fixed, state), state)

    @sequential_vmap  # batching would bring in scatters
    def native(fixed: Any, state: Any) -> Any:
        # The barriers keep neighbouring work out, and the arguments in use.
        state = jax.jit(loop)(*lax.optimization_barrier((fixed, state)))
        state = set_xla_metadata(state, xla_cpu_small_call="true", inlineable="false")
        return lax.optimization_barrier(state)

    if steps <= 1:
        return loop(fixed, state)
    return select_by_device(fixed, state, cpu=native, other=loop)


def map_over_batch(function: Callable[[Any], Any], batch: Any) -> Any:
    """Call `function(batch)`, which loops over the batch's first axis.

    A CPU runs that loop, which can reuse its buffers from item to item. Other
    devices give each item a loop of its own and run them in lockstep.
    """

    def apply_to_item(item: Any) -> Any:
        result = function(jax.tree.map(lambda leaf: leaf[None], item))
        return jax.tree.map(lambda leaf: leaf[0], result)

    return select_by_device(batch, cpu=function, other=jax.vmap(apply_to_item))


@custom_vmap
def reduce_any_over_batch(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """`flag`, or under `vmap` whether it is set anywhere in the batch.

    A loop whose length varies within a batch copies its whole state at each step.
    """
    return flag


@reduce_any_over_batch.def_vmap
def _reduce_batched_flags(
    _size: int, _batched: Any, flags: Array
) -> tuple[Array, bool]:
    return reduce_any_over_batch(flags.any()), False


# Scalar reads and writes without the bounds arithmetic of `array[index]`.
read_row = partial(
    lax.dynamic_index_in_dim, axis=0, keepdims=False, allow_negative_indices=False
)
write_row = partial(
    lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False
)
