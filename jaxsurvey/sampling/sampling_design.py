"""A scheme that draws samples from a real frame, each as a `Design`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxsurvey.core.errors import DataError, SurveyError, check_choice, check_seed
from jaxsurvey.core.execution import create_key, jit
from jaxsurvey.core.precision import float64
from jaxsurvey.core.status import Status
from jaxsurvey.core.tracing import (
    is_traced,
    may_hold,
    sum_by,
    take,
)
from jaxsurvey.designs.checks import fail_if
from jaxsurvey.designs.design import Design, as_list
from jaxsurvey.designs.stages import Stage
from jaxsurvey.sampling.frame_encoding import EncodedFrame, encode_frame
from jaxsurvey.sampling.multistage import StagePlan, StageSample, draw_stages
from jaxsurvey.tables.frames import Frame, Table

type Size = int | Mapping[Any, int]


class _Draw(NamedTuple):
    stages: list[StageSample]
    rows: Any  # of the frame, for the units of the last stage
    responded: Any
    ok: Any


@jit
def _draw(key: PRNGKeyArray, frame: EncodedFrame, response_probability: Any) -> _Draw:
    stage_key, response_key = jax.random.split(key)
    stages, ok = draw_stages(stage_key, frame.plans)
    rows = jnp.asarray(frame.row_order)[stages[-1].units]
    uniform = jax.random.uniform(response_key, rows.shape)
    return _Draw(stages, rows, uniform < jnp.asarray(response_probability)[rows], ok)


def _count_estimable_stages(plans: Sequence[StagePlan]) -> int:
    """Count the stages above the first that draws one of several units of a parent."""
    for index, plan in enumerate(plans[1:], 1):
        if ((plan.sizes == 1) & (plan.counts > 1)).any():
            return index
    return len(plans)


def _build_stages(
    plans: Sequence[StagePlan], samples: Sequence[StageSample]
) -> tuple[list[Stage], np.ndarray, np.ndarray | float]:
    """Return the sources of variance, and each row's probability and fraction."""
    row_units: list[Any] = [None]
    for sample in samples[:0:-1]:
        row_units.insert(0, take(sample.parent, row_units[0]))
    estimable_count, stages = _count_estimable_stages(plans), []
    parent_probability = np.ones(len(plans[0].counts))
    for index, (plan, sample) in enumerate(zip(plans, samples, strict=True)):
        above, parent_count = (
            take(parent_probability, sample.parent),
            len(parent_probability),
        )
        parent_probability = above * sample.probability
        if index >= estimable_count:
            continue
        # Treating this stage as drawn with replacement includes the variance below it.
        is_replaced = index == estimable_count - 1 < len(plans) - 1
        correction = above if is_replaced else above - parent_probability
        is_whole = not is_replaced and (plan.sizes == plan.counts).all()
        if stages and (is_whole or not may_hold(correction)):
            continue
        is_sampled, is_last = sample.probability > 0, index == estimable_count - 1
        is_counted = is_sampled & (above == 1) & ((sample.probability < 1) | is_last)
        stratum, stratum_count = sample.parent.astype(np.int32), parent_count
        if is_poisson := plan.method == "poisson":
            stratum, stratum_count = np.zeros(len(stratum), np.int32), 1
        stages.append(
            Stage(
                row_units[index],
                stratum,
                correction,
                not is_poisson,
                counted=sum_by(is_counted, stratum, stratum_count) > 0,
                is_sampled=is_sampled if is_traced(is_sampled) else None,
                stratum_count=stratum_count,
            )
        )
    fraction = parent_probability if estimable_count == len(plans) else 0.0
    return stages, parent_probability, fraction


class SamplingDesign:
    """A scheme for drawing stratified multistage samples from a frame.

    Simple random stages take time in proportion to the sample. A first stage by PPS or
    Poisson selection visits every first-stage unit.

    Parameters
    ----------
    population
        The frame, with one row for each unit of the population.
    sizes
        For each stage, a number or a mapping from strata to numbers: the first-stage
        units of a stratum, and then the maximum within each unit of the stage above.
        Give one for each of `clusters`, and one more to subsample the rows.
    strata, clusters
        Columns; clusters from the first stage down.
    size_measure
        A positive column or expression, to which first-stage probabilities are
        proportional. If it varies within a cluster, clusters have their rows' total.
    selection
        "simple" draws a fixed number of first-stage units. "poisson" draws each
        independently, so that `sizes` gives the expected number.
    take_all
        A condition. First-stage units with a row that meets it are in every sample, in
        addition to `sizes`.
    response_probability
        A column, an expression or a number. Rows respond independently, which the
        sample's column "responded" records.

    Raises
    ------
    DataError
        If a first-stage size exceeds its stratum, or leaves one random unit there.

    Examples
    --------
    >>> frame = {"district": np.arange(60) // 6, "score": np.arange(60.0)}
    >>> sampler = SamplingDesign(frame, clusters="district", sizes=[4, 3])
    >>> design = sampler.draw_sample(seed=1)
    >>> len(design.weights), float(design.weights.sum().round(6))
    (12, 60.0)
    """

    def __init__(
        self,
        population: Frame,
        *,
        sizes: Size | Sequence[Size],
        strata: str | Sequence[str] | None = None,
        clusters: str | Sequence[str] | None = None,
        size_measure: str | None = None,
        selection: str = "simple",
        take_all: str | None = None,
        response_probability: str | float | None = None,
    ) -> None:
        check_choice("selection", selection, ("simple", "poisson"))
        self.table = table = Table(population, "the frame")
        self.strata = as_list(strata)
        scheme = as_list(clusters), as_list(sizes), size_measure, take_all, selection
        self._frame = encode_frame(table, self.strata, *scheme)
        self._adds_response = "responded" not in table.columns
        if response_probability is not None and not self._adds_response:
            raise SurveyError(
                "The frame has a column 'responded', which `response_probability` "
                "would replace. Rename it."
            )
        name = "response_probability"
        table = table.assign(
            {name: 1.0 if response_probability is None else response_probability}
        )
        self._response_probability = probability = table.get_numbers(name)
        is_invalid = (probability < 0) | (probability > 1)
        table.raise_if_invalid(
            name, is_invalid, "is {value}", "It must lie from 0 to 1."
        )

    def draw_sample(self, seed: int = 1) -> Design:
        """Draw one sample.

        Parameters
        ----------
        seed
            The same seed gives the same sample.

        Returns
        -------
        Design
            The sampled rows, with their weights, the corrections of every stage and the
            column "responded". `design.table.frame` lists them.
        """
        return self(create_key(check_seed(seed)))

    @float64
    def __call__(self, key: PRNGKeyArray, scenario: Any = None) -> Design:
        """Draw the sample of a JAX key, as the `generate` of a study does."""
        draw = _draw(key, self._frame, self._response_probability)
        is_drawn, samples = draw.stages[-1].probability > 0, draw.stages
        status = fail_if(
            ~(draw.ok & is_drawn.any()),
            Status.EMPTY_DOMAIN,
            lambda: DataError(
                "The Poisson sample is empty or too large. Use another seed."
            ),
        )
        rows, responded, row_mask = draw.rows, draw.responded, is_drawn
        if not is_traced(is_drawn):  # only a trace needs the padding
            rows, responded, row_mask = rows[is_drawn], responded[is_drawn], None
            samples = [
                StageSample(*(values[stage.probability > 0] for values in stage))
                for stage in samples
            ]
        stages, probability, fraction = _build_stages(self._frame.plans, samples)
        table = self.table.take_rows(rows, row_mask)
        if self._adds_response:
            table = table.assign({"responded": responded})
        weights = 1 / (probability + (probability == 0))
        design = Design.from_stages(table, weights, stages, fraction=fraction)
        design = design.add_status(status)
        design.strata = self.strata
        return design
