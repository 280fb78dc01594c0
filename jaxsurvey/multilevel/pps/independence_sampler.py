"""Metropolis sampling of a few parameters, from an adapted independent proposal.

Once the conjugate parts of a model are integrated out, two to five parameters remain.
Their proposals are evaluated in vectorised batches, and need no gradients.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxsurvey.core.mcmc import Chains
from jaxsurvey.multilevel.pps.streams import Stream

_BATCH_SIZE = 200
_ELITE_COUNT = 20
_PROPOSAL_DF = 4


def sample_by_independence(
    log_density: Callable[[Array], Array],
    start: Float[Array, " parameters"],
    stream: Stream,
    chains: int,
    draws: int,
) -> Float[Array, "chains draws parameters"]:
    """Sample unconstrained parameters that lie within a few units of `start`.

    The proposal is a multivariate t. In each round of adaptation it takes the mean and
    covariance of a batch, under importance weights capped at the `_ELITE_COUNT`-th
    largest. It is then fixed, so that the chains have exactly the target density.
    """
    dimension = len(start)
    round_count, thinning = 3 * dimension, max(dimension - 1, 1)
    step_count = (draws + 20) * thinning  # the first 20 draws are discarded
    batch_count = round_count - (-chains * step_count // _BATCH_SIZE)
    normal_stream, uniform_stream = stream.split()
    shape = batch_count, _BATCH_SIZE
    exponentials = uniform_stream.draw_exponential(3, *shape)
    noise = normal_stream.draw_normal(*shape, dimension)
    noise /= jnp.sqrt(exponentials[:2].mean(0))[..., None]  # chi-square over its 4 df
    log_proposal = (
        -(_PROPOSAL_DF + dimension) / 2 * jnp.log1p((noise**2).sum(-1) / _PROPOSAL_DF)
    )

    def run_batch(proposal: tuple[Array, Array], batch: tuple[Array, ...]) -> tuple:
        index, noise, log_proposal = batch
        points = proposal[0] + noise @ proposal[1]
        log_weights = jax.vmap(log_density)(points) - log_proposal
        log_weights = jnp.where(jnp.isfinite(log_weights), log_weights, -jnp.inf)
        cap = lax.top_k(log_weights, _ELITE_COUNT)[0][-1]
        weights = jax.nn.softmax(jnp.minimum(log_weights, cap))
        centred = points - weights @ points
        factor = jnp.linalg.cholesky(weights * centred.T @ centred).T
        adapted = jax.tree.map(
            lambda new, old: jnp.where(index < round_count, new, old),
            (weights @ points, factor),
            proposal,
        )
        return adapted, (points, log_weights)

    points, log_weights = lax.scan(
        run_batch,
        (start, jnp.eye(dimension)),
        (jnp.arange(batch_count), noise, log_proposal),
    )[1]
    points, log_weights = points.reshape(-1, dimension), log_weights.ravel()
    indices = round_count * _BATCH_SIZE + jnp.arange(step_count * chains).reshape(
        -1, chains
    )

    def take_step(current: Array, index: Array) -> tuple[Array, Array]:
        threshold = log_weights[current] - exponentials[2].ravel()[index]
        current = jnp.where(log_weights[index] > threshold, index, current)
        return current, current

    accepted = lax.scan(take_step, indices[0], indices)[1]
    return points[accepted[::thinning][-draws:].T]


def build_chains(draws: dict[str, Array]) -> Chains:
    """The record of a sampler that has no divergences."""
    return Chains(draws, jnp.zeros(next(iter(draws.values())).shape[:2], bool))
