"""Generalised linear models on a design."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxsurvey.core import linear
from jaxsurvey.core.density import Density
from jaxsurvey.core.errors import ConvergenceError, SurveyError, check_choice
from jaxsurvey.core.execution import jit
from jaxsurvey.core.families import Family
from jaxsurvey.core.linear import Regression
from jaxsurvey.core.newton import is_regular, solve_symmetric
from jaxsurvey.core.padding import compute_padded_length, pad
from jaxsurvey.core.precision import float64
from jaxsurvey.core.status import Status
from jaxsurvey.core.tracing import (
    get_namespace,
    is_traced,
    may_hold,
)
from jaxsurvey.descriptive import arrays
from jaxsurvey.descriptive.density_family import DensityFamily, replace_family
from jaxsurvey.designs.checks import fail_if
from jaxsurvey.designs.derivatives import RowProducts
from jaxsurvey.designs.design import Design
from jaxsurvey.designs.selection import Selection
from jaxsurvey.designs.variance import estimate_variance
from jaxsurvey.tables import formulas, outcomes
from jaxsurvey.tables.estimate import Coefficients, Estimate, LazyCovariance
from jaxsurvey.tables.frames import Frame, Table
from jaxsurvey.tables.traced import build_series
lazy from jaxsurvey.descriptive.margins import Margins, estimate_margins


class GLMSpecification(NamedTuple):
    """A model in centred columns. Its coefficients are `back @ theta + shift`."""

    family: Family
    data: Regression
    weights: np.ndarray
    encoder: formulas.Encoder
    levels: pd.Index | None
    offset: Any
    columns: list[int]  # of the encoder's, that the model uses
    names: list[str]
    back: np.ndarray
    shift: np.ndarray


class GLMFit(Coefficients):
    """A fitted regression, with its `design`, its specification `model`, and `theta`.

    `theta` holds the coefficients of the centred columns in `model.data`.
    """

    def __init__(
        self,
        design: Design,
        model: GLMSpecification,
        theta: np.ndarray,
        covariance: LazyCovariance,
        **details: Any,
    ) -> None:
        super().__init__(
            build_series(model.back @ theta + model.shift, model.names, "estimate"),
            covariance,
            **details,
        )
        self.design, self.model, self.theta = design, model, theta

    def __getstate__(self) -> dict[str, Any]:
        if isinstance(self.model.family, DensityFamily):  # it may lose its functions
            return super().__getstate__() | {"loglik": self.loglik}
        return super().__getstate__()

    @property
    def event(self) -> Any:
        """The outcome level whose probability a binomial fit models; otherwise None."""
        if self.model.family.name != "binomial":
            return None
        return 1 if self.model.levels is None else self.model.levels[1]

    @property
    def reference_levels(self) -> dict[str, Any]:
        """The level that each categorical predictor's coefficients compare with."""
        return dict(self.model.encoder.reference_levels)

    def estimate_margins(
        self, variable: str, *, at: Any = None, by: Any = None, missing: str = "error"
    ) -> Margins:
        """Estimate predictive margins; see `descriptive.margins.estimate_margins`."""
        return estimate_margins(self, variable, at=at, by=by, missing=missing)

    def _places(self, label: Hashable) -> list[int]:
        model = self.model
        own = [
            model.columns.index(j)
            for j in model.encoder.terms.get(str(label), ())
            if j in model.columns
        ]
        every = [
            k * len(model.columns) + j
            for k in range(model.family.predictors)
            for j in own
        ]
        return every or super()._places(label)

    @cached_property
    @float64
    def loglik(self) -> float:
        """The weighted log-likelihood, with any dispersion estimated by moments."""
        model = self.model
        loglik = _loglik(model.family, self.theta, model.data, model.weights)
        return loglik if is_traced(loglik) else float(loglik)

    @float64
    def predict(
        self, data: Frame, *, scale: str = "response", offset: Any = None
    ) -> Estimate:
        """The expected outcome or each category's chance; or the "link" predictor."""
        check_choice("scale", scale, ("response", "link"))
        model, table = self.model, Table(data, "the new data")
        columns, rows = model.encoder.encode(table), len(table)
        rows = rows if is_traced(self.theta) else compute_padded_length(rows)
        if offset is None and not isinstance(model.offset, str | None):
            raise SurveyError(
                "The model's offset was given as values, so pass `offset` too."
            )
        shift = outcomes.encode_offset(
            model.offset if offset is None else offset,
            table,
            np.ones(len(table), bool),
            rows,
        )
        x = pad(get_namespace(columns).stack([columns[j] for j in model.columns]), rows)
        found = _predict(
            model.family, scale == "link", self.estimate.to_numpy(), x, shift
        )
        index = table.index
        values, jacobian = (part[: len(table)] for part in found)
        if values.shape[1] > 1:
            assert model.levels is not None
            index = pd.MultiIndex.from_product(
                [index, model.levels[-values.shape[1] :]]
            )
        return Estimate(
            build_series(values.ravel(), index),
            self.covariance_record.combine(jacobian.reshape(values.size, -1)),
            title="Prediction",
        )


@partial(jit, static_argnums=(0, 1))
def _predict(
    family: Family, link: bool, theta: jax.Array, x: jax.Array, offset: Any
) -> tuple[jax.Array, jax.Array]:
    def values(theta: jax.Array) -> jax.Array:
        eta = linear.predictors(family, theta, x, offset)
        return (eta[: family.predictors] if link else family.mean(eta)).T

    return values(theta), jax.jacfwd(values)(theta)


def dispersion(
    family: Family, mean: jax.Array, y: jax.Array, weights: jax.Array
) -> jax.Array:
    if family.name not in ("gaussian", "gamma"):
        return jnp.ones(())
    return (
        jnp.where(
            weights != 0, weights * (y - mean) ** 2 / family.variance(mean), 0.0
        ).sum()
        / weights.sum()
    )


def estimate_dispersion(family: Family, eta: Any, y: Any, weights: Any) -> Any:
    """As `dispersion`, from the predictors. A `Density` need not have a mean."""
    if isinstance(family, DensityFamily):
        return jnp.ones(())
    return dispersion(family, family.mean(eta)[0], y, weights)


@partial(jit, static_argnums=0)
def _loglik(
    family: Family, theta: jax.Array, data: Regression, weights: jax.Array
) -> jax.Array:
    eta = linear.predictors(family, theta, data.x, data.offset)
    each = family.log_density(
        eta, estimate_dispersion(family, eta, data.y, weights), data.y
    )
    return jnp.where(weights != 0, weights * each, 0.0).sum()


def build_model(
    selection: Selection, formula: str, family: str, link: str | None, offset: Any
) -> GLMSpecification:
    design, table = selection.design, selection.design.table
    outcome, predictors = formulas.parse_model_formula(formula)
    Family.named(family, link)
    for part in (outcome, predictors, *[offset] * isinstance(offset, str)):
        selection.require(table, formulas.list_variables(part, table))
    used, rows = selection.inside, design.weighting.rows
    y, levels = outcomes.encode_outcome(
        family, *formulas.evaluate_outcome(outcome, table, used), used
    )
    model = Family.named(family, link, 2 if levels is None else len(levels))
    encoder, columns = formulas.Encoder.fit(predictors, table, used)
    intercept = encoder.intercept
    x, back = formulas.build_centred_matrix(columns, used, rows, intercept)
    names, back = outcomes.name_coefficients(model, encoder.names, levels, back)
    first, level = min(model.thresholds, 1), 0.0
    x, kept = x[first:], list(range(first, len(x)))
    if model.link == "identity" and intercept is not None and not is_traced(y):
        level = y[:: max(1, len(y) // 1000)].mean()
    data = Regression(
        x, pad(y - level, rows), outcomes.encode_offset(offset, table, used, rows)
    )
    weights = pad(design.weighting.weights * used, rows, 0)
    return GLMSpecification(
        model,
        data,
        weights,
        encoder,
        levels,
        offset,
        kept,
        names,
        back,
        level * np.eye(len(back))[0],
    )


def _explain(model: GLMSpecification, formula: str) -> SurveyError:
    x = np.asarray(model.data.x)[:, model.weights != 0]
    x = np.concatenate([np.ones((min(model.family.thresholds, 1), x.shape[1])), x])
    cause = (
        "The predictors may separate the outcomes, perhaps within one category: merge "
        "it, or use fewer terms."
    )
    if (model.family.name, model.family.link) == ("binomial", "log"):
        cause = (
            "The maximum may lie where a fitted probability reaches 1. Use "
            'family="poisson", or a logistic model and '
            "estimate_margins(...).compute_ratios()."
        )
    return formulas.find_redundancy_error(x, model.encoder.names) or ConvergenceError(
        f"{formula!r} has no finite fit. {cause}"
    )


@partial(jit, static_argnums=0)
def _fit_and_linearise(
    family: Family, data: Regression, weights: Any, back: Any
) -> tuple[Any, ...]:
    """Return the fit, and the factors of its derivatives in the weights."""
    theta, ok, hessian = arrays.fit_regression(family, data, weights)
    transform = solve_symmetric(hessian, back.T).T
    return (
        theta,
        ok,
        *arrays.linearise_regression(family, theta, data, weights, transform),
    )


@jit
def _classify_failure(x: Any, weights: Any) -> Any:
    """Blame the columns if they are collinear, and otherwise separation."""
    has_full_rank = is_regular((x * jnp.abs(weights)) @ x.T)
    return jnp.where(has_full_rank, int(Status.SEPARATION), int(Status.SINGULAR))


@dataclass(frozen=True)
class _Refit:
    """The coefficients under other weights, starting from those of the sample."""

    family: Family

    def __call__(self, weights: jax.Array, inputs: Any) -> tuple[jax.Array, Any]:
        start, data, back = inputs
        theta, ok, _ = arrays.fit_regression(self.family, data, weights, start)
        return back @ theta, ok


@float64
def glm(
    design: Design,
    formula: str,
    *,
    family: str | Density = "gaussian",
    link: str | None = None,
    offset: Any = None,
    missing: str = "error",
) -> GLMFit:
    """Fit a regression by weighted likelihood, with design-based errors.

    Parameters
    ----------
    family, link
        "gaussian" (identity, log), "binomial" or "ordinal" (logit, probit, cloglog),
        "poisson" (log), "gamma" (log, inverse) or "multinomial". The first link is
        the default. Or a `Density` of your own, whose `extra` parameters follow the
        coefficients.
    offset
        A column, an expression such as "log(size)", or values.

    Raises
    ------
    ConvergenceError
        If the likelihood has no finite maximum.
    """
    selection = Selection(design, missing)
    if isinstance(family, Density):  # encoded as for any numeric outcome
        model = build_model(selection, formula, "gaussian", "log", offset)
        model = replace_family(model, family, link)
    else:
        model = build_model(selection, formula, family, link, offset)
    family = model.family.name
    theta, ok, matrix, score, root = _fit_and_linearise(
        model.family, model.data, model.weights, model.back
    )
    if may_hold(~ok):
        status = _classify_failure(model.data.x, model.weights)
        selection.add_status(fail_if(~ok, status, lambda: _explain(model, formula)))
    record = estimate_variance(
        selection.design,
        _Refit(model.family),
        (theta, model.data, model.back),
        row_mask=selection.inside,
        estimate=model.back @ theta,
        derivatives=matrix if score is None else RowProducts(matrix, score),
        loadings=None if root is None else RowProducts(matrix, root),
        is_model=True,
    )
    notes = outcomes.describe_levels(model.encoder, family, None, model.levels)
    return GLMFit(
        selection.design,
        model,
        theta,
        record,
        title=f"{formula} ({family}, {model.family.link})",
        notes=[*selection.notes, *notes, *record.describe_missing_intervals()],
    )
