"""Run a study: find the missing replicates, compute them, and gather the results."""

import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from jaxsurvey.core.errors import (
    SurveyError,
    build_missing_extra_error,
    check_count,
    check_seed,
    warn,
)
from jaxsurvey.core.precision import float64
from jaxsurvey.simulation import resuming, stopping_rule
from jaxsurvey.simulation.batched import BatchedStudy
from jaxsurvey.simulation.execution.compilation import ProgramCache
from jaxsurvey.simulation.execution.devices import get_host_device
from jaxsurvey.simulation.execution.executors import Executor, ThreadExecutor, Workload
from jaxsurvey.simulation.execution.progress import show_progress
from jaxsurvey.simulation.execution.runner import RunSettings
from jaxsurvey.simulation.execution.scheduling import plan_tasks, run_tasks
from jaxsurvey.simulation.reporting.report import add_study_sections, write_report
from jaxsurvey.simulation.results import Results, write_summary
from jaxsurvey.simulation.storage import output_directory
from jaxsurvey.simulation.storage.manifest import (
    Manifest,
    build_manifest,
    write_manifest,
)
from jaxsurvey.simulation.storage.partition_store import PartitionStore
from jaxsurvey.simulation.study import Study, check_study

MAX_REPLICATES = 2_000_000_000
MAX_BYTES_IN_MEMORY = 8_000_000_000
_MAX_CHUNK_SIZE = 1 << 24
_ACCELERATOR_HASH_CHUNK_SIZE = 2


@float64
def run(
    study: Study | BatchedStudy,
    *,
    replicates: int = 1000,
    seed: int = 1,
    out: str | Path | None = None,
    precision: Mapping[str, float] | None = None,
    store: bool = True,
    device: str | None = None,
    workers: int | None = None,
    scheduler: Any = None,
    chunk_size: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
    config: Mapping[str, Any] | None = None,
) -> Results:
    """Simulate every scenario of a study.

    Parameters
    ----------
    study
        The study to run.
    replicates
        The number of replicates of each scenario.
    seed
        With a replicate's group and index, it determines the replicate's key.
    out
        The output directory. If it holds part of the same run, only the rest is
        computed. Without one, the replicates stay in memory.
    precision
        Monte Carlo errors to reach in every row, such as `{"coverage": 0.005}`.
        `replicates` is then the maximum.
    store
        Whether to keep each replicate, or only the summaries.
    device
        "cpu", "gpu" for all GPUs, or a list such as "gpu:0,1". By default a GPU is
        used only if the run would take the CPU longer than compiling for the GPU.
    workers, scheduler
        The number of threads, by default one for each core; or a Dask address, client
        or cluster.
    chunk_size
        The number of replicates computed at once; by default what suits the device.
    overwrite
        Whether to replace any results that `out` holds.
    progress
        Whether to report progress on the standard error stream.
    config
        Settings to record in the manifest.

    Returns
    -------
    Results
        The summary, and the replicates if they were stored.

    Raises
    ------
    SurveyError
        If a function of the study fails, a target has no truth, the data do not depend
        on the key, `out` holds another run, or the replicates cannot fit.

    Examples
    --------
    >>> study = Study(
    ...     generate=lambda key, scenario: jax.random.normal(key, (10,)),
    ...     estimators={"mean": lambda y: y.mean()},
    ...     truth=0.0,
    ... )
    >>> run(study, replicates=100).summary()[["estimator", "replicates", "failed"]]
      estimator  replicates  failed
    0      mean         100       0
    """
    start_time, directory = time.perf_counter(), None if out is None else Path(out)
    check_study(study)
    max_count = check_count("replicates", replicates, maximum=MAX_REPLICATES)
    seed, precision = check_seed(seed), stopping_rule.validate_precision(precision)
    if chunk_size is not None:
        chunk_size = check_count("chunk_size", chunk_size, maximum=_MAX_CHUNK_SIZE)

    with ExitStack() as stack:
        stack.enter_context(jax.default_device(get_host_device()))
        # A new directory is created only once the study has been traced without error.
        earlier, is_locked = None, directory is not None and directory.exists()
        if directory is not None and is_locked:
            stack.enter_context(output_directory.lock_directory(directory))
            earlier = (
                None if overwrite else output_directory.read_earlier_run(directory)
            )
        executor = _create_executor(device, workers, scheduler)
        stack.enter_context(closing(executor))

        state_hash = "" if directory is None else resuming.hash_study_state(study)
        programs = ProgramCache(study.batched())
        workload = Workload(programs, max_count, bool(store), chunk_size)
        session = _create_session(workload, executor, seed, directory, earlier, config)
        manifest, count = session.manifest, max_count
        if precision:
            count = min(max_count, stopping_rule.INITIAL_REPLICATE_COUNT)
        if directory is not None and session.settings.has_host_code:
            manifest["host_code"] = resuming.describe_host_code(state_hash, earlier)

        partitions = []
        if directory is not None and earlier is not None:
            resuming.check_compatibility(directory, earlier, manifest, max_count)
            count = max(count, min(earlier["replicates"], max_count))
            partitions = session.store.recover(directory, session.settings.median_count)
        session.check_space(count)
        executor.start(session.settings, programs)
        manifest["replicates"] = count
        if directory is not None:
            if earlier is not None:
                resuming.verify_partitions(
                    directory, earlier, manifest, partitions, executor, progress
                )
            elif not is_locked:
                stack.enter_context(output_directory.lock_directory(directory))
                if not overwrite and output_directory.read_earlier_run(directory):
                    raise SurveyError(f"Another run has just written to {directory}.")
            session.store.staging = output_directory.begin_run(
                directory, manifest, is_resumed=earlier is not None
            )
        if progress and partitions:
            done = sum(each.size for each in partitions) / len(programs.study.groups)
            print(f"Resuming: {done / count:.0%} is done.", file=sys.stderr)

        results = session.reach_precision(count, max_count, precision, progress)
        manifest |= {"complete": True, "seconds": time.perf_counter() - start_time}
        if directory is not None:
            if session.settings.has_host_code:
                final_hash = resuming.hash_study_state(study)
                resuming.add_final_state(manifest["host_code"], final_hash)
            write_summary(results, directory)
            write_manifest(directory, manifest)
            results = add_study_sections(results, programs.study.sections)
            write_report(results, directory / output_directory.REPORT)
        return results


def _create_executor(
    device: str | None, workers: int | None, scheduler: Any
) -> Executor:
    if scheduler is None:
        return ThreadExecutor(device, workers)
    if workers is not None:
        raise SurveyError("A scheduler has its own workers: leave out `workers`.")
    try:
        from jaxsurvey.simulation.execution.cluster import ClusterExecutor
    except ModuleNotFoundError as error:
        raise build_missing_extra_error("dask", "A scheduler") from error
    return ClusterExecutor(device, scheduler)


def _resolve_chunk_size(
    workload: Workload, executor: Executor, earlier: Manifest | None
) -> int:
    programs, replicate_count, _, requested_size = workload
    if earlier is not None and earlier["device"] == executor.hardware.kind:
        size = earlier["chunk_size"]
        if requested_size is None and replicate_count <= earlier["replicates"]:
            return size
        # A Markov chain magnifies the rounding differences between chunk sizes.
        properties = programs.list_properties(earlier["program_chunk_size"])
        if any(each.has_sampler for each in properties):
            if requested_size not in (None, size):
                warn(
                    f"chunk_size={requested_size} is ignored: the study runs a "
                    f"sampler, and so keeps its chunk size of {size:,}."
                )
            return size
    return requested_size or executor.select_chunk_size(workload)


def _create_session(
    workload: Workload,
    executor: Executor,
    seed: int,
    directory: Path | None,
    earlier: Manifest | None,
    config: Mapping[str, Any] | None,
) -> _Session:
    """Choose the device and chunk size, trace every program, and describe the run."""
    programs, study = workload.programs, workload.programs.study
    executor.select_device(workload)
    size = _resolve_chunk_size(workload, executor, earlier)
    manifest = build_manifest(
        study,
        config,
        seed=seed,
        chunk_size=size,
        stored=workload.store,
        device=executor.hardware.kind,
    )
    if directory is not None:
        hashed_size = size if executor.hardware.is_cpu else _ACCELERATOR_HASH_CHUNK_SIZE
        manifest |= resuming.describe_programs(programs, hashed_size, earlier)
    has_callbacks = any(each.has_callbacks for each in programs.list_properties(size))
    has_host_code = has_callbacks or bool(study.externals)
    settings = RunSettings(
        study, seed, size, workload.store, has_host_code, directory is not None
    )
    store = PartitionStore(len(study.groups))
    return _Session(settings, programs, executor, store, manifest, directory)


@dataclass(frozen=True)
class _Session:
    settings: RunSettings
    programs: ProgramCache
    executor: Executor
    store: PartitionStore
    manifest: Manifest
    directory: Path | None

    def check_space(self, replicate_count: int) -> None:
        gaps = self.store.find_missing(replicate_count) if self.settings.store else []
        size = self.settings.chunk_size
        required_bytes = sum(
            gap.size * self.programs.get_properties(gap.group, size).stored_bytes
            for gap in gaps
        )
        if self.directory is not None:
            output_directory.check_disk_space(self.directory, required_bytes)
        elif required_bytes > MAX_BYTES_IN_MEMORY:
            raise SurveyError(
                f"The replicates would take up to {required_bytes / 1e9:,.0f} GB of "
                f"memory, and the limit is {MAX_BYTES_IN_MEMORY / 1e9:.0f}. Give a "
                "directory as `out`, or keep only their summaries with store=False."
            )

    def reach_precision(
        self, count: int, max_count: int, precision: Mapping[str, float], progress: bool
    ) -> Results:
        """Compute `count` replicates, then more until `precision` is reached."""
        results = self._compute_missing(count, progress)
        while (
            ratio := stopping_rule.compute_error_ratio(results.measures, precision)
        ) > 1:
            if count == max_count:
                warn(
                    f"After {max_count:,} replicates, a Monte Carlo error is still "
                    f"{ratio:.2g} times the requested precision. Allow more replicates."
                )
                break
            count = min(stopping_rule.compute_next_count(count, ratio), max_count)
            self.check_space(count)
            results = self._compute_missing(count, progress)
        if precision:
            self.manifest["precision"] = {
                "asked": precision,
                "reached": bool(ratio <= 1),
            }
        return results

    def _compute_missing(self, replicate_count: int, progress: bool) -> Results:
        gaps = self.store.find_missing(replicate_count)
        tasks = plan_tasks(
            gaps, self.settings, self.programs, self.executor, self.store.staging
        )
        try:
            if replicate_count > self.manifest["replicates"]:
                self._update_manifest(replicates=replicate_count)
            with show_progress(sum(g.size for g in gaps), enabled=progress) as advance:
                for replicates, summary, files, size in run_tasks(self.executor, tasks):
                    self.store.record(replicates, summary, files)
                    if size < self.manifest["chunk_size"]:
                        self._update_manifest(chunk_size=size)
                    advance(replicates.size)
        except OSError as error:
            raise SurveyError(
                f"{self.directory} cannot be written: {error.strerror or error}. "
                "Finished partitions are kept, and the same command resumes from them."
            ) from error
        measures = self.store.compute_measures(self.settings.study.names)
        return Results(self.manifest, measures, self.directory, self.store.contents)

    def _update_manifest(self, **changes: Any) -> None:
        self.manifest.update(changes)
        if self.directory is not None:
            write_manifest(self.directory, self.manifest)
