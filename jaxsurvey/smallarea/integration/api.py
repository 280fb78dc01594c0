"""Estimate area proportions from a small survey and a large one."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.ops import segment_sum
from jaxtyping import Array

from jaxsurvey.core.confidence_intervals import compute_logit_limits
from jaxsurvey.core.errors import SurveyError, check_seed
from jaxsurvey.core.execution import create_key
from jaxsurvey.core.precision import float64
from jaxsurvey.designs.design import Design
from jaxsurvey.designs.domains import Domains
from jaxsurvey.designs.variance import estimate_variance
from jaxsurvey.smallarea.arrays import LEVEL, AreaEstimates
from jaxsurvey.smallarea.integration.arrays import (
    LargeSurvey,
    compute_imputation,
)
from jaxsurvey.smallarea.integration.encoding import encode_surveys
from jaxsurvey.smallarea.results import SmallAreaFit, check_replicates, check_status
from jaxsurvey.tables.estimate import compute_t_quantile
from jaxsurvey.tables.frames import Frame, Table

# Each area with both outcomes makes the likelihood fall like A^(-1/2) as A grows.
_MIN_AREAS_FOR_ADJUSTMENT = 3


def _compute_area_means(weights: Array, data: Any) -> tuple[Array, bool]:
    values, area, slots = data
    totals, sizes = (segment_sum(weights * v, area, len(slots)) for v in (values, 1.0))
    return (totals / jnp.where(sizes != 0, sizes, 1.0))[None], True


def _estimate_design_variances(
    domains: Domains, large: LargeSurvey, probabilities: np.ndarray
) -> np.ndarray:
    """The sampling variances of the large survey's means of `probabilities`.

    An area within one sampled unit has no such estimate, and gets the largest.
    """
    variances = estimate_variance(
        domains.design,
        _compute_area_means,
        (probabilities, large.area, np.zeros(domains.slots)),
        row_mask=large.shares[: len(domains.design.table)] != 0,
        domains=domains,
    ).variances()
    return np.where(np.isnan(variances), np.nanmax(variances, initial=0), variances)


@float64
def integrate(
    formula: str,
    small: Frame | Design,
    large: Design,
    *,
    area: str,
    weights: Any = None,
    adjusted: bool = True,
    replicates: int = 200,
    seed: int = 1,
    missing: str = "error",
) -> SmallAreaFit:
    """Fit a logistic mixed model to `small`, and average it over `large` by area.

    The model for unit j of area d is::

        logit P(y_dj = 1) = x_dj'beta + u_d,   u_d ~ N(0, A)

    The MSE is a parametric bootstrap's plus the large survey's sampling variance.
    The method is reconstructed from a description of Sen and Lahiri (2023).

    Parameters
    ----------
    formula
        A binary outcome and its predictors.
    small, weights
        The survey that has the outcome: a `Design`, or a table and its optional
        weights. The weights are scaled to each area's effective sample size.
    large
        The design of the survey that has only the predictors.
    area
        The column of area labels in both surveys.
    adjusted
        Whether to multiply the likelihood by A, which keeps its estimate positive.
    replicates, seed
        The size and the seed of the bootstrap.
    missing
        With "drop", rows that lack a value are left out.

    Returns
    -------
    SmallAreaFit
        The coefficients. Its `areas` has the proportions, MSEs and intervals.

    Raises
    ------
    DataError
        If the outcome is not binary, or `large` lacks an area of `small`.
    ConvergenceError
        If the model has no finite fit.

    Examples
    --------
    >>> import jaxsurvey as js
    >>> large = js.Design(js.examples.households(), weights="weight")
    >>> small = js.examples.households(seed=2)[::5]
    >>> formula = "I(visits > 2) ~ age"
    >>> fit = integrate(formula, small, large, area="stratum", replicates=2)
    >>> bool(fit.areas["prediction"].between(0, 1).all())
    True
    """
    replicates, key = check_replicates(replicates), create_key(check_seed(seed))
    if not isinstance(large, Design):
        raise SurveyError(f"`large` must be a Design, not {type(large).__name__}.")
    if not isinstance(small, Design):
        small = Design(Table(small, "the small survey"), weights=weights)
    elif weights is not None:
        raise SurveyError("`small` is a Design, which has its `weights` already.")
    small_survey, large_survey, domains, labels = encode_surveys(
        formula, small, large, area, missing
    )
    data, notes = small_survey.data, []
    events, others = (
        np.bincount(np.asarray(data.cluster), np.asarray(data.unit_weights * each))
        for each in (data.y, 1 - data.y)
    )
    if adjusted and np.count_nonzero(events * others) < _MIN_AREAS_FOR_ADJUSTMENT:
        adjusted = False
        notes.append(
            f"Fewer than {_MIN_AREAS_FOR_ADJUSTMENT} areas have both outcomes, so the "
            "likelihood is not adjusted."
        )
    imputation = compute_imputation(
        key, small_survey, large_survey, bool(adjusted), replicates
    )
    remedy = "The predictors or the areas may separate the outcomes."
    check_status(imputation.status, labels, data.x.T, data.unit_weights, remedy)
    proportions = imputation.proportions[: domains.count]
    mse = imputation.model_mse[: domains.count]
    mse = mse + _estimate_design_variances(
        domains, large_survey, imputation.probabilities
    )
    quantile = compute_t_quantile(LEVEL, replicates - imputation.failed_replicate_count)
    limits = compute_logit_limits(proportions, quantile * np.sqrt(mse))
    return SmallAreaFit(
        labels,
        AreaEstimates(proportions, mse, *limits),
        imputation.fitted,
        data.cluster_weights.sum() - 1,
        imputation.failed_replicate_count,
        notes,
    )
