"""What the two-phase study adds to its report."""

import numpy as np
import pandas as pd

from jaxsurvey.simulation import Results
from jaxsurvey.simulation.reporting.report import Section
from jaxsurvey.simulation.reporting.text_tables import (
    TextTable,
    build_pivot_table,
    figure,
)
from jaxsurvey.twophase.planning import METHODS

TARGETS = ("intercept", "slope", "log_sigma")
_LEGEND = (
    "Rows with |y| > 1.4 are measured with probability 0.5 under "
    '"tails" and 0.25 under '
    '"mild"; the others with 0.0625 and 0.125. "skewed_errors" are exponential, '
    "and the "
    'model takes them for normal. A "predictive_stratum" is the sign of y plus noise, '
    "and halves the probabilities."
)


def compute_efficiencies(results: Results) -> pd.DataFrame:
    """Divide the profile fit's MSE by each method's, and add the asymptotic ratio."""
    table, limits = results.summary(), results.manifest["facts"]["asymptotic"]
    table = table[(table["fault"] == "none") & table["estimator"].isin(METHODS)]
    errors = np.array([list(design.values()) for design in limits]).transpose(0, 2, 1)
    return table.assign(
        simulated=table["relative_rmse"] ** -2,
        simulated_mcse=2 * table["relative_rmse_mcse"] / table["relative_rmse"] ** 3,
        asymptotic=((errors[..., -1:] / errors) ** 2).ravel(),
    )


def sections(results: Results) -> list[Section]:
    table, labels = compute_efficiencies(results), ["sampling", "effect", "estimator"]
    rows = [
        [
            *map(str, group[labels].iloc[0]),
            *(
                f"{figure(row['simulated'], '.2f', row['simulated_mcse'])} | "
                f"{row['asymptotic']:.2f}"
                for row in group.to_dict("records")
            ),
        ]
        for _, group in table.groupby(labels, sort=False)
    ]
    caption = "Efficiency against the full profile likelihood: simulated | asymptotic."
    efficiency_table = TextTable(caption, [*labels, *TARGETS], rows, 3)

    conditional, weighted = (
        table[table["estimator"] == name] for name in ("conditional", "weighted")
    )
    gains = conditional[["sampling", "effect", "target"]].assign(
        gain=conditional["asymptotic"] / weighted["asymptotic"].to_numpy()
    )
    caption = "Weighting's asymptotic variance over the conditional likelihood's."
    gain = build_pivot_table(
        gains, ["sampling", "effect"], "target", "gain", ".2f"
    )._replace(caption=caption)

    summary = results.summary().assign(rejects=results.details()["rejects_1_mean"])
    faulty = summary[summary["fault"] != "none"]
    costs = [
        build_pivot_table(faulty, ["fault", "estimator"], "target", each)
        for each in ("bias", "coverage")
    ]
    tested = summary[
        (summary["estimator"] == "profile") & (summary["target"] == "slope")
    ]
    caption = "How often the profile fit's test against the weighted one rejects at 5%."
    tests = build_pivot_table(
        tested, ["fault", "sampling", "effect"], "estimator", "rejects"
    )._replace(caption=caption)
    return [
        Section("Where conditioning beats weighting", [gain], headline=True),
        Section("Simulated and asymptotic efficiency", [efficiency_table, _LEGEND]),
        Section("What a wrong assumption costs", [*costs * bool(len(faulty)), tests]),
    ]
