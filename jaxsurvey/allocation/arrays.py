"""Allocation and estimation on arrays, under `jit`, `vmap` and `grad`."""

from functools import partial

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int

from jaxsurvey.allocation import estimators
from jaxsurvey.allocation.estimators import Formula, MeanEstimate, Strata
from jaxsurvey.allocation.methods import (
    METHODS,
    POSTERIOR_METHODS,
    RULES,
    Limits,
    compute_best_sizes,
    compute_expected_loss,
    compute_proportional_sizes,
    compute_rule_weight,
    get_min_pilot_size,
)
from jaxsurvey.allocation.sufficient_statistics import (
    Labels,
    Units,
    compute_sample_sums,
)
from jaxsurvey.core.errors import check_choice
from jaxsurvey.core.execution import jit
from jaxsurvey.core.precision import require_float64


class Sizes(eqx.Module):
    """An allocation. `ok` is false if the pilot is too small or `n` does not fit."""

    sizes: Int[Array, " strata"]
    ok: Bool[Array, ""]


@partial(jit, static_argnames="method")
def sample_sizes(
    strata: Strata,
    x: Units,
    y: Units,
    stratum: Labels,
    n: ArrayLike,
    *,
    method: str = "bayes",
    lower: ArrayLike = 4,
    upper: ArrayLike = jnp.inf,
    cost: ArrayLike = 1.0,
) -> Sizes:
    """Allocate a total of `n` units for one outcome, from a pilot.

    Parameters
    ----------
    strata
        The frame, from `describe_strata`.
    x, y, stratum
        The pilot's sizes, outcomes and strata. A stratum past the last marks padding.
    n
        The total sample size.
    method
        As in `allocate`.
    lower, upper, cost
        The bounds and the cost of a unit: numbers, or a value for each stratum.

    Returns
    -------
    Sizes
        Whole sizes that add up to `n`, or zeros with `ok` false.
    """
    require_float64()
    check_choice("method", method, METHODS)
    lower, upper = jnp.minimum(lower, strata.count), jnp.minimum(upper, strata.count)
    limits = Limits(lower, upper, jnp.asarray(cost, float))
    ok = (lower <= upper) & (limits.cost > 0)
    if method in RULES:
        sizes = compute_proportional_sizes(
            compute_rule_weight(method, strata), n, limits
        )
    else:
        pilot = compute_sample_sums(x, y, strata.b, stratum, len(strata.count))
        sizes = compute_best_sizes(
            compute_expected_loss(method, strata, pilot), n, limits
        )
        pilot_count = jnp.minimum(
            pilot.n, lower if method in POSTERIOR_METHODS else pilot.n
        )
        ok &= (pilot_count >= get_min_pilot_size(method)) | (lower == strata.count)
    ok = (ok & (sizes <= upper)).all() & (sizes.sum() == n) & (lower.sum() <= n)
    return Sizes(jnp.where(ok, sizes, 0).astype(int), ok)


@partial(jit, static_argnums=0)
def _estimate_mean(
    formula: Formula, strata: Strata, x: Array, y: Array, stratum: Array
) -> MeanEstimate:
    require_float64()
    sums = compute_sample_sums(x, y, strata.b, stratum, len(strata.count))
    return estimators.population_mean(strata, *formula(strata, sums))


def horvitz_thompson(
    strata: Strata, x: Units, y: Units, stratum: Labels
) -> MeanEstimate:
    """Estimate the mean by expansion, which makes no use of size::

        total = N ybar,  variance = N (N - n) s_y^2 / n

    Parameters
    ----------
    strata
        The frame, from `describe_strata`.
    x, y, stratum
        The sample's sizes, outcomes and strata. A stratum past the last marks padding.

    Returns
    -------
    MeanEstimate
        The mean and its standard error. Each sampled stratum needs 2 units.
    """
    return _estimate_mean(estimators.estimate_expansion_totals, strata, x, y, stratum)


def separate_ratio(strata: Strata, x: Units, y: Units, stratum: Labels) -> MeanEstimate:
    """Estimate the mean by the ratio estimator in each stratum::

        total = N Xbar r,  variance = N (N - n) s_d^2 / n
        r = ybar / xbar,  d = y - r x

    Parameters
    ----------
    strata
        The frame, from `describe_strata`.
    x, y, stratum
        The sample's sizes, outcomes and strata. A stratum past the last marks padding.

    Returns
    -------
    MeanEstimate
        The mean and its standard error. Each sampled stratum needs 2 units.
    """
    return _estimate_mean(estimators.estimate_ratio_totals, strata, x, y, stratum)


def bayes_prediction(
    strata: Strata, x: Units, y: Units, stratum: Labels
) -> MeanEstimate:
    """Predict the mean under y = a x + e, Var e = v x^b in each stratum.

    With flat priors on a and log v, s the sample and r the rest, the posterior has::

        total = sum_s y + a_hat sum_r x
        variance = RSS / (n - 3) (sum_r x^b + (sum_r x)^2 / sum_s x^(2-b))

    Parameters
    ----------
    strata
        The frame, from `describe_strata`.
    x, y, stratum
        The sample's sizes, outcomes and strata. A stratum past the last marks padding.

    Returns
    -------
    MeanEstimate
        The mean and its standard error. Each sampled stratum needs 4 units.
    """
    return _estimate_mean(estimators.predict_totals, strata, x, y, stratum)
