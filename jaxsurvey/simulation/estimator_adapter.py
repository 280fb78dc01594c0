"""Call a user's functions, with the arguments that they take and with clear errors."""

import inspect
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from threading import RLock
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax.core import Tracer

from jaxsurvey.core.errors import ConvergenceError, SurveyError
from jaxsurvey.core.execution import jit
from jaxsurvey.core.status import Status
from jaxsurvey.simulation.result_blocks import (
    FIELDS,
    Block,
    read_result,
)
from jaxsurvey.simulation.targets import Targets

Estimator = Callable[..., Any]
Scenario = Mapping[str, Any]
KEY_IMPLEMENTATION = "threefry2x32"
# A model that is refitted in place would give wrong results on two threads.
_EXTERNAL_LOCK = RLock()
# `generate` can split its key, or fold in a counter, but will not reach this index.
_ESTIMATOR_STREAM = 0xFFFF_FFFF


@dataclass(frozen=True)
class External:
    """A function that runs outside JAX. `external` creates one."""

    function: Callable[..., Any]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        with _EXTERNAL_LOCK:
            return self.function(*arguments, **keywords)


def external(function: Callable[..., Any]) -> External:
    """Mark an estimator or a `generate` function that JAX cannot trace.

    It is called for each replicate, one call at a time in each process.

    Parameters
    ----------
    function
        An estimator, which receives a copy of the data in NumPy and may take the
        parameters `rng` and `scenario`; or `generate(rng, scenario)`, which may return
        any data, such as a pandas frame. `rng` is a `numpy.random.Generator` that is
        seeded by the replicate's key.

    Returns
    -------
    External
        A wrapper to pass to `Study` in place of `function`.

    Raises
    ------
    SurveyError
        If `function` is not callable.

    Examples
    --------
    >>> external(np.median)([1.0, 2.0, 4.0]).item()
    2.0
    """
    if not callable(function):
        raise SurveyError(f"external needs a function, not {type(function).__name__}.")
    return function if isinstance(function, External) else External(function)


def format_location(scenario: Scenario, replicate: int | None = None) -> str:
    location = "" if replicate is None else f" at replicate {replicate}"
    return f"{location} in scenario {dict(scenario)}" if scenario else location


def call_user_function(source: str, location: str, call: Callable[[], Any]) -> Any:
    """Return `call()`, or raise an error that says what failed, where and why."""
    try:
        return call()
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).partition('\n')[0]}"
        if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
            cause += (
                " JAX must be able to trace it: use jax.numpy, and jnp.where in "
                "place of `if` or a boolean index. A function that is not JAX "
                "can be wrapped in js.simulation.external."
            )
        raise SurveyError(f"{source} failed{location}. {cause}") from error


def get_failure_status(error: SurveyError) -> Status | None:
    """Return the status, if a user's function failed in only this replicate."""
    cause = error.__cause__ or error
    if isinstance(cause, SurveyError) and (status := getattr(cause, "status", None)):
        return Status(status)
    return Status.NOT_CONVERGED if isinstance(cause, ConvergenceError) else None


def list_extra_parameters(estimator: Estimator) -> list[tuple[inspect.Parameter, str]]:
    """Pair each required parameter after the data with "key", "rng" or "scenario".

    Parameters with other names receive the key, or an external's generator, and then
    the scenario.
    """
    is_external = isinstance(estimator, External)
    try:
        signature = inspect.signature(
            getattr(estimator, "function", estimator) if is_external else estimator
        )
    except TypeError, ValueError:  # some built-in functions have none
        return []
    required = [
        each
        for each in list(signature.parameters.values())[1:]
        if each.default is each.empty
        and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    names = {each.name for each in required}
    unused = [] if names & {"key", "rng"} else ["rng" if is_external else "key"]
    unused += [] if "scenario" in names else ["scenario"]
    pairs = []
    for each in required:
        if each.name in ("key", "scenario"):
            pairs.append((each, each.name))
        elif each.name == "rng":
            pairs.append((each, "rng" if is_external else "key"))
        elif unused:
            pairs.append((each, unused.pop(0)))
    return pairs


def takes_scenario(estimator: Estimator) -> bool:
    return any(role == "scenario" for _, role in list_extra_parameters(estimator))


def create_generator(key_data: np.ndarray, *streams: int) -> np.random.Generator:
    return np.random.default_rng([*np.asarray(key_data).tolist(), *streams])


@jit
def _derive_estimator_key(key_data: Any, stream: Any) -> Any:
    key = jax.random.wrap_key_data(key_data, impl=KEY_IMPLEMENTATION)
    return jax.random.fold_in(jax.random.fold_in(key, _ESTIMATOR_STREAM), stream)


def copy_to_host(data: Any) -> Any:
    """Copy the arrays of `data` to NumPy, and leave tables as tables."""
    return jax.tree.map(_copy_leaf, data)


def _copy_leaf(leaf: Any) -> Any:
    if isinstance(leaf, pd.DataFrame | pd.Series):
        return leaf.copy()
    if not isinstance(leaf, np.ndarray | np.generic | jax.Array):
        return leaf
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return leaf
    return np.array(leaf)


class BoundEstimator:
    """An estimator with its name, and with the arguments that it takes looked up."""

    def __init__(self, name: str, estimator: Estimator, level: float) -> None:
        self.source = f"Estimator {name!r}"
        self._estimator, self._level = estimator, level
        self._parameters = list_extra_parameters(estimator)
        # The stream depends on the name, so adding an estimator changes no other's key.
        self._stream = zlib.crc32(name.encode())

    def _call(self, data: Any, key_data: Any, scenario: Scenario) -> Any:
        if isinstance(self._estimator, External):
            data = copy_to_host(data)
        arguments, keywords = [data], {}
        for parameter, role in self._parameters:
            value: Any = dict(scenario)
            if role == "key":
                value = _derive_estimator_key(key_data, np.uint32(self._stream))
            elif role == "rng":
                value = create_generator(key_data, _ESTIMATOR_STREAM, self._stream)
            if parameter.kind is parameter.KEYWORD_ONLY:
                keywords[parameter.name] = value
            else:
                arguments.append(value)
        return self._estimator(*arguments, **keywords)

    def compute_blocks(
        self, data: Any, key_data: Any, scenario: Scenario, location: str
    ) -> list[Block] | Status:
        """Call the estimator. Return the cause instead, if this replicate fails."""
        try:
            result = call_user_function(
                self.source, location, lambda: self._call(data, key_data, scenario)
            )
            return list(read_result(self.source, result, self._level))
        except SurveyError as error:
            status = get_failure_status(error)
            # An error under a trace would be the same in every replicate.
            if status is None or isinstance(key_data, Tracer):
                raise
            return status

    def align_blocks(
        self, blocks: list[Block] | Status, targets: Targets
    ) -> tuple[Any, Any]:
        """Return the fields, of shape (4, targets), and the status of each target."""
        if isinstance(blocks, Status):
            count = len(targets.labels)
            return np.full((len(FIELDS), count), np.nan), np.full(
                count, blocks, np.int8
            )
        return targets.align_result(self.source, blocks)

    def evaluate(
        self,
        data: Any,
        key_data: Any,
        scenario: Scenario,
        targets: Targets,
        location: str,
    ) -> tuple[Any, Any]:
        blocks = self.compute_blocks(data, key_data, scenario, location)
        return self.align_blocks(blocks, targets)
