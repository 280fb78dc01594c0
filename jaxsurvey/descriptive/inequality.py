"""The Gini coefficient, and the poverty rate at an estimated threshold."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsurvey.core.errors import DataError, positive
from jaxsurvey.core.padding import pad
from jaxsurvey.core.precision import float64
from jaxsurvey.descriptive.arrays import domain_totals, sorted_quantile
from jaxsurvey.designs.derivatives import expand_to_rows
from jaxsurvey.designs.design import Design
from jaxsurvey.designs.domains import Domains
from jaxsurvey.designs.labelling import ShareEstimate, label_estimates
from jaxsurvey.designs.linearisation import Partition
from jaxsurvey.designs.satterthwaite import sum_by
from jaxsurvey.designs.selection import Selection
from jaxsurvey.designs.size_limits import check_derivative_count
from jaxsurvey.designs.variance import estimate_variance
from jaxsurvey.tables.estimate import Estimate


def compute_gini(weights: Any, data: Any) -> tuple[Any, bool]:
    """Compute each domain's Gini coefficient, in one pass over the sorted rows.

    `data` holds the order of the rows by domain and income, and in that order the
    incomes and the `Partition` into domains.
    """
    order, y, partition = data
    weights, domain, slots = weights[order], partition.domain, partition.slots
    size, income = domain_totals(jnp.stack([weights, weights * y]), domain, slots)
    preceding = expand_to_rows(jnp.cumsum(size) - size, domain)
    midranks = jnp.cumsum(weights) - preceding - weights / 2
    ranked_income = domain_totals((weights * y * midranks)[None], domain, slots)
    gini = 2 * ranked_income / jnp.where(income > 0, size * income, 1.0) - 1
    gini = jnp.where(jnp.abs(gini) > 1e-12, gini, 0.0)  # equal incomes, up to rounding
    return jnp.where(income > 0, gini, jnp.nan), True


@float64
def estimate_gini(
    design: Design, y: Any, *, by: Any = None, missing: str = "error"
) -> Estimate:
    """Estimate the Gini coefficient: half the relative mean absolute difference.

    This is Eurostat's form, which does not depend on the scale of the weights::

        G = sum_i sum_j w_i w_j |y_i - y_j| / (2 sum_i w_i sum_i w_i y_i)

    Parameters
    ----------
    y
        Income: a numeric column, an expression or values.
    by, missing
        As for `mean`.

    Returns
    -------
    Estimate
        One coefficient for each domain; NaN if its total income is not positive.
        Intervals are on the logit scale, unless negative incomes lift G to 1 or more.

    Raises
    ------
    DataError
        If `y` is not numeric.

    Examples
    --------
    >>> estimate_gini(Design({"y": [0, 0, 0, 8]}), "y").estimate.item()
    0.75
    """
    selection = Selection(design, missing)
    name, values = selection.resolve(y, "y")[1], selection.get_numbers(y, "y")
    domains, rows = selection.domains(by), selection.design.weighting.rows
    order, domain = np.argsort(values), None
    if domains.codes is not None:
        order = order[np.argsort(domains.codes[order], stable=True)]
        domain = pad(domains.codes[order], rows, domains.count - 1)
    sorted_values = pad(values[order], rows, 0)
    order = np.append(order, np.arange(len(order), rows))
    record = estimate_variance(
        selection.design,
        compute_gini,
        (order, sorted_values, Partition(domain, (), domains.slots)),
        row_mask=selection.inside,
        domains=domains,
    )
    if negative_count := np.count_nonzero(values[selection.inside] < 0):
        selection.notes.append(
            f"Rows with a negative {name!r}, included: {negative_count:,}."
        )
    return label_estimates(
        Estimate,
        selection,
        domains,
        record,
        [name],
        "Gini coefficient",
        "The total is not positive",
        interval_scale="identity" if (record.estimate >= 1).any() else "logit",
    )


class PovertyLine(NamedTuple):
    """A threshold, linearised in the weights through the median's estimating equation.

    `score` is each row's term in that equation, `score_total` its weighted total in the
    sample, and `slope` the threshold's derivative in the total's weighted mean.
    """

    threshold: Any
    score: Any
    score_total: Any
    slope: Any
    bandwidth: Any


def _compute_kernel(y: Any, at: Any, bandwidth: Any) -> Any:
    xp = y.__array_namespace__()
    return xp.exp(-(((y - at) / bandwidth) ** 2) / 2) / (bandwidth * (2 * np.pi) ** 0.5)


def locate_poverty_line(
    weights: Any, y: Any, median_fraction: Any, bandwidth: Any = None
) -> PovertyLine:
    """Find and linearise `median_fraction` times the median, in NumPy or JAX.

    The density at the median is a Gaussian kernel estimate. The default `bandwidth` is
    Silverman's, at Kish's effective sample size.
    """
    xp, size = y.__array_namespace__(), weights.sum()
    order, levels = xp.argsort(y), xp.asarray([0.25, 0.5, 0.75])
    lower, median, upper = sorted_quantile(y[order], weights[order], levels)
    if bandwidth is None:
        scale = xp.sqrt(xp.abs(weights @ (y - weights @ y / size) ** 2 / size))
        scale = xp.where(
            upper > lower, xp.minimum(scale, (upper - lower) / 1.34), scale
        )
        bandwidth = 0.9 * scale * (size**2 / (weights @ weights)) ** -0.2
        bandwidth = xp.maximum(bandwidth, 1e-9 * xp.abs(median) + 1e-100)
    density = weights @ _compute_kernel(y, median, bandwidth) / size
    score = (y <= median) - 0.5
    slope = -median_fraction / density
    return PovertyLine(
        median_fraction * median, score, weights @ score, slope, bandwidth
    )


def compute_threshold(weights: Any, line: PovertyLine) -> tuple[Any, bool]:
    """Compute the threshold to first order, which a jackknife can use too."""
    change = (weights @ line.score - line.score_total) / weights.sum()
    return line.threshold + line.slope * change, True


def compute_poverty_rates(weights: Any, data: Any) -> tuple[Any, bool]:
    """Compute each domain's rate, moved by its density times the threshold's change.

    `data` holds the `PovertyLine`, whether each row is poor, each row's domain (-1 if
    it has none), and each domain's income density at the threshold.
    """
    line, is_poor, domain, densities = data
    values = jnp.stack([weights * is_poor, weights])
    poor, size = domain_totals(values, domain, len(densities))
    rates = poor / jnp.where(size == 0, 1.0, size)
    shift = compute_threshold(weights, line)[0] - line.threshold
    return jnp.where(size == 0, jnp.nan, rates + densities * shift), True


class PovertyRate(ShareEstimate):
    """Poverty rates by domain. `threshold` is the estimate of their poverty line."""

    threshold: Estimate


@float64
def estimate_poverty_rate(
    design: Design,
    y: Any,
    *,
    median_fraction: float = 0.6,
    by: Any = None,
    bandwidth: float | None = None,
    missing: str = "error",
) -> PovertyRate:
    """Estimate the share whose income is at most a fraction of the median.

    The standard error includes that of the estimated threshold. Replicates move the
    threshold by its linearisation, since a jackknife of a median is inconsistent.

    Parameters
    ----------
    y
        Income: a numeric column, an expression or values.
    median_fraction
        The threshold as a fraction of the median. For a known threshold, use
        `proportion` with an expression such as "income <= 9000".
    by
        Domains, which share the threshold of all rows in the design's subset.
    bandwidth
        Of the Gaussian kernel for the income density, in the units of `y`. It affects
        only standard errors. By default Silverman's rule at the effective sample size.
    missing
        As for `mean`.

    Returns
    -------
    PovertyRate
        Rates with logit intervals, and the estimated `threshold`.

    Raises
    ------
    DataError
        If `y` is not numeric, or its median is not positive.

    References
    ----------
    Deville (1999), Survey Methodology 25, 193-203.

    Examples
    --------
    >>> rate = estimate_poverty_rate(Design({"y": [1, 8, 10, 12, 30]}), "y")
    >>> rate.estimate.round(6).item(), rate.threshold.estimate.round(6).item()
    (0.2, 6.0)
    """
    median_fraction = positive("median_fraction", median_fraction)
    bandwidth = None if bandwidth is None else positive("bandwidth", bandwidth)
    selection = Selection(design, missing)
    name, values = selection.resolve(y, "y")[1], selection.get_numbers(y, "y")
    design, row_mask = selection.design, selection.inside
    domains, rows = selection.domains(by), design.weighting.rows
    check_derivative_count(design, domains.count, "Use fewer domains at once.")
    weights = design.weighting.weights * row_mask
    line = locate_poverty_line(weights, values, median_fraction, bandwidth)
    if not line.threshold > 0:
        raise DataError(
            f"The median of {name!r} is {line.threshold / median_fraction:g}, but a "
            "relative poverty line needs a positive one."
        )

    weights = weights * selection.inside
    kernel = _compute_kernel(values, line.threshold, line.bandwidth)
    poor_mask = values <= line.threshold * (1 + 1e-12)
    size, kernel_total = sum_by(
        np.array([weights, weights * kernel]), domains.codes, domains.count
    )
    domain = None
    if domains.codes is not None:
        domain = pad(np.where(selection.inside, domains.codes, -1), rows, -1)
    line = line._replace(score=pad(line.score, rows, 0))
    data = line, pad(poor_mask, rows, 0), domain, kernel_total / size
    record = estimate_variance(
        design, compute_poverty_rates, data, row_mask=row_mask, allow_for_skewness=False
    )
    # Each rate depends on every row, but its own rows must span two sampled units.
    counts = domains.count_units(selection.inside)
    record.row_count, record.is_single_unit = counts.row_count, counts.is_single_unit
    title = f"Share with {name} at most {median_fraction:g} of the median"
    title += f" ({line.threshold:,.6g})"
    result = label_estimates(PovertyRate, selection, domains, record, [name], title)
    record = estimate_variance(design, compute_threshold, line, row_mask=row_mask)
    result.threshold = label_estimates(
        Estimate, selection, Domains(design), record, [name], "Poverty threshold"
    )
    return result
