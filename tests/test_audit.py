"""The coverage audit counts rightly, and its page has every setting."""

import importlib
from pathlib import Path

import pandas as pd
import pytest

import jaxsurvey as js

ROOT = Path(__file__).parents[1]


@pytest.fixture
def run(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench" / "audit")
    return importlib.import_module("run")


def fail():
    raise js.ConvergenceError


def uniform(random):
    """A uniform truth."""
    truth = random.random()
    for upper in (0.95, 0.5):
        limits = pd.DataFrame({"lower": [0], "upper": [upper]})
        yield f"to {upper}", limits.copy, truth
    yield "fails", limits.copy if truth < 0.5 else fail, truth


def test_rows_are_counted_marked_and_replaced(run, monkeypatch, tmp_path):
    page = tmp_path / "coverage.md"
    page.write_text(run.PAGE.read_text("utf-8"), "utf-8")
    monkeypatch.setattr(run, "SETTINGS", [run.Looped("uniform", "1", uniform, 400)])
    run.main(["--page", str(page)])
    run.main(["uniform", "0.95", "--replicates", "500", "--page", str(page)])
    right, wrong, failing = (
        line.split(" | ")[2:5]
        for line in page.read_text("utf-8").splitlines()
        if "`uniform`: 1" in line
    )
    assert right[:2] == ["500", "0"]
    assert float(right[2]) == pytest.approx(0.95, abs=0.03)
    share = float(wrong[2].removeprefix("**").removesuffix("**"))
    assert wrong[2].startswith("**")
    assert share == pytest.approx(1 - int(failing[1]) / 400, abs=0.001)
    assert failing[2] == "**1.000**"


def test_the_page_has_every_setting(run):
    page = run.PAGE.read_text("utf-8")
    assert [s.name for s in run.SETTINGS if f"`{s.name}`: {s.sample}" not in page] == []
