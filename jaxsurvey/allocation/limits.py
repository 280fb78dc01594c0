"""Check the strata's bounds, costs and response rates, and whether a total fits."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxsurvey.allocation.methods import Limits
from jaxsurvey.allocation.stratification import Stratified, to_list
from jaxsurvey.core.errors import SurveyError


def encode_response_rates(frame: Stratified, response_rate: Any) -> np.ndarray:
    rates = frame.read_by_stratum("response_rate", response_rate, default=1.0)
    frame.raise_if_invalid(
        rates > 1, "has a `response_rate` of {}. Give a fraction of at most 1.", rates
    )
    return rates


def encode_limits(
    frame: Stratified,
    *,
    minimum: Any = 4,
    maximum: Any = None,
    costs: Any = 1.0,
    take_all: Sequence[object] = (),
    response_rates: Any = 1.0,
) -> Limits:
    """Bounds on the units to select. `minimum` counts expected respondents."""
    lower = frame.read_by_stratum("minimum", minimum, default=4.0)
    upper = frame.read_by_stratum("maximum", maximum, default=np.inf)
    lower, upper = np.minimum(lower, frame.counts), np.minimum(upper, frame.counts)
    is_fractional = (lower % 1 != 0) | (upper % 1 != 0)
    frame.raise_if_invalid(
        is_fractional, "has bounds {} and {}, which must be whole.", lower, upper
    )
    lower = np.minimum(np.ceil(lower / response_rates - 1e-9), frame.counts)
    is_take_all = frame.is_top.copy()
    is_take_all[[frame.find_stratum("take_all", n) for n in to_list(take_all)]] = True
    lower, upper = (np.where(is_take_all, frame.counts, n) for n in (lower, upper))
    frame.raise_if_invalid(
        lower > upper, "has a minimum of {} above its maximum of {}.", lower, upper
    )
    return Limits(lower, upper, frame.read_by_stratum("costs", costs))


def check_total(option: str, total: int, limits: Limits, frame: Stratified) -> None:
    minimum, maximum = int(limits.lower.sum()), int(limits.upper.sum())
    if total > maximum:
        source = "of the frame" if maximum == len(frame.x) else "that the strata allow"
        raise SurveyError(f"{option} = {total} is above the {maximum} units {source}.")
    if total < minimum:
        raise SurveyError(
            f"{option} = {total} is too small for {len(frame.counts)} strata, whose "
            f"minimum sizes add up to {minimum}. Raise {option} or use fewer strata."
        )
