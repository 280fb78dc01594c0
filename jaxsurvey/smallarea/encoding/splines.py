"""Low-rank spline bases, whose coefficients are penalised as random effects."""

from collections.abc import Callable

import numpy as np
lazy from scipy.cluster.vq import kmeans
lazy from scipy.spatial.distance import cdist
lazy from scipy.special import xlogy

from jaxsurvey.core.errors import DataError

_MAX_CLUSTERED_POINTS = 5000


def build_basis(
    sample: np.ndarray, knot_count: int
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a map from points (row, coordinate) to basis values (column, row).

    One coordinate gives a linear spline, and two give a thin plate spline.
    """
    distinct = np.unique(sample, axis=0)
    knot_count = min(knot_count, len(distinct) // 4)
    if knot_count < 3:
        raise DataError(
            f"`spline` needs at least 12 distinct values, not {len(distinct)}."
        )
    scale = np.sqrt(distinct.var(0).sum())
    if sample.shape[1] == 1:
        knots = np.quantile(distinct, np.arange(1, knot_count + 1) / (knot_count + 1))
        return lambda points: np.maximum(points.T - knots[:, None], 0) / scale

    subset = distinct[:: max(1, len(distinct) // _MAX_CLUSTERED_POINTS)]
    start = subset[np.linspace(0, len(subset) - 1, knot_count).astype(int)]
    knots = kmeans(subset, start, thresh=1e-4 * scale)[0]

    def compute_radial_basis(points: np.ndarray) -> np.ndarray:
        squares = cdist(knots, points, "sqeuclidean") / scale**2
        return xlogy(squares, squares) / 2

    values, vectors = np.linalg.eigh(compute_radial_basis(knots))  # it is indefinite
    inverse_root = (vectors / np.sqrt(np.abs(values))).T
    return lambda points: inverse_root @ compute_radial_basis(points)
