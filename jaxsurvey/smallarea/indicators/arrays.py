"""Predict the indicators that have closed forms, with bootstrap errors."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ops import segment_sum
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxsurvey.core.columns import Columns
from jaxsurvey.core.execution import jit
from jaxsurvey.core.student import compute_t_quantile
from jaxsurvey.smallarea.arrays import LEVEL, AreaEstimates
from jaxsurvey.smallarea.batching import accumulate_in_blocks
from jaxsurvey.smallarea.indicators.closed_forms import Indicator, PovertyLine
from jaxsurvey.smallarea.indicators.likelihood import (
    IncomeDistribution,
    IncomeFit,
    compute_relative_weights,
    draw_replicate,
    fit_incomes,
)
from jaxsurvey.smallarea.likelihood.model import draw_normal
from jaxsurvey.smallarea.likelihood.unit_model import UnitModel


class CensusRows(NamedTuple):
    """Units whose incomes are unknown, sorted by area. A row stands for `counts`."""

    x: Float[Any, "rows columns"]
    area: Int[Any, " rows"]
    counts: Float[Any, " rows"]


class Census(NamedTuple):
    """The population, less the sample if the sample is part of it.

    The bootstrap uses `cells`, which merge units of nearly equal predicted income.
    """

    units: CensusRows
    cells: CensusRows
    sizes: Float[Any, " areas"]
    contains_sample: Any


class IndicatorEstimates(NamedTuple):
    """The predictions, the fit behind them, and the bootstrap's failures."""

    areas: AreaEstimates
    fit: IncomeFit
    failed_replicate_count: Any


def _compute_unit_moments(
    indicator: Indicator,
    x: Array,
    area: Array,
    distribution: IncomeDistribution,
    line: PovertyLine,
) -> tuple[Array, Array]:
    mean = Columns(x.T).times(distribution.beta) + distribution.effects[area]
    sd = jnp.sqrt(distribution.effect_variances + distribution.residual_variance)
    return indicator.compute_moments(mean, sd[area], line)


@partial(jit, static_argnames=("indicator", "replicates"))
def compute_indicators(
    indicator: Indicator,
    key: PRNGKeyArray,
    model: UnitModel,
    y: Array,
    census: Census,
    line: PovertyLine,
    replicates: int,
) -> IndicatorEstimates:
    """Compute the empirical best predictor of each area's indicator.

    No census is simulated. Given a replicate's area effects, the true indicator is a
    sum of independent terms, and is drawn from its exact mean and variance.
    """

    def compute_area_moments(
        rows: CensusRows, distribution: IncomeDistribution
    ) -> tuple[Array, Array]:
        """The mean and variance of the unsampled units' part of the indicator."""
        moments = _compute_unit_moments(
            indicator, rows.x, rows.area, distribution, line
        )
        expected, variance = (
            segment_sum(
                jnp.where(rows.counts > 0, rows.counts * moment, 0),
                rows.area,
                len(census.sizes),
            )
            for moment in moments
        )
        return expected / census.sizes, variance / census.sizes**2

    def compute_sample_part(values: Array) -> Array:
        totals = model.group_by_area(y).totals(values)
        return census.contains_sample * totals / census.sizes

    def predict(rows: CensusRows, distribution: IncomeDistribution, y: Array) -> Array:
        values = indicator.evaluate(y, line)
        if model.weights is not None:
            # The fit describes the population, and an informative sample does not, so
            # the sampled units' deviations from the fit count by their weights.
            fitted = _compute_unit_moments(
                indicator, model.x, model.area, distribution, line
            )[0]
            values = fitted + compute_relative_weights(model) * (values - fitted)
        total = (
            compute_sample_part(values) + compute_area_moments(rows, distribution)[0]
        )
        return jnp.clip(total, *indicator.bounds)

    def compute_squared_errors(key: PRNGKeyArray) -> tuple[tuple[Array, Array], None]:
        sample_key, census_key = jax.random.split(key)
        replicate = draw_replicate(sample_key, model, y, fit)
        observed = compute_sample_part(indicator.evaluate(replicate.y, line))
        expected, variance = compute_area_moments(census.cells, replicate.truth)
        noise = draw_normal(census_key, variance.shape)
        if indicator.is_lognormal:
            log_variance = jnp.log1p(variance / (expected**2 + 1e-300))
            drawn = expected * jnp.exp(
                jnp.sqrt(log_variance) * noise - log_variance / 2
            )
        else:
            drawn = expected + jnp.sqrt(jnp.maximum(variance, 0)) * noise
        prediction = predict(census.cells, replicate.estimate, replicate.y)
        stabilized = indicator.stabilize(prediction) - indicator.stabilize(
            observed + drawn
        )
        squares = jnp.stack(
            [(prediction - observed - expected) ** 2 + variance, stabilized**2]
        )
        return (jnp.where(replicate.ok, squares, 0), replicate.ok), None

    fit = fit_incomes(model, y)
    prediction = predict(census.units, fit.distribution, y)
    (squares, count), _ = accumulate_in_blocks(
        compute_squared_errors,
        jax.random.split(key, replicates),
        len(y) + len(census.cells.area),
    )
    margin = compute_t_quantile(LEVEL, count) * jnp.sqrt(
        fit.interval_inflation * squares[1] / count
    )
    lower, upper = (
        jnp.where(
            margin > 0,
            indicator.unstabilize(indicator.stabilize(prediction) + step),
            prediction,
        )
        for step in (-margin, margin)
    )
    shift = line.shift if indicator.is_lognormal else 0.0
    areas = AreaEstimates(
        prediction - shift, squares[0] / count, lower - shift, upper - shift
    )
    return IndicatorEstimates(
        areas.mask_failure(fit.status),
        fit,
        replicates - count,
    )
