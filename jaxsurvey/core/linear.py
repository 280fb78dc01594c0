"""Fit a likelihood in linear predictors.

Autodiff works on the predictors alone, and the Hessian is formed as X'DX, a block of
rows at a time. That is several times faster than differentiating in the coefficients.
"""

from collections.abc import Callable
from functools import partial
from math import gcd
from typing import Any, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxsurvey.core.columns import inner, map_rows
from jaxsurvey.core.execution import jit
from jaxsurvey.core.families import Family, Predictors, Rows
from jaxsurvey.core.newton import (
    Matrix,
    Solution,
    Vector,
    minimize,
    slope,
    solve_symmetric,
)

_BLOCK = 8192


class Likelihood(Protocol):
    """A log-likelihood that acts on each row separately, such as a `Family`."""

    @property
    def predictors(self) -> int: ...

    def loglik(self, eta: Predictors, y: Rows) -> Rows: ...


class Regression(NamedTuple):
    """A model's data, with rows on the last axis."""

    x: Float[Any, "columns rows"]
    y: Any  # an array, or several, with a value for each row
    offset: Float[Any, " rows"] | None = None


def sum_over_blocks(function: Callable[[Any], Any], data: Any) -> Any:
    """Add up `function` over blocks of rows that fit in cache."""
    rows = jax.tree.leaves(data)[0].shape[-1]
    size = gcd(rows, _BLOCK)
    if size < _BLOCK // 8 or rows <= _BLOCK:
        return function(data)

    def of_block(number: Any) -> Any:
        cut = partial(
            lax.dynamic_slice_in_dim,
            start_index=number * size,
            slice_size=size,
            axis=-1,
        )
        return function(jax.tree.map(cut, data))

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_block, 0))
    return lax.fori_loop(
        0, rows // size, lambda i, sums: jax.tree.map(jnp.add, sums, of_block(i)), zeros
    )


def predictors(
    family: Likelihood, theta: Vector, x: Array, offset: Array | None
) -> Predictors:
    """`theta` holds each predictor's coefficients in turn, then any thresholds."""
    slopes, thresholds = jnp.split(theta, [family.predictors * len(x)])
    eta = slopes.reshape(family.predictors, len(x)) @ x + (
        0.0 if offset is None else offset
    )
    return jnp.concatenate(
        [eta, jnp.broadcast_to(thresholds[:, None], (len(thresholds), x.shape[1]))]
    )


def compute_row_derivatives(
    family: Likelihood, eta: Predictors, y: Rows
) -> tuple[Rows, Array, Array]:
    if len(eta) == 1:  # forward mode stays elementwise, and so fuses
        first = slope(lambda eta: family.loglik(eta, y)[None])
        return family.loglik(eta, y), first(eta), slope(first)(eta)[None]

    def score(eta: Predictors) -> Predictors:
        return jax.grad(lambda eta: family.loglik(eta, y).sum())(eta)

    def curvature(direction: Array) -> Predictors:
        return jax.jvp(
            score, (eta,), (jnp.broadcast_to(direction[:, None], eta.shape),)
        )[1]

    return family.loglik(eta, y), score(eta), jax.vmap(curvature)(jnp.eye(len(eta)))


def _spread_over_columns(family: Likelihood, by_predictor: Array, x: Array) -> Array:
    """The chain rule, from the predictors on the first axis to `theta`."""
    slopes, thresholds = jnp.split(by_predictor, [family.predictors])
    return jnp.concatenate([(slopes[:, None] * x).reshape(-1, x.shape[1]), thresholds])


def total(family: Likelihood, x: Array, by_predictor: Array) -> Vector:
    """The same, added up over the rows."""
    slopes, thresholds = jnp.split(by_predictor, [family.predictors])
    return jnp.concatenate([inner(slopes, x).ravel(), thresholds.sum(-1)])


class Scores(eqx.Module):
    """Each row's gradient, with axes (parameter, row), made a parameter at a time."""

    by_predictor: Predictors
    x: Float[Array, "columns rows"]
    predictors: int = eqx.field(static=True)

    def __len__(self) -> int:
        return len(self.by_predictor) + self.predictors * (len(self.x) - 1)

    def __getitem__(self, parameter: Any) -> Rows:
        predictor, column = jnp.divmod(parameter, len(self.x))
        threshold = parameter - self.predictors * len(self.x)
        score = self.by_predictor[
            jnp.where(threshold < 0, predictor, self.predictors + threshold)
        ]
        return score * jnp.where(threshold < 0, self.x[column], 1.0)


def scores(
    family: Likelihood, theta: Vector, data: Regression, weights: Rows
) -> Scores:
    """They are zero where a row has no weight."""
    eta = predictors(family, theta, data.x, data.offset)
    score = compute_row_derivatives(family, eta, data.y)[1]
    return Scores(jnp.where(weights != 0, score, 0.0), data.x, family.predictors)


def derivatives(
    family: Likelihood, theta: Vector, data: Regression, weights: Rows
) -> tuple[Array, Vector, Matrix]:
    """The negative weighted log-likelihood, its gradient and its Hessian."""

    def of_block(block: tuple[Regression, Rows]) -> tuple[Array, Vector, Matrix]:
        (x, y, offset), weights = block
        rows = compute_row_derivatives(family, predictors(family, theta, x, offset), y)
        value, score, curvature = (
            jnp.where(weights != 0, -weights * r, 0.0) for r in rows
        )
        curvature = lax.optimization_barrier(curvature)  # or each column remakes it
        added = partial(total, family, x)
        half = jax.vmap(partial(_spread_over_columns, family, x=x), 0, 1)(curvature)
        return value.sum(), added(score), map_rows(added, half)

    return sum_over_blocks(of_block, (data, weights))


def gradient(
    family: Likelihood, theta: Vector, data: Regression, weights: Rows
) -> Vector:
    """As in `derivatives`, but with a derivative in the weights even at zero."""
    eta = predictors(family, theta, data.x, data.offset)
    score = compute_row_derivatives(family, eta, data.y)[1]
    return total(family, data.x, -weights * score)


def apply_newton_step(theta: Vector, hessian: Matrix, change: Vector) -> Vector:
    """Where a minimum moves, to first order, if the gradient there changes."""
    return theta - solve_symmetric(hessian, change)


@partial(jit, static_argnums=0)
def fit(family: Family, start: Vector, data: Regression, weights: Rows) -> Solution:
    convex = (family.name, family.link) != ("gaussian", "log")
    return minimize(
        lambda theta: derivatives(family, theta, data, weights), start, convex=convex
    )


def sandwich(bread: Array, meat: Array) -> Array:
    return solve_symmetric(bread, solve_symmetric(bread, meat).T)


def compute_starting_values(family: Family, data: Regression, weights: Rows) -> Array:
    """Zeros, except for the thresholds and a first column of ones."""
    start = jnp.zeros(family.predictors * len(data.x) + family.thresholds)
    if family.is_categorical:
        spaced = jnp.linspace(-1, 1, family.thresholds)
        return start.at[len(start) - family.thresholds :].set(spaced)
    level = weights @ data.y / weights.sum()
    if data.offset is not None and family.link == "log":
        level = weights @ data.y / (weights @ jnp.exp(data.offset))
    link = {"identity": level, "log": jnp.log(level), "inverse": 1 / level}.get(
        family.link, 0.0
    )
    constant = ((data.x[0] == 1) | (weights == 0)).all()
    return start.at[0].set(jnp.where(constant & jnp.isfinite(link), link, 0.0))
