"""Weighting steps. Each minimises a convex loss in a linear predictor.

A step sees how many copies of each row there are, and the weight of one copy.
Replicates and influence values change the copies, so nothing else is needed of it.
"""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ops import segment_sum
from jaxtyping import Array, ArrayLike, Float

from jaxsurvey.core.columns import Columns, Rows
from jaxsurvey.core.newton import Matrix, Vector, minimize, slope
from jaxsurvey.core.vectorised_log import softplus

METHODS = ("linear", "raking", "logit", "truncated", "empirical_likelihood")


class Rule(eqx.Module):
    """How a row's predictor `eta` changes its weight `v`."""

    def potential(self, eta: Rows, v: Rows) -> Rows:
        """The function of `eta` whose derivative is the new weight."""
        raise NotImplementedError

    def adjusted(self, eta: Rows, v: Rows) -> Rows:
        return slope(lambda eta: self.potential(eta, v))(eta)

    def loss(self, eta: Rows, v: Rows, responded: ArrayLike) -> Rows:
        return self.potential(eta, v) * responded

    def score(self, eta: Rows, v: Rows, responded: ArrayLike) -> Rows:
        return self.adjusted(eta, v) * responded


class Calibration(Rule):
    """Deville and Särndal's (1992) factors g, and Slud and Thibaudeau's compression.

    "truncated" minimises (g - 1)^2 / 2 + stiffness (g - clip(g))^2 / 2; with an
    infinite stiffness the bounds are hard.
    """

    method: str = eqx.field(static=True)
    lower: ArrayLike = -jnp.inf
    upper: ArrayLike = jnp.inf
    stiffness: ArrayLike = jnp.inf
    precision: Float[Any, " rows"] | None = None  # one over the model variance
    r_errors: bool = eqx.field(static=True, default=False)

    def potential(self, eta: Rows, v: Rows) -> Rows:
        q = 1.0 if self.precision is None else self.precision
        return v * self._integral(q * eta) / q

    def _integral(self, t: Rows) -> Rows:
        lower, upper = jnp.asarray(self.lower), jnp.asarray(self.upper)
        if self.method == "raking":
            return jnp.exp(t)
        if self.method == "empirical_likelihood":
            return -jnp.log1p(-t)
        if self.method == "logit":
            rate = (upper - lower) / ((upper - 1) * (1 - lower))
            shift = jnp.log((1 - lower) / (upper - 1))
            return lower * t + (upper - lower) / rate * softplus(rate * t + shift)
        if self.method == "linear":
            return t + t * t / 2
        inside = _clip(1 + t, lower, upper)
        beyond = (1 + t - inside) ** 2 / (2 + 2 * self.stiffness)
        return inside * t - (inside - 1) ** 2 / 2 + beyond

    def adjusted(self, eta: Rows, v: Rows) -> Rows:
        if not self.r_errors:
            return Rule.adjusted(self, eta, v)
        # R's survey takes every factor to respond to eta as a linear one would.
        fixed = lax.stop_gradient(eta)
        q = 1.0 if self.precision is None else self.precision
        return Rule.adjusted(self, fixed, v) + v * q * (eta - fixed)


def _clip(values: Rows, lower: ArrayLike, upper: ArrayLike) -> Rows:
    """Unlike `jnp.clip`, it has the full derivative on a bound."""
    return jnp.where(values < lower, lower, jnp.where(values > upper, upper, values))


class Trimming(Rule):
    """Weights within bounds, with what is cut off shared equally among the rest."""

    lower: ArrayLike
    upper: ArrayLike

    def potential(self, eta: Rows, v: Rows) -> Rows:
        trimmed = _clip(v + eta, self.lower, self.upper)
        return jnp.where(v == 0, 0.0, trimmed * eta - (trimmed - v) ** 2 / 2)


class Propensity(Rule):
    """The inverse of a weighted logistic regression's probability of response."""

    def adjusted(self, eta: Rows, v: Rows) -> Rows:
        return v * (1 + jnp.exp(-eta))

    def loss(self, eta: Rows, v: Rows, responded: ArrayLike) -> Rows:
        return v * (softplus(eta) - responded * eta)

    def score(self, eta: Rows, v: Rows, responded: ArrayLike) -> Rows:
        return slope(lambda eta: self.loss(eta, v, responded))(eta)


class Step(eqx.Module):
    """The equations X' score = totals + estimated X' weights - softness solution.

    `estimated` marks controls that are the sample's own totals before the step.
    Rows that have not `responded` count in those, and then leave the sample.
    If a design's first step leans on a reference survey, `uncertainty` is the
    covariance that this gives its equations.
    """

    rule: Rule
    x: Columns
    totals: Float[Any, " controls"]
    estimated: Float[Any, " controls"] | None = None
    softness: Float[Any, " controls"] | None = None
    responded: Float[Any, " rows"] | None = None
    uncertainty: Matrix | None = None

    def redrawn(self, multipliers: Rows, response: int | None) -> Step:
        """The step for one replicate of its reference survey."""
        raise NotImplementedError

    def targets(self, weights: Rows) -> Vector:
        own = 0.0 if self.estimated is None else self.estimated * self.x.totals(weights)
        return self.totals + own

    def curvature(self, by_row: Rows) -> Matrix:
        return self.x.gram(by_row) + (
            0.0 if self.softness is None else jnp.diag(self.softness)
        )

    def solve(
        self, copies: Any, v: Rows, responded: ArrayLike, start: Vector
    ) -> tuple[Vector, Vector]:
        """The solution, and how far each equation misses, relative to its size."""
        weights = copies * v
        targets, size = self.targets(weights), jnp.abs(weights).sum()
        softness = 0.0 if self.softness is None else self.softness
        step, rule = self, self.rule
        if isinstance(rule, Calibration):
            rule = replace(rule, r_errors=False)
            if rule.precision is None and (cells := self._merge_cells()) is not None:
                # Rows of a cell share their factor, so the solver needs only cells.
                assert self.x.cell is not None
                step, copies = replace(self, x=cells), 1.0
                v = segment_sum(weights * responded, self.x.cell, len(cells.cell))
                weights, responded = v, 1.0

        def derivatives(solution: Vector) -> tuple[Array, Vector, Matrix]:
            eta = jnp.where(weights == 0, 0.0, step.x.times(solution))
            score, curvature = jax.jvp(
                lambda eta: copies * rule.score(eta, v, responded),
                (eta,),
                (jnp.ones_like(eta),),
            )
            value = (copies * rule.loss(eta, v, responded)).sum() + 2 * size
            value += solution @ (softness * solution / 2 - targets)
            gradient = step.x.totals(score) + softness * solution - targets
            # Rows held at a bound have no curvature; a little keeps the step finite.
            floor = 1e-10 * lax.stop_gradient(jnp.abs(weights * responded))
            curvature = jnp.where(curvature == 0, floor, curvature)
            return value, gradient, step.curvature(curvature)

        solution = minimize(derivatives, start).theta
        magnitudes = replace(step.x, numeric=jnp.abs(step.x.numeric)).totals(
            jnp.abs(weights)
        )
        eta = jnp.where(weights == 0, 0.0, step.x.times(solution))
        totals = step.x.totals(copies * rule.score(eta, v, responded))
        scale = jnp.maximum(magnitudes, jnp.abs(targets))
        residuals = totals + softness * solution - targets
        return solution, residuals / jnp.where(scale > 0, scale, 1.0)

    def _merge_cells(self) -> Any:
        """Return `x` with a row for each cell, if it has only margins and few cells."""
        x = self.x
        if len(x.numeric) or x.ones is None or x.ones.shape[1] >= x.numeric.shape[1]:
            return None
        cell = np.arange(x.ones.shape[1])
        return replace(x, numeric=np.zeros((0, len(cell))), cell=cell)
