"""Measure each built-in study on a GPU, beside one CPU core. Linux only.

The command prints a table of speed and agreement, times a small data-frame call with
and without the GPU, and runs the GPU tests. Without a GPU it reports the memory and
the sequential steps of the accelerator's schedule, compiled for the CPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from unittest.mock import patch

import jax
import numpy as np
from filelock import FileLock
from jax.extend.core import jaxprs_in_params
from timing import describe_machine, print_table

import jaxsurvey as js
from jaxsurvey.cli import process
from jaxsurvey.core import loops
from jaxsurvey.simulation.execution.compilation import ProgramCache

ROOT = Path(__file__).parents[1]
REPLICATE_COUNTS = {  # of a timed run on one core, and on the GPU
    "bayesian_allocation": (10_000, 1_000_000),
    "calibration_coverage": (20_000, 2_000_000),
    "informative_clusters": (400, 40_000),
    "nonprobability": (1000, 100_000),
    "pps_clusters": (40, 4000),
    "small_areas": (400, 40_000),
    "two_phase": (100, 10_000),
}
COMPARED_REPLICATE_COUNT = 8
SCHEDULE_CHUNK_SIZE = 32


def time_run(name, replicate_count, **options):
    job = js.studies.load(name, replicates=replicate_count, store=False)
    start_time = time.perf_counter()
    job.run(progress=False, **options)
    return time.perf_counter() - start_time


def compute_estimates(name, device):
    job = js.studies.load(name, replicates=COMPARED_REPLICATE_COUNT)
    return job.run(progress=False, device=device).replicates().estimate.tolist()


def measure_cpu(name):
    """Subtract a run from one twice as long, which removes the fixed costs."""
    count = REPLICATE_COUNTS[name][0]
    *_, short, long = (time_run(name, n, workers=1) for n in (count, count, 2 * count))
    return {"rate": count / (long - short), "estimates": compute_estimates(name, "cpu")}


def measure_gpu(name):
    count = REPLICATE_COUNTS[name][1]
    estimates = compute_estimates(name, "gpu:0")
    # The lock is held until this process ends, and so frees the GPU's memory.
    measure_gpu.lock = FileLock(
        Path(os.environ["XDG_CACHE_HOME"], "gpu.lock")
    ).acquire()
    first = time_run(name, count, device="gpu:0")
    cached = time_run(name, count, device="gpu:0")
    long = time_run(name, 2 * count, device="gpu:0")
    long = min(long, time_run(name, 2 * count, device="gpu:0"))
    rate = count / (long - cached)
    return {"first": first, "cached": cached, "rate": rate, "estimates": estimates}


def measure_small_call(_):
    people, seconds = js.examples.households(), []
    for _ in range(20):
        start_time = time.perf_counter()
        design = js.Design(
            people, weights="weight", strata="stratum", clusters="village"
        )
        js.glm(design, "age ~ sex").to_frame()
        seconds.append(time.perf_counter() - start_time)
    return seconds[0], min(seconds)


def count_sequential_steps(jaxpr):
    """Return the iterations of fixed loops, and the number of data-dependent loops."""
    step_count = while_count = 0
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        repeats = equation.params["length"] if name == "scan" else 1
        step_count += repeats * (name == "scan")
        while_count += name == "while"
        for body in jaxprs_in_params(equation.params):
            inner_steps, inner_whiles = count_sequential_steps(body)
            step_count += repeats * inner_steps
            while_count += repeats * inner_whiles
    return step_count, while_count


def measure_schedule(name):
    """The largest figures among the study's programs."""
    programs, figures = ProgramCache(js.studies.load(name).study.batched()), []
    with (
        jax.enable_x64(True),
        patch.object(loops, "_get_known_platform", lambda: "gpu"),
    ):
        for index in programs.representative_groups:
            program = programs.get_program(index, jax.devices()[0], SCHEDULE_CHUNK_SIZE)
            kilobytes = program.measure_bytes() / SCHEDULE_CHUNK_SIZE / 1000
            figures.append([kilobytes, *count_sequential_steps(program._traced.jaxpr)])
    return np.max(figures, 0).tolist()


MEASURES = {
    function.__name__: function
    for function in (measure_cpu, measure_gpu, measure_small_call, measure_schedule)
}


def run_in_subprocess(measure, name, *prefix, **environment):
    command = [*prefix, sys.executable, __file__, "--measure", measure.__name__, name]
    return json.loads(subprocess.check_output(command, env=os.environ | environment))


def compute_relative_difference(actual, expected):
    """The median and maximum, since a sampler can amplify rounding differences."""
    actual, expected = np.array(actual, float), np.array(expected, float)
    differences = np.abs(actual - expected) / np.nanmean(np.abs(expected))
    return np.nanmedian(differences), np.nanmax(differences)


def report_gpu(names):
    free_cores = SimpleQueue()
    for core in sorted(os.sched_getaffinity(0)):
        free_cores.put(core)

    def measure_on_one_core(name):
        prefix = "taskset", "-c", str(core := free_cores.get())
        figures = run_in_subprocess(measure_cpu, name, *prefix, JAX_PLATFORMS="cpu")
        free_cores.put(core)
        return figures

    with ThreadPoolExecutor(len(names)) as pool:
        cpu_figures = list(pool.map(measure_on_one_core, names))
        gpu_figures = list(pool.map(lambda n: run_in_subprocess(measure_gpu, n), names))
    header = ["Study", "Replicates", "First run, s", "Cached, s", "Ratio to one core"]
    rows = []
    for name, cpu, gpu in zip(names, cpu_figures, gpu_figures, strict=True):
        differences = compute_relative_difference(gpu["estimates"], cpu["estimates"])
        rows.append(
            [
                f"`{name}`",
                f"{REPLICATE_COUNTS[name][1]:,}",
                f"{gpu['first']:.1f}",
                f"{gpu['cached']:.1f}",
                f"{gpu['rate'] / cpu['rate']:.0f}×",
                *(f"{each:.0e}" for each in differences),
            ]
        )
    print_table([*header, "Median difference", "Largest difference"], rows)
    rows = []
    for platforms in ("cuda,cpu", "cpu"):
        seconds = run_in_subprocess(measure_small_call, "-", JAX_PLATFORMS=platforms)
        rows.append([platforms, *(f"{1000 * each:.1f}" for each in seconds)])
    print_table(["Platforms", "A small regression's first call, ms", "Warm, ms"], rows)
    return subprocess.call(
        [sys.executable, "-m", "pytest", "-q", "-k", "gpu"], cwd=ROOT
    )


def report_schedules(names):
    rows = [
        [
            f"`{name}`",
            *(f"{each:,.0f}" for each in run_in_subprocess(measure_schedule, name)),
        ]
        for name in names
    ]
    header = [
        "Study",
        "kB a replicate",
        "Fixed sequential steps",
        "Data-dependent loops",
    ]
    print_table(header, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(REPLICATE_COUNTS))
    parser.add_argument("--measure", choices=MEASURES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        process.prepare()
        return print(json.dumps(MEASURES[arguments.measure](*arguments.names)))
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["XDG_CACHE_HOME"] = cache_directory
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        device = jax.devices()[0]
        print(f"{device.device_kind}; {describe_machine()}\n", flush=True)
        report = report_schedules if device.platform == "cpu" else report_gpu
        return report(arguments.names)


if __name__ == "__main__":
    sys.exit(main())
