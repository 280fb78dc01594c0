"""Departures from the model y = a x + e, Var e = v x^b, and their report."""

from collections.abc import Callable

import pandas as pd

from jaxsurvey.simulation import Results
from jaxsurvey.simulation.reporting.report import Section
from jaxsurvey.simulation.reporting.text_tables import TextTable, figure
from jaxsurvey.studies.allocation.strategy_evaluation import (
    CRITERIA,
    evaluate_strategies,
)

DESCRIPTIONS = {
    "none": "The model holds, with slope 1 and correlation 0.7 in each stratum.",
    "intercept": "Each stratum's line has the intercept s X / 2, where X is its "
    "mean size.",
    "curvature": "The mean is x (x / X)^(s / 2).",
    "skewed_errors": "The errors are a standardised lognormal, whose log has "
    "deviation s.",
    "outliers": "In 1% of the units the error is positive, and 1 + 9 s times as large.",
    "wrong_b": "The true exponent is b + s where the assumed b is at most 1, "
    "else b − s.",
}


def _format_safety(rows: pd.DataFrame) -> str:
    return f"{rows['adequate'].sum()} of {len(rows)}"


def _tabulate(
    rows: pd.DataFrame,
    labels: list[str],
    caption: str,
    format_cell: Callable[[pd.DataFrame], str],
) -> TextTable:
    cells = [
        [
            *map(str, group[labels].iloc[0]),
            *(format_cell(g) for _, g in group.groupby("estimator", sort=False)),
        ]
        for _, group in rows.groupby(labels, observed=True)
    ]
    return TextTable(
        caption, [*labels, *rows["estimator"].unique()], cells, len(labels)
    )


def _describe_safe_strategies(violation: str, rows: pd.DataFrame) -> str:
    strategies = rows.groupby("estimator", sort=False).agg(
        count=("adequate", "sum"), excess=("excess", "mean")
    )
    best_count, population_count = (
        strategies["count"].max(),
        len(rows) // len(strategies),
    )
    subject = "Without a violation," if violation == "none" else f"With {violation},"
    if not best_count:
        return f"{subject} no strategy is safe in any population."
    safest = strategies[strategies["count"] == best_count].sort_values("excess")
    names = ", ".join(safest.index)
    if best_count < population_count:
        return (
            f"{subject} no strategy is safe in every population. The safest, in "
            f"{best_count} of {population_count}: {names}."
        )
    return f"{subject} these are always safe, the most precise first: {names}."


def build_violation_sections(results: Results) -> list[Section]:
    rows = evaluate_strategies(results.summary())
    populations = rows.groupby(["size_measure", "b", "violation"])["rmse"]
    rows = rows.assign(
        excess=rows["rmse"] / populations.transform("min"),
        violation=pd.Categorical(rows["violation"], list(DESCRIPTIONS)),
    )
    safety = _tabulate(
        rows,
        ["violation"],
        "The populations in which each strategy is safe.",
        _format_safety,
    )
    advice = [
        _describe_safe_strategies(str(violation), group)
        for violation, group in rows.groupby("violation", observed=True)
    ]
    tables = [
        _tabulate(
            rows,
            ["violation"],
            "The lowest coverage of 95% intervals.",
            lambda group: figure(group["coverage"].min()),
        ),
        _tabulate(
            rows,
            ["violation"],
            "The largest bias, as a share of the RMSE.",
            lambda group: figure(group["bias_share"].max(), ".0%"),
        ),
        _tabulate(
            rows,
            ["violation"],
            "The median RMSE, relative to the best strategy's in the same population.",
            lambda group: figure(group["excess"].median(), ".2f"),
        ),
        _tabulate(
            rows,
            ["violation", "b"],
            "The size measures at which each strategy is safe, by the assumed b.",
            _format_safety,
        ),
    ]
    definitions = TextTable(
        f"The strength s is {results.manifest['facts']['violation_strength']:g}. Each "
        "violation is crossed with three size measures and five assumed values of b.",
        ["violation", "population"],
        [[name, DESCRIPTIONS[name]] for name in rows["violation"].unique()],
        labels=2,
    )
    return [
        Section(
            "Which strategy is safe where?", [safety, *advice, CRITERIA], headline=True
        ),
        Section("How the strategies fail", [definitions, *tables]),
    ]
