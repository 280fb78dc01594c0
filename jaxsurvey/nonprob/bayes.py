"""Bayesian ILR: the posterior of the participation coefficients."""

from functools import partial
from typing import Any, NamedTuple

from jaxtyping import Array, PRNGKeyArray
lazy import numpyro

from jaxsurvey.core import mcmc
from jaxsurvey.core.execution import jit
from jaxsurvey.nonprob.participation import Problem, RowWeights, Solution


class _Posterior(NamedTuple):
    """The data, and the map theta = mode + u @ whitening from standard coordinates."""

    problem: Problem
    weights: RowWeights
    mode: Array
    whitening: Array

    def compute_theta(self, u: Array) -> Array:
        return self.mode + u @ self.whitening


def _define_model(posterior: _Posterior) -> None:
    problem, theta = posterior.problem, posterior.mode
    theta = posterior.compute_theta(mcmc.flat("u", len(theta)))
    assert problem.prior is not None
    numpyro.factor("prior", -problem.prior.compute_loss(theta))
    numpyro.factor("likelihood", problem.compute_loglik(theta, posterior.weights))


@partial(jit, static_argnames=("sampler", "chains", "warmup", "draws"))
def sample_posterior(
    key: PRNGKeyArray,
    problem: Problem,
    weights: RowWeights,
    mode: Solution,
    sampler: str = "nuts",
    **sampler_options: Any,
) -> tuple[Solution, Array, Any]:
    """Return the solution at the posterior mean, draws of theta and the sampler output.

    A modelled pi_r stays at its fitted value, since the weighted likelihood is
    consistent for every pi_r and holds no information on it.
    """
    problem = problem.with_rates(mode.gamma)
    whitening = mcmc.compute_whitening_factor(mode.hessian)
    posterior = _Posterior(problem, weights, mode.theta, whitening)
    if sampler == "nuts":
        output = mcmc.nuts(_define_model, key, posterior, **sampler_options)
    else:
        output = mcmc.variational(_define_model, key, posterior)
    draws = posterior.compute_theta(output.draws["u"].reshape(-1, len(mode.theta)))
    solution = mode._replace(
        theta=draws.mean(0),
        loglik=problem.compute_loglik(draws.mean(0), weights),
        ok=mode.ok & output.is_sound(),
    )
    return solution, draws, output
