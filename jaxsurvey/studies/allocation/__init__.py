"""The study of allocations from a pilot, on synthetic populations or a user's frame."""

from jaxsurvey.studies.allocation.config import Config
from jaxsurvey.studies.allocation.report import sections
from jaxsurvey.studies.allocation.study import build

__all__ = ["Config", "build", "sections"]
