"""Compute tasks on a Dask cluster, whose workers need none of the user's files."""

import logging
import pickle
import sys
import time
import uuid
from collections.abc import Generator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any

from distributed import Client, Future, KilledWorker, WorkerPlugin, get_worker

from jaxsurvey.core.errors import SurveyError
from jaxsurvey.core.precision import float64
from jaxsurvey.simulation.execution import devices
from jaxsurvey.simulation.execution.chunk_sizing import select_chunk_size
from jaxsurvey.simulation.execution.compilation import ProgramCache
from jaxsurvey.simulation.execution.devices import Hardware
from jaxsurvey.simulation.execution.executors import TaskCallback, Workload
from jaxsurvey.simulation.execution.runner import (
    Runner,
    RunSettings,
    Task,
    TaskResult,
)
from jaxsurvey.simulation.execution.serialization import serialize_study
from jaxsurvey.simulation.storage import manifest

_CONNECT_TIMEOUT_SECONDS = 5
_SLOT_COUNT_INTERVAL_SECONDS = 2


def _describe_worker(
    device: str | None, versions: dict[str, str], dask_worker: Any
) -> Hardware:
    """On a worker: describe its devices, if its software is the client's."""
    try:
        if changes := manifest.format_version_changes(
            versions, manifest.get_versions()
        ):
            raise SurveyError(
                f"Its software differs from the client's: {changes}. "
                "Install the same versions on both."
            )
        return devices.describe_hardware(devices.find_devices(device))
    except SurveyError as error:
        raise SurveyError(f"Worker {dask_worker.address}: {error}") from None


def _load_on_worker(content: bytes) -> Any:
    try:
        return pickle.loads(content)
    except ImportError as error:
        raise SurveyError(
            f"Worker {get_worker().address} cannot load the study: {error}."
        ) from None


class _StudyPlugin(WorkerPlugin):
    """A run's settings, which the scheduler sends to every worker that joins."""

    def __init__(self, settings: bytes, device: str | None) -> None:
        self.settings, self.device = settings, device
        self.versions = manifest.get_versions()
        self.runner: Runner | None = None

    def setup(self, worker: Any) -> None:
        self.lock = Lock()

    def teardown(self, worker: Any) -> None:
        if self.runner is not None:
            self.runner.cancel()

    @float64
    def get_runner(self, worker: Any) -> Runner:
        with self.lock:
            if self.runner is None:
                _describe_worker(self.device, self.versions, worker)
                settings = _load_on_worker(self.settings)
                programs = ProgramCache(settings.study)
                self.runner = Runner(
                    settings, devices.find_devices(self.device), programs
                )
            return self.runner


def _run_task_on_worker(plugin_name: str, task: Task) -> TaskResult:
    worker: Any = get_worker()
    return worker.plugins[plugin_name].get_runner(worker).run_task(task)


@float64
def _select_chunk_size_on_worker(
    study: bytes, device: str | None, *options: Any
) -> int:
    programs = ProgramCache(_load_on_worker(study))
    return select_chunk_size(programs, devices.find_devices(device)[0], *options)


@contextmanager
def _silence_client_logs() -> Generator[None]:
    """Dask logs tracebacks for a lost connection, which is reported once here."""
    loggers = [
        logging.getLogger(f"distributed.{name}")
        for name in ("client", "batched", "core")
    ]

    def reject_record(record: logging.LogRecord) -> bool:
        return False

    for logger in loggers:
        logger.addFilter(reject_record)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(reject_record)


class ClusterExecutor:
    """An executor on `scheduler`: an address, or a Dask client or cluster."""

    def __init__(self, device: str | None, scheduler: Any) -> None:
        self._device, self._plugin_name = device, f"jaxsurvey-{uuid.uuid4().hex}"
        self._futures: set[Future] = set()
        self._slot_count, self._slot_count_time = 0, -float("inf")
        with ExitStack() as stack:
            stack.enter_context(_silence_client_logs())
            self._client: Any = scheduler
            if not isinstance(scheduler, Client):
                self._client = self._connect(scheduler)
                stack.callback(self._client.close)
            with self._translate_errors():
                self.hardware = self._describe_hardware()
            self._cleanup = stack.pop_all()

    @staticmethod
    def _connect(scheduler: Any) -> Client:
        try:
            return Client(
                scheduler, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False
            )
        except (OSError, ValueError, TypeError) as error:
            raise SurveyError(
                f"The Dask scheduler at {scheduler} cannot be reached: {error}"
            ) from None

    @contextmanager
    def _translate_errors(self) -> Generator[None]:
        try:
            if self._client.status != "running":
                raise CancelledError
            yield
        except KilledWorker as error:
            raise SurveyError(
                "One task has ended several workers, perhaps by exhausting their "
                f"memory. Try a smaller chunk size. {error}"
            ) from None
        except SurveyError:
            raise
        except Exception as error:
            is_disconnected = isinstance(error, CancelledError | OSError)
            if not is_disconnected and self._client.status == "running":
                raise
            raise SurveyError(
                "The Dask scheduler was lost, or cancelled the work. A run with an "
                "output directory resumes from its finished partitions."
            ) from None

    def _describe_hardware(self) -> Hardware:
        if not self._client.nthreads():
            print("Waiting for the first Dask worker.", file=sys.stderr)
        arguments = _describe_worker, self._device, manifest.get_versions()
        while not (responses := self._client.run(*arguments, on_error="return")):
            time.sleep(0.5)
        for address, response in responses.items():
            if isinstance(response, SurveyError):
                raise response
            if isinstance(response, ImportError | AttributeError):
                raise SurveyError(
                    f"Worker {address} lacks this version of jaxsurvey: {response}."
                )
        described = [each for each in responses.values() if isinstance(each, Hardware)]
        if not described:
            raise SurveyError(f"No worker could describe its devices: {responses}.")
        smallest = min(described, key=lambda each: (not each.is_cpu, each.memory_bytes))
        return smallest._replace(
            device_count=sum(each.device_count for each in described)
        )

    def count_slots(self) -> int:
        if time.monotonic() - self._slot_count_time > _SLOT_COUNT_INTERVAL_SECONDS:
            with self._translate_errors():
                self._slot_count = sum(self._client.nthreads().values())
            self._slot_count_time = time.monotonic()
        return max(self._slot_count, 1)

    def select_device(self, workload: Workload) -> None:
        """Each worker uses its own default device."""

    def select_chunk_size(self, workload: Workload) -> int:
        programs, replicate_count, store, _ = workload
        options = self.hardware, replicate_count, store
        if self.hardware.is_cpu:
            return select_chunk_size(programs, devices.get_host_device(), *options)
        arguments = serialize_study(programs.study), self._device, *options
        with self._translate_errors():
            return self._client.submit(
                _select_chunk_size_on_worker, *arguments
            ).result()

    def start(self, settings: RunSettings, programs: ProgramCache) -> None:
        plugin = _StudyPlugin(serialize_study(settings), self._device)
        with self._translate_errors():
            self._client.register_plugin(plugin, name=self._plugin_name)
        self._cleanup.callback(self._unregister_plugin)

    def _unregister_plugin(self) -> None:
        with suppress(SurveyError), self._translate_errors():
            self._client.unregister_worker_plugin(self._plugin_name)

    def can_write_to(self, staging: Path) -> bool:
        """The directory's name is unique, so a worker that sees it shares the files."""
        with self._translate_errors():
            responses = self._client.run(Path.is_dir, staging, on_error="return")
        return bool(responses) and all(each is True for each in responses.values())

    def submit(self, task: Task, callback: TaskCallback) -> None:
        with self._translate_errors():
            future = self._client.submit(
                _run_task_on_worker, self._plugin_name, task, pure=False
            )
            self._futures.add(future)
            future.add_done_callback(
                lambda finished: callback(partial(self._get_result, finished))
            )

    def _get_result(self, future: Future) -> TaskResult:
        self._futures.discard(future)
        with self._translate_errors():
            return future.result()

    def close(self) -> None:
        self._futures.clear()
        self._cleanup.close()
