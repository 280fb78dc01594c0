"""Predict the population's mean from a two-stage sample."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsurvey.core.mcmc import Chains
from jaxsurvey.core.precision import require_float64
from jaxsurvey.multilevel.pps.bayes import sample_outcome_model
from jaxsurvey.multilevel.pps.likelihood import Clusters
from jaxsurvey.multilevel.pps.sizes import (
    Sizes,
    draw_unsampled_sizes,
    sample_size_model,
)
from jaxsurvey.multilevel.pps.streams import Stream, map_draws

CHAIN_COUNT = 4


class Prediction(NamedTuple):
    """Draws of the population's mean, with p-values for `sizes.CHECKED_STATISTICS`."""

    draws: Array
    size_pvalues: Array
    chains: Chains


def draw_unit_totals(
    family: str, stream: Stream, sigma: Any, linear_predictor: Array, units: Array
) -> Array:
    """Draw the total outcome of `units` new units in each cluster."""
    if family == "binomial":
        trials = jnp.round(units)
        successes = jax.random.binomial(
            stream.to_key(), trials, jax.nn.sigmoid(linear_predictor)
        )
        return successes * units / jnp.maximum(trials, 1)
    if family == "gaussian":
        noise = stream.draw_normal(*units.shape)
        return units * linear_predictor + sigma * jnp.sqrt(units) * noise
    shapes = units / sigma**2 + 1e-300
    return (
        jax.random.gamma(stream.to_key(), shapes) * sigma**2 * jnp.exp(linear_predictor)
    )


def _extrapolate_by_size(
    stream: Stream, values: Array, sampled: Array, sizes: Array
) -> Array:
    """Draw a cluster variable at `sizes`, from a line in log size with flat priors."""
    scale_stream, normal_stream = stream.split()
    count, centre = len(values), jnp.log(sampled).mean()
    x, y = jnp.log(sampled) - centre, values - values.mean()
    squares = jnp.maximum(x @ x, 1e-12)
    slope = x @ y / squares
    deviation = jnp.sqrt(
        ((y - slope * x) ** 2).sum() / (scale_stream.draw_normal(count - 2) ** 2).sum()
    )
    noise = deviation * normal_stream.draw_normal(2 + len(sizes))
    slope += jnp.where(squares > 1e-12, noise[1] / jnp.sqrt(squares), 0.0)
    return (
        values.mean()
        + noise[0] / count**0.5
        + slope * (jnp.log(sizes) - centre)
        + noise[2:]
    )


def _draw_covariate_means(
    stream: Stream, data: Clusters, sizes: Array, unobserved: Array
) -> Float[Array, "effects clusters"]:
    """The mean of (1, covariates) among each cluster's `unobserved` units.

    The covariates are centred at their known population means, so that they add up to
    0 over all units. The means are shifted to make that hold.
    """
    rows = [jnp.ones_like(unobserved)]
    for substream, totals in zip(
        stream.split(len(data.zy))[1:], data.zz[0, 1:], strict=True
    ):
        means = totals / data.row_counts
        means = jnp.append(
            means, _extrapolate_by_size(substream, means, data.sizes.sampled, sizes)
        )
        rows.append(means - (totals.sum() + means @ unobserved) / unobserved.sum())
    return jnp.stack(rows)


def draw_population_mean(
    family: str, data: Clusters, stream: Stream, draw: dict[str, Array], sizes: Array
) -> Array:
    """Complete the population, given the parameters and the unsampled `sizes`."""
    streams, sampled_units, units = stream.split(4), data.sizes.sampled, sizes
    if data.units is not None:
        log_ratios = _extrapolate_by_size(
            streams[0], data.log_unit_ratios, sampled_units, sizes
        )
        sampled_units, units = data.units, sizes * jnp.exp(log_ratios)
    unobserved = jnp.append(sampled_units - data.row_counts, units)
    effects = draw["coefficients"] @ data.build_predictors(sizes, units)
    if family == "gaussian":  # all that is random adds up to one normal variate
        totals = _draw_covariate_means(streams[1], data, sizes, unobserved) * unobserved
        variance = draw["tau"] ** 2 @ (totals[:, len(sampled_units) :] ** 2).sum(1)
        variance += draw["sigma"] ** 2 * unobserved.sum()
        total = (jnp.hstack([draw["effects"], effects]) * totals).sum()
        total += jnp.sqrt(variance) * streams[2].draw_normal()
    else:
        effects += draw["tau"] * streams[2].draw_normal(*sizes.shape)
        effects = jnp.append(draw["effects"], effects)
        total = draw_unit_totals(
            family, streams[3], draw.get("sigma"), effects, unobserved
        ).sum()
    return (data.zy[0].sum() + total) / (sampled_units.sum() + units.sum())


def draw_population_means(
    draw_mean: Callable[[Stream, dict[str, Array], Array], Array],
    stream: Stream,
    outcome_draws: dict[str, Array],
    sizes: Sizes,
    points: Array,
    mass: Array,
    unsampled_count: int,
) -> tuple[Array, Array]:
    """Pair the draws of the outcome's and the sizes' posteriors, which are independent.

    The result is the draws of the mean, and the p-values of the size model.
    """

    def predict(stream: Stream, pair: tuple[Any, Array]) -> tuple[Array, Array]:
        size_stream, outcome_stream = stream.split()
        unsampled, exceeds = draw_unsampled_sizes(
            size_stream, sizes, points, pair[1], unsampled_count
        )
        return draw_mean(outcome_stream, pair[0], unsampled), exceeds

    means, exceeds = map_draws(predict, stream, (outcome_draws, mass))
    return means.ravel(), exceeds.mean((0, 1), float)


def predict_from_chains(
    draw_mean: Callable[[Stream, dict[str, Array], Array], Array],
    stream: Stream,
    chains: Chains,
    sizes: Sizes,
    unsampled_count: int,
    size_model: str,
) -> Prediction:
    """Fit the size model, and combine it with the outcome's `chains`."""
    size_stream, stream = stream.split()
    posterior = sample_size_model(
        size_model, size_stream, sizes, *chains.diverged.shape
    )
    means, pvalues = draw_population_means(
        draw_mean, stream, chains.draws, sizes, *posterior[:2], unsampled_count
    )
    return Prediction(
        means, pvalues, chains._replace(draws=chains.draws | posterior.parameters)
    )


@partial(jax.jit, static_argnames=("unsampled_count", "family", "size_model", "draws"))
def predict_two_stage_mean(
    key: PRNGKeyArray,
    y: Array,
    covariates: Float[Array, "rows covariates"],
    cluster: Array,
    sizes: Sizes,
    units: Array | None,
    *,
    unsampled_count: int,
    family: str,
    size_model: str,
    draws: int,
) -> Prediction:
    """The posterior of the mean of `y`. A `cluster` past the last marks padding."""
    require_float64()
    sampler_stream, stream = Stream.from_key(key).split()
    data = Clusters.from_rows(family, y, covariates, cluster, sizes, units)
    chains = sample_outcome_model(family, sampler_stream, data, CHAIN_COUNT, draws)
    draw_mean = partial(draw_population_mean, family, data)
    return predict_from_chains(
        draw_mean, stream, chains, sizes, unsampled_count, size_model
    )
