"""What the nonprobability study adds to its report: a test of each published claim."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from jaxsurvey.simulation import Results
from jaxsurvey.simulation.reporting.report import Section
from jaxsurvey.simulation.reporting.text_tables import TextTable, figure

_DESIGN = ["fraction", "overlap", "reference"]
_LEGEND = (
    'With the reference "known", it is a Poisson sample whose probabilities ILR is '
    'given. Under "modelled" ILR estimates them, and under "wrong_model" it does so '
    "with a model that misses a fivefold step, which costs efficiency only. "
    '"clusters" draws 100 clusters of 20. '
    "The two-step method, stacked, has a log link, so its coefficients have another "
    "target than the one used here. Its mean is biased where probabilities are large."
)


def _judge_difference(difference: pd.Series, mcse: pd.Series) -> list[str]:
    """Count the designs whose difference is clearly positive, or clearly negative."""
    above, below = ((side * difference > 2 * mcse + 1e-9).sum() for side in (1, -1))
    verdict = "Undecided" if above == below else "Contradicted"
    if above > below:
        verdict = "Mostly supported" if below else "Supported"
    return [
        verdict,
        f"{above} for, {below} against, {len(difference) - above - below} tied",
    ]


def _evaluate_claims(rows: pd.DataFrame) -> Iterator[list[str]]:
    rows = rows.assign(
        difference=np.log(rows["relative_rmse"]),
        mcse=rows["relative_rmse_mcse"] / rows["relative_rmse"],
    ).set_index(["estimator", "fraction", "overlap"])
    others = rows.loc[["pseudo", "stacked", "stacked_one_step"]]
    yield ["ILR is best", *_judge_difference(others["difference"], others["mcse"])]

    pseudo, gain = (rows.xs(name) for name in ("pseudo", "stacked_one_step"))
    mcse = (
        pseudo["over_one_step_1_sd"] / (pseudo["replicates"] - pseudo["failed"]) ** 0.5
    )
    yield [
        "One-step beats Chen-Li-Wu",
        *_judge_difference(pseudo["over_one_step_1_mean"], mcse),
    ]

    for level, description in (
        ("fraction", "small fractions"),
        ("overlap", "low overlap"),
    ):
        levels = sorted(gain.index.unique(level), reverse=level == "overlap")
        if len(levels) > 1:
            first, last = (gain.xs(levels[i], level=level) for i in (0, -1))
            mcse = (first["mcse"] ** 2 + last["mcse"] ** 2) ** 0.5
            verdict = _judge_difference(first["difference"] - last["difference"], mcse)
            yield [f"ILR gains most at {description}", *verdict]


def tabulate_claims(results: Results) -> TextTable:
    rows = results.summary().join(results.details().filter(like="over_one_step"))
    rows = rows.query("target == 'mean' and reference == 'known' and fraction < 1")
    caption = (
        "Gershunskaya and Lahiri's claims, by the RMSE of the mean short of a census. "
        "A comparison counts if it passes two Monte Carlo errors."
    )
    table = list(_evaluate_claims(rows)) if len(rows) else []
    return TextTable(caption, ["Claim", "Verdict", "Comparisons"], table, 3)


def sections(results: Results) -> list[Section]:
    table = results.summary().join(results.details().filter(like="normal_covers"))
    rows = [
        [
            *(str(row[label]) for label in (*_DESIGN, "estimator")),
            figure(row["bias"], "+.3f"),
            figure(row["rmse"], ".3f", row["rmse_mcse"]),
            figure(row["coverage"]),
            figure(row["normal_covers_1_mean"]),
            f"{row['failed']:,}",
        ]
        for row in table[table["target"] == "mean"].to_dict("records")
    ]
    header = [*_DESIGN, "estimator", "Bias", "RMSE", "Coverage", "If normal", "Failed"]
    caption = "The Hájek mean. Intervals are t, with effective degrees of freedom."
    return [
        Section("The claims", [tabulate_claims(results)], headline=True),
        Section("The population mean", [TextTable(caption, header, rows, 4), _LEGEND]),
    ]
