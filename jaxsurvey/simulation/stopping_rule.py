"""Decide how many replicates a stated Monte Carlo precision needs."""

from collections.abc import Mapping
from math import ceil

import numpy as np
import pandas as pd

from jaxsurvey.core.errors import SurveyError, check_choice, positive
from jaxsurvey.simulation.summary import MEASURES

INITIAL_REPLICATE_COUNT = 200


def validate_precision(precision: Mapping[str, float] | None) -> dict[str, float]:
    if not isinstance(precision, Mapping | None):
        raise SurveyError('precision must be a dict, such as {"coverage": 0.005}.')
    for measure in precision or ():
        check_choice("measure for precision", measure, MEASURES)
    return {n: positive(f"precision of {n}", v) for n, v in (precision or {}).items()}


def compute_error_ratio(
    measures: pd.DataFrame, precision: Mapping[str, float]
) -> float:
    """Return the largest ratio of a Monte Carlo error to its target."""
    max_ratio = 0.0
    for measure, target in precision.items():
        errors = measures[f"{measure}_mcse"]
        if errors.isna().all():
            raise SurveyError(
                f"Cannot evaluate precision[{measure!r}]={target}: {measure}_mcse is "
                "NaN for every estimator."
            )
        if measure in ("coverage", "rejection"):  # a share of 0 or 1 is not yet exact
            errors = np.maximum(errors, 1 / measures["replicates"])
        max_ratio = max(max_ratio, errors.max() / target)
    return max_ratio


def compute_next_count(replicate_count: int, error_ratio: float) -> int:
    """Return 5% more replicates than the errors imply, and at most ten times more."""
    return ceil(replicate_count * min(1.05 * error_ratio**2, 10) / 100) * 100
