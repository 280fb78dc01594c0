"""Labelled results of survival analyses."""

from collections.abc import Hashable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from jaxsurvey.core.precision import float64
from jaxsurvey.designs.domains import Domains
from jaxsurvey.designs.labelling import ShareEstimate
from jaxsurvey.designs.likelihood_summary import LikelihoodSummary
from jaxsurvey.survival.arrays import compute_survival
from jaxsurvey.survival.risk_sets import FollowUp, RiskSets
from jaxsurvey.tables.coefficient_plot import create_axes
from jaxsurvey.tables.estimate import Coefficients, LazyCovariance
from jaxsurvey.tables.formulas import Encoder
from jaxsurvey.tables.frames import format_key


class CoxFit(Coefficients):
    """Log hazard ratios; `exponentiate()` gives the hazard ratios.

    Attributes
    ----------
    loglik
        The weighted log partial likelihood.
    reference_levels
        The level that each categorical predictor's coefficients compare with.
    """

    def __init__(
        self,
        theta: np.ndarray,
        record: LazyCovariance,
        encoder: Encoder,
        likelihood: LikelihoodSummary,
        **details: Any,
    ) -> None:
        super().__init__(pd.Series(theta, likelihood.column_names), record, **details)
        self._terms, self._likelihood = encoder.terms, likelihood
        self.loglik = likelihood.kernel
        self.reference_levels = dict(encoder.reference_levels)

    def summarize_likelihood(self) -> LikelihoodSummary:
        """Return what `compare_models` needs."""
        return self._likelihood

    def _places(self, label: Hashable) -> list[int]:
        columns = self._terms.get(str(label), ())
        return [column - 1 for column in columns if column] or super()._places(label)


class CurveData(NamedTuple):
    """What it takes to evaluate survival curves at every event time."""

    domains: Domains
    row_mask: np.ndarray
    follow_up: FollowUp
    risk_sets: RiskSets
    weights: np.ndarray
    start: np.ndarray  # the index of each domain's first event
    is_product_limit: bool


class SurvivalCurves(ShareEstimate):
    """Survival probabilities by domain and time.

    Attributes
    ----------
    at_risk
        The sampled rows at risk at each time.
    """

    at_risk: pd.Series
    _curve_data: CurveData

    def _build_columns(self, level: float) -> dict[str, Any]:
        return super()._build_columns(level) | {"at_risk": self.at_risk.to_numpy()}

    @cached_property
    @float64
    def _steps(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each domain's distinct event times, and the survival just after each."""
        domains, _, follow_up, risk_sets, weights, start, is_product_limit = (
            self._curve_data
        )
        events = np.arange(len(risk_sets.event_row))
        domain = np.searchsorted(start, events, "right") - 1
        survival = compute_survival(
            weights,
            risk_sets,
            start[domain],
            events + 1,
            is_product_limit=is_product_limit,
        )
        events = events[(risk_sets.first_tie == events) & (risk_sets.tie_count > 0)]
        return [
            (follow_up.time[risk_sets.event_row[indices]], survival[indices])
            for indices in np.split(
                events, np.searchsorted(events, start[1 : domains.count])
            )
        ]

    @property
    def curves(self) -> pd.Series:
        """The survival probability at every event time, by domain; without errors."""
        levels = self._curve_data.domains.levels
        curves = [
            pd.Series(survival, pd.Index(times, name="time"), name="survival")
            for times, survival in self._steps
        ]
        return curves[0] if levels is None else pd.concat(curves, keys=levels)

    @property
    def median(self) -> pd.Series:
        """Each domain's first time with a survival of at most 0.5; NaN if none."""
        medians = [
            next(iter(times[survival <= 0.5 + 1e-12]), np.nan)
            for times, survival in self._steps
        ]
        levels = self._curve_data.domains.levels
        return pd.Series(
            medians, ["median"] if levels is None else levels, name="median"
        )

    def plot(self, *, level: float = 0.95, ax: Any = None) -> Figure:  # ty: ignore[incompatible-method-override]
        """Plot each full curve on `ax`, with intervals at `level` at the times `at`."""
        domains, row_mask, follow_up, *_ = self._curve_data
        limits = self.confint(level).to_numpy().T.reshape(2, domains.count, -1)
        at = self.estimate.index.get_level_values(-1).to_numpy()[: limits.shape[-1]]
        ax, lines = create_axes(ax, 4.5), []
        for index, (times, survival) in enumerate(self._steps):
            domain_mask = (
                row_mask
                if domains.codes is None
                else row_mask & (domains.codes == index)
            )
            survival = np.append(1.0, survival)
            times = np.concatenate([[0], times, [follow_up.time[domain_mask].max()]])
            lines += ax.step(times, np.append(survival, survival[-1]), where="post")
            # A small horizontal offset keeps the domains' intervals apart.
            offset = (index - (domains.count - 1) / 2) * follow_up.time.max() / 200
            ax.vlines(
                at + offset, *limits[:, index], color=lines[-1].get_color(), alpha=0.6
            )
        if domains.levels is not None:
            legend = ax.legend(
                lines,
                list(map(format_key, domains.levels)),
                title=", ".join(map(str, domains.levels.names)),
            )
            for text in (legend.get_title(), *legend.get_texts()):
                text.set_parse_math(False)
        ax.set_xlabel(self.estimate.index.names[-1], parse_math=False)
        ax.set_ylabel(f"Survival, with {100 * level:g}% intervals")
        ax.set_xlim(left=0)
        return ax.get_figure(root=True)
