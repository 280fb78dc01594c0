"""What the study of informative sampling adds to its report."""

from jaxsurvey.simulation import Results
from jaxsurvey.simulation.reporting.report import Section
from jaxsurvey.simulation.reporting.text_tables import (
    TextTable,
    build_pivot_table,
    figure,
)
from jaxsurvey.studies.informative_clusters.samples import PLANS

_EM_ESTIMATORS = ("em", "em_corrected", "em_unit_intercept")


def _tabulate_convergence(results: Results) -> TextTable:
    table = results.summary().join(results.details().filter(like="em_"))
    table = table[
        table["estimator"].isin(_EM_ESTIMATORS) & (table["target"] == "slope")
    ]
    rows = [
        [
            row["design"],
            row["estimator"],
            f"{row['failed']:,}",
            figure(row["em_1_mean"], ".0f"),
            figure(row["em_1_sd"], ".0f"),
            figure(1 - row["em_2_mean"]),
        ]
        for row in table.to_dict("records")
    ]
    caption = (
        "The EM stops when no parameter changes by 1e-10 of its scale. A run is "
        "monotone if that change falls at every iteration after the third."
    )
    header = [
        "design",
        "estimator",
        "Failed",
        "Iterations",
        "Their sd",
        "Share monotone",
    ]
    return TextTable(caption, header, rows, 2)


def sections(results: Results) -> list[Section]:
    summary, labels = results.summary(), ["design", "estimator"]
    descriptions = [[name, text] for name, (_, text) in PLANS.items()]
    return [
        Section(
            "Does the EM converge, and how fast?",
            [_tabulate_convergence(results)],
            headline=True,
        ),
        Section("Bias", [build_pivot_table(summary, labels, "target", "bias", "+.3f")]),
        Section(
            "Coverage by target",
            [build_pivot_table(summary, labels, "target", "coverage")],
        ),
        Section("The designs", [TextTable("", ["design", "Meaning"], descriptions, 2)]),
    ]
