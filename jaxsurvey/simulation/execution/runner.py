"""Compute partitions on this process's devices. Every executor's workers run this."""

from collections.abc import Sequence
from concurrent.futures import CancelledError
from functools import partial
from itertools import accumulate
from math import prod
from operator import itemgetter
from pathlib import Path
from queue import SimpleQueue
from threading import Event
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa

from jaxsurvey.core.errors import SurveyError
from jaxsurvey.core.precision import float64
from jaxsurvey.simulation import summary
from jaxsurvey.simulation.batched import BatchedStudy
from jaxsurvey.simulation.execution.chunk_columns import ExternalEvaluator
from jaxsurvey.simulation.execution.chunk_sizing import reduce_chunk_size
from jaxsurvey.simulation.execution.compilation import ProgramCache
from jaxsurvey.simulation.execution.devices import (
    CONCURRENT_CHUNKS_PER_GPU,
    Device,
    describe_hardware,
    get_host_device,
    is_out_of_memory,
)
from jaxsurvey.simulation.storage.output_directory import write_partition
from jaxsurvey.simulation.storage.partitions import (
    Partition,
    build_table,
    encode_partition,
)
from jaxsurvey.simulation.summary import STATUS, STORED, Columns, Summary

MAX_THREADS = 1024
MAX_ROWS_PER_BLOCK = 1 << 17  # that a thread holds in host memory
FIRST_ROW_COUNT = 4


class RunSettings(NamedTuple):
    """All that a worker needs to know of a run.

    `has_host_code` says that the study runs Python for each replicate, which no hash
    of its programs covers.
    """

    study: BatchedStudy
    seed: int
    chunk_size: int
    store: bool
    has_host_code: bool
    has_output_directory: bool

    @property
    def median_count(self) -> int:
        row_count = sum(map(self.study.count_rows, range(len(self.study.groups))))
        return summary.count_median_replicates(row_count)


class Task(NamedTuple):
    """Replicates to compute, as files of `partition_length` replicates each.

    A worker that can write to the directory `staging` stores the files itself.
    """

    replicates: Partition
    partition_length: int
    staging: Path | None = None


class TaskResult(NamedTuple):
    """`files` holds the partitions that the worker has not written."""

    replicates: Partition
    summary: Summary
    files: dict[Partition, pa.Buffer]
    chunk_size: int


@partial(jax.jit, static_argnames=("baseline", "null", "median_count"))
def _accumulate_moments(
    packed: Any,
    columns: Columns,
    bounds: Any,
    baseline: int,
    null: float,
    median_count: int,
) -> tuple[Any, Any]:
    """Add replicates `bounds[0]` to `bounds[1]` of a chunk to the packed moments.

    Also return the errors of the chunk's first `median_count` replicates.
    """
    index = jnp.arange(columns["truth"].shape[-1])
    is_included = (bounds[0] <= index) & (index < bounds[1])
    masked = {**columns, "truth": jnp.where(is_included, columns["truth"], jnp.nan)}
    if STATUS in columns:
        masked[STATUS] = jnp.where(is_included, columns[STATUS], 0)
    moments = summary.compute_moments(masked, baseline, null)
    earlier = summary.unpack_moments(packed, summary.get_shapes(moments))
    errors = (columns["estimate"] - columns["truth"])[..., :median_count]
    return summary.pack_moments(summary.merge_moments(earlier, moments)), errors


def _accumulates_on_device(device: Device) -> bool:
    """On a CPU, NumPy is as fast and has nothing to compile."""
    return device.platform != "cpu"


class Runner:
    """Computes tasks. Any number of threads may call it at once."""

    def __init__(
        self, settings: RunSettings, devices: Sequence[Device], programs: ProgramCache
    ) -> None:
        self._settings, self._programs = settings, programs
        self._chunk_size, self._cancelled = settings.chunk_size, Event()
        self._hardware = describe_hardware(devices)
        self._free_devices: SimpleQueue[Device] = SimpleQueue()
        slots = MAX_THREADS if self._hardware.is_cpu else CONCURRENT_CHUNKS_PER_GPU
        for device in list(devices) * slots:
            self._free_devices.put(device)
        self._on_device = (
            _accumulates_on_device(devices[0]) and not settings.has_host_code
        )
        study, self._median_count = settings.study, settings.median_count
        sizes = (len(group.scenarios) for group in study.groups)
        self._first_scenarios = [0, *accumulate(sizes)]
        baseline = study.names.index(study.baseline or study.names[0])
        self._options: dict[str, Any] = {"baseline": baseline, "null": study.null}

    def cancel(self) -> None:
        self._cancelled.set()

    def _raise_if_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise CancelledError

    @float64
    def run_task(self, task: Task) -> TaskResult:
        total, files, staging = None, {}, task.staging
        for partition in task.replicates.split(task.partition_length):
            partition_summary, columns = self._compute_partition(partition)
            total = summary.merge_summaries(total, partition_summary)
            if not (self._settings.store or self._settings.has_output_directory):
                continue
            first_scenario = self._first_scenarios[partition.group]
            names = self._settings.study.names
            table = build_table(columns, first_scenario, names, partition.start)
            files[partition] = encode_partition(table, partition_summary)
            if staging is not None:
                try:
                    write_partition(staging, partition, files[partition])
                    del files[partition]
                except OSError:  # the client writes them, or reports why it cannot
                    staging = None
        assert total is not None
        return TaskResult(task.replicates, total, files, self._chunk_size)

    def _compute_partition(self, partition: Partition) -> tuple[Summary, Columns]:
        if self._settings.store:
            return self._compute_block(partition)
        blocks, total = [partition], None
        if not self._on_device:
            size = self._chunk_size
            chunk_rows = self._settings.study.count_rows(partition.group) * size
            blocks = partition.split(max(MAX_ROWS_PER_BLOCK // chunk_rows, 1) * size)
        for block in blocks:
            total = summary.merge_summaries(total, self._compute_block(block)[0])
        assert total is not None
        return total, dict.fromkeys(STORED, np.empty((0, 0, 0)))

    def _compute_block(self, block: Partition) -> tuple[Summary, Columns]:
        device_summary, chunks = self._compute_within_memory(block)
        columns = self._gather_chunks(block, chunks) if chunks else {}
        if device_summary is not None:
            return device_summary, columns
        errors, first_rows = (), None
        if (count := self._median_count - block.start) > 0:
            errors = (columns["estimate"][..., :count] - columns["truth"][..., :count],)
        if self._settings.has_host_code:
            first_rows = np.stack([columns[n][..., :FIRST_ROW_COUNT] for n in STORED])
        moments = summary.compute_moments(columns, **self._options)
        return Summary(moments, errors, first_rows), columns

    def _compute_within_memory(
        self, block: Partition
    ) -> tuple[Summary | None, list[Any]]:
        """Compute on a free device, with smaller chunks until they fit."""
        device = self._free_devices.get()
        try:
            while True:
                size = self._chunk_size
                try:
                    return self._compute_chunks(block, device, size)
                except Exception as error:
                    if not is_out_of_memory(error):
                        raise
                    if size == 1:
                        raise SurveyError(
                            f"One replicate does not fit in the memory of {device}."
                        ) from error
                program = self._programs.get_program(block.group, device, size)
                used_bytes = program.measure_bytes() if program.is_compiled else 0
                reduced = reduce_chunk_size(size, used_bytes, self._hardware)
                self._chunk_size = min(self._chunk_size, reduced)
        finally:
            self._free_devices.put(device)

    def _compute_chunks(
        self, block: Partition, device: Device, size: int
    ) -> tuple[Summary | None, list[Any]]:
        """Queue all chunks, then wait once. Chunks start at multiples of `size`."""
        packed, shapes, chunks, errors = None, {}, [], []
        for chunk in block.split(size):
            self._raise_if_cancelled()
            start = chunk.start - chunk.start % size
            columns, inputs = self._programs.launch_chunk(
                self._settings.seed, chunk.group, start, device, size
            )
            bounds = np.array([chunk.start - start, chunk.stop - start])
            if self._on_device:
                if packed is None:
                    shapes = self._get_moment_shapes(columns)
                    length = sum(prod(s) for each in shapes.values() for s in each)
                    packed = jax.device_put(np.zeros(length), device)
                packed, first_errors = _accumulate_moments(
                    packed,
                    columns,
                    bounds,
                    **self._options,
                    median_count=self._median_count,
                )
                if chunk.start < self._median_count:
                    bounded = np.minimum(bounds, self._median_count - start)
                    errors.append((first_errors, bounded))
            if self._settings.store or not self._on_device:
                chunks.append((columns, inputs, bounds))
            del columns, inputs  # the next chunk can reuse their memory
        # `device_get` alone never returns if an output buffer could not be allocated.
        ready = jax.block_until_ready((packed, chunks, errors))
        packed, chunks, errors = jax.device_get(ready)
        if packed is None:
            return None, chunks
        errors = tuple(values[..., slice(*bounds)] for values, bounds in errors)
        return Summary(summary.unpack_moments(packed, shapes), errors), chunks

    def _get_moment_shapes(self, columns: Columns) -> summary.MomentShapes:
        empty = {name: np.empty((*c.shape[:-1], 0)) for name, c in columns.items()}
        return summary.get_shapes(summary.compute_moments(empty, **self._options))

    def _gather_chunks(self, block: Partition, chunks: list[Any]) -> Columns:
        """Concatenate the chunks' columns, and run the external estimators."""
        columns = {
            name: np.concatenate([c[name][..., a:b] for c, _, (a, b) in chunks], -1)
            for name in chunks[0][0]
        }
        study = self._settings.study
        if not study.externals:
            return columns
        dataset_count = len(chunks[0][1].datasets)
        evaluator = ExternalEvaluator(study, study.groups[block.group], dataset_count)
        replicates = (
            jax.tree.map(itemgetter(index), inputs)
            for _, inputs, bounds in chunks
            for index in range(*bounds)
        )
        with jax.default_device(get_host_device()):
            for index, inputs in enumerate(replicates):
                self._raise_if_cancelled()
                views = {name: values[..., index] for name, values in columns.items()}
                evaluator.fill_replicate(block.start + index, views, inputs)
        return columns
