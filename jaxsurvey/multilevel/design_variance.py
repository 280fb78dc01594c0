"""Variances of a multilevel fit from a `Design`, by linearisation or replicates.

A change in the rows' weights multiplies each cluster's weight by the relative change
in its total. The conditional unit weights stay as they are.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.ops import segment_sum

from jaxsurvey.core.errors import DataError, SurveyError
from jaxsurvey.core.padding import pad
from jaxsurvey.designs.design import Design
from jaxsurvey.designs.variance import estimate_variance
from jaxsurvey.multilevel.cluster_index import ClusterIndex
from jaxsurvey.multilevel.inference import MultilevelArrayFit
from jaxsurvey.multilevel.methods import FitPlan

_MAX_WITHIN_SHARE = 0.25  # of the variance of a replicate's factors


@dataclass(frozen=True)
class _Refit:
    """An array function with its static arguments, as a function of row weights."""

    function: Callable[..., MultilevelArrayFit]
    static_arguments: tuple[tuple[str, Any], ...]

    def __call__(self, weights: jax.Array, inputs: Any) -> tuple[jax.Array, Any]:
        data, arguments, codes, totals = inputs
        multipliers = segment_sum(weights, codes, len(totals)) / totals
        data = data._replace(cluster_weights=data.cluster_weights * multipliers)
        fit = self.function(data, **arguments, **dict(self.static_arguments))
        return fit.values, fit.ok


def check_design(
    design: Design, index: ClusterIndex, plan: FitPlan, method: str
) -> None:
    """Refuse a design that does not sample whole clusters, or an unsuited method."""
    arguments = plan.arguments
    if (
        method == "bayes"
        or "correlation" in arguments
        or arguments.get("form") == "stated"
        or arguments.get("errors") == "model"
    ):
        raise SurveyError(
            'A Design cannot supply the variance for method="bayes", a `correlation`, '
            'form="stated" or errors="model". Pass a data frame instead.'
        )
    remedy = "Give the Design `clusters`: the model's, or units that contain them."
    sampling_units = design.stages[0].unit
    if sampling_units is not None:
        index.raise_if_invalid(
            index.detect_variation(sampling_units),
            f"lies in several of the design's first-stage units. {remedy}",
        )
    elif design.replication is None:
        raise DataError(f"The design samples single rows, not clusters. {remedy}")
    else:
        codes = index.codes[index.row_mask]
        factors = design.replication.sets[0].multipliers(0)[index.row_mask]
        within = factors - (np.bincount(codes, factors) / index.sizes)[codes]
        if within.var() > _MAX_WITHIN_SHARE * factors.var():
            raise DataError(f"The design's replicates split the clusters. {remedy}")


def apply_design_variance(
    fit: MultilevelArrayFit, design: Design, index: ClusterIndex, plan: FitPlan
) -> tuple[MultilevelArrayFit, list[str]]:
    """Replace the covariance and degrees of freedom by the design's, with notes."""
    data, row_count = plan.sample.data, design.weighting.rows
    totals = np.bincount(index.codes, design.weighting.weights * index.row_mask)
    totals = pad(totals, len(data.cluster_weights), 1)
    codes = pad(index.codes, row_count, 0)
    arrays = {k: v for k, v in plan.arguments.items() if isinstance(v, np.ndarray)}
    static = tuple(item for item in plan.arguments.items() if item[0] not in arrays)
    record = estimate_variance(
        design,
        _Refit(plan.function, static),
        (data, arrays, codes, totals),
        row_mask=index.row_mask,
        estimate=fit.values,
        derivatives=(fit.influence / totals)[:, codes]
        * pad(index.row_mask, row_count, 0),
    )
    df = np.minimum(record.df, fit.df) if design.df_option == "effective" else record.df
    return replace(fit, cov=record.covariance(), df=df), list(record.notes)
