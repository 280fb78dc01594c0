"""Assemble the calibration study from its config."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray
from pydantic import Field

from jaxsurvey.core.errors import SurveyError
from jaxsurvey.descriptive.arrays import total
from jaxsurvey.designs import calibrated, single_stage
from jaxsurvey.sampling import stratified
from jaxsurvey.simulation import BatchedStudy, Chunk, EachKey, Group
from jaxsurvey.studies.calibration import populations
from jaxsurvey.studies.calibration.populations import FRAME_RECIPES, RECIPES, Setting
from jaxsurvey.studies.calibration.report import sections
from jaxsurvey.studies.settings import FileSettings, Listed, Names, Settings, Whole
from jaxsurvey.tables.estimate import compute_t_quantile

LEVEL = 0.95


class FrameConfig(FileSettings):
    auxiliaries: Names
    outcomes: Names


class Config(Settings):
    n: Annotated[
        tuple[Annotated[Whole, Field(ge=5)], ...], Listed, Field(min_length=1)
    ] = (25, 100, 400)
    frame: FrameConfig | None = None


def one_replicate(n: int, key: PRNGKeyArray, inputs: tuple[Setting, Any]) -> Chunk:
    frame, t = inputs
    sample = stratified(key, frame.counts, frame.sizes, rows=n)
    weights = jnp.where(frame.weighted, sample.weight, len(frame.y) / n)
    stratum = sample.stratum * frame.weighted
    design = single_stage(weights, stratum=stratum, strata=2, fraction=1 / weights)
    x, y, truth = frame.x[sample.units], frame.y[sample.units], frame.y.sum()
    both = total(calibrated(design, x, frame.totals), y), total(design, y)
    estimate, se = (
        jnp.array([[getattr(each, part) for each in both]])
        for part in ("estimate", "se")
    )
    lower, upper = estimate - t * se, estimate + t * se
    missed = jnp.stack([truth > upper, truth < lower], -1).astype(jnp.int8)
    data = {
        "x": x,
        "y": y,
        "weight": weights,
        "stratum": stratum,
        "totals": frame.totals,
    }
    details = {"missed": missed}
    return Chunk(estimate, se, lower, upper, truth.reshape(1, 1), details, [data])


def build(config: Config, folder: Path) -> BatchedStudy:
    facts: dict[str, Any] = {}
    if (source := config.frame) is None:
        title = "GREG coverage: a synthetic frame"
        cases = [
            ({"scenario": name}, r, *populations.synthetic(r))
            for name, r in RECIPES.items()
        ]
    else:
        title = f"GREG coverage: {Path(source.path).name}"
        table, facts["input_hash"] = source.read(
            folder, [*source.auxiliaries, *source.outcomes]
        )
        x = np.column_stack([table.get_numbers(name) for name in source.auxiliaries])
        cases = [
            (
                {"outcome": outcome, "scenario": name},
                recipe,
                x,
                table.get_numbers(outcome),
            )
            for outcome in source.outcomes
            for name, recipe in FRAME_RECIPES.items()
        ]
    units, controls = cases[0][2].shape
    groups = []
    for n in config.n:
        if not controls + 1 < n <= units:
            raise SurveyError(
                f"n = {n} must be above the {controls + 1} controls, "
                f"and at most the frame's {units} units."
            )
        simulate = EachKey(partial(one_replicate, n))
        for labels, recipe, x, y in cases:
            t = compute_t_quantile(
                LEVEL, n - 1 - (recipe.stratified and recipe.weighted)
            )
            groups.append(
                Group(
                    [{**labels, "n": n}],
                    simulate,
                    (populations.setting(recipe, x, y, n), t),
                )
            )
    return BatchedStudy(
        groups=groups,
        estimators=["greg", "horvitz_thompson"],
        level=LEVEL,
        title=title,
        cpu_chunk_size=max(1, min(250, 200_000 // max(config.n))),
        kind="calibration",
        facts=facts,
        sections=sections,
    )
