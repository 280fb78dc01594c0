"""Derivatives of the full likelihood, with masses on the measured covariates::

    L = sum_i c_i log f(y_i | x_i) + sum_e r_e log Q_e,   Q_e = sum_i c_i p_i K_e(x_i)

Row i has frequency c and mass p. Event e has r unmeasured rows and likelihood K.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsurvey.core import linear
from jaxsurvey.core.columns import map_rows
from jaxsurvey.core.families import Predictors, Rows
from jaxsurvey.core.newton import Matrix, Vector
from jaxsurvey.twophase.cohort import Cohort
from jaxsurvey.twophase.densities import Outcome


class Mixture(NamedTuple):
    """L and its derivatives in theta, at fixed masses.

    The Hessian of -L is `row_hessian` plus the cross product of `event_gradients`.
    """

    loglik: Array
    gradient: Vector
    row_hessian: Matrix
    event_gradients: Float[Array, "strata events p"]  # sqrt(r) d log Q / d theta
    event_probabilities: Float[Array, "strata events"]  # Q
    responsibilities: Float[Array, "events rows"]  # sqrt(r) p K / Q
    expected_counts: Rows  # p sum_e r K / Q: the unmeasured rows attributed to a row
    count_gradients: Float[Array, "p rows"]  # their gradient, with Q held fixed
    scores: Float[Array, "p rows"]  # of log f


def _apply_chain_rule(outcome: Outcome, by_predictor: Array, x: Array) -> Array:
    """Turn derivatives in the predictors, on the first axis, into those in theta."""
    slopes, extras = jnp.split(by_predictor, [outcome.predictors])
    return jnp.concatenate([(slopes[:, None] * x).reshape(-1, x.shape[1]), extras])


def sum_log_probabilities(cohort: Cohort, event_probabilities: Array) -> Array:
    """Compute sum_e r_e log Q_e."""
    counts = cohort.unmeasured_counts
    return (counts * jnp.log(jnp.where(counts > 0, event_probabilities, 1.0))).sum()


def evaluate_mixture(
    theta: Vector, masses: Rows, cohort: Cohort, outcome: Outcome
) -> Mixture:
    x, frequencies = cohort.x.T, cohort.frequency_weights
    eta, counts = outcome.compute_predictors(theta, cohort.x), cohort.unmeasured_counts
    basis = np.eye(len(eta))

    def differentiate_kernel(unit: Any, eta: Predictors) -> Array:
        tangent = jnp.broadcast_to(unit[:, None], eta.shape)
        return jax.jvp(
            lambda eta: outcome.compute_kernel(eta, cohort), (eta,), (tangent,)
        )[1]

    kernel = outcome.compute_kernel(eta, cohort)
    probabilities = cohort.sum_by_stratum(kernel, frequencies * masses)
    is_observed = counts > 0
    root_counts = is_observed * jnp.sqrt(jnp.where(is_observed, counts, 1.0))
    scale = root_counts / jnp.where(is_observed, probabilities, 1.0)

    def sum_over_events(by_event: Array) -> Rows:
        return masses * cohort.contract_events(root_counts * scale, by_event)

    def differentiate_counts(unit: Any, eta: Predictors) -> Rows:
        return sum_over_events(differentiate_kernel(unit, eta))

    kernel_gradients = [differentiate_kernel(unit, eta) for unit in basis]
    count_gradients = jnp.stack([sum_over_events(each) for each in kernel_gradients])
    columns = [x] * outcome.predictors
    columns += [jnp.ones_like(eta[:1])] * (len(eta) - outcome.predictors)
    event_gradients = scale[..., None] * jnp.concatenate(
        [
            cohort.sum_products(column * (frequencies * masses), gradient).mT
            for gradient, column in zip(kernel_gradients, columns, strict=True)
        ],
        -1,
    )

    def differentiate_twice(first: Array, second: Array) -> Rows:
        tangent = jnp.broadcast_to(second[:, None], eta.shape)
        return jax.jvp(
            lambda eta: differentiate_counts(first, eta), (eta,), (tangent,)
        )[1]

    first, second = np.triu_indices(len(eta))
    pair_index = np.zeros(basis.shape, int)
    pair_index[first, second] = pair_index[second, first] = range(len(first))
    curvature = map_rows(
        lambda pair: differentiate_twice(*pair),
        jnp.asarray(basis[np.c_[first, second]]),
    )[pair_index]
    log_density, score, own_curvature = (
        jnp.where(cohort.complete_weights > 0, cohort.has_outcome * each, 0.0)
        for each in linear.compute_row_derivatives(outcome, eta, cohort.y)
    )
    curvature = -frequencies * (curvature + own_curvature)
    half = jax.vmap(lambda row: _apply_chain_rule(outcome, row, x), 0, 1)(curvature)
    scores = _apply_chain_rule(outcome, score, x)
    count_gradients = _apply_chain_rule(outcome, count_gradients, x)
    return Mixture(
        frequencies @ log_density + sum_log_probabilities(cohort, probabilities),
        (scores + count_gradients) @ frequencies,
        map_rows(lambda row: linear.total(outcome, x, row), half),
        event_gradients,
        probabilities,
        cohort.expand_to_rows(scale) * kernel * masses,
        sum_over_events(kernel),
        count_gradients,
        scores,
    )
