"""Stages of sampling as sources of variance, whole or split by domain.

Concrete stages hold only the units and groups that occur. Under a trace their numbers
are static bounds, and masks mark the ones that occur.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsurvey.core.padding import compute_coarse_length, pad
from jaxsurvey.core.tracing import always_holds, get_namespace, is_traced, sum_by, take
from jaxsurvey.designs.variance_components import DomainSource, Source
from jaxsurvey.tables.frames import cross


class Pairs(NamedTuple):
    """Each element's pair; each pair's two codes; and which pairs are not padding."""

    code: Any
    outer: Any
    inner: Any
    is_real: Any = None


def cross_codes(
    outer: Any, outer_count: int, inner: Any, inner_count: int | None, max_count: float
) -> Pairs:
    """Number pairs of codes: those that occur, or under a trace a static superset.

    That is every combination if there are at most `max_count`, and otherwise one pair
    for each element. Without `inner_count`, traced `inner` values may be any numbers.
    """
    if not is_traced(outer, inner):
        assert inner_count is not None
        return Pairs(*cross(outer, inner, inner_count))
    if inner_count is not None and outer_count * inner_count <= max_count:
        combinations = np.arange(outer_count * inner_count)
        return Pairs(outer * inner_count + inner, *np.divmod(combinations, inner_count))
    outer, inner = jnp.asarray(outer), jnp.asarray(inner)
    order = jnp.lexsort((inner, outer))
    is_new = (jnp.diff(outer[order]) != 0) | (inner[order][1:] != inner[order][:-1])
    ranks = jnp.concatenate([np.zeros(1, int), jnp.cumsum(is_new)])
    code = jnp.zeros_like(ranks).at[order].set(ranks)
    outer, inner = (jnp.zeros_like(each).at[code].set(each) for each in (outer, inner))
    return Pairs(code, outer, inner, np.arange(len(code)) <= ranks[-1])


def count_by(mask: Any, index: Any, count: int) -> Any:
    """Count the elements of `mask` for each value of `index`; None is every element."""
    if mask is None and not is_traced(index):
        return np.bincount(index, minlength=count)
    return sum_by(np.ones(len(index)) if mask is None else mask, index, count)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stage:
    """A source of variance, without the padding of `Source`.

    Attributes
    ----------
    unit
        Each row's unit; None if each row is a unit.
    stratum, correction
        Each unit's stratum, and its finite population correction 1 - f.
    centred
        False for Poisson selection, whose units have no stratum mean removed.
    pooled, averaged
        The lonely strata under the rules "adjust" and "average".
    counted
        The strata that give degrees of freedom; by default all.
    response
        The weighting step whose response it describes, if any.
    is_sampled, stratum_count
        For static shapes: the units that are not padding, and the number of strata.
    """

    unit: Any
    stratum: Any
    correction: Any
    centred: bool = field(default=True, metadata={"static": True})
    pooled: Any = None
    counted: Any = None
    response: int | None = field(default=None, metadata={"static": True})
    averaged: Any = None
    is_sampled: Any = None
    stratum_count: int = field(default=0, metadata={"static": True})

    @property
    def is_traced(self) -> bool:
        return is_traced(self.unit, self.stratum, self.correction, self.is_sampled)

    @cached_property
    def sizes(self) -> Any:
        """The number of sampled units in each stratum."""
        return count_by(self.is_sampled, self.stratum, self.stratum_count or 1)

    @cached_property
    def scale(self) -> Any:
        """Each unit's factor on its squared deviation."""
        correction = self.correction
        if self.is_sampled is not None:
            correction = correction * self.is_sampled
        if not self.centred:
            return correction
        growth = self.sizes / get_namespace(self.sizes).maximum(self.sizes - 1, 1)
        return correction * take(growth, self.stratum)

    @cached_property
    def shares(self) -> tuple[Any, Any]:
        """Each stratum's centre, as shares of its own total and of the whole."""
        share = self.centred / get_namespace(self.sizes).maximum(self.sizes, 1)
        if self.pooled is None:
            return share, None
        return share * ~self.pooled, self.pooled / self.sizes.sum()

    def source(self, rows: int) -> Source:
        """Return the source for traced code, on `rows` padded rows."""
        if not self.centred and self.unit is None:
            scale = pad(self.scale, rows, 0)
            return Source(None, None, scale, None, None, self.response)
        source = Source(
            self.unit, self.stratum, self.scale, *self.shares, self.response
        )
        return _pad_source(source, rows)

    def split(self, domain: Any, domain_count: int) -> Split:
        """Find the (unit, domain) and (stratum, domain) pairs that hold a row."""
        if domain is None:
            strata = np.arange(len(self.sizes))
            units = self.unit, None, self.scale, self.is_sampled
            return Split(self, *units, self.stratum, strata, 0 * strata)
        unit, row_count = self.unit, len(domain)
        max_count = 4 * row_count if self.pooled is None else np.inf
        if self.pooled is not None:  # these vary even in domains where they have no row
            unit = np.arange(row_count) if unit is None else unit
            if not is_traced(unit, domain, self.pooled):
                lonely = np.flatnonzero(self.pooled[self.stratum])
                unit = np.concatenate([unit, np.repeat(lonely, domain_count)])
                domain = np.concatenate(
                    [domain, np.tile(np.arange(domain_count), len(lonely))]
                )
            else:
                domain = domain + 0 * self.pooled[0]  # traced, for every combination
        pair, pair_unit, is_real = None, None, None
        if unit is not None:
            pair, pair_unit, domain, is_real = cross_codes(
                unit, len(self.stratum), domain, domain_count, max_count
            )
            pair = pair[:row_count]
        scale = take(self.scale, pair_unit)
        if is_real is not None:
            scale = scale * is_real
        if self.is_sampled is not None:
            is_sampled = take(self.is_sampled, pair_unit)
            is_real = is_sampled if is_real is None else is_sampled & is_real
        groups = cross_codes(
            take(self.stratum, pair_unit),
            len(self.sizes),
            domain,
            domain_count,
            max_count,
        )
        return Split(self, pair, pair_unit, scale, is_real, *groups[:3])


def _pad_source(source: Source, rows: int) -> Source:
    unit_count, stratum_count = len(source.scale), len(source.share)
    if not is_traced(source.unit, source.stratum, source.scale):
        # Up to this length shapes follow from the rows alone, so fewer are traced.
        minimum = min(rows, 8192)
        unit_count = compute_coarse_length(max(unit_count, minimum))
        stratum_count = compute_coarse_length(max(stratum_count, minimum))
    unit_count = rows if source.unit is None else unit_count
    return Source(
        None if source.unit is None else pad(source.unit, rows, 0, np.int32),
        pad(source.stratum, unit_count, 0, np.int32),
        pad(source.scale, unit_count, 0),
        pad(source.share, stratum_count, 0),
        None if source.pooled is None else pad(source.pooled, stratum_count, 0),
        source.response,
    )


@dataclass(frozen=True)
class Split:
    """A stage's units within domains (pairs), in strata within domains (groups)."""

    stage: Stage
    pair: Any  # of each row; None if each row is a pair
    unit: Any  # of each pair; None if pairs are the units
    scale: Any  # of each pair
    is_sampled: Any  # of each pair; None if all are
    group: Any  # of each pair
    stratum: Any  # of each group
    domain: Any  # of each group

    def _sum_by_group(self, pairs: Any) -> Any:
        return sum_by(pairs, self.group, len(self.stratum))

    def source(self, rows: int) -> DomainSource:
        """Return the source for traced code, on `rows` padded rows."""
        stage = self.stage
        share, pooled, sizes, stratum_scale = (
            None if values is None else take(values, self.stratum)
            for values in (
                *stage.shares,
                stage.sizes,
                sum_by(stage.scale, stage.stratum, len(stage.sizes)),
            )
        )
        is_partial = count_by(self.is_sampled, self.group, len(self.stratum)) != sizes
        absent = (stratum_scale - self._sum_by_group(self.scale)) * is_partial
        source = _pad_source(
            Source(self.pair, self.group, self.scale, share, pooled, stage.response),
            rows,
        )
        count = len(source.share)
        return DomainSource(source, pad(self.domain, count, 0), pad(absent, count, 0))

    @cached_property
    def unpadded_source(self) -> Source:
        share = take(self.stage.shares[0], self.stratum)
        # `bincount` would convert 32-bit indices again in each call.
        pair = None if self.pair is None else self.pair.astype(np.intp)
        return Source(pair, self.group, self.scale, share)

    def find_present_pairs(self, row_mask: Any) -> Any:
        """Mark the pairs that hold a row of `row_mask`."""
        if self.pair is None:
            return row_mask
        if is_traced(self.pair, row_mask):
            return sum_by(row_mask, self.pair, len(self.group)) > 0
        is_full = self.stage.pooled is None and self.is_sampled is None
        is_present = np.full(len(self.group), is_full and always_holds(row_mask))
        if not is_present[0]:
            is_present[self.pair[row_mask]] = True
        return is_present

    def compute_average_ratio(self, row_mask: Any, domains: int) -> Any:
        """Compute each domain's factor for lonely="average" over the whole sample's.

        Only strata that hold a row of the domain count. It is NaN if all are lonely.
        """
        lonely, is_sampled = self.stage.averaged, self.stage.sizes > 0
        is_present = self._sum_by_group(self.find_present_pairs(row_mask)) > 0
        strata = sum_by(is_present, self.domain, domains)
        others = sum_by(is_present & ~take(lonely, self.stratum), self.domain, domains)
        xp = get_namespace(others)
        factor = strata / xp.where(others > 0, others, np.nan)
        return xp.where(strata > 0, factor * (1 - lonely.sum() / is_sampled.sum()), 1.0)

    def census(self, row_mask: Any, domains: int) -> Any:
        """Count each domain's counted units and strata, and its strata that vary."""
        is_present = self.find_present_pairs(row_mask)
        if (
            self.unit is None
            and self.pair is None
            and always_holds(is_present)
            and domains == 1
            and self.is_sampled is None
        ):
            units = self.stage.sizes
        else:
            units = self._sum_by_group(is_present)
        if self.stage.counted is not None:
            units = units * take(self.stage.counted, self.stratum)
        xp = get_namespace(units, self.scale)
        is_varying = (self.scale > 0) & is_present
        varying = (
            is_varying.any(keepdims=True)
            if domains == 1
            else sum_by(self._sum_by_group(is_varying), self.domain, domains)
        )
        counts = sum_by(xp.stack([units, units > 0]), self.domain, domains)
        return xp.concatenate([counts, varying[None]])


def independent_rows(probability: Any) -> Stage:
    """Describe Poisson selection of the rows with this probability."""
    stratum = np.zeros(len(probability), np.int32)
    return Stage(None, stratum, 1 - probability, centred=False)
