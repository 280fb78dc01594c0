"""The two ways to a covariance: linearisation, and redoing an estimator by replicate.

`designs.variance.estimate_variance` chooses between them, and adds degrees of freedom.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ops import segment_sum
lazy from scipy.sparse import csc_array

from jaxsurvey.core.errors import ConvergenceError
from jaxsurvey.core.execution import jit
from jaxsurvey.core.padding import allocate_aligned, pad
from jaxsurvey.core.precision import float64
from jaxsurvey.core.tracing import (
    get_namespace,
    is_traced,
)
from jaxsurvey.designs import linearisation
from jaxsurvey.designs.arrays import ArrayDesign, reweigh, reweigh_reference
from jaxsurvey.designs.derivatives import LevelDerivatives, list_blocks
from jaxsurvey.designs.design import Design
from jaxsurvey.designs.domains import Domains
from jaxsurvey.designs.linearisation import ByDomain, Partition
from jaxsurvey.designs.replicates import Replication
from jaxsurvey.tables.covariance import (
    FactoredCovariance,
    LazyCovariance,
    check_covariance_size,
)

# From weights and data to estimates, and whether they could be computed.
Estimator = Callable[[jax.Array, Any], tuple[jax.Array, Any]]
_MAX_VALUES_AT_ONCE = 1 << 22
_MAX_VECTORISED_ROWS = 2048
_MAX_EXPANDED_ESTIMATES, _MAX_EXPANDED_VALUES = 24, 1 << 15


class Varied(NamedTuple):
    """Whose rows a replicate multiplies, and whether it is their response."""

    in_reference: bool
    response: int | None


OfMultipliers = Callable[[jax.Array, Varied, Any], tuple[jax.Array, Any]]


class _DomainCovariance(LazyCovariance):
    """Variances by domain. Each row of the covariance costs one pass over the data."""

    def __init__(
        self, domains: Domains, design: ArrayDesign, values: Any, partition: Partition
    ) -> None:
        variation = linearisation.variation(design, values, partition)
        self._domains, self._design = domains, design
        self._by = ByDomain(values, partition.domain, variation.corrections)
        if domains.design.reference is not None:
            self.from_reference = domains.flat(variation.from_reference)
        self._variances = variances = domains.flat(variation.variances)
        # Where the steps remove nearly all variance, subtraction has lost the rest.
        if not is_traced(variances):
            uncorrected = domains.flat(variation.uncorrected)
            for index in np.flatnonzero(variances < 1e-6 * uncorrected):
                unit_vector = np.eye(1, len(variances), index)
                variances[index] = self._multiply(unit_vector)[0, index]

    @float64
    def _multiply(self, jacobian: Any) -> Any:
        """Compute `jacobian` times the covariance matrix."""
        domains, rows = self._domains, []
        is_small = len(self._design.base) * len(self._by.values) <= 1 << 13
        size = 16 if is_small and len(jacobian) > 1 else 1
        size = len(jacobian) if is_traced(self._variances, jacobian) else size
        for start in range(0, len(jacobian), size):
            block = jacobian[start : start + size]
            tables = domains.unflatten(pad(block.T, size, 0, float).T)
            products = linearisation.compute_domain_covariances(
                self._design, self._by, tables
            )
            rows += map(domains.flat, products[: len(block)])
        return get_namespace(rows).stack(rows)

    def variances(self) -> np.ndarray:
        return self._variances

    @cached_property
    def _matrix(self) -> np.ndarray:
        check_covariance_size(len(self._variances))
        matrix = self._multiply(np.eye(len(self._variances)))
        return (matrix + matrix.T) / 2

    def covariance(self) -> np.ndarray:
        return self._matrix

    def _transform(self, jacobian: Any) -> LazyCovariance:
        if len(jacobian) >= len(self._variances) or "_matrix" in vars(self):
            return super()._transform(jacobian)
        return FactoredCovariance(self._multiply(jacobian), jacobian)


def linearised(
    domains: Domains, values: Any, stage: int | None = None
) -> LazyCovariance:
    """Compute a covariance from derivatives in the weights; or one `stage`'s part."""
    design = domains.design.weighting.arrays
    if domains.codes is not None and hasattr(values, "shape"):
        count, rows = domains.count * len(values), len(design.base)
        is_small = count * rows <= _MAX_EXPANDED_VALUES or is_traced(values)
        if is_small and count <= _MAX_EXPANDED_ESTIMATES:
            # A row of values for each estimate is less to trace, and gives covariances.
            is_member = domains.padded == np.arange(domains.count)[:, None, None]
            values = get_namespace(values, is_member).where(is_member, values, 0.0)
            domains, values = Domains(domains.design), values.reshape(count, rows)
    has_levels = any(isinstance(b, LevelDerivatives) for b in list_blocks(values))
    unit_count = max(len(source.scale) for source in design.sources)
    by_domain = domains.codes is not None or (
        has_levels and len(values) * unit_count > _MAX_VALUES_AT_ONCE
    )
    partition = domains.build_partition() if by_domain else Partition()
    if stage is not None:
        design = replace(design, sources=design.sources[stage : stage + 1])
        partition = replace(partition, sources=partition.sources[stage : stage + 1])
    if by_domain:
        return _DomainCovariance(domains, design, values, partition)
    covariance, from_reference = linearisation.compute_covariances(design, values)
    record = LazyCovariance.from_covariance(covariance)
    if domains.design.reference is not None:
        record.from_reference = from_reference.diagonal()
    return record


@partial(jit, static_argnums=(0, 1))
def _evaluate_replicates(
    function: OfMultipliers, varied: Varied, multipliers: Any, data: Any
) -> jax.Array:
    def evaluate(multipliers: jax.Array) -> jax.Array:
        estimates, ok = function(multipliers, varied, data)
        return jnp.where(ok, estimates, np.nan)

    if multipliers.shape[1] <= _MAX_VECTORISED_ROWS:
        return jax.vmap(evaluate)(multipliers)
    return jax.lax.map(evaluate, multipliers)


@dataclass(frozen=True)
class _AfterWeighting:
    """An estimator of the weights, as a function of the multipliers on the rows."""

    estimator: Estimator

    def __call__(self, multipliers: jax.Array, varied: Varied, inputs: Any) -> Any:
        design, data = inputs
        redo = reweigh_reference if varied.in_reference else reweigh
        weights, is_weighted = redo(design, multipliers, varied.response)
        estimates, ok = self.estimator(weights, data)
        return estimates, is_weighted & ok


def replicate(design: Design, estimator: Estimator, data: Any) -> list[np.ndarray]:
    """Compute the estimates in each replicate of each set; NaN where one failed."""
    inputs = design.weighting.arrays, data
    return over_replicates(design, _AfterWeighting(estimator), inputs)


def over_replicates(
    design: Design, function: OfMultipliers, data: Any
) -> list[np.ndarray]:
    """Evaluate `function` of each replicate's multipliers, for each set."""
    assert design.replication is not None
    draws = []
    for each in design.replication.sets:
        owner = design.reference if each.in_reference else design
        assert owner is not None
        varied, rows = Varied(each.in_reference, each.response), owner.weighting.rows
        if is_traced(each.scale, *jax.tree.leaves(data)):
            multipliers = pad(each.compute_all_multipliers(), rows, 1)
            draws.append(_evaluate_replicates(function, varied, multipliers, data))
            continue
        size = min(16, max(1, (1 << 18) // max(rows, design.weighting.rows)))
        blocks = []
        for start in range(0, len(each.scale), size):
            block = allocate_aligned((size, rows))
            block[:] = 1.0
            for row, number in zip(block, range(start, len(each.scale)), strict=False):
                row[: len(owner.table)] = each.multipliers(number)
            blocks.append(_evaluate_replicates(function, varied, block, data))
        draws.append(np.concatenate(blocks)[: len(each.scale)])
        failed = np.isnan(draws[-1]).reshape(len(each.scale), -1).all(1)
        failed &= each.scale > 0
        if failed.any() and design.replication.failed == "error":
            raise ConvergenceError(
                f"{failed.sum()} of {len(failed)} replicates have no weights that "
                "meet the controls, or no finite fit; the first is number "
                f'{failed.argmax() + 1}. Merge small levels, use "fay", or pass '
                'failed="drop" to with_replicates.'
            )
    return draws


def replicated(
    replication: Replication, estimate: np.ndarray, draws: Sequence[np.ndarray]
) -> LazyCovariance:
    """Compute the covariance of `draws`, as (replicate, estimate) for each set."""
    xp = get_namespace(estimate, draws)
    roots, failure_count = [np.zeros((0, len(estimate)))], np.zeros(len(estimate), int)
    for each, values in zip(replication.sets, draws, strict=True):
        is_real = (each.scale > 0)[:, None]  # static shapes include padding replicates
        ok, deviations = xp.isfinite(values) & is_real, values - estimate
        failure_count = failure_count + (is_real & ~ok).sum(0) * xp.isfinite(estimate)
        kept_count = xp.where(ok.sum(0) > 1, ok.sum(0), np.nan)
        if replication.centre == "replicates" and each.is_balanced:
            deviations = deviations - xp.where(ok, deviations, 0).sum(0) / kept_count
        if replication.failed == "drop":
            deviations = xp.where(ok, deviations, 0) * xp.sqrt(
                is_real.sum() / kept_count
            )
        roots.append(xp.where(is_real, xp.sqrt(each.scale)[:, None] * deviations, 0))
    stacked = xp.concatenate(roots).T
    stacked = xp.where(xp.isfinite(stacked), stacked, np.nan)
    record = FactoredCovariance(stacked, stacked)
    if not is_traced(failure_count) and failure_count.any():
        is_dropped = replication.failed == "drop"
        record.notes = [
            f"For {(failure_count > 0).sum()} estimates, up to {failure_count.max()} "
            "replicates gave no value, and "
            + ("were left out." if is_dropped else "leave them without an error.")
        ]
    pairs = zip(replication.sets, roots[1:], strict=True)
    record.from_reference = sum(
        (root**2).sum(0) for each, root in pairs if each.in_reference
    )
    return record


class GroupedColumns(NamedTuple):
    """Padded columns to add up by `group`, into `group_count` totals for each."""

    columns: np.ndarray
    group: np.ndarray | None
    group_count: int


@dataclass(frozen=True)
class _GroupedTotals:
    group_counts: tuple[int, ...]

    def __call__(self, weights: jax.Array, data: Any) -> tuple[jax.Array, bool]:
        totals = [
            columns @ weights
            if group is None
            else segment_sum((columns * weights).T, group, count).T.ravel()
            for (columns, group), count in zip(data, self.group_counts, strict=True)
        ]
        return jnp.concatenate(totals), True


def compute_replicate_totals(
    design: Design, inputs: Sequence[GroupedColumns]
) -> list[list[np.ndarray]]:
    """Compute totals with axes (replicate, column, group), by set and input."""
    assert design.replication is not None
    sizes = [len(each.columns) * each.group_count for each in inputs]
    arrays = design.weighting.arrays
    if arrays.steps or get_namespace(arrays, inputs) is not np:
        estimator = _GroupedTotals(tuple(each.group_count for each in inputs))
        draws = replicate(design, estimator, [each[:2] for each in inputs])
        totals = [
            get_namespace(each).split(each, np.cumsum(sizes)[:-1], 1) for each in draws
        ]
    else:
        base = design.weighting.weights
        matrices = [_build_matrix(each, len(base)) for each in inputs]
        totals = [
            [each.totals(matrix, base) for matrix in matrices]
            for each in design.replication.sets
        ]
    return [
        [
            table.reshape(len(table), -1, each.group_count)
            for table, each in zip(tables, inputs, strict=True)
        ]
        for tables in totals
    ]


def _build_matrix(grouped: GroupedColumns, row_count: int) -> Any:
    """Build a matrix with a row for each column and group; sparse with groups."""
    columns, group, group_count = grouped
    columns = columns[:, :row_count]
    if group is None:
        return columns
    indices = group[:row_count, None] + group_count * np.arange(len(columns))
    starts = len(columns) * np.arange(row_count + 1)
    shape = len(columns) * group_count, row_count
    return csc_array((columns.T.ravel(), indices.ravel(), starts), shape)


def spread_of_totals(
    design: Design, values: Any, unweighted: Any = None
) -> LazyCovariance:
    """Compute the covariance of weighted totals of `values`, without df.

    The plain totals of `unweighted` are added to them.
    """
    replication, arrays = design.replication, design.weighting.arrays
    if replication is None:
        return LazyCovariance.from_covariance(
            linearisation.covariance(arrays, values, unweighted)
        )
    values = np.asarray(values)
    totals = compute_replicate_totals(design, [GroupedColumns(values, None, 1)])
    draws = [table[..., 0] for (table,) in totals]
    if unweighted is not None:
        rows = np.asarray(unweighted)[:, : len(design.table)]
        draws = [
            own + [rows @ (each.multipliers(r) - 1) for r in range(len(own))]
            for own, each in zip(draws, replication.sets, strict=True)
        ]
    return replicated(replication, values @ np.asarray(arrays.weights), draws)
