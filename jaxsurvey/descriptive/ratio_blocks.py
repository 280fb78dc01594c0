"""Totals and ratios of a list of variables, computed a block of variables at a time.

Numeric variables form dense blocks. The levels of a large categorical variable form a
block that holds one code for each row, so memory does not grow with the levels.
"""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from jax.ops import segment_sum

from jaxsurvey.core.execution import jit
from jaxsurvey.core.padding import pad
from jaxsurvey.core.tracing import (
    get_namespace,
    is_traced,
)
from jaxsurvey.descriptive.arrays import linearise
from jaxsurvey.designs.derivatives import Concatenated, LevelDerivatives
from jaxsurvey.designs.design import Design
from jaxsurvey.designs.domains import Domains
from jaxsurvey.designs.inference import GroupedColumns, compute_replicate_totals
from jaxsurvey.designs.selection import LevelVariable, Variable
from jaxsurvey.designs.variance import DesignCovariance, estimate_variance

_MAX_DENSE_LEVEL_VALUES = 1 << 17
Denominator = Any  # an array, 1.0 for means, or None for totals


def _stack_distinct(rows: Sequence[np.ndarray], length: int) -> np.ndarray:
    """Pad and stack rows; into a single row if they are all the same array."""
    is_shared = all(row is rows[0] for row in rows)
    return pad(
        rows[0][None] if is_shared else get_namespace(rows).stack(rows), length, 0
    )


class _NumericBlock:
    def __init__(
        self, domains: Domains, variables: Sequence[Variable], x: Denominator
    ) -> None:
        weighting = domains.design.weighting
        y = _stack_distinct([each.values for each in variables], weighting.rows)
        y = get_namespace(y).broadcast_to(y, (len(variables), weighting.rows))
        self._used = _stack_distinct([each.used for each in variables], weighting.rows)
        self._domains, self._x = domains, x
        self.estimate, self._denominator, self.derivatives = linearise(
            weighting.arrays.weights, y, x, self._used, domains.padded, domains.slots
        )

    def list_replicate_inputs(self) -> list[GroupedColumns]:
        columns = self.derivatives
        if self._x is not None:
            xp = get_namespace(columns)
            columns = xp.concatenate([columns, xp.where(self._used, self._x, 0.0)])
        return [GroupedColumns(columns, self._domains.padded, self._domains.count)]

    def compute_replicates(self, totals: np.ndarray) -> np.ndarray:
        """A ratio moves by its derivatives' total over the denominator's growth."""
        if self._x is None:
            return totals
        count, used = len(self.estimate), slice(self._domains.count)
        growth = totals[:, count:] / self._denominator[:, used]
        return self.estimate[:, used] + totals[:, :count] / growth


@partial(jit, static_argnames=("level_count", "slots"))
def _sum_levels(
    weights: Any, code: Any, x: Any, domain: Any, level_count: int, slots: int
) -> tuple[Any, Any]:
    cell = code if domain is None else code * slots + domain
    totals = segment_sum(weights * (code >= 0), cell, level_count * slots)
    weighted = weights * x
    return totals.reshape(level_count, slots), (
        weighted.sum(keepdims=True)
        if domain is None
        else segment_sum(weighted, domain, slots)
    )


class _LevelBlock:
    def __init__(
        self, domains: Domains, variables: Sequence[Any], x: Denominator
    ) -> None:
        weighting, self._domains = domains.design.weighting, domains
        code = pad(variables[0].codes, weighting.rows, -1, np.int64)
        self._is_total = x is None
        x = np.where(code >= 0, 0.0 if x is None else x, 0.0)
        totals, denominator = _sum_levels(
            weighting.arrays.weights,
            code,
            x,
            domains.padded,
            len(variables),
            domains.slots,
        )
        denominator = denominator + self._is_total
        divisor = np.where(denominator == 0, np.inf, denominator)
        self.estimate = np.where(denominator == 0, np.nan, totals / divisor)
        self.derivatives = LevelDerivatives(
            code, x, domains.padded, totals / divisor, 1 / divisor
        )

    def list_replicate_inputs(self) -> list[GroupedColumns]:
        code, x, domains = self.derivatives.code, self.derivatives.x, self._domains
        cell = np.maximum(code, 0) * domains.count
        cell += 0 if domains.codes is None else domains.padded
        cell_count = len(self.estimate) * domains.count
        return [
            GroupedColumns(1.0 * (code >= 0)[None], cell, cell_count),
            GroupedColumns(x[None], domains.padded, domains.count),
        ]

    def compute_replicates(self, cells: np.ndarray, x_totals: np.ndarray) -> np.ndarray:
        cells = cells.reshape(len(cells), -1, self._domains.count)
        return cells if self._is_total else cells / x_totals


def _build_blocks(
    domains: Domains, variables: Sequence[Variable], x: Denominator
) -> list[Any]:
    def get_level_key(variable: Variable) -> int | None:
        return id(variable.codes) if isinstance(variable, LevelVariable) else None

    rows, blocks, dense = domains.design.weighting.rows, [], []
    for key, group in groupby(variables, get_level_key):
        group = list(group)
        is_whole = key is not None and all(
            getattr(each, "code", None) == code for code, each in enumerate(group)
        )
        is_whole = is_whole and not is_traced(
            domains.design.weighting.weights, domains.codes, x, group[0].values
        )
        if is_whole and len(group) > 2 and len(group) * rows > _MAX_DENSE_LEVEL_VALUES:
            blocks += [_NumericBlock(domains, dense, x)] if dense else []
            blocks.append(_LevelBlock(domains, group, x))
            dense = []
        else:
            dense += group
    return blocks + ([_NumericBlock(domains, dense, x)] if dense else [])


def _compute_draws(domains: Domains, blocks: Sequence[Any]) -> list[np.ndarray]:
    inputs = [block.list_replicate_inputs() for block in blocks]
    flat_inputs, draws = [each for group in inputs for each in group], []
    for totals in map(iter, compute_replicate_totals(domains.design, flat_inputs)):
        with np.errstate(all="ignore"):
            tables = [
                block.compute_replicates(*[next(totals) for _ in group])
                for block, group in zip(blocks, inputs, strict=True)
            ]
        table = get_namespace(tables).concatenate(tables, 1)
        draws.append(table.transpose(0, 2, 1).reshape(len(table), -1))
    return draws


def estimate_ratios(
    design: Design, domains: Domains, variables: Sequence[Variable], x: Denominator
) -> tuple[DesignCovariance, Any]:
    """Estimate each variable's total over that of `x`, or its total if `x` is None.

    Returns the record of the estimates, and their derivatives in the weights.
    """
    loadings = None
    row_masks = [each.used for each in variables]
    if x is not None and not isinstance(x, float):
        # The ratio model: a residual's variance is proportional to the denominator.
        roots = {id(mask): mask for mask in row_masks}
        roots = {key: abs(x) ** 0.5 * mask for key, mask in roots.items()}
        loadings = [roots[id(mask)] for mask in row_masks]
        x = pad(x, design.weighting.rows, 0)
    elif x is not None:
        loadings = row_masks
    blocks = _build_blocks(domains, variables, x)
    derivatives = blocks[0].derivatives
    if len(blocks) > 1:
        derivatives = Concatenated(tuple(block.derivatives for block in blocks))
    estimates = [block.estimate for block in blocks]
    record = estimate_variance(
        design,
        row_mask=row_masks,
        domains=domains,
        estimate=get_namespace(estimates).concatenate(estimates),
        derivatives=derivatives,
        loadings=loadings,
        is_total=x is None,
        allow_for_skewness=[
            not (each.is_share and isinstance(x, float)) for each in variables
        ],
        compute_draws=partial(_compute_draws, domains, blocks),
    )
    return record, derivatives
