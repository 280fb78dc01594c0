"""Helpers for code that runs both on NumPy arrays and under a JAX trace."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

# Up to this many groups, comparing each row with each group beats a scatter in XLA.
_MAX_COMPARED_GROUPS = 8
_MAX_FLATTENED_ROWS = 1024  # above this, a call for each row of a matrix is faster


def is_traced(*values: Any) -> bool:
    """Test whether any of `values` is a JAX tracer, whose content is unknown."""
    return any(type(v) is not np.ndarray and isinstance(v, Tracer) for v in values)


def get_namespace(*values: Any) -> Any:
    """Return `jax.numpy` if any leaf of `values` is a JAX array, and else NumPy."""
    for leaf in jax.tree.leaves(values):
        if type(leaf) is not np.ndarray and isinstance(leaf, jax.Array):
            return jnp
    return np


def may_hold(condition: Any) -> bool:
    """Test whether `condition` is true anywhere, or is unknown since it is traced."""
    return is_traced(condition) or bool(np.any(condition))


def always_holds(condition: Any) -> bool:
    """Test whether `condition` is known to be true everywhere."""
    return not is_traced(condition) and bool(np.all(condition))


def take(values: Any, index: Any) -> Any:
    """Index the last axis, also of a NumPy array by a tracer; not at all by None."""
    if index is None:
        return values
    if isinstance(values, np.ndarray) and isinstance(index, np.ndarray):
        return values.take(index, -1)
    return (jnp.asarray(values) if is_traced(index) else values)[..., index]


def sum_by(values: Any, index: Any, count: int) -> Any:
    """Add up the last axis by `index` into `count` floats; into one if it is None."""
    if index is None:
        return values.sum(-1, keepdims=True, dtype=float)
    if not isinstance(values, np.ndarray) or not isinstance(index, np.ndarray):
        values = jnp.asarray(values, float)
        if count <= _MAX_COMPARED_GROUPS:
            is_member = index == np.arange(count, dtype=index.dtype)[:, None]
            return jnp.where(is_member, values[..., None, :], 0.0).sum(-1)
        return jax.ops.segment_sum(values.T, index, count).T
    if values.size == len(index):
        return np.bincount(index, values.ravel(), count).reshape(*values.shape[:-1], -1)
    if len(index) > _MAX_FLATTENED_ROWS:
        return np.array([np.bincount(index, row, count) for row in values])
    indices = index + count * np.arange(len(values))[:, None]
    sums = np.bincount(indices.ravel(), values.ravel(), count * len(values))
    return sums.reshape(-1, count)


def fill_unused_rows(values: Any, row_mask: Any) -> Any:
    """Copy a used row over the others on the last axis, to keep derivatives finite."""
    if always_holds(row_mask):
        return values
    first = take(values, row_mask.argmax(keepdims=True))
    return get_namespace(values, row_mask).where(row_mask, values, first)
