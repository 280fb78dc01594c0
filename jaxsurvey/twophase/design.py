"""A two-phase sample, read from a table and checked."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd

from jaxsurvey.core.errors import DataError, SurveyError, format_values
from jaxsurvey.designs import design as survey
from jaxsurvey.designs.controls import check_total
from jaxsurvey.tables.estimate import Tabular
from jaxsurvey.tables.frames import (
    Frame,
    Table,
    cross_columns,
    format_key,
    format_level,
)
from jaxsurvey.twophase import conversion

MAX_CELLS, MAX_CLASSES = 400, 50


def convert_numbers(parameter: str, values: Any) -> np.ndarray:
    try:
        return np.ravel(np.asarray(values, float))
    except TypeError, ValueError:
        raise SurveyError(f"`{parameter}` must be numbers, not {values!r}.") from None


def convert_cuts(cuts: Any) -> np.ndarray:
    values = convert_numbers("cuts", cuts)
    if not np.isfinite(values).all() or (np.diff(values) <= 0).any():
        raise SurveyError(f"`cuts` must be finite and increase, not {values.tolist()}.")
    return values


def format_classes(cuts: np.ndarray) -> pd.Index:
    edges = [format_level(edge) for edge in (-np.inf, *cuts, np.inf)]
    return pd.Index([f"({edges[k]}, {edges[k + 1]}]" for k in range(len(cuts) + 1)])


def build_cell_index(strata: pd.Index | None, classes: pd.Index) -> pd.Index:
    if strata is None:
        return classes
    outer = strata.repeat(len(classes))
    levels = [outer.get_level_values(i) for i in range(outer.nlevels)]
    return pd.MultiIndex.from_arrays(
        [*levels, classes.take(np.tile(range(len(classes)), len(strata)))]
    )


class Design(Tabular):
    """A cohort, and a sample of it that was drawn at random within cells.

    A cell is a stratum, crossed with a class of the outcome if the whole cohort has
    that. `js.twophase.fit` takes this design, and so do `js.mean`, `js.total`, `js.glm`
    and the other estimators.

    Parameters
    ----------
    data
        The cohort, or with `counts` the sample alone.
    outcome
        The column by which the sample was drawn. If it is None, or no unselected row
        has it, the cells are the strata alone (double sampling).
    selected
        A column, an expression or values that mark the sample.
    strata
        Columns that are known for the whole cohort.
    cuts
        The upper limits of a numeric outcome's classes, which `counts` numbers from
        zero. Without them, each value is a class.
    counts
        Instead of `selected`: the cohort's size in each cell, keyed by (stratum,
        class), by class or by stratum, or a table of strata by classes.
    probability
        A column of known selection probabilities, constant within each cell.

    Raises
    ------
    DataError
        If a column is invalid, or `counts` disagrees with the sample.

    Examples
    --------
    >>> import jaxsurvey as js
    >>> two = Design(js.examples.cohort(), selected="measured", strata="screen")
    >>> int(two.to_frame()["cohort"].sum())
    5000
    """

    title = "Two-phase design"

    def __init__(
        self,
        data: Frame,
        *,
        outcome: str | None = None,
        selected: Any = None,
        strata: str | Sequence[str] | None = None,
        cuts: Sequence[float] | None = None,
        counts: Mapping[Any, float] | pd.Series | pd.DataFrame | None = None,
        probability: str | None = None,
    ) -> None:
        if (selected is None) == (counts is None):
            raise SurveyError("Give either `selected` or `counts`.")
        self.table = table = Table(data)
        self.strata, self.is_cohort = survey.as_list(strata), counts is None
        self.options: dict[str, Any] = {
            "outcome": outcome,
            "selected": selected,
            "cuts": cuts,
            "probability": probability,
        }
        all_rows = np.ones(len(table), bool)
        self.selected = all_rows if selected is None else self._read_selected(selected)
        self.stratum, stratum_levels = np.zeros(len(table), np.int32), None
        if self.strata:
            self.stratum, stratum_levels = cross_columns(
                table, tuple(self.strata), all_rows
            )
        self.cuts = None if cuts is None else convert_cuts(cuts)
        self.outcome = self._find_sampled_outcome(outcome)
        if self.outcome is None:
            self.has_outcome, self.outcome_class = all_rows, 0 * self.stratum
            self.cuts, self.classes = np.zeros(0), pd.Index(["all"], name="class")
            self.cells = self.classes if stratum_levels is None else stratum_levels
        else:
            self.has_outcome = ~table.get_missing_mask(self.outcome)
            self.outcome_class, self.classes = self._classify_rows(self.outcome)
            self.cells = build_cell_index(stratum_levels, self.classes.rename(outcome))
        if len(self.cells) > MAX_CELLS:
            raise SurveyError(
                f"A design can have {MAX_CELLS} cells, not {len(self.cells):,}. "
                "Merge strata or classes."
            )
        self.cell = self.stratum * len(self.classes) + self.outcome_class
        self.measured, self.sizes = (
            np.bincount(self.cell, row_mask & self.has_outcome, len(self.cells))
            for row_mask in (self.selected, all_rows)
        )
        if counts is not None:
            self.sizes = self._match_counts(counts)
        if (is_empty := self.sizes.reshape(-1, len(self.classes)).sum(0) == 0).any():
            raise DataError(
                f"`cuts` leave the class {self.classes[is_empty.argmax()]} of "
                f"{outcome!r} empty."
            )
        self.probability = (
            None if probability is None else self._read_probability(probability)
        )

    def _read_selected(self, selected: Any) -> np.ndarray:
        table, name = self.table.resolve(selected, "selected")
        flags = table.get_numbers(name)
        table.raise_if_invalid(
            name, (flags != 0) & (flags != 1), "is {value}", "It must be 0 or 1."
        )
        if not flags.any():
            raise DataError(f"Column {name!r} selects no rows.")
        return flags == 1

    def _find_sampled_outcome(self, outcome: str | None) -> str | None:
        """Return `outcome` if the selection can have depended on it."""
        has_cuts = self.cuts is not None and len(self.cuts) > 0
        if outcome is None:
            if has_cuts:
                raise SurveyError("`cuts` need the `outcome` that they divide.")
            return None
        is_missing = self.table.get_missing_mask(outcome)
        if is_missing[self.selected].all():
            raise DataError(f"No selected row has a value of {outcome!r}.")
        if self.selected.all() or not is_missing[~self.selected].all():
            return outcome
        if has_cuts:
            raise DataError(
                f"No unselected row has a value of {outcome!r}, so the sizes of its "
                "classes are unknown. Pass the selected rows with `counts`, or omit "
                "`cuts` if the selection did not depend on the outcome."
            )
        self.notes = [
            f"Only selected rows have {outcome!r}, so the selection is taken to depend "
            "on the strata alone."
        ]
        return None

    def _classify_rows(self, outcome: str) -> tuple[np.ndarray, pd.Index]:
        if self.cuts is not None and not len(self.cuts):
            return 0 * self.stratum, format_classes(self.cuts)
        if self.cuts is not None:
            y = self.table.get_numbers(outcome, allow_missing=True)
            classes = np.searchsorted(self.cuts, y) * self.has_outcome
            return classes, format_classes(self.cuts)
        codes, levels = cross_columns(self.table, outcome, self.has_outcome)
        if len(levels) > MAX_CLASSES:
            raise DataError(
                f"Column {outcome!r} has {len(levels):,} values. Give the `cuts` that "
                "the sample was drawn by, or an empty list if it ignored the outcome."
            )
        return codes, levels

    def _match_counts(self, counts: Any) -> np.ndarray:
        counts = counts.stack() if isinstance(counts, pd.DataFrame) else counts
        if not isinstance(counts, Mapping | pd.Series):
            raise SurveyError("`counts` must map each cell to its size in the cohort.")
        by_name = {
            format_key(key): check_total(format_key(key), count)
            for key, count in counts.items()
        }
        names = list(map(format_key, self.cells))
        if self.outcome and self.cuts is not None and by_name.keys().isdisjoint(names):
            names = [
                name.removesuffix(label) + str(index)
                for name, (index, label) in zip(names, cycle(enumerate(self.classes)))
            ]
        if unknown := [key for key in by_name if key not in names and by_name[key]]:
            raise DataError(
                f"`counts` has the cells {format_values(unknown)}, whose stratum or "
                f"class the sample lacks. Its cells are {format_values(names)}."
            )
        sizes = np.array([by_name.get(name, 0.0) for name in names])
        self.raise_if_invalid(
            sizes < self.measured, "has more sampled rows than `counts` gives it"
        )
        return sizes

    def _read_probability(self, name: str) -> np.ndarray:
        values = self.table.get_numbers(name, allow_missing=True)
        invalid_mask = (self.selected & ~(values > 0)) | (values < 0) | (values > 1)
        self.table.raise_if_invalid(
            name, invalid_mask, "is {value}", "It must be a selection probability."
        )
        row_mask = ~np.isnan(values) & self.has_outcome
        cell, values = self.cell[row_mask], values[row_mask]
        by_cell = np.zeros(len(self.cells))
        by_cell[cell] = values
        differs = np.bincount(cell, np.abs(values - by_cell[cell]) > 1e-9, len(by_cell))
        self.raise_if_invalid(differs > 0, f"has more than one value of {name!r}")
        return by_cell

    def raise_if_invalid(self, invalid_mask: np.ndarray, message: str) -> None:
        """Raise a `DataError` that names the first cell in `invalid_mask`."""
        if invalid_mask.any():
            label = self.cells[invalid_mask.argmax()]
            levels = label if isinstance(label, tuple) else [label]
            pairs = zip(self.cells.names, levels, strict=True)
            cell = ", ".join(f"{name} = {format_level(level)}" for name, level in pairs)
            raise DataError(f"The cell {cell} {message}.")

    def check_weights(self, measured: np.ndarray) -> None:
        """Check that each cell has `measured` rows to represent it."""
        self.raise_if_invalid(
            (measured == 0) & (self.sizes > 0),
            "has nobody selected, so it has no weight. Merge it with another"
            + ', or use "profile" or "conditional"' * (self.outcome is not None),
        )
        stratum_sizes = self.sizes.reshape(-1, len(self.classes)).sum(1)
        self.raise_if_invalid(
            (stratum_sizes == 0).repeat(len(self.classes)),
            "lies in a stratum where no row has an outcome. Merge it with another",
        )

    def to_design(self) -> survey.Design:
        """Convert to an ordinary design, whose variance includes both phases.

        Returns
        -------
        jaxsurvey.Design
            The selected rows, weighted by their cell's size over its sample. It has
            `subset`, `assign`, `calibrate` and `with_replicates`.

        Raises
        ------
        DataError
            If a cell has no selected row.
        """
        self.check_weights(self.measured)
        if self.is_cohort and not self.has_outcome.all():
            return conversion.build_three_phase_design(
                self.table, self.stratum, self.has_outcome, self.cell, self.selected
            )
        return conversion.build_two_phase_design(
            self.table, self.cell, self.selected & self.has_outcome, self.sizes
        )

    def subset(self, condition: Any) -> survey.Design:
        """Restrict estimates to a domain; short for `to_design().subset(condition)`."""
        return self.to_design().subset(condition)

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"cohort": self.sizes, "measured": self.measured.astype(int)}, self.cells
        )
