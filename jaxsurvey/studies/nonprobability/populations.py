"""The population of the nonprobability study, and its reference surveys."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray
from scipy.special import expit, ndtri

from jaxsurvey import sampling
from jaxsurvey.core.precision import float64
from jaxsurvey.designs import ArrayDesign, independent, single_stage
from jaxsurvey.sampling.unequal import compute_poisson_capacity
from jaxsurvey.twophase.quadrature import condense

UNIT_COUNT, CLUSTER_SIZE = 20_000, 20
THETA = np.array([-2.5, 1.0])
X = ndtri((np.arange(UNIT_COUNT) + 0.5) / UNIT_COUNT)
Y = 1 + X + np.sqrt(2) * np.sin(np.arange(1, UNIT_COUNT + 1))
PARTICIPATION = expit(THETA[0] + THETA[1] * X)
_CENSUS_PANELS = 8


class ReferenceDesign(NamedTuple):
    """How a reference survey is drawn: by "poisson", by "clusters", or a "census"."""

    kind: str
    fraction: float
    overlap: str


class Frame(NamedTuple):
    """Each unit's probability of being in a reference, and what its kind needs."""

    inclusion: Any
    cluster_units: Any = None  # with axes (cluster, member)
    census: tuple[Any, Any] | None = None  # quadrature nodes and weights for x


class Reference(NamedTuple):
    """A drawn reference survey."""

    x: Any
    inclusion: Any
    design: ArrayDesign
    df: Any


def build_frame(design: ReferenceDesign) -> Frame:
    if design.kind == "census":
        return Frame(np.ones(UNIT_COUNT), census=_condense_census())
    size = {
        "high": PARTICIPATION,
        "low": expit(THETA[0] - X),
        "top_fifth": np.where(np.quantile(X, 0.8) < X, 5.0, 1.0),
    }[design.overlap].copy()
    cluster_units = None
    if design.kind == "clusters":  # with an intraclass correlation in x of about 0.5
        noise = ndtri((7919 * np.arange(UNIT_COUNT) % UNIT_COUNT + 0.5) / UNIT_COUNT)
        cluster_units = np.argsort(X + noise).reshape(-1, CLUSTER_SIZE)
        size[cluster_units] = size[cluster_units].mean(1, keepdims=True)
    inclusion = np.minimum(design.fraction * UNIT_COUNT * size / size.sum(), 1.0)
    return Frame(inclusion, cluster_units)


@float64
def _condense_census() -> tuple[np.ndarray, np.ndarray]:
    """Return nodes and weights that reproduce sums of smooth functions over `X`."""
    panel = np.clip(np.floor(X + _CENSUS_PANELS / 2), 0, _CENSUS_PANELS - 1).astype(int)
    nodes, weights = condense(X, np.ones(UNIT_COUNT), panel, _CENSUS_PANELS)
    return np.ravel(nodes), np.ravel(weights)


def draw_reference(
    key: PRNGKeyArray, frame: Frame, x: Any, fraction: float
) -> Reference:
    if frame.census is not None:
        nodes, weights = frame.census
        ones = jnp.ones(len(nodes))
        design = replace(independent(ones), base=weights, weights=weights)
        return Reference(nodes, ones, design, UNIT_COUNT - 1)
    if frame.cluster_units is None:
        row_count = compute_poisson_capacity(np.full(UNIT_COUNT, fraction))
        sample = sampling.poisson(key, frame.inclusion, rows=row_count)
        units, df = sample.units, (sample.weight > 0).sum() - 1
        return Reference(
            x[units], frame.inclusion[units], independent(sample.weight), df
        )
    count = round(fraction * UNIT_COUNT / CLUSTER_SIZE)
    clusters = sampling.pps(
        key, frame.inclusion[frame.cluster_units[:, 0]], count
    ).units
    units = frame.cluster_units[clusters].ravel()
    design = single_stage(
        1 / frame.inclusion[units],
        cluster=np.arange(len(units)) // CLUSTER_SIZE,
        clusters=count,
        fraction=frame.inclusion[units],
    )
    return Reference(x[units], frame.inclusion[units], design, count - 1)
