"""The posterior of b in Var(y | x) = v x^b."""

import numpy as np
from jaxtyping import Array
lazy import numpyro
lazy from numpyro.distributions import Uniform

from jaxsurvey.allocation.likelihood import exponent_loglik
from jaxsurvey.allocation.sufficient_statistics import (
    Labels,
    Units,
    compute_sample_sums,
)
from jaxsurvey.core.errors import DataError
from jaxsurvey.core.execution import create_key, jit
from jaxsurvey.core.mcmc import diagnose, nuts
from jaxsurvey.core.padding import compute_padded_length, pad
from jaxsurvey.tables.estimate import Posterior

PRIOR_RANGE = (-1.0, 3.0)  # one beyond the values from 0 to 2 that surveys report
_compute_sums = jit(compute_sample_sums, static_argnames="strata")


def exponent_model(x: Units, y: Units, stratum: Labels, informative: Array) -> None:
    """Declare the NumPyro model of b, which is uniform on (-1, 3) a priori.

    Parameters
    ----------
    x, y, stratum, informative
        As in `exponent_loglik`.
    """
    b = numpyro.sample("b", Uniform(*PRIOR_RANGE))
    numpyro.factor("pilot", exponent_loglik(b, x, y, stratum, informative))


def sample_exponent(
    x: Units,
    y: Units,
    stratum: Labels,
    stratum_count: int,
    seed: int,
    draws: int = 1000,
) -> Posterior:
    """Sample b by NUTS, from the strata that have residual variation."""
    length = compute_padded_length(len(x))
    x, y, stratum = pad(x, length), pad(y, length), pad(stratum, length, stratum_count)
    sums = _compute_sums(x, y, 1.0, stratum, stratum_count)
    informative = np.asarray(sums.n > 1) & np.asarray(sums.model_rss > 0)
    if not informative.any():
        raise DataError(
            "b cannot be estimated: in no stratum does the outcome vary about a "
            "line through the origin. Give b as a number."
        )
    chains = nuts(
        exponent_model, create_key(seed), x, y, stratum, informative, draws=draws
    )
    return Posterior("b", np.asarray(chains.draws["b"]).ravel(), diagnose(chains, "b"))
