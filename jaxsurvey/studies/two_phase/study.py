"""Assemble the two-phase study from its config."""

from functools import cache, partial
from pathlib import Path
from typing import Annotated, Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray
from pydantic import Field
from scipy.special import chdtri

from jaxsurvey.core.student import compute_t_quantile
from jaxsurvey.sampling.unequal import compute_poisson_capacity
from jaxsurvey.simulation import BatchedStudy, Chunk, EachKey, Group
from jaxsurvey.studies.settings import Listed, Number, Settings, Whole
from jaxsurvey.studies.two_phase import cohorts
from jaxsurvey.studies.two_phase.cohorts import FRACTIONS, CohortParameters
from jaxsurvey.studies.two_phase.report import TARGETS, sections
from jaxsurvey.twophase import arrays
from jaxsurvey.twophase.planning import METHODS

LEVEL = 0.95
ESTIMATORS = {"complete": ("complete", False), **METHODS}
_EFFECT_WITH_FAULTS = 0.5
# The earlier estimator whose solution each one starts from.
_STARTS = {
    "conditional_known": "weighted",
    "conditional": "conditional_known",
    "estimated": "conditional",
    "profile_counts": "conditional",
    "profile": "profile_counts",
}
_MAX_PADDING = 1.3  # groups within this ratio of sample sizes share compiled code


class Config(Settings):
    size: Annotated[Whole, Field(ge=500, le=1_000_000)] = 5000
    effects: Annotated[
        tuple[Annotated[Number, Field(ge=0, le=2)], ...], Listed, Field(min_length=1)
    ] = (0.0, 0.5, 1.5)
    sampling: Annotated[
        tuple[Literal["tails", "mild"], ...], Listed, Field(min_length=1)
    ] = ("tails", "mild")
    faults: Annotated[
        tuple[Literal["skewed_errors", "predictive_stratum"], ...], Listed
    ] = ("skewed_errors", "predictive_stratum")


def simulate_replicate(
    size: int, row_count: int, key: PRNGKeyArray, parameters: CohortParameters
) -> Chunk:
    cohort, ok, data = cohorts.draw_cohort(key, parameters, size, row_count)
    truth = jnp.array([0.0, parameters.effect, 0.0])
    fits: dict[str, arrays.ArrayFit] = {}
    for name, (method, known) in ESTIMATORS.items():
        start = None
        if name in _STARTS:
            earlier = fits[_STARTS[name]]
            start = jnp.where(earlier.ok, earlier.estimate, truth)
        fits[name] = arrays.fit(
            cohort.by_class() if name == "profile_counts" else cohort,
            method=method,
            known=known,
            with_influence=name in ("weighted", "profile"),
            start=start,
        )
    statistic, test_df = arrays.hausman(cohort, fits["profile"], fits["weighted"])
    critical_values = chdtri(np.arange(len(TARGETS) + 1), 0.05)
    rejects = statistic > jnp.asarray(critical_values)[test_df]
    rejects = jnp.where(np.array(list(fits)) == "profile", rejects, jnp.nan)
    estimate, se, df = (
        jnp.stack([getattr(fit, field) for fit in fits.values()], -1)
        for field in ("estimate", "se", "df")
    )
    estimate = jnp.where(ok, estimate, jnp.nan)
    margin = compute_t_quantile(LEVEL, df) * se
    details = {"rejects": jnp.broadcast_to(rejects, se.shape)[..., None]}
    limits = estimate - margin, estimate + margin
    return Chunk(estimate, se, *limits, truth[:, None], details, [data])


def _choose_row_counts(parameters: list[CohortParameters], size: int) -> list[int]:
    """Choose the padded sample size of each group."""
    required = [
        compute_poisson_capacity(np.full(size, cohorts.compute_sample_share(each)))
        for each in parameters
    ]
    row_counts: dict[int, int] = {}
    for count in sorted(required, reverse=True):
        smallest = min(row_counts.values(), default=count)
        row_counts[count] = smallest if smallest <= _MAX_PADDING * count else count
    return [row_counts[count] for count in required]


def build(config: Config, folder: Path) -> BatchedStudy:
    designs = [
        (effect, name, "none") for name in config.sampling for effect in config.effects
    ]
    designs += [(_EFFECT_WITH_FAULTS, "tails", fault) for fault in config.faults]
    designs = list(dict.fromkeys(designs))
    parameters = [cohorts.build_parameters(*design) for design in designs]

    @cache
    def get_simulator(row_count: int) -> EachKey:
        return EachKey(partial(simulate_replicate, config.size, row_count), costly=True)

    groups = [
        Group(
            [
                {"effect": effect, "sampling": name, "fault": fault, "target": target}
                for target in TARGETS
            ],
            get_simulator(row_count),
            inputs,
        )
        for (effect, name, fault), inputs, row_count in zip(
            designs,
            parameters,
            _choose_row_counts(parameters, config.size),
            strict=True,
        )
    ]
    errors = [
        cohorts.compute_asymptotic_errors(effect, FRACTIONS[name], config.size)
        for effect, name, fault in designs
        if fault == "none"
    ]
    return BatchedStudy(
        groups=groups,
        estimators=list(ESTIMATORS),
        baseline="profile",
        level=LEVEL,
        title=f"Outcome-dependent sampling from a cohort of {config.size:,}",
        cpu_chunk_size=10,
        kind="two_phase",
        facts={"asymptotic": errors},
        sections=sections,
    )
