"""The geometry of zip plots and nested-loop plots, for the report's template."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxsurvey.simulation.reporting.charts import assign_colours, compute_axis
from jaxsurvey.simulation.summary import is_covered

_PANEL_WIDTH, _PANEL_HEIGHT = 220, 150
_LEFT, _RIGHT, _HEIGHT, _FACTOR = 56, 760, 220, 40


@dataclass(frozen=True)
class ZipPlot:
    """Intervals about the truth, sorted by the size of the standardised error.

    See Morris, White and Crowther (2019). Each panel has a title and its replicates.
    """

    caption: str
    panels: Sequence[tuple[str, str, pd.DataFrame]]
    level: float
    macro = "zip"

    def compute_geometry(self) -> list[dict[str, Any]]:
        return [
            {
                "title": title,
                "note": note,
                **self._compute_panel(rows.dropna(subset="lower")),
            }
            for title, note, rows in self.panels
            if rows["lower"].notna().any()
        ]

    @np.errstate(all="ignore")
    def _compute_panel(self, rows: pd.DataFrame) -> dict[str, Any]:
        estimate, lower, upper, truth = (
            rows[name].to_numpy() for name in ("estimate", "lower", "upper", "truth")
        )
        covered, ends = (
            is_covered(lower, upper, truth),
            np.array([lower, upper]) - truth,
        )
        half_width = np.where(estimate > truth, estimate - lower, upper - estimate)
        order = np.lexsort(
            (np.nan_to_num(np.abs((estimate - truth) / half_width)), ~covered)
        )
        finite = np.abs(ends[np.isfinite(ends)])
        span = (np.quantile(finite, 0.99) if finite.size else 0) or 1.0
        left, right = _PANEL_WIDTH / 2 * (1 + np.clip(ends[:, order] / span, -1, 1))
        step = _PANEL_HEIGHT / len(rows)
        lines = np.array(
            [
                f"M{a:.0f} {_PANEL_HEIGHT - (i + 0.5) * step:.1f}H{b:.0f}"
                for i, (a, b) in enumerate(zip(left, right, strict=True))
            ]
        )
        return {
            "width": _PANEL_WIDTH,
            "height": _PANEL_HEIGHT,
            "step": round(step * 1.3, 2),
            "covering": "".join(lines[covered[order]]),
            "missing": "".join(lines[~covered[order]]),
            "nominal": round(_PANEL_HEIGHT * (1 - self.level), 1),
            "span": f"{span:.2g}",
        }


@dataclass(frozen=True)
class NestedLoopPlot:
    """A measure over all scenarios, in the order of nested loops over their columns.

    See Rücker and Schwarzer (2014). `series` has a value for each scenario.
    """

    caption: str
    scenarios: Sequence[Mapping[str, Any]]
    series: Mapping[str, np.ndarray]
    reference: float
    logarithmic: bool = False
    macro = "loops"

    @np.errstate(all="ignore")
    def compute_geometry(self) -> dict[str, Any] | None:
        columns = pd.DataFrame(self.scenarios, dtype=object).map(str)
        factors = {c: pd.factorize(v) for c, v in columns.items() if v.nunique() > 1}
        values = np.array(list(self.series.values()))
        is_drawn = np.isfinite(np.log(values) if self.logarithmic else values)
        if not factors or not is_drawn.any():
            return None
        order = np.lexsort([codes for codes, _ in reversed(factors.values())])
        ends = np.append(values[is_drawn], self.reference)
        ticks, scale = compute_axis(ends.min(), ends.max(), self.logarithmic)
        edges = np.linspace(_LEFT, _RIGHT, len(order) + 1)

        def compute_y(value: Any) -> Any:
            low, high = scale(ticks[0]), scale(ticks[-1])
            return np.round(8 + _HEIGHT * (high - scale(value)) / (high - low), 1)

        def build_steps(heights: np.ndarray) -> str:
            pieces, is_connected = [], False
            for i, height in enumerate(heights[order]):
                if is_finite := bool(np.isfinite(height)):
                    start = "V" if is_connected else f"M{edges[i]:.1f} "
                    pieces.append(f"{start}{height:.1f}H{edges[i + 1]:.1f}")
                is_connected = is_finite
            return "".join(pieces)

        colours = assign_colours(self.series)
        tops = _HEIGHT + 28 + _FACTOR * np.arange(len(factors))
        return {
            "left": _LEFT,
            "right": _RIGHT,
            "height": int(tops[-1]) + _FACTOR,
            "ticks": [(f"{tick:.6g}", compute_y(tick)) for tick in ticks],
            "reference": compute_y(self.reference),
            "legend": colours,
            "lines": [
                (n, colours[n], build_steps(compute_y(v)))
                for n, v in self.series.items()
            ],
            "factors": [
                (
                    f"{name}: {', '.join(levels)}",
                    top,
                    build_steps(top + 22 - 16 * codes / codes.max()),
                )
                for top, (name, (codes, levels)) in zip(
                    tops.tolist(), factors.items(), strict=True
                )
            ],
        }
