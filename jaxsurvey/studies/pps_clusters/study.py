"""Assemble the PPS cluster study from its config."""

from functools import cache, partial
from pathlib import Path
from typing import Annotated, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from pydantic import Field
lazy from scipy import special

from jaxsurvey import sampling
from jaxsurvey.core.student import compute_t_quantile
from jaxsurvey.descriptive.arrays import mean, total
from jaxsurvey.designs import single_stage
from jaxsurvey.multilevel.pps.arrays import (
    draw_population_mean,
    draw_population_means,
    draw_unit_totals,
)
from jaxsurvey.multilevel.pps.bayes import sample_outcome_model
from jaxsurvey.multilevel.pps.likelihood import Clusters
from jaxsurvey.multilevel.pps.sizes import (
    GRID_LENGTH,
    SIZE_MODELS,
    Sizes,
    is_misfit,
    sample_size_model,
)
from jaxsurvey.multilevel.pps.streams import Stream
from jaxsurvey.simulation import BatchedStudy, Chunk, EachKey, Group
from jaxsurvey.studies.pps_clusters.calibration import (
    CHAINS,
    DRAWS,
    ROWS,
    SAMPLED,
    build_calibration_study,
    split_family,
)
from jaxsurvey.studies.pps_clusters.report import sections
from jaxsurvey.studies.settings import Listed, Settings

LEVEL, POPULATION = 0.95, 300
SLOPE, TAU, SIGMA = 0.6, 0.3, 0.7
_CLUSTER = np.arange(SAMPLED * ROWS) // ROWS


def generate_sizes() -> dict[str, np.ndarray]:
    """Three populations, each at evenly spaced quantiles of its distribution."""
    levels = (np.arange(POPULATION) + 0.5) / POPULATION
    cumulative = special.nbdtr(np.arange(2000), 4, 4 / 204)
    return {
        "negative_binomial": np.searchsorted(cumulative, levels).astype(float),
        "lognormal": (150 * np.exp(0.75 * special.ndtri(levels))).round(),
        "two_humps": np.where(levels < 0.7, 30 + 60 * levels, 700 * levels).round(),
    }


class Config(Settings):
    families: Annotated[
        tuple[Literal["gaussian", "binomial", "gamma", "random_slope"], ...],
        Listed,
        Field(min_length=1),
    ] = ("gaussian",)
    calibrate: bool = False


def _add_covariate(
    key: PRNGKeyArray, sizes: Array, sampled: Array, unobserved: Array
) -> tuple[Array, Array, Array]:
    """A covariate whose cluster means and slopes both rise with the log size.

    The result is its sampled values less its population mean, and its contribution to
    each sampled outcome and to the total of the rest.
    """
    cluster_key, unit_key = jax.random.split(key)
    log_sizes, noise = (
        jnp.log(sizes / sizes.mean()),
        jax.random.normal(cluster_key, (3, POPULATION)),
    )
    means, slopes = (
        0.3 * log_sizes + 0.5 * noise[0],
        1 + 0.2 * log_sizes + TAU * noise[1],
    )
    x = means[sampled][_CLUSTER] + jax.random.normal(unit_key, _CLUSTER.shape)
    totals = unobserved * means + jnp.sqrt(unobserved) * noise[2]
    centred = x - (x.sum() + totals.sum()) / sizes.sum()
    return centred[:, None], slopes[sampled][_CLUSTER] * x, slopes @ totals


def _predict_by_each_size_model(
    family: str, key: PRNGKeyArray, data: Clusters
) -> Array:
    """Rows of (estimate, se, lower, upper, flagged). They share one outcome fit."""
    outcome_stream, size_stream, stream = Stream.from_key(key).split(3)
    chains = sample_outcome_model(family, outcome_stream, data, CHAINS, DRAWS)
    grids, is_sound = [], []
    for model in SIZE_MODELS:
        points, mass, parameters = sample_size_model(
            model, size_stream, data.sizes, CHAINS, DRAWS
        )
        padding = 0, GRID_LENGTH - len(points)  # so that the prediction compiles once
        grids.append(
            (jnp.pad(points, padding, "edge"), jnp.pad(mass, [(0, 0), (0, 0), padding]))
        )
        is_sound.append(not parameters or chains._replace(draws=parameters).is_sound())

    def predict(grid: tuple[Array, Array]) -> Array:
        draw_mean = partial(draw_population_mean, family, data)
        draws, pvalues = draw_population_means(
            draw_mean, stream, chains.draws, data.sizes, *grid, POPULATION - SAMPLED
        )
        limits = jnp.quantile(draws, jnp.array([1 - LEVEL, 1 + LEVEL]) / 2)
        return jnp.array([draws.mean(), draws.std(), *limits, is_misfit(pvalues).any()])

    rows = jax.lax.map(predict, jax.tree.map(lambda *each: jnp.stack(each), *grids))
    return rows.at[:, 0].multiply(
        jnp.where(chains.is_sound() & jnp.array(is_sound), 1, jnp.nan)
    )


def simulate_replicate(name: str, key: PRNGKeyArray, sizes: Array) -> Chunk:
    """New outcomes for the whole population, and a sample from it."""
    (family, covariate_count), keys = split_family(name), jax.random.split(key, 5)
    effects = SLOPE * jnp.log(sizes / sizes.mean())
    effects += TAU * jax.random.normal(keys[0], (POPULATION,))
    sample = sampling.pps(keys[1], sizes, SAMPLED)
    sampled_sizes, unobserved = sizes[sample.units], sizes.at[sample.units].add(-ROWS)
    y = draw_unit_totals(
        family,
        Stream.from_key(keys[2]),
        SIGMA,
        effects[sample.units][_CLUSTER],
        jnp.ones(len(_CLUSTER)),
    )
    unobserved_total = draw_unit_totals(
        family, Stream.from_key(keys[3]), SIGMA, effects, unobserved
    ).sum()
    x = jnp.zeros((len(y), 0))
    if covariate_count:
        covariate_key = jax.random.fold_in(keys[0], 1)
        x, y_change, total_change = _add_covariate(
            covariate_key, sizes, sample.units, unobserved
        )
        y, unobserved_total = y + y_change, unobserved_total + total_change
    truth = (y.sum() + unobserved_total) / sizes.sum()

    weights = (sample.weight * sampled_sizes / ROWS)[_CLUSTER]
    design = single_stage(weights, cluster=_CLUSTER, clusters=SAMPLED)
    t = compute_t_quantile(LEVEL, SAMPLED - 1)
    rows = [
        [r.estimate, r.se, r.estimate - t * r.se, r.estimate + t * r.se, 0.0]
        for r in (total(design, y / sizes.sum()), mean(design, y))
    ]
    data = Clusters.from_rows(
        family, y, x, _CLUSTER, Sizes(sampled_sizes, POPULATION, sizes.sum())
    )
    rows = jnp.vstack(
        [jnp.array(rows), _predict_by_each_size_model(family, keys[4], data)]
    )
    estimate, se, lower, upper, flagged = rows.T[:, None]
    dataset = {"y": y, "cluster": _CLUSTER, "size": sampled_sizes, "weight": weights}
    dataset |= {"x": x[:, 0]} if covariate_count else {}
    details = {"flagged": flagged[..., None]}
    return Chunk(estimate, se, lower, upper, truth.reshape(1, 1), details, [dataset])


def build(config: Config, directory: Path) -> BatchedStudy:
    families = list(dict.fromkeys(config.families))
    if config.calibrate:
        return build_calibration_study(families)
    simulate = cache(
        lambda family: EachKey(partial(simulate_replicate, family), costly=True)
    )
    return BatchedStudy(
        groups=[
            Group([{"family": family, "sizes": name}], simulate(family), sizes)
            for family in families
            for name, sizes in generate_sizes().items()
        ],
        estimators=["horvitz_thompson", "hajek", *SIZE_MODELS],
        baseline="hajek",
        level=LEVEL,
        title=f"PPS sampling of {SAMPLED} of {POPULATION} clusters",
        cpu_chunk_size=10,
        kind="pps_clusters",
        sections=sections,
    )
