"""Weakly informative priors on coefficients, with random walks along splines."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsurvey.core.newton import Vector

_SHAPE, _RATE = 1.0, 0.05  # of the inverse gamma prior on a walk's step variance


class Prior(eqx.Module):
    """A normal prior. Each walk's variance is integrated out, which aids sampling.

    `walks` holds the (start, stop) indices of each spline's coefficients.
    """

    precision: Float[Any, " columns"]
    walks: tuple[tuple[int, int], ...] = eqx.field(static=True, default=())

    def compute_loss(self, theta: Vector) -> Array:
        """Compute the negative log density, up to a constant."""
        total = self.precision @ theta**2 / 2
        for start, stop in self.walks:
            steps = jnp.diff(theta[start:stop], prepend=0.0)
            total += (_SHAPE + len(steps) / 2) * jnp.log1p(steps @ steps / (2 * _RATE))
        return total


def build_weak_prior(
    x: Any, row_mask: Any, walks: tuple[tuple[int, int], ...] = ()
) -> Prior:
    """Give each coefficient an SD of 2.5 over its column's SD; 10 for a constant."""
    mean = x @ row_mask / row_mask.sum()
    variance = (x - mean[:, None]) ** 2 @ row_mask / row_mask.sum()
    xp = variance.__array_namespace__()
    return Prior(xp.where(variance < 1e-20, 0.01, variance / 2.5**2), walks)
