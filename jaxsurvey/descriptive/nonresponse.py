"""How many nonresponse cells are enough (after Eltinge and Yansaneh 1997)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.ops import segment_sum
from jaxtyping import Array
lazy from matplotlib.figure import Figure

from jaxsurvey.core import linear
from jaxsurvey.core.errors import ConvergenceError, DataError, check_choice, check_count
from jaxsurvey.core.execution import jit
from jaxsurvey.core.families import Family
from jaxsurvey.core.linear import Regression
from jaxsurvey.core.padding import pad
from jaxsurvey.core.precision import float64
from jaxsurvey.descriptive.arrays import sorted_quantile
from jaxsurvey.designs.design import Design, convert_to_design
from jaxsurvey.designs.variance import estimate_variance
from jaxsurvey.tables import formulas
from jaxsurvey.tables.estimate import Estimate


@dataclass(frozen=True)
class _CellMeans:
    """The adjusted mean for each number of cells, with the model and cuts refitted."""

    counts: tuple[int, ...]
    on: str

    def cells(
        self, weights: Array, data: tuple[Array, ...]
    ) -> tuple[Array, list[Array], Array]:
        x, responded, y, used = data
        weights, start = weights * used, jnp.zeros(len(x))
        response = linear.fit(
            Family.named("binomial"), start, Regression(x, responded), weights
        )
        score = response.theta @ x
        chance = jax.nn.sigmoid(score)
        if self.on == "prediction":
            outcome = linear.fit(
                Family.named("gaussian"), start, Regression(x, y), weights * responded
            )
            score = outcome.theta @ x
        order = jnp.argsort(score)
        cuts = [
            sorted_quantile(score[order], weights[order], jnp.arange(1, k) / k)
            for k in self.counts
        ]
        return chance, [(score[:, None] > each).sum(1) for each in cuts], response.ok

    def __call__(self, weights: Array, data: tuple[Array, ...]) -> tuple[Array, Array]:
        _, cells, ok = self.cells(weights, data)
        _, responded, y, used = data
        terms = weights * used * jnp.stack([jnp.ones_like(y), responded, responded * y])
        means = []
        for cell, count in zip(cells, self.counts, strict=True):
            size, answered, total = segment_sum(terms.T, cell, count).T
            means.append(
                jnp.where(size == 0, 0.0, size * total / answered).sum() / size.sum()
            )
        return jnp.stack(means), ok


_cells = jit(_CellMeans.cells, static_argnums=0)
_means = jit(_CellMeans.__call__, static_argnums=0)


class CellComparison(Estimate):
    """The mean for each number of cells. `cells` describes them one by one."""

    cells: pd.DataFrame

    def to_frame(self, level: float = 0.95) -> pd.DataFrame:
        cov = self.cov.to_numpy()
        variance = np.diag(cov) - 2 * cov[-1] + cov[-1, -1]
        return pd.concat([self.estimate, self.se], axis=1).assign(
            difference=self.estimate - self.estimate.iloc[-1],
            difference_se=np.sqrt(np.maximum(variance, 0)),
        )

    def plot(self) -> Figure:  # ty: ignore[incompatible-method-override]
        figure, table = Figure(figsize=(10, 4), layout="constrained"), self.to_frame()
        changes, rates = figure.subplots(1, 2)
        changes.errorbar(
            table.index, table["difference"], 1.96 * table["difference_se"], fmt="o"
        )
        changes.axhline(0, color="grey", linewidth=0.8)
        changes.set(
            xlabel="Number of cells", ylabel="Difference from the finest estimate"
        )
        finest = self.cells.xs(table.index[-1])
        rates.bar(finest.index, finest["response_rate"])
        rates.set(xlabel="Cell", ylabel="Response rate")
        return figure


def _describe(rows: pd.DataFrame) -> dict[str, float]:
    seen = rows[rows["responded"]]
    rate = seen["weight"].sum() / rows["weight"].sum()
    weights = seen["weight"] / seen["weight"].sum()
    mean, corrected = weights @ seen["y"], weights / seen["chance"]
    bias = (
        mean - corrected @ seen["y"] / corrected.sum()
    )  # cov(chance, y) / mean(chance)
    se = np.sqrt(((weights * (seen["y"] - mean)) ** 2).sum())
    facts = {
        "rows": len(rows),
        "respondents": len(seen),
        "response_rate": rate,
        "factor": 1 / rate,
    }
    return facts | {"mean": mean, "bias": bias, "bias_ratio": bias / se}


@float64
def nonresponse_cells(
    design: Design,
    y: str,
    *,
    responded: Any,
    formula: str,
    cells: Sequence[int] = (1, 2, 5, 10),
    on: str = "propensity",
    seed: int = 1,
) -> CellComparison:
    """Compare the mean of `y` under adjustments in more and more cells.

    Cells are equal shares of the fitted response "propensity", or of the outcome's
    "prediction", from the predictors in `formula`. Errors come from a producer's
    replicates or else a bootstrap without finite population corrections, which
    would hide the variance of response.
    """
    check_choice("on", on, ("propensity", "prediction"))
    counts = tuple(
        sorted({check_count("cells", count, maximum=100) for count in cells})
    )
    design = convert_to_design(design)
    table, rows, used = design.table, design.weighting.rows, design.inside
    answered = design.weighting.read_response(responded)[1] & used
    table.raise_if_invalid(
        y, table.get_missing_mask(y) & answered, "has no value for a respondent"
    )
    values = np.where(answered, table.get_numbers(y, allow_missing=True), 0.0)
    encoder, columns = formulas.Encoder.fit(
        formulas.parse_predictors(formula), table, used
    )
    x = formulas.build_centred_matrix(columns, used, rows, encoder.intercept)[0]
    data = x, *(pad(column, rows, 0, float) for column in (answered, values, used))
    estimator, weights = _CellMeans(counts, on), design.weighting.arrays.weights
    means, ok = map(np.asarray, _means(estimator, weights, data))
    if not ok:
        raise ConvergenceError(f"The response model {formula!r} has no finite fit.")
    if np.isnan(means).any():
        raise DataError(
            f"Of {counts[np.isnan(means).argmax()]} cells, one has no respondents. "
            "Use fewer."
        )

    if design.replication is None or design.replication.generator is not None:
        first = replace(
            design.stages[0], correction=np.ones(len(design.stages[0].stratum))
        )
        design = design._with(stages=(first,)).with_replicates(
            "bootstrap", replicates=200, seed=seed, failed="drop"
        )
    # The cuts have no derivative, so the df are those of the respondents' mean.
    residuals = (data[2] - means[:, None]) * data[1]
    record = estimate_variance(
        design,
        estimator,
        data,
        estimate=means,
        derivatives=residuals,
        loadings=[answered] * len(means),
    )
    estimate = pd.Series(means, pd.Index(counts, name="cells"))
    result = CellComparison(estimate, record, title=f"Mean of {y}, in cells of {on}")

    chance, codes = jax.tree.map(
        lambda a: np.asarray(a)[: len(used)], _cells(estimator, weights, data)[:2]
    )
    frame = pd.DataFrame(
        {
            "weight": design.weighting.weights,
            "responded": answered,
            "y": values,
            "chance": chance,
        }
    )
    with np.errstate(all="ignore"):
        described = {
            (count, cell + 1): _describe(members)
            for count, code in zip(counts, codes, strict=True)
            for cell, members in frame[used].groupby(code[used])
        }
    result.cells = pd.DataFrame.from_dict(described, orient="index").rename_axis(
        ["cells", "cell"]
    )
    return result
