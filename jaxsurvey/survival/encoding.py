"""Turn follow-up columns and formulas into checked arrays."""

from typing import Any

import numpy as np

from jaxsurvey.core.errors import DataError, SurveyError
from jaxsurvey.core.padding import compute_padded_length, pad
from jaxsurvey.designs.domains import Domains
from jaxsurvey.designs.selection import Selection
from jaxsurvey.survival.risk_sets import EventIndex, FollowUp, RiskSets, build_risk_sets
from jaxsurvey.tables import formulas

DEFAULT_TIME_COUNT = 10


def encode_follow_up(
    selection: Selection, time: Any, event: Any, entry: Any, strata: Any
) -> tuple[FollowUp, Domains]:
    """Read and check the follow-up. Call it after every other `selection.require`."""
    variables = {"time": time, "event": event} | (
        {} if entry is None else {"entry": entry}
    )
    sources = {key: selection.resolve(value, key) for key, value in variables.items()}
    for table, name in sources.values():
        selection.require(table, [name])
    domains, row_mask = selection.domains(strata), selection.inside
    values = {
        key: np.where(row_mask, table.get_numbers(name, allow_missing=True), 0.0)
        for key, (table, name) in sources.items()
    }

    def raise_if_invalid(key: str, invalid_mask: np.ndarray, remedy: str) -> None:
        table, name = sources[key]
        table.raise_if_invalid(name, invalid_mask & row_mask, "is {value}", remedy)

    raise_if_invalid("time", values["time"] < 0, "A time must not be negative.")
    is_event, event_name = values["event"] == 1, sources["event"][1]
    raise_if_invalid(
        "event",
        ~is_event & (values["event"] != 0),
        "It must be 0 if censored and 1 for an event; or pass an expression, such as "
        f'"{event_name} == 2".',
    )
    if entry is not None:
        raise_if_invalid("entry", values["entry"] < 0, "A time must not be negative.")
        raise_if_invalid(
            "entry",
            values["entry"] >= values["time"],
            f"It must be less than {sources['time'][1]!r}.",
        )
    if not is_event.any():
        raise DataError(
            f"There are no events: {event_name!r} is 0 in all {row_mask.sum():,} "
            "rows used."
        )
    return FollowUp(
        values["time"], is_event, values.get("entry"), domains.codes
    ), domains


def encode_risk_sets(follow_up: FollowUp, rows: int) -> tuple[RiskSets, EventIndex]:
    """Index the risk sets, with padding to `rows` and to a geometric event count."""
    capacity = min(rows, compute_padded_length(int(follow_up.is_event.sum())))
    padded: Any = [None if each is None else pad(each, rows, 0) for each in follow_up]
    return build_risk_sets(FollowUp(*padded), capacity)


def encode_predictors(
    predictors: str, selection: Selection, strata: Domains
) -> tuple[formulas.Encoder, np.ndarray]:
    """Encode the columns without an intercept, and centre them within strata."""
    row_mask, design = selection.inside, selection.design
    encoder, columns = formulas.Encoder.fit(predictors, design.table, row_mask)
    if encoder.intercept is None or len(columns) == 1:
        raise SurveyError(
            f"The formula {predictors!r} must have a predictor, and must not remove "
            "the intercept: the baseline hazard replaces it."
        )
    x, _ = formulas.build_centred_matrix(
        columns[1:], row_mask, design.weighting.rows, None
    )
    row_counts = np.maximum(strata.sum_rows(row_mask), 1)
    for column in x[:, : len(row_mask)]:
        magnitude, means = np.abs(column).max(), strata.sum_rows(column) / row_counts
        column -= (means if strata.codes is None else means[strata.codes]) * row_mask
        if np.abs(column).max() <= 1e-11 * magnitude:  # a constant, up to rounding
            column[:] = 0.0
    return encoder, x


def encode_times(at: Any, follow_up: FollowUp) -> np.ndarray:
    """Check `at`, or else choose up to 10 quantiles of the event times."""
    if at is None:
        event_times = follow_up.time[follow_up.is_event]
        levels = np.arange(1, DEFAULT_TIME_COUNT + 1) / DEFAULT_TIME_COUNT
        return np.unique(np.quantile(event_times, levels, method="inverted_cdf"))
    times = np.atleast_1d(np.asarray(at))
    if not (
        times.ndim == 1
        and times.dtype.kind in "iuf"
        and 0 < len(times) == len(np.unique(times))
        and (np.isfinite(times) & (times >= 0)).all()
    ):
        raise SurveyError(
            f"`at` must be distinct finite times of 0 or more, not {at!r}."
        )
    return times


def count_at_risk(
    follow_up: FollowUp, row_mask: np.ndarray, domains: Domains, times: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Count the rows not yet past their exit, and those at risk, by (time, domain)."""
    remaining, at_risk = [], []
    for time in times:
        is_remaining = row_mask & (follow_up.time >= time)
        remaining.append(domains.sum_rows(is_remaining))
        at_risk.append(
            remaining[-1]
            if follow_up.entry is None
            else domains.sum_rows(is_remaining & (follow_up.entry < time))
        )
    return np.array(remaining, int), np.array(at_risk, int)
