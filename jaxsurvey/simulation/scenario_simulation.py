"""Simulate one replicate of one scenario of a `Study`, traced or on the host."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import Tracer
from jaxtyping import PRNGKeyArray

from jaxsurvey.core.errors import SurveyError
from jaxsurvey.core.execution import create_key, jit
from jaxsurvey.core.status import Status
from jaxsurvey.simulation import randomness_checks
from jaxsurvey.simulation.estimator_adapter import (
    BoundEstimator,
    Estimator,
    External,
    Scenario,
    call_user_function,
    create_generator,
    format_location,
    get_failure_status,
    list_extra_parameters,
)
from jaxsurvey.simulation.jaxpr_analysis import find_dependencies
from jaxsurvey.simulation.result_blocks import (
    FIELDS,
    Block,
    get_array_module,
    read_truth,
)
from jaxsurvey.simulation.targets import Targets, discover_targets

_MAX_PROBE_COUNT, _MAX_ATTEMPTS = 5, 50


class ScenarioResult(NamedTuple):
    """`values` has the axes (field, target, estimator), and `status` the last two."""

    values: Any
    status: Any
    truth: Any
    targets: Targets
    data: Any


@dataclass(frozen=True)
class ScenarioSimulation:
    """The functions of a study, bound to the Python values of one scenario."""

    generate: Callable[..., Any]
    truth: Any
    estimators: Mapping[str, Estimator]
    level: float
    scenario: Scenario
    # Results of the external estimators on trial data, which show their targets.
    probes: Mapping[str, Sequence[Block]] = field(default_factory=dict)

    @property
    def is_external(self) -> bool:
        return isinstance(self.generate, External)

    @property
    def has_externals(self) -> bool:
        return any(isinstance(each, External) for each in self.estimators.values())

    def generate_data(self, source: Any, scenario: Scenario, location: str) -> Any:
        """Call `generate`. `source` is a key, or an external's generator."""
        call = partial(self.generate, source, scenario)
        return call_user_function("generate", location, call)

    def compute_truth(
        self, data: Any, scenario: Scenario, location: str
    ) -> list[Block]:
        truth = scenario[self.truth] if isinstance(self.truth, str) else self.truth
        if callable(truth):
            truth = call_user_function(
                "truth", location, partial(truth, data, scenario)
            )
        return list(read_truth(truth))

    def generate_on_host(
        self, targets: Targets, key_data: np.ndarray, location: str
    ) -> tuple[Any, Any]:
        """Return the data of an external `generate`, and the truth of each target."""
        data = self.generate_data(create_generator(key_data), self.scenario, location)
        truth = self.compute_truth(data, self.scenario, location)
        return data, targets.align_truth(truth, strict=False)

    def evaluate(
        self, data: Any, key_data: Any, scenario: Scenario, names: Sequence[str]
    ) -> ScenarioResult:
        """Apply the estimators with these `names`, and align them with the truth."""
        location = format_location(self.scenario)
        truth = self.compute_truth(data, scenario, location)
        bound = [BoundEstimator(n, self.estimators[n], self.level) for n in names]
        results = {
            each.source: each.compute_blocks(data, key_data, scenario, location)
            for each in bound
        }
        succeeded = {s: b for s, b in results.items() if not isinstance(b, Status)}
        targets = discover_targets(
            succeeded | dict(self.probes),
            truth,
            is_partial=self.has_externals or len(succeeded) < len(results),
        )
        truth = targets.align_truth(truth, strict=True)
        aligned = [each.align_blocks(results[each.source], targets) for each in bound]
        if not aligned:
            shape = len(targets.labels), 0
            values, status = np.empty((len(FIELDS), *shape)), np.empty(shape, np.int8)
        else:
            xp = get_array_module(aligned)
            values, status = (xp.stack(each, -1) for each in zip(*aligned, strict=True))
        return ScenarioResult(values, status, truth, targets, data)

    def simulate(self, key: PRNGKeyArray, traced: Scenario) -> ScenarioResult:
        """Simulate under a trace. Unless the host needs the data, list their arrays."""
        scenario, location = {**self.scenario, **traced}, format_location(self.scenario)
        data = self.generate_data(key, scenario, location)
        names = [n for n, e in self.estimators.items() if not isinstance(e, External)]
        result = self.evaluate(data, jax.random.key_data(key), scenario, names)
        return (
            result if self.has_externals else result._replace(data=_list_arrays(data))
        )

    def _generate_trial_data(self, index: int, traced: Scenario) -> Any:
        location = format_location(self.scenario)
        if self.is_external:
            for attempt in count():
                rng = create_generator(np.array([index, attempt]))
                try:
                    return self.generate_data(rng, self.scenario, location)
                except SurveyError as error:
                    if get_failure_status(error) is None or attempt == _MAX_ATTEMPTS:
                        raise

        def generate(key: PRNGKeyArray, traced: Scenario) -> Any:
            return self.generate_data(key, {**self.scenario, **traced}, location)

        return jit(generate)(create_key(index), traced)

    def probe_externals(self, traced: Scenario) -> dict[str, Sequence[Block]]:
        """Call each external estimator on trial data, until it gives a result."""
        pending = [
            BoundEstimator(name, estimator, self.level)
            for name, estimator in self.estimators.items()
            if isinstance(estimator, External)
        ]
        probes, key_data = {}, np.zeros(2, np.uint32)
        for index in range(_MAX_PROBE_COUNT):
            if not (pending := [each for each in pending if each.source not in probes]):
                break
            data = self._generate_trial_data(index, traced)
            for each in pending:
                try:
                    blocks = each.compute_blocks(data, key_data, self.scenario, "")
                except SurveyError as error:
                    if error.__cause__ is None:  # the result has an invalid form
                        raise
                    continue  # the run reports it, with the replicate's index
                if not isinstance(blocks, Status):
                    probes[each.source] = blocks
        return probes

    def discover_external_targets(self) -> Targets:
        """Check an external `generate`, and find the targets on its trial data."""
        generate = partial(self._generate_trial_data, traced={})
        randomness_checks.check_external_data(generate, format_location(self.scenario))
        return self.evaluate(generate(0), None, self.scenario, []).targets

    def discover_traced_targets(self, simulate: Any, traced: Scenario) -> Targets:
        """Trace the jitted `simulate`, check its randomness, and return its targets."""
        key, location = create_key(0), format_location(self.scenario)
        random_state = randomness_checks.get_global_random_state()
        program = simulate.trace(key, traced)
        jaxpr = program.jaxpr.jaxpr

        def trace_data() -> Any:
            def generate(key: PRNGKeyArray, traced: Scenario) -> Any:
                scenario = {**self.scenario, **traced}
                return _list_arrays(self.generate_data(key, scenario, location))

            return jax.jit(generate).trace(key, traced).jaxpr.jaxpr

        has_random_external = any(
            role != "scenario"
            for estimator in self.estimators.values()
            if isinstance(estimator, External)
            for _, role in list_extra_parameters(estimator)
        )
        is_library_code = type(self.generate).__module__.startswith("jaxsurvey.")
        if not has_random_external:
            randomness_checks.check_key_is_used(jaxpr, location)
        data_count = len(jax.tree.leaves(program.out_info.data))
        if randomness_checks.get_global_random_state() != random_state or (
            not is_library_code and find_dependencies(jaxpr, data_count)[1]
        ):
            randomness_checks.check_constants_repeat(trace_data, location)
        return program.out_info.targets


def _list_arrays(data: Any) -> list[Any]:
    leaves = jax.tree.leaves(data)
    return [leaf for leaf in leaves if isinstance(leaf, Tracer)]
