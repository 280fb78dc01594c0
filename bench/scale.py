"""What the engine itself costs: in one process, with many programs, and on Dask.

Arguments, if any, select the parts: process, programs, dask. Times are CPU times, but
for the speed-up of two workers, which needs two idle cores. Linux only.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import jax
import psutil
from distributed import Client
from timing import describe_machine, print_table, timed

import jaxsurvey as js
from jaxsurvey.simulation.execution import scheduling
from jaxsurvey.simulation.storage import output_directory
from jaxsurvey.simulation.storage.partitions import Partition

CLUSTER_STUDY, CLUSTER_REPLICATES = "calibration_coverage", 64_000
PROJECTED_WORKERS = 1000
PROGRAM_COUNT = 2000
TRIVIAL_MODULE = """
import jax
import jaxsurvey as js

study = js.simulation.Study(
    generate=lambda key, _: jax.random.uniform(key),
    estimators={"draw": lambda y: (y, 0.3)},
    truth=0.5,
)
"""


def count_stored_bytes(directory):
    return sum(path.stat().st_size for path in directory.glob("replicates/*"))


def run_command(*arguments):
    """Return the CPU seconds and the peak MB of a `jaxsurvey` command on one core."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    peak_mb = timed([sys.executable, "-m", "jaxsurvey", *arguments]).peak_mb
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, round(
        peak_mb
    )


def measure_process(home):
    config, out = home / "trivial.toml", home / "results"
    config.write_text('study = "trivial:study"')
    (home / "trivial.py").write_text(TRIVIAL_MODULE)

    def run_study(replicates, *options):
        common = "--out", out, "--overwrite", "--replicates", replicates
        return run_command("run", config, *common, *options)

    (first, first_mb), (start, start_mb) = run_study(2**14), run_study(2**14)
    rows = [
        ["Start-up, tracing and the report", f"{start:.1f} s", start_mb],
        ["Compiling, once", f"{first - start:.1f} s", first_mb],
    ]
    run_study(1, "--chunk-size", 1)
    for label, count, options in (
        ("A chunk", 50_000, ["--chunk-size", 1, "--no-store"]),
        ("A replicate of 30 million, not stored", 30_000_000, ["--no-store"]),
        ("A replicate of 30 million, stored", 30_000_000, []),
    ):
        seconds, peak_mb = run_study(count, *options)
        rows.append([label, f"{1e6 * (seconds - start) / count:.3g} µs", peak_mb])
    seconds, peak_mb = run_command("report", out)
    rows.append(["`jaxsurvey report` on those", f"{seconds:.1f} s", peak_mb])
    print_table(["Cost", "Time", "Peak MB"], rows)
    print(f"A stored row takes {count_stored_bytes(out) / 3e7:.0f} bytes.\n")


def measure_programs(home):
    """Sample the memory of a study in which every scenario has another shape."""
    process, rows = psutil.Process(), []

    def record_memory(y, scenario):
        if scenario["n"] % (PROGRAM_COUNT // 5) == 0:
            map_count = len(process.memory_maps(grouped=False))
            rows.append([scenario["n"], process.memory_info().rss >> 20, map_count])
        return y.mean()

    study = js.simulation.Study(
        scenarios=js.simulation.grid(n=range(1, PROGRAM_COUNT + 1)),
        generate=lambda key, s: jax.random.uniform(key) + jax.numpy.zeros(s["n"]),
        estimators={"mean": lambda y: y.mean()},
        truth=0.5,
    ).with_estimators(memory=js.simulation.external(record_memory))
    js.simulation.run(study, replicates=1, chunk_size=1, workers=1, progress=False)
    # The first half of the samples is from the search for targets, before compiling.
    print_table(["Programs compiled", "Resident MB", "Memory maps"], rows[-5:])


@contextmanager
def start_cluster(home, worker_count):
    """Yield a client and the processes, scheduler first, with one core a worker."""
    file, cores = home / f"{worker_count}.json", sorted(os.sched_getaffinity(0))
    with ExitStack() as stack:

        def start_process(allowed_cores, *arguments):
            common = "--host=127.0.0.1", "--no-dashboard", f"--scheduler-file={file}"
            common += ("--dashboard-address=127.0.0.1:0",)
            affinity = "taskset", "-c", ",".join(map(str, allowed_cores))
            process = subprocess.Popen(
                [*affinity, sys.executable, "-m", "dask", *arguments, *common],
                stderr=subprocess.DEVNULL,
                env=os.environ | {"JAX_COMPILATION_CACHE_DIR": str(home / "workers")},
            )
            stack.enter_context(process)
            stack.callback(process.terminate)
            return psutil.Process(process.pid)

        processes = [start_process(cores, "scheduler", "--port=0")]
        for core in cores[:worker_count]:
            processes += [start_process([core], "worker", "--nthreads=1", "--no-nanny")]
        client = stack.enter_context(Client(scheduler_file=str(file), timeout=60))
        client.wait_for_workers(worker_count)
        yield client, processes


class ClusterCost(NamedTuple):
    wall_seconds: float
    client_seconds: float
    scheduler_seconds: float
    worker_seconds: float
    task_count: int


def measure_run(job, out, client, processes, **options):
    def read_counters():
        scheduler, *workers = (sum(each.cpu_times()[:2]) for each in processes)
        tasks = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
        return time.perf_counter(), time.process_time(), scheduler, sum(workers), tasks

    before = read_counters()
    job.run(out=out, scheduler=client, overwrite=True, progress=False, **options)
    return ClusterCost(*(b - a for a, b in zip(before, read_counters(), strict=True)))


def measure_task_seconds(out, cluster, task_count=600):
    """Return the CPU time of a task to the client or the scheduler, whichever is more.

    The tasks are trivial, since both processes also use CPU time while they wait.
    """
    namespace = {}
    exec(TRIVIAL_MODULE, namespace)
    job = js.studies.Job("trivial", namespace["study"], {"seed": 1})
    with patch.object(scheduling, "_MAX_CHUNKS_PER_PARTITION", 1):
        *_, few, many = (
            measure_run(job, out, *cluster, replicates=8 * count, chunk_size=8)
            for count in (1, 1, task_count)
        )
    return max(
        many.client_seconds - few.client_seconds,
        many.scheduler_seconds - few.scheduler_seconds,
    ) / (many.task_count - few.task_count)


def measure_listing(directory, file_count=20_000):
    """Return the seconds per file that the report spends listing partitions."""
    (directory / output_directory.PARTITIONS).mkdir(parents=True)
    for index in range(file_count):
        partition = Partition(0, index, index + 1)
        output_directory.get_partition_path(directory, partition).touch()
    start = time.process_time()
    output_directory.list_partitions(directory, max_start=1)
    return (time.process_time() - start) / file_count


def project_efficiency(study, core_hours, replicate_seconds, costs, store):
    """Apply the model start-up + max(T/W + T/P, P c) + F f to the engine's tasks."""
    start_seconds, task_seconds, file_seconds = costs
    work_seconds = 3600 * core_hours
    total_work = int(work_seconds / replicate_seconds)
    partition_length, task_length = scheduling.compute_lengths(
        study.count_rows(0),
        study.cpu_chunk_size,
        total_work,
        PROJECTED_WORKERS,
        store=store,
        is_cpu=True,
        workers_write=True,
    )
    task_count, ideal_seconds = (
        total_work / task_length,
        work_seconds / PROJECTED_WORKERS,
    )
    computing = max(
        ideal_seconds + work_seconds / task_count, task_count * task_seconds
    )
    listing = store * len(study.names) * file_seconds * total_work / partition_length
    return ideal_seconds / (start_seconds + computing + listing)


def measure_dask(home):
    job, out, long_runs = js.studies.load(CLUSTER_STUDY), home / "cluster", {}
    for worker_count in (2, 1):
        with start_cluster(home, worker_count) as cluster:
            *_, start = (
                measure_run(job, out, *cluster, replicates=500) for _ in range(2)
            )
            long_runs[worker_count] = measure_run(
                job, out, *cluster, replicates=CLUSTER_REPLICATES
            )
            stored_bytes = count_stored_bytes(out)
            if worker_count == 1:
                task_seconds = measure_task_seconds(out, cluster)
    one, two = long_runs[1], long_runs[2]
    study = job.study
    work_seconds = one.worker_seconds - start.worker_seconds
    replicate_seconds = work_seconds / (CLUSTER_REPLICATES - 500) / len(study.groups)
    start_seconds = sum(start[1:4])
    costs = start_seconds, task_seconds, measure_listing(home / "listing")
    print(
        f"Two workers are {one.wall_seconds / two.wall_seconds:.2f} times as fast as "
        f"one, and use {two.worker_seconds / one.worker_seconds:.2f} times its CPU.\n"
        f"Start-up takes {start_seconds:.1f} s, a task {1e3 * task_seconds:.1f} ms, "
        f"and listing a file {1e6 * costs[2]:.1f} µs. A worker writes "
        f"{stored_bytes / work_seconds / 1e6:.1f} MB a second.\n"
    )
    rows = [
        [f"{hours:,}"]
        + [
            f"{project_efficiency(study, hours, replicate_seconds, costs, store):.0%}"
            for store in (True, False)
        ]
        for hours in (10, 30, 100, 1000)
    ]
    print(f"Projected efficiency at {PROJECTED_WORKERS:,} workers")
    print_table(["Core-hours", "Stored", "Not stored"], rows)


PARTS = {"process": measure_process, "programs": measure_programs, "dask": measure_dask}

if __name__ == "__main__":
    print(describe_machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as name:
        os.environ |= {"XDG_CACHE_HOME": name, "JAX_PLATFORMS": "cpu"}
        os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
        for part in sys.argv[1:] or PARTS:
            PARTS[part](Path(name))
