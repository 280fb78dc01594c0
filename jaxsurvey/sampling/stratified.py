"""Simple random sampling without replacement within strata."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxsurvey.core.errors import SurveyError
from jaxsurvey.core.loops import read_row, run_native_loop, select_by_device, write_row
from jaxsurvey.core.precision import require_float64
from jaxsurvey.sampling.parallel_shuffle import draw_all_units
from jaxsurvey.sampling.random_streams import create_stream
from jaxsurvey.sampling.sparse_shuffle import ShuffleState, create_shuffle, draw_unit


class Sample(eqx.Module):
    """Rows of a frame, with the inverse of their inclusion probabilities.

    Padding has weight zero, repeats a valid row and lies in the stratum after the
    last. If the sample asked for is impossible, `ok` is false and weights are NaN.
    """

    units: Int[Array, " rows"]
    stratum: Int[Array, " rows"]
    weight: Float[Array, " rows"]
    ok: Bool[Array, ""]


def stratified(
    key: PRNGKeyArray,
    counts: Int[ArrayLike, " strata"] | list[int],
    sizes: Int[ArrayLike, " strata"] | list[int],
    *,
    rows: int | None = None,
) -> Sample:
    """Draw `sizes[h]` of the `counts[h]` units of each stratum of a sorted frame.

    Time and memory follow the sample, not the frame. With the same key, a smaller
    sample is part of a larger one. `rows` is the length of the result: by default
    `sum(sizes)`, and required when `sizes` is traced.

    >>> with jax.enable_x64(True):
    ...     sample = stratified(jax.random.key(0), [10, 2], [2, 2])
    >>> sample.weight.tolist(), sorted(sample.units.tolist()[2:])
    ([5.0, 5.0, 1.0, 1.0], [10, 11])
    """
    require_float64()
    if rows is None:
        if isinstance(sizes, Tracer):
            raise SurveyError("When `sizes` is traced, pass its total as `rows`.")
        rows = int(np.sum(np.asarray(sizes)))
    return _stratified(key, jnp.asarray(counts, int), jnp.asarray(sizes, int), rows)


def _draw_next(
    row: Array, plan: tuple[Array, ...], state: tuple[ShuffleState, Array]
) -> tuple[ShuffleState, Array]:
    stream, positions, ends = plan
    shuffle, unit = draw_unit(
        state[0], stream, read_row(positions, row), read_row(ends, row)
    )
    return shuffle, write_row(state[1], unit, row)


def _draw_sequentially(stream: Array, positions: Array, ends: Array, _: Array) -> Array:
    state = create_shuffle(len(positions)), jnp.zeros(len(positions), jnp.int32)
    return run_native_loop(
        len(positions), _draw_next, (stream, positions, ends), state
    )[1]


@partial(jax.jit, static_argnames="rows")
def _stratified(key: PRNGKeyArray, counts: Array, sizes: Array, rows: int) -> Sample:
    ends, filled = jnp.cumsum(counts), jnp.cumsum(sizes)
    stratum = jnp.cumsum(jnp.zeros(rows, int).at[filled].add(1, mode="drop"))
    real = stratum < len(counts)
    positions = (ends - counts)[stratum] + jnp.arange(rows) - (filled - sizes)[stratum]
    units = jnp.zeros(rows, jnp.int32)
    if rows:
        plan = create_stream(key), positions, ends[stratum], filled[stratum]
        units = select_by_device(*plan, cpu=_draw_sequentially, other=draw_all_units)
    ok = ((sizes >= 0) & (sizes <= counts)).all() & (filled[-1] <= rows)
    ok &= ends[-1] < 2**31
    weight = jnp.where(real, (counts / sizes)[stratum], 0.0)
    return Sample(
        jnp.where(real, units, 0), stratum, jnp.where(ok, weight, jnp.nan), ok
    )
