"""A design as arrays, for use under `jit`, `vmap` and `grad`."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxsurvey.core.columns import Columns, Rows
from jaxsurvey.core.errors import SurveyError, check_choice, check_count
from jaxsurvey.core.execution import jit
from jaxsurvey.core.newton import Vector
from jaxsurvey.core.precision import require_float64
from jaxsurvey.designs.steps import METHODS, Calibration, Step
from jaxsurvey.designs.variance_components import Source
from jaxsurvey.tables.pickling import Float64State

TOLERANCE = 1e-9  # of a control, relative to its size


class ArrayDesign(Float64State, eqx.Module):
    """Base weights, sources of variance, and solved weighting steps.

    `ok` is false if a variance cannot be estimated or a control is missed. In a subset,
    `weights` are zero outside `domain_mask`, but every row stays in the design.
    """

    base: Float[Any, " rows"]
    sources: tuple[Source, ...]
    weights: Float[Any, " rows"]
    ok: Bool[Any, ""]
    steps: tuple[Step, ...] = ()
    solutions: tuple[Vector, ...] = ()
    domain_mask: Bool[Any, " rows"] | None = None

    def restrict(self, weights: Rows) -> Rows:
        """Set weights outside the domain to zero."""
        return weights if self.domain_mask is None else weights * self.domain_mask


def single_stage(
    weights: Float[ArrayLike, " rows"],
    *,
    stratum: Int[ArrayLike, " rows"] | None = None,
    strata: int = 1,
    cluster: Int[ArrayLike, " rows"] | None = None,
    clusters: int = 0,
    fraction: ArrayLike = 0.0,
) -> ArrayDesign:
    """A stratified sample of rows, or of clusters numbered across all strata.

    `fraction` is the sampling fraction or inclusion probability, of all rows or of
    each. Rows of weight zero whose stratum is past the last are padding. `ok` is
    false if another row's code is out of range, or a cluster lies in two strata.
    """
    require_float64()
    weights = jnp.asarray(weights, float)
    stratum = jnp.zeros(len(weights), int) if stratum is None else jnp.asarray(stratum)
    fraction = jnp.broadcast_to(jnp.asarray(fraction, float), weights.shape)
    placed = (stratum >= 0) & (stratum < strata)
    if cluster is not None:
        check_count("With `cluster`, the number of `clusters`", clusters)
        cluster, own = jnp.where(placed, jnp.asarray(cluster), clusters), stratum
        stratum = jnp.full(clusters, strata).at[cluster].set(own, mode="drop")
        placed &= (cluster >= 0) & (cluster < clusters) & (stratum[cluster] == own)
        fraction = jnp.zeros(clusters).at[cluster].set(fraction, mode="drop")
    # Units taken with certainty vary neither themselves nor their stratum's centre.
    stratum = jnp.where(fraction < 1, stratum, strata)
    count = jnp.bincount(stratum, length=strata)
    scale = (
        (1 - fraction)
        * (count / jnp.maximum(count - 1, 1))[stratum]
        * (stratum < strata)
    )
    source = Source(cluster, stratum, scale, 1 / jnp.maximum(count, 1.0))
    ok = (count != 1).all() & (placed | (weights == 0)).all()
    return ArrayDesign(weights, (source,), weights, ok)


def independent(weights: Float[ArrayLike, " rows"]) -> ArrayDesign:
    """A Poisson sample, with each row drawn with probability 1 / weight."""
    require_float64()
    weights = jnp.asarray(weights, float)
    scale = 1 - 1 / jnp.maximum(weights, 1)
    source = Source(None, None, scale, None)
    return ArrayDesign(weights, (source,), weights, jnp.isfinite(weights).all())


def apply_step(
    step: Step, solution: Vector, copies: Rows, v: Rows, response: ArrayLike = 1.0
) -> tuple[Rows, Rows]:
    copies = copies if step.responded is None else copies * step.responded * response
    return copies, jnp.where(
        copies == 0, 0.0, step.rule.adjusted(step.x.times(solution), v)
    )


@jit
def _solved(weights: Rows, step: Step) -> tuple[Rows, Vector, Vector, Array]:
    copies = (weights != 0).astype(float)
    responded = 1.0 if step.responded is None else step.responded
    solution, misses = step.solve(copies, weights, responded, jnp.zeros(len(step.x)))
    copies, v = apply_step(step, solution, copies, weights)
    return copies * v, solution, misses, (jnp.abs(misses) <= TOLERANCE).all()


def with_step(design: ArrayDesign, step: Step) -> tuple[ArrayDesign, Vector]:
    """The design after one more step, and the relative miss of each control."""
    if design.domain_mask is not None:
        raise SurveyError("Weight the whole sample first, and take the subset after.")
    weights, solution, misses, ok = _solved(design.weights, step)
    steps, solutions = (*design.steps, step), (*design.solutions, solution)
    return ArrayDesign(
        design.base, design.sources, weights, ok & design.ok, steps, solutions
    ), misses


def calibrated(
    design: ArrayDesign,
    x: Float[ArrayLike, "rows controls"],
    totals: Float[ArrayLike, " controls"],
    *,
    method: str = "linear",
    bounds: tuple[ArrayLike, ArrayLike] = (-jnp.inf, jnp.inf),
    model_variance: Float[ArrayLike, " rows"] | None = None,
) -> ArrayDesign:
    """Calibrate to `totals` of the columns of `x`; see `Design.calibrate`."""
    require_float64()
    check_choice("method", method, METHODS)
    precision = None if model_variance is None else 1 / jnp.asarray(model_variance)
    rule = Calibration(method, *bounds, precision=precision)
    step = Step(rule, Columns(jnp.asarray(x, float).T), jnp.asarray(totals, float))
    return with_step(design, step)[0]


def reweigh_reference(
    design: ArrayDesign, multipliers: Rows, response: int | None = None
) -> tuple[Rows, Bool[Array, ""]]:
    """As `reweigh`, for the rows of the reference survey that the first step uses."""
    first, *later = design.steps
    design = replace(design, steps=(first.redrawn(multipliers, response), *later))
    return reweigh(design, jnp.ones(len(design.base)))


def reweigh(
    design: ArrayDesign, multipliers: Rows, response: int | None = None
) -> tuple[Rows, Bool[Array, ""]]:
    """The weights if each row occurred `multipliers` times, with every step redone.

    With `response`, it is a row's response in that step that is multiplied.
    """
    copies = multipliers if response is None else jnp.ones_like(multipliers)
    v, ok = design.base, jnp.array(True)
    for number, (step, start) in enumerate(
        zip(design.steps, design.solutions, strict=True)
    ):
        factor = multipliers if number == response else 1.0
        responded = 1.0 if step.responded is None else step.responded * factor
        solution, misses = step.solve(copies, v, responded, start)
        copies, v = apply_step(step, solution, copies, v, factor)
        ok &= (jnp.abs(misses) <= TOLERANCE).all()
    return design.restrict(copies * v), ok
