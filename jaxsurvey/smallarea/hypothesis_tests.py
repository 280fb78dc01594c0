"""Test statistics for small area models, and their exact null distributions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr, ndtr
from jax.scipy.stats import norm
from jaxtyping import Array

from jaxsurvey.core.columns import Columns
from jaxsurvey.core.execution import jit
from jaxsurvey.core.newton import solve_symmetric
from jaxsurvey.smallarea.likelihood.area_model import AreaModel
from jaxsurvey.smallarea.likelihood.model import FittedParameters, SmallAreaModel
from jaxsurvey.smallarea.likelihood.unit_model import UnitModel

MAX_AREAS_FOR_EXACT_NULL = 2000
_CENSORING_GROUP_COUNT = 5


@jit
def fit_null(model: SmallAreaModel, y: Array, free: Array) -> FittedParameters:
    """Fit the model in which the variances that are not `free` are zero."""
    return model.fit(y, free)


@jit
def compute_likelihood_ratio(model: SmallAreaModel, y: Array, free: Array) -> Array:
    """Twice the log-likelihood ratio against the model of `fit_null`."""
    full, null = fit_null(model, y, jnp.ones(len(free))), fit_null(model, y, free)
    is_positive = (full.variances[: len(free)] * (1 - free)).any()
    statistic = jnp.maximum(jnp.where(is_positive, null.deviance - full.deviance, 0), 0)
    return jnp.where(full.ok & null.ok, statistic, jnp.nan)


def _compute_spectrum(model: Any) -> tuple[np.ndarray, int | None]:
    """The effects' eigenvalues among the residuals, and any df for sigma^2."""
    if isinstance(model, AreaModel):
        row_mask = np.asarray(model.sampled) > 0
        x, diagonal, df = model.x[row_mask].T, 1 / model.variance[row_mask], None
        x, sums = x * np.sqrt(diagonal), x * diagonal
    else:
        row_mask = np.asarray(model.present) > 0
        x = model.x[row_mask].T
        area = np.unique(model.area[row_mask], return_inverse=True)[1]
        diagonal, df = np.bincount(area), x.shape[1] - len(x)
        sums = np.array([np.bincount(area, column) for column in x])
    projection = sums.T @ np.linalg.solve(x @ x.T, sums)
    values = np.linalg.eigvalsh(np.diag(diagonal) - projection)
    return values[values > 1e-10 * values.max()], df


def sample_exact_null(model: AreaModel | UnitModel, seed: int) -> np.ndarray:
    """Draw the restricted likelihood ratio (Crainiceanu and Ruppert 2004)."""
    (values, df), rng, draws = _compute_spectrum(model), np.random.default_rng(seed), []
    grid = np.geomspace(1e-5 / values.max(), 1e3 / values.mean(), 200)
    scaled = values[:, None] * grid
    shares, penalties = scaled / (1 + scaled), np.log1p(scaled).sum(0)
    for _ in range(40 if len(values) <= 200 else 4):
        squares = rng.normal(size=(5000, len(values))) ** 2
        gains = squares @ shares
        if df is not None:
            remainder = rng.gamma(max(df - len(values), 0) / 2, 2, len(squares))
            gains = -df * np.log1p(-gains / (squares.sum(1) + remainder)[:, None])
        draws.append(np.maximum((gains - penalties).max(1), 0))
    return np.concatenate(draws)


@jit
def compute_marginal_moments(
    model: SmallAreaModel, fitted: FittedParameters
) -> tuple[Array, Array, Array]:
    """Each outcome's fitted mean and variance, and whether it is in the sample."""
    mean, variance = model.compute_marginal_moments(fitted)
    return mean, jnp.broadcast_to(variance, mean.shape), model.row_mask > 0


@jit
def compute_cell_shares(
    model: SmallAreaModel, y: Array, cuts: Array
) -> tuple[Array, Array]:
    """The observed and the expected share of the outcomes in each cell."""
    fitted, cuts = model.fit(y), cuts[:, None]
    mean, variance = model.compute_marginal_moments(fitted)
    below = jnp.stack([y <= cuts, ndtr((cuts - mean) / jnp.sqrt(variance))])
    cumulative = below @ model.row_mask / model.row_mask.sum()
    observed, expected = jnp.diff(cumulative, prepend=0.0, append=1.0)
    return observed, jnp.where(fitted.ok, expected, jnp.nan)


@jit
def compute_cell_statistic(model: SmallAreaModel, y: Array, cuts: Array) -> Array:
    observed, expected = compute_cell_shares(model, y, cuts)
    return model.row_mask.sum() * ((observed - expected) ** 2).sum()


@jit
def count_censored_areas(model: AreaModel, y: Array, fitted: FittedParameters) -> Array:
    """Count areas, censored ones and the expected number, by probability of it."""
    mean, variance = model.compute_marginal_moments(fitted)
    probability = ndtr((model.threshold - mean) / jnp.sqrt(variance))
    order, count = jnp.argsort(probability), _CENSORING_GROUP_COUNT
    # Each group has the same expected count, so that none depends on a single area.
    cumulative = jnp.cumsum((model.row_mask * probability)[order])
    group = jnp.minimum(count * cumulative // cumulative[-1], count - 1).astype(int)
    rows = jnp.stack([jnp.ones(len(y)), y < model.threshold, probability])
    return jax.ops.segment_sum((model.row_mask * rows).T[order], group, count)


@jit
def compute_censoring_statistic(_: AreaModel, y: Array, model: AreaModel) -> Array:
    """A score test of the probit for being censored, with a quadratic term added.

    The first argument is the model that drew `y`. Even for a truncated `model`, the
    null draws must be free to fall on either side of the threshold.
    """
    fitted = model.fit(y)
    mean, variance = model.compute_marginal_moments(fitted)
    z = (model.threshold - mean) / jnp.sqrt(variance)
    columns = jnp.vstack([model.x.T / jnp.sqrt(variance), z / variance, z**2])
    below, above = (
        model.row_mask * jnp.exp(norm.logpdf(z) - log_ndtr(sign * z))
        for sign in (1, -1)
    )
    score = columns @ jnp.where(y < model.threshold, below, -above)
    statistic = score @ solve_symmetric(Columns(columns).gram(below * above), score)
    return jnp.where(fitted.ok, statistic, jnp.nan)
