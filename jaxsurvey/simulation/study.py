"""A study written one replicate at a time."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxsurvey.core.errors import SurveyError, check_choice
from jaxsurvey.core.mcmc import NUMPYRO_LOCK
from jaxsurvey.core.precision import float64
from jaxsurvey.simulation.batched import (
    MAX_SCENARIOS,
    BatchedStudy,
    Chunk,
    Dataset,
    EachKey,
    Group,
    check_added_estimators,
    check_estimators,
    check_scenarios,
)
from jaxsurvey.simulation.estimator_adapter import (
    Estimator,
    External,
    Scenario,
    external,
)
from jaxsurvey.simulation.execution.devices import get_host_device
from jaxsurvey.simulation.scenario_simulation import ScenarioSimulation
from jaxsurvey.simulation.targets import TARGET_COLUMN, Targets

# Beyond this many, a scenario is traced again when it runs, so that memory is bounded.
_MAX_RETAINED_TRACES = 64


def grid(**columns: Iterable[Any]) -> list[dict[str, Any]]:
    """List every combination of the columns' values, the last varying fastest.

    Parameters
    ----------
    **columns
        The values of each scenario column.

    Returns
    -------
    list of dict
        Scenarios for a `Study`.

    Raises
    ------
    SurveyError
        If there are more than 10,000 combinations.

    Examples
    --------
    >>> grid(n=[10, 20], skew=[0.5])
    [{'n': 10, 'skew': 0.5}, {'n': 20, 'skew': 0.5}]
    """
    values = [list(column) for column in columns.values()]
    if (count := prod(map(len, values))) > MAX_SCENARIOS:
        raise SurveyError(
            f"A study has at most {MAX_SCENARIOS:,} scenarios, not {count:,}."
        )
    return [dict(zip(columns, each, strict=True)) for each in product(*values)]


@dataclass(frozen=True, kw_only=True)
class Study:
    """Scenarios, a function that draws data, estimators and the truth.

    Parameters
    ----------
    scenarios
        Dicts with the same keys; see `grid`.
    generate
        A pure JAX function `(key, scenario) -> data`, or a function
        `(rng, scenario) -> data` wrapped in `external`.
    estimators
        Pure JAX functions of the data by name, or functions wrapped in `external`.
        Each may also take the parameters `key` and `scenario`. It returns a number,
        `(estimate, se)`, `(estimate, se, lower, upper)`, a result of this library, a
        record or table with `estimate` and any of `se`, `lower`, `upper`, `ok` and
        `status`, or a mapping of names to these. Each named element is a target. A
        standard error alone gives a normal interval.
    truth
        A number, a mapping or Series by target, the name of a scenario column, or a
        function `(data, scenario)` that returns one of these or an array. A target
        whose truth is None is left out.
    baseline
        The estimator that relative RMSE compares with; by default the first.
    level, null
        The nominal coverage of the intervals, and the value that they may reject.
    share
        Scenarios that differ only in these columns get the same keys.
    traced
        Numeric columns to pass as JAX values. Scenarios that differ only in these are
        traced and compiled once. Other columns are Python values, and can set shapes.
    title
        The heading of the report.

    Raises
    ------
    SurveyError
        If the scenarios have different or reserved keys, or an argument names a
        column or an estimator that does not exist.

    Examples
    --------
    >>> study = Study(
    ...     generate=lambda key, scenario: jax.random.exponential(key, (20,)),
    ...     estimators={"sample": lambda y: {"mean": y.mean(), "sd": y.std(ddof=1)}},
    ...     truth={"mean": 1.0, "sd": 1.0},
    ... )
    >>> study.batched().scenarios
    [{'target': 'mean'}, {'target': 'sd'}]
    """

    scenarios: Sequence[Scenario] = ({},)
    generate: Callable[[Any, Scenario], Any]
    estimators: Mapping[str, Estimator]
    truth: Any
    baseline: str | None = None
    level: float = 0.95
    null: float = 0.0
    share: Sequence[str] = ()
    traced: Sequence[str] = ()
    title: str = "Monte Carlo study"

    def __post_init__(self) -> None:
        check_scenarios(self.scenarios, MAX_SCENARIOS)
        check_estimators(list(self.estimators), self.baseline, self.level)
        check_added_estimators(self.estimators, ())
        for option in ("share", "traced"):
            if isinstance(getattr(self, option), str):
                object.__setattr__(self, option, [getattr(self, option)])
        truth = [self.truth] if isinstance(self.truth, str) else []
        for column in (*self.share, *self.traced, *truth):
            check_choice("scenario column", column, self.scenarios[0])

    def with_estimators(self, **estimators: Estimator) -> Study:
        """Return the same study with more estimators, on the same draws."""
        check_added_estimators(estimators, list(self.estimators))
        return replace(self, estimators={**self.estimators, **estimators})

    @float64
    def batched(self) -> BatchedStudy:
        """Trace the study, and return it in the form that the engine runs."""
        builder = _GroupBuilder(self)
        with jax.default_device(get_host_device()):
            groups = [builder.build_group(each) for each in group_scenarios(self)]
        if len({TARGET_COLUMN in s for each in groups for s in each.scenarios}) > 1:
            groups = [
                each._replace(
                    scenarios=[
                        {**s, TARGET_COLUMN: s.get(TARGET_COLUMN, "")}
                        for s in each.scenarios
                    ]
                )
                for each in groups
            ]
        estimators = bind_scenario(self, self.scenarios[0]).estimators
        externals = {n: e for n, e in estimators.items() if isinstance(e, External)}
        return BatchedStudy(
            groups=groups,
            estimators=[name for name in estimators if name not in externals],
            added=externals,
            baseline=self.baseline or next(iter(estimators)),
            level=self.level,
            null=self.null,
            title=self.title,
        )


def check_study(study: object, description: str = "The study") -> None:
    if not isinstance(study, Study | BatchedStudy):
        raise SurveyError(f"{description} is a {type(study).__name__}, not a Study.")


def compute_scenario_key(
    scenario: Scenario, ignored_columns: Sequence[str]
) -> tuple[Hashable, ...]:
    """Return a hashable value that is equal only for interchangeable scenarios."""
    return tuple(
        _compute_value_key(scenario[column])
        for column in sorted(scenario)
        if column not in ignored_columns
    )


def _compute_value_key(value: Any) -> Hashable:
    if isinstance(value, tuple):
        return tuple(map(_compute_value_key, value))
    is_scalar = isinstance(value, str | int | float | np.generic | None)
    return repr(value) if is_scalar else id(value)


def group_scenarios(study: Study) -> list[list[Scenario]]:
    """List the scenarios that share their keys, in the order of the results."""
    groups: dict[Hashable, list[Scenario]] = {}
    for index, scenario in enumerate(study.scenarios):
        key = compute_scenario_key(scenario, study.share) if study.share else index
        groups.setdefault(key, []).append(scenario)
    return list(groups.values())


def bind_scenario(study: Study, scenario: Scenario) -> ScenarioSimulation:
    """Data that are generated on the host are also analysed there."""
    estimators = study.estimators
    if isinstance(study.generate, External):
        estimators = {name: external(each) for name, each in estimators.items()}
    return ScenarioSimulation(
        study.generate, study.truth, estimators, study.level, scenario
    )


def get_traced_values(study: Study, scenario: Scenario) -> dict[str, np.ndarray]:
    values = {column: np.asarray(scenario[column]) for column in study.traced}
    for column, value in values.items():
        if value.dtype.kind not in "biuf":
            raise SurveyError(
                f"Column {column!r} cannot be traced: {value} is not a number."
            )
    return values


class _TracedScenario(NamedTuple):
    simulate: Callable[..., Any]
    targets: Targets


class _GroupBuilder:
    """Builds groups. Scenarios that differ only in traced columns are traced once."""

    def __init__(self, study: Study) -> None:
        self._study = study
        self._traced: dict[Hashable, _TracedScenario] = {}
        self._functions: dict[Hashable, EachKey] = {}

    def build_group(self, scenarios: Sequence[Scenario]) -> Group:
        if isinstance(self._study.generate, External):
            datasets = [self._build_external_dataset(each) for each in scenarios]
            return Group(_list_rows(datasets), _simulate_nothing, None, datasets)
        values = [get_traced_values(self._study, each) for each in scenarios]
        keys = tuple(map(self._trace_scenario, scenarios, values, strict=True))
        members = {key: [] for key in keys}
        for index, key in enumerate(keys):
            members[key].append(index)
        if keys not in self._functions:
            batches = [(self._traced[k].simulate, each) for k, each in members.items()]
            has_data = bind_scenario(self._study, scenarios[0]).has_externals
            self._functions[keys] = EachKey(partial(_simulate_group, batches, has_data))
        inputs = [
            {c: np.stack([values[i][c] for i in indices]) for c in self._study.traced}
            for indices in members.values()
        ]
        datasets = [
            Dataset(scenario, self._traced[key].targets)
            for scenario, key in zip(scenarios, keys, strict=True)
        ]
        return Group(_list_rows(datasets), self._functions[keys], inputs, datasets)

    def _bind_with_probes(
        self, scenario: Scenario, traced: Scenario
    ) -> ScenarioSimulation:
        simulation = bind_scenario(self._study, scenario)
        return replace(simulation, probes=simulation.probe_externals(traced))

    def _build_external_dataset(self, scenario: Scenario) -> Dataset:
        targets = self._bind_with_probes(scenario, {}).discover_external_targets()
        simulation = bind_scenario(self._study, scenario)
        return Dataset(scenario, targets, partial(simulation.generate_on_host, targets))

    def _trace_scenario(self, scenario: Scenario, traced: Scenario) -> Hashable:
        types = tuple((value.shape, value.dtype) for value in traced.values())
        key = compute_scenario_key(scenario, self._study.traced), types
        if key not in self._traced:
            simulation = self._bind_with_probes(scenario, traced)
            simulate = jax.jit(partial(simulation.simulate))
            with NUMPYRO_LOCK:
                targets = simulation.discover_traced_targets(simulate, traced)
            if len(self._traced) >= _MAX_RETAINED_TRACES:
                simulate = simulation.simulate
            self._traced[key] = _TracedScenario(simulate, targets)
        return key


def _list_rows(datasets: Sequence[Dataset]) -> list[Scenario]:
    """List a scenario for each target, with the target as one more column."""
    rows = []
    for scenario, targets, _ in datasets:
        if not targets.is_named:
            rows.append(scenario)
        elif TARGET_COLUMN in scenario:
            raise SurveyError(
                f"The results have their own column {TARGET_COLUMN!r}, since the study "
                "has named targets: give the scenarios' column another name."
            )
        else:
            rows += [{**scenario, TARGET_COLUMN: label} for label in targets.labels]
    return rows


def _simulate_nothing(keys: PRNGKeyArray, inputs: None) -> Chunk:
    """Leave the whole replicate to the host, which needs only its key."""
    return Chunk(jnp.empty(0), np.nan, np.nan, np.nan, np.nan, status=0)


def _simulate_group(
    batches: Sequence[tuple[Callable[..., Any], Sequence[int]]],
    has_data: bool,
    key: PRNGKeyArray,
    inputs: Sequence[Scenario],
) -> Chunk:
    """Simulate each batch of scenarios that share a trace, and restore their order."""
    arrays, row_scenarios, datasets = [], [], {}
    for (simulate, indices), traced in zip(batches, inputs, strict=True):
        if len(indices) == 1:
            result = simulate(key, jax.tree.map(itemgetter(0), traced))
            values, status, truth = result[:3]
            datasets[indices[0]] = result.data
        else:
            result = jax.vmap(simulate, (None, 0), axis_size=len(indices))(key, traced)
            values = jnp.concatenate(result.values, 1)
            status, truth = map(jnp.concatenate, result[1:3])
            for position, index in enumerate(indices if has_data else ()):
                datasets[index] = jax.tree.map(itemgetter(position), result.data)
        arrays.append((*values, truth[:, None], status))
        row_scenarios += np.repeat(indices, len(result.targets.labels)).tolist()
    columns = arrays[0]
    if len(arrays) > 1:
        order = np.argsort(row_scenarios, kind="stable")
        columns = [jnp.concatenate(each)[order] for each in zip(*arrays, strict=True)]
    data = [datasets[index] for index in sorted(datasets)] if has_data else ()
    estimate, se, lower, upper, truth, status = columns
    return Chunk(estimate, se, lower, upper, truth, data=data, status=status)
