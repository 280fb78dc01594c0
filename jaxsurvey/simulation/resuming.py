"""Decide whether a run may add to the replicates of an earlier one.

Traced code is compared by a hash of its lowered programs, which is complete. Python
that runs for each replicate has no such hash, so stored replicates are computed again
and compared: a few of each group if its source and state seem unchanged, else all.
"""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxsurvey.core.errors import SurveyError, format_values
from jaxsurvey.simulation.batched import BatchedStudy
from jaxsurvey.simulation.execution.compilation import ProgramCache
from jaxsurvey.simulation.execution.executors import Executor
from jaxsurvey.simulation.execution.fingerprint import (
    hash_source,
    hash_state,
    list_user_files,
)
from jaxsurvey.simulation.execution.runner import FIRST_ROW_COUNT, Task
from jaxsurvey.simulation.execution.scheduling import run_tasks
from jaxsurvey.simulation.storage.manifest import (
    Manifest,
    flatten_config,
    format_version_changes,
)
from jaxsurvey.simulation.storage.output_directory import (
    build_conflict_error,
    get_partition_path,
    list_partitions,
)
from jaxsurvey.simulation.storage.partitions import Partition, decode_partition
from jaxsurvey.simulation.study import Study
from jaxsurvey.simulation.summary import Summary

# Runs that agree on these, their config and their code give the same replicates.
_IDENTITY_KEYS = {
    "seed": "seed",
    "input_hash": "input file",
    "scenarios": "set of scenarios",
    "group_sizes": "grouping of scenarios",
    "estimators": "set of estimators",
    "baseline": "baseline",
    "level": "level",
    "null": "null value",
    "stored": "choice of whether to store replicates",
}
_RUN_KEYS = ("replicates", "precision", "seed", "store")
_SAME_DEVICE_TOLERANCE, _OTHER_DEVICE_TOLERANCE = 1e-9, 1e-6
_MAX_STATE_HASHES = 8


def hash_study_state(study: Study | BatchedStudy) -> str:
    """Hash the user's part of a study."""
    is_built_in = isinstance(study, BatchedStudy) and study.kind != "custom"
    return hash_state(study.added if is_built_in else study)


def describe_programs(
    programs: ProgramCache, chunk_size: int, earlier: Manifest | None
) -> Manifest:
    """Hash the programs at the first run's chunk size, which a later run may change."""
    chunk_size = chunk_size if earlier is None else earlier["program_chunk_size"]
    exact, rounded = programs.compute_hashes(chunk_size)
    return {
        "program_hash": exact,
        "rounded_program_hash": rounded,
        "program_chunk_size": chunk_size,
    }


def describe_host_code(state_hash: str, earlier: Manifest | None) -> dict[str, Any]:
    """Record the user's files, and the states of the study that gave these results.

    There are several states if running the study changes it, as fitting a model can.
    """
    recorded = (earlier or {}).get("host_code", {})
    states = recorded.get("states", [])
    return {
        "files": {
            file: hash_source(file)
            for file in sorted({*list_user_files(), *recorded.get("files", ())})
        },
        "states": states if state_hash in states else [state_hash],
    }


def add_final_state(host_code: dict[str, Any], state_hash: str) -> None:
    """Also record the modules that the study imported only when it ran."""
    for file in set(list_user_files()) - host_code["files"].keys():
        host_code["files"][file] = hash_source(file)
    if state_hash not in (states := host_code["states"]):
        host_code["states"] = [states[0], *states[1:][-_MAX_STATE_HASHES:], state_hash]


def _list_differences(earlier: Manifest, current: Manifest) -> list[str]:
    # An input file is identified by its contents, wherever it is.
    has_same_input = earlier["input_hash"] == current["input_hash"] is not None
    old, new = (
        {
            key: json.dumps(value)
            for key, value in flatten_config(each["config"]).items()
            if key.partition(".")[0] not in _RUN_KEYS
            and not (has_same_input and key.rpartition(".")[2] == "path")
        }
        for each in (earlier, current)
    )
    differences = [
        f"another config ({key} was {old.get(key, 'unset')}, "
        f"and is {new.get(key, 'unset')})"
        for key in old | new
        if old.get(key) != new.get(key)
    ]
    for key, description in _IDENTITY_KEYS.items():
        old_value, new_value = (json.dumps(each[key]) for each in (earlier, current))
        if old_value != new_value:
            is_short = len(old_value + new_value) < 120
            values = f" ({old_value}, not {new_value})" if is_short else ""
            differences.append(f"another {description}{values}")
    return differences


def _build_changed_code_error(
    directory: Path, earlier: Manifest, current: Manifest, evidence: str = ""
) -> SurveyError:
    software = format_version_changes(earlier["versions"], current["versions"])
    cause = "the study's code has changed, or data that it holds"
    cause = f"now {software}" if software else cause
    return build_conflict_error(
        directory, f"results from another computation ({cause}{evidence})"
    )


def check_compatibility(
    directory: Path, earlier: Manifest, current: Manifest, max_replicates: int
) -> None:
    """Raise unless the manifests describe the same run, as far as they can tell."""
    if differences := _list_differences(earlier, current):
        raise build_conflict_error(
            directory, f"results from {' and '.join(differences)}"
        )
    # Other software lowers the same study to another program.
    if earlier["versions"] == current["versions"] and (
        earlier.get("rounded_program_hash")
        not in (None, current["rounded_program_hash"])
    ):
        raise _build_changed_code_error(directory, earlier, current)
    stored_count = max((each.stop for each in list_partitions(directory)), default=0)
    if stored_count > max_replicates:
        raise build_conflict_error(
            directory,
            f"{stored_count:,} replicates, more than the {max_replicates:,} requested",
        )


def _is_code_unchanged(earlier: Manifest, current: Manifest) -> bool:
    if earlier["program_hash"] != current["program_hash"]:
        return False
    old, new = earlier.get("host_code"), current.get("host_code")
    if old is None or new is None:
        return old is new
    return (
        earlier["versions"] == current["versions"]
        and old["states"] == new["states"]
        and old["files"].items() <= new["files"].items()
    )


def _get_compared_values(summary: Summary, first_rows_only: bool) -> np.ndarray:
    """Return values in the estimate's units, with axes (value, scenario, estimator)."""
    if first_rows_only:
        assert summary.first_rows is not None
        return np.concatenate(np.moveaxis(summary.first_rows, -1, 0))
    means = {name: moments.average[:1] for name, moments in summary.moments.items()}
    roots = [np.sqrt(means[name]) for name in ("squared", "spread")]
    return np.concatenate([means["error"], *roots, means["width"], means["truth"]])


def _find_mismatches(
    stored: Summary, computed: Summary, first_rows_only: bool, tolerance: float
) -> np.ndarray:
    """Compare two summaries, with a result for each scenario and estimator."""
    old, new = (_get_compared_values(s, first_rows_only) for s in (stored, computed))
    scale = np.where(np.isfinite(old), np.abs(old), 0).max(0)
    is_close = np.isclose(new, old, rtol=0, atol=tolerance * scale, equal_nan=True).all(
        0
    )
    if not first_rows_only:
        old_moments, new_moments = stored.moments, computed.moments
        is_close &= old_moments["error"].size == new_moments["error"].size
        for name in ("covered", "rejected"):
            is_close &= np.isclose(old_moments[name].mean[0], new_moments[name].mean[0])
    return ~is_close


def verify_partitions(
    directory: Path,
    earlier: Manifest,
    current: Manifest,
    partitions: Sequence[Partition],
    executor: Executor,
    progress: bool,
) -> None:
    """Compute stored replicates again where no hash can vouch for them, and compare."""
    is_unchanged = _is_code_unchanged(earlier, current)
    if is_unchanged and "host_code" not in current:
        return
    sources: Mapping[Partition, Partition] = {each: each for each in partitions}
    if is_unchanged:
        first_of_group = {each.group: each for each in reversed(partitions)}
        sources = {
            each._replace(stop=min(each.stop, each.start + FIRST_ROW_COUNT)): each
            for each in sorted(first_of_group.values())
        }
    elif progress and partitions:
        print(
            "The study or its software may have changed. Computing the stored "
            "replicates again, to compare them.",
            file=sys.stderr,
        )
    is_same_device = earlier["device"] == current["device"]
    tolerance = _SAME_DEVICE_TOLERANCE if is_same_device else _OTHER_DEVICE_TOLERANCE
    for result in run_tasks(executor, (Task(each, each.stop) for each in sources)):
        replicates, partition = result.replicates, sources[result.replicates]
        stored = decode_partition(get_partition_path(directory, partition), partition)[
            1
        ]
        if is_unchanged and stored.first_rows is None:
            continue  # an older release wrote it, and it has been compared in full
        mismatches = _find_mismatches(stored, result.summary, is_unchanged, tolerance)
        if is_unchanged and mismatches.any():
            # An estimator with an unseeded generator does not even agree with itself.
            (repeated,) = run_tasks(executor, [Task(replicates, replicates.stop)])
            mismatches &= ~_find_mismatches(
                result.summary, repeated.summary, True, tolerance
            )
        if mismatches.any():
            names = np.array(current["estimators"])[mismatches.any(0)]
            evidence = (
                f": {format_values(names)} gives other results for replicates "
                f"{replicates.start} to {replicates.stop - 1}"
            )
            raise _build_changed_code_error(directory, earlier, current, evidence)
