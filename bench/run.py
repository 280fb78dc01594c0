"""Time every feature beside its peers, and write the table in docs/performance.md.

Each side of each task runs in a process of its own, held to one core. Linux only.
A Python peer runs under the interpreter that PACKAGE_PYTHON names, as in
SVY_SAE_PYTHON, or else under this one. R's run under the `Rscript` on the path.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import table
from tasks import FAMILIES, tasks_of
from timing import describe_machine

ROOT = Path(__file__).resolve().parents[1]
PATIENCE = 300  # seconds, for all the sizes of one side


def measure(family, task, name, side, given):
    python = os.environ.get(f"{side.package}_PYTHON".upper(), sys.executable)
    command = [python, ROOT / "bench/measure.py", family, task.name, name]
    command += [given.clock, *map(str, task.sizes[: min(side.sizes, given.sizes)])]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    began = time.monotonic()
    try:
        done = subprocess.run(
            command, capture_output=True, env=environment, timeout=PATIENCE
        )
    except subprocess.TimeoutExpired as late:
        output, failure = late.stdout or b"", f"not done in {PATIENCE} s"
    except OSError as error:
        output, failure = b"", error.strerror
    else:
        output, failure = done.stdout, None
        if done.returncode:
            errors = done.stderr.decode(errors="replace")
            print(f"{task.name}, {name}:\n{errors[-1500:]}", file=sys.stderr)
            kinds = re.findall(r"\w*Error", errors)  # messages can hold local paths
            failure = kinds[-1] if kinds else f"status {done.returncode}"
    print(f"{task.name}, {name}: {time.monotonic() - began:.0f} s", file=sys.stderr)
    lines = re.findall(rb"^FIGURES (.*)", output, re.MULTILINE)
    return table.Measured([table.Figures(*json.loads(each)) for each in lines], failure)


def options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("filter", nargs="?", default="", help="a regular expression for 'family: task'")
    add("--list", action="store_true", help="name the tasks, and time nothing")
    add("--sizes", type=int, default=3, help="how many sizes, from the smallest")
    add("--jobs", type=int, default=2, help="sides to time at once, on a core each")
    add(
        "--clock", choices=["wall", "cpu"], default="wall", help="cpu suits a busy host"
    )
    add("--page", type=Path, default=ROOT / "docs/performance.md")
    return parser.parse_args()


def main(given):
    tasks = [(family, task) for family in FAMILIES for task in tasks_of(family)]
    order = [(task.name, interface) for _, task in tasks for interface in task.ours]
    tasks = [
        (f, t) for f, t in tasks if re.search(given.filter, f"{f}: {t.name}", re.I)
    ]
    if not tasks:
        return f"No task matches {given.filter!r}; see --list."
    if given.list:
        return print("\n".join(f"{family}: {task.name}" for family, task in tasks))

    machine, began = f"{describe_machine()}; {given.clock} time", time.monotonic()
    cores = sorted(os.sched_getaffinity(0))[: given.jobs]
    # A process inherits the core of the thread that starts it.
    pool = ThreadPoolExecutor(
        len(cores), initializer=lambda: os.sched_setaffinity(0, [cores.pop()])
    )
    jobs, faults = {}, []

    def job(family, task, name, side):
        key = task.data, task.sizes, side  # tasks may share a peer's run
        if key not in jobs:
            jobs[key] = pool.submit(measure, family, task, name, side, given)
        return jobs[key]

    pending = [
        {
            name: job(family, task, name, s)
            for name, s in (task.ours | task.peers).items()
        }
        for family, task in tasks
    ]
    try:
        for (_, task), sides in zip(tasks, pending, strict=True):
            measured = {name: each.result() for name, each in sides.items()}
            for interface in task.ours:
                cells, found = table.row(task, interface, measured)
                table.save(given.page, [cells], order, machine)
                faults += [f"{task.name}, {interface}: {fault}" for fault in found]
                print(
                    f"{time.monotonic() - began:4.0f} s", table.line(cells), flush=True
                )
    finally:
        pool.shutdown(cancel_futures=True)
    return "\n".join(faults) or None


if __name__ == "__main__":
    sys.exit(main(options()))
