"""Turn domains, pilots, priors and targets into arrays, and check them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from jaxsurvey.allocation.domains import (
    Domains,
    Observations,
    count_required_pilot_units,
)
from jaxsurvey.allocation.methods import POSTERIOR_METHODS, Limits, get_min_pilot_size
from jaxsurvey.allocation.priors import Prior
from jaxsurvey.allocation.stratification import Stratified, match_to_frame, to_list
from jaxsurvey.core.errors import (
    DataError,
    SurveyError,
    check_choice,
    format_suggestion,
    format_values,
    positive,
)
from jaxsurvey.core.padding import compute_padded_length, pad
from jaxsurvey.tables.frames import Labels, Table, format_level

POPULATION = "all"
MAX_CELLS = 10_000_000  # strata x outcomes x domains
PRIOR_KEYS = ("slope", "correlation", "sample_size")


def check_exponent(b: Any) -> float:
    if isinstance(b, bool) or not isinstance(b, Real) or not -5 <= b <= 5:
        raise SurveyError(f'b must be a number from -5 to 5, or "estimate"; not {b!r}.')
    return float(b)


def check_column_names(option: str, value: Any) -> list[str]:
    names = to_list(value)
    if not all(isinstance(name, str | int) for name in names):
        raise SurveyError(f"`{option}` must be a column's name, or a list of names.")
    if len(set(names)) < len(names):
        raise SurveyError(f"`{option}` names a column twice: {format_values(names)}.")
    return names


@dataclass(frozen=True)
class DomainIndex:
    """The population, followed by the levels of each column of domains."""

    frame: Stratified
    labels: dict[str, Labels]

    @classmethod
    def from_columns(
        cls, frame: Stratified, columns: Any, outcome_count: int = 1
    ) -> DomainIndex:
        labels = {
            name: frame.labels.get(name) or frame.table.get_labels(name)
            for name in check_column_names("domains", columns)
        }
        index, stratum_count = cls(frame, labels), len(frame.counts)
        if stratum_count * outcome_count * len(index.names) > MAX_CELLS:
            raise SurveyError(
                f"{stratum_count:,} strata, {outcome_count:,} outcomes and "
                f"{len(index.names):,} domains have a product above {MAX_CELLS:,}. "
                "Treat independent parts of the frame separately."
            )
        return index

    @cached_property
    def names(self) -> list[str]:
        """The levels; as "column=level" where a level alone would be ambiguous."""
        pairs = [
            (column, format_level(level))
            for column, (_, levels) in self.labels.items()
            for level in levels
        ]
        names = [POPULATION, *(level for _, level in pairs)]
        if len(set(names)) == len(names):
            return names
        return [POPULATION, *(f"{column}={level}" for column, level in pairs)]

    def _stack_codes(self, codes: list[np.ndarray], row_count: int) -> np.ndarray:
        offsets = np.cumsum([1, *(len(levels) for _, levels in self.labels.values())])
        shifted = [c + offset for c, offset in zip(codes, offsets[:-1], strict=True)]
        return np.stack([np.zeros(row_count, int), *shifted])

    @cached_property
    def frame_codes(self) -> np.ndarray:
        """Each frame unit's domain, with a row for each partition."""
        codes = [codes for codes, _ in self.labels.values()]
        return self._stack_codes(codes, len(self.frame.x))

    def sum_cells(
        self, domain: np.ndarray, stratum: np.ndarray, values: np.ndarray | None = None
    ) -> np.ndarray:
        shape = len(self.names), len(self.frame.counts)
        weights = None if values is None else np.tile(values, len(domain))
        cell = (domain * shape[1] + stratum).ravel()
        return np.bincount(cell, weights, shape[0] * shape[1]).reshape(shape)

    def encode(self, is_census: np.ndarray) -> Domains:
        """Describe the domains, given the strata that are observed in full."""
        frame = self.frame
        if not self.labels:
            counts = frame.counts[None].astype(float)
            return Domains(counts, counts * frame.mean_x, None)
        counts = self.sum_cells(self.frame_codes, frame.stratum).astype(float)
        total_x = self.sum_cells(self.frame_codes, frame.stratum, frame.x)
        is_partial = (counts > 0) & (counts < frame.counts)
        is_split = (is_partial & ~is_census).any(1) if is_partial.any() else None
        return Domains(counts, total_x, is_split)

    def observe(
        self, table: Table, outcomes: Sequence[str], domains: Domains | None
    ) -> Observations:
        """Read a pilot or a sample. It needs only the domain columns that split strata.

        With `domains` None, it needs every one.
        """
        x, stratum = self.frame.locate_units(table)
        y = np.column_stack([table.get_numbers(outcome) for outcome in outcomes])
        codes, start = [], 1
        for column, (_, levels) in self.labels.items():
            rows, start = slice(start, start + len(levels)), start + len(levels)
            if domains is None or column in table.columns:
                codes.append(match_to_frame(table, column, levels))
            elif domains.is_split is not None and domains.is_split[rows].any():
                name = self.names[rows][domains.is_split[rows].argmax()]
                raise DataError(
                    f"Domain {name!r} cuts across strata, so {table.name} needs the "
                    f"column {column!r}. Add it there, or add {column!r} to `strata`."
                )
            else:
                codes.append(domains.counts[rows].argmax(0)[stratum])
        return Observations(x, y, stratum, self._stack_codes(codes, len(x)))

    def build_empty_observations(self, outcome_count: int) -> Observations:
        """One row of padding, in place of a pilot."""
        return Observations(
            np.ones(1),
            np.zeros((1, outcome_count)),
            np.array([len(self.frame.counts)]),
            np.zeros((1 + len(self.labels), 1), int),
        )


def pad_observations(observations: Observations, stratum_count: int) -> Observations:
    x, y, stratum, domain = observations
    length = compute_padded_length(len(x))
    return Observations(
        pad(x, length),
        pad(y.T, length).T,
        pad(stratum, length, stratum_count),
        pad(domain, length),
    )


def check_pilot(
    method: str,
    index: DomainIndex,
    domains: Domains,
    pilot: Observations,
    prior: Prior | None,
    is_census: np.ndarray,
) -> None:
    """Refuse a pilot and a prior that leave a required variance unknown."""
    frame, minimum = index.frame, get_min_pilot_size(method)
    is_real = pilot.stratum < len(frame.counts)
    cell_counts = index.sum_cells(pilot.domain[:, is_real], pilot.stratum[is_real])
    unit_counts, source = cell_counts[0], "pilot units"
    if prior is not None:
        frame.raise_if_invalid(
            ~is_census
            & (prior.sample_size > 0).any(1)
            & (prior.variance_x[:, 0] <= 1e-24 * frame.mean_x**2),
            "has one size for all its units, so a correlation with the size implies "
            "no variance. Merge it with another, take it whole, or use a pilot alone.",
        )
        unit_counts = unit_counts + prior.sample_size.min(1)
        source = "units from the pilot and the prior's sample_size"
    frame.raise_if_invalid(
        ~is_census & (unit_counts < minimum),
        f"has {{}} {source}, and method {method!r} needs {minimum}. Enlarge the "
        f"{'pilot' if prior is None else 'pilot or sample_size'}, use fewer strata or "
        "take this one whole.",
        unit_counts,
    )
    if domains.is_split is None:
        return
    required = count_required_pilot_units(domains, is_census)
    if (cell_counts < required).any():
        domain, stratum = np.argwhere(cell_counts < required)[0]
        raise DataError(
            f"Domain {index.names[domain]!r} of {format_values(index.labels)} cuts "
            f"across stratum {format_level(frame.names[stratum])!r}, where it has "
            f"{cell_counts[domain, stratum]} pilot units and needs "
            f"{required[domain, stratum]:g}. Enlarge the pilot, or add the domain's "
            "column to `strata`."
        )


def check_respondents(
    method: str, frame: Stratified, limits: Limits, response_rates: np.ndarray
) -> None:
    """Refuse minima at which the variance of `method` does not exist."""
    respondents = np.round(limits.lower * response_rates, 9)
    frame.raise_if_invalid(
        (respondents <= 1) & (response_rates < 1),
        "expects {} respondents at its minimum, and needs more than 1. Raise "
        "`minimum`, or merge it with another stratum.",
        respondents,
    )
    if method in POSTERIOR_METHODS:
        frame.raise_if_invalid(
            (limits.lower < frame.counts) & (respondents < 4),
            "has a minimum of {}, but the posterior variance exists only from 4.",
            respondents,
        )


def encode_prior(frame: Stratified, prior: Any, outcomes: Sequence[str]) -> Prior:
    """Read one prior for all outcomes, or a mapping from outcomes to priors."""
    if not isinstance(prior, Mapping) or not prior:
        raise SurveyError(
            f"`prior` must be a mapping with the keys {format_values(PRIOR_KEYS)}, or "
            "a mapping from outcomes to such mappings."
        )
    if frame.size is None:
        raise SurveyError("`prior` relates the outcome to the size, so give `size`.")
    if any(key in PRIOR_KEYS for key in prior):
        columns = [_encode_outcome_prior(frame, "prior", prior)] * len(outcomes)
    else:
        for name in prior:
            check_choice("key of `prior`", name, [*outcomes, *PRIOR_KEYS])
        no_prior = np.outer([1.0, 0.5, 0.0], np.ones(len(frame.counts)))
        columns = [
            _encode_outcome_prior(frame, f"prior[{name!r}]", prior[name])
            if name in prior
            else no_prior
            for name in outcomes
        ]
    slope, correlation, sample_size = np.stack(columns, -1)
    return Prior(slope, correlation, sample_size, frame.variance_x[:, None])


def _encode_outcome_prior(frame: Stratified, option: str, prior: Any) -> np.ndarray:
    for key in prior if isinstance(prior, Mapping) else ():
        check_choice(f"key of `{option}`", key, PRIOR_KEYS)
    for key in PRIOR_KEYS:
        if not isinstance(prior, Mapping) or prior.get(key) is None:
            raise SurveyError(f"`{option}` lacks the key {key!r}.")
    slope, correlation, sample_size = (
        frame.read_by_stratum(f"{option}[{key!r}]", prior[key], signed=is_signed)
        for key, is_signed in zip(PRIOR_KEYS, (True, True, False), strict=True)
    )
    frame.raise_if_invalid(
        (np.abs(correlation) >= 1) | (correlation * slope <= 0),
        f"has a correlation of {{}} in `{option}`. It must lie strictly between -1 "
        "and 1, and have the sign of the slope, {}.",
        correlation,
        slope,
    )
    frame.raise_if_invalid(
        sample_size < 1,
        f"has a sample_size of {{}} in `{option}`. It must be at least 1.",
        sample_size,
    )
    return np.stack([slope, correlation, sample_size])


def encode_by_target(
    option: str,
    value: Any,
    domains: Sequence[str],
    outcomes: Sequence[str],
    default: float,
) -> np.ndarray:
    """A positive number for each domain and outcome, from a number or a mapping.

    A key is an outcome, a domain, or both as a pair or as "outcome:domain". A pair
    overrides a domain, which overrides an outcome.
    """
    shape = len(domains), len(outcomes)
    if not isinstance(value, Mapping | pd.Series):
        return np.full(shape, default if value is None else positive(option, value))
    if not len(value):
        raise SurveyError(f"`{option}` is empty. Name an outcome or a domain in it.")
    every = slice(None)
    cells: dict[str, tuple[int, Any, Any]] = {}
    for row, domain in enumerate(domains):
        cells[domain] = 1, row, every
        cells |= {f"{y}:{domain}": (2, row, k) for k, y in enumerate(outcomes)}
    cells |= {str(y): (0, every, k) for k, y in enumerate(outcomes)}
    entries, values = [], np.full(shape, default)
    for key, number in value.items():
        name = ":".join(map(format_level, to_list(key)))
        if name not in cells:
            raise SurveyError(
                f"`{option}` names an unknown outcome or domain {key!r}. "
                + format_suggestion(name, cells)
            )
        entries.append((*cells[name], positive(f"{option}[{key!r}]", number)))
    for _, row, column, number in sorted(entries, key=lambda entry: entry[0]):
        values[row, column] = number
    return values
