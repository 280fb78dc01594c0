"""Read whatever an estimator or a truth returns, as blocks of vectors."""

from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from statistics import NormalDist
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.core import Tracer

from jaxsurvey.core.errors import SurveyError
from jaxsurvey.core.status import Status
from jaxsurvey.tables.frames import format_key

FIELDS = ("estimate", "se", "lower", "upper")
_RECORD_KEYS = {*FIELDS, "ok", "status"}

type Label = str | int


class Block(NamedTuple):
    """The vectors of one result, which `path` locates in nested mappings.

    `values` has the rows of `FIELDS`; that of a truth has one. `labels` is None if
    the result does not name its elements.
    """

    path: tuple[Label, ...]
    labels: Sequence[Label] | None
    values: Any
    status: Any = None

    @property
    def size(self) -> int:
        return self.values.shape[-1]


def compute_normal_interval(estimate: Any, se: Any, level: float) -> tuple[Any, Any]:
    margin = NormalDist().inv_cdf((1 + level) / 2) * se
    return estimate - margin, estimate + margin


def get_array_module(*values: Any) -> Any:
    """Return `jax.numpy` for traced values, and else NumPy, which never compiles."""
    leaves = jax.tree.leaves(values)
    return jnp if any(isinstance(each, Tracer) for each in leaves) else np


def _convert_label(key: Any) -> Label:
    if isinstance(key, Integral) and not isinstance(key, bool):
        return int(key)
    return format_key(key)


def _read_labels(*candidates: Any) -> list[Label] | None:
    for candidate in candidates:
        index = getattr(candidate, "index", None)
        if isinstance(index, pd.Index | list | tuple):
            return [_convert_label(key) for key in index]
    return None


def _convert_vector(source: str, value: Any) -> Any:
    if _read_labels(value) is not None and not isinstance(value, pd.Series):
        value = getattr(value, "values", value)  # a labelled vector under a trace
    try:
        if value is None:
            raise TypeError
        return get_array_module(value).asarray(value, dtype=float).ravel()
    except TypeError, ValueError:
        raise SurveyError(
            f"{source} gave {type(value).__name__}, not a number."
        ) from None


def _is_frame(value: Any) -> bool:
    return not hasattr(value, "confint") and hasattr(value, "columns")


def _read_fields(source: str, result: Any, level: float) -> dict[str, Any]:
    """Return the entries of `_RECORD_KEYS` that one result provides."""
    if isinstance(result, Mapping):
        return dict(result)
    if _is_frame(result):
        if "estimate" not in result.columns:
            raise SurveyError(
                f"{source} gave a table without the column 'estimate'. Return one "
                "of its columns, or name them estimate, se, lower and upper."
            )
        return {name: result[name] for name in _RECORD_KEYS if name in result.columns}
    if isinstance(result, pd.Series):
        return {"estimate": result}
    if hasattr(result, "estimate"):
        fields = {name: getattr(result, name, None) for name in _RECORD_KEYS}
        if hasattr(result, "confint"):
            limits = result.confint(level)
            if isinstance(limits, tuple):
                limits = dict(zip(FIELDS[2:], limits, strict=True))
            fields |= {name: limits[name] for name in FIELDS[2:]}
        return fields
    values = result if isinstance(result, tuple | list) else [result]
    if len(values) not in (1, 2, 4):
        raise SurveyError(
            f"{source} gave {len(values)} values. Return an estimate, (estimate, se) "
            "or (estimate, se, lower, upper)."
        )
    return dict(zip(FIELDS, values, strict=False))


def _read_status(fields: Mapping[str, Any], size: int, xp: Any) -> Any:
    """Combine a result's `status` codes and `ok` flags, for each element."""

    def broadcast(values: Any) -> Any:
        values = xp.ravel(xp.asarray(getattr(values, "values", values)))
        return values if values.size == size else xp.full(size, values.max())

    status = xp.zeros(size, np.int8)
    if (ok := fields.get("ok")) is not None:
        is_flagged = broadcast(~xp.asarray(getattr(ok, "values", ok), dtype=bool))
        status = xp.where(is_flagged, int(Status.NOT_OK), status)
    codes = fields.get("status")
    # A table can have a text column of this name, and another library its own codes.
    if (
        isinstance(codes, Status)
        or getattr(codes, "dtype", np.dtype(object)).kind in "iu"
    ):
        codes = broadcast(codes)
        is_known = (codes > 0) & (codes < len(Status))
        status = xp.where(is_known, codes, status)
    return status


def _read_block(
    source: str, path: tuple[Label, ...], result: Any, level: float
) -> Block:
    fields = _read_fields(source, result, level)
    vectors = {
        name: _convert_vector(source, fields.get(name))
        for name in FIELDS
        if name == "estimate" or fields.get(name) is not None
    }
    size = vectors["estimate"].size
    for name, vector in vectors.items():
        if vector.size != size:
            raise SurveyError(
                f"{source} gave {size} estimates, but {vector.size} values of {name}."
            )
    xp = get_array_module(vectors, fields.get("ok"), fields.get("status"))
    with np.errstate(invalid="ignore"):
        if vectors.keys() == {"estimate", "se"}:
            limits = compute_normal_interval(vectors["estimate"], vectors["se"], level)
            vectors["lower"], vectors["upper"] = limits
    is_valid = xp.isfinite(vectors["estimate"])
    for name, vector in vectors.items():
        is_valid &= (
            xp.isfinite(vector) & (vector >= 0) if name == "se" else ~xp.isnan(vector)
        )
    status = _read_status(fields, size, xp)
    status = xp.where((status == 0) & ~is_valid, int(Status.NOT_FINITE), status)
    values = xp.stack([vectors.get(name, np.full(size, np.nan)) for name in FIELDS])
    labels = _read_labels(fields["estimate"], result)
    return Block(
        path, labels, xp.where(status == 0, values, np.nan), status.astype(np.int8)
    )


def read_result(
    source: str, result: Any, level: float, path: tuple[Label, ...] = ()
) -> Iterator[Block]:
    """Yield a block for `result`, or for each result in a mapping of them."""
    if not isinstance(result, Mapping) or (
        "estimate" in result and result.keys() <= _RECORD_KEYS
    ):
        yield _read_block(source, path, result, level)
        return
    for key, value in result.items():
        yield from read_result(source, value, level, (*path, _convert_label(key)))


def read_truth(truth: Any, path: tuple[Label, ...] = ()) -> Iterator[Block]:
    """Yield the blocks of a truth. A key whose value is None gets an empty block."""
    if isinstance(truth, Mapping):
        for key, value in truth.items():
            inner_path = (*path, _convert_label(key))
            if value is None:
                yield Block(inner_path, None, np.empty(0))
            else:
                yield from read_truth(value, inner_path)
        return
    values = truth
    if hasattr(truth, "confint") or _is_frame(truth):  # such as the result of a census
        values = _read_fields("truth", truth, 0.95)["estimate"]
    yield Block(path, _read_labels(values, truth), _convert_vector("truth", values))
