"""Sample designs, their weighting steps, and the variances that follow from both."""

from jaxsurvey.designs.arrays import (
    ArrayDesign,
    calibrated,
    independent,
    reweigh,
    single_stage,
)
from jaxsurvey.designs.design import Design
from jaxsurvey.designs.linearisation import covariance, influence
from jaxsurvey.designs.variance_components import Source

__all__ = [
    "ArrayDesign",
    "Design",
    "Source",
    "calibrated",
    "covariance",
    "independent",
    "influence",
    "reweigh",
    "single_stage",
]
