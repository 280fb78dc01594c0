"""Check the volunteers against their reference, and encode both alike."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsurvey.core.errors import DataError, SurveyError, format_values, positive
from jaxsurvey.core.padding import pad
from jaxsurvey.designs.controls import check_total, matched
from jaxsurvey.designs.design import Design
from jaxsurvey.designs.selection import Selection
from jaxsurvey.nonprob.participation import REFERENCE, VOLUNTEERS, RowWeights
from jaxsurvey.tables import formulas
from jaxsurvey.tables.centring import apply_centring
from jaxsurvey.tables.frames import Frame, Table, format_level

_NAMES = "the volunteers", "the reference"


class ModelMatrices(NamedTuple):
    """Both samples' centred columns. Users see `uncentring_matrix @ theta`."""

    x: tuple[np.ndarray, np.ndarray]
    uncentring_matrix: np.ndarray
    encoder: formulas.Encoder

    @property
    def names(self) -> list[str]:
        return self.encoder.names

    @property
    def terms(self) -> dict[str, list[int]]:
        return self.encoder.terms


@dataclass(frozen=True)
class SamplePair:
    """The two samples. Population totals act as a reference of one certain row."""

    volunteers: Design
    reference: Design
    row_masks: tuple[np.ndarray, np.ndarray]
    totals: Mapping[str, Any] | None
    notes: list[str]

    @property
    def tables(self) -> tuple[Table, Table]:
        return self.volunteers.table, self.reference.table.named(_NAMES[REFERENCE])

    @property
    def padded_lengths(self) -> tuple[int, int]:
        return self.volunteers.weighting.rows, self.reference.weighting.rows

    @cached_property
    def row_weights(self) -> RowWeights:
        weights = self.reference.weighting.weights * self.row_masks[REFERENCE]
        volunteer_length, reference_length = self.padded_lengths
        return RowWeights.from_weights(
            pad(self.row_masks[VOLUNTEERS], volunteer_length, 0, float),
            pad(weights, reference_length, 0),
        )

    def read_probabilities(self, name: str) -> list[np.ndarray]:
        """Read a column of probabilities from both samples."""
        columns = []
        for table, row_mask, length in zip(
            self.tables, self.row_masks, self.padded_lengths, strict=True
        ):
            values = table.get_numbers(name, allow_missing=True)
            table.raise_if_invalid(
                name,
                row_mask & ~((values > 0) & (values <= 1)),
                "is {value}",
                "`reference_probability` must be above 0 and at most 1.",
            )
            columns.append(pad(np.where(row_mask, values, 1.0), length))
        return columns

    def encode_predictors(
        self, predictors: str, *, same_levels: bool = True
    ) -> ModelMatrices:
        """Without `same_levels`, the volunteers may have levels of their own."""
        table, row_mask = self.tables[VOLUNTEERS], self.row_masks[VOLUNTEERS]
        names = formulas.list_variables(predictors, table, only_required=False)
        for name in names if self.totals is None else ():
            self._check_compatible(name, same_levels)
        if self.totals is None and "(" in predictors:  # knots must suit both samples
            stacked = pd.DataFrame({name: self._stack_column(name) for name in names})
            encoder = formulas.Encoder.fit(
                predictors, Table(stacked, "both samples"), np.ones(len(stacked), bool)
            )[0]
            columns = encoder.encode(table, row_mask)
        else:
            encoder, columns = formulas.Encoder.fit(predictors, table, row_mask)
        reference_mask = self.row_masks[REFERENCE]
        if self.totals is None:
            reference_columns = encoder.encode(self.tables[REFERENCE], reference_mask)
        else:
            reference_columns = self._compute_population_means(encoder)
        length, reference_length = self.padded_lengths
        x, uncentring = formulas.build_centred_matrix(
            columns, row_mask, length, encoder.intercept
        )
        reference_x = apply_centring(
            reference_columns, reference_mask, reference_length, uncentring
        )
        return ModelMatrices((x, reference_x), uncentring, encoder)

    def _stack_column(self, name: str) -> pd.Series:
        pairs = list(zip(self.tables, self.row_masks, strict=True))
        if self.tables[VOLUNTEERS].is_numeric(name):
            columns = [table.column(name)[row_mask] for table, row_mask in pairs]
            return pd.concat(columns, ignore_index=True)
        # Concatenation discards the order of levels if the samples declare it unalike.
        levels = self.tables[VOLUNTEERS].get_labels(name, allow_missing=True).levels
        codes = [table.match(name, levels)[row_mask] for table, row_mask in pairs]
        return pd.Series(pd.Categorical.from_codes(np.concatenate(codes), levels))

    def _check_compatible(self, name: str, same_levels: bool) -> None:
        pairs = list(zip(self.tables, self.row_masks, strict=True))
        is_numeric = [table.is_numeric(name) for table in self.tables]
        if is_numeric[VOLUNTEERS] != is_numeric[REFERENCE]:
            raise DataError(
                f"Column {name!r} holds numbers in {_NAMES[is_numeric.index(True)]} "
                f"and text in {_NAMES[is_numeric.index(False)]}. "
                "Give it one type in both."
            )
        if is_numeric[VOLUNTEERS]:
            ranges = []
            for table, row_mask in pairs:
                values = table.get_numbers(name, allow_missing=True)
                values = values if row_mask.all() else values[row_mask]
                ranges += [np.fmin.reduce(values), np.fmax.reduce(values)]
            if same_levels and (ranges[0] > ranges[3] or ranges[2] > ranges[1]):
                raise DataError(
                    "The samples do not overlap in {!r}: it ranges from {:g} to {:g} "
                    "in the volunteers, and from {:g} to {:g} in the reference. Check "
                    "that both use the same unit.".format(name, *ranges)
                )
            return
        observed = []
        for table, row_mask in pairs:
            codes, levels = table.get_labels(name, allow_missing=True)
            is_observed = (
                np.bincount(codes[row_mask] + 1, None, len(levels) + 1)[1:] > 0
            )
            observed.append(set(map(format_level, levels[is_observed])))
        for sample in (VOLUNTEERS, REFERENCE) if same_levels else (REFERENCE,):
            if unmatched := observed[sample] - observed[1 - sample]:
                raise DataError(
                    f"Column {name!r} has {format_values(sorted(unmatched))} "
                    f"in {_NAMES[sample]}, but not in {_NAMES[1 - sample]}. "
                    "Merge such levels with others."
                )

    def _compute_population_means(self, encoder: formulas.Encoder) -> list[np.ndarray]:
        assert self.totals is not None
        size = self.reference.weighting.weights[0]
        by_column: dict[str, Any] = {"Intercept": size}
        for key, margin in self.totals.items():
            levels = encoder.levels.get(key)
            if levels is None or not isinstance(margin, Mapping | pd.Series):
                by_column[key] = margin
                continue
            totals = matched(key, levels, margin)
            if abs(totals.sum() - 1) > 1e-9 and abs(totals.sum() / size - 1) > 1e-9:
                raise DataError(
                    f"The totals for {key!r} add up to {totals.sum():.12g}, but the "
                    f"population's size is {size:.12g}."
                )
            for level, total in zip(levels, totals * size / totals.sum(), strict=True):
                by_column[f"{key}[T.{level}]"] = by_column[f"{key}[{level}]"] = total
        if absent := [name for name in encoder.names if name not in by_column]:
            raise DataError(f"`reference` has no total for {format_values(absent)}.")
        return [
            np.array([check_total(name, by_column[name]) / size])
            for name in encoder.names
        ]


def select_samples(
    volunteers: Frame,
    reference: Any,
    population_size: float | None,
    shared_terms: list[str],
    missing: str,
    outcome: str | None = None,
) -> SamplePair:
    """Select the rows that have every variable of `shared_terms`, and `outcome`."""
    totals = None
    if isinstance(reference, Mapping | pd.Series):
        totals = dict(reference)
        size = {"size": [_get_population_size(totals, population_size)]}
        reference = Design(size, weights="size", fraction=1, df="effective")
    elif hasattr(reference, "to_design"):
        reference = reference.to_design()
    elif not isinstance(reference, Design):
        raise SurveyError(
            "`reference` must be a Design, or a dict of population totals, not "
            f"{type(reference).__name__}."
        )
    if reference.reference is not None:
        raise SurveyError(
            "`reference` must be a probability sample, not weighted volunteers."
        )
    design = Design(
        Table(volunteers).named(_NAMES[VOLUNTEERS]),
        df="design" if reference.df_option == "design" else "effective",
    )
    selections = Selection(design, missing), Selection(reference, missing)
    tables = design.table, reference.table.named(_NAMES[REFERENCE])
    for sample in (VOLUNTEERS,) if totals else (VOLUNTEERS, REFERENCE):
        table = tables[sample]
        for terms in shared_terms:
            selections[sample].require(table, formulas.list_variables(terms, table))
    if outcome is not None:
        variables = formulas.list_variables(outcome, design.table)
        selections[VOLUNTEERS].require(design.table, variables)
    notes = [
        f"{name.capitalize()}: {note}"
        for name, selection in zip(_NAMES, selections, strict=True)
        for note in selection.notes
    ]
    row_masks = selections[VOLUNTEERS].inside, selections[REFERENCE].inside
    return SamplePair(design, reference, row_masks, totals, notes)


def _get_population_size(totals: Mapping[str, Any], size: float | None) -> float:
    if size is not None:
        return positive("population_size", size)
    if "Intercept" in totals:
        return positive("The total for 'Intercept'", totals["Intercept"])
    for key, margin in totals.items():
        if isinstance(margin, Mapping | pd.Series):
            size = sum(check_total(key, total) for _, total in margin.items())
            if size > 1 + 1e-9:
                return size
    raise SurveyError(
        "The totals in `reference` do not give the population's size. "
        "Pass `population_size`."
    )
