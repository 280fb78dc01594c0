"""Write files atomically, and escape text that a spreadsheet would evaluate."""

import os
import re
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

# Spreadsheets evaluate a cell that starts like this, unless it is a plain number.
_FORMULA = re.compile(r"(?![+-]\d+[.,]?\d*$)\s*[=+\-@]")


@contextmanager
def replace_atomically(path: Path) -> Generator[Path]:
    """Yield a temporary path, and rename it to `path` if no exception occurs."""
    temporary_path = path.with_name(f".{path.name}.unfinished")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_durably(content: bytes, path: Path) -> None:
    """Write `content` atomically, and flush it to the disk before the rename."""
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def encode_csv(table: pd.DataFrame) -> bytes:
    """Encode as UTF-8 CSV, with an apostrophe before text that resembles a formula."""
    escaped = table.copy()
    for name in escaped.select_dtypes(exclude=["number", "bool"]):
        escaped[name] = escaped[name].map(_escape_formula)
    return escaped.rename(columns=_escape_formula).to_csv(index=False).encode()


def write_csv(table: pd.DataFrame, path: Path) -> None:
    write_durably(encode_csv(table), path)
