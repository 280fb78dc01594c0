"""Two-phase fits for `jit`, `vmap` and `grad`. They never raise on data."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxsurvey.core import newton
from jaxsurvey.core.columns import Columns
from jaxsurvey.core.density import Density
from jaxsurvey.core.errors import check_choice
from jaxsurvey.core.execution import jit
from jaxsurvey.core.fit_status import compute_fit_status
from jaxsurvey.core.newton import Matrix, Vector
from jaxsurvey.core.precision import require_float64
from jaxsurvey.core.status import Status
from jaxsurvey.core.student import compute_t_quantile
from jaxsurvey.designs.arrays import with_step
from jaxsurvey.designs.steps import Calibration, Step
from jaxsurvey.twophase.cohort import Cohort
from jaxsurvey.twophase.densities import Outcome
from jaxsurvey.twophase.likelihood import build_row_model
from jaxsurvey.twophase.methods import METHODS, apply_jackknife_rule, maximise_model
from jaxsurvey.twophase.variance import (
    Influence,
    Objective,
    Variance,
    compute_design_variance,
    compute_df,
    influence,
    second_phase,
)

__all__ = [
    "METHODS",
    "ArrayFit",
    "Influence",
    "Objective",
    "calibrated",
    "fit",
    "hausman",
    "influence",
    "second_phase",
]


class ArrayFit(eqx.Module):
    """The coefficients, any thresholds, and then the density's other parameters.

    If the fit failed, `ok` is false, `status` gives the cause, and the estimates and
    errors are NaN. `df` is infinite where the errors come from the information.
    """

    estimate: Vector
    se: Vector
    cov: Matrix
    ok: Bool[Array, ""]
    loglik: Array
    details: dict[str, Any]
    df: Vector
    status: Int[Array, ""]

    def confint(self, level: float = 0.95) -> dict[str, Vector]:
        """Return the "lower" and "upper" limits of t intervals."""
        margin = compute_t_quantile(level, self.df) * self.se
        return {"lower": self.estimate - margin, "upper": self.estimate + margin}


def _build_fit(
    cohort: Cohort,
    outcome: Outcome,
    theta: Vector,
    ok: Array,
    loglik: Array,
    variance: Variance,
    **details: Any,
) -> ArrayFit:
    variances = newton.get_diagonal(variance.cov)
    se, df = jnp.sqrt(variances), jnp.full(len(theta), jnp.inf)
    if variance.roots is not None:
        df = compute_df(variances, variance.roots)
    ok &= jnp.isfinite(se).all()
    estimate, se, cov = (
        jnp.where(ok, part, jnp.nan) for part in (theta, se, variance.cov)
    )
    details |= {"roots": variance.roots, "second_phase": variance.second_phase}
    details = {name: value for name, value in details.items() if value is not None}
    eta = (
        outcome.compute_predictors(theta, cohort.x) if outcome.density is None else 0.0
    )
    status = compute_fit_status(ok, [(cohort.x.T, cohort.complete_weights, eta)])
    status = jnp.where(details.get("weighted", True), status, int(Status.UNMET_CONTROL))
    return ArrayFit(estimate, se, cov, ok, loglik, details, df, status)


@partial(
    jit,
    static_argnames=(
        "method",
        "family",
        "link",
        "levels",
        "known",
        "errors",
        "with_influence",
    ),
)
def fit(
    cohort: Cohort,
    *,
    method: str = "weighted",
    family: str | Density = "gaussian",
    link: str | None = None,
    levels: int = 2,
    known: bool = False,
    errors: str = "usual",
    with_influence: bool = False,
    start: Vector | None = None,
) -> ArrayFit:
    """Fit a regression to a cohort of arrays; see `jaxsurvey.twophase.fit`.

    Parameters
    ----------
    cohort
        The data.
    method
        "complete", "weighted", "conditional", "estimated" or "profile".
    family, link, levels
        The outcome's distribution, and its number of categories.
    known
        Whether the selection probabilities are taken as known.
    errors
        "usual", or "jackknife" for the infinitesimal jackknife.
    with_influence
        Whether to add `details["influence"]`, which `hausman` needs.
    start
        Starting values, such as another method's estimates.

    Returns
    -------
    ArrayFit
        The parameters and their covariance.

    Raises
    ------
    SurveyError
        If an option is invalid, or double precision is off.
    """
    require_float64()
    check_choice("method", method, METHODS)
    check_choice("errors", errors, ("usual", "jackknife"))
    record, outcome = METHODS[method], Outcome.from_family(family, link, levels)
    cohort = jax.tree.map(jnp.asarray, cohort)
    maximum = record.maximise(cohort, outcome, known, start)
    ok = maximum.ok
    if record.needs_every_cell and not known:
        ok &= second_phase(cohort).ok
    rule = record.known_variance_rule if known else record.variance_rule
    rule = apply_jackknife_rule if errors == "jackknife" else rule
    return _build_fit(
        cohort,
        outcome,
        maximum.theta,
        ok,
        maximum.loglik,
        rule(maximum, cohort, outcome),
        influence=maximum.compute_influence() if with_influence else None,
        chances=maximum.event_probabilities if cohort.event_values is None else None,
    )


@partial(jit, static_argnames=("family", "link", "levels", "calibration", "r_errors"))
def calibrated(
    cohort: Cohort,
    auxiliaries: Float[Array, "rows auxiliaries"],
    totals: Float[Array, " auxiliaries"],
    *,
    family: str | Density = "gaussian",
    link: str | None = None,
    levels: int = 2,
    calibration: str = "raking",
    r_errors: bool = False,
) -> ArrayFit:
    """Fit with weights that are calibrated to the cells' sizes and to `totals`.

    Parameters
    ----------
    cohort, family, link, levels
        As for `fit`.
    auxiliaries, totals
        The measured rows' auxiliary variables, and their totals in the cohort.
    calibration
        "raking" or "linear".
    r_errors
        Whether the errors follow R's survey instead of the exact derivative.

    Returns
    -------
    ArrayFit
        The fit. Its `details` hold the "weights", and as "weighted" whether they meet
        the totals.
    """
    require_float64()
    check_choice("calibration", calibration, ("raking", "linear"))
    outcome = Outcome.from_family(family, link, levels)
    cohort = jax.tree.map(jnp.asarray, cohort)
    sizes = cohort.count_cells()[1].ravel()
    columns = Columns(
        auxiliaries.T, cohort.cell, jnp.arange(len(sizes))[None], len(sizes)
    )
    step = Step(
        Calibration(calibration, r_errors=r_errors), columns, jnp.append(sizes, totals)
    )
    design, _ = with_step(second_phase(cohort), step)
    weights = design.weights * cohort.expand_to_rows(cohort.compute_outcome_factors())
    theta, ok, loglik, inverse = maximise_model(
        build_row_model(cohort, outcome, weights), outcome.compute_start(cohort), cohort
    )
    variance = compute_design_variance(theta, inverse, cohort, outcome, design)
    return _build_fit(
        cohort,
        outcome,
        theta,
        ok & design.ok,
        loglik,
        variance,
        weights=weights,
        weighted=design.ok,
    )


@jit
def hausman(
    cohort: Cohort, efficient: ArrayFit, weighted: ArrayFit
) -> tuple[Array, Array]:
    """Test the difference between an efficient fit and the weighted one.

    Parameters
    ----------
    cohort
        The data of both fits.
    efficient, weighted
        Results of `fit` with `with_influence=True`.

    Returns
    -------
    tuple of Array
        The chi-square statistic and its degrees of freedom.
    """
    baseline = weighted.details["influence"]
    difference = jax.tree.map(jnp.subtract, efficient.details["influence"], baseline)
    root = jnp.linalg.cholesky(baseline.covariance(cohort))
    whiten = partial(jax.scipy.linalg.solve_triangular, root, lower=True)
    values, vectors = jnp.linalg.eigh(whiten(whiten(difference.covariance(cohort)).T))
    distance = whiten(efficient.estimate - weighted.estimate) @ vectors
    # Directions in which the two fits nearly coincide have nothing to test.
    is_tested = values > 0.01
    return jnp.where(is_tested, distance**2 / values, 0.0).sum(), is_tested.sum()
