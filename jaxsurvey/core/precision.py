"""Double precision without touching JAX's global settings."""

from collections.abc import Callable
from functools import wraps

import jax

from jaxsurvey.core.errors import SurveyError


def float64[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Run `function` in JAX's 64-bit context, which threads do not inherit."""

    @wraps(function)
    def in_double_precision(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.enable_x64(True):
            return function(*args, **kwargs)

    return in_double_precision


def require_float64() -> None:
    """Array functions cannot enter the context: an outer `jit` has rounded by then."""
    if jax.dtypes.canonicalize_dtype(float).itemsize < 8:
        raise SurveyError(
            "jaxsurvey's array functions need double precision. Call them inside "
            "`with jax.enable_x64(True):`, outside any jit or grad, or start your "
            "program with `jax.config.update('jax_enable_x64', True)`."
        )
