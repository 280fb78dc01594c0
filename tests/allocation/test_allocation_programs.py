"""The solver of the allocation programs, against brute force and SciPy."""

from itertools import product

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

from jaxsurvey.allocation.convex_program import (
    Basis,
    Program,
    round_relaxation,
    solve_relaxation,
)
from jaxsurvey.allocation.integer_program import solve_integer_program


def generate_program(rng, counts, target_count, *, is_bayesian, has_budget=False):
    """A random program that a random allocation meets exactly."""
    stratum_count, lower = len(counts), np.minimum(4.0, counts)
    shape = target_count, stratum_count
    variance = rng.lognormal(0, 1.5, shape) * (rng.random(shape) < 0.85)
    terms = [0, 0, 2.5, 1] if is_bayesian else [0, 1, 0, 0]
    variances = np.multiply.outer(terms, variance)
    costs = np.outer(
        [1, 0, 0, 0], rng.uniform(1, 5, stratum_count).round(rng.integers(2))
    )
    if has_budget:
        costs, variances = variances.sum(1), costs[:, None]
    basis = Basis(counts, np.ones(stratum_count), np.zeros(stratum_count))
    program = Program(basis, costs, variances, lower, counts)
    usage = program.compute_usage(lower + (counts - lower) * rng.uniform(0.05, 0.9))
    return program._replace(constraints=variances / np.where(usage, usage, 1)[:, None])


@given(st.integers(0, 2**31), st.booleans(), st.booleans())
def test_whole_sizes_equal_brute_force(seed, is_bayesian, has_budget):
    rng = np.random.default_rng(seed)
    counts = rng.integers(2, 20, 4).astype(float)
    program = generate_program(
        rng, counts, 3, is_bayesian=is_bayesian, has_budget=has_budget
    )
    sizes = np.array(
        list(product(*map(np.arange, program.lower, counts + 1, strict=True)))
    )
    values = program.basis.evaluate(sizes)
    usage = np.einsum("bkh,bnh->nk", program.constraints, values)
    objective = np.einsum("bh,bnh->n", program.objective, values)

    is_deferred = rng.random(usage.shape[1]) < 0.5 * (not has_budget)
    solution = solve_integer_program(program, is_deferred)
    row = np.flatnonzero((sizes == solution.sizes).all(1)).item()
    is_feasible = (usage <= 1 + 1e-12).all(1)
    assert is_feasible[row]
    assert objective[row] == pytest.approx(objective[is_feasible].min(), rel=1e-9)
    assert solution.relative_gap == 0


@pytest.mark.parametrize("target_count", [3, 20])
def test_relaxation_and_multipliers_equal_slsqp(target_count):
    rng = np.random.default_rng(1)
    counts = rng.integers(50, 500, 8).astype(float)
    program = generate_program(rng, counts, target_count, is_bayesian=True)
    expected = optimize.minimize(
        lambda shares: program.compute_objective(shares * counts) / 1000,
        np.full(8, 0.9),
        method="SLSQP",
        bounds=optimize.Bounds(4 / counts, 1),
        constraints={
            "type": "ineq",
            "fun": lambda s: 1 - program.compute_usage(s * counts),
        },
        options={"ftol": 1e-12},
    )
    relaxation = solve_relaxation(program)
    assert relaxation.converged
    np.testing.assert_allclose(relaxation.sizes, expected.x * counts, rtol=1e-4)
    np.testing.assert_allclose(
        relaxation.multipliers / 1000, expected.multipliers, atol=1e-4
    )


def test_traced_solver_equals_numpy(x64):
    rng = np.random.default_rng(2)
    program = generate_program(rng, rng.integers(3, 900, 12) * 1.0, 4, is_bayesian=True)

    def solve(program):
        return round_relaxation(program, solve_relaxation(program))

    np.testing.assert_array_equal(jax.jit(solve)(program), solve(program))


def test_large_program_is_feasible_and_near_its_bound():
    rng = np.random.default_rng(3)
    program = generate_program(
        rng, rng.integers(3, 900, 300) * 1.0, 20, is_bayesian=False
    )
    solution = solve_integer_program(program, np.zeros(20, bool))
    assert program.compute_usage(solution.sizes).max() <= 1 + 1e-12
    cost = program.compute_objective(solution.sizes)
    relaxed_cost = program.compute_objective(solve_relaxation(program).sizes)
    assert 0 <= solution.relative_gap <= 1 - relaxed_cost / cost + 1e-7 < 0.002
