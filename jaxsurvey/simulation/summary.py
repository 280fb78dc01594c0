"""Summaries of replicates, kept as moments that merge one partition at a time."""

from collections.abc import Mapping, Sequence
from itertools import combinations_with_replacement
from math import prod
from typing import Any, NamedTuple

import numpy as np

from jaxsurvey.core.status import Status

STORED = ("estimate", "se", "lower", "upper", "truth")
STATUS = "status_code"
# The measures whose Monte Carlo error shrinks with every added replicate.
MEASURES = (
    "bias",
    "rmse",
    "coverage",
    "width",
    "relative_rmse",
    "rejection",
    "se_ratio",
    "relative_bias",
)
FAILURE_COLUMNS = {each: f"failed_{each.name.lower()}" for each in Status if each}
COLUMNS = frozenset(
    {"scenario_id", "estimator", "replicate", "replicates", "failed", "failure_cause"}
    | {*STORED, STATUS, *FAILURE_COLUMNS.values()}
    | {name + end for name in (*MEASURES, "median_error") for end in ("", "_mcse")}
)
_DETAIL_PREFIX = "detail "
_MEDIAN_VALUE_COUNT, _MEDIAN_MIN_REPLICATES, _MEDIAN_MAX_REPLICATES = 2**22, 200, 10**5

# The axes are (scenario, estimator, replicate); a detail has one more before the last.
Columns = Mapping[str, Any]


class Moments(NamedTuple):
    """Means and centred cross-products of a few variables, over the last axis."""

    size: np.ndarray
    mean: np.ndarray  # (variable, ...)
    scatter: np.ndarray  # (variable, variable, ...)

    @classmethod
    def from_values(cls, variables: Sequence[Any], mask: Any) -> Moments:
        """Compute with NumPy, or with JAX if the arrays are on a device."""
        xp = mask.__array_namespace__()
        is_complete = xp is np and mask.all()
        size = np.full(mask.shape[:-1], mask.shape[-1]) if is_complete else mask.sum(-1)

        def apply_mask(values: Any) -> Any:
            if is_complete:
                return np.broadcast_to(values, mask.shape)
            return xp.where(mask, values, 0.0)

        means = [apply_mask(each).sum(-1) / xp.maximum(size, 1) for each in variables]
        centred = [
            apply_mask(values - mean[..., None])
            for values, mean in zip(variables, means, strict=True)
        ]
        indices = range(len(centred))
        products = {
            (i, j): _sum_products(centred[i], centred[j])
            for i, j in combinations_with_replacement(indices, 2)
        }
        scatter = [[products[min(i, j), max(i, j)] for i in indices] for j in indices]
        return cls(size, xp.asarray(means), xp.asarray(scatter))

    @classmethod
    def from_counts(cls, counts: Any) -> Moments:
        """Wrap counts as the moments of no variable."""
        xp = counts.__array_namespace__()
        return cls(
            counts, xp.zeros((0, *counts.shape)), xp.zeros((0, 0, *counts.shape))
        )

    def merge(self, other: Moments) -> Moments:
        """Apply Chan, Golub and LeVeque's update, which has no cancellation."""
        xp, size = other.mean.__array_namespace__(), self.size + other.size
        share, step = other.size / xp.maximum(size, 1), other.mean - self.mean
        between = step[:, None] * step * (self.size * share)
        mean = xp.where(
            xp.isfinite(step), self.mean + share * step, self.mean + other.mean
        )
        return Moments(size, mean, self.scatter + other.scatter + between)

    @property
    def average(self) -> np.ndarray:
        return np.where(self.size > 0, self.mean, np.nan)

    @property
    def covariance(self) -> np.ndarray:
        return self.scatter / np.where(self.size > 1, self.size - 1, np.nan)

    @property
    def mcse(self) -> np.ndarray:
        """The Monte Carlo error of the first variable's mean."""
        return np.sqrt(self.covariance[0, 0] / self.size)


MomentsByMeasure = dict[str, Moments]
type MomentShapes = Mapping[str, Sequence[Sequence[int]]]


class Summary(NamedTuple):
    """What is kept of a range of replicates, even if their rows are not.

    `errors` has the errors of those replicates that enter the median, in pieces.
    `first_rows` stacks the `STORED` columns of the first few replicates, for a study
    whose code can be checked only by running it again.
    """

    moments: MomentsByMeasure
    errors: tuple[np.ndarray, ...] = ()
    first_rows: np.ndarray | None = None


def count_median_replicates(row_count: int) -> int:
    """Medians do not merge, so they use only as many replicates as memory allows."""
    count = _MEDIAN_VALUE_COUNT // row_count
    return min(max(count, _MEDIAN_MIN_REPLICATES), _MEDIAN_MAX_REPLICATES)


def _sum_products(left: Any, right: Any) -> Any:
    """Sum over the last axis. XLA fuses a product, where NumPy would allocate it."""
    if isinstance(left, np.ndarray):
        return np.einsum("...r,...r", left, right)
    return (left * right).sum(-1)


def get_shapes(moments: MomentsByMeasure) -> MomentShapes:
    return {name: [array.shape for array in moments[name]] for name in sorted(moments)}


def pack_moments(moments: MomentsByMeasure) -> Any:
    """Concatenate all moments into one vector, in the order of `get_shapes`."""
    arrays = [array.ravel() for name in sorted(moments) for array in moments[name]]
    return moments["error"].mean.__array_namespace__().concatenate(arrays, dtype=float)


def unpack_moments(values: Any, shapes: MomentShapes) -> MomentsByMeasure:
    moments, start = {}, 0
    for name, field_shapes in shapes.items():
        arrays = []
        for shape in field_shapes:
            arrays.append(values[start : start + prod(shape)].reshape(shape))
            start += prod(shape)
        moments[name] = Moments(arrays[0].astype(int), *arrays[1:])
    return moments


@np.errstate(all="ignore")
def compute_moments(columns: Columns, baseline: int, null: float) -> MomentsByMeasure:
    """Compute the moments of the replicates whose error is not NaN."""
    estimate, se, lower, upper, truth = (columns[name] for name in STORED)
    error = estimate - truth
    squared, width = error * error, upper - lower
    xp = error.__array_namespace__()
    ok = ~xp.isnan(error)
    has_interval = ok & ~xp.isnan(width)
    reference = slice(baseline, baseline + 1)
    variables = {
        "error": ([error], ok),
        "squared": ([squared], ok),
        "paired": ([squared, squared[:, reference]], ok & ok[:, reference]),
        "spread": ([se * se, error, squared], ok & ~xp.isnan(se)),
        "covered": ([is_covered(lower, upper, truth)], has_interval),
        "rejected": ([~is_covered(lower, upper, null)], has_interval),
        "width": ([width], has_interval),
        "truth": ([truth], ~xp.isnan(truth)),
    }
    for name in list_details(columns):
        mask = ok[:, :, None] & ~xp.isnan(columns[name])
        variables[_DETAIL_PREFIX + name] = [columns[name]], mask
    moments = {name: Moments.from_values(*each) for name, each in variables.items()}
    if STATUS in columns:
        status = columns[STATUS]
        if xp is np and not status.any():
            counts = np.zeros((len(FAILURE_COLUMNS), *status.shape[:-1]), int)
        else:
            counts = xp.stack([(status == int(c)).sum(-1) for c in FAILURE_COLUMNS])
        moments["failures"] = Moments.from_counts(counts)
    return moments


def list_details(columns: Columns) -> list[str]:
    return sorted(columns.keys() - {*STORED, STATUS})


def is_covered(lower: Any, upper: Any, value: Any) -> Any:
    # An exact estimate has an interval of width zero, and rounding must not fail it.
    tolerance = abs(value) * (64 * np.finfo(float).eps)
    return (lower <= value + tolerance) & (value - tolerance <= upper)


@np.errstate(all="ignore")
def merge_moments(
    earlier: MomentsByMeasure, later: MomentsByMeasure
) -> MomentsByMeasure:
    """A measure that one side lacks, as an older partition can, is the other's."""
    merged = earlier | later
    for name in earlier.keys() & later.keys():
        if earlier[name].size.shape == later[name].size.shape:
            merged[name] = earlier[name].merge(later[name])
    return merged


def merge_summaries(earlier: Summary | None, later: Summary) -> Summary:
    if earlier is None:
        return later
    moments = merge_moments(earlier.moments, later.moments)
    return Summary(moments, earlier.errors + later.errors, earlier.first_rows)


def _compute_relative_rmse(paired: Moments) -> tuple[np.ndarray, np.ndarray]:
    """The ratio of RMSEs where both succeeded, and its delta-method error."""
    own, baseline = paired.average
    quotient, cov = own / baseline, paired.covariance
    variance = cov[0, 0] - 2 * quotient * cov[0, 1] + quotient**2 * cov[1, 1]
    error = np.sqrt(np.maximum(variance, 0) / paired.size) / baseline
    return np.sqrt(quotient), np.where(error == 0, 0.0, error / (2 * np.sqrt(quotient)))


def _compute_se_ratio(moments: Moments) -> tuple[np.ndarray, np.ndarray]:
    """The root mean squared standard error over the errors' deviation, likewise."""
    (mean_variance, bias, _), cov = moments.average, moments.covariance
    ratio = np.sqrt(mean_variance / cov[1, 1])
    gradient = np.array([1 / mean_variance, 2 * bias / cov[1, 1], -1 / cov[1, 1]]) / 2
    variance = np.einsum("i...,ij...,j...->...", gradient, cov, gradient)
    return ratio, ratio * np.sqrt(np.maximum(variance, 0) / moments.size)


def _compute_proportion(events: Moments) -> tuple[np.ndarray, np.ndarray]:
    proportion = events.average[0]
    return proportion, np.sqrt(proportion * (1 - proportion) / events.size)


def _compute_median(
    pieces: Sequence[np.ndarray], shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """The median, and its error from the order statistics of a 95% interval."""
    errors = np.concatenate([*pieces, np.full((*shape, 1), np.nan)], -1)
    errors.sort()  # NaN comes last
    count = (~np.isnan(errors)).sum(-1, keepdims=True)

    def take_rank(rank: np.ndarray) -> np.ndarray:
        index = np.clip(rank, 0, np.maximum(count - 1, 0)).astype(int)
        return np.take_along_axis(errors, index, -1)[..., 0]

    middle, margin = (count - 1) / 2, 1.96 * np.sqrt(count) / 2
    median = (take_rank(np.floor(middle)) + take_rank(np.ceil(middle))) / 2
    width = take_rank(np.rint(middle + margin)) - take_rank(np.rint(middle - margin))
    return median, np.where(count[..., 0] > 1, width / (2 * 1.96), np.nan)


def _count_failures(moments: MomentsByMeasure, failed: np.ndarray) -> dict[str, Any]:
    """Count by cause. A failure without a status code is a value that is not finite."""
    counts = moments["failures"].size if "failures" in moments else ()
    by_cause: dict[Status, Any] = dict(zip(FAILURE_COLUMNS, counts, strict=False))
    by_cause.pop(Status.NOT_FINITE, None)
    by_cause[Status.NOT_FINITE] = failed - sum(by_cause.values())
    return {
        column: by_cause.get(cause, 0 * failed)
        for cause, column in FAILURE_COLUMNS.items()
    }


@np.errstate(all="ignore")
def compute_measures(summary: Summary, replicate_count: int) -> dict[str, np.ndarray]:
    """Compute the numeric columns, with a row for each scenario and estimator."""
    moments = summary.moments
    error, squared, width = (moments[name] for name in ("error", "squared", "width"))
    rmse, truth = np.sqrt(squared.average[0]), moments["truth"].average[0]
    divisor = np.where(truth == 0, np.nan, truth)
    column_sets = [
        {
            "bias": (error.average[0], error.mcse),
            "rmse": (rmse, np.where(squared.mcse == 0, 0.0, squared.mcse / (2 * rmse))),
            "coverage": _compute_proportion(moments["covered"]),
            "width": (width.average[0], width.mcse),
        },
        {
            "relative_rmse": _compute_relative_rmse(moments["paired"]),
            "rejection": _compute_proportion(moments["rejected"]),
            "se_ratio": _compute_se_ratio(moments["spread"]),
        },
        {
            "relative_bias": (error.average[0] / divisor, error.mcse / abs(divisor)),
            "median_error": _compute_median(summary.errors, rmse.shape),
        },
    ]
    failed = replicate_count - error.size
    columns = {"replicates": np.full(rmse.shape, replicate_count), "failed": failed}
    for measures in column_sets:
        if measures is column_sets[-1]:  # earlier columns keep their positions
            columns["truth"] = truth
        columns |= {name: value for name, (value, _) in measures.items()}
        columns |= {f"{name}_mcse": mcse for name, (_, mcse) in measures.items()}
    columns |= _count_failures(moments, failed)
    for name in sorted(name for name in moments if name.startswith(_DETAIL_PREFIX)):
        mean, sd = moments[name].average[0], np.sqrt(moments[name].covariance[0, 0])
        for k in range(mean.shape[-1]):
            column = f"{name.removeprefix(_DETAIL_PREFIX)}_{k + 1}"
            columns |= {f"{column}_mean": mean[..., k], f"{column}_sd": sd[..., k]}
    return {name: values.ravel() for name, values in columns.items()}
