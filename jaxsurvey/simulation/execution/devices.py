"""Find the devices that a run requests, and describe them."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaxsurvey.core.errors import SurveyError, build_missing_extra_error

Device = Any
# One chunk computes while the results of another are transferred.
CONCURRENT_CHUNKS_PER_GPU = 2
_DEFAULT_MEMORY_BYTES = 1 << 33


class Hardware(NamedTuple):
    """Devices of one kind, each of which may allocate `memory_bytes`."""

    kind: str
    is_cpu: bool
    device_count: int
    memory_bytes: int


def describe_hardware(devices: Sequence[Device]) -> Hardware:
    memory_bytes = min(
        (device.memory_stats() or {}).get("bytes_limit", _DEFAULT_MEMORY_BYTES)
        for device in devices
    )
    first = devices[0]
    return Hardware(
        first.device_kind, first.platform == "cpu", len(devices), memory_bytes
    )


def find_devices(name: str | None) -> list[Device]:
    """Resolve a name such as "cpu", "gpu" or "gpu:0,2". None is JAX's default."""
    if name is None:
        return jax.local_devices()
    match = re.fullmatch(r"(cpu|gpu|cuda)(?::(\d+(?:,\d+)*))?", str(name).lower())
    if match is None:
        raise SurveyError(
            f"Unknown device {name!r}. Use 'cpu', 'gpu', or a list such as 'gpu:0,1'."
        )
    try:
        devices = jax.local_devices(backend=match[1])
    except RuntimeError:
        remedy = build_missing_extra_error("cuda", "An NVIDIA GPU")
        if match[1] == "cpu":
            remedy = "Add cpu to JAX_PLATFORMS."
        raise SurveyError(f"JAX finds no device {name!r}. {remedy}") from None
    if not match[2]:
        return devices
    indices = sorted(set(map(int, match[2].split(","))))
    if indices[-1] >= len(devices):
        raise SurveyError(
            f"There is no device {match[1]}:{indices[-1]}. JAX finds {len(devices)}, "
            "indexed from 0."
        )
    return [devices[index] for index in indices]


def get_host_device() -> Device:
    return find_devices("cpu")[0]


def is_out_of_memory(error: Exception) -> bool:
    """JAX reports a failed allocation with several exception types."""
    if isinstance(error, SurveyError):
        return False
    markers = ("RESOURCE_EXHAUSTED", "Out of memory", "OUT_OF_MEMORY")
    return isinstance(error, MemoryError) or any(m in str(error) for m in markers)
