"""Decide whether the reference's weights add up to the population's size."""

import numpy as np

from jaxsurvey.core.errors import SurveyError
from jaxsurvey.nonprob.encoding import SamplePair
from jaxsurvey.nonprob.participation import REFERENCE, VOLUNTEERS
from jaxsurvey.tables.frames import cross_columns

_MIN_MEAN_WEIGHT = 2.0
_MAX_VOLUNTEER_SHARE = 0.2  # of the sum of the reference's weights


def check_absolute_weights(samples: SamplePair) -> None:
    """Refuse weights that may be normalised, unless sampling fractions confirm them."""
    reference = samples.reference
    weights = reference.weighting.weights
    if np.mean((weights * reference._unseen)[weights != 0]) >= 0.9:
        return
    mean_weight, total = (
        weights[weights != 0].mean(),
        samples.row_weights.reference.sum(),
    )
    volunteer_count = samples.row_masks[VOLUNTEERS].sum()
    if mean_weight < _MIN_MEAN_WEIGHT or volunteer_count > _MAX_VOLUNTEER_SHARE * total:
        raise SurveyError(
            f"The reference's weights average {mean_weight:.3g} and add up to "
            f"{total:,.0f}, for {volunteer_count:,} volunteers, so they may be "
            "normalised. Pass `population_size`, also if that sum is the population's "
            "size."
        )


def compute_weight_factor(
    samples: SamplePair, probability: np.ndarray
) -> tuple[np.ndarray | None, list[str]]:
    """Reconcile the reference's weights with its known inclusion `probability`.

    Returns a factor for each weight, or None if they stand as they are, and notes.
    """
    reference, row_mask = samples.reference, samples.row_weights.reference != 0
    base = np.where(row_mask, reference.arrays.base, 1.0)
    if _equals_stratum_rates(samples, probability):
        note = (
            "`reference_probability` equals each stratum's rows over its sum of "
            "weights, so the rows of a stratum count equally. If their weights differ "
            'for a reason, use method="stacked_one_step" or `reference_formula`.'
        )
        return 1 / (base * probability), [note]
    ratio = (1 / probability[row_mask]).sum() / samples.row_weights.reference.sum()
    if ratio < 2:
        return None, []
    if np.ptp(base[row_mask]) == 0:  # the design was given no weights
        return 1 / (base * probability), []
    note = "The reference's weights are scaled to the sum of 1 / reference_probability."
    return np.full(len(base), ratio), [note]


def _equals_stratum_rates(samples: SamplePair, probability: np.ndarray) -> bool:
    """Whether unequal weights were summarised as one sampling rate in each stratum."""
    reference, row_mask = samples.reference, samples.row_masks[REFERENCE]
    if not reference.strata or reference.arrays.steps:
        return False
    stratum = cross_columns(reference.table, tuple(reference.strata), row_mask)[0][
        row_mask
    ]
    weights = reference.weighting.weights[row_mask]
    mean_weight = (np.bincount(stratum, weights) / np.bincount(stratum))[stratum]
    products = mean_weight * probability[: len(row_mask)][row_mask]
    return np.allclose(products, 1, 1e-6, 0) and not np.allclose(weights, mean_weight)
