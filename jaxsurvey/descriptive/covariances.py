"""Population variances, covariances and correlations."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import lax

from jaxsurvey.core.errors import SurveyError
from jaxsurvey.core.padding import pad
from jaxsurvey.core.precision import float64
from jaxsurvey.descriptive.arrays import domain_totals
from jaxsurvey.designs.derivatives import expand_to_rows
from jaxsurvey.designs.design import Design
from jaxsurvey.designs.domains import Domains
from jaxsurvey.designs.labelling import label_estimates
from jaxsurvey.designs.selection import Selection, list_variables
from jaxsurvey.designs.size_limits import check_derivative_count
from jaxsurvey.designs.variance import estimate_variance
from jaxsurvey.tables.estimate import Estimate, compute_limits

MAX_VARIABLES = 30


def compute_covariances(weights: Any, data: Any) -> tuple[Any, bool]:
    """Compute the upper triangle of each domain's covariance matrix, row by row.

    `data` holds the values with the axes (variable, row), each row's domain, and each
    domain's row count n. A covariance is n / (n - 1) times the weighted mean product.
    """
    x, domain, row_counts = data
    sizes = domain_totals(weights[None], domain, len(row_counts))

    def average(values: Any) -> Any:
        totals = domain_totals(weights * values, domain, len(row_counts))
        return totals / jnp.where(sizes == 0, 1.0, sizes)

    # The mean product is stationary in the means, so they need no derivative.
    deviations = x - expand_to_rows(lax.stop_gradient(average(x)), domain)
    first, second = np.triu_indices(len(x))
    products = jnp.stack(
        [deviations[i] * deviations[j] for i, j in zip(first, second, strict=True)]
    )
    covariances = average(products) * row_counts / jnp.maximum(row_counts - 1, 1)
    return jnp.where((sizes == 0) | (row_counts < 2), jnp.nan, covariances), True


def compute_correlation(weights: Any, data: Any) -> tuple[Any, bool]:
    """Compute each domain's correlation of two variables; see `compute_covariances`."""
    x_variance, covariance, y_variance = compute_covariances(weights, data)[0]
    # A constant's deviations from its mean are rounding errors.
    floors = (1e-13 * jnp.abs(data[0]).max(1)) ** 2
    is_defined = (x_variance > floors[0]) & (y_variance > floors[1])
    scale = jnp.sqrt(jnp.where(is_defined, x_variance * y_variance, 1.0))
    correlation = jnp.clip(jnp.where(is_defined, covariance, 0.0) / scale, -1, 1)
    return jnp.where(is_defined, correlation, jnp.nan)[None], True


class Covariances(Estimate):
    """Covariances by pair of variables. Variances have intervals on the log scale."""

    def _limits(self, level: float) -> tuple[Any, Any]:
        estimate, margin = self.estimate.to_numpy(), self._compute_margins(level)
        is_variance = [label[-1] == label[-2] for label in self.estimate.index]
        lower, upper = np.where(
            is_variance & (estimate > 0),
            compute_limits(estimate, margin, "log"),
            compute_limits(estimate, margin),
        )
        return lower, upper


def _encode_variables(
    selection: Selection, variables: Sequence[tuple[Any, str]], by: Any
) -> tuple[list[str], Domains, Any]:
    names = [selection.resolve(*each)[1] for each in variables]
    columns = [selection.get_numbers(*each) for each in variables]
    domains = selection.domains(by)
    x = pad(np.array(columns), selection.design.weighting.rows, 0)
    row_counts = pad(domains.sum_rows(selection.inside), domains.slots, 0, float)
    return names, domains, (x, domains.padded, row_counts)


@float64
def estimate_covariance(
    design: Design, variables: Any, *, by: Any = None, missing: str = "error"
) -> Covariances:
    """Estimate the population variance of each variable, and each pair's covariance.

    A covariance is n / (n - 1) times the weighted mean of (x - mean x)(y - mean y), for
    n sampled rows, as in R's `svyvar`.

    Parameters
    ----------
    variables
        One numeric column or expression, or a list of them.
    by, missing
        As for `mean`. With "drop", rows must have every variable.

    Returns
    -------
    Covariances
        The upper triangle of the matrix, labelled by pair: (x, x), (x, y), (y, y).

    Raises
    ------
    DataError
        If a variable is not numeric.

    Examples
    --------
    >>> design = Design({"x": [1, 2, 3], "y": [2, 6, 4]})
    >>> estimate_covariance(design, ["x", "y"]).estimate.round(6).tolist()
    [1.0, 1.0, 4.0]
    """
    selection = Selection(design, missing)
    inputs = [(each, f"x{i}") for i, each in enumerate(list_variables(variables), 1)]
    if not 1 <= len(inputs) <= MAX_VARIABLES:
        raise SurveyError(f"Name 1 to {MAX_VARIABLES} variables, not {len(inputs)}.")
    pairs = np.triu_indices(len(inputs))
    check_derivative_count(selection.design, len(pairs[0]), "Use fewer variables.")
    names, domains, data = _encode_variables(selection, inputs, by)
    if len(set(names)) < len(names):
        raise SurveyError(f"`variables` must name each variable once, not {names}.")
    record = estimate_variance(
        selection.design,
        compute_covariances,
        data,
        row_mask=selection.inside,
        domains=domains,
    )
    labels = pd.MultiIndex([names, names], pairs)
    return label_estimates(
        Covariances,
        selection,
        domains,
        record,
        labels,
        "Covariance",
        "Fewer than two rows",
    )


@float64
def estimate_correlation(
    design: Design, x: Any, y: Any, *, by: Any = None, missing: str = "error"
) -> Estimate:
    """Estimate Pearson's correlation, with an interval on Fisher's z scale.

    Parameters
    ----------
    x, y
        Numeric columns, expressions or values.
    by, missing
        As for `mean`. With "drop", rows must have both variables.

    Returns
    -------
    Estimate
        One correlation for each domain; NaN where a variable is constant.

    Raises
    ------
    DataError
        If a variable is not numeric.

    Examples
    --------
    >>> design = Design({"x": [1, 2, 3], "y": [2, 6, 4]})
    >>> estimate_correlation(design, "x", "y").estimate.round(6).item()
    0.5
    """
    selection = Selection(design, missing)
    names, domains, data = _encode_variables(selection, [(x, "x"), (y, "y")], by)
    record = estimate_variance(
        selection.design,
        compute_correlation,
        data,
        row_mask=selection.inside,
        domains=domains,
    )
    return label_estimates(
        Estimate,
        selection,
        domains,
        record,
        ["correlation"],
        f"Correlation of {names[0]} and {names[1]}",
        "A variable is constant",
        interval_scale="fisher",
    )
