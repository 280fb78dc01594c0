"""The labelled results of `allocate` and `estimate`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxsurvey.allocation.integer_program import Solution
from jaxsurvey.allocation.planning import TARGET_OPTIONS, Problem
from jaxsurvey.allocation.stratification import Stratified
from jaxsurvey.core.errors import check_seed, format_values
from jaxsurvey.core.execution import create_key
from jaxsurvey.core.padding import compute_padded_length
from jaxsurvey.core.precision import float64
from jaxsurvey.sampling import stratified
from jaxsurvey.tables.estimate import Estimate, Posterior, Tabular


def tabulate_targets(
    problem: Problem,
    sizes: np.ndarray,
    solution: Solution | None,
    domains: Sequence[str],
    outcomes: Sequence[str],
) -> pd.DataFrame:
    """The precision to expect for each outcome and domain, beside its target."""
    goal, forecast = problem.goal, problem.forecast
    assert forecast is not None
    se = np.sqrt(forecast.compute_variances(problem.basis.evaluate(sizes)))
    unit_counts = problem.domains.counts.sum(1)[:, None]
    with np.errstate(all="ignore"):
        columns = {
            "expected_mean": forecast.totals / unit_counts,
            "expected_se": se / unit_counts,
            "expected_cv": se / np.abs(forecast.totals),
        }
    if goal.option not in TARGET_OPTIONS:
        columns["loss_weight"] = goal.values
    else:
        columns[goal.option] = np.where(np.isfinite(goal.values), goal.values, np.nan)
        if solution is not None:
            columns["binding"] = solution.is_binding.reshape(se.shape)
            # A target that is 1% tighter allows 2% less variance.
            columns["shadow_price"] = 0.02 * solution.multipliers.reshape(se.shape)
    index = pd.MultiIndex.from_product([outcomes, domains], names=["outcome", "domain"])
    return pd.DataFrame({name: c.T.ravel() for name, c in columns.items()}, index=index)


class Allocation(Tabular):
    """A plan for the main sample, as `allocate` returns it.

    Attributes
    ----------
    sizes, counts
        The units to select, and the units in the frame, by stratum.
    cost
        The total cost.
    targets
        A row for each outcome and domain, with its `expected_mean`, `expected_se` and
        `expected_cv`. Under targets it also has `binding`, and `shadow_price`: the
        cost, to first order, of making that target 1% tighter. None without a pilot
        or a prior.
    expected_se
        The standard error to expect for the population's mean. It is a Series if
        `outcome` was a list, and None without a pilot or a prior.
    optimality_gap
        Under a budget or targets, the fraction by which the loss or the cost may
        exceed the least possible. It is 0 if the plan is proven optimal.
    exponent
        The posterior of b if it was estimated; a dict if `outcome` was a list.
    """

    def __init__(
        self,
        frame: Stratified,
        method: str,
        problem: Problem,
        sizes: np.ndarray,
        solution: Solution | None,
        targets: pd.DataFrame | None,
        exponents: dict[str, Posterior],
        has_outcome_list: bool,
    ) -> None:
        self._frame, self._unit_costs = frame, problem.limits.cost
        self._response_rates = problem.basis.response_rate
        self.sizes = pd.Series(sizes.astype(int), index=frame.names, name="n")
        self.counts = pd.Series(frame.counts, index=frame.names, name="N")
        self.cost = float(sizes @ self._unit_costs)
        self.method, self.targets = method, targets
        self.optimality_gap = None if solution is None else solution.relative_gap
        self.exponent: Any = exponents or None
        self.expected_se: Any = None
        self.title = f"Allocation of {self.sizes.sum():,} units ({method})"
        notes = [f"Total cost: {self.cost:,.10g}"] * bool((self._unit_costs != 1).any())
        if targets is not None:
            errors = targets["expected_se"].iloc[:: len(problem.goal.values)]
            self.expected_se = errors.droplevel("domain")
            if not has_outcome_list:
                self.expected_se = float(errors.iloc[0])
                self.exponent = next(iter(exponents.values()), None)
            notes += _describe_targets(targets)
        if self.optimality_gap:
            objective = "cost" if problem.goal.option in TARGET_OPTIONS else "loss"
            notes.append(
                f"The {objective} is within {100 * self.optimality_gap:.2g}% of the "
                "least possible."
            )
        for outcome, exponent in exponents.items():
            mean, (lower, upper) = exponent.estimate["b"], exponent.confint().iloc[0]
            name = f"b of {outcome}" if has_outcome_list else "b"
            notes.append(
                f"{name}: {mean:.2f} (95% interval {lower:.2f} to {upper:.2f})"
            )
        self.notes = notes

    def to_frame(self) -> pd.DataFrame:
        """Tabulate each stratum's N, n, design weight and cost.

        With nonresponse, the expected number of `respondents` is added.
        """
        table = pd.concat([self.counts, self.sizes], axis=1)
        table = table.assign(
            weight=table["N"] / table["n"], cost=table["n"] * self._unit_costs
        )
        if (self._response_rates < 1).any():
            table["respondents"] = table["n"] * self._response_rates
        return table

    @float64
    def draw(self, seed: int = 1) -> pd.DataFrame:
        """Draw the stratified simple random sample.

        Parameters
        ----------
        seed
            The same seed gives the same sample.

        Returns
        -------
        pandas.DataFrame
            The selected rows of the frame, with the columns `stratum` and `weight`.
            If the frame has such a column already, the new one starts with `sample_`.
        """
        frame, sizes = self._frame, self.sizes.to_numpy()
        key = create_key(check_seed(seed))
        sample = stratified(
            key, frame.counts, sizes, rows=compute_padded_length(int(sizes.sum()))
        )
        units = np.asarray(sample.units)[: sizes.sum()]
        indices = np.sort(np.argsort(frame.stratum, kind="stable")[units])
        rows, stratum = frame.table.rows(indices), frame.stratum[indices]
        new_columns = {
            "stratum": frame.names[stratum],
            "weight": (frame.counts / sizes)[stratum],
        }
        for name, values in new_columns.items():
            while name in rows:
                name = f"sample_{name}"
            rows = rows.assign(**{name: np.asarray(values)})
        return rows


def _describe_targets(targets: pd.DataFrame) -> list[str]:
    if len(targets) == 1:
        return [
            f"Expected standard error of the mean: {targets['expected_se'].item():.4g}"
        ]
    notes = [f"Largest expected CV: {targets['expected_cv'].max():.4g}"]
    if "binding" in targets:
        prices = targets["shadow_price"][targets["binding"]].sort_values(
            ascending=False
        )
        names = format_values(f"{outcome}:{domain}" for outcome, domain in prices.index)
        notes.append(
            f"Binding targets ({len(prices):,} of {len(targets):,}), by shadow "
            f"price: {names}"
            if len(prices)
            else "No target binds: a slightly tighter one would cost no more."
        )
    return notes


class StratifiedMean(Estimate):
    """Means whose intervals use the standard error times `interval_factor`."""

    interval_factor: np.ndarray

    def _compute_margins(self, level: float) -> np.ndarray:
        return self.interval_factor * super()._compute_margins(level)
