"""Survival analyses on a design: encode, compute, label."""

from typing import Any

import numpy as np
import pandas as pd

from jaxsurvey.core.errors import (
    ConvergenceError,
    DataError,
    check_choice,
    format_values,
)
from jaxsurvey.core.padding import pad
from jaxsurvey.core.precision import float64
from jaxsurvey.designs.comparison import (
    Comparison,
    check_group_count,
    compute_joint_test,
)
from jaxsurvey.designs.design import Design
from jaxsurvey.designs.labelling import describe_missing_values, label_estimates
from jaxsurvey.designs.likelihood_summary import LikelihoodSummary
from jaxsurvey.designs.selection import Selection
from jaxsurvey.designs.size_limits import check_derivative_count
from jaxsurvey.designs.variance import estimate_variance
from jaxsurvey.survival import arrays, encoding
from jaxsurvey.survival.results import CoxFit, CurveData, SurvivalCurves
from jaxsurvey.tables import formulas, outcomes
from jaxsurvey.tables.frames import format_key

_METHOD_TITLES = {
    "kaplan_meier": "Kaplan-Meier",
    "fleming_harrington": "Fleming-Harrington",
}


@float64
def fit_cox(
    design: Design,
    formula: str,
    *,
    time: Any,
    event: Any,
    entry: Any = None,
    strata: Any = None,
    ties: str = "efron",
    missing: str = "error",
) -> CoxFit:
    """Fit Cox's proportional hazards model by weighted partial likelihood.

    Parameters
    ----------
    design
        A `Design`, or a `twophase.Design` such as that of a case-cohort study.
    formula
        The predictors alone, such as "age + sex".
    time
        When follow-up ended: a column, an expression or values, none negative.
    event
        1 or true if it ended in the event, and 0 or false if it was censored.
    entry
        When follow-up began, for delayed entry. A row is at risk in (entry, time].
    strata
        Columns whose combinations each have their own baseline hazard. They need not be
        the design's strata.
    ties
        "efron" or "breslow".
    missing
        With "drop", rows without a value are outside the domain.

    Returns
    -------
    CoxFit
        Log hazard ratios with design-based errors.

    Raises
    ------
    DataError
        If a time is negative, an entry is not before its exit, there are no events, or
        a column is redundant.
    ConvergenceError
        If the partial likelihood has no finite maximum.

    References
    ----------
    Binder (1992), Biometrika 79, 139-147.

    Examples
    --------
    >>> design = Design({"t": [1, 2, 3, 4], "e": [1, 1, 1, 0], "x": [1, 0, 1, 0]})
    >>> fit_cox(design, "x", time="t", event="e").estimate.round(3).item()
    0.941
    """
    check_choice("ties", ties, ("efron", "breslow"))
    predictors = formulas.parse_predictors(formula)
    selection = Selection(design, missing)
    design = selection.design
    selection.require(design.table, formulas.list_variables(predictors, design.table))
    follow_up, domains = encoding.encode_follow_up(
        selection, time, event, entry, strata
    )
    encoder, x = encoding.encode_predictors(predictors, selection, domains)
    names, rows, row_mask = encoder.names[1:], design.weighting.rows, selection.inside
    data = arrays.CoxData(x, encoding.encode_risk_sets(follow_up, rows)[0])
    weights = pad(design.weighting.weights * row_mask, rows, 0)

    fit, derivatives = arrays.linearise_cox(weights, data, use_efron=ties == "efron")
    if not fit.ok:
        raise formulas.find_redundancy_error(
            x[:, weights != 0], names
        ) or ConvergenceError(
            f"{formula!r} has no finite fit. A level may have no events, or a "
            "predictor may order the event times perfectly. Merge levels or drop terms."
        )
    record = estimate_variance(
        design,
        arrays.CoxRefit(ties == "efron"),
        (data, fit.theta),
        row_mask=row_mask,
        estimate=fit.theta,
        derivatives=derivatives,
        is_model=True,
    )

    settings = dict(
        zip(("times", "events", "entry times", "strata"), follow_up, strict=True)
    )
    settings |= {"events": 1.0 * follow_up.is_event, "ties": ties}
    # Rescaling the weights by c adds -log(c) times the events' weight to `loglik`.
    shift = (
        np.log(weights.sum() / row_mask.sum())
        * weights[: len(row_mask)]
        @ follow_up.is_event
    )
    loglik = float(fit.loglik)
    likelihood = LikelihoodSummary(
        settings,
        weights,
        x,
        names,
        1,
        np.eye(len(x)),
        loglik,
        fit.information,
        loglik + shift,
        1.0,
    )
    notes = [
        f"{follow_up.is_event.sum():,} events in {row_mask.sum():,} sampled rows.",
        *outcomes.describe_levels(encoder),
        *selection.notes,
        *record.describe_missing_intervals(),
    ]
    title = f"{formula} (Cox, {ties.title()} ties)"
    return CoxFit(fit.theta, record, encoder, likelihood, title=title, notes=notes)


@float64
def estimate_survival(
    design: Design,
    *,
    time: Any,
    event: Any,
    at: Any = None,
    by: Any = None,
    entry: Any = None,
    method: str = "kaplan_meier",
    interval: str = "log_log",
    missing: str = "error",
) -> SurvivalCurves:
    """Estimate the probability of surviving past given times.

    Parameters
    ----------
    design, time, event, entry, missing
        As for `fit_cox`.
    at
        The times at which to give standard errors and intervals. By default, the
        deciles of the event times.
    by
        The column or columns whose combinations each get a curve.
    method
        "kaplan_meier", the product limit, or "fleming_harrington", which is exp(-H) for
        the cumulative hazard H.
    interval
        The scale on which intervals are symmetric: "log_log" or "log".

    Returns
    -------
    SurvivalCurves
        Estimates by domain and time, with `at_risk`, `median`, the full `curves` and
        `plot()`. Past a domain's last observed time they are NaN, unless they are 0.

    Raises
    ------
    DataError
        If a time is negative, an entry is not before its exit, or there are no events.

    Examples
    --------
    >>> design = Design({"t": [1, 2, 3, 4], "e": [1, 0, 1, 0]})
    >>> estimate_survival(design, time="t", event="e", at=3).estimate.round(6).item()
    0.375
    """
    check_choice("method", method, _METHOD_TITLES)
    check_choice("interval", interval, ("log_log", "log"))
    selection = Selection(design, missing)
    follow_up, domains = encoding.encode_follow_up(selection, time, event, entry, by)
    design = selection.design
    row_mask = selection.inside
    times = encoding.encode_times(at, follow_up)
    check_derivative_count(design, len(times), "Give fewer times in `at`.")
    risk_sets, index = encoding.encode_risk_sets(follow_up, design.weighting.rows)
    slots = np.arange(domains.slots)
    start, stop = (
        index.count_preceding(slots, each) for each in (-np.inf, times[:, None])
    )
    remaining, at_risk = encoding.count_at_risk(follow_up, row_mask, domains, times)

    is_product_limit = method == "kaplan_meier"
    record = estimate_variance(
        design,
        arrays.SurvivalAtTimes(is_product_limit),
        (risk_sets, start, stop, pad(remaining > 0, domains.slots, False)),
        row_mask=row_mask,
        domains=domains,
        allow_for_skewness=False,
    )

    event_counts = domains.sum_rows(follow_up.is_event).repeat(len(times))
    result = label_estimates(
        SurvivalCurves,
        selection,
        domains,
        record,
        pd.Index(times, name=selection.resolve(time, "time")[1]),
        f"Survival ({_METHOD_TITLES[method]})",
        "Past the last observed time",
        interval_scale=interval,
        boundary_row_count=np.where(
            record.estimate == 0, event_counts, domains.flat(at_risk)
        ),
    )
    result.at_risk = pd.Series(
        domains.flat(at_risk), result.estimate.index, name="at_risk"
    )
    weights = pad(design.weighting.weights * row_mask, design.weighting.rows, 0)
    result._curve_data = CurveData(
        domains, row_mask, follow_up, risk_sets, weights, start, is_product_limit
    )
    return result


@float64
def compare_survival(
    design: Design,
    *,
    time: Any,
    event: Any,
    by: Any,
    entry: Any = None,
    strata: Any = None,
    missing: str = "error",
) -> Comparison:
    """Test that all groups have the same survival, by the log-rank test.

    Each group's score is its weighted events less those expected under one common
    hazard. The scores are tested against their design-based covariance.

    Parameters
    ----------
    design, time, event, entry, strata, missing
        As for `fit_cox`.
    by
        The column or columns that define 2 to 64 groups.

    Returns
    -------
    Comparison
        The scores of the groups after the first. `statistic` is referred to F. For two
        groups it is the squared ratio of the score to its standard error.

    Raises
    ------
    DataError
        If a time is negative, there are no events, or there is only one group.

    Examples
    --------
    >>> design = Design({"t": [1, 2, 3, 4], "e": [1, 1, 1, 0], "g": list("baba")})
    >>> compare_survival(design, time="t", event="e", by="g").estimate.round(3).item()
    0.667
    """
    selection = Selection(design, missing)
    selection.domains(by)  # drops the rows without a group before events are counted
    follow_up, _ = encoding.encode_follow_up(selection, time, event, entry, strata)
    design, groups = selection.design, selection.domains(by)
    levels, identity = check_group_count(groups), np.eye(groups.count)
    record = estimate_variance(
        design,
        arrays.LogRankScores(groups.count),
        (encoding.encode_risk_sets(follow_up, design.weighting.rows)[0], groups.padded),
        row_mask=selection.inside,
    )
    # A group inside one sampled unit has no estimate of its own variance.
    record.is_single_unit |= groups.count_units(selection.inside).is_single_unit
    tolerance = 1e-9 * np.abs(design.weighting.weights) @ follow_up.is_event
    is_isolated = record.estimate**2 + record.variances() <= tolerance**2
    if is_isolated.any():
        raise DataError(
            f"The groups {format_values(map(format_key, levels[is_isolated]))} are "
            "never at risk together with another group at an event time. Check that "
            "`strata` and `entry` do not separate the groups."
        )
    notes = [*selection.notes, *describe_missing_values(record, levels)]
    record, test = compute_joint_test(
        record, identity[1:], identity, design.df_option, 0
    )
    test.title = "Log-rank test"
    title = "Observed less expected events"
    return Comparison(
        pd.Series(record.estimate, levels[1:]), record, test, title, notes
    )
