"""Maximise a stratified empirical likelihood, in time that is linear in the strata.

The weights are p = a / (c - x'l), with one multiplier c for each stratum. Given l, each
c solves a scalar equation, so Newton's method runs on the few multipliers l alone.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ops import segment_max, segment_sum
from jaxtyping import Array

from jaxsurvey.core.columns import Columns, Rows
from jaxsurvey.core.execution import jit
from jaxsurvey.core.newton import minimize, solve_symmetric
from jaxsurvey.designs.arrays import TOLERANCE

_MAX_STRATUM_ITERATIONS = 60


class Constraints(NamedTuple):
    """Normalised weights `a`, whose stratum shares stay; and the means of `x`."""

    a: Any
    stratum: Any
    stratum_shares: Any
    x: Columns
    means: Any

    def sum_by_stratum(self, values: Rows) -> Array:
        return segment_sum(values, self.stratum, len(self.stratum_shares))

    def compute_within_gram(self, weights: Rows) -> Array:
        """Compute X' diag(weights) X, for columns centred within strata."""
        sizes, gram = self.sum_by_stratum(weights), self.x.gram(weights)
        totals = self.x.totals_by(weights, self.stratum, len(sizes))
        # A column that is constant within strata leaves rounding error of either sign.
        gram = gram * (1 + 1e-12 * np.eye(len(gram)))
        return gram - (totals / jnp.where(sizes > 0, sizes, 1.0)) @ totals.T

    def solve_strata(self, t: Rows) -> Array:
        """Find each stratum's c, at which its weights a / (c - t) keep their share.

        The reciprocal of their sum is concave in c, so Newton's method rises to the
        root from any lower bound.
        """
        is_empty, is_used = self.stratum_shares == 0, self.a != 0
        shares = jnp.where(is_empty, 1.0, self.stratum_shares)
        bounds = jnp.where(is_used, t + self.a / shares[self.stratum], -np.inf)
        start = jnp.maximum(
            segment_max(bounds, self.stratum, len(shares)),
            1 + self.sum_by_stratum(self.a * t) / shares,
        )

        def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
            c, _, count = state
            reciprocal = 1 / jnp.where(is_used, c[self.stratum] - t, 1.0)
            p = self.a * reciprocal
            total, slope = self.sum_by_stratum(p), self.sum_by_stratum(p * reciprocal)
            excess = jnp.where(is_empty, 0.0, total / shares - 1)
            step = excess * total / (slope + is_empty)
            return c + step, jnp.abs(excess).max(), count + 1

        # Convergence is quadratic, so the step from an excess of 1e-8 reaches rounding.
        return lax.while_loop(
            lambda state: (state[1] > 1e-8) & (state[2] < _MAX_STRATUM_ITERATIONS),
            advance,
            (start, np.inf, 0),
        )[0]

    def evaluate_dual(
        self, multipliers: Array, c: Array, t: Rows
    ) -> tuple[Array, Rows]:
        """Return the dual objective, whose minimum is max sum a log(p / a); and p."""
        divisor = jnp.where(self.a != 0, c[self.stratum] - t, 1.0)
        value = (c - 1) @ self.stratum_shares - multipliers @ self.means
        return value - self.a @ jnp.log(divisor), self.a / divisor


@jit
def maximize_likelihood(constraints: Constraints) -> tuple[Array, Rows]:
    """Return the largest sum a log(p / a) under the constraints, or -inf; and its p."""
    if not len(constraints.x):
        return jnp.zeros(()), constraints.a
    fixed = lax.stop_gradient(constraints)

    def compute_derivatives(multipliers: Array) -> tuple[Array, Array, Array]:
        t = fixed.x.times(multipliers)
        value, p = fixed.evaluate_dual(multipliers, fixed.solve_strata(t), t)
        curvature = p * p / jnp.where(fixed.a != 0, fixed.a, 1.0)
        gradient = fixed.x.totals(p) - fixed.means
        return value + 2, gradient, fixed.compute_within_gram(curvature)

    multipliers = minimize(compute_derivatives, jnp.zeros(len(fixed.x))).theta
    # The dual is stationary in the multipliers, so holding them fixed is exact.
    c = fixed.solve_strata(fixed.x.times(multipliers))
    value, p = constraints.evaluate_dual(
        multipliers, c, constraints.x.times(multipliers)
    )
    sizes = replace(fixed.x, numeric=jnp.abs(fixed.x.numeric)).totals(fixed.a)
    residuals = jnp.abs(fixed.x.totals(p) - fixed.means)
    is_met = (residuals <= TOLERANCE * jnp.maximum(sizes, jnp.abs(fixed.means))).all()
    return jnp.where(is_met, value, -jnp.inf), p


@jit
def compute_residuals(constraints: Constraints, values: Rows) -> Rows:
    """Regress `values` on the strata and the columns, with the weights `a`."""
    a, stratum, shares, x, _ = constraints

    def centre(values: Rows) -> Rows:
        means = constraints.sum_by_stratum(a * values) / (shares + (shares == 0))
        return values - means[stratum]

    if not len(x):
        return centre(values)
    gram = constraints.compute_within_gram(a)
    return centre(values - x.times(solve_symmetric(gram, x.totals(a * centre(values)))))
