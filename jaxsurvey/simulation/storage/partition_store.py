"""Keep a run's finished partitions, on disk or in memory, and merge their summaries."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxsurvey.core.errors import SurveyError
from jaxsurvey.simulation.storage.output_directory import (
    get_partition_path,
    list_partitions,
    write_partition,
)
from jaxsurvey.simulation.storage.partitions import (
    Partition,
    decode_partition,
    find_gaps,
)
from jaxsurvey.simulation.summary import (
    FAILURE_COLUMNS,
    Summary,
    compute_measures,
    merge_summaries,
)


class PartitionStore:
    """Summaries merge in the order of the replicates, whenever they are computed.

    Files go through the directory `staging` if it is set, and else into `contents`.
    """

    def __init__(self, group_count: int) -> None:
        self.staging: Path | None = None
        self.contents: dict[Partition, pa.Buffer] = {}
        self._totals: list[Summary | None] = [None] * group_count
        self._merged_counts = [0] * group_count
        self._pending: list[dict[int, tuple[Partition, Summary]]] = [
            {} for _ in range(group_count)
        ]

    def _add_summary(self, partition: Partition, summary: Summary) -> None:
        group, pending = partition.group, self._pending[partition.group]
        pending[partition.start] = partition, summary
        while self._merged_counts[group] in pending:
            partition, summary = pending.pop(self._merged_counts[group])
            self._totals[group] = merge_summaries(self._totals[group], summary)
            self._merged_counts[group] = partition.stop

    def recover(self, directory: Path, median_count: int) -> list[Partition]:
        """Add and return the valid partitions of `directory`. Delete the others."""
        valid = [Partition(-1, 0, 0)]
        for partition in list_partitions(directory):
            path, last = get_partition_path(directory, partition), valid[-1]
            try:
                summary = decode_partition(path, partition, median_count)[1]
            except SurveyError:
                summary = None
            # After a power cut, a partition that was replaced can reappear.
            overlaps = partition.group == last.group and partition.start < last.stop
            if summary is None or overlaps or partition.group >= len(self._totals):
                path.unlink()
            else:
                self._add_summary(partition, summary)
                valid.append(partition)
        return valid[1:]

    def record(
        self,
        replicates: Partition,
        summary: Summary,
        files: Mapping[Partition, pa.Buffer],
    ) -> None:
        """Add a range of replicates, and its files that are not yet written."""
        for partition, content in files.items():
            if self.staging is None:
                self.contents[partition] = content
            else:
                write_partition(self.staging, partition, content)
        self._add_summary(replicates, summary)

    def find_missing(self, replicate_count: int) -> list[Partition]:
        return [
            gap
            for group, pending in enumerate(self._pending)
            for gap in find_gaps(
                Partition(group, self._merged_counts[group], replicate_count),
                sorted(partition for partition, _ in pending.values()),
            )
        ]

    def compute_measures(self, estimators: Sequence[str]) -> pd.DataFrame:
        """Compute a row for each scenario and estimator."""
        groups = [
            compute_measures(total, count)
            for total, count in zip(self._totals, self._merged_counts, strict=True)
            if total is not None
        ]
        # Groups can differ in their details, such as the number of strata.
        columns = {
            name: np.concatenate(
                [each.get(name, np.nan * each["failed"]) for each in groups]
            )
            for name in dict.fromkeys(name for each in groups for name in each)
        }
        for name in FAILURE_COLUMNS.values():
            if not columns[name].any():
                del columns[name]
        scenario, estimator = np.divmod(
            np.arange(len(columns["failed"])), len(estimators)
        )
        names = np.array(estimators, object)[estimator]
        return pd.DataFrame({"scenario_id": scenario, "estimator": names, **columns})
