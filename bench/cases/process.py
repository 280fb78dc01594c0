"""What comes before any estimate: starting Python, and reading a file."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tasks import Side, Task

import jaxsurvey as js
from cases.surveys import awkward

README = (Path(__file__).parents[2] / "README.md").read_text("utf-8")
README_EXAMPLE = README.split("```python")[1].split("```")[0]
SCRATCH = tempfile.TemporaryDirectory()


def new_folder():
    """It lasts as long as this process."""
    return Path(tempfile.mkdtemp(dir=SCRATCH.name))


def python(*arguments, env=None):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, check=True, env=env).stdout


def script(code):
    def run(_):
        python("-c", code)
        return []

    return Side(run)


def as_csv(frame):
    frame.to_csv(path := new_folder() / "frame.csv", index=False)
    return path


def read_with_polars(path):
    import polars as pl

    return pl.read_csv(path)["y"].sum()


TASKS = [
    Task(
        "A new process runs the README's example",
        int,
        (1500,),
        {"command": script(README_EXAMPLE)},
        {"import jax, pandas": script("import jax, pandas")},
        target=0.4,
    ),
    Task(
        "Reading a CSV file†",
        awkward,
        (1000, 30_000, 300_000),
        {"pandas": Side(lambda path: js.read(path).y.sum(), as_csv)},
        {"Polars": Side(read_with_polars, as_csv, "polars")},
        target=0.5,
    ),
]
