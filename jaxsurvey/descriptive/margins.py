"""Predictive margins of a generalised linear model."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import lax

from jaxsurvey.core import linear
from jaxsurvey.core.errors import SurveyError, check_choice
from jaxsurvey.core.execution import jit
from jaxsurvey.core.families import Family
from jaxsurvey.core.linear import Regression
from jaxsurvey.core.newton import solve_symmetric
from jaxsurvey.core.padding import pad
from jaxsurvey.core.precision import float64
from jaxsurvey.descriptive.arrays import (
    domain_totals,
    fit_regression,
    linearise_regression,
)
from jaxsurvey.designs.comparison import format_contrast_labels
from jaxsurvey.designs.derivatives import RowProducts
from jaxsurvey.designs.labelling import label_estimates
from jaxsurvey.designs.selection import Selection
from jaxsurvey.designs.size_limits import check_derivative_count
from jaxsurvey.designs.variance import estimate_variance
from jaxsurvey.tables import formulas
from jaxsurvey.tables.estimate import Contrasts, Estimate, Exponentiated
from jaxsurvey.tables.frames import Table, cross_columns, format_key

if TYPE_CHECKING:
    from jaxsurvey.descriptive.regression import GLMFit

MAX_DEFAULT_VALUES = 20


class Counterfactuals(eqx.Module):
    """The model's `columns` that change when a variable is set to each level.

    `values` has the axes (level, column, row), with one row if all rows agree. `domain`
    is each row's index among `domain_count` domains, or -1.
    """

    values: Any
    domain: Any
    columns: tuple[int, ...] = eqx.field(static=True)
    domain_count: int = eqx.field(static=True)


def _average_level(
    family: Family,
    weights: Any,
    data: Regression,
    counterfactuals: Counterfactuals,
    theta: Any,
    changed_x: Any,
) -> tuple[Any, Any]:
    """Return a level's margins by (domain, outcome), and means by (outcome, row)."""
    columns = np.array(counterfactuals.columns)
    slope_count = family.predictors * len(data.x)
    is_changed = np.isin(np.arange(len(theta)) % len(data.x), columns)
    is_changed[slope_count:] = False
    fixed = linear.predictors(family, theta * ~is_changed, data.x, data.offset)
    slopes = theta[:slope_count].reshape(family.predictors, -1)[:, columns]
    slopes = jnp.pad(slopes, ((0, len(theta) - slope_count), (0, 0)))
    means = jnp.where(weights != 0, family.mean(fixed + slopes @ changed_x), 0.0)
    total = partial(
        domain_totals,
        domain=counterfactuals.domain,
        domains=counterfactuals.domain_count,
    )
    return (total(weights * means) / total(weights[None])).T, means


@partial(jit, static_argnums=0)
def _linearise_margins(
    family: Family,
    theta: Any,
    weights: Any,
    data: Regression,
    counterfactuals: Counterfactuals,
) -> tuple[Any, Any, Any]:
    """Return margins by (domain, level, outcome), their derivatives and their loadings.

    A weight acts directly on the average, and indirectly through the coefficients.
    """

    def average(theta: Any, changed_x: Any) -> tuple[Any, Any]:
        outputs = _average_level(
            family, weights, data, counterfactuals, theta, changed_x
        )
        return outputs[0], outputs

    differentiate = partial(jax.jacrev(average, has_aux=True), theta)
    jacobian, (margins, means) = lax.map(differentiate, counterfactuals.values)
    margins = margins.swapaxes(0, 1).ravel()
    jacobian = jacobian.swapaxes(0, 1).reshape(len(margins), -1)
    hessian = linear.derivatives(family, theta, data, weights)[2]
    transform = solve_symmetric(hessian, jacobian.T).T
    matrix, score, root = linearise_regression(family, theta, data, weights, transform)
    indirect = matrix if score is None else matrix * score
    loadings = None if root is None else RowProducts(matrix, root)

    domain, count = counterfactuals.domain, counterfactuals.domain_count
    is_member = (weights != 0) & (
        True if domain is None else domain == np.arange(count)[:, None]
    )
    is_member = is_member.reshape(count, 1, -1)
    residuals = means.reshape(-1, len(weights)) - margins.reshape(count, -1, 1)
    direct = jnp.where(is_member, residuals, 0.0) / (is_member @ weights)[..., None]
    return margins, direct.reshape(len(margins), -1) + indirect, loadings


@dataclass(frozen=True)
class _RefitMargins:
    """The margins under other weights, with the model refitted."""

    family: Family

    def __call__(self, weights: Any, inputs: Any) -> tuple[Any, Any]:
        start, data, counterfactuals, shift = inputs
        theta, ok, _ = fit_regression(self.family, data, weights, start)
        average = partial(
            _average_level, self.family, weights, data, counterfactuals, theta
        )
        margins = lax.map(lambda x: average(x)[0], counterfactuals.values)
        return margins.swapaxes(0, 1).ravel() + shift, ok


class Margins(Estimate):
    """Predictive margins by level, and by any domains and outcome levels."""

    _levels: pd.Index
    _level_axis: int
    _outcome_count: int

    def _build_contrasts(
        self, reference: Any, operator: str
    ) -> tuple[np.ndarray, pd.Index]:
        """Return the matrix that subtracts the `reference` level, and its labels."""
        names = list(map(format_key, self._levels))
        if len(names) < 2:
            raise SurveyError("A contrast needs margins at two or more values of `at`.")
        reference = names[0] if reference is None else format_key(reference)
        check_choice("reference", reference, names)
        index, identity = names.index(reference), np.eye(len(names))
        domain_count = len(self.estimate) // len(names) // self._outcome_count
        matrix = np.delete(identity - identity[index], index, 0)
        matrix = np.kron(
            np.eye(domain_count), np.kron(matrix, np.eye(self._outcome_count))
        )
        labels = self.estimate.index[matrix.argmax(1)]
        parts = [labels.get_level_values(axis) for axis in range(labels.nlevels)]
        texts = np.repeat(
            format_contrast_labels(self._levels, index, operator), self._outcome_count
        )
        parts[self._level_axis] = pd.Index(
            np.tile(texts, domain_count), name=self._levels.name
        )
        return matrix, parts[0] if len(parts) == 1 else pd.MultiIndex.from_arrays(parts)

    def compute_differences(self, reference: Any = None) -> Contrasts:
        """Subtract the margin of the `reference` level, by default the first.

        For a binary outcome, these are adjusted risk differences.
        """
        matrix, labels = self._build_contrasts(reference, "-")
        result = self._derive(
            Contrasts, matrix @ self.estimate.to_numpy(), matrix, labels
        )
        result.title = f"{self.title}: differences"
        return result

    def compute_ratios(self, reference: Any = None) -> Exponentiated:
        """Divide by the margin of the `reference` level, by default the first.

        For a binary outcome, these are adjusted risk ratios. Intervals and tests are
        computed on the log scale, so every margin must be positive.
        """
        matrix, labels = self._build_contrasts(reference, "/")
        margins = self.estimate.to_numpy()
        if not (margins > 0).all():
            raise SurveyError(
                f"Ratios need positive margins, but one is {margins.min():g}. Use "
                "compute_differences."
            )
        ratios = self._derive(
            Contrasts, matrix @ np.log(margins), matrix / margins, labels
        ).exponentiate()
        ratios.title = f"{self.title}: ratios"
        return ratios


def _select_levels(
    fit: GLMFit, variable: str, at: Any, row_mask: np.ndarray
) -> pd.Index:
    """Return the values to set `variable` to: `at`, or else those that occur."""
    levels = fit.model.encoder.levels.get(variable)
    table = fit.design.table
    if levels is None and not table.is_numeric(variable):
        levels = cross_columns(table, variable, row_mask).levels
    if at is None:
        if levels is None:
            levels = cross_columns(table, variable, row_mask).levels
            if len(levels) > MAX_DEFAULT_VALUES:
                raise SurveyError(
                    f"{variable!r} is numeric, with {len(levels):,} values. Choose "
                    "some with `at`, as in at=[30, 50, 70]."
                )
        return levels
    at = pd.Index(list(at) if np.ndim(at) else [at], name=variable)
    if at.empty or not at.is_unique:
        raise SurveyError(
            f"`at` must list one or more distinct values, not {list(at)}."
        )
    if levels is None:
        if at.dtype.kind not in "biuf" or not np.isfinite(at).all():
            raise SurveyError(
                f"`at` must be finite numbers for {variable!r}, not {list(at)}."
            )
        return at
    names = list(map(format_key, levels))
    for level in at:
        check_choice(f"level of {variable}", format_key(level), names)
    return levels[[names.index(format_key(level)) for level in at]]


def _encode_counterfactuals(
    fit: GLMFit, variable: str, levels: pd.Index, row_mask: np.ndarray
) -> tuple[np.ndarray, tuple[int, ...]]:
    """Encode the centred columns that depend on `variable`, at each of `levels`."""
    model, table = fit.model, fit.design.table
    encoder = model.encoder
    list_columns = partial(formulas.list_variables, table=table, only_required=False)
    sources = {term: list_columns(term) for term in encoder.terms if term != "1"}
    terms = [term for term, names in sources.items() if variable in names]
    changed = [column for term in terms for column in encoder.terms[term]]
    # Without an interaction the changed columns are constant, so one row suffices.
    rows = np.flatnonzero(row_mask)
    is_constant = all(len(sources[term]) == 1 for term in terms)
    rows = rows[:1] if is_constant else rows
    if not is_constant:
        check_derivative_count(
            fit.design, len(levels) * len(changed), "Choose fewer with `at`."
        )
    columns = {
        name: table.get_column(name).select_rows(rows)
        for name in list_columns(encoder.predictors)
    }

    def encode(column: Any) -> np.ndarray:
        encoded = encoder.encode(Table(columns | {variable: column}))
        return np.array([encoded[index] for index in changed], float)

    column = table.get_column(variable)
    if column.levels is None:
        settings = (np.full(len(rows), level) for level in levels)
    else:
        codes = column.levels.get_indexer(levels)
        settings = (
            column._replace(values=np.full(len(rows), code), missing=None)
            for code in codes
        )
    indices = [model.columns.index(index) for index in changed]
    centres = encode(columns[variable])[:, :1] - model.data.x[indices, rows[0], None]
    values = np.zeros(
        (len(levels), len(changed), 1 if is_constant else len(model.weights))
    )
    for level_values, setting in zip(values, settings, strict=True):
        level_values[:, [0] if is_constant else rows] = encode(setting) - centres
    return values, tuple(indices)


@float64
def estimate_margins(
    fit: GLMFit,
    variable: str,
    *,
    at: Any = None,
    by: Any = None,
    missing: str = "error",
) -> Margins:
    """Estimate the population's mean outcome if everyone had each level of `variable`.

    A margin is the weighted mean of the fitted means, with `variable` set to one level
    and the other predictors as observed. Its standard error is the exact joint
    linearisation in the coefficients and in the distribution of those predictors.

    Parameters
    ----------
    fit
        A result of `glm`.
    variable
        A column that the model's predictors use.
    at
        The levels or numbers to set it to. By default all of its levels, or its values
        if there are at most 20.
    by
        Domains to average within. The model is the same in all of them.
    missing
        With "drop", rows without a value of `by` are in no domain.

    Returns
    -------
    Margins
        Margins, with `compute_differences` and `compute_ratios`. Probabilities have
        logit intervals.

    Raises
    ------
    SurveyError
        If the predictors do not use `variable`, the offset does, or `at` has an unknown
        level.

    References
    ----------
    Graubard and Korn (1999), Biometrics 55, 652-659.
    """
    model, design = fit.model, fit.design
    table, family = design.table, model.family
    names = formulas.list_variables(
        model.encoder.predictors, table, only_required=False
    )
    check_choice("predictor", variable, names)
    if isinstance(model.offset, str) and variable in formulas.list_variables(
        model.offset, table
    ):
        raise SurveyError(
            f"The offset uses {variable!r}, so its margins are not defined."
        )
    selection = Selection(design, missing)
    selection.inside = row_mask = model.weights[: len(table)] != 0
    levels, domains = _select_levels(fit, variable, at, row_mask), selection.domains(by)
    labels, outcome_count = levels, 1
    if family.is_categorical and model.levels is not None:
        labels = pd.MultiIndex.from_product([levels, model.levels])
        outcome_count = family.levels
    check_derivative_count(
        design, domains.count * len(labels), "Choose fewer with `at`."
    )

    values, columns = _encode_counterfactuals(fit, variable, levels, row_mask)
    domain = None
    if domains.codes is not None:
        domain = pad(
            np.where(selection.inside, domains.codes, -1), len(model.weights), -1
        )
    counterfactuals = Counterfactuals(values, domain, columns, domains.count)
    margins, derivatives, loadings = _linearise_margins(
        family, fit.theta, model.weights, model.data, counterfactuals
    )
    record = estimate_variance(
        design,
        _RefitMargins(family),
        (fit.theta, model.data, counterfactuals, model.shift[0]),
        row_mask=row_mask,
        estimate=margins + model.shift[0],
        derivatives=derivatives,
        loadings=loadings,
        is_model=domain is None and outcome_count == 1,
        allow_for_skewness=False,
    )
    is_probability = family.name == "binomial" or family.is_categorical
    is_bounded = is_probability and (record.estimate < 1).all()
    title = f"Predictive margins of {variable}"
    result = label_estimates(
        Margins,
        selection,
        domains,
        record,
        labels,
        title,
        interval_scale="logit" if is_bounded else "identity",
    )
    result._levels, result._outcome_count = levels, outcome_count
    result._level_axis = result.estimate.index.nlevels - labels.nlevels
    return result
