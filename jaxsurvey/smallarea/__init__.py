"""Estimates for areas with few or no sampled units, and checks of their models."""

from jaxsurvey.smallarea import arrays
from jaxsurvey.smallarea.api import fay_herriot, nested_error
from jaxsurvey.smallarea.indicators.api import predict_indicators
from jaxsurvey.smallarea.integration.api import integrate
from jaxsurvey.smallarea.likelihood.area_model import AreaModel
from jaxsurvey.smallarea.likelihood.unit_model import UnitModel
from jaxsurvey.smallarea.results import LinearSmallAreaFit, SmallAreaFit

__all__ = [
    "AreaModel",
    "LinearSmallAreaFit",
    "SmallAreaFit",
    "UnitModel",
    "arrays",
    "fay_herriot",
    "integrate",
    "nested_error",
    "predict_indicators",
]
