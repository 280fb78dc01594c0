"""Area labels, complete rows and model matrices, which every encoder needs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsurvey.core.errors import DataError, format_values
from jaxsurvey.designs.selection import select_complete_rows
from jaxsurvey.tables import formulas
from jaxsurvey.tables.frames import Table, format_level


def find_complete_rows(
    table: Table, row_mask: np.ndarray, parts: Iterable[str], missing: str
) -> tuple[np.ndarray, list[str]]:
    """Mask the rows that have every value that the formula `parts` need.

    The second result has a note for each column that lost rows.
    """
    names = [name for part in parts for name in formulas.list_variables(part, table)]
    return select_complete_rows(table, names, missing, row_mask)


@dataclass(frozen=True)
class AreaIndex:
    """The areas to predict, and a table with one row for each."""

    table: Table
    labels: pd.Index

    @classmethod
    def from_table(cls, table: Table, column: str | None) -> AreaIndex:
        """Label the areas by `column`, or else by the frame's index."""
        labels = table.index
        if column is not None and (column in table.columns or labels.name != column):
            table.raise_if_invalid(
                column, table.get_missing_mask(column), "has no value"
            )
            labels = pd.Index(table.column(column), name=column)
        areas = cls(table, labels)
        areas.raise_if_invalid(labels.duplicated(), f"is listed twice in {table.name}")
        return areas

    def raise_if_invalid(
        self, invalid_mask: np.ndarray, problem: str, remedy: str = ""
    ) -> None:
        """Raise a `DataError` that names the first area in `invalid_mask`."""
        if count := invalid_mask.sum():
            others = f", and likewise {count - 1:,} more" if count > 1 else ""
            label = format_level(self.labels[invalid_mask.argmax()])
            raise DataError(f"Area {label} {problem}{others}. {remedy}".strip())

    def match_labels(self, labels: Iterable[object]) -> np.ndarray:
        """Return the index of each label, matching by name."""
        known = pd.Index([format_level(label) for label in self.labels])
        self.raise_if_invalid(
            known.duplicated(), f"is listed twice in {self.table.name}"
        )
        names = pd.Index([format_level(label) for label in labels])
        indices = known.get_indexer(names)
        if len(absent := names[indices < 0]):
            remedy = "Add them there, or remove their rows from the sample."
            if absent[0].lstrip("0") in {name.lstrip("0") for name in known}:
                remedy = "One table has lost its leading zeros: read the codes as text."
            raise DataError(
                f"The sampled areas {format_values(absent)} are not in "
                f"{self.table.name}. {remedy}"
            )
        return indices

    def match_rows(self, table: Table, column: str, row_mask: np.ndarray) -> np.ndarray:
        """Return the area index of each row of `table` in `row_mask`."""
        codes, labels = table.get_labels(column, allow_missing=True)
        table.raise_if_invalid(column, (codes < 0) & row_mask, "has no value")
        codes = codes if row_mask.all() else codes[row_mask]
        is_used = np.bincount(codes, minlength=len(labels)) > 0
        indices = np.zeros(len(labels), int)
        indices[is_used] = self.match_labels(labels[is_used])
        return indices[codes]


class Labels(NamedTuple):
    """What a result needs besides the computed arrays."""

    title: str
    encoder: formulas.Encoder
    uncentering_matrix: np.ndarray
    component_names: list[str]
    areas: AreaIndex
    area_columns: dict[str, Any]  # those of `.areas` that are known before the fit
    notes: Sequence[str] = ()
    outcome: tuple[str, pd.Index | None] = ("", None)  # a binary one's name and levels


def describe_status(sample_counts: np.ndarray) -> np.ndarray:
    """The `status` column of areas with these numbers of sampled rows."""
    return np.where(sample_counts > 0, "sampled", "unsampled")


def compute_residuals(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ordinary least squares coefficients and residuals."""
    norms = np.linalg.norm(x, axis=0) + 1e-300
    beta = np.linalg.lstsq(x / norms, y)[0] / norms
    return beta, y - x @ beta
