"""Each NumPy rule against XLA, on random inputs that include the awkward values."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.extend.core import jaxprs_in_params
from jax.lax import linalg

from jaxsurvey.core.execution import create_key, jit, use_tier
from jaxsurvey.core.execution.interpreter import RULES, build_plan
from jaxsurvey.core.execution.rules import SPECIAL_FUNCTIONS

pytestmark = pytest.mark.usefixtures("x64")
SHAPE = (3, 4)
EDGE_VALUES = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 1e30, -1e30]
UNARY_NAMES = [
    *("neg", "abs", "exp", "expm1", "log", "log2", "log1p", "sqrt", "cbrt", "square"),
    *("sign", "floor", "ceil", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin"),
    *("acos", "atan", "asinh", "acosh", "atanh", "is_finite", "rsqrt", "logistic"),
    *("exp2", "round"),
]
BINARY_NAMES = ["add", "sub", "mul", "div", "rem", "max", "min"]
COMPARISON_NAMES = ["eq", "ne", "lt", "le", "gt", "ge"]
INTEGER_NAMES = [
    *("bitwise_and", "bitwise_or", "bitwise_xor"),
    *("shift_left", "shift_right_arithmetic", "shift_right_logical"),
]


def draw_floats(rng, shape=SHAPE):
    values = 2 * rng.normal(size=shape)
    return np.where(rng.random(shape) < 0.25, rng.choice(EDGE_VALUES, shape), values)


def draw_float_pair(rng):
    return draw_floats(rng), draw_floats(rng)


def draw_integer_pair(rng):
    return rng.integers(-9, 10, SHAPE), rng.integers(-3, 4, SHAPE) ** 3 * 3


def draw_positive_triple(rng):
    return tuple(rng.gamma(1.0, 3.0, (3, *SHAPE)) + 0.01)


def draw_indexed_array(rng):
    """An array, indices of which some are out of range, and a value for each."""
    return draw_floats(rng, (5, 4)), rng.integers(-8, 9, 3), draw_floats(rng)


def draw_matrices(rng):
    """A positive definite, an indefinite, a singular and a NaN matrix."""
    matrices = rng.normal(size=(4, 3, 3))
    matrices = matrices @ matrices.swapaxes(1, 2) + np.eye(3)
    matrices[1, 2, 2] = -1.0
    matrices[2, 1] = matrices[2, :, 1] = 0.0
    matrices[3] = np.nan
    return matrices, rng.normal(size=(4, 3, 2))


def apply_float_functions(x, y):
    results = {name: getattr(lax, name)(x) for name in UNARY_NAMES}
    for name in (*BINARY_NAMES, *COMPARISON_NAMES, "atan2", "pow"):
        results[name] = getattr(lax, name)(x, y)
    return results | {
        "nextafter": lax.nextafter(jnp.abs(x) + 1, y),
        "round_even": jnp.round(x),
        "powers": [lax.integer_pow(x, n) for n in (-3, 0, 1, 2, 5)],
        "clamp": lax.clamp(-1.0, x, 1.0),
        "polynomial": lax.polynomial(jnp.tanh(x), [1.0, jnp.tanh(y), 3.0]),
        "derivative": jax.grad(lambda x: (jnp.arcsin(x) + x * x).sum())(x),
        "casts": [x.astype(t) for t in (bool, "i4", "i8", "u1", "u8", "f4")],
        "bits": lax.bitcast_convert_type(jnp.nan_to_num(x), jnp.int32),
        "select": [jnp.where(x > 0, x, y), lax.select(x[0, 0] > 0, x, y)],
    }


def apply_integer_functions(x, y):
    names = (*BINARY_NAMES, *COMPARISON_NAMES, *INTEGER_NAMES)
    return {
        dtype: {n: getattr(lax, n)(x.astype(dtype), y.astype(dtype)) for n in names}
        for dtype in ("i8", "u4")
    } | {
        "not": [~x, ~(x > 0)],
        "select": lax.select_n((x % 3).astype("i4"), x, y, x + y),
    }


def apply_special_functions(a, b, x):
    share = x / (1 + x)
    return [
        *(lax.erf(a - b), lax.erfc(a - b), lax.erf_inv(2 * share - 1)),
        *(lax.lgamma(a), lax.digamma(a), lax.polygamma(jnp.ones_like(a), a)),
        *(lax.igamma(a, x), lax.igammac(a, x), lax.betainc(a, b, share)),
    ]


def apply_shape_functions(x, y):
    return [
        *(x.T, x[::-1, 1:4:2], x[:, :0], x[0, 0], jnp.tile(x, (2, 1))),
        *(lax.reshape(x, (2, 6), (1, 0)), x[None].squeeze(0), jnp.empty(0)),
        *(jnp.broadcast_to(x[:, None], (2, 3, 5, 4)), jnp.tril(x), jnp.diag(x)),
        *(jnp.split(x, [1, 1], 1), jnp.unstack(x, axis=1), jnp.stack([x, y], 1)),
        *(jnp.concatenate([x, y[:0], y]), jnp.arange(5000) + x[0, 0]),
        lax.pad(x, 7.0, [(1, 2, 1), (-1, -2, 2)]),
        lax.pad(x[:0], 7.0, [(1, 2, 1), (0, 0, 0)]),
    ]


def apply_reductions(x, y):
    ranks = jnp.nan_to_num(x).clip(-3, 3).astype("i4")
    bounded = jnp.tanh(x)  # sums of huge terms depend on their order
    return [
        *(bounded.sum(), bounded.sum(1), bounded.prod(0), x.max(1), x.min(0)),
        *(x[:0].sum(0), lax.reduce_max(x[:0], [0]), lax.reduce_min(ranks[:0], [0])),
        *(ranks.max(), (x > 0).all(0), (x > 0).any(1), x.argmax(1), x.argmin(0)),
        *(lax.cumsum(bounded, 1), lax.cumsum(ranks, 0, reverse=True)),
        *(lax.cumprod(bounded, 1), lax.cummax(x, 1), lax.cummin(x, 0)),
        *(lax.cumlogsumexp(bounded, 1), lax.top_k(x, 2), jnp.argsort(x, 0)),
        lax.sort((ranks, x, y), 1, num_keys=2),
        [jnp.searchsorted(jnp.sort(x[0]), y, side) for side in ("left", "right")],
    ]


def apply_products(a, b, x):
    cube = jnp.stack([a, b])
    return [
        *(a @ b.T, a[0] @ b[0], a[:, :0] @ b[:, :0].T, a.astype(int) @ b.T.astype(int)),
        lax.dot_general(a, x, (((), ()), ((1,), (1,)))),
        lax.dot_general(cube, cube, (((2, 0), (2, 0)), ((), ()))),
        lax.dot_general(cube, x, (((1,), (0,)), ((2,), (1,)))),
    ]


def apply_gathers(x, index, _):
    results = {
        mode: [
            x.at[key].get(mode=mode)
            for key in (index, (slice(1, 4), index), (index, index), index[:0])
        ]
        for mode in ("clip", "fill", "promise_in_bounds")
    }
    return results | {
        "batched": jax.vmap(lambda row, i: row[i])(x[:3], index),
        "batched_last": jax.vmap(lambda column: column[index], 1, 1)(x),
        "along_axis": jnp.take_along_axis(x[:3], index[:, None], 1),
        "windows": jax.vmap(lambda i: lax.dynamic_slice(x, (i, -i), (2, 3)))(index),
        "slice": lax.dynamic_slice(x, (index[0], index[1]), (2, 3)),
    }


def apply_scatters(x, index, values):
    values = jnp.tanh(values)
    results = {
        f"{name}, {mode}": getattr(x.at[index], name)(values, mode=mode)
        for name in ("add", "subtract", "multiply", "min", "max")
        for mode in ("clip", "drop")
    }

    def update_window(i):
        return lax.dynamic_update_slice(x, values[:2, :2], (i, -i))

    return results | {
        "set": [x.at[index].set(1.0), x.at[1:3, index[0]].set(values[0, :2])],
        "empty": x.at[index[:0]].add(values[:0]),
        "pairs": x.at[index, index].add(values[:, 0]),
        "batched": jax.vmap(lambda row, i: row.at[i].add(1.0))(x[:3], index),
        "segments": jax.vmap(lambda v: jax.ops.segment_sum(v, index, 4), 1)(values),
        "windows": [update_window(index[0]), jax.vmap(update_window)(index)],
    }


def apply_decompositions(matrices, right):
    solve = partial(linalg.triangular_solve, matrices)
    vectors, values = linalg.eigh(matrices)
    return [
        *(jnp.linalg.cholesky(matrices), jnp.linalg.cholesky(matrices[:0])),
        *(linalg.lu(matrices[:3]), jnp.linalg.solve(matrices, right)),
        jax.scipy.linalg.lu_solve(jax.scipy.linalg.lu_factor(matrices[0]), right[0]),
        solve(right, left_side=True, lower=True, unit_diagonal=True),
        solve(right.swapaxes(1, 2), transpose_a=True),
        *(
            values,
            vectors[:3] ** 2,
            jnp.linalg.qr(right),
            jnp.linalg.qr(right, "complete"),
        ),
        *(jnp.linalg.svd(matrices, compute_uv=False), jnp.linalg.pinv(right)),
    ]


def apply_control_flow(a, b, x):
    def halve(value):
        return lax.while_loop(
            lambda s: s[0] > b[0, 0], lambda s: (s[0] / 2, s[1] + a), (value, a)
        )

    def accumulate(total, row):
        return total + row, (total * b[0], row.sum())

    return [
        *(halve(x[0, 0]), jax.vmap(halve)(x[0]), lax.map(jnp.sum, x, batch_size=2)),
        *(
            lax.scan(accumulate, a[0], x, reverse=True),
            lax.scan(accumulate, a[0], x[:0]),
        ),
        lax.switch(x[0, 0].astype(int), [jnp.sin, jnp.cos, jnp.exp], a),
        lax.platform_dependent(a, cpu=jnp.sin, default=jnp.sinc),
        jax.checkpoint(jax.nn.softplus)(lax.optimization_barrier(a)),
    ]


def apply_random_functions(x, _):
    key = jax.random.key(x[0, 0] << 40)
    keys = jax.random.split(jax.random.fold_in(key, x[0, 1]), (2, 3))
    return [
        jax.random.key_data(keys),
        jax.vmap(lambda key: jax.random.normal(key, (2,)))(keys[1]),
        lax.map(
            jax.random.uniform, jax.random.wrap_key_data(jax.random.key_data(keys[0]))
        ),
        [jax.random.bits(key, (2, 2), dtype) for dtype in ("u1", "u4", "u8")],
    ]


CASES = {
    apply_float_functions: draw_float_pair,
    apply_integer_functions: draw_integer_pair,
    apply_special_functions: draw_positive_triple,
    apply_shape_functions: draw_float_pair,
    apply_reductions: draw_float_pair,
    apply_products: draw_positive_triple,
    apply_gathers: draw_indexed_array,
    apply_scatters: draw_indexed_array,
    apply_decompositions: draw_matrices,
    apply_control_flow: draw_positive_triple,
    apply_random_functions: draw_integer_pair,
}


def trace_case(function):
    return (
        jax.jit(function).trace(*CASES[function](np.random.default_rng(0))).lojax.jaxpr
    )


def collect_primitive_names(jaxpr):
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for body in jaxprs_in_params(equation.params):
            yield from collect_primitive_names(body)


@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
@settings(max_examples=25)
@given(seed=st.integers(0, 2**32))
def test_rules_agree_with_xla(function, seed):
    inputs = CASES[function](np.random.default_rng(seed))
    with use_tier("numpy"):
        actual = jit(function)(*inputs)
    with use_tier("xla"):
        expected = jit(function)(*inputs)
    pairs = zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    )
    for (path, actual_leaf), expected_leaf in pairs:
        compare = partial(np.testing.assert_allclose, rtol=1e-11, atol=1e-13)
        if expected_leaf.dtype.kind != "f":
            compare = np.testing.assert_array_equal
        compare(actual_leaf, expected_leaf, strict=True, err_msg=str(path))


def test_the_cases_run_on_numpy_and_cover_every_rule():
    covered = set()
    for function in CASES:
        jaxpr = trace_case(function)
        assert build_plan(jaxpr).operation_count
        covered.update(collect_primitive_names(jaxpr))
    assert sorted(RULES.keys() - covered) == []


@pytest.mark.parametrize("name", ["erf", "erfc", "erf_inv", "lgamma", "digamma"])
def test_special_functions_agree_with_xla_on_edge_values(name):
    assert name in SPECIAL_FUNCTIONS
    function, values = getattr(lax, name), np.array([np.nan, np.inf, 1.0, -1.0, -2.5])
    with use_tier("numpy"):
        actual = jit(function)(values)
    np.testing.assert_allclose(actual, function(values), rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("seed", [0, 17, 2**63 - 1])
def test_created_keys_are_those_of_jax(seed):
    with use_tier("numpy"):
        actual = jit(lambda key: jax.random.bits(key, (3,)))(create_key(seed))
    np.testing.assert_array_equal(actual, jax.random.bits(jax.random.key(seed), (3,)))
