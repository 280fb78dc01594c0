"""Time one side of one task in this process, and print a line of JSON for each size.

Usage: python measure.py FAMILY TASK SIDE CLOCK SIZE... `run.py` calls it.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from types import ModuleType

import numpy as np
import pandas as pd
from tasks import Timed, tasks_of

REPEAT_FOR, MAX_REPEATS = 0.4, 200  # seconds, and calls
LONG = 1.0  # seconds


def cpu_time():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def peak_mb():
    """`getrusage` would start from the peak of the process that began this one."""
    status = Path("/proc/self/status").read_text()
    own = int(status.split("VmHWM:")[1].split()[0])
    return max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) / 1024


def time_call(side, inputs, clock):
    start_time, answer = clock(), side.run(inputs)
    if isinstance(answer, Timed):
        return answer
    answer = np.array(answer, float)  # this waits for JAX
    return clock() - start_time, answer


def select_steady_state():
    """Compile at once what a long loop of calls would end up compiling."""
    execution = sys.modules.get("jaxsurvey.core.execution")
    return execution.use_tier("xla") if execution else nullcontext()


def in_python(side, data, clock):
    inputs = side.prepare(data)
    first = first_seconds, answer = time_call(side, inputs, clock)
    if isinstance(first, Timed):
        return None, first_seconds, peak_mb(), np.ravel(answer).tolist()
    times = [first_seconds]
    if side.compiles or first_seconds <= LONG:
        with select_steady_state():
            times = [time_call(side, inputs, clock)[0] for _ in range(2)]
            while sum(times[1:]) < REPEAT_FOR and len(times) < MAX_REPEATS:
                times.append(time_call(side, inputs, clock)[0])
    return first_seconds, min(times), peak_mb(), answer.ravel().tolist()


def in_r(side, data, clock_name):
    """Columns go over in binary, and text as codes with their levels."""
    with tempfile.TemporaryDirectory() as folder:
        for name, column in side.prepare(data).items():
            if column.dtype.kind not in "bif":
                column, levels = pd.factorize(column)
                Path(folder, f"{name}.levels").write_text("\n".join(levels) + "\n")
            kind = "double" if column.dtype.kind == "f" else "integer"
            values = np.asarray(column, "f8" if kind == "double" else "i4")
            values.tofile(Path(folder, f"{name}.{kind}"))
        script = Path(__file__).with_suffix(".R")
        limits = map(str, (REPEAT_FOR, MAX_REPEATS, LONG))
        command = ["Rscript", script, folder, side.package, clock_name, *limits]
        done = subprocess.run(
            command, input=side.run, stdout=subprocess.PIPE, text=True, timeout=240
        )
    if done.returncode:
        raise SystemExit(done.returncode)
    first, warm, mb, *answer = map(float, done.stdout.splitlines()[-1].split())
    return first, warm, mb, answer


def main(family, name, which, clock_name, *sizes):
    if sys.version_info < (3, 15):  # noqa: UP036
        # The cases import jaxsurvey, which a peer's older Python cannot parse.
        sys.modules["jaxsurvey"] = ModuleType("jaxsurvey")
    task = next(task for task in tasks_of(family) if task.name == name)
    side = {**task.ours, **task.peers}[which]
    warnings.simplefilter("ignore")
    if which in task.ours and which != "command":
        import_module("jaxsurvey.designs")
    elif side.package and callable(side.run):
        import_module(side.package)
    clock = cpu_time if clock_name == "cpu" else time.perf_counter
    for size in map(int, sizes):
        if callable(side.run):
            figures = in_python(side, task.data(size), clock)
        else:
            figures = in_r(side, task.data(size), clock_name)
        print("\nFIGURES", json.dumps(figures), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
