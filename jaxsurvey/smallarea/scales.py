"""The scales on which area means are modelled, and the way back from them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array


class Scale(NamedTuple):
    """A link g, for a model of g(area mean).

    A unit's variance is taken to be proportional to a quadratic function of its
    area's mean, ``mean * (linear + quadratic * mean)``.
    """

    link: Callable[[Any], Array]
    inverse: Callable[[Any], Array]
    linear: float = 0.0
    quadratic: float = 0.0
    bounds: tuple[float, float] = (-np.inf, np.inf)
    # The predictors at which the link can be linearised, given the overall mean.
    clip_predictor: Callable[[Array, Array], Array] = lambda eta, _: eta
    allows_firth_penalty: bool = False

    @property
    def is_share(self) -> bool:
        return self.bounds == (0, 1)

    def compute_variance_function(self, mean: Any) -> Any:
        return mean * (self.linear + self.quadratic * mean)


def _compute_arcsine(share: Any) -> Array:
    return jnp.arcsin(jnp.sqrt(share))


def _clip_arcsine(eta: Array, mean: Array) -> Array:
    """The inverse is flat at both ends, so stay a fifth of the way to the mean."""
    center = _compute_arcsine(mean)
    return jnp.clip(eta, 0.2 * center, 0.2 * center + 0.4 * np.pi)


SCALES = {
    "identity": Scale(jnp.asarray, jnp.asarray),
    "log": Scale(jnp.log, jnp.exp, 0, 1, (0, np.inf)),
    "logit": Scale(
        lambda share: jnp.log(share / (1 - share)),
        jax.nn.sigmoid,
        1,
        -1,
        (0, 1),
        lambda eta, _: jnp.clip(eta, -30, 30),
        allows_firth_penalty=True,
    ),
    "arcsine": Scale(
        _compute_arcsine,
        lambda eta: jnp.sin(jnp.clip(eta, 0, np.pi / 2)) ** 2,
        1,
        -1,
        (0, 1),
        _clip_arcsine,
    ),
}
