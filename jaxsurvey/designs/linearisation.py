"""Carry an estimator's derivative in the weights back through the weighting steps.

The result is its derivative in each row's multiplier: the row's own part, less a
low-rank correction through the steps' solutions. Autodiff supplies every partial
derivative, row by row, so a chain of steps needs no formula of its own.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxsurvey.core.columns import Rows, inner
from jaxsurvey.core.execution import jit
from jaxsurvey.core.newton import solve_symmetric
from jaxsurvey.core.precision import require_float64
from jaxsurvey.designs.arrays import ArrayDesign
from jaxsurvey.designs.derivatives import combine_derivatives, list_blocks
from jaxsurvey.designs.variance_components import DomainSource

Values = Float[Any, "estimates rows"]  # derivatives of estimates in the final weights
_MAX_VECTORISED_VALUES = 1 << 19


class _Flow(NamedTuple):
    """Each row's final weight, and its score and incoming weight at each step."""

    weight: Rows
    scores: list[Rows]
    incoming: list[Rows]


def _flow(
    design: ArrayDesign, etas: list[Rows], factor: Array, response: int | None
) -> _Flow:
    copies, v = factor if response is None else 1.0, design.base
    scores, incoming = [], []
    for number, (step, eta) in enumerate(zip(design.steps, etas, strict=True)):
        responded = 1.0 if step.responded is None else step.responded
        responded = responded * factor if number == response else responded
        scores.append(copies * step.rule.score(eta, v, responded))
        incoming.append(copies * v)
        copies = copies * responded
        v = jnp.where(copies == 0, 0.0, step.rule.adjusted(eta, v))
    return _Flow(design.restrict(copies * v), scores, incoming)


def _predictors(design: ArrayDesign) -> list[Rows]:
    return [
        step.x.times(at)
        for step, at in zip(design.steps, design.solutions, strict=True)
    ]


def _by_multiplier(design: ArrayDesign, response: int | None) -> _Flow:
    flow = partial(_flow, design, _predictors(design), response=response)
    return jax.jvp(flow, (jnp.ones(()),), (jnp.ones(()),))[1]


def _by_each_multiplier(design: ArrayDesign) -> dict[int | None, _Flow]:
    responses = dict.fromkeys(source.response for source in design.sources)
    return {response: _by_multiplier(design, response) for response in responses}


def _by_predictor(design: ArrayDesign, number: int) -> _Flow:
    etas = _predictors(design)

    def flow(shift: Array) -> _Flow:
        shifted = [eta + shift if i == number else eta for i, eta in enumerate(etas)]
        return _flow(design, shifted, jnp.ones(()), None)

    return jax.jvp(flow, (jnp.zeros(()),), (jnp.ones(()),))[1]


def _corrections(design: ArrayDesign, totals: Callable[[Any, Rows], Array]) -> Array:
    """Solve the stacked equations' triangular system, last step first.

    `totals(x, c)` is X' diag(c) U, for U the values with axes (row, estimate).
    """
    solved: dict[int, Array] = {}
    for number, step in reversed(list(enumerate(design.steps))):
        change = _by_predictor(design, number)
        right = totals(step.x, change.weight)
        for later, coefficients in solved.items():
            other = design.steps[later]
            link = step.x.cross(change.scores[later], other.x)
            if other.estimated is not None:
                link -= step.x.cross(change.incoming[later], other.x) * other.estimated
            right -= link @ coefficients
        solved[number] = solve_symmetric(step.curvature(change.scores[number]), right)
    return jnp.concatenate([solved[number] for number in sorted(solved)])


def _influence(
    design: ArrayDesign, change: _Flow, values: Rows, correction: Array
) -> Rows:
    z, start = values * change.weight, 0
    for step, score, incoming in zip(
        design.steps, change.scores, change.incoming, strict=True
    ):
        own, start = correction[start : start + len(step.x)], start + len(step.x)
        z -= score * step.x.times(own)
        if step.estimated is not None:
            z += incoming * step.x.times(own * step.estimated)
    return z


def _for_each(design: ArrayDesign, values: Any, function: Callable[..., Any]) -> Any:
    """Map over (index, derivatives) of the estimates; in turn, if they are large."""
    outputs, start = [], 0
    for block in list_blocks(values):

        def evaluate(index: Any, block: Any = block, start: int = start) -> Any:
            return function(start + index, jnp.asarray(block[index], float))

        indices, start = np.arange(len(block)), start + len(block)
        is_small = len(block) * len(design.base) <= _MAX_VECTORISED_VALUES
        if len(block) == 1:
            outputs.append(jax.tree.map(lambda leaf: leaf[None], evaluate(0)))
        elif is_small:
            outputs.append(jax.vmap(evaluate)(indices))
        else:
            outputs.append(lax.map(evaluate, indices))
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *outputs)


def _all_corrections(design: ArrayDesign, values: Any) -> Array:
    def totals(x: Any, change: Rows) -> Array:
        return _for_each(design, values, lambda _, row: x.totals(row * change)).T

    return _corrections(design, totals) if design.steps else jnp.zeros((0, len(values)))


@partial(jit, static_argnames="response")
def influence(
    design: ArrayDesign, values: Values, response: int | None = None
) -> Values:
    """Each estimate's derivative in each row's multiplier."""
    require_float64()
    of_one = partial(_influence, design, _by_multiplier(design, response))
    return jax.vmap(of_one, (0, 1))(values, _all_corrections(design, values))


def _reference_part(design: ArrayDesign, corrections: Array) -> tuple[Array, Array]:
    """Factors A and B, controls first, of a reference survey's covariance A'B."""
    noise = design.steps[0].uncertainty if design.steps else None
    if noise is None:
        return corrections[:0], corrections[:0]
    own = corrections[: len(noise)]
    return own, jnp.tensordot(noise, own, 1)


@jit
def compute_covariances(
    design: ArrayDesign, values: Any, unweighted: Values | None = None
) -> tuple[Array, Array]:
    """What `covariance` gives, and the part of it that a reference survey causes."""
    require_float64()
    corrections = _all_corrections(design, values)
    changes = _by_each_multiplier(design)

    def roots(estimate: Array, row: Rows) -> list[Array]:
        own = 0.0 if unweighted is None else unweighted[estimate]
        z = {
            response: own + _influence(design, change, row, corrections[:, estimate])
            for response, change in changes.items()
        }
        return [source.roots(z[source.response]) for source in design.sources]

    left, right = _reference_part(design, corrections)
    outside = left.T @ right
    total = sum(
        (inner(each, each) for each in _for_each(design, values, roots)), outside
    )
    return total, outside


def covariance(
    design: ArrayDesign, values: Any, unweighted: Values | None = None
) -> Float[Array, "estimates estimates"]:
    """The covariance of estimates whose derivatives in the weights are `values`.

    They are an array with axes (estimate, row), or a record that indexes like one.
    `unweighted` adds derivatives in the rows' multipliers that bypass the weights.
    """
    return compute_covariances(design, values, unweighted)[0]


class ByDomain(NamedTuple):
    """Estimates (variable, domain), with one value a row for each variable."""

    values: Values
    domain: Int[Any, " rows"]
    corrections: Float[Array, "controls variables domains"]


def _domain_corrections(
    design: ArrayDesign, values: Values, domain: Array, domains: int
) -> Array:
    if not design.steps:
        return jnp.zeros((0, len(values), domains))

    def totals(x: Any, change: Rows) -> Array:
        tables = _for_each(
            design, values, lambda _, row: x.totals_by(row * change, domain, domains)
        )
        return tables.transpose(1, 0, 2).reshape(len(x), -1)

    return _corrections(design, totals).reshape(-1, len(values), domains)


def _half_variance(
    design: ArrayDesign, by: ByDomain, contrast: Array, correction: Array
) -> Array:
    """Half the variance of one combination; its gradient is a column of covariances."""
    values = combine_derivatives(by.values, contrast, by.domain)
    total = jnp.vdot(*_reference_part(design, correction)) / 2
    z = {
        response: _influence(design, change, values, correction)
        for response, change in _by_each_multiplier(design).items()
    }
    for source in design.sources:
        total += (source.roots(z[source.response]) ** 2).sum() / 2
    return total


@jit
def compute_domain_covariances(
    design: ArrayDesign, by: ByDomain, contrasts: Array
) -> Array:
    """Compute the covariances of each contrast with every estimate, in one pass."""

    def half_variance(contrast: Array) -> Array:
        return _half_variance(
            design, by, contrast, (by.corrections * contrast).sum((1, 2))
        )

    return jax.vmap(jax.grad(half_variance))(contrasts)


def _domain_variances(
    design: ArrayDesign, by: ByDomain, sources: Sequence[DomainSource]
) -> tuple[Array, Array]:
    """Every variance, and its part before the correction. No rows x domains array."""
    controls, *shape = by.corrections.shape
    own, changes = jnp.zeros(shape), _by_each_multiplier(design)
    for source in sources:
        change = changes[source.split.response].weight
        own += _for_each(
            design,
            by.values,
            lambda _, row, source=source, change=change: source.variances(
                row * change, shape[1]
            ),
        )
    if not controls:
        return own, own
    gradient = jax.grad(partial(_half_variance, design, by), argnums=(0, 1))
    mixed, among = lax.map(partial(gradient, jnp.zeros(shape)), jnp.eye(controls))
    correction = 2 * mixed + jnp.tensordot(among, by.corrections, 1)
    return own + (by.corrections * correction).sum(0), own


class Partition(eqx.Module):
    """Each row's domain among `slots`, and the design's sources split by them."""

    domain: Any = None
    sources: tuple[DomainSource, ...] = ()
    slots: int = eqx.field(static=True, default=1)


class Variation(NamedTuple):
    """Tables with axes (variable, domain), and the corrections for weighting steps."""

    variances: Array
    from_reference: Array
    uncorrected: Array
    corrections: Array


@jit
def variation(design: ArrayDesign, values: Values, partition: Partition) -> Variation:
    corrections = _domain_corrections(design, values, partition.domain, partition.slots)
    by = ByDomain(values, partition.domain, corrections)
    variances, uncorrected = _domain_variances(design, by, partition.sources)
    from_reference = jnp.multiply(*_reference_part(design, corrections)).sum(0)
    return Variation(variances, from_reference, uncorrected, corrections)
