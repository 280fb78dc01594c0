"""Areas with theta = x + u, and direct estimates with variances from 0.5 to 2."""

from dataclasses import replace
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from pydantic import Field
from scipy.special import ndtri

from jaxsurvey.simulation import BatchedStudy, Chunk, EachKey, Group
from jaxsurvey.simulation.result_blocks import compute_normal_interval
from jaxsurvey.smallarea import AreaModel, arrays
from jaxsurvey.smallarea.bayes import integrate_posterior
from jaxsurvey.smallarea.likelihood.model import draw_normal
from jaxsurvey.studies.settings import Listed, Number, Settings, Whole
from jaxsurvey.studies.small_areas.report import sections

_BOOTSTRAP_SIZE = 100
ESTIMATORS = ("direct", "eblup", "eblup_bootstrap", "bayes", "censored", "dropped")


class Config(Settings):
    areas: Annotated[Whole, Field(ge=20, le=10_000)] = 100
    variances: Annotated[
        tuple[Annotated[Number, Field(gt=0)], ...], Listed, Field(min_length=1)
    ] = (1.0, 2.0)
    censored: Annotated[Number, Field(gt=0, le=0.5)] = 0.2


def simulate_replicate(
    area_count: int, key: PRNGKeyArray, inputs: tuple[Array, Array]
) -> Chunk:
    """The estimates are for one area at random, and the details average over all."""
    (area_variance, threshold), keys = inputs, jax.random.split(key, 4)
    x = ndtri((np.arange(area_count) + 0.5) / area_count)
    variances = 0.5 + 1.5 * (np.arange(area_count) * 0.618 % 1)
    model = AreaModel(np.column_stack([np.ones(area_count), x]), variances)
    effects, errors = draw_normal(keys[0], (2, area_count))
    truth = x + jnp.sqrt(area_variance) * effects
    y = truth + np.sqrt(variances) * errors
    # Mapping over the two masks compiles the REML solver once for both.
    fits = jax.vmap(lambda sampled: arrays.fit(replace(model, sampled=sampled), y))(
        jnp.stack([jnp.ones(area_count, bool), y >= threshold])
    )
    (fitted, eblup), (_, dropped) = (jax.tree.map(itemgetter(i), fits) for i in (0, 1))
    bootstrap_mse = arrays.bootstrap_mse(keys[2], model, y, fitted, _BOOTSTRAP_SIZE)[0]
    predictions = (
        eblup._replace(mean=y, mse=variances),
        eblup,
        eblup._replace(mse=bootstrap_mse),
        integrate_posterior(model, y, (fitted, eblup))[1],
        arrays.fit(replace(model, method="censored", threshold=threshold), y)[1],
        dropped,
    )
    estimate = jnp.stack([each.mean for each in predictions])
    mse = jnp.stack([each.mse for each in predictions])
    lower, upper = compute_normal_interval(estimate, jnp.sqrt(mse), arrays.LEVEL)
    error, is_covered = estimate - truth, (lower <= truth) & (truth <= upper)
    averages = jnp.stack([error, error**2, mse, is_covered]).mean(-1).T
    area = jax.random.randint(keys[3], (), 0, area_count)
    estimate, se, lower, upper = (
        values[None, :, area] for values in (estimate, jnp.sqrt(mse), lower, upper)
    )
    return Chunk(
        estimate,
        se,
        lower,
        upper,
        truth[area].reshape(1, 1),
        {"average": averages[None]},
        [{"x": jnp.asarray(x), "y": y, "variance": variances, "area": area}],
    )


def build(config: Config, config_directory: Path) -> BatchedStudy:
    simulate = EachKey(partial(simulate_replicate, config.areas), costly=True)
    return BatchedStudy(
        groups=[
            Group(
                [{"variance": a}],
                simulate,
                (a, ndtri(config.censored) * np.sqrt(2.25 + a)),
            )
            for a in dict.fromkeys(config.variances)
        ],
        estimators=ESTIMATORS,
        baseline="eblup",
        level=arrays.LEVEL,
        title=f"{config.areas} small areas, about {config.censored:.0%} censored",
        cpu_chunk_size=50,
        kind="small_areas",
        sections=sections,
    )
