"""Run the manual: Python blocks, files with a title, and `jaxsurvey` commands."""

import copy
import pickle
import re
import shlex
import sys
from pathlib import Path

import joblib
import pytest

import jaxsurvey as js
from jaxsurvey.tables.estimate import Tabular

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r'^```(\w+)(?: title="(.+)")?\n((?s:.*?))^```', re.MULTILINE)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    if "```python" in page.read_text("utf-8")
]


def assert_results_survive_copying(values):
    """Each design and result prints the same when copied, or sent to a new process."""
    kinds = Tabular, js.Design
    results = list(
        {id(each): each for each in values if isinstance(each, kinds)}.values()
    )
    expected = list(map(repr, results))
    assert list(map(repr, pickle.loads(pickle.dumps(results)))) == expected
    assert list(map(repr, copy.deepcopy(results))) == expected
    # Its workers are spawned, and are reused from page to page.
    assert joblib.Parallel(2)(map(joblib.delayed(repr), results)) == expected


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, cli, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    printed = []

    def print_and_record(*values, **options):
        printed.extend(values)
        print(*values, **options)

    names = {"print": print_and_record}
    for language, title, code in BLOCK.findall(page.read_text("utf-8")):
        if title:
            Path(title).write_text(code, "utf-8")
        elif language == "python":
            exec(compile(code, page.name, "exec"), names)
        elif language == "sh":
            for line in re.findall(
                r"^jaxsurvey (.*)", code.replace("\\\n", ""), re.MULTILINE
            ):
                status, _, errors = cli(*shlex.split(line, comments=True))
                assert status == 0, errors
    assert_results_survive_copying([*printed, *names.values()])
