"""Direct standardisation of means and shares."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.ops import segment_sum

from jaxsurvey.core.errors import DataError, SurveyError, format_values
from jaxsurvey.core.padding import pad
from jaxsurvey.core.precision import float64
from jaxsurvey.designs.controls import check_total
from jaxsurvey.designs.design import Design
from jaxsurvey.designs.domains import Domains
from jaxsurvey.designs.labelling import ShareEstimate, label_estimates
from jaxsurvey.designs.selection import Selection, is_binary, list_variables
from jaxsurvey.designs.size_limits import check_derivative_count
from jaxsurvey.designs.variance import estimate_variance
from jaxsurvey.tables.estimate import Estimate
from jaxsurvey.tables.frames import format_key


def compute_standardized_means(weights: Any, data: Any) -> tuple[Any, bool]:
    """Compute the sum over classes of standard share times mean, by domain.

    `data` holds the values, with the axes (variable, row); each row's cell;
    and the standard shares, with the axes (domain, class).
    """
    y, cell, shares = data

    def sum_cells(values: Any) -> Any:
        totals = segment_sum(values.T, cell, shares.size).T
        return totals.reshape(-1, *shares.shape)

    sizes = sum_cells(weights)
    means = sum_cells(weights * y) / jnp.where(sizes == 0, 1.0, sizes)
    is_empty = ((sizes == 0) & (shares > 0)).any(-1)
    return jnp.where(is_empty, jnp.nan, (means * shares).sum(-1)), True


def _encode_standard(standard: Any, classes: pd.Index) -> np.ndarray:
    """Return the standard share of each of the sample's `classes`."""
    if not isinstance(standard, Mapping | pd.Series):
        raise SurveyError(
            "`standard` must map each level of `over` to its size in the standard "
            f"population, not be a {type(standard).__name__}."
        )
    sizes = {
        format_key(level): check_total(f"standard[{level!r}]", size)
        for level, size in standard.items()
    }
    if len(sizes) < len(standard):
        raise SurveyError("`standard` gives a level twice.")
    if min(sizes.values(), default=0) < 0 or not any(sizes.values()):
        raise SurveyError(f"`standard` needs sizes of 0 or more, not all 0: {sizes}.")
    names = list(map(format_key, classes))
    if absent := [name for name in names if name not in sizes]:
        raise DataError(
            f"`standard` lacks the levels {format_values(absent)}, which `over` has. "
            "Add them, with a size of 0 to leave them out."
        )
    if empty := [name for name, size in sizes.items() if size and name not in names]:
        raise DataError(
            f"The standardisation cells {format_values(empty)} are empty: `standard` "
            "has these levels, but no row used does. Merge them with other levels."
        )
    return np.array([sizes[name] for name in names]) / sum(sizes.values())


def _format_cells(mask: np.ndarray, domains: Domains, classes: pd.Index) -> str:
    def format_level(levels: pd.Index, index: int) -> str:
        return f"{', '.join(map(str, levels.names))} = {format_key(levels[index])}"

    return format_values(
        format_level(classes, index)
        + (
            ""
            if domains.levels is None
            else f" in {format_level(domains.levels, domain)}"
        )
        for domain, index in zip(*np.nonzero(mask), strict=True)
    )


@float64
def standardize_mean(
    design: Design,
    y: Any,
    *,
    over: Any,
    standard: Mapping[Any, float] | pd.Series,
    by: Any = None,
    missing: str = "error",
) -> Estimate:
    """Estimate the mean that each domain would have with a standard composition.

    The estimate is the sum over the classes a of P_a times the domain's mean in class
    a, where P is `standard` scaled to sum to one. P is treated as known.

    Parameters
    ----------
    y, by, missing
        As for `mean`. With several variables, rows must have all of them.
    over
        The column or columns that define the classes, such as age groups.
    standard
        The size or share of each class in the standard population, by level; by tuple
        of levels if `over` has several columns.

    Returns
    -------
    Estimate
        Standardised means. If every variable is binary, intervals are on the logit
        scale.

    Raises
    ------
    DataError
        If a domain has no row in a class whose standard size is positive, or
        `standard` lacks a class of the sample.

    Examples
    --------
    >>> design = Design({"y": [1, 3, 9, 11], "age": ["young"] * 2 + ["old"] * 2})
    >>> standard = {"young": 75, "old": 25}
    >>> standardize_mean(design, "y", over="age", standard=standard).estimate.item()
    4.0
    """
    selection = Selection(design, missing)
    for each in list_variables(y):
        table, name = selection.resolve(each, "y")
        selection.require(table, [name])
    selection.domains(by)  # drops the rows without a domain before classes are listed
    classes, domains = selection.domains(over), selection.domains(by)
    if classes.levels is None or classes.codes is None:
        raise SurveyError("`over` must name at least one column.")
    design = selection.design
    variables = selection.variables(y)
    row_mask = selection.inside
    check_derivative_count(
        design, len(variables), "Standardise fewer variables at once."
    )
    shares = _encode_standard(standard, classes.levels)
    if domains.count * np.count_nonzero(shares) > row_mask.sum():
        raise DataError(
            f"Some standardisation cells are empty: {domains.count:,} domains times "
            f"{classes.count:,} classes exceed the rows used. Merge levels."
        )

    cell = classes.codes.astype(np.int64)
    if domains.codes is not None:
        cell += domains.codes.astype(np.int64) * classes.count
    cell_count = domains.count * classes.count
    row_counts = np.bincount(cell[row_mask], minlength=cell_count).reshape(
        domains.count, -1
    )
    if (is_empty := (row_counts == 0) & (shares > 0)).any():
        cells = _format_cells(is_empty, domains, classes.levels)
        raise DataError(
            f"The standardisation cells {cells} are empty. Merge levels of `over`, or "
            "leave out those domains."
        )
    if (is_single := (row_counts == 1) & (shares > 0)).any():
        selection.notes.append(
            "These cells have one row, and add nothing to the standard error: "
            f"{_format_cells(is_single, domains, classes.levels)}."
        )

    rows = design.weighting.rows
    values = np.array([np.where(row_mask, each.values, 0.0) for each in variables])
    is_share = is_binary(values)
    sizes = np.bincount(cell, np.abs(design.weighting.weights) * row_mask, cell_count)
    factors = np.tile(shares, domains.count) / np.where(sizes == 0, 1.0, sizes)
    record = estimate_variance(
        design,
        compute_standardized_means,
        (pad(values, rows, 0), pad(cell, rows, 0), np.tile(shares, (domains.slots, 1))),
        row_mask=row_mask,
        domains=domains,
        loadings=[factors[cell] * row_mask] * len(variables),
        allow_for_skewness=not is_share,
    )
    labels = [each.label for each in variables]
    title = f"Mean, standardised over {', '.join(map(str, classes.levels.names))}"
    result_type = ShareEstimate if is_share else Estimate
    return label_estimates(result_type, selection, domains, record, labels, title)
