"""Build each kind of weighting step from a user's options, solve it and check it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxsurvey.core.columns import Columns
from jaxsurvey.core.errors import (
    ConvergenceError,
    DataError,
    SurveyError,
    check_choice,
    format_values,
    positive,
    warn,
)
from jaxsurvey.core.execution import jit
from jaxsurvey.core.padding import pad
from jaxsurvey.core.status import Status
from jaxsurvey.core.tracing import (
    is_traced,
    sum_by,
)
from jaxsurvey.designs.arrays import TOLERANCE, ArrayDesign, with_step
from jaxsurvey.designs.checks import check_complete, check_rows, fail_if, merge_status
from jaxsurvey.designs.controls import Controls, Targets
from jaxsurvey.designs.steps import (
    METHODS,
    Calibration,
    Propensity,
    Rule,
    Step,
    Trimming,
)
from jaxsurvey.tables.frames import Key, Table, format_key
lazy from jaxsurvey.tables import formulas

_totals = jit(Columns.totals)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Record:
    """What a step did, for diagnostics. Its arrays are padded."""

    name: str = field(metadata={"static": True})
    step: Step
    before: np.ndarray
    after: np.ndarray
    labels: Sequence[tuple[str, str]] = field(default=(), metadata={"static": True})
    centres: Any = 0.0
    soft: Any = False
    size: float = 0.0

    def gaps(self, weights: np.ndarray) -> pd.DataFrame:
        """Each control beside its total before the step, and under `weights`."""
        step, count = self.step, len(self.labels)

        def totals(weights: np.ndarray) -> np.ndarray:
            return (
                np.asarray(_totals(step.x, weights))[:count]
                + self.centres * weights.sum()
            )

        before, reached = totals(self.before), totals(weights)
        target = np.asarray(step.totals)[:count] + self.centres * self.size
        if step.estimated is not None:
            target = np.where(np.asarray(step.estimated)[:count], before, target)
        index = pd.MultiIndex.from_tuples(self.labels, names=["control", "level"])
        table = {
            "target": target,
            "before": before,
            "reached": reached,
            "gap": reached - target,
        }
        return pd.DataFrame(table, index=index)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Weighting:
    """A table's weights so far, and the steps that led to them."""

    table: Table
    arrays: ArrayDesign
    records: tuple[Record, ...] = ()
    status: Any = 0  # under a trace, the code of the first check that failed

    def add_status(self, status: Any) -> Weighting:
        return replace(self, status=merge_status(self.status, status))

    @property
    def weights(self) -> np.ndarray:
        return self.arrays.weights[: len(self.table)]

    @property
    def rows(self) -> int:
        return len(self.arrays.base)

    def calibrate(
        self,
        targets: Targets,
        size: float | None,
        method: str,
        bounds: tuple[float, float] | None,
        model_variance: str | None,
        errors: str,
        group: np.ndarray | None = None,
    ) -> Weighting:
        check_choice("method", method, METHODS)
        check_choice("errors", errors, ("exact", "r_survey"))
        if method == "linear" and bounds is not None:
            method = "truncated"
        if (bounds is None) == (method in ("logit", "truncated")):
            raise SurveyError(
                '`bounds` go with the methods "logit" and "truncated", which need them.'
            )
        lower, upper = _bounds(bounds)
        if method == "logit" and not -np.inf < lower < 1 < upper < np.inf:
            raise SurveyError(
                'For "logit", `bounds` must be finite and lie on both sides of 1.'
            )
        precision = None
        if model_variance is not None:
            variances = self.table.positive(model_variance)
            if group is not None:
                variances = (np.bincount(group, variances) / np.bincount(group))[group]
            precision = pad(1 / variances, self.rows)
        rule = Calibration(
            method, lower, upper, np.inf, precision, errors == "r_survey"
        )
        return self._meet(
            f"calibration ({method})",
            rule,
            self._controls(targets, size, self.weights != 0),
            group=group,
        )

    def _controls(
        self, targets: Targets, size: float | None, rows: np.ndarray
    ) -> Controls:
        controls = Controls(self.rows)
        if size is not None:
            controls.add_size(size, len(self.table))
        controls.add(self.table, targets, rows)
        for (name, _), total in zip(controls.labels, controls.totals, strict=True):
            if np.isnan(total):
                raise DataError(f"The control for {name!r} must be a number, not None.")
        return controls

    def trim(self, lower: float | None, upper: float | None) -> Weighting:
        if lower is None and upper is None:
            raise SurveyError("Give `lower`, `upper` or both.")
        lower, upper = _bounds((lower, upper))
        mean = self.weights.sum() / (self.weights != 0).sum()
        fail_if(  # under a trace, the solver reports it
            (mean < lower) | (mean > upper),
            Status.UNMET_CONTROL,
            lambda: SurveyError(
                f"The mean weight, {mean:.6g}, lies outside the limits, so trimming "
                "cannot keep the total."
            ),
        )
        controls = Controls(self.rows)
        controls.add_numeric("size", np.ones(len(self.table)), np.nan)
        return self._meet("trimming", Trimming(lower, upper), controls)

    def read_response(self, variable: Any) -> tuple[Weighting, Any]:
        """Return this weighting after checking `variable`, and who responded."""
        is_sampled = self.weights != 0
        table, name = self.table.resolve(variable, "responded", is_sampled)
        values = table.get_numbers(name, allow_missing=True)
        is_invalid = is_sampled & (values != 0) & (values != 1)
        status = check_rows(table, name, is_invalid, "is {value}", "It must be 0 or 1.")
        responded = is_sampled & (values == 1)
        has_none = fail_if(
            ~responded.any(),
            Status.EMPTY_DOMAIN,
            lambda: DataError(f"Column {name!r} shows no respondents."),
        )
        return self.add_status(merge_status(status, has_none)), responded

    def by_cells(self, responded: Any, cells: Key) -> Weighting:
        controls, is_sampled = Controls(self.rows), self.weights != 0
        margin = controls.read_margin(self.table, cells, is_sampled)
        count = len(margin.levels)
        is_empty = (sum_by(responded, margin.codes, count) == 0) & (
            sum_by(is_sampled, margin.codes, count) > 0
        )
        status = fail_if(
            is_empty,
            Status.UNMET_CONTROL,
            lambda: DataError(
                f"There are no respondents where {format_key(cells)} is "
                f"{format_values(map(format_key, margin.levels[is_empty]))}. "
                "Merge such cells with others."
            ),
        )
        controls.add_margin(format_key(cells), margin, np.full(count, np.nan))
        return self.add_status(status)._meet(
            "nonresponse (cells)", Calibration("linear"), controls, responded
        )

    def by_propensity(self, responded: Any, formula: str) -> Weighting:
        is_sampled, predictors = self.weights != 0, formulas.parse_predictors(formula)
        encoder, columns = formulas.Encoder.fit(predictors, self.table, is_sampled)
        x = formulas.build_centred_matrix(
            columns, is_sampled, self.rows, encoder.intercept
        )[0]
        responded = pad(responded, self.rows, 0, float)
        step = Step(Propensity(), Columns(x), np.zeros(len(x)), responded=responded)
        arrays, _ = with_step(self.arrays, step)
        # Where no similar row responded, no weight can represent a row.
        is_separated = (
            (arrays.solutions[-1] @ x)[: len(is_sampled)] < -20
        ) & is_sampled
        codes = [
            check_complete(self.table, name, is_sampled)
            for name in formulas.list_variables(predictors, self.table)
        ]
        status = fail_if(
            ~arrays.ok | is_separated.any(),
            Status.SEPARATION,
            lambda: ConvergenceError(
                f"The response model {formula!r} has no finite fit: units like row "
                f"{is_separated.argmax() + 1} never respond. Use fewer terms."
            ),
        )
        weighting = self.add_status(merge_status(*codes, status))
        return weighting.after("nonresponse (propensity)", arrays)

    def in_one_stage(
        self,
        responded: np.ndarray,
        targets: Targets,
        size: float | None,
        soft: Targets,
        strength: float,
        bounds: tuple[float, float] | None,
        stiffness: float,
    ) -> Weighting:
        controls = self._controls(targets, size, responded)
        controls.add(self.table, soft, self.weights != 0, soft=True)
        if stiffness != np.inf:
            positive("stiffness", stiffness)
        rule = Calibration("truncated", *_bounds(bounds), float(stiffness))
        softness = np.array(controls.soft) / positive("strength", strength)
        return self._meet("single stage", rule, controls, responded, softness)

    def _meet(
        self,
        name: str,
        rule: Rule,
        controls: Controls,
        responded: np.ndarray | None = None,
        softness: np.ndarray | None = None,
        group: np.ndarray | None = None,
    ) -> Weighting:
        if not controls.labels:
            raise SurveyError("Give at least one control.")
        totals = np.array(controls.totals) - controls.shifts
        step = Step(
            rule,
            controls.columns()
            if group is None
            else controls.average_columns(group, self.weights),
            np.nan_to_num(totals),
            np.isnan(totals).astype(float) if np.isnan(totals).any() else None,
            softness,
            None if responded is None else pad(responded, self.rows, 0, float),
        )
        arrays, misses = with_step(self.arrays, step)
        layout = (
            tuple(controls.labels),
            np.array(controls.centres),
            np.array(controls.soft),
        )
        result = self.after(name, arrays, *layout, controls.size or 0.0)
        status = fail_if(
            ~arrays.ok, Status.UNMET_CONTROL, lambda: result._explain_misses(misses)
        )
        if not is_traced(arrays.weights):
            result._announce_negative()
        return result.add_status(merge_status(controls.status, status))

    def _explain_misses(self, misses: Any) -> ConvergenceError:
        record, misses = self.records[-1], np.abs(misses)
        worst = np.argsort(-misses)[: np.count_nonzero(~(misses <= TOLERANCE))]
        remedy = (
            "They may contradict each other, the bounds, or the range of the sample."
        )
        if misses.max() < 1e-4:
            remedy = (
                "Controls that share a margin disagree slightly, perhaps by rounding. "
                "Scale them so that they agree."
            )
        return ConvergenceError(
            f"No weights of {record.name} meet the controls: "
            f"{_describe(record.gaps(record.after).iloc[worst])}. {remedy}"
        )

    def after(self, name: str, arrays: ArrayDesign, *layout: Any) -> Weighting:
        before, after = self.arrays.weights, arrays.weights
        record = Record(name, arrays.steps[-1], before, after, *layout)
        result = replace(self, arrays=arrays, records=(*self.records, record))
        if not is_traced(after):
            result._announce_moved()
        return result

    def _announce_negative(self) -> None:
        if (negative := np.flatnonzero(self.weights < 0)).size:
            warn(
                f"{negative.size} weights are negative, "
                f"the first in row {negative[0] + 1}. "
                'They are kept; method "raking" or `bounds` would avoid them.'
            )

    def _announce_moved(self) -> None:
        *earlier, last = self.records
        if not self.arrays.ok:
            return
        for record in earlier:
            if record.step.responded is not None and record.step.softness is None:
                continue  # later steps are meant to improve on a nonresponse adjustment
            if isinstance(record.step.rule, Trimming) or not record.labels:
                continue
            gaps, was = record.gaps(last.after), record.gaps(last.before)
            slack = 1e-7 * (gaps["target"].abs() + gaps["before"].abs())
            moved = (
                (gaps["gap"].abs() > slack) & (was["gap"].abs() <= slack) & ~record.soft
            )
            if moved.any():
                warn(
                    f"After {last.name}, earlier controls no longer hold: "
                    f"{_describe(gaps[moved])}."
                )


def _describe(gaps: pd.DataFrame) -> str:
    rows = zip(gaps.index[:4], gaps["reached"], gaps["target"], strict=False)
    text = "; ".join(
        f"{' = '.join(filter(None, label))} reaches {_format_pair(reached, target)}"
        for label, reached, target in rows
    )
    return text + f"; and {len(gaps) - 4} more" * (len(gaps) > 4)


def _format_pair(reached: float, target: float) -> str:
    """Format both with six digits, or as many as it takes to tell them apart."""
    digits = next(
        (n for n in range(6, 17) if f"{reached:.{n}g}" != f"{target:.{n}g}"), 6
    )
    return f"{reached:.{digits}g} of {target:.{digits}g}"


def _bounds(bounds: Any) -> tuple[float, float]:
    try:
        lower, upper = (None, None) if bounds is None else bounds
        lower = float(-np.inf if lower is None else lower)
        upper = float(np.inf if upper is None else upper)
    except TypeError, ValueError:
        raise SurveyError(f"Bounds are two numbers, not {bounds!r}.") from None
    if not lower < upper:
        raise SurveyError(
            f"The lower bound, {lower}, must be below the upper, {upper}."
        )
    return lower, upper
