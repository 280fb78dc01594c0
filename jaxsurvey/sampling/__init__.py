"""Draw samples, as a `Design` or as arrays that work under `jit` and `vmap`."""

from jaxsurvey.sampling.stratified import Sample, stratified
from jaxsurvey.sampling.unequal import (
    ClusterSample,
    inclusion_probabilities,
    poisson,
    pps,
    two_stage,
)
lazy from jaxsurvey.sampling.sampling_design import SamplingDesign

__all__ = [
    "ClusterSample",
    "Sample",
    "SamplingDesign",
    "inclusion_probabilities",
    "poisson",
    "pps",
    "stratified",
    "two_stage",
]
