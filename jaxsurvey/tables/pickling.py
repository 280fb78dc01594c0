"""Keep double precision through `pickle` and `deepcopy`.

JAX restores a 64-bit array as a 32-bit one unless its 64-bit mode is on, so designs
and results store their JAX arrays as NumPy arrays.
"""

from dataclasses import is_dataclass
from functools import partial
from operator import is_
from typing import Any

import jax
import numpy as np
from jax.core import Tracer


class Float64State:
    """A mixin whose pickled state holds no 64-bit JAX array."""

    def __getstate__(self) -> dict[str, Any]:
        return convert_to_numpy(vars(self))


def convert_to_numpy(value: Any) -> Any:
    """Replace the 64-bit JAX arrays in containers and records, copying only those."""
    if isinstance(value, Tracer):
        return value
    if isinstance(value, jax.Array):
        is_numeric = jax.dtypes.issubdtype(value.dtype, np.number)
        return np.asarray(value) if is_numeric and value.dtype.itemsize >= 8 else value
    if isinstance(value, partial):
        function, args, keywords = convert_to_numpy(
            (value.func, value.args, value.keywords)
        )
        return type(value)(function, *args, **keywords)
    if isinstance(value, list | tuple):
        items = list(map(convert_to_numpy, value))
        if all(map(is_, items, value, strict=True)):
            return value
        return getattr(type(value), "_make", type(value))(items)
    if isinstance(value, dict):
        items = list(map(convert_to_numpy, value.values()))
        if all(map(is_, items, value.values(), strict=True)):
            return value
        return type(value)(zip(value, items, strict=True))
    if is_dataclass(value) and hasattr(value, "__dict__"):
        state = vars(value)
        if isinstance(value, type) or (converted := convert_to_numpy(state)) is state:
            return value
        record = object.__new__(type(value))
        vars(record).update(converted)
        return record
    return value
