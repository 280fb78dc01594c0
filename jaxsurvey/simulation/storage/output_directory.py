"""The layout of an output directory, and the rules that protect its contents."""

import os
import re
import shutil
import uuid
from collections.abc import Generator
from contextlib import contextmanager, suppress
from math import inf
from pathlib import Path

import pyarrow as pa
lazy from filelock import FileLock

from jaxsurvey.core.errors import SurveyError, format_values
from jaxsurvey.simulation.storage.manifest import (
    MANIFEST,
    Manifest,
    read_manifest,
    write_manifest,
)
from jaxsurvey.simulation.storage.partitions import Partition

PARTITIONS, REPORT = "replicates", "report.html"
SUMMARY_CSV, SUMMARY_PARQUET = "summary.csv", "summary.parquet"
_DERIVED_FILES = (SUMMARY_CSV, SUMMARY_PARQUET, REPORT)
_PARTITION_NAME = re.compile(r"part-(\d+)-(\d+)-(\d+)\.parquet")
_STAGING_PREFIX = ".jaxsurvey-staging-"


def get_partition_path(directory: Path, partition: Partition) -> Path:
    return (
        directory / PARTITIONS / "part-{:05}-{:010}-{:010}.parquet".format(*partition)
    )


def list_partitions(directory: Path, max_start: float = inf) -> list[Partition]:
    """List the stored partitions that start at or below `max_start`, in order."""
    if not (directory / PARTITIONS).is_dir():
        return []
    with os.scandir(directory / PARTITIONS) as entries:
        matches = (_PARTITION_NAME.fullmatch(entry.name) for entry in entries)
        return sorted(
            Partition(*map(int, match.groups()))
            for match in matches
            if match and int(match[2]) <= max_start
        )


def write_partition(staging: Path, partition: Partition, content: pa.Buffer) -> None:
    """Write a file in the `staging` directory, then move it into the results.

    The move is atomic, and fails once the staging directory has been removed. So a
    worker that outlives its run cannot add a file to the results of a later run.
    """
    temporary = staging / uuid.uuid4().hex
    try:
        temporary.write_bytes(content)
        temporary.replace(get_partition_path(staging.parent, partition))
    except OSError:
        with suppress(OSError):
            temporary.unlink()
        raise


def _remove_staging_directories(directory: Path) -> None:
    for path in list(directory.glob(f"{_STAGING_PREFIX}*")):
        # Renaming revokes the path at once, while a worker may still be writing.
        revoked = path.rename(directory / f"{_STAGING_PREFIX}{uuid.uuid4().hex}")
        shutil.rmtree(revoked, ignore_errors=True)


def build_conflict_error(directory: Path, contents: str) -> SurveyError:
    return SurveyError(
        f"{directory} holds {contents}. Choose another directory, or replace them with "
        "--overwrite (overwrite=True in Python)."
    )


def read_earlier_run(directory: Path) -> Manifest | None:
    """Return the manifest of the run to resume. Results without one are refused."""
    if (directory / MANIFEST).exists():
        return read_manifest(directory)
    names = (PARTITIONS, *_DERIVED_FILES)
    if present := [name for name in names if (directory / name).exists()]:
        raise build_conflict_error(directory, format_values(present))
    return None


@contextmanager
def lock_directory(directory: Path) -> Generator[None]:
    """Exclude other runs and their workers. A kill releases the lock."""
    if directory.exists() and not directory.is_dir():
        raise SurveyError(f"out={str(directory)!r} is a file, and must be a directory.")
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / ".lock", timeout=0)
    try:
        lock.acquire()
    except TimeoutError:
        raise SurveyError(f"Another run is writing to {directory}.") from None
    try:
        _remove_staging_directories(directory)
        yield
    finally:
        with suppress(OSError):
            _remove_staging_directories(directory)
        lock.release()


def check_disk_space(directory: Path, required_bytes: int) -> None:
    nearest = next(p for p in (directory, *directory.absolute().parents) if p.exists())
    if required_bytes > (free_bytes := shutil.disk_usage(nearest).free):
        raise SurveyError(
            f"The replicates would take up to {required_bytes / 1e9:,.1f} GB, and the "
            f"disk of {directory} has {free_bytes / 1e9:,.1f} GB free. Run fewer, or "
            "keep only their summaries with --no-store (store=False in Python)."
        )


def begin_run(directory: Path, manifest: Manifest, *, is_resumed: bool) -> Path:
    """Mark the run as incomplete, and return a new staging directory for it.

    Only files of the results format are removed.
    """
    # In this order, a kill never leaves partitions beside another run's manifest.
    if not is_resumed:
        for partition in list_partitions(directory):
            get_partition_path(directory, partition).unlink()
    write_manifest(directory, manifest)
    (directory / PARTITIONS).mkdir(exist_ok=True)
    for name in _DERIVED_FILES:
        (directory / name).unlink(missing_ok=True)
    staging = directory.absolute() / f"{_STAGING_PREFIX}{uuid.uuid4().hex}"
    staging.mkdir()
    return staging
