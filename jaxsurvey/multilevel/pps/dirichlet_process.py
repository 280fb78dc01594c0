"""A Dirichlet process mixture of normals, for the log of the sampled sizes.

The concentration is 1. A component's precision is Gamma(2, `PRECISION_RATE`), and its
mean is normal about `PRIOR_MEAN` with `PRIOR_COUNT` times that precision.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxsurvey.multilevel.pps.streams import Stream

PRIOR_MEAN, PRIOR_COUNT, PRECISION_RATE = 0.3, 0.1, 0.2
COMPONENT_COUNT = 16
_BLOCK_LENGTH = 50  # sweeps whose random numbers are generated together
_WARMUP_BLOCKS = 2


class Mixture(NamedTuple):
    weights: Float[Array, "... components"]
    means: Float[Array, "... components"]
    precisions: Float[Array, "... components"]

    def compute_log_terms(self, values: Array) -> Float[Array, "components values"]:
        """The log of each component's weight times its density, up to a constant."""
        squares = self.precisions[:, None] * (values - self.means[:, None]) ** 2
        return jnp.log(self.weights * jnp.sqrt(self.precisions))[:, None] - squares / 2

    def summarize(self) -> dict[str, Array]:
        """Two functionals that do not depend on the order of the components."""
        mean = (self.weights * self.means).sum(-1)
        squares = (self.means - mean[..., None]) ** 2 + 1 / self.precisions
        log_variance = jnp.log((self.weights * squares).sum(-1))
        return {"log_size_mean": mean, "log_size_log_variance": log_variance}


class _Noise(NamedTuple):
    """The random numbers of one sweep."""

    unit_uniforms: Float[Array, "2 units"]
    unit_normals: Float[Array, " units"]
    component_uniforms: Float[Array, "4 components"]
    component_normals: Float[Array, " components"]


def _update_mixture(membership: Array, values: Array, noise: _Noise) -> Mixture:
    """Draw the mixture given the partition.

    An occupied component weighs Gamma(its count). The empty ones share an exponential
    weight by stick-breaking. Each gamma variate is a sum of terms, one for each member.
    """
    terms = [
        jnp.ones_like(values),
        values,
        values**2,
        -jnp.log(noise.unit_uniforms[1]),
        noise.unit_normals**2 / 2,
    ]
    count, total, squares, occupied_weights, half_chi_square = (
        jnp.stack(terms) @ membership.T
    )
    exponentials = -jnp.log(noise.component_uniforms[:3])
    fractions = jnp.where(count > 0, 1.0, noise.component_uniforms[3])
    empty_weights = jnp.cumprod(fractions) * (1 / fractions - 1)
    weights = occupied_weights + exponentials[2, 0] * empty_weights
    count += PRIOR_COUNT
    means = (total + PRIOR_COUNT * PRIOR_MEAN) / count
    rate = (
        PRECISION_RATE + (squares + PRIOR_COUNT * PRIOR_MEAN**2 - count * means**2) / 2
    )
    precisions = (exponentials[:2].sum(0) + half_chi_square) / rate
    means += noise.component_normals / jnp.sqrt(count * precisions)
    return Mixture(weights / weights.sum(), means, precisions)


def sample_mixture(
    stream: Stream, values: Array, row_mask: Array, chains: int, draws: int
) -> Mixture:
    """Run a blocked Gibbs sampler, which alternates the partition and the mixture.

    The result has the axes (chain, draw, component).
    """
    unit_count, components = len(values), jnp.arange(COMPONENT_COUNT)[:, None]

    def run_sweep(labels: Array, noise: _Noise) -> tuple[Array, Mixture]:
        mixture = _update_mixture(
            1.0 * ((labels == components) & row_mask), values, noise
        )
        log_terms = mixture.compute_log_terms(values)
        cumulative = jnp.tri(COMPONENT_COUNT) @ jnp.exp(log_terms - log_terms.max(0))
        return (cumulative < cumulative[-1] * noise.unit_uniforms[0]).sum(0), mixture

    def run_block(labels: Array, stream: Stream) -> tuple[Array, Mixture]:
        uniform_stream, normal_stream = stream.split()
        width = unit_count + COMPONENT_COUNT
        uniforms = uniform_stream.draw_uniform(_BLOCK_LENGTH, 4, width)
        normals = normal_stream.draw_normal(_BLOCK_LENGTH, width)
        noise = _Noise(
            uniforms[:, :2, :unit_count],
            normals[:, :unit_count],
            uniforms[..., unit_count:],
            normals[:, unit_count:],
        )
        return lax.scan(run_sweep, labels, noise)

    def run_chain(streams: Stream) -> Mixture:
        quartile = jnp.argsort(jnp.argsort(values)) * 4 // unit_count
        blocks = lax.scan(run_block, quartile, streams)[1]
        return jax.tree.map(
            lambda leaf: leaf.reshape(-1, COMPONENT_COUNT)[-draws:], blocks
        )

    block_count = _WARMUP_BLOCKS - (-draws // _BLOCK_LENGTH)
    return lax.map(run_chain, stream.spawn(chains, block_count))
