"""Replicates: sets of multipliers on the rows, made one replicate at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
lazy from scipy.sparse import csr_array

from jaxsurvey.core.errors import (
    DataError,
    SurveyError,
    check_choice,
    check_count,
    check_seed,
    positive,
)
from jaxsurvey.core.tracing import (
    get_namespace,
    take,
)
from jaxsurvey.designs.stages import Stage
from jaxsurvey.designs.supplied_replicates import (
    SuppliedReplicates,
    find_columns,
    read_supplied_replicates,
)
from jaxsurvey.tables.frames import Table

METHODS = ("jackknife", "brr", "fay", "bootstrap", "successive_differences")
MAX_REPLICATES = 20_000
_DEFAULT_BOOTSTRAP_COUNT = 500
_MAX_LATER_JACKKNIFE_UNITS = 2000
_STATIC = {"static": True}


@dataclass(frozen=True)
class GeneratedReplicates:
    """The replicates of one source of variance."""

    stage: Stage
    scale: np.ndarray  # of each replicate's squared deviation
    in_reference: bool = field(default=False, kw_only=True, metadata=_STATIC)

    @property
    def is_balanced(self) -> bool:
        """Whether a unit's multipliers average to one."""
        return True

    @property
    def response(self) -> int | None:
        return self.stage.response

    def compute_unit_multipliers(self, number: Any) -> np.ndarray:
        raise NotImplementedError

    def multipliers(self, number: Any) -> np.ndarray:
        by_unit = self.compute_unit_multipliers(number)
        return take(by_unit, self.stage.unit)

    def compute_all_multipliers(self) -> Any:
        """Compute the multipliers of every replicate, as (replicate, row)."""
        return np.array([self.multipliers(r) for r in range(len(self.scale))])

    def totals(self, values: Any, base: np.ndarray) -> np.ndarray:
        """Compute weighted totals of a dense or sparse (column, row) matrix."""
        unit, numbers = self.stage.unit, range(len(self.scale))
        unit_count = len(self.stage.stratum)
        if isinstance(values, np.ndarray):
            by_unit = values * base
            if unit is not None:
                by_unit = np.array(
                    [np.bincount(unit, row, unit_count) for row in by_unit]
                )
        else:
            unit = np.arange(len(base)) if unit is None else unit
            by_unit = values @ csr_array(
                (base, unit, np.arange(len(base) + 1)), (len(base), unit_count)
            )
        return np.array([by_unit @ self.compute_unit_multipliers(r) for r in numbers])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Jackknife(GeneratedReplicates):
    deleted_units: np.ndarray
    growth: np.ndarray  # of the other units of each one's stratum

    @property
    def is_balanced(self) -> bool:
        return self.stage.centred

    def compute_unit_multipliers(self, number: Any) -> np.ndarray:
        stratum = self.stage.stratum
        unit, growth = self.deleted_units[number, None], self.growth[number, None]
        is_neighbour = stratum == take(stratum, unit)
        multipliers = get_namespace(is_neighbour, growth).where(
            is_neighbour, growth, 1.0
        )
        return multipliers * (np.arange(len(stratum)) != unit)

    def compute_all_multipliers(self) -> Any:
        return self.multipliers(np.arange(len(self.scale)))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _HalfSamples(GeneratedReplicates):
    steps: np.ndarray

    def compute_unit_multipliers(self, number: Any) -> np.ndarray:
        # A row of Sylvester's Hadamard matrix, without its constant column.
        parity = np.bitwise_count(number & (self.stage.stratum + 1)) & 1
        return 1 + self.steps * (1.0 - 2.0 * parity)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Bootstrap(GeneratedReplicates):
    """Rao and Wu's (1988) rescaled draws of n - 1 units; for Poisson, random signs."""

    seed: tuple[int, ...] = field(metadata=_STATIC)

    @cached_property
    def _layout(self) -> tuple[np.ndarray, ...]:
        stage, sizes = self.stage, self.stage.sizes.astype(int)
        stratum = stage.stratum
        if stage.is_sampled is not None:  # padding units sort last, and are never drawn
            stratum = np.where(stage.is_sampled, stratum, len(sizes))
        stratum_of_draw = np.repeat(np.arange(len(sizes)), np.maximum(sizes - 1, 0))
        return (
            np.argsort(stratum, kind="stable"),
            (np.cumsum(sizes) - sizes)[stratum_of_draw],
            sizes[stratum_of_draw],
            (sizes / np.maximum(sizes - 1, 1))[stage.stratum],
            np.sqrt(stage.correction),
        )

    def compute_unit_multipliers(self, number: Any) -> np.ndarray:
        order, starts, sizes, growth, root = self._layout
        random = np.random.default_rng([*self.seed, number])
        if not self.stage.centred:
            return 1 + root * random.choice([-1.0, 1.0], len(root))
        drawn = order[starts + random.integers(sizes)]
        return 1 + root * (growth * np.bincount(drawn, minlength=len(root)) - 1)


@dataclass(frozen=True)
class ReplicateGenerator:
    """The options from which each stage's replicates are made."""

    method: str
    rho: float
    bootstrap_count: int
    seed: int

    def generate(self, stage: Stage, number: int = -1) -> Iterator[GeneratedReplicates]:
        """Yield the replicates of stage `number`, unless it adds no variance."""
        is_varying = np.ones(len(stage.stratum)) if stage.is_traced else stage.scale > 0
        varying = np.flatnonzero(is_varying)
        if stage.pooled is not None:
            raise SurveyError(
                'Replicates have no form of lonely="adjust". Merge those strata.'
            )
        if not len(varying):
            return
        is_small = len(varying) <= _MAX_LATER_JACKKNIFE_UNITS
        if self.method == "jackknife" and (number == 0 or is_small):
            yield _build_jackknife(stage, varying)
        elif stage.is_traced:
            raise SurveyError(
                f"Replicates by {self.method!r} cannot be made for a traced sample"
                + " with this many later units" * (self.method == "jackknife")
                + ". Wrap the estimator in js.simulation.external."
            )
        elif self.method in ("brr", "fay") and number == 0:
            yield _build_half_samples(stage, self.rho)
        else:
            count = self.bootstrap_count
            step = 0 if stage.response is None else stage.response + 1
            scale = np.full(count, 1 / (count - 1))
            yield _Bootstrap(stage, scale, (self.seed, number + 1, step))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Replication:
    """A design's sets of replicates. `generator` is None for a producer's columns."""

    sets: tuple[GeneratedReplicates | SuppliedReplicates, ...]
    method: str = field(metadata=_STATIC)
    centre: str = field(metadata=_STATIC)
    failed: str = field(metadata=_STATIC)
    df: float | None = field(metadata=_STATIC)
    generator: ReplicateGenerator | None = field(default=None, metadata=_STATIC)

    def with_stage(self, stage: Stage) -> Replication:
        """Add the replicates of a source that a later weighting step brings."""
        added = self.generator.generate(stage) if self.generator else ()
        return replace(self, sets=(*self.sets, *added))

    def adjust_moments(self, df: Any, bias: Any) -> tuple[Any, Any]:
        """Turn the df and bias of the linearised variance into those of the replicates.

        Replicates that delete units refit without them, which removes the bias.
        """
        if self.method in ("jackknife", "brr", "bootstrap"):
            bias = 1.0
        if self.method == "bootstrap" and self.generator:
            with np.errstate(divide="ignore"):
                df = 1 / (1 / df + 1 / (self.generator.bootstrap_count - 1))
        return df if self.df is None else df.clip(max=self.df), bias


def build_replication(
    table: Table,
    base: np.ndarray,
    stages: Sequence[Stage],
    method: str,
    *,
    columns: str | Sequence[str] | None,
    multiplier: Any,
    rho: float | None,
    count: int | None,
    seed: int,
    centre: str,
    failed: str,
    df: float | None,
    reference: Sequence[Stage] | Replication | None = None,
) -> Replication:
    """Check the options of `Design.with_replicates`, and make or read the replicates.

    `reference` has the stages of a reference survey, or its own replicates.
    """
    check_choice(
        "replicate method", method, METHODS if columns is None else (*METHODS, "own")
    )
    check_choice("centre", centre, ("replicates", "estimate"))
    check_choice("failed", failed, ("error", "drop"))
    if rho is not None and (method != "fay" or not 0 <= rho < 1):
        raise SurveyError('`rho` is for "fay", and lies from 0 to below 1.')
    if count is not None and (method != "bootstrap" or columns is not None):
        raise SurveyError('`replicates` is for a "bootstrap" that is made here.')
    rho = (0.5 if rho is None else rho) if method == "fay" else 0.0
    count = _DEFAULT_BOOTSTRAP_COUNT if count is None else count
    count = check_count("replicates", count, 2, MAX_REPLICATES)
    df = None if df is None else positive("df", df)
    generator = ReplicateGenerator(method, rho, count, check_seed(seed))

    if columns is not None and reference is not None:
        raise SurveyError("Give a producer's columns to the reference's design.")
    if columns is not None:
        names = find_columns(table, columns)
        supplied = read_supplied_replicates(table, base, names, method, multiplier, rho)
        return Replication((supplied,), method, centre, failed, df or len(names) - 1)
    if multiplier is not None or method == "successive_differences":
        raise SurveyError(
            "`multiplier` and successive differences go with a producer's `columns`."
        )

    def generate_all(stages: Sequence[Stage], start: int) -> list[Any]:
        numbered = enumerate(stages, start)
        return [each for n, stage in numbered for each in generator.generate(stage, n)]

    sets, start = [], 0
    if isinstance(reference, Replication):
        sets, start = reference.sets, MAX_REPLICATES  # a random stream of its own
    elif reference is not None:
        sets, start = generate_all(reference, 0), len(reference) + 1
    sets = [replace(each, in_reference=True) for each in sets]
    sets += generate_all(stages, start)
    return Replication(tuple(sets), method, centre, failed, df, generator)


def _build_jackknife(stage: Stage, units: np.ndarray) -> GeneratedReplicates:
    if len(units) > MAX_REPLICATES:
        raise SurveyError(
            f"A jackknife would need {len(units):,} replicates, and the limit is "
            f'{MAX_REPLICATES:,}. Use "bootstrap".'
        )
    sizes = take(stage.sizes, take(stage.stratum, units))
    growth = sizes / (sizes - (sizes > 1)) if stage.centred else np.ones(len(units))
    growth = get_namespace(sizes).where(sizes > 0, growth, 1.0)
    return _Jackknife(stage, take(stage.scale, units) / growth**2, units, growth)


def _build_half_samples(stage: Stage, rho: float) -> GeneratedReplicates:
    unpaired = (stage.sizes[stage.stratum] != 2) & (stage.scale > 0)
    if unpaired.any() or not stage.centred:
        row = unpaired.argmax() if stage.unit is None else unpaired[stage.unit].argmax()
        raise DataError(
            f"Half samples need two units in each stratum, and that of row {row + 1} "
            'has another number. Use "jackknife" or "bootstrap".'
        )
    count = check_count(
        "The half samples", 1 << len(stage.sizes).bit_length(), maximum=MAX_REPLICATES
    )
    sign = np.full(len(stage.stratum), -1.0)
    units = np.flatnonzero(stage.scale > 0)
    sign[units[np.unique(stage.stratum[units], return_index=True)[1]]] = 1.0
    steps = sign * (1 - rho) * np.sqrt(stage.correction)
    return _HalfSamples(stage, np.full(count, 1 / (count * (1 - rho) ** 2)), steps)
