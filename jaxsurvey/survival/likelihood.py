"""Cox's weighted partial likelihood."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsurvey.survival.risk_sets import RiskSets


def compute_partial_loglik(
    eta: Float[Array, " rows"],
    weights: Float[Array, " rows"],
    risk_sets: RiskSets,
    use_efron: bool,
) -> Float[Array, ""]:
    """Evaluate the weighted log partial likelihood at the linear predictor `eta`.

    With r = w exp(eta), and d tied events numbered j = 0, ..., d - 1::

        sum_events w eta - sum_events mean_ties(w) log(sum_risk r - f sum_ties r)

    where f is j / d for Efron's method and 0 for Breslow's. The count d does not
    depend on the weights. `eta` should be centred, since exp(eta) is not rescaled.

    References
    ----------
    Binder (1992), Biometrika 79, 139-147. Efron (1977), JASA 72, 557-565.
    """
    risk = weights * jnp.exp(eta)
    event_weights = risk_sets.select_events(weights)
    denominator, multiplier = risk_sets.sum_at_risk(risk), event_weights
    if use_efron:
        first_tie, tie_count = risk_sets.first_tie, jnp.maximum(risk_sets.tie_count, 1)

        def average_ties(values: Array) -> Array:
            return risk_sets.sum_ties(values)[first_tie] / tie_count

        tie_rank = jnp.arange(len(first_tie)) - first_tie
        denominator -= tie_rank * average_ties(risk_sets.select_events(risk))
        multiplier = average_ties(event_weights)
    # A replicate can give zero weight to an event, and to its whole risk set.
    log_denominator = jnp.log(jnp.where(multiplier != 0, denominator, 1.0))
    return event_weights @ risk_sets.select_events(eta) - multiplier @ log_denominator
