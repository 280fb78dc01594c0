"""A user's own likelihood or estimating equations, with design-based errors."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_jaxpr
from jaxtyping import Array

from jaxsurvey.core import newton
from jaxsurvey.core.errors import ConvergenceError, SurveyError, check_choice
from jaxsurvey.core.execution import jit
from jaxsurvey.core.linear import sum_over_blocks
from jaxsurvey.core.newton import Solution
from jaxsurvey.core.padding import pad
from jaxsurvey.core.precision import float64
from jaxsurvey.core.status import Status
from jaxsurvey.core.tracing import (
    fill_unused_rows,
    get_namespace,
    is_traced,
)
from jaxsurvey.designs.checks import fail_if
from jaxsurvey.designs.design import Design
from jaxsurvey.designs.selection import Selection
from jaxsurvey.designs.variance import DesignCovariance, estimate_variance
from jaxsurvey.tables.covariance import DeferredCovariance
from jaxsurvey.tables.estimate import Coefficients, Estimate
from jaxsurvey.tables.traced import build_series
lazy from jaxsurvey.descriptive.model_means import estimate_function_means

Columns = Sequence[str | Sequence[str]]
_MAX_FOR_NEWTON = 300


def _shaped_like(start: Any, theta: Any) -> Any:
    leaves, structure = jax.tree.flatten(start)
    edges = pairwise(accumulate((leaf.size for leaf in leaves), initial=0))
    pairs = zip(edges, leaves, strict=True)
    return structure.unflatten(theta[a:b].reshape(leaf.shape) for (a, b), leaf in pairs)


@dataclass(frozen=True, eq=False)
class _ByIdentity:
    """Makes any callable a cache key, also an instance of an unhashable dataclass."""

    value: Any

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


@dataclass(frozen=True)
class _Problem:
    """A per-row function of flat parameters. Data have rows on their last axis."""

    program: Callable[..., Any] = field(compare=False)
    identity: Hashable  # equal if compiled code can be shared
    solver: str  # "newton", "lbfgs", or "root" for equations

    @classmethod
    def traced(
        cls, function: Callable[..., Any], start: Any, solver: str, *example: Any
    ) -> Self:
        """Trace it anew: `jit` would keep old values of the globals that it reads."""

        def of_row(theta: Array, *row: Array) -> Array:
            answer = jax.tree.leaves(function(_shaped_like(start, theta), *row))
            return jnp.concatenate([jnp.ravel(leaf) for leaf in answer])

        try:
            program = jax.make_jaxpr(of_row)(*example)
        except Exception as error:
            raise SurveyError(
                "The function must take the parameters and one value for each of "
                f"`columns`, and use jax.numpy. {type(error).__name__}: {error}"
            ) from error
        if is_traced(*program.consts):  # it reads a scenario, or other traced values
            evaluate = partial(eval_jaxpr, program.jaxpr, program.consts)
            return cls(evaluate, _ByIdentity(evaluate), solver)
        constants = [np.array(each) for each in program.consts]
        identity = str(program), *(each.tobytes() for each in constants)
        identity += (_ByIdentity(getattr(function, "__func__", function)),)
        return cls(partial(eval_jaxpr, program.jaxpr, constants), identity, solver)

    def of_row(self, theta: Array, row: list[Array]) -> Array:
        return self.program(theta, *row)[0]

    def rows(self, theta: Array, data: list[Array]) -> Array:
        return jax.vmap(self.of_row, (None, -1), -1)(theta, data)

    def scores(self, theta: Array, data: list[Array]) -> Array:
        if self.solver == "root":
            return self.rows(theta, data)
        gradient = jax.grad(lambda theta, row: self.of_row(theta, row)[0])
        return jax.vmap(gradient, (None, -1), -1)(theta, data)

    def total(self, theta: Array, data: list[Array], weights: Array) -> Array:
        return sum_over_blocks(
            lambda block: self.rows(theta, block[0]) @ block[1], (data, weights)
        )

    def derivatives(
        self, theta: Array, data: list[Array], weights: Array
    ) -> tuple[Array, Array, Array]:
        def of_block(block: tuple[list[Array], Array]) -> tuple[Array, ...]:
            def loss(theta: Array) -> Array:
                return -self.rows(theta, block[0])[0] @ block[1]

            return newton.autodiff(loss, theta)

        return sum_over_blocks(of_block, (data, weights))

    def __call__(self, weights: Array, given: tuple[Any, ...]) -> tuple[Array, Array]:
        solution = self.solve(*given, weights)
        return solution.theta, solution.ok

    def solve(self, start: Array, data: list[Array], weights: Array) -> Solution:
        if self.solver == "lbfgs":
            return newton.minimize_large(
                lambda t: -self.total(t, data, weights)[0] / weights.sum(), start
            )
        if self.solver == "root":
            scale = jnp.abs(self.rows(start, data)) @ jnp.abs(weights)
            scale = jnp.where(scale > 0, scale, 1.0)
            return newton.find_root(
                lambda t: self.total(t, data, weights), start, scale
            )
        found = newton.minimize(
            lambda t: self.derivatives(t, data, weights), start, convex=False
        )
        return Solution(
            found.theta,
            found.ok
            & newton.is_regular(self.derivatives(found.theta, data, weights)[2]),
        )

    def values(self, theta: Array, data: list[Array], weights: Array) -> Array:
        """The parameters' derivatives in the weights."""
        if self.solver == "root":
            bread = -jax.jacfwd(self.total)(theta, data, weights)
        else:
            bread = self.derivatives(theta, data, weights)[2]
        return jnp.linalg.inv(bread) @ jnp.where(
            weights != 0, self.scores(theta, data), 0.0
        )


_rows, _solve, _values = (
    jit(f, static_argnums=0) for f in (_Problem.rows, _Problem.solve, _Problem.values)
)


def encode_columns(selection: Selection, columns: Columns) -> list[np.ndarray]:
    """Read each argument of a row function, with rows on the last axis."""
    table, rows = selection.design.table, selection.design.weighting.rows
    groups = [[c] if isinstance(c, str) else list(c) for c in columns]
    if not groups or isinstance(columns, str):
        raise SurveyError("`columns` must be a list of column names.")
    selection.require(table, [name for group in groups for name in group])
    used, data = selection.inside, []
    for given, group in zip(columns, groups, strict=True):
        values = [table.get_numbers(name, allow_missing=True) for name in group]
        values = pad(fill_unused_rows(get_namespace(values).stack(values), used), rows)
        data.append(values[0] if isinstance(given, str) else values)
    return data


class MEstimatorFit(Coefficients):
    """`parameters` has the shape of the start; `loglik` is None for equations."""

    parameters: Any
    loglik: float | None
    design: Design

    @float64
    def estimate_mean(
        self,
        function: Callable[..., Any],
        *,
        columns: Columns,
        by: Any = None,
        missing: str = "error",
    ) -> Estimate:
        """Estimate the population mean of `function(parameters, *values)`.

        The standard error includes the fit's, and its covariance with the average.
        Replicates move the parameters by their linearisation.

        Parameters
        ----------
        function
            In `jax.numpy`, for one row. It returns a number, an array or a dict.
        columns
            Its arguments after the parameters, as for `maximize`.
        by, missing
            As for `mean`. The mean is over every row of the design, including those
            that the fit left out for lack of an outcome.
        """
        selection, theta = Selection(self.design, missing), self.estimate.to_numpy()
        data = encode_columns(selection, columns)
        first_row = (values[..., 0] for values in data)
        problem = _Problem.traced(function, self.parameters, "root", theta, *first_row)
        return estimate_function_means(self, function, problem, selection, data, by)


def _convert_floats(values: Any) -> Any:
    is_jax = is_traced(*jax.tree.leaves(values))
    return (jnp if is_jax else np).asarray(values, float)


def _fit(
    function: Callable[..., Any],
    start: Any,
    design: Design,
    columns: Columns,
    solver: str,
    missing: str,
) -> MEstimatorFit:
    selection = Selection(design, missing)
    design = selection.design
    data = encode_columns(selection, columns)
    used, rows = selection.inside, design.weighting.rows
    weights = pad(design.weighting.weights * used, rows, 0)

    if isinstance(start, Mapping):  # JAX would sort a plain dict's keys
        start = OrderedDict((k, _convert_floats(v)) for k, v in start.items())
    else:
        start = _convert_floats(start)
    theta = get_namespace(start).concatenate(
        [leaf.ravel() for leaf in jax.tree.leaves(start)]
    )
    if solver == "auto":
        solver = "newton" if len(theta) <= _MAX_FOR_NEWTON else "lbfgs"
    first_row = (values[..., 0] for values in data)
    problem = _Problem.traced(function, start, solver, theta, *first_row)
    _check_start(problem, theta, data, used)

    solution = _solve(problem, theta, data, weights)
    status = fail_if(
        ~solution.ok,
        Status.NOT_CONVERGED,
        lambda: ConvergenceError(
            "No finite, unique solution was found. Try another start, and check that "
            "the data identify every parameter."
        ),
    )
    theta, design = solution.theta, selection.design.add_status(status)

    def compute_covariance() -> DesignCovariance:
        return estimate_variance(
            design,
            problem,
            (theta, data),
            row_mask=used,
            estimate=theta,
            derivatives=_values(problem, theta, data, weights),
            is_model=True,
        )

    notes = selection.notes
    if solver == "lbfgs" and design.replication is None and not is_traced(theta):
        record = DeferredCovariance(float64(compute_covariance))
    else:
        record = compute_covariance()
        notes = [*notes, *record.describe_missing_intervals()]
    named = start.items() if isinstance(start, dict) else [("theta", start)]
    names = [
        f"{name}{list(at) if at else ''}"
        for name, leaf in named
        for at in np.ndindex(leaf.shape)
    ]
    title = getattr(function, "__name__", type(function).__name__).strip("<>")
    fit = MEstimatorFit(
        build_series(theta, names, "estimate"), record, title=title, notes=notes
    )
    fit.parameters, fit.design = _shaped_like(start, theta), design
    fit.loglik = None
    if solver != "root":
        loglik = _rows(problem, theta, data)[0] @ weights
        fit.loglik = loglik if is_traced(loglik) else float(loglik)
    return fit


def _check_start(
    problem: _Problem, theta: np.ndarray, data: list[np.ndarray], used: np.ndarray
) -> None:
    first = _rows(problem, theta, data)[:, : len(used)]
    expected_count = len(theta) if problem.solver == "root" else 1
    if len(first) != expected_count:
        raise SurveyError(
            f"The function gives {len(first)} values for a row, and must give "
            f"{expected_count}."
        )
    if is_traced(first):  # the solver reports it
        return
    if (is_invalid := ~np.isfinite(first).all(0) & used).any():
        raise SurveyError(
            f"At the start, the function is not finite in row "
            f"{is_invalid.argmax() + 1}."
        )


@float64
def maximize(
    loglik: Callable[..., Any],
    start: Any,
    design: Design,
    *,
    columns: Columns,
    solver: str = "auto",
    missing: str = "error",
) -> MEstimatorFit:
    """Maximise the weighted sum of `loglik(parameters, *values)` over the rows.

    Parameters
    ----------
    loglik
        One row's log-likelihood, in `jax.numpy`.
    start
        An array, or a dict of numbers and arrays.
    columns
        The arguments after the parameters. A list of names arrives as a vector.
    solver
        "newton", or "lbfgs", which forms no Hessian until errors are asked for and
        is the default above 300 parameters.
    """
    check_choice("solver", solver, ("auto", "newton", "lbfgs"))
    return _fit(loglik, start, design, columns, solver, missing)


@float64
def solve(
    equations: Callable[..., Any],
    start: Any,
    design: Design,
    *,
    columns: Columns,
    missing: str = "error",
) -> MEstimatorFit:
    """Solve sum w `equations(parameters, *values)` = 0, one for each parameter."""
    return _fit(equations, start, design, columns, "root", missing)
