"""Outcome distributions, with the probability of each class of outcomes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from math import log, pi, sqrt
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy import special, stats
from jaxtyping import Array

from jaxsurvey.core import linear
from jaxsurvey.core.columns import Columns, sum_rows
from jaxsurvey.core.density import Density
from jaxsurvey.core.errors import SurveyError, check_choice
from jaxsurvey.core.families import Family, Predictors, Rows
from jaxsurvey.core.newton import Vector, solve_symmetric
from jaxsurvey.twophase.cohort import Cohort

FAMILIES = ("binomial", "multinomial", "ordinal", "gaussian", "poisson")


def _compute_normal_log_density(y: Array, eta: Array, log_sigma: Array) -> Array:
    return -(((y - eta) * jnp.exp(-log_sigma)) ** 2 + log(2 * pi)) / 2 - log_sigma


def _compute_normal_cdf(y: Array, eta: Array, log_sigma: Array) -> Array:
    return special.erfc((eta - y) * jnp.exp(-log_sigma) / sqrt(2)) / 2


def _compute_poisson_log_density(y: Array, eta: Array) -> Array:
    return y * eta - jnp.exp(eta) - special.gammaln(y + 1)


def _compute_poisson_cdf(y: Array, eta: Array) -> Array:
    return stats.poisson.cdf(jnp.floor(y), jnp.exp(eta))


_BUILT_IN = {
    "gaussian": Density(
        _compute_normal_log_density, _compute_normal_cdf, {"log_sigma": 0.0}
    ),
    "poisson": Density(_compute_poisson_log_density, _compute_poisson_cdf),
}


@dataclass(frozen=True)
class Outcome:
    """Categories by a `Family`, or numbers by a `Density`.

    Its predictors `eta` are the linear ones, followed by any extra parameters.
    """

    family: Family
    density: Density | None

    @classmethod
    def from_family(
        cls, family: str | Density, link: str | None = None, levels: int = 2
    ) -> Outcome:
        if isinstance(family, Density):
            if link is not None:
                raise SurveyError(f"A `Density` takes no `link`, but got {link!r}.")
            family.check_functions()
            return cls(Family("own", "own"), family)
        check_choice("family", family, FAMILIES)
        if family == "gaussian":
            check_choice("gaussian link", link or "identity", ["identity"])
        return cls(Family.named(family, link, levels), _BUILT_IN.get(family))

    @property
    def predictors(self) -> int:
        return self.family.predictors

    @property
    def extra(self) -> Mapping[str, float]:
        return {} if self.density is None else self.density.extra

    def compute_predictors(self, theta: Vector, x: Array) -> Predictors:
        """`x` has axes (row, column)."""
        return linear.predictors(self, theta, x.T, None)

    def _evaluate(self, function: Callable[..., Any], eta: Predictors, y: Any) -> Rows:
        return function(y, eta[0], **dict(zip(self.extra, eta[1:], strict=True)))

    def loglik(self, eta: Predictors, y: Rows) -> Rows:
        if self.density is None:
            return self.family.loglik(eta, y)
        return self._evaluate(self.density.log_density, eta, y)

    def compute_class_probabilities(self, eta: Predictors, bounds: Array) -> Array:
        """The result has axes (class, row)."""
        if self.density is None:
            mean = self.family.mean(eta)
            if len(mean) == 1:
                return bounds[:, :1] + jnp.diff(bounds) * mean
            return sum_rows(bounds.T[:, :, None] * mean[:, None])
        cdf = self.density.cdf
        if cdf is None:
            raise SurveyError("This method needs the `cdf` of the Density.")
        below = jax.vmap(lambda cut: self._evaluate(cdf, eta, cut))(bounds)
        # Fused with the concatenation, XLA would evaluate the cdf without vectorising.
        below = jax.lax.optimization_barrier(below)
        edge = jnp.zeros((1, eta.shape[1]))
        return jnp.diff(jnp.concatenate([edge, below, edge + 1]), axis=0)

    def compute_kernel(self, eta: Predictors, cohort: Cohort) -> Array:
        """Compute the likelihood of each event of a row's stratum, as (event, row)."""
        if cohort.event_values is None:
            return self.compute_class_probabilities(eta, cohort.class_bounds)
        values = cohort.expand_to_rows(cohort.event_values)
        return jnp.exp(jax.vmap(partial(self.loglik, eta))(values))

    def compute_start(self, cohort: Cohort) -> Vector:
        weights, x, y = cohort.compute_weights(), Columns(cohort.x.T), cohort.y
        if self.family.name == "gaussian":
            beta = solve_symmetric(x.gram(weights), x.totals(weights * y))
            variance = weights @ (y - x.times(beta)) ** 2 / weights.sum()
            return jnp.append(beta, jnp.log(variance) / 2)
        data = linear.Regression(x.numeric, y)
        beta = linear.compute_starting_values(self.family, data, weights)
        if self.family.link == "logit" and self.family.name == "binomial":
            has_intercept = (cohort.x[:, 0] == 1).all(where=weights != 0)
            intercept = special.logit(weights @ y / weights.sum())
            beta = beta.at[0].set(jnp.where(has_intercept, intercept, 0.0))
        return jnp.append(beta, jnp.array(list(self.extra.values()), float))
