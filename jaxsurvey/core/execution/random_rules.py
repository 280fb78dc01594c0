"""NumPy rules for JAX's default random keys, which give the same bits as XLA.

A key is stored as one 64-bit integer, so that key arrays keep their logical shape and
the rules for slicing and looping apply to them unchanged.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jaxsurvey.core.execution.rules import (
    Rule,
    UnsupportedPrimitiveError,
    get_output_type,
)

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def create_key(seed: int) -> jax.Array:
    """Return the 64-bit `jax.random.key(seed)`, without compiling anything."""
    words = _unpack_keys(np.uint64(seed))
    return jax.random.wrap_key_data(jax.device_put(words), impl="threefry2x32")


def is_key(dtype: Any) -> bool:
    return not isinstance(dtype, np.dtype)


def get_storage_dtype(dtype: Any) -> np.dtype:
    if not is_key(dtype):
        return dtype
    if str(dtype) != "key<fry>" or not jax.config.jax_threefry_partitionable:
        raise UnsupportedPrimitiveError(f"values of type {dtype}")
    return np.dtype(np.uint64)


def _join_words(high: Any, low: Any) -> Any:
    return high.astype(np.uint64) << 32 | low


def _split_words(values: Any) -> tuple[Any, Any]:
    return (values >> 32).astype(np.uint32), values.astype(np.uint32)


def pack_keys(words: Any) -> Any:
    return _join_words(*np.unstack(np.asarray(words), axis=-1))


def _unpack_keys(keys: Any) -> Any:
    return np.stack(_split_words(keys), -1)


def _compute_threefry(keys: Any, counters: Any) -> tuple[Any, Any]:
    """Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw 2011)."""
    schedule = [*_split_words(keys)]
    schedule.append(schedule[0] ^ schedule[1] ^ np.uint32(0x1BD11BDA))
    high, low = _split_words(counters)
    high, low = high + schedule[0], low + schedule[1]
    for block in range(1, 6):
        for rotation in _ROTATIONS[(block - 1) % 2]:
            high = high + low
            low = (low << rotation | low >> (32 - rotation)) ^ high
        high = high + schedule[block % 3]
        low = low + (schedule[(block + 1) % 3] + block)
    return high, low


def _build_generator(equation: JaxprEqn) -> Callable[..., Any]:
    """Hash consecutive counters, which gives both new keys and random bits."""
    params, shape = equation.params, equation.params["shape"]
    if params.get("num_streams", 1) != 1:
        raise UnsupportedPrimitiveError("random_bits with several streams")
    dtype = get_storage_dtype(get_output_type(equation).dtype)

    def generate(keys: Any) -> Any:
        counters = np.arange(prod(shape), dtype=np.uint64).reshape(shape)
        high, low = _compute_threefry(keys[..., *[None] * len(shape)], counters)
        is_wide = dtype == np.uint64
        values = _join_words(high, low) if is_wide else (high ^ low).astype(dtype)
        return [values] if equation.primitive.multiple_results else values

    return generate


def _fold_in(keys: Any, data: Any) -> Any:
    return _join_words(*_compute_threefry(keys, data.astype(np.uint64)))


def _seed_keys(seeds: Any) -> Any:
    return seeds.astype(f"u{max(seeds.dtype.itemsize, 4)}").astype(np.uint64)


RULES: dict[str, Rule] = {
    "random_seed": lambda _: _seed_keys,
    "random_wrap": lambda _: pack_keys,
    "random_unwrap": lambda _: _unpack_keys,
    "random_fold_in": lambda _: _fold_in,
    "random_split": _build_generator,
    "random_bits": _build_generator,
}
