"""Encode the two surveys of `integrate`."""

import numpy as np

from jaxsurvey.core.errors import DataError
from jaxsurvey.core.mixed.model import Clustered
from jaxsurvey.core.padding import compute_padded_length, pad
from jaxsurvey.designs.design import Design
from jaxsurvey.designs.domains import Domains
from jaxsurvey.designs.selection import Selection
from jaxsurvey.designs.variance_smoothing import (
    estimate_clustering,
    read_sampling_structure,
)
from jaxsurvey.smallarea.encoding.tables import (
    AreaIndex,
    Labels,
    compute_residuals,
    describe_status,
    find_complete_rows,
)
from jaxsurvey.smallarea.integration.arrays import LargeSurvey, SmallSurvey
from jaxsurvey.tables import formulas, outcomes
from jaxsurvey.tables.centring import apply_centring


def _encode_small_survey(
    design: Design,
    row_mask: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    area: np.ndarray,
    area_count: int,
) -> SmallSurvey:
    """Scale each area's weights to its effective sample size, clusters included."""
    structure = read_sampling_structure(design).select_rows(row_mask)
    weights, row_count = structure.weights, x.shape[1]
    if weights.min() < 0:
        row = np.flatnonzero(row_mask)[weights.argmin()]
        raise DataError(
            f"The small survey has a negative weight in row {row + 1}. Calibrate it "
            'with method="raking", or with `bounds`.'
        )
    residuals = compute_residuals(x.T[: len(y)], y)[1]
    clustering = estimate_clustering(structure, area, area_count, residuals)
    totals = np.bincount(area, weights, area_count)
    scaled = weights / (totals * clustering.uncorrected_factors)[area]
    cluster = np.unique(structure.cluster, return_inverse=True)[1]
    order, partner = np.argsort(cluster, kind="stable"), np.arange(row_count)
    has_next = np.diff(cluster[order]) == 0
    partner[order[:-1][has_next]] = order[1:][has_next]
    data = Clustered(
        x,
        pad(y, row_count),
        np.ones((1, row_count)),
        pad(area, row_count),
        pad(scaled, row_count, 0),
        1.0 * (totals > 0),
    )
    return SmallSurvey(data, pad(cluster, row_count), partner, clustering.correlation)


def encode_surveys(
    formula: str, small: Design, large: Design, area: str, missing: str
) -> tuple[SmallSurvey, LargeSurvey, Domains, Labels]:
    """Build the inputs of `compute_imputation`, the domains, and the labels."""
    parts = outcome, predictors = formulas.parse_model_formula(formula)
    table, large_table = (
        small.table.named("the small survey"),
        large.table.named("the large survey"),
    )
    row_mask, notes = find_complete_rows(table, small.inside, parts, missing)
    selection = Selection(large, missing)
    selection.require(large_table, formulas.list_variables(predictors, large_table))
    domains = selection.domains(area)
    assert domains.levels is not None and domains.codes is not None
    areas = AreaIndex(large_table, domains.levels)
    sample_area = areas.match_rows(table, area, row_mask)
    source, name = formulas.evaluate_outcome(outcome, table, row_mask)
    y, levels = outcomes.encode_outcome("binomial", source, name, row_mask)
    source.raise_if_invalid(
        name, (y % 1 != 0) & row_mask, "is {value}", "It must be 0 or 1."
    )
    encoder, columns = formulas.Encoder.fit(predictors, table, row_mask)
    x, uncentering = formulas.build_centred_matrix(
        columns,
        np.ones(len(sample_area), bool),
        compute_padded_length(len(sample_area)),
        encoder.intercept,
    )
    small_survey = _encode_small_survey(
        small,
        row_mask,
        x,
        y[row_mask],
        sample_area,
        compute_padded_length(domains.count),
    )

    inside, row_count = selection.inside, len(large.arrays.weights)
    weights = large.weights.to_numpy() * inside
    shares = weights / np.bincount(domains.codes, weights)[domains.codes]
    large_survey = LargeSurvey(
        apply_centring(
            encoder.encode(large_table, inside), inside, row_count, uncentering
        ).T,
        pad(domains.codes, row_count, 0),
        pad(shares, row_count, 0),
    )
    labels = Labels(
        f"Imputation: {formula}",
        encoder,
        uncentering,
        ["area"],
        areas,
        {"status": describe_status(np.bincount(sample_area, minlength=domains.count))},
        [*notes, *(f"The large survey: {note}" for note in selection.notes)],
        (name, levels),
    )
    return small_survey, large_survey, domains, labels
