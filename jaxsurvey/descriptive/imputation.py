"""Pool the analyses of multiply imputed data by Rubin's rules."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxsurvey.core.errors import DataError, SurveyError, format_values
from jaxsurvey.designs.comparison import Comparison
from jaxsurvey.tables.covariance import LazyCovariance
from jaxsurvey.tables.estimate import Contrasts, Estimate, Exponentiated, compute_limits
from jaxsurvey.tables.frames import format_key


def compute_pooled_moments(
    estimates: Any, variances: Any, complete_df: Any
) -> tuple[Any, Any, Any]:
    """Apply Rubin's rules to arrays with axes (imputation, estimate); NumPy or JAX.

    Returns
    -------
    tuple
        The total variance, Barnard and Rubin's degrees of freedom, and the fraction
        of missing information.
    """
    xp, count = estimates.__array_namespace__(), len(estimates)
    between = (1 + 1 / count) * estimates.var(0, ddof=1)
    total = variances.mean(0) + between
    between_share = between / xp.where(total == 0, 1.0, total)
    # Reciprocals stay finite without between-imputation variance, and at infinite df.
    inverse_rubin_df = between_share**2 / (count - 1)
    observed_df = complete_df * (1 - 2 / (complete_df + 3))
    observed_df = xp.where(between_share == 1, 0.0, observed_df * (1 - between_share))
    df = 1 / (inverse_rubin_df + xp.where(variances.any(0), 1 / observed_df, 0.0))
    correction = 2 * inverse_rubin_df / (1 + 3 * inverse_rubin_df)
    return total, df, between_share + (1 - between_share) * correction


class PooledCovariance(LazyCovariance):
    """Within- plus between-imputation covariance. Contrasts are pooled anew."""

    def __init__(
        self, estimates: np.ndarray, records: Sequence[LazyCovariance]
    ) -> None:
        self._estimates, self._records = estimates, records
        shape = estimates.shape[1]
        variances = np.array([record.variances() for record in records])
        complete_df = np.mean([np.broadcast_to(r.df, shape) for r in records], 0)
        with np.errstate(divide="ignore", invalid="ignore"):
            self._variances, self.df, self.missing_information = compute_pooled_moments(
                estimates, variances, complete_df
            )

    def variances(self) -> np.ndarray:
        return self._variances

    def covariance(self) -> np.ndarray:
        within = np.mean([record.covariance() for record in self._records], 0)
        between = np.cov(self._estimates, rowvar=False)
        return within + (1 + 1 / len(self._records)) * between

    def combine(self, jacobian: Any, pattern: Any = None) -> LazyCovariance:
        return PooledCovariance(
            np.nan_to_num(self._estimates) @ jacobian.T,
            [record.combine(jacobian) for record in self._records],
        )


class PooledEstimate(Contrasts):
    """Pooled estimates, with the fraction of `missing_information` about each."""

    def __init__(self, results: Sequence[Estimate]) -> None:
        self._first = first = results[0]
        labels, estimates, records = first.estimate.index, [], []
        self._scale_masks = {s: np.zeros(len(labels), bool) for s in ("log", "logit")}
        for number, result in enumerate(results, 1):
            order = _match_terms(labels, result, number)
            record = result.covariance_record
            if (order != np.arange(len(order))).any():
                record = record.combine(np.eye(len(order))[order])
            estimates.append(result.estimate.to_numpy()[order])
            records.append(record)
            for scale, mask in self._scale_masks.items():
                mask |= _has_interval_scale(result, scale)[order]
        covariance = PooledCovariance(np.array(estimates), records)
        super().__init__(
            pd.Series(np.mean(estimates, 0), labels),
            covariance,
            title=f"{first.title}, pooled over {len(results)} imputations".lstrip(", "),
            notes=_merge_notes(results),
            interval_scale=first.interval_scale,
        )
        self.missing_information = pd.Series(
            covariance.missing_information, labels, name="missing_information"
        )

    def _limits(self, level: float) -> tuple[Any, Any]:
        estimate, margin = self.estimate.to_numpy(), self._compute_margins(level)
        limits = super()._limits(level)
        for scale, mask in self._scale_masks.items():
            limits = np.where(mask, compute_limits(estimate, margin, scale), limits)
        return limits[0], limits[1]

    def _build_columns(self, level: float) -> dict[str, Any]:
        columns = super()._build_columns(level)
        if not isinstance(self._first, Contrasts | Comparison):
            del columns["pvalue"]
        return columns | {"missing_information": self.missing_information.to_numpy()}

    def _places(self, label: Hashable) -> list[int]:
        return self._first._places(label)


def _has_interval_scale(result: Estimate, scale: str) -> np.ndarray:
    """Find the estimates whose intervals are symmetric on `scale`.

    One result can mix scales, as a table of means and shares does.
    """
    margin = result._compute_margins(0.5)
    expected = compute_limits(result.estimate.to_numpy(), margin, scale)
    errors = np.abs(np.subtract(result._limits(0.5), expected))
    return (errors < 1e-9 * margin).all(0)


def _merge_notes(results: Sequence[Estimate]) -> list[str]:
    """Keep the notes that all results share, and those of one that lacks an error."""
    notes = [n for n in results[0].notes if all(n in each.notes for each in results)]
    failures = (each.notes for each in results if each.se.isna().any())
    return list(dict.fromkeys([*notes, *next(failures, ())]))


def _match_terms(labels: pd.Index, result: Estimate, number: int) -> np.ndarray:
    """Find the index in `result` of each of `labels`, by name."""
    expected = list(map(format_key, labels))
    indices = {format_key(label): i for i, label in enumerate(result.estimate.index)}
    differences = {
        "lacks": [name for name in expected if name not in indices],
        "adds": sorted(indices.keys() - expected),
    }
    if any(differences.values()):
        details = (f"{verb} {format_values(v)}" for verb, v in differences.items() if v)
        raise DataError(
            f"The terms of imputation {number} differ from those of imputation 1: it "
            f"{' and '.join(details)}. Use the same model and levels in each. If the "
            "column names differ, give them one name, as in design.assign(score='pv2')."
        )
    return np.array([indices[name] for name in expected])


def pool_imputations(results: Iterable[Any]) -> PooledEstimate | Exponentiated:
    """Pool one analysis of each of M imputed datasets, by Rubin's rules.

    The estimate is the mean of the M estimates. Its variance is U + (1 + 1/M) B, for
    their mean variance U and the variance B among them. The degrees of freedom are
    Barnard and Rubin's, which never exceed those of the complete data.

    Parameters
    ----------
    results
        Two or more results with the same terms, such as means or fitted models.
        Exponentiated results are pooled on the log scale.

    Returns
    -------
    PooledEstimate
        Estimates with intervals, and the fraction of `missing_information`.

    Raises
    ------
    SurveyError
        If there are fewer than two results, or one is not an `Estimate`.
    DataError
        If the terms of the results differ.

    References
    ----------
    Rubin (1987), Multiple Imputation for Nonresponse in Surveys.
    Barnard and Rubin (1999), Biometrika 86, 948-955.

    Examples
    --------
    >>> import jaxsurvey as js
    >>> designs = [js.Design({"y": [1, 2, imputed]}) for imputed in (3, 9)]
    >>> js.pool_imputations([js.mean(d, "y") for d in designs]).estimate.item()
    3.0
    """
    results = list(results) if isinstance(results, Iterable) else [results]
    if len(results) < 2:
        raise SurveyError(
            f"`results` must hold 2 or more imputations' results, not {len(results)}."
        )
    for number, result in enumerate(results, 1):
        if not isinstance(result, Estimate):
            raise SurveyError(
                f"Result {number} is a {type(result).__name__}, which has no estimates "
                "with errors. Pool means or fitted models, and then call `wald_test`."
            )
        if type(result) is not type(results[0]):
            raise SurveyError(
                f"Result {number} is a {type(result).__name__}, but result 1 is a "
                f"{type(results[0]).__name__}. Run one analysis on every imputation."
            )
    if not isinstance(results[0], Exponentiated):
        return PooledEstimate(results)
    pooled = PooledEstimate([result.log_scale for result in results])
    ratios = pooled.exponentiate()
    vars(ratios)["missing_information"] = pooled.missing_information
    return ratios
