"""A fitted multilevel model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxsurvey.core.errors import SurveyError
from jaxsurvey.core.mcmc import Diagnostics
from jaxsurvey.multilevel.inference import MultilevelArrayFit, get_variance_mask
from jaxsurvey.tables.covariance import LazyCovariance
from jaxsurvey.tables.estimate import Coefficients
from jaxsurvey.tables.formulas import Encoder
from jaxsurvey.tables.parameters import Drawn, Share, Variances


@dataclass(frozen=True)
class ModelLabels:
    """The names of a model's parts; `rho` names an estimated correlation."""

    formula: str
    family: str
    encoder: Encoder
    outcome_levels: pd.Index | None
    effects: list[str]
    clusters: pd.Index
    notes: Sequence[str]
    rho: str | None = None

    def format_title(self, method: str) -> str:
        return f"{self.formula} ({self.family}, {method})"

    def list_components(self) -> list[str]:
        """List the names of the values that follow the coefficients."""
        names = self.effects
        pairs = zip(*np.tril_indices(len(names), -1), strict=True)
        return [
            *names,
            *(f"{names[j]}, {names[i]}" for i, j in pairs),
            *["residual"] * (self.family == "gaussian"),
            *filter(None, [self.rho]),
        ]


def _label_components(
    array_fit: MultilevelArrayFit, labels: ModelLabels
) -> tuple[Variances, list[str]]:
    """Label the variance components, and describe those that are on a boundary."""
    count, names = array_fit.column_count, labels.list_components()
    values, cov = array_fit.values[count:], np.array(array_fit.cov[count:, count:])
    is_rho = np.array([name == labels.rho for name in names])
    is_variance = get_variance_mask(0, len(labels.effects), len(names)) & ~is_rho
    zero = np.flatnonzero(is_variance & (values == 0))
    extreme = np.flatnonzero(is_rho & (values * (1 - values) < 1e-8))
    cov[zero, zero], cov[extreme, extreme] = np.nan, np.nan
    boundaries = [f"the variance of {names[j]!r} is zero" for j in zero]
    if array_fit.is_singular and not boundaries:
        boundaries = [
            f"the effects of {', '.join(labels.effects)} are perfectly correlated"
        ]
    boundaries += [f"{names[j]} is {values[j]:.0f}" for j in extreme]
    components = Variances(
        pd.Series(values, names),
        LazyCovariance.from_covariance(cov),
        df=array_fit.df[count:],
        title="Variances",
    )
    components.positive, components.shares = is_variance, is_rho
    if "draws" in array_fit.details:
        draws = array_fit.details["draws"][:, count:]
        components.draws = pd.DataFrame(draws, columns=names)
    return components, boundaries


class MultilevelFit(Drawn, Coefficients):
    """The coefficients of a two-level model, with its variances and effects.

    Attributes
    ----------
    method : str
        The method that was used.
    variances : pandas.Series
        The variance components.
    components : Estimate
        The same, with standard errors and intervals.
    effects, effects_se : pandas.DataFrame
        Each cluster's predicted effects, and their standard errors.
    loglik : float
        The maximised objective; NaN for "em" and "bayes".
    on_boundary : bool
        Whether a variance is zero, or a correlation is at its limit.
    event, reference_levels
        The modelled level of a categorical outcome, and the baseline of each
        categorical predictor.
    trace, direct
        For "em": the largest relative change in each iteration, and each cluster's
        own estimate of its intercept.
    adjustment : float or None
        For "h_likelihood": p_(beta, v) - p_v.
    draws, diagnostics
        For "bayes": the coefficients' draws, and the sampler's diagnostics.
    """

    diagnostics: Diagnostics | None = None
    trace: pd.Series | None = None
    direct: pd.DataFrame | None = None
    adjustment: float | None = None

    def __init__(
        self, array_fit: MultilevelArrayFit, labels: ModelLabels, method: str
    ) -> None:
        count, encoder = array_fit.column_count, labels.encoder
        self.method, self.family = method, labels.family
        self.loglik, self._terms = float(array_fit.loglik), encoder.terms
        levels = labels.outcome_levels
        self.event = None if levels is None else levels[1]
        self.reference_levels = dict(encoder.reference_levels)
        self.components, boundaries = _label_components(array_fit, labels)
        self.variances = self.components.estimate.rename("variance")
        self.on_boundary = bool(boundaries)
        self.effects, self.effects_se = (
            pd.DataFrame(table[: len(labels.clusters)], labels.clusters, labels.effects)
            for table in (array_fit.effects, array_fit.effects_se)
        )
        note = f"The fit is on the boundary: {', and '.join(boundaries)}."
        super().__init__(
            pd.Series(array_fit.estimate, encoder.names),
            LazyCovariance.from_covariance(array_fit.cov[:count, :count]),
            df=array_fit.df[:count],
            residual=True,
            title=labels.format_title(method),
            notes=[*labels.notes, *[note] * self.on_boundary],
        )
        if "draws" in array_fit.details:
            draws = array_fit.details["draws"][:, :count]
            self.draws = pd.DataFrame(draws, columns=encoder.names)

    def _places(self, label: Any) -> list[int]:
        return self._terms.get(str(label)) or super()._places(label)

    @cached_property
    def icc(self) -> Share:
        """The intercept's share of the variance; for a logit, on the latent scale."""
        if self.family == "poisson" or "Intercept" not in self.variances:
            raise SurveyError(
                "`icc` needs a random intercept, in a linear or logistic model."
            )

        def compute_icc(variances: Any) -> dict[str, Any]:
            is_linear = self.family == "gaussian"
            unit_variance = variances["residual"] if is_linear else np.pi**2 / 3
            total = variances["Intercept"] + unit_variance
            return {"icc": variances["Intercept"] / total}

        delta, draws = self.components.apply(compute_icc), self.components.draws
        result = Share(
            delta.estimate,
            delta.covariance_record,
            title="Intraclass correlation",
            notes=delta.notes,
        )
        result.draws = None if draws is None else pd.DataFrame(compute_icc(draws))
        return result

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n{self.components!r}"

    def _repr_html_(self) -> str:
        return super()._repr_html_() + self.components._repr_html_()
