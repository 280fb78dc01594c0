"""Design-based t tests, F tests and rank tests."""

from numbers import Real
from typing import Any

import jax.scipy.special
import numpy as np
import pandas as pd
lazy import scipy.special

from jaxsurvey.core.errors import SurveyError, check_choice
from jaxsurvey.core.precision import float64
from jaxsurvey.descriptive.summaries import Summary
from jaxsurvey.designs.comparison import (
    Comparison,
    check_group_count,
    compute_joint_test,
    format_contrast_labels,
)
from jaxsurvey.designs.design import Design
from jaxsurvey.designs.domains import Domains
from jaxsurvey.designs.satterthwaite import sum_by
from jaxsurvey.designs.selection import Selection, Variable
from jaxsurvey.designs.variance import DesignCovariance
from jaxsurvey.tables.estimate import Test

SCORES = ("wilcoxon", "median", "van_der_waerden")


def compute_rank_scores(weights: Any, y: Any, score: str) -> Any:
    """Compute scores of the weighted mid-ranks of `y`, in NumPy or JAX.

    A row's mid-rank is the share of the weight that has smaller values, plus half the
    share that has its own value.
    """
    xp = y.__array_namespace__()
    static_size = {} if xp is np else {"size": len(y)}
    ranks = xp.unique(y, return_inverse=True, **static_size)[1]
    shares = sum_by(weights, ranks, len(y)) / weights.sum()
    midranks = (xp.cumsum(shares) - shares / 2)[ranks]
    if score == "wilcoxon":
        return midranks
    if score == "median":
        return 1.0 * (midranks > 0.5 + 1e-12)
    special = scipy.special if xp is np else jax.scipy.special
    # Negative calibrated weights can move a mid-rank outside (0, 1).
    smallest = xp.min(xp.where(weights > 0, weights, xp.inf)) / weights.sum() / 2
    return special.ndtri(xp.clip(midranks, smallest, 1 - smallest))


def compute_equality_test(
    design: Design, record: Any, indices: np.ndarray
) -> tuple[DesignCovariance, Test]:
    """Test that `record`'s estimates at `indices` are equal; subtract the first."""
    groups = (np.arange(len(record.estimate)) == indices[:, None]).astype(float)
    return compute_joint_test(
        record,
        groups[1:] - groups[0],
        groups - groups.mean(0),
        design.df_option,
        len(groups) - 1,
    )


def _compare_groups(
    selection: Selection, groups: Domains, name: str, values: np.ndarray, title: str
) -> Comparison:
    variable = Variable(name, values, selection.inside, False)
    means = Summary("", selection, groups, [variable], 1.0)
    record: Any = means.covariance_record
    if groups.levels is None:
        labels, identity = [name], np.eye(1)
        record, test = compute_joint_test(
            record, identity, identity, groups.design.df_option, 1
        )
    else:
        labels = format_contrast_labels(check_group_count(groups), 0, "-")
        record, test = compute_equality_test(
            groups.design, record, np.arange(groups.count)
        )
    estimate = pd.Series(record.estimate, labels)
    comparison = Comparison(estimate, record, test, title, means.notes)
    if len(labels) == 1:
        comparison.statistic = float(np.sign(record.estimate[0]) * test.statistic**0.5)
    return comparison


@float64
def compare_means(
    design: Design,
    y: Any,
    *,
    by: Any = None,
    null: float = 0.0,
    missing: str = "error",
) -> Comparison:
    """Test that the mean of `y` is the same in every group, or equals `null`.

    Parameters
    ----------
    y
        A numeric column, an expression or values. For a paired test, pass the
        difference, as in "after - before".
    by
        The column or columns that define 2 to 64 groups. Without it, the test is of
        one sample.
    null
        The hypothesised mean of one sample.
    missing
        With "drop", rows without a value are outside the domain.

    Returns
    -------
    Comparison
        Each later group's mean less the first group's, or the mean less `null`.
        `statistic` is t for one contrast, and F for more. As in R's `svyttest`, the
        design's count of degrees of freedom loses one for each contrast.

    Raises
    ------
    DataError
        If `y` is not numeric, or `by` gives only one group.

    Examples
    --------
    >>> design = Design({"y": [1, 2, 3, 5, 6, 7], "g": list("aaabbb")})
    >>> compare_means(design, "y", by="g").estimate.to_dict()
    {'b - a': 4.0}
    """
    if not isinstance(null, Real) or not np.isfinite(float(null)):
        raise SurveyError(f"null must be a finite number, not {null!r}.")
    if by is not None and null != 0:
        raise SurveyError(f"null={null} is for one sample, so it cannot go with `by`.")
    selection = Selection(design, missing)
    name, values = selection.resolve(y, "y")[1], selection.get_numbers(y, "y")
    groups = selection.domains(by)
    title = f"Mean less {null:g}" if by is None else f"Difference in the mean of {name}"
    return _compare_groups(selection, groups, name, values - float(null), title)


@float64
def compare_ranks(
    design: Design,
    y: Any,
    *,
    by: Any,
    score: str = "wilcoxon",
    missing: str = "error",
) -> Comparison:
    """Test that `y` has the same distribution in every group, by its ranks.

    Rows are ranked in the estimated population, and the mean scores of the groups are
    compared as in `compare_means`.

    Parameters
    ----------
    y
        A numeric or ordered categorical column, an expression or values.
    by, missing
        As for `compare_means`.
    score
        "wilcoxon" (Kruskal and Wallis's test, for more than two groups), "median"
        (Mood's test) or "van_der_waerden" (normal scores).

    Returns
    -------
    Comparison
        Each later group's mean score less the first group's. Wilcoxon scores are
        mid-ranks on a scale from 0 to 1.

    Raises
    ------
    DataError
        If `y` has no order, or `by` gives only one group.

    References
    ----------
    Lumley and Scott (2013), Biometrika 100, 831-842.

    Examples
    --------
    >>> design = Design({"y": [1, 2, 30, 400], "g": list("aabb")})
    >>> compare_ranks(design, "y", by="g").estimate.to_dict()
    {'b - a': 0.5}
    """
    check_choice("score", score, SCORES)
    selection = Selection(design, missing)
    table, name = selection.resolve(y, "y")
    column = table.get_column(name)
    is_ordered = column.levels is not None and column.order == "ordered"
    selection.require(table, [name])
    values = column.values if is_ordered else selection.get_numbers(y, "y")
    groups = selection.domains(by)
    check_group_count(groups)
    weights = selection.design.weighting.weights * selection.inside
    scores = compute_rank_scores(weights, values, score)
    title = f"Difference in the mean {score} rank score of {name}"
    return _compare_groups(selection, groups, name, scores, title)
