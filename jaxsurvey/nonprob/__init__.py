"""Weights and estimates for nonprobability samples, from a reference survey."""

from jaxsurvey.nonprob import arrays
from jaxsurvey.nonprob.api import fit, select
from jaxsurvey.nonprob.likelihood import (
    Sample,
    ilr_loglik,
    pseudo_loglik,
    stacked_loglik,
    stacked_one_step_loglik,
)
from jaxsurvey.nonprob.mean_api import (
    doubly_robust,
    empirical_likelihood,
    impute,
    mean,
)

__all__ = [
    "Sample",
    "arrays",
    "doubly_robust",
    "empirical_likelihood",
    "fit",
    "ilr_loglik",
    "impute",
    "mean",
    "pseudo_loglik",
    "select",
    "stacked_loglik",
    "stacked_one_step_loglik",
]
