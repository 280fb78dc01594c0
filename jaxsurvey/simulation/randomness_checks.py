"""Check that a study's random numbers come only from each replicate's key."""

import pickle
import random
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax.extend.core import Jaxpr

from jaxsurvey.core.errors import SurveyError
from jaxsurvey.simulation.jaxpr_analysis import find_constants, find_dependencies

_TRACED_REMEDY = (
    "It is traced once, so NumPy, pandas or `random` would give every replicate the "
    "same numbers. Draw them with jax.random and its key, or pass "
    "generate=js.simulation.external(function), where function(rng, scenario) draws "
    "from rng."
)
_PROBE_KEY_COUNT = 50


def get_global_random_state() -> tuple[Any, ...]:
    return pickle.dumps(np.random.get_state()), random.getstate()  # noqa: NPY002


def check_key_is_used(jaxpr: Jaxpr, location: str) -> None:
    """Check a replicate's program, whose first input is the key."""
    if not find_dependencies(jaxpr, len(jaxpr.outvars))[0][0]:
        raise SurveyError(
            f"The data of generate do not depend on the key{location}, so all "
            f"replicates would be identical. {_TRACED_REMEDY}"
        )


def check_constants_repeat(trace_data: Callable[[], Jaxpr], location: str) -> None:
    """Trace `generate` twice. Numbers from another generator appear as constants."""
    first, second = (find_constants(trace_data(), min_ndim=0) for _ in range(2))
    if not _are_equal(first, second):
        raise SurveyError(
            f"generate gives other numbers each time that it is called{location}, so "
            f"its data do not depend on the key alone. {_TRACED_REMEDY}"
        )


def check_external_data(generate: Callable[[int], Any], location: str) -> None:
    """Check `generate(index)`, which calls the user's function with a seeded `rng`."""
    first = generate(0)
    if not _are_equal(first, generate(0)):
        raise SurveyError(
            f"generate gave different data for the same rng{location}, so no replicate "
            "could be reproduced. Draw every random number from its argument rng, as "
            "in frame.sample(n, random_state=rng)."
        )
    if all(_are_equal(first, generate(i)) for i in range(1, _PROBE_KEY_COUNT)):
        raise SurveyError(
            f"The data of generate do not depend on the key{location}: "
            f"{_PROBE_KEY_COUNT} generators gave the same data. Draw from its argument "
            "rng, as in frame.sample(n, random_state=rng)."
        )


def _are_equal(left: Any, right: Any) -> bool:
    return _serialise_leaves(left) == _serialise_leaves(right)


def _serialise_leaves(data: Any) -> Sequence[Any]:
    def serialise_leaf(leaf: Any) -> Any:
        if isinstance(leaf, pd.DataFrame | pd.Series):
            return leaf.to_csv()
        if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(
            leaf.dtype, jax.dtypes.prng_key
        ):
            leaf = jax.random.key_data(leaf)
        if hasattr(leaf, "__array__"):
            array = np.asarray(leaf)
            return str(array.tolist()) if array.dtype == object else array.tobytes()
        return pickle.dumps(leaf)

    return [serialise_leaf(leaf) for leaf in jax.tree.leaves(data)]
