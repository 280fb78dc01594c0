"""Assemble the allocation study from its config."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxsurvey.allocation.limits import check_total, encode_limits
from jaxsurvey.allocation.stratification import list_label_columns
from jaxsurvey.core.errors import SurveyError
from jaxsurvey.simulation import BatchedStudy, Group
from jaxsurvey.studies.allocation import populations, replicates
from jaxsurvey.studies.allocation.config import Config
from jaxsurvey.studies.allocation.populations import Populations
from jaxsurvey.studies.allocation.replicates import USUAL, Shape, Tabulated
from jaxsurvey.studies.allocation.report import sections
from jaxsurvey.tables.frames import format_level
lazy from jaxsurvey.studies.allocation.joint import build_joint_study

MAX_STRATA = 1000
MAX_TABLE_VALUES = 250_000_000


def build(config: Config, directory: Path) -> BatchedStudy:
    facts: dict[str, Any] = {"pilot": config.pilot, "n": config.n}
    source, names = config.frame, list(USUAL)
    if source is None:
        groups = populations.generate_populations(
            config.seed, config.violations, config.violation_strength
        )
        title, take_all = "Allocation from a pilot: 90 synthetic populations", ()
        if config.violations:
            title = "Allocation from a pilot: populations that violate the model"
            facts["violation_strength"] = config.violation_strength
        else:
            names.remove("bayes_ratio")
    elif config.violations:
        raise SurveyError(
            "violations changes the synthetic populations. Remove it, or [frame]."
        )
    else:
        title = f"Allocation from a pilot: {Path(source.path).name}"
        labels = [*list_label_columns(source.strata), *(source.domains or ())]
        table, facts["input_hash"] = source.read(
            directory, source.list_numeric_columns(), list(dict.fromkeys(labels))
        )
        groups = [populations.read_populations(table, source, config.seed)]
        take_all, facts["b_estimated"] = source.take_all, source.b == "estimate"
        if source.list_joint_keys():
            return build_joint_study(config, groups[0], title, facts)

    names += dict.fromkeys(config.extra_strategies)
    largest = int(max(group.frame.counts.max() for group in groups))
    # Rounded up, so that frames of other seeds reuse the compiled code.
    largest = (1 << largest.bit_length()) - 1
    exponent_of = tuple(pd.factorize(groups[0].b)[0].tolist())
    shape = Shape(config.pilot, config.n, largest, exponent_of)
    simulate = partial(replicates.simulate, names)
    facts["frames"] = [
        {
            "strata": [format_level(name) for name in group.frame.names],
            "counts": group.frame.counts.tolist(),
            "b": group.b.tolist(),
        }
        for group in groups
    ]
    cells = len(groups[0].frame.counts) * len(exponent_of) * len(names)
    return BatchedStudy(
        groups=[
            Group(group.scenarios, simulate, _tabulate(group, take_all, shape))
            for group in groups
        ],
        estimators=names,
        baseline="bayes_prediction",
        level=replicates.LEVEL,
        title=title,
        cpu_chunk_size=_choose_cpu_chunk_size(cells),
        kind="allocation",
        facts=facts,
        sections=sections,
    )


def _choose_cpu_chunk_size(cells: int) -> int:
    """As many replicates as stay in cache, and a divisor of the usual round counts."""
    return next(
        (size for size in (500, 250, 100, 50, 10) if size * cells <= 100_000), 1
    )


def _tabulate(
    group: Populations, take_all: Sequence[object], shape: Shape
) -> Tabulated:
    frame = group.frame
    if len(frame.counts) > MAX_STRATA:
        raise SurveyError(
            f"frame.strata makes {len(frame.counts):,} strata; "
            f"a study can have {MAX_STRATA:,}."
        )
    if len(frame.x) * shape.width > MAX_TABLE_VALUES:
        raise SurveyError(
            f"{len(frame.x):,} units with {group.y.shape[1]} outcomes need a table of "
            f"more than {MAX_TABLE_VALUES:,} values. Study fewer outcomes at a time."
        )
    limits = encode_limits(frame, take_all=take_all)
    check_total("n", shape.n, limits, frame)
    # The pilot is spread equally, except over strata declared take-all.
    is_piloted = (limits.lower == np.minimum(4, frame.counts)) & ~frame.is_top
    pilot = populations.build_pilot_limits(frame, is_piloted)
    check_total("pilot", shape.pilot, pilot, frame)

    order = np.argsort(frame.stratum, kind="stable")
    truth = np.ascontiguousarray(group.y.T).mean(axis=1)
    columns = frame.x[order], group.y[order], group.b, frame.stratum[order]
    return replicates.tabulate(*columns, truth, (pilot, limits), shape)
