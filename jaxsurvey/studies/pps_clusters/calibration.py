"""Simulation-based calibration: data from the prior must rank its draw uniformly.

The models of the outcome and of the sizes share no parameter, so each is checked alone.
The priors are restated here, so that an error in a sampler's own would show.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxsurvey.multilevel.pps import dirichlet_process as dp
from jaxsurvey.multilevel.pps.arrays import draw_unit_totals
from jaxsurvey.multilevel.pps.bayes import sample_outcome_model
from jaxsurvey.multilevel.pps.independence_sampler import build_chains
from jaxsurvey.multilevel.pps.likelihood import Clusters
from jaxsurvey.multilevel.pps.sizes import SIZE_MODELS, Sizes, sample_size_model
from jaxsurvey.multilevel.pps.streams import Stream
from jaxsurvey.simulation import BatchedStudy, Chunk, EachKey, Group
from jaxsurvey.studies.pps_clusters.report import BINS, sections

SAMPLED, ROWS, MEAN_SIZE = 30, 10, 200.0
CHAINS, DRAWS = 2, 400
_RANK_THINNING = 8  # ranks are uniform only among nearly independent draws


def split_family(name: str) -> tuple[str, int]:
    """A config's family as the outcome's family and a number of covariates."""
    return ("gaussian", 1) if name == "random_slope" else (name, 0)


def _list_parameters(model: str) -> list[str]:
    if model == "dirichlet_process":
        return ["log_size_mean", "log_size_log_variance"]
    if model in SIZE_MODELS:
        return ["size_mean", "size_spread"]
    names = ["level", "slope", "tau", "first_effect"]
    if model == "random_slope":
        names += [f"covariate_{name}" for name in names]
    return names + ["sigma"] * (model != "binomial")


def _stack_outcome_parameters(draw: dict[str, Any]) -> Array:
    """The parameters on the last axis, in the order of `_list_parameters`."""
    columns = draw["coefficients"], draw["tau"][..., None], draw["effects"][..., :1]
    stacked = jnp.concatenate(columns, -1)
    stacked = stacked.reshape(*stacked.shape[:-2], -1)
    return (
        jnp.append(stacked, draw["sigma"][..., None], -1)
        if "sigma" in draw
        else stacked
    )


def _draw_gamma_2(stream: Stream, rate: float, shape: tuple[int, ...] = ()) -> Array:
    return stream.draw_exponential(2, *shape).sum(0) / rate


def _rank_truth(draws: Array, truth: Array, is_sound: Array, data: dict) -> Chunk:
    draws, truth = draws.reshape(-1, len(truth)).T[:, None], truth[:, None]
    lower, upper = jnp.quantile(draws, jnp.array([0.025, 0.975]), -1)
    thinned = draws[..., _RANK_THINNING::_RANK_THINNING]
    rank = (thinned < truth[..., None]).sum(-1) * BINS // (thinned.shape[-1] + 1)
    estimate = jnp.where(is_sound, draws.mean(-1), jnp.nan)
    details = {"rank": jax.nn.one_hot(rank, BINS, dtype=jnp.int8)}
    return Chunk(estimate, draws.std(-1), lower, upper, truth, details, [data])


def _calibrate_outcome(name: str, key: PRNGKeyArray, _: None) -> Chunk:
    (family, covariate_count), streams = (
        split_family(name),
        Stream.from_key(key).split(8),
    )
    effect_count, cluster = 1 + covariate_count, np.arange(SAMPLED * ROWS) // ROWS
    log_sizes = 0.3 + 0.7 * streams[0].draw_normal(SAMPLED)
    prior_scales = np.array([[2.5, 1], [1, 1]])[:effect_count]
    coefficients = prior_scales * streams[1].draw_normal(*prior_scales.shape)
    tau = jnp.abs(streams[2].draw_normal(effect_count))
    effects = coefficients[:, :1] + coefficients[:, 1:] * log_sizes
    effects += tau[:, None] * streams[3].draw_normal(*effects.shape)
    draw = {"coefficients": coefficients, "tau": tau, "effects": effects}
    draw |= {} if family == "binomial" else {"sigma": _draw_gamma_2(streams[4], 2.0)}
    x = streams[5].draw_normal(covariate_count, len(cluster)) + log_sizes[cluster]
    predictor = effects[0, cluster] + (effects[1:, cluster] * x).sum(0)
    y = draw_unit_totals(
        family, streams[6], draw.get("sigma"), predictor, jnp.ones(len(cluster))
    )

    sizes = Sizes(MEAN_SIZE * jnp.exp(log_sizes), 1.0, MEAN_SIZE)
    data = Clusters.from_rows(family, y, x.T, cluster, sizes)
    chains = sample_outcome_model(family, streams[7], data, CHAINS, DRAWS)
    draws, truth = map(_stack_outcome_parameters, (chains.draws, draw))
    rows = {"y": y, "cluster": cluster, "size": sizes.sampled}
    return _rank_truth(draws, truth, chains.is_sound(), rows)


def _draw_sizes_from_prior(model: str, stream: Stream) -> tuple[Array, dict]:
    streams = stream.split(5)
    noise = streams[0].draw_normal(SAMPLED)
    if model == "dirichlet_process":
        shape = (40,)
        remainders = jnp.cumprod(streams[1].draw_uniform(*shape))
        weights = -jnp.diff(remainders, prepend=1.0)
        precisions = _draw_gamma_2(streams[2], dp.PRECISION_RATE, shape)
        means = streams[3].draw_normal(*shape) / jnp.sqrt(dp.PRIOR_COUNT * precisions)
        mixture = dp.Mixture(weights, dp.PRIOR_MEAN + means, precisions)
        label = jax.random.categorical(
            streams[4].to_key(), jnp.log(weights), shape=(SAMPLED,)
        )
        logs = mixture.means[label] + noise / jnp.sqrt(precisions[label])
        return MEAN_SIZE * jnp.exp(logs), mixture.summarize()
    mean, spread = (
        MEAN_SIZE * jnp.exp(streams[1].draw_normal()),
        _draw_gamma_2(streams[2], 2.0),
    )
    if model == "lognormal":
        sampled = mean * jnp.exp(spread**2 / 2 + spread * noise)
    else:
        rates = (
            jax.random.gamma(streams[3].to_key(), spread**-2 + 1, (SAMPLED,))
            * mean
            * spread**2
        )
        sampled = 1.0 + jax.random.poisson(streams[4].to_key(), rates)
    return sampled, {"size_mean": mean, "size_spread": spread}


def _calibrate_sizes(model: str, key: PRNGKeyArray, _: None) -> Chunk:
    prior_stream, sampler_stream = Stream.from_key(key).split()
    sampled, draw = _draw_sizes_from_prior(model, prior_stream)
    sizes = Sizes(sampled, 300, 300 * MEAN_SIZE)
    parameters = sample_size_model(
        model, sampler_stream, sizes, CHAINS, DRAWS
    ).parameters
    draws, truth = (
        jnp.stack([values[name] for name in _list_parameters(model)], -1)
        for values in (parameters, draw)
    )
    return _rank_truth(
        draws, truth, build_chains(parameters).is_sound(), {"size": sampled}
    )


def build_calibration_study(families: Sequence[str]) -> BatchedStudy:
    replicates: dict[str, Any] = {
        name: partial(_calibrate_outcome, name) for name in families
    }
    replicates |= {name: partial(_calibrate_sizes, name) for name in SIZE_MODELS[1:]}
    groups = [
        Group(
            [{"model": model, "parameter": name} for name in _list_parameters(model)],
            EachKey(replicate, costly=True),
        )
        for model, replicate in replicates.items()
    ]
    return BatchedStudy(
        groups=groups,
        estimators=["posterior"],
        title="Simulation-based calibration of the PPS cluster models",
        cpu_chunk_size=10,
        kind="pps_clusters",
        sections=sections,
    )
