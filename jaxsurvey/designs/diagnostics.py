"""What each weighting step did to the weights and to the controls."""

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from jaxsurvey.designs.weighting import Weighting
from jaxsurvey.tables.estimate import Tabular

_MAX_PLOTTED = 40


class WeightDiagnostics(Tabular):
    """`to_frame()` describes the weights after each step; `gaps` has the controls."""

    title = "Weights after each step"

    def __init__(self, weighting: Weighting) -> None:
        records = {f"{i}. {r.name}": r for i, r in enumerate(weighting.records, 1)}
        self._weights = {"base": np.asarray(weighting.arrays.base)}
        self._weights |= {name: record.after for name, record in records.items()}
        self._factors = {
            name: record.after[record.after != 0] / record.before[record.after != 0]
            for name, record in records.items()
        }
        final = np.asarray(weighting.arrays.weights)
        gaps = {name: r.gaps(final) for name, r in records.items() if r.labels}
        empty = pd.DataFrame(
            columns=["target", "before", "reached", "gap"], dtype=float
        )
        self.gaps = pd.concat(gaps, names=["step"]) if gaps else empty

    def to_frame(self) -> pd.DataFrame:
        rows = {}
        for name, padded in self._weights.items():
            weights = padded[padded != 0]
            factors = self._factors.get(name, np.array([np.nan]))
            rows[name] = {
                "rows": len(weights),
                "sum": weights.sum(),
                "min": weights.min(),
                "median": np.median(weights),
                "max": weights.max(),
                "kish_deff": len(weights) * (weights @ weights) / weights.sum() ** 2,
                "min_factor": factors.min(),
                "max_factor": factors.max(),
            }
        return pd.DataFrame.from_dict(rows, orient="index")

    def plot(self) -> Figure:
        """Weights, factors, and the relative gaps of the controls furthest off."""
        figure = Figure(figsize=(12, 4.5), layout="constrained")
        weights, factors, gaps = figure.subplots(1, 3)
        for axes, title, groups in (
            (weights, "Weight", self._weights),
            (factors, "Factor", self._factors),
        ):
            used = [values[values != 0] for values in groups.values()]
            if used:
                axes.hist(used, bins=30, histtype="step", label=list(groups))
                axes.legend(fontsize="small")
            axes.set(xlabel=title, ylabel="Rows")
        size = self.gaps["target"].abs().where(lambda size: size > 0)
        relative = 100 * self.gaps[["before", "reached"]].sub(
            self.gaps["target"], axis=0
        ).div(size, axis=0)
        relative = relative.iloc[
            np.sort(np.argsort(-relative.abs().max(axis=1).to_numpy())[:_MAX_PLOTTED])
        ]
        for column, label, marker in (
            ("before", "before its step", "x"),
            ("reached", "final", "o"),
        ):
            gaps.plot(
                relative[column].to_numpy(), range(len(relative)), marker, label=label
            )
        names = [" = ".join(filter(None, label[1:])) for label in relative.index]
        gaps.set_yticks(range(len(names)), names, parse_math=False)
        gaps.axvline(0, color="grey", linewidth=0.8)
        gaps.set(xlabel="Gap to the control, %")
        gaps.legend(fontsize="small")
        return figure
