"""A matrix of category indicators and numeric columns, kept in compact form."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.ops import segment_sum
from jaxtyping import Array, Float, Int

Rows = Float[Array, " rows"]
SHORT = 4


def map_rows(function: Callable[[Array], Array], rows: Array) -> Array:
    """`vmap`, unrolled if short: XLA's matrix products crawl when a side is narrow."""
    if not 0 < len(rows) <= SHORT:
        return jax.vmap(function)(rows)
    return jnp.stack([function(row) for row in rows])


def sum_rows(rows: Array, short: int = SHORT) -> Array:
    """The sum over the first axis, unrolled if `short` so that it fuses."""
    return reduce(jnp.add, rows) if 0 < len(rows) <= short else rows.sum(0)


def inner(left: Array, right: Array) -> Array:
    """left @ right.T, for long rows."""
    return map_rows(lambda row: right @ row, left)


class Columns(eqx.Module):
    """`indicators` columns of zeros and ones, followed by the `numeric` ones.

    Rows with the same categories share a cell. For each margin, `ones` says in
    which column a cell has its one. Work on margins then follows cells, not rows.
    """

    numeric: Float[Any, "columns rows"]
    cell: Int[Any, " rows"] | None = None
    ones: Int[Any, "margins cells"] | None = None
    indicators: int = eqx.field(static=True, default=0)

    def __len__(self) -> int:
        return self.indicators + len(self.numeric)

    def times(self, coefficients: Float[Array, " columns"]) -> Rows:
        product = coefficients[self.indicators :] @ self.numeric
        if self.ones is None:
            return product
        return product + coefficients[self.ones].sum(0)[self.cell]

    def totals(self, weights: Rows) -> Float[Array, " columns"]:
        numeric = self.numeric @ weights
        if self.ones is None or self.cell is None:
            return numeric
        by_cell = segment_sum(weights, self.cell, self.ones.shape[1])
        # Cell by cell, since additions to one place in a row wait for each other.
        counts = jnp.zeros(self.indicators).at[self.ones.T].add(by_cell[:, None])
        return jnp.concatenate([counts, numeric])

    def totals_by(
        self, weights: Rows, group: Array, groups: int
    ) -> Float[Array, "columns groups"]:
        numeric = jax.vmap(lambda x: segment_sum(x * weights, group, groups))(
            self.numeric
        )
        counts = jnp.zeros((self.indicators, groups))
        for margin in () if self.ones is None else self.ones:
            counts = counts.at[margin[self.cell], group].add(weights, mode="drop")
        return jnp.concatenate([counts, numeric])

    def gram(self, weights: Rows) -> Float[Array, "columns columns"]:
        """X' diag(weights) X."""
        lower = map_rows(lambda x: self.totals(x * weights), self.numeric)
        if self.ones is None or self.cell is None:
            return lower
        by_cell = segment_sum(weights, self.cell, self.ones.shape[1])
        upper = jnp.zeros((self.indicators, self.indicators))
        for i, margin in enumerate(self.ones):
            upper = upper.at[margin[:, None], self.ones[i:].T].add(by_cell[:, None])
        pairs = upper + jnp.triu(upper, 1).T
        return jnp.block([[pairs, lower[:, : self.indicators].T], [lower]])

    def cross(self, weights: Rows, other: Columns) -> Array:
        """X' diag(weights) Z."""
        if len(other) < len(self):
            return other.cross(weights, self).T
        return jax.lax.map(
            lambda e: other.totals(weights * self.times(e)), jnp.eye(len(self))
        )
