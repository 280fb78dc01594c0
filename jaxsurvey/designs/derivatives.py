"""Derivatives of estimates in the weights, with the axes (variable, row).

They are an array, or a record that makes one variable's row on request, so that memory
is proportional to the rows. A record has `len`, an integer index and `combine`.
"""

from typing import Any

import equinox as eqx
import numpy as np

from jaxsurvey.core.tracing import (
    take,
)


def expand_to_rows(table: Any, domain: Any) -> Any:
    """Give each row the entry of its domain, from a last axis of domains."""
    return take(table, domain)


def combine_derivatives(derivatives: Any, coefficients: Any, domain: Any) -> Any:
    """Differentiate the sum of `coefficients` (variable, domain) times estimates."""
    if hasattr(derivatives, "combine"):
        return derivatives.combine(coefficients, domain)
    if domain is None:
        return coefficients[:, 0] @ derivatives
    return (take(coefficients, domain) * derivatives).sum(0)


def list_blocks(derivatives: Any) -> tuple[Any, ...]:
    """List the parts that a traced index can select from."""
    is_concatenated = isinstance(derivatives, Concatenated)
    return derivatives.blocks if is_concatenated else (derivatives,)


class RowProducts(eqx.Module):
    """The rows of `matrix`, each multiplied by `factor`."""

    matrix: Any
    factor: Any

    def __len__(self) -> int:
        return len(self.matrix)

    def __getitem__(self, variable: Any) -> Any:
        return self.matrix[variable] * self.factor

    def combine(self, coefficients: Any, domain: Any) -> Any:
        return combine_derivatives(self.matrix, coefficients, domain) * self.factor


class LevelDerivatives(eqx.Module):
    """Of each level's total over the total of `x`: ([code = l] - ratio x) / total.

    `code` is -1, and `x` is 0, in rows that are not used. The tables have a last axis
    of domains. For plain totals, `ratios` are 0 and `inverse_totals` are 1.
    """

    code: Any
    x: Any
    domain: Any
    ratios: Any
    inverse_totals: Any

    def __len__(self) -> int:
        return len(self.ratios)

    def _scale(self, numerator: Any, ratio: Any) -> Any:
        residual = numerator - expand_to_rows(ratio, self.domain) * self.x
        return residual * expand_to_rows(self.inverse_totals, self.domain)

    def __getitem__(self, level: Any) -> Any:
        return self._scale(self.code == level, self.ratios[level])

    def combine(self, coefficients: Any, domain: Any) -> Any:
        slots = coefficients.shape[1]
        own = take(
            coefficients.ravel(), self.code * slots + (0 if domain is None else domain)
        )
        return self._scale(own * (self.code >= 0), (coefficients * self.ratios).sum(0))


class Concatenated(eqx.Module):
    """The variables of several blocks, in order."""

    blocks: tuple[Any, ...]

    def __len__(self) -> int:
        return sum(map(len, self.blocks))

    def __getitem__(self, variable: int) -> Any:
        for block in self.blocks:
            if variable < len(block):
                return block[variable]
            variable -= len(block)
        raise IndexError(variable)

    def combine(self, coefficients: Any, domain: Any) -> Any:
        ends = np.cumsum([len(block) for block in self.blocks])
        return sum(
            combine_derivatives(block, coefficients[end - len(block) : end], domain)
            for block, end in zip(self.blocks, ends, strict=True)
        )
