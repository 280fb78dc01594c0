"""Predict poverty indicators for small areas, from a sample and a census."""

import re
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from jaxsurvey.core.errors import SurveyError, check_choice, check_count, check_seed
from jaxsurvey.core.execution import create_key
from jaxsurvey.core.precision import float64
from jaxsurvey.designs.design import Design
from jaxsurvey.smallarea.encoding import units
from jaxsurvey.smallarea.indicators.arrays import compute_indicators
from jaxsurvey.smallarea.indicators.closed_forms import INDICATORS, PovertyLine
from jaxsurvey.smallarea.indicators.encoding import check_clustering, encode_census
from jaxsurvey.smallarea.indicators.likelihood import IncomeFit, fit_incomes
from jaxsurvey.smallarea.indicators.monte_carlo import (
    CensusSimulator,
    simulate_indicators,
)
from jaxsurvey.smallarea.likelihood.unit_model import UnitModel
from jaxsurvey.smallarea.results import SmallAreaFit, check_replicates, check_status
from jaxsurvey.tables import formulas
from jaxsurvey.tables.centring import centres
from jaxsurvey.tables.frames import Frame, Table

_MAX_CENSUS_VALUES = 1 << 29
_MAX_SKEWNESS = 0.5
_LOG_CALL = re.compile(r"\blog(1p|2|10)?\(")


def _check_finite(parameter: str, value: Any) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not np.isfinite(float(value))
    ):
        raise SurveyError(f"`{parameter}` must be a finite number, not {value!r}.")
    return float(value)


def _build_poverty_line(
    indicator: Any, threshold: Any, scale: str, shift: Any
) -> PovertyLine:
    """Validate the options that define the indicator and the model's scale."""
    check_choice("scale", scale, ("identity", "log", "shifted_log"))
    if shift is None and scale == "shifted_log":
        raise SurveyError(
            'scale="shifted_log" needs `shift`, which is added to incomes.'
        )
    if shift is not None and scale == "identity":
        raise SurveyError('`shift` is for scale="shifted_log".')
    shift = 0.0 if shift is None else _check_finite("shift", shift)
    if not callable(indicator):
        check_choice(
            "indicator", indicator, dict.fromkeys(key[0] for key in INDICATORS)
        )
    if callable(indicator) or indicator == "mean":
        return PovertyLine(1.0, shift, 0.0)
    if threshold is None:
        raise SurveyError(
            f"indicator={indicator!r} needs `threshold`, the poverty line."
        )
    threshold = _check_finite("threshold", threshold)
    if indicator == "poverty_gap" and threshold <= 0:
        raise SurveyError(
            f"A poverty gap needs a positive `threshold`, not {threshold:g}."
        )
    if scale == "identity":
        return PovertyLine(threshold, shift, threshold)
    if threshold + shift <= 0:
        raise SurveyError(
            f"threshold={threshold:g} is outside the {scale} scale: it must "
            f"exceed {0 - shift:g}."
        )
    return PovertyLine(threshold, shift, float(np.log(threshold + shift)))


def _read_incomes(
    formula: str, sample: Any, weights: Any, missing: str, scale: str, shift: float
) -> tuple[units.UnitSample, np.ndarray]:
    """Return the sample with its outcomes on the model's scale, and its incomes."""
    outcome, row_mask = formulas.parse_model_formula(formula)[0], None
    if isinstance(sample, Design):
        if weights is not None:
            raise SurveyError("`sample` is a Design, which has its `weights` already.")
        table, weights, row_mask = (
            sample.table,
            sample.weights.to_numpy(),
            sample.inside,
        )
    else:
        table = Table(sample, "the sample")
    is_logged = outcome.strip("`") not in table.columns and _LOG_CALL.search(outcome)
    if is_logged and scale != "identity":
        raise SurveyError(f"Name the income, not {outcome!r}: `scale` transforms it.")
    data = units.read_sample(formula, table, weights, missing, row_mask=row_mask)
    if scale == "identity":
        return data, data.y
    if (data.y + shift <= 0).any():
        source, name = formulas.evaluate_outcome(outcome, table, data.row_mask)
        source.raise_if_invalid(
            name,
            data.row_mask & (source.get_numbers(name, allow_missing=True) + shift <= 0),
            f"is {{value}}, which is outside the {scale} scale,",
            f'Use scale="shifted_log" with a `shift` above {0 - data.y.min():g}.',
        )
    return data._replace(y=np.log(data.y + shift)), data.y


def _describe_skewness(model: UnitModel, y: np.ndarray, fit: IncomeFit) -> list[str]:
    """A note if the residuals are clearly not normal on the model's scale."""
    rows, distribution = slice(len(y)), fit.distribution
    residuals = (
        y - model.x[rows] @ distribution.beta - distribution.effects[model.area[rows]]
    )
    weights = None if model.weights is None else model.weights[rows]
    residuals -= np.average(residuals, weights=weights)
    second, third = (np.average(residuals**k, weights=weights) for k in (2, 3))
    skewness = third / second**1.5
    if abs(skewness) < max(_MAX_SKEWNESS, 4 * np.sqrt(6 / len(y))):
        return []
    return [
        f"The residuals have a skewness of {skewness:.2f}, but the predictor assumes "
        "that they are normal. Try another `scale` or `shift`."
    ]


@float64
def predict_indicators(
    formula: str,
    sample: Frame | Design,
    *,
    population: Frame,
    area: str,
    scale: str = "log",
    shift: float | None = None,
    indicator: str | Callable[[np.ndarray], Any] = "mean",
    threshold: float | None = None,
    weights: Any = None,
    sample_in_population: bool = True,
    replicates: int = 200,
    draws: int = 200,
    seed: int = 1,
    missing: str = "error",
) -> SmallAreaFit:
    """Predict an indicator of each area's incomes by the empirical best predictor.

    Transformed incomes follow the nested-error model with normal u and e::

        g(income_dj) = x_dj'beta + u_d + e_dj

    The predictor is the indicator's expectation given the sample, at the estimated
    parameters. Its MSE comes from a parametric bootstrap.

    Parameters
    ----------
    formula
        The untransformed income and its predictors, such as ``"income ~ x"``.
    sample, weights
        A table of sampled units and its optional survey weights, or a `Design`.
    population
        The census: the predictors and the area of every unit. It needs no link to
        the sample.
    area
        The column of area labels in both tables.
    scale, shift
        g is "identity", "log", or "shifted_log", which is log(income + shift).
    indicator, threshold
        "mean", "poverty_rate" (the share below `threshold`), "poverty_gap" (the mean
        of max(0, 1 - income / threshold)), or a function from a NumPy array of one
        area's incomes to a number.
    sample_in_population
        Whether the sampled units are among those of `population`. If not, their own
        incomes are no part of the indicator.
    replicates
        The number of bootstrap replicates.
    draws
        For a function, the number of simulated censuses that a prediction averages.
    seed
        The seed of the replicates and the draws.
    missing
        With "drop", a sampled row that lacks a value counts as not sampled.

    Returns
    -------
    SmallAreaFit
        The coefficients on the model's scale. Its `areas` has the predictions, MSEs
        and intervals, in the order in which the areas first appear in the census.

    Raises
    ------
    DataError
        If an income is outside the scale, if the census lacks a sampled area or
        level, or if a design's clusters add variance within areas.
    ConvergenceError
        If the model has no finite fit.

    References
    ----------
    Molina and Rao (2010), Canadian Journal of Statistics 38, 369-385.

    Examples
    --------
    >>> rng = np.random.default_rng(1)
    >>> census = {"county": np.arange(2000) % 20, "x": rng.normal(size=2000)}
    >>> sample = {name: values[:200] for name, values in census.items()}
    >>> sample["income"] = np.exp(rng.normal(9 + sample["x"]))
    >>> fit = predict_indicators(
    ...     "income ~ x", sample, population=census, area="county",
    ...     indicator="poverty_rate", threshold=np.exp(9), replicates=10,
    ... )
    >>> round(float(fit.areas["prediction"].mean()), 1)
    0.5
    """
    line = _build_poverty_line(indicator, threshold, scale, shift)
    replicates, seed = check_replicates(replicates), check_seed(seed)
    draws, is_log = check_count("draws", draws, 4, 100_000), scale != "identity"
    data, incomes = _read_incomes(formula, sample, weights, missing, scale, line.shift)
    table = Table(population, "the population")
    if len(table) * len(data.columns) > _MAX_CENSUS_VALUES:
        raise SurveyError(
            f"A census can have {_MAX_CENSUS_VALUES:,} model values, not "
            f"{len(table):,} rows of {len(data.columns)}. Use fewer predictors, or "
            "one region at a time."
        )
    target, census_area, columns = units.read_census(table, area, data)
    name = "a function of incomes" if callable(indicator) else indicator
    model, y, labels = units.encode_units(
        f"Empirical best prediction of {name}: {formula} ({scale} scale)",
        data,
        target if sample_in_population else target._replace(sizes=None),
        "reml",
        "If the sample is separate, pass sample_in_population=False.",
    )
    if isinstance(sample, Design):
        check_clustering(sample, data.row_mask, model, data.y)
    census = encode_census(
        model,
        data.y,
        data.columns,
        columns,
        census_area,
        centres(labels.uncentering_matrix),
        bool(sample_in_population),
    )
    area_columns = labels.area_columns
    if isinstance(indicator, str):
        closed_form = INDICATORS[indicator, is_log]
        result = compute_indicators(
            closed_form, create_key(seed), model, y, census, line, replicates
        )
        check_status(result.fit.status, labels, model.x, model.present)
        values = incomes if indicator == "mean" else closed_form.evaluate(data.y, line)
        area_columns = units.compute_direct_estimates(
            values, target.sample_area, data.weights, len(target.areas.labels)
        )
    else:
        fit = fit_incomes(model, y)
        check_status(fit.status, labels, model.x, model.present)
        simulator = CensusSimulator(
            indicator,
            (lambda values: np.exp(values) - line.shift) if is_log else np.asarray,
            target.areas,
            census,
            model,
            seed,
        )
        result = simulate_indicators(
            simulator, model, y, incomes, fit, draws, replicates
        )
        area_columns = {"status": area_columns["status"]}
    fitted, distribution, *_ = result.fit
    variances: Any = np.array([fitted.variances[0], distribution.residual_variance])
    return SmallAreaFit(
        labels._replace(area_columns=area_columns),
        result.areas,
        fitted._replace(variances=variances),
        len(np.unique(target.sample_area)) - 1,
        result.failed_replicate_count,
        _describe_skewness(model, data.y, result.fit),
    )
