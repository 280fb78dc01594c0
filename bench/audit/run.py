"""Simulate every interval, and write how often each covers into docs/coverage.md."""

import argparse
import re
import time
import warnings
from collections.abc import Sequence
from pathlib import Path

import analyses
import areas
import clusters
import hard_surveys
import jax
import planning
import surveys
import two_phases
import volunteers
from harness import BuiltIn, Looped, Row

import jaxsurvey as js

SETTINGS = [
    setting
    for family in (
        surveys,
        hard_surveys,
        analyses,
        planning,
        volunteers,
        clusters,
        two_phases,
        areas,
    )
    for setting in family.SETTINGS
]
PAGE = Path(__file__).parents[2] / "docs" / "coverage.md"
LEAST, MOST = 0.93, 0.97
type Setting = Looped | BuiltIn


def _between(marker: str) -> re.Pattern[str]:
    return re.compile(f"(?<=<!-- {marker} -->\n).*?(?=<!-- /{marker} -->)", re.DOTALL)


def _line(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |\n"


def _table(header: Sequence[str], lines: Sequence[str]) -> str:
    return "".join(["\n", _line(*header), "|---" * len(header), "|\n", *lines, "\n"])


def _place(setting: Setting) -> str:
    return f"`{setting.name}`: {setting.sample}"


def _formatted(setting: Setting, row: Row) -> str:
    """Bold marks a coverage that is outside the range by two Monte Carlo errors."""
    holds = LEAST - 2 * row.error <= row.coverage <= MOST + 2 * row.error
    coverage = f"{row.coverage:.3f}" if holds else f"**{row.coverage:.3f}**"
    counts = f"{row.replicates:,}", row.failed
    return _line(row.interval, _place(setting), *counts, coverage, f"{row.error:.3f}")


def save(page: Path, setting: Setting, rows: Sequence[Row], whole: bool) -> None:
    """Replace these rows, or if `whole` all of the setting's, and keep the others."""
    text, kept = page.read_text("utf-8"), {_place(each): {} for each in SETTINGS}
    for line in _between("coverage").findall(text)[0].splitlines(keepends=True):
        cells = line.removeprefix("| ").split(" | ")
        if len(cells) > 1 and cells[1] in kept:
            kept[cells[1]][cells[0]] = line
    new = {row.interval: _formatted(setting, row) for row in rows}
    kept[_place(setting)] = new if whole else kept[_place(setting)] | new
    tables = {
        "coverage": _table(
            ["Interval", "Setting", "Replicates", "Failed", "Coverage", "MC error"],
            [line for lines in kept.values() for line in lines.values()],
        ),
        "settings": _table(
            ["Setting", "Data"],
            list(dict.fromkeys(_line(f"`{s.name}`", s.description) for s in SETTINGS)),
        ),
    }
    for marker, table in tables.items():
        text = _between(marker).sub(table.replace("\\", r"\\"), text)
    unfinished = page.with_suffix(".tmp")
    unfinished.write_text(text, "utf-8")
    unfinished.replace(page)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setting", nargs="?", default="", help="a regular expression")
    parser.add_argument("interval", nargs="?", default="", help="likewise")
    parser.add_argument("--replicates", type=int, help="in place of each setting's own")
    parser.add_argument("--page", type=Path, default=PAGE)
    given = parser.parse_args(arguments)
    matched = False
    for setting in SETTINGS:
        if not re.search(given.setting, f"{setting.name}: {setting.sample}"):
            continue
        start, replicates = time.process_time(), given.replicates or setting.replicates
        with warnings.catch_warnings(action="ignore", category=js.SurveyWarning):
            rows = setting.rows(re.compile(given.interval).search, replicates)
        if rows:
            matched = True
            save(given.page, setting, rows, whole=not given.interval)
            print(*(_formatted(setting, row) for row in rows), sep="", end="")
            print(f"{time.process_time() - start:.0f} CPU seconds", flush=True)
            jax.clear_caches()  # all of the programs would pass Linux's limit on maps
    if not matched:
        parser.error("no row matches")


if __name__ == "__main__":
    main()
