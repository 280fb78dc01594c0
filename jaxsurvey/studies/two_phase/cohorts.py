"""Cohorts with y = effect x + e, whose x is measured more often if |y| > 1.4."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray
from scipy.special import ndtr

from jaxsurvey import sampling
from jaxsurvey.core.vectorised_log import log1p
from jaxsurvey.twophase import Cohort, Plan, condense

CUTS = np.array([-1.4, 1.4])
FRACTIONS = {"tails": (0.5, 0.0625, 0.5), "mild": (0.25, 0.125, 0.25)}
_PANEL_EDGES = np.array([-2.8, -1.4, 0.0, 1.4, 2.8])
_NODES_PER_PANEL = 5


class CohortParameters(NamedTuple):
    """`is_skewed` makes e exponential. `fractions` has a row for each stratum."""

    effect: Any
    fractions: Any
    is_skewed: Any


def build_parameters(effect: float, sampling: str, fault: str) -> CohortParameters:
    fractions = [np.array(FRACTIONS[sampling])]
    if fault == "predictive_stratum":
        fractions.append(fractions[0][::-1] / 2)
    return CohortParameters(effect, np.array(fractions), fault == "skewed_errors")


def compute_sample_share(parameters: CohortParameters) -> float:
    """Compute the expected share of measured rows under normal errors.

    Exponential errors put fewer rows in the tails, so the share is a bound for them.
    """
    tail_share = 2 * ndtr(CUTS[0] / np.hypot(1, parameters.effect))
    tail_fraction, middle_fraction, _ = parameters.fractions.mean(0)
    return tail_share * tail_fraction + (1 - tail_share) * middle_fraction


def compute_asymptotic_errors(
    effect: float, fractions: Any, size: int
) -> dict[str, list[float]]:
    """Compute each method's standard errors, by Gauss-Hermite quadrature over x."""
    x, weights = np.polynomial.hermite_e.hermegauss(20)
    truth = {"Intercept": 0.0, "x": effect, "log_sigma": 0.0}
    plan = Plan(
        "x", {"x": x, "w": weights}, truth, size=size, cuts=list(CUTS), weights="w"
    )
    errors = plan.standard_errors(fractions)
    return {str(name): row.tolist() for name, row in errors.iterrows()}


def draw_cohort(
    key: PRNGKeyArray, parameters: CohortParameters, size: int, row_count: int
) -> tuple[Cohort, Any, dict[str, Any]]:
    """Return the cohort, whether its sample fits in `row_count` rows, and its data."""
    normal_key, exponential_key, sampling_key = jax.random.split(key, 3)
    stratum_count, panel_count = len(parameters.fractions), len(_PANEL_EDGES) + 1
    x, normal, *noise = jax.random.normal(normal_key, (1 + stratum_count, size))
    uniform = jax.random.uniform(exponential_key, (size,))
    exponential = log1p(uniform / (1 - uniform))
    y = parameters.effect * x + jnp.where(parameters.is_skewed, exponential - 1, normal)
    y = jax.lax.optimization_barrier(y)  # or each use draws it again
    outcome_class, panel = (
        sum(y > cut for cut in cuts) for cuts in (CUTS, _PANEL_EDGES)
    )
    stratum = 1 * (y + noise[0] > 0) if noise else jnp.zeros(size, int)
    probability = parameters.fractions[stratum, outcome_class]
    sample = sampling.poisson(sampling_key, probability, rows=row_count)
    rows, frequencies = sample.units, jnp.sign(sample.weight)
    values, counts = condense(
        y,
        jnp.ones(size).at[rows].add(-frequencies),
        stratum * panel_count + panel,
        stratum_count * panel_count,
        _NODES_PER_PANEL,
    )
    cohort = Cohort(
        jnp.stack([jnp.ones(row_count), x[rows]]).T,
        y[rows],
        stratum[rows],
        jnp.asarray(outcome_class)[rows],
        frequencies,
        CUTS,
        counts.reshape(stratum_count, -1),
        values.reshape(stratum_count, -1),
        np.tile(np.arange(3).repeat(2 * _NODES_PER_PANEL), (stratum_count, 1)),
        parameters.fractions,
    )
    data = {"x": x[rows], "y": y[rows], "weight": sample.weight, "cohort_y": y}
    return cohort, sample.ok, data
