"""Separable convex programs in the sample sizes, and a rounding of their solutions.

The functions take NumPy arrays, or JAX arrays under a trace, so that `allocate` and
the replicates of a study run the same solver.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jaxtyping import Float

from jaxsurvey.allocation.methods import DesignLoss, PosteriorLoss
from jaxsurvey.allocation.sufficient_statistics import PerStratum

MAX_USAGE = 1 + 1e-12  # so that three units of cost 0.1 fit a budget of 0.3
_MAX_ITERATIONS = 200
_TOLERANCE = 1e-8
_DIFFERENCE_STEP = 1e-5


class Basis(NamedTuple):
    """Four convex functions of a stratum's sample size, which span costs and variances.

    They are the size itself, the design variance, and the two terms of the expected
    posterior variance. Variances are evaluated at the expected respondent count.
    """

    count: PerStratum
    response_rate: PerStratum
    prior_count: PerStratum

    def evaluate(self, sizes: Float[Any, "... strata"]) -> Float[Any, "4 ... strata"]:
        losses = (
            DesignLoss(self.count, 1.0, self.prior_count),
            PosteriorLoss(self.count, 1.0, 0.0),
            PosteriorLoss(self.count, 0.0, 1.0),
        )
        variances = [loss.at(self.response_rate * sizes) for loss in losses]
        return sizes.__array_namespace__().stack([sizes, *variances])


class Program(NamedTuple):
    """Minimise `objective` with every constraint at most 1, within the bounds.

    The objective and constraints are non-negative coefficients of the `basis`. Either
    the objective is a cost and the constraints are variances, or the reverse.
    """

    basis: Basis
    objective: Float[Any, "4 strata"]
    constraints: Float[Any, "4 constraints strata"]
    lower: PerStratum
    upper: PerStratum

    @property
    def descent_direction(self) -> Any:
        """-1 if the objective is a cost, and 1 if it is a variance."""
        return 1.0 - 2 * (self.objective[0] > 0).any()

    def get_safe_sizes(self) -> PerStratum:
        """The bound at which every constraint is least."""
        is_lower = self.descent_direction > 0
        return self.constraints.__array_namespace__().where(
            is_lower, self.lower, self.upper
        )

    def compute_changes(
        self, sizes: PerStratum, moved: PerStratum
    ) -> tuple[PerStratum, Float[Any, "strata constraints"]]:
        """The objective's decrease and the constraints' increase, by stratum."""
        difference = self.basis.evaluate(moved) - self.basis.evaluate(sizes)
        xp = difference.__array_namespace__()
        gain = -(self.objective * difference).sum(0)
        return gain, xp.einsum("bkh,bh->hk", self.constraints, difference)

    def compute_objective(self, sizes: PerStratum) -> Any:
        return (self.objective * self.basis.evaluate(sizes)).sum()

    def compute_usage(self, sizes: PerStratum) -> Float[Any, " constraints"]:
        """The value of each constraint."""
        return (self.constraints @ self.basis.evaluate(sizes)[..., None]).sum((0, 2))

    def compute_lagrangian(self, multipliers: Any) -> Float[Any, "4 strata"]:
        """The coefficients of the objective plus the weighted constraints."""
        return self.objective + multipliers @ self.constraints


class Relaxation(NamedTuple):
    """The solution in real numbers, with each constraint's Lagrange multiplier."""

    sizes: PerStratum
    multipliers: Float[Any, " constraints"]
    converged: Any


class _Iterate(NamedTuple):
    """`slacks` and `duals` list the constraints, lower bounds and upper bounds."""

    slacks: Any
    duals: Any
    step_length: Any
    error: Any
    iteration: Any


def _run_while(condition: Callable, body: Callable, state: Any) -> Any:
    if isinstance(state[0], jax.Array):
        return lax.while_loop(condition, body, state)
    while condition(state):
        state = body(state)
    return state


def _run_scan(body: Callable, carry: Any, rows: Any) -> tuple[Any, Any]:
    if isinstance(carry, jax.Array):
        return lax.scan(body, carry, rows)
    outputs = []
    for row in rows:
        carry, output = body(carry, row)
        outputs.append(output)
    return carry, np.array(outputs)


def _differentiate_basis(basis: Basis, sizes: PerStratum) -> tuple[Any, Any, Any]:
    """Forward differences, since the posterior variance has a kink at 4 units."""
    step = _DIFFERENCE_STEP * sizes
    values = basis.evaluate(sizes + np.arange(3.0)[:, None] * step)
    first, second = values[:, 1] - values[:, 0], values[:, 2] - values[:, 1]
    return values[:, 0], (3 * first - second) / (2 * step), (second - first) / step**2


def _solve_newton_system(
    curvature: Any, jacobian: Any, compliance: Any, force: Any, residual: Any
) -> tuple[Any, Any]:
    """Solve for the steps `dn` and `dm`, by eliminating the longer of them::

    curvature dn + jacobian' dm = force,  jacobian dn - compliance dm = residual
    """
    xp = jacobian.__array_namespace__()

    def solve_normal(factor: Any, diagonal: Any, right_side: Any) -> Any:
        matrix = factor @ factor.T
        ridge = diagonal + 1e-14 * xp.diag(matrix)  # for duplicated constraints
        return xp.linalg.solve(matrix + xp.diag(ridge), right_side)

    if len(compliance) <= len(curvature):
        right_side = jacobian @ (force / curvature) - residual
        dual_step = solve_normal(jacobian / curvature**0.5, compliance, right_side)
        return (force - dual_step @ jacobian) / curvature, dual_step
    right_side = force + (residual / compliance) @ jacobian
    step = solve_normal(jacobian.T / compliance**0.5, curvature, right_side)
    return step, (jacobian @ step - residual) / compliance


def solve_relaxation(program: Program) -> Relaxation:
    """Solve a feasible program in real numbers, by a primal-dual interior-point method.

    With design variances and a linear cost, this is the problem of Bethel (1989) and
    Chromy (1987).
    """
    xp, lower = program.constraints.__array_namespace__(), program.lower
    constraint_count, stratum_count = program.constraints.shape[1:]
    sections = [constraint_count, constraint_count + stratum_count]
    is_free = program.upper > lower
    is_active = xp.concatenate([xp.ones(constraint_count, bool), is_free, is_free])
    start = xp.sqrt(lower * program.upper)
    scale = program.compute_objective(start)
    scale = xp.where(scale > 0, scale, 1.0)

    def get_sizes(slacks: Any) -> PerStratum:
        return lower + is_free * slacks[sections[0] : sections[1]]

    def take_step(state: _Iterate) -> _Iterate:
        slacks, duals, sizes = state.slacks, state.duals, get_sizes(state.slacks)
        values, slopes, curvatures = _differentiate_basis(program.basis, sizes)
        usage = (program.constraints @ values[..., None]).sum((0, 2))
        jacobian = xp.einsum("bkh,bh->kh", program.constraints, slopes * is_free)
        lagrangian = program.compute_lagrangian(duals[:constraint_count])
        gradient = (lagrangian * slopes).sum(0)

        gap = (slacks * duals) @ is_active
        barrier = gap / is_active.sum() * xp.maximum((1 - state.step_length) ** 2, 0.1)
        _, lower_force, upper_force = xp.split(barrier / slacks, sections)
        stiffness, lower_stiffness, upper_stiffness = xp.split(duals / slacks, sections)
        curvature = xp.maximum((lagrangian * curvatures).sum(0), 0)
        step, dual_step = _solve_newton_system(
            curvature + lower_stiffness + upper_stiffness,
            jacobian,
            1 / stiffness,
            (lower_force - upper_force - gradient) * is_free,
            1 + _TOLERANCE - usage - barrier / duals[:constraint_count],
        )
        infeasibility = 1 + _TOLERANCE - usage - slacks[:constraint_count]
        slack_step = xp.concatenate([infeasibility - jacobian @ step, step, -step])
        bound_step = (barrier - duals * (slacks + slack_step)) / slacks * is_active
        dual_step = xp.concatenate([dual_step, bound_step[constraint_count:]])

        # Sizes at most halve, because a variance is far from linear below that.
        shrinkage = xp.maximum(-slack_step / slacks, -dual_step / duals).max() / 0.995
        length = 1 / xp.maximum(xp.maximum(shrinkage, (-2 * step / sizes).max()), 1)
        objective = (program.objective * values).sum() + _TOLERANCE * scale
        error = xp.maximum(gap / objective, abs(infeasibility).max())
        return _Iterate(
            slacks + length * slack_step,
            duals + length * dual_step,
            length,
            error,
            state.iteration + 1,
        )

    slacks = xp.concatenate(
        [program.compute_usage(start) + 1, start - lower, program.upper - start]
    )
    slacks = xp.where(is_active, slacks, 1.0)
    share = np.repeat(
        [1 / constraint_count, 1 / stratum_count], [constraint_count, 2 * stratum_count]
    )
    final = _run_while(
        lambda state: (state.error > _TOLERANCE) & (state.iteration < _MAX_ITERATIONS),
        take_step,
        _Iterate(slacks, scale * share / slacks, 0.5, np.inf, 0),
    )
    multipliers = final.duals[:constraint_count]
    return Relaxation(get_sizes(final.slacks), multipliers, final.error <= _TOLERANCE)


def descend(program: Program, multipliers: Any, sizes: PerStratum) -> PerStratum:
    """Take feasible steps of one unit that lower the objective, until none is left.

    Each pass tries the strata in order of constraint usage per unit of improvement.
    """
    xp = program.constraints.__array_namespace__()

    def try_step(usage: Any, change: Any) -> tuple[Any, Any]:
        is_feasible = (usage + change <= MAX_USAGE).all()
        return xp.where(is_feasible, usage + change, usage), is_feasible

    def run_pass(state: tuple[Any, Any]) -> tuple[Any, Any]:
        sizes = state[0]
        moved = xp.clip(sizes + program.descent_direction, program.lower, program.upper)
        gain, change = program.compute_changes(sizes, moved)
        order = xp.argsort(change @ multipliers / xp.where(gain > 0, gain, 1.0))
        change = xp.where(gain[:, None] > 0, change, np.inf)[order]
        is_taken = _run_scan(try_step, program.compute_usage(sizes), change)[1]
        return xp.where(is_taken[xp.argsort(order)], moved, sizes), is_taken.any()

    return _run_while(lambda state: state[1], run_pass, (sizes, True))[0]


def round_relaxation(program: Program, relaxation: Relaxation) -> PerStratum:
    """Round towards feasibility, and then `descend`."""
    xp = program.constraints.__array_namespace__()
    direction = program.descent_direction
    rounded = direction * xp.floor(direction * relaxation.sizes)
    sizes = program.get_safe_sizes()
    for candidate in (rounded - direction, rounded):
        candidate = xp.clip(candidate, program.lower, program.upper)
        is_feasible = (program.compute_usage(candidate) <= MAX_USAGE).all()
        sizes = xp.where(is_feasible, candidate, sizes)
    return descend(program, relaxation.multipliers, sizes)
