"""Choose how many replicates a device computes at once."""

from math import ceil

from jaxsurvey.simulation.batched import BatchedStudy
from jaxsurvey.simulation.execution.compilation import ProgramCache
from jaxsurvey.simulation.execution.devices import (
    CONCURRENT_CHUNKS_PER_GPU,
    Device,
    Hardware,
    is_out_of_memory,
)

# On a CPU a chunk should fit the cache. Each thread holds one chunk.
_CPU_TARGET_BYTES, _CPU_MAX_BYTES = 1 << 23, 1 << 27
_CPU_INITIAL_SIZE, _CPU_MAX_SIZE = 256, 1 << 14
# Below this many chunks, their dispatch costs a CPU less than one compilation.
_CPU_MIN_CHUNKS_TO_GROW = 4096
# Fractions of a GPU's memory, for all concurrent chunks together.
_GPU_TARGET_FRACTION, _GPU_MAX_FRACTION = 1 / 3, 0.7
_GPU_MAX_SIZE, _GPU_MAX_STORED_ROWS = 1 << 22, 1 << 22
_EXTERNAL_MAX_SIZE = 64
_MIN_GROWTH_FACTOR = 3


def select_chunk_size(
    programs: ProgramCache,
    device: Device,
    hardware: Hardware,
    replicate_count: int,
    store: bool,
) -> int:
    """Size chunks from `memory_analysis()` of the study's largest program.

    The first compilation is at a size estimated from the traced program, and the run
    reuses it unless its measured memory is too large or far below the target.
    """
    study = programs.study
    if hardware.is_cpu and study.cpu_chunk_size:
        return min(study.cpu_chunk_size, _get_max_size(study, hardware, store))
    target_bytes, max_bytes = _get_memory_budget(hardware)
    max_size = min(_get_max_size(study, hardware, store), 2 * replicate_count - 1)

    def round_size(size: float) -> int:
        size = int(max(min(size, max_size), 1))
        if hardware.is_cpu:  # runs of similar length share their compiled code
            return 1 << (size.bit_length() - 1)
        # Equal chunks, so that the last one is not mostly discarded.
        rounds = ceil(replicate_count / (size * hardware.device_count))
        return ceil(replicate_count / (rounds * hardware.device_count))

    size = round_size(_CPU_INITIAL_SIZE if hardware.is_cpu else max_size)
    estimated_bytes, group_index = max(
        (programs.get_program(index, device, size).properties.estimated_bytes, index)
        for index in programs.representative_groups
    )
    estimated_size = round_size(size * target_bytes / estimated_bytes)
    if not size / 2 <= estimated_size <= size * 2:
        size = estimated_size

    chunk_count = replicate_count * len(study.groups) / size
    can_grow = not hardware.is_cpu or chunk_count >= _CPU_MIN_CHUNKS_TO_GROW
    while True:
        try:
            used_bytes = programs.get_program(group_index, device, size).measure_bytes()
        except Exception as error:  # autotuning allocates while compiling for a GPU
            if not is_out_of_memory(error):
                raise
            used_bytes = 2 * max_bytes
        scaled_size = round_size(size * target_bytes / used_bytes)
        if used_bytes > max_bytes and size > 1:
            size = min(scaled_size, size // 2)
        elif can_grow and scaled_size >= _MIN_GROWTH_FACTOR * size:
            size = scaled_size
        else:
            return size
        can_grow = False


def reduce_chunk_size(size: int, used_bytes: int, hardware: Hardware) -> int:
    """Halve `size` after a failed allocation, and further if that cannot fit either.

    `used_bytes` is the memory of a chunk of `size` replicates, or 0 if unknown.
    """
    half = (size + 1) // 2
    if hardware.is_cpu or not used_bytes:
        return half
    target_bytes, max_bytes = _get_memory_budget(hardware)
    if used_bytes / 2 <= max_bytes:
        return half
    return max(size * target_bytes // used_bytes, 1)


def _get_memory_budget(hardware: Hardware) -> tuple[int, int]:
    """Return the target and the maximum for one chunk, in bytes."""
    if hardware.is_cpu:
        return _CPU_TARGET_BYTES, _CPU_MAX_BYTES
    share = hardware.memory_bytes / CONCURRENT_CHUNKS_PER_GPU
    return int(share * _GPU_TARGET_FRACTION), int(share * _GPU_MAX_FRACTION)


def _get_max_size(study: BatchedStudy, hardware: Hardware, store: bool) -> int:
    if study.externals:
        return _EXTERNAL_MAX_SIZE
    if hardware.is_cpu:
        return _CPU_MAX_SIZE
    if not store:
        return _GPU_MAX_SIZE
    row_count = max(map(study.count_rows, range(len(study.groups))))
    return max(_GPU_MAX_STORED_ROWS // row_count, 1)
