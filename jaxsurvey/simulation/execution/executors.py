"""The interface of an executor of tasks, and its implementation on threads."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Protocol

from jaxsurvey.core.errors import check_count
from jaxsurvey.simulation.execution import devices
from jaxsurvey.simulation.execution.chunk_sizing import select_chunk_size
from jaxsurvey.simulation.execution.compilation import ProgramCache
from jaxsurvey.simulation.execution.device_selection import is_cpu_faster
from jaxsurvey.simulation.execution.devices import Hardware
from jaxsurvey.simulation.execution.runner import (
    MAX_THREADS,
    Runner,
    RunSettings,
    Task,
    TaskResult,
)

# It receives a function that returns the task's result, or raises its error.
type TaskCallback = Callable[[Callable[[], TaskResult]], None]
_THREADS_PER_GPU = 4  # more would only hold results in memory


class Workload(NamedTuple):
    """What the choice of a device and of a chunk size depends on."""

    programs: ProgramCache
    replicate_count: int
    store: bool
    requested_chunk_size: int | None


class Executor(Protocol):
    hardware: Hardware

    def count_slots(self) -> int:
        """Count the tasks that can be computed at once, at this moment."""

    def select_device(self, workload: Workload) -> None:
        """Set `hardware`, if the user did not name a device."""

    def select_chunk_size(self, workload: Workload) -> int:
        """Choose the chunk size that suits `hardware`."""

    def start(self, settings: RunSettings, programs: ProgramCache) -> None:
        """Give the workers the study."""

    def can_write_to(self, staging: Path) -> bool:
        """Whether the workers should write their own partitions through `staging`."""

    def submit(self, task: Task, callback: TaskCallback) -> None:
        """Start a task, and call `callback` when it has ended."""

    def close(self) -> None:
        """Cancel the unfinished tasks."""


class ThreadExecutor:
    """Threads of this process, which share its CPU or its GPUs."""

    def __init__(self, device: str | None, workers: int | None) -> None:
        self._devices, self._is_automatic = devices.find_devices(device), device is None
        self.hardware = devices.describe_hardware(self._devices)
        if workers is not None:
            workers = check_count("workers", workers, maximum=MAX_THREADS)
        self._cpu_thread_count = workers or os.process_cpu_count() or 1
        self._workers, self._pool, self._runner = workers, None, None

    def count_slots(self) -> int:
        if self.hardware.is_cpu:
            return self._cpu_thread_count
        return self._workers or _THREADS_PER_GPU * self.hardware.device_count

    def select_device(self, workload: Workload) -> None:
        if (
            self._is_automatic
            and not self.hardware.is_cpu
            and is_cpu_faster(*workload, self._cpu_thread_count)
        ):
            self._devices = [devices.get_host_device()]
            self.hardware = devices.describe_hardware(self._devices)

    def select_chunk_size(self, workload: Workload) -> int:
        programs, replicate_count, store, _ = workload
        return select_chunk_size(
            programs, self._devices[0], self.hardware, replicate_count, store
        )

    def start(self, settings: RunSettings, programs: ProgramCache) -> None:
        self._runner = Runner(settings, self._devices, programs)
        self._pool = ThreadPoolExecutor(self.count_slots())

    def can_write_to(self, staging: Path) -> bool:
        return False  # the main thread is otherwise idle

    def submit(self, task: Task, callback: TaskCallback) -> None:
        assert self._runner is not None and self._pool is not None
        future = self._pool.submit(self._runner.run_task, task)
        future.add_done_callback(lambda finished: callback(finished.result))

    def close(self) -> None:
        if self._runner is not None and self._pool is not None:
            self._runner.cancel()
            self._pool.shutdown(cancel_futures=True)
