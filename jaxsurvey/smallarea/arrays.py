"""Small area estimators on arrays, for `jit` and `vmap`.

Each takes an `AreaModel` or a `UnitModel`, and needs JAX's 64-bit mode.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxsurvey.core.confidence_intervals import compute_log_limits, compute_logit_limits
from jaxsurvey.core.execution import jit
from jaxsurvey.core.mixed.quadrature import compute_normal_nodes
from jaxsurvey.core.precision import require_float64
from jaxsurvey.core.status import Status
from jaxsurvey.core.student import compute_t_quantile
from jaxsurvey.designs.variance_smoothing import DomainSampling
from jaxsurvey.smallarea.batching import accumulate_in_blocks
from jaxsurvey.smallarea.bayes import (
    CHECKED,
    Posterior,
    numpyro_model,
    sample_posterior,
)
from jaxsurvey.smallarea.likelihood.model import (
    FittedParameters,
    Predictions,
    SmallAreaModel,
    compute_status,
)
from jaxsurvey.smallarea.linearization import (
    Linearization,
    delinearize,
    floor_census_variances,
    linearize,
)
from jaxsurvey.smallarea.scales import SCALES

__all__ = [
    "BACK",
    "CHECKED",
    "AreaEstimates",
    "LinearEstimates",
    "Posterior",
    "Specification",
    "bayes",
    "bootstrap_mse",
    "bootstrap_statistic",
    "compute_estimates",
    "fit",
    "numpyro_model",
    "original_scale",
]

BACK = {name: scale.inverse for name, scale in SCALES.items()}
LEVEL = 0.95


class AreaEstimates(NamedTuple):
    """Each area's prediction, its mean squared error, and its 95% limits."""

    prediction: Any
    mse: Any
    lower: Any
    upper: Any

    def mask_failure(self, status: Array) -> AreaEstimates:
        """Replace every value by NaN, unless `status` is OK."""
        return AreaEstimates(
            *(jnp.where(status == Status.OK, each, jnp.nan) for each in self)
        )


@dataclass(frozen=True)
class Specification:
    """The static options of `compute_estimates`.

    Attributes
    ----------
    scale
        "identity", "log", "logit" or "arcsine".
    is_transformed
        Whether the outcomes and their variances are on that scale already.
    is_share
        Whether to clip predictions on the identity scale to [0, 1].
    prior, draws
        The prior of a Bayesian fit, and its number of posterior draws.
    replicates
        The number of bootstrap replicates; None for the analytic MSE.
    """

    scale: str = "identity"
    is_transformed: bool = False
    is_share: bool = False
    prior: str | None = None
    draws: int = 1000
    replicates: int | None = None


class LinearEstimates(NamedTuple):
    """The result of `compute_estimates`.

    `fitted` and `predictions` belong to the linear `model` of the outcomes `y`, which
    under a link are working values. `likelihood_fit` differs from `fitted` only in a
    Bayesian fit.
    """

    areas: AreaEstimates
    fitted: FittedParameters
    predictions: Predictions
    df: Array
    status: Array
    model: Any
    y: Array
    likelihood_fit: FittedParameters
    failed_replicate_count: Any = 0
    posterior: Posterior | None = None
    linearization: Linearization | None = None


@jit
def fit(model: SmallAreaModel, y: Array) -> tuple[FittedParameters, Predictions]:
    """Fit a linear small area model, and predict the area means.

    Parameters
    ----------
    model, y
        An `AreaModel` or a `UnitModel`, and its outcomes.

    Returns
    -------
    tuple
        The parameters and the predictions. If the fit fails, the parameters' `ok` is
        false and the predictions are NaN.

    Examples
    --------
    >>> import numpy as np
    >>> from jaxsurvey.smallarea import AreaModel
    >>> model = AreaModel(np.ones((4, 1)), np.ones(4))
    >>> with jax.enable_x64(True):
    ...     fit(model, np.array([1.0, 1, 4, 4]))[1].mean.round(2).tolist()
    [1.5, 1.5, 3.5, 3.5]
    """
    require_float64()
    fitted = model.fit(y)
    predictions = model.predict(y, fitted)
    return fitted, jax.tree.map(
        lambda values: jnp.where(fitted.ok, values, jnp.nan), predictions
    )


@partial(jit, static_argnames="scale")
def original_scale(predicted: Predictions, scale: str) -> tuple[Array, Array]:
    """Average the inverse transform over each area's normal posterior.

    Parameters
    ----------
    predicted
        Predictions from outcomes that were transformed to `scale`.
    scale
        A key of `BACK`.

    Returns
    -------
    tuple
        The predictions on the original scale, and their mean squared errors.
    """
    if scale == "identity":
        return predicted.mean, predicted.mse
    points, weights = map(jnp.asarray, compute_normal_nodes(21))
    known, estimated = (
        BACK[scale](predicted.mean + points * jnp.sqrt(variance))
        for variance in (predicted.leading, predicted.mse)
    )
    mean = weights @ known
    return mean, weights @ (estimated - mean) ** 2


@partial(jit, static_argnames=("replicates", "scale"))
def bootstrap_mse(
    key: PRNGKeyArray,
    model: SmallAreaModel,
    y: Array,
    solved: FittedParameters,
    replicates: int = 200,
    scale: str = "identity",
) -> tuple[Array, Array, Array]:
    """Estimate the mean squared errors by a parametric bootstrap.

    Parameters
    ----------
    key, replicates
        The random key, and the number of samples to draw and refit.
    model, y, solved
        The model, its outcomes, and the parameters from `fit`.
    scale
        The scale to which `y` was transformed.

    Returns
    -------
    tuple
        The mean squared errors on the model's scale and on the original one, and
        the number of replicates that failed.
    """

    def compute_squared_errors(key: PRNGKeyArray) -> tuple[tuple[Array, Array], None]:
        sample, truth = model.simulate(key, y, solved)
        refitted, predictions = fit(model, sample)
        errors = (
            predictions.mean - truth,
            original_scale(predictions, scale)[0] - BACK[scale](truth),
        )
        return (jnp.where(refitted.ok, jnp.stack(errors) ** 2, 0), refitted.ok), None

    keys = jax.random.split(key, replicates)
    (squares, count), _ = accumulate_in_blocks(compute_squared_errors, keys, len(y))
    return squares[0] / count, squares[1] / count, replicates - count


@partial(jit, static_argnames=("statistic", "replicates"))
def bootstrap_statistic(
    statistic: Callable[..., Array],
    key: PRNGKeyArray,
    model: SmallAreaModel,
    y: Array,
    null: FittedParameters,
    option: Any,
    replicates: int,
) -> Array:
    """Simulate the null distribution of a test statistic.

    Parameters
    ----------
    statistic, option
        The statistic is ``statistic(model, y, option)``.
    key, replicates
        The random key, and the number of samples.
    model, y, null
        The model, its outcomes, and the parameters from which to draw samples.

    Returns
    -------
    Array
        The statistic in each sample.
    """

    def draw_statistic(key: PRNGKeyArray) -> tuple[None, Array]:
        return None, statistic(model, model.simulate(key, y, null)[0], option)

    keys = jax.random.split(key, replicates)
    return accumulate_in_blocks(draw_statistic, keys, len(y))[1]


@partial(jit, static_argnames=("prior", "draws"))
def bayes(
    key: PRNGKeyArray,
    model: SmallAreaModel,
    y: Array,
    *,
    prior: str = "flat",
    draws: int = 1000,
) -> Posterior:
    """Fit by hierarchical Bayes, integrating over the variances by quadrature.

    Parameters
    ----------
    key, draws
        The random key, and the number of draws of the variances. The posterior
        moments do not depend on them.
    model, y
        An `AreaModel` or a `UnitModel`, and its outcomes.
    prior
        "flat", or for an `AreaModel` also "matching".

    Returns
    -------
    Posterior
        Its predicted means are NaN if the posterior is improper.
    """
    return sample_posterior(key, model, y, fit(model, y), prior, draws)


def _transform_predictions(
    specification: Specification,
    fitted: FittedParameters,
    predictions: Predictions,
    point: Linearization | None,
    quantile: Array,
) -> AreaEstimates:
    """Map the linear model's predictions and limits to the scale of the area means."""
    scale = SCALES[specification.scale]
    variance = predictions.mse + predictions.boundary_variance
    if point is not None:
        mean, factors = delinearize(point, scale, predictions.mean, fitted.variances[0])
        compute_limits: Any = (
            compute_logit_limits if scale.is_share else compute_log_limits
        )
        limits = compute_limits(mean, quantile * jnp.sqrt(factors * variance))
        return AreaEstimates(mean, factors * predictions.mse, *limits)
    mean, mse = original_scale(predictions, specification.scale)
    margin = quantile * jnp.sqrt(variance)
    values = jnp.stack(
        [mean, *(scale.inverse(predictions.mean + m) for m in (-margin, margin))]
    )
    mean, lower, upper = jnp.clip(values, 0, 1) if specification.is_share else values
    return AreaEstimates(mean, mse, lower, upper)


@partial(jit, static_argnames="specification")
def compute_estimates(
    specification: Specification,
    key: Any,
    model: Any,
    y: Array,
    sampling: DomainSampling | None = None,
) -> LinearEstimates:
    """Compute everything that `fay_herriot` and `nested_error` report.

    Parameters
    ----------
    specification
        The scale, and the choice of prior or bootstrap.
    key
        A random key; None unless `specification` has a prior or replicates.
    model, y
        An `AreaModel` or a `UnitModel`, and its outcomes. An area with a sampling
        variance of zero is a census, and keeps its direct estimate.
    sampling
        Under a link, the record from which to smooth the sampling variances.

    Returns
    -------
    LinearEstimates
        If the fit fails, its `status` gives the cause and its `areas` are NaN.
    """
    direct, point, is_census = y, None, jnp.array(False)
    if hasattr(model, "variance"):
        is_census = (model.variance == 0) & (model.row_mask > 0)
        if specification.scale == "identity" or specification.is_transformed:
            model = floor_census_variances(model)
            direct = BACK[specification.scale](y)
        else:
            point = linearize(model, y, SCALES[specification.scale], sampling)
            model, y = point.model, point.z
    start = fitted, predictions = fit(model, y)
    posterior, failed_count, df, interval_df = None, 0, model.compute_df(y), jnp.inf
    if specification.prior:
        posterior = sample_posterior(
            key, model, y, start, specification.prior, specification.draws
        )
        # The posterior covariance already allows for the error in the variances.
        fitted, predictions, df = posterior.fitted, posterior.predictions, jnp.inf
    elif specification.replicates:
        outcome_scale = specification.scale if point is None else "identity"
        mse, original_mse, failed_count = bootstrap_mse(
            key, model, y, fitted, specification.replicates, outcome_scale
        )
        # A mean of so many squared errors has that many degrees of freedom.
        predictions = predictions._replace(mse=mse)
        interval_df = specification.replicates - failed_count
    areas = _transform_predictions(
        specification,
        fitted,
        predictions,
        point,
        compute_t_quantile(LEVEL, interval_df),
    )
    if specification.replicates and point is None:
        areas = areas._replace(mse=original_mse)
    if is_census.ndim:
        exact = AreaEstimates(direct, 0 * direct, direct, direct)
        areas = jax.tree.map(partial(jnp.where, is_census), exact, areas)
    status = compute_status(fitted)
    if point is not None:
        status = jnp.where(
            point.ok | (status != Status.OK), status, Status.ITERATION_LIMIT
        )
    return LinearEstimates(
        areas.mask_failure(status),
        fitted,
        predictions,
        jnp.asarray(df),
        status,
        # The matrix is an input; returning it would copy it.
        replace(model, x=None),
        y,
        start[0],
        failed_count,
        posterior,
        point and point._replace(model=None),
    )
