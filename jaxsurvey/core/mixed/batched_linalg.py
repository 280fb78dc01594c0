"""Linear algebra on many small matrices, with the batch on the last axis.

Loops over entries are unrolled, since a library call for each matrix costs more.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsurvey.core.newton import Matrix, solve_symmetric

_MAX_UNROLLED_SIZE = 4
_MIN_RELATIVE_PIVOT = 1e-13

type CholeskyFactor = list[list[Array]]  # the rows of a lower triangle


def factorize_cholesky(matrix: Any) -> CholeskyFactor:
    """Compute L with L L' = `matrix`, of which only the lower triangle is read."""
    factor: CholeskyFactor = []
    for i in range(len(matrix)):
        factor.append([])
        for j in range(i + 1):
            entry = matrix[i][j]
            for k in range(j):
                entry -= factor[i][k] * factor[j][k]
            factor[i].append(jnp.sqrt(entry) if i == j else entry / factor[j][j])
    return factor


def solve_lower(factor: CholeskyFactor, right: Sequence[Array] | Array) -> Array:
    """Solve L x = `right` along the first axis."""
    solution: list[Array] = []
    for i, row in enumerate(factor):
        entry = right[i]
        for k in range(i):
            entry = entry - row[k] * solution[k]
        solution.append(entry / row[i])
    return jnp.stack(solution)


def solve_upper(factor: CholeskyFactor, right: Sequence[Array] | Array) -> Array:
    """Solve L' x = `right` along the first axis."""
    solution: dict[int, Array] = {}
    for i in reversed(range(len(factor))):
        entry = right[i]
        for k, value in solution.items():
            entry = entry - factor[k][i] * value
        solution[i] = entry / factor[i][i]
    return jnp.stack([solution[i] for i in range(len(factor))])


def compute_log_determinant(factor: CholeskyFactor) -> Array:
    """Compute log det L, which is half of the factorised matrix's."""
    product = factor[0][0]
    for row in factor[1:]:
        product = product * row[-1]
    return jnp.log(product)


def invert_symmetric(matrix: Matrix) -> Matrix:
    """Invert a positive semi-definite matrix; a singular one gives finite values.

    A small matrix is swept elementwise, which stays vectorised under `vmap`.
    """
    size = len(matrix)
    if size > _MAX_UNROLLED_SIZE:
        return solve_symmetric(matrix, jnp.eye(size))
    swept = matrix
    for k, unit in enumerate(np.eye(size)):
        minimum = _MIN_RELATIVE_PIVOT * abs(matrix[k, k]) + (matrix[k, k] == 0)
        pivot = jnp.where(abs(swept[k, k]) < minimum, minimum, swept[k, k])
        row = jnp.where(unit == 1, -1.0, swept[k])
        is_kept = np.outer(1 - unit, 1 - unit) == 1
        swept = jnp.where(is_kept, swept, 0.0) - row[:, None] * (row / pivot)
    return -swept


def apply_matrix(matrix: Array, vectors: Array) -> Array:
    """Multiply by one matrix along the first axis of `vectors`."""
    shape = (len(matrix),) + (1,) * (vectors.ndim - 1)
    products = [matrix[:, k].reshape(shape) * row for k, row in enumerate(vectors)]
    return sum(products[1:], products[0])
