"""The geometry of a dot chart, which the report's template draws as SVG."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle
from math import ceil, floor, isfinite, log10
from typing import Any, NamedTuple

import numpy as np

_LEFT, _RIGHT, _ROW = 190, 740, 30
# Okabe and Ito's palette and three of Tol's, which colour-blind readers can tell apart.
_COLOURS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#555555",
    "#882255",
    "#999933",
    "#332288",
)


class Dot(NamedTuple):
    row: str
    value: float
    margin: float = 0.0  # half the length of its bar
    series: str = ""
    note: str = ""  # shown on hovering


@dataclass(frozen=True)
class DotChart:
    """Values on a common scale, a row for each label."""

    caption: str
    dots: Sequence[Dot]
    reference: float | None = None
    band: float = 0.0  # half the width of the shading about `reference`
    logarithmic: bool = False
    macro = "dots"

    def compute_geometry(self) -> dict[str, Any] | None:
        """Coordinates for the template, or None if there is nothing to draw."""
        minimum = 0 if self.logarithmic else -float("inf")
        dots = [dot for dot in self.dots if isfinite(dot.value) and dot.value > minimum]
        if not dots:
            return None
        dots = [d if isfinite(d.margin) else d._replace(margin=0.0) for d in dots]
        ends = [dot.value + side * dot.margin for dot in dots for side in (-1, 1)]
        if self.reference is not None:
            ends += [self.reference - self.band, self.reference + self.band]
        ends = [end for end in ends if end > minimum]
        ticks, scale = compute_axis(min(ends), max(ends), self.logarithmic)

        def compute_x(value: float) -> float:
            low, high = scale(ticks[0]), scale(ticks[-1])
            fraction = (scale(max(value, ticks[0])) - low) / (high - low)
            return round(_LEFT + fraction * (_RIGHT - _LEFT), 1)

        rows: dict[str, list[Dot]] = {}
        for dot in dots:
            rows.setdefault(dot.row, []).append(dot)
        colours = assign_colours(dot.series for dot in dots)
        marks = [
            {
                "x": compute_x(dot.value),
                "y": round(_ROW * (row + 0.15 + 0.7 * (i + 0.5) / len(members)), 1),
                "bar": (
                    compute_x(dot.value - dot.margin),
                    compute_x(dot.value + dot.margin),
                ),
                "colour": colours[dot.series],
                "note": f"{dot.note or dot.series} {dot.value:.4g}".strip(),
            }
            for row, members in enumerate(rows.values())
            for i, dot in enumerate(members)
        ]
        centre = self.reference
        return {
            "left": _LEFT,
            "right": _RIGHT,
            "height": _ROW * len(rows),
            "rows": [(label, _ROW * row) for row, label in enumerate(rows)],
            "ticks": [(f"{tick:.6g}", compute_x(tick)) for tick in ticks],
            "marks": marks,
            "legend": colours if len(colours) > 1 else {},
            "reference": None
            if centre is None
            else (
                compute_x(centre - self.band),
                compute_x(centre),
                compute_x(centre + self.band),
            ),
        }


def assign_colours(series: Iterable[str]) -> dict[str, str]:
    return dict(zip(dict.fromkeys(series), cycle(_COLOURS), strict=False))


def compute_axis(low: float, high: float, logarithmic: bool) -> tuple[list[float], Any]:
    """Return ticks and a scale, which is `logarithmic` only past a tenfold range."""
    if logarithmic and high > 10 * low:
        return _compute_log_ticks(low, high), np.log10
    return _compute_linear_ticks(low, high), np.positive


def _compute_linear_ticks(low: float, high: float) -> list[float]:
    """Round numbers that enclose the range.

    >>> _compute_linear_ticks(3, 47)
    [0, 10, 20, 30, 40, 50]
    """
    if high - low <= 1e-9 * abs(high):
        low, high = low - 0.5, high + 0.5
    power = 10 ** floor(log10((high - low) / 8))
    step = next(k * power for k in (1, 2, 5, 10) if k * power >= (high - low) / 8)
    return [i * step for i in range(floor(low / step), ceil(high / step) + 1)]


def _compute_log_ticks(low: float, high: float) -> list[float]:
    first, last = floor(log10(low)), ceil(log10(high))
    step = ceil((last - first) / 8)
    return [10.0**power for power in range(first, last + step, step)]
