"""Means, totals, ratios and proportions, overall or by domain."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from jaxsurvey.core.errors import SurveyError, check_choice
from jaxsurvey.core.precision import float64
from jaxsurvey.core.tracing import (
    get_namespace,
    may_hold,
)
from jaxsurvey.descriptive.ratio_blocks import Denominator, estimate_ratios
from jaxsurvey.designs import variance_smoothing
from jaxsurvey.designs.design import Design
from jaxsurvey.designs.domains import Domains
from jaxsurvey.designs.labelling import (
    build_index,
    compute_beta_limits,
    describe_missing_values,
    replace_boundary_limits,
)
from jaxsurvey.designs.selection import LevelVariable, Selection, Variable, is_binary
from jaxsurvey.tables.estimate import Estimate, compute_limits
from jaxsurvey.tables.traced import build_series


class Summary(Estimate):
    """Means, totals, ratios or shares, in the order (domain, variable)."""

    def __init__(
        self,
        kind: str,
        selection: Selection,
        domains: Domains,
        variables: Sequence[Variable],
        x: Denominator,
        interval: str = "logit",
    ) -> None:
        record, self._derivatives = estimate_ratios(
            selection.design, domains, variables, x
        )
        self._domains, self._variables, self._interval = domains, variables, interval
        self._is_mean, self._row_count = isinstance(x, float), record.row_count
        index = build_index(domains, [variable.label for variable in variables])
        super().__init__(
            build_series(record.estimate, index, "estimate"),
            record,
            title=kind,
            notes=[*selection.notes, *describe_missing_values(record, index)],
        )

    @cached_property
    def count(self) -> pd.Series:
        """The sampled rows of each estimate; for a level, the rows that have it."""
        domains, cell_counts = self._domains, {}
        counts = self._row_count.reshape(domains.count, -1).copy()
        for index, variable in enumerate(self._variables):
            if isinstance(variable, LevelVariable):
                if (key := id(variable.codes)) not in cell_counts:
                    cell = (variable.codes + 1).astype(np.intp) * domains.count
                    cell += 0 if domains.codes is None else domains.codes
                    size = (variable.codes.max() + 2) * domains.count
                    cell_counts[key] = np.bincount(cell, minlength=size)
                table = cell_counts[key].reshape(-1, domains.count)
                counts[:, index] = table[variable.code + 1]
        return self._label(counts.ravel(), "count")

    def _limits(self, level: float) -> tuple[Any, Any]:
        p, se, margin = self.estimate.to_numpy(), self._se, self._compute_margins(level)
        lower, upper = compute_limits(p, margin)
        if not self._is_mean:
            return lower, upper
        xp, domains, limits = get_namespace(p), self._domains, (lower, upper)
        is_share = np.tile([each.is_share for each in self._variables], domains.count)
        if is_share.any():
            if self._interval == "beta":
                bounded = compute_beta_limits(p, se, self._row_count, self._df, level)
            else:
                bounded = compute_limits(p, margin, "logit")
            is_inner = is_share & (p > 0) & (p < 1) & (se > 0)
            lower, upper = xp.where(is_inner, xp.stack(bounded), xp.stack(limits))
            limits = lower, upper
        if not may_hold((abs(p) < 1e-12) | (abs(p - 1) < 1e-12)):
            return limits
        # Numeric zeros and ones are shares too, where it matters.
        binary = [v.is_share or is_binary(v.values, v.used) for v in self._variables]
        is_eligible = xp.tile(xp.asarray(binary), domains.count) & (se >= 0)
        is_eligible = is_eligible & (domains.design.is_census ^ True)
        return replace_boundary_limits(
            limits, p, is_eligible, self._row_count, self._df, level
        )

    def summarize_sampling(self) -> variance_smoothing.DomainSampling:
        """Relate the domain means' variances to their weights and clusters."""
        domains, (variable, *others) = self._domains, self._variables
        if others or not self._is_mean or domains.codes is None:
            raise SurveyError("Smoothing is for the means of one variable, by domain.")
        return variance_smoothing.summarize_domains(
            domains.design,
            domains.codes,
            domains.count,
            variable.values,
            variable.used,
            self._se**2,
        )

    def smoothed_variances(self) -> pd.Series:
        """Domain means' variances, from a unit variance that is pooled over domains.

        They allow for each domain's weights, clusters and sampling fractions.
        """
        variances = variance_smoothing.smooth_variances(self.summarize_sampling())
        return self._label(variances, "variance")

    def deff(self, *, replace: bool = True) -> pd.Series:
        """The variance over that of a simple random sample of as many rows.

        With `replace=False` that sample is without replacement from the sum of the
        weights; if this does not exceed the rows, the answer is NaN.
        """
        design, codes = self._domains.design, self._domains.codes
        count = self._row_count
        codes = np.zeros(len(design.table), int) if codes is None else codes
        sizes, squares = [], []
        with np.errstate(all="ignore"):
            for index, variable in enumerate(self._variables):
                u = self._derivatives[index][: len(codes)]
                total = partial(np.bincount, codes, minlength=self._domains.count)
                weights = design.weighting.weights * variable.used
                sizes.append(total(weights))
                squares.append(
                    total(weights * (u - (total(weights * u) / sizes[-1])[codes]) ** 2)
                )
            size = self._domains.flat(sizes)
            unsampled = (
                1.0
                if replace
                else np.where(size > count * (1 + 1e-9), 1 - count / size, np.nan)
            )
            return (
                self.se**2
                / (unsampled * size * self._domains.flat(squares) / (count - 1))
            ).rename("deff")


@float64
def mean(design: Design, y: Any, *, by: Any = None, missing: str = "error") -> Summary:
    """The weighted mean of each numeric variable, and the share of each category.

    Parameters
    ----------
    design
        The sample.
    y
        A column, an expression, one value for each row, or a list of these.
    by
        The column or expression, or a list of them, whose combinations are the domains.
    missing
        With "drop", a row without a value is outside that variable's domain.

    Returns
    -------
    Summary
        For each domain and variable, sum(w y) / sum(w).

    Raises
    ------
    DataError
        If a value is missing and `missing` is "error", or no rows are left.

    Examples
    --------
    >>> design = Design({"y": [1, 2, 6], "w": [2, 1, 1]}, weights="w")
    >>> mean(design, "y").estimate.item()
    2.5
    """
    selection = Selection(design, missing)
    domains = selection.domains(by)
    return Summary("Mean", selection, domains, selection.variables(y), 1.0)


@float64
def total(
    design: Design, y: Any = None, *, by: Any = None, missing: str = "error"
) -> Summary:
    """Estimate population totals, sum(w y), or the population count of each category.

    Parameters
    ----------
    design, y, by, missing
        As for `mean`. Without `y`, the result is the population count.

    Returns
    -------
    Summary
        One estimate for each domain and variable.

    Examples
    --------
    >>> design = Design({"y": [1, 2, 6], "w": [2, 1, 1]}, weights="w")
    >>> total(design, "y").estimate.item(), total(design).estimate.item()
    (10.0, 4.0)
    """
    selection = Selection(design, missing)
    domains, row_mask = selection.domains(by), selection.inside
    variables = [Variable("count", row_mask, row_mask, False)]
    if y is not None:
        variables = selection.variables(y)
    return Summary("Total", selection, domains, variables, None)


@float64
def ratio(
    design: Design, y: Any, x: Any, *, by: Any = None, missing: str = "error"
) -> Summary:
    """Estimate sum(w y) / sum(w x), among the rows that have both values.

    Parameters
    ----------
    design, y, by, missing
        As for `mean`.
    x
        The denominator: a numeric column, an expression or values.

    Returns
    -------
    Summary
        One estimate for each domain and variable; NaN where the denominator is zero.

    Examples
    --------
    >>> ratio(Design({"y": [1, 2, 6], "x": [1, 2, 3]}), "y", "x").estimate.item()
    1.5
    """
    selection = Selection(design, missing)
    domains, denominator = selection.domains(by), selection.get_numbers(x, "x")
    return Summary("Ratio", selection, domains, selection.variables(y), denominator)


@float64
def proportion(
    design: Design,
    y: Any,
    *,
    by: Any = None,
    interval: str = "logit",
    missing: str = "error",
) -> Summary:
    """The share of ones, or of each level, with intervals that stay within 0 to 1.

    Parameters
    ----------
    design, y, by, missing
        As for `mean`. A numeric variable that is not 0 or 1 is taken as categories.
    interval
        "logit", or "beta" for Korn and Graubard's, which a share of 0 or 1 always gets.

    Returns
    -------
    Summary
        One estimate for each domain and level.

    Examples
    --------
    >>> proportion(Design({"y": [1, 2, 6, 7]}), "y > 1").estimate.item()
    0.75
    """
    check_choice("interval", interval, ("logit", "beta"))
    selection = Selection(design, missing)
    domains, variables = selection.domains(by), selection.variables(y, as_shares=True)
    return Summary("Proportion", selection, domains, variables, 1.0, interval)
