"""Multilevel estimators when units or clusters are drawn according to their outcome."""

from jaxsurvey.studies.informative_clusters.report import sections
from jaxsurvey.studies.informative_clusters.study import Config, build

__all__ = ["Config", "build", "sections"]
