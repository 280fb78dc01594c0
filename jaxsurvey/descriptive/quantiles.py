"""Quantiles, with Woodruff's intervals."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsurvey.core.errors import SurveyError
from jaxsurvey.core.precision import float64
from jaxsurvey.core.tracing import (
    always_holds,
    get_namespace,
    is_traced,
    may_hold,
    take,
)
from jaxsurvey.descriptive.arrays import sorted_quantile
from jaxsurvey.descriptive.summaries import Summary
from jaxsurvey.designs.derivatives import expand_to_rows
from jaxsurvey.designs.design import Design
from jaxsurvey.designs.domains import Domains
from jaxsurvey.designs.selection import Selection, Variable, list_variables
from jaxsurvey.tables.covariance import ScaledCovariance
from jaxsurvey.tables.estimate import Estimate, compute_t_quantile
from jaxsurvey.tables.traced import build_series

_MIN_OVERSHOOT = 0.1  # of the margin; it widens the interval by 5%


class _SortedValues:
    """One variable's values and weights in each domain, sorted by value."""

    def __init__(self, domains: Domains, variable: Variable) -> None:
        y, weights = variable.values, domains.design.weighting.weights
        if is_traced(y, variable.used, weights, domains.codes):
            # Static shapes: every domain has all rows, with zero weight outside it.
            y = jnp.where(variable.used, y, jnp.where(variable.used, y, -np.inf).max())
            order, codes = jnp.argsort(y), 0 if domains.codes is None else domains.codes
            masks = variable.used & (codes == np.arange(domains.count)[:, None])
            self._domains = [(y[order], row) for row in take(masks * weights, order)]
            return
        rows = np.flatnonzero(variable.used)
        rows, parts = rows[np.argsort(y[rows])], []
        if domains.codes is not None:
            rows = rows[np.argsort(domains.codes[rows], kind="stable")]
            sizes = np.bincount(domains.codes[rows], minlength=domains.count)
            parts = np.cumsum(sizes)[:-1]
        self._domains = [(y[own], weights[own]) for own in np.split(rows, parts)]

    def find_quantiles(self, p: np.ndarray) -> np.ndarray:
        """Invert each domain's cdf at its row of `p`."""
        return get_namespace(self._domains[0], p).asarray(
            [
                sorted_quantile(y, weights, at) if len(y) else at * np.nan
                for (y, weights), at in zip(self._domains, p, strict=True)
            ]
        )


class Quantiles(Estimate):
    """Quantiles in the order (domain, variable, p), with Woodruff's intervals.

    An interval for the share below each quantile is mapped back through the cdf.
    """

    def __init__(
        self,
        selection: Selection,
        domains: Domains,
        variables: Sequence[Variable],
        p: np.ndarray,
    ) -> None:
        self._sorted = [_SortedValues(domains, variable) for variable in variables]
        self._shape = domains.count, len(variables), len(p)
        estimate = self._find_quantiles(np.broadcast_to(p, self._shape))
        thresholds = estimate.reshape(self._shape).transpose(1, 2, 0)
        indicators = [
            Variable(
                (variable.label, each) if len(variables) > 1 else each,
                variable.values <= expand_to_rows(threshold, domains.codes),
                variable.used,
                True,
            )
            for variable, own in zip(variables, thresholds, strict=True)
            for each, threshold in zip(p, own, strict=True)
        ]
        self._shares = shares = Summary("", selection, domains, indicators, 1.0)
        self._is_census, self._overshoot = domains.design.is_census, 0.0

        # As in R, the standard error follows from the interval on the design's count.
        record: Any = shares.covariance_record
        df, xp = record.design_df, get_namespace(record.estimate)
        df = df if always_holds(df > 0) else xp.where(df > 0, df, record.df)
        t = compute_t_quantile(0.95, df)
        lower, upper = self._invert_limits(0.95, t * shares._se)
        se = (upper - lower) / (2 * t)
        with np.errstate(all="ignore"):
            factors = xp.where(se == 0, 0.0, se / shares._se)
        notes = shares.notes
        if xp is np and (np.isnan(se) & ~np.isnan(shares._se + t)).any():
            notes = [
                *notes,
                "An interval that passes the sample's range has no limit there, "
                "and no error.",
            ]
        design = domains.design
        if design.df_option == "effective" and design.weighting.records:
            # The cdf jumps past p. In a small weighted sample, an interval about that
            # value alone misses from below, so it is extended to one about p.
            overshoot = record.estimate - np.broadcast_to(p, self._shape).ravel()
            is_large = overshoot > _MIN_OVERSHOOT * t * shares._se
            self._overshoot = xp.where(is_large, overshoot, 0.0)
        super().__init__(
            build_series(estimate, shares.estimate.index, "estimate"),
            ScaledCovariance(record, factors),
            title="Quantile",
            notes=notes,
        )

    def _find_quantiles(self, p: np.ndarray) -> np.ndarray:
        p = p.reshape(self._shape)
        tables = [each.find_quantiles(p[:, i]) for i, each in enumerate(self._sorted)]
        return get_namespace(tables).stack(tables, 1).ravel()

    def _invert_limits(self, level: float, margin: np.ndarray) -> tuple[Any, Any]:
        shares = self._shares.estimate.to_numpy()
        xp = get_namespace(shares)
        margin = xp.where(self._shares._se == 0, 0.0, margin)
        lower, upper = shares - margin, shares + margin
        lower = xp.maximum(lower - self._overshoot, xp.minimum(lower, 0))
        # At the sample's maximum the share has no variance, which bounds nothing.
        is_maximum = (shares > 1 - 1e-12) & (self._is_census ^ True)
        if may_hold(is_maximum):
            lower = xp.where(is_maximum, self._shares._limits(level)[0], lower)
            upper = xp.where(is_maximum, np.nan, upper)
        return self._find_quantiles(lower), self._find_quantiles(upper)

    def _limits(self, level: float) -> tuple[Any, Any]:
        return self._invert_limits(level, self._shares._compute_margins(level))


@float64
def quantile(
    design: Design,
    y: Any,
    p: float | Sequence[float] = 0.5,
    *,
    by: Any = None,
    missing: str = "error",
) -> Quantiles:
    """Estimate the smallest values at which the weighted cdf reaches `p`.

    Parameters
    ----------
    design, y, by, missing
        As for `mean`. Every variable must be numeric.
    p
        One probability, or several.

    Returns
    -------
    Quantiles
        Labelled by domain, by variable if there are several, and by `p`. The standard
        error is the width of Woodruff's 95% interval over twice its t quantile.

    Examples
    --------
    >>> quantile(Design({"y": [1, 2, 3, 4, 5]}), "y").estimate.item()
    3.0
    """
    probabilities = np.atleast_1d(np.asarray(p, float))
    if (
        not len(probabilities)
        or not ((probabilities >= 0) & (probabilities <= 1)).all()
    ):
        raise SurveyError(f"p must lie from 0 to 1, not {p}.")
    selection = Selection(design, missing)
    domains, variables = selection.domains(by), []
    for each in list_variables(y):
        table, name = selection.resolve(each, "y")
        row_mask, values = (
            selection.having(table, name),
            table.get_numbers(name, allow_missing=True),
        )
        variables.append(Variable(name, values, row_mask, False))
    if not variables:
        raise SurveyError("Name at least one variable.")
    return Quantiles(selection, domains, variables, probabilities)
