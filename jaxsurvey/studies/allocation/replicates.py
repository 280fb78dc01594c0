"""Replicates of a pilot, its allocations and their samples, for many outcomes at once.

One ordered draw in each stratum serves every strategy and outcome: each reads the
running sums at its own sample size. All formulas are those of `allocation`.
Arrays have the axes (stratum, replicate, outcome), of length one where they repeat.
"""

from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsurvey.allocation import estimators, methods
from jaxsurvey.allocation.estimators import Formula, Strata
from jaxsurvey.allocation.methods import RULES, Limits
from jaxsurvey.allocation.rounding import apportion
from jaxsurvey.allocation.sufficient_statistics import (
    Centre,
    Sums,
    Terms,
    compute_unit_terms,
    fit_centre,
)
from jaxsurvey.core.execution import jit
from jaxsurvey.sampling import stratified
from jaxsurvey.sampling.cumulative_sums import SumLookup, sum_nested_samples
from jaxsurvey.simulation.batched import Chunk
from jaxsurvey.simulation.result_blocks import compute_normal_interval
from jaxsurvey.studies.allocation.unequal import Units, pps_greg

LEVEL = 0.95


class Strategy(NamedTuple):
    method: str
    formula: Formula


STRATEGIES = {
    "neyman_ht": Strategy("neyman", estimators.estimate_expansion_totals),
    "cochran_ratio": Strategy("cochran", estimators.estimate_ratio_totals),
    "bayes_prediction": Strategy("bayes", estimators.predict_totals),
    "bayes_ratio": Strategy("bayes", estimators.estimate_ratio_totals),
    **{rule: Strategy(rule, estimators.estimate_ratio_totals) for rule in RULES},
}
USUAL = tuple(STRATEGIES)
STRATEGIES |= {
    method: Strategy(method, estimators.estimate_expansion_totals)
    for method in ("draper_guttman", "rao_ghangurde")
}


class Shape(NamedTuple):
    """What the compiled code depends on, besides the shapes of arrays."""

    pilot: int
    n: int
    largest_stratum: int
    exponent_of: tuple[int, ...]  # outcomes with equal exponents share columns

    @property
    def columns(self) -> Terms:
        """Where each term stands in the table, for each outcome."""
        exponent, outcome = np.array(self.exponent_of), np.arange(len(self.exponent_of))
        places = [np.zeros(1, int)] * 2 + [exponent] * 2 + [outcome] * 5
        starts = np.cumsum([0, *(place.max() + 1 for place in places[:-1])])
        return Terms._make(np.int32(s + p) for s, p in zip(starts, places, strict=True))

    @property
    def width(self) -> int:
        return int(self.columns[-1].max()) + 1


class Tabulated(eqx.Module):
    """Everything about a frame that is the same in each replicate."""

    table: Float[Array, "units columns"]
    strata: Strata
    centre: Centre
    limits: Limits
    pilot_sizes: Array
    rule_sizes: dict[str, Array]
    truth: Float[Array, " outcomes"]
    units: Units
    shape: Shape = eqx.field(static=True)


@partial(jit, static_argnames="shape")
def tabulate(
    x: Array,
    y: Float[Array, "units outcomes"],
    b: Float[Array, " outcomes"],
    stratum: Array,
    truth: Array,
    bounds: tuple[Limits, Limits],
    shape: Shape,
) -> Tabulated:
    """Prepare a frame sorted by stratum. `bounds` are the pilot's and the sample's."""
    x, count = x[:, None], len(bounds[0].lower)
    centre = fit_centre(x, y, b, stratum, count)
    terms = compute_unit_terms(x, y, b, stratum, centre)
    distinct = np.unique(shape.exponent_of, return_index=True)[1]
    terms = terms._replace(
        spread=terms.spread[:, distinct], precision=terms.precision[:, distinct]
    )
    described = estimators.describe_strata(x, stratum, count, b)
    moments, centre, (pilot, limits) = jax.tree.map(
        lambda part: part.reshape(count, 1, -1), (described[:-1], centre, bounds)
    )
    strata = Strata(*moments, b=b)
    certain = (limits.lower == strata.count)[:, 0, 0]
    weights = jnp.concatenate(
        [methods.compute_rule_weight(rule, strata) for rule in RULES], -1
    )
    rules = jnp.split(
        methods.compute_proportional_sizes(weights, shape.n, limits), len(RULES), -1
    )
    return Tabulated(
        jnp.concatenate(terms, axis=1),
        strata,
        centre,
        limits,
        apportion(jnp.ones_like(pilot.lower), shape.pilot, pilot.lower, pilot.upper),
        dict(zip(RULES, rules, strict=True)),
        truth,
        Units(x[:, 0], y, b, stratum, certain),
        shape,
    )


def _sample(
    keys: PRNGKeyArray, frame: Tabulated, allocations: Sequence[Array], total: int
) -> list[Sums]:
    """Draw once for each key, and give each allocation the sums of its sample."""
    counts = frame.strata.count[:, 0, 0]
    widths = [each.shape[-1] for each in allocations]
    spread = [
        jnp.broadcast_to(a, (len(counts), len(keys), a.shape[-1])) for a in allocations
    ]

    columns = np.stack(np.broadcast_arrays(*frame.shape.columns))

    def read(look_up: SumLookup, sizes: Array) -> list[Array]:
        by_allocation = jnp.split(sizes, np.cumsum(widths[:-1], dtype=int))
        return [look_up(n, columns) for n in by_allocation]

    terms = sum_nested_samples(
        keys,
        frame.table,
        counts,
        jnp.concatenate(spread, -1).astype(jnp.int32).swapaxes(0, 1),
        read,
        capacity=min(total, frame.shape.largest_stratum),
        max_count=frame.shape.largest_stratum,
    )
    terms = [Terms(*jnp.unstack(part.swapaxes(0, 1), axis=2)) for part in terms]
    return [Sums(*each, frame.centre) for each in zip(allocations, terms, strict=True)]


def _datasets(keys: PRNGKeyArray, sizes: Array, frame: Tabulated) -> list[dict]:
    """For each outcome, the rows of the samples that the Bayes allocation drew."""
    counts, mean_x = frame.strata.count[:, 0, 0], frame.strata.mean_x[:, 0, 0]

    def one(key: PRNGKeyArray, sizes: Array, y: Array) -> dict[str, Array]:
        sample = stratified(key, counts, sizes, rows=frame.shape.n)
        return {
            "x": frame.units.x[sample.units],
            "y": y[sample.units],
            "stratum": sample.stratum,
            "weight": sample.weight,
            "counts": counts,
            "mean_x": mean_x,
        }

    each_outcome = jax.vmap(jax.vmap(one, (0, 1, None)), (None, 2, 1))
    data = each_outcome(keys, sizes, frame.units.y)
    return [jax.tree.map(itemgetter(i), data) for i in range(len(frame.truth))]


def simulate(names: Sequence[str], keys: PRNGKeyArray, frame: Tabulated) -> Chunk:
    strategies = {n: STRATEGIES[n] for n in names if n in STRATEGIES}
    strata = frame.strata
    pilot_keys, main_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
    (pilot,) = _sample(pilot_keys, frame, [frame.pilot_sizes], frame.shape.pilot)

    def sizes_for(method: str) -> Array:
        if method in RULES:
            return frame.rule_sizes[method]
        loss = methods.compute_expected_loss(method, strata, pilot)
        return methods.compute_best_sizes(loss, frame.shape.n, frame.limits)

    used = list(dict.fromkeys(strategy.method for strategy in strategies.values()))
    samples = _sample(
        main_keys, frame, [sizes_for(method) for method in used], frame.shape.n
    )
    results = {}
    for name, (method, formula) in strategies.items():
        sums = samples[used.index(method)]
        mean = estimators.population_mean(strata, *formula(strata, sums))
        sizes = jnp.broadcast_to(sums.n, sums.terms.d.shape)
        results[name] = mean.estimate, mean.se, jnp.moveaxis(sizes, 0, -1)
    if "pps_greg" in names:
        one = partial(
            pps_greg,
            units=frame.units,
            n=frame.shape.n,
            exponent_of=frame.shape.exponent_of,
        )
        results["pps_greg"] = jax.lax.map(one, main_keys, batch_size=8)
    estimate, se, sizes = (
        jnp.stack(parts, 2) for parts in zip(*map(results.get, names), strict=True)
    )
    interval = compute_normal_interval(estimate, se, LEVEL)
    details = {"allocation": sizes.astype(jnp.int32)}
    data = partial(_datasets, main_keys, samples[used.index("bayes")].n, frame)
    return Chunk(estimate, se, *interval, frame.truth[:, None], details, data)
