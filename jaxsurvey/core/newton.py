"""Damped Newton solvers with implicit derivatives, and L-BFGS for large fits."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float
lazy import optax

from jaxsurvey.core.implicit import Objective, solve_implicitly

Vector = Float[Array, " p"]
Matrix = Float[Array, "p p"]
_MAX_EVALUATIONS = 200
_RIDGE = 1e-13
# Relative to the objective; from here one more step reaches rounding error.
_TOLERANCE = 1e-12


class Solution(eqx.Module):
    """`ok` is false if the solver stalled, or the optimum lies at infinity."""

    theta: Vector
    ok: Bool[Array, ""]


def slope(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """The derivative of a function that acts on each element separately."""
    return lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1]


def autodiff(
    loss: Callable[[Vector], Array], theta: Vector
) -> tuple[Array, Vector, Matrix]:
    """The value, gradient and Hessian, in one sweep."""

    def gradient(theta: Vector) -> tuple[Vector, tuple[Array, Vector]]:
        both = jax.value_and_grad(loss)(theta)
        return both[1], both

    hessian, (value, first) = jax.jacfwd(gradient, has_aux=True)(theta)
    return value, first, hessian


def get_diagonal(matrix: Matrix) -> Vector:
    """As `jnp.diag`, which is many times slower to trace."""
    return lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))


def _scale_to_unit_diagonal(matrix: Matrix) -> tuple[Matrix, Vector]:
    scale = lax.abs(get_diagonal(lax.stop_gradient(matrix)))
    scale = lax.sqrt(lax.select(scale > 0, scale, lax.full_like(scale, 1)))
    return matrix / scale / scale[:, None], scale


@jax.jit
def solve_symmetric(matrix: Matrix, right: Array) -> Array:
    """Solve at any scaling, even if consistent equations are redundant."""
    if not right.size:
        return right.astype(float)
    scaled, scale = _scale_to_unit_diagonal(matrix)
    factors, _, order = lax.linalg.lu(scaled + _RIDGE * jnp.eye(len(scale)))
    substitute = partial(lax.linalg.triangular_solve, factors, left_side=True)

    def solve_factored(columns: Array) -> Array:
        return substitute(substitute(columns[order], lower=True, unit_diagonal=True))

    scale = scale[:, None]
    columns = right.reshape(len(scale), -1) / scale
    solution = solve_factored(columns)
    solution += solve_factored(columns - scaled @ solution)  # removes the ridge's bias
    return (solution / scale).reshape(right.shape)


@jax.jit
def is_regular(hessian: Matrix) -> Bool[Array, ""]:
    """Whether the Hessian is positive definite, clear of rounding error."""
    factor = lax.linalg.cholesky(_scale_to_unit_diagonal(hessian)[0])
    return (get_diagonal(factor) > 1e-6).all()


def _solve_with_positive_curvature(hessian: Matrix, gradient: Vector) -> Vector:
    """Newton's step, with the Hessian's eigenvalues replaced by their magnitudes."""
    scaled, scale = _scale_to_unit_diagonal(hessian)
    if len(gradient) == 1:  # under `vmap`, this saves a LAPACK call for each element
        return gradient / (scale**2 * (lax.abs(scaled[0]) + _RIDGE))
    vectors, values = lax.linalg.eigh(scaled)
    rotated = (gradient / scale) @ vectors
    return vectors @ (rotated / (lax.abs(values) + _RIDGE)) / scale


class _Point(NamedTuple):
    theta: Vector
    merit: Array
    step: Vector  # to be subtracted
    distance: Array  # to the solution, squared, in the merit's units
    tolerance: Array
    hessian_diagonal: Vector


class _State(NamedTuple):
    point: _Point
    auxiliary: Any
    ok: Array
    initial_diagonal: Vector  # zeros until the first evaluation
    converged_count: Array  # accepted points since the first within tolerance
    step_length: Array
    evaluation_count: Array


@jax.jit
def _update_state(state: _State, trial: _Point, auxiliary: Any) -> _State:
    """Accept the trial point, or else shorten the step."""
    point, is_first = state.point, state.evaluation_count == 0
    # Without a sufficient decrease, steps can cycle around a minimum.
    decrease = 0.01 * state.step_length * lax.min(point.distance, abs(point.merit))
    threshold = point.merit + 1e-10 * abs(point.merit) - decrease
    is_accepted = is_first | (trial.merit <= threshold)
    is_accepted &= lax.is_finite(trial.merit + trial.distance)
    is_converged = trial.distance <= trial.tolerance
    # Near a finite solution convergence is quadratic. Towards infinity the distance
    # only shrinks by a constant factor, however small it gets.
    ok = is_converged & (trial.distance < 0.05 * point.distance)
    ok &= state.converged_count == 0
    # One parameter may also diverge in one step, to where its curvature has vanished.
    diagonal = lax.select(is_first, trial.hessian_diagonal, state.initial_diagonal)
    is_growing = -trial.step * lax.sign(trial.theta) > 1e-3 * abs(trial.theta)
    ok &= ~(is_growing & (trial.step**2 * diagonal > 1e3 * trial.tolerance)).any()
    accepted = _State(
        trial,
        auxiliary,
        state.ok | ok,
        diagonal,
        state.converged_count + (is_converged | (state.converged_count > 0)),
        lax.full_like(state.step_length, 1),
        state.evaluation_count + 1,
    )
    rejected = state._replace(
        initial_diagonal=diagonal,
        step_length=state.step_length / 4,
        evaluation_count=accepted.evaluation_count,
    )
    return jax.tree.map(partial(lax.select, is_accepted), accepted, rejected)


def _iterate(
    create_point: Callable[..., _Point],
    extra_step_count: int,
    objective: Objective,
    start: Vector,
    auxiliary: Any,
) -> tuple[Vector, Array, Any]:
    """Iterate to a point within tolerance, and for `extra_step_count` steps more."""

    def is_unfinished(state: _State) -> Array:
        return (
            (state.converged_count <= extra_step_count)
            & (state.step_length > 1e-30)
            & (state.evaluation_count < _MAX_EVALUATIONS)
        )

    def advance(state: _State) -> _State:
        theta = state.point.theta - state.step_length * state.point.step
        terms, residuals, auxiliary = objective(theta)
        trial = create_point(theta, state.initial_diagonal, residuals, *terms)
        return _update_state(state, trial, auxiliary)

    zeros = np.zeros(start.shape, start.dtype)
    zero, one, infinity = np.array([0, 1, np.inf], start.dtype)
    origin = _Point._make((start, infinity, zeros, infinity, zero, zeros))
    count = np.int32(0)
    state = _State._make((origin, auxiliary, np.False_, zeros, count, one, count))
    point, auxiliary, ok, *_ = lax.while_loop(is_unfinished, advance, state)
    if extra_step_count:  # the auxiliary output belongs to this point
        return point.theta, ok, auxiliary
    is_converged = point.distance <= point.tolerance
    return (
        lax.select(is_converged, point.theta - point.step, point.theta),
        ok,
        auxiliary,
    )


@partial(jax.jit, static_argnums=0)
def _create_descent_point(
    is_convex: bool,
    theta: Vector,
    _initial_diagonal: Vector,
    gradient: Vector,
    value: Array,
    hessian: Matrix,
    size: Any,
) -> _Point:
    solve = solve_symmetric if is_convex else _solve_with_positive_curvature
    step, diagonal = solve(hessian, gradient), abs(get_diagonal(hessian))
    tolerance = _TOLERANCE * (abs(value) if size is None else size)
    tolerance += 1e-26 * diagonal @ theta**2  # rounding error
    return _Point(theta, value, step, abs(step @ gradient), tolerance, diagonal)


def minimize(
    derivatives: Callable[[Vector], tuple[Any, ...]],
    start: Vector,
    *,
    convex: bool = True,
    size: Any = None,
) -> Solution:
    """Minimise a function, given its value, gradient and Hessian together.

    The solution can be differentiated in whatever `derivatives` closes over. `size`
    is the function's natural size, if its value is no guide to that.
    """

    def evaluate(theta: Vector) -> tuple[Any, Vector, None]:
        value, gradient, hessian = derivatives(theta)[:3]
        return (value, hessian, size), gradient, None

    iterate = partial(_iterate, partial(_create_descent_point, convex), 0)
    return Solution(*solve_implicitly(evaluate, start, iterate, solve_symmetric)[:2])


def minimize_with_aux(
    derivatives: Callable[[Any, Vector], tuple[Array, Vector, Matrix, Any]],
    data: Any,
    start: Vector,
    size: Array,
    *,
    convex: bool = False,
) -> tuple[Solution, Any]:
    """Also return the fourth result at the minimum; `derivatives` is traced once."""

    def evaluate(theta: Vector) -> tuple[Any, Vector, Any]:
        value, gradient, hessian, auxiliary = derivatives(data, theta)
        return (value, hessian, size), gradient, auxiliary

    iterate = partial(_iterate, partial(_create_descent_point, convex), 1)
    theta, ok, auxiliary = solve_implicitly(evaluate, start, iterate, solve_symmetric)
    return Solution(theta, ok), auxiliary


def fix_parameters(
    free: Vector, gradient: Vector, hessian: Matrix
) -> tuple[Vector, Matrix]:
    """Derivatives with which the parameters that are not `free` stay as they start."""
    return gradient * free, hessian * jnp.outer(free, free) + jnp.diag(1 - free)


def _create_root_point(
    theta: Vector, _initial_diagonal: Vector, residuals: Vector, jacobian: Matrix
) -> _Point:
    step, merit = jnp.linalg.solve(jacobian, residuals), residuals @ residuals
    distance = merit + 0 * step.sum()  # NaN if the Jacobian is singular
    tolerance = lax.full_like(merit, 1e-16)
    return _Point(theta, merit, step, distance, tolerance, (jacobian**2).sum(0))


def find_root(
    equations: Callable[[Vector], Vector],
    start: Vector,
    scale: Vector,
    jacobian: Callable[[Vector], Matrix] | None = None,
) -> Solution:
    """Solve `equations(theta) = 0`; `scale` is the natural size of each equation."""
    scale = lax.stop_gradient(scale)

    def evaluate(theta: Vector) -> tuple[Any, Vector, None]:
        if jacobian is None:
            differentiate = jax.jacfwd(lambda at: (equations(at),) * 2, has_aux=True)
            matrix, residuals = differentiate(theta)
        else:
            matrix, residuals = jacobian(theta), equations(theta)
        return (matrix / scale[:, None],), residuals / scale, None

    iterate = partial(_iterate, _create_root_point, 0)
    return Solution(*solve_implicitly(evaluate, start, iterate, jnp.linalg.solve)[:2])


def _create_saddle_point(
    theta: Vector,
    initial_diagonal: Vector,
    gradient: Vector,
    hessian: Matrix,
    size: Any,
) -> _Point:
    step, diagonal = jnp.linalg.solve(hessian, gradient), abs(get_diagonal(hessian))
    scale = lax.select(initial_diagonal > 0, initial_diagonal, diagonal)
    distance = abs(step) @ abs(gradient)  # at a saddle, signs could cancel
    tolerance = lax.convert_element_type(_TOLERANCE * size, distance.dtype)
    return _Point(
        theta, (gradient**2 / scale).sum(), step, distance, tolerance, diagonal
    )


def find_saddle(
    derivatives: Callable[[Any, Vector], tuple[Vector, Matrix]],
    data: Any,
    start: Vector,
    size: Array,
) -> tuple[Solution, Matrix]:
    """Where a gradient vanishes, and the Hessian of the last step, to six digits."""

    def evaluate(theta: Vector) -> tuple[Any, Vector, Matrix]:
        gradient, hessian = derivatives(data, theta)
        return (hessian, size), gradient, hessian

    iterate = partial(_iterate, _create_saddle_point, 0)
    theta, ok, hessian = solve_implicitly(evaluate, start, iterate, jnp.linalg.solve)
    return Solution(theta, ok), hessian


def minimize_large(loss: Callable[[Vector], Array], start: Vector) -> Solution:
    """Minimise by optax's L-BFGS, which forms no Hessian. Not differentiable."""
    solver, value_and_grad = optax.lbfgs(), optax.value_and_grad_from_state(loss)

    def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
        theta, memory, _, count = state
        value, gradient = value_and_grad(theta, state=memory)
        step, memory = solver.update(
            gradient, memory, theta, value=value, grad=gradient, value_fn=loss
        )
        progressing = jnp.abs(optax.tree.vdot(gradient, step)) > 1e-15 * jnp.abs(value)
        return theta + step, memory, progressing, count + 1

    theta, *_ = lax.while_loop(
        lambda state: state[2] & (state[3] < 5000),
        advance,
        (start, solver.init(start), jnp.array(True), 0),
    )
    # One Newton step, by conjugate gradients, shows how far the optimum still is.
    gradient, hessian_times = jax.linearize(jax.grad(loss), theta)
    divide = partial(jax.scipy.sparse.linalg.cg, hessian_times, tol=1e-6, maxiter=1000)
    step, probe = divide(gradient)[0], jax.random.normal(jax.random.key(0), theta.shape)
    # A singular Hessian has an arbitrary vector outside its range.
    regular = jnp.abs(hessian_times(divide(probe)[0]) - probe).max() < 1e-3
    near = (jnp.abs(step) <= 1e-4 * (1 + jnp.abs(theta))).all()
    return Solution(theta - step, near & regular)
