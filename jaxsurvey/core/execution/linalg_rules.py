"""NumPy rules for matrix decompositions, through the LAPACK routines that XLA calls.

A decomposition that fails gives NaN for that matrix, and raises nothing.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn
lazy from scipy.linalg import get_blas_funcs, get_lapack_funcs

from jaxsurvey.core.execution.rules import (
    Rule,
    UnsupportedPrimitiveError,
    get_input_type,
)


def _map_over_batch(
    equation: JaxprEqn, function: Callable[..., Any], core_rank: int = 2
) -> Callable[..., Any]:
    """Apply `function` to each matrix. It returns its outputs, or None on failure."""
    batch_shape = get_input_type(equation).shape[:-core_rank]
    types: list[Any] = [each.aval for each in equation.outvars]
    is_empty = not all(get_input_type(equation, i).size for i in (0, -1))
    if is_empty and any(each.size for each in types):
        raise UnsupportedPrimitiveError("decomposition of an empty matrix")

    def apply(*operands: Any) -> Any:
        outputs = [np.empty(each.shape, each.dtype) for each in types]
        for index in () if is_empty else np.ndindex(batch_shape):
            values = function(*(operand[index] for operand in operands))
            for number, output in enumerate(outputs):
                output[index] = np.nan if values is None else values[number]
        return outputs if equation.primitive.multiple_results else outputs[0]

    return apply


def _get_lapack_routine(name: str, equation: JaxprEqn) -> Any:
    return get_lapack_funcs(name, dtype=get_input_type(equation).dtype)


def _build_cholesky(equation: JaxprEqn) -> Callable[..., Any]:
    potrf = _get_lapack_routine("potrf", equation)

    def decompose(matrix: Any) -> Any:
        factor, status = potrf(matrix, lower=True)
        return None if status else [factor]

    return _map_over_batch(equation, decompose)


def _convert_pivots(pivots: Any, size: int) -> list[int]:
    permutation = list(range(size))
    for row, pivot in enumerate(pivots.tolist()):
        permutation[row], permutation[pivot] = permutation[pivot], permutation[row]
    return permutation


def _build_lu(equation: JaxprEqn) -> Callable[..., Any]:
    getrf = _get_lapack_routine("getrf", equation)

    def decompose(matrix: Any) -> Any:
        factors, pivots, _ = getrf(matrix)
        return factors, pivots, _convert_pivots(pivots, len(matrix))

    return _map_over_batch(equation, decompose)


def _build_permutation(equation: JaxprEqn) -> Callable[..., Any]:
    size = equation.params["permutation_size"]
    return _map_over_batch(equation, lambda pivots: [_convert_pivots(pivots, size)], 1)


def _build_triangular_solve(equation: JaxprEqn) -> Callable[..., Any]:
    params = equation.params
    trsm: Any = get_blas_funcs("trsm", dtype=get_input_type(equation).dtype)
    options = {
        "side": not params["left_side"],
        "lower": params["lower"],
        "trans_a": params["transpose_a"],
        "diag": params["unit_diagonal"],
    }
    return _map_over_batch(equation, lambda a, b: [trsm(1.0, a, b, **options)])


def _build_eigh(equation: JaxprEqn) -> Callable[..., Any]:
    if equation.params["subset_by_index"] is not None:
        raise UnsupportedPrimitiveError("eigh with subset_by_index")
    syevd = _get_lapack_routine("syevd", equation)

    def decompose(matrix: Any) -> Any:
        values, vectors, status = syevd(matrix, lower=equation.params["lower"])
        return None if status else [vectors, values]

    return _map_over_batch(equation, decompose)


def _build_qr(equation: JaxprEqn) -> Callable[..., Any]:
    if equation.params["pivoting"]:
        raise UnsupportedPrimitiveError("qr with pivoting")
    mode = "complete" if equation.params["full_matrices"] else "reduced"
    return _map_over_batch(equation, lambda matrix: np.linalg.qr(matrix, mode))


def _build_svd(equation: JaxprEqn) -> Callable[..., Any]:
    if equation.params["subset_by_index"] is not None:
        raise UnsupportedPrimitiveError("svd with subset_by_index")
    gesdd = _get_lapack_routine("gesdd", equation)
    options = {name: equation.params[name] for name in ("compute_uv", "full_matrices")}

    def decompose(matrix: Any) -> Any:
        if not np.isfinite(matrix).all():  # gesdd need not terminate on infinities
            return None
        left, values, right, status = gesdd(matrix, **options)
        return None if status else [values, left, right]

    return _map_over_batch(equation, decompose)


RULES: dict[str, Rule] = {
    "cholesky": _build_cholesky,
    "lu": _build_lu,
    "lu_pivots_to_permutation": _build_permutation,
    "triangular_solve": _build_triangular_solve,
    "eigh": _build_eigh,
    "qr": _build_qr,
    "svd": _build_svd,
}
