"""State which strategies can be trusted on a user's frame."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

MAX_BIAS = 0.25  # as a share of the RMSE; it lowers 95% coverage to about 94%
MIN_COVERAGE = 0.92
MIN_REPLICATES = 500  # for a Monte Carlo error of about 0.01 in coverage

CRITERIA = (
    f"A strategy counts as biased if its bias exceeds {MAX_BIAS:.0%} of its RMSE, "
    f"and as under-covering if fewer than {MIN_COVERAGE:.0%} of its 95% intervals "
    "hold the true mean. It is safe if it has neither fault, and never fails."
)
_REMEDY = (
    "This usually comes from a few very large or unusual units. Add a take-all "
    "stratum for the largest (frame.take_all_above), or cut finer size classes (a "
    "number in frame.strata), and run the study again. A larger n helps too."
)


def evaluate_strategies(summary: pd.DataFrame) -> pd.DataFrame:
    """Add `bias_share`, `biased`, `under_covers` and `adequate` to a summary."""
    is_exact = summary["rmse"] <= 1e-13 * summary["truth"].abs()
    share = (summary["bias"].abs() / summary["rmse"]).mask(is_exact, 0.0)
    biased, under_covers = share > MAX_BIAS, summary["coverage"] < MIN_COVERAGE
    return summary.assign(
        rmse=summary["rmse"].mask(is_exact, 0.0),
        bias_share=share,
        biased=biased,
        under_covers=under_covers,
        adequate=~biased
        & ~under_covers
        & summary["coverage"].notna()
        & (summary["failed"] == 0),
    )


def write_recommendations(summary: pd.DataFrame) -> list[str]:
    """A paragraph for each outcome, and one for all of them together."""
    evaluated = evaluate_strategies(summary)
    paragraphs = [
        f"{outcome}: {' '.join(_describe_outcome(rows))}"
        for outcome, rows in evaluated.groupby("outcome", sort=False)
    ]
    if len(paragraphs) > 1:
        paragraphs.append(_describe_all_outcomes(evaluated))
    if not evaluated.groupby("outcome")["adequate"].any().all():
        paragraphs.append(_REMEDY)
    if summary["replicates"].min() < MIN_REPLICATES:
        paragraphs.append(
            f"With fewer than {MIN_REPLICATES} replicates, chance can decide this."
        )
    return [*paragraphs, f"{CRITERIA} The safe one of lowest RMSE is recommended."]


def _describe_outcome(rows: pd.DataFrame) -> Iterator[str]:
    rows = rows.set_index("estimator")
    adequate = rows[rows["adequate"]]
    if adequate.empty:
        yield "no strategy is adequate."
    else:
        name = str(adequate["rmse"].idxmin())
        best = rows.loc[name]
        yield (
            f"we recommend {name}, with RMSE {best['rmse']:.4g} and coverage "
            f"{best['coverage']:.1%}."
        )
        if best["coverage"] - 2 * best["coverage_mcse"] < MIN_COVERAGE:
            yield "That coverage is within Monte Carlo error of the threshold."
    faults = {
        "Biased": rows["bias_share"][rows["biased"]].map("bias {:.0%} of RMSE".format),
        "Under-covering": rows["coverage"][rows["under_covers"]].map("{:.1%}".format),
        "Failed": rows["failed"][rows["failed"] > 0].map("{:,} replicates".format),
    }
    for fault, figures in faults.items():
        if len(figures):
            listed = ", ".join(f"{name} ({text})" for name, text in figures.items())
            yield f"{fault}: {listed}."
    if len(adequate) == len(rows):
        yield "No strategy is biased or under-covers."


def _describe_all_outcomes(evaluated: pd.DataFrame) -> str:
    """One survey serves all outcomes, and only the rules allocate alike for each."""
    best = evaluated["rmse"].groupby(evaluated["outcome"]).transform("min")
    loss = pd.Series(np.where(evaluated["rmse"] == best, 1.0, evaluated["rmse"] / best))
    by_strategy = evaluated.assign(loss=loss).groupby("estimator", sort=False)
    worst = by_strategy["loss"].max()[by_strategy["adequate"].all()]
    if worst.empty:
        return "No one strategy is adequate for every outcome."
    return (
        f"Of the strategies adequate for every outcome, {worst.idxmin()} loses least: "
        f"its RMSE is at most {worst.min() - 1:.0%} above the lowest. Allocations from "
        "the pilot were made for each outcome separately."
    )
