"""NumPy rules for gathers, scatters and dynamic slices, with XLA's bounds rules.

A window that starts out of range is moved into range, or else filled (gather) or
dropped (scatter), as the primitive's mode says.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn
from jax.lax import GatherScatterMode

from jaxsurvey.core.execution.rules import (
    Rule,
    UnsupportedPrimitiveError,
    get_input_type,
    get_output_type,
)


def _build_locator(
    equation: JaxprEqn,
    result_shape: Sequence[int],
    window_axes: Sequence[int],
    collapsed_axes: Sequence[int],
    indexed_axes: Sequence[int],
    batch_axes: Sequence[tuple[int, int]],
) -> Callable[[Any], tuple[Any, Any]]:
    """Build a map from start indices to positions in the flattened operand.

    `window_axes` are axes of the result; `collapsed_axes` and `indexed_axes` are axes
    of the operand; `batch_axes` pairs an operand axis with an axis of the indices.
    The map also returns the mask of windows in range, or None if all are.
    """
    shape, axes = get_input_type(equation).shape, range(len(result_shape))
    strides = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
    unsliced = {*collapsed_axes, *(axis for axis, _ in batch_axes)}
    sliced = [axis for axis in range(len(shape)) if axis not in unsliced]
    result_axis_of = dict(zip(sliced, window_axes, strict=True))
    last_starts = [
        shape[axis] - (result_shape[result_axis_of[axis]] if axis in sliced else 1)
        for axis in indexed_axes
    ]
    index_axes = [axis for axis in axes if axis not in window_axes]
    result_axis_of |= {axis: index_axes[index_axis] for axis, index_axis in batch_axes}
    start_shape = [1 if axis in window_axes else result_shape[axis] for axis in axes]

    def locate(indices: Any) -> tuple[Any, Any]:
        terms, in_range = [], None
        for column, (axis, last) in enumerate(
            zip(indexed_axes, last_starts, strict=True)
        ):
            start = indices[..., column].reshape(start_shape).astype(np.intp)
            if start.view(np.uintp).max() > last:  # negative values become large
                valid = (start >= 0) & (start <= last)
                in_range = valid if in_range is None else in_range & valid
                start = np.clip(start, 0, last)
            terms.append(start if strides[axis] == 1 else start * strides[axis])
        for axis, result_axis in result_axis_of.items():
            offsets = np.arange(result_shape[result_axis]) * strides[axis]
            terms.append(offsets[:, *[None] * (len(axes) - 1 - result_axis)])
        positions = sum(terms[1:], terms[0]) if terms else np.zeros((), np.intp)
        if positions.shape != result_shape:
            positions = np.broadcast_to(positions, result_shape)
        return positions, in_range

    return locate


def _build_gather(equation: JaxprEqn) -> Callable[..., Any]:
    params, shape = equation.params, get_output_type(equation).shape
    numbers = params["dimension_numbers"]
    if params["mode"] == GatherScatterMode.ONE_HOT:
        raise UnsupportedPrimitiveError("gather in one-hot mode")
    if not prod(shape):
        return lambda operand, _: np.empty(shape, operand.dtype)
    locate = _build_locator(
        equation,
        shape,
        numbers.offset_dims,
        numbers.collapsed_slice_dims,
        numbers.start_index_map,
        [
            *zip(
                numbers.operand_batching_dims,
                numbers.start_indices_batching_dims,
                strict=True,
            )
        ],
    )
    is_filled = params["mode"] == GatherScatterMode.FILL_OR_DROP

    def gather(operand: Any, indices: Any) -> Any:
        positions, in_range = locate(indices)
        values = operand.take(positions, mode="clip")
        if in_range is None or not is_filled:
            return values
        return np.where(
            in_range, values, np.asarray(params["fill_value"], values.dtype)
        )

    return gather


def _build_scatter(ufunc: np.ufunc | None, equation: JaxprEqn) -> Callable[..., Any]:
    params, shape = equation.params, get_input_type(equation, 2).shape
    numbers = params["dimension_numbers"]
    if ufunc is None and params["update_jaxpr"] is not None:
        raise UnsupportedPrimitiveError("scatter with a function")
    if not (prod(shape) and get_input_type(equation).size):
        return lambda operand, *_: operand
    locate = _build_locator(
        equation,
        shape,
        numbers.update_window_dims,
        numbers.inserted_window_dims,
        numbers.scatter_dims_to_operand_dims,
        [
            *zip(
                numbers.operand_batching_dims,
                numbers.scatter_indices_batching_dims,
                strict=True,
            )
        ],
    )
    is_dropped = params["mode"] != GatherScatterMode.CLIP

    def scatter(operand: Any, indices: Any, updates: Any) -> Any:
        positions, in_range = locate(indices)
        if in_range is not None and is_dropped:
            positions = np.where(in_range, positions, operand.size)
        buffer = np.zeros(operand.size + 1, operand.dtype)  # the last takes the dropped
        result = buffer[:-1].reshape(operand.shape)
        result[...] = operand
        if ufunc is None:
            buffer[positions.ravel()] = updates.ravel()
        else:
            ufunc.at(buffer, positions.ravel(), updates.ravel())
        return result

    return scatter


def _clamp_window(
    shape: Sequence[int], sizes: Sequence[int], starts: Sequence[Any]
) -> tuple[slice, ...]:
    window = []
    for length, size, start in zip(shape, sizes, starts, strict=True):
        start = min(max(int(start), 0), length - size)
        window.append(slice(start, start + size))
    return tuple(window)


def _build_dynamic_slice(equation: JaxprEqn) -> Callable[..., Any]:
    sizes = equation.params["slice_sizes"]
    return lambda operand, *starts: operand[_clamp_window(operand.shape, sizes, starts)]


def _update_slice(operand: Any, update: Any, *starts: Any) -> Any:
    result = np.array(operand)
    result[_clamp_window(operand.shape, update.shape, starts)] = update
    return result


RULES: dict[str, Rule] = {
    "gather": _build_gather,
    "scatter": partial(_build_scatter, None),
    "scatter-add": partial(_build_scatter, np.add),
    "scatter-sub": partial(_build_scatter, np.subtract),
    "scatter-mul": partial(_build_scatter, np.multiply),
    "scatter-min": partial(_build_scatter, np.minimum),
    "scatter-max": partial(_build_scatter, np.maximum),
    "dynamic_slice": _build_dynamic_slice,
    "dynamic_update_slice": lambda _: _update_slice,
}
