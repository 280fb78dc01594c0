"""What the small area study adds to its report."""

from jaxsurvey.simulation import Results
from jaxsurvey.simulation.reporting.report import Section
from jaxsurvey.simulation.reporting.text_tables import TextTable, figure

_LEGEND = (
    '"censored" knows only that the low estimates are below a threshold. "dropped" '
    "treats those areas as unsampled. The other tables follow one area a replicate."
)


def sections(results: Results) -> list[Section]:
    root_count = results.manifest["replicates"] ** 0.5
    rows = [
        [
            str(row["variance"]),
            row["estimator"],
            figure(row["average_1_mean"], "+.3f", row["average_1_sd"] / root_count),
            figure(row["average_2_mean"], ".3f", row["average_2_sd"] / root_count),
            figure(100 * (row["average_3_mean"] / row["average_2_mean"] - 1), "+.1f"),
            figure(row["average_4_mean"], ".3f", row["average_4_sd"] / root_count),
        ]
        for row in results.details().to_dict("records")
        if row["estimator"] not in results.manifest["added"]
    ]
    header = [
        "variance",
        "estimator",
        "Bias",
        "MSE",
        "Bias of its estimate, %",
        "Coverage",
    ]
    table = TextTable("Averages over all areas.", header, rows, 2)
    return [Section("Errors and their estimates", [table, _LEGEND], headline=True)]
