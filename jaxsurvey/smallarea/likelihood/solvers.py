"""Solvers for one variance and a few coefficients, in few sequential steps."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array

from jaxsurvey.core.columns import Columns
from jaxsurvey.core.execution import jit
from jaxsurvey.core.newton import Matrix, get_diagonal

# Up to this size, elementwise code beats a library call for each matrix in a batch.
_MAX_UNROLLED_SIZE = 6
_MAX_ITERATIONS = 100
_TOLERANCE = 1e-7  # of the last Newton step, which leaves an error of its square


def prepare_gram(x: Array) -> Callable[[Array], Matrix]:
    """Return the map from weights to X' diag(weights) X; `x` is (column, row)."""
    if len(x) > _MAX_UNROLLED_SIZE:
        return Columns(x).gram
    products = (x[:, None] * x).reshape(-1, x.shape[1])
    return lambda weights: (products @ weights).reshape(len(x), len(x))


@jit
def invert_definite(matrix: Matrix) -> tuple[Matrix, Array]:
    """Return the inverse and the log determinant of a positive definite matrix.

    The inverse is NaN if the matrix is singular to within rounding error.
    """
    size, diagonal = len(matrix), get_diagonal(matrix)
    if size > _MAX_UNROLLED_SIZE:
        factor = jnp.linalg.cholesky(matrix)
        inverse, pivots = (
            cho_solve((factor, True), jnp.eye(size)),
            get_diagonal(factor) ** 2,
        )
    else:
        inverse, steps = matrix, []
        for index, is_pivot in enumerate(np.eye(size, dtype=bool)):  # Gauss-Jordan
            steps.append(inverse[index, index])
            row = jnp.where(is_pivot, 1.0, inverse[index]) / steps[-1]
            column = inverse[:, index, None]
            rest = jnp.where(is_pivot, 0.0, inverse) - column * row
            inverse = jnp.where(is_pivot[:, None], row, rest)
        pivots = jnp.stack(steps)
    is_definite = (pivots > 1e-12 * jnp.abs(diagonal)).all()
    return jnp.where(is_definite, inverse, jnp.nan), jnp.log(pivots).sum()


def find_variance(
    equation: Callable[[Array], Array], start: Array, scale: Array
) -> tuple[Array, Array]:
    """Find where `equation` rises through zero, or 0 if it is positive there.

    Newton's method is kept within a bracket by bisection. `scale` is the size below
    which a variance is negligible. The root can be differentiated in whatever
    `equation` closes over. The second result says whether it was found.
    """

    def is_unfinished(state: tuple[Any, ...]) -> Array:
        variance, _, _, step, count = state
        return (jnp.abs(step) > _TOLERANCE * (variance + scale)) & (
            count < _MAX_ITERATIONS
        )

    def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
        variance, lower, upper, _, count = state
        value, slope = jax.jvp(equation, (variance,), (jnp.ones(()),))
        lower = jnp.where(value < 0, variance, lower)
        upper = jnp.where(value < 0, upper, variance)
        newton = jnp.maximum(variance - value / slope, 0)
        is_inside = (slope > 0) & (lower <= newton) & (newton <= upper)
        is_inside &= (newton > 0) | (lower < 0)
        fallback = jnp.where(upper < jnp.inf, (lower + upper) / 2, 4 * variance)
        proposal = jnp.where(is_inside, newton, jnp.where(lower < 0, 0.0, fallback))
        proposal = jnp.where(jnp.isnan(value), jnp.nan, proposal)
        return proposal, lower, upper, proposal - variance, count + 1

    def solve(_: Any, start: Array) -> tuple[Array, Array]:
        # A negative lower limit means that the root may still be on the boundary.
        state = start, -jnp.ones(()), jnp.array(jnp.inf), jnp.array(jnp.inf), 0
        variance, *_, count = lax.while_loop(is_unfinished, advance, state)
        return variance, 1.0 * (jnp.isfinite(variance) & (count < _MAX_ITERATIONS))

    variance, ok = lax.custom_root(
        equation, start, solve, lambda linear, b: b / linear(jnp.ones(())), has_aux=True
    )
    return jnp.where(variance == 0, 0.0, variance), ok > 0
