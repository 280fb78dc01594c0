"""The cell-frequency test of a regression (after Jiang, Lahiri and Wu 2001)."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array
lazy from matplotlib.figure import Figure

from jaxsurvey.core import linear
from jaxsurvey.core.errors import SurveyError, check_count
from jaxsurvey.core.execution import jit
from jaxsurvey.core.families import Family
from jaxsurvey.core.linear import Regression
from jaxsurvey.core.newton import solve_symmetric
from jaxsurvey.core.precision import float64
from jaxsurvey.descriptive.arrays import sorted_quantile
from jaxsurvey.descriptive.association import corrected_test
from jaxsurvey.descriptive.regression import GLMFit, dispersion
from jaxsurvey.designs.variance import estimate_variance
from jaxsurvey.tables.estimate import Test


class CellTest(Test):
    """A test whose `cells` hold each cell's observed and expected share."""

    cells: pd.DataFrame

    def plot(self) -> Figure:
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes, cells = figure.subplots(), self.cells
        places = np.arange(len(cells))
        axes.bar(places, cells["expected"], color="lightgrey", label="expected")
        axes.errorbar(
            places, cells["observed"], 1.96 * cells["se"], fmt="o", label="observed"
        )
        axes.set_xticks(places, [f"to {limit:.4g}" for limit in cells.index])
        axes.set(xlabel="Outcome", ylabel="Share", title=f"p = {self.pvalue:.3g}")
        axes.legend()
        return figure


@partial(jit, static_argnums=0)
def _gaps(
    family: Family, theta: Array, data: Regression, weights: Array, cuts: Array
) -> tuple[Array, ...]:
    """Observed and expected shares, and their gap's derivative in the weights."""
    scores = linear.scores(family, theta, data, weights)
    moves = solve_symmetric(
        linear.derivatives(family, theta, data, weights)[2],
        jax.vmap(scores.__getitem__)(jnp.arange(len(scores))),
    )
    used = weights != 0

    def shares(trial: Array) -> Array:
        trial = trial * used
        eta = linear.predictors(
            family, theta + moves @ (trial - weights), data.x, data.offset
        )
        mean = family.mean(jnp.where(used, eta, 1.0))[0]
        expected = family.cdf(
            mean, dispersion(family, mean, data.y, trial), cuts[:, None]
        )
        below = jnp.stack([data.y <= cuts[:, None], expected]) @ trial / trial.sum()
        return jnp.diff(below, prepend=0.0, append=1.0)

    return *shares(weights), jax.jacrev(lambda trial: jnp.subtract(*shares(trial)))(
        weights
    )


@float64
def cell_frequency_test(fit: GLMFit, cells: int | Sequence[float] = 5) -> CellTest:
    """Test a Gaussian, Poisson or Gamma fit by the outcome's share in each cell.

    `cells` is a number of equal shares, or the cut points. The statistic's law
    allows for the design and for the estimated parameters.
    """
    model = fit.model
    if model.family.name not in ("gaussian", "poisson", "gamma"):
        raise SurveyError(
            "The cell-frequency test is for Gaussian, Poisson and Gamma fits."
        )
    used, level = model.weights != 0, model.shift[0]
    y, weights = model.data.y[used], model.weights[used]
    if np.ndim(cells):
        cuts = np.unique(np.asarray(cells, float)) - level
    else:
        count, order = check_count("cells", cells, 2, 100), np.argsort(y)
        cuts = np.unique(
            sorted_quantile(y[order], weights[order], np.arange(1, count) / count)
        )
    if not len(cuts) or cuts[0] < y.min() or cuts[-1] >= y.max():
        raise SurveyError(
            "The first and the last cell must hold a row. Give other cut points."
        )
    observed, expected, values = map(
        np.asarray, _gaps(model.family, fit.theta, model.data, model.weights, cuts)
    )
    record = estimate_variance(
        fit.design,
        row_mask=used[: len(fit.design.table)],
        estimate=observed - expected,
        derivatives=values,
    )
    cov, df = record.covariance(), record.design_df[0]
    found = corrected_test("", ((observed - expected) ** 2).sum(), cov, df)
    test = CellTest("Cell-frequency test", found.statistic, *found.df)
    table = {"observed": observed, "expected": expected, "se": np.sqrt(np.diag(cov))}
    test.cells = pd.DataFrame(table, pd.Index([*(cuts + level), np.inf], name="up to"))
    return test
