"""Solve the programs of `convex_program` in whole numbers, exactly if small."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
lazy from scipy import sparse
lazy from scipy.optimize import Bounds, LinearConstraint, milp
lazy from scipy.sparse.csgraph import connected_components

from jaxsurvey.allocation.convex_program import (
    MAX_USAGE,
    Basis,
    Program,
    Relaxation,
    round_relaxation,
    solve_relaxation,
)
from jaxsurvey.core.errors import ConvergenceError

MAX_SEARCHED_STRATA = 16
_MAX_KNAPSACK_STRATA = 60  # with one constraint, the search is much shorter
_MAX_WORK = 200_000  # search nodes times variables
_MAX_CANDIDATES = 200_000
_FORCING_USAGE = 1e3
_MAX_OFFSET = 100  # how far branch and bound looks from the relaxation, in units


class Solution(NamedTuple):
    """Whole sizes, and the fraction by which their objective may exceed the minimum.

    `multipliers` and `is_binding` describe the constraints in the relaxation.
    """

    sizes: np.ndarray
    relative_gap: float
    multipliers: np.ndarray
    is_binding: np.ndarray


def solve_integer_program(program: Program, is_deferred: np.ndarray) -> Solution:
    """Solve a feasible program, one independent block of strata at a time.

    Constraints marked `is_deferred` are added only if a solution violates them. Those
    of the whole population seldom bind, and would join all blocks into one.
    """
    is_used = ~is_deferred
    while True:
        sizes, relaxed = program.lower.copy(), program.lower.copy()
        multipliers, gap = np.zeros(len(is_used)), 0.0
        blocks = list(_find_blocks(program, is_used))
        for rows, strata in blocks:
            block = _fix_forced_sizes(_select_block(program, rows, strata))
            relaxation = solve_relaxation(block)
            if not relaxation.converged:
                raise ConvergenceError(
                    "The allocation's solver did not converge. Check that no target "
                    "is within rounding error of what the maxima give."
                )
            relaxed[strata], multipliers[rows] = relaxation[:2]
            search_limit = (
                MAX_SEARCHED_STRATA if len(rows) > 1 else _MAX_KNAPSACK_STRATA
            )
            search_limit /= len(blocks) ** (1 / 3)  # the blocks share the effort
            sizes[strata], block_gap = _search_block(block, relaxation, search_limit)
            gap += block_gap
        usage = program.compute_usage(relaxed)
        is_violated = np.maximum(usage, program.compute_usage(sizes)) > MAX_USAGE
        if not (is_violated & ~is_used).any():
            is_binding = usage > 1 - 1e-5
            gap = gap and float(gap / program.compute_objective(sizes))
            return Solution(sizes, gap, multipliers * is_binding, is_binding)
        is_used = is_used | is_violated


def _find_blocks(
    program: Program, is_used: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The constraints and strata of each connected component that has a constraint."""
    is_linked = program.constraints.any(0) & is_used[:, None]
    # A census has no variance, so it does not connect the domains that share it.
    is_linked &= (program.lower < program.upper) | (
        np.einsum(
            "bkh,bh->kh", program.constraints, program.basis.evaluate(program.lower)
        )
        > 0
    )
    rows, strata = np.nonzero(is_linked)
    row_count, node_count = len(is_used), sum(is_linked.shape)
    edges = np.ones(len(rows), bool), (rows, row_count + strata)
    graph = sparse.coo_array(edges, shape=(node_count, node_count))
    component = connected_components(graph, directed=False)[1]
    for label in np.unique(component[rows]):
        is_member = component == label
        yield (
            np.flatnonzero(is_member[:row_count]),
            np.flatnonzero(is_member[row_count:]),
        )


def _select_block(program: Program, rows: np.ndarray, strata: np.ndarray) -> Program:
    return Program(
        Basis(*(field[strata] for field in program.basis)),
        program.objective[:, strata],
        np.ascontiguousarray(program.constraints[:, rows[:, None], strata]),
        program.lower[strata],
        program.upper[strata],
    )


def _fix_forced_sizes(program: Program) -> Program:
    """Fix each size that cannot leave its safe bound, such as a required census.

    One unit less there would exceed a constraint `_FORCING_USAGE` times over, which
    leaves the relaxation almost without an interior.
    """
    safe = program.get_safe_sizes()
    moved = np.clip(safe + program.descent_direction, program.lower, program.upper)
    usage = program.compute_usage(safe) + program.compute_changes(safe, moved)[1]
    is_forced = (usage > _FORCING_USAGE).any(1)
    return program._replace(
        lower=np.where(is_forced, safe, program.lower),
        upper=np.where(is_forced, safe, program.upper),
    )


def _search_block(
    program: Program, relaxation: Relaxation, search_limit: float
) -> tuple[np.ndarray, float]:
    """The best sizes found, and by how much their objective may exceed the minimum.

    A size whose Lagrangian exceeds its stratum's least by more than the duality gap
    cannot improve on the rounded relaxation. Branch and bound searches the rest, if at
    most `search_limit` strata have a choice left.
    """
    sizes = round_relaxation(program, relaxation)
    objective = program.compute_objective(sizes)
    max_offset = min(_MAX_OFFSET, 2 + _MAX_CANDIDATES // len(sizes))
    offsets = np.arange(-max_offset, max_offset + 1)[:, None]
    candidates = np.round(relaxation.sizes) + offsets
    is_allowed = (program.lower <= candidates) & (candidates <= program.upper)
    values = program.basis.evaluate(np.clip(candidates, program.lower, program.upper))
    lagrangian = np.einsum(
        "bh,boh->oh", program.compute_lagrangian(relaxation.multipliers), values
    )
    gap = objective - lagrangian.min(0).sum() + relaxation.multipliers.sum()
    has_whole_costs = (program.objective % 1 == 0).all() and program.objective[0].any()
    if has_whole_costs:
        gap = np.floor(gap + 1e-9 * objective)
    if gap <= 1e-12 * objective or objective == 0:
        return sizes, 0.0
    is_allowed &= lagrangian - lagrangian.min(0) <= gap * (1 + 1e-9)
    if np.count_nonzero(is_allowed.sum(0) > 1) > search_limit:
        return sizes, gap

    first = np.where(is_allowed, candidates, np.inf).min(0)
    offset, stratum = np.nonzero(is_allowed[:-1] & is_allowed[1:])
    increments = values[:, offset + 1, stratum] - values[:, offset, stratum]
    improved, is_proven = _branch_and_bound(program, first, stratum, increments)
    if (program.compute_usage(improved) > MAX_USAGE).any():
        return sizes, gap
    saving = max(objective - program.compute_objective(improved), 0.0)
    is_proven &= not is_allowed[[0, -1]].any()
    return improved if saving else sizes, 0.0 if is_proven else max(gap - saving, 0.0)


def _branch_and_bound(
    program: Program, first: np.ndarray, stratum: np.ndarray, increments: np.ndarray
) -> tuple[np.ndarray, bool]:
    """Choose which further units to add to the sizes `first`, with HiGHS.

    Each unit is a variable in [0, 1] that changes the basis by its `increments`. By
    convexity earlier units are preferred, so only each stratum's sum must be whole.
    """
    unit_count, stratum_count = len(stratum), len(first)
    if not unit_count:
        return first, True

    def build_rows(coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        by_unit = np.einsum("bku,bu->ku", coefficients[1:, :, stratum], increments[1:])
        rows = np.hstack([by_unit, coefficients[0]])
        # HiGHS has absolute tolerances, so a unit's effect must be near 1.
        scale = np.abs(rows).max(1)
        scale[scale == 0] = 1
        return rows / scale[:, None], scale

    rows, scale = build_rows(program.constraints)
    membership = stratum == np.arange(stratum_count)[:, None]
    result = milp(
        1e3 * build_rows(program.objective[:, None])[0][0],
        constraints=[
            LinearConstraint(rows, ub=(1 - program.compute_usage(first)) / scale),
            LinearConstraint(np.hstack([membership, -np.eye(stratum_count)]), 0, 0),
        ],
        integrality=np.repeat([0, 1], [unit_count, stratum_count]),
        bounds=Bounds(0, np.append(np.ones(unit_count), membership.sum(1))),
        options={"mip_rel_gap": 0, "node_limit": 1 + _MAX_WORK // unit_count},
    )
    if result.x is None:
        return first, False
    return first + np.round(result.x[unit_count:]), result.status == 0
