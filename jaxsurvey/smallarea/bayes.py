"""Hierarchical Bayes for the linear small area models, by quadrature.

Given one or two log variances, every posterior moment has a closed form. Those
variances are integrated by the trapezoidal rule after a sinh transform, which
converges geometrically even though the posterior has exponential tails.
"""

from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray
lazy import numpyro

from jaxsurvey.core import mcmc
from jaxsurvey.core.newton import Vector
from jaxsurvey.smallarea.batching import accumulate_in_blocks
from jaxsurvey.smallarea.likelihood.model import (
    FittedParameters,
    Predictions,
    SmallAreaModel,
)

CHECKED = ("variance", "skewness", "largest residual")
_NODE_COUNT = 32
_AXIS = np.linspace(-3.6, 3.6, _NODE_COUNT)
# Log variances this far above the likelihood's estimate lose all precision.
_MAX_OFFSET = 20.0


class Grid(NamedTuple):
    """Quadrature nodes at ``center + scale * sinh(coordinates)``."""

    center: Vector
    scale: Vector
    weights: Array

    @property
    def coordinates(self) -> np.ndarray:
        return np.array(list(product(_AXIS, repeat=len(self.center))))

    def locate(self, coordinates: Any) -> Array:
        return self.center + self.scale * jnp.sinh(coordinates)


class Posterior(NamedTuple):
    """Posterior moments, independent draws of the `variances`, and model checks.

    `checks` are posterior predictive p-values of the statistics in `CHECKED`.
    """

    fitted: FittedParameters
    predictions: Predictions
    variances: Array
    checks: Array
    r_hat: Array


def numpyro_model(
    prior: str, model: SmallAreaModel, summary: Any, centre: Vector
) -> None:
    """Express the posterior of the log variances as a NumPyro model.

    Parameters
    ----------
    prior
        "flat" or "matching".
    model, summary
        An `AreaModel` or a `UnitModel`, and ``model.summarize(y)``.
    centre
        The log variances are `centre` plus the sample site "shift".
    """
    log_variances = centre + mcmc.flat("shift", len(centre))
    density = model.compute_log_posterior(summary, log_variances, prior)
    numpyro.factor("posterior", density)


def _build_grid(model: SmallAreaModel, summary: Any, start: Vector, prior: str) -> Grid:
    """Adapt the grid to the posterior's mean and deviation, in three passes."""
    area_count = len(jax.tree.leaves(summary)[0])
    spacing = _AXIS[1] - _AXIS[0]

    def adapt(_: Any, grid: Grid) -> Grid:
        nodes = grid.locate(grid.coordinates)
        center = grid.weights @ nodes
        deviation = jnp.sqrt(grid.weights @ (nodes - center) ** 2)
        # A peak between two nodes must not collapse the grid.
        grid = Grid(center, jnp.maximum(deviation, spacing * grid.scale), grid.weights)
        nodes = grid.locate(grid.coordinates)
        _, densities = accumulate_in_blocks(
            lambda node: (None, model.compute_log_posterior(summary, node, prior)),
            nodes,
            area_count,
        )
        densities += np.log(np.cosh(grid.coordinates)).sum(1)
        is_valid = jnp.isfinite(densities) & (nodes < start + _MAX_OFFSET).all(1)
        return grid._replace(
            weights=jax.nn.softmax(jnp.where(is_valid, densities, -jnp.inf))
        )

    grid = Grid(start, jnp.full(len(start), 0.5), jnp.zeros(0))
    weights = np.exp(-(np.sinh(grid.coordinates) ** 2).sum(1) / 2)
    return lax.fori_loop(0, 3, adapt, grid._replace(weights=weights / weights.sum()))


def integrate_posterior(
    model: SmallAreaModel,
    y: Array,
    start: tuple[FittedParameters, Predictions],
    prior: str = "flat",
) -> tuple[FittedParameters, Predictions, Grid]:
    """Compute the posterior moments; `start` is the likelihood's fit to `y`."""
    (start_fit, start_predictions), summary = start, model.summarize(y)
    center = model.locate_posterior(start_fit)
    grid = _build_grid(model, summary, center, prior)
    nodes = grid.locate(grid.coordinates)

    def weight_moments(node: tuple[Vector, Array]) -> tuple[Any, None]:
        fitted, predictions = model.condition_on_variances(y, summary, node[0])
        # Second moments are taken about `start`, to avoid cancellation.
        shift = fitted.beta - start_fit.beta
        change = predictions.mean - start_predictions.mean
        moments = (
            (change, predictions.mse + change**2, predictions.effects),
            (shift, fitted.cov + jnp.outer(shift, shift), fitted.variances),
        )
        return jax.tree.map(
            lambda moment: jnp.where(node[1] > 1e-30, node[1] * moment, 0), moments
        ), None

    ((change, square, effects), (shift, outer, variances)), _ = accumulate_in_blocks(
        weight_moments, (nodes, grid.weights), len(start_predictions.mean)
    )
    is_proper = grid.weights @ (nodes > center + _MAX_OFFSET / 2).any(1) < 1e-2
    ok, mse = start_fit.ok & is_proper, square - change**2
    mean = jnp.where(ok, start_predictions.mean + change, jnp.nan)
    fitted = start_fit._replace(
        beta=start_fit.beta + shift,
        cov=outer - jnp.outer(shift, shift),
        variances=variances,
        ok=ok,
    )
    return fitted, Predictions(mean, mse, mse, effects, jnp.zeros_like(mse)), grid


def _compute_discrepancies(residuals: Array, row_mask: Array) -> Array:
    largest = jnp.abs(row_mask * residuals).max()
    return jnp.stack([row_mask @ residuals**2, row_mask @ residuals**3, largest])


def sample_posterior(
    key: PRNGKeyArray,
    model: SmallAreaModel,
    y: Array,
    start: tuple[FittedParameters, Predictions],
    prior: str,
    draw_count: int,
) -> Posterior:
    """Add independent draws from the grid's cells to the posterior moments."""
    fitted, predictions, grid = integrate_posterior(model, y, start, prior)
    cell_key, jitter_key, key = jax.random.split(key, 3)
    cells = jax.random.choice(cell_key, grid.coordinates, (draw_count,), p=grid.weights)
    jitter = (jax.random.uniform(jitter_key, cells.shape) - 0.5) * (_AXIS[1] - _AXIS[0])
    log_variances, summary = grid.locate(cells + jitter), model.summarize(y)

    def check_draw(draw: tuple[PRNGKeyArray, Vector]) -> tuple[Array, Array]:
        keys = jax.random.split(draw[0])
        variances, residuals = model.draw_residuals(keys[0], y, summary, draw[1])
        replicated, observed = (
            _compute_discrepancies(each, model.row_mask)
            for each in (jax.random.normal(keys[1], y.shape), residuals)
        )
        return (replicated >= observed) / draw_count, variances

    checks, variances = accumulate_in_blocks(
        check_draw, (jax.random.split(key, draw_count), log_variances), len(y)
    )
    chains = mcmc.Chains({"log_variances": log_variances[None]}, jnp.zeros((1, 1)))
    return Posterior(fitted, predictions, variances, checks, chains.r_hat())
