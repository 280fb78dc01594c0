"""Asymptotic errors of a two-phase design, and the sample that minimises one.

The estimators' own variance formulas are applied to the expected cohort, whose rows
are quadrature points with fractional frequencies.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
lazy from scipy.optimize import minimize

from jaxsurvey.core.density import Density
from jaxsurvey.core.errors import (
    ConvergenceError,
    SurveyError,
    check_choice,
    check_count,
    positive,
)
from jaxsurvey.core.execution import jit
from jaxsurvey.core.precision import float64
from jaxsurvey.designs.design import as_list
from jaxsurvey.tables import formulas, outcomes
from jaxsurvey.tables.frames import Frame, Table, cross_columns
from jaxsurvey.twophase import methods, profile
from jaxsurvey.twophase.cohort import Cohort
from jaxsurvey.twophase.densities import Outcome
from jaxsurvey.twophase.design import (
    build_cell_index,
    convert_cuts,
    convert_numbers,
    format_classes,
)
from jaxsurvey.twophase.variance import influence

METHODS = {  # the estimator, and whether it takes the probabilities as known
    "weighted_known": ("weighted", True),
    "weighted": ("weighted", False),
    "conditional_known": ("conditional", True),
    "conditional": ("conditional", False),
    "estimated": ("estimated", False),
    "profile_counts": ("profile", False),
    "profile": ("profile", False),
}
_MAX_VALUES, _NODES_PER_PANEL = 30_000_000, 6


@partial(jit, static_argnums=(0, 1))
def _compute_variances(
    name: str, outcome: Outcome, theta: jax.Array, whole: Cohort, fractions: jax.Array
) -> jax.Array:
    """`whole` counts each row as measured and unmeasured; `fractions` split it."""
    method, known = METHODS[name]
    fractions = fractions.reshape(whole.stratum_count, -1)
    assert whole.event_class is not None
    event_fractions = jnp.take_along_axis(fractions, whole.event_class, 1)
    cohort = whole._replace(
        frequency_weights=whole.frequency_weights * fractions.ravel()[whole.cell],
        unmeasured_counts=whole.unmeasured_counts * (1 - event_fractions),
        probability=fractions,
    )
    if name == "profile_counts":
        cohort = cohort.by_class()
    record = methods.METHODS[method]
    if record.build_model is None:
        log_masses = jnp.log(profile.compute_conditional_masses(theta, cohort, outcome))
        point = profile.evaluate_profile(theta, log_masses, cohort, outcome)
        return jnp.diag(methods.invert_information(point.information))
    information = record.build_model(cohort, outcome, known).differentiate(theta)[2]
    inverse = methods.invert_information(information)
    objective = record.build_objective(outcome, known)
    return jnp.diag(influence(objective, cohort, theta, inverse).covariance(cohort))


@partial(jit, static_argnums=(0, 1))
def _differentiate_log_variance(
    name: str, outcome: Outcome, theta: Any, whole: Cohort, fractions: Any, index: Any
) -> tuple[jax.Array, jax.Array]:
    def compute_log_variance(fractions: jax.Array) -> jax.Array:
        return jnp.log(
            _compute_variances(name, outcome, theta, whole, fractions)[index]
        )

    return jax.value_and_grad(compute_log_variance)(fractions)


@partial(jit, static_argnums=0)
def _compute_densities(outcome: Outcome, eta: Any, y: Any) -> jax.Array:
    return jnp.exp(outcome.loglik(eta, y))


_compute_predictors = jit(Outcome.compute_predictors, static_argnums=0)


def _check_node_count(points: float, rows: int) -> float:
    maximum = int(_MAX_VALUES / points / points)
    if rows > maximum:
        raise SurveyError(
            f"This model's outcomes need {points:,.0f} points, which leaves room for "
            f"at most {maximum:,} rows of covariates."
        )
    return points


def _compute_nodes(edges: np.ndarray, width: float) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre points and weights, on panels that end at the edges."""
    points, weights = np.polynomial.legendre.leggauss(_NODES_PER_PANEL)
    ends = [
        np.linspace(a, b, int((b - a) / width) + 2)[:-1] for a, b in pairwise(edges)
    ]
    starts = np.concatenate(ends)[:, None]
    halves = np.diff(starts, append=edges[-1], axis=0) / 2
    return (starts + halves * (1 + points)).ravel(), (halves * weights).ravel()


class Plan:
    """A model of a cohort, from which to plan its second phase.

    Parameters
    ----------
    predictors, covariates
        The right side of the formula, and rows that represent the cohort's covariates.
    parameters
        The true values, by the names that a fit's `parameters` has.
    size
        The number of rows in the cohort.
    family, link, cuts, strata
        As for `fit` and `Design`.
    weights
        A column of the rows' relative frequencies.
    levels
        The number of categories, which count from zero.
    span
        For a `Density` of your own, the range that holds its outcomes.

    Raises
    ------
    SurveyError
        If `parameters` does not match the model, or the quadrature is too large.

    Examples
    --------
    >>> truth = {"Intercept": -2, "x": 1}
    >>> plan = Plan("x", {"x": [-1, 0, 1]}, truth, size=1000, family="binomial")
    >>> plan.cells.round().tolist()
    [855.0, 145.0]
    """

    @float64
    def __init__(
        self,
        predictors: str,
        covariates: Frame,
        parameters: Mapping[str, float] | pd.Series,
        *,
        size: float,
        family: str | Density = "gaussian",
        link: str | None = None,
        cuts: Sequence[float] | None = None,
        strata: str | Sequence[str] | None = None,
        weights: str | None = None,
        levels: int = 2,
        span: tuple[float, float] | None = None,
    ) -> None:
        table, self._outcome = (
            Table(covariates),
            Outcome.from_family(family, link, check_count("levels", levels, 2)),
        )
        outcome, rows = self._outcome, np.ones(len(table), bool)
        encoder, columns = formulas.Encoder.fit(
            formulas.parse_predictors(predictors), table, rows
        )
        names = outcomes.name_coefficients(
            outcome.family, encoder.names, pd.RangeIndex(levels), np.eye(len(columns))
        )[0]
        self._names = [*names, *outcome.extra]
        x = np.array(columns)[min(outcome.family.thresholds, 1) :].T
        is_named = isinstance(parameters, Mapping | pd.Series)
        if not is_named or set(parameters.keys()) != set(self._names):
            raise SurveyError(f"`parameters` must give exactly {self._names}.")
        self._theta = convert_numbers(
            "parameters", [parameters[n] for n in self._names]
        )
        if not np.isfinite(self._theta).all():
            raise SurveyError(f"`parameters` must be finite, not {dict(parameters)}.")
        stratum, labels = (
            cross_columns(table, tuple(as_list(strata)), rows)
            if strata
            else (0 * rows, None)
        )
        masses = table.positive(weights) if weights else 1.0 * rows
        masses = masses * positive("size", size) / masses.sum()

        eta = _compute_predictors(outcome, self._theta, x)
        if (cuts is None) != (outcome.density is None):
            raise SurveyError(
                "A numeric outcome needs `cuts`, and categories take none."
            )
        if cuts is None:
            y = np.arange(levels)
            steps = 1.0
            bounds = np.eye(levels)
            classes = pd.RangeIndex(levels)
            node_class = y
        else:
            bounds = convert_cuts(cuts)
            y, steps = self._compute_outcome_nodes(family, eta, bounds, span)
            node_class, classes = np.searchsorted(bounds, y), format_classes(bounds)
        _check_node_count(len(y), len(table))
        row, node = np.divmod(np.arange(len(table) * len(y)), len(y))
        density = _compute_densities(outcome, eta[:, row], 1.0 * y[node])
        frequencies = (
            masses[:, None] * density.reshape(len(table), -1) * steps
        ).ravel()
        if not abs((covered := frequencies.sum() / masses.sum()) - 1) < 1e-3:
            raise SurveyError(
                f"The outcomes' probabilities add up to {covered:.4g}. Thresholds must "
                "increase, and a `Density` must integrate to one over its `span`."
            )
        counts = np.bincount(stratum[row] * len(y) + node, frequencies).reshape(
            -1, len(y)
        )
        events = (np.broadcast_to(each, counts.shape) for each in (1.0 * y, node_class))
        self._whole = Cohort(
            x[row],
            1.0 * y[node],
            stratum[row],
            node_class[node],
            frequencies,
            bounds,
            counts,
            *events,
        )
        self.cells = pd.Series(
            np.bincount(self._whole.cell, frequencies),
            build_cell_index(labels, classes.rename("class")),
            name="cohort",
        )

    def _compute_outcome_nodes(
        self, family: Any, eta: np.ndarray, cuts: np.ndarray, span: Any
    ) -> tuple[np.ndarray, Any]:
        if family == "poisson":
            largest_mean = np.exp(min(eta.max(), 50))
            count = (
                max(
                    largest_mean + 8 * np.sqrt(largest_mean) + 10,
                    cuts.max(initial=0) + 2,
                )
                // 1
            )
            return np.arange(_check_node_count(count, eta.shape[1])), 1.0
        if family == "gaussian":
            sigma = np.exp(self._theta[-1])
            span = (eta[0].min() - 6 * sigma, eta[0].max() + 6 * sigma)
            width = 2 * sigma
        elif span is None:
            raise SurveyError("A `Density` of your own needs `span`.")
        else:
            width = (span[1] - span[0]) / 20
        if len(cuts) and not span[0] < cuts[0] <= cuts[-1] < span[1]:
            raise SurveyError(
                "`cuts` must lie within the outcomes' range, "
                f"{span[0]:.4g} to {span[1]:.4g}."
            )
        _check_node_count(_NODES_PER_PANEL * (span[1] - span[0]) / width, eta.shape[1])
        return _compute_nodes(np.r_[span[0], cuts, span[1]], width)

    @float64
    def standard_errors(self, fractions: Any) -> pd.DataFrame:
        """Compute each method's asymptotic standard errors.

        Parameters
        ----------
        fractions
            The share of each of the `cells` that is measured, or one share for all.

        Returns
        -------
        DataFrame
            A row for each method and a column for each parameter. A method that needs
            weights has NaN if a fraction is zero.
        """
        values = convert_numbers("fractions", fractions)
        if (
            len(values) not in (1, len(self.cells))
            or not ((values >= 0) & (values <= 1)).all()
        ):
            raise SurveyError(
                f"`fractions` must be one or {len(self.cells)} numbers from 0 to 1."
            )
        shares, errors = np.broadcast_to(values, len(self.cells)), {}
        for name, (method, _) in METHODS.items():
            if shares.all() or method in ("conditional", "profile"):
                errors[name] = np.sqrt(
                    _compute_variances(
                        name, self._outcome, self._theta, self._whole, shares
                    )
                )
        return pd.DataFrame(errors, self._names).T.reindex(list(METHODS))

    def efficiency(self, fractions: Any) -> pd.DataFrame:
        """Divide the profile variance by each method's; see `standard_errors`."""
        errors = self.standard_errors(fractions)
        return (errors.loc["profile"] / errors) ** 2

    @float64
    def allocate(
        self, n: int, parameter: str, *, method: str = "weighted", minimum: int = 5
    ) -> pd.DataFrame:
        """Allocate phase two to the cells, to minimise one parameter's variance.

        Parameters
        ----------
        n
            The number of rows to measure.
        parameter, method
            The parameter's name, and a row of `standard_errors`.
        minimum
            The smallest sample in a cell.

        Returns
        -------
        DataFrame
            Each cell's expected size, the rows to `measure`, and their `fraction`.

        Raises
        ------
        ConvergenceError
            If the optimiser fails.
        """
        check_choice("method", method, METHODS)
        check_choice("parameter", parameter, self._names)
        sizes, index = self.cells.to_numpy(), self._names.index(parameter)
        upper = np.floor(sizes)
        lower = np.minimum(check_count("minimum", minimum), upper)
        n = check_count("n", n, int(lower.sum()), int(upper.sum()))

        def compute_loss(shares: np.ndarray) -> tuple[Any, np.ndarray]:
            fractions = np.clip(n * shares / sizes, 1e-9, 1 - 1e-9)
            loss, gradient = _differentiate_log_variance(
                method, self._outcome, self._theta, self._whole, fractions, index
            )
            return loss, gradient * n / sizes

        solution = minimize(
            compute_loss,
            (
                lower
                + (upper - lower) * (n - lower.sum()) / max((upper - lower).sum(), 1)
            )
            / n,
            jac=True,
            bounds=np.c_[lower, upper] / n,
            constraints={"type": "eq", "fun": lambda shares: shares.sum() - 1},
            method="SLSQP",
            options={"ftol": 1e-12, "maxiter": 1000},
        )
        if not solution.success:
            raise ConvergenceError(
                f"The search for an allocation failed: {solution.message}."
            )
        exact = np.clip(n * solution.x, lower, upper)
        counts = np.floor(exact + 1e-6)
        counts[np.argsort(counts - exact)[: n - int(counts.sum())]] += 1
        return self.cells.to_frame().assign(
            measure=counts.astype(int), fraction=counts / sizes
        )
