"""Compute one replicate again, alone and eagerly, to inspect it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import PRNGKeyArray

from jaxsurvey.core.errors import SurveyError, check_count, check_seed
from jaxsurvey.core.precision import float64
from jaxsurvey.simulation.batched import BatchedStudy, EachKey, Group
from jaxsurvey.simulation.estimator_adapter import (
    BoundEstimator,
    External,
    Scenario,
    copy_to_host,
    create_generator,
    format_location,
)
from jaxsurvey.simulation.execution.chunk_columns import build_columns, derive_keys
from jaxsurvey.simulation.execution.devices import get_host_device
from jaxsurvey.simulation.study import (
    Study,
    bind_scenario,
    check_study,
    get_traced_values,
    group_scenarios,
)
from jaxsurvey.simulation.summary import STORED
from jaxsurvey.simulation.targets import TARGET_COLUMN


class Replicate(NamedTuple):
    """One replicate of one scenario.

    Attributes
    ----------
    scenario
        The scenario's columns.
    data
        What the estimators were given, with NumPy arrays.
    results
        The estimate, standard error, limits and truth, by estimator. For a `Study`
        with named targets they are by target and estimator.
    """

    scenario: Scenario
    data: Any
    results: pd.DataFrame


@float64
def replay(
    study: Study | BatchedStudy,
    replicate: int,
    *,
    scenario: int | Scenario = 0,
    seed: int = 1,
) -> Replicate:
    """Compute one replicate of a run again, without tracing.

    The study's functions receive concrete arrays, so `print` and a debugger work.

    Parameters
    ----------
    study, seed
        Those of the run.
    replicate
        The replicate's index, from 0.
    scenario
        Enough of a scenario's columns to identify it, or its index in the order of the
        results. The named targets of a `Study` do not count towards the index.

    Returns
    -------
    Replicate
        The scenario, its data and the results.

    Raises
    ------
    SurveyError
        If `scenario` does not identify exactly one scenario, or a function fails.

    Examples
    --------
    >>> study = Study(
    ...     generate=lambda key, scenario: jax.random.normal(key, (10,)),
    ...     estimators={"mean": lambda y: y.mean()},
    ...     truth=0.0,
    ... )
    >>> replay(study, 17).data.shape
    (10,)
    """
    check_study(study)
    index = check_count("replicate", replicate, minimum=0, maximum=2**31 - 1)
    if isinstance(study, Study):
        groups = group_scenarios(study)
        if isinstance(scenario, Mapping) and TARGET_COLUMN not in study.scenarios[0]:
            scenario = {c: v for c, v in scenario.items() if c != TARGET_COLUMN}
    else:
        groups = [group.scenarios for group in study.groups]
    group_index, row = _locate_scenario(groups, scenario)
    with jax.default_device(get_host_device()):
        keys = derive_keys(check_seed(seed), group_index, jnp.array([index]))
        if isinstance(study, Study):
            data, results = _replay_scenario(study, groups[group_index][row], keys[0])
        else:
            data, results = _replay_group(study, study.groups[group_index], row, keys)
    return Replicate(groups[group_index][row], copy_to_host(data), results)


def _locate_scenario(
    groups: Sequence[Sequence[Scenario]], scenario: int | Scenario
) -> tuple[int, int]:
    """Return the index of the scenario's group, and its index in that group."""
    positions = [
        (g, row) for g, group in enumerate(groups) for row in range(len(group))
    ]
    if not isinstance(scenario, Mapping):
        maximum = len(positions) - 1
        return positions[check_count("scenario", scenario, minimum=0, maximum=maximum)]
    matches = [
        (g, row)
        for g, row in positions
        if all(
            column in groups[g][row] and np.array_equal(groups[g][row][column], value)
            for column, value in scenario.items()
        )
    ]
    if len(matches) != 1:
        raise SurveyError(
            f"scenario={dict(scenario)} matches {len(matches)} scenarios, and must "
            f"match one. The first scenario is {dict(groups[0][0])}."
        )
    return matches[0]


def _replay_scenario(
    study: Study, scenario: Scenario, key: PRNGKeyArray
) -> tuple[Any, pd.DataFrame]:
    simulation, location = bind_scenario(study, scenario), format_location(scenario)
    key_data = np.asarray(jax.random.key_data(key))
    if simulation.is_external:
        data = simulation.generate_data(create_generator(key_data), scenario, location)
    else:
        traced = jax.tree.map(jnp.asarray, get_traced_values(study, scenario))
        scenario = {**scenario, **traced}
        data = simulation.generate_data(key, scenario, location)
    estimators = simulation.estimators
    names = sorted(estimators, key=lambda name: isinstance(estimators[name], External))
    values, _, truth, targets, _ = simulation.evaluate(data, key_data, scenario, names)
    columns = [*values.reshape(len(values), -1), np.repeat(truth, len(names))]
    index = pd.Index(names, name="estimator")
    if targets.is_named:
        index = pd.MultiIndex.from_product(
            [targets.labels, names], names=[TARGET_COLUMN, "estimator"]
        )
    return data, pd.DataFrame(np.stack(columns, 1), index, STORED)


def _replay_group(
    study: BatchedStudy, group: Group, row: int, keys: PRNGKeyArray
) -> tuple[Any, pd.DataFrame]:
    inputs = jax.tree.map(jnp.asarray, group.inputs)
    if isinstance(group.simulate, EachKey):
        chunk = group.simulate.replicate(keys[0], inputs)
        datasets = chunk.datasets()
    else:
        chunk = group.simulate(keys, inputs)
        datasets = jax.tree.map(itemgetter(0), chunk.datasets())
    rows, data = [], None
    if study.estimators:
        without_added = replace(study, added={}, baseline=None)
        columns = build_columns(without_added, group, chunk, keys)[0]
        rows += list(np.stack([columns[name][row, :, 0] for name in STORED], 1))
    if datasets or study.added:
        shape = 1, len(group.scenarios), 1
        truth = np.broadcast_to(np.atleast_1d(chunk.truth)[..., :1], shape)[0, row]
        descriptions, index = group.describe_datasets(len(datasets)), 0
        while row >= (target_count := len(descriptions[index].targets.labels)):
            row, index = row - target_count, index + 1
        scenario, targets, generate = descriptions[index]
        key_data = np.asarray(jax.random.key_data(keys[0]))
        if generate is None:
            data = datasets[index]
        else:
            data, truths = generate(key_data, "")
            truth = truths[row]
        for name, estimator in study.added.items():
            bound = BoundEstimator(name, estimator, study.level)
            values, _ = bound.evaluate(data, key_data, scenario, targets, "")
            rows.append(np.append(values[:, row], truth))
    return data, pd.DataFrame(rows, pd.Index(study.names, name="estimator"), STORED)
