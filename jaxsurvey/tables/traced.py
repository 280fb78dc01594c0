"""Labelled vectors and frames that hold traced values, where pandas cannot."""

import operator
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import pandas as pd

from jaxsurvey.core.errors import check_choice
from jaxsurvey.core.tracing import is_traced


class _StaticIndex:
    """An index that JAX can hash and compare, as part of a pytree's structure."""

    def __init__(self, index: pd.Index) -> None:
        self.index = index

    def __hash__(self) -> int:
        return len(self.index)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _StaticIndex) and self.index.equals(other.index)


def _define_operator(function: Callable[[Any, Any], Any], reflected: bool) -> Any:
    def apply(self: TracedSeries, other: Any) -> TracedSeries:
        if isinstance(other, TracedSeries | pd.Series):
            indices = [other.index.get_loc(label) for label in self.index]
            other = other.to_numpy()[jnp.array(indices)]
        operands = (other, self.values) if reflected else (self.values, other)
        return TracedSeries(function(*operands), self.index, self.name)

    return apply


@jax.tree_util.register_pytree_node_class
class TracedSeries:
    """A traced vector with static labels, and the most used parts of a Series' API."""

    __array_priority__ = 1000

    def __init__(self, values: Any, index: pd.Index, name: Hashable = None) -> None:
        self.values, self.index, self.name = values, index, name

    def tree_flatten(self) -> tuple[tuple[Any], Any]:
        return (self.values,), (_StaticIndex(self.index), self.name)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> TracedSeries:
        return cls(children[0], static[0].index, static[1])

    def __jax_array__(self) -> Any:
        return self.values

    def __len__(self) -> int:
        return len(self.index)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values)

    def __getitem__(self, label: Hashable) -> Any:
        if label not in self.index:
            check_choice("estimate", label, self.index)
        positions: Any = pd.Series(range(len(self)), self.index).loc[label]
        if not isinstance(positions, pd.Series):
            return self.values[int(positions)]
        return TracedSeries(self.values[positions.to_numpy()], positions.index)

    @property
    def loc(self) -> TracedSeries:
        return self

    @property
    def iloc(self) -> Any:
        return self.values

    def to_numpy(self, dtype: Any = None) -> Any:
        return self.values

    def item(self) -> Any:
        return self.values.reshape(())

    def sum(self) -> Any:
        return self.values.sum()

    def rename(self, name: Hashable) -> TracedSeries:
        return TracedSeries(self.values, self.index, name)

    def __neg__(self) -> TracedSeries:
        return TracedSeries(-self.values, self.index, self.name)


for _name in ("add", "sub", "mul", "truediv", "pow"):
    for _prefix in ("", "r"):
        _method = _define_operator(getattr(operator, _name), bool(_prefix))
        setattr(TracedSeries, f"__{_prefix}{_name}__", _method)
for _name in ("lt", "le", "gt", "ge"):
    setattr(
        TracedSeries, f"__{_name}__", _define_operator(getattr(operator, _name), False)
    )


class TracedFrame:
    """Traced columns with one static index, read by key or as attributes."""

    def __init__(self, columns: Mapping[str, Any], index: pd.Index) -> None:
        self._columns, self.index, self.columns = columns, index, list(columns)

    def __getitem__(self, name: str) -> TracedSeries:
        check_choice("column", name, self.columns)
        return TracedSeries(jnp.asarray(self._columns[name]), self.index, name)

    def __getattr__(self, name: str) -> TracedSeries:
        if name not in vars(self).get("columns", ()):
            raise AttributeError(name)
        return self[name]

    def to_numpy(self) -> Any:
        return jnp.stack([self[name].values for name in self.columns], 1)


def build_series(values: Any, index: Any, name: Hashable = None) -> Any:
    """Label a vector: as a pandas Series, or under a trace as a `TracedSeries`."""
    if is_traced(values):
        return TracedSeries(
            values, pd.Index(index) if isinstance(index, list) else index, name
        )
    return pd.Series(values, index, name=name)


def build_frame(columns: Mapping[str, Any], index: pd.Index) -> Any:
    """Label vectors: as a pandas frame, or under a trace as a `TracedFrame`."""
    if is_traced(*columns.values()):
        return TracedFrame(columns, index)
    return pd.DataFrame(columns, index=index)
