"""The populations of the study: 90 synthetic ones, or the outcomes of a real frame."""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from jaxsurvey.allocation.bayes import sample_exponent
from jaxsurvey.allocation.methods import Limits
from jaxsurvey.allocation.stratification import Stratified
from jaxsurvey.studies.allocation.config import FrameConfig
from jaxsurvey.tables.frames import Table

UNITS, STRATA = 10_000, 5
GAMMA_SHAPES = (0.25, 1.0, 4.0)
EXPONENTS = (0.0, 0.5, 1.0, 1.5, 2.0)
_FALLING, _RISING = (1.4, 1.2, 1.0, 0.8, 0.6), (0.5, 0.6, 0.7, 0.8, 0.9)
# Each stratum's slope, and its correlation of outcome and size.
SCENARIOS = {
    "Baseline": (1.0, 0.7),
    "Lower correlations": (1.0, 0.5),
    "Higher correlations": (1.0, 0.9),
    "Rising correlations": (1.0, _RISING),
    "Falling slopes": (_FALLING, 0.7),
    "Rising correlations, falling slopes": (_FALLING, _RISING),
}
UNITS_FOR_EXPONENT = 5000


class Populations(NamedTuple):
    """Outcomes on one frame, a column of `y` and an exponent for each scenario."""

    frame: Stratified
    y: np.ndarray
    b: np.ndarray
    scenarios: list[dict[str, Any]]


def generate_populations(
    seed: int, violations: Sequence[str] = (), strength: float = 1.0
) -> list[Populations]:
    """Three size measures, each with five exponents and six scenarios.

    With `violations`, the scenarios are the baseline, and the baseline with each.
    """
    variants: list[dict[str, Any]] = [
        {"scenario": k + 1} for k in range(len(SCENARIOS))
    ]
    if violations:
        variants = [
            {"violation": name} for name in dict.fromkeys(["none", *violations])
        ]
    groups = []
    for measure, shape in enumerate(GAMMA_SHAPES, 1):
        rng = np.random.default_rng([seed, measure])
        sizes = np.sort(rng.gamma(shape, size=round(UNITS / 0.85)))
        x = sizes[round(0.10 * len(sizes)) :][:UNITS]  # the 0.10 to the 0.95 quantile
        frame = Stratified.from_table(Table({"x": x}), "x", STRATA)
        options: list[dict[str, Any]] = [
            {"b": b, **variant} for b, variant in product(EXPONENTS, variants)
        ]
        y = np.column_stack(
            [_generate_outcome(frame, rng, strength, **o) for o in options]
        )
        scenarios = [{"size_measure": measure, **option} for option in options]
        groups.append(
            Populations(frame, y, np.repeat(EXPONENTS, len(variants)), scenarios)
        )
    return groups


def _generate_outcome(
    frame: Stratified,
    rng: np.random.Generator,
    strength: float,
    b: float,
    scenario: int = 1,
    violation: str = "none",
) -> np.ndarray:
    """One outcome for every unit. `violations.DESCRIPTIONS` defines the violations."""
    x, stratum = frame.x, frame.stratum
    slope, correlation = (
        np.broadcast_to(values, STRATA)
        for values in list(SCENARIOS.values())[scenario - 1]
    )
    mean, mean_x, errors = (
        slope[stratum] * x,
        frame.mean_x[stratum],
        rng.standard_normal(UNITS),
    )
    match violation:
        case "intercept":
            mean += strength * mean_x / 2
        case "curvature":
            mean *= (x / mean_x) ** (strength / 2)
        case "skewed_errors":
            errors = np.expm1(strength * errors - strength**2 / 2)
            errors /= np.sqrt(np.expm1(strength**2))
        case "outliers":
            is_outlier = rng.random(UNITS) < 0.01
            errors = np.where(is_outlier, (1 + 9 * strength) * np.abs(errors), errors)
        case "wrong_b":
            b += strength if b <= 1 else -strength
    variance_x, relative_variance = frame.compute_means((x - mean_x) ** 2), x**b
    v = (
        slope**2
        * variance_x
        * (correlation**-2 - 1)
        / frame.compute_means(relative_variance)
    )
    return mean + np.sqrt(v[stratum] * relative_variance) * errors


def build_pilot_limits(frame: Stratified, is_piloted: np.ndarray) -> Limits:
    """A pilot has at least 4 units in each stratum that it visits."""
    upper = 1.0 * frame.counts * is_piloted
    return Limits(np.minimum(4, upper), upper, np.ones(len(upper)))


def read_populations(table: Table, config: FrameConfig, seed: int) -> Populations:
    frame = Stratified.from_table(
        table, config.size, config.strata, config.cuts, config.take_all_above
    )
    outcomes = [table.get_numbers(outcome) for outcome in config.outcomes]
    b = [
        _estimate_exponent(frame, y, seed) if config.b == "estimate" else config.b
        for y in outcomes
    ]
    scenarios = [{"outcome": outcome} for outcome in config.outcomes]
    return Populations(frame, np.column_stack(outcomes), np.array(b), scenarios)


def _estimate_exponent(frame: Stratified, y: np.ndarray, seed: int) -> float:
    """The posterior mean of b, from the frame or a random part of a large one."""
    rows = np.random.default_rng(seed).permutation(len(y))[:UNITS_FOR_EXPONENT]
    posterior = sample_exponent(
        frame.x[rows], y[rows], frame.stratum[rows], len(frame.counts), seed
    )
    return float(posterior.estimate["b"])
