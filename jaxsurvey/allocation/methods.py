"""Allocations of a fixed total, and the variance that each expects."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxsurvey.allocation.estimators import Strata, model_variance, sampling_variance
from jaxsurvey.allocation.rounding import apportion, exchange
from jaxsurvey.allocation.sufficient_statistics import PerStratum, Sums

RULES = {"rule_size": 0.0, "rule_root": 0.5, "rule_total": 1.0}  # powers of mean size
METHODS = ("bayes", "neyman", "cochran", "draper_guttman", "rao_ghangurde", *RULES)
POSTERIOR_METHODS = ("bayes", "draper_guttman")
METHODS_WITHOUT_SIZE = ("neyman", "draper_guttman", "rao_ghangurde")


class Limits(NamedTuple):
    """Bounds on each stratum's sample, and the cost of a unit there."""

    lower: PerStratum
    upper: PerStratum
    cost: PerStratum


class DesignLoss(NamedTuple):
    """The variance of a stratum's estimated total, with the pilot's plugged in.

    A Dirichlet prior worth `prior` units adds as many to the sample and the frame.
    """

    count: PerStratum
    variance: PerStratum
    prior: Any = 0.0

    def at(self, n: PerStratum) -> PerStratum:
        return sampling_variance(self.count + self.prior, n + self.prior, self.variance)

    @property
    def weight(self) -> PerStratum:
        return (self.count + self.prior) * jnp.sqrt(self.variance)


class PosteriorLoss(NamedTuple):
    """The expected posterior variance of a stratum's total after n more units::

        (n - 1) / (n - 3) [(N - n) noise + (N - n)^2 slope / n]

    It falls and is convex for n >= 4. Being linear in `noise` and `slope`, it is
    averaged over values of b by averaging them.
    """

    count: PerStratum
    noise: PerStratum
    slope: PerStratum

    def at(self, n: PerStratum) -> PerStratum:
        unsampled = self.count - n
        variance = unsampled * (self.noise * n + unsampled * self.slope)
        xp = np if isinstance(n, np.ndarray) else jnp
        return (n - 1) * variance / (xp.maximum(n - 3, 1) * n)

    @property
    def weight(self) -> PerStratum:
        return self.count * jnp.sqrt(self.slope)


type Loss = DesignLoss | PosteriorLoss


def compute_expected_loss(method: str, strata: Strata, pilot: Sums) -> Loss:
    """The variance that the pilot predicts for the estimator that suits `method`."""
    has_pilot = pilot.n > 0  # a take-all stratum needs no pilot
    if method == "bayes":
        v = jnp.where(has_pilot, model_variance(pilot), 0.0)
        slope = v * strata.mean_x**2 / strata.mean_precision
        return PosteriorLoss(strata.count, v * strata.mean_spread, slope)
    squares = jnp.where(has_pilot, pilot.variance_y * (pilot.n - 1), 0.0)
    if method == "draper_guttman":  # the same model, with every size equal
        v = squares / jnp.maximum(pilot.n - 3, 1)
        return PosteriorLoss(strata.count, v, v)
    if method == "rao_ghangurde":  # the pilot's values are the prior's categories
        return DesignLoss(strata.count, squares / (pilot.n + 1), pilot.n)
    variance = pilot.variance_y if method == "neyman" else pilot.variance_about_ratio
    return DesignLoss(strata.count, jnp.where(has_pilot, variance, 0.0))


def get_min_pilot_size(method: str) -> int:
    """The fewest pilot units from which `method` can estimate a stratum's variance."""
    return 4 if method in POSTERIOR_METHODS else 2


def compute_rule_weight(rule: str, strata: Strata) -> PerStratum:
    return strata.count * strata.mean_x ** RULES[rule]


def compute_proportional_sizes(
    weight: PerStratum, n: ArrayLike, limits: Limits
) -> PerStratum:
    """Sizes in proportion to `weight` over the root of the cost."""
    return apportion(weight / jnp.sqrt(limits.cost), n, limits.lower, limits.upper)


def compute_best_sizes(loss: Loss, n: ArrayLike, limits: Limits) -> PerStratum:
    """The Neyman, Cochran or Bayesian allocation of `n` units, according to `loss`.

    The Bayesian one minimises sum(loss / cost), which is how unequal costs enter
    the other two.
    """
    if isinstance(loss, DesignLoss):
        prior = loss.prior + jnp.zeros_like(limits.lower)
        widened = limits._replace(
            lower=limits.lower + prior, upper=limits.upper + prior
        )
        return (
            compute_proportional_sizes(loss.weight, n + prior.sum(0), widened) - prior
        )
    sizes = compute_proportional_sizes(loss.weight, n, limits)

    def compute_gain(sizes: Array) -> Array:
        return (loss.at(sizes - 1) - loss.at(sizes)) / limits.cost

    return exchange(compute_gain, sizes, limits.lower, limits.upper)
