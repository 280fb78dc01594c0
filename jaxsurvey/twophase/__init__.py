"""Regression from two-phase and outcome-dependent samples."""

from jaxsurvey.core.density import Density
from jaxsurvey.twophase import arrays
from jaxsurvey.twophase.api import fit
from jaxsurvey.twophase.cohort import Cohort
from jaxsurvey.twophase.design import Design
from jaxsurvey.twophase.planning import Plan
from jaxsurvey.twophase.quadrature import condense

__all__ = ["Cohort", "Density", "Design", "Plan", "arrays", "condense", "fit"]
