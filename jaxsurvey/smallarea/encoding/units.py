"""Encode a sample of units, and its population, as a `UnitModel`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsurvey.core.errors import DataError, check_count, format_values
from jaxsurvey.core.padding import compute_padded_length, pad
from jaxsurvey.smallarea.encoding.splines import build_basis
from jaxsurvey.smallarea.encoding.tables import (
    AreaIndex,
    Labels,
    describe_status,
    find_complete_rows,
)
from jaxsurvey.smallarea.likelihood.unit_model import UnitModel
from jaxsurvey.tables import formulas
from jaxsurvey.tables.centring import centres
from jaxsurvey.tables.frames import Frame, Table, format_level


class UnitSample(NamedTuple):
    """The complete rows of a sample. Arrays hold only the rows in `row_mask`."""

    table: Table
    row_mask: np.ndarray
    y: np.ndarray
    columns: list[np.ndarray]  # the formula's, then any spline's
    weights: np.ndarray | None
    encoder: formulas.Encoder
    encode_columns: Callable[[Table], list[np.ndarray]]
    notes: list[str]


class Population(NamedTuple):
    """The areas, their means of the model's columns, and the sample's areas."""

    areas: AreaIndex
    means: np.ndarray
    sizes: np.ndarray | None
    sample_area: np.ndarray


def read_sample(
    formula: str,
    table: Table,
    weights: Any,
    missing: str,
    *,
    row_mask: np.ndarray | None = None,
    spline: Sequence[str] = (),
    knots: int = 20,
) -> UnitSample:
    """Evaluate the formula, the weights and any spline on the complete rows."""
    outcome, predictors = formulas.parse_model_formula(formula)
    row_mask = np.ones(len(table), bool) if row_mask is None else row_mask
    parts = [outcome, predictors, *spline]
    row_mask, notes = find_complete_rows(table, row_mask, parts, missing)
    rows = slice(None) if row_mask.all() else row_mask
    y = Table.get_numbers(
        *formulas.evaluate_outcome(outcome, table, row_mask), allow_missing=True
    )
    terms = " + ".join([predictors, *(f"`{name}`" for name in spline)])
    encoder, columns = formulas.Encoder.fit(terms, table, row_mask)
    if weights is not None:
        source, name = table.resolve(weights, "weights")
        weights = source.get_numbers(name, allow_missing=True)
        source.raise_if_invalid(
            name, ~(weights > 0) & row_mask, "is {value}", "It must be positive."
        )
        weights = weights[rows]

    def read_points(table: Table, allow_missing: bool = False) -> np.ndarray:
        return np.column_stack(
            [table.get_numbers(name, allow_missing=allow_missing) for name in spline]
        )

    basis = None
    if spline:
        points = read_points(table, allow_missing=True)[rows]
        basis = build_basis(points, check_count("knots", knots, 3, 100))
        columns = [*columns, *basis(points)]

    def encode_columns(table: Table) -> list[np.ndarray]:
        return [*encoder.encode(table), *(basis(read_points(table)) if basis else ())]

    return UnitSample(
        table, row_mask, y[rows], columns, weights, encoder, encode_columns, notes
    )


def _check_census_levels(census: Table, encoder: formulas.Encoder) -> None:
    """A sampled category that the census lacks suggests that their codes differ."""
    for name, levels in encoder.levels.items():
        known = set(map(format_level, census.get_labels(name).levels))
        if absent := [each for each in map(format_level, levels) if each not in known]:
            raise DataError(
                f"Column {name!r} of {census.name} lacks {format_values(absent)}, "
                "which the sample has. Code the column alike in both tables."
            )


def read_census(
    frame: Frame, area: str, sample: UnitSample
) -> tuple[Population, np.ndarray, list[np.ndarray]]:
    """Summarise a table of all units; also return its area codes and model columns.

    The areas are in the order in which they first appear.
    """
    census = Table(frame, "the population")
    census.raise_if_invalid(area, census.get_missing_mask(area), "has no value")
    codes, labels = pd.factorize(census.column(area))
    sizes = np.bincount(codes)
    areas = AreaIndex(
        Table({"size": sizes, area: labels}, census.name), pd.Index(labels, name=area)
    )
    sample_area = areas.match_rows(sample.table, area, sample.row_mask)
    _check_census_levels(census, sample.encoder)
    columns = sample.encode_columns(census)
    means = np.array([np.bincount(codes, column) / sizes for column in columns])
    return Population(areas, means, 1.0 * sizes, sample_area), codes, columns


def read_means(
    frame: Frame, area: str, size: str | None, sample: UnitSample
) -> Population:
    """Look up each column's mean by name, or compute it if constant within areas."""
    table = Table(frame, "the table of means")
    areas = AreaIndex.from_table(table, area)
    sample_area = areas.match_rows(sample.table, area, sample.row_mask)
    representative = np.zeros(len(table), int)
    representative[sample_area] = np.arange(len(sample_area))
    names = sample.encoder.names
    names += [f"spline {k + 1}" for k in range(len(sample.columns) - len(names))]
    means, computed = np.ones((len(names), len(table))), None
    for index, (name, column) in enumerate(zip(names, sample.columns, strict=True)):
        if name in table.columns:
            means[index] = table.get_numbers(name)
        elif name != "Intercept":
            if not np.allclose(column, column[representative[sample_area]], 1e-9, 0):
                raise DataError(
                    f"`means` needs a column {name!r}, or else give the "
                    "`population`'s units."
                )
            computed = computed or sample.encode_columns(table)
            means[index] = computed[index]
    return Population(areas, means, table.positive(size) if size else None, sample_area)


def compute_direct_estimates(
    values: np.ndarray, area: np.ndarray, weights: np.ndarray | None, area_count: int
) -> dict[str, np.ndarray]:
    """The weighted mean of each area's sample, its variance, and the area's status."""
    counts = np.bincount(area, minlength=area_count)
    shares = (1.0 if weights is None else weights) / np.bincount(area, weights)[area]
    direct = np.where(
        counts > 0, np.bincount(area, shares * values, area_count), np.nan
    )
    squares = np.bincount(area, (shares * (values - direct[area])) ** 2, area_count)
    return {
        "direct": direct,
        "direct_variance": squares * counts / np.where(counts > 1, counts - 1, np.nan),
        "status": describe_status(counts),
    }


def encode_units(
    title: str,
    sample: UnitSample,
    population: Population,
    method: str,
    remedy: str = "",
) -> tuple[UnitModel, np.ndarray, Labels]:
    """Build the padded model and outcomes, and the result's labels.

    `remedy` ends the error for an area whose sample exceeds its population.
    """
    areas, area, sizes = population.areas, population.sample_area, population.sizes
    counts = np.bincount(area, minlength=len(areas.labels))
    if sizes is not None:
        areas.raise_if_invalid(
            counts > sizes, "has more sampled units than its population", remedy
        )
    minimum = 5 if method == "bayes" else 2
    if counts.max() < 2 or np.count_nonzero(counts) < minimum:
        raise DataError(
            f"The model needs {minimum} sampled areas, and two units in one of them. "
            f"The sample has {np.count_nonzero(counts)}, of up to {counts.max()} units."
        )
    row_count, slot_count = map(compute_padded_length, (len(area), len(counts)))
    all_rows, fixed_count = np.ones(len(area), bool), len(sample.encoder.names)
    x, uncentering = formulas.build_centred_matrix(
        sample.columns, all_rows, row_count, sample.encoder.intercept
    )
    model = UnitModel(
        x.T,
        pad(area, row_count),
        pad(population.means - centres(uncentering)[:, None], slot_count).T,
        pad(all_rows, row_count, 0, float),
        None if sizes is None else pad(sizes, slot_count),
        None if sample.weights is None else pad(sample.weights, row_count),
        method != "ml",
        len(x) - fixed_count,
    )
    labels = Labels(
        title,
        sample.encoder,
        uncentering[:fixed_count, :fixed_count],
        ["area", *["spline"] * bool(model.penalised), "residual"],
        areas,
        compute_direct_estimates(sample.y, area, sample.weights, len(counts)),
        sample.notes,
    )
    return model, pad(sample.y, row_count), labels
