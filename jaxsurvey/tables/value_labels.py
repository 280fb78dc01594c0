"""The value labels and variable labels of Stata, SPSS and SAS, in `frame.attrs`."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import pandas as pd

from jaxsurvey.tables.column import (
    convert_column,
    convert_to_categorical,
    format_level,
)

VALUE_LABELS, VARIABLE_LABELS = "value_labels", "variable_labels"


class _SharedDict(dict[Any, Any]):
    """Pandas deep-copies `attrs` in every operation, which is slow for a codebook."""

    def __deepcopy__(self, memo: Any) -> _SharedDict:
        return self


def attach_labels(
    frame: pd.DataFrame,
    value_labels: Mapping[str, Mapping[Any, str]],
    variable_labels: Mapping[str, str],
) -> pd.DataFrame:
    """Store {column: {code: text}} and {column: text} in `frame.attrs`."""
    for key, labels in (
        (VALUE_LABELS, value_labels),
        (VARIABLE_LABELS, variable_labels),
    ):
        if labels:
            frame.attrs[key] = _SharedDict(labels)
    return frame


def get_level_labels(levels: pd.Index, labels: Mapping[Any, str]) -> dict[Any, str]:
    """Map each labelled level to its text; a text that two codes share gets the code.

    Codes are matched by name, since Parquet stores the keys of `attrs` as text.
    """
    by_name = {format_level(code): text for code, text in labels.items()}
    by_name = {
        name.removesuffix(".0"): text for name, text in by_name.items()
    } | by_name
    texts = {
        k: by_name[format_level(k)]
        for k in levels.tolist()
        if format_level(k) in by_name
    }
    counts = Counter(texts.values())
    counts.update(
        format_level(level) for level in levels.tolist() if level not in texts
    )
    return {
        level: text if counts[text] == 1 else f"{text} ({format_level(level)})"
        for level, text in texts.items()
    }


def apply_value_labels(frame: pd.DataFrame, names: list[str] | None) -> None:
    """Replace codes by labels, as categoricals in the order of the codes.

    Without `names`, only the columns whose every value has a label are converted, so
    that an age with the one label 99 = "refused" stays numeric.
    """
    labels = frame.attrs.get(VALUE_LABELS, {})
    for name in list(labels) if names is None else names:
        column = convert_to_categorical(convert_column(frame[name], name))
        assert column.levels is not None
        texts = get_level_labels(column.levels, labels.get(name, {}))
        if names is not None or len(texts) == len(column.levels):
            categories = [texts.get(k, format_level(k)) for k in column.levels.tolist()]
            frame[name] = pd.Categorical.from_codes(column.values, categories)
