"""The pseudo-posterior of a user's likelihood, with the design-based covariance."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
lazy import numpyro

from jaxsurvey.core import mcmc
from jaxsurvey.core.errors import DataError, SurveyError, check_seed
from jaxsurvey.core.execution import create_key, jit
from jaxsurvey.core.padding import pad
from jaxsurvey.core.precision import float64
from jaxsurvey.descriptive.likelihood import Columns, _Problem, encode_columns, maximize
from jaxsurvey.designs.design import Design
from jaxsurvey.designs.selection import Selection
from jaxsurvey.tables.covariance import LazyCovariance
from jaxsurvey.tables.estimate import Estimate, compute_t_quantile

MAX_PARAMETERS = 300
_compute_derivatives = jit(_Problem.derivatives, static_argnums=0)
_evaluate_prior = jit(_Problem.of_row, static_argnums=0)


@dataclass(frozen=True)
class _AdjustedPosterior:
    """A NumPyro model in coordinates u, in which the likelihood has unit curvature.

    The parameters are `mode + u @ parameter_factor`. The likelihood is evaluated at
    `mode + u @ likelihood_factor`, which stretches it to the design-based covariance.
    """

    likelihood: _Problem
    prior: _Problem | None

    def __call__(
        self,
        mode: Any,
        likelihood_factor: Any,
        parameter_factor: Any,
        data: Any,
        weights: Any,
    ) -> None:
        u = mcmc.flat("u", len(mode))
        theta = mode + u @ likelihood_factor
        numpyro.factor("likelihood", self.likelihood.total(theta, data, weights)[0])
        if self.prior is not None:
            numpyro.factor(
                "prior", self.prior.of_row(mode + u @ parameter_factor, [])[0]
            )


def compute_adjustment(information: Any, covariance: Any) -> tuple[float, Any, Any]:
    """Return the weights' scale, and the two factors of `_AdjustedPosterior`.

    The scale makes the design effects average one. The second factor is the square root
    of `covariance` that is nearest to the first, in the metric of `information`.
    """
    root = np.linalg.cholesky(information)
    effects, vectors = np.linalg.eigh(root.T @ covariance @ root)
    if not effects[0] > 1e-10 * effects[-1]:
        raise DataError(
            "The design-based covariance of the parameters is singular, so there is no "
            "posterior. Use fewer parameters than the design has degrees of freedom."
        )
    inverse = np.linalg.inv(root)
    scale = 1 / effects.mean()
    return (
        scale,
        inverse / np.sqrt(scale),
        (vectors * np.sqrt(effects)) @ vectors.T @ inverse,
    )


class PosteriorSample(Estimate):
    """Posterior means and standard deviations.

    An interval leaves out equal tails of the draws. It is then widened about their
    median by the ratio of t on `df` to the normal quantile, because the design-based
    covariance is itself an estimate.

    Attributes
    ----------
    draws
        A frame with a row for each draw, and a column for each parameter.
    diagnostics
        The worst split R-hat and effective sample size, and the number of divergences.
    """

    draws: pd.DataFrame
    diagnostics: mcmc.Diagnostics

    def _limits(self, level: float) -> tuple[Any, Any]:
        levels = [(1 - level) / 2, 0.5, (1 + level) / 2]
        lower, median, upper = np.quantile(self.draws, levels, 0)
        factor = compute_t_quantile(level, self._df) / compute_t_quantile(level, np.inf)
        return median + factor * (lower - median), median + factor * (upper - median)


def _trace_prior(log_prior: Callable[..., Any], parameters: Any, mode: Any) -> _Problem:
    try:
        prior = _Problem.traced(log_prior, parameters, "newton", mode)
    except SurveyError as error:
        raise SurveyError(
            "`log_prior` must take the parameters alone, and use jax.numpy. It raised: "
            f"{error.__cause__}"
        ) from error.__cause__
    values = _evaluate_prior(prior, mode, [])
    if len(values) != 1 or not np.isfinite(values[0]):
        raise SurveyError(
            "`log_prior` must give one finite number at the maximum of the likelihood, "
            f"not {values}. Sum its terms, and transform bounded parameters."
        )
    return prior


@float64
def sample_posterior(
    loglik: Callable[..., Any],
    start: Any,
    design: Design,
    *,
    columns: Columns,
    log_prior: Callable[..., Any] | None = None,
    draws: int = 1000,
    seed: int = 1,
    missing: str = "error",
) -> PosteriorSample:
    """Sample the pseudo-posterior of a likelihood by NUTS, allowing for the design.

    The weighted log-likelihood is stretched linearly about its maximum, so that its
    curvature is the inverse of the design-based covariance from `maximize`. The prior
    is applied afterwards, so it is weighed against the design's true information.

    Parameters
    ----------
    loglik, start, design, columns, missing
        As for `maximize`. The likelihood must have a finite maximum.
    log_prior
        A function of the parameters, in `jax.numpy`. By default the prior is flat.
    draws
        The draws kept from each of 4 chains, after a warm-up half as long.
    seed
        The seed of the sampler.

    Returns
    -------
    PosteriorSample
        Posterior means with intervals, `draws` and `diagnostics`.

    Raises
    ------
    ConvergenceError
        If the likelihood has no finite maximum, or the chains fail their diagnostics.
    DataError
        If the design-based covariance is singular.

    References
    ----------
    Ribatet, Cooley and Davison (2012), Statistica Sinica 22, 813-845.
    Williams and Savitsky (2021), International Statistical Review 89, 72-107.
    """
    draws, seed = mcmc.check_draws(draws), check_seed(seed)
    fit = maximize(loglik, start, design, columns=columns, missing=missing)
    mode, labels = fit.estimate.to_numpy(), fit.estimate.index
    if len(mode) > MAX_PARAMETERS:
        raise SurveyError(
            f"`start` has {len(mode):,} parameters; the limit is {MAX_PARAMETERS}."
        )
    selection = Selection(design, missing)
    data, weighting = encode_columns(selection, columns), selection.design.weighting
    weights = pad(weighting.weights * selection.inside, weighting.rows, 0)
    first_row = (values[..., 0] for values in data)
    likelihood = _Problem.traced(loglik, fit.parameters, "newton", mode, *first_row)
    prior = None if log_prior is None else _trace_prior(log_prior, fit.parameters, mode)

    information = _compute_derivatives(likelihood, mode, data, weights)[2]
    scale, *factors = compute_adjustment(information, np.nan_to_num(fit.cov.to_numpy()))
    model = _AdjustedPosterior(likelihood, prior)
    chains = mcmc.nuts(
        model, create_key(seed), mode, *factors, data, scale * weights, draws=draws
    )
    diagnostics = mcmc.diagnose(chains, fit.title)
    values = mode + np.asarray(chains.draws["u"]).reshape(-1, len(mode)) @ factors[1]

    covariance, df = np.atleast_2d(np.cov(values.T)), fit.df.to_numpy()
    if prior is not None:  # only the data's share of the precision is estimated
        df = df / np.minimum(np.diag(covariance) / fit.se.to_numpy() ** 2, 1) ** 2
    result = PosteriorSample(
        pd.Series(values.mean(0), labels),
        LazyCovariance.from_covariance(covariance, df=df),
        title=f"Posterior of {fit.title}",
        notes=fit.notes,
    )
    result.draws, result.diagnostics = pd.DataFrame(values, columns=labels), diagnostics
    return result
