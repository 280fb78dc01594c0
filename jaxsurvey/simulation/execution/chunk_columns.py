"""Turn a chunk into the columns that are stored, with its added estimators."""

from collections.abc import Sequence
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxsurvey.core.errors import SurveyError
from jaxsurvey.simulation.batched import BatchedStudy, Chunk, Group
from jaxsurvey.simulation.estimator_adapter import (
    KEY_IMPLEMENTATION,
    BoundEstimator,
    External,
    format_location,
    get_failure_status,
    takes_scenario,
)
from jaxsurvey.simulation.result_blocks import FIELDS
from jaxsurvey.simulation.summary import COLUMNS, STATUS, STORED, Columns


class ExternalInputs(NamedTuple):
    """What the host needs to run external estimators, by replicate."""

    key_data: Any
    datasets: Sequence[Any]


def derive_keys(seed: Any, group_index: Any, indices: Array) -> PRNGKeyArray:
    """A replicate's key depends on the seed, its group and its index alone."""
    key = jax.random.fold_in(jax.random.key(seed, impl=KEY_IMPLEMENTATION), group_index)
    return jax.vmap(partial(jax.random.fold_in, key))(indices)


def _broadcast_field(name: str, values: Any, shape: tuple[int, ...]) -> Array:
    try:
        return jnp.broadcast_to(values, shape)
    except ValueError:
        raise SurveyError(
            f"A chunk's {name} has shape {jnp.shape(values)}, which does not "
            f"broadcast to (replicates, scenarios, estimators) = {shape[:3]}."
        ) from None


def _evaluate_added(
    study: BatchedStudy, group: Group, name: str, inputs: ExternalInputs
) -> dict[str, Any]:
    """Return the columns of one added estimator, with axes (replicate, scenario)."""
    estimator, (key_data, datasets) = study.added[name], inputs
    descriptions = group.describe_datasets(len(datasets))
    if isinstance(estimator, External):
        return {STATUS: np.int8(0)}
    bound = BoundEstimator(name, estimator, study.level)

    def evaluate_dataset(index: int, data: Any) -> tuple[Array, Array]:
        scenario, targets, _ = descriptions[index]
        evaluate = partial(
            bound.evaluate,
            scenario=scenario,
            targets=targets,
            location=format_location(scenario),
        )
        return jax.vmap(evaluate)(data, key_data)

    shapes = {str(jax.tree.map(jnp.shape, each)) for each in datasets}
    targets = {each.targets for each in descriptions}
    if len(shapes) == len(targets) == 1 and not takes_scenario(estimator):
        stacked = jax.tree.map(lambda *each: jnp.stack(each), *datasets)
        results = jax.vmap(partial(evaluate_dataset, 0))(stacked)  # traced once
    else:
        results = zip(*starmap(evaluate_dataset, enumerate(datasets)), strict=True)
    values, status = (jnp.concatenate(each, -1) for each in results)
    return dict(zip(FIELDS, values.swapaxes(0, 1), strict=True)) | {STATUS: status}


def build_columns(
    study: BatchedStudy, group: Group, chunk: Chunk, keys: PRNGKeyArray
) -> tuple[Columns, ExternalInputs | None]:
    """Return columns that are NaN where a replicate failed, and inputs for the host."""
    if not isinstance(chunk, Chunk):
        raise SurveyError(f"A group must return a Chunk, not {type(chunk).__name__}.")
    shape = len(keys), len(group.scenarios), len(study.estimators)
    columns = {
        name: _broadcast_field(name, getattr(chunk, name), shape).astype(float)
        for name in STORED
    }
    for name, values in (chunk.details or {}).items():
        if name in COLUMNS:
            raise SurveyError(f"The results have their own column {name!r}.")
        columns[name] = _broadcast_field(name, values, (*shape, values.shape[-1]))
    if chunk.status is not None or study.added:
        status = 0 if chunk.status is None else chunk.status
        columns[STATUS] = _broadcast_field("status", status, shape).astype(np.int8)

    inputs = None
    if study.added:
        inputs = ExternalInputs(jax.random.key_data(keys), chunk.datasets())
        added = [_evaluate_added(study, group, name, inputs) for name in study.added]
        truth = jnp.broadcast_to(jnp.atleast_1d(chunk.truth)[..., :1], (*shape[:2], 1))
        for name, own in columns.items():
            default = truth[..., 0] if name == "truth" else jnp.nan
            column_shape = *shape[:2], *own.shape[3:]
            extra = [
                jnp.broadcast_to(e.get(name, default), column_shape) for e in added
            ]
            columns[name] = jnp.concatenate([own, jnp.stack(extra, 2)], 2)

    ok = jnp.isfinite(columns["estimate"] - columns["truth"])
    if STATUS in columns:
        ok &= columns[STATUS] == 0
    for name in FIELDS:
        columns[name] = jnp.where(ok, columns[name], jnp.nan)
    columns = {name: jnp.moveaxis(values, 0, -1) for name, values in columns.items()}
    return columns, inputs if study.externals else None


class ExternalEvaluator:
    """Runs a group's external estimators, and an external `generate`, on the host."""

    def __init__(self, study: BatchedStudy, group: Group, dataset_count: int) -> None:
        self._datasets = group.describe_datasets(dataset_count)
        self._estimators = {
            study.names.index(name): BoundEstimator(name, estimator, study.level)
            for name, estimator in study.externals.items()
        }

    def fill_replicate(
        self, replicate: int, columns: Columns, inputs: ExternalInputs
    ) -> None:
        """Write one replicate's results to `columns`, which are views of it alone."""
        stop = 0
        for index, (scenario, targets, generate) in enumerate(self._datasets):
            rows = slice(stop, stop := stop + len(targets.labels))
            location = format_location(scenario, replicate)
            if generate is None:
                data = inputs.datasets[index]
            else:
                try:
                    data, truth = generate(inputs.key_data, location)
                except SurveyError as error:
                    if (status := get_failure_status(error)) is None:
                        raise
                    columns[STATUS][rows] = status
                    continue
                columns["truth"][rows] = np.where(np.isinf(truth), np.nan, truth)[
                    :, None
                ]
            for column, estimator in self._estimators.items():
                values, columns[STATUS][rows, column] = estimator.evaluate(
                    data, inputs.key_data, scenario, targets, location
                )
                has_truth = np.isfinite(columns["truth"][rows, column])
                values = np.where(has_truth, values, np.nan)
                for name, field in zip(FIELDS, values, strict=True):
                    columns[name][rows, column] = field
