"""Find the cause of a failed regression, inside or outside a trace."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxsurvey.core.columns import inner
from jaxsurvey.core.execution import jit
from jaxsurvey.core.newton import is_regular
from jaxsurvey.core.status import Status

_MAX_PREDICTOR = 15.0  # a probability within 3e-7 of 0 or 1, on the logit scale


@jit
def compute_fit_status(ok: Any, samples: Sequence[tuple[Any, Any, Any]]) -> Array:
    """Return the `Status` of a fit to one sample or several.

    Each sample has columns with the axes (column, row), weights, and the last linear
    predictors of a probability, or 0.0 if the outcome is not categorical.
    """

    def find_cause() -> Array:
        gram = sum(inner(x * (weights != 0), x) for x, weights, _ in samples)
        is_separated = jnp.array(
            [
                ((jnp.abs(eta) > _MAX_PREDICTOR) & (weights != 0)).any()
                for _, weights, eta in samples
            ]
        ).any()
        cause = jnp.where(
            is_separated, int(Status.SEPARATION), int(Status.NOT_CONVERGED)
        )
        return jnp.where(is_regular(gram), cause, int(Status.SINGULAR)).astype(
            jnp.int32
        )

    return lax.cond(ok, lambda: jnp.int32(Status.OK), find_cause)
