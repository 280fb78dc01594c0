"""The efficiency and the robustness of estimators for outcome-dependent samples."""

from jaxsurvey.studies.two_phase.report import sections
from jaxsurvey.studies.two_phase.study import Config, build

__all__ = ["Config", "build", "sections"]
