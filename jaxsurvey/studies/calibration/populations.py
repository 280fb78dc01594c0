"""The scenarios of the calibration study, on a synthetic frame or a user's."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaincinv, ndtri

UNITS = 20_000


class Recipe(NamedTuple):
    about: str
    curvature: float = 0.0  # of the synthetic outcome
    square: bool = False  # whether x squared is a control too
    total_factor: float = 1.0
    stratified: bool = False
    weighted: bool = True


RECIPES = {
    "correct": Recipe("A linear outcome, right weights and right totals"),
    "omitted_square": Recipe("A curved outcome, so skewed residuals", 0.5),
    "square_included": Recipe(
        "The same, calibrated on the square too", 0.5, square=True
    ),
    "total_plus_2pct": Recipe("The control totals 2% too high", total_factor=1.02),
    "stratified_right_weights": Recipe(
        "Four fifths of the sample from the upper half", 0.5, stratified=True
    ),
    "stratified_wrong_weights": Recipe(
        "The same, analysed as a simple random sample",
        0.5,
        stratified=True,
        weighted=False,
    ),
    "stratified_wrong_weights_true_model": Recipe(
        "The same, with a linear outcome", stratified=True, weighted=False
    ),
}
FRAME_RECIPES = {
    "simple_random": Recipe("A simple random sample, right weights and right totals"),
    **{
        name: RECIPES[name]
        for name in (
            "total_plus_2pct",
            "stratified_right_weights",
            "stratified_wrong_weights",
        )
    },
}


class Setting(NamedTuple):
    """A frame sorted by stratum, how it is sampled, and what the analyst believes."""

    x: Any  # (unit, control)
    y: Any
    totals: Any
    counts: Any
    sizes: Any
    weighted: Any


def synthetic(recipe: Recipe) -> tuple[np.ndarray, np.ndarray]:
    """y = 1 + 2x + curvature x^2 + e, on quantiles of Gamma(2) and the normal."""
    place = np.arange(UNITS)
    x = gammaincinv(2, (place + 0.5) / UNITS)
    noise = ndtri((7919 * place % UNITS + 0.5) / UNITS)
    # Without the square its column is zero, so that all scenarios compile alike.
    return np.column_stack(
        [x, x * x * recipe.square]
    ), 1 + 2 * x + recipe.curvature * x * x + noise


def setting(recipe: Recipe, x: np.ndarray, y: np.ndarray, n: int) -> Setting:
    order, units = np.argsort(x[:, 0], kind="stable"), len(y)
    totals = np.r_[units, recipe.total_factor * x.sum(0)]
    counts, sizes = np.array([units, 0]), np.array([n, 0])
    if recipe.stratified:
        counts = np.array([units // 2, units - units // 2])
        upper = min(n - max(n // 5, 2), counts[1])
        sizes = np.array([n - upper, upper])
    return Setting(
        np.column_stack([np.ones(units), x[order]]),
        y[order],
        totals,
        counts,
        sizes,
        recipe.weighted,
    )
