"""When a program is interpreted, when it is compiled, and when it is released."""

import gc
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxsurvey.core.execution import jit, tiers, use_tier


@pytest.fixture(autouse=True)
def _use_automatic_tier(x64):
    with use_tier("auto"):
        yield


def count_calls_before_compilation(function, values, compilations):
    start, call_count = len(compilations), 0
    while len(compilations) == start:
        function(values)
        call_count += 1
    return call_count


def test_a_program_is_compiled_after_a_fixed_number_of_calls(compilations):
    counts = [
        count_calls_before_compilation(jit(lambda x: jnp.exp(x).sum()), x, compilations)
        for x in (np.ones(500_000), np.zeros(500_000), np.ones(1_000_000))
    ]
    assert counts[0] == counts[1] > counts[2] > 5


def test_a_loop_that_outlasts_its_budget_restarts_compiled(compilations):
    @jit
    def count_to(limit):
        return lax.while_loop(lambda i: i < limit, lambda i: i + 1, 0)

    assert count_to(10) == 10
    assert not compilations
    assert count_to(10**8) == 10**8
    assert len(compilations) == 1


def test_a_primitive_without_a_rule_is_compiled(compilations):
    result = jit(lambda x: jnp.fft.fft(x).real)(np.ones(4))
    assert result.tolist() == [4, 0, 0, 0]
    assert len(compilations) == 1


def test_side_effects_are_kept():
    received = []
    jit(lambda x: jax.debug.callback(received.append, x))(2.0)
    jax.effects_barrier()
    assert received == [2.0]


@pytest.mark.parametrize("tier", ["numpy", "xla"])
def test_both_tiers_return_read_only_numpy_arrays(tier):
    values = np.arange(3.0)
    with use_tier(tier):
        outputs = jit(lambda x: (x, x.sum()))(values)
    assert [(type(x), x.flags.writeable) for x in outputs] == [(np.ndarray, False)] * 2
    assert values.flags.writeable


def test_static_arguments_and_precision_select_the_program():
    @partial(jit, static_argnums=1, static_argnames="name")
    def apply_function(x, scale, *, name="sum"):
        return getattr(jnp, name)(x) * scale

    values = np.array([1, 2])
    assert apply_function(values, 2) == 6
    assert apply_function(values, scale=3, name="max") == 6
    assert apply_function(values, 2.0).dtype == np.float64
    with jax.enable_x64(False):
        assert apply_function(values, 2.0).dtype == np.float32


def test_transformations_see_through_the_decorator():
    square = jit(lambda x: x * x)
    assert jax.grad(square)(3.0) == 6.0
    assert jax.vmap(square)(np.arange(3.0)).tolist() == [0, 1, 4]


def test_evicted_programs_release_their_code(monkeypatch):
    tiers.clear_programs()
    monkeypatch.setattr(tiers, "MAX_PROGRAMS", 3)
    client = jax.devices("cpu")[0].client
    gc.collect()
    executable_count, references = len(client.live_executables()), []
    for shift in range(8):
        function = partial(jnp.add, shift)
        references.append(weakref.ref(function))
        with use_tier("xla"):
            assert jit(function)(1) == shift + 1
    gc.collect()
    assert [reference() is not None for reference in references] == [False] * 5 + [
        True
    ] * 3
    assert len(client.live_executables()) <= executable_count + 3
