"""What a benchmark is: inputs of several sizes, and the sides timed on them."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, NamedTuple

FAMILIES = (
    "process",
    "descriptive",
    "weighting",
    "analyses",
    "allocation",
    "nonprob",
    "multilevel",
    "twophase",
    "smallarea",
)


class Side(NamedTuple):
    """`run(prepare(data))` gives the numbers that are compared. Only `run` is timed."""

    run: Callable[[Any], Any] | str  # or R code, with the data as `d`
    prepare: Callable[[Any], Any] = lambda data: data
    package: str | None = None  # a peer's, loaded before timing
    sizes: int = 3  # how many of the task's sizes it runs
    compiles: bool = True  # if not, a long first call stands for the later ones


class Timed(NamedTuple):
    """The result of a `run` that times itself, and so is called once."""

    seconds: float
    answer: Any


class Task(NamedTuple):
    name: str
    data: Callable[[int], Any]
    sizes: tuple[int, ...]
    ours: Mapping[str, Side]  # by interface
    peers: Mapping[str, Side] = {}
    tolerance: float = 1e-5  # of the answers' relative gap
    target: float = 2
    is_sampler: bool = False  # its first call compiles at any size


def in_r(code, package="survey", sizes=2):
    return Side(code, package=package, sizes=sizes, compiles=False)


def on_arrays(function, columns):
    """Jit `function`, for the arrays that `columns` makes of the data."""

    def prepare(data):
        import jax

        jax.config.update("jax_enable_x64", True)
        return jax.jit(function), jax.device_put(columns(data))

    return Side(lambda given: given[0](*given[1]), prepare)


def to_polars(frame):
    import polars as pl

    return pl.from_pandas(frame)


def first_row(result):
    """The first estimate and its error, from the table that a user would print."""
    return result.to_frame().to_numpy()[0, :2]


def tasks_of(family):
    return import_module(f"cases.{family}").TASKS
