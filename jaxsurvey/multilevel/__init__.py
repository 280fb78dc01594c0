"""Two-level models under informative sampling, and Bayesian PPS cluster sampling."""

from jaxsurvey.multilevel import arrays
from jaxsurvey.multilevel.api import fit
from jaxsurvey.multilevel.arrays import Clustered
from jaxsurvey.multilevel.pps.api import population_mean

__all__ = ["Clustered", "arrays", "fit", "population_mean"]
