"""What the calibration study adds to its report."""

from jaxsurvey.simulation import Results
from jaxsurvey.simulation.reporting.report import Section
from jaxsurvey.simulation.reporting.text_tables import TextTable, figure
from jaxsurvey.studies.calibration.populations import FRAME_RECIPES, RECIPES

_READING = (
    "Wrong weights and wrong totals bias the estimate, so coverage falls as the sample "
    "grows. Skewed residuals leave it nearly unbiased; their intervals miss mostly on "
    "one side, and mend slowly."
)


def sections(results: Results) -> list[Section]:
    labels = list(results.manifest["scenarios"][0])
    table = results.summary().join(results.details().filter(like="missed"))
    table = table[table["estimator"] == "greg"]
    groups = table.groupby(labels[:-1], sort=False).ngroup()
    rows = [
        [
            *(str(row[label]) for label in labels),
            figure(
                100 * row["bias"] / row["truth"] if row["truth"] else float("nan"),
                "+.2f",
            ),
            figure(row["coverage"], ".3f", row["coverage_mcse"]),
            figure(row["missed_1_mean"]),
            figure(row["missed_2_mean"]),
        ]
        for row in table.iloc[groups.argsort(kind="stable")].to_dict("records")
    ]
    header = [*labels, "Bias, %", "Coverage", "Truth above", "Truth below"]
    caption = "The GREG total, with t intervals and its g-weighted variance."
    recipes = FRAME_RECIPES if "outcome" in labels else RECIPES
    key = TextTable(
        "", ["Scenario", "Meaning"], [[n, r.about] for n, r in recipes.items()], 2
    )
    coverage = TextTable(caption, header, rows, len(labels))
    return [
        Section("Coverage by scenario", [coverage, _READING], headline=True),
        Section("The scenarios", [key]),
    ]
