"""Outcome distributions, as log-likelihoods in their linear predictors.

Each takes `eta` with axes (predictor, row), and drops terms that do not involve it.
An ordinal outcome's thresholds follow its one predictor.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy import stats
from jax.scipy.special import gammaln, log_ndtr, ndtr
from jaxtyping import Array, Float

from jaxsurvey.core.errors import check_choice
from jaxsurvey.core.vectorised_log import softplus

Predictors = Float[Array, "predictors rows"]
Rows = Float[Array, " rows"]


def _cloglog(eta: Array) -> Array:
    return -jnp.expm1(-jnp.exp(jnp.clip(eta, -600, 6)))


# The logarithms of F(eta) and of 1 - F(eta).
TAILS: dict[str, Callable[[Array], tuple[Array, Array]]] = {
    "logit": lambda eta: (eta - softplus(eta), -softplus(eta)),
    "probit": lambda eta: (log_ndtr(eta), log_ndtr(-eta)),
    "cloglog": lambda eta: (jnp.log(_cloglog(eta)), -jnp.exp(eta)),
}
_INVERSE_LINKS = {
    "identity": lambda eta: eta,
    "log": jnp.exp,
    "inverse": jnp.reciprocal,
    "logit": jax.nn.sigmoid,
    "probit": ndtr,
    "cloglog": _cloglog,
}
LINKS = {  # the first is the default
    "gaussian": ("identity", "log"),
    "binomial": (*TAILS, "log"),
    "poisson": ("log",),
    "gamma": ("log", "inverse"),
    "multinomial": ("logit",),
    "ordinal": tuple(TAILS),
}


@dataclass(frozen=True)
class Family:
    """A distribution with its link. Categories are coded 0 to `levels - 1`."""

    name: str
    link: str
    levels: int = 2

    @classmethod
    def named(cls, name: str, link: str | None = None, levels: int = 2) -> Family:
        check_choice("family", name, LINKS)
        check_choice(f"{name} link", link or LINKS[name][0], LINKS[name])
        return cls(name, link or LINKS[name][0], levels)

    @property
    def is_categorical(self) -> bool:
        return self.name in ("multinomial", "ordinal")

    @property
    def predictors(self) -> int:
        return self.levels - 1 if self.name == "multinomial" else 1

    @property
    def thresholds(self) -> int:
        return self.levels - 1 if self.name == "ordinal" else 0

    def mean(self, eta: Predictors) -> Predictors:
        """The expected outcome, or else each category's probability."""
        if self.name == "multinomial":
            return jax.nn.softmax(jnp.pad(eta, ((1, 0), (0, 0))), axis=0)
        if self.name == "ordinal":
            below = _INVERSE_LINKS[self.link](eta[1:] - eta[0])
            return jnp.diff(below, axis=0, prepend=0.0, append=1.0)
        return _INVERSE_LINKS[self.link](eta[0])[None]

    def loglik(self, eta: Predictors, y: Rows) -> Rows:
        if self.is_categorical:
            observed = jnp.arange(self.levels)[:, None] == y
            return jnp.log(jnp.where(observed, self.mean(eta), 0.0).sum(0))
        if (self.name, self.link) == ("binomial", "log"):
            # A probability of one or more has no likelihood, so a solver backs off.
            return y * eta[0] + (1 - y) * jnp.log(-jnp.expm1(eta[0]))
        if self.name == "binomial":
            success, failure = TAILS[self.link](eta[0])
            return y * success + (1 - y) * failure
        mean = self.mean(eta)[0]
        if self.name == "gaussian":
            return -((y - mean) ** 2) / 2
        if self.name == "poisson":
            return y * eta[0] - mean
        return -y / mean - jnp.log(mean)

    def variance(self, mean: Rows) -> Rows:
        """The variance of a numeric outcome, up to its dispersion."""
        return mean ** {"gaussian": 0, "poisson": 1, "gamma": 2}[self.name]

    def cdf(self, mean: Rows, dispersion: Array, at: Array) -> Array:
        if self.name == "gaussian":
            return stats.norm.cdf(at, mean, jnp.sqrt(dispersion))
        if self.name == "poisson":
            return stats.poisson.cdf(at, mean)
        return stats.gamma.cdf(at, 1 / dispersion, scale=mean * dispersion)

    def log_density(self, eta: Predictors, dispersion: Any, y: Rows) -> Rows:
        """`loglik` with its constants."""
        mean = self.mean(eta)[0]
        if self.name == "gaussian":
            return stats.norm.logpdf(y, mean, jnp.sqrt(dispersion))
        if self.name == "gamma":
            return stats.gamma.logpdf(y, 1 / dispersion, scale=mean * dispersion)
        return self.loglik(eta, y) + self.log_constant(y)

    def log_constant(self, y: Rows) -> Rows:
        """What `loglik` drops, for a family without a dispersion."""
        return -gammaln(y + 1) if self.name == "poisson" else jnp.zeros_like(y)
