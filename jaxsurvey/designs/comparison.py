"""Contrasts among groups, with one test that all of them are zero."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxsurvey.core.errors import DataError
from jaxsurvey.designs.domains import Domains
from jaxsurvey.designs.variance import DesignCovariance
from jaxsurvey.tables.estimate import Contrasts, Estimate, Test
from jaxsurvey.tables.export import format_pvalue
from jaxsurvey.tables.frames import format_key

MAX_GROUPS = 64


class Comparison(Estimate):
    """Contrasts with intervals, and a joint test that they are all zero.

    Attributes
    ----------
    statistic, pvalue
        Those of the joint test. The column "pvalue" of `to_frame()` tests each
        contrast on its own.
    test
        The joint F test, with its two degrees of freedom.
    """

    def __init__(
        self,
        estimate: pd.Series,
        record: Any,
        test: Test,
        title: str,
        notes: Sequence[str],
    ) -> None:
        super().__init__(
            estimate, record, title=title, notes=[*notes, *describe_test(test)]
        )
        self.test, self.statistic, self.pvalue = test, test.statistic, test.pvalue

    def _build_columns(self, level: float) -> dict[str, Any]:
        pvalues = Contrasts(self.estimate, self.covariance_record).pvalue.to_numpy()
        return super()._build_columns(level) | {"pvalue": pvalues}


def describe_test(test: Test) -> list[str]:
    """State an F test in one sentence, or else why it has no p-value."""
    if np.isnan(test.pvalue):
        return list(test.notes)
    pvalue = format_pvalue(test.pvalue).text
    relation = pvalue.replace("<", "< ") if "<" in pvalue else f"= {pvalue}"
    df = ", ".join(f"{round(each, 1):g}" for each in test.df)
    return [f"{test.title}: F({df}) = {test.statistic:.2f}, p {relation}."]


def check_group_count(groups: Domains) -> pd.Index:
    """Return the levels of `groups`, if there are 2 to `MAX_GROUPS` of them."""
    if groups.levels is None or not 2 <= groups.count <= MAX_GROUPS:
        raise DataError(
            f"A comparison needs at least two groups and at most {MAX_GROUPS}, but "
            f"`by` gives {groups.count:,} among the rows used."
        )
    return groups.levels


def format_contrast_labels(
    levels: pd.Index, reference: int, operator: str
) -> list[str]:
    """Label the contrast of each other level with `levels[reference]`."""
    names = list(map(format_key, levels))
    return [
        f"{name} {operator} {names[reference]}"
        for index, name in enumerate(names)
        if index != reference
    ]


def compute_wald_statistic(estimate: np.ndarray, covariance: np.ndarray) -> float:
    """Compute b' V^-1 b; NaN if V is singular or unknown."""
    se = np.sqrt(np.maximum(np.diag(covariance), 0))
    if not (se > 0).all():
        return np.nan
    eigenvalues, vectors = np.linalg.eigh(covariance / np.outer(se, se))
    is_regular = eigenvalues[0] > 1e-12
    return (
        (((estimate / se) @ vectors) ** 2 / eigenvalues).sum() if is_regular else np.nan
    )


def compute_joint_test(
    record: DesignCovariance,
    contrasts: np.ndarray,
    deviations: np.ndarray,
    df_option: Any,
    lost_df: int,
) -> tuple[DesignCovariance, Test]:
    """Estimate q `contrasts` of `record`, and test them with the Wald statistic W.

    W / q is referred to F. With effective degrees of freedom v, Hotelling's
    W (v - q + 1) / (q v) is referred to F(q, v - q + 1) instead.

    Parameters
    ----------
    contrasts
        A matrix with q linearly independent rows.
    deviations
        One row for each group, with the same span. v is the harmonic mean of their
        degrees of freedom, so the test does not depend on the reference group.
    df_option
        The design's `df` argument.
    lost_df
        What to subtract from the design's count, as a regression on the groups would.
    """
    combined: Any = record.combine(contrasts)
    if isinstance(df_option, str):
        combined.design_df = np.maximum(combined.design_df - lost_df, 0)
    count = len(contrasts)
    statistic = compute_wald_statistic(combined.estimate, combined.covariance()) / count
    if count == 1 or df_option != "effective":
        return combined, Test("Wald test", statistic, count, combined.df.min())
    with np.errstate(divide="ignore", invalid="ignore"):
        df = 1 / np.mean(1 / record.combine(deviations).df)
        denominator_df = max(df - count + 1, min(df, 1))
        statistic /= 1 + (count - 1) / denominator_df
    return combined, Test("Wald test", statistic, count, denominator_df)
