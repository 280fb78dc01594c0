"""Predict a user's function of an area's incomes, by simulating the census.

The function is ordinary Python on arrays of unequal lengths, so this runs in NumPy.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxsurvey.core.errors import SurveyError
from jaxsurvey.core.execution import create_key
from jaxsurvey.smallarea.arrays import LEVEL, AreaEstimates
from jaxsurvey.smallarea.encoding.tables import AreaIndex
from jaxsurvey.smallarea.indicators.arrays import Census, IndicatorEstimates
from jaxsurvey.smallarea.indicators.likelihood import (
    IncomeDistribution,
    IncomeFit,
    compute_relative_weights,
    draw_replicate,
)
from jaxsurvey.smallarea.likelihood.unit_model import UnitModel
from jaxsurvey.tables.estimate import compute_t_quantile

# A replicate's predictor averages only this many censuses, and the variance that this
# adds is subtracted. Its squared error is then worth 0.6 degrees of freedom.
_DRAWS_PER_REPLICATE = 4
_DF_PER_REPLICATE = 0.6


class CensusSimulator:
    """Evaluates `function` on the incomes of each area in simulated censuses."""

    def __init__(
        self,
        function: Callable[[np.ndarray], Any],
        to_income: Callable[[np.ndarray], np.ndarray],
        areas: AreaIndex,
        census: Census,
        model: UnitModel,
        seed: int,
    ) -> None:
        self._function, self._to_income, self._areas = function, to_income, areas
        self.rng = np.random.default_rng(seed)
        row_count = np.count_nonzero(census.units.counts)
        self._x, self._area = census.units.x[:row_count], census.units.area[:row_count]
        sample_count = np.count_nonzero(model.present) if census.contains_sample else 0
        self._sample_rows = rows = np.argsort(model.area[:sample_count], kind="stable")
        self._sample_x = model.x[rows]
        self._cumulative_weights = compute_relative_weights(model)[rows].cumsum()
        area = np.concatenate([self._area, model.area[rows]])
        self._order = np.argsort(area, kind="stable")
        self._ends = np.cumsum(census.sizes[: len(areas.labels)]).astype(int)

    def _evaluate_areas(self, incomes: np.ndarray) -> np.ndarray:
        results = [self._function(each) for each in np.split(incomes, self._ends[:-1])]
        try:
            values = np.array(results, float).reshape(len(results))
        except TypeError, ValueError:
            raise SurveyError(
                f"`indicator` must return one number, not {results[0]!r}."
            ) from None
        self._areas.raise_if_invalid(
            ~np.isfinite(values),
            "has an `indicator` that is not finite in a simulated census",
            "Define the function for every possible vector of incomes.",
        )
        return values

    def _resample_residuals(self, y: np.ndarray, beta: Any) -> np.ndarray:
        """Redraw the sample's residuals within areas, systematically by weight.

        With equal weights every unit keeps its own. Otherwise an informative sample
        would bias the indicator in proportion to the sampling fraction.
        """
        points = np.arange(len(y)) + self.rng.uniform(1e-6, 1 - 1e-6)
        residuals = y - self._sample_x @ beta
        return y + (
            residuals[self._cumulative_weights.searchsorted(points)] - residuals
        )

    def draw_indicators(
        self,
        distribution: IncomeDistribution,
        y: np.ndarray,
        count: int,
        *,
        is_truth: bool = False,
        incomes: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return the indicators of `count` censuses, with axes (census, area).

        `y` is the sample on the model's scale. Its `incomes`, if given, are used in
        place of the inverse transform, which could round them across a threshold.
        """
        y = y[self._sample_rows]
        observed = self._to_income(y) if incomes is None else incomes[self._sample_rows]
        synthetic, results = self._x @ distribution.beta, []
        for _ in range(count):
            effects = self.rng.normal(
                distribution.effects, np.sqrt(distribution.effect_variances)
            )
            values = self.rng.standard_normal(len(synthetic))
            values *= np.sqrt(distribution.residual_variance)
            values += synthetic + effects[self._area]
            drawn = y if is_truth else self._resample_residuals(y, distribution.beta)
            sample = np.where(drawn == y, observed, self._to_income(drawn))
            census = np.concatenate([self._to_income(values), sample])
            results.append(self._evaluate_areas(census[self._order]))
        return np.array(results)


def simulate_indicators(
    simulator: CensusSimulator,
    model: UnitModel,
    y: np.ndarray,
    incomes: np.ndarray,
    fit: IncomeFit,
    draws: int,
    replicates: int,
) -> IndicatorEstimates:
    """Average the indicator over `draws` censuses, and bootstrap its squared error."""
    simulated = simulator.draw_indicators(fit.distribution, y, draws, incomes=incomes)
    prediction = simulated.mean(0)
    squares, variances, count = np.zeros(len(prediction)), np.zeros(len(prediction)), 0
    for seed in simulator.rng.integers(2**63, size=replicates):
        replicate = draw_replicate(create_key(int(seed)), model, y, fit)
        if not replicate.ok:
            continue
        truth = simulator.draw_indicators(
            replicate.truth, replicate.y, 1, is_truth=True
        )[0]
        values = simulator.draw_indicators(
            replicate.estimate, replicate.y, _DRAWS_PER_REPLICATE
        )
        squares += (values.mean(0) - truth) ** 2
        variances += values.var(0, ddof=1)
        count += 1
    excess = variances * (1 / _DRAWS_PER_REPLICATE - 1 / draws)
    mse = np.maximum(squares - excess, squares / 2) / (count or np.nan)
    margin = compute_t_quantile(LEVEL, _DF_PER_REPLICATE * count) * np.sqrt(
        mse * fit.interval_inflation[: len(mse)]
    )
    areas = AreaEstimates(prediction, mse, prediction - margin, prediction + margin)
    return IndicatorEstimates(areas, fit, replicates - count)
