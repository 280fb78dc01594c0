"""Scott and Wild's profile likelihood, maximised over theta and the masses together.

With the notation of `mixture`, and N_s rows in stratum s, the objective is::

    L + sum_i c_i log p_i - sum_s N_s (sum_{i in s} c_i p_i - 1)

Its Hessian in the masses is diagonal plus a matrix whose rank is the number of events.
A Newton step therefore needs one Cholesky factor of that size in each stratum.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Float

from jaxsurvey.core import newton
from jaxsurvey.core.columns import inner, map_rows, sum_rows
from jaxsurvey.core.families import Rows
from jaxsurvey.core.newton import Matrix, Vector
from jaxsurvey.core.vectorised_log import log1p
from jaxsurvey.twophase.cohort import Cohort
from jaxsurvey.twophase.densities import Outcome
from jaxsurvey.twophase.likelihood import normalise_masses
from jaxsurvey.twophase.mixture import evaluate_mixture

_MAX_EVALUATIONS = 200
_TOLERANCE = 1e-14  # of the Newton decrement, for each measured row


class ProfilePoint(NamedTuple):
    """A point, its Newton step, and the profile likelihood's derivatives there."""

    theta: Vector
    log_masses: Rows
    loglik: Array
    theta_step: Vector
    mass_step: Rows  # relative to each mass
    decrement: Array
    information: Matrix
    event_probabilities: Float[Array, "strata events"]
    row_scores: Float[Array, "p rows"]  # d log(f p) / d theta along the profile
    event_scores: Float[Array, "strata events p"]  # d log Q / d theta along it


def _solve_safeguarded(information: Matrix, gradient: Vector) -> Vector:
    """Solve by Cholesky; if that fails, with a ridge from Gershgorin's bound."""
    scale = jnp.sqrt(jnp.abs(newton.get_diagonal(information)))
    scaled = information / scale / scale[:, None]
    bound = (jnp.abs(scaled).sum(1) - 2 * newton.get_diagonal(scaled).clip(0)).max()
    ridges = jnp.array([0.0, 0.1 + bound.clip(0)])[:, None, None] * jnp.eye(len(scale))
    plain, shifted = lax.linalg.cholesky(scaled + ridges)
    factor = jnp.where(jnp.isfinite(plain).all(), plain, shifted)
    return cho_solve((factor, True), gradient / scale) / scale


def evaluate_profile(
    theta: Vector, log_masses: Rows, cohort: Cohort, outcome: Outcome
) -> ProfilePoint:
    frequencies, counts = cohort.frequency_weights, cohort.unmeasured_counts
    masses, sizes = jnp.exp(log_masses), cohort.count_strata()
    mixture = evaluate_mixture(theta, masses, cohort, outcome)
    fitted_counts = masses * cohort.expand_to_rows(sizes)
    residuals = 1 + mixture.expected_counts - fitted_counts  # the gradient in log p
    loglik = mixture.loglik + frequencies @ (log_masses - fitted_counts) + sizes.sum()

    # Eliminate the masses by Woodbury's identity. The last column is the step's.
    responsibilities = mixture.responsibilities
    rows = jnp.concatenate([mixture.count_gradients, residuals[None]])
    weighted_rows = rows * frequencies
    gram = cohort.sum_products(responsibilities, responsibilities * frequencies)
    events = cohort.sum_products(weighted_rows, responsibilities).mT
    events += jnp.pad(mixture.event_gradients, ((0, 0), (0, 0), (0, 1)))
    factor = lax.linalg.cholesky(gram + jnp.eye(counts.shape[1]))
    solved = cho_solve((factor, True), events)
    reduced = jnp.einsum("sea,seb->ab", events, solved) - inner(weighted_rows, rows)
    information = mixture.row_hessian + reduced[:-1, :-1]
    theta_step = _solve_safeguarded(information, mixture.gradient - reduced[:-1, -1])
    changes = rows - map_rows(
        lambda table: cohort.contract_events(table, responsibilities),
        jnp.moveaxis(solved, -1, 0),
    )
    mass_step = jnp.where(frequencies > 0, changes[-1] + theta_step @ changes[:-1], 0.0)
    return ProfilePoint(
        theta,
        log_masses,
        loglik,
        theta_step,
        mass_step,
        theta_step @ mixture.gradient + mass_step @ weighted_rows[-1],
        information,
        mixture.event_probabilities,
        mixture.scores + changes[:-1],
        solved[..., :-1] / jnp.sqrt(jnp.where(counts > 0, counts, 1.0))[..., None],
    )


def compute_conditional_masses(theta: Vector, cohort: Cohort, outcome: Outcome) -> Rows:
    """Give each row a mass that is inverse to its selection probability given x."""
    eta = outcome.compute_predictors(theta, cohort.x)
    classes = outcome.compute_class_probabilities(eta, cohort.class_bounds)
    fractions = cohort.expand_to_rows(cohort.compute_fractions())
    masses = normalise_masses(cohort, 1 / (sum_rows(fractions * classes) + 1e-12))
    return jnp.where(cohort.frequency_weights > 0, masses, 1e-12)


def _apply_step(point: ProfilePoint, length: Any) -> tuple[Vector, Rows]:
    """A mass grows by 1 + step and shrinks by 1 - step, so it stays positive."""
    step = length * point.mass_step
    change = jnp.where(step < 0, -1, 1) * log1p(jnp.where(step < 0, -step, step))
    return point.theta + length * point.theta_step, point.log_masses + change


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def maximise_profile(
    outcome: Outcome, cohort: Cohort, start: Vector
) -> tuple[ProfilePoint, Array]:
    """Return the maximum, and 1.0 if it was reached or else 0.0."""
    tolerance = _TOLERANCE * cohort.frequency_weights.sum()
    log_masses = jnp.log(compute_conditional_masses(start, cohort, outcome))
    evaluate = jax.jit(partial(evaluate_profile, cohort=cohort, outcome=outcome))
    origin = jax.tree.map(jnp.zeros_like, evaluate.eval_shape(start, log_masses))
    infinity = jnp.array(jnp.inf, float)
    origin = origin._replace(
        theta=start, log_masses=log_masses, loglik=-infinity, decrement=infinity
    )

    def is_unfinished(state: tuple[Any, ...]) -> Array:
        point, _, length, count = state
        is_far = point.decrement > tolerance
        return is_far & (length > 1e-12) & (count < _MAX_EVALUATIONS)

    def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
        point, ok, length, count = state
        trial = evaluate(*_apply_step(point, length))
        increase = 0.01 * length * point.decrement - 1e-12 * jnp.abs(point.loglik)
        is_accepted = (count == 0) | (trial.loglik >= point.loglik + increase)
        is_accepted &= jnp.isfinite(trial.loglik + trial.decrement)
        # Towards a maximum at infinity the decrement falls only by a constant factor.
        is_quadratic = trial.decrement < 0.05 * point.decrement
        accepted = trial, is_quadratic & (trial.decrement <= tolerance), 1.0
        rejected = point, ok, length / 3
        state = jax.tree.map(partial(jnp.where, is_accepted), accepted, rejected)
        return *state, count + 1

    state = origin, jnp.array(False), jnp.ones(()), 0
    point, ok, *_ = lax.while_loop(is_unfinished, advance, state)
    return point._replace(theta=point.theta + point.theta_step), 1.0 * ok


@maximise_profile.defjvp
def _(outcome: Outcome, primals: Any, tangents: Any) -> Any:
    """A Newton step from the maximum has the maximum's derivative in the data."""
    maximum, ok = maximise_profile(outcome, *primals)

    def refine(cohort: Cohort) -> tuple[ProfilePoint, Array]:
        point = evaluate_profile(maximum.theta, maximum.log_masses, cohort, outcome)
        return evaluate_profile(*_apply_step(point, 1.0), cohort, outcome), ok

    return jax.jvp(refine, primals[:1], tangents[:1])
