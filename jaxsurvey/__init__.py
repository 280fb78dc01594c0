"""Survey estimation and fast Monte Carlo studies on JAX.

Exports load on first use, so that `jaxsurvey --help` does not wait for JAX.
"""

lazy from importlib.metadata import version as _version

from jaxsurvey.core.errors import (
    ConvergenceError,
    DataError,
    SurveyError,
    SurveyWarning,
)
lazy from jaxsurvey import (
    allocation,
    descriptive,
    designs,
    examples,
    multilevel,
    nonprob,
    sampling,
    simulation,
    smallarea,
    studies,
    survival,
    twophase,
)
lazy from jaxsurvey.core.density import Density
lazy from jaxsurvey.core.execution import use_tier
lazy from jaxsurvey.descriptive.association import chisq_test
lazy from jaxsurvey.descriptive.comparisons import compare_means, compare_ranks
lazy from jaxsurvey.descriptive.covariances import (
    estimate_correlation,
    estimate_covariance,
)
lazy from jaxsurvey.descriptive.empirical import empirical_likelihood
lazy from jaxsurvey.descriptive.goodness_of_fit import cell_frequency_test
lazy from jaxsurvey.descriptive.imputation import pool_imputations
lazy from jaxsurvey.descriptive.inequality import estimate_gini, estimate_poverty_rate
lazy from jaxsurvey.descriptive.likelihood import maximize, solve
lazy from jaxsurvey.descriptive.model_comparison import compare_models
lazy from jaxsurvey.descriptive.nonresponse import nonresponse_cells
lazy from jaxsurvey.descriptive.posterior import sample_posterior
lazy from jaxsurvey.descriptive.quantiles import quantile
lazy from jaxsurvey.descriptive.regression import glm
lazy from jaxsurvey.descriptive.standardization import standardize_mean
lazy from jaxsurvey.descriptive.summaries import mean, proportion, ratio, total
lazy from jaxsurvey.descriptive.summary_table import summarize_variables
lazy from jaxsurvey.descriptive.tabulation import tabulate
lazy from jaxsurvey.designs.design import Design
lazy from jaxsurvey.designs.stacking import stack_designs
lazy from jaxsurvey.tables.files import read
lazy from jaxsurvey.tables.frames import Table

__all__ = [
    "ConvergenceError",
    "DataError",
    "Density",
    "Design",
    "SurveyError",
    "SurveyWarning",
    "Table",
    "allocation",
    "cell_frequency_test",
    "chisq_test",
    "compare_means",
    "compare_models",
    "compare_ranks",
    "descriptive",
    "designs",
    "empirical_likelihood",
    "estimate_correlation",
    "estimate_covariance",
    "estimate_gini",
    "estimate_poverty_rate",
    "examples",
    "glm",
    "maximize",
    "mean",
    "multilevel",
    "nonprob",
    "nonresponse_cells",
    "pool_imputations",
    "proportion",
    "quantile",
    "ratio",
    "read",
    "sample_posterior",
    "sampling",
    "simulation",
    "smallarea",
    "solve",
    "stack_designs",
    "standardize_mean",
    "studies",
    "summarize_variables",
    "survival",
    "tabulate",
    "total",
    "twophase",
    "use_tier",
]


def __getattr__(name: str) -> str:
    if name == "__version__":
        return _version("jaxsurvey")
    raise AttributeError(f"module 'jaxsurvey' has no attribute {name!r}")
