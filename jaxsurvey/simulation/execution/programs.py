"""One group's program, traced from the study or loaded from an earlier process."""

import hashlib
import pickle
import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from threading import RLock, local
from typing import Any, NamedTuple

import jax
import numpy as np
lazy from jax.experimental import serialize_executable

from jaxsurvey.core.precision import float64
from jaxsurvey.simulation import jaxpr_analysis
from jaxsurvey.simulation.execution.devices import Device

_INDEX_BYTES_PER_ROW = 5
_FLOAT_LITERAL = re.compile(r'dense<"0x\w+">|\d\.\d+(?:[eE][-+]\d+)?')
_compilation = local()


class ProgramProperties(NamedTuple):
    """What a traced program shows. Only the last depends on the chunk size."""

    stored_bytes: int  # an upper bound for one replicate, with its index columns
    has_sampler: bool
    has_callbacks: bool
    equation_count: int
    estimated_bytes: int


class Fingerprint:
    """A hash of exact values, and one of the same values in single precision.

    The second stays the same if a population or a truth was computed with other
    rounding, as on another processor.
    """

    def __init__(self) -> None:
        self._exact, self._rounded = hashlib.sha256(), hashlib.sha256()

    def add_text(self, exact: str, rounded: str) -> None:
        self._exact.update(exact.encode())
        self._rounded.update(rounded.encode())

    def add_array(self, array: Any) -> None:
        if isinstance(array, jax.Array) and jax.dtypes.issubdtype(
            array.dtype, jax.dtypes.prng_key
        ):
            array = jax.random.key_data(array)
        array = np.ascontiguousarray(array)
        self._exact.update(array)
        with np.errstate(over="ignore"):
            self._rounded.update(
                array.astype("f4") if array.dtype.kind == "f" else array
            )

    def get_hashes(self) -> tuple[str, str]:
        return self._exact.hexdigest(), self._rounded.hexdigest()


def _round_literal(match: re.Match[str]) -> str:
    """Drop a hexadecimal array, since it is hashed among the constants."""
    return "" if match[0].startswith("dense") else f"{float(match[0]):.5e}"


class Program:
    """A compiled function `(position, input leaves) -> (columns, external inputs)`."""

    def __init__(
        self, properties: ProgramProperties, compiled: Any, hashes: tuple[str, str]
    ) -> None:
        self.properties, self._compiled, self._hashes = properties, compiled, hashes

    @property
    def is_compiled(self) -> bool:
        return self._compiled is not None

    def compile(self) -> jax.stages.Compiled:
        return self._compiled

    def compute_hashes(self) -> tuple[str, str]:
        """Return the `Fingerprint` of the lowered code and its constants."""
        return self._hashes

    def measure_bytes(self) -> int:
        """Compile, and return the temporary and output memory of one call."""
        analysis = self.compile().memory_analysis()
        if analysis is None or not analysis.output_size_in_bytes:
            return self.properties.estimated_bytes  # the backend reports nothing
        return analysis.temp_size_in_bytes + analysis.output_size_in_bytes


class TracedProgram(Program):
    """A program that the first thread to need it compiles, and saves at `path`."""

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Any,
        device: Device,
        size: int,
        path: Path | None,
    ) -> None:
        with jax.default_device(device):
            self._traced = jax.jit(function).trace(np.zeros(3, np.int64), inputs)
        self._device, self._path, self._lock = device, path, RLock()
        jaxpr, columns = self._traced.jaxpr.jaxpr, self._traced.out_info[0]
        value_bytes = sum(each.size * each.dtype.itemsize for each in columns.values())
        properties = ProgramProperties(
            (value_bytes + _INDEX_BYTES_PER_ROW * columns["estimate"].size) // size,
            jaxpr_analysis.has_sampler(jaxpr),
            jaxpr_analysis.has_callbacks(jaxpr),
            sum(1 for _ in jaxpr_analysis.iterate_equations(jaxpr)),
            jaxpr_analysis.estimate_bytes(jaxpr, size),
        )
        super().__init__(properties, None, ("", ""))

    @cached_property
    def _lowered(self) -> jax.stages.Lowered:
        with jax.default_device(self._device):
            lowered = self._traced.lower()
        if self.properties.has_callbacks:
            _run_callbacks_in_float64(lowered)
        return lowered

    def compile(self) -> jax.stages.Compiled:
        with self._lock:
            if self._compiled is None and self._path is not None:
                self._compiled = _compile_and_save(self, self._lowered, self._path)
            elif self._compiled is None:
                self._compiled = self._lowered.compile()
            return self._compiled

    def compute_hashes(self) -> tuple[str, str]:
        with self._lock:
            if not self._hashes[0]:
                fingerprint, text = Fingerprint(), self._lowered.as_text()
                fingerprint.add_text(text, _FLOAT_LITERAL.sub(_round_literal, text))
                for constant in jaxpr_analysis.find_constants(self._traced.jaxpr.jaxpr):
                    fingerprint.add_array(constant)
                self._hashes = fingerprint.get_hashes()
            return self._hashes


def _run_callbacks_in_float64(lowered: Any) -> None:
    """XLA calls back on threads of its own, which lack the 64-bit context.

    JAX converts a callback's arguments and results outside the user's function, so
    only its own wrapper can enter the context early enough.
    """
    callbacks = lowered._lowering.compile_args["host_callbacks"]
    callbacks[:] = map(float64, callbacks)


def _compile_and_save(program: TracedProgram, lowered: Any, path: Path) -> Any:
    """Save a record at `path`, and the executable beside its directory, by its hash.

    Configs that lower to the same program so share an executable. A failure to save
    only costs the next process a trace.
    """
    _register_cache_listener()
    _compilation.is_cache_miss = False
    compiled = lowered.compile()
    with suppress(OSError, ValueError, pickle.PicklingError):
        hashes = program.compute_hashes()
        executable, *trees = serialize_executable.serialize(compiled)
        # One that JAX loaded from its own cache would be serialised without its code.
        if _compilation.is_cache_miss:
            _write_checked(executable, _get_executable_path(path, hashes))
        _write_checked(pickle.dumps((program.properties, hashes, trees)), path)
    return compiled


def load_program(path: Path, device: Device) -> Program | None:
    """Load a program that was saved at `path`. None if it is absent or damaged."""
    with suppress(OSError, ValueError, jax.errors.JaxRuntimeError):
        properties, hashes, trees = pickle.loads(_read_checked(path))
        compiled = serialize_executable.deserialize_and_load(
            _read_checked(_get_executable_path(path, hashes)),
            *trees,
            backend=device.client,
            execution_devices=[device],
        )
        return Program(properties, compiled, hashes)
    return None


@cache
def _register_cache_listener() -> None:
    def record_event(event: str, **_: Any) -> None:
        if event == "/jax/compilation_cache/cache_misses":
            _compilation.is_cache_miss = True

    jax.monitoring.register_event_listener(record_event)


def _get_executable_path(record_path: Path, hashes: tuple[str, str]) -> Path:
    return record_path.parent.with_name(f"executable-{hashes[0]}")


def _write_checked(content: bytes, path: Path) -> None:
    """Other processes can write the same file at the same time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(uuid.uuid4().hex)
    temporary.write_bytes(hashlib.sha256(content).digest() + content)
    temporary.replace(path)


def _read_checked(path: Path) -> bytes:
    with path.open("rb") as file:
        checksum, content = file.read(hashlib.sha256().digest_size), file.read()
    if hashlib.sha256(content).digest() != checksum:
        raise ValueError(f"{path} fails its checksum.")
    return content
