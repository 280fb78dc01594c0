"""Pseudo empirical likelihood (Wu and Rao 2006) and its posterior (Rao, Wu 2010)."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array
lazy import numpyro
lazy from numpyro.distributions import Uniform
lazy from scipy.optimize import brentq

from jaxsurvey.core.errors import (
    ConvergenceError,
    DataError,
    check_choice,
    check_seed,
    positive,
)
from jaxsurvey.core.execution import create_key, jit
from jaxsurvey.core.padding import compute_padded_length, pad
from jaxsurvey.core.precision import float64
from jaxsurvey.descriptive.empirical_solver import (
    Constraints,
    compute_residuals,
    maximize_likelihood,
)
from jaxsurvey.designs.controls import Controls, Targets
from jaxsurvey.designs.design import Design
from jaxsurvey.designs.selection import Selection
from jaxsurvey.designs.variance import estimate_variance
from jaxsurvey.tables.estimate import (
    Estimate,
    Posterior,
    compute_t_quantile,
)
from jaxsurvey.tables.frames import cross_columns
lazy from jaxsurvey.core.mcmc import diagnose, nuts

_POSTERIOR_DEVIANCE = 40.0  # in deviance; the mass beyond is about 1e-10


class Problem(NamedTuple):
    """The constraints on the weights, and the ratio's two variables."""

    constraints: Constraints
    y: Any
    x: Any


@jit
def profile_loglik(theta: Any, problem: Problem) -> Array:
    """The maximum, per row, when sum p (y - theta x) = 0 joins the constraints."""
    constraints, y, x = problem
    numeric = jnp.concatenate([constraints.x.numeric, (y - theta * x)[None]])
    extended = constraints._replace(
        x=replace(constraints.x, numeric=numeric),
        means=jnp.append(constraints.means, 0.0),
    )
    return maximize_likelihood(extended)[0]


def posterior_model(
    problem: Problem, effective_rows: Any, lower: Any, upper: Any
) -> None:
    """The NumPyro model: a flat prior, and the profile at the effective sample size."""
    theta = numpyro.sample("theta", Uniform(lower, upper))
    numpyro.factor("profile", effective_rows * profile_loglik(theta, problem))


class Profile(Estimate):
    """An estimate whose intervals invert the likelihood ratio; `p` and `deff` too."""

    def __init__(
        self, name: str, selection: Selection, problem: Problem, df: float | None
    ) -> None:
        design = selection.design
        constraints, y, x = self._problem = problem
        a, (self._best, p) = constraints.a, maximize_likelihood(constraints)
        if not np.isfinite(self._best):
            raise ConvergenceError(
                "No positive weights meet `means`: "
                "they lie outside the sample's convex hull."
            )
        if p @ x == 0:
            raise DataError("The denominator is zero.")
        estimate, rows = p @ y / (p @ x), np.count_nonzero(a)
        residuals = compute_residuals(constraints, y - estimate * x)
        record = estimate_variance(
            design,
            row_mask=selection.inside,
            estimate=estimate,
            derivatives=residuals[None] / (design.weighting.weights.sum() * (p @ x)),
            loadings=[selection.inside],
            allow_for_skewness=False,
        )
        variance = record.variances()[0] * (p @ x) ** 2
        residual_variance = a @ residuals**2
        self.deff = (
            variance * rows / residual_variance if residual_variance > 0 else np.nan
        )
        self.p = pd.Series(p[: len(design.table)], design.table.index, name="p")
        self.effective_rows = residual_variance / variance if variance > 0 else np.inf
        super().__init__(
            pd.Series({name: estimate}),
            record,
            df=df,
            title="Pseudo empirical likelihood",
            notes=selection.notes,
        )

    @float64
    def invert_deviance(self, deviance: float) -> tuple[float, float]:
        """Where the scaled likelihood ratio statistic first passes `deviance`."""
        centre, se = self.estimate.item(), self.se.item()
        if np.isnan(deviance):
            return np.nan, np.nan

        def compute_excess(errors: float) -> float:
            loss = self._best - float(
                profile_loglik(centre + errors * se, self._problem)
            )
            return min(2 * self.effective_rows * loss, 1e3 * deviance) - deviance

        def find_limit(side: int) -> float:
            far = next(
                (side * 2.0**k for k in range(60) if compute_excess(side * 2.0**k) > 0),
                None,
            )
            return (
                side * np.inf
                if far is None
                else centre + se * brentq(compute_excess, 0, far, xtol=1e-10)
            )

        return (
            (centre, centre)
            if se <= 1e-14 * abs(centre)
            else (find_limit(-1), find_limit(1))
        )

    def _limits(self, level: float) -> tuple[Any, Any]:
        return self.invert_deviance(compute_t_quantile(level, self.df.item()) ** 2)


@float64
def empirical_likelihood(
    design: Design,
    y: Any,
    x: Any = None,
    *,
    means: Targets | None = None,
    method: str = "profile",
    df: float | None = None,
    seed: int = 1,
    missing: str = "error",
) -> Profile | Posterior:
    """The mean of `y`, or its ratio to `x`, with an interval that follows the data.

    `means` gives known population means, or shares by level. Strata keep their
    shares of the weight. With `method="bayes"` the result is a posterior. The ratio
    is referred to F with `df`, by default the design's; infinity gives chi-square.
    """
    check_choice("method", method, ("profile", "bayes"))
    if df not in (None, np.inf):
        positive("df", df)
    selection = Selection(design, missing)
    design = selection.design
    table = design.table
    rows = design.weighting.rows
    denominator = 1.0 if x is None else selection.get_numbers(x, "x")
    numerator, weights = selection.get_numbers(y, "y"), design.weighting.weights
    if (weights < 0).any():
        raise DataError("Empirical likelihood cannot use negative weights.")
    a, controls = weights / weights.sum(), Controls(rows)
    controls.size = 1.0  # the strata's shares add up to it
    controls.add(table, means or {}, a != 0)
    stratum = np.zeros(len(table), np.int32)
    if design.strata:
        stratum = cross_columns(table, tuple(design.strata), a != 0).codes
    shares = np.bincount(stratum, a, compute_padded_length(int(stratum.max()) + 1))
    constraints = Constraints(
        pad(a, rows, 0),
        pad(stratum, rows, 0),
        shares,
        controls.columns(),
        np.array(controls.totals) - controls.shifts,
    )
    problem = Problem(
        constraints,
        pad(numerator, rows, 0),
        pad(1.0 * selection.inside * denominator, rows, 0),
    )
    name = table.resolve(y, "y")[1]
    profile = Profile(name, selection, problem, df)
    if method == "profile":
        return profile
    lower, upper = profile.invert_deviance(_POSTERIOR_DEVIANCE)
    if not 0 < upper - lower < np.inf:
        raise DataError(
            f"{name!r} has no posterior: its likelihood is a point, or unbounded."
        )
    chains = nuts(
        posterior_model,
        create_key(check_seed(seed)),
        problem,
        profile.effective_rows,
        lower,
        upper,
    )
    return Posterior(
        name, np.asarray(chains.draws["theta"]).ravel(), diagnose(chains, name)
    )
