import errno
import importlib
import json
import multiprocessing
import os
import shutil
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from example_studies import ONE, TWO, assert_same, read_files
from numpyro.distributions import Normal

import jaxsurvey as js
from jaxsurvey.core import mcmc
from jaxsurvey.simulation import Study, external, load, run
from jaxsurvey.simulation.storage.partition_store import PartitionStore

LONG = {"replicates": 80_000, "chunk_size": 4, "progress": False}
SHORT = {"replicates": 256, "chunk_size": 8}
FORMAT_1 = Path(__file__).parents[1] / "format_1"


def get_partition_times(directory):
    return {p: p.stat().st_mtime_ns for p in directory.glob("replicates/*.parquet")}


def run_long(directory):
    jax.config.update("jax_compilation_cache_dir", str(directory.parent / "cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    run(TWO, out=directory, **LONG)


def test_a_run_survives_twenty_kills_and_damaged_partitions(tmp_path):
    out, random = tmp_path / "out", np.random.default_rng(1)
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["jaxsurvey.simulation", "pytest"])
    for attempt in range(20):
        expected_count = len(get_partition_times(out)) + random.integers(1, 6) * (
            attempt % 4 > 0
        )
        (child := processes.Process(target=run_long, args=[out])).start()
        while len(get_partition_times(out)) < expected_count and child.is_alive():
            time.sleep(0.002)
        if attempt == 19:
            with pytest.raises(js.SurveyError, match="Another run is writing"):
                run(TWO, out=out, **LONG)
        time.sleep(random.uniform(0, 0.02 if attempt % 4 else 0.5))
        child.kill()
        child.join()
        assert child.exitcode == -signal.SIGKILL
    with pytest.raises(js.SurveyError, match="did not finish"):
        load(out)

    truncated, flipped, *intact = sorted(before := get_partition_times(out))
    os.truncate(truncated, truncated.stat().st_size // 2)
    with flipped.open("r+b") as file:
        file.seek(3000)
        file.write(b"\0" * 8)
    assert_same(run(TWO, out=out, **LONG), run(TWO, replicates=LONG["replicates"]))
    assert all(get_partition_times(out)[path] == before[path] for path in intact)
    assert len(list((out / "replicates").iterdir())) == len(get_partition_times(out))


def test_a_full_disk_loses_no_finished_partition(tmp_path, monkeypatch):
    write = Path.write_bytes

    def write_until_full(path, content):
        if len(get_partition_times(tmp_path)) < 5:
            return write(path, content)
        write(path, content[:100])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_until_full)
        with pytest.raises(js.SurveyError, match=r"No space left.*partitions are kept"):
            run(ONE, out=tmp_path, **SHORT)
    kept = get_partition_times(tmp_path)
    assert len(kept) == 5
    assert_same(run(ONE, out=tmp_path, **SHORT), run(ONE, **SHORT))
    assert kept.items() <= get_partition_times(tmp_path).items()


def test_ctrl_c_says_how_to_resume(cli, tmp_path, monkeypatch):
    (tmp_path / "s.toml").write_text('study = "example_studies:ONE"\nreplicates = 256')
    record, arguments = (
        PartitionStore.record,
        ("run", "s.toml", "--chunk-size", 8, "--out", "out"),
    )

    def interrupt(*arguments):
        record(*arguments)
        if len(get_partition_times(tmp_path / "out")) == 8:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(PartitionStore, "record", interrupt)
        code, _, errors = cli(*arguments)
    assert (code, errors) == (
        130,
        "Stopped. The same command resumes from the finished partitions.\n",
    )
    assert cli(*arguments)[::2] == (0, "Resuming: 25% is done.\n")
    assert_same(load("out"), run(ONE, **SHORT))


@pytest.mark.parametrize("store", [True, False])
def test_more_replicates_add_to_those_there(tmp_path, store):
    run(TWO, replicates=101, out=tmp_path, store=store)
    kept = get_partition_times(tmp_path)
    longer = run(TWO, replicates=333, out=tmp_path, store=store, chunk_size=7)
    assert_same(longer, run(TWO, replicates=333))
    assert kept.items() < get_partition_times(tmp_path).items()
    with pytest.raises(js.SurveyError, match="333 replicates, more than the 50"):
        run(TWO, replicates=50, out=tmp_path, store=store)
    if not store:
        with pytest.raises(js.SurveyError, match="only summaries"):
            load(tmp_path).replicates()


def test_what_changed_is_named(tmp_path):
    def build_study(scale):
        outside = js.simulation.external(lambda y: scale * y.max())
        return ONE.with_estimators(outside=outside)

    options = {"replicates": 8, "out": tmp_path, "config": {"frame": {"b": 1}}}
    run(build_study(1), **options)
    run(build_study(1), **options)
    before = read_files(tmp_path)
    for study, changes, message in [
        (build_study(2), {}, "the study's code has changed"),
        (ONE, {}, "another set of estimators"),
        (build_study(1), {"config": {"frame": {"b": 2}}}, r"frame\.b was 1, and is 2"),
        (build_study(1), {"store": False}, "whether to store"),
    ]:
        with pytest.raises(js.SurveyError, match=message):
            run(study, **options | changes)
    assert read_files(tmp_path) == before


def sample_centre(y):
    import numpyro

    numpyro.factor("fit", -((y - mcmc.flat("centre", 1)) ** 2).sum() / 2)


def test_a_sampler_resumes_with_its_chunk_size(tmp_path):
    def estimate_posterior_mean(y):
        chains = mcmc.nuts(
            sample_centre, jax.random.key(0), y, chains=1, warmup=30, draws=30
        )
        return chains.draws["centre"].mean()

    study = replace(ONE, estimators={"bayes": estimate_posterior_mean})
    expected = run(study, replicates=9, out=tmp_path, chunk_size=3).replicates()
    max(get_partition_times(tmp_path)).unlink()
    with pytest.warns(js.SurveyWarning, match="keeps its chunk size of 3"):
        resumed = run(study, replicates=9, out=tmp_path, chunk_size=5)
    assert resumed.manifest["chunk_size"] == 3
    assert resumed.replicates().equals(expected)


def test_a_run_that_cannot_fit_is_refused_before_any_work(tmp_path):
    many = replace(ONE, scenarios=js.simulation.grid(n=[3], mu=np.arange(3000.0)))
    with pytest.raises(js.SurveyError, match=r"GB free.*--no-store"):
        run(many, replicates=2 * 10**9, out=tmp_path / "out")
    with pytest.raises(js.SurveyError, match="GB of memory"):
        run(ONE, replicates=10**9)
    with pytest.raises(js.SurveyError, match="at most 10,000 scenarios"):
        js.simulation.grid(a=range(1000), b=range(1000), c=range(1000))
    assert not (tmp_path / "out").exists()


def test_a_directory_of_format_1_opens_whole(cli, tmp_path):
    shutil.copytree(FORMAT_1, tmp_path / "old")
    results = load("old")
    assert results.manifest["format_version"] == 1
    pd.testing.assert_frame_equal(
        results.summary(), pd.read_csv(FORMAT_1 / "summary.csv")
    )
    rows = results.replicates()
    errors = (rows.estimate - rows.truth).to_numpy().reshape(-1, 12)
    np.testing.assert_allclose(errors.mean(1), results.summary().bias)
    np.testing.assert_allclose(
        rows.missed_1.to_numpy().reshape(-1, 12).mean(1),
        results.details().missed_1_mean,
    )
    store = PartitionStore(len(results.manifest["group_sizes"]))
    assert len(store.recover(Path("old"), median_count=100)) == 7
    measures = store.compute_measures(results.manifest["estimators"])
    pd.testing.assert_frame_equal(measures[list(results.measures)], results.measures)
    np.testing.assert_allclose(measures.median_error, np.median(errors, 1))
    assert cli("report", "old")[0] == 0


def test_a_newer_format_is_neither_read_nor_extended(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format_version": 2}))
    for use in (load, lambda out: run(ONE, out=out)):
        with pytest.raises(js.SurveyError, match=r"has format 2.*Upgrade"):
            use(tmp_path)


MODULE = """
import dataclasses, jax, numpy as np, jaxsurvey as js
{definitions}
study = js.simulation.Study(
    generate=lambda key, _: jax.random.normal(key, (5,)),
    estimators={{"e": {estimator}}},
    truth=0.0,
)
"""
EXTERNAL = "js.simulation.external(estimate)"
CALLBACK = "lambda y: jax.pure_callback(estimate, y[0], y, vmap_method='sequential')"
# The first four replicates have y[0] < 1.5, and some later ones do not.
RARE_SHIFT = "def estimate(y): return y[0] + (y[0] > 1.5) * {}"


@pytest.fixture
def import_study(tmp_path, monkeypatch):
    """Write a study's module and a helper, and import them as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def unload_modules():
        for name in ("edited_study", "edited_helper"):
            sys.modules.pop(name, None)

    def write_and_import(definitions, estimator=EXTERNAL, helper=""):
        source = MODULE.format(definitions=definitions, estimator=estimator)
        (tmp_path / "edited_study.py").write_text(source)
        (tmp_path / "edited_helper.py").write_text(helper)
        unload_modules()
        importlib.invalidate_caches()
        return importlib.import_module("edited_study").study

    yield write_and_import
    unload_modules()


@pytest.mark.parametrize(
    ("definitions", "estimator", "store"),
    [
        ("class C:\n shift = VALUE\n" + RARE_SHIFT.format("C.shift"), EXTERNAL, True),
        (RARE_SHIFT.format("__import__('edited_helper').shift"), EXTERNAL, False),
        (RARE_SHIFT.format("VALUE"), CALLBACK, False),
    ],
)
def test_an_edit_that_changes_few_replicates_is_refused(
    import_study, tmp_path, definitions, estimator, store
):
    def run_version(value, replicates):
        source = definitions.replace("VALUE", value)
        study = import_study(source, estimator, f"shift = {value}")
        options = {"out": tmp_path / "out", "store": store, "chunk_size": 16}
        return run(study, replicates=replicates, **options)

    run_version("0.0", 64)
    before = read_files(tmp_path / "out")
    with pytest.raises(js.SurveyError, match="'e' gives other results for replicates"):
        run_version("100.0", 80)
    assert read_files(tmp_path / "out") == before
    assert run_version("0.0", 80).summary().bias[0] < 1


class Shifted:
    __slots__ = ("_shift",)

    def __init__(self, shift):
        self._shift = shift

    def __call__(self, y):
        return y[0] + (y[0] > 1.5) * self._shift


def test_changed_state_is_refused_without_any_edit(tmp_path):
    (path := tmp_path / "factor.txt").write_text("1")
    estimators = {
        "private": external(Shifted(0.0)),
        "file": external(lambda y: (y.mean(), float(path.read_text()))),
    }
    options = {"out": tmp_path / "out", "store": False, "chunk_size": 16}
    run(ONE.with_estimators(**estimators), replicates=64, **options)
    changed = estimators | {"private": external(Shifted(1.0))}
    with pytest.raises(js.SurveyError, match="'private' gives other results"):
        run(ONE.with_estimators(**changed), replicates=80, **options)
    path.write_text("2")
    with pytest.raises(js.SurveyError, match="'file' gives other results"):
        run(ONE.with_estimators(**estimators), replicates=80, **options)


def test_an_unchanged_study_recomputes_only_a_few_replicates(import_study, tmp_path):
    source = """
calls = []
def estimate(y):
    '{}'
    calls.append(1)  # {}
    return y.mean() + np.random.default_rng().normal()
"""
    options = {"out": tmp_path / "out", "chunk_size": 16}
    run(import_study(source.format("Old", "old")), replicates=64, **options)
    study = import_study(source.format("New", "new"))
    calls = sys.modules["edited_study"].calls
    run(study, replicates=80, **options)
    run(study, replicates=96, **options)
    # Each run probes the targets once, and computes four stored replicates twice.
    assert len(calls) == 2 * (16 + 1 + 8)


def test_an_edit_that_changes_no_result_is_verified_and_resumed(
    import_study, tmp_path, capsys
):
    options = {"out": tmp_path / "out", "chunk_size": 16}
    run(import_study("def estimate(y): return y.max()"), replicates=64, **options)
    study = import_study("def estimate(y): return np.sort(y)[-1]")
    results = run(study, replicates=80, **options)
    assert "Computing the stored replicates again" in capsys.readouterr().err
    assert_same(results, run(study, replicates=80, chunk_size=16))


def test_a_constant_with_other_rounding_is_verified_and_resumed(tmp_path):
    run(replace(ONE, truth=0.1 + 0.2), replicates=8, out=tmp_path)
    assert run(replace(ONE, truth=0.3), replicates=16, out=tmp_path).manifest[
        "complete"
    ]


def test_a_distribution_in_a_scenario_has_a_stable_label(tmp_path):
    def build_study():
        return Study(
            scenarios=[{"noise": Normal(0.0, 2.0)}],
            generate=lambda key, scenario: scenario["noise"].sample(key),
            estimators={"draw": lambda y: y},
            truth=0.0,
        )

    first = build_study()
    run(first, replicates=8, out=tmp_path)
    summary = run(build_study(), replicates=16, out=tmp_path).summary()
    assert summary.noise[0] == "Normal(loc=0.0, scale=2.0)"


def test_a_renamed_input_file_resumes(tmp_path):
    def run_with(path, input_hash):
        study = replace(ONE.batched(), facts={"input_hash": input_hash})
        return run(study, replicates=8, out=tmp_path, config={"frame": {"path": path}})

    run_with("a.csv", "1")
    assert run_with("b.csv", "1").manifest["config"]["frame"]["path"] == "b.csv"
    with pytest.raises(js.SurveyError, match="another input file"):
        run_with("b.csv", "2")


def test_a_directory_without_the_newer_hashes_is_verified_and_extended(tmp_path):
    manifest = run(ONE, replicates=8, out=tmp_path).manifest
    del manifest["rounded_program_hash"]
    manifest["program_hash"] = "from an earlier release"
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(js.SurveyError, match="another computation"):
        run(replace(ONE, truth=1.0), replicates=16, out=tmp_path)
    assert_same(run(ONE, replicates=16, out=tmp_path), run(ONE, replicates=16))
