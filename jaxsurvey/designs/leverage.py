"""How much of the residuals a regression or a weighting step absorbs, by unit."""

from functools import partial
from typing import Any

import numpy as np

from jaxsurvey.core.columns import Columns
from jaxsurvey.core.execution import jit
from jaxsurvey.core.padding import compute_padded_length, pad
from jaxsurvey.core.precision import float64
from jaxsurvey.core.tracing import get_namespace, is_traced, may_hold, sum_by, take
from jaxsurvey.designs.satterthwaite import Leverage
from jaxsurvey.designs.stages import Stage
from jaxsurvey.designs.weighting import Weighting

# With more units than this for each column, leverage widens an interval by under 1%.
_MAX_UNITS_PER_COLUMN = 50
_MAX_UNIT_TOTALS = 1 << 24


def _is_relevant(stage: Stage, column_count: int) -> Any:
    """Test whether units are few enough for leverage to matter; possibly traced."""
    capacity, limit = len(stage.stratum), _MAX_UNITS_PER_COLUMN * column_count
    if capacity <= limit:
        return capacity * column_count <= _MAX_UNIT_TOTALS
    is_padded = stage.is_sampled is not None and capacity * column_count <= 1 << 20
    return is_padded and stage.sizes.sum() <= limit


def _compute_leverage(
    stage: Stage, weights: Any, unit_totals: Any, gram: Any, factor: Any
) -> Leverage:
    """Compute `factor` times leverage from each unit's sum w x, and from sum w x x'.

    The totals are centred in their strata, as the variance estimator centres residuals:
    a column that only identifies strata absorbs nothing more.
    """
    xp, diagonal = get_namespace(weights, unit_totals, gram), abs(gram.diagonal())
    size = xp.sqrt(diagonal + (diagonal == 0))
    eigenvalues, vectors = xp.linalg.eigh(gram / size / size[:, None])
    is_kept = eigenvalues > 1e-10 * eigenvalues[-1]
    whitening = vectors / xp.sqrt(xp.where(is_kept, eigenvalues, np.inf))
    totals = (whitening / size[:, None]).T @ unit_totals
    share = stage.centred / xp.maximum(stage.sizes, 2)
    totals -= take(sum_by(totals, stage.stratum, len(share)) * share, stage.stratum)
    unit_weights, squares = (
        _sum_by_unit(stage, each) for each in (weights, weights**2)
    )
    unit_weights = xp.where(unit_weights > 0, unit_weights, np.inf)
    leverage = (totals**2).sum(0) / unit_weights / (1 - take(share, stage.stratum))
    return Leverage(
        factor * xp.minimum(leverage, 0.95),
        squares / unit_weights**2,
        factor * (is_kept.sum() - 1) / (weights != 0).sum(),
    )


def _sum_by_unit(stage: Stage, rows: Any) -> Any:
    return rows if stage.unit is None else sum_by(rows, stage.unit, len(stage.stratum))


def compute_model_leverage(
    stage: Stage, weights: Any, loadings: Any
) -> Leverage | None:
    """Compute a regression's leverage from its loadings, which span its columns."""
    if not may_hold(is_relevant := _is_relevant(stage, len(loadings))):
        return None
    weights, xp = abs(weights), get_namespace(weights, loadings)
    x = xp.stack([loadings[column][: len(weights)] for column in range(len(loadings))])
    weighted = x * weights
    totals = _sum_by_unit(stage, weighted)
    return _compute_leverage(stage, weights, totals, weighted @ x.T, is_relevant)


@partial(jit, static_argnames="unit_count")
def _summarize_columns(x: Columns, weights: Any, unit: Any, unit_count: int) -> Any:
    return x.totals_by(weights, unit, unit_count), x.gram(weights)


@float64
def compute_weighting_leverage(stage: Stage, weighting: Weighting) -> Leverage | None:
    """Compute each unit's largest leverage in any weighting step."""
    row_count, unit_count, leverages = len(weighting.table), len(stage.stratum), []
    for record in weighting.records:
        step, weights = record.step, abs(record.after)
        if len(step.x) < 2 or not may_hold(factor := _is_relevant(stage, len(step.x))):
            continue
        unit = np.arange(row_count) if stage.unit is None else stage.unit
        totals, gram = _summarize_columns(
            step.x,
            weights,
            pad(unit, weighting.rows, 0, np.int32),
            unit_count if is_traced(weights) else compute_padded_length(unit_count),
        )
        if step.responded is not None:
            # Without known totals, only the variance of response has such residuals.
            before, has_totals = abs(record.before), (step.totals != 0).any()
            response_rate = before @ step.responded / before.sum()
            factor = factor * (1 - response_rate * ~has_totals)
        leverages.append(
            _compute_leverage(
                stage, weights[:row_count], totals[:, :unit_count], gram, factor
            )
        )
    if not leverages:
        return None
    xp = get_namespace(leverages)
    return Leverage(*(xp.stack(each).max(0) for each in zip(*leverages, strict=True)))
