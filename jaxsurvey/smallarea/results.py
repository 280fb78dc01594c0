"""Labelled results of small area models, with their checks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure
lazy from scipy.special import ndtri

from jaxsurvey.core.errors import (
    ConvergenceError,
    SurveyError,
    check_choice,
    check_count,
    check_seed,
)
from jaxsurvey.core.execution import create_key
from jaxsurvey.core.mcmc import Diagnostics
from jaxsurvey.core.precision import float64
from jaxsurvey.core.status import Status
from jaxsurvey.smallarea import arrays, hypothesis_tests
from jaxsurvey.smallarea.encoding.tables import Labels
from jaxsurvey.smallarea.likelihood.area_model import AreaModel
from jaxsurvey.smallarea.likelihood.model import FittedParameters
from jaxsurvey.smallarea.plots import plot_diagnostics
from jaxsurvey.smallarea.scales import SCALES
from jaxsurvey.tables import formulas, outcomes
from jaxsurvey.tables.estimate import Coefficients, LazyCovariance, Tabular
from jaxsurvey.tables.parameters import Variances


def check_replicates(replicates: Any) -> int:
    return check_count("replicates", replicates, 2, 100_000)


def check_status(
    status: Any, labels: Labels, x: np.ndarray, row_mask: np.ndarray, remedy: str = ""
) -> None:
    """Raise unless `status` is OK. `row_mask` marks the fitted rows of `x`."""
    if status == Status.OK:
        return
    names = labels.encoder.names
    rank_error = formulas.find_redundancy_error(x[row_mask > 0].T[: len(names)], names)
    message = f"{labels.title} has no finite fit. {remedy}".strip()
    error = rank_error or ConvergenceError(message)
    vars(error)["status"] = Status.SINGULAR if rank_error else Status(int(status))
    raise error


class SimulatedTest(Tabular):
    """A test whose p-value is the statistic's rank among draws under the null.

    Attributes
    ----------
    statistic, pvalue, null
        The observed statistic, its p-value, and the draws.
    table
        The counts or shares behind the statistic, if it has any.
    """

    def __init__(
        self, title: str, statistic: Any, null: Any, table: pd.DataFrame | None = None
    ) -> None:
        self.title, self.statistic, self.table = title, float(statistic), table
        if np.isnan(self.statistic):
            raise ConvergenceError(f"{title}: a model that it needs has no finite fit.")
        is_failed = np.isnan(null)
        self.null = np.asarray(null)[~is_failed]
        extreme_count = (self.null >= self.statistic).sum()
        self.pvalue = float((1 + extreme_count) / (1 + len(self.null)))
        if is_failed.any():
            self.notes = [f"{is_failed.sum()} draws failed, and were left out."]

    def to_frame(self) -> pd.DataFrame:
        row = {"statistic": self.statistic, "pvalue": self.pvalue}
        return pd.DataFrame([row | {"draws": len(self.null)}])


class SmallAreaFit(Coefficients):
    """The coefficients of a small area model, and its predictions.

    Attributes
    ----------
    areas
        Each area's `prediction`, `mse`, 95% limits `lower` and `upper`, and `status`.
    variances
        The variance components.
    loglik
        The log-likelihood.
    reference_levels
        The reference level of each categorical predictor.
    event
        For a binary outcome with labels, the label whose share is predicted.
    """

    event: Any = None

    def __init__(
        self,
        labels: Labels,
        areas: arrays.AreaEstimates,
        fitted: FittedParameters,
        df: Any,
        failed_replicate_count: Any = 0,
        notes: Sequence[str] = (),
    ) -> None:
        index, encoder = labels.areas.labels, labels.encoder
        columns = {name: each[: len(index)] for name, each in areas._asdict().items()}
        self.areas = pd.DataFrame(columns | labels.area_columns, index)
        self.variances = pd.Series(
            fitted.variances, labels.component_names, name="variance"
        )
        self.loglik = float(fitted.loglik)
        self.reference_levels = encoder.reference_levels
        self._terms = encoder.terms
        notes = [*labels.notes, *notes]
        notes += outcomes.describe_levels(encoder, "binomial", *labels.outcome)
        if (levels := labels.outcome[1]) is not None:
            self.event = levels[1]
        if failed_replicate_count:
            notes.append(
                f"{failed_replicate_count} bootstrap replicates failed, and were left "
                "out."
            )
        notes += [
            f"The {name} variance is zero, on its boundary."
            for name, variance in zip(
                labels.component_names, fitted.variances, strict=True
            )
            if variance == 0
        ]
        status = labels.area_columns["status"]
        counts = {s: (status == s).sum() for s in ("sampled", "censored", "unsampled")}
        summary = ", ".join(
            f"{count:,} {name}" for name, count in counts.items() if count
        )
        notes.append(f"Areas: {summary}. See `.areas`.")
        matrix, fixed = labels.uncentering_matrix, slice(len(encoder.names))
        super().__init__(
            pd.Series(matrix @ fitted.beta[fixed], encoder.names),
            LazyCovariance.from_covariance(
                matrix @ fitted.cov[fixed, fixed] @ matrix.T
            ),
            df=float(df),
            residual=True,
            title=labels.title,
            notes=notes,
        )

    def _places(self, label: Any) -> list[int]:
        return self._terms.get(str(label)) or super()._places(label)

    @property
    def on_boundary(self) -> bool:
        """Whether a variance component is estimated as zero."""
        return bool((self.variances == 0).any())


class LinearSmallAreaFit(SmallAreaFit):
    """The result of `fay_herriot` or `nested_error`.

    Attributes
    ----------
    effects, conditional_variances
        Each area's predicted effect, and its variance at known parameters.
    components, information
        The variance components with their errors, and the information about them.
    deviance
        Minus twice the log-likelihood that was maximised.
    predictive_checks, diagnostics
        For a Bayesian fit, predictive p-values, and diagnostics of the draws.
    """

    diagnostics: Diagnostics | None = None
    predictive_checks: pd.Series | None = None

    def __init__(
        self,
        labels: Labels,
        specification: arrays.Specification,
        x: np.ndarray,
        result: arrays.LinearEstimates,
    ) -> None:
        model, fitted, point = (
            replace(result.model, x=x),
            result.fitted,
            result.linearization,
        )
        remedy = ""
        if point is not None:
            remedy = (
                "The direct estimates in a group of areas may all lie at a bound. "
                "Merge levels, or use another `scale`."
            )
        elif result.likelihood_fit.ok:
            remedy = "The posterior is improper: use fewer area-level predictors."
        row_mask = model.sampled if isinstance(model, AreaModel) else model.present
        check_status(result.status, labels, x, row_mask, remedy)
        self._model, self._y, self._fitted = model, result.y, result.likelihood_fit
        self._area_table = labels.areas.table
        self._bounds = (
            (0, 1) if specification.is_share else SCALES[specification.scale].bounds
        )
        index, names, notes = labels.areas.labels, labels.component_names, []
        if point is not None and point.is_penalized:
            notes.append(
                "A group of areas has shares of only 0 or 1, so the coefficients have "
                "Firth's penalty."
            )
        direct = labels.area_columns["direct"]
        if np.nanmin(direct) >= 0 > result.areas.prediction[: len(index)].min():
            notes.append(
                "Some predictions are negative, although no direct estimate is. For "
                'shares or amounts, use `fay_herriot` with scale="logit" or "log".'
            )
        if point is not None and point.smoothed_variances is not None:
            known = labels.area_columns["direct_variance"]
            smoothed = point.smoothed_variances[: len(index)] + 0 * known
            labels = labels._replace(
                area_columns=labels.area_columns | {"direct_variance": smoothed}
            )
        super().__init__(
            labels,
            result.areas,
            fitted,
            result.df,
            result.failed_replicate_count,
            notes,
        )
        self.effects = pd.Series(result.predictions.effects[: len(index)], index)
        self.conditional_variances = pd.Series(
            result.predictions.leading[: len(index)], index
        )
        self.information = pd.DataFrame(fitted.information, names, names)
        self.deviance = float(fitted.deviance)
        draws, covariance = None, np.linalg.pinv(fitted.information, 1e-30)
        if (posterior := result.posterior) is not None:
            draws = pd.DataFrame(posterior.variances, columns=names)
            covariance = draws.cov().to_numpy()
            # The draws are independent, so every one of them is effective.
            self.diagnostics = Diagnostics(float(posterior.r_hat), float(len(draws)), 0)
            self.predictive_checks = pd.Series(
                posterior.checks, arrays.CHECKED, name="pvalue"
            )
        self.components = Variances(
            self.variances,
            LazyCovariance.from_covariance(covariance),
            title="Variances",
        )
        self.components.draws = draws

    def benchmark(self, total: float, size: Any) -> pd.DataFrame:
        """Adjust the predictions so that they add up to a known total.

        Each area moves in proportion to its size times its MSE, but not beyond the
        range of its scale. Its MSE gains the square of the move.

        Parameters
        ----------
        total
            The total of `size` times the prediction.
        size
            A column of the area table, or one value for each area.

        Returns
        -------
        pandas.DataFrame
            The adjusted `areas`, without intervals.

        Raises
        ------
        SurveyError
            If no predictions within the range reach `total`.
        """
        table, name = self._area_table.resolve(size, "size")
        sizes = table.positive(name)
        if not isinstance(total, Real) or not np.isfinite(total):
            raise SurveyError(f"`total` must be a finite number, not {total!r}.")
        original, mse = (self.areas[each].to_numpy() for each in ("prediction", "mse"))
        prediction, rates = original, sizes * np.maximum(mse, 0)
        while rates.any():
            moved = prediction + rates * (total - sizes @ prediction) / (sizes @ rates)
            prediction = np.clip(moved, *self._bounds)
            if (prediction == moved).all():
                return self.areas.drop(columns=["lower", "upper"]).assign(
                    prediction=prediction, mse=mse + (prediction - original) ** 2
                )
            rates = rates * (prediction == moved)
        raise SurveyError(
            f"Predictions within {list(self._bounds)} cannot reach total={total}; the "
            f"nearest is {sizes @ prediction:g}. Check `total` and `size`."
        )

    def _run_bootstrap_test(
        self,
        statistic: Callable[..., Any],
        model: Any,
        null: FittedParameters,
        option: Any,
        replicates: int,
        seed: int,
    ) -> tuple[Any, Any]:
        key, count = create_key(check_seed(seed)), check_replicates(replicates)
        return statistic(model, self._y, option), arrays.bootstrap_statistic(
            statistic, key, model, self._y, null, option, count
        )

    @property
    def _threshold(self) -> Any:
        return getattr(self._model, "threshold", None)

    @float64
    def variance_test(
        self, component: str = "area", *, replicates: int = 999, seed: int = 1
    ) -> SimulatedTest:
        """Test that a variance component is zero, by a likelihood ratio.

        The likelihood is restricted unless the model has a threshold. The null
        distribution is exact for one component in up to 2,000 areas, and otherwise
        bootstrapped.

        Parameters
        ----------
        component
            "area" or "spline".
        replicates, seed
            The size of any bootstrap, and the seed of the null draws.

        Returns
        -------
        SimulatedTest
        """
        names = [name for name in self.variances.index if name != "residual"]
        check_choice("component", component, names)
        free, model = 1.0 * (np.array(names) != component), self._model
        if not isinstance(model, AreaModel):
            model = replace(model, reml=True, weights=None)
        elif model.threshold is None:
            model = replace(model, method="reml")
        title = f"Test of the {component} variance"
        statistic = hypothesis_tests.compute_likelihood_ratio
        area_count = (self.areas["status"] == "sampled").sum()
        is_small = area_count <= hypothesis_tests.MAX_AREAS_FOR_EXACT_NULL
        if len(names) == 1 and self._threshold is None and is_small:
            draws = hypothesis_tests.sample_exact_null(model, check_seed(seed))
            return SimulatedTest(title, statistic(model, self._y, free), draws)
        null = hypothesis_tests.fit_null(model, self._y, free)
        return SimulatedTest(
            title,
            *self._run_bootstrap_test(statistic, model, null, free, replicates, seed),
        )

    @float64
    def cell_frequency_test(
        self, cells: int = 5, *, replicates: int = 999, seed: int = 1
    ) -> SimulatedTest:
        """Compare the outcomes' shares in cells with those of the fitted model.

        Parameters
        ----------
        cells
            The number of cells, which have about equal fitted probabilities.
        replicates, seed
            The size and the seed of the bootstrap.

        Returns
        -------
        SimulatedTest
            Its `table` has the observed and the expected shares.

        Raises
        ------
        SurveyError
            For a model with a spline, or a truncated one.
        """
        model, cells = self._model, check_count("cells", cells, 2, 100)
        if "spline" in self.variances or getattr(model, "method", "") == "truncated":
            raise SurveyError(
                "`cell_frequency_test` is not for splines or truncated fits."
            )
        mean, variance, mask = hypothesis_tests.compute_marginal_moments(
            model, self._fitted
        )
        deviation = np.sqrt(mean[mask].var() + variance[mask].mean())
        cuts = mean[mask].mean() + deviation * ndtri(np.arange(1, cells) / cells)
        if self._threshold is not None:
            cuts = np.unique(np.maximum(cuts, np.max(self._threshold)))
        table = pd.DataFrame(
            np.transpose(hypothesis_tests.compute_cell_shares(model, self._y, cuts)),
            pd.Index([*cuts, np.inf], name="up to"),
            ["observed", "expected"],
        )
        statistic = hypothesis_tests.compute_cell_statistic
        draws = self._run_bootstrap_test(
            statistic, model, self._fitted, cuts, replicates, seed
        )
        return SimulatedTest("Cell-frequency test", *draws, table)

    @float64
    def censoring_test(self, *, replicates: int = 999, seed: int = 1) -> SimulatedTest:
        """Test whether the fit explains which areas are censored, by a score test.

        Parameters
        ----------
        replicates, seed
            The size and the seed of the bootstrap.

        Returns
        -------
        SimulatedTest
            Its `table` compares the censored counts with their expectations.

        Raises
        ------
        SurveyError
            If no area is censored.
        """
        if not (self.areas["status"] == "censored").any():
            raise SurveyError("No area is censored; see `censored_below`.")
        table = pd.DataFrame(
            hypothesis_tests.count_censored_areas(self._model, self._y, self._fitted),
            columns=["areas", "censored", "expected"],
        )
        draws = self._run_bootstrap_test(
            hypothesis_tests.compute_censoring_statistic,
            replace(self._model, method="censored"),
            self._fitted,
            self._model,
            replicates,
            seed,
        )
        return SimulatedTest("Test of the censoring", *draws, table)

    @float64
    def plot(self) -> Figure:
        """Plot residuals, shrinkage and coefficients of variation.

        Returns
        -------
        matplotlib.figure.Figure
        """
        mean, variance, mask = hypothesis_tests.compute_marginal_moments(
            self._model, self._fitted
        )
        if self._threshold is not None:
            mask = mask & (self._y >= self._threshold)
        return plot_diagnostics(
            ((self._y - mean) / np.sqrt(variance))[mask], self.areas
        )
