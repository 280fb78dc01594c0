"""Rao and Scott's likelihood-ratio test of nested models, and a design-based AIC."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
lazy from scipy import linalg, optimize, special

from jaxsurvey.core import linear
from jaxsurvey.core.errors import DataError, SurveyError, check_choice, format_values
from jaxsurvey.core.execution import jit
from jaxsurvey.core.families import Family
from jaxsurvey.core.precision import float64
from jaxsurvey.descriptive.regression import GLMFit, estimate_dispersion
from jaxsurvey.designs.likelihood_summary import LikelihoodSummary
from jaxsurvey.tables.estimate import Test


@partial(jit, static_argnums=0)
def _evaluate_likelihood(family: Family, theta: Any, data: Any, weights: Any) -> Any:
    value, _, information = linear.derivatives(family, theta, data, weights)
    eta = linear.predictors(family, theta, data.x, data.offset)
    return -value, information, estimate_dispersion(family, eta, data.y, weights)


def _summarize_likelihood(fit: Any, parameter: str) -> LikelihoodSummary:
    if hasattr(fit, "summarize_likelihood"):
        return fit.summarize_likelihood()
    if not isinstance(fit, GLMFit):
        raise SurveyError(
            f"`{parameter}` must be a result of glm or fit_cox, not a "
            f"{type(fit).__name__}."
        )
    model, x = fit.model, fit.model.data.x
    row_mask, family = model.weights != 0, model.family
    if family.thresholds:
        x = (x - (x @ row_mask / row_mask.sum())[:, None]) * row_mask
    kernel, information, scale = _evaluate_likelihood(
        family, fit.theta, model.data, model.weights
    )
    offset = 0.0 if model.data.offset is None else model.data.offset
    settings = {
        "family": family,
        "outcome": (model.data.y + model.shift[0]) * row_mask,
        "offset": offset * row_mask,
    }
    names = [model.encoder.names[column] for column in model.columns]
    return LikelihoodSummary(
        settings,
        model.weights,
        x,
        names,
        family.predictors,
        model.back,
        float(kernel),
        information,
        fit.loglik,
        float(scale),
    )


def _is_equal(first: Any, second: Any) -> bool:
    if not (isinstance(first, np.ndarray) and isinstance(second, np.ndarray)):
        return type(first) is type(second) and first == second
    return first.shape == second.shape and (
        np.array_equal(first, second)
        or np.abs(first - second).max() <= 1e-12 * np.abs(first).max()
    )


def _check_same_data(larger: LikelihoodSummary, smaller: LikelihoodSummary) -> None:
    masks = [each.weights != 0 for each in (larger, smaller)]
    if not np.array_equal(masks[0], masks[1]):
        counts = [np.count_nonzero(mask) for mask in masks]
        raise DataError(
            f"The models use different rows: {counts[0]:,} and {counts[1]:,}. If a "
            'predictor has missing values, fit both on design.subset("notna(x)").'
        )
    if not _is_equal(larger.weights, smaller.weights):
        raise DataError("The models use different weights. Fit both on one design.")
    for name, value in larger.settings.items():
        if not _is_equal(value, smaller.settings.get(name)):
            raise SurveyError(
                f"The models are not nested: they differ in their {name}."
            )


def _find_constraints(
    larger: LikelihoodSummary, smaller: LikelihoodSummary
) -> np.ndarray:
    """Find independent rows C such that C theta = 0 gives the smaller model."""
    gram, cross = larger.x @ larger.x.T, larger.x @ smaller.x.T
    norms = np.sqrt(np.diag(gram))[:, None]
    embedding = np.linalg.solve(gram / norms / norms.T, cross / norms)
    squares = np.einsum("ij,ij->i", smaller.x, smaller.x)
    is_outside = squares - (embedding * cross / norms).sum(0) > 1e-8 * squares
    if is_outside.any():
        names = format_values(np.array(smaller.column_names)[is_outside])
        is_swapped = len(smaller.x) > len(larger.x)
        raise SurveyError(
            f"The models are not nested: the columns {names} of `smaller` are not "
            "combinations of those of `larger`."
            + " Pass the larger model first."
            * is_swapped
        )
    if not (count := len(larger.x) - len(smaller.x)):
        raise SurveyError("The models are equivalent, so there is nothing to test.")
    # Pivoting selects single coefficients, if the smaller model merely omits them.
    basis = linalg.qr(embedding / np.sqrt(squares), mode="economic")[0]
    projection = np.eye(len(gram)) - basis @ basis.T
    pivots = linalg.qr(projection, mode="r", pivoting=True)[1][:count]
    constraints = np.kron(np.eye(larger.predictor_count), projection[pivots] * norms.T)
    return np.pad(
        constraints, ((0, 0), (0, len(larger.information) - constraints.shape[1]))
    )


def compute_saddlepoint_pvalue(
    statistic: float, effects: np.ndarray, df: float
) -> float:
    """Approximate P(sum effects_k X_k > statistic Y / df); NaN too near the mean.

    Each X is chi-square(1), and Y is chi-square(df). See Kuonen (1999), Biometrika 86,
    929-935.
    """
    df = min(df, 1e8)
    scales = np.append(effects, -statistic / df) / effects.max()
    counts = np.append(np.ones(len(effects)), df)

    def compute_slope(t: float) -> float:
        return counts @ (scales / (1 - 2 * t * scales))

    limits = (1 - 1e-14) / (2 * scales.min()), (1 - 1e-14) / 2
    if not compute_slope(limits[0]) < 0 < compute_slope(limits[1]):
        return np.nan
    t = optimize.brentq(compute_slope, *limits, maxiter=500)
    root = np.sign(t) * np.sqrt(max(counts @ np.log1p(-2 * t * scales), 0))
    if abs(root) < 1e-4:
        return np.nan
    standardized = t * np.sqrt(2 * counts @ (scales / (1 - 2 * t * scales)) ** 2)
    return float(special.ndtr(-root - np.log(standardized / root) / root))


def _compute_aic(fit: Any, summary: LikelihoodSummary, mean_weight: float) -> float:
    inverse = np.linalg.inv(summary.uncentring_matrix)
    covariance = inverse @ fit.cov.to_numpy() @ inverse.T
    penalty = (summary.information * covariance).sum() / summary.dispersion
    return 2 * (penalty - summary.loglik) / mean_weight


class ModelComparison(Test):
    """A likelihood-ratio test.

    Attributes
    ----------
    statistic
        Twice the gain in the log-likelihood, with weights that average one.
    df
        The number of constraints, and the denominator degrees of freedom.
    design_effects
        The weights of the chi-squares whose sum is the statistic's null distribution.
    aic
        The design-based AIC of the "larger" and the "smaller" model. Lower is better.
    """

    design_effects: np.ndarray
    aic: pd.Series

    def to_frame(self) -> pd.DataFrame:
        return super().to_frame().assign(**self.aic.add_prefix("aic_"))


@float64
def compare_models(
    larger: Any, smaller: Any, *, method: str = "saddlepoint"
) -> ModelComparison:
    """Test a model against a smaller one that it contains, by the likelihood ratio.

    Under the smaller model, the statistic is a sum of chi-squares weighted by design
    effects. The design-based AIC is -2 log L + 2 trace(I V), for the information I and
    the design-based covariance V of the coefficients.

    Parameters
    ----------
    larger, smaller
        Results of `glm` or of `survival.fit_cox`, on the same rows. Each column of
        `smaller` must be a linear combination of those of `larger`.
    method
        How the p-value of several constraints is approximated: "saddlepoint" or
        "satterthwaite". One constraint gives an F test either way.

    Returns
    -------
    ModelComparison
        The test, with `design_effects` and `aic`.

    Raises
    ------
    SurveyError
        If the models are not nested, or use different rows or weights.

    References
    ----------
    Lumley and Scott (2014), Australian and New Zealand Journal of Statistics 56, 1-14.
    Lumley and Scott (2015), Journal of Survey Statistics and Methodology 3, 1-18.

    Examples
    --------
    >>> import jaxsurvey as js
    >>> design = js.Design(js.examples.households(), weights="weight")
    >>> fits = [js.glm(design, f"income ~ {terms}") for terms in ("age + sex", "age")]
    >>> js.compare_models(*fits).pvalue < 0.05
    True
    """
    check_choice("method", method, ("saddlepoint", "satterthwaite"))
    full = _summarize_likelihood(larger, "larger")
    reduced = _summarize_likelihood(smaller, "smaller")
    _check_same_data(full, reduced)
    constraints = _find_constraints(full, reduced)
    mean_weight = full.weights.sum() / np.count_nonzero(full.weights)
    scale = mean_weight * full.dispersion
    statistic = max(2 * (full.kernel - reduced.kernel) / scale, 0.0)

    record = larger.covariance_record.combine(
        constraints @ np.linalg.inv(full.uncentring_matrix)
    )
    norms = np.sqrt(np.diag(full.information))
    scaled = constraints / norms
    model_covariance = (
        scale
        * scaled
        @ np.linalg.solve(full.information / np.outer(norms, norms), scaled.T)
    )
    effects, covariance = np.full(len(constraints), np.nan), record.covariance()
    if np.isfinite(covariance).all():
        effects = np.maximum(linalg.eigvalsh(covariance, model_covariance)[::-1], 0)
    with np.errstate(divide="ignore"):
        df = float(np.round(1 / np.mean(1 / np.asarray(record.df, float)), 9))

    test = ModelComparison(
        "Rao-Scott likelihood-ratio test", statistic, len(effects), df
    )
    with np.errstate(all="ignore"):
        satterthwaite = Test(
            "", statistic / effects.sum(), effects.sum() ** 2 / (effects @ effects), df
        )
    test.pvalue, test.notes = satterthwaite.pvalue, satterthwaite.notes
    if method == "saddlepoint" and len(effects) > 1 and 0 <= test.pvalue < 1 - 1e-9:
        pvalue = compute_saddlepoint_pvalue(statistic, effects, df)
        test.pvalue = test.pvalue if np.isnan(pvalue) else pvalue
    test.design_effects = effects
    aic = [
        _compute_aic(*each, mean_weight)
        for each in ((larger, full), (smaller, reduced))
    ]
    test.aic = pd.Series(aic, ["larger", "smaller"], name="aic")
    return test
