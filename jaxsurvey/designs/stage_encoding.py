"""Read the stages of sampling from a table's columns, and check them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsurvey.core.errors import DataError, SurveyError
from jaxsurvey.core.status import Status
from jaxsurvey.core.tracing import get_namespace, is_traced, may_hold, sum_by, take
from jaxsurvey.designs.checks import check_complete, fail_if, merge_status
from jaxsurvey.designs.stages import Pairs, Stage, count_by, cross_codes
from jaxsurvey.tables.frames import Table, format_level

LONELY_RULES = ("error", "remove", "certainty", "adjust", "average")
Fraction = str | float | None


class Layout(NamedTuple):
    """The stages, each row's sampling fraction over all of them, and a status code."""

    stages: tuple[Stage, ...]
    fraction: Any
    status: Any = 0


class _Strata:
    """Each row's stratum at the current stage, and the checks that name strata."""

    def __init__(self, table: Table) -> None:
        self.table, self.row_mask, self.columns = table, table.row_mask, []
        self.codes, self.count = np.zeros(len(table), np.int32), 1
        self.status: Any = 0

    def cross_column(self, name: str) -> Pairs:
        """Number the labels of a column within the current strata."""
        column = self.table.get_column(name)
        self.add_status(check_complete(self.table, name, self.row_mask))
        if is_traced(column.values) and column.levels is None:
            return self.cross_codes(column.values, None)
        codes, levels = self.table.get_labels(name, allow_missing=True)
        if column.missing is not None:
            codes = get_namespace(codes).maximum(codes, 0)
        if self.count == 1:
            return Pairs(codes, np.zeros(len(levels), int), None)
        return self.cross_codes(codes, len(levels))

    def cross_codes(self, codes: Any, count: int | None) -> Pairs:
        return cross_codes(self.codes, self.count, codes, count, len(self.table))

    def descend(self, pairs: Pairs, name: str | None = None) -> None:
        """Make `pairs` the current strata."""
        self.codes, self.count = pairs.code, len(pairs.outer)
        self.columns += [] if name is None else [name]

    def add_status(self, status: Any) -> None:
        self.status = merge_status(self.status, status)

    def check(self, is_invalid: Any, message: str) -> None:
        def build_error() -> DataError:
            row = int((self.codes == is_invalid.argmax()).argmax())
            labels = [
                f"{name} = {format_level(self.table.column(name).iloc[row])}"
                for name in self.columns
            ]
            subject = f"The stratum {', '.join(labels)}" if labels else "The sample"
            others = f" So do {is_invalid.sum() - 1} more." * bool(is_invalid.sum() > 1)
            return DataError(f"{subject} {message}{others}")

        self.add_status(fail_if(is_invalid, Status.INVALID_DATA, build_error))

    def read_constant(self, name: str) -> Any:
        """Read a column that has one value in each stratum."""
        self.add_status(check_complete(self.table, name, self.row_mask))
        rows, codes = self.table.get_numbers(name, allow_missing=True), self.codes
        xp = get_namespace(rows, codes, self.row_mask)
        if self.row_mask is not None:
            codes = xp.where(self.row_mask, codes, self.count)
        if xp is np:
            values = np.zeros(self.count + 1)
            values[codes] = rows
        else:
            values = jnp.zeros(self.count + 1).at[codes].set(rows)
        varies = sum_by(rows != take(values, codes), codes, self.count + 1)[:-1] > 0
        self.check(varies, f"has more than one value of {name!r}.")
        return values[:-1]


def read_stages(
    table: Table,
    strata: Sequence[str],
    clusters: Sequence[str],
    population: Sequence[Fraction],
    fraction: Sequence[Fraction],
    lonely: str,
    probability: Any = None,
) -> Layout:
    """Read the stages. Labels need be distinct only within the stratum or unit above.

    `probability` gives single rows their own corrections, as in PPS sampling.
    """
    corrections = population or fraction
    names: list[str | None] = [*clusters] or [None]
    if len(corrections) == len(names) + 1 and clusters:
        names.append(None)  # the rows themselves are the last stage
    if len(corrections) > len(names):
        raise SurveyError(
            f"There are {len(corrections)} corrections for {len(names)} stages."
        )

    parents, stages = _Strata(table), []
    for name in strata:
        parents.descend(parents.cross_column(name), name)
    if probability is not None:  # units taken with certainty form strata of their own
        parents.descend(parents.cross_codes(probability == 1, 2))
    above: Any = np.ones(parents.count)  # each stratum's probability of being sampled
    for number, name in enumerate(names):
        units = None if name is None else parents.cross_column(name)
        if above is not None:
            stage = _build_stage(parents, units)
            option = corrections[number] if number < len(corrections) else None
            share = _read_fractions(option, bool(population), stage.sizes, parents)
            correction = take(above * (1 - share), stage.stratum)
            stage = _copy_stage(
                stage,
                correction=correction if probability is None else 1 - probability,
                counted=(above == 1) & ((share < 1) | (number == len(names) - 1)),
            )
            stages.append(_apply_lonely_rule(stage, lonely, parents))
            above = above * share if option is not None and may_hold(share) else None
        if units is not None:
            above = None if above is None else take(above, units.outer)
            parents.descend(units, name)
    overall = 0.0 if above is None else take(above, parents.codes)
    overall = overall if probability is None else probability
    return Layout(tuple(stages), overall, parents.status)


def _build_stage(parents: _Strata, units: Pairs | None) -> Stage:
    is_sampled, unit, stratum = parents.row_mask, None, parents.codes
    if units is not None:
        unit, stratum = units.code, units.outer
        if is_sampled is not None or is_traced(unit):
            is_sampled = count_by(is_sampled, unit, len(stratum)) > 0
    return Stage(
        unit, stratum, None, is_sampled=is_sampled, stratum_count=parents.count
    )


def _copy_stage(stage: Stage, **changes: Any) -> Stage:
    """Change the corrections, without counting the units again."""
    copied = replace(stage, **changes)
    vars(copied)["sizes"] = stage.sizes
    return copied


def _read_fractions(
    option: Fraction, is_size: bool, sizes: Any, strata: _Strata
) -> Any:
    if option is None:
        return np.zeros(len(sizes))
    if isinstance(option, str):
        values = strata.read_constant(option)
    else:
        values = get_namespace(option).full(len(sizes), option, float)
    if is_size:
        message = f"has more sampled units than its population ({option!r})."
        strata.check(~(values >= sizes), f"{message} Give fractions as `fraction`.")
        return sizes / (values + (values == 0))
    strata.check(
        ~((values >= 0) & (values <= 1)),
        f"has a fraction ({option!r}) outside 0 to 1. Give counts as `population`.",
    )
    return values


def _apply_lonely_rule(stage: Stage, rule: str, strata: _Strata) -> Stage:
    lonely = stage.sizes == 1
    if may_hold(lonely):
        lonely = lonely & (sum_by(stage.scale, stage.stratum, len(lonely)) > 0)
    if not may_hold(lonely):
        return stage
    other_count = ((stage.sizes > 0) & ~lonely).sum()
    if rule == "error" or (rule != "adjust" and not strata.columns):
        strata.check(
            lonely & ((rule == "error") | (other_count == 0)),
            "has only one sampled unit, so no variance. Merge it with another, or set "
            '`lonely` to "adjust", "average", "remove" or "certainty".',
        )
    if rule == "error":
        return stage
    if rule == "adjust":
        return _copy_stage(stage, pooled=lonely)
    factor = 1.0
    if rule == "average":
        strata.check(
            lonely & (other_count == 0),
            'has only one sampled unit, and no stratum has more to "average".',
        )
        factor = 1 + lonely.sum() / other_count
    return _copy_stage(
        stage,
        correction=stage.correction * take(factor * ~lonely, stage.stratum),
        averaged=lonely if rule == "average" else None,
    )
