"""The `jit` decorator, which selects a tier for each call and bounds its caches."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Generator, Hashable, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from math import inf
from threading import Lock
from typing import Any

import jax
import numpy as np
from jax.core import eval_context
from jax.extend.core import get_opaque_trace_state

from jaxsurvey.core.errors import check_choice
from jaxsurvey.core.execution.interpreter import (
    Budget,
    BudgetExceededError,
    Plan,
    build_plan,
)
from jaxsurvey.core.execution.random_rules import is_key, pack_keys
from jaxsurvey.core.execution.rules import UnsupportedPrimitiveError

# A compiled program holds 70 to 140 memory maps, and Linux allows a process 65,530.
MAX_PROGRAMS = 192
# Work is counted in nominal nanoseconds, never measured, so results are reproducible.
_COMPILE_WORK = 100e6
_COMPILE_WORK_PER_OPERATION = 2.5e6
# Below this work per call, transfers and launches outweigh an accelerator's speed.
_MIN_ACCELERATOR_WORK = 200e6

_selected_tier: ContextVar[str] = ContextVar("tier", default="auto")
_programs: OrderedDict[Hashable, _Program] = OrderedDict()
_programs_lock = Lock()
with eval_context():
    _UNTRACED_STATE = get_opaque_trace_state()


@contextmanager
def use_tier(tier: str) -> Generator[None]:
    """Override the choice of execution tier in the current thread.

    Parameters
    ----------
    tier
        "xla" compiles on the first call. "numpy" compiles only programs that have a
        primitive without a NumPy rule. "auto" compiles once the counted work of a
        program's calls exceeds the work of compiling it.

    Examples
    --------
    >>> with use_tier("numpy"):
    ...     float(jit(lambda x: x + 1)(1.0))
    2.0
    """
    check_choice("tier", tier, ("auto", "numpy", "xla"))
    token = _selected_tier.set(tier)
    try:
        yield
    finally:
        _selected_tier.reset(token)


class _Program:
    """A function specialised to static arguments and to the types of its leaves."""

    def __init__(self, function: Callable[..., Any], leaves: Sequence[Any]) -> None:
        # JAX's caches hold `function` weakly, so evicting this object frees its code.
        self._compiled = jax.jit(function)
        traced = self._compiled.trace(*leaves).lojax
        self._output_tree = traced.out_tree
        self._plan: Plan | None
        try:
            if any(is_key(each.dtype) for each in traced.jaxpr.out_avals):
                raise UnsupportedPrimitiveError("a key as an output")
            self._plan = build_plan(traced.jaxpr)
        except UnsupportedPrimitiveError:
            self._plan, self._compile_work, self._call_work = None, 0.0, 0.0
        else:
            self._call_work = self._plan.expected_work
            self._compile_work = (
                _COMPILE_WORK + _COMPILE_WORK_PER_OPERATION * self._plan.operation_count
            )
        self._spent_work = 0.0

    def __call__(self, leaves: Sequence[Any]) -> Any:
        tier = _selected_tier.get()
        is_cheaper = self._spent_work + self._call_work < self._compile_work
        if self._plan and (tier == "numpy" or (tier == "auto" and is_cheaper)):
            budget = Budget(inf if tier == "numpy" else self._compile_work)
            try:
                return self._interpret(self._plan, leaves, budget)
            except BudgetExceededError:
                pass  # a loop ran longer than expected; programs are pure, so restart
            finally:
                self._spent_work += budget.spent_work
        return self._run_compiled(leaves)

    def _interpret(self, plan: Plan, leaves: Sequence[Any], budget: Budget) -> Any:
        inputs = [
            pack_keys(jax.random.key_data(leaf))
            if is_key(dtype)
            else np.asarray(leaf, dtype)
            for leaf, dtype in zip(leaves, plan.input_dtypes, strict=True)
        ]
        with np.errstate(all="ignore"):
            outputs = plan.run(budget, *inputs)
        return self._output_tree.unflatten(map(_create_read_only_view, outputs))

    def _run_compiled(self, leaves: Sequence[Any]) -> Any:
        if self._call_work < _MIN_ACCELERATOR_WORK and _has_accelerator():
            with jax.default_device("cpu"):
                outputs = self._compiled(*leaves)
        else:
            outputs = self._compiled(*leaves)
        return self._output_tree.unflatten(
            leaf if is_key(leaf.dtype) else np.asarray(leaf)
            for leaf in jax.tree.leaves(outputs)
        )


def _has_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def _create_read_only_view(value: Any) -> np.ndarray:
    """Match the XLA tier, since an output may alias an input or a cached constant."""
    view = np.asarray(value).view()
    view.flags.writeable = False
    return view


def _describe_leaf(leaf: Any) -> Hashable:
    if isinstance(leaf, np.ndarray | np.generic | jax.Array):
        return leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False)
    return type(leaf)


def _get_program(key: Hashable, create: Callable[[], _Program]) -> _Program:
    with _programs_lock:
        if (program := _programs.get(key)) is not None:
            _programs.move_to_end(key)
            return program
    program = create()
    with _programs_lock:
        _programs[key] = program
        if len(_programs) > MAX_PROGRAMS:
            _programs.popitem(last=False)
    return program


def clear_programs() -> None:
    """Discard every cached program, and with it the work counted so far."""
    with _programs_lock:
        _programs.clear()


def jit(
    function: Callable[..., Any],
    *,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
) -> Callable[..., Any]:
    """Trace `function` like `jax.jit`, and compile it only when that saves work.

    The traced program is evaluated with NumPy until the work counted over its calls
    would have paid for compiling it. Both tiers return read-only NumPy arrays. Under
    a JAX transformation this is `jax.jit`.

    Parameters
    ----------
    function
        A pure function of pytrees of arrays.
    static_argnums, static_argnames
        The hashable arguments on which the traced program depends.
    """
    names = list(inspect.signature(function).parameters)
    static_names = {names[index] for index in np.atleast_1d(static_argnums)}
    static_names.update(np.atleast_1d(static_argnames).tolist())
    static_indices = [i for i, name in enumerate(names) if name in static_names]
    nested = jax.jit(function, static_argnames=tuple(static_names))

    @wraps(function)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        if get_opaque_trace_state() != _UNTRACED_STATE:
            return nested(*args, **kwargs)
        arguments: dict[Any, Any] = dict(enumerate(args)) | kwargs
        static = tuple(
            (name, type(arguments[name]), arguments.pop(name))
            for name in (*static_indices, *static_names)
            if name in arguments
        )
        dynamic_names = tuple(arguments)
        leaves, tree = jax.tree.flatten(tuple(arguments.values()))
        positional_count = len(args)

        def create_program() -> _Program:
            def call_with_leaves(*leaves: Any) -> Any:
                bound = dict(zip(dynamic_names, tree.unflatten(leaves), strict=True))
                bound |= {name: value for name, _, value in static}
                positional = [bound.pop(index) for index in range(positional_count)]
                return function(*positional, **bound)

            call_with_leaves.__name__ = getattr(function, "__name__", "program")
            return _Program(call_with_leaves, leaves)

        types = tuple(map(_describe_leaf, leaves))
        key = function, static, dynamic_names, tree, types, jax.config.jax_enable_x64
        return _get_program(key, create_program)(leaves)

    return dispatch
