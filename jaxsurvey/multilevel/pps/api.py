"""The posterior of a population mean, from a PPS sample in a data frame."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from jaxsurvey.core.errors import (
    DataError,
    SurveyError,
    check_choice,
    check_count,
    check_seed,
    positive,
)
from jaxsurvey.core.execution import create_key
from jaxsurvey.core.mcmc import check_draws, diagnose
from jaxsurvey.core.padding import compute_padded_length, pad
from jaxsurvey.core.precision import float64
from jaxsurvey.multilevel.cluster_index import ClusterIndex
from jaxsurvey.multilevel.pps.arrays import predict_two_stage_mean
from jaxsurvey.multilevel.pps.likelihood import FAMILIES
from jaxsurvey.multilevel.pps.sizes import (
    CHECKED_STATISTICS,
    SIZE_MODELS,
    Sizes,
    is_misfit,
)
from jaxsurvey.multilevel.pps.spline import predict_single_stage_mean
from jaxsurvey.tables import outcomes
from jaxsurvey.tables.estimate import Posterior
from jaxsurvey.tables.frames import Frame, Table

MAX_CLUSTERS = 100_000
MAX_COVARIATES = 3


class PopulationMean(Posterior):
    """`size_check` has posterior predictive p-values; near 0 or 1 the model misfits."""

    size_check: pd.Series


def _encode_sizes(
    index: ClusterIndex, name: str, count: int, total: float, model: str
) -> Sizes:
    sampled = index.read_cluster_values(name)
    count = check_count("population", count, len(sampled) + 1, MAX_CLUSTERS)
    total = positive("total_size", total)
    if sampled.sum() >= total:
        raise DataError(
            f"The sampled values of {name!r} add up to {sampled.sum():g}, "
            "which leaves nothing of `total_size`."
        )
    if model == "negative_binomial":
        index.raise_if_invalid(
            sampled % 1 != 0,
            f"has a {name!r} that is no whole number, as this size model needs.",
        )
    is_certain = np.zeros(len(sampled), bool)
    while True:
        certainty_size = (total - sampled @ is_certain) / max((~is_certain).sum(), 1)
        if not (is_new := ~is_certain & (sampled >= certainty_size)).any():
            break
        is_certain |= is_new
    if (~is_certain).sum() < 3:
        raise DataError("At least three clusters must have been drawn at random.")
    return Sizes(sampled, count, total, is_certain)


def _encode_covariates(
    table: Table, row_mask: np.ndarray, means: Mapping[str, float]
) -> np.ndarray:
    """Centre each covariate at its population mean, and scale it by the sample's SD."""
    columns = np.empty((row_mask.sum(), len(means)))
    for index, (name, mean) in enumerate(means.items()):
        values = table.get_numbers(name, allow_missing=True)[row_mask]
        if not np.ptp(values):
            raise DataError(f"Covariate {name!r} does not vary. Remove it.")
        if not isinstance(mean, Real) or not values.min() < float(mean) < values.max():
            raise DataError(
                f"covariate_means[{name!r}] is {mean!r}. It must be the population's "
                f"mean, within the sampled range {values.min():g} to {values.max():g}."
            )
        columns[:, index] = (values - float(mean)) / values.std()
    return columns


@float64
def population_mean(
    y: str,
    data: Frame,
    *,
    size: str,
    population: int,
    total_size: float,
    cluster: Any = None,
    units: str | None = None,
    covariate_means: Mapping[str, float] | None = None,
    family: str = "gaussian",
    size_model: str = "dirichlet_process",
    draws: int = 1000,
    seed: int = 1,
    missing: str = "error",
) -> PopulationMean:
    """Predict the mean of `y`, from a sample drawn in proportion to `size`.

    Parameters
    ----------
    y, data
        The outcome's column, and the sampled units.
    size
        The column of the sizes by which the clusters were drawn.
    population, total_size
        The number of clusters that were drawn from, and the sum of their sizes.
    cluster
        The column or columns that identify a cluster. Without it, the rows were drawn
        in one stage, and `y` is a spline in `size`.
    units
        The column of each cluster's number of units, if that is not its size.
    covariate_means
        Up to three unit-level columns, each with its mean over all the population's
        units. Each gets a random slope. The family must be "gaussian".
    family
        "gaussian", "binomial", or "gamma", whose variance grows with the mean.
    size_model
        "dirichlet_process", "bootstrap", "negative_binomial" or "lognormal".
    draws, seed
        The draws in each of four chains, and their seed.
    missing
        With "drop", an incomplete row is predicted like those not sampled.

    Returns
    -------
    PopulationMean
        The posterior, with its `draws`, `diagnostics` and `size_check`.

    Raises
    ------
    DataError
        If the sizes contradict `population` or `total_size`, or vary within a cluster.
    ConvergenceError
        If the chains fail their diagnostics.

    References
    ----------
    Makela, Si and Gelman (2018), Statistics in Medicine 37, 3849-3868.

    Examples
    --------
    >>> population_mean(  # doctest: +SKIP
    ...     "score", pupils, cluster="school", size="size", population=400,
    total_size=1e5 ... )
    """
    check_choice("family", family, FAMILIES)
    check_choice("size_model", size_model, SIZE_MODELS)
    table, key = Table(data), create_key(check_seed(seed))
    means = {} if covariate_means is None else covariate_means
    if not isinstance(means, Mapping | pd.Series) or len(means) > MAX_COVARIATES:
        raise SurveyError(
            f"`covariate_means` must map at most {MAX_COVARIATES} columns to their "
            'population means, such as {"age": 41.2}.'
        )
    means = dict(means)
    if means and family != "gaussian":
        raise SurveyError(
            f"With family {family!r}, the mean of y does not follow from "
            '`covariate_means`. Use family="gaussian", or leave them out.'
        )
    if cluster is not None:
        columns = list(cluster) if pd.api.types.is_list_like(cluster) else [cluster]
        index = ClusterIndex.from_columns(table, columns, [y, *means], missing)
    elif units is None and family == "gaussian" and not means:
        index = ClusterIndex.from_rows(table, [y], missing)
    else:
        raise SurveyError("`units`, `family` and `covariate_means` need a `cluster`.")
    sizes, row_mask = (
        _encode_sizes(index, size, population, total_size, size_model),
        index.row_mask,
    )
    values = outcomes.encode_outcome(family, table, y, row_mask)[0]
    if family == "binomial":
        table.raise_if_invalid(
            y, row_mask & (values % 1 != 0), "is {value}", "It must be 0 or 1."
        )
    elif not np.ptp(values[row_mask]):
        raise DataError(f"Column {y!r} does not vary.")
    values = values[row_mask]
    centre, scale = {
        "gaussian": (values.mean(), values.std()),
        "gamma": (0.0, values.mean()),
        "binomial": (0.0, 1.0),
    }[family]
    values = (values - centre) / scale
    options: dict[str, Any] = {
        "unsampled_count": sizes.count - len(sizes.sampled),
        "size_model": size_model,
        "draws": check_draws(draws),
    }
    if cluster is None:
        prediction = predict_single_stage_mean(key, values, sizes, **options)
    else:
        unit_counts = index.read_cluster_values(units or size)
        index.raise_if_invalid(
            unit_counts < index.sizes,
            f"has more rows than its {units or size!r}. Give its number of `units`.",
        )
        length = compute_padded_length(len(values))
        prediction = predict_two_stage_mean(
            key,
            pad(values, length),
            pad(_encode_covariates(table, row_mask, means).T, length).T,
            pad(index.codes[row_mask], length, len(unit_counts)),
            sizes,
            None if units is None else unit_counts,
            family=family,
            **options,
        )
    diagnostics = diagnose(prediction.chains, f"the mean of {y!r}")
    result = PopulationMean(
        y, centre + scale * np.asarray(prediction.draws), diagnostics
    )
    result.size_check = pd.Series(
        np.asarray(prediction.size_pvalues), CHECKED_STATISTICS, name="pvalue"
    )
    result.notes = list(index.notes)
    misfits = result.size_check.index[is_misfit(result.size_check)]
    if size_model != "bootstrap" and len(misfits):
        result.notes += [
            f"The size model does not fit the {' and the '.join(misfits)}."
        ]
    return result
