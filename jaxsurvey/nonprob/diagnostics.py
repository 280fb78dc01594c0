"""Diagnostics of how well the weighted volunteers resemble the reference."""

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure
lazy from matplotlib.ticker import LogLocator

from jaxsurvey.core.errors import SurveyError, check_count
from jaxsurvey.nonprob.model import FittedModel
from jaxsurvey.tables.centring import centres
from jaxsurvey.tables.estimate import Tabular

_MAX_PLOTTED_COLUMNS = 40


class ParticipationDiagnostics(Tabular):
    """Sizes and extreme weights; see also `balance`, `classes` and `plot`."""

    title = "Participation weights"

    def __init__(self, fitted: FittedModel) -> None:
        self._matrices = fitted.model.matrices
        self._has_sample = fitted.model.samples.totals is None
        self._padded_weights = fitted.arrays.weights, fitted.get_reference_weights()
        volunteer_weights, reference_weights = self._padded_weights
        self._weights = volunteer_weights[volunteer_weights != 0]
        row_mask = reference_weights != 0
        self._reference_weights = reference_weights[row_mask]
        self._reference_probability = fitted.predict_reference_probability()[row_mask]

    def to_frame(self) -> pd.DataFrame:
        weights, reference_size = self._weights, self._reference_weights.sum()
        # Both samples' probabilities for one cell may differ by rounding.
        is_below = self._reference_probability * weights.max() < 1 - 1e-12
        values = {
            "volunteers": len(weights),
            "effective size": weights.sum() ** 2 / (weights @ weights),
            "population size": weights.sum(),
            "reference's size": reference_size,
            "ratio of sizes": weights.sum() / reference_size,
            "largest weight": weights.max(),
            "probabilities above one": (weights < 1).sum(),
            "population share below all volunteers": (
                self._reference_weights[is_below].sum() / reference_size
            ),
        }
        return pd.Series(values, name="value").round(4).to_frame()

    @property
    def balance(self) -> pd.DataFrame:
        """Each column's means, and their differences from the reference in SDs."""
        matrices, (weights, reference_weights) = self._matrices, self._padded_weights
        volunteer_x, reference_x = matrices.x
        samples = {
            "volunteers": (volunteer_x, 1.0 * (weights != 0)),
            "weighted": (volunteer_x, weights),
            "reference": (reference_x, reference_weights),
        }
        means = {name: x @ w / w.sum() for name, (x, w) in samples.items()}
        basis = "reference" if self._has_sample else "weighted"
        x, w = samples[basis]
        variances = [
            (column - mean) ** 2 @ w / w.sum()
            for column, mean in zip(x, means[basis], strict=True)
        ]
        sd = pd.Series(np.sqrt(variances), matrices.names)
        table = pd.DataFrame(means, matrices.names)
        table = table.add(centres(matrices.uncentring_matrix), axis=0)
        for name, sample in (("gap_before", "volunteers"), ("gap_after", "weighted")):
            table[name] = (table[sample] - table["reference"]) / sd
        return table.drop("Intercept", errors="ignore")

    def classes(self, count: int = 5) -> pd.DataFrame:
        """Compare the samples within classes of the fitted probability.

        Parameters
        ----------
        count
            The number of classes, which hold equal shares of the volunteers.

        Returns
        -------
        DataFrame
            Each class's totals. Under a correct model each `ratio` is near 1.
            `class_weight` is the weight that does not depend on the link.

        Raises
        ------
        SurveyError
            If the reference is a set of totals.
        """
        if not self._has_sample:
            raise SurveyError("Propensity classes need a reference sample, not totals.")
        shares = np.linspace(0, 1, check_count("count", count, maximum=1000) + 1)[1:]
        probability = 1 / self._weights
        bounds = np.unique(np.quantile(probability, shares, method="inverted_cdf"))

        def sum_by_class(
            probability: np.ndarray, values: np.ndarray | None = None
        ) -> np.ndarray:
            index = np.searchsorted(bounds[:-1] * (1 + 1e-12), probability)
            return np.bincount(index, values, len(bounds))

        totals = {
            "volunteers": sum_by_class(probability),
            "weighted": sum_by_class(probability, self._weights),
            "reference": sum_by_class(
                self._reference_probability, self._reference_weights
            ),
        }
        table = pd.DataFrame(totals, pd.Index(bounds, name="probability up to"))
        return table.assign(
            ratio=table["weighted"] / table["reference"],
            class_weight=table["reference"] / table["volunteers"],
        )

    def plot(self) -> Figure:
        """Plot the overlap of the fitted probabilities and the columns' balance."""
        figure = Figure(figsize=(11, 5), layout="constrained")
        overlap, balance = figure.subplots(1, 2)
        groups = {
            "volunteers": (1 / self._weights, np.ones(len(self._weights))),
            "weighted": (1 / self._weights, self._weights),
        }
        if self._has_sample:
            groups["reference"] = self._reference_probability, self._reference_weights
        pooled = np.concatenate([values for values, _ in groups.values()])
        edges = np.geomspace(0.99 * pooled.min(), 1.01 * pooled.max(), 31)
        for name, (values, w) in groups.items():
            overlap.hist(
                values, edges, weights=w / w.sum(), histtype="step", label=name
            )
        overlap.set(
            xscale="log", xlabel="Fitted participation probability", ylabel="Share"
        )
        overlap.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        overlap.xaxis.set_major_formatter("{x:g}")
        overlap.minorticks_off()
        overlap.legend()

        differences = self.balance[["gap_before", "gap_after"]]
        order = np.argsort(differences.abs().max(axis=1).to_numpy())
        differences = differences.iloc[order[-_MAX_PLOTTED_COLUMNS:]]
        positions = range(len(differences))
        for column, label, marker in zip(
            differences, ("volunteers", "weighted"), "xo", strict=True
        ):
            balance.plot(differences[column].to_numpy(), positions, marker, label=label)
        balance.set_yticks(positions, differences.index, parse_math=False)
        balance.axvline(0, color="grey", linewidth=0.8)
        balance.set(xlabel="Difference from the reference, in standard deviations")
        balance.legend()
        return figure
