"""Trace and compile a study's groups, for a device and a chunk size."""

from collections import OrderedDict
from functools import partial
from threading import Lock
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsurvey.core.mcmc import NUMPYRO_LOCK
from jaxsurvey.simulation.batched import BatchedStudy, Group
from jaxsurvey.simulation.estimator_adapter import takes_scenario
from jaxsurvey.simulation.execution.chunk_columns import (
    ExternalInputs,
    build_columns,
    derive_keys,
)
from jaxsurvey.simulation.execution.devices import Device, get_host_device
from jaxsurvey.simulation.execution.programs import (
    Fingerprint,
    Program,
    ProgramProperties,
    TracedProgram,
    load_program,
)
from jaxsurvey.simulation.summary import Columns
from jaxsurvey.simulation.targets import TARGET_COLUMN

PROGRAMS_PER_BATCH = 16
MAX_CACHED_PROGRAMS = 2 * PROGRAMS_PER_BATCH


def _simulate_chunk(
    study: BatchedStudy, group: Group, size: int, position: Array, leaves: Any
) -> tuple[Columns, ExternalInputs | None]:
    seed, group_index, first_replicate = position
    inputs = jax.tree.unflatten(jax.tree.structure(group.inputs), leaves)
    keys = derive_keys(seed, group_index, first_replicate + jnp.arange(size))
    return build_columns(study, group, group.simulate(keys, inputs), keys)


class ProgramCache:
    """The most recently used programs of a study, by device and chunk size.

    A compiled program holds about a hundred memory maps, of which a process may have
    only so many. Groups with the same function and input types share a program.
    """

    def __init__(self, study: BatchedStudy) -> None:
        self.study = study
        self.representative_groups: list[int] = []  # the first group of each program
        self._program_indices: list[int] = []
        indices: dict[Any, int] = {}
        traced = [e for name, e in study.added.items() if name not in study.externals]
        reads_scenario = any(map(takes_scenario, traced))
        for group_index, group in enumerate(study.groups):
            leaves, structure = jax.tree.flatten(group.inputs)
            types = tuple(map(jax.typeof, leaves))
            signature = id(group.simulate), len(group.scenarios), structure, types
            # What an added estimator sees of a scenario is part of the program.
            if reads_scenario:
                signature = group_index
            elif traced:
                targets = [each.get(TARGET_COLUMN) for each in group.scenarios]
                signature = *signature, repr(targets)
            if signature not in indices:
                indices[signature] = len(indices)
                self.representative_groups.append(group_index)
            self._program_indices.append(indices[signature])
        self._lock = Lock()
        self._programs: dict[Device, OrderedDict[tuple[int, int], Program]] = {}
        self._properties: dict[int, ProgramProperties] = {}
        self._inputs: dict[tuple[int, Device], Any] = {}

    def count_groups(self, group_index: int) -> int:
        """Count the groups that share the program of this one."""
        return self._program_indices.count(self._program_indices[group_index])

    def get_batch_index(self, group_index: int) -> int:
        """Groups that run batch by batch compile each program only once."""
        return self._program_indices[group_index] // PROGRAMS_PER_BATCH

    def get_program(self, group_index: int, device: Device, size: int) -> Program:
        """Return the cached program, or trace it. Errors in a study surface here."""
        program_index = self._program_indices[group_index]
        with self._lock:
            programs = self._programs.setdefault(device, OrderedDict())
            if (key := (program_index, size)) in programs:
                programs.move_to_end(key)
                return programs[key]
            first_group = self.representative_groups[program_index]
            program = programs[key] = self._create_program(first_group, device, size)
            if len(programs) > MAX_CACHED_PROGRAMS:
                programs.popitem(last=False)
            self._properties[program_index] = program.properties
            return program

    def _create_program(self, group_index: int, device: Device, size: int) -> Program:
        path, directory = None, self.study.program_directory
        if directory is not None and device == get_host_device():
            path = directory / f"group-{group_index}-size-{size}"
            if (program := load_program(path, device)) is not None:
                return program
        group = self.study.groups[group_index]
        function = partial(_simulate_chunk, self.study, group, size)
        with NUMPYRO_LOCK:
            inputs = self._get_inputs(group_index, device)
            return TracedProgram(function, inputs, device, size, path)

    def compute_hashes(self, size: int) -> tuple[str, str]:
        """Return the `Fingerprint` of the programs for a CPU, and of their inputs."""
        fingerprint = Fingerprint()
        for index in self.representative_groups:
            program = self.get_program(index, get_host_device(), size)
            fingerprint.add_text(*program.compute_hashes())
        for leaf in jax.tree.leaves([group.inputs for group in self.study.groups]):
            fingerprint.add_array(leaf)
        return fingerprint.get_hashes()

    def get_properties(self, group_index: int, size: int) -> ProgramProperties:
        """If the program has not been traced yet, trace it for the CPU at `size`."""
        if self._program_indices[group_index] not in self._properties:
            self.get_program(group_index, get_host_device(), size)
        return self._properties[self._program_indices[group_index]]

    def list_properties(self, size: int) -> list[ProgramProperties]:
        return [self.get_properties(i, size) for i in self.representative_groups]

    def launch_chunk(
        self, seed: int, group_index: int, start: int, device: Device, size: int
    ) -> tuple[Columns, Any]:
        """Start computing `size` replicates from index `start`, without waiting."""
        compiled = self.get_program(group_index, device, size).compile()
        position = np.array([seed, group_index, start], np.int64)
        return compiled(position, self._get_inputs(group_index, device))

    def _get_inputs(self, group_index: int, device: Device) -> Any:
        if (key := (group_index, device)) not in self._inputs:
            leaves = jax.tree.leaves(self.study.groups[group_index].inputs)
            self._inputs[key] = jax.device_put(leaves, device)
        return self._inputs[key]
