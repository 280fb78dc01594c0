"""Turn a table into the arrays and the labels of a two-level model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxsurvey.core.errors import DataError, SurveyError, warn
from jaxsurvey.core.execution import jit
from jaxsurvey.core.padding import compute_padded_length, pad
from jaxsurvey.designs.arrays import ArrayDesign, single_stage
from jaxsurvey.designs.design import Design
from jaxsurvey.multilevel.arrays import Clustered
from jaxsurvey.multilevel.cluster_index import ClusterIndex
from jaxsurvey.multilevel.results import ModelLabels
from jaxsurvey.tables import formulas, outcomes
from jaxsurvey.tables.frames import Frame, Table, cross_columns, format_key

MAX_EFFECTS = 4


@dataclass(frozen=True)
class WeightColumns:
    """The names of the columns that hold weights, or None."""

    cluster: str | None
    unit: str | None
    overall: str | None

    def __post_init__(self) -> None:
        if self.unit and self.overall:
            raise SurveyError("Give `unit_weights` or `overall_weights`, not both.")
        if self.overall and not self.cluster:
            raise SurveyError(
                "`overall_weights` needs `cluster_weights`, to tell the two levels "
                "apart. If the clusters had equal probabilities, pass the column "
                f"{self.overall!r} as `unit_weights`."
            )


@dataclass(frozen=True)
class EncodedSample:
    """A sample as padded arrays, with centred columns and unscaled weights."""

    index: ClusterIndex
    cluster_columns: list[str]
    data: Clustered
    strata: np.ndarray | None  # of each cluster, without padding
    uncentring_matrix: np.ndarray
    labels: ModelLabels
    is_weighted: bool

    def build_design(self) -> ArrayDesign | None:
        """Build the clusters' design, or None for one stratum."""
        if self.strata is None:
            return None
        weights = self.data.cluster_weights
        return _stratify(weights, pad(self.strata, len(weights), len(weights)))

    def add_notes(self, *notes: str) -> EncodedSample:
        labels = replace(self.labels, notes=[*self.labels.notes, *notes])
        return replace(self, labels=labels)

    def compute_weight_variation(self) -> float:
        """Compute the unit weights' coefficient of variation within clusters."""
        index = self.index
        weights = self.data.unit_weights[: len(index.row_mask)]
        totals, squares = (np.bincount(index.codes, weights**k) for k in (1, 2))
        squared_variation = squares * index.sizes / totals**2 - 1
        has_pairs = index.sizes > 1
        return max(squared_variation @ has_pairs / max(has_pairs.sum(), 1), 0) ** 0.5


@jit
def _stratify(weights: np.ndarray, strata: np.ndarray) -> ArrayDesign:
    return single_stage(weights, stratum=strata, strata=len(weights))


def _encode_effects(
    random: str, index: ClusterIndex, row_count: int
) -> tuple[list[str], np.ndarray]:
    if random.strip() == "1":
        return ["Intercept"], np.ones((1, row_count))
    encoder, columns = formulas.Encoder.fit(random, index.table, index.row_mask)
    if not 0 < len(columns) <= MAX_EFFECTS:
        raise SurveyError(
            f"`random` must make 1 to {MAX_EFFECTS} columns, not {len(columns)}."
        )
    z = formulas.build_centred_matrix(columns, index.row_mask, row_count, None)[0]
    for name, values in zip(encoder.names, z, strict=True):
        if name != "Intercept" and not index.detect_variation(values).any():
            raise DataError(f"The random slope {name!r} varies within no cluster.")
    if error := formulas.find_redundancy_error(z, encoder.names):
        raise error
    return encoder.names, z


def _encode_strata(index: ClusterIndex, columns: Sequence[str]) -> np.ndarray | None:
    if not columns:
        return None
    for name in columns:
        index.collapse_rows(name, index.table.get_labels(name)[0])
    codes, levels = cross_columns(index.table, tuple(columns), index.row_mask)
    strata = codes[index.representative_rows]
    if (is_lonely := np.bincount(strata) == 1).any():
        raise DataError(
            f"The stratum {', '.join(columns)} = "
            f"{format_key(levels[is_lonely.argmax()])} has only one cluster, so its "
            "variance is unknown. Merge it with another stratum."
        )
    return strata


def _read_weights(
    index: ClusterIndex, columns: WeightColumns, design: Design | None
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Read the cluster weights and the conditional unit weights, with any notes."""
    cluster_weights, unit_weights = np.ones(len(index.labels)), 1.0 * index.row_mask
    if columns.cluster:
        cluster_weights = index.read_cluster_values(columns.cluster)
    if design is not None:
        overall = design.weighting.weights * index.row_mask
        if overall.min() < 0:
            raise DataError(
                f"The design's weight in row {overall.argmin() + 1} is negative. "
                'Calibrate with method="raking", or with `bounds`.'
            )
        if (
            not columns.cluster
            and np.ptp(overall[index.row_mask]) > 1e-9 * overall.max()
        ):
            raise SurveyError(
                "A Design with unequal weights needs `cluster_weights`, to tell the "
                "two levels apart. If the clusters had equal probabilities, name a "
                "column of ones."
            )
        unit_weights = overall / cluster_weights[index.codes]
    elif columns.overall:
        unit_weights = (
            index.read_row_values(columns.overall) / cluster_weights[index.codes]
        )
    elif columns.unit:
        unit_weights = index.read_row_values(columns.unit)
    if columns.cluster or not columns.unit:
        return cluster_weights, unit_weights, []
    note = "Without `cluster_weights`, every cluster has the same weight."
    by_cluster = unit_weights[index.representative_rows]
    if (
        not index.detect_variation(unit_weights, 1e-6).any()
        and np.ptp(by_cluster) > 1e-6 * by_cluster.max()
    ):
        note = (
            f"The `unit_weights` {columns.unit!r} are constant within every cluster, "
            "so they have no effect on how the clusters are weighted. If they are "
            "weights of whole clusters, such as the subjects of a panel, pass "
            f"cluster_weights={columns.unit!r} instead."
        )
        warn(note)
    return cluster_weights, unit_weights, [note]


def encode_sample(
    formula: str,
    data: Frame | Design,
    cluster: list[str],
    random: str,
    weight_columns: WeightColumns,
    strata: list[str],
    family: str,
    missing: str,
) -> EncodedSample:
    if "|" in str(random) or re.search(r"[~+]\s*\([^()]*\|", str(formula)):
        raise SurveyError('Write (1 + x | school) as cluster="school", random="1 + x".')
    design = data if isinstance(data, Design) else None
    if design is not None and (weight_columns.unit or weight_columns.overall or strata):
        raise SurveyError(
            "A Design supplies the overall weights and the strata. Omit "
            "`unit_weights`, `overall_weights` and `strata`."
        )
    table = data.table if isinstance(data, Design) else Table(data)
    outcome, predictors = formulas.parse_model_formula(formula)
    parts = outcome, predictors, formulas.parse_predictors(random)
    required = [name for part in parts for name in formulas.list_variables(part, table)]
    inside = None if design is None else design.inside
    index = ClusterIndex.from_columns(table, cluster, required, missing, inside)
    row_mask, row_count = index.row_mask, compute_padded_length(len(table))
    if index.sizes.max() == 1 and family != "poisson":
        raise DataError(
            "Every cluster has one row, so the two levels cannot be told apart."
        )
    cluster_weights, unit_weights, notes = _read_weights(index, weight_columns, design)
    outcome_table, outcome_name = formulas.evaluate_outcome(outcome, table, row_mask)
    y, levels = outcomes.encode_outcome(family, outcome_table, outcome_name, row_mask)
    encoder, columns = formulas.Encoder.fit(predictors, table, row_mask)
    x, uncentring_matrix = formulas.build_centred_matrix(
        columns, row_mask, row_count, encoder.intercept
    )
    effect_names, z = _encode_effects(random, index, row_count)
    arrays = Clustered(
        x.T,
        pad(y, row_count),
        z.T,
        pad(index.codes, row_count, 0, np.int32),
        pad(unit_weights, row_count, 0),
        pad(cluster_weights, compute_padded_length(len(cluster_weights)), 0),
    )
    notes += outcomes.describe_levels(encoder, family, outcome_name, levels)
    labels = ModelLabels(
        formula,
        family,
        encoder,
        levels,
        effect_names,
        index.labels,
        [*index.notes, *notes],
    )
    return EncodedSample(
        index,
        cluster,
        arrays,
        _encode_strata(index, strata),
        uncentring_matrix,
        labels,
        design is not None or any(vars(weight_columns).values()),
    )
