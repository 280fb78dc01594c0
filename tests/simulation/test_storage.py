import copy
import json
import pickle
from pathlib import Path

import pyarrow as pa
import pytest
from example_studies import ONE, TWO, assert_same, generate_normal

import jaxsurvey as js
from jaxsurvey.simulation import Study, external, load, run
from jaxsurvey.simulation.storage import output_directory
from jaxsurvey.simulation.storage.partitions import Partition, decode_partition


@pytest.fixture(scope="module")
def results():
    return run(ONE, replicates=8)


def test_every_flipped_bit_of_a_partition_is_detected(results):
    ((partition, content),) = results.contents.items()
    for index in range(len(content)):
        damaged = bytearray(content.to_pybytes())
        damaged[index] ^= 1 << index % 8
        with pytest.raises(js.SurveyError, match="damaged"):
            decode_partition(pa.py_buffer(damaged), partition)


def test_a_partition_under_another_name_is_detected(results):
    (content,) = results.contents.values()
    with pytest.raises(js.SurveyError, match="not those that its name gives"):
        decode_partition(content, Partition(0, 8, 16))


def test_a_damaged_summary_or_manifest_is_reported(tmp_path):
    manifest = run(ONE, replicates=8, out=tmp_path).manifest
    content = bytearray((tmp_path / "summary.parquet").read_bytes())
    content[len(content) // 10] ^= 1
    (tmp_path / "summary.parquet").write_bytes(content)
    with pytest.raises(js.SurveyError, match=r"summary\.parquet is missing or damaged"):
        load(tmp_path)
    released = json.loads(
        (Path(__file__).parents[1] / "format_1/manifest.json").read_text()
    )
    for key in released.keys() - {"format_version", "seconds"}:
        incomplete = {name: value for name, value in manifest.items() if name != key}
        (tmp_path / "manifest.json").write_text(json.dumps(incomplete))
        for use in (load, lambda out: run(ONE, out=out)):
            with pytest.raises(js.SurveyError, match=f"it has no valid '{key}'"):
                use(tmp_path)


def test_a_worker_of_a_killed_run_cannot_write_into_the_next(tmp_path, results):
    ((partition, content),) = results.contents.items()
    staging = output_directory.begin_run(tmp_path, results.manifest, is_resumed=False)
    output_directory.write_partition(staging, partition, content)
    assert output_directory.list_partitions(tmp_path) == [partition]
    with output_directory.lock_directory(tmp_path):
        output_directory.begin_run(tmp_path, results.manifest, is_resumed=False)
        with pytest.raises(FileNotFoundError):
            output_directory.write_partition(staging, partition, content)
    assert not output_directory.list_partitions(tmp_path)


def estimate_mean(y):
    return y.mean()


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_results_and_studies_survive_pickling(clone, results, tmp_path):
    assert_same(clone(results), results)
    saved = run(TWO, replicates=8, out=tmp_path)
    assert_same(clone(saved), saved)
    study = Study(
        scenarios=ONE.scenarios,
        generate=generate_normal,
        estimators={"traced": estimate_mean, "host": external(estimate_mean)},
        truth="mu",
    )
    expected = run(study, replicates=8)
    assert_same(run(clone(study), replicates=8), expected)
