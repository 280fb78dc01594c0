"""Draw a stratified multistage sample from a frame that is encoded as arrays."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxsurvey.sampling.stratified import Sample, stratified
from jaxsurvey.sampling.unequal import poisson


class StagePlan(eqx.Module):
    """The units of one stage, sorted by parent: a stratum or a unit of the stage above.

    `method` is "simple", "pps" or "poisson". The last two are for the first stage, and
    need each unit's `probability`. `capacity` bounds the number of units drawn.
    """

    first_units: Int[Any, " parents"]
    counts: Int[Any, " parents"]
    sizes: Int[Any, " parents"]
    capacity: int = eqx.field(static=True)
    method: str = eqx.field(static=True, default="simple")
    probability: Float[Any, " units"] | None = None


class StageSample(NamedTuple):
    """The units drawn at one stage. Padding comes last, and has probability zero."""

    units: Int[Array, " capacity"]
    parent: Int[Array, " capacity"]  # a stratum, or an index in the stage above
    probability: Float[Array, " capacity"]  # given the parent


def _draw_pps(key: PRNGKeyArray, plan: StagePlan) -> Sample:
    """Sample each stratum systematically, along a random order of its units."""
    assert plan.probability is not None
    order_key, start_key = jax.random.split(key)
    probability, stratum_count = jnp.asarray(plan.probability), len(plan.counts)
    order = stratified(order_key, plan.counts, plan.counts, rows=len(probability)).units
    stratum = jnp.repeat(
        jnp.arange(stratum_count), plan.sizes, total_repeat_length=plan.capacity
    )
    # Each stratum's probabilities add up to its size, so one cumulative sum serves all.
    points = (
        jnp.arange(plan.capacity)
        + jax.random.uniform(start_key, (stratum_count,))[stratum]
    )
    ranks = jnp.searchsorted(jnp.cumsum(probability[order]), points, side="right")
    first = jnp.asarray(plan.first_units)[stratum]
    units = order[jnp.clip(ranks, first, first + jnp.asarray(plan.counts)[stratum] - 1)]
    return Sample(units, stratum, 1 / probability[units], jnp.array(True))


def _draw_first_stage(key: PRNGKeyArray, plan: StagePlan) -> tuple[StageSample, Array]:
    if plan.method == "pps":
        sample = _draw_pps(key, plan)
    elif plan.method == "poisson":
        sample = poisson(key, plan.probability, rows=plan.capacity)
    else:
        sample = stratified(key, plan.counts, plan.sizes, rows=plan.capacity)
    ends = jnp.asarray(plan.first_units + plan.counts)
    stratum = jnp.searchsorted(
        ends,
        sample.units,
        side="right",
        method="compare_all" if len(ends) <= 32 else "scan",
    )
    probability = jnp.where(sample.weight > 0, 1 / sample.weight, 0.0)
    return StageSample(sample.units, stratum, probability), sample.ok


def _draw_within(key: PRNGKeyArray, plan: StagePlan, above: StageSample) -> StageSample:
    counts = jnp.asarray(plan.counts)[above.units]
    sizes = jnp.where(above.probability > 0, jnp.asarray(plan.sizes)[above.units], 0)
    sample = stratified(key, counts, sizes, rows=plan.capacity)
    is_drawn = sample.weight > 0
    parent = jnp.where(is_drawn, sample.stratum, 0)
    shifts = jnp.asarray(plan.first_units)[above.units] - (jnp.cumsum(counts) - counts)
    probability = jnp.where(is_drawn, (sizes / counts)[parent], 0.0)
    return StageSample(sample.units + shifts[parent], parent, probability)


def draw_stages(
    key: PRNGKeyArray, plans: tuple[StagePlan, ...]
) -> tuple[list[StageSample], Bool[Array, ""]]:
    """Draw each stage within the one above.

    Returns
    -------
    stages
        The units drawn at each stage.
    ok
        False if a Poisson sample exceeds its capacity.
    """
    keys = jax.random.split(key, len(plans))
    first, ok = _draw_first_stage(keys[0], plans[0])
    stages = [first]
    for index, plan in enumerate(plans[1:], 1):
        stages.append(_draw_within(keys[index], plan, stages[-1]))
    return stages, ok
