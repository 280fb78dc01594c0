"""Assemble the study of informative sampling from its config."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray
from pydantic import Field

from jaxsurvey.multilevel import arrays
from jaxsurvey.simulation import BatchedStudy, Chunk, EachKey, Group
from jaxsurvey.studies.informative_clusters.estimators import (
    ESTIMATORS,
    LEVEL,
    fit_estimators,
    tabulate_fit,
)
from jaxsurvey.studies.informative_clusters.report import sections
from jaxsurvey.studies.informative_clusters.samples import (
    PLANS,
    TRUTH,
    SamplingPlan,
    draw_sample,
)
from jaxsurvey.studies.settings import Listed, Settings


class Config(Settings):
    designs: Annotated[
        tuple[Literal["units_10", "units_30", "units_unequal", "clusters"], ...],
        Listed,
        Field(min_length=1),
    ] = ("units_10", "units_30", "units_unequal", "clusters")
    pairwise: bool = False
    bayes: bool = False


def simulate_replicate(
    has_pairwise: bool, has_bayes: bool, key: PRNGKeyArray, plan: SamplingPlan
) -> Chunk:
    key, sampler_key = jax.random.split(key)
    sample = draw_sample(key, plan)
    data, tables = sample.convert_to_rows(), [fit_estimators(sample)]
    if has_pairwise:
        tables.append(tabulate_fit(arrays.pairwise(data))[None])
    if has_bayes:
        options = {"chains": 2, "warmup": 100, "draws": 400}
        fit = arrays.bayes(sampler_key, arrays.scaled(data), **options)
        tables.append(tabulate_fit(fit)[None])
    estimate, se, lower, upper, *em_path = jnp.concatenate(tables).transpose(1, 2, 0)
    truth = jnp.array(list(TRUTH.values()))[:, None]
    columns = {
        "x": data.x[:, 1],
        "y": data.y,
        "cluster": data.cluster,
        "unit_weight": data.unit_weights,
        "cluster_weight": data.cluster_weights,
    }
    details = {"em": jnp.stack(em_path, -1)}
    return Chunk(estimate, se, lower, upper, truth, details, [columns])


def build(config: Config, config_directory: Path) -> BatchedStudy:
    simulate = EachKey(
        partial(simulate_replicate, config.pairwise, config.bayes), costly=config.bayes
    )
    groups = [
        Group(
            [{"design": name, "target": target} for target in TRUTH],
            simulate,
            PLANS[name][0],
        )
        for name in dict.fromkeys(config.designs)
    ]
    return BatchedStudy(
        groups=groups,
        estimators=[
            *ESTIMATORS,
            *["pairwise"] * config.pairwise,
            *["bayes"] * config.bayes,
        ],
        baseline="pseudo_size",
        level=LEVEL,
        title="Multilevel models under informative sampling",
        cpu_chunk_size=10 if config.bayes else 25,
        kind="informative_clusters",
        sections=sections,
    )
