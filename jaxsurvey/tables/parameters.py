"""Results whose intervals come from a posterior's draws, or from a bounded scale."""

from typing import Any

import numpy as np
import pandas as pd

from jaxsurvey.core.confidence_intervals import compute_log_limits, compute_logit_limits
from jaxsurvey.tables.estimate import Estimate, compute_t_quantile


class Drawn(Estimate):
    """If there are `draws`, intervals leave out equal tails of them."""

    draws: pd.DataFrame | None = None

    def _limits(self, level: float) -> tuple[Any, Any]:
        if self.draws is None:
            return self._from_errors(level)
        lower, upper = np.quantile(self.draws, [(1 - level) / 2, (1 + level) / 2], 0)
        return lower, upper

    def _from_errors(self, level: float) -> tuple[Any, Any]:
        return super()._limits(level)

    def _margins(self, level: float) -> np.ndarray:
        return compute_t_quantile(level, self.df.to_numpy()) * self.se.to_numpy()


class Variances(Drawn):
    """Without draws, intervals are on the log scale for those that are `positive`, and
    on the logit scale for correlations that are `shares`."""

    positive: np.ndarray | bool = True
    shares: np.ndarray | bool = False

    def _from_errors(self, level: float) -> tuple[Any, Any]:
        given = self.estimate.to_numpy(), self._margins(level)
        lower, upper = np.where(
            self.shares,
            compute_logit_limits(*given),
            compute_log_limits(*given, self.positive),
        )
        return lower, upper


class Share(Drawn):
    """Without draws, its interval is on the logit scale."""

    def _from_errors(self, level: float) -> tuple[Any, Any]:
        return compute_logit_limits(self.estimate.to_numpy(), self._margins(level))
