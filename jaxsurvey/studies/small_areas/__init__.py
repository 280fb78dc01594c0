"""Predictors for small areas, their estimates of error, and censored areas."""

from jaxsurvey.studies.small_areas.report import sections
from jaxsurvey.studies.small_areas.study import Config, build

__all__ = ["Config", "build", "sections"]
