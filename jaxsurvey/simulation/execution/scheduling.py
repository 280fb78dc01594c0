"""Divide missing replicates into tasks, and keep an executor supplied with them."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from queue import SimpleQueue

from jaxsurvey.simulation.execution.compilation import ProgramCache
from jaxsurvey.simulation.execution.executors import Executor
from jaxsurvey.simulation.execution.runner import (
    MAX_ROWS_PER_BLOCK,
    RunSettings,
    Task,
    TaskResult,
)
from jaxsurvey.simulation.storage.partitions import Partition

_MAX_CHUNKS_PER_PARTITION = _MAX_PARTITIONS_PER_TASK = 64
_MIN_TASK_COUNT, _MIN_TASKS_PER_SLOT, _QUEUED_TASKS_PER_SLOT = 32, 8, 3


def compute_lengths(
    row_count: int,
    chunk_size: int,
    total_work: int,
    slot_count: int,
    *,
    store: bool,
    is_cpu: bool,
    workers_write: bool,
) -> tuple[int, int]:
    """Return the number of replicates in a partition, and in a task.

    A partition is worth a file, and is all that a kill loses. Tasks are short enough
    to divide `total_work` replicates evenly among the slots. Where no rows travel to
    the client, they grow with the cluster, since each costs the client milliseconds.
    """
    chunks = MAX_ROWS_PER_BLOCK // (row_count * chunk_size)
    chunks = min(max(chunks, 1), _MAX_CHUNKS_PER_PARTITION)
    if not store:
        chunks = (
            chunks * max(slot_count // 2, 1) if is_cpu else _MAX_CHUNKS_PER_PARTITION
        )
    task_count = max(_MIN_TASK_COUNT, _MIN_TASKS_PER_SLOT * slot_count)
    max_chunks = max(total_work // (task_count * chunk_size), 1)
    chunks, partitions = min(chunks, max_chunks), 1
    if store and workers_write:
        partitions = min(max_chunks // chunks, slot_count, _MAX_PARTITIONS_PER_TASK)
    return chunks * chunk_size, partitions * chunks * chunk_size


def plan_tasks(
    gaps: Sequence[Partition],
    settings: RunSettings,
    programs: ProgramCache,
    executor: Executor,
    staging: Path | None,
) -> Iterator[Task]:
    """Yield tasks in which the groups of each batch of programs advance together."""
    total_work = sum(gap.size for gap in gaps)
    if staging is not None and not executor.can_write_to(staging):
        staging = None

    def split_gap(gap: Partition) -> Iterator[Task]:
        while gap.size:  # the slots are counted again, since a cluster can grow
            partition_length, task_length = compute_lengths(
                settings.study.count_rows(gap.group),
                settings.chunk_size,
                total_work,
                executor.count_slots(),
                store=settings.store,
                is_cpu=executor.hardware.is_cpu,
                workers_write=staging is not None,
            )
            replicates = next(gap.split(task_length))
            yield Task(replicates, partition_length, staging)
            gap = gap._replace(start=replicates.stop)

    def get_priority(task: Task) -> tuple[int, int]:
        return programs.get_batch_index(task.replicates.group), task.replicates.start

    return iter(heapq.merge(*map(split_gap, gaps), key=get_priority))


def run_tasks(executor: Executor, tasks: Iterable[Task]) -> Iterator[TaskResult]:
    """Yield results as they finish, with only a few tasks queued for each slot."""
    finished: SimpleQueue[Callable[[], TaskResult]] = SimpleQueue()
    tasks, pending_count = iter(tasks), 0
    while True:
        free_count = _QUEUED_TASKS_PER_SLOT * executor.count_slots() - pending_count
        for task in islice(tasks, max(free_count, 0)):
            executor.submit(task, finished.put)
            pending_count += 1
        if not pending_count:
            return
        pending_count -= 1
        yield finished.get()()
