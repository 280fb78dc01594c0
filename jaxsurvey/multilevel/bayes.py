"""The pseudo-posterior of a mixed model, with its effects integrated out."""

from dataclasses import replace
from statistics import NormalDist
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
lazy import numpyro

from jaxsurvey.core import mcmc
from jaxsurvey.core.mixed.model import NaturalParameters, Terms, get_identity_entries
from jaxsurvey.core.newton import Solution, Vector
from jaxsurvey.core.student import compute_t_quantile
from jaxsurvey.designs.arrays import ArrayDesign
from jaxsurvey.multilevel.inference import (
    MultilevelArrayFit,
    ParameterFit,
    compute_design_covariance,
    linearize_likelihood,
)
from jaxsurvey.multilevel.likelihood import maximize_model

_PRIOR_SCALE = 2.5


class ModelWithPrior(eqx.Module):
    """A model with the diagonal of its lower triangle L on the log scale.

    L's entries have Cauchy(0, 2.5) priors, and the other parameters flat ones.
    """

    model: Any
    column_count: int = eqx.field(static=True)

    @property
    def weights(self) -> Array:
        return self.model.weights

    def get_factor_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """Get the indices of L's entries, and of its diagonal."""
        identity = get_identity_entries(len(self.model.basis))
        indices = self.column_count + np.arange(len(identity))
        return indices, indices[identity == 1]

    def _exponentiate_diagonal(self, theta: Vector) -> Vector:
        diagonal = self.get_factor_indices()[1]
        return theta.at[diagonal].set(jnp.exp(theta[diagonal]))

    def transform_parameters(self, theta: Vector) -> NaturalParameters:
        return self.model.transform_parameters(self._exponentiate_diagonal(theta))

    def terms(self, theta: Vector) -> Terms:
        model_theta = self._exponentiate_diagonal(theta)
        entries, diagonal = self.get_factor_indices()
        log_prior = -jnp.log1p((model_theta[entries] / _PRIOR_SCALE) ** 2).sum()
        terms = self.model.terms(model_theta)
        return terms._replace(shared=terms.shared + log_prior + theta[diagonal].sum())


def numpyro_model(model: ModelWithPrior, mode: Vector, whitener: Array) -> None:
    """Sample about the mode, in units of the curvature there."""
    terms = model.terms(mode + mcmc.flat("u", len(mode)) @ whitener)
    numpyro.factor("pseudo_posterior", model.weights @ terms.each + terms.shared)


def sample_pseudo_posterior(
    key: PRNGKeyArray,
    model: ModelWithPrior,
    start: Vector,
    design: ArrayDesign,
    **sampler_options: int,
) -> tuple[ParameterFit, dict[str, Any]]:
    """Draw by NUTS, and rescale the draws to the sandwich covariance.

    The cluster weights must average one.
    """
    start = start.at[model.get_factor_indices()[0]].set(0.0)
    mode, evaluation = maximize_model(model, start, slice(0))
    whitener = mcmc.compute_whitening_factor(evaluation.hessian)
    chains = mcmc.nuts(
        numpyro_model, key, model, mode.theta, whitener, **sampler_options
    )
    draws = mode.theta + chains.draws["u"].reshape(-1, len(whitener)) @ whitener
    mean = draws.mean(0)
    fit = linearize_likelihood(model, mode, evaluation)
    cov = compute_design_covariance(design, fit.influence)
    # Near zero the data say little about a variance's logarithm, and the prior's
    # curvature makes its sandwich vanish. It keeps at least its posterior variance.
    shortfall = jnp.maximum(draws.var(0) - jnp.diag(cov), 0)
    cov += jnp.diag(shortfall.at[: model.column_count].set(0.0))
    draws = mean + mcmc.rescaled(draws - mean, cov)
    values = jax.vmap(lambda theta: model.transform_parameters(theta).flatten())(draws)
    fit = fit._replace(
        solution=Solution(mean, mode.ok & chains.is_sound()),
        terms=model.terms(mean),
        loglik=jnp.nan,
        sandwich=cov,
    )
    return fit, {"draws": values, "chains": chains}


def calibrate_draws(
    fit: MultilevelArrayFit, coefficient_map: Any
) -> MultilevelArrayFit:
    """Map the coefficients' draws to the reported ones, and allow for few clusters.

    Draws are widened to the t interval wherever that is over 5% wider than the normal.
    """
    count, draws = fit.column_count, fit.details["draws"]
    coefficients = draws[:, :count]
    if coefficient_map is not None:
        coefficients = coefficients @ coefficient_map.T
    factors = compute_t_quantile(0.95, fit.df[:count]) / NormalDist().inv_cdf(0.975)
    deviations = (coefficients - fit.estimate) * jnp.where(factors > 1.05, factors, 1.0)
    draws = draws.at[:, :count].set(fit.estimate + deviations)
    return replace(fit, details=fit.details | {"draws": draws})
