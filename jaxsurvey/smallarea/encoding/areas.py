"""Encode direct estimates and a table of areas as an `AreaModel`."""

from typing import Any, NamedTuple

import numpy as np

from jaxsurvey.core.errors import DataError, SurveyError
from jaxsurvey.core.padding import compute_padded_length, pad
from jaxsurvey.designs.variance_smoothing import DomainSampling, smooth_variances
from jaxsurvey.smallarea.encoding.tables import AreaIndex, Labels
from jaxsurvey.smallarea.likelihood.area_model import AreaModel
from jaxsurvey.smallarea.scales import SCALES
from jaxsurvey.tables import formulas

_TRANSFORMS = {
    "identity": np.asarray,
    "log": np.log,
    "logit": lambda share: np.log(share / (1 - share)),
    "arcsine": lambda share: np.arcsin(np.sqrt(share)),
}


class DirectEstimates(NamedTuple):
    """Estimates and sampling variances by area, with NaN where there are none."""

    y: np.ndarray
    variance: np.ndarray
    is_census: np.ndarray
    sampling: DomainSampling | None = None  # if the variances are smoothed
    is_share: bool = False


def get_area_column(direct: Any) -> str:
    """The column by which the result `direct` was estimated."""
    if not hasattr(direct, "summarize_sampling") or direct.estimate.index.name is None:
        raise SurveyError(
            "`direct` must be the result of js.mean or js.proportion, for one "
            "variable and by one column."
        )
    return str(direct.estimate.index.name)


def read_columns(areas: AreaIndex, outcome: str, variance: str) -> DirectEstimates:
    """Read direct estimates and their variances from the area table."""
    y, variances = (
        areas.table.get_numbers(name, allow_missing=True)
        for name in (outcome, variance)
    )
    return DirectEstimates(y, variances, np.zeros(len(y), bool))


def read_summary(areas: AreaIndex, direct: Any, smooth: bool) -> DirectEstimates:
    """Align the domain means `direct` with the area table."""
    is_estimated = direct.estimate.notna().to_numpy()
    indices = areas.match_labels(direct.estimate.index[is_estimated])

    def align(values: Any, fill: float) -> np.ndarray:
        aligned = np.full(len(areas.labels), fill)
        aligned[indices] = np.asarray(values)[is_estimated]
        return aligned

    y = align(direct.estimate, np.nan)
    try:
        sampling = direct.summarize_sampling()
    except SurveyError:
        if smooth:
            raise
        # Totals and ratios cannot be smoothed, but their own variances can be used.
        return DirectEstimates(y, align(direct.se**2, np.nan), np.zeros(len(y), bool))
    is_census = align(sampling.variance_factors, 1.0) < 1e-14
    if sampling.is_share:  # rounding can leave a share of one just outside [0, 1]
        y = np.where(np.abs(y - 0.5) < 0.5 + 1e-12, np.clip(y, 0, 1), y)
    variances = smooth_variances(sampling) if smooth else direct.se**2
    aligned = DomainSampling(*(align(each, 0.0) for each in sampling[:-1]), None)
    return DirectEstimates(
        y,
        np.where(is_census, 0.0, align(variances, np.nan)),
        is_census,
        aligned._replace(variance_factors=aligned.variance_factors * ~is_census)
        if smooth
        else None,
        sampling.is_share,
    )


def _check_estimates(
    areas: AreaIndex, direct: DirectEstimates, is_sampled: np.ndarray
) -> None:
    variance = direct.variance
    areas.raise_if_invalid(
        is_sampled & np.isnan(variance), "has an estimate but no sampling variance"
    )
    areas.raise_if_invalid(variance < 0, "has a negative sampling variance")
    is_zero = is_sampled & (variance <= 1e-20 * np.nanmax(variance, initial=0))
    areas.raise_if_invalid(
        is_zero & ~direct.is_census,
        "has a sampling variance of zero",
        "That would make its estimate exact. Smooth the variances, as `direct` does."
        if direct.sampling is None
        else "The outcome does not vary within any area.",
    )
    if is_sampled.any() and is_zero[is_sampled].all():
        raise DataError(
            "Every sampled area is a census, so `direct` is exact. To predict other "
            "areas, fit a regression with js.glm."
        )


def _transform_estimates(
    areas: AreaIndex,
    direct: DirectEstimates,
    scale: str,
    threshold: float | None,
    is_censored: np.ndarray,
    transformed_variance: bool,
) -> tuple[np.ndarray, np.ndarray, Any]:
    """The estimates, variances and threshold of a model of transformed estimates."""
    y, variance, transform = direct.y, direct.variance, _TRANSFORMS[scale]
    lower, upper = SCALES[scale].bounds
    if threshold is not None and not lower < threshold < upper:
        raise SurveyError(f"The threshold {threshold} is outside the {scale} scale.")
    y = np.where(is_censored, threshold or 0, y)
    with np.errstate(all="ignore"):
        transformed = transform(y)
    areas.raise_if_invalid(
        ~np.isnan(y) & ~np.isfinite(transformed),
        f"has a direct estimate outside the {scale} scale",
        "Give variances on the original scale, or set `censored_below`.",
    )
    if scale == "identity" or transformed_variance:
        return (
            transformed,
            variance,
            None if threshold is None else float(transform(threshold)),
        )
    if scale != "log":
        raise SurveyError(
            f"The {scale} of a noisy share is biased, and a threshold needs it. Omit "
            "the threshold, since estimates of 0 and 1 are allowed without one."
        )
    relative = variance / y**2
    if (sampling := direct.sampling) is not None:
        squares = np.nan_to_num(direct.y) ** 2
        squares -= sampling.variance_factors * sampling.unit_variances
        relative = smooth_variances(sampling, squares)
    # The log of an unbiased lognormal estimate is too low by half its variance.
    variance = np.log1p(relative)
    offset = np.nan_to_num(variance) / 2
    return transformed + offset, variance, np.log(threshold or 1) + offset


def encode_areas(
    formula: str,
    areas: AreaIndex,
    direct: DirectEstimates,
    *,
    method: str,
    scale: str,
    threshold: float | None,
    transformed_variance: bool,
) -> tuple[AreaModel, np.ndarray, DomainSampling | None, Labels]:
    """Build the padded inputs of `compute_estimates`, and the result's labels."""
    y, variance, sampling = direct.y, direct.variance, None
    is_censored = np.zeros(len(y), bool)
    if threshold is not None:
        is_censored = (y < threshold) | (np.isnan(y) & ~np.isnan(variance))
        areas.raise_if_invalid(
            is_censored & direct.is_census,
            "is a census below the threshold",
            "Its mean is known, so omit the threshold.",
        )
    is_observed = ~np.isnan(y) & ~is_censored
    is_sampled = is_observed | is_censored
    _check_estimates(areas, direct, is_sampled)

    row_count, all_rows = compute_padded_length(len(y)), np.ones(len(y), bool)
    predictors = formulas.parse_model_formula(formula)[1]
    encoder, columns = formulas.Encoder.fit(predictors, areas.table, all_rows)
    x, uncentering = formulas.build_centred_matrix(
        columns, all_rows, row_count, encoder.intercept
    )
    minimum = len(x) + (5 if method == "bayes" else 2)
    if is_observed.sum() < minimum:
        raise DataError(
            f"This model needs {minimum} areas with an estimate, and has "
            f"{is_observed.sum()}."
        )

    if scale == "identity" or transformed_variance or threshold is not None:
        y, variance, threshold = _transform_estimates(
            areas, direct, scale, threshold, is_censored, transformed_variance
        )
    else:
        lower, upper = SCALES[scale].bounds
        areas.raise_if_invalid(
            (y < lower) | (y > upper),
            f"has a direct estimate outside the {scale} scale",
            'Use scale="identity".',
        )
        if direct.sampling is not None:
            padded = (pad(each, row_count, 0) for each in direct.sampling[:-1])
            sampling = DomainSampling(*padded, None)
    filler = y[is_observed][0] if threshold is None else threshold - 1 - abs(threshold)
    model = AreaModel(
        x.T,
        pad(np.where(is_sampled, variance, np.nanmax(variance)), row_count),
        pad(is_sampled, row_count, 0, float),
        pad(threshold, row_count) if isinstance(threshold, np.ndarray) else threshold,
        "reml" if method == "bayes" else method,
    )
    area_columns = {
        "direct": direct.y,
        "direct_variance": direct.variance,
        "status": np.select(
            [is_censored, is_sampled], ["censored", "sampled"], "unsampled"
        ),
    }
    title = f"Fay-Herriot: {formula} ({method}"
    title += ")" if scale == "identity" else f", {scale} scale)"
    labels = Labels(title, encoder, uncentering, ["area"], areas, area_columns)
    return model, pad(np.where(is_observed, y, filler), row_count), sampling, labels
