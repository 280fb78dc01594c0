"""Single-stage sampling with a penalised spline, after Zangeneh and Little."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, PRNGKeyArray

from jaxsurvey.core.precision import require_float64
from jaxsurvey.multilevel.pps.arrays import CHAIN_COUNT, Prediction, predict_from_chains
from jaxsurvey.multilevel.pps.bayes import compute_log_half_normal_prior
from jaxsurvey.multilevel.pps.independence_sampler import (
    build_chains,
    sample_by_independence,
)
from jaxsurvey.multilevel.pps.sizes import Sizes
from jaxsurvey.multilevel.pps.streams import Stream

_KNOTS = 10


class _Spline(NamedTuple):
    """y is normal about a linear spline in the size x, with deviation sigma x^power."""

    sizes: Sizes
    y: Array
    knots: Array

    def normalize_sizes(self, sizes: Array) -> Array:
        return sizes / self.sizes.sampled.mean()

    def build_basis(self, sizes: Array) -> Array:
        hinges = self.normalize_sizes(jnp.maximum(sizes - self.knots[:, None], 0))
        return jnp.vstack(
            [jnp.ones_like(sizes), self.normalize_sizes(sizes) - 1, hinges]
        )

    def compute_deviations(self, draw: dict[str, Array], sizes: Array) -> Array:
        return draw["sigma"] * self.normalize_sizes(sizes) ** draw["power"]

    def integrate_coefficients(self, draw: dict[str, Array]) -> tuple[Array, ...]:
        """The coefficients' prior scale; their mean and precision's factor on that
        scale; and the log-likelihood with them integrated out."""
        scale = jnp.append(jnp.full(2, 10.0), jnp.full(_KNOTS, draw["tau"]))
        deviations = self.compute_deviations(draw, self.sizes.sampled)
        x = scale[:, None] * self.build_basis(self.sizes.sampled) / deviations
        y = self.y / deviations
        factor = jnp.linalg.cholesky(jnp.eye(len(x)) + x @ x.T)
        mean = cho_solve((factor, True), x @ y)
        squares = ((y - mean @ x) ** 2).sum() + mean @ mean
        logs = jnp.log(deviations).sum() + jnp.log(jnp.diag(factor)).sum()
        return scale, mean, factor, -squares / 2 - logs


def _constrain(theta: Array) -> dict[str, Array]:
    """tau and sigma are half-normal a priori, and the power uniform on (-0.5, 1.5)."""
    tau, sigma, logit = jnp.unstack(theta, axis=-1)
    return {
        "tau": jnp.exp(tau),
        "sigma": jnp.exp(sigma),
        "power": 2 * jax.nn.sigmoid(logit) - 0.5,
    }


@partial(jax.jit, static_argnames=("unsampled_count", "size_model", "draws"))
def predict_single_stage_mean(
    key: PRNGKeyArray,
    y: Array,
    sizes: Sizes,
    *,
    unsampled_count: int,
    size_model: str,
    draws: int,
) -> Prediction:
    """The posterior of the mean of `y`, which should be on a standard scale."""
    require_float64()
    knots = jnp.quantile(sizes.sampled, jnp.arange(1, _KNOTS + 1) / (_KNOTS + 1))
    spline, (sampler_stream, stream) = (
        _Spline(sizes, y, knots),
        Stream.from_key(key).split(),
    )

    def compute_log_posterior(theta: Array) -> Array:
        log_prior = compute_log_half_normal_prior(theta[:2]).sum()
        log_prior += jax.scipy.stats.logistic.logpdf(theta[2])
        return spline.integrate_coefficients(_constrain(theta))[-1] + log_prior

    def draw_mean(stream: Stream, draw: dict[str, Array], unsampled: Array) -> Array:
        scale, mean, factor, _ = spline.integrate_coefficients(draw)
        noise = stream.draw_normal(len(mean) + 1)
        coefficients = scale * (
            mean + solve_triangular(factor, noise[1:], 1, lower=True)
        )
        total = coefficients @ spline.build_basis(unsampled).sum(1)
        total += jnp.linalg.norm(spline.compute_deviations(draw, unsampled)) * noise[0]
        return (y.sum() + total) / (len(y) + unsampled_count)

    start = jnp.array([-1.0, -1.0, 0.0])
    theta = sample_by_independence(
        compute_log_posterior, start, sampler_stream, CHAIN_COUNT, draws
    )
    chains = build_chains(_constrain(theta))
    return predict_from_chains(
        draw_mean, stream, chains, sizes, unsampled_count, size_model
    )
