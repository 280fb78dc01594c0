"""Labelled results: participation fits and means from two samples."""

from typing import Any

import numpy as np
import pandas as pd

from jaxsurvey.core.errors import warn
from jaxsurvey.core.execution import jit
from jaxsurvey.core.mcmc import Diagnostics, rescaled
from jaxsurvey.core.precision import float64
from jaxsurvey.designs.independent_rows import compute_moment_df
from jaxsurvey.designs.satterthwaite import compute_effective_df
from jaxsurvey.nonprob.diagnostics import ParticipationDiagnostics
from jaxsurvey.nonprob.intervals import IntervalShape, compute_mean_limits
from jaxsurvey.nonprob.model import FittedModel
from jaxsurvey.nonprob.weighting import get_participation_step
from jaxsurvey.tables.estimate import (
    Coefficients,
    Estimate,
    LazyCovariance,
)
from jaxsurvey.tables.outcomes import describe_levels
from jaxsurvey.tables.parameters import Drawn

_MAX_SIZE_RATIO = 2.0  # between the two samples' estimates of the population's size
_rescale_draws = jit(rescaled)


class ParticipationFit(Coefficients):
    """The coefficients of a participation model.

    Attributes
    ----------
    design
        The weighted volunteers, for any estimator.
    population_size, reference_size
        The sums of the volunteers' and of the reference's weights.
    aic, loglik
        The design-adjusted AIC and the log-likelihood; NaN for "calibrated".
    reference_model
        The coefficients of log(1 / pi_r - 1), if ILR models it.
    path
        After `select`, every model that was fitted, with its AIC.
    """

    path: pd.DataFrame | None = None

    def __init__(
        self, fitted: FittedModel, weighting: FittedModel | None = None
    ) -> None:
        """`weighting` gives the weights, if they come from another model."""
        model, solution, _, *covariances = fitted
        self._weighting = weighting = weighting or fitted
        self._matrices, self.method = model.matrices, model.method
        self.aic = fitted.compute_aic()
        self.loglik = np.nan if self.method == "calibrated" else float(solution.loglik)
        rates = model.rate_matrices
        self.reference_model = rates and pd.Series(
            rates.uncentring_matrix @ np.asarray(solution.gamma), rates.names
        )
        samples, volunteers = model.samples, model.samples.volunteers
        self.design = volunteers.self_selected(
            volunteers.weighting.after(
                f"participation ({weighting.model.method})", weighting.arrays
            ),
            1 - weighting.arrays.sources[0].scale[: len(volunteers.table)],
            samples.reference,
        )
        self.population_size = float(weighting.arrays.weights.sum())
        self.reference_size = float(weighting.get_reference_weights().sum())

        uncentring, mask = model.matrices.uncentring_matrix, model.problem.column_mask
        is_free = np.ones(len(uncentring), bool) if mask is None else mask != 0
        self._uncentring = uncentring = uncentring[is_free] * is_free
        cov, reference_cov = (uncentring @ each @ uncentring.T for each in covariances)
        names = np.array(model.matrices.names)[is_free]
        link = "log" if self.method == "stacked" else model.problem.link
        df = self.design.df
        if self.design.df_option == "effective":
            moment_df = get_participation_step(fitted.arrays).moment_df
            reference = np.diag(reference_cov), min(self.design.reference_df, moment_df)
            pooled_df = compute_moment_df(np.diag(cov), 0.0, 0.0, *reference)
            df = compute_effective_df(np.minimum(pooled_df, df), 1.0, df)
        super().__init__(
            pd.Series(uncentring @ solution.theta, names),
            LazyCovariance.from_covariance(cov, from_reference=np.diag(reference_cov)),
            df=df,
            residual=True,
            title=f"Participation: {model.formula} ({self.method}, {link})",
            notes=[
                *samples.notes,
                *describe_levels(model.matrices.encoder),
                *self._describe_weights(),
            ],
        )

    def _describe_weights(self) -> list[str]:
        size, reference_size = self.population_size, self.reference_size
        notes = [
            f"The weights add up to {size:,.0f}; the reference's to "
            f"{reference_size:,.0f}."
        ]
        if max(size / reference_size, reference_size / size) > _MAX_SIZE_RATIO:
            warn(
                f"{notes[0]} Check that the volunteers all belong to the reference's "
                "population, and see `diagnose()`."
            )
        if self.above_one:
            notes.append(
                f"{self.above_one:,} fitted probabilities exceed one, the largest "
                f'being {self.probability.max():.3g}. "stacked_one_step" avoids that.'
            )
        return notes

    def _places(self, label: Any) -> list[int]:
        matrices = self._matrices
        names = [matrices.names[j] for j in matrices.terms.get(str(label), ())]
        return [
            index
            for name in names or [label]
            for index in Coefficients._places(self, name)
        ]

    @property
    def weights(self) -> pd.Series:
        """Each volunteer's weight; zero for a row that was left out."""
        return self.design.weights

    @property
    def probability(self) -> pd.Series:
        """Each volunteer's fitted participation probability."""
        return (1 / self.weights.where(self.weights != 0)).rename("probability")

    @property
    def above_one(self) -> int:
        """The number of fitted probabilities that exceed one."""
        weights = self._weighting.arrays.weights
        return int(np.count_nonzero((weights > 0) & (weights < 1)))

    @float64
    def diagnose(self) -> ParticipationDiagnostics:
        """Summarise the weights, the balance and the propensity classes."""
        return ParticipationDiagnostics(self._weighting)


class BayesianParticipationFit(Drawn, ParticipationFit):
    """Posterior means. `draws` are rescaled to the sandwich covariance."""

    def __init__(
        self, fitted: FittedModel, draws: np.ndarray, diagnostics: Diagnostics
    ) -> None:
        super().__init__(fitted)
        self.diagnostics = diagnostics
        centred = np.asarray(_rescale_draws(draws - fitted.solution.theta, fitted.cov))
        adjusted = centred @ self._uncentring.T + self.estimate.to_numpy()
        self.draws = pd.DataFrame(adjusted, columns=self.estimate.index)
        self.notes = [*self.notes, str(diagnostics)]


class TwoSampleMean(Estimate):
    """A population mean from the volunteers and the reference.

    Attributes
    ----------
    coefficients
        Those of the outcome model, if there is one.
    weights
        The empirical likelihood weights, for that estimator.
    """

    coefficients: pd.Series | None = None
    weights: pd.Series | None = None

    def __init__(self, *arguments: Any, shape: IntervalShape, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._shape = shape

    def _limits(self, level: float) -> tuple[Any, Any]:
        estimate, margin = self.estimate.to_numpy(), self._compute_margins(level)
        return compute_mean_limits(estimate, margin, self._shape, level)
