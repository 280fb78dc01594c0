"""The manifest, which describes a run as JSON."""

import json
import platform
import re
from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jaxsurvey.core.errors import SurveyError, format_values
from jaxsurvey.core.status import Status
from jaxsurvey.simulation.batched import BatchedStudy
from jaxsurvey.tables.output import write_durably

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_REQUIRED_TYPES = {
    "complete": bool,
    "title": str,
    "kind": str,
    "seed": int,
    "chunk_size": int,
    "stored": bool,
    "config": dict,
    "input_hash": str | None,
    "versions": dict,
    "device": str,
    "estimators": list,
    "added": list,
    "baseline": str,
    "level": float,
    "null": float | int,
    "group_sizes": list,
    "scenarios": list,
    "facts": dict,
    "program_hash": str,
    "program_chunk_size": int,
    "replicates": int,
}
_MEMORY_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")

Manifest = dict[str, Any]


@cache
def get_versions() -> dict[str, str]:
    packages = ("jaxsurvey", "jax", "jaxlib", "numpy", "numpyro", "equinox")
    python = ".".join(platform.python_version_tuple()[:2])
    return {"python": python} | {name: version(name) for name in packages}


def format_version_changes(
    earlier: Mapping[str, str], current: Mapping[str, str]
) -> str:
    return ", ".join(
        f"{name} {current.get(name)} against {earlier_version}"
        for name, earlier_version in earlier.items()
        if current.get(name) != earlier_version
    )


def _format_label(value: Any) -> Any:
    """Convert a scenario's value to JSON that is the same in every process."""
    if getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(name := getattr(value, "__name__", None), str):
        return name
    if isinstance(value, set | frozenset):
        return str(sorted(map(_format_label, value), key=str))
    text = str(value)
    if _MEMORY_ADDRESS.search(text) and text.startswith("<"):
        names = getattr(value, "arg_constraints", ())  # of a NumPyro distribution
        parameters = ", ".join(f"{n}={_format_label(getattr(value, n))}" for n in names)
        return f"{type(value).__name__}({parameters})"
    return _MEMORY_ADDRESS.sub("", text)


def build_manifest(
    study: BatchedStudy, config: Mapping[str, Any] | None, **run_settings: Any
) -> Manifest:
    facts = dict(study.facts)
    return {
        "format_version": FORMAT_VERSION,
        "complete": False,
        "title": str(study.title),
        "kind": study.kind,
        **run_settings,
        "config": dict(config or {}),
        "input_hash": facts.pop("input_hash", None),
        "versions": dict(get_versions()),
        "estimators": study.names,
        "added": list(study.added),
        "baseline": study.baseline or study.names[0],
        "level": float(study.level),
        "null": float(study.null),
        "status_names": [status.name.lower() for status in Status],
        "group_sizes": [len(group.scenarios) for group in study.groups],
        "scenarios": [
            {column: _format_label(value) for column, value in scenario.items()}
            for scenario in study.scenarios
        ],
        "facts": facts,
    }


def read_manifest(directory: Path) -> Manifest:
    path = directory / MANIFEST
    remedy = "Restore it, or run the study again with --overwrite (overwrite=True)."
    try:
        manifest = json.loads(path.read_bytes())
        format_version = int(manifest["format_version"])
    except FileNotFoundError, NotADirectoryError:
        raise SurveyError(
            f"{directory} is not an output directory: it has no {MANIFEST}."
        ) from None
    except ValueError, KeyError, TypeError:
        raise SurveyError(
            f"{path} is damaged, or was not written by jaxsurvey. {remedy}"
        ) from None
    if format_version > FORMAT_VERSION:
        raise SurveyError(
            f"{directory} has format {format_version}, and this jaxsurvey reads up to "
            f"{FORMAT_VERSION}. Upgrade jaxsurvey to open it."
        )
    if invalid_keys := [
        key
        for key, expected_type in _REQUIRED_TYPES.items()
        if not isinstance(manifest.get(key, NotImplemented), expected_type)
    ]:
        raise SurveyError(
            f"{path} is damaged: it has no valid {format_values(invalid_keys)}. "
            f"{remedy}"
        )
    return manifest


def write_manifest(directory: Path, manifest: Manifest) -> None:
    write_durably(json.dumps(manifest, indent=1).encode(), directory / MANIFEST)


def flatten_config(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return a config's values under keys such as "frame.size"."""
    values = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            values |= flatten_config(value, f"{prefix}{key}.")
        else:
            values[f"{prefix}{key}"] = value
    return values
