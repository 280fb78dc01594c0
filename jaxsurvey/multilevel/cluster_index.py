"""The rows of a table that a model uses, and the cluster of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from jaxsurvey.core.errors import DataError
from jaxsurvey.designs.selection import select_complete_rows
from jaxsurvey.tables.frames import Table, cross_columns, format_key


@dataclass(frozen=True)
class ClusterIndex:
    """`codes` numbers each row's cluster among `labels`; it is 0 outside `row_mask`."""

    table: Table
    row_mask: np.ndarray
    codes: np.ndarray
    labels: pd.Index
    notes: Sequence[str]

    @classmethod
    def from_columns(
        cls,
        table: Table,
        cluster: Sequence[str],
        required: Sequence[str],
        missing: str,
        row_mask: np.ndarray | None = None,
    ) -> ClusterIndex:
        """Index the rows of `row_mask` that have a value in each `required` column."""
        if not cluster:
            raise DataError("`cluster` must name at least one column.")
        for name in cluster:
            is_missing = table.get_missing_mask(name) & (
                True if row_mask is None else row_mask
            )
            table.raise_if_invalid(
                name, is_missing, "has no value", "Every row needs its cluster."
            )
        row_mask, notes = select_complete_rows(table, required, missing, row_mask)
        codes, labels = cross_columns(table, tuple(cluster), row_mask)
        if len(labels) < 2:
            raise DataError(f"Column {cluster[-1]!r} has only one cluster.")
        return cls(table, row_mask, codes, labels, notes)

    @classmethod
    def from_rows(
        cls, table: Table, required: Sequence[str], missing: str
    ) -> ClusterIndex:
        """Make each complete row a cluster of its own."""
        row_mask, notes = select_complete_rows(table, required, missing)
        labels = pd.Index([f"in row {row + 1}" for row in np.flatnonzero(row_mask)])
        return cls(table, row_mask, row_mask * (row_mask.cumsum() - 1), labels, notes)

    @cached_property
    def representative_rows(self) -> np.ndarray:
        """One row of each cluster."""
        rows, result = np.flatnonzero(self.row_mask), np.empty(len(self.labels), int)
        result[self.codes[rows]] = rows
        return result

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.codes[self.row_mask])

    def raise_if_invalid(self, invalid_mask: np.ndarray, description: str) -> None:
        if count := int(invalid_mask.sum()):
            label = format_key(self.labels[invalid_mask.argmax()])
            others = f" So do {count - 1:,} more." * (count > 1)
            raise DataError(f"Cluster {label} {description}{others}")

    def detect_variation(self, values: np.ndarray, rtol: float = 0.0) -> np.ndarray:
        """Mark the clusters whose rows differ in `values`, which may be padded."""
        values = values[: len(self.codes)]
        differences = np.abs(values - values[self.representative_rows][self.codes])
        is_different = (differences > rtol * np.abs(values)) & self.row_mask
        return np.bincount(self.codes, is_different) > 0

    def collapse_rows(
        self, name: str, values: np.ndarray, rtol: float = 0.0
    ) -> np.ndarray:
        """Reduce the `values` of column `name` to the one that each cluster has."""
        self.raise_if_invalid(
            self.detect_variation(values, rtol), f"has more than one value of {name!r}."
        )
        return values[self.representative_rows]

    def read_row_values(self, name: str) -> np.ndarray:
        """Read a positive number for each row; zero outside `row_mask`."""
        table, row_mask = self.table, self.row_mask
        values = table.get_numbers(name, allow_missing=True)
        table.raise_if_invalid(name, row_mask & np.isnan(values), "has no value")
        table.raise_if_invalid(
            name, row_mask & (values <= 0), "is {value}", "It must be positive."
        )
        return np.where(row_mask, values, 0.0)

    def read_cluster_values(self, name: str) -> np.ndarray:
        """Read a positive number for each cluster, allowing for rounding in a file."""
        return self.collapse_rows(name, self.read_row_values(name), 1e-9)
