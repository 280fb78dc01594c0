"""Apply Satterthwaite's approximation to the estimates of a `Design`."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import batched, groupby
from typing import Any, NamedTuple

import numpy as np

from jaxsurvey.core.precision import float64
from jaxsurvey.core.tracing import (
    always_holds,
    get_namespace,
    is_traced,
    may_hold,
    take,
)
from jaxsurvey.designs import linearisation
from jaxsurvey.designs.derivatives import combine_derivatives, expand_to_rows
from jaxsurvey.designs.domains import Domains
from jaxsurvey.designs.independent_rows import compute_moment_df, limit_df_by_imbalance
from jaxsurvey.designs.leverage import compute_model_leverage
from jaxsurvey.designs.satterthwaite import (
    Leverage,
    VarianceMoments,
    compute_variance_moments,
)
from jaxsurvey.designs.stages import Stage
from jaxsurvey.tables.pickling import Float64State, convert_to_numpy

_VALUES_PER_BATCH, _SHARED_VALUES = 1 << 16, 1 << 19
_MAX_EXACT_VALUES = 1 << 22


class _Combinations(NamedTuple):
    """Row values of combinations of estimates, made one combination at a time."""

    values: Any
    coefficients: np.ndarray  # (combination, variable, slot)
    domain: np.ndarray | None

    def get_rows(self, index: int) -> np.ndarray:
        return combine_derivatives(self.values, self.coefficients[index], self.domain)


def _stack_rows(values: Any, indices: Sequence[int], row_count: int) -> np.ndarray:
    if hasattr(values, "shape"):
        return values[indices[0] : indices[-1] + 1, :row_count]
    get_rows = getattr(values, "get_rows", None) or values.__getitem__
    rows = [get_rows(index) for index in indices]
    if all(row is rows[0] for row in rows):
        return rows[0][None, :row_count]
    return get_namespace(rows).stack([row[:row_count] for row in rows])


class Influence(Float64State):
    """The row values from which the effective df of some estimates follow.

    Attributes
    ----------
    row_masks
        For each variable, the rows that it uses.
    derivatives, loadings
        As for `estimate_variance`. A variable whose `has_loadings` is false has none.
    is_symmetric
        For each variable, whether its df allow for skewness.
    model
        The coefficients' record, if the estimates are functions of one model's.
    """

    def __init__(
        self,
        domains: Domains,
        row_masks: Sequence[np.ndarray],
        derivatives: Any,
        loadings: Any,
        is_model: bool,
        is_symmetric: Sequence[bool],
    ) -> None:
        self.domains, self.row_masks = domains, row_masks
        self.derivatives, self.loadings = convert_to_numpy((derivatives, loadings))
        self.has_loadings = [loadings is not None] * len(row_masks)
        self.is_symmetric = is_symmetric
        self.model = self if is_model else None

    def _iterate_batches(self) -> Iterator[tuple[np.ndarray, Sequence[int]]]:
        """Yield the weights and indices of consecutive variables with one row mask."""
        weights = self.domains.design.weighting.weights
        # Variables with one mask and no model share the sums of their loadings.
        size = max(1, _VALUES_PER_BATCH // len(weights))
        size = size if self.model else max(size, _SHARED_VALUES // len(weights))
        size = len(self.row_masks) if is_traced(weights) else size
        for _, group in groupby(
            range(len(self.row_masks)),
            lambda index: (
                id(self.row_masks[index]),
                self.has_loadings[index],
                self.is_symmetric[index],
            ),
        ):
            indices = list(group)
            row_mask = self.row_masks[indices[0]]
            masked = weights if always_holds(row_mask) else weights * row_mask
            for batch in batched(indices, size, strict=False):
                yield masked, batch

    @cached_property
    def _model_leverage(self) -> Leverage | None:
        design = self.domains.design
        if self.loadings is None:
            return None
        weights = design.weighting.weights * self.row_masks[0]
        stage = self._inferred_stage or design.stages[0]
        return compute_model_leverage(stage, weights, self.loadings)

    @cached_property
    def _inferred_stage(self) -> Stage | None:
        """The clusters in a producer's columns, if few may carry an estimate."""
        design = self.domains.design
        if design.replication is None or design.replication.generator is not None:
            return None
        is_partial = self.model is not None or self.domains.codes is not None
        if design.stages[0].unit is not None or not (
            is_partial or any(may_hold(mask.mean() < 0.5) for mask in self.row_masks)
        ):
            return None
        supplied: Any = design.replication.sets[0]
        return supplied.inferred_stage

    def compute_moments(self) -> VarianceMoments:
        """Compute the df and bias of each variance, in the order (domain, variable)."""
        domains, tables = self.domains, []
        splits, design = domains.splits, domains.design
        model_leverage = None if self.model is None else self.model._model_leverage
        weighting_leverage = design.weighting_leverage
        if self._inferred_stage is not None:
            splits = [self._inferred_stage.split(domains.codes, domains.count)]
            weighting_leverage = None
        unit = splits[0].unit
        leverages = [
            Leverage(
                take(each.of_unit_means, unit),
                take(each.inverse_sizes, unit),
                each.of_rows,
            )
            for each in (weighting_leverage, model_leverage)
            if each is not None
        ]
        for weights, batch in self._iterate_batches():
            loadings = None
            if self.has_loadings[batch[0]]:
                loadings = weights * _stack_rows(self.loadings, batch, len(weights))
            moments = compute_variance_moments(
                [split.unpadded_source for split in splits],
                weights,
                weights * _stack_rows(self.derivatives, batch, len(weights)),
                loadings,
                domains=None if domains.codes is None else [s.domain for s in splits],
                domain_count=domains.count,
                leverages=leverages,
                allow_for_skewness=self.is_symmetric[batch[0]],
            )
            xp = get_namespace(moments)
            tables.append(xp.stack(xp.broadcast_arrays(*moments)))
        table = get_namespace(tables).concatenate(tables, 1)
        return VarianceMoments(*map(domains.flat, table))

    @float64
    def compute_volunteer_df(self, variances: Any, from_reference: Any) -> np.ndarray:
        """Compute the df of a self-selected sample from its influence values."""
        domains, tables = self.domains, []
        design = domains.design
        arrays, root_scale = design.weighting.arrays, np.sqrt(design.stages[0].scale)
        is_exact = domains.count * len(root_scale) <= _MAX_EXACT_VALUES
        masks = np.ones((1, 1), bool)
        if domains.codes is not None and is_exact:
            masks = np.arange(domains.count)[:, None] == np.asarray(domains.padded)
        first_step, imbalances = arrays.steps[0] if arrays.steps else None, []
        # A later step changes the balance that the first step's record describes.
        rows = getattr(first_step, "imbalance_weights", 0.0) * (len(arrays.steps) == 1)
        for weights, batch in self._iterate_batches():
            values = _stack_rows(self.derivatives, batch, len(arrays.base))
            imbalances.extend(domains.sum_rows((values * rows)[:, : len(weights)]))
            if domains.codes is None or is_exact:
                z = [linearisation.influence(arrays, values * mask) for mask in masks]
                roots = np.stack(z, 1)[..., : len(weights)] * root_scale
                tables.append([(roots**power).sum(-1) for power in (2, 3, 4)])
            else:  # without the steps' correction, which the rescaling below replaces
                roots = values[:, : len(weights)] * weights * root_scale
                tables.append([domains.sum_rows(roots**power) for power in (2, 3, 4)])
        second, third, fourth = map(domains.flat, np.concatenate(tables, 1))
        ratio = 1.0
        if not is_exact:
            ratio = np.maximum(variances - from_reference, 0) / (second + (second == 0))
        third *= np.tile(self.is_symmetric, domains.count)
        reference_df = min(
            design.reference_df, getattr(first_step, "moment_df", np.inf)
        )
        df = compute_moment_df(
            variances,
            third * ratio**1.5,
            fourth * ratio**2,
            from_reference,
            reference_df,
        )
        return limit_df_by_imbalance(df, variances, domains.flat(np.array(imbalances)))

    def combine(self, jacobian: Any, pattern: np.ndarray) -> Influence:
        """Derive the row values of `jacobian`, which is zero outside `pattern`."""
        domains = self.domains
        coefficients, is_used = domains.unflatten(jacobian), domains.unflatten(pattern)
        combined = Influence(
            Domains(domains.design),
            self._combine_row_masks(is_used),
            self._combine_rows(self.derivatives, coefficients),
            None,
            is_model=False,
            is_symmetric=[
                bool(np.all(self.is_symmetric, where=table.any(1))) for table in is_used
            ],
        )
        combined.model = self.model
        if self.loadings is not None and self.model is not None:
            combined.loadings = self._combine_rows(self.loadings, coefficients)
            combined.has_loadings = [True] * len(jacobian)
        elif self.loadings is not None:
            combined.loadings = [
                self._combine_loadings(table, np.flatnonzero(used.any(1)))
                for table, used in zip(coefficients, is_used, strict=True)
            ]
            combined.has_loadings = [each is not None for each in combined.loadings]
        return combined

    def _combine_rows(self, values: Any, coefficients: np.ndarray) -> _Combinations:
        if isinstance(values, _Combinations):
            xp = get_namespace(coefficients, values.coefficients)
            product = xp.tensordot(coefficients[..., 0], values.coefficients, 1)
            return values._replace(coefficients=product)
        return _Combinations(values, coefficients, self.domains.padded)

    def _combine_row_masks(self, is_used: np.ndarray) -> list[np.ndarray]:
        if self.model is not None:
            return [self.row_masks[0]] * len(is_used)
        masks, keys = {}, [pattern.tobytes() for pattern in is_used]
        for key, pattern in dict(zip(keys, is_used, strict=True)).items():
            masks[key] = np.zeros(len(self.row_masks[0]), bool)
            for index in np.flatnonzero(pattern.any(1)).tolist():
                in_domains = expand_to_rows(pattern[index], self.domains.codes)
                masks[key] = masks[key] | (self.row_masks[index] & in_domains)
        return [masks[key] for key in keys]

    def _combine_loadings(self, coefficients: Any, variables: np.ndarray) -> Any:
        """Combine one variable's loadings. Different variables share no residual."""
        if len(variables) != 1 or not self.has_loadings[variables[0]]:
            return None
        domains, weights = self.domains, self.domains.design.weighting.weights
        loadings = 1.0 * self.loadings[variables[0]][: len(weights)]
        if domains.codes is None:
            return loadings
        information = domains.sum_rows(abs(weights) * loadings**2)
        factors = coefficients[variables[0], : domains.count]
        return loadings * take(
            factors / (information + (information == 0)), domains.codes
        )
