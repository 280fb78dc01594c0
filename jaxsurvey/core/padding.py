"""Geometric bucket sizes, so that inputs of similar length share compiled code."""

from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from jaxsurvey.core.tracing import is_traced

_WIDE = 1 << 8, 1 << 11, 1 << 13, 1 << 15, 1 << 17


def compute_padded_length(count: int) -> int:
    """The padded length for `count` rows.

    Buckets double while padding is cheaper than compiling, then grow by quarters.

    >>> [compute_padded_length(n) for n in (1, 300, 70_000, 1_000_000)]
    [256, 512, 81920, 1048576]
    """
    power = max(256, 1 << (count - 1).bit_length())
    step = power if power <= 1 << 16 else power // 8
    return max(1, -(-count // step)) * step


def compute_coarse_length(count: int) -> int:
    """As `bucket`, for work of a few passes, beside which compiling is dear.

    >>> [compute_coarse_length(n) for n in (1, 300, 3000, 10_000, 70_000, 300_000)]
    [256, 2048, 8192, 32768, 131072, 327680]
    """
    return next(
        (length for length in _WIDE if count <= length), compute_padded_length(count)
    )


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike = float) -> np.ndarray:
    """An array on a 64-byte boundary, which JAX on a CPU uses without a copy."""
    size = prod(shape) * np.empty(0, dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def pad(
    values: Any,
    length: int,
    fill: float | None = None,
    dtype: DTypeLike | None = None,
) -> Any:
    """Lengthen the last axis with `fill`, or else with copies of its first entry.

    Copies keep logarithms and gradients finite where a zero weight would not.
    """
    *others, count = values.shape
    if is_traced(values):
        values = values.astype(dtype or values.dtype)
        if count == length:
            return values
        first = values[..., :1] if fill is None else np.asarray(fill, values.dtype)
        tail = jnp.broadcast_to(first, (*others, length - count))
        return jnp.concatenate([values, tail], -1)
    padded = allocate_aligned((*others, length), dtype or values.dtype)
    padded[..., :count] = values
    padded[..., count:] = values[..., :1] if fill is None else fill
    return padded
