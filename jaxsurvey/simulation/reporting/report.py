"""One self-contained HTML page about a study's results."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import sqrt
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
lazy from jinja2 import Environment, FileSystemLoader, StrictUndefined

from jaxsurvey.simulation.reporting.charts import Dot, DotChart
from jaxsurvey.simulation.reporting.plots import NestedLoopPlot, ZipPlot
from jaxsurvey.simulation.reporting.text_tables import (
    TextTable,
    build_failure_table,
    build_summary_table,
    figure,
)
from jaxsurvey.simulation.results import Results
from jaxsurvey.simulation.targets import TARGET_COLUMN
from jaxsurvey.tables.output import replace_atomically

_MAX_TABLE_ROWS = 2000
_MAX_PANELS, _MAX_INTERVALS_PER_PANEL = 12, 400
_MAX_COLOURED_SCENARIOS, _MAX_DOTS_PER_ESTIMATOR = 7, 200
_MAX_NESTED_SCENARIOS, _MAX_NESTED_TARGETS = 350, 20
# Past this many scenarios, quantiles and the extreme rows precede the full table.
_MAX_SCENARIOS_WITHOUT_OVERVIEW, _EXTREME_ROW_COUNT = 20, 10


class Section(NamedTuple):
    """Paragraphs, tables and charts. A `headline` is also printed in the terminal."""

    title: str
    blocks: Sequence[str | TextTable | DotChart | NestedLoopPlot | ZipPlot]
    headline: bool = False


type Sections = Callable[[Results], Sequence[Section]]


def _format_scenarios(results: Results, rows: pd.DataFrame) -> list[str]:
    scenarios = results.manifest["scenarios"]
    return [
        ", ".join(f"{column} = {value}" for column, value in scenarios[index].items())
        for index in rows["scenario_id"]
    ]


def _build_dots(results: Results, measure: str, is_coloured: bool) -> list[Dot]:
    """Of many scenarios, keep evenly spaced order statistics, with both extremes."""
    rows = results.estimated_measures[
        ["scenario_id", "estimator", measure, f"{measure}_mcse"]
    ]
    if len(results.manifest["scenarios"]) > _MAX_DOTS_PER_ESTIMATOR:
        selected = []
        for _, values in rows.groupby("estimator", sort=False)[measure]:
            index = values.dropna().sort_values().index
            count = min(len(index), _MAX_DOTS_PER_ESTIMATOR)
            selected += list(index[np.linspace(0, len(index) - 1, count).astype(int)])
        rows = rows.loc[sorted(selected)]
    notes = _format_scenarios(results, rows)
    return [
        Dot(name, value, 1.96 * mcse * is_coloured, note if is_coloured else "", note)
        for (_, _, name, value, mcse), note in zip(
            rows.itertuples(), notes, strict=True
        )
    ]


def _build_chart_sections(results: Results) -> list[Section]:
    manifest, level = results.manifest, results.manifest["level"]
    scenario_count = len(manifest["scenarios"])
    is_coloured = scenario_count <= _MAX_COLOURED_SCENARIOS
    unit = "target" if TARGET_COLUMN in manifest["scenarios"][0] else "scenario"
    legend = f"A dot for each {unit}"
    if is_coloured:
        legend += ", with its 95% Monte Carlo interval"
    elif scenario_count > _MAX_DOTS_PER_ESTIMATOR:
        legend = f"The dots are {_MAX_DOTS_PER_ESTIMATOR} quantiles over the {unit}s"
    band = 1.96 * sqrt(level * (1 - level) / manifest["replicates"])
    accuracy = DotChart(
        f"RMSE over that of {manifest['baseline']}, on the same draws. {legend}.",
        _build_dots(results, "relative_rmse", is_coloured),
        reference=1.0,
        logarithmic=True,
    )
    coverage = DotChart(
        f"Coverage of {100 * level:g}% intervals. {legend}. Exact intervals would fall "
        f"in the shaded band (±{band:.3f}) in 19 {unit}s of 20.",
        _build_dots(results, "coverage", is_coloured),
        reference=level,
        band=band,
    )
    accuracy_plots = _build_nested_loop_plots(results, "relative_rmse", 1.0)
    coverage_plots = _build_nested_loop_plots(results, "coverage", level)
    return [
        Section("Relative RMSE", [accuracy, *accuracy_plots]),
        Section("Coverage", [coverage, *coverage_plots, *_build_zip_plots(results)]),
    ]


def _build_nested_loop_plots(
    results: Results, measure: str, reference: float
) -> list[NestedLoopPlot]:
    """Return no plot if its steps would be too narrow to read."""
    names, scenarios = results.manifest["estimators"], results.manifest["scenarios"]
    target_count = len({scenario.get(TARGET_COLUMN) for scenario in scenarios})
    if (
        not 1 < len(scenarios) <= _MAX_NESTED_SCENARIOS
        or target_count > _MAX_NESTED_TARGETS
    ):
        return []
    values = results.measures[measure].to_numpy().reshape(-1, len(names))
    series = dict(zip(names, values.T, strict=True))
    caption = "The same, scenario by scenario. The grey steps give each one's columns."
    return [
        NestedLoopPlot(caption, scenarios, series, reference, measure != "coverage")
    ]


def _build_zip_plots(results: Results) -> list[ZipPlot]:
    rows = results.measures[["scenario_id", "estimator", "coverage"]].dropna()
    if rows.empty or not results.manifest["stored"]:
        return []
    lowest = rows.groupby("estimator", sort=False)["coverage"].idxmin()
    rows = rows.loc[lowest].head(_MAX_PANELS)
    replicates = {
        index: results.replicates(scenario=index, first=_MAX_INTERVALS_PER_PANEL)
        for index in rows["scenario_id"].unique()
    }
    notes = _format_scenarios(results, rows)
    panels = [
        (name, note, replicates[index][replicates[index]["estimator"] == name])
        for (_, index, name, _), note in zip(rows.itertuples(), notes, strict=True)
    ]
    caption = (
        f"Up to {_MAX_INTERVALS_PER_PANEL} intervals about the truth, where each "
        "estimator covers least. Those that miss are orange, and should end at the "
        "dashed line."
    )
    return [ZipPlot(caption, panels, results.manifest["level"])]


def _build_overview(summary: pd.DataFrame) -> Section:
    """Condense many rows into quantiles by estimator, and the most extreme rows."""
    with np.errstate(all="ignore"):
        bias_ratio = summary["bias"] / summary["rmse"]
    measures = {
        "Bias / RMSE": bias_ratio,
        "Relative bias": summary["relative_bias"]
        if "relative_bias" in summary
        else np.nan,
        "Relative RMSE": summary["relative_rmse"],
        "Coverage": summary["coverage"],
        "SE ratio": summary["se_ratio"],
    }
    probabilities = [0, 0.1, 0.5, 0.9, 1]
    by_estimator = pd.DataFrame(measures).groupby(summary["estimator"], sort=False)
    quantiles = by_estimator.quantile(np.array(probabilities))
    rows = [
        [measure, name, *map(figure, values)]
        for measure in measures
        for name in summary["estimator"].unique()
        if (values := quantiles.loc[name][measure]).notna().any()
    ]
    header = ["Measure", "Estimator", "Lowest", "10%", "Median", "90%", "Highest"]
    blocks = [TextTable("Quantiles over all scenarios and targets", header, rows, 2)]
    extremes = {
        "lowest coverage": summary["coverage"],
        "largest bias relative to RMSE": -bias_ratio.abs(),
    }
    for description, values in extremes.items():
        if len(index := values.dropna().nsmallest(_EXTREME_ROW_COUNT).index):
            table = build_summary_table(summary.loc[index])
            blocks.append(table._replace(caption=f"The rows with the {description}"))
    return Section("Overview", blocks)


def _build_full_table(summary: pd.DataFrame) -> TextTable:
    table = build_summary_table(summary.head(_MAX_TABLE_ROWS))
    if len(summary) <= _MAX_TABLE_ROWS:
        return table
    note = f"This table has the first {_MAX_TABLE_ROWS:,} rows of summary.csv."
    return table._replace(caption=f"{table.caption} {note}")


def add_study_sections(results: Results, sections: Sections | None) -> Results:
    """Build what is particular to the study, once for the page and the terminal."""
    return replace(results, sections=sections(results)) if sections else results


def write_report(results: Results, path: Path) -> None:
    summary, measures = results.summary(), results.estimated_measures
    sections = [section for section in results.sections if section.headline]
    sections.append(Section("Ranking", [results.table("ranking")]))
    if len(results.manifest["scenarios"]) > _MAX_SCENARIOS_WITHOUT_OVERVIEW:
        sections.append(_build_overview(summary))
    if measures.columns.str.startswith("failed_").any():
        sections.append(Section("Failures", [build_failure_table(measures)]))
    sections += _build_chart_sections(results)
    sections += [section for section in results.sections if not section.headline]
    sections.append(Section("All results", [_build_full_table(summary)]))
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("report.html.j2").render(
        manifest=results.manifest, sections=sections
    )
    with replace_atomically(path) as temporary:
        temporary.write_text(page, encoding="utf-8")
