"""Fit the Fay-Herriot and nested-error models to tables."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from jaxsurvey.core.errors import SurveyError, check_choice, check_seed
from jaxsurvey.core.execution import create_key
from jaxsurvey.core.mcmc import check_draws
from jaxsurvey.core.precision import float64
from jaxsurvey.designs.design import as_list
from jaxsurvey.smallarea.arrays import Specification, compute_estimates
from jaxsurvey.smallarea.encoding import areas as area_encoding
from jaxsurvey.smallarea.encoding import units as unit_encoding
from jaxsurvey.smallarea.encoding.tables import AreaIndex
from jaxsurvey.smallarea.likelihood.area_model import METHODS
from jaxsurvey.smallarea.results import LinearSmallAreaFit, check_replicates
from jaxsurvey.smallarea.scales import SCALES
from jaxsurvey.tables import formulas
from jaxsurvey.tables.estimate import Estimate
from jaxsurvey.tables.frames import Frame, Table


def _specify_inference(
    prior: str | None, mse: str, replicates: int, draws: int, seed: int, **options: Any
) -> tuple[Specification, Any]:
    """Validate the options of inference; return them with any random key."""
    check_choice("mse", mse, ("analytic",) if prior else ("analytic", "bootstrap"))
    seed = check_seed(seed)
    if prior:
        options |= {"prior": prior, "draws": check_draws(draws)}
    elif mse == "bootstrap":
        options["replicates"] = check_replicates(replicates)
    is_random = prior or mse == "bootstrap"
    return Specification(**options), create_key(seed) if is_random else None


def _select_area_method(
    method: str | None,
    prior: str | None,
    censored_below: float | None,
    truncated_below: float | None,
) -> tuple[str, float | None]:
    """Return the method's name and any threshold."""
    check_choice("method", method or "reml", (*METHODS, "bayes"))
    check_choice("prior", prior or "flat", ("flat", "matching"))
    if prior and method != "bayes":
        raise SurveyError('`prior` is for method="bayes".')
    if censored_below is None and truncated_below is None:
        return method or "reml", None
    # A caller may spell out the default, REML, although it has no censored form.
    is_likelihood = method in (None, "ml", "reml")
    if not is_likelihood or None not in (censored_below, truncated_below):
        raise SurveyError(
            "Give either `censored_below` or `truncated_below`, and no `method`: "
            "that model is fitted by maximum likelihood."
        )
    name = "censored" if truncated_below is None else "truncated"
    threshold = censored_below if truncated_below is None else truncated_below
    if not isinstance(threshold, Real) or not np.isfinite(float(threshold)):
        raise SurveyError(f"`{name}_below` must be a finite number, not {threshold!r}.")
    return name, float(threshold)


@float64
def fay_herriot(
    formula: str,
    areas: Frame,
    *,
    variance: str | None = None,
    direct: Any = None,
    area: str | None = None,
    method: str | None = None,
    censored_below: float | None = None,
    truncated_below: float | None = None,
    scale: str | None = None,
    transformed_variance: bool = False,
    smooth: bool = True,
    prior: str | None = None,
    mse: str = "analytic",
    replicates: int = 200,
    draws: int = 1000,
    seed: int = 1,
) -> LinearSmallAreaFit:
    """Combine each area's direct estimate with a regression on area covariates.

    The direct estimate y of an area's mean theta has a sampling variance D::

        y = theta + e,   g(theta) = x'beta + u,   var(e) = D,   var(u) = A

    Parameters
    ----------
    formula
        The direct estimate's column and the covariates, such as ``"y ~ x"``.
    areas
        A table with one row for each area to predict.
    variance, direct
        Give one: the column of sampling variances, or the result of `js.mean` or
        `js.proportion` by area.
    area
        The column of area labels. By default that of `direct`, or else the index.
    method
        "reml" (the default), "ml", "moments", "adjusted" or "bayes".
    censored_below, truncated_below
        A threshold. Smaller estimates, and missing ones that have a variance, are
        known only to be below it. A truncated likelihood leaves those areas out.
    scale
        The link g: "identity", "log", "logit" or "arcsine". The default is "logit"
        if `direct` is the share of a binary outcome, and otherwise "identity".
    transformed_variance
        Whether `variance` is that of g(y), which is then taken to be unbiased for
        g(theta).
    smooth
        Whether to smooth the variances of `direct`.
    prior, draws
        For "bayes", the prior of A, "flat" or "matching", and the number of draws.
    mse, replicates
        "analytic", or "bootstrap" with that many replicates.
    seed
        The seed of the draws or the replicates.

    Returns
    -------
    LinearSmallAreaFit
        The coefficients. Its `areas` has the predictions, MSEs and intervals.

    Raises
    ------
    DataError
        If an area's estimate or variance is invalid, or too few areas have one.
    ConvergenceError
        If the model has no finite fit.

    References
    ----------
    Fay and Herriot (1979), JASA 74, 269-277. Prasad and Rao (1990), JASA 85, 163-171.

    Examples
    --------
    >>> table = {"y": [1, 1, 4, 4], "D": [1, 1, 1, 1]}
    >>> fay_herriot("y ~ 1", table, variance="D").areas["prediction"].round(2).tolist()
    [1.5, 1.5, 3.5, 3.5]
    """
    if isinstance(areas, Estimate):
        direct, areas = areas, areas.estimate.index.to_frame(index=False)
    if (variance is None) == (direct is None):
        raise SurveyError("Give either `variance` or `direct`.")
    if transformed_variance and direct is not None:
        raise SurveyError(
            "The variances of `direct` are on the original scale, so omit "
            "`transformed_variance`."
        )
    check_choice("scale", scale or "identity", SCALES)
    method, threshold = _select_area_method(
        method, prior, censored_below, truncated_below
    )
    table = Table(areas, "the area table")
    outcome = formulas.parse_model_formula(formula)[0]
    if outcome.strip("`") not in table.columns and "(" in outcome:
        raise SurveyError(f"Name the direct estimate, not {outcome!r}; see `scale`.")
    if variance is None:
        column = area_encoding.get_area_column(direct)
        index = AreaIndex.from_table(table, area or column)
        estimates = area_encoding.read_summary(index, direct, smooth)
    else:
        index = AreaIndex.from_table(table, area)
        estimates = area_encoding.read_columns(index, outcome.strip("`"), variance)
    if scale is None:
        scale = "logit" if estimates.is_share and threshold is None else "identity"
    specification, key = _specify_inference(
        (prior or "flat") if method == "bayes" else None,
        mse,
        replicates,
        draws,
        seed,
        scale=scale,
        is_transformed=transformed_variance or threshold is not None,
        is_share=estimates.is_share or SCALES[scale].is_share,
    )
    model, y, sampling, labels = area_encoding.encode_areas(
        formula,
        index,
        estimates,
        method=method,
        scale=scale,
        threshold=threshold,
        transformed_variance=transformed_variance,
    )
    result = compute_estimates(specification, key, model, y, sampling)
    return LinearSmallAreaFit(labels, specification, model.x, result)


@float64
def nested_error(
    formula: str,
    data: Frame,
    *,
    area: str,
    means: Frame = None,
    size: str | None = None,
    population: Frame = None,
    weights: str | None = None,
    spline: str | Sequence[str] | None = None,
    knots: int = 20,
    method: str = "reml",
    mse: str = "analytic",
    replicates: int = 200,
    draws: int = 1000,
    seed: int = 1,
    missing: str = "error",
) -> LinearSmallAreaFit:
    """Predict area means from a regression on units, with an effect for each area.

    The model for unit j of area d is::

        y_dj = x_dj'beta + u_d + e_dj

    Parameters
    ----------
    formula, data
        The model, and the sample of units.
    area
        The column of area labels, in every table.
    means, size, population
        Give `means` or `population`. `means` has each area's mean of every model
        column, and may have its population `size`. `population` has all the units.
        With sizes, the target is the mean of the finite population.
    weights
        The column of survey weights, for You and Rao's pseudo-EBLUP.
    spline, knots
        A column, or two coordinates, in which to add a penalised spline, and the
        maximum number of its knots.
    method, draws
        "reml", "ml", or "bayes" with that many draws.
    mse, replicates
        "analytic", or "bootstrap" with that many replicates.
    seed
        The seed of the draws or the replicates.
    missing
        With "drop", a row that lacks a value counts as not sampled.

    Returns
    -------
    LinearSmallAreaFit
        The coefficients. Its `areas` has the predictions, MSEs and intervals.

    Raises
    ------
    DataError
        If the population lacks a sampled area, level or column mean.
    ConvergenceError
        If the model has no finite fit.

    References
    ----------
    Battese, Harter and Fuller (1988), JASA 83, 28-36. You and Rao (2002), Canadian
    Journal of Statistics 30, 431-439.

    Examples
    --------
    >>> import jaxsurvey as js
    >>> farms, counties = js.examples.counties()
    >>> fit = nested_error("harvest ~ acres", farms, area="county", means=counties)
    >>> fit.areas["status"].value_counts().to_dict()
    {'sampled': 55, 'unsampled': 5}
    """
    check_choice("method", method, ("reml", "ml", "bayes"))
    if (means is None) == (population is None) or (size and means is None):
        raise SurveyError("Give either `means`, perhaps with `size`, or `population`.")
    coordinates, is_weighted = as_list(spline), weights is not None
    if len(coordinates) > 2 or (coordinates and (is_weighted or method == "ml")):
        raise SurveyError(
            '`spline` takes one or two columns, and neither `weights` nor method="ml".'
        )
    if is_weighted and method == "bayes":
        raise SurveyError('method="bayes" takes no `weights`; use "reml".')
    sample = unit_encoding.read_sample(
        formula, Table(data), weights, missing, spline=coordinates, knots=knots
    )
    specification, key = _specify_inference(
        "flat" if method == "bayes" else None,
        mse,
        replicates,
        draws,
        seed,
        is_share=bool(((sample.y == 0) | (sample.y == 1)).all()),
    )
    if population is None:
        target = unit_encoding.read_means(means, area, size, sample)
    else:
        target = unit_encoding.read_census(population, area, sample)[0]
    model, y, labels = unit_encoding.encode_units(
        f"Nested error: {formula} ({method})", sample, target, method
    )
    result = compute_estimates(specification, key, model, y)
    return LinearSmallAreaFit(labels, specification, model.x, result)
