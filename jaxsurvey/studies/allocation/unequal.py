"""The strategy that needs no strata or pilot: PPS sampling with a GREG estimator."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxsurvey.descriptive import arrays
from jaxsurvey.designs import calibrated, single_stage
from jaxsurvey.sampling import pps


class Units(NamedTuple):
    x: Array
    y: Array  # (unit, outcome)
    b: Array
    stratum: Array
    certain: Array  # by stratum


def pps_greg(
    key: PRNGKeyArray, units: Units, n: int, exponent_of: tuple[int, ...]
) -> tuple[Array, ...]:
    """Each outcome's mean and error, and its sample's size by stratum.

    Probabilities follow x^(b/2), and the model is a line with variance x^b.
    """
    results, order = [], np.argsort(exponent_of, kind="stable")
    for exponent in range(max(exponent_of) + 1):
        outcomes = np.flatnonzero(np.array(exponent_of) == exponent)
        spread = units.x ** units.b[outcomes[0]]
        size = jnp.where(
            units.certain[units.stratum],
            1e12 * jnp.sqrt(spread.max()),
            jnp.sqrt(spread),
        )
        sample = pps(key, size, n)
        x = jnp.stack([jnp.ones(n), units.x[sample.units] - units.x.mean()], 1)
        design = single_stage(sample.weight, fraction=1 / sample.weight)
        design = calibrated(
            design, x, jnp.array([len(size), 0]), model_variance=spread[sample.units]
        )
        mean = arrays.mean(design, units.y[sample.units][:, outcomes])
        sizes = jnp.bincount(units.stratum[sample.units], length=len(units.certain))
        results.append((mean.estimate, mean.se, jnp.tile(sizes, (len(outcomes), 1))))
    return tuple(
        jnp.concatenate(parts)[np.argsort(order)]
        for parts in zip(*results, strict=True)
    )
