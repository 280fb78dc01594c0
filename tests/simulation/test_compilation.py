import gc
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier, BrokenBarrierError

import jax
import numpy as np
import numpyro
import pytest
from example_studies import ONE, generate_normal
from numpyro.distributions import Normal

from jaxsurvey.simulation import BatchedStudy, Chunk, Group, Study, external, grid, run
from jaxsurvey.simulation.execution import compilation


@pytest.mark.parametrize("share", [(), "mu", ("mu", "n")])
def test_scenarios_that_differ_in_traced_columns_are_traced_once(share):
    sizes = []

    def estimate(y):
        sizes.append(y.size)
        return y.mean()

    study = Study(
        scenarios=grid(mu=np.arange(10.0), n=[4, 9]),
        generate=generate_normal,
        estimators={"traced": estimate, "host": external(np.mean)},
        truth="mu",
        traced="mu",
        share=share,
    )
    rows = run(study, replicates=8).replicates()
    assert sizes == [4, 9]
    assert rows.truth.equals(rows.mu)
    errors = (rows.estimate - rows.truth).to_numpy().reshape(20, 2, 8)
    np.testing.assert_allclose(errors[:, 0], errors[:, 1], atol=1e-14)
    distinct_count = len(np.unique(errors[:, 0, 0].round(10)))
    assert distinct_count == (2 if share else 20)


def test_evicted_programs_are_freed_and_each_compiles_once(monkeypatch, compilations):
    monkeypatch.setattr(compilation, "PROGRAMS_PER_BATCH", 1)
    monkeypatch.setattr(compilation, "MAX_CACHED_PROGRAMS", 2)
    launch_chunk, executable_counts = compilation.ProgramCache.launch_chunk, {}

    def count_executables(programs, seed, group_index, *arguments):
        if group_index not in executable_counts:
            gc.collect()
            client = jax.devices("cpu")[0].client
            executable_counts[group_index] = len(client.live_executables())
        return launch_chunk(programs, seed, group_index, *arguments)

    monkeypatch.setattr(compilation.ProgramCache, "launch_chunk", count_executables)
    study = replace(ONE, scenarios=grid(n=range(2, 8), mu=[0.0]))
    run(study, replicates=64, chunk_size=8, workers=1)
    assert len(compilations) == 6
    assert executable_counts[5] <= executable_counts[2]


def test_a_callback_works_in_double_precision_on_any_thread():
    def compute_mean(y):
        assert y.dtype == np.float64
        return np.mean(np.asarray(y), -1)

    def estimate(y):
        return jax.pure_callback(compute_mean, y[0], y, vmap_method="expand_dims")

    study = Study(
        generate=lambda key, _: jax.random.uniform(key, (5000,)).cumsum(),
        estimators={"traced": lambda y: y.mean(), "callback": estimate},
        truth=0.0,
    )
    bias = run(study, replicates=1000).summary().bias
    assert bias[1] == pytest.approx(bias[0], rel=1e-13)


def test_two_threads_never_trace_numpyro_at_once():
    barrier, overlaps = Barrier(2), []

    def sample_model():
        try:
            overlaps.append(barrier.wait(timeout=0.5))
        except BrokenBarrierError:
            barrier.reset()
        return numpyro.sample("y", Normal())

    def run_study(seed):
        study = Study(
            generate=lambda key, _: numpyro.handlers.seed(sample_model, key)(),
            estimators={"draw": lambda y: y},
            truth=0.0,
        )
        return run(study, replicates=8, seed=seed).summary().bias[0]

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run_study, [1, 1])
    assert not overlaps
    assert first == second


def test_a_saved_program_runs_without_tracing(tmp_path):
    # A constant of its own keeps the program out of JAX's persistent cache.
    traces, truth = [], float(zlib.crc32(bytes(tmp_path)))

    def simulate(keys, scale):
        traces.append(1)
        draws = scale * jax.vmap(jax.random.normal)(keys)[:, None, None]
        return Chunk(draws, 1.0, -1.0, 1.0, truth)

    study = BatchedStudy(
        groups=[Group([{"scale": scale}], simulate, scale) for scale in (1.0, 2.0)],
        estimators=["draw"],
        program_directory=tmp_path / "programs" / "study",
    )
    options = {"replicates": 8, "out": tmp_path / "out", "overwrite": True}
    first = run(study, **options)
    expected = first.replicates()
    for is_damaged in (False, True, False):
        if is_damaged:
            (path,) = study.program_directory.iterdir()
            path.write_bytes(path.read_bytes()[:-1] + b"?")
        traces.clear()
        results = run(study, **options)
        assert len(traces) == is_damaged
        assert results.replicates().equals(expected)
        assert results.manifest["program_hash"] == first.manifest["program_hash"]
    assert study.with_estimators().program_directory is None
