"""Replace many weighted values by Gauss's quadrature rule for their distribution."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.ops import segment_sum
from jaxtyping import Array

from jaxsurvey.core.execution import jit

_MIN_NORM = 1e-6  # below it, a panel has no more distinct values than nodes so far


@partial(jit, static_argnames=("panels", "nodes"))
def condense(
    y: Array, weights: Array, panel: Array, panels: int, nodes: int = 8
) -> tuple[Array, Array]:
    """Compute Gauss's rule for the values in each panel, by the Lanczos method.

    The rule reproduces the first 2 * `nodes` moments, so sums of a smooth function
    over many outcomes need only its nodes.

    Parameters
    ----------
    y, weights
        The values and their frequencies.
    panel
        The index of each value's panel, below `panels`.
    panels, nodes
        The number of panels, and of nodes in each. A panel with at most `nodes`
        distinct values keeps them.

    Returns
    -------
    tuple of Array
        The nodes and their weights, each with axes (panel, node).
    """
    sum_by_panel = partial(segment_sum, segment_ids=panel, num_segments=panels)
    sizes = sum_by_panel(weights)
    shares = weights / jnp.maximum(sizes, 1e-300)[panel]
    overall_mean = weights @ y / jnp.maximum(weights.sum(), 1e-300)
    centres = jnp.where(sizes > 0, sum_by_panel(shares * y), overall_mean)
    scales = jnp.sqrt(sum_by_panel(shares * (y - centres[panel]) ** 2))
    scales += 1e-8 * jnp.abs(centres) + 1e-150
    t = jnp.where(weights > 0, (y - centres[panel]) / scales[panel], 0.0)

    def advance(state: Any, _: None) -> tuple[Any, tuple[Array, Array]]:
        previous, current, norm = state
        diagonal = sum_by_panel(shares * t * current**2)
        following = (t - diagonal[panel]) * current - norm[panel] * previous
        norm = jnp.sqrt(sum_by_panel(shares * following**2))
        norm = jnp.where(norm > _MIN_NORM, norm, 0.0)
        following /= jnp.where(norm > 0, norm, jnp.inf)[panel]
        return (current, following, norm), (diagonal, norm)

    start = 0 * t, 1 + 0 * t, 0 * sizes
    diagonal, off_diagonal = jax.lax.scan(advance, start, length=nodes)[1]
    jacobi = diagonal.T[:, None] * jnp.eye(nodes)
    lower = off_diagonal.T[:, None] * jnp.eye(nodes, k=-1)
    points, vectors = jnp.linalg.eigh(jacobi + lower + lower.mT)
    masses = sizes[:, None] * vectors[:, 0] ** 2
    masses = jnp.where(masses > 1e-9 * sizes[:, None].clip(max=1), masses, 0.0)
    return centres[:, None] + scales[:, None] * points, masses
