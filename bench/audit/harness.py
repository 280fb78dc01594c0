"""Repeat a setting, and count how often its 95% intervals hold the truth."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from inspect import getdoc
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import pandas as pd

import jaxsurvey as js

SEED = 1
Random = np.random.Generator
# A name, the call that a user makes, and the truth. A mapping of truths gives a row for
# each label; an array gives one row, averaged over the result's intervals.
type Intervals = Iterator[tuple[str, Callable[[], Any], Any]]
type Wanted = Callable[[str], Any]


class Row(NamedTuple):
    interval: str
    replicates: int
    failed: int
    coverage: float
    error: float

    @classmethod
    def of(cls, interval: str, covered: list[float]) -> Row:
        """From each replicate's share of intervals that cover; NaN if it failed."""
        shares = pd.Series(covered, dtype=float)
        failed = int(shares.isna().sum())
        return cls(interval, len(shares), failed, shares.mean(), shares.sem(ddof=0))


def _covered(limits: pd.DataFrame | None, label: Any, truth: Any) -> float:
    if limits is None:
        return np.nan
    own = limits if label is None else limits.loc[[label]]
    lower, upper = own["lower"].to_numpy(), own["upper"].to_numpy()
    if np.isnan([lower, upper]).any():
        return np.nan
    return np.mean((lower <= truth) & (truth <= upper))


def _limits(call: Callable[[], Any]) -> pd.DataFrame | None:
    try:
        result = call()
    except js.SurveyError:
        return None
    return result if isinstance(result, pd.DataFrame) else result.confint()


@dataclass(frozen=True)
class Looped:
    """Public calls on fresh data. `draw` must use its generator outside the calls."""

    name: str
    sample: str
    draw: Callable[[Random], Intervals]
    replicates: int = 1000

    @property
    def description(self) -> str:
        return " ".join(str(getdoc(self.draw)).split())

    def rows(self, wanted: Wanted, replicates: int) -> list[Row]:
        found = defaultdict(list)
        for replicate in range(replicates):
            random = np.random.default_rng([SEED, crc32(self.name.encode()), replicate])
            for name, call, truth in self.draw(random):
                if not wanted(name):
                    continue
                limits = _limits(call)
                truths = truth if isinstance(truth, Mapping) else {None: truth}
                for label, value in truths.items():
                    interval = name if label is None else f"{name}: {label}"
                    found[interval].append(_covered(limits, label, value))
            if not found:
                break
        return [Row.of(*each) for each in found.items()]


@dataclass(frozen=True)
class BuiltIn:
    """Rows of a built-in study: `chosen` has a query of its summary for each."""

    name: str
    sample: str
    description: str
    study: str
    config: Mapping[str, Any]
    chosen: Mapping[str, str]
    replicates: int = 1000

    def rows(self, wanted: Wanted, replicates: int) -> list[Row]:
        chosen = {name: query for name, query in self.chosen.items() if wanted(name)}
        if not chosen:
            return []
        job = js.studies.load(
            self.study, replicates=replicates, seed=SEED, **self.config
        )
        summary = job.run(workers=1, progress=False).summary()
        columns = ["replicates", "failed", "coverage", "coverage_mcse"]
        return [
            Row(name, *(summary.query(query)[column].item() for column in columns))
            for name, query in chosen.items()
        ]
