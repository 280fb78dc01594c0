"""Means from both samples: weighted, imputed, doubly robust, empirical likelihood."""

from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxsurvey.core.errors import ConvergenceError, SurveyError, check_choice
from jaxsurvey.core.execution import jit
from jaxsurvey.core.families import Family
from jaxsurvey.core.linear import Regression
from jaxsurvey.core.padding import pad
from jaxsurvey.core.precision import float64
from jaxsurvey.designs.design import Design
from jaxsurvey.designs.inference import (
    Varied,
    over_replicates,
    replicated,
    spread_of_totals,
)
from jaxsurvey.nonprob import means
from jaxsurvey.nonprob.encoding import SamplePair, select_samples
from jaxsurvey.nonprob.intervals import IntervalShape, compute_variance_and_df
from jaxsurvey.nonprob.participation import REFERENCE, VOLUNTEERS
from jaxsurvey.nonprob.results import ParticipationFit, TwoSampleMean
from jaxsurvey.nonprob.weighting import ParticipationStep, get_participation_step
from jaxsurvey.tables import formulas, outcomes
from jaxsurvey.tables.estimate import LazyCovariance
from jaxsurvey.tables.frames import Frame

_FAMILIES = ("gaussian", "binomial", "poisson", "gamma")
_compute_empirical_weights = jit(means.EmpiricalMean.compute_weights, static_argnums=2)


def _compute_replicate(multipliers: jax.Array, varied: Varied, data: Any) -> Any:
    estimator, weights, reference = data
    if varied.in_reference:
        weights = weights.resample_reference(reference, multipliers, varied.response)
    else:
        weights = weights._replace(volunteers=weights.volunteers * multipliers)
    estimate, ok = estimator.compute_mean(weights, True)
    return estimate[None], ok


def _estimate_mean(
    title: str,
    name: str,
    estimator: means.AugmentedMean | means.EmpiricalMean,
    samples: SamplePair,
    design: Design,
    replicates: int | None,
    seed: int,
) -> TwoSampleMean:
    """`design` describes the volunteers' variance."""
    weights, reference = samples.row_weights, samples.reference
    linearised = means.linearise_mean(estimator, weights)
    estimate, ok, gradient, _ = linearised
    if not ok:
        raise ConvergenceError(
            "No positive weights reproduce the reference's means: they lie outside "
            "the convex hull of the volunteers. Use fewer terms."
        )
    reference_variance = spread_of_totals(
        reference, gradient.reference[None], gradient.reference_multipliers[None]
    ).variances()
    scale, row_mask = design.stages[0].scale, samples.row_masks[VOLUNTEERS]
    design_df = design.compute_degrees_of_freedom(row_mask)
    y = estimator.y[: len(row_mask)]
    is_share = bool(((y == 0) | (y == 1) | ~row_mask).all())
    moment_df = np.inf if estimator.step is None else estimator.step.moment_df
    variance, df = compute_variance_and_df(
        linearised,
        scale,
        reference_variance,
        min(design.reference_df, moment_df),
        design_df,
        is_share,
    )
    covariance = LazyCovariance.from_covariance([variance])._replace(
        from_reference=reference_variance
    )
    if replicates is not None:
        design = design.with_replicates(
            "bootstrap", replicates=replicates, seed=seed, failed="drop"
        )
        assert design.replication is not None
        data = estimator, weights, reference.arrays
        draws = over_replicates(design, _compute_replicate, data)
        covariance = replicated(design.replication, estimate[None], draws)
    final = design.weighting.weights * row_mask
    return TwoSampleMean(
        pd.Series({name: float(estimate)}),
        covariance,
        df=df if design.df_option == "effective" else design_df,
        shape=IntervalShape(is_share, final.sum() ** 2 / (final @ final)),
        title=title,
        notes=samples.notes,
    )


def _encode_outcome(
    family: str, samples: SamplePair, outcome: str
) -> tuple[np.ndarray, pd.Index | None]:
    check_choice("family", family, _FAMILIES)
    row_mask = samples.row_masks[VOLUNTEERS]
    table, name = formulas.evaluate_outcome(
        outcome, samples.tables[VOLUNTEERS], row_mask
    )
    table.raise_if_invalid(
        name,
        table.get_missing_mask(name) & row_mask,
        "has no value",
        "Leave such rows out before the fit.",
    )
    values, levels = outcomes.encode_outcome(family, table, name, row_mask)
    return pad(values, samples.padded_lengths[VOLUNTEERS]), levels


def _fit_outcome(
    formula: str, family: str, samples: SamplePair
) -> tuple[means.OutcomeModel, pd.Series, list[str]]:
    """Return the model, its coefficients, and notes on its levels."""
    outcome, predictors = formulas.parse_model_formula(formula)
    y, levels = _encode_outcome(family, samples, outcome)
    if samples.totals is not None and family != "gaussian":
        raise SurveyError(
            f'Population totals support only the family "gaussian", not {family!r}.'
        )
    for sample in (VOLUNTEERS,) if samples.totals else (VOLUNTEERS, REFERENCE):
        table = samples.tables[sample]
        for name in formulas.list_variables(predictors, table):
            is_missing = table.get_missing_mask(name) & samples.row_masks[sample]
            table.raise_if_invalid(name, is_missing, "has no value")
    matrices = samples.encode_predictors(predictors, same_levels=False)
    (x, reference_x), row_mask = matrices.x, samples.row_weights.volunteers
    model = means.fit_outcome_model(
        Family.named(family), Regression(x, y), reference_x, row_mask
    )
    if not model.ok:
        raise formulas.find_redundancy_error(
            x[:, row_mask != 0], matrices.names
        ) or ConvergenceError(
            f"{formula!r} has no finite fit. The predictors may separate the outcomes."
        )
    beta = matrices.uncentring_matrix @ np.asarray(model.beta)
    notes = outcomes.describe_levels(matrices.encoder, family, outcome, levels)
    return model, pd.Series(beta, matrices.names, name="estimate"), notes


def _unpack_fit(fit: ParticipationFit) -> tuple[SamplePair, ParticipationStep]:
    if not isinstance(fit, ParticipationFit):
        raise SurveyError(
            f"`fit` must be the result of nonprob.fit, not {type(fit).__name__}."
        )
    weighting = fit._weighting
    return weighting.model.samples, get_participation_step(weighting.arrays)


def _uses_reference_size(form: str) -> bool:
    check_choice("form", form, ("hajek", "horvitz_thompson"))
    return form == "horvitz_thompson"


@float64
def mean(
    y: str,
    fit: ParticipationFit,
    *,
    form: str = "hajek",
    replicates: int | None = None,
    seed: int = 1,
) -> TwoSampleMean:
    """Estimate a mean by inverse probability weighting: sum(y / pi) / N.

    Parameters
    ----------
    y
        A column of the volunteers, or an expression.
    fit
        The participation model.
    form
        N is the sum of the volunteers' weights for "hajek", as in
        `js.mean(fit.design, y)`. For "horvitz_thompson" it is the sum of the
        reference's, which makes the estimate depend on the origin of `y`.
    replicates, seed
        For errors from this many bootstrap replicates of each sample, with every
        model refitted. By default errors are linearised.

    Returns
    -------
    TwoSampleMean
        The mean. For an outcome of zeros and ones, the interval is on the logit scale.

    Raises
    ------
    DataError
        If a volunteer lacks the outcome.

    Examples
    --------
    >>> import jaxsurvey as js
    >>> reference = js.Design(js.examples.households(), weights="weight")
    >>> fit = js.nonprob.fit("age + sex", js.examples.panel(), reference=reference)
    >>> list(js.nonprob.mean("income", fit).estimate.index)
    ['income']
    """
    samples, step = _unpack_fit(fit)
    values = _encode_outcome("gaussian", samples, y)[0]
    estimator = means.AugmentedMean(values, step, None, _uses_reference_size(form))
    return _estimate_mean(
        "Weighted mean", y, estimator, samples, fit.design, replicates, seed
    )


@float64
def doubly_robust(
    formula: str,
    fit: ParticipationFit,
    *,
    family: str = "gaussian",
    form: str = "hajek",
    replicates: int | None = None,
    seed: int = 1,
) -> TwoSampleMean:
    """Estimate a mean that is consistent if either model is correct::

        sum_r w m(x) / sum_r w + sum_c ((y - m(x)) / pi) / N

    Parameters
    ----------
    formula
        The outcome model m, such as "income ~ age + sex".
    fit, form, replicates, seed
        As for `mean`.
    family
        "gaussian", "binomial", "poisson" or "gamma".

    Returns
    -------
    TwoSampleMean
        The mean, and the outcome model's `coefficients`. The interval is widened
        if the residuals curve where the samples overlap little.

    Raises
    ------
    ConvergenceError
        If the outcome model has no finite fit.

    References
    ----------
    Chen, Li and Wu (2020), JASA 115, 2011-2021.

    Examples
    --------
    >>> import jaxsurvey as js
    >>> reference = js.Design(js.examples.households(), weights="weight")
    >>> fit = js.nonprob.fit("age + sex", js.examples.panel(), reference=reference)
    >>> list(js.nonprob.doubly_robust("income ~ age", fit).coefficients.index)
    ['Intercept', 'age']
    """
    (samples, step), by_reference_size = _unpack_fit(fit), _uses_reference_size(form)
    model, coefficients, notes = _fit_outcome(formula, family, samples)
    estimator = means.AugmentedMean(model.data.y, step, model, by_reference_size)
    labels = "Doubly robust mean", formulas.parse_model_formula(formula)[0]
    result = _estimate_mean(*labels, estimator, samples, fit.design, replicates, seed)
    result.coefficients, result.notes = coefficients, [*result.notes, *notes]
    return result


@float64
def impute(
    formula: str,
    volunteers: Frame,
    *,
    reference: Any,
    family: str = "gaussian",
    population_size: float | None = None,
    replicates: int | None = None,
    seed: int = 1,
    missing: str = "error",
) -> TwoSampleMean:
    """Estimate a mean by mass imputation: sum_r w m(x) / sum_r w.

    The model m is fitted to the volunteers, without weights, and must be correct.

    Parameters
    ----------
    formula, family
        The outcome model, as for `doubly_robust`.
    volunteers, reference, population_size, missing
        As for `fit`. Only totals may need `population_size`.
    replicates, seed
        As for `mean`.

    Returns
    -------
    TwoSampleMean
        The mean, and the outcome model's `coefficients`.

    Raises
    ------
    ConvergenceError
        If the outcome model has no finite fit.

    Examples
    --------
    >>> import jaxsurvey as js
    >>> reference = js.Design(js.examples.households(), weights="weight")
    >>> volunteers = js.examples.panel()
    >>> js.nonprob.impute("income ~ age", volunteers, reference=reference).title
    'Imputed mean'
    """
    outcome, predictors = formulas.parse_model_formula(formula)
    samples = select_samples(
        volunteers, reference, population_size, [predictors], missing, outcome
    )
    model, coefficients, notes = _fit_outcome(formula, family, samples)
    design = samples.volunteers
    design = design.self_selected(
        design.weighting, np.zeros(len(design.table)), samples.reference
    )
    estimator = means.AugmentedMean(model.data.y, None, model)
    result = _estimate_mean(
        "Imputed mean", outcome, estimator, samples, design, replicates, seed
    )
    result.coefficients, result.notes = coefficients, [*result.notes, *notes]
    return result


@float64
def empirical_likelihood(
    y: str, fit: ParticipationFit, *, replicates: int | None = None, seed: int = 1
) -> TwoSampleMean:
    """Estimate a mean by empirical likelihood.

    The weights p maximise sum(log p), and reproduce the reference's means of the
    fit's columns and of the fitted probability. The method is reconstructed after Kim
    and Morikawa (2023).

    Parameters
    ----------
    y, fit, replicates, seed
        As for `mean`.

    Returns
    -------
    TwoSampleMean
        The mean, and the `weights` scaled to the population's size.

    Raises
    ------
    ConvergenceError
        If the reference's means lie outside the convex hull of the volunteers.

    Examples
    --------
    >>> import jaxsurvey as js
    >>> reference = js.Design(js.examples.households(), weights="weight")
    >>> fit = js.nonprob.fit("age + sex", js.examples.panel(), reference=reference)
    >>> bool(js.nonprob.empirical_likelihood("income", fit).weights.min() > 0)
    True
    """
    samples, step = _unpack_fit(fit)
    if samples.totals is not None:
        raise SurveyError("Empirical likelihood needs a reference sample, not totals.")
    estimator = means.EmpiricalMean(_encode_outcome("gaussian", samples, y)[0], step)
    result = _estimate_mean(
        "Empirical likelihood mean", y, estimator, samples, fit.design, replicates, seed
    )
    shares = _compute_empirical_weights(estimator, samples.row_weights, False)[0]
    index = fit.weights.index
    weights = fit.reference_size * np.asarray(shares)[: len(index)]
    result.weights = pd.Series(weights, index, name="weight")
    return result
