"""The general form of a study: groups of scenarios, simulated a chunk at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from jaxsurvey.core.errors import SurveyError, check_choice, check_level, format_values
from jaxsurvey.core.loops import map_over_batch
from jaxsurvey.simulation.estimator_adapter import Estimator, External, Scenario
from jaxsurvey.simulation.summary import COLUMNS, STORED
from jaxsurvey.simulation.targets import TARGET_COLUMN, Targets

MAX_SCENARIOS = 10_000
MAX_TARGET_ROWS = 100_000  # scenarios times targets


class Chunk(NamedTuple):
    """Results that broadcast to the shape (replicates, scenarios, estimators).

    Attributes
    ----------
    estimate, se, lower, upper, truth
        An estimate that is not finite marks a failure. An estimator without standard
        errors or intervals has NaN there.
    details
        Further arrays by name, each with one more axis. They are stored, and their
        means and standard deviations are summarised.
    data
        A list of datasets, or a function that returns one, for added estimators. The
        scenarios are divided evenly among the datasets, and are their targets.
    status
        Optional codes of `jaxsurvey.core.status.Status`. One that is not 0 marks a
        failure and gives its cause.
    """

    estimate: Array
    se: ArrayLike
    lower: ArrayLike
    upper: ArrayLike
    truth: ArrayLike
    details: Mapping[str, Array] | None = None
    data: Sequence[Any] | Callable[[], Sequence[Any]] = ()
    status: ArrayLike | None = None

    def datasets(self) -> Sequence[Any]:
        """Return `data`, after calling it if it is a function."""
        return self.data if isinstance(self.data, Sequence) else self.data()


@dataclass(frozen=True)
class EachKey:
    """Turn a function of one replicate into the `simulate` function of a `Group`.

    Parameters
    ----------
    replicate
        A function `(key, inputs) -> Chunk`, without the axis of replicates.
    costly
        Whether a CPU should compute one replicate after another, which is faster
        than `vmap` if they have loops of different lengths.
    """

    replicate: Callable[[PRNGKeyArray, Any], Chunk]
    costly: bool = False

    def __call__(self, keys: PRNGKeyArray, inputs: Any) -> Chunk:
        def simulate_replicate(key: PRNGKeyArray) -> Chunk:
            chunk = self.replicate(key, inputs)
            if not isinstance(chunk, Chunk):
                return chunk  # the engine reports it
            # The axis of replicates must not broadcast against that of estimators.
            fields: dict[str, Any] = {
                name: jnp.atleast_2d(values)
                for name in (*STORED, "status")
                if (values := getattr(chunk, name)) is not None
            }
            return chunk._replace(**fields)

        if self.costly:
            return map_over_batch(partial(lax.map, simulate_replicate), keys)
        return jax.vmap(simulate_replicate)(keys)


class Dataset(NamedTuple):
    """What an added estimator needs to know of one entry of `Chunk.data`.

    `generate(key_data, location)`, if set, returns the data and the truth of each
    target on the host, in place of those of the chunk.
    """

    scenario: Scenario
    targets: Targets
    generate: Callable[[Any, str], tuple[Any, Any]] | None = None


class Group(NamedTuple):
    """Scenarios that share their random draws.

    Attributes
    ----------
    scenarios
        The labels along the chunk's axis of scenarios.
    simulate
        A JAX function `(keys, inputs) -> Chunk`. Groups with the same function, and
        inputs of the same shapes, compile once.
    inputs
        Arrays that are passed to `simulate`, and are not compiled into it.
    datasets
        A description of each entry of `Chunk.data`, which `Study` provides.
    """

    scenarios: Sequence[Scenario]
    simulate: Callable[[PRNGKeyArray, Any], Chunk]
    inputs: Any = None
    datasets: Sequence[Dataset] | None = None

    def describe_datasets(self, count: int) -> Sequence[Dataset]:
        """Return `datasets`, or divide the scenarios evenly among `count` of them."""
        if self.datasets is not None:
            return self.datasets
        if not count or len(self.scenarios) % count:
            raise SurveyError(
                "To take more estimators, a study's chunks must list their `data`: "
                "datasets that divide the scenarios evenly."
            )
        size, datasets = len(self.scenarios) // count, []
        for start in range(0, len(self.scenarios), size):
            rows = self.scenarios[start : start + size]
            labels: Any = [row.get(TARGET_COLUMN) for row in rows]
            if None in labels or len(set(labels)) < size:
                labels = range(size) if size > 1 else [""]
            scenario = {c: v for c, v in rows[0].items() if c != TARGET_COLUMN}
            datasets.append(Dataset(scenario, Targets.from_labels(labels)))
        return datasets


@dataclass(frozen=True, kw_only=True)
class BatchedStudy:
    """A study that vectorises its own work. `Study` builds one with `vmap`.

    Parameters
    ----------
    groups, estimators
        What is simulated, and the names along a chunk's last axis.
    added
        Further estimators, as functions of a chunk's data; see `with_estimators`.
    baseline
        The estimator that relative RMSE compares with; by default the first.
    level, null
        The nominal coverage of the intervals, and the value that they may reject.
    title
        The heading of the report.
    cpu_chunk_size
        The chunk size on a CPU. By default it follows from the compiled program's
        memory, as it always does on a GPU.
    kind, facts, sections
        `sections(results)` leads the report. It sees only the output directory, so
        `facts` keeps what it needs as JSON, and `kind` identifies it later.
    program_directory
        Where compiled programs are saved, and loaded without tracing. The command
        line sets it for built-in studies, to a path that identifies their code.

    Raises
    ------
    SurveyError
        If the scenarios have different or reserved keys, or names are repeated.

    Examples
    --------
    >>> def simulate(keys, scale):
    ...     draws = scale * jax.vmap(jax.random.normal)(keys)[:, None, None]
    ...     return Chunk(draws, scale, draws - 2 * scale, draws + 2 * scale, 0.0)
    >>> groups = [Group([{"scale": each}], simulate, each) for each in (1.0, 3.0)]
    >>> BatchedStudy(groups=groups, estimators=["draw"]).scenarios
    [{'scale': 1.0}, {'scale': 3.0}]
    """

    groups: Sequence[Group]
    estimators: Sequence[str]
    added: Mapping[str, Estimator] = field(default_factory=dict)
    baseline: str | None = None
    level: float = 0.95
    null: float = 0.0
    title: str = "Monte Carlo study"
    cpu_chunk_size: int | None = None
    kind: str = "custom"
    facts: Mapping[str, Any] = field(default_factory=dict)
    sections: Callable[[Any], Sequence[Any]] | None = None
    program_directory: Path | None = None

    def __post_init__(self) -> None:
        check_scenarios(self.scenarios, MAX_TARGET_ROWS)
        check_estimators(self.names, self.baseline, self.level)

    def with_estimators(self, **estimators: Estimator) -> BatchedStudy:
        """Return the same study with more estimators, on the same draws.

        Each is a function of one replicate's data, as in `Study`. Where a dataset has
        several targets, it returns a vector or a mapping by target.
        """
        check_added_estimators(estimators, self.names)
        return replace(self, added={**self.added, **estimators}, program_directory=None)

    def batched(self) -> BatchedStudy:
        """Return this study, as `Study.batched` returns its own."""
        return self

    def count_rows(self, group_index: int) -> int:
        """Count the results of one replicate of a group."""
        return len(self.groups[group_index].scenarios) * len(self.names)

    @property
    def names(self) -> list[str]:
        """The names of all estimators, the added ones last."""
        return [*self.estimators, *self.added]

    @property
    def externals(self) -> dict[str, External]:
        """The added estimators that run outside JAX."""
        return {n: each for n, each in self.added.items() if isinstance(each, External)}

    @property
    def scenarios(self) -> list[Scenario]:
        """The scenarios of all groups, in order."""
        return [scenario for group in self.groups for scenario in group.scenarios]


def check_added_estimators(
    estimators: Mapping[str, Estimator], existing_names: Sequence[str]
) -> None:
    for name, estimator in estimators.items():
        if name in existing_names:
            raise SurveyError(f"The study has an estimator {name!r} already.")
        if not callable(estimator):
            raise SurveyError(f"Estimator {name!r} is not a function.")


def check_scenarios(scenarios: Sequence[Scenario], max_count: int) -> None:
    if not 0 < len(scenarios) <= max_count:
        raise SurveyError(
            f"A study has 1 to {MAX_SCENARIOS:,} scenarios, and up to "
            f"{MAX_TARGET_ROWS:,} pairs of a scenario and a target, "
            f"not {len(scenarios):,}."
        )
    for number, scenario in enumerate(scenarios, 1):
        if not isinstance(scenario, Mapping) or set(scenario) != set(scenarios[0]):
            raise SurveyError(
                f"Scenario {number} must be a dict, with the same keys as the first."
            )
    if reserved := [name for name in scenarios[0] if name in COLUMNS]:
        raise SurveyError(
            f"The results have their own column {format_values(reserved)}: "
            "give the scenarios' column another name."
        )


def check_estimators(names: Sequence[str], baseline: str | None, level: float) -> None:
    if not names or len({name for name in names if isinstance(name, str)}) < len(names):
        raise SurveyError("A study needs estimators, each with a name of its own.")
    if baseline is not None:
        check_choice("baseline", baseline, names)
    check_level(level)
