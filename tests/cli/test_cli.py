import hashlib
import json
import subprocess
import sys

import pandas as pd
import pytest

import jaxsurvey as js

CONFIG = """study = "allocation"
replicates = 50
pilot = 30
n = 90
[frame]
path = "firms.csv"
size = "staff"
outcomes = ["sales"]
strata = "region"
"""
ALLOCATE = [
    "allocate",
    "firms.csv",
    "pilot.csv",
    "--size",
    "staff",
    "--outcome",
    "sales",
    "--strata",
    "region",
]


@pytest.fixture(autouse=True)
def files(tmp_path, firms, pilot):
    firms.to_csv(tmp_path / "firms.csv", index=False)
    pilot.to_csv(tmp_path / "pilot.csv", index=False)
    (tmp_path / "study.toml").write_text(CONFIG)


def test_a_frame_study_from_start_to_finish(
    command, tmp_path, firms, cache_home, monkeypatch
):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    first = command("run", "study.toml")
    assert (first.returncode, first.stderr) == (0, "")
    assert "bayes_ratio" in first.stdout
    assert "report.html" in first.stdout
    assert any((cache_home / "jaxsurvey").iterdir())
    out = tmp_path / "results" / "study"
    manifest = json.loads((out / "manifest.json").read_text())
    assert (
        manifest["input_hash"]
        == hashlib.sha256((tmp_path / "firms.csv").read_bytes()).hexdigest()
    )
    assert command("run", "study.toml").stdout == first.stdout

    page = (out / "report.html").read_bytes()
    (out / "report.html").unlink()
    assert command("report", "results/study").stdout == first.stdout
    assert (out / "report.html").read_bytes() == page
    assert "Zürich" in page.decode()

    messy = firms.rename(columns=lambda name: f" {name.upper()} ").to_csv(
        index=False, sep=";", decimal=","
    )
    (tmp_path / "firms.csv").write_bytes(
        f"Firms, 2020\n\n{messy}\n;;;\n".encode("cp1252")
    )
    refused = command("run", "study.toml")
    assert refused.returncode == 1
    assert "another input file" in refused.stderr
    assert "Traceback" not in refused.stderr
    assert command("run", "study.toml", "--out", "messy").returncode == 0
    assert (tmp_path / "messy" / "summary.csv").read_bytes() == (
        out / "summary.csv"
    ).read_bytes()


def test_help_and_list_do_not_import_jax():
    code = "import sys, jaxsurvey.cli as c; c.app(['list'], standalone_mode=False)"
    code += "; print('jax' in sys.modules)"
    lines = subprocess.check_output(
        [sys.executable, "-c", code], text=True
    ).splitlines()
    assert lines[0].startswith("bayesian_allocation: ")
    assert lines[-1] == "False"


def test_init_copies_a_config_once(cli, tmp_path):
    assert cli("init", "bayesian_allocation")[0] == 0
    assert "pilot = 75" in (tmp_path / "bayesian_allocation.toml").read_text()
    assert "exists already" in cli("init", "bayesian_allocation")[2]
    assert "Did you mean 'bayesian_allocation'" in cli("run", "bayesian_alocation")[2]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("pilot =", "pilots =", "Unknown key 'pilots'. Did you mean 'pilot'?"),
        (
            "strata =",
            "stratum =",
            "Unknown key 'frame.stratum'. Did you mean 'strata'?",
        ),
        ('size = "staff"', "", "The key 'frame.size' is missing"),
        ('"staff"', '"workers"', "no column 'workers'"),
        ("firms.csv", "firm.csv", "no file firm.csv"),
        ("pilot = 30", "pilot = 11", "pilot = 11 is too small for 3 strata"),
        ("n = 90", "n = 601", "n = 601 is above the 600 units"),
        ("n = 90", "n = true", "n = True is not valid"),
        ("n = 90", "n = ", "not valid TOML"),
        ("replicates = 50", "replicates = 0", "replicates = 0 is not valid"),
        ("replicates = 50", "replicates = 1e12", "at most 2,000,000,000"),
        ('"region"', '"region"\nb = "high"', "frame.b = 'high' is not valid"),
        ('"region"', '"id"', "too small for 600 strata"),
        ('"allocation"', '"alocation"', "Did you mean 'allocation'?"),
        (CONFIG, 'study = "nowhere:study"', "No module named 'nowhere'"),
    ],
)
def test_a_bad_config_gets_one_message(cli, tmp_path, old, new, message):
    (tmp_path / "study.toml").write_text(CONFIG.replace(old, new))
    code, _, errors = cli("run", "study.toml")
    assert code == 1
    assert message in errors
    assert errors.count("\n") == 1
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize(
    ("column", "value", "fault"),
    [
        ("staff", -2, "is -2"),
        ("sales", None, "has no value"),
        ("region", None, "has no value"),
    ],
)
def test_a_bad_cell_is_located(cli, tmp_path, firms, column, value, fault):
    firms.loc[16, column] = value
    (tmp_path / "firms.csv").write_text("Title\n" + firms.to_csv(index=False), "utf-8")
    assert (
        f"'{column}' of firms.csv {fault} in row 17 (line 19)"
        in cli("run", "study.toml")[2]
    )


def test_allocate_writes_the_plan_and_the_sample(cli, tmp_path, firms, pilot):
    costs = {"East": 1, "NA": 3, "Zürich": 2}
    options = [
        word for name, cost in costs.items() for word in ("--costs", f"{name}={cost}")
    ]
    assert cli(*ALLOCATE, *options, "--budget", 200, "--sample", "s.csv")[0] == 0
    plan = js.allocation.allocate(
        firms,
        pilot,
        size="staff",
        outcome="sales",
        strata="region",
        budget=200,
        costs=costs,
    )
    written = js.read(tmp_path / "allocation.csv")
    assert dict(zip(written.stratum, written.n, strict=True)) == plan.sizes.to_dict()
    pd.testing.assert_frame_equal(
        js.read(tmp_path / "s.csv"), plan.draw().reset_index(drop=True)
    )


def test_allocate_destroys_nothing_unasked(cli, tmp_path):
    assert cli(*ALLOCATE, "--n", 90)[0] == cli(*ALLOCATE, "--n", 90)[0] == 0
    assert "holds something else" in cli(*ALLOCATE, "--n", 91, "--sample", "s.csv")[2]
    assert not (tmp_path / "s.csv").exists()
    assert (
        "must differ"
        in cli(*ALLOCATE, "--n", 91, "--sample", "firms.csv", "--overwrite")[2]
    )
    assert cli(*ALLOCATE, "--n", 91, "--overwrite")[0] == 0
    assert js.read(tmp_path / "allocation.csv").n.sum() == 91


def test_labels_from_the_frame_stay_text(cli, tmp_path, firms):
    firms.replace("East", "=1+1<b>").to_csv(tmp_path / "firms.csv", index=False)
    rule = "--size staff --strata region --n 60 --method rule_root --sample s.csv"
    assert (
        cli("allocate", "firms.csv", *rule.split())[0]
        == cli("run", "study.toml")[0]
        == 0
    )
    assert "'=1+1<b>" in set(js.read(tmp_path / "allocation.csv").stratum)
    assert "'=1+1<b>" in set(js.read(tmp_path / "s.csv").region)
    page = (tmp_path / "results/study/report.html").read_text("utf-8")
    assert "=1+1&lt;b&gt;" in page
    assert "<b>" not in page
