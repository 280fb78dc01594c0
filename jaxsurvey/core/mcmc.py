"""Run NumPyro's NUTS or a variational fit as a pure function, and judge the draws."""

from collections.abc import Callable
from functools import partial
from math import gcd
from threading import RLock
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
lazy import numpyro
lazy import optax
lazy from numpyro import handlers
lazy from numpyro.diagnostics import effective_sample_size
lazy from numpyro.distributions import ImproperUniform, constraints
lazy from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, init_to_feasible
lazy from numpyro.infer.autoguide import AutoNormal
lazy from numpyro.infer.util import log_density

from jaxsurvey.core.errors import ConvergenceError, check_count

_CHECKED_DRAWS = 200
# NumPyro keeps its effect handlers on one global stack, so threads trace in turn.
NUMPYRO_LOCK = RLock()


class Chains(NamedTuple):
    """Draws and divergences, with chain and draw as their first axes."""

    draws: dict[str, Array]
    diverged: Array

    def map(self, function: Callable[..., Any], key: PRNGKeyArray) -> Any:
        """`function(key, draw)` for each draw."""
        draws = jax.tree.map(lambda each: each.reshape(-1, *each.shape[2:]), self.draws)
        keys = jax.random.split(key, self.diverged.size)
        return jax.lax.map(
            lambda pair: function(*pair), (keys, draws), batch_size=gcd(len(keys), 100)
        )

    def r_hat(self) -> Array:
        """The largest split R-hat."""

        def of(values: Array) -> Array:
            half = values.shape[1] // 2
            parts = jnp.concatenate([values[:, :half], values[:, -half:]])
            between, within = parts.mean(1).var(0, ddof=1), parts.var(1, ddof=1).mean(0)
            return jnp.sqrt(1 - 1 / half + between / within).max()

        return jnp.stack([of(values) for values in self.draws.values()]).max()

    def is_sound(self) -> Array:
        return (self.r_hat() < 1.05) & (self.diverged.mean() <= 0.01)

    def diagnostics(self) -> Diagnostics:
        with np.errstate(all="ignore"):
            sizes = [effective_sample_size(np.asarray(d)) for d in self.draws.values()]
        fewest = float(np.min([np.min(each) for each in sizes]))
        return Diagnostics(float(self.r_hat()), fewest, int(self.diverged.sum()))


class Approximation(NamedTuple):
    """Draws from a variational fit, and what share of them importance weights leave."""

    draws: dict[str, Array]
    efficiency: Array

    def is_sound(self) -> Array:
        return self.efficiency > 0.1

    def diagnostics(self) -> Diagnostics:
        count = len(jax.tree.leaves(self.draws)[0])
        return Diagnostics(np.nan, float(self.efficiency) * count, 0)


class Diagnostics(NamedTuple):
    """The worst split R-hat and effective sample size, and the divergences."""

    r_hat: float
    effective_draws: float
    divergences: int


@partial(jax.jit, static_argnames=("model", "chains", "warmup", "draws"))
def nuts(
    model: Callable[..., None],
    key: PRNGKeyArray,
    *data: Any,
    chains: int = 4,
    warmup: int | None = None,
    draws: int = 1000,
) -> Chains:
    """Sample `model(*data)`. It compiles once for each model and shape of data.

    Each chain keeps `draws`, after a `warmup` that is by default half as long.
    """
    warmup = draws // 2 if warmup is None else warmup

    def chain(key: PRNGKeyArray) -> Chains:
        kernel = NUTS(model, target_accept_prob=0.9)
        sampler = MCMC(kernel, num_warmup=warmup, num_samples=draws, progress_bar=False)
        sampler.run(key, *data, extra_fields=("diverging",))
        return Chains(sampler.get_samples(), sampler.get_extra_fields()["diverging"])

    with NUMPYRO_LOCK:
        return jax.lax.map(chain, jax.random.split(key, chains))


def variational(
    model: Callable[..., None],
    key: PRNGKeyArray,
    *data: Any,
    steps: int = 300,
    draws: int = 2000,
) -> Approximation:
    """Fit independent normals with optax, to a model in standard coordinates."""
    guide = AutoNormal(model, init_loc_fn=init_to_feasible, init_scale=1.0)
    optimiser = optax.adam(optax.cosine_decay_schedule(0.02, steps))
    fit_key, draw_key = jax.random.split(key)
    fit = SVI(model, guide, optimiser, Trace_ELBO())

    def compute_log_ratio(draw: dict[str, Array]) -> Array:
        proposal = log_density(handlers.seed(guide, 0), data, {}, fitted | draw)[0]
        return log_density(model, data, {}, draw)[0] - proposal

    with NUMPYRO_LOCK:
        fitted = fit.run(fit_key, steps, *data, progress_bar=False).params
        samples = guide.sample_posterior(draw_key, fitted, sample_shape=(draws,))
        checked = jax.tree.map(lambda values: values[:_CHECKED_DRAWS], samples)
        weights = jax.nn.softmax(jax.lax.map(compute_log_ratio, checked))
    return Approximation(samples, 1 / (len(weights) * weights @ weights))


def check_draws(draws: Any) -> int:
    return check_count("draws", draws, 100, 100_000)


def rescaled(centred: Array, covariance: Array) -> Array:
    """Give draws this covariance, by the linear map that moves them least."""
    own = jnp.linalg.cholesky(centred.T @ centred / (len(centred) - 1))
    values, vectors = jnp.linalg.eigh(own.T @ covariance @ own)
    half = jnp.linalg.solve(own.T, vectors)
    return centred @ (half * jnp.sqrt(jnp.maximum(values, 0)) @ half.T)


def compute_whitening_factor(hessian: Array) -> Array:
    """R such that u @ R has covariance inverse(hessian), for standard normal u."""
    factor = jnp.linalg.cholesky(hessian)
    return jax.scipy.linalg.solve_triangular(factor, jnp.eye(len(factor)), lower=True)


def flat(name: str, count: int) -> Array:
    """A NumPyro vector without a prior of its own; factors give its density."""
    line = ImproperUniform(constraints.real_vector, (), (count,))
    return jnp.asarray(numpyro.sample(name, line))


def diagnose(record: Chains | Approximation, what: str) -> Diagnostics:
    """Raise unless chains agree, mix and seldom diverge, or a fit is close."""
    found = record.diagnostics()
    if not (record.is_sound() and found.effective_draws > 100):
        raise ConvergenceError(
            f"The sampler for {what} failed: R-hat {found.r_hat:.3f}, "
            f"{found.effective_draws:.0f} effective draws, "
            f"{found.divergences} divergences."
        )
    return found
