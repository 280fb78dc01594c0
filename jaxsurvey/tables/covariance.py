"""Records of a result's covariance. They hold arrays, and can be pickled."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property
from typing import Any, Self

import numpy as np

from jaxsurvey.core.errors import SurveyError
from jaxsurvey.core.tracing import (
    get_namespace,
    is_traced,
    may_hold,
)
from jaxsurvey.tables.pickling import Float64State

MAX_COVARIANCE_ROWS = 10_000


class LazyCovariance(Float64State):
    """Variances, and a covariance matrix that is computed on request.

    Attributes
    ----------
    df
        Degrees of freedom of each estimate.
    notes
        Reasons for any variance that is NaN.
    from_reference
        The part of each variance that a reference survey adds.
    status
        0, or the `Status` code of each estimate that failed.
    """

    df: Any = np.inf
    notes: Sequence[str] = ()
    from_reference: Any = 0.0
    status: Any = 0

    @staticmethod
    def from_covariance(covariance: Any, **attributes: Any) -> LazyCovariance:
        """Wrap a matrix. `attributes` may set `df`, `notes` and `from_reference`."""
        record = MatrixCovariance(
            covariance if is_traced(covariance) else np.array(covariance, float)
        )
        vars(record).update(attributes)
        return record

    def _replace(self, **attributes: Any) -> Self:
        record = copy(self)
        vars(record).update(attributes)
        return record

    def variances(self) -> np.ndarray:
        """Return the diagonal of the covariance matrix."""
        return self.covariance().diagonal()

    def covariance(self) -> np.ndarray:
        """Return the covariance matrix."""
        raise NotImplementedError

    def combine(self, jacobian: Any, pattern: Any = None) -> LazyCovariance:
        """Return the record of `jacobian @ estimates`, or of its delta method.

        A combination has the fewest degrees of freedom among its estimates, unless a
        subclass can compute its own. `pattern` marks the entries of a traced
        `jacobian` that may not be zero.
        """
        record, pattern = self._transform(jacobian), find_pattern(jacobian, pattern)
        xp = get_namespace(self.df, self.status, self.from_reference, jacobian)
        record.df = xp.where(pattern, self.df, np.inf).min(1, initial=np.inf)
        record.status = xp.where(pattern, self.status, 0).max(1, initial=0)
        if may_hold(self.from_reference):
            weights = jacobian**2
            reference = xp.broadcast_to(self.from_reference, jacobian.shape[1:])
            total = weights @ xp.nan_to_num(self.variances())
            share = weights @ xp.nan_to_num(reference) / xp.where(total > 0, total, 1)
            record.from_reference = share * record.variances()
        return record

    def _transform(self, jacobian: Any) -> LazyCovariance:
        matrix = self.covariance()
        xp = get_namespace(matrix, jacobian)
        is_unknown = xp.isnan(matrix.diagonal())
        left = jacobian @ xp.where(is_unknown[:, None] | is_unknown, 0.0, matrix)
        return FactoredCovariance(_mark_unknown(left, jacobian, is_unknown), jacobian)


def find_pattern(jacobian: Any, pattern: Any = None) -> np.ndarray:
    """Mark the entries of `jacobian` that are not zero; if it is traced, `pattern`."""
    if not is_traced(jacobian):
        return np.asarray(jacobian) != 0
    return np.broadcast_to(True if pattern is None else pattern, jacobian.shape)


def _mark_unknown(factor: Any, jacobian: Any, is_unknown: Any) -> Any:
    """Set the rows of combinations that use an unknown variance to NaN."""
    uses_unknown = ((jacobian != 0) & is_unknown).any(1, keepdims=True)
    return get_namespace(factor, uses_unknown).where(uses_unknown, np.nan, factor)


class MatrixCovariance(LazyCovariance):
    """A covariance matrix that is stored in full."""

    def __init__(self, matrix: np.ndarray) -> None:
        self._matrix = matrix

    def covariance(self) -> np.ndarray:
        return self._matrix


class FactoredCovariance(LazyCovariance):
    """The matrix `left @ right.T`, whose diagonal costs one pass over the factors."""

    def __init__(self, left: np.ndarray, right: np.ndarray) -> None:
        self._left, self._right = left, right

    def variances(self) -> np.ndarray:
        return (self._left * self._right).sum(1)

    def covariance(self) -> np.ndarray:
        check_covariance_size(len(self._left))
        return self._left @ self._right.T

    def _transform(self, jacobian: np.ndarray) -> LazyCovariance:
        xp = get_namespace(self._left, self._right)
        is_unknown = xp.isnan(self.variances())
        left, right = (
            jacobian @ xp.where(is_unknown[:, None], 0.0, factor)
            for factor in (self._left, self._right)
        )
        return FactoredCovariance(_mark_unknown(left, jacobian, is_unknown), right)


class ScaledCovariance(LazyCovariance):
    """The covariance of estimates that are multiples of those of another record."""

    def __init__(self, original: LazyCovariance, factors: np.ndarray) -> None:
        self._original, self._factors = original, factors

    @cached_property
    def df(self) -> Any:
        return self._original.df

    @cached_property
    def status(self) -> Any:
        return self._original.status

    @cached_property
    def from_reference(self) -> Any:
        return self._factors**2 * self._original.from_reference

    def variances(self) -> np.ndarray:
        return self._factors**2 * self._original.variances()

    def covariance(self) -> np.ndarray:
        return self._original.covariance() * self._factors * self._factors[:, None]

    def combine(self, jacobian: Any, pattern: Any = None) -> LazyCovariance:
        xp, pattern = (
            get_namespace(jacobian, self._factors),
            find_pattern(jacobian, pattern),
        )
        scaled = xp.where(pattern, jacobian * self._factors, 0.0)
        is_unknown = xp.isnan(scaled).any(1)
        record = self._original.combine(xp.nan_to_num(scaled), pattern)
        if not may_hold(is_unknown):
            return record
        return ScaledCovariance(record, xp.where(is_unknown, np.nan, 1.0))


class DeferredCovariance(LazyCovariance):
    """A record that is costly, and so is computed when first read or pickled."""

    def __init__(self, compute_record: Callable[[], LazyCovariance]) -> None:
        self._compute_record = compute_record

    def __getstate__(self) -> dict[str, Any]:
        return {"_record": self._record}

    @cached_property
    def _record(self) -> LazyCovariance:
        return self._compute_record()

    @cached_property
    def df(self) -> Any:
        return self._record.df

    @cached_property
    def from_reference(self) -> Any:
        return self._record.from_reference

    def variances(self) -> np.ndarray:
        return self._record.variances()

    def covariance(self) -> np.ndarray:
        return self._record.covariance()

    def combine(self, jacobian: Any, pattern: Any = None) -> LazyCovariance:
        return self._record.combine(jacobian, pattern)


def check_covariance_size(estimate_count: int) -> None:
    if estimate_count > MAX_COVARIANCE_ROWS:
        raise SurveyError(
            f"A covariance matrix can have {MAX_COVARIANCE_ROWS:,} rows, not "
            f"{estimate_count:,}. Use `contrast` for the combinations that you need."
        )
