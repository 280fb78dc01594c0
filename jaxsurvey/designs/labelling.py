"""Attach labels, notes and intervals to estimates by (domain, variable)."""

from typing import Any

import jax
import numpy as np
import pandas as pd
lazy from scipy.special import betaincinv

from jaxsurvey.core.errors import format_values
from jaxsurvey.core.tracing import (
    get_namespace,
    is_traced,
    may_hold,
)
from jaxsurvey.designs.domains import Domains
from jaxsurvey.designs.selection import Selection
from jaxsurvey.designs.variance import DesignCovariance
from jaxsurvey.tables.estimate import Estimate, compute_t_quantile
from jaxsurvey.tables.frames import format_key
from jaxsurvey.tables.traced import build_series


def build_index(domains: Domains, variables: Any) -> pd.Index:
    """Label estimates in the order (domain, variable).

    With domains, a single variable's label is left out, unless `variables` is an Index.
    """
    inner = variables if isinstance(variables, pd.Index) else pd.Index(variables)
    if domains.levels is None:
        return inner
    if len(inner) == 1 and inner is not variables:
        return domains.levels
    outer = domains.levels.repeat(len(variables))
    parts = [outer.get_level_values(i) for i in range(outer.nlevels)]
    inner = inner[np.tile(np.arange(len(inner)), domains.count)]
    parts += [inner.get_level_values(i) for i in range(inner.nlevels)]
    return pd.MultiIndex.from_arrays(parts)


def describe_missing_values(
    record: DesignCovariance,
    index: pd.Index,
    undefined_reason: str = "The denominator is zero",
) -> list[str]:
    """Write a note for each reason why some of these estimates have a NaN."""
    if is_traced(record.estimate):
        return []
    is_empty, is_undefined = record.row_count == 0, np.isnan(record.estimate)
    reasons = {
        "No rows, so no estimate": is_empty,
        undefined_reason: is_undefined & ~is_empty,
        "All rows lie in one sampled unit, so no standard error": record.is_single_unit,
    }
    has_no_df = (record.design_df <= 0) & ~is_undefined & ~record.is_single_unit
    if has_no_df.any():
        reasons["No degrees of freedom, so no interval"] = (
            has_no_df & (record.df <= 0) & (record.variances() != 0)
        )
    return [
        f"{reason}: {format_values(map(format_key, index[mask]))}."
        for reason, mask in reasons.items()
        if mask.any()
    ]


def _reduce_for_df(size: Any, row_count: Any, df: Any, level: float) -> Any:
    ratio = compute_t_quantile(level, row_count - 1) / compute_t_quantile(level, df)
    return size * ratio.clip(max=1) ** 2


def compute_beta_limits(p: Any, se: Any, row_count: Any, df: Any, level: float) -> Any:
    """Korn and Graubard's interval, at the effective size or the rows if fewer."""
    with np.errstate(all="ignore"):
        size = get_namespace(p, se).minimum(p * (1 - p) / se**2, row_count)
        size = _reduce_for_df(size, row_count, df, level)
    invert = jax.scipy.special.betaincinv if is_traced(size) else betaincinv
    return (
        invert(size * p, size * (1 - p) + 1, (1 - level) / 2),
        invert(size * p + 1, size * (1 - p), (1 + level) / 2),
    )


def replace_boundary_limits(
    limits: Any, p: Any, is_eligible: Any, row_count: Any, df: Any, level: float
) -> tuple[Any, Any]:
    """Give eligible shares of 0 or 1 Korn and Graubard's interval, on their rows."""
    is_zero, is_one = (is_eligible & (abs(p - bound) < 1e-12) for bound in (0, 1))
    if not may_hold(is_zero | is_one):
        return limits
    xp, (lower, upper) = get_namespace(p, df), limits
    with np.errstate(all="ignore"):
        bound = ((1 - level) / 2) ** (
            1 / _reduce_for_df(row_count, row_count, df, level)
        )
    return (
        xp.where(is_zero, 0 * bound, xp.where(is_one, bound, lower)),
        xp.where(is_zero, 1 - bound, xp.where(is_one, 1 + 0 * bound, upper)),
    )


class ShareEstimate(Estimate):
    """Probabilities. One of 0 or 1 gets Korn and Graubard's interval.

    That interval uses `boundary_row_count` rows: by default, those of the estimate.
    """

    def __init__(
        self,
        estimate: pd.Series,
        covariance: DesignCovariance,
        *,
        interval_scale: str = "logit",
        boundary_row_count: Any = None,
        is_census: bool = False,
        **details: Any,
    ) -> None:
        super().__init__(estimate, covariance, interval_scale=interval_scale, **details)
        is_default = boundary_row_count is None
        self._row_count = covariance.row_count if is_default else boundary_row_count
        self._is_census = is_census

    def _limits(self, level: float) -> tuple[Any, Any]:
        p, limits = self.estimate.to_numpy(), super()._limits(level)
        is_eligible = (self._se >= 0) & (self._is_census ^ True)
        lower, upper = replace_boundary_limits(
            limits, p, is_eligible, self._row_count, self._df, level
        )
        return lower.clip(0, 1), upper.clip(0, 1)


def label_estimates[T: Estimate](
    result_type: type[T],
    selection: Selection,
    domains: Domains,
    record: DesignCovariance,
    variables: Any,
    title: str,
    undefined_reason: str = "The denominator is zero",
    **details: Any,
) -> T:
    """Build a `result_type` from `record`, with a note for each cause of a NaN."""
    index = build_index(domains, variables)
    notes = describe_missing_values(record, index, undefined_reason)
    if issubclass(result_type, ShareEstimate):
        details["is_census"] = domains.design.is_census
    estimate = build_series(record.estimate, index, "estimate")
    return result_type(
        estimate, record, title=title, notes=[*selection.notes, *notes], **details
    )
