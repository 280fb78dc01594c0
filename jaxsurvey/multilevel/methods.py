"""Each method of `fit`: its options, its array function and its extra results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsurvey.core.errors import (
    SurveyError,
    check_choice,
    check_count,
    check_seed,
    positive,
    warn,
)
from jaxsurvey.core.execution import create_key
from jaxsurvey.core.mcmc import check_draws, diagnose
from jaxsurvey.core.padding import pad
from jaxsurvey.multilevel import arrays, correlations
from jaxsurvey.multilevel.em import MAX_ITERATIONS
from jaxsurvey.multilevel.encoding import EncodedSample
from jaxsurvey.multilevel.inference import MultilevelArrayFit
from jaxsurvey.multilevel.pair_weights import count_pairs
from jaxsurvey.multilevel.results import MultilevelFit
from jaxsurvey.tables.frames import Frame

MAX_QUADRATURE_POINTS = 2000
# Pseudo-ML's bias, in unit standard deviations, is at most about the unit weights'
# coefficient of variation divided by the rows of a cluster.
_NEGLIGIBLE_WEIGHT_VARIATION = 0.1
_LARGE_CLUSTER_ROWS, _MANY_PAIRS = 50, 1_000_000


class FitPlan(NamedTuple):
    """How to fit a sample: `function(sample.data, design=..., **arguments)`.

    `add_results(fit, array_fit)` attaches what is particular to the method.
    """

    sample: EncodedSample
    function: Callable[..., MultilevelArrayFit]
    arguments: dict[str, Any]
    add_results: Callable[[MultilevelFit, MultilevelArrayFit], None] | None = None


def _scale_weights(sample: EncodedSample, scaling: str, default: str) -> EncodedSample:
    scaling = default if scaling == "default" else scaling
    if not sample.is_weighted or scaling == "none":
        return sample
    weights = arrays.scaled(sample.data, scaling).unit_weights
    return replace(sample, data=sample.data._replace(unit_weights=weights))


def _check_nodes(sample: EncodedSample, nodes: int | None) -> int | None:
    if nodes is None or sample.labels.family == "gaussian":  # with exact integrals
        return None
    maximum = int(MAX_QUADRATURE_POINTS ** (1 / len(sample.labels.effects)))
    return check_count("nodes", nodes, maximum=min(100, maximum))


def _require_intercept(sample: EncodedSample, method: str) -> None:
    if sample.labels.effects != ["Intercept"]:
        raise SurveyError(
            f"method={method!r} fits only a random intercept. Use the default method "
            "for random slopes."
        )


def _needs_listed_pairs(sample: EncodedSample) -> bool:
    return sample.labels.family != "gaussian" or sample.labels.effects != ["Intercept"]


def choose_method(
    sample: EncodedSample, scaling: str, options: Mapping[str, Any]
) -> str:
    """Choose the pairwise likelihood wherever pseudo-ML may be noticeably biased."""
    if "cluster_size" in options:
        return "pairwise"
    if (
        scaling != "default"
        or "reml" in options
        or options.get("errors") == "model"
        or sample.compute_weight_variation() <= _NEGLIGIBLE_WEIGHT_VARIATION
    ):
        return "pseudo"
    sizes = sample.index.sizes
    is_expensive = _needs_listed_pairs(sample) and count_pairs(sizes) > _MANY_PAIRS
    has_large_clusters = np.mean(1 / sizes) <= 1 / _LARGE_CLUSTER_ROWS
    return "pseudo" if is_expensive and has_large_clusters else "pairwise"


def _plan_pseudo(
    sample: EncodedSample,
    scaling: str,
    nodes: int | None = None,
    reml: bool = False,
    errors: str | None = None,
) -> FitPlan:
    if reml and (sample.is_weighted or sample.labels.family != "gaussian"):
        raise SurveyError("REML is for linear models without weights.")
    errors = errors or ("model" if reml else "sandwich")
    if errors == "model" and sample.is_weighted:
        raise SurveyError('errors="model" is invalid with weights. Use "sandwich".')
    arguments = {"nodes": _check_nodes(sample, nodes), "reml": bool(reml)}
    sample = _scale_weights(sample, scaling, "size")
    return FitPlan(sample, arrays.pseudo, arguments | {"errors": errors})


def _plan_pairwise(
    sample: EncodedSample,
    scaling: str,
    cluster_size: str | None = None,
    nodes: int | None = None,
    errors: str | None = None,
) -> FitPlan:
    if scaling not in ("default", "none"):
        raise SurveyError(
            f"scaling={scaling!r} would bias the pairwise likelihood, which needs the "
            'inverse probabilities themselves. Omit it, or use method="pseudo".'
        )
    index = sample.index
    if (index.sizes > 1).sum() < 2:
        raise SurveyError(
            "The pairwise likelihood needs two clusters with at least two rows each. "
            'Use method="pseudo".'
        )
    arguments: dict[str, Any] = {
        "nodes": _check_nodes(sample, nodes),
        "errors": errors or "sandwich",
    }
    if _needs_listed_pairs(sample):
        arguments["pairs"] = arrays.list_pairs(index.codes, index.row_mask)
    if cluster_size is not None:
        sizes = index.read_cluster_values(cluster_size)
        index.raise_if_invalid(
            sizes < index.sizes,
            f"has more rows than its `cluster_size` {cluster_size!r}.",
        )
        arguments["cluster_sizes"] = pad(sizes, len(sample.data.cluster_weights), 0)
    if single_count := int((index.sizes == 1).sum()):
        sample = sample.add_notes(
            f"{single_count:,} clusters have one row, and so no pair. Their effects "
            "are predicted, but they do not enter the fit."
        )

    def warn_of_small_clusters(fit: MultilevelFit, array_fit: Any) -> None:
        share = np.mean(index.sizes < 3)
        if array_fit.details["size_exponent"] > 0 and share > 0.25:
            note = (
                f"{share:.0%} of the clusters have fewer than 3 rows, too few to "
                "estimate their population sizes, so the fit may be biased. Pass the "
                'column of those sizes as `cluster_size`, or scaling="size" if the '
                "unit weights are unrelated to the outcome."
            )
            warn(note)
            fit.notes = [*fit.notes, note]

    return FitPlan(sample, arrays.pairwise, arguments, warn_of_small_clusters)


def _add_em_results(
    unit_level_centres: np.ndarray, fit: MultilevelFit, array_fit: MultilevelArrayFit
) -> None:
    details, clusters = array_fit.details, fit.effects.index
    changes = details["trace"][: details["iterations"]]
    iterations = pd.RangeIndex(1, len(changes) + 1, name="iteration")
    fit.trace = pd.Series(changes, iterations, name="change")
    intercepts = details["direct"] - unit_level_centres @ array_fit.estimate
    direct = {"estimate": intercepts, "variance": details["direct_variance"]}
    fit.direct = pd.DataFrame(direct)[: len(clusters)].set_axis(clusters)
    if count := int(fit.direct["estimate"].isna().sum()):
        note = (
            f"{count:,} clusters have no estimate of their own, because all their "
            "outcomes are equal. They still enter the fit."
        )
        fit.notes = [*fit.notes, note]


def _plan_em(sample: EncodedSample, scaling: str, correction: bool = False) -> FitPlan:
    _require_intercept(sample, "em")
    index, x = sample.index, sample.data.x
    varies = [index.detect_variation(column, 1e-9).any() for column in x.T]
    arguments = {
        "is_cluster_level": ~np.array(varies),
        "correction": bool(correction),
        "trace_length": MAX_ITERATIONS,
    }
    sample = _scale_weights(sample, scaling, "none")
    centres = (np.eye(len(varies)) - sample.uncentring_matrix).sum(0)
    return FitPlan(
        sample, arrays.em, arguments, partial(_add_em_results, centres * varies)
    )


def _add_adjustment(fit: MultilevelFit, array_fit: MultilevelArrayFit) -> None:
    fit.adjustment = float(array_fit.details["adjustment"])


def _plan_h_likelihood(
    sample: EncodedSample,
    scaling: str,
    form: str = "weighted",
    correlation: Any = None,
    position: str | Sequence[str] | None = None,
    rho: float | None = None,
    unsampled: Frame | None = None,
    variances: Mapping[str, float] | None = None,
    reml: bool = True,
    errors: str = "sandwich",
) -> FitPlan:
    _require_intercept(sample, "h_likelihood")
    sample = _scale_weights(sample, scaling, "none" if form == "stated" else "size")
    arguments: dict[str, Any] = {"form": form, "reml": bool(reml), "errors": errors}
    structure = None
    if isinstance(correlation, str):
        structure = correlations.build_from_positions(
            sample.index, sample.cluster_columns, correlation, position, rho, unsampled
        )
    elif not (position is None and rho is None and unsampled is None):
        raise SurveyError(
            "`position`, `rho` and `unsampled` need a `correlation` among "
            f"{correlations.KINDS}."
        )
    elif correlation is not None:
        structure = correlations.build_from_matrix(sample.index, correlation)
    if structure is not None:
        arguments["correlation"] = structure.correlation
        padded_count = len(structure.correlation.matrix)
        weights = pad(
            sample.data.cluster_weights[: len(sample.index.labels)], padded_count, 0
        )
        sample = replace(
            sample,
            data=sample.data._replace(cluster_weights=weights),
            labels=replace(
                sample.labels, clusters=structure.labels, rho=structure.rho_label
            ),
        )
    if variances is not None:
        names = ["Intercept", *["residual"] * (sample.labels.family == "gaussian")]
        for name in variances:
            check_choice("variance", name, names)
        arguments["variances"] = np.array(
            [positive(n, variances[n]) if n in variances else np.nan for n in names]
        )
    return FitPlan(sample, arrays.h_likelihood, arguments, _add_adjustment)


def _add_diagnostics(fit: MultilevelFit, array_fit: MultilevelArrayFit) -> None:
    fit.diagnostics = diagnose(array_fit.details["chains"], fit.title)
    fit.notes = [*fit.notes, str(fit.diagnostics)]


def _plan_bayes(
    sample: EncodedSample,
    scaling: str,
    nodes: int | None = None,
    draws: int = 500,
    seed: int = 1,
) -> FitPlan:
    return FitPlan(
        _scale_weights(sample, scaling, "size"),
        partial(arrays.bayes, create_key(check_seed(seed))),
        {"nodes": _check_nodes(sample, nodes), "draws": check_draws(draws)},
        _add_diagnostics,
    )


METHODS: dict[str, Callable[..., FitPlan]] = {
    "pseudo": _plan_pseudo,
    "pairwise": _plan_pairwise,
    "em": _plan_em,
    "h_likelihood": _plan_h_likelihood,
    "bayes": _plan_bayes,
}
