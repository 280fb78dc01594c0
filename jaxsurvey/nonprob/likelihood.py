"""Likelihoods of participation in a nonprobability sample, with pi = F(x'theta)."""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsurvey.core.errors import check_choice
from jaxsurvey.core.families import TAILS, Predictors, Rows
from jaxsurvey.core.newton import Vector
from jaxsurvey.core.precision import require_float64
from jaxsurvey.core.vectorised_log import log1p


class Sample(NamedTuple):
    """The volunteers or the reference survey, as arrays.

    Attributes
    ----------
    x
        The model matrix, with axes (row, column).
    weight
        1 for a volunteer, and the final survey weight for a reference row. Padding
        rows have weight 0 and finite values.
    reference_probability
        Each row's probability of inclusion in the reference, which only ILR uses.
    """

    x: Float[Any, "rows columns"]
    weight: Float[Any, " rows"]
    reference_probability: Float[Any, " rows"] | None = None


class Method(eqx.Module):
    """The constants that select one member of this family of log-likelihoods::

        odds = q ((1 - F) / F + odds_offset)
        loglik = -sum_c log(constant + odds) - sum_r w q log(1 + 1 / odds)

    q is the reference probability where `uses_reference_probability`, and else 1. A
    volunteer's weight is (1 - F) / F + weight_offset. The constants are pytree leaves,
    so all likelihoods share one compiled program. With `is_calibration`, the
    equations sum_c x / F = sum_r w x replace the score.
    """

    odds_offset: Any = 1.0
    constant: Any = 1.0
    weight_offset: Any = 1.0
    uses_reference_probability: Any = False
    is_calibration: bool = eqx.field(static=True, default=False)


LIKELIHOODS = {
    "pseudo": Method(odds_offset=0.0, constant=0.0),
    "stacked": Method(odds_offset=0.0, weight_offset=0.0),
    "stacked_one_step": Method(),
    "ilr": Method(uses_reference_probability=True),
}
METHODS = LIKELIHOODS | {
    "calibrated": Method(is_calibration=True),
    "bayes": LIKELIHOODS["ilr"],
}


def get_method(name: str, link: str) -> Method:
    """Look up a method, and check that it supports `link`."""
    check_choice("method", name, METHODS)
    check_choice("link", link, ("logit",) if name == "stacked" else TAILS)
    return METHODS[name]


def compute_odds_against(link: str, eta: Rows) -> Rows:
    """Compute (1 - F(eta)) / F(eta)."""
    if link == "logit":
        return jnp.exp(-eta)
    log_probability, log_complement = TAILS[link](eta)
    return jnp.exp(log_complement - log_probability)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _calibration_potential(link: str, eta: Rows) -> Rows:
    """Calibration has no likelihood, so only the derivative 1 / F is defined."""
    return jnp.zeros_like(eta)


@_calibration_potential.defjvp
def _(link: str, primals: tuple[Rows], tangents: tuple[Rows]) -> tuple[Rows, Rows]:
    derivative = 1 + compute_odds_against(link, *primals)
    return jnp.zeros_like(*primals), tangents[0] * derivative


@jax.custom_jvp
def _log(values: Rows) -> Rows:
    """A logarithm of positive values that vectorises on a CPU."""
    magnitude = log1p(jnp.maximum(values, 1 / values) - 1)
    return jnp.where(values < 1, -magnitude, magnitude)


_log.defjvps(lambda tangent, _, values: tangent * (1 / values))


@jax.custom_jvp
def _log1p_reciprocal(odds: Rows) -> Rows:
    return log1p(1 / odds)


# Plain autodiff would divide twice as often.
_log1p_reciprocal.defjvps(lambda tangent, _, odds: -tangent * (1 / (odds + odds**2)))


class RowLikelihood(eqx.Module):
    """One row's term of a method's log-likelihood, before the row's weight."""

    method: Method
    link: str = eqx.field(static=True)
    is_volunteer: bool = eqx.field(static=True)
    predictors: int = eqx.field(static=True, default=1)

    def loglik(self, eta: Predictors, y: Rows | None) -> Rows:
        """`y` is q, or None for q = 1."""
        (eta,), method = eta, self.method
        if method.is_calibration:
            return _calibration_potential(self.link, eta) if self.is_volunteer else -eta
        q = 1.0 if y is None else y
        odds = q * (compute_odds_against(self.link, eta) + method.odds_offset)
        if self.is_volunteer:
            return -_log(method.constant + odds)
        return -q * _log1p_reciprocal(odds)


def _compute_loglik(
    name: str, theta: Vector, volunteers: Sample, reference: Sample, link: str
) -> Float[Array, ""]:
    require_float64()
    method, total = get_method(name, link), jnp.zeros(())
    for sample, is_volunteer in ((volunteers, True), (reference, False)):
        q = sample.reference_probability if method.uses_reference_probability else None
        eta = jnp.matmul(sample.x, theta)[None]
        terms = RowLikelihood(method, link, is_volunteer).loglik(eta, q)
        total += jnp.asarray(sample.weight, float) @ terms
    return total


def pseudo_loglik(
    theta: Vector, volunteers: Sample, reference: Sample, link: str = "logit"
) -> Float[Array, ""]:
    """Evaluate the pseudo log-likelihood of Chen, Li and Wu (2020)::

        sum_c log(pi / (1 - pi)) + sum_r w log(1 - pi)

    Parameters
    ----------
    theta
        The coefficients of the participation model.
    volunteers, reference
        The samples c and r.
    link
        "logit", "probit" or "cloglog".

    Returns
    -------
    Float[Array, ""]
        The log-likelihood.
    """
    return _compute_loglik("pseudo", theta, volunteers, reference, link)


def stacked_loglik(
    theta: Vector, volunteers: Sample, reference: Sample
) -> Float[Array, ""]:
    """Evaluate the log-likelihood of Wang, Valliant and Li (2021).

    It is `stacked_one_step_loglik` with pi = exp(x'theta).

    Parameters
    ----------
    theta, volunteers, reference
        As for `pseudo_loglik`.

    Returns
    -------
    Float[Array, ""]
        The log-likelihood.
    """
    return _compute_loglik("stacked", theta, volunteers, reference, "logit")


def stacked_one_step_loglik(
    theta: Vector, volunteers: Sample, reference: Sample, link: str = "logit"
) -> Float[Array, ""]:
    """Evaluate the one-step form of the stacked log-likelihood::

        sum_c log(pi / (1 + pi)) - sum_r w log(1 + pi)

    Parameters
    ----------
    theta, volunteers, reference, link
        As for `pseudo_loglik`.

    Returns
    -------
    Float[Array, ""]
        The log-likelihood.
    """
    return _compute_loglik("stacked_one_step", theta, volunteers, reference, link)


def ilr_loglik(
    theta: Vector, volunteers: Sample, reference: Sample, link: str = "logit"
) -> Float[Array, ""]:
    """Evaluate the log-likelihood of implicit logistic regression::

        sum_c log(pi / (pi + pi_r)) + sum_r w pi_r log(pi_r / (pi + pi_r))

    For w = 1 / pi_r this is the likelihood of Beresovsky (2019). The factor w pi_r
    keeps the score unbiased when the weights are adjusted or pi_r is approximate.

    Parameters
    ----------
    theta, volunteers, reference, link
        As for `pseudo_loglik`. Both samples need `reference_probability`.

    Returns
    -------
    Float[Array, ""]
        The log-likelihood.
    """
    return _compute_loglik("ilr", theta, volunteers, reference, link)
