import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

import jax
import numpy as np
import pytest
from distributed import Client, LocalCluster
from example_studies import ONE, TWO, assert_same

import jaxsurvey as js
from jaxsurvey.core import loops
from jaxsurvey.simulation import external, run, summary
from jaxsurvey.simulation.execution import cluster, runner
from jaxsurvey.simulation.storage import manifest
from jaxsurvey.simulation.storage.partition_store import PartitionStore

GPUS = [device for device in jax.devices() if device.platform == "gpu"]
SMALL = {
    "calibration_coverage": {"n": 25},
    "nonprobability": {"fractions": 0.01, "overlaps": "high", "variants": "clusters"},
    "two_phase": {"size": 500, "effects": 0.5, "sampling": "tails", "faults": []},
}


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **options) as workers, Client(workers) as client:
        yield client


def test_workers_need_none_of_our_files(client, tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("def top(y):\n    return y.max()\n")
    monkeypatch.syspath_prepend(tmp_path)
    study = TWO.with_estimators(top=external(import_module("only_here").top))
    (tmp_path / "only_here.py").unlink()
    results = run(study, replicates=200, scheduler=client.scheduler.address)
    assert_same(results, run(study, replicates=200))


def test_an_estimator_that_raises_on_a_worker_is_named(client):
    study = ONE.with_estimators(bad=external(lambda y: y[99]))
    with pytest.raises(js.SurveyError, match=r"'bad' failed at replicate .*IndexError"):
        run(study, scheduler=client)


def test_other_versions_on_a_worker_are_named(client, monkeypatch):
    versions = manifest.get_versions() | {"jax": "0.1"}
    monkeypatch.setattr(manifest, "get_versions", lambda: versions)
    with pytest.raises(js.SurveyError, match=r"Worker tcp.* jax \S+ against 0\.1"):
        run(ONE, scheduler=client)


def test_a_lost_worker_loses_nothing(client, tmp_path, monkeypatch):
    record, recorded, worker_pid = (
        PartitionStore.record,
        [],
        min(client.run(os.getpid).values()),
    )

    def kill_one(store, replicates, summary, files):
        record(store, replicates, summary, files)
        assert not files  # the workers have written them
        recorded.append(replicates)
        if len(recorded) == 10:
            os.kill(worker_pid, 9)

    expected = run(TWO, replicates=20_000)
    monkeypatch.setattr(PartitionStore, "record", kill_one)
    results = run(TWO, replicates=20_000, chunk_size=8, out=tmp_path, scheduler=client)
    assert len(recorded) == len(set(recorded)) > 30
    assert_same(results, expected)
    assert len(list(tmp_path.glob("replicates/*"))) > len(recorded)
    assert not list(tmp_path.glob(".jaxsurvey-staging-*"))


def test_the_client_writes_for_workers_that_cannot(client, tmp_path, monkeypatch):
    submit = cluster.ClusterExecutor.submit

    def submit_elsewhere(executor, task, callback):
        submit(executor, task._replace(staging=tmp_path / "absent"), callback)

    monkeypatch.setattr(cluster.ClusterExecutor, "submit", submit_elsewhere)
    results = run(TWO, replicates=200, out=tmp_path, scheduler=client)
    assert_same(results, run(TWO, replicates=200))


PYTREE_MODULE = """
import dataclasses, equinox as eqx, jax
import jaxsurvey as js

@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sample:
    y: jax.Array
    size: int = dataclasses.field(default=3, metadata={"static": True})

@jax.tree_util.register_pytree_node_class
class Box:
    def __init__(self, value): self.value = value
    def tree_flatten(self): return [self.value], None
    @classmethod
    def tree_unflatten(cls, _, children): return cls(*children)

class Model(eqx.Module):
    scale: jax.Array
    size: int = eqx.field(static=True, default=3)
    def __call__(self, sample): return self.scale * sample.y[: self.size].mean()

class Doubled(Model):
    def __init__(self, scale): self.scale = 2 * scale

def generate(key, scenario):
    return Box(Sample(jax.random.normal(key, (5,))))

study = js.simulation.Study(
    generate=generate,
    estimators={
        "traced": lambda box: jax.jit(lambda m, b: m(b.value))(Doubled(1.0), box),
        "host": js.simulation.external(lambda box: box.value.y[box.value.size]),
    },
    truth=0.0,
)
"""


def test_pytree_classes_reach_the_workers(client, tmp_path, monkeypatch):
    (tmp_path / "own_pytrees.py").write_text(PYTREE_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    study = import_module("own_pytrees").study
    assert_same(run(study, replicates=20, scheduler=client), run(study, replicates=20))


@pytest.mark.slow
def test_a_lost_scheduler_gives_one_message(tmp_path):
    (tmp_path / "study.toml").write_text(
        'study = "example_studies:ONE"\nreplicates = 10_000_000'
    )
    paths = [str(Path(__file__).parent), *sys.path]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    with ExitStack() as stack:

        def start_process(*arguments, stderr=subprocess.DEVNULL):
            command = [sys.executable, "-m", *arguments]
            options = {"cwd": tmp_path, "env": environment, "text": True}
            process = subprocess.Popen(command, stderr=stderr, **options)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        def wait_until(condition, process):
            while not condition():
                assert process.poll() is None
                time.sleep(0.05)

        file = tmp_path / "scheduler.json"
        common = "--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"
        scheduler = start_process(
            "dask", "scheduler", "--port=0", f"--scheduler-file={file}", *common
        )
        wait_until(
            lambda: file.exists() and file.read_text().rstrip().endswith("}"), scheduler
        )
        address = json.loads(file.read_text())["address"]
        start_process("dask", "worker", address, "--nthreads=1", "--no-nanny", *common)
        arguments = "run", "study.toml", "--scheduler", address, "--chunk-size", "8"
        command = start_process("jaxsurvey", *arguments, stderr=subprocess.PIPE)
        wait_until(lambda: any(tmp_path.glob("results/study/replicates/*")), command)
        scheduler.kill()
        errors = command.communicate(timeout=120)[1].splitlines()
    assert command.returncode == 1
    (message,) = (line for line in errors if not line.startswith("Waiting for"))
    assert message.startswith("Error: The Dask scheduler was lost")


def test_an_unreachable_scheduler_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_TIMEOUT_SECONDS", 0.3)
    with socket.socket() as listener:  # bound, and not listening
        listener.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(js.SurveyError, match=f"{address} cannot be reached"):
            run(ONE, scheduler=address, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_missing_extra_gives_its_command(monkeypatch):
    monkeypatch.delitem(sys.modules, cluster.__name__)
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(js.SurveyError, match=r'pip install "\.\[dask\]"'):
        run(ONE, scheduler="anywhere")


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("tpu9", "Unknown device 'tpu9'"),
        ("cpu:7", "no device cpu:7. JAX finds 1"),
        ("gpu:99", "no device gpu:99" if GPUS else r"no device 'gpu:99'.*\[cuda\]"),
    ],
)
def test_an_absent_device_is_named(device, message):
    with pytest.raises(js.SurveyError, match=message):
        run(ONE, device=device)


def test_several_devices_share_the_work():
    code = """
from example_studies import TWO, assert_same
from jaxsurvey.simulation import run
from jaxsurvey.simulation.execution import compilation as programs
used, launch = set(), programs.ProgramCache.launch_chunk
def record_device(*args):
    outputs = launch(*args)
    used.update(device.id for device in outputs[0]["estimate"].devices())
    return outputs
programs.ProgramCache.launch_chunk = record_device
results = run(TWO, replicates=300, chunk_size=8, device="cpu:1,2")
assert used == {1, 2}, used
assert_same(results, run(TWO, replicates=300, chunk_size=8, device="cpu:0"))
"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "3"}
    command = [sys.executable, "-c", code]
    subprocess.run(command, env=environment, cwd=Path(__file__).parent, check=True)


@pytest.mark.parametrize("store", [True, False])
def test_summaries_on_the_device_are_the_hosts(monkeypatch, store):
    monkeypatch.setattr(summary, "_MEDIAN_MAX_REPLICATES", 41)
    study = TWO.with_estimators(sign=lambda y: {"estimate": y[0], "ok": y[1] > y[2]})
    expected = run(study, replicates=100, device="cpu")
    monkeypatch.setattr(runner, "_accumulates_on_device", lambda device: True)
    assert_same(run(study, replicates=100, chunk_size=16, store=store), expected)


@pytest.mark.parametrize("name", js.studies.built_in_names())
def test_built_in_studies_lower_for_cuda(name, monkeypatch, x64):
    group = js.studies.load(name, **SMALL.get(name, {})).study.groups[-1]
    jax.clear_caches()
    monkeypatch.setattr(loops, "_get_known_platform", lambda: "gpu")
    keys = jax.random.split(jax.random.key(0), 4)
    program = jax.jit(lambda *arguments: group.simulate(*arguments)[:5]).trace(
        keys, group.inputs
    )
    text = program.lower(lowering_platforms=("cuda",)).as_text()
    jax.clear_caches()
    assert "stablehlo.while" in text
    assert not any(marker in text for marker in ("callback", "lapack", "xla_cpu"))


@pytest.mark.skipif(not GPUS, reason="needs a GPU")
@pytest.mark.parametrize("name", js.studies.built_in_names())
def test_a_gpu_gives_the_cpus_replicates(name):
    job = js.studies.load(name, replicates=6, **SMALL.get(name, {}))
    gpu, cpu = (job.run(device=device).replicates() for device in ("gpu", "cpu"))
    # Markov chains diverge after the first difference in rounding.
    exact = ~cpu.estimator.isin(
        ["bayes", "bootstrap", "negative_binomial", "lognormal"]
    )
    for column in ("estimate", "se", "truth"):
        np.testing.assert_allclose(gpu[column][exact], cpu[column][exact], 1e-6, 1e-8)
    assert not ((gpu.estimate - cpu.estimate).abs() > cpu.se)[~exact].any()
