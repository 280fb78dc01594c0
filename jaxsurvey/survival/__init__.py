"""Cox regression, Kaplan-Meier curves and the log-rank test on a survey design."""

from jaxsurvey.survival.api import compare_survival, estimate_survival, fit_cox
from jaxsurvey.survival.results import CoxFit, SurvivalCurves

__all__ = [
    "CoxFit",
    "SurvivalCurves",
    "compare_survival",
    "estimate_survival",
    "fit_cox",
]
