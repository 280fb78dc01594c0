"""The posterior of the outcome's model, which does not depend on the size model.

Every family gives draws of `coefficients` (effect, predictor), the effects' deviations
`tau`, the sampled clusters' `effects` and, unless it is binomial, `sigma`.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array
lazy import numpyro
lazy from numpyro import distributions as dist

from jaxsurvey.core import mcmc
from jaxsurvey.core.mixed import batched_linalg as linalg
from jaxsurvey.multilevel.pps.independence_sampler import (
    build_chains,
    sample_by_independence,
)
from jaxsurvey.multilevel.pps.likelihood import (
    Clusters,
    compute_cluster_loglik,
    integrate_gaussian,
)
from jaxsurvey.multilevel.pps.sizes import compute_log_gamma_prior
from jaxsurvey.multilevel.pps.streams import Stream, map_draws


def sample_outcome_model(
    family: str, stream: Stream, data: Clusters, chains: int, draws: int
) -> mcmc.Chains:
    if family == "gaussian":
        return _sample_gaussian(stream, data, chains, draws)
    return mcmc.nuts(
        partial(_declare_model, family),
        stream.to_key(),
        data,
        chains=chains,
        draws=draws,
    )


def compute_log_half_normal_prior(log_value: Array) -> Array:
    """The log-density of the log of a standard half-normal, up to a constant."""
    return log_value - jnp.exp(2 * log_value) / 2


def _sample_gaussian(
    stream: Stream, data: Clusters, chains: int, draws: int
) -> mcmc.Chains:
    """Sample the deviations alone, and then the rest from its normal conditional."""
    sampler_stream, conditional_stream = stream.split()
    shape = data.prior_scales.shape

    def compute_log_posterior(theta: Array) -> Array:
        conditional = integrate_gaussian(data, jnp.exp(theta[1:]), jnp.exp(theta[0]))
        log_prior = compute_log_half_normal_prior(theta[1:]).sum()
        return conditional.loglik + log_prior + compute_log_gamma_prior(theta[0])

    def draw_conditional(stream: Stream, theta: Array) -> dict[str, Array]:
        tau, sigma = jnp.exp(theta[1:]), jnp.exp(theta[0])
        conditional = integrate_gaussian(data, tau, sigma)
        noise = stream.draw_normal(shape[0], shape[1] + data.zy.shape[1])
        right_side = conditional.projection + noise[:, : shape[1]].ravel()
        coefficients = solve_triangular(
            conditional.factor, right_side, 1, lower=True
        ).reshape(shape)
        prior_mean = coefficients @ data.predictors
        right_side = conditional.cluster_projection + noise[:, shape[1] :]
        right_side -= (conditional.loadings * prior_mean).sum(1)
        effects = prior_mean + tau[:, None] * linalg.solve_upper(
            conditional.cluster_factor, right_side
        )
        return {
            "coefficients": coefficients,
            "tau": tau,
            "sigma": sigma,
            "effects": effects,
        }

    start = jnp.full(1 + shape[0], -1.0)
    theta = sample_by_independence(
        compute_log_posterior, start, sampler_stream, chains, draws
    )
    return build_chains(map_draws(draw_conditional, conditional_stream, theta))


def _declare_model(family: str, data: Clusters) -> None:
    """The NumPyro model of a binomial or gamma outcome.

    Each effect is standardised by its approximate posterior, which avoids a funnel.
    """
    priors: dict[str, Any] = {
        "coefficients": dist.Normal(0, data.prior_scales),
        "tau": dist.HalfNormal(jnp.ones(1)),
    }
    priors |= {"sigma": dist.Gamma(2.0, 2.0)} if family == "gamma" else {}
    draw = {name: jnp.asarray(numpyro.sample(name, p)) for name, p in priors.items()}
    row_counts, totals, tau = data.row_counts, data.zy[0], draw["tau"][0]
    if family == "binomial":
        share = (totals + 0.5) / (row_counts + 1)
        direct, precision = (
            jnp.log(share / (1 - share)),
            row_counts * share * (1 - share),
        )
    else:
        direct, precision = (
            jnp.log(totals / row_counts),
            row_counts / draw["sigma"] ** 2,
        )
    prior_mean, variance = (
        draw["coefficients"][0] @ data.predictors,
        1 / (precision + tau**-2),
    )
    effects = prior_mean + variance * precision * (direct - prior_mean)
    effects += jnp.sqrt(variance) * mcmc.flat("z", len(row_counts))
    numpyro.deterministic("effects", effects[None])
    log_prior = (
        jax.scipy.stats.norm.logpdf(effects, prior_mean, tau) + jnp.log(variance) / 2
    )
    loglik = compute_cluster_loglik(family, data, effects, draw.get("sigma"))
    numpyro.factor("outcomes", (log_prior + loglik).sum())
