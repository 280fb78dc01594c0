"""Tables of formatted text, for a terminal, Markdown or LaTeX."""

from collections.abc import Mapping, Sequence
from math import isfinite
from typing import Any, NamedTuple

import pandas as pd

from jaxsurvey.simulation.summary import FAILURE_COLUMNS
from jaxsurvey.simulation.targets import TARGET_COLUMN
from jaxsurvey.tables.export import Cell, FormattedTable, escape_latex, render_markdown

_MAX_UNFOLDED_ROWS = 40


class TextTable(NamedTuple):
    """Formatted cells, whose first `labels` columns hold names.

    The report hides a `folded` table until the reader opens it.
    """

    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1
    folded: bool = False

    def _get_alignments(self, left: str, right: str) -> str:
        return (left * self.labels).ljust(len(self.header), right)

    def text(self) -> str:
        """Return plain text, with aligned columns."""
        rows = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        alignments = self._get_alignments("<", ">")
        styles = [f"{a}{w}" for a, w in zip(alignments, widths, strict=True)]
        lines = ("  ".join(map(format, row, styles, strict=True)) for row in rows)
        return "\n".join([self.caption, *lines])

    def markdown(self) -> str:
        """Return a Markdown pipe table."""
        rows = [[Cell(text) for text in row] for row in self.rows]
        table = FormattedTable(self.caption, self.header, rows, self.labels)
        return render_markdown(table).rstrip()

    def latex(self) -> str:
        """Return a LaTeX table, which needs the packages booktabs and longtable."""
        # pandas escapes too few characters, and no caption.
        frame = pd.DataFrame(self.rows, columns=range(len(self.header))).map(
            escape_latex
        )
        frame.columns = list(map(escape_latex, self.header))
        return frame.to_latex(
            index=False,
            column_format=self._get_alignments("l", "r"),
            caption=escape_latex(self.caption) or None,
            longtable=True,
        ).rstrip()


def figure(value: float, style: str = ".3f", mcse: float | None = None) -> str:
    """Format a number, with its Monte Carlo error in brackets."""
    if not isfinite(value):
        return "–"
    if mcse is None or not isfinite(mcse):
        return format(value, style)
    return f"{value:{style}} ({mcse:{'.2g' if style.endswith('g') else style}})"


def build_pivot_table(
    summary: pd.DataFrame,
    labels: list[str],
    across: str,
    measure: str,
    style: str = ".3f",
) -> TextTable:
    """Tabulate one measure, with a column for each value of `across`."""
    columns, rows = list(summary[across].unique()), []
    for _, group in summary.groupby(labels, sort=False):
        cells = [
            figure(row[measure], style, row.get(f"{measure}_mcse"))
            for row in group.to_dict("records")
        ]
        rows.append([*map(str, group[labels].iloc[0]), *cells])
    caption = measure.replace("_rmse", " RMSE").replace("_", " ")
    return TextTable(
        caption[0].upper() + caption[1:], [*labels, *columns], rows, len(labels)
    )


def build_summary_table(summary: pd.DataFrame) -> TextTable:
    labels = list(summary.loc[:, :"estimator"])
    columns = {label: list(map(str, summary[label])) for label in labels}
    formats = {
        "bias": ("Bias", ".3g"),
        "rmse": ("RMSE", ".4g"),
        "relative_rmse": ("Rel. RMSE", ".3f"),
        "coverage": ("Coverage", ".3f"),
        "width": ("Width", ".4g"),
        "se_ratio": ("SE ratio", ".3f"),
        "rejection": ("Rejection", ".3f"),
    }
    for name, (_, style) in formats.items():
        pairs = zip(summary[name], summary[f"{name}_mcse"], strict=True)
        columns[name] = [figure(value, style, mcse) for value, mcse in pairs]
    columns["failed"] = [f"{count:,}" for count in summary["failed"]]
    caption = "Monte Carlo errors are in brackets. Failed replicates are left out."
    header = [*labels, *(title for title, _ in formats.values()), "Failed"]
    rows = list(zip(*columns.values(), strict=True))
    return TextTable(
        caption, header, rows, len(labels), folded=len(rows) > _MAX_UNFOLDED_ROWS
    )


def build_failure_table(measures: pd.DataFrame) -> TextTable:
    """Count each estimator's failures by cause, over all scenarios and targets."""
    causes = [name for name in FAILURE_COLUMNS.values() if name in measures]
    totals = measures.groupby("estimator", sort=False)[["replicates", *causes]].sum()
    titles = [n.removeprefix("failed_").replace("_", " ").capitalize() for n in causes]
    rows = [[name, *map("{:,}".format, row)] for name, *row in totals.itertuples()]
    caption = "Failed replicates by cause, summed over scenarios and targets"
    return TextTable(caption, ["Estimator", "Attempted", *titles], rows)


def build_ranking_table(
    ranking: pd.DataFrame, baseline: str, scenarios: Sequence[Mapping[str, Any]]
) -> TextTable:
    caption = f"Ranked by RMSE relative to {baseline}, with paired Monte Carlo errors"
    header = ["Estimator", "Rel. RMSE", "Highest", "Coverage", "Lowest", "Failed"]
    rows = [
        [str(name), figure(ratio, mcse=mcse), *map(figure, values), f"{failed:,}"]
        for name, ratio, mcse, *values, failed in ranking.itertuples()
    ]
    if len(scenarios) == 1:
        header, *rows = ([row[i] for i in (0, 1, 3, 5)] for row in (header, *rows))
        return TextTable(caption, header, rows)
    unit = "targets" if TARGET_COLUMN in scenarios[0] else "scenarios"
    if unit == "targets" and len(scenarios[0]) > 1:
        unit = "pairs of a scenario and a target"
    return TextTable(f"{caption}: means of {len(scenarios):,} {unit}", header, rows)
