"""Smooth the sampling variances of domain means.

The working model gives each row a cluster effect and an independent error. With
normalised weights a, cluster totals A of those weights, finite population
corrections c and intraclass correlation rho, a domain mean has the variance::

    unit_variance * ((1 - rho) sum_rows c a^2 + rho sum_clusters c A^2)

The expression in parentheses is the domain's variance factor.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxsurvey.core.errors import DataError
from jaxsurvey.designs.design import Design
from jaxsurvey.tables.frames import cross

# A domain's own variance is ignored below the first df, and trusted above the second.
_OWN_VARIANCE_DF = 10, 30


class SamplingStructure(NamedTuple):
    """For each row, its first cluster that was sampled without certainty."""

    weights: np.ndarray
    cluster: np.ndarray
    stratum: np.ndarray
    stratum_size: np.ndarray  # sampled clusters
    cluster_correction: np.ndarray
    row_correction: np.ndarray

    def select_rows(self, row_mask: np.ndarray) -> SamplingStructure:
        return SamplingStructure(*(values[row_mask] for values in self))


class Clustering(NamedTuple):
    """The fitted working model. Arrays have one value for each domain."""

    correlation: float
    variance_factors: np.ndarray
    uncorrected_factors: np.ndarray  # without finite population corrections
    independent_factors: np.ndarray  # without those, and with rho = 0
    estimator_factors: np.ndarray  # the expectation of the design's variance estimator
    df: np.ndarray


class DomainSampling(NamedTuple):
    """The inputs of `smooth_variances`, with one value for each domain."""

    variance_factors: Any  # zero for a census
    unit_variances: Any  # unbiased estimates; zero where `df` is zero
    df: Any
    own_shares: Any  # the weight of a domain's own estimate against the pooled one
    is_share: Any  # a scalar: whether the outcome is always 0 or 1


def read_sampling_structure(design: Design) -> SamplingStructure:
    """Reduce a design's stages to one level of clusters."""
    row_count = len(design.table)
    row_correction = 1 - np.broadcast_to(design._unseen, row_count)
    cluster, stratum, size = np.zeros((3, row_count), np.int64)
    correction = np.zeros(row_count)
    for index, stage in enumerate(design.stages):
        unit = np.arange(row_count) if stage.unit is None else stage.unit
        mask = (correction == 0) & ((stage.correction[unit] > 0) | (index == 0))
        unit = unit[mask]
        cluster[mask] = unit + index * row_count
        stratum[mask] = stage.stratum[unit] + index * row_count
        size[mask] = stage.sizes[stage.stratum[unit]]
        correction[mask] = stage.correction[unit]
    # A `lonely` rule can set a correction to zero in a stratum that is not a census.
    correction = np.where(correction > 0, np.minimum(correction, 1), row_correction)
    row_correction = np.maximum(row_correction, correction)
    return SamplingStructure(
        design.weighting.weights, cluster, stratum, size, correction, row_correction
    )


def _center_by_domain(
    weights: np.ndarray, domain: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The normalised weights, and the residuals from the weighted domain means."""
    shares = weights / np.bincount(domain, weights)[domain]
    return shares, values - np.bincount(domain, shares * values)[domain]


def estimate_clustering(
    structure: SamplingStructure,
    domain: np.ndarray,
    domain_count: int,
    values: np.ndarray,
) -> Clustering:
    """Fit the working model by equating two sums of squares to their expectations.

    One sum is over rows, and the other over clusters within strata. `structure`,
    `domain` and `values` must hold only rows of nonzero weight.
    """
    shares, residuals = _center_by_domain(structure.weights, domain, values)
    cluster, _, cluster_domain = cross(structure.cluster, domain, domain_count)
    first_row = np.empty(len(cluster_domain), int)
    first_row[cluster] = np.arange(len(cluster))
    stratum, _, stratum_domain = cross(
        structure.stratum[first_row], cluster_domain, domain_count
    )
    stratum_size = np.empty(len(stratum_domain))
    stratum_size[stratum] = structure.stratum_size[first_row]

    def sum_by(index: np.ndarray, terms: Any, length: int = domain_count) -> np.ndarray:
        rows = [np.bincount(index, row, length) for row in np.atleast_2d(terms)]
        return np.array(rows) if np.ndim(terms) == 2 else rows[0]

    # The first axis of `variances` and `covariances` is (row effect, cluster effect).
    cluster_shares, cluster_squares, cluster_residuals = sum_by(
        cluster, np.array([shares, shares**2, shares * residuals]), 0
    )
    variances = np.array([cluster_squares, cluster_shares**2])
    factors = sum_by(cluster_domain, variances)

    def compute_moments(
        index: np.ndarray, totals: Any, weight: Any, variances: Any, covariances: Any
    ) -> np.ndarray:
        """Squared residual totals, and their expectations under each effect."""
        expected = variances - 2 * weight * covariances + weight**2 * factors[:, index]
        return np.vstack([totals**2, expected])

    covariances = shares * np.array([shares, cluster_shares[cluster]])
    row_moments = sum_by(
        domain,
        compute_moments(domain, shares * residuals, shares, shares**2, covariances),
    )
    inputs = np.vstack([cluster_residuals, cluster_shares, variances])
    by_cluster = compute_moments(cluster_domain, *inputs[:2], inputs[2:], inputs[2:])
    inputs = sum_by(stratum, inputs, 0)
    centers = compute_moments(stratum_domain, *inputs[:2], inputs[2:], inputs[2:])
    cluster_moments = sum_by(
        stratum_domain,
        (stratum_size * sum_by(stratum, by_cluster, 0) - centers)
        / np.maximum(stratum_size - 1, 1),
    )
    sizes = np.divide(1, factors, out=np.zeros_like(factors), where=factors > 0)
    equations = np.array([row_moments @ sizes[0] ** 2, cluster_moments @ sizes[1] ** 2])
    correlation = _solve_correlation(equations) if len(first_row) < len(shares) else 0.0

    mixture = np.array([1 - correlation, correlation])
    corrected = mixture @ [
        sum_by(domain, structure.row_correction * shares**2),
        sum_by(cluster_domain, structure.cluster_correction[first_row] * variances[1]),
    ]
    uncorrected = mixture @ factors
    retained = mixture @ cluster_moments[1:] / np.where(sizes[0] > 0, uncorrected, 1)
    df = np.minimum(sizes[1] - 1, sum_by(cluster_domain, 1 - 1 / stratum_size[stratum]))
    df = np.where((retained > 1e-9) & (corrected > 0), np.maximum(df, 0), 0)
    return Clustering(
        correlation, corrected, uncorrected, factors[0], corrected * retained, df
    )


def _solve_correlation(equations: np.ndarray) -> float:
    """Solve two rows of (observed, row coefficient, cluster coefficient) for rho."""
    (rows, a, b), (clusters, c, d) = equations
    row_variance, cluster_variance = d * rows - b * clusters, a * clusters - c * rows
    if c <= 1e-9 * a or a * d - b * c <= 1e-9 * a * d or cluster_variance <= 0:
        return 0.0
    return float(cluster_variance / (cluster_variance + max(row_variance, 0)))


def summarize_domains(
    design: Design,
    codes: np.ndarray,
    domain_count: int,
    values: np.ndarray,
    row_mask: np.ndarray,
    variances: Any,
) -> DomainSampling:
    """Relate the estimated `variances` of domain means to the working model.

    Parameters
    ----------
    design
        The design on which the means were estimated.
    codes, values, row_mask
        Each row's domain in ``range(domain_count)``, its outcome, and whether it was
        used.
    variances
        The design's variance estimate for each domain; NaN where it has none.

    Raises
    ------
    DataError
        If no domain has a variance estimate, and some domain is not a census.
    """
    structure = read_sampling_structure(design)
    row_mask = row_mask & (structure.weights != 0)
    structure = structure.select_rows(row_mask)
    domain, values = codes[row_mask], values[row_mask].astype(float)
    clustering = estimate_clustering(structure, domain, domain_count, values)
    variances = np.asarray(variances, float)
    df = np.where(np.isfinite(variances), clustering.df, 0)
    if not df.any() and clustering.variance_factors.any():
        raise DataError(
            "No domain has two sampled units, so no variance can be pooled. Merge "
            "domains, or supply the sampling variances."
        )
    unit_variances = np.divide(
        variances, clustering.estimator_factors, out=np.zeros(len(df)), where=df > 0
    )

    # A heavy-tailed outcome makes a variance estimate noisier than its df suggest.
    squares = _center_by_domain(structure.weights, domain, values)[1] ** 2
    means = np.bincount(domain, squares)[domain] / np.bincount(domain)[domain]
    varies = np.ptp(values) ** 2 * 1e-20 < means
    kurtosis = np.mean((squares[varies] / means[varies]) ** 2) if varies.any() else 3
    inflation = max(kurtosis - 3, 0) / 2 * clustering.independent_factors * df
    minimum, maximum = _OWN_VARIANCE_DF
    own_shares = np.clip((df / (1 + inflation) - minimum) / (maximum - minimum), 0, 1)
    own_shares *= np.bincount(domain, varies, domain_count) > 0
    return DomainSampling(
        np.where(
            np.bincount(domain, None, domain_count), clustering.variance_factors, np.nan
        ),
        unit_variances,
        df,
        own_shares,
        bool(np.isin(values, (0, 1)).all()),
    )


def smooth_variances(
    sampling: DomainSampling, variance_function: Any = 1.0, scale: Any = 1.0
) -> Any:
    """Smooth the domains' variances; on NumPy or JAX arrays.

    The unit variance is pooled over domains. A domain with more than 10 effective
    degrees of freedom moves towards its own estimate, which it reaches at 30.

    Parameters
    ----------
    sampling
        The result of `summarize_domains`.
    variance_function
        Unbiased estimates of a quantity to which each domain's unit variance is
        proportional, such as p (1 - p). The result is then per unit of that quantity.
    scale
        The expected size of that quantity, which equalises the domains' influence.
    """
    weights = sampling.df / scale
    pooled = (weights * sampling.unit_variances).sum() / (
        (weights * variance_function).sum() + 1e-300
    )
    own = sampling.unit_variances / (variance_function + (variance_function == 0))
    own_shares = sampling.own_shares * (variance_function > 0)
    return sampling.variance_factors * (pooled + own_shares * (own - pooled))
