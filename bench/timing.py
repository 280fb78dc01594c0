"""Time commands on one core, and print the results as Markdown."""

import os
import platform
import subprocess
import time
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple


class Timing(NamedTuple):
    seconds: float
    peak_mb: float


def timed(command, **environment):
    """Run `command` to its end, held to one core. Linux only."""
    allowed = sorted(os.sched_getaffinity(0))[:1]
    began = time.perf_counter()
    process = subprocess.Popen(
        [str(word) for word in command],
        stdout=subprocess.DEVNULL,
        env=os.environ | {key: str(value) for key, value in environment.items()},
        preexec_fn=lambda: os.sched_setaffinity(0, allowed),
    )
    _, status, usage = os.wait4(process.pid, 0)
    seconds, process.returncode = time.perf_counter() - began, status
    if status:
        raise SystemExit(f"{command} failed")
    return Timing(seconds, usage.ru_maxrss / 1024)


def describe_machine():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.split(": ")[1] for line in lines if "model name" in line), "CPU")
    cores = len(os.sched_getaffinity(0))
    software = f"Python {platform.python_version()}, JAX {version('jax')}"
    return f"{model}, {cores} cores; {software}"


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
