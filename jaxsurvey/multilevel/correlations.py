"""Correlation between clusters, from a user's matrix or from their positions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy from scipy.linalg import get_lapack_funcs
lazy from scipy.spatial.distance import cdist

from jaxsurvey.core.errors import DataError, SurveyError, check_choice, format_values
from jaxsurvey.designs.design import as_list
from jaxsurvey.multilevel.cluster_index import ClusterIndex
from jaxsurvey.multilevel.hierarchical_likelihood import Correlation
from jaxsurvey.tables.frames import Frame, Table, format_key

MAX_CLUSTERS = 1024
_PADDING_STEP = 64  # small, since the cost is cubic in the clusters
KINDS = ("exchangeable", "ar1", "spatial")


class CorrelationStructure(NamedTuple):
    """The sampled clusters, then the others; `rho_label` names an estimated rho."""

    labels: pd.Index
    correlation: Correlation
    rho_label: str | None = None


def _pad_matrix(matrix: np.ndarray, off_diagonal: float, diagonal: float) -> np.ndarray:
    count = len(matrix)
    padded = np.full((-(-count // _PADDING_STEP) * _PADDING_STEP,) * 2, off_diagonal)
    np.fill_diagonal(padded, diagonal)
    padded[:count, :count] = matrix
    return padded


def _check_size(labels: pd.Index) -> None:
    if len(labels) > MAX_CLUSTERS:
        raise SurveyError(
            f"At most {MAX_CLUSTERS:,} clusters can be correlated, not {len(labels):,}."
        )


def build_from_matrix(index: ClusterIndex, correlation: Any) -> CorrelationStructure:
    """Match a frame by its labels; an array must follow the sorted clusters."""
    labels = index.labels
    if isinstance(correlation, pd.DataFrame):
        rows, columns = (list(map(format_key, axis)) for axis in correlation.axes)
        sampled = list(map(format_key, labels))
        if sorted(rows) != sorted(columns) or len(set(rows)) < len(rows):
            raise DataError(
                "`correlation` needs each cluster once in its rows, "
                "and once in its columns."
            )
        if absent := set(sampled) - set(rows):
            raise DataError(
                f"`correlation` lacks the clusters {format_values(sorted(absent))}."
            )
        others = correlation.index[~np.isin(rows, sampled)]
        labels, order = labels.append(others), [*sampled, *map(format_key, others)]
        correlation = (
            correlation.set_axis(rows).set_axis(columns, axis=1).loc[order, order]
        )
    _check_size(labels)
    matrix = np.asarray(correlation, float)
    if matrix.shape != (len(labels),) * 2:
        raise DataError(
            f"`correlation` has shape {matrix.shape}, for {len(labels)} clusters."
        )
    is_invalid = ~(np.abs(matrix - matrix.T) < 1e-9).all(1) | (
        np.abs(np.diag(matrix) - 1) > 1e-9
    )
    if is_invalid.any():
        raise DataError(
            "`correlation` must be symmetric with ones on its diagonal; see cluster "
            f"{format_key(labels[is_invalid.argmax()])}."
        )
    if failed_pivot := get_lapack_funcs("potrf", (matrix,))(matrix)[1]:
        raise DataError(
            "`correlation` is not positive definite, "
            f"from cluster {format_key(labels[failed_pivot - 1])} on."
        )
    return CorrelationStructure(labels, Correlation(_pad_matrix(matrix, 0.0, 1.0)))


def build_from_positions(
    index: ClusterIndex,
    cluster: Sequence[str],
    kind: str,
    position: str | Sequence[str] | None,
    rho: float | None,
    unsampled: Frame | None,
) -> CorrelationStructure:
    check_choice("correlation", kind, KINDS)
    names, labels = as_list(position), index.labels
    if not names or (kind != "spatial" and len(names) > 1):
        raise SurveyError(
            f"{kind!r} needs `position`: the column of each cluster's group, "
            "time or location."
        )
    if rho is not None and not 0 <= rho < 1:
        raise SurveyError(f"rho must lie from 0 to below 1, not {rho}.")
    for name in names:
        index.collapse_rows(name, index.table.get_labels(name)[0])
    frame = index.table.rows(index.representative_rows)[names]
    if unsampled is not None:
        extra = Table(unsampled, "`unsampled`")
        rows = pd.DataFrame(
            {name: extra.column(name) for name in dict.fromkeys([*cluster, *names])}
        )
        labels = labels.append(rows.set_index(list(cluster)).index)
        if (is_repeated := pd.Index(list(map(format_key, labels))).duplicated()).any():
            raise DataError(
                f"Cluster {format_key(labels[is_repeated.argmax()])} of `unsampled` "
                "is sampled, or listed twice."
            )
        frame = pd.concat([frame, rows[names]])
    _check_size(labels)
    table, unit, start = Table(frame, "the clusters"), 1.0, 0.3
    if kind == "exchangeable":
        groups = table.get_labels(names[0])[0]
        distances = np.where(groups[:, None] == groups, 1.0, np.inf) - np.eye(
            len(groups)
        )
        count = len(set(groups[: len(index.labels)]))
        if rho is None and not 1 < count < len(index.labels):
            raise DataError(
                f"To estimate rho, {names[0]!r} needs several groups, "
                "and some with several clusters."
            )
    else:
        points = np.column_stack([table.get_numbers(name) for name in names])
        distances = cdist(points, points)
        nearest = np.where(distances > 0, distances, np.inf).min(1)
        if np.isinf(nearest).any():
            raise DataError(f"Every cluster has the same {format_values(names)}.")
        if rho is None:
            unit = nearest.min()
            start **= unit / np.median(nearest)
    distances = _pad_matrix(distances / unit, np.inf, 0.0)
    if rho is None:
        label = "rho" if unit == 1 else f"rho at {unit:.4g}"
        return CorrelationStructure(labels, Correlation(distances, start), label)
    return CorrelationStructure(labels, Correlation(rho**distances))
