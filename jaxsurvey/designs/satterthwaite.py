"""Satterthwaite's degrees of freedom under a working model, in NumPy or JAX.

An estimate's error is sum a_i e_i, with known loadings a and residuals e that have one
variance and an intraclass correlation rho. The total of sampled unit u then has the
variance v_u = rho (sum a)^2 + (1 - rho) sum a^2. The usual variance estimator is a
quadratic form in those totals. Its first two moments give its degrees of freedom and
its bias (Bell and McCaffrey 2002), in time that is linear in the units.

Arrays have the axes (estimate, row), (estimate, unit) or (estimate, domain).
"""

from collections.abc import Sequence
from functools import cache, reduce
from operator import and_
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.special import stdtrit

from jaxsurvey.core.tracing import (
    always_holds,
    get_namespace,
    is_traced,
    may_hold,
    sum_by,
    take,
)
from jaxsurvey.designs.variance_components import Source

# The design's count is kept while the effective 95% interval is less than this much
# wider, and the count's interval is not so much wider that it would cover over 0.98.
_MAX_WIDENING, _MAX_NARROWING = 1.05, 1.2
# A stratum's own variance estimate counts as much as the working model at one more df.
_PRIOR_DF = 1.0
# These four corrections were calibrated by simulating the audit's hard settings.
_FLOOR_DF = 1.25  # added for each unit by which the third moment exceeds a chi-square's
_SHARE_SHRINKAGE = 0.55  # of a unit's share of the variance towards its leverage
_CORRELATION_FLOOR = 0.4  # over the number of units that inform the correlation
_SKEWNESS_COEFFICIENT = 1.2  # Edgeworth's is 0.89, but samples understate skewness
# A variance that is spread over more units than this widens no interval by 5%.
_DIFFUSE_UNIT_COUNT = 200


class Leverage(NamedTuple):
    """How much of the residuals a fit of other parameters absorbs."""

    of_unit_means: Any  # the share of each first-stage unit's mean residual
    inverse_sizes: Any  # sum w^2 / (sum w)^2 of each such unit
    of_rows: Any  # the average share of a row's deviation from that mean


class VarianceMoments(NamedTuple):
    """A variance estimator's degrees of freedom, and its expectation over the truth."""

    df: Any
    bias: Any


class _Rows(NamedTuple):
    weights: Any
    z: Any
    z_squares: Any
    loadings: Any


class _SourceMoments(NamedTuple):
    """Sums over one source's units, which add up over independent sources."""

    unbiased_mean: Any
    mean: Any
    half_variance: Any
    # The sums of the units' contributions to the variance, their squares and cubes.
    first_powers: Any
    second_powers: Any
    third_powers: Any
    squared_third_moment: Any


def _divide(numerator: Any, denominator: Any) -> Any:
    """Divide, taking a denominator of zero as one."""
    return numerator / (denominator + (denominator == 0))


class _Grouping:
    """Sums over, and expansions to, the rows, units, strata and domains of a source."""

    def __init__(self, xp: Any, source: Source, domain: Any, domain_count: int) -> None:
        self.xp, self.unit, self.domain = xp, source.unit, domain
        self.scale, self.root_scale = source.scale, xp.sqrt(source.scale)
        self.share = 0.0 if source.share is None else source.share
        is_single = np.size(self.share) == 1 and not is_traced(source.stratum)
        self.stratum = None if is_single else source.stratum
        self.unit_domain = None if domain is None else take(domain, source.stratum)
        self.domain_count = domain_count

    def sum_by_unit(self, rows: Any) -> Any:
        return rows if self.unit is None else sum_by(rows, self.unit, len(self.scale))

    def sum_by_stratum(self, units: Any) -> Any:
        return sum_by(units, self.stratum, np.size(self.share))

    def sum_strata(self, strata: Any) -> Any:
        return sum_by(strata, self.domain, self.domain_count)

    def sum_units(self, units: Any) -> Any:
        return sum_by(units, self.unit_domain, self.domain_count)

    def sum_rows(self, rows: Any) -> Any:
        return self.sum_units(rows if self.domain is None else self.sum_by_unit(rows))

    def sum_products(self, x: Any, y: Any) -> Any:
        if self.unit_domain is None:
            return self.xp.vecdot(x, y)[..., None]
        return self.sum_units(x * y)

    def expand_strata(self, strata: Any) -> Any:
        return take(strata, self.stratum)

    def expand_domains(self, domains: Any) -> Any:
        return take(domains, self.unit_domain)

    def centre(self, units: Any) -> Any:
        return units - self.expand_strata(self.share * self.sum_by_stratum(units))


def compute_variance_moments(
    sources: Sequence[Source],
    weights: Any,
    influence: Any,
    loadings: Any = None,
    *,
    domains: Sequence[Any] | None = None,
    domain_count: int = 1,
    leverages: Sequence[Leverage] = (),
    allow_for_skewness: bool = False,
) -> VarianceMoments:
    """Compute the df and the bias of each estimate's usual variance estimator.

    Parameters
    ----------
    sources
        The design's sources of variance, split by domain if there are domains.
    weights
        The weight of each row, zero outside the estimates' rows.
    influence
        Each row's weight times the estimate's derivative in it.
    loadings
        `influence` divided by the row's residual, up to a factor for each estimate and
        domain. If None, the absolute influence values take their place, after a
        correction for the noise that normal residuals would add.
    domains, domain_count
        For each source, the domain of each of its strata; and the number of domains.
    leverages
        Other fits that shrink the residuals, such as calibration.
    allow_for_skewness
        Whether to lower the df for skewed influence values. Choose it for a symmetric
        interval about a mean or a total, but not on a scale such as the logit.

    Returns
    -------
    VarianceMoments
        Arrays with the axes (estimate, domain).
    """
    xp = get_namespace(sources, weights, influence, loadings, domains, leverages)
    first, *later = groupings = [
        _Grouping(xp, source, domain, domain_count)
        for source, domain in zip(
            sources, domains or [None] * len(sources), strict=True
        )
    ]
    is_diffuse: Any = False
    if not leverages and all(len(each.scale) > _DIFFUSE_UNIT_COUNT for each in sources):
        is_diffuse = reduce(
            and_, (_is_diffuse(g, influence, loadings) for g in groupings)
        )
        if always_holds(is_diffuse):
            return VarianceMoments(*(np.full(is_diffuse.shape, x) for x in (1e12, 1.0)))

    # Sixth powers of the influence values must stay within the floating-point range.
    z = influence * _divide(1.0, xp.sqrt(xp.vecdot(influence, influence)))[..., None]
    rows = _Rows(xp.abs(weights), z, z * z, xp.abs(z) if loadings is None else loadings)
    options = loadings is None, leverages, allow_for_skewness
    moments, retained = _analyse_first_source(first, rows, *options)
    parts = [
        moments,
        *(_analyse_later_source(g, rows, loadings is None) for g in later),
    ]
    total = _SourceMoments(*map(sum, zip(*parts, strict=True)))
    scale = total.unbiased_mean + (total.unbiased_mean == 0)
    df = (total.mean / scale) ** 2 / xp.maximum(total.half_variance / scale**2, 1e-12)
    # Many small contributions give the variance a floor that a chi-square lacks.
    inequality = _divide(total.first_powers, total.second_powers) * _divide(
        total.third_powers, total.second_powers
    )
    df = df + _FLOOR_DF * xp.maximum(inequality - 1, 0)
    df = df / (1 + df * _SKEWNESS_COEFFICIENT * total.squared_third_moment / scale**3)
    is_finite = (total.unbiased_mean > 0) & (is_diffuse ^ True)
    moments = VarianceMoments(
        xp.where(is_finite, df, 1e12),
        xp.where(is_finite, xp.clip(total.mean / scale, 0, 1), 1.0),
    )
    return limit_bias(moments, retained)


def limit_bias(moments: VarianceMoments, retained: Any) -> VarianceMoments:
    """Lower the bias factor to `retained` where it is higher, and the df with it."""
    bias = get_namespace(moments, retained).minimum(moments.bias, retained)
    return VarianceMoments(moments.df * _divide(bias, moments.bias), bias)


def _is_diffuse(groups: _Grouping, influence: Any, loadings: Any) -> Any:
    """Test whether the modelled and the observed variance spread over many units."""

    def is_spread(rows: Any) -> Any:
        # The square of a normal total has three times the mean square of its variance.
        unit_count = _DIFFUSE_UNIT_COUNT / 3
        t = groups.scale * groups.sum_by_unit(rows) ** 2
        total = groups.sum_units(t)
        return unit_count * groups.sum_products(t, t) < total**2

    is_diffuse = is_spread(influence)
    if loadings is None or not may_hold(is_diffuse):
        return is_diffuse
    return is_diffuse & is_spread(loadings)


def _analyse_later_source(
    groups: _Grouping, rows: _Rows, is_empirical: bool
) -> _SourceMoments:
    """Return the moments of a later stage, phase or response, for independent rows."""
    v = groups.sum_by_unit(rows.loadings**2)
    v_total, z_squares = groups.sum_units(v), groups.sum_rows(rows.z_squares)
    v = v * groups.expand_domains(_divide(z_squares, v_total))
    t = groups.scale * groups.expand_strata(1 - groups.share) * v
    mean, second = groups.sum_units(t), groups.sum_products(t, t)
    half_variance = groups.sum_products(t, groups.scale * v) / (
        2 if is_empirical else 1
    )
    third = groups.sum_products(t, t * t)
    return _SourceMoments(mean, mean, half_variance, mean, second, third, 0.0)


def _analyse_first_source(
    groups: _Grouping,
    rows: _Rows,
    is_empirical: bool,
    leverages: Sequence[Leverage],
    allow_for_skewness: bool,
) -> tuple[_SourceMoments, Any]:
    """Return the source's moments, and the share of its mean that `leverages` leave."""
    xp, scale, (weights, z, squares, a) = groups.xp, groups.scale, rows
    unit_z, unit_squares = groups.sum_by_unit(z), groups.sum_by_unit(a * a)
    z_squares = groups.sum_rows(squares)
    residual_variance = _divide(z_squares, groups.sum_units(unit_squares))

    roots, unit_weights = groups.root_scale * unit_z, groups.sum_by_unit(weights)
    uncentred, root_totals = map(groups.sum_by_stratum, (roots * roots, roots))
    observed = xp.maximum(uncentred - groups.share * root_totals**2, 0)
    observed_total = groups.sum_strata(observed)
    is_informative = observed_total > 1e-12 * groups.sum_strata(uncentred)

    # Each unit's variance v, if residuals were independent or equal within units.
    sigma_squared = groups.expand_domains(residual_variance)
    v = independent = correlated = unit_squares * sigma_squared
    if groups.unit is not None:
        correlated = groups.sum_by_unit(a) ** 2 * sigma_squared
        rho = _estimate_correlation(groups, independent, correlated, observed_total)
        v = independent + rho * (correlated - independent)
    retained = 1.0
    for leverage in leverages:
        between = v  # the part of v that is due to the unit's mean residual
        if groups.unit is not None:
            explained = xp.minimum(independent, correlated * leverage.inverse_sizes)
            between = explained + rho * (correlated - explained)
        lost = between * leverage.of_unit_means + (v - between) * leverage.of_rows
        lost_share = _divide(*(groups.sum_products(scale, x) for x in (lost, v)))
        retained = retained * (1 - lost_share)

    # Influence values that add up to zero are residuals from the estimate itself, which
    # takes the share h of the sum of all errors from each unit.
    is_fitted = groups.sum_units(unit_z) ** 2 <= 1e-6 * z_squares
    is_present, weight_squares = (
        1.0 * (unit_weights > 0),
        groups.sum_by_unit(weights**2),
    )
    if is_empirical:
        prior = xp.where(groups.expand_domains(is_fitted), weight_squares, is_present)
        # A squared normal residual has three times the mean square of its variance.
        noise = 2 / 3 * groups.sum_rows(squares * squares)
        if groups.unit is not None:
            explained = correlated * _divide(weight_squares, unit_weights**2)
            within = xp.maximum(independent - explained, 0)
            noise = noise + 4 * groups.sum_products(rho**2 * correlated, within)
        independent = v = _remove_noise(groups, v, prior, noise)
    h = _divide(independent * unit_weights, weight_squares)
    h = _divide(h, groups.expand_domains(groups.sum_units(h)))
    # Where v exceeds its share h, a large error also enlarges the standard error; less
    # so between strata, whose means are removed.
    excess = v - h * groups.expand_domains(groups.sum_units(v))
    moved = v - excess * groups.expand_domains(_SHARE_SHRINKAGE * is_fitted)
    restored = _divide(groups.sum_by_stratum(v), groups.sum_by_stratum(moved))
    v = moved * groups.expand_strata(xp.sqrt(restored))

    # Strata may differ in variance: move each towards its estimate, by its own df.
    mean, half_variance = _compute_stratum_moments(groups, v)
    stratum_df = xp.maximum(_divide(mean**2, half_variance) - 1, 0)
    level = _divide(groups.sum_strata(mean), observed_total)
    ratio = _divide(observed, mean) * take(level, groups.domain)
    blend = take(is_informative, groups.domain) * stratum_df
    v = v * groups.expand_strata(1 + blend / (stratum_df + _PRIOR_DF) * (ratio - 1))
    mean, half_variance = _compute_stratum_moments(groups, v)

    # Where a total varies mostly with how many units it has, it varies like a Poisson
    # count, whose square has half the relative variance of a chi-square.
    present_count = groups.sum_by_stratum(is_present)
    coherence = _divide(
        groups.sum_strata(root_totals) ** 2,
        groups.sum_strata(uncentred) * groups.sum_strata(present_count),
    )
    sparsity = _divide(1 - groups.share * present_count, 1 - groups.share)
    half_variance = half_variance / (1 + take(coherence, groups.domain) * sparsity)
    mean, half_variance = groups.sum_strata(mean), groups.sum_strata(half_variance)

    t = scale * v
    powers = [groups.sum_units(t), *(groups.sum_products(t, x) for x in (t, t * t))]
    skewness = 0.0
    if allow_for_skewness:
        centres = groups.expand_strata(_divide(root_totals, present_count))
        deviations = (roots - centres) * is_present
        third_moment = groups.sum_products(deviations, deviations * deviations)
        skewness = _divide(third_moment, observed_total**1.5) ** 2 * is_informative
        if groups.unit is not None:  # two units of a stratum show no skewness; rows do
            third_moment = groups.sum_rows(squares * z) * is_fitted
            row_skewness = _divide(
                third_moment, xp.maximum(z_squares, observed_total) ** 1.5
            )
            skewness = xp.maximum(skewness, row_skewness**2)
        noise = 12 * _divide(powers[2], powers[0] ** 3)  # twice that of normal errors
        skewness = xp.maximum(skewness - noise, 0)

    mean_change, variance_change = _compute_fit_effects(groups, v, h, is_fitted)
    moments = _SourceMoments(
        mean,
        mean + mean_change,
        half_variance + variance_change,
        *powers,
        skewness * mean**3,
    )
    return moments, retained


def _estimate_correlation(
    groups: _Grouping, independent: Any, correlated: Any, observed: Any
) -> Any:
    """Estimate rho by moments, with a floor that rises as fewer units inform it."""
    xp, scale = groups.xp, groups.scale * groups.expand_strata(1 - groups.share)
    t = scale * correlated
    low, high = groups.sum_products(scale, independent), groups.sum_units(t)
    rho = xp.where(high - low > 1e-9 * low, _divide(observed - low, high - low), 0)
    floor = _CORRELATION_FLOOR * _divide(groups.sum_products(t, t), high**2)
    return groups.expand_domains(xp.clip(rho, floor, 1))


def _remove_noise(groups: _Grouping, v: Any, prior: Any, noise: Any) -> Any:
    """Shrink `v` towards a multiple of `prior`, to take `noise` off its squares."""
    xp, factor = groups.xp, _divide(groups.sum_units(v), groups.sum_units(prior))
    prior = groups.expand_domains(factor) * prior
    spread = groups.sum_products(v - prior, v - prior)
    signal = xp.sqrt(_divide(xp.maximum(spread - noise, 0), spread))
    return prior + groups.expand_domains(signal) * (v - prior)


def _compute_stratum_moments(groups: _Grouping, v: Any) -> tuple[Any, Any]:
    """Return the mean and half the variance of each stratum's sum of squares."""
    t, share = groups.scale * v, groups.share
    total, squares = groups.sum_by_stratum(t), groups.sum_by_stratum(t * t)
    return (1 - share) * total, (1 - 2 * share) * squares + (share * total) ** 2


def _compute_fit_effects(
    groups: _Grouping, v: Any, h: Any, is_fitted: Any
) -> tuple[Any, Any]:
    """Return the change in those moments if h times the sum of errors is subtracted.

    The unit totals then have the covariance diag(v) + added added' - removed removed'.
    """
    dot, root_total = groups.sum_products, groups.xp.sqrt(groups.sum_units(v))
    removed = v * groups.expand_domains(_divide(1.0 * is_fitted, root_total))
    added = h * groups.expand_domains(is_fitted * root_total) - removed
    added, removed = groups.root_scale * added, groups.root_scale * removed
    added_centred, removed_centred = groups.centre(added), groups.centre(removed)
    gain, loss = dot(added, added_centred), dot(removed, removed_centred)
    return gain - loss, (
        2 * dot(groups.scale * v, added_centred**2 - removed_centred**2)
        + (gain**2 + loss**2 - 2 * dot(added, removed_centred) ** 2)
    )


@cache
def _tabulate_t_quantiles() -> tuple[np.ndarray, np.ndarray]:
    """Return a grid of 1 / df, and the logarithm of t's 0.975 quantile on it."""
    reciprocals = np.linspace(0, 1, 1000)
    with np.errstate(divide="ignore"):
        return reciprocals, np.log(stdtrit(1 / reciprocals, 0.975))


def compute_effective_df(df: Any, bias: Any = 1.0, design_df: Any = 0.0) -> Any:
    """Compute the df to use with an unchanged standard error, in NumPy or JAX.

    Parameters
    ----------
    df
        Satterthwaite's degrees of freedom of the variance estimator.
    bias
        Its expectation divided by the true variance. The result is the df whose 95%
        t quantile is that of `df` divided by the square root of `bias`.
    design_df
        The design's count. If positive, it is returned unless the interval would be at
        least 5% wider than with it, or the count's would be at least 20% wider.

    Returns
    -------
    array
        Degrees of freedom of at least 1.

    Examples
    --------
    >>> compute_effective_df(np.array([40.0, 5.0]), design_df=56).round(1)
    array([56.,  5.])
    """
    xp = get_namespace(df, bias, design_df)
    reciprocals, log_quantiles = _tabulate_t_quantiles()

    def compute_log_quantile(df: Any) -> Any:
        return xp.interp(1 / xp.maximum(df, 1e-3), reciprocals, log_quantiles)

    effective = compute_log_quantile(df) - xp.log(xp.maximum(bias, 1e-12)) / 2
    widening = effective - compute_log_quantile(design_df)
    is_close = (widening < np.log(_MAX_WIDENING)) & (-widening < np.log(_MAX_NARROWING))
    reciprocal = xp.maximum(xp.interp(effective, log_quantiles, reciprocals), 1e-12)
    # Without a finite alternative, no count is too wide.
    is_kept = (design_df > 0) & (is_close | ((widening < 0) & (df > 1e9)))
    return xp.where(is_kept, design_df, 1 / reciprocal)
