"""The labelled result of a two-phase regression."""

from typing import Any

import numpy as np
import pandas as pd

from jaxsurvey.tables.estimate import Coefficients, Estimate, LazyCovariance, Test
from jaxsurvey.twophase.arrays import ArrayFit
from jaxsurvey.twophase.densities import Outcome
from jaxsurvey.twophase.encoding import TwoPhaseModel
from jaxsurvey.twophase.variance import compute_df


class TwoPhaseFit(Coefficients):
    """The coefficients of a two-phase regression.

    Attributes
    ----------
    parameters
        The coefficients and the density's other parameters, such as log sigma.
    test
        For a likelihood method, the Hausman test against the weighted fit.
    second_phase_se
        For a weighted fit, the part of each error that phase two causes.
    weights
        For "calibrated", the final weights.
    """

    test: Test | None = None

    def __init__(self, model: TwoPhaseModel, array_fit: ArrayFit, title: str) -> None:
        uncentring, details = model.uncentring_matrix, array_fit.details
        values = pd.Series(uncentring @ array_fit.estimate, model.names)
        cov, df = uncentring @ array_fit.cov @ uncentring.T, array_fit.df
        if "roots" in details:
            df = compute_df(np.diag(cov), uncentring @ details["roots"])
        count = len(values) - len(Outcome.from_family(**model.options).extra)
        super().__init__(
            values.iloc[:count],
            LazyCovariance.from_covariance(cov[:count, :count]),
            df=df[:count],
            residual=True,
            title=title,
            notes=model.notes,
        )
        self.parameters = Estimate(
            values, LazyCovariance.from_covariance(cov), df=df, title=title
        )
        self.loglik, self._encoder = float(array_fit.loglik), model.encoder
        if model.options["family"] == "gaussian":
            self.variances = pd.Series({"residual": np.exp(2 * values["log_sigma"])})
        design = model.design
        if "second_phase" in details:
            variances = np.diag(uncentring @ details["second_phase"] @ uncentring.T)
            errors = pd.Series(np.sqrt(np.maximum(variances, 0)), model.names)
            self.second_phase_se = errors.iloc[:count]
        if "weights" in details:
            index = design.table.index[design.selected]
            self.weights = pd.Series(
                details["weights"][: len(index)], index, name="weight"
            )
        if "chances" in details:
            chances = pd.Series(details["chances"].ravel(), design.cells, name="chance")
            self.chances = chances.where(design.sizes > design.measured)

    def _places(self, label: Any) -> list[int]:
        encoder = self._encoder
        columns = [encoder.names[j] for j in encoder.terms.get(str(label), ())]
        indices = [
            index
            for index, name in enumerate(self.estimate.index)
            if name.rpartition(": ")[2] in columns
        ]
        return indices or super()._places(label)
