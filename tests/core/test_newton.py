"""The solvers against closed forms, and their derivatives against analytic ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxsurvey.core import newton
from jaxsurvey.core.execution import jit

pytestmark = pytest.mark.usefixtures("x64")


def differentiate_loss(scale, theta):
    """The loss exp(theta) - scale theta, whose minimum is at log(scale)."""
    return newton.autodiff(lambda at: (jnp.exp(at) - scale * at).sum(), theta)


def solve_by_minimize(scale):
    return newton.minimize(lambda at: differentiate_loss(scale, at), jnp.zeros(1))


def solve_by_minimize_with_aux(scale):
    def derivatives(scale, theta):
        return *differentiate_loss(scale, theta), (theta * 1.0, jnp.ones((), int))

    solution, (theta, _) = newton.minimize_with_aux(
        derivatives, scale, jnp.zeros(1), 1.0
    )
    return newton.Solution(theta, solution.ok)


def solve_by_find_root(scale):
    return newton.find_root(lambda at: jnp.exp(at) - scale, jnp.zeros(1), scale[None])


def solve_by_find_saddle(scale):
    def derivatives(scale, theta):
        return differentiate_loss(scale, theta)[1:]

    return newton.find_saddle(derivatives, scale, jnp.zeros(1), 1.0)[0]


@pytest.mark.parametrize(
    "solve",
    [
        solve_by_minimize,
        solve_by_minimize_with_aux,
        solve_by_find_root,
        solve_by_find_saddle,
    ],
)
def test_solutions_and_their_derivatives_are_those_of_the_logarithm(solve):
    def compute_root(scale):
        return solve(scale).theta[0]

    def compute_derivatives(scale):
        first = jax.grad(compute_root)
        return (
            solve(scale).ok,
            compute_root(scale),
            first(scale),
            jax.jacfwd(first)(scale),
        )

    scales = np.array([0.01, 3.0, 500.0])
    ok, *actual = jit(jax.vmap(compute_derivatives))(scales)
    assert ok.all()
    np.testing.assert_allclose(
        actual, [np.log(scales), 1 / scales, -1 / scales**2], 1e-9
    )


def test_a_minimum_at_infinity_is_not_ok():
    assert not jit(solve_by_minimize)(0.0).ok


def test_the_objective_is_traced_once():
    traced = []

    def derivatives(theta):
        traced.append(theta)
        return differentiate_loss(2.0, theta)

    jit(lambda start: newton.minimize(derivatives, start))(np.zeros(1))
    assert len(traced) == 1


def test_a_nonconvex_loss_is_minimised_from_near_its_maximum():
    def derivatives(theta):
        return newton.autodiff(lambda at: ((at**2 - 1) ** 2).sum() + 1, theta)

    solve = jit(lambda start: newton.minimize(derivatives, start, convex=False))
    np.testing.assert_allclose(solve(np.array([0.01, -0.2])).theta, [1, -1], 1e-12)


@given(st.integers(0, 2**32))
def test_redundant_badly_scaled_equations_are_solved(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(20, 3))
    x = np.column_stack([x, x.sum(1)]) * 10.0 ** rng.integers(-6, 7, 4)
    y = rng.normal(size=20)
    solution = newton.solve_symmetric(x.T @ x, x.T @ y)
    expected = x[:, :3] @ np.linalg.solve(x[:, :3].T @ x[:, :3], x[:, :3].T @ y)
    np.testing.assert_allclose(x @ solution, expected, atol=1e-9)
    assert not newton.is_regular(x.T @ x)
    assert newton.is_regular(x[:, :3].T @ x[:, :3])
