"""A partition of a design's rows into domains."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsurvey.core.padding import compute_padded_length, pad
from jaxsurvey.core.tracing import (
    always_holds,
    get_namespace,
    is_traced,
    sum_by,
)
from jaxsurvey.designs.design import Design
from jaxsurvey.designs.linearisation import Partition
from jaxsurvey.designs.stages import Split, count_by


class DomainCounts(NamedTuple):
    """For each domain: its rows, its units less strata, and whether it has one unit."""

    row_count: np.ndarray
    df: np.ndarray
    is_single_unit: np.ndarray


class Domains:
    """Each row's index in `levels`, as `codes`; without them, one domain.

    Traced code takes the `padded` codes, and makes tables with `slots` columns, of
    which the first `count` are domains.
    """

    def __init__(
        self,
        design: Design,
        codes: np.ndarray | None = None,
        levels: pd.Index | None = None,
    ) -> None:
        self.design, self.codes, self.levels = design, codes, levels
        self.count = 1 if levels is None else len(levels)

    @cached_property
    def padded(self) -> np.ndarray | None:
        if self.codes is None:
            return None
        return pad(self.codes, self.design.weighting.rows, 0)

    @property
    def slots(self) -> int:
        if self.codes is None or is_traced(self.codes, self.design.weighting.weights):
            return self.count
        return compute_padded_length(self.count)

    @cached_property
    def splits(self) -> list[Split]:
        return [stage.split(self.codes, self.count) for stage in self.design.stages]

    def build_partition(self) -> Partition:
        """Split the design's sources of variance by domain, with padding."""
        rows = self.design.weighting.rows
        codes = np.zeros(rows, np.int32) if self.codes is None else self.padded
        sources = tuple(split.source(rows) for split in self.splits)
        return Partition(codes, sources, self.slots)

    def flat(self, table: Any) -> np.ndarray:
        """Reorder a table with axes (variable, slot) as (domain, variable), flat."""
        return get_namespace(table).asarray(table)[:, : self.count].T.flatten()

    def unflatten(self, rows: Any) -> Any:
        """Turn each row of a matrix into a table (variable, slot), undoing `flat`."""
        tables = rows.reshape(len(rows), self.count, -1).transpose(0, 2, 1)
        return pad(tables, self.slots, 0)

    def sum_rows(self, values: np.ndarray) -> np.ndarray:
        """Add up unpadded row values in each domain."""
        return sum_by(values, self.codes, self.count)

    def count_units(self, row_mask: np.ndarray) -> DomainCounts:
        """Count the rows, units and strata that hold a row of `row_mask`, by domain."""
        design = self.design
        if self.codes is not None and always_holds(row_mask):
            row_count = count_by(None, self.codes, self.count)
        elif self.codes is None and not is_traced(row_mask):
            row_count = np.array([np.count_nonzero(row_mask)])
        else:
            row_count = self.sum_rows(row_mask)
        counts: Any = sum(split.census(row_mask, self.count) for split in self.splits)
        units, strata, varying = counts
        df = get_namespace(counts).minimum(units - strata, design.reference_df)
        if design.fixed_df is not None:
            df = np.full(self.count, design.fixed_df)
        return DomainCounts(row_count, df, (units == 1) & (varying > 0))
