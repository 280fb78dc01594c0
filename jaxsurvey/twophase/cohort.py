"""A two-phase sample as arrays."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ops import segment_sum
from jaxtyping import Array, Float, Int

from jaxsurvey.core.columns import SHORT, inner, map_rows, sum_rows

_MAX_DENSE_GROUPS = 8  # up to which a matrix product is faster than a scatter


def _sum_by_group(values: Array, group: Array, group_count: int) -> Array:
    """Sum over the last axis within groups, which become the first axis."""
    if group_count > _MAX_DENSE_GROUPS:
        return segment_sum(values.T, group, group_count)
    return (1.0 * (group == jnp.arange(group_count)[:, None])) @ values.T


class Cohort(NamedTuple):
    """The measured rows, and counts of the other rows by stratum and event.

    An event is a class of the outcome, or with `event_values` one outcome. A cell is
    a stratum and a class.

    Attributes
    ----------
    x, y
        The measured rows' model matrix, with axes (row, column), and outcomes.
    stratum, outcome_class
        Each measured row's cell.
    frequency_weights
        How often each row occurs; 0 for padding.
    class_bounds
        The cuts between classes. For categories, a matrix with axes (class, category)
        that marks each category's class.
    unmeasured_counts
        The unmeasured rows of each stratum and event.
    event_values, event_class
        The outcome and the class of each event, if events are not classes.
    probability
        Each cell's selection probability, if it is known.
    has_outcome
        0 for a measured row whose outcome is missing.
    missing_counts
        The cohort's rows without an outcome in each stratum, if there are any.
    """

    x: Float[Any, "rows columns"]
    y: Float[Any, " rows"]
    stratum: Int[Any, " rows"]
    outcome_class: Int[Any, " rows"]
    frequency_weights: Float[Any, " rows"]
    class_bounds: Any
    unmeasured_counts: Float[Any, "strata events"]
    event_values: Float[Any, "strata events"] | None = None
    event_class: Int[Any, "strata events"] | None = None
    probability: Float[Any, "strata classes"] | None = None
    has_outcome: Any = 1.0
    missing_counts: Float[Any, " strata"] | None = None

    @property
    def stratum_count(self) -> int:
        return len(self.unmeasured_counts)

    @property
    def class_count(self) -> int:
        return len(self.class_bounds) + (jnp.ndim(self.class_bounds) == 1)

    @property
    def cell(self) -> Array:
        return self.stratum * self.class_count + self.outcome_class

    @property
    def complete_weights(self) -> Array:
        """The frequency of each row that has both x and y."""
        return self.frequency_weights * self.has_outcome

    def sum_by_stratum(self, values: Array, weights: Array) -> Array:
        """Sum weighted `values` over the rows; strata become the first axis."""
        if self.stratum_count > _MAX_DENSE_GROUPS:
            return _sum_by_group(values * weights, self.stratum, self.stratum_count)
        return map_rows(lambda member: values @ member, self._split_weights(weights))

    def sum_products(self, left: Array, right: Array) -> Array:
        """Compute left @ right.T within strata, which become the first axis."""
        if self.stratum_count == 1:
            return inner(left, right)[None]
        if self.stratum_count > _MAX_DENSE_GROUPS and len(left) <= SHORT:
            products = left.T[:, :, None] * right.T[:, None]
            return segment_sum(products, self.stratum, self.stratum_count)
        members = self._split_weights(jnp.ones(len(self.y)))
        return map_rows(lambda member: inner(left, right * member), members)

    def _split_weights(self, weights: Array) -> Array:
        return (self.stratum == jnp.arange(self.stratum_count)[:, None]) * weights

    def expand_to_rows(self, table: Array) -> Array:
        """Give each row its stratum's entry of `table`; rows become the last axis."""
        if self.stratum_count > SHORT:
            return table.T[..., self.stratum]
        # Unlike a gather, a selection fuses with the arithmetic that uses it.
        rows = jnp.broadcast_to(table[0][..., None], (*table.shape[1:], len(self.y)))
        for stratum in range(1, self.stratum_count):
            rows = jnp.where(self.stratum == stratum, table[stratum][..., None], rows)
        return rows

    def contract_events(self, table: Array, by_event: Array) -> Array:
        """Sum `by_event` (event, row) times the row's entry of `table` over events."""
        if self.stratum_count > SHORT or len(by_event) <= SHORT:
            return sum_rows(self.expand_to_rows(table) * by_event)
        members = self._split_weights(jnp.ones(len(self.y)))
        return sum_rows(members * map_rows(lambda row: row @ by_event, table))

    def count_strata(self) -> Array:
        """Count each stratum's rows that have x, y or both."""
        measured = _sum_by_group(
            self.frequency_weights, self.stratum, self.stratum_count
        )
        return measured + self.unmeasured_counts.sum(1)

    def count_cells(self) -> tuple[Array, Array]:
        """Count each cell's complete rows, and all its rows that have an outcome."""
        shape = self.stratum_count, self.class_count
        measured = _sum_by_group(self.complete_weights, self.cell, shape[0] * shape[1])
        measured, unmeasured = measured.reshape(shape), self.unmeasured_counts
        if self.event_class is not None:
            is_member = self.event_class[..., None] == jnp.arange(shape[1])
            unmeasured = (unmeasured[..., None] * is_member).sum(1)
        return measured, measured + unmeasured

    def compute_fractions(self, known: bool = False) -> Array:
        """Compute each cell's selection probability; 1 if the cell is empty."""
        if known and self.probability is not None:
            return self.probability
        measured, sizes = (jax.lax.stop_gradient(self) if known else self).count_cells()
        return jnp.where(sizes > 0, measured / jnp.where(sizes > 0, sizes, 1.0), 1.0)

    def compute_outcome_factors(self) -> Array:
        """Compute each stratum's rows over those that have an outcome."""
        if self.missing_counts is None:
            return jnp.ones(self.stratum_count)
        sizes = self.count_cells()[1].sum(1)
        return 1 + self.missing_counts / jnp.where(sizes > 0, sizes, 1.0)

    def compute_weights(self, known: bool = False) -> Array:
        """Compute each row's frequency over its probability of being complete."""
        fractions = self.compute_fractions(known)
        factors = self.compute_outcome_factors()[:, None]
        by_cell = factors / jnp.where(fractions > 0, fractions, 1.0)
        return self.complete_weights * by_cell.ravel()[self.cell]

    def by_class(self) -> Cohort:
        """Keep only the classes of the unmeasured rows' outcomes."""
        measured, sizes = self.count_cells()
        return self._replace(
            unmeasured_counts=sizes - measured, event_values=None, event_class=None
        )
