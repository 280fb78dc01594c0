"""The coverage of GREG intervals under wrong weights, wrong totals and skewness."""

from jaxsurvey.studies.calibration.report import sections
from jaxsurvey.studies.calibration.study import Config, build

__all__ = ["Config", "build", "sections"]
