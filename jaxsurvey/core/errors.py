"""The errors that jaxsurvey raises, and the wording that they share."""

import sys
import warnings
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from math import inf
from numbers import Real
from typing import Any


class SurveyError(ValueError):
    """The base of every error that jaxsurvey raises."""


class DataError(SurveyError):
    """A file or table cannot be used as it is."""


class ConvergenceError(SurveyError):
    """A fit or a solver did not reach an answer."""


class SurveyWarning(UserWarning):
    """A result stands, but has a property that its user should know."""


def warn(message: str) -> None:
    """Warn at the line of the user's own code."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals["__name__"].startswith("jaxsurvey."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, SurveyWarning, stacklevel=level)


def build_missing_extra_error(extra: str, purpose: str) -> SurveyError:
    return SurveyError(
        f"{purpose} needs the extra {extra!r}. In jaxsurvey's folder, run: "
        f'pip install ".[{extra}]"'
    )


def positive(option: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < value < inf:
        raise SurveyError(f"{option} must be a positive number, not {value!r}.")
    return float(value)


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise SurveyError(f"level must lie between 0 and 1, not {level}.")


def check_seed(seed: Any) -> int:
    return check_count("seed", seed, minimum=0, maximum=2**63 - 1)


def format_values(values: Iterable[object], maximum: int = 8) -> str:
    """Quote the first few values.

    >>> format_values("abc", maximum=2)
    "'a', 'b' and 1 more"
    """
    quoted = [repr(str(value)) for value in values]
    rest = f" and {len(quoted) - maximum} more" if len(quoted) > maximum else ""
    return ", ".join(quoted[:maximum]) + rest


def format_suggestion(name: object, known: Collection[object]) -> str:
    """A sentence that points from an unknown name to the known ones."""
    close = get_close_matches(str(name), [str(each) for each in known], n=1)
    return (
        f"Did you mean {close[0]!r}?"
        if close
        else f"Choose from {format_values(known)}."
    )


def check_choice(option: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise SurveyError(
            f"Unknown {option} {value!r}. {format_suggestion(value, choices)}"
        )


def check_count(option: str, value: Any, minimum: int = 1, maximum: int = 2**53) -> int:
    """Return `value` as an int, if it is a whole number within the limits."""
    number = isinstance(value, Real) and not isinstance(value, bool)
    if not (number and value >= minimum and value % 1 == 0):
        raise SurveyError(
            f"{option} must be a whole number of at least {minimum}, not {value!r}."
        )
    if value > maximum:
        raise SurveyError(f"{option} can be at most {maximum:,}, not {int(value):,}.")
    return int(value)
