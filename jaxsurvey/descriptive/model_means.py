"""Population means of a function of a fitted model's parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsurvey.core.errors import DataError
from jaxsurvey.core.execution import jit
from jaxsurvey.core.padding import pad
from jaxsurvey.descriptive.arrays import domain_totals
from jaxsurvey.designs.labelling import label_estimates
from jaxsurvey.designs.selection import Selection
from jaxsurvey.designs.size_limits import check_derivative_count
from jaxsurvey.designs.variance import estimate_variance
from jaxsurvey.tables.estimate import Estimate


@dataclass(frozen=True)
class _FunctionMeans:
    """Domain means of a row function, at parameters that are linear in the weights."""

    problem: Any
    domain_count: int

    def __call__(self, weights: Any, inputs: Any) -> tuple[Any, bool]:
        theta, derivatives, data, domain = inputs
        values = self.problem.rows(theta + derivatives @ weights, data)
        weights = jnp.where(domain >= 0, weights, 0.0)
        weighted = jnp.vstack([weights, jnp.where(domain >= 0, weights * values, 0.0)])
        totals = domain_totals(weighted, domain, self.domain_count)
        return (totals[1:] / totals[0]).T.ravel(), True


@partial(jit, static_argnums=0)
def _find_nonfinite_rows(problem: Any, theta: Any, data: Any) -> Any:
    return ~jnp.isfinite(problem.rows(theta, data)).all(0)


def _list_outputs(
    function: Callable[..., Any], parameters: Any, data: Any
) -> list[str]:
    """Name each number that `function` returns, in JAX's order of flattening."""
    output = jax.eval_shape(function, parameters, *(values[..., 0] for values in data))
    return [
        (jax.tree_util.keystr(path, simple=True, separator=".") or "mean")
        + (str(list(index)) if index else "")
        for path, leaf in jax.tree.leaves_with_path(output)
        for index in np.ndindex(leaf.shape)
    ]


def estimate_function_means(
    fit: Any,
    function: Callable[..., Any],
    problem: Any,
    selection: Selection,
    data: Any,
    by: Any,
) -> Estimate:
    """Average `function`, traced as `problem`, over each domain's selected rows."""
    design = selection.design
    domains = selection.domains(by)
    theta = fit.estimate.to_numpy()
    labels = _list_outputs(function, fit.parameters, data)
    check_derivative_count(
        design, domains.count * len(labels), "Use fewer domains at once."
    )
    row_mask, rows = selection.inside, design.weighting.rows
    is_invalid = _find_nonfinite_rows(problem, theta, data)[: len(row_mask)] & row_mask
    if is_invalid.any():
        row = design.table.format_row(int(is_invalid.argmax()))
        raise DataError(f"At the fitted parameters, `function` is not finite in {row}.")

    # A fit by L-BFGS defers its record.
    influence = getattr(
        fit.covariance_record, "_record", fit.covariance_record
    )._influence
    fit_mask, derivatives = influence.row_masks[0], influence.derivatives
    codes = 0 if domains.codes is None else domains.codes
    record = estimate_variance(
        design,
        _FunctionMeans(problem, domains.count),
        (theta, derivatives, data, pad(np.where(row_mask, codes, -1), rows, -1)),
        row_mask=row_mask | fit_mask,
    )
    # Each mean depends on the fit's rows, but its own must span two sampled units.
    counts = domains.count_units(row_mask)
    record.row_count = counts.row_count.repeat(len(labels))
    record.is_single_unit = counts.is_single_unit.repeat(len(labels))
    title = f"Mean of {getattr(function, '__name__', 'function').strip('<>')}"
    return label_estimates(Estimate, selection, domains, record, labels, title)
