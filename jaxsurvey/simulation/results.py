"""The results of a study, in memory or in an output directory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxsurvey.core.errors import SurveyError, check_choice, check_count
from jaxsurvey.core.status import Status
from jaxsurvey.simulation.reporting.text_tables import (
    TextTable,
    build_ranking_table,
    build_summary_table,
)
from jaxsurvey.simulation.storage.checksums import (
    build_damage_error,
    decode_table,
    encode_table,
)
from jaxsurvey.simulation.storage.manifest import Manifest, read_manifest
from jaxsurvey.simulation.storage.output_directory import (
    SUMMARY_CSV,
    SUMMARY_PARQUET,
    get_partition_path,
    list_partitions,
)
from jaxsurvey.simulation.storage.partitions import Partition, decode_partition
from jaxsurvey.simulation.summary import COLUMNS, FAILURE_COLUMNS, STATUS
from jaxsurvey.tables.output import write_csv, write_durably

_NOT_ESTIMATED = FAILURE_COLUMNS[Status.NOT_ESTIMATED]


@dataclass(frozen=True, repr=False)
class Results:
    """What `run` and `load` return.

    Attributes
    ----------
    manifest
        The description of the run, as in `manifest.json`.
    measures
        All figures, with a row for each `scenario_id` and estimator.
    folder
        The output directory, or None if nothing was saved.
    contents
        The stored replicates, if there is no output directory.
    sections
        The study's own sections of the report, once they have been built.
    """

    manifest: Manifest
    measures: pd.DataFrame
    folder: Path | None = None
    contents: Mapping[Partition, pa.Buffer] = field(default_factory=dict)
    sections: Sequence[Any] = ()

    def _add_labels(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Replace `scenario_id` by the scenario's own columns."""
        scenarios, rows = self.manifest["scenarios"], rows.reset_index(drop=True)
        labels = pd.DataFrame(scenarios, index=range(len(scenarios)))
        labels = labels.take(rows["scenario_id"].to_numpy()).reset_index(drop=True)
        return pd.concat([labels, rows.drop(columns="scenario_id")], axis=1)

    @property
    def _group_of_scenario(self) -> np.ndarray:
        sizes = self.manifest["group_sizes"]
        return np.arange(len(sizes)).repeat(sizes)

    @property
    def _is_estimated(self) -> np.ndarray:
        """Whether each row's estimator ever returns a value for its target.

        The reports of the built-in studies expect every row.
        """
        rows = self.measures
        if _NOT_ESTIMATED not in rows or self.manifest["kind"] != "custom":
            return np.ones(len(rows), bool)
        is_absent = (rows[_NOT_ESTIMATED] > 0) & (rows["failed"] == rows["replicates"])
        return ~is_absent.to_numpy()

    @property
    def estimated_measures(self) -> pd.DataFrame:
        """The rows of `measures`, without targets that an estimator never returns."""
        rows = self.measures[self._is_estimated]
        causes = [name for name in FAILURE_COLUMNS.values() if name in rows]
        return rows.drop(columns=[name for name in causes if not rows[name].any()])

    def summary(self) -> pd.DataFrame:
        """Return a row for each scenario, target and estimator, as in `summary.csv`."""
        rows = self.estimated_measures
        return self._add_labels(rows[[name for name in rows if name in COLUMNS]])

    def details(self) -> pd.DataFrame:
        """Return the mean and standard deviation of the study's other stored values."""
        rows = self.estimated_measures
        extra = [name for name in rows if name not in COLUMNS]
        return self._add_labels(rows[["scenario_id", "estimator", *extra]])

    def replicates(
        self, *, scenario: int | None = None, first: int | None = None
    ) -> pd.DataFrame:
        """Read the stored replicates into memory.

        Parameters
        ----------
        scenario
            Read only this `scenario_id`, an index into `manifest["scenarios"]`.
        first
            Read only this many replicates.

        Returns
        -------
        pandas.DataFrame
            A row for each scenario, target, estimator and replicate.

        Raises
        ------
        SurveyError
            If the run had `store=False`, or a partition is missing or damaged.
        """
        if not self.manifest["stored"]:
            raise SurveyError("This run kept only summaries: it had store=False.")
        groups, count = self._group_of_scenario, self.manifest["replicates"]
        if first is not None:
            count = min(check_count("first", first), count)
        if scenario is not None:
            maximum = len(groups) - 1
            scenario = check_count("scenario", scenario, minimum=0, maximum=maximum)
            groups = groups[[scenario]]
        directory, tables = self.folder, []
        stored = list_partitions(directory, count) if directory else self.contents
        for each in sorted(stored):
            if each.start < count and groups[0] <= each.group <= groups[-1]:
                source = (
                    get_partition_path(directory, each)
                    if directory
                    else self.contents[each]
                )
                table = decode_partition(source, each)[0]
                mask = table["replicate"].to_numpy() < count
                if scenario is not None:
                    mask &= table["scenario_id"].to_numpy() == scenario
                tables.append(table if mask.all() else table.filter(mask))
        estimator_count = len(self.manifest["estimators"])
        expected_count = len(groups) * estimator_count * count
        if (row_count := sum(map(len, tables))) != expected_count:
            raise SurveyError(
                f"{directory} holds {row_count:,} of its {expected_count:,} rows of "
                "replicates. Run the study again to repair it."
            )
        rows = pa.concat_tables(tables, promote_options="default").to_pandas()
        cells = rows["scenario_id"].to_numpy(int) * estimator_count
        cells = cells + rows["estimator"].cat.codes.to_numpy()
        order = np.argsort(cells, kind="stable")
        rows = rows.take(order[self._is_estimated[cells[order]]])
        return self._add_labels(self._add_failures(rows))

    def _add_failures(self, rows: pd.DataFrame) -> pd.DataFrame:
        failed = rows["estimate"].isna().to_numpy()
        codes = rows.pop(STATUS).fillna(0).to_numpy(int) if STATUS in rows else 0
        codes = np.where(failed, np.maximum(codes, Status.NOT_FINITE), -1)
        names = self.manifest.get(
            "status_names", [each.name.lower() for each in Status]
        )
        causes = pd.Categorical.from_codes(codes, names).remove_unused_categories()
        return rows.assign(failed=failed, failure_cause=causes)

    @np.errstate(all="ignore")
    def ranking(self) -> pd.DataFrame:
        """Return the estimators, from the least geometric mean of relative RMSE.

        Its Monte Carlo error is exact for independent scenarios, and an upper bound
        for those that share draws. One that failed in a whole scenario comes last.
        """
        rows = self.estimated_measures
        rows = rows.assign(
            log=np.log(rows["relative_rmse"]),
            error=rows["relative_rmse_mcse"] / rows["relative_rmse"],
            group=self._group_of_scenario[rows["scenario_id"]],
        )
        each = rows.groupby("estimator", sort=False)
        in_groups = rows.groupby(["estimator", "group"])["error"].sum(min_count=1)
        variance = (in_groups**2).groupby("estimator").sum(min_count=1)
        mean, row_counts = np.exp(each["log"].mean()), each["log"].count()
        table = pd.DataFrame(
            {
                "relative_rmse": mean,
                "relative_rmse_mcse": mean * np.sqrt(variance) / row_counts,
                "worst_relative_rmse": each["relative_rmse"].max(),
                "coverage": each["coverage"].mean(),
                "worst_coverage": each["coverage"].min(),
                "failed": each["failed"].sum(),
            },
            index=mean.index,
        )
        return table.iloc[np.lexsort((mean, -row_counts))]

    def table(self, name: str = "summary") -> TextTable:
        """Format "summary" or "ranking" for `.text()`, `.markdown()` or `.latex()`."""
        check_choice("table", name, ("summary", "ranking"))
        if name == "summary":
            return build_summary_table(self.summary())
        baseline, scenarios = self.manifest["baseline"], self.manifest["scenarios"]
        return build_ranking_table(self.ranking(), baseline, scenarios)

    def __repr__(self) -> str:
        return f"{self.manifest['title']}\n{self.table('ranking').text()}"

    def _repr_html_(self) -> str:
        return self.ranking().round(3).to_html()


def write_summary(results: Results, directory: Path) -> None:
    write_csv(results.summary(), directory / SUMMARY_CSV)
    table = pa.Table.from_pandas(results.measures, preserve_index=False, nthreads=1)
    write_durably(encode_table(table, {}).to_pybytes(), directory / SUMMARY_PARQUET)


def load(folder: str | Path) -> Results:
    """Open the results of a finished run. Its replicates are read only on request.

    Parameters
    ----------
    folder
        The directory that was passed to `run` as `out`.

    Returns
    -------
    Results
        The same results that `run` returned.

    Raises
    ------
    SurveyError
        If the run did not finish, a file is damaged, or the format is a newer one.
    """
    directory = Path(folder)
    manifest, path = read_manifest(directory), directory / SUMMARY_PARQUET
    if not manifest["complete"]:
        raise SurveyError(
            f"The run in {directory} did not finish. The same command resumes it."
        )
    measures = decode_table(path)[0].to_pandas()
    if len(measures) != len(manifest["scenarios"]) * len(manifest["estimators"]):
        raise build_damage_error(path, "its rows are not those of the manifest")
    return Results(manifest, measures, directory)
