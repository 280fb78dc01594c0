"""What the study of one allocation for all outcomes and domains adds to its report."""

import numpy as np
import pandas as pd

from jaxsurvey.simulation import Results
from jaxsurvey.simulation.reporting.report import Section
from jaxsurvey.simulation.reporting.text_tables import TextTable, figure
from jaxsurvey.studies.allocation.strategy_evaluation import (
    CRITERIA,
    evaluate_strategies,
)

MAX_EXCESS = 1.1  # of the achieved error over its target


def compare_with_targets(results: Results) -> pd.DataFrame:
    """The summary, with the planned and achieved CVs, the cost and the target."""
    rows, details = evaluate_strategies(results.summary()), results.details()
    facts = results.manifest["facts"]
    targets = np.array(
        facts["targets"] or [None] * len(results.manifest["scenarios"]), float
    )
    rows = rows.assign(
        planned_cv=details["planned_cv_1_mean"],
        achieved_cv=rows["rmse"] / rows["truth"].abs(),
        cost=details["cost_1_mean"],
        cost_sd=details["cost_1_sd"],
        target=targets.repeat(len(results.manifest["estimators"])),
    )
    achieved = rows["rmse" if facts["goal"] == "target_se" else "achieved_cv"]
    return rows.assign(excess=achieved / rows["target"])


def build_joint_sections(results: Results) -> list[Section]:
    rows, facts = compare_with_targets(results), results.manifest["facts"]
    strategies = rows.groupby("estimator", sort=False).agg(
        cost=("cost", "mean"),
        cost_sd=("cost_sd", "mean"),
        achieved_cv=("achieved_cv", "max"),
        excess=("excess", "max"),
        coverage=("coverage", "min"),
        adequate=("adequate", "all"),
        failed=("failed", "max"),
    )
    overview = TextTable(
        "Each strategy, at its worst outcome and domain. The achieved CV is the RMSE "
        "over the true mean. The cost's standard deviation is in brackets.",
        [
            "Strategy",
            "Mean cost",
            "Achieved CV",
            "Over target",
            "Coverage",
            "Safe",
            "Failed",
        ],
        [
            [
                str(name),
                figure(row["cost"], ",.0f", row["cost_sd"]),
                figure(row["achieved_cv"], ".4f"),
                figure(row["excess"], ".2f"),
                figure(row["coverage"]),
                "yes" if row["adequate"] else "no",
                f"{row['failed']:,}",
            ]
            for name, row in strategies.to_dict("index").items()
        ],
    )
    candidates = strategies[
        strategies["adequate"] & ~(strategies["excess"] > MAX_EXCESS)
    ]
    has_targets = bool(facts["targets"])
    if candidates.empty:
        advice = (
            "No strategy is safe for every outcome and domain"
            + f" and within {MAX_EXCESS - 1:.0%} of every target" * has_targets
            + ". Try a larger pilot, a prior, or a take-all stratum."
        )
    elif has_targets:
        advice = (
            f"Of the safe strategies that come within {MAX_EXCESS - 1:.0%} of every "
            f"target, {candidates['cost'].idxmin()} costs least."
        )
    else:
        advice = (
            f"Of the safe strategies, {candidates['achieved_cv'].idxmin()} has the "
            "smallest worst CV."
        )
    notes = [CRITERIA]
    if strategies["failed"].any():
        notes.append(
            "A replicate fails if its pilot has fewer than 2 units where a domain cuts "
            "across a stratum, if it makes a target unreachable, or if a stratum has "
            "too few respondents. Raise pilot or frame.minimum."
        )
    by_target = [
        [
            *group[["outcome", "domain"]].iloc[0],
            figure(group["target"].iloc[0], ".4g"),
            *(
                f"{figure(planned, '.4f')} | {figure(achieved, '.4f')}"
                for planned, achieved in group[["planned_cv", "achieved_cv"]].to_numpy()
            ),
        ]
        for _, group in rows.groupby(["outcome", "domain"], sort=False)
    ]
    detail = TextTable(
        f"Mean planned CV | achieved CV. Each replicate draws a pilot of "
        f"{facts['pilot']:,} units, and makes one allocation for all of these rows.",
        ["Outcome", "Domain", "Target", *strategies.index],
        by_target,
        labels=2,
        folded=len(by_target) > 40,
    )
    return [
        Section("Are the planned CVs met?", [overview, advice, *notes], headline=True),
        Section("Planned and achieved CVs", [detail]),
    ]
