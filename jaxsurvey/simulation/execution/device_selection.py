"""Decide whether a run is long enough to compile for an accelerator."""

import time
from concurrent.futures import ThreadPoolExecutor
from math import ceil

import jax

from jaxsurvey.core.precision import float64
from jaxsurvey.simulation.execution.chunk_sizing import select_chunk_size
from jaxsurvey.simulation.execution.compilation import (
    PROGRAMS_PER_BATCH,
    ProgramCache,
)
from jaxsurvey.simulation.execution.devices import describe_hardware, get_host_device

# A deliberately high allowance for compiling one program for an accelerator.
_COMPILE_SECONDS_PER_PROGRAM, _COMPILE_SECONDS_PER_EQUATION = 5.0, 0.005
_MIN_RELIABLE_SECONDS = 0.05


def is_cpu_faster(
    programs: ProgramCache,
    replicate_count: int,
    store: bool,
    chunk_size: int | None,
    thread_count: int,
) -> bool:
    """Time one chunk of each program on the CPU, and project the whole run.

    The CPU is faster if it would finish before an accelerator's code is compiled.
    A run that stays on the CPU reuses the programs compiled here.
    """
    if programs.study.externals:  # these run on the CPU in any case
        return True
    host = get_host_device()
    size = chunk_size or select_chunk_size(
        programs, host, describe_hardware([host]), replicate_count, store
    )

    @float64
    def project_seconds(group_index: int) -> tuple[float, float]:
        program = programs.get_program(group_index, host, size)
        program.compile()
        seconds = 0.0
        for _ in range(2):  # a first call has a fixed cost of its own
            start = time.perf_counter()
            jax.block_until_ready(programs.launch_chunk(0, group_index, 0, host, size))
            if (seconds := time.perf_counter() - start) > _MIN_RELIABLE_SECONDS:
                break
        chunk_count = programs.count_groups(group_index) * ceil(replicate_count / size)
        return (
            seconds * chunk_count / thread_count,
            _COMPILE_SECONDS_PER_PROGRAM
            + _COMPILE_SECONDS_PER_EQUATION * program.properties.equation_count,
        )

    groups = programs.representative_groups
    sample = groups[:: ceil(len(groups) / PROGRAMS_PER_BATCH)]
    with ThreadPoolExecutor(thread_count) as pool:
        run_seconds, compile_seconds = zip(
            *pool.map(project_seconds, sample), strict=True
        )
    return sum(run_seconds) < sum(compile_seconds)
