"""Bayesian prediction from PPS cluster samples, beside design-based estimators."""

from jaxsurvey.studies.pps_clusters.report import sections
from jaxsurvey.studies.pps_clusters.study import Config, build

__all__ = ["Config", "build", "sections"]
