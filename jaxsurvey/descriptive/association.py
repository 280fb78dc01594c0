"""Rao and Scott's tests for tables from complex samples."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxsurvey.core.errors import DataError, SurveyError, check_choice
from jaxsurvey.core.precision import float64
from jaxsurvey.descriptive.summaries import Summary
from jaxsurvey.designs.controls import matched
from jaxsurvey.designs.design import Design
from jaxsurvey.designs.selection import Selection, Variable
from jaxsurvey.tables.estimate import Test

METHODS = ("F", "second_order", "first_order")
_MAX_CELLS = 2500


def corrected_test(
    title: str, pearson: float, effects: np.ndarray, df: float, method: str = "F"
) -> Test:
    """Refer a quadratic form to the moments of its law.

    That law is a sum of chi-squares, weighted by the eigenvalues of `effects`.
    """
    with np.errstate(all="ignore"):
        first, second = np.trace(effects), np.trace(effects @ effects)
        terms = len(effects) if method == "first_order" else first**2 / second
        scaled = pearson / first if first > 0 else np.nan
    if method == "F":
        return Test(title, scaled, terms, terms * df, pearson=pearson)
    return Test(title, scaled * terms, terms, pearson=pearson)


@float64
def chisq_test(
    design: Design,
    a: Any,
    b: Any = None,
    *,
    expected: Mapping[Any, float] | None = None,
    method: str = "F",
    missing: str = "error",
) -> Test:
    """Test that `a` and `b` are independent, or that `a` has the `expected` shares.

    `method` is the second-order "F", or a chi-square of "second_order" or
    "first_order". The result's `pearson` is the uncorrected statistic.
    """
    check_choice("method", method, METHODS)
    if (b is None) == (expected is None):
        raise SurveyError("Give either a second column or `expected`.")
    selection = Selection(design, missing)
    domains = selection.domains([a] if b is None else [a, b])
    levels, inside = domains.levels, selection.inside
    assert levels is not None
    a, b = [*levels.names, None][:2]
    sides = [
        np.unique(levels.get_level_values(i).factorize()[0], return_inverse=True)[1]
        for i in range(levels.nlevels)
    ]
    shape = tuple(int(side.max()) + 1 for side in sides)
    if min(shape) < 2 or np.prod(shape) > _MAX_CELLS:
        raise DataError(
            "A test needs two levels of each column, "
            f"and at most {_MAX_CELLS:,} cells; not {shape}."
        )

    counts = Summary(
        "", selection, domains, [Variable("", inside, inside, False)], None
    )
    size, rows = counts.estimate.sum(), int(inside.sum())
    place = np.eye(int(np.prod(shape)))[:, np.ravel_multi_index(sides, shape)]
    p = place @ counts.estimate.to_numpy() / size
    to_shares = (place - p[:, None]) / size
    cov = to_shares @ counts.covariance_record.covariance() @ to_shares.T

    if expected is not None:
        null = matched(str(a), levels, expected)
        if len(expected) > len(null) or (null <= 0).any():
            raise DataError("Each `expected` share must be positive.")
        null, title = null / null.sum(), f"Rao-Scott test of the shares of {a}"
        effects = rows * np.linalg.solve(
            (np.diag(null) - np.outer(null, null))[1:, 1:], cov[1:, 1:]
        )
    else:
        table, title = p.reshape(shape), f"Rao-Scott test of {a} against {b}"
        null = np.outer(table.sum(1), table.sum(0)).ravel()
        interaction = np.kron(*((np.eye(count) - 1 / count)[:, 1:] for count in shape))
        scaled = (
            interaction * np.divide(1, p, out=np.zeros(len(p)), where=p != 0)[:, None]
        )
        effects = (
            rows
            * np.linalg.pinv(interaction.T @ scaled, 1e-12)
            @ scaled.T
            @ cov
            @ scaled
        )
    pearson = rows * ((p - null) ** 2 / null).sum()
    df = selection.design.compute_degrees_of_freedom(inside)
    test = corrected_test(title, pearson, effects, df, method)
    test.notes = [*selection.notes, *test.notes]
    return test
