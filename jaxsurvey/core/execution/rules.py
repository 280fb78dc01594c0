"""NumPy rules for JAX's elementwise, shape, reduction and sorting primitives.

A rule takes an equation and returns a function of its operands. Results follow XLA
where NumPy differs: integer division truncates, and casts to integers saturate.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce
from math import prod
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn
lazy from scipy import special

type Rule = Callable[[JaxprEqn], Callable[..., Any]]


class UnsupportedPrimitiveError(Exception):
    """The program must be compiled, because NumPy has no rule for a part of it."""


def get_input_type(equation: JaxprEqn, index: int = 0) -> Any:
    return equation.invars[index].aval


def get_output_type(equation: JaxprEqn, index: int = 0) -> Any:
    return equation.outvars[index].aval


def _shift_right(kind: str, values: Any, bit_count: Any) -> Any:
    """Shift as signed (`kind` "i") or unsigned ("u") integers, whatever the dtype."""
    dtype = f"{kind}{values.dtype.itemsize}"
    return (values.astype(dtype) >> bit_count.astype(dtype)).astype(values.dtype)


def _compute_order_key(values: Any) -> Any:
    """Map floats to integers in the total order -NaN < -inf < -0 < 0 < inf < NaN."""
    if values.dtype.kind != "f":
        return values
    bits = values.view(f"i{values.dtype.itemsize}")
    return np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _compare_in_total_order(compare: Callable[..., Any], left: Any, right: Any) -> Any:
    return compare(_compute_order_key(left), _compute_order_key(right))


def _evaluate_polynomial(x: Any, *coefficients: Any) -> Any:
    """Horner's rule; `coefficients` start with the constant term."""
    *lower, leading = coefficients
    return reduce(lambda y, c: y * x + c, reversed(lower), leading + np.zeros_like(x))


_OPERATOR_NAMES = (
    "add",
    "sub",
    "neg",
    "abs",
    "xor",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
)
_UFUNC_NAMES = (
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "cbrt", "square"),
    *("sign", "floor", "ceil", "nextafter", "sin", "cos", "tan", "sinh", "cosh"),
    *("tanh", "asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh"),
)
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _OPERATOR_NAMES},
    **{name: getattr(np, name) for name in _UFUNC_NAMES},
    "add_any": operator.add,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "max": np.maximum,
    "min": np.minimum,
    "is_finite": np.isfinite,
    "pow": lambda x, y: np.power(x, y.astype(x.dtype, copy=False)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "clamp": lambda lower, x, upper: np.minimum(np.maximum(x, lower), upper),
    "polynomial": _evaluate_polynomial,
    "shift_left": operator.lshift,
    "shift_right_arithmetic": partial(_shift_right, "i"),
    "shift_right_logical": partial(_shift_right, "u"),
    "lt_to": partial(_compare_in_total_order, operator.lt),
    "le_to": partial(_compare_in_total_order, operator.le),
}
SPECIAL_FUNCTIONS = {
    "erf": "erf",
    "erfc": "erfc",
    "erf_inv": "erfinv",
    "lgamma": "gammaln",
    "digamma": "digamma",
    "polygamma": "polygamma",
    "igamma": "gammainc",
    "igammac": "gammaincc",
    "regularized_incomplete_beta": "betainc",
}


def _build_special_function(equation: JaxprEqn) -> Callable[..., Any]:
    function = getattr(special, SPECIAL_FUNCTIONS[equation.primitive.name])
    dtype = get_output_type(equation).dtype
    return lambda *operands: np.asarray(function(*operands), dtype)


def _build_multiply(equation: JaxprEqn) -> Callable[..., Any]:
    if equation.params.get("out_dtype") is not None:
        raise UnsupportedPrimitiveError("mul with out_dtype")
    return operator.mul


def _build_divide(equation: JaxprEqn) -> Callable[..., Any]:
    if get_output_type(equation).dtype.kind == "f":
        return operator.truediv
    return lambda x, y: np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, y)) // y)


def _build_remainder(equation: JaxprEqn) -> Callable[..., Any]:
    if get_output_type(equation).dtype.kind == "f":
        return np.fmod
    return lambda x, y: np.where(y == 0, x, np.fmod(x, y))


def _build_integer_power(equation: JaxprEqn) -> Callable[..., Any]:
    exponent = equation.params["y"]

    def raise_to(x: Any, exponent: int) -> Any:  # `np.power` is ten times slower
        if exponent < 0:
            return 1 / raise_to(x, -exponent)
        if exponent <= 1:
            return x if exponent else np.ones_like(x)
        half = raise_to(x * x, exponent // 2)
        return half * x if exponent % 2 else half

    return partial(raise_to, exponent=exponent)


def _build_round(equation: JaxprEqn) -> Callable[..., Any]:
    if equation.params["rounding_method"]:  # ties go to the even neighbour
        return np.rint
    return lambda x: np.trunc(x) + np.trunc(2 * np.modf(x)[0])


def _build_cast(equation: JaxprEqn) -> Callable[..., Any]:
    dtype = equation.params["new_dtype"]
    if get_input_type(equation).dtype.kind != "f" or dtype.kind not in "iu":
        return lambda x: x.astype(dtype)
    minimum, maximum = dtype.type(np.iinfo(dtype).min), dtype.type(np.iinfo(dtype).max)

    def cast_with_saturation(x: Any) -> Any:
        bounded = np.where(np.isnan(x), 0, np.maximum(x, float(minimum))).astype(dtype)
        return np.where(x >= float(maximum), maximum, bounded)

    return cast_with_saturation


def _build_bitcast(equation: JaxprEqn) -> Callable[..., Any]:
    output = get_output_type(equation)
    return lambda x: np.ravel(x).view(output.dtype).reshape(output.shape)


def _build_select(equation: JaxprEqn) -> Callable[..., Any]:
    if not get_input_type(equation).shape:
        return lambda index, *cases: cases[min(max(int(index), 0), len(cases) - 1)]
    if get_input_type(equation).dtype == bool and len(equation.invars) == 3:
        return lambda condition, false, true: np.where(condition, true, false)
    return lambda index, *cases: np.choose(index, cases, mode="clip")


def _build_broadcast(equation: JaxprEqn) -> Callable[..., Any]:
    shape, axes = equation.params["shape"], equation.params["broadcast_dimensions"]
    sizes = dict(zip(axes, get_input_type(equation).shape, strict=True))
    expanded = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
    order = sorted(range(len(axes)), key=axes.__getitem__)
    if expanded == shape:
        return lambda x: x.transpose(order).reshape(shape)
    return lambda x: np.broadcast_to(x.transpose(order).reshape(expanded), shape)


def _build_reshape(equation: JaxprEqn) -> Callable[..., Any]:
    shape, order = get_output_type(equation).shape, equation.params.get("dimensions")
    if order is None or equation.primitive.name == "squeeze":
        return lambda x: x.reshape(shape)
    return lambda x: x.transpose(order).reshape(shape)


def _build_slice(equation: JaxprEqn) -> Callable[..., Any]:
    params = equation.params
    starts, stops = params["start_indices"], params["limit_indices"]
    strides = params["strides"] or [1] * len(starts)
    return operator.itemgetter(tuple(map(slice, starts, stops, strides, strict=True)))


def _build_split(equation: JaxprEqn) -> Callable[..., Any]:
    leading, sizes = [slice(None)] * equation.params["axis"], equation.params["sizes"]
    stops = np.cumsum(sizes)
    indices = [(*leading, slice(b - n, b)) for n, b in zip(sizes, stops, strict=True)]
    return lambda x: [x[index] for index in indices]


def _build_pad(equation: JaxprEqn) -> Callable[..., Any]:
    config, shape = equation.params["padding_config"], get_output_type(equation).shape
    padded_shape, filled, cropped = [], [], []
    for (low, high, interior), size in zip(config, shape, strict=True):
        padded_size = size - min(low, 0) - min(high, 0)
        padded_shape.append(padded_size)
        filled.append(slice(max(low, 0), padded_size - max(high, 0), interior + 1))
        cropped.append(slice(-min(low, 0), size - min(low, 0)))

    def pad(x: Any, value: Any) -> Any:
        padded = np.full(padded_shape, value)
        padded[*filled] = x
        return padded[*cropped]

    return pad


def _build_iota(equation: JaxprEqn) -> Callable[..., Any]:
    output, axis = get_output_type(equation), equation.params["dimension"]
    index = (slice(None), *[None] * (output.ndim - 1 - axis))
    return lambda: np.broadcast_to(
        np.arange(output.shape[axis], dtype=output.dtype)[index], output.shape
    )


def _build_platform_index(equation: JaxprEqn) -> Callable[..., Any]:
    platforms = equation.params["platforms"]
    matching = [i for i, names in enumerate(platforms) if names and "cpu" in names]
    return partial(np.int32, matching[0] if matching else platforms.index(None))


def _build_reduction(ufunc: np.ufunc, equation: JaxprEqn) -> Callable[..., Any]:
    dtype = get_output_type(equation).dtype
    options = {"axis": tuple(equation.params["axes"]), "dtype": dtype}
    if ufunc.identity is None:  # the maximum or minimum of no elements
        if dtype.kind in "iu":
            bounds = np.iinfo(dtype).min, np.iinfo(dtype).max
        else:
            bounds = (-np.inf, np.inf) if dtype.kind == "f" else (False, True)
        options["initial"] = bounds[ufunc is np.minimum]
    return partial(ufunc.reduce, **options)


def _build_accumulation(ufunc: np.ufunc, equation: JaxprEqn) -> Callable[..., Any]:
    axis = equation.params["axis"]
    accumulate = partial(
        ufunc.accumulate, axis=axis, dtype=get_output_type(equation).dtype
    )
    if equation.params["reverse"]:
        return lambda x: np.flip(accumulate(np.flip(x, axis)), axis)
    return accumulate


def _build_arg_reduction(equation: JaxprEqn) -> Callable[..., Any]:
    function, (axis,) = getattr(np, equation.primitive.name), equation.params["axes"]
    return lambda x: function(x, axis).astype(equation.params["index_dtype"])


def _build_sort(equation: JaxprEqn) -> Callable[..., Any]:
    axis, key_count = equation.params["dimension"], equation.params["num_keys"]

    def sort(*operands: Any) -> list[Any]:
        order = np.lexsort(operands[:key_count][::-1], axis)
        return [np.take_along_axis(operand, order, axis) for operand in operands]

    return sort


def _build_top_k(equation: JaxprEqn) -> Callable[..., Any]:
    axis, selected = equation.params["axis"], np.arange(equation.params["k"])

    def find_largest(x: Any) -> list[Any]:
        order = np.argsort(~_compute_order_key(x), axis, stable=True)
        indices = order.take(selected, axis)
        return [np.take_along_axis(x, indices, axis), indices.astype(np.int32)]

    return find_largest


def _build_dot(equation: JaxprEqn) -> Callable[..., Any]:
    """Arrange the operands as (batch, free, contracted), for one `matmul`."""
    output, layouts = get_output_type(equation), []
    for index, axes in enumerate(
        zip(*equation.params["dimension_numbers"], strict=True)
    ):
        (contracted, batch), shape = axes, get_input_type(equation, index).shape
        free = [axis for axis in range(len(shape)) if axis not in (*contracted, *batch)]
        groups = (batch, contracted, free) if index else (batch, free, contracted)
        sizes = [prod(shape[axis] for axis in group) for group in groups]
        layouts.append(([axis for group in groups for axis in group], sizes))
    (left_order, left_shape), (right_order, right_shape) = layouts
    multiply = np.multiply if left_shape[2] == 1 else np.matmul

    def contract(left: Any, right: Any) -> Any:
        left = left.transpose(left_order).reshape(left_shape)
        right = right.transpose(right_order).reshape(right_shape)
        return multiply(left, right, dtype=output.dtype).reshape(output.shape)

    return contract


# These return views, whose cost does not depend on the size of the operand.
VIEWS: dict[str, Rule] = {
    "broadcast_in_dim": _build_broadcast,
    "reshape": _build_reshape,
    "squeeze": _build_reshape,
    "slice": _build_slice,
    "split": _build_split,
    "transpose": lambda e: operator.methodcaller("transpose", e.params["permutation"]),
    "rev": lambda e: partial(np.flip, axis=e.params["dimensions"]),
    "unstack": lambda e: partial(np.unstack, axis=e.params["axis"]),
}
RULES: dict[str, Rule] = {
    **{name: lambda _, f=function: f for name, function in _ELEMENTWISE.items()},
    **dict.fromkeys(SPECIAL_FUNCTIONS, _build_special_function),
    **VIEWS,
    "mul": _build_multiply,
    "div": _build_divide,
    "rem": _build_remainder,
    "integer_pow": _build_integer_power,
    "round": _build_round,
    "convert_element_type": _build_cast,
    "bitcast_convert_type": _build_bitcast,
    "select_n": _build_select,
    "pad": _build_pad,
    "iota": _build_iota,
    "platform_index": _build_platform_index,
    "empty": lambda e: partial(np.zeros, e.params["shape"], e.params["dtype"]),
    "concatenate": lambda e: lambda *xs: np.concatenate(xs, e.params["dimension"]),
    "stack": lambda e: lambda *xs: np.stack(xs, e.params["axis"]),
    "tile": lambda e: partial(np.tile, reps=e.params["reps"]),
    "reduce_sum": partial(_build_reduction, np.add),
    "reduce_prod": partial(_build_reduction, np.multiply),
    "reduce_max": partial(_build_reduction, np.maximum),
    "reduce_min": partial(_build_reduction, np.minimum),
    "reduce_and": partial(_build_reduction, np.bitwise_and),
    "reduce_or": partial(_build_reduction, np.bitwise_or),
    "cumsum": partial(_build_accumulation, np.add),
    "cumprod": partial(_build_accumulation, np.multiply),
    "cummax": partial(_build_accumulation, np.maximum),
    "cummin": partial(_build_accumulation, np.minimum),
    "cumlogsumexp": partial(_build_accumulation, np.logaddexp),
    "argmax": _build_arg_reduction,
    "argmin": _build_arg_reduction,
    "sort": _build_sort,
    "top_k": _build_top_k,
    "dot_general": _build_dot,
}
