import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from example_studies import ONE, assert_same

import jaxsurvey as js
from jaxsurvey.simulation import Study, external, run
from jaxsurvey.simulation.execution import chunk_sizing, device_selection, devices
from jaxsurvey.simulation.execution.compilation import ProgramCache
from jaxsurvey.simulation.execution.devices import Hardware

HAS_GPU = jax.default_backend() == "gpu"
requires_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


def build_study(length, estimator=lambda y: jnp.cumsum(y)[y.argmax()]):
    """The default estimator keeps the whole vector of each replicate in memory."""
    return Study(
        generate=lambda key, _: jax.random.uniform(key) + jnp.arange(float(length)),
        estimators={"e": estimator},
        truth=0.0,
    )


def select_size(study, memory_bytes):
    """Size chunks for an accelerator of this memory, with programs for the CPU."""
    programs, host = ProgramCache(study.batched()), devices.get_host_device()
    hardware = Hardware("accelerator", False, 1, memory_bytes)
    size = chunk_sizing.select_chunk_size(programs, host, hardware, 10**8, False)
    return size, programs.get_program(0, host, size).measure_bytes()


@pytest.mark.parametrize("memory_bytes", [10**9, 6 * 10**10])
def test_one_compilation_sizes_chunks_to_the_memory(memory_bytes, x64, compilations):
    _, used_bytes = select_size(build_study(20_000), memory_bytes)
    assert memory_bytes / 20 < used_bytes < memory_bytes / 2
    assert len(compilations) == 1


@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_measured_memory_corrects_a_wrong_estimate(
    factor, x64, monkeypatch, compilations
):
    monkeypatch.setattr(
        "jaxsurvey.simulation.jaxpr_analysis._LIVE_ARRAY_COUNT", 4 * factor
    )
    _, used_bytes = select_size(build_study(20_000), 10**10)
    assert 10**10 / 20 < used_bytes < 10**10 / 2
    assert len(compilations) == 2


def test_chunks_halve_until_they_fit(monkeypatch):
    launch_chunk, max_size = ProgramCache.launch_chunk, 10

    def launch_with_limit(*arguments):
        if arguments[-1] > max_size:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return launch_chunk(*arguments)

    expected = run(ONE, replicates=100)
    monkeypatch.setattr(ProgramCache, "launch_chunk", launch_with_limit)
    results = run(ONE, replicates=100, chunk_size=36)
    assert results.manifest["chunk_size"] == 9
    assert_same(results, expected)
    max_size = 0
    with pytest.raises(js.SurveyError, match="One replicate does not fit"):
        run(ONE, chunk_size=2)


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_a_cpu_run_recovers_from_an_output_buffer_that_cannot_be_allocated():
    code = """
import resource, jax, jax.numpy as jnp, numpy as np
from jaxsurvey.simulation import Study, external, run
study = Study(
    generate=lambda key, _: jax.random.uniform(key) + jnp.arange(200_000.0),
    estimators={"mean": external(np.mean)},
    truth=0.0,
)
options = {"replicates": 4, "workers": 1}
expected = run(study, **options).replicates()
used_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 10**9, resource.RLIM_INFINITY))
results = run(study, chunk_size=1024, **options)
assert results.manifest["chunk_size"] < 1024
assert results.replicates().equals(expected)
"""
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    subprocess.run(
        [sys.executable, "-c", code], env=environment, check=True, timeout=300
    )


@requires_gpu
@pytest.mark.parametrize("buffer", ["temporary", "output"])
def test_a_gpu_run_recovers_from_a_real_allocation_failure(buffer):
    memory_bytes = devices.describe_hardware(jax.devices()[:1]).memory_bytes
    length = 1_000_000
    study = build_study(length)
    if buffer == "output":
        study = build_study(length, external(lambda y: y[0]))
    size = 2 * memory_bytes // (8 * length)
    results = run(study, replicates=4, device="gpu:0", chunk_size=size)
    assert results.manifest["chunk_size"] < size
    assert_same(results, run(study, replicates=4, device="cpu"))


@pytest.mark.parametrize(("replicates", "is_cpu"), [(1000, True), (2 * 10**9, False)])
def test_only_a_long_run_leaves_the_cpu(replicates, is_cpu, x64):
    programs = ProgramCache(ONE.batched())
    assert (
        device_selection.is_cpu_faster(programs, replicates, False, None, 1) == is_cpu
    )


def test_a_short_run_never_uses_the_default_accelerator(monkeypatch, compilations):
    host = devices.get_host_device()
    unusable = SimpleNamespace(platform="gpu", device_kind="GPU", memory_stats=dict)
    monkeypatch.setattr(
        devices, "find_devices", lambda name: [unusable if name is None else host]
    )
    assert run(ONE, replicates=1000).manifest["device"] == "cpu"
    assert len(compilations) == 1


@requires_gpu
def test_the_default_device_depends_on_the_length_of_the_run():
    assert run(ONE, replicates=1000).manifest["device"] == "cpu"
    long_run = run(build_study(20_000), replicates=10**7, store=False)
    assert long_run.manifest["device"] == jax.devices()[0].device_kind
