"""Diagnostic plots of a small area model."""

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure
lazy from scipy.special import ndtri


def plot_diagnostics(residuals: np.ndarray, areas: pd.DataFrame) -> Figure:
    """Plot standardised `residuals`, shrinkage, and coefficients of variation."""
    figure = Figure(figsize=(12, 4), layout="constrained")
    normal, shrinkage, errors = figure.subplots(1, 3)
    quantiles = ndtri((np.arange(len(residuals)) + 0.5) / len(residuals))
    normal.plot(quantiles, np.sort(residuals), ".")
    normal.set(xlabel="Normal quantile", ylabel="Standardised residual")
    shrinkage.plot(areas["direct"].to_numpy(), areas["prediction"].to_numpy(), ".")
    shrinkage.set(xlabel="Direct estimate", ylabel="Prediction")
    for axes, center in (normal, 0), (shrinkage, areas["prediction"].mean()):
        axes.axline((center, center), slope=1, color="grey", linewidth=0.8)
    for label, estimate, mse in (
        ("direct", "direct", "direct_variance"),
        ("model", "prediction", "mse"),
    ):
        variation = 100 * np.sqrt(areas[mse]) / areas[estimate].abs()
        errors.plot(np.sort(variation), ".", label=label)
    errors.set(xlabel="Areas, in order", ylabel="Coefficient of variation, %")
    errors.legend()
    return figure
