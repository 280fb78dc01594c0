"""Encode a census for poverty mapping, without links to the sample."""

import numpy as np

from jaxsurvey.core.errors import DataError
from jaxsurvey.core.padding import allocate_aligned, compute_padded_length, pad
from jaxsurvey.designs.design import Design
from jaxsurvey.designs.variance_smoothing import (
    estimate_clustering,
    read_sampling_structure,
)
from jaxsurvey.smallarea.encoding.tables import compute_residuals
from jaxsurvey.smallarea.indicators.arrays import Census, CensusRows
from jaxsurvey.smallarea.likelihood.unit_model import UnitModel

# The range of predicted values in a cell, in residual standard deviations. Merging a
# cell's units removes about 0.25^2 / 12, or 0.5%, of the variance of their values.
_CELL_WIDTH = 0.25
_MAX_DESIGN_EFFECT = 1.25


def _match_sample(
    keys: np.ndarray, ends: np.ndarray, sample_keys: np.ndarray
) -> np.ndarray:
    """Give each sampled unit a census row of its own, at or next to its sort key.

    A key's integer part is the area. `keys` is sorted, and area d ends at `ends[d]`.
    """
    sample_keys = np.sort(sample_keys)
    area, rank = sample_keys.astype(int), np.arange(len(sample_keys))
    latest = (ends - np.cumsum(np.bincount(area, minlength=len(ends))))[area]
    offsets = np.minimum(np.searchsorted(keys, sample_keys) - rank, latest)
    return np.maximum.accumulate(offsets) + rank


def _pad_rows(x: np.ndarray, area: np.ndarray, counts: np.ndarray) -> CensusRows:
    """`x` has axes (column, row), and is already padded."""
    return CensusRows(x.T, pad(area, x.shape[1], 0), pad(counts, x.shape[1], 0, float))


def encode_census(
    model: UnitModel,
    y: np.ndarray,
    sample_columns: list[np.ndarray],
    columns: list[np.ndarray],
    area: np.ndarray,
    centers: np.ndarray,
    contains_sample: bool,
) -> Census:
    """Sort the census by area and predicted value, and remove the sample from it.

    The predictor depends on a unit only through its area and x'beta. Removing a row
    with the same covariates as a sampled unit is therefore as good as a link.
    """
    sample_area = model.area[: len(y)]
    beta, residuals = compute_residuals(model.x[: len(y)], y)
    sums = np.bincount(sample_area, residuals)[sample_area]
    residual_sd = (residuals - sums / np.bincount(sample_area)[sample_area]).std()
    # The same elementwise operations give equal rows of both tables equal values.
    values, sample_values = (
        sum(b * (column - c) for b, column, c in zip(beta, each, centers, strict=True))
        for each in (columns, sample_columns)
    )
    origin, span = values.min(), 2 * np.ptp(values) or 1.0
    keys, sizes = area + (values - origin) / span, np.bincount(area)
    order = np.argsort(keys)
    if contains_sample:
        sample_keys = sample_area + np.clip((sample_values - origin) / span, 0, 0.5)
        order = np.delete(
            order, _match_sample(keys[order], sizes.cumsum(), sample_keys)
        )

    x = allocate_aligned((len(columns), compute_padded_length(len(order))))
    x[:, len(order) :] = 0
    for row, column, center in zip(x, columns, centers, strict=True):
        np.subtract(column[order], center, out=row[: len(order)])
    area = area[order]
    cell = (values[order] - origin) // max(_CELL_WIDTH * residual_sd, 1e-12 * span)
    starts = np.flatnonzero(
        (np.diff(cell, prepend=-1) != 0) | (np.diff(area, prepend=-1) != 0)
    )
    counts = np.diff(starts, append=len(order))
    cell_means = np.add.reduceat(x, starts, 1) / counts
    return Census(
        _pad_rows(x, area, np.ones(len(order))),
        _pad_rows(
            pad(cell_means, compute_padded_length(len(starts)), 0), area[starts], counts
        ),
        pad(sizes, len(model.means), 1, float),
        float(contains_sample),
    )


def check_clustering(
    design: Design, row_mask: np.ndarray, model: UnitModel, y: np.ndarray
) -> None:
    """Refuse a design whose clusters within areas add variance that the model lacks."""
    clustering = estimate_clustering(
        read_sampling_structure(design).select_rows(row_mask),
        model.area[: len(y)],
        len(model.means),
        compute_residuals(model.x[: len(y)], y)[1],
    )
    if not (df := clustering.df.sum()):
        return
    is_sampled = clustering.independent_factors > 0
    design_effect = np.mean(
        clustering.uncorrected_factors[is_sampled]
        / clustering.independent_factors[is_sampled]
    )
    # The second limit is three standard errors above one.
    if design_effect > max(_MAX_DESIGN_EFFECT, 1 + 3 * np.sqrt(2 / df)):
        raise DataError(
            f"The clusters within areas have a design effect of {design_effect:.2f}, "
            "which the nested-error model lacks, so its MSE would be too small. Add "
            "covariates that explain the clusters, or pass the direct estimates of "
            "the indicator to `fay_herriot`."
        )
