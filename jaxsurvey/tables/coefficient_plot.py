"""A forest plot of estimates and their confidence intervals."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
lazy from matplotlib.figure import Figure
lazy from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from jaxsurvey.core.errors import SurveyError, check_choice
from jaxsurvey.tables.frames import format_key

MAX_PLOTTED_TERMS = 200
# The ticks within each decade, for an axis that spans fewer than so many decades.
_LOG_TICKS = (1, (1, 1.2, 1.5, 2, 3, 4, 5, 6, 8)), (3, (1, 2, 5)), (np.inf, (1,))


def create_axes(ax: Any, height: float) -> Any:
    """Return `ax`, or the axes of a new figure that pyplot does not manage."""
    if ax is not None:
        return ax
    return Figure(figsize=(7, height), layout="constrained").subplots()


def plot_coefficients(
    result: Any,
    *,
    terms: Sequence[Hashable] | None = None,
    level: float = 0.95,
    ax: Any = None,
) -> Figure:
    """Plot each estimate with its interval; exponentiated ones on a log axis.

    Parameters
    ----------
    result
        An `Estimate`.
    terms
        Labels of the estimates to plot, in order. By default all but "Intercept".
    level
        Confidence level of the intervals.
    ax
        Matplotlib axes to draw on. By default those of a new figure.

    Returns
    -------
    Figure
        The figure that holds the axes.

    Raises
    ------
    SurveyError
        If a term is unknown, or there are none or more than 200.
    """
    labels = list(result.estimate.index)
    if terms is None:
        terms = [each for each in labels if not str(each).endswith("Intercept")]
        terms = terms or labels
    terms = [terms] if isinstance(terms, str) else list(terms)
    if not 1 <= len(terms) <= MAX_PLOTTED_TERMS:
        raise SurveyError(
            f"A plot shows 1 to {MAX_PLOTTED_TERMS} estimates, not {len(terms):,}. "
            "Select them with `terms`."
        )
    for term in terms:
        check_choice("term", term, labels)
    indices = [labels.index(term) for term in terms]
    estimate = result.estimate.to_numpy()[indices]
    lower, upper = result.confint(level).to_numpy()[indices].T

    ax, positions = create_axes(ax, 1.2 + 0.3 * len(terms)), np.arange(len(terms))
    is_exponentiated = getattr(result, "log_scale", None) is not None
    if is_exponentiated:
        ax.set_xscale("log")
        limits = np.concatenate([[1.0], lower, upper])
        limits = np.log10(limits[np.isfinite(limits) & (limits > 0)])
        steps = next(steps for span, steps in _LOG_TICKS if np.ptp(limits) < span)
        ax.xaxis.set_major_locator(LogLocator(subs=steps))
        ax.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        ax.xaxis.set_minor_formatter(NullFormatter())
    if hasattr(result, "pvalue"):
        ax.axvline(float(is_exponentiated), color="grey", linewidth=0.8, linestyle="--")
    ax.hlines(positions, lower, upper, color="C0")
    ax.plot(estimate, positions, "o", color="C0")
    # Without parse_math=False, Matplotlib interprets text between "$" signs.
    ax.set_yticks(positions, [format_key(term) for term in terms], parse_math=False)
    ax.set_ylim(len(terms) - 0.5, -0.5)
    ax.set_xlabel(f"Estimate and {100 * level:g}% interval")
    ax.set_title(result.title, fontsize="medium", parse_math=False, wrap=True)
    return ax.get_figure(root=True)
