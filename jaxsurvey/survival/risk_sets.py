"""Sums over every risk set in linear time, after one sort of the event times.

Events are sorted by stratum and time. A row is then at risk for a contiguous range of
events, so the sums over all risk sets are one cumulative sum.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.ops import segment_sum
from jaxtyping import Array, Bool, Float, Int


class FollowUp(NamedTuple):
    """Rows at risk in the interval (entry, time]. Unused rows have no event."""

    time: Float[Any, " rows"]
    is_event: Bool[Any, " rows"]
    entry: Float[Any, " rows"] | None = None
    stratum: Int[Any, " rows"] | None = None


class EventIndex(NamedTuple):
    """Sorted event times, and sorted keys of (stratum, rank of the event time)."""

    times: Float[Any, " events"]
    keys: Int[Any, " events"]

    def count_preceding(self, stratum: Any, time: Any) -> Any:
        """Count the events in earlier strata, or in `stratum` up to `time`."""
        keys = _compute_keys(self.times, stratum, time)
        return self.keys.__array_namespace__().searchsorted(self.keys, keys, "right")


class RiskSets(NamedTuple):
    """Row i is at risk for the sorted events `start[i] <= k < stop[i]`.

    `event_row` gives each event's row. Tied events share `first_tie`, the index of
    the first of them, and `tie_count`, which is 0 for padding.
    """

    start: Int[Any, " rows"] | None
    stop: Int[Any, " rows"]
    event_row: Int[Any, " events"]
    first_tie: Int[Any, " events"]
    tie_count: Int[Any, " events"]

    def sum_at_risk(self, values: Float[Array, " rows"]) -> Float[Array, " events"]:
        """Sum `values` over the risk set of each event."""
        length = len(self.event_row) + 1
        changes = segment_sum(values, self.stop, length)
        if self.start is not None:
            changes -= segment_sum(values, self.start, length)
        return lax.cumsum(changes[1:], reverse=True)

    def select_events(self, values: Float[Array, " rows"]) -> Float[Array, " events"]:
        """Take `values` at each event's row, with zero for padding."""
        return jnp.where(self.tie_count > 0, jnp.asarray(values)[self.event_row], 0)

    def sum_ties(self, values: Float[Array, " events"]) -> Float[Array, " events"]:
        """Sum `values` over tied events, at the first of them; zero at the others."""
        return segment_sum(values, self.first_tie, len(values), indices_are_sorted=True)


def _compute_keys(event_times: Any, stratum: Any, time: Any) -> Any:
    xp = event_times.__array_namespace__()
    rank = xp.searchsorted(event_times, time, "right")
    if stratum is None:
        return rank
    return xp.asarray(stratum, xp.int64) * (len(event_times) + 1) + rank


def build_risk_sets(
    follow_up: FollowUp, event_capacity: int
) -> tuple[RiskSets, EventIndex]:
    """Index the risk sets in O(n log n), with NumPy or under a JAX trace.

    Parameters
    ----------
    follow_up
        Times, event indicators, and optional entry times and stratum codes.
    event_capacity
        Static length of the event axis: at least the number of events, and at most
        the number of rows.
    """
    time, is_event, entry, stratum = follow_up
    xp = time.__array_namespace__()
    times = xp.sort(xp.where(is_event, time, xp.inf))[:event_capacity]
    exit_keys = _compute_keys(times, stratum, time)
    event_keys = xp.where(is_event, exit_keys, xp.iinfo(xp.int64).max)
    event_row = xp.argsort(event_keys)[:event_capacity]
    index = EventIndex(times, event_keys[event_row])
    first_tie = xp.searchsorted(index.keys, index.keys, "left")
    tie_count = xp.searchsorted(index.keys, index.keys, "right") - first_tie

    start, stop = None, exit_keys
    if stratum is not None:
        stop = xp.searchsorted(index.keys, exit_keys, "right")
    if stratum is not None or entry is not None:
        start = index.count_preceding(stratum, -xp.inf if entry is None else entry)
    arrays = start, stop, event_row, first_tie, tie_count * is_event[event_row]
    narrowed: Any = [None if a is None else a.astype(xp.int32) for a in arrays]
    return RiskSets(*narrowed), index
