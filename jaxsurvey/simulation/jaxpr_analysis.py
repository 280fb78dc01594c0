"""Inspect traced programs."""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params, subjaxprs
from jax.interpreters import partial_eval

# XLA fuses most intermediate arrays, and keeps about this many of the largest.
_LIVE_ARRAY_COUNT = 4


def iterate_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yield the equations at every depth."""
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from iterate_equations(inner)


def has_sampler(jaxpr: Jaxpr) -> bool:
    """Whether a loop of unknown length draws random numbers, as that of NUTS does."""
    return any(
        inner.primitive.name == "random_bits"
        for equation in iterate_equations(jaxpr)
        if equation.primitive.name == "while"
        for body in jaxprs_in_params(equation.params)
        for inner in iterate_equations(body)
    )


def has_callbacks(jaxpr: Jaxpr) -> bool:
    """Whether a Python function contributes values to the program."""
    return any(
        "callback" in equation.params and equation.outvars
        for equation in iterate_equations(jaxpr)
    )


def find_constants(jaxpr: Jaxpr, min_ndim: int = 1) -> list[Any]:
    """List the constants. JAX can omit those that are arrays from the lowered text."""
    atoms = [*(v for each in jaxpr.eqns for v in each.invars), *jaxpr.outvars]
    values = [atom.val for atom in atoms if isinstance(atom, Literal)]
    constants = [value for value in values if np.ndim(value) >= min_ndim]
    constants += getattr(jaxpr, "consts", ())
    return constants + [
        c for j in subjaxprs(jaxpr) for c in find_constants(j, min_ndim)
    ]


def find_dependencies(jaxpr: Jaxpr, output_count: int) -> tuple[list[bool], bool]:
    """Find whether the last outputs depend on each input, and on any constant array."""
    unused_count = len(jaxpr.outvars) - output_count
    is_output_used = [False] * unused_count + [True] * output_count
    reduced, is_input_used = partial_eval.dce_jaxpr(jaxpr, is_output_used)
    atoms = [*(v for each in reduced.eqns for v in each.invars), *reduced.outvars]
    constant_ids = set(map(id, jaxpr.constvars))
    has_array = any(
        id(atom) in constant_ids or (isinstance(atom, Literal) and np.ndim(atom.val))
        for atom in atoms
    )
    return is_input_used, has_array or any(map(find_constants, subjaxprs(reduced)))


def estimate_bytes(jaxpr: Jaxpr, chunk_size: int) -> int:
    """Estimate a chunk's memory before compiling, from its largest batched array."""
    values = (v.aval for each in iterate_equations(jaxpr) for v in each.outvars)
    sizes = (
        prod(value.shape) * value.dtype.itemsize  # ty: ignore[missing-attribute]
        for value in values
        if any(length % chunk_size == 0 for length in getattr(value, "shape", ()))
    )
    return _LIVE_ARRAY_COUNT * max(1, max(sizes, default=1))
