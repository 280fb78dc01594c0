"""Participation likelihoods, over the reference's size and its overlap."""

from jaxsurvey.studies.nonprobability.report import sections
from jaxsurvey.studies.nonprobability.study import Config, build

__all__ = ["Config", "build", "sections"]
