"""Differentiate a solver's result by the implicit function theorem.

The objective is traced once, and differentiated only if the result is. `custom_root`
would trace it three times on every call.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_jaxpr
from jax.custom_derivatives import SymbolicZero
from jax.interpreters.partial_eval import dce_jaxpr_consts
from jaxtyping import Array

# A pytree for the iteration, the residuals of the equations, and an auxiliary pytree.
type Evaluation = tuple[Any, Array, Any]
type Objective = Callable[[Array], Evaluation]
# From the objective, a start and zeros shaped like the auxiliary output, to the root,
# a status and the auxiliary output there.
type Iteration = Callable[[Objective, Array, Any], tuple[Array, Array, Any]]


@dataclass(frozen=True, eq=False)
class _Problem:
    """An objective as a jaxpr, whose constants are the values that it closed over."""

    jaxpr: Any
    output_types: Any
    iterate: Iteration
    solve_linear: Callable[[Array, Array], Array]

    def evaluate(self, constants: Sequence[Any], theta: Array) -> Evaluation:
        outputs = eval_jaxpr(self.jaxpr, constants, theta)
        return jax.tree.unflatten(jax.tree.structure(self.output_types), outputs)

    def select_output(self, index: int) -> Callable[[Sequence[Any], Array], Any]:
        """One element of the evaluation, without the operations of the others."""
        is_used = [
            number == index
            for number, types in enumerate(self.output_types)
            for _ in jax.tree.leaves(types)
        ]
        jaxpr, _, _ = dce_jaxpr_consts(self.jaxpr, is_used, instantiate=True)
        structure = jax.tree.structure(self.output_types[index])
        return lambda constants, theta: structure.unflatten(
            eval_jaxpr(jaxpr, constants, theta)
        )


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _solve(problem: _Problem, constants: Sequence[Any], start: Array) -> Any:
    zeros = jax.tree.map(jnp.zeros_like, problem.output_types[2])
    return problem.iterate(partial(problem.evaluate, constants), start, zeros)


@partial(_solve.defjvp, symbolic_zeros=True)
def _differentiate(problem: _Problem, primals: Any, tangents: Any) -> Any:
    constants, start = primals
    theta, status, auxiliary = solution = _solve(problem, constants, start)
    perturbed = {
        index: tangent
        for index, tangent in enumerate(tangents[0])
        if not isinstance(tangent, SymbolicZero)
    }
    values = {index: constants[index] for index in perturbed}

    def merge_constants(values: dict[int, Any]) -> list[Any]:
        return [values.get(index, value) for index, value in enumerate(constants)]

    compute_residuals = problem.select_output(1)
    _, residual_change = jax.jvp(
        lambda values: compute_residuals(merge_constants(values), theta),
        (values,),
        (perturbed,),
    )
    jacobian = jax.jacfwd(compute_residuals, 1)(constants, theta)
    theta_change = -problem.solve_linear(jacobian, residual_change)
    auxiliary_change = auxiliary
    if jax.tree.leaves(auxiliary):
        compute_auxiliary = problem.select_output(2)
        _, auxiliary_change = jax.jvp(
            lambda values, theta: compute_auxiliary(merge_constants(values), theta),
            (values, theta),
            (perturbed, theta_change),
        )
    status_change = np.zeros(status.shape, jax.dtypes.float0)
    return solution, (theta_change, status_change, auxiliary_change)


def solve_implicitly(
    objective: Objective,
    start: Array,
    iterate: Iteration,
    solve_linear: Callable[[Array, Array], Array],
) -> tuple[Array, Array, Any]:
    """Return `iterate`'s result, differentiable in whatever `objective` closes over.

    With r the residuals, the root moves by -(dr/dtheta)^-1 dr, which `solve_linear`
    computes. `iterate` must close over no traced value.
    """
    start = jnp.asarray(start, float)
    start = jax.lax.convert_element_type(start, start.dtype)  # drop a weak type
    # The inner `jit` makes each later use of the jaxpr a single equation.
    closed, types = jax.make_jaxpr(jax.jit(objective), return_shape=True)(start)
    problem = _Problem(closed.jaxpr, types, iterate, solve_linear)
    return _solve(problem, list(closed.consts), start)
