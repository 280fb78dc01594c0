"""What the PPS cluster study adds to its report."""

from scipy.special import chdtrc

from jaxsurvey.multilevel.pps.sizes import SIZE_MODELS
from jaxsurvey.simulation import Results
from jaxsurvey.simulation.reporting.report import Section
from jaxsurvey.simulation.reporting.text_tables import (
    TextTable,
    build_pivot_table,
    figure,
)

BINS = 10


def _tabulate_ranks(results: Results) -> TextTable:
    table, shares = results.summary(), results.details().filter(regex=r"rank_\d+_mean")
    success_counts = table["replicates"] - table["failed"]
    table["p"] = chdtrc(
        BINS - 1, success_counts * BINS * ((shares - 1 / BINS) ** 2).sum(axis=1)
    )
    labels = list(table.loc[:, :"parameter"])
    rows = [
        [
            *(row[label] for label in labels),
            figure(row["p"]),
            figure(row["coverage"]),
            f"{row['failed']:,}",
        ]
        for row in table[table["estimator"] == "posterior"].to_dict("records")
    ]
    caption = (
        f"A chi-square test that the true value's rank is uniform, in {BINS} bins."
    )
    return TextTable(
        caption, [*labels, "p-value", "Coverage", "Failed"], rows, len(labels)
    )


def sections(results: Results) -> list[Section]:
    if "parameter" in results.manifest["scenarios"][0]:
        return [
            Section("Are the ranks uniform?", [_tabulate_ranks(results)], headline=True)
        ]
    table, labels = results.summary(), ["family", "sizes"]
    table["share flagged"] = results.details()["flagged_1_mean"]
    models = table[table["estimator"].isin(SIZE_MODELS)]
    errors = models.groupby(labels)["rmse"]
    answer = (
        "Between the size models, the RMSE differs by at most "
        f"{100 * (errors.max() / errors.min() - 1).max():.0f}% in any population. "
        "Horvitz-Thompson and Hájek agree when the size is the number of units."
    )
    accuracy = build_pivot_table(table, labels, "estimator", "relative_rmse")
    return [
        Section("Does the size model matter?", [accuracy, answer], headline=True),
        Section(
            "Coverage by population",
            [build_pivot_table(table, labels, "estimator", "coverage")],
        ),
        Section(
            "The check of the size model",
            [build_pivot_table(models, labels, "estimator", "share flagged")],
        ),
    ]
