"""The one routine from an estimator to its covariance and degrees of freedom."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from operator import or_
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsurvey.core.errors import ConvergenceError
from jaxsurvey.core.execution import jit
from jaxsurvey.core.padding import pad
from jaxsurvey.core.precision import float64
from jaxsurvey.core.status import Status
from jaxsurvey.core.tracing import (
    get_namespace,
    is_traced,
)
from jaxsurvey.designs.checks import fail_if, merge_status
from jaxsurvey.designs.design import Design, convert_to_design
from jaxsurvey.designs.domains import DomainCounts, Domains
from jaxsurvey.designs.effective_df import Influence
from jaxsurvey.designs.inference import (
    Estimator,
    GroupedColumns,
    compute_replicate_totals,
    linearised,
    replicate,
    replicated,
)
from jaxsurvey.designs.replicates import GeneratedReplicates
from jaxsurvey.designs.satterthwaite import (
    VarianceMoments,
    compute_effective_df,
    limit_bias,
)
from jaxsurvey.tables.covariance import LazyCovariance, find_pattern

# Past both limits, a combination takes the fewest df among its estimates.
_MAX_COMBINATIONS, _MAX_COMBINED_VALUES = 64, 1 << 22


class DesignCovariance(LazyCovariance):
    """Estimates from a design, with their covariance and degrees of freedom.

    Every array is flat, in the order (domain, variable).

    Attributes
    ----------
    estimate
        The estimates; NaN in a domain without rows.
    df
        The degrees of freedom for intervals, by the design's `df` option.
    design_df
        The design's count, less one for each coefficient of a model after the first.
    status
        0, or the `Status` code of each estimate that failed.
    row_count
        The rows that each estimate uses.
    is_single_unit
        Whether those rows lie in one sampled unit, which leaves no variance estimate.
    """

    def __init__(
        self,
        estimate: np.ndarray,
        influence: Influence,
        sampling: LazyCovariance,
        averaged_parts: dict[int, LazyCovariance],
        is_total: bool,
        status: Any = 0,
    ) -> None:
        self._influence, self._sampling = influence, sampling
        self._averaged_parts, self._is_total = averaged_parts, is_total
        self.notes, self.from_reference = sampling.notes, sampling.from_reference
        counts = DomainCounts(*self._map_row_masks(influence.domains.count_units))
        self.row_count, self.design_df = counts.row_count.astype(int), counts.df
        self.is_single_unit = (counts.is_single_unit > 0) & (not is_total)
        xp, is_empty = get_namespace(estimate, counts, status), self.row_count == 0
        self.status = merge_status(status, is_empty * int(Status.EMPTY_DOMAIN))
        self.estimate = xp.where(self.status == 0, estimate, np.nan)
        if influence.model and not isinstance(self._design.df_option, float):
            lost_df = len(influence.model.row_masks) - 1
            self.design_df = xp.maximum(self.design_df - lost_df, 0)
        # For a combination: the record that it came from, and its shares of variance.
        self._components: tuple[DesignCovariance, Any] | None = None

    @property
    def _design(self) -> Design:
        return self._influence.domains.design

    @property
    def _xp(self) -> Any:
        return get_namespace(self.estimate)

    def _map_row_masks(self, function: Callable[[Any], Any]) -> Any:
        """Evaluate arrays by domain once for each distinct mask, and flatten them."""
        masks = self._influence.row_masks
        outputs = {id(mask): mask for mask in masks}
        outputs = {key: function(mask) for key, mask in outputs.items()}
        xp = get_namespace(list(outputs.values()))
        outputs = {key: xp.asarray(output, float) for key, output in outputs.items()}
        stacked = xp.stack([outputs[id(mask)] for mask in masks], -1)
        return stacked.reshape(*stacked.shape[:-2], -1)

    def _compute_average_ratios(self, stage: int) -> np.ndarray:
        domains = self._influence.domains
        split = domains.splits[stage]
        return self._map_row_masks(
            partial(split.compute_average_ratio, domains=domains.count)
        )

    @cached_property
    def _variances(self) -> Any:
        variances, xp = self._sampling.variances(), self._xp
        for stage, part in self._averaged_parts.items():
            ratios = self._compute_average_ratios(stage)
            variances = variances + (ratios - 1) * part.variances()
        return xp.where(
            xp.isnan(self.estimate) | self.is_single_unit, np.nan, variances
        )

    def variances(self) -> Any:
        return self._variances

    def covariance(self) -> Any:
        matrix, xp = self._sampling.covariance(), self._xp
        for stage, part in self._averaged_parts.items():
            factors = xp.sqrt(self._compute_average_ratios(stage))
            matrix = matrix + (xp.outer(factors, factors) - 1) * part.covariance()
        is_unknown = xp.isnan(self._variances)
        return xp.where(is_unknown[:, None] | is_unknown, np.nan, matrix)

    @cached_property
    def _moments(self) -> VarianceMoments:
        with np.errstate(all="ignore"):
            moments = self._influence.compute_moments()
        if self._components is None:
            return moments
        (parent, shares), xp = self._components, self._xp
        biases = xp.where(xp.isnan(parent._variances), 0, parent._moments.bias)
        return limit_bias(moments, shares @ biases)

    @cached_property
    def df(self) -> Any:
        design, count, xp = self._design, self.design_df, self._xp
        if design.df_option != "effective":
            return count
        if design.reference is not None:
            variances, bias = np.nan_to_num(self._variances), 1.0
            df = self._influence.compute_volunteer_df(variances, self.from_reference)
        else:
            df, bias = self._moments
            if design.replication is not None:
                df, bias = design.replication.adjust_moments(df, bias)
        is_defined = (self._variances > 0) & xp.isfinite(df + bias)
        return xp.where(is_defined, compute_effective_df(df, bias, count), count)

    def describe_missing_intervals(self) -> list[str]:
        """Write a note if the design leaves some estimate without an interval."""
        if is_traced(self.estimate):
            return []
        if self.is_single_unit.any():
            return ["All rows lie in one sampled unit, so there is no standard error."]
        if (self.design_df > 0).all() or (self.df > 0).all():
            return []
        return ["The design leaves no degrees of freedom for intervals or tests."]

    def combine(self, jacobian: Any, pattern: Any = None) -> LazyCovariance:
        """Return the record of `jacobian @ estimates`, with df of its own."""
        value_count = len(jacobian) * len(self._design.table)
        if len(jacobian) > _MAX_COMBINATIONS and value_count > _MAX_COMBINED_VALUES:
            return super().combine(jacobian, pattern)
        pattern, xp = (
            find_pattern(jacobian, pattern),
            get_namespace(self.estimate, jacobian),
        )
        is_empty = xp.isnan(self.estimate)
        values = jacobian @ xp.where(is_empty, 0.0, self.estimate)
        record = DesignCovariance(
            xp.where((pattern & is_empty).any(1), np.nan, values),
            self._influence.combine(jacobian, pattern),
            self._sampling.combine(jacobian, pattern),
            {n: p.combine(jacobian, pattern) for n, p in self._averaged_parts.items()},
            self._is_total,
            xp.where(pattern, self.status, 0).max(1),
        )
        # A constant uses no rows, and has no variance.
        record.estimate = xp.where(pattern.any(1), record.estimate, 0.0)
        record.status = record.status * pattern.any(1)
        if self._influence.model is None:
            shares = jacobian**2 / xp.maximum(self.row_count, 1)
            shares = shares / xp.maximum(shares.sum(1, keepdims=True), 1e-300)
            is_dominated = shares @ self.is_single_unit > 0.5
            record.is_single_unit = record.is_single_unit | is_dominated
            record._components = self, shares
        return record


@dataclass(frozen=True)
class _MaskedEstimator:
    """An estimator that sees a weight of zero outside its rows."""

    estimator: Estimator

    def __call__(self, weights: jax.Array, inputs: Any) -> tuple[jax.Array, Any]:
        row_mask, data = inputs
        estimates, ok = self.estimator(jnp.where(row_mask, weights, 0.0), data)
        return jnp.atleast_1d(estimates), ok


_evaluate = jit(_MaskedEstimator.__call__, static_argnums=0)


@partial(jit, static_argnums=0)
def _differentiate(estimator: _MaskedEstimator, weights: Any, inputs: Any) -> Any:
    """One reverse pass for each variable serves all domains, which share no rows."""
    estimates, pull_back, ok = jax.vjp(
        lambda weights: estimator(weights, inputs), weights, has_aux=True
    )
    variable = np.arange(len(estimates)).reshape(-1, *[1] * (estimates.ndim - 1))

    def differentiate(index: jax.Array) -> jax.Array:
        (gradient,) = pull_back((variable == index) * jnp.ones_like(estimates))
        return jnp.where(weights != 0, gradient, 0.0)

    return estimates, ok, jax.lax.map(differentiate, np.arange(len(estimates)))


@float64
def estimate_variance(
    design: Any,
    estimator: Estimator | None = None,
    data: Any = None,
    *,
    row_mask: np.ndarray | Sequence[np.ndarray] | None = None,
    domains: Domains | None = None,
    estimate: Any = None,
    derivatives: Any = None,
    loadings: Any = None,
    is_model: bool = False,
    is_total: bool = False,
    allow_for_skewness: bool | Sequence[bool] | None = None,
    compute_draws: Callable[[], list[np.ndarray]] | None = None,
) -> DesignCovariance:
    """Estimate a covariance and df, by linearisation or replicates as the design says.

    Row arrays are padded to `design.weighting.rows`, except `row_mask`. Pad `data` with
    copies of a valid row, and give unused rows valid values.

    Parameters
    ----------
    design
        A `Design`, or an object with a method `to_design()`.
    estimator
        A pure, hashable `estimator(weights, data) -> (estimates, ok)`. The weights are
        zero outside `row_mask`. The estimates are a vector; with `domains`, a table
        (variable, `domains.slots`) in which a row affects only its own domain. If None,
        replicates are those of the weighted totals of `derivatives`.
    data
        A pytree of arrays.
    row_mask
        The rows used, or a list with one mask for each variable. By default the rows
        of the design's subset.
    domains
        A partition of the rows, from `Selection.domains`.
    estimate, derivatives
        The estimates, and their derivatives in the weights with the axes (variable,
        row), zero outside `row_mask`. By default both come from `estimator`.
    loadings
        The derivatives divided by each row's residual; for a mean, the row mask. They
        make the effective df more reliable where few rows carry an estimate.
    is_model
        Whether the estimates are the coefficients of one model.
    is_total
        Whether they are totals, which have a variance even within one sampled unit.
    allow_for_skewness
        Whether skewed influence values lower the df, for all variables or for each. By
        default they do, except in a model. Pass False for a logit or similar scale.
    compute_draws
        A faster way to each replicate set's estimates, as (replicate, estimate).

    Returns
    -------
    DesignCovariance
        Pass it to `Estimate`, with its `estimate` as a labelled Series.

    Raises
    ------
    ConvergenceError
        If the estimator fails on the sample, or in a replicate that may not be dropped.

    Examples
    --------
    >>> def compute_geometric_mean(weights, y):
    ...     return jnp.exp(weights @ jnp.log(y) / weights.sum()), True
    >>> design = Design({"y": [1.0, 2.0, 4.0, 8.0]}, df="design")
    >>> y = pad(design.table.get_numbers("y"), design.weighting.rows)
    >>> record = estimate_variance(design, compute_geometric_mean, y)
    >>> record.estimate.round(3), record.variances().round(3), record.df
    (array([2.828]), array([1.602]), array([3.]))
    """
    design = convert_to_design(design)
    status, design = design.status, design if domains is None else domains.design
    domains = domains or Domains(design)
    row_mask = design.inside if row_mask is None else row_mask
    is_shared = getattr(row_mask, "ndim", 2) == 1
    weights = design.weighting.arrays.weights

    def flatten(table: Any) -> np.ndarray:
        return domains.flat(table.reshape(len(table), -1))

    def mask_estimator() -> tuple[_MaskedEstimator, Any]:
        assert estimator is not None
        union: Any = row_mask if is_shared else reduce(or_, row_mask)
        return _MaskedEstimator(estimator), (pad(union, len(weights), False), data)

    if estimate is None or derivatives is None:
        masked, inputs = mask_estimator()
        if derivatives is None:
            estimate, ok, derivatives = _differentiate(masked, weights, inputs)
        else:
            estimate, ok = _evaluate(masked, weights, inputs)
        failure = fail_if(
            get_namespace(ok).logical_not(ok),
            Status.NOT_CONVERGED,
            lambda: ConvergenceError(
                "The estimator has no finite value on these rows."
            ),
        )
        status = merge_status(status, failure)
    estimate = flatten(get_namespace(estimate).atleast_1d(estimate))
    row_masks: Any = [row_mask] * len(derivatives) if is_shared else list(row_mask)
    averaged_stages = [
        number
        for number, stage in enumerate(design.stages)
        if stage.averaged is not None
    ]

    if (replication := design.replication) is None:
        sampling = linearised(domains, derivatives)
        parts = {n: linearised(domains, derivatives, n) for n in averaged_stages}
    else:
        if compute_draws is not None:
            draws = compute_draws()
        elif estimator is None:
            draws = _compute_linear_draws(domains, estimate, derivatives)
        else:
            draws = [
                tables.reshape(*tables.shape[:2], -1)[..., : domains.count]
                .transpose(0, 2, 1)
                .reshape(len(tables), -1)
                for tables in replicate(design, *mask_estimator())
            ]
        sampling = replicated(replication, estimate, draws)
        averaged_draws = [
            (each, own)
            for each, own in zip(replication.sets, draws, strict=True)
            if isinstance(each, GeneratedReplicates)
            and each.stage.averaged is not None
            and not each.in_reference
        ]
        parts = {
            n: replicated(replace(replication, sets=(each,)), estimate, [own])
            for n, (each, own) in zip(averaged_stages, averaged_draws, strict=False)
        }
    is_symmetric = not is_model if allow_for_skewness is None else allow_for_skewness
    is_symmetric = np.broadcast_to(is_symmetric, len(row_masks)).tolist()
    influence = Influence(
        domains, row_masks, derivatives, loadings, is_model, is_symmetric
    )
    return DesignCovariance(estimate, influence, sampling, parts, is_total, status)


def _compute_linear_draws(
    domains: Domains, estimate: np.ndarray, derivatives: np.ndarray
) -> list[np.ndarray]:
    """Move the estimates by the change in the weighted totals of their derivatives."""
    design = domains.design
    weights = design.weighting.weights
    totals = domains.sum_rows(weights * derivatives[:, : len(weights)])
    grouped = GroupedColumns(derivatives, domains.padded, domains.count)
    return [
        estimate + (tables - totals).transpose(0, 2, 1).reshape(len(tables), -1)
        for (tables,) in compute_replicate_totals(design, [grouped])
    ]
