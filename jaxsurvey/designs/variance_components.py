"""The one routine that turns influence values into a variance."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.ops import segment_sum
from jaxtyping import Float, Int

from jaxsurvey.core.families import Rows


class Source(eqx.Module):
    """One independent source of variance: a stage of sampling, or response::

        V(z) = sum over units of scale (total of z in the unit - its centre)^2

    A stratum's centre is `share` of its own total plus `pooled` of the whole.
    Poisson selection has no centre. A source may cover some rows only, as a second
    phase or table does; the rest are in no unit.
    """

    unit: Int[Any, " rows"] | None  # None if each row is a unit
    stratum: Any  # of each unit; with `share`, None if rows are units without a centre
    scale: Float[Any, " units"]
    share: Any  # of each stratum
    pooled: Float[Any, " strata"] | None = None
    # The weighting step whose response it varies; None if it varies being sampled.
    response: int | None = eqx.field(static=True, default=None)

    def _totals(self, z: Rows) -> tuple[jax.Array, jax.Array]:
        units = z if self.unit is None else segment_sum(z, self.unit, len(self.stratum))
        return units, segment_sum(units, self.stratum, len(self.share))

    def _centres(self, strata: jax.Array, whole: jax.Array) -> jax.Array:
        return self.share * strata + (
            0.0 if self.pooled is None else self.pooled * whole
        )

    def roots(self, z: Rows) -> jax.Array:
        """Values, linear in `z`, whose squares add up to the variance."""
        if self.stratum is None:
            return jnp.sqrt(self.scale) * z
        units, strata = self._totals(z)
        centres = self._centres(strata, strata.sum())
        return jnp.sqrt(self.scale) * (units - centres[self.stratum])


def compute_pooled_df(
    variance: Any, part: Any, df_of_rest: Any, df_of_part: Any
) -> Any:
    """Satterthwaite's degrees of freedom for a sum of two variances; NumPy or JAX."""
    share = part / (variance + 1e-300)
    return 1 / ((1 - share) ** 2 / df_of_rest + share**2 / (df_of_part + 1e-300))


def volunteers_df(weights: Any, scale: Any, total: Callable[[Any], Any]) -> Any:
    """A few large weights dominate a variance, and leave it few degrees of freedom."""
    squares = scale * weights**2
    return (total(squares) ** 2 + 1e-300) / (total(squares**2) + 1e-300)


class DomainSource(eqx.Module):
    """A source whose units and strata are split by domain.

    Only pairs that hold a row are stored. `absent` is the summed scale of a
    stratum's other units, whose total in the domain is zero.
    """

    split: Source
    domain: Int[Any, " strata"]
    absent: Float[Any, " strata"]

    def variances(self, z: Rows, domains: int) -> jax.Array:
        source = self.split
        units, strata = source._totals(z)
        whole = segment_sum(strata, self.domain, domains)[self.domain]
        centres = source._centres(strata, whole)
        squares = source.scale * (units - centres[source.stratum]) ** 2
        by_stratum = segment_sum(squares, source.stratum, len(centres))
        return segment_sum(by_stratum + self.absent * centres**2, self.domain, domains)
