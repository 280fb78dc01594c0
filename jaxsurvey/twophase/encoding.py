"""Encode a two-phase design and a formula as a cohort of arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
lazy from scipy.special import ndtri

from jaxsurvey.core.density import Density
from jaxsurvey.core.errors import DataError, SurveyError
from jaxsurvey.core.padding import compute_padded_length, pad
from jaxsurvey.tables import formulas, outcomes
from jaxsurvey.twophase.cohort import Cohort
from jaxsurvey.twophase.densities import Outcome
from jaxsurvey.twophase.design import Design
from jaxsurvey.twophase.quadrature import condense

MAX_EVENTS = 4096
_NODES_PER_PANEL = 8
_PANEL_WIDTH = 1.5  # in residual standard deviations


@dataclass(frozen=True)
class TwoPhaseModel:
    """An encoded model. Users see the parameters `uncentring_matrix @ theta`."""

    design: Design
    cohort: Cohort
    options: dict[str, Any]  # the family, for the array functions
    y: np.ndarray  # of every row
    names: list[str]
    uncentring_matrix: np.ndarray
    encoder: formulas.Encoder
    notes: list[str]

    @property
    def measured(self) -> np.ndarray:
        """The complete rows in each cell."""
        return self.design.sizes - self.cohort.unmeasured_counts.ravel()

    def _assign_panels(self, values: np.ndarray) -> np.ndarray:
        """Number the intervals on which a density in `values` is nearly polynomial."""
        x = self.cohort.x[self.cohort.complete_weights > 0]
        measured = values[self.design.selected & self.design.has_outcome]
        residual_sd = np.std(measured - x @ np.linalg.lstsq(x, measured)[0])
        return np.floor(values / (_PANEL_WIDTH * residual_sd + 1e-300))

    def encode_unmeasured_outcomes(self) -> Cohort:
        """Make each unmeasured row's outcome its event, instead of its class."""
        design, cohort = self.design, self.cohort
        row_mask = ~design.selected & design.has_outcome
        if design.cuts is None or not design.is_cohort or not row_mask.any():
            return cohort
        y, family, nodes = self.y[row_mask], self.options["family"], _NODES_PER_PANEL
        keys = [design.stratum[row_mask], design.outcome_class[row_mask]]
        if (y % 1 == 0).all() and family != "gaussian":
            keys, nodes = [*keys, y], 1
        else:
            keys.append(self._assign_panels(self.y)[row_mask])
        if nodes > 1 and family != "gaussian":  # it may be smooth on another scale
            ranks = pd.Series(self.y).rank().to_numpy() / (len(self.y) + 1)
            keys.append(self._assign_panels(ndtri(ranks))[row_mask])
        panels = pd.Series(y).groupby(keys)
        labels = panels.size().index
        stratum, panel_class = (labels.get_level_values(i).to_numpy() for i in (0, 1))
        rank = np.arange(len(labels)) - np.searchsorted(stratum, stratum)
        stratum_count, width = cohort.stratum_count, 4 * (int(rank.max()) // 4 + 1)
        if (event_count := stratum_count * width * nodes) > MAX_EVENTS:
            raise DataError(
                f"The outcomes need {event_count:,} quadrature nodes over the strata, "
                f"and the limit is {MAX_EVENTS:,}. Use fewer strata, or "
                'phase_one="counts".'
            )
        index, length = stratum * width + rank, compute_padded_length(len(y))
        rule = condense(
            pad(y, length),
            pad(np.ones(len(y)), length, 0),
            pad(index[panels.ngroup()], length),
            stratum_count * width,
            nodes,
        )
        values, counts = (np.asarray(each).reshape(stratum_count, -1) for each in rule)
        classes = np.zeros(stratum_count * width, int)
        classes[index] = panel_class
        values = np.where(counts > 0, values.round() if nodes == 1 else values, y[0])
        return cohort._replace(
            unmeasured_counts=counts,
            event_values=values,
            event_class=classes.repeat(nodes).reshape(stratum_count, -1),
        )


def _read_outcome(
    expression: str, design: Design, family: str | Density
) -> tuple[np.ndarray, pd.Index | None, np.ndarray]:
    """Return each row's outcome, the outcome's levels, and the rows that have it."""
    table, name, has_outcome = design.table, design.outcome, design.has_outcome
    if name is None:
        has_outcome = design.selected.copy()
        for variable in formulas.list_variables(expression.strip("`"), table):
            has_outcome &= ~table.get_missing_mask(variable)
        if not has_outcome.any():
            raise DataError(f"No selected row has a value of {expression!r}.")
        table, name = formulas.evaluate_outcome(expression, table, has_outcome)
    elif expression.strip("`") != name:
        raise SurveyError(
            f"The formula's outcome must be the design's, {name!r}. For another "
            f"outcome, such as {expression!r}, use js.glm(design, formula)."
        )
    family = family if isinstance(family, str) else "gaussian"
    y, levels = outcomes.encode_outcome(family, table, name, has_outcome)
    if family == "binomial":
        invalid_mask = has_outcome & (y % 1 != 0)
        table.raise_if_invalid(name, invalid_mask, "is {value}", "It must be 0 or 1.")
    return y, levels, has_outcome


def _encode_class_bounds(design: Design, outcome: Outcome, y: np.ndarray) -> np.ndarray:
    if outcome.density is None:
        row_mask = design.has_outcome
        membership = np.zeros((len(design.classes), outcome.family.levels))
        membership[design.outcome_class[row_mask], y[row_mask].astype(int)] = 1.0
        return membership
    if design.cuts is not None:
        return design.cuts
    levels = design.classes.to_numpy(float)
    return (levels[1:] + levels[:-1]) / 2


def encode_model(
    formula: str, design: Design, family: str | Density, link: str | None
) -> TwoPhaseModel:
    expression, predictors = formulas.parse_model_formula(formula)
    Outcome.from_family(family, link)  # checks the options before the data
    y, levels, has_outcome = _read_outcome(expression, design, family)
    level_count = 2 if levels is None else len(levels)
    outcome = Outcome.from_family(family, link, level_count)
    selected, row_count = design.selected, int(design.selected.sum())
    length = compute_padded_length(row_count)
    encoder, columns = formulas.Encoder.fit(predictors, design.table, selected)
    x, uncentring = formulas.build_centred_matrix(
        columns, np.ones(row_count, bool), length, encoder.intercept
    )
    x[:, row_count:] = x[:, :1]  # padding needs a finite likelihood
    names, uncentring = outcomes.name_coefficients(
        outcome.family, encoder.names, levels, uncentring
    )
    extended = np.eye(len(uncentring) + len(outcome.extra))
    extended[: len(uncentring), : len(uncentring)] = uncentring

    shape = -1, len(design.classes)
    is_complete = has_outcome[selected]
    measured = np.bincount(design.cell[selected], is_complete, len(design.cells))
    missing_counts = np.bincount(design.stratum, ~design.has_outcome)
    # With one stratum, rows without an outcome would only rescale all weights.
    adjusts_strata = design.is_cohort and len(missing_counts) > 1
    cohort = Cohort(
        x[min(outcome.family.thresholds, 1) :].T,
        pad(y[selected], length),
        pad(design.stratum[selected], length),
        pad(design.outcome_class[selected], length),
        pad(np.ones(row_count), length, 0),
        _encode_class_bounds(design, outcome, y),
        (design.sizes - measured).reshape(shape),
        probability=None
        if design.probability is None
        else design.probability.reshape(shape),
        has_outcome=pad(is_complete, length, 0, float),
        missing_counts=missing_counts
        if adjusts_strata and missing_counts.any()
        else None,
    )
    family_name = family if isinstance(family, str) else None
    notes = [
        *design.notes,
        *outcomes.describe_levels(encoder, family_name, expression, levels),
    ]
    if count := int((~has_outcome & (selected | (design.outcome is not None))).sum()):
        notes.append(f"The outcome is taken as missing at random in {count:,} rows.")
    options = {"family": family, "link": link, "levels": level_count}
    return TwoPhaseModel(
        design, cohort, options, y, [*names, *outcome.extra], extended, encoder, notes
    )
