"""Report progress: a bar on a terminal, and otherwise a line at intervals."""

import sys
import time
from collections.abc import Callable, Generator
from contextlib import contextmanager
from datetime import timedelta

lazy from rich.console import Console
lazy from rich.progress import Progress, TextColumn

_LINE_INTERVAL_SECONDS = 10


@contextmanager
def show_progress(total: int, *, enabled: bool) -> Generator[Callable[[int], None]]:
    """Yield a function to call with each amount of finished work."""
    if not enabled:
        yield lambda amount: None
    elif sys.stderr.isatty():
        with Progress(
            *Progress.get_default_columns(),
            TextColumn("left"),
            console=Console(stderr=True),
            transient=True,
            speed_estimate_period=600,
        ) as bar:
            task = bar.add_task("Simulating", total=total)
            yield lambda amount: bar.advance(task, amount)
    else:
        yield _LinePrinter(total).advance


class _LinePrinter:
    def __init__(self, total: int) -> None:
        self._total, self._done, self._print_time = total, 0, time.monotonic()
        self._first: tuple[float, int] | None = None

    def advance(self, amount: int) -> None:
        now, self._done = time.monotonic(), self._done + amount
        if self._first is None:  # the rate is measured after compiling
            self._first = now, self._done
        elif now - self._print_time >= _LINE_INTERVAL_SECONDS:
            first_time, first_done = self._first
            seconds_per_unit = (now - first_time) / (self._done - first_done)
            left = timedelta(
                seconds=round(seconds_per_unit * (self._total - self._done))
            )
            print(f"{self._done / self._total:.0%} done, {left} left", file=sys.stderr)
            self._print_time = now
