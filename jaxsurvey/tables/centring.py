"""Apply the centring of a model's columns to other values."""

from collections.abc import Sequence

import numpy as np

from jaxsurvey.tables.formulas import build_centred_matrix


def centres(uncentring_matrix: np.ndarray) -> np.ndarray:
    """Return what was subtracted from each column. An intercept must come first."""
    return np.eye(len(uncentring_matrix))[0] - uncentring_matrix[0]


def apply_centring(
    columns: Sequence[np.ndarray],
    row_mask: np.ndarray,
    padded_length: int,
    uncentring_matrix: np.ndarray,
) -> np.ndarray:
    """Subtract a model's centres from another table's columns, and pad them."""
    shifted = list(map(np.subtract, columns, centres(uncentring_matrix), strict=True))
    return build_centred_matrix(shifted, row_mask, padded_length, None)[0]
