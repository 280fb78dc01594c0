"""Plan a stratified sample from a pilot or a prior, and estimate means from it."""

lazy from jaxsurvey.allocation.api import allocate, estimate, fit_exponent
lazy from jaxsurvey.allocation.arrays import (
    Sizes,
    bayes_prediction,
    horvitz_thompson,
    sample_sizes,
    separate_ratio,
)
lazy from jaxsurvey.allocation.bayes import exponent_model
lazy from jaxsurvey.allocation.estimators import MeanEstimate, Strata, describe_strata
lazy from jaxsurvey.allocation.likelihood import exponent_loglik
lazy from jaxsurvey.allocation.results import Allocation

__all__ = [
    "Allocation",
    "MeanEstimate",
    "Sizes",
    "Strata",
    "allocate",
    "bayes_prediction",
    "describe_strata",
    "estimate",
    "exponent_loglik",
    "exponent_model",
    "fit_exponent",
    "horvitz_thompson",
    "sample_sizes",
    "separate_ratio",
]
