"""What the allocation study adds to its report."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxsurvey.simulation import Results
from jaxsurvey.simulation.reporting.charts import Dot, DotChart
from jaxsurvey.simulation.reporting.report import Section
from jaxsurvey.simulation.reporting.text_tables import TextTable, figure
from jaxsurvey.studies.allocation import reference_results
from jaxsurvey.studies.allocation.joint_report import build_joint_sections
from jaxsurvey.studies.allocation.populations import (
    EXPONENTS,
    SCENARIOS,
    UNITS_FOR_EXPONENT,
)
from jaxsurvey.studies.allocation.strategy_evaluation import write_recommendations
from jaxsurvey.studies.allocation.violations import build_violation_sections

_MAX_CHARTED_STRATA = 60
_ADAPTIVE = tuple(reference_results.ALLOCATIONS_25)
_STRATEGIES = TextTable(
    "N is a stratum's number of units, and X its mean size.",
    ["Strategy", "Allocation", "Estimator"],
    [
        ["neyman_ht", "N × the pilot's deviation of the outcome", "Horvitz-Thompson"],
        [
            "cochran_ratio",
            "N × the pilot's deviation about the ratio",
            "separate ratio",
        ],
        [
            "bayes_prediction",
            "least expected posterior variance",
            "Bayesian prediction",
        ],
        ["bayes_ratio", "least expected posterior variance", "separate ratio"],
        ["rule_size", "N", "separate ratio"],
        ["rule_root", "N × √X", "separate ratio"],
        ["rule_total", "N × X", "separate ratio"],
        [
            "draper_guttman",
            "least posterior variance, normal model",
            "Horvitz-Thompson",
        ],
        [
            "rao_ghangurde",
            "least posterior variance, Dirichlet prior",
            "Horvitz-Thompson",
        ],
        ["pps_greg", "probabilities ∝ size^(b/2), no strata", "GREG"],
    ],
    labels=3,
)
_RECONSTRUCTION = (
    "The study follows Mendelson and Elliott's slides, which show their size measures "
    "only as a picture and give no formulas. Ours are a reconstruction: 10,000 sizes "
    "from a Gamma distribution of shape 0.25, 1 or 4, cut to its 0.10–0.95 quantiles, "
    "in five strata of equal total √size. The slides used a pilot of 75, a sample of "
    "500 and 1,000 replicates, so their figures have Monte Carlo errors too."
)


def sections(results: Results) -> list[Section]:
    manifest = results.manifest
    facts, names = manifest["facts"], manifest["estimators"]
    if "goal" in facts:
        return build_joint_sections(results)
    design = Section(
        "The strategies",
        [
            f"Each replicate draws a pilot of {facts['pilot']:,} units, spread equally "
            f"over the strata, allocates a main sample of {facts['n']:,} from it, and "
            "estimates the population mean from that sample alone.",
            _STRATEGIES._replace(
                rows=[row for row in _STRATEGIES.rows if row[0] in names]
            ),
        ],
    )
    if "violation" in manifest["scenarios"][0]:
        return [*build_violation_sections(results), design]
    if "outcome" in manifest["scenarios"][0]:
        headline = Section(
            "Verdict", write_recommendations(results.summary()), headline=True
        )
        return [headline, _build_frame_allocations(results), design]
    return [
        _build_slide_comparison(results),
        _build_synthetic_allocations(results),
        design,
    ]


def compute_rmse_increase(summary: pd.DataFrame, strategy: str) -> np.ndarray:
    """Our figures for the cells of `reference_results.RMSE_INCREASE`."""
    rows = summary[(summary["size_measure"] == 1) & (summary["estimator"] == strategy)]
    return 100 * (rows["relative_rmse"].to_numpy().reshape(len(EXPONENTS), -1) - 1)


def _build_slide_comparison(results: Results) -> Section:
    summary, tables = results.summary(), []
    for strategy, reference in reference_results.RMSE_INCREASE.items():
        simulated = compute_rmse_increase(summary, strategy)
        rows = [
            [f"{b:g}", *(f"{o:.0f} | {t}" for o, t in zip(*pair, strict=True))]
            for b, *pair in zip(EXPONENTS, simulated, reference, strict=True)
        ]
        caption = (
            f"Percentage by which the RMSE of {strategy} exceeds that of "
            "bayes_prediction, first size measure: ours | the slides'. The mean "
            "absolute difference is "
            f"{np.abs(simulated - reference).mean():.1f} points."
        )
        header = ["b", *(f"{i}. {name}" for i, name in enumerate(SCENARIOS, 1))]
        tables.append(TextTable(caption, header, rows))
    return Section("Beside the slides", [_RECONSTRUCTION, *tables])


def _build_size_chart(
    subject: str, details: pd.DataFrame, strata: list[str]
) -> DotChart:
    caption = f"{subject}: mean sample size in each stratum, ± one standard deviation."
    if len(strata) > _MAX_CHARTED_STRATA:
        caption += f" The first {_MAX_CHARTED_STRATA} strata."
    rows = details.set_index("estimator").loc[list(_ADAPTIVE)].to_dict("index")
    dots = [
        Dot(name, row[f"allocation_{h}_mean"], row[f"allocation_{h}_sd"], str(strategy))
        for h, name in enumerate(strata[:_MAX_CHARTED_STRATA], 1)
        for strategy, row in rows.items()
    ]
    return DotChart(caption, dots)


def _format_sizes(row: Mapping[Any, float], strata: int) -> list[str]:
    pairs = [
        (row[f"allocation_{h}_mean"], row[f"allocation_{h}_sd"])
        for h in range(1, strata + 1)
    ]
    return [figure(mean, ".0f", sd or None) for mean, sd in pairs]


def _build_synthetic_allocations(results: Results) -> Section:
    details = results.details()
    for column, value in reference_results.POPULATION_25.items():
        details = details[details[column] == value]
    counts = results.manifest["facts"]["frames"][0]["counts"]
    strata = [f"Size class {h}" for h in range(1, len(counts) + 1)]
    columns = [strata, [f"{count:,}" for count in counts]]
    by_strategy = details.set_index("estimator").to_dict("index")
    for strategy, reference in reference_results.ALLOCATIONS_25.items():
        simulated = _format_sizes(by_strategy[strategy], len(strata))
        columns.append(
            [
                f"{o} | {m} ({sd})"
                for o, (m, sd) in zip(simulated, reference, strict=True)
            ]
        )
    table = TextTable(
        "Mean sample size (standard deviation): ours | the slides'.",
        ["Stratum", "Units", *_ADAPTIVE],
        list(zip(*columns, strict=True)),
    )
    subject = "Population 25 (first size measure, b = 2, baseline)"
    return Section(
        "Spread of the allocations",
        [_build_size_chart(subject, details, strata), table],
    )


def _build_frame_allocations(results: Results) -> Section:
    (frame,) = results.manifest["facts"]["frames"]
    strata, blocks = frame["strata"], []
    if results.manifest["facts"]["b_estimated"]:
        blocks.append(
            "b is its posterior mean, estimated once for each outcome from the frame "
            f"(at most {UNITS_FOR_EXPONENT:,} random units), and then held fixed."
        )
    duplicates = ["bayes_ratio", *results.manifest["added"]]  # the Bayes allocation
    outcomes = results.details().groupby("outcome", sort=False)
    for (outcome, details), b in zip(outcomes, frame["b"], strict=True):
        details = details[~details["estimator"].isin(duplicates)]
        columns = [
            _format_sizes(row, len(strata)) for row in details.to_dict("records")
        ]
        rows = list(
            zip(strata, (f"{n:,}" for n in frame["counts"]), *columns, strict=True)
        )
        caption = f"{outcome}: mean sample size (standard deviation)."
        blocks += [
            _build_size_chart(f"{outcome}, with b = {b:.3g}", details, strata),
            TextTable(
                caption,
                ["Stratum", "Units", *details["estimator"]],
                rows,
                folded=len(rows) > 40,
            ),
        ]
    return Section("Spread of the allocations", blocks)
