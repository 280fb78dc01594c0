"""Survival estimators as pure functions of the weights."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ops import segment_sum
from jaxtyping import Float

from jaxsurvey.core import newton
from jaxsurvey.core.execution import jit
from jaxsurvey.survival.likelihood import compute_partial_loglik
from jaxsurvey.survival.risk_sets import RiskSets


class CoxData(NamedTuple):
    """A model matrix that is centred within strata, and the risk sets of its rows."""

    x: Float[Any, "columns rows"]
    risk_sets: RiskSets


class CoxArrayFit(NamedTuple):
    """`ok` is false if the partial likelihood has no unique finite maximum."""

    theta: Any
    ok: Any
    loglik: Any
    information: Any


def maximize_partial_likelihood(
    weights: Any, data: CoxData, start: Any, use_efron: bool
) -> CoxArrayFit:
    """Fit Cox's model by Newton's method, with derivatives from autodiff."""

    def compute_derivatives(inputs: Any, theta: Any) -> tuple[Any, ...]:
        weights, (x, risk_sets) = inputs
        value, gradient, hessian = newton.autodiff(
            lambda theta: (
                -compute_partial_loglik(theta @ x, weights, risk_sets, use_efron)
            ),
            theta,
        )
        return value, gradient, hessian, (-value, hessian)

    size = jnp.abs(data.risk_sets.select_events(weights)).sum()
    solution, (loglik, information) = newton.minimize_with_aux(
        compute_derivatives, (weights, data), start, size, convex=True
    )
    ok = solution.ok & newton.is_regular(information)
    return CoxArrayFit(solution.theta, ok, loglik, information)


@partial(jit, static_argnames="use_efron")
def linearise_cox(
    weights: Any, data: CoxData, use_efron: bool
) -> tuple[CoxArrayFit, Any]:
    """Fit Cox's model, and differentiate its coefficients in the weights."""
    fit = maximize_partial_likelihood(weights, data, jnp.zeros(len(data.x)), use_efron)

    def differentiate_weights(theta: Any) -> Any:
        return jax.grad(compute_partial_loglik, 1)(
            theta @ data.x, weights, data.risk_sets, use_efron
        )

    # By the implicit function theorem, these are the score's derivatives in the
    # weights times the inverse information.
    inverse = newton.solve_symmetric(fit.information, jnp.eye(len(data.x)))
    derivatives = lax.map(jax.linearize(differentiate_weights, fit.theta)[1], inverse)
    return fit, jnp.where(weights != 0, derivatives, 0.0)


@dataclass(frozen=True)
class CoxRefit:
    """The coefficients under other weights, starting from those of the sample."""

    use_efron: bool

    def __call__(self, weights: Any, inputs: tuple[CoxData, Any]) -> tuple[Any, Any]:
        return maximize_partial_likelihood(weights, *inputs, self.use_efron)[:2]


@dataclass(frozen=True)
class LogRankScores:
    """Each group's observed less expected weight of events: Cox's score at zero."""

    group_count: int

    def __call__(self, weights: Any, inputs: tuple[RiskSets, Any]) -> tuple[Any, bool]:
        risk_sets, group = inputs
        eta = jnp.zeros_like(weights)
        residuals = jax.grad(compute_partial_loglik)(eta, weights, risk_sets, False)
        return segment_sum(residuals, group, self.group_count), True


@partial(jit, static_argnames="is_product_limit")
def compute_survival(
    weights: Any, risk_sets: RiskSets, start: Any, stop: Any, is_product_limit: bool
) -> Any:
    """Compute the probability of surviving the sorted events `start <= k < stop`.

    It is the product of 1 - h, or else exp(-sum h), over the hazards h: the weight of
    the events at each distinct time over the weight at risk.
    """

    def sum_events(values: Any) -> Any:
        return risk_sets.sum_ties(risk_sets.select_events(values))

    def sum_ranges(values: Any) -> Any:
        totals = jnp.pad(lax.cumsum(values), (1, 0))
        return totals[stop] - totals[start]

    events = sum_events(weights)
    hazard = events / jnp.where(events != 0, risk_sets.sum_at_risk(weights), 1.0)
    if not is_product_limit:
        return jnp.exp(-sum_ranges(hazard))
    # Rounding can leave a hazard just below 1, so a row count decides who is left.
    has_weight = (weights != 0).astype(float)
    is_exhausted = (events != 0) & (
        sum_events(has_weight) == risk_sets.sum_at_risk(has_weight)
    )
    is_exhausted |= hazard >= 1
    survival = jnp.exp(sum_ranges(jnp.log1p(-jnp.where(is_exhausted, 0.0, hazard))))
    return jnp.where(sum_ranges(is_exhausted.astype(float)) > 0, 0.0, survival)


@dataclass(frozen=True)
class SurvivalAtTimes:
    """Survival by (time, domain); NaN past a domain's follow-up, unless it is 0."""

    is_product_limit: bool

    def __call__(self, weights: Any, inputs: tuple[Any, ...]) -> tuple[Any, bool]:
        *ranges, is_observed = inputs
        survival = compute_survival(
            weights, *ranges, is_product_limit=self.is_product_limit
        )
        return jnp.where(is_observed | (survival == 0), survival, jnp.nan), True
