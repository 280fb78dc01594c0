"""Stack independent samples into one design."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxsurvey.core.columns import Columns, Rows
from jaxsurvey.core.errors import DataError, SurveyError
from jaxsurvey.core.padding import pad
from jaxsurvey.core.precision import float64
from jaxsurvey.designs.design import Design, convert_to_design
from jaxsurvey.designs.size_limits import MAX_DERIVATIVES
from jaxsurvey.designs.stages import Stage
from jaxsurvey.designs.steps import Rule, Step
from jaxsurvey.designs.weighting import Record, Weighting

SAMPLE_COLUMN = "sample"


class _RestrictedRule(Rule):
    """Another rule in the rows of `row_mask`; the other rows keep their weights."""

    rule: Rule
    row_mask: Any

    def adjusted(self, eta: Rows, v: Rows) -> Rows:
        return jnp.where(self.row_mask, self.rule.adjusted(eta, v), v)

    def loss(self, eta: Rows, v: Rows, responded: Any) -> Rows:
        return jnp.where(self.row_mask, self.rule.loss(eta, v, responded), 0.0)

    def score(self, eta: Rows, v: Rows, responded: Any) -> Rows:
        return jnp.where(self.row_mask, self.rule.score(eta, v, responded), 0.0)


class _Part(NamedTuple):
    """One sample, with the index of its first row and first step in the stack."""

    design: Design
    first_row: int
    first_step: int

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + len(self.design.table))

    def embed(self, values: Any, length: int, fill: Any) -> np.ndarray:
        """Place this sample's row values among `length` rows of `fill`."""
        values = np.asarray(values)[..., : len(self.design.table)]
        embedded = np.full((*values.shape[:-1], length), fill, values.dtype)
        embedded[..., self.rows] = values
        return embedded


def _check_stackable(name: str, design: Design) -> None:
    problems = {
        f"already has a column {SAMPLE_COLUMN!r}. Rename it": SAMPLE_COLUMN
        in design.table.columns,
        "has replicate weights. Stack designs with strata and clusters, and then call "
        "with_replicates": design.replication is not None,
        "has weights that depend on another sample, so it is not independent": (
            design.reference is not None
            or any(type(step) is not Step for step in design.weighting.arrays.steps)
        ),
        'has strata under lonely="adjust" or "average", which use the whole sample. '
        "Merge those strata": any(
            stage.pooled is not None or stage.averaged is not None
            for stage in design.stages
        ),
    }
    for problem, is_present in problems.items():
        if is_present:
            raise SurveyError(f"The design {name!r} {problem}.")


def _stack_tables(designs: dict[str, Design]) -> pd.DataFrame:
    frames, kinds = [design.table.frame for design in designs.values()], {}
    for (name, design), frame in zip(designs.items(), frames, strict=True):
        for column in frame.columns[frame.notna().any()]:
            is_numeric = design.table.is_numeric(column)
            other, was_numeric = kinds.setdefault(column, (name, is_numeric))
            if is_numeric != was_numeric:
                numeric, text = (name, other) if is_numeric else (other, name)
                raise DataError(
                    f"Column {column!r} is numeric in {numeric!r}, but categorical in "
                    f"{text!r}. Give it one type, or rename it in one of them."
                )
    stacked = pd.concat(frames, ignore_index=True)
    codes = np.repeat(np.arange(len(frames)), list(map(len, frames)))
    stacked[SAMPLE_COLUMN] = pd.Categorical.from_codes(codes, list(designs))
    return stacked


def _merge_stages(parts: Sequence[_Part], stages: dict[int, Stage]) -> Stage:
    """Concatenate one stage of some parts. The rows of the others add no variance."""
    first, pieces = next(iter(stages.values())), []
    has_units = any(stage.unit is not None for stage in stages.values())
    unit_count = stratum_count = 0
    for index, part in enumerate(parts):
        rows = np.arange(len(part.design.table))
        absent = Stage(None, 0 * rows, 0.0 * rows, counted=np.zeros(1, bool))
        stage = stages.get(index, absent)
        pieces.append(
            (
                unit_count + (rows if stage.unit is None else stage.unit),
                stratum_count + stage.stratum,
                stage.correction,
                np.ones(len(stage.sizes), bool)
                if stage.counted is None
                else stage.counted,
            )
        )
        unit_count += len(stage.stratum)
        stratum_count += len(stage.sizes)
    unit, stratum, correction, counted = map(np.concatenate, zip(*pieces, strict=True))
    unit = unit.astype(np.int32) if has_units else None
    return Stage(
        unit, stratum.astype(np.int32), correction, first.centred, counted=counted
    )


def _stack_stages(parts: Sequence[_Part]) -> list[Stage]:
    groups: dict[tuple[int, bool, int | None], dict[int, Stage]] = {}
    for index, part in enumerate(parts):
        for number, stage in enumerate(part.design.stages):
            response = (
                None if stage.response is None else part.first_step + stage.response
            )
            groups.setdefault((number, stage.centred, response), {})[index] = stage
    return [
        replace(_merge_stages(parts, groups[key]), response=key[2])
        for key in sorted(groups, key=lambda key: key[0])
    ]


def _embed_step(part: _Part, step: Step, length: int) -> Step:
    """Extend a weighting step to all rows, changing only its own sample's."""
    x, own_length = step.x, part.design.weighting.rows
    if len(x) * length > MAX_DERIVATIVES:
        raise SurveyError(
            f"A weighting step with {len(x):,} controls is too large to stack. Stack "
            "the designs first, and weight the result."
        )
    indicators = np.zeros((x.indicators + 1, own_length))
    if x.ones is not None:
        columns = np.minimum(np.asarray(x.ones)[:, np.asarray(x.cell)], x.indicators)
        indicators[columns, np.arange(own_length)] = 1.0
    matrix = np.concatenate([indicators[:-1], np.asarray(x.numeric)])

    def embed_rows(leaf: Any) -> Any:
        is_by_row = np.shape(leaf) == (own_length,)
        return part.embed(leaf, length, 1) if is_by_row else leaf

    row_mask = part.embed(np.ones(own_length, bool), length, False)
    return replace(
        step,
        rule=_RestrictedRule(jax.tree.map(embed_rows, step.rule), row_mask),
        x=Columns(part.embed(matrix, length, 0)),
        responded=embed_rows(step.responded),
    )


def _stack_weighting(parts: Sequence[_Part], unweighted: Weighting) -> Weighting:
    """Apply each sample's solved steps in turn."""
    records, solutions, weights = [], [], np.asarray(unweighted.arrays.base)
    for part in parts:
        solutions += part.design.weighting.arrays.solutions
        for record in part.design.weighting.records:
            before, weights = weights, weights.copy()
            weights[part.rows] = np.asarray(record.after)[: len(part.design.table)]
            step = _embed_step(part, record.step, len(weights))
            records.append(Record(record.name, step, before, weights))
    arrays = replace(
        unweighted.arrays,
        weights=pad(weights, len(weights)),
        steps=tuple(record.step for record in records),
        solutions=tuple(solutions),
    )
    return Weighting(unweighted.table, arrays, tuple(records))


@float64
def stack_designs(**designs: Any) -> Design:
    """Stack independent samples, so that one estimator can use them all.

    Each sample keeps its strata, clusters, corrections, weighting steps and subset.
    Weights are not rescaled, so a total over two samples of one population counts it
    twice.

    Parameters
    ----------
    **designs
        Two or more designs, by name.

    Returns
    -------
    Design
        All rows in order, with each one's design name in the column "sample". A column
        that a sample lacks is missing there.

    Raises
    ------
    SurveyError
        If a design has a column "sample", replicate weights or a reference survey, or
        the designs differ in their `df` option or in a column's type.

    Examples
    --------
    >>> import jaxsurvey as js
    >>> both = js.stack_designs(old=Design({"y": [1, 3]}), new=Design({"y": [4, 8]}))
    >>> js.mean(both, "y", by="sample").estimate.to_dict()
    {'old': 2.0, 'new': 6.0}
    """
    if len(designs) < 2:
        raise SurveyError(
            "Give two or more designs by name, as in first=d1, second=d2."
        )
    designs = {name: convert_to_design(design) for name, design in designs.items()}
    for name, design in designs.items():
        _check_stackable(name, design)
    inputs = list(designs.values())
    if len({design.df_option for design in inputs}) > 1:
        options = {name: design.df_option for name, design in designs.items()}
        raise SurveyError(f"The designs must have the same `df`, not {options}.")
    first_rows = accumulate((len(design.table) for design in inputs), initial=0)
    first_steps = accumulate((len(d.weighting.records) for d in inputs), initial=0)
    parts = list(map(_Part, inputs, first_rows, first_steps, strict=False))

    base = [np.asarray(d.weighting.arrays.base)[: len(d.table)] for d in inputs]
    fractions = [np.broadcast_to(d._unseen, len(d.table)) for d in inputs]
    stacked = Design.from_stages(
        _stack_tables(designs),
        np.concatenate(base),
        _stack_stages(parts),
        fraction=np.concatenate(fractions),
        df=inputs[0].df_option,
    )
    stacked = stacked._with(weighting=_stack_weighting(parts, stacked.weighting))
    if all(design._subset is None for design in inputs):
        return stacked
    return stacked.subset(np.concatenate([design.inside for design in inputs]))
