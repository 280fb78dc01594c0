"""Choose the sample sizes for a goal: a total, a budget, or targets of precision."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsurvey.allocation import methods
from jaxsurvey.allocation.convex_program import MAX_USAGE, Basis, Program
from jaxsurvey.allocation.domains import Domains, Forecast
from jaxsurvey.allocation.encoding import encode_by_target
from jaxsurvey.allocation.integer_program import Solution, solve_integer_program
from jaxsurvey.allocation.methods import Limits
from jaxsurvey.core.errors import SurveyError, positive
from jaxsurvey.core.execution import jit

TARGET_OPTIONS = ("target_cv", "target_se")
_compute_best_sizes = jit(methods.compute_best_sizes)
_compute_proportional_sizes = jit(methods.compute_proportional_sizes)


class Goal(NamedTuple):
    """What to plan for.

    `option` is "n", "budget" or one of `TARGET_OPTIONS`. `values` has the target, or
    else the weight in the loss, of each domain and outcome. No target is infinity.
    """

    option: str
    limit: float
    values: np.ndarray

    @classmethod
    def from_options(
        cls,
        options: dict[str, Any],
        loss_weights: Any,
        domains: Sequence[str],
        outcomes: Sequence[str],
    ) -> Goal:
        """Read the one of `options` that is not None."""
        given = {name: value for name, value in options.items() if value is not None}
        if len(given) != 1:
            raise SurveyError("Give exactly one of n, budget, target_cv and target_se.")
        ((option, value),) = given.items()
        if option not in TARGET_OPTIONS:
            weights = encode_by_target(
                "loss_weights", loss_weights, domains, outcomes, 1.0
            )
            return cls(option, positive(option, value), weights)
        if loss_weights is not None:
            raise SurveyError(
                f"`loss_weights` applies to n or budget, not to {option}."
            )
        return cls(
            option, np.nan, encode_by_target(option, value, domains, outcomes, np.inf)
        )

    def compute_scales(self, forecast: Forecast, domains: Domains) -> Any:
        """What each variance of a total is divided by, in a constraint or the loss."""
        if self.option == "target_se":
            return (self.values * domains.counts.sum(1)[:, None]) ** 2
        if self.option == "target_cv":
            has_target = np.isfinite(self.values)
            squares = np.where(has_target, self.values, 0.0) ** 2 * forecast.totals**2
            return squares + np.where(has_target, 0.0, np.inf)
        # A single mean may be zero, and its loss needs no scale.
        return (forecast.totals**2 if self.values.size > 1 else 1.0) / self.values


def build_program(
    goal: Goal, forecast: Forecast, domains: Domains, basis: Basis, limits: Limits
) -> Program:
    """The cost under the targets, or the weighted loss under the budget or total."""
    variances = forecast.variances / goal.compute_scales(forecast, domains)[..., None]
    variances = variances.reshape(4, goal.values.size, -1)
    cost = np.eye(4)[:, :1] * limits.cost
    if goal.option in TARGET_OPTIONS:
        return Program(basis, cost, variances, limits.lower, limits.upper)
    xp, constraints = variances.__array_namespace__(), cost[:, None] / goal.limit
    return Program(basis, variances.sum(1), xp.asarray(constraints), *limits[:2])


def check_budget(goal: Goal, limits: Limits) -> None:
    minimum = limits.lower @ limits.cost
    if goal.option == "budget" and minimum > goal.limit * MAX_USAGE:
        raise SurveyError(
            f"budget = {goal.limit:g} is below {minimum:g}, the cost of the minima."
        )


@dataclass(frozen=True)
class Problem:
    """An allocation problem on concrete data. The rules of thumb need no `forecast`."""

    goal: Goal
    forecast: Forecast | None
    domains: Domains
    basis: Basis
    limits: Limits

    def build_program(self) -> Program:
        assert self.forecast is not None
        return build_program(
            self.goal, self.forecast, self.domains, self.basis, self.limits
        )

    def check_goal(self, domains: Sequence[str], outcomes: Sequence[str]) -> None:
        """Refuse a goal that no allocation meets, or whose CVs do not exist."""
        goal = self.goal
        check_budget(goal, self.limits)
        if self.forecast is None:
            return

        def format_target(invalid_mask: np.ndarray) -> str:
            row, column = np.argwhere(invalid_mask)[0]
            return f"{outcomes[int(column)]!r} in domain {domains[int(row)]!r}"

        if (is_zero := goal.compute_scales(self.forecast, self.domains) == 0).any():
            raise SurveyError(
                f"The expected mean of {format_target(is_zero)} is 0, so it has no "
                "coefficient of variation. Use target_se, or enlarge the pilot."
            )
        if goal.option in TARGET_OPTIONS:
            usage = self.build_program().compute_usage(self.limits.upper)
            usage = usage.reshape(goal.values.shape)
            if (is_unmet := usage > MAX_USAGE).any():
                target, others = goal.values[is_unmet][0], int(is_unmet.sum()) - 1
                raise SurveyError(
                    f"{goal.option} = {target:g} is out of reach for "
                    f"{format_target(is_unmet)}: the maxima and response rates give "
                    f"{target * usage[is_unmet][0] ** 0.5:.4g}. "
                    + f"So are {others:,} more targets. " * bool(others)
                    + "Relax the target, or raise `maximum`."
                )

    def solve(self) -> Solution:
        """The optimum under a budget or targets."""
        program = self.build_program()
        is_deferred = np.zeros(program.constraints.shape[1], bool)
        if self.goal.option in TARGET_OPTIONS and len(self.goal.values) > 1:
            is_deferred[: self.goal.values.shape[1]] = True  # those of the population
        return solve_integer_program(program, is_deferred)

    def allocate_total(self) -> np.ndarray:
        """Distribute `n` units so as to minimise the sum over strata of loss / cost."""
        assert self.forecast is not None
        limits, total = self.limits, int(self.goal.limit)
        if self.goal.values.size == 1 and (self.basis.response_rate == 1).all():
            loss = jax.tree.map(
                lambda f: f[:, 0] if np.ndim(f) else f, self.forecast.loss
            )
            return np.asarray(_compute_best_sizes(loss, total, limits))
        # The loss is convex, so the optional units with the greatest gains are optimal.
        optional_count = total - int(limits.lower.sum())
        unit_counts = np.minimum(limits.upper - limits.lower, optional_count).astype(
            int
        )
        stratum = np.repeat(np.arange(len(unit_counts)), unit_counts)
        sizes = (limits.lower - np.cumsum(unit_counts) + unit_counts)[stratum]
        sizes += np.arange(len(stratum))
        basis = Basis(*(field[stratum] for field in self.basis))
        coefficients = (self.build_program().objective / limits.cost)[:, stratum]
        change = coefficients * (basis.evaluate(sizes + 1) - basis.evaluate(sizes))
        chosen = np.argsort(change.sum(0), kind="stable")[:optional_count]
        return limits.lower + np.bincount(stratum[chosen], minlength=len(unit_counts))

    def apply_rule(self, weights: np.ndarray) -> np.ndarray:
        """Sizes in proportion to `weights`, at the total that the goal calls for."""
        goal, limits = self.goal, self.limits
        weights = weights / np.sqrt(self.basis.response_rate)

        def compute_sizes(total: int) -> np.ndarray:
            return np.asarray(_compute_proportional_sizes(weights, total, limits))

        def find_first_total(predicate: Callable[[np.ndarray], Any]) -> int:
            totals = range(int(limits.lower.sum()), int(limits.upper.sum()) + 1)
            return totals.start + bisect_left(
                totals, True, key=lambda total: bool(predicate(compute_sizes(total)))
            )

        if goal.option == "n":
            return compute_sizes(int(goal.limit))
        if goal.option == "budget":
            budget = goal.limit * MAX_USAGE
            return compute_sizes(
                find_first_total(lambda n: n @ limits.cost > budget) - 1
            )
        program = self.build_program()
        return compute_sizes(
            find_first_total(lambda n: (program.compute_usage(n) <= MAX_USAGE).all())
        )
