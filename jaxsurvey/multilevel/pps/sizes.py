"""Models of the population's sizes, from a sample drawn in proportion to them."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array, Float

from jaxsurvey.multilevel.pps.dirichlet_process import sample_mixture
from jaxsurvey.multilevel.pps.independence_sampler import sample_by_independence
from jaxsurvey.multilevel.pps.streams import Stream

SIZE_MODELS = ("bootstrap", "negative_binomial", "lognormal", "dirichlet_process")
CHECKED_STATISTICS = ("spread of log sizes", "skewness of log sizes", "largest size")
GRID_LENGTH = 256


class Sizes(NamedTuple):
    """The sampled sizes, and the number and total size of the whole population.

    `is_certain` marks clusters of inclusion probability 1, which say nothing of others.
    """

    sampled: Float[Any, " sampled"]
    count: Any
    total: Any
    is_certain: Any = False

    @property
    def is_random(self) -> Array:
        return ~jnp.broadcast_to(self.is_certain, self.sampled.shape)

    @property
    def certainty_size(self) -> Array:
        """The size that would be drawn with certainty."""
        return (self.total - self.sampled @ ~self.is_random) / self.is_random.sum()

    @property
    def unsampled_total(self) -> Array:
        return self.total - self.sampled.sum()

    def compute_log_ratio(self, sizes: Array) -> Array:
        """The log of `sizes` over the population's mean size."""
        return jnp.log(sizes * (self.count / self.total))


class SizePosterior(NamedTuple):
    """Draws of the distribution of a sampled size, as `mass` on `points`."""

    points: Float[Array, " points"]
    mass: Float[Array, "chains draws points"]
    parameters: dict[str, Array]


def compute_sampled_log_density(
    model: str, mean: Array, spread: Array, sizes: Array
) -> Array:
    """The log of x f(x) / E[x], where f has this `mean` and relative `spread`.

    The spread is the deviation of log x, or the negative binomial's shape^(-1/2).
    """
    if model == "lognormal":
        logs = jnp.log(sizes)
        location = jnp.log(mean) + spread**2 / 2
        return jax.scipy.stats.norm.logpdf(logs, location, spread) - logs
    shape, odds = spread**-2 + 1, mean * spread**2
    log_choices = gammaln(sizes - 1 + shape) - gammaln(shape) - gammaln(sizes)
    return (
        log_choices
        + (sizes - 1) * jnp.log(odds)
        - (sizes - 1 + shape) * jnp.log1p(odds)
    )


def compute_log_gamma_prior(log_value: Array) -> Array:
    """The log-density of the log of a Gamma(2, 2) variable, up to a constant."""
    return 2 * (log_value - jnp.exp(log_value))


def build_grid(model: str, sizes: Sizes) -> tuple[Array, Array]:
    """The midpoints and widths of geometric bins, up to the size of certainty."""
    if model == "negative_binomial":
        edges = jnp.ceil(jnp.geomspace(1.0, sizes.certainty_size, GRID_LENGTH + 1))
        return jnp.floor((edges[1:] + edges[:-1] - 1) / 2), jnp.diff(edges)
    smallest = sizes.sampled.min() / (1000 if model == "lognormal" else 10)
    edges = jnp.geomspace(smallest, sizes.certainty_size, GRID_LENGTH + 1)
    return (edges[1:] + edges[:-1]) / 2, jnp.diff(edges)


def sample_size_model(
    model: str, stream: Stream, sizes: Sizes, chains: int, draws: int
) -> SizePosterior:
    """Sample the posterior of one of `SIZE_MODELS`."""
    if model == "bootstrap":
        mass = stream.draw_exponential(chains, draws, len(sizes.sampled))
        return SizePosterior(sizes.sampled, mass * sizes.is_random, {})
    points, widths = build_grid(model, sizes)
    if model == "dirichlet_process":
        return _sample_dirichlet_process(stream, sizes, points, chains, draws)
    mean_size = sizes.total / sizes.count

    def compute_log_posterior(theta: Array) -> Array:
        mean, spread = mean_size * jnp.exp(theta[0]), jnp.exp(theta[1])
        loglik = compute_sampled_log_density(model, mean, spread, sizes.sampled)
        return (
            loglik @ sizes.is_random
            - theta[0] ** 2 / 2
            + compute_log_gamma_prior(theta[1])
        )

    theta = sample_by_independence(
        compute_log_posterior, jnp.array([0.0, -0.7]), stream, chains, draws
    )
    mean, spread = mean_size * jnp.exp(theta[..., :1]), jnp.exp(theta[..., 1:])
    log_density = compute_sampled_log_density(model, mean, spread, points)
    mass = jnp.exp(log_density - log_density.max(-1, keepdims=True)) * widths
    return SizePosterior(
        points, mass, {"size_mean": mean[..., 0], "size_spread": spread[..., 0]}
    )


def _sample_dirichlet_process(
    stream: Stream, sizes: Sizes, points: Array, chains: int, draws: int
) -> SizePosterior:
    """Fit the mixture, and resample its draws by how well they imply the known total.

    A component of small sizes barely shows in the sample, yet can hold most of the
    unsampled clusters. Only their known mean size limits it.
    """
    sampler_stream, stream = stream.split()
    logs, log_points = map(sizes.compute_log_ratio, (sizes.sampled, points))
    mixtures = sample_mixture(sampler_stream, logs, sizes.is_random, chains, draws)
    mass = jax.lax.map(
        lambda mixture: jnp.exp(mixture.compute_log_terms(log_points)).sum(0) + 1e-300,
        jax.tree.map(lambda leaf: leaf.reshape(chains * draws, -1), mixtures),
        batch_size=chains,
    )
    unsampled_mass = _compute_unsampled_mass(sizes, points, mass)
    unsampled_count = sizes.count - len(sizes.sampled)
    implied_total = unsampled_count * (unsampled_mass @ points) / unsampled_mass.sum(1)
    variance = 0.05**2 + 1 / unsampled_count
    squares = jnp.log(implied_total / sizes.unsampled_total) ** 2 / variance
    rows = _draw_indices(
        stream, (1 + squares / 4) ** -2.5, len(mass)
    )  # Student's t, 4 df
    return SizePosterior(
        points, mass[rows].reshape(chains, draws, -1), mixtures.summarize()
    )


def _compute_unsampled_mass(sizes: Sizes, points: Array, mass: Array) -> Array:
    return mass * jnp.maximum(sizes.certainty_size / points - 1, 0)


def _draw_indices(stream: Stream, mass: Array, count: int) -> Array:
    cumulative = jnp.cumsum(mass)
    levels = cumulative[-1] * stream.draw_uniform(count)
    return jnp.searchsorted(cumulative, levels, side="right")


def draw_unsampled_sizes(
    stream: Stream, sizes: Sizes, points: Array, mass: Array, count: int
) -> tuple[Array, Array]:
    """Sizes for `count` unsampled clusters, scaled to their known total.

    Also, which of `CHECKED_STATISTICS` are at least as large in a replicated sample.
    """
    unsampled_stream, replicate_stream = stream.split()
    unsampled_mass = _compute_unsampled_mass(sizes, points, mass)
    unsampled = points[_draw_indices(unsampled_stream, unsampled_mass, count)]
    replicated = points[_draw_indices(replicate_stream, mass, len(sizes.sampled))]
    compute = partial(_compute_statistics, row_mask=sizes.is_random)
    exceeds = compute(replicated) >= compute(sizes.sampled)
    return unsampled * (sizes.unsampled_total / unsampled.sum()), exceeds


def _compute_statistics(sizes: Array, row_mask: Array) -> Array:
    logs = jnp.log(sizes)
    logs -= logs.mean(where=row_mask)
    variance, third = (logs**2).mean(where=row_mask), (logs**3).mean(where=row_mask)
    return jnp.stack([variance, third / variance**1.5, (sizes * row_mask).max()])


def is_misfit(pvalues: Any) -> Any:
    """Whether each posterior predictive p-value is beyond 0.01 or 0.99."""
    return abs(pvalues - 0.5) > 0.49
