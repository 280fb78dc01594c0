"""What a likelihood-ratio test needs from a fitted model of any family."""

from typing import Any, NamedTuple

import numpy as np


class LikelihoodSummary(NamedTuple):
    """A fit in centred columns, whose coefficients are `uncentring_matrix @ theta`.

    Attributes
    ----------
    settings
        What two models must share to be nested, by name: the family, the outcome's
        values and so on.
    weights
        The padded weights, zero in unused rows.
    x, column_names
        The model matrix with axes (column, row), zero in unused rows. If the model
        absorbs a constant, each column sums to zero.
    predictor_count
        The number of linear predictors. `theta` holds each one's coefficients in turn,
        and then any thresholds.
    kernel, information
        The weighted log-likelihood at a dispersion of 1, up to a constant, and its
        negative Hessian in `theta`.
    loglik, dispersion
        The complete weighted log-likelihood, and the dispersion that it uses.
    """

    settings: dict[str, Any]
    weights: np.ndarray
    x: np.ndarray
    column_names: list[str]
    predictor_count: int
    uncentring_matrix: np.ndarray
    kernel: float
    information: np.ndarray
    loglik: float
    dispersion: float
