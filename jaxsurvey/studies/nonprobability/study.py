"""Assemble the nonprobability study from its config.

All designs share a replicate's volunteers, and a fit that two designs have in common is
computed once.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from zlib import crc32

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from pydantic import Field

from jaxsurvey import sampling
from jaxsurvey.core.loops import map_over_batch
from jaxsurvey.nonprob import Sample, arrays
from jaxsurvey.nonprob.likelihood import LIKELIHOODS
from jaxsurvey.sampling.unequal import compute_poisson_capacity
from jaxsurvey.simulation import BatchedStudy, Chunk, EachKey, Group
from jaxsurvey.simulation.result_blocks import compute_normal_interval
from jaxsurvey.studies.nonprobability import populations
from jaxsurvey.studies.nonprobability.populations import (
    THETA,
    Frame,
    Reference,
    ReferenceDesign,
)
from jaxsurvey.studies.nonprobability.report import sections
from jaxsurvey.studies.settings import Listed, Number, Settings

LEVEL = 0.95
TARGETS = ("intercept", "slope", "mean")
_SAMPLER_OPTIONS = {"chains": 2, "warmup": 100, "draws": 300}


class _Scenario(NamedTuple):
    design: ReferenceDesign
    models_rates: bool = False  # whether ILR models the reference's probabilities


_VARIANTS = {
    "modelled": _Scenario(ReferenceDesign("poisson", 0.1, "high"), True),
    "wrong_model": _Scenario(ReferenceDesign("poisson", 0.1, "top_fifth"), True),
    "clusters": _Scenario(ReferenceDesign("clusters", 0.1, "high")),
}


class Config(Settings):
    fractions: Annotated[
        tuple[Annotated[Number, Field(ge=0.001, le=1)], ...],
        Listed,
        Field(min_length=1),
    ] = (0.01, 0.1, 1.0)
    overlaps: Annotated[
        tuple[Literal["high", "low"], ...], Listed, Field(min_length=1)
    ] = ("high", "low")
    variants: Annotated[
        tuple[Literal["modelled", "wrong_model", "clusters"], ...], Listed
    ] = ("modelled", "wrong_model", "clusters")
    bayes: bool = False


class _Fit(NamedTuple):
    design: ReferenceDesign
    method: str
    models_rates: bool


class _Population(NamedTuple):
    x: Any
    y: Any
    participation: Any
    frames: dict[str, Frame]  # by the repr of the design


def _identify_fit(scenario: _Scenario, method: str) -> _Fit:
    """Give fits that must be equal the same identifier."""
    if scenario.design.kind == "census" and method == "ilr":
        method = "stacked_one_step"
    uses_rates = method in ("ilr", "bayes")
    return _Fit(scenario.design, method, scenario.models_rates and uses_rates)


def _map_groups[T](
    items: list[T],
    get_signature: Callable[[T], Any],
    get_inputs: Callable[[T], Any],
    function: Callable[[T, Any], Any],
) -> dict[T, Any]:
    """Call `function(item, inputs)`, traced once for items with equal signatures."""
    groups, results = defaultdict(list), {}
    for item in dict.fromkeys(items):
        groups[get_signature(item)].append(item)
    for group in groups.values():
        inputs = jax.tree.map(
            lambda *leaves: jnp.array(leaves), *map(get_inputs, group)
        )
        outputs = map_over_batch(
            partial(jax.lax.map, partial(function, group[0])), inputs
        )
        for index, item in enumerate(group):
            results[item] = jax.tree.map(itemgetter(index), outputs)
    return results


def _estimate_targets(
    volunteers: Sample, y: Array, key: PRNGKeyArray, fit: _Fit, inputs: Any
) -> Array:
    """The result has the axes (estimate, se, lower, upper) and target."""
    reference, volunteer_inclusion, record = inputs
    is_known = not fit.models_rates
    options: Any = {"key": key, **_SAMPLER_OPTIONS} if fit.method == "bayes" else {}
    model = arrays.fit(
        volunteers._replace(
            reference_probability=volunteer_inclusion if is_known else None
        ),
        Sample(
            _add_intercept(reference.x),
            reference.design.weights,
            reference.inclusion if is_known else None,
        ),
        reference.design,
        method=fit.method if options or fit.models_rates else record,
        start=THETA,
        **options,
    )
    mean = arrays.mean(model, y, df=reference.df, level=LEVEL)
    limits = compute_normal_interval(model.estimate, model.se, LEVEL)
    return jnp.column_stack(
        [
            jnp.stack([model.estimate, model.se, *limits]),
            jnp.stack([mean.estimate, mean.se, mean.lower, mean.upper]),
        ]
    )


def _add_intercept(x: Any) -> Array:
    return jnp.stack([jnp.ones(len(x)), x]).T


def simulate_replicate(
    scenarios: tuple[_Scenario, ...],
    methods: tuple[str, ...],
    key: PRNGKeyArray,
    population: _Population,
) -> Chunk:
    volunteer_key, reference_key, sampler_key = jax.random.split(key, 3)
    row_count = compute_poisson_capacity(populations.PARTICIPATION)
    sample = sampling.poisson(volunteer_key, population.participation, rows=row_count)
    x, y = population.x[sample.units], population.y[sample.units]
    volunteers = Sample(_add_intercept(x), jnp.sign(sample.weight))

    def draw_reference(design: ReferenceDesign, inputs: Any) -> tuple[Reference, Array]:
        stream, frame = inputs
        key = jax.random.fold_in(reference_key, stream)
        reference = populations.draw_reference(
            key, frame, population.x, design.fraction
        )
        return reference, frame.inclusion[sample.units]

    references = _map_groups(
        [scenario.design for scenario in scenarios],
        lambda design: (design.kind, design.fraction),
        lambda design: (crc32(repr(design).encode()), population.frames[repr(design)]),
        draw_reference,
    )
    fits = [[_identify_fit(each, method) for method in methods] for each in scenarios]
    results = _map_groups(
        [fit for row in fits for fit in row],
        lambda fit: (*fit.design[:2], fit.method == "bayes", fit.models_rates),
        lambda fit: (*references[fit.design], LIKELIHOODS.get(fit.method)),
        partial(_estimate_targets, volunteers, y, sampler_key),
    )
    estimate, se, lower, upper = jnp.concatenate(
        [jnp.stack([results[fit] for fit in row], -1) for row in fits], 1
    )

    truth = np.tile(np.append(THETA, populations.Y.mean()), len(scenarios))[:, None]
    normal_lower, normal_upper = compute_normal_interval(estimate, se, LEVEL)
    is_covered = ((normal_lower <= truth) & (truth <= normal_upper)).astype(jnp.int8)
    squared_error = (estimate - truth) ** 2
    one_step = squared_error[:, methods.index("stacked_one_step"), None]
    details = {"normal_covers": is_covered, "over_one_step": squared_error - one_step}
    details = {name: values[..., None] for name, values in details.items()}

    def collect_data(design: ReferenceDesign) -> dict[str, Any]:
        reference, is_census = references[design][0], design.kind == "census"
        return {
            "x": x,
            "y": y,
            "weight": volunteers.weight,
            "reference_x": population.x if is_census else reference.x,
            "reference_weight": jnp.ones(len(population.x))
            if is_census
            else reference.design.weights,
        }

    data = [collect_data(scenario.design) for scenario in scenarios]
    return Chunk(estimate, se, lower, upper, truth, details, data)


def build(config: Config, folder: Path) -> BatchedStudy:
    methods = (*LIKELIHOODS, *["bayes"] * config.bayes)
    designs = [
        ReferenceDesign("poisson", fraction, overlap)
        if fraction < 1
        else ReferenceDesign("census", fraction, "both")
        for fraction in config.fractions
        for overlap in config.overlaps
    ]
    scenarios = dict.fromkeys(map(_Scenario, designs), "known")
    scenarios |= {_VARIANTS[name]: name for name in config.variants}
    labels = [
        {
            "fraction": design.fraction,
            "overlap": design.overlap,
            "reference": name,
            "target": target,
        }
        for (design, _), name in scenarios.items()
        for target in TARGETS
    ]
    population = _Population(
        populations.X,
        populations.Y,
        populations.PARTICIPATION,
        {repr(design): populations.build_frame(design) for design, _ in scenarios},
    )
    simulate = partial(simulate_replicate, tuple(scenarios), methods)
    return BatchedStudy(
        groups=[Group(labels, EachKey(simulate, costly=True), population)],
        estimators=methods,
        baseline="ilr",
        level=LEVEL,
        title="Nonprobability samples: participation likelihoods",
        cpu_chunk_size=25,
        kind="nonprobability",
        sections=sections,
    )
