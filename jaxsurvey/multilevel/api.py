"""Fit a two-level model to a data frame."""

from collections.abc import Sequence
from inspect import signature
from typing import Any

import numpy as np

from jaxsurvey.core.errors import ConvergenceError, SurveyError, check_choice
from jaxsurvey.core.mcmc import diagnose
from jaxsurvey.core.precision import float64
from jaxsurvey.core.status import Status
from jaxsurvey.designs.design import Design, as_list
from jaxsurvey.multilevel.arrays import FAMILIES, SCALINGS
from jaxsurvey.multilevel.design_variance import apply_design_variance, check_design
from jaxsurvey.multilevel.em import MAX_ITERATIONS
from jaxsurvey.multilevel.encoding import EncodedSample, WeightColumns, encode_sample
from jaxsurvey.multilevel.inference import MultilevelArrayFit
from jaxsurvey.multilevel.methods import METHODS, choose_method
from jaxsurvey.multilevel.results import MultilevelFit
from jaxsurvey.tables import formulas
from jaxsurvey.tables.frames import Frame


def _build_error(
    sample: EncodedSample, method: str, array_fit: MultilevelArrayFit
) -> SurveyError:
    """Explain the status of a failed fit."""
    labels, status = sample.labels, Status(int(array_fit.status))
    title, names = labels.format_title(method), labels.encoder.names
    x, error = sample.data.x[sample.data.unit_weights != 0], None
    cause = "The outcome may not vary within clusters."
    if status == Status.SINGULAR:
        error = formulas.find_redundancy_error(x.T, names)
        cause = "Its columns are collinear among the clusters that it uses."
    elif status == Status.SEPARATION:
        sizes = np.abs(np.nan_to_num(array_fit.last_coefficients)) * x.std(0)
        cause = f"The term {names[sizes.argmax()]!r} may separate the outcomes."
    elif status == Status.ITERATION_LIMIT:
        cause = f'It stopped after {MAX_ITERATIONS:,} iterations. Use method="pseudo".'
    elif (
        method == "bayes" and np.isfinite(np.asarray(array_fit.last_coefficients)).all()
    ):
        diagnose(array_fit.details["chains"], title)
    error = error or ConvergenceError(f"{title} did not converge. {cause}")
    vars(error)["status"] = status
    return error


@float64
def fit(
    formula: str,
    data: Frame | Design,
    *,
    cluster: str | Sequence[str],
    random: str = "1",
    cluster_weights: str | None = None,
    unit_weights: str | None = None,
    overall_weights: str | None = None,
    strata: str | Sequence[str] | None = None,
    scaling: str | None = "default",
    family: str = "gaussian",
    method: str | None = None,
    missing: str = "error",
    **options: Any,
) -> MultilevelFit:
    """Fit a model with random effects to a sample of clusters and units.

    For unit j of cluster i, with a link g, the model is::

        g(E[y_ij | v_i]) = x_ij' beta + z_ij' v_i,   v_i ~ N(0, G)

    Parameters
    ----------
    formula
        The outcome and the fixed effects, such as `"score ~ hours"`.
    data
        A table with one row for each unit. A `Design` of such rows supplies the overall
        weights and the variance, by linearisation or by its replicates.
    cluster
        The column, or columns, that identify the clusters.
    random
        A formula for the terms whose coefficients vary by cluster: at most 4 columns.
    cluster_weights
        The column of the clusters' inverse probabilities.
    unit_weights, overall_weights
        Give at most one: the column of each unit's inverse probability given its
        cluster, or of that times the cluster's weight.
    strata
        The column, or columns, of the clusters' strata.
    scaling
        How pseudo-ML rescales the unit weights: "size", "effective" or "none". The
        default is "size", but "none" for "em" and the stated h-likelihood.
    family
        "gaussian", "binomial" (logit link) or "poisson" (log link).
    method
        "pseudo", "pairwise", "em", "h_likelihood" or "bayes". The default is
        "pairwise" if the unit weights vary within clusters and `scaling` is not
        given, and otherwise "pseudo".
    missing
        "drop" leaves out rows with missing values; "error" refuses them.
    **options
        For "pseudo": `nodes`, `reml`, `errors`. For "pairwise": `cluster_size`,
        `nodes`, `errors`. For "em": `correction`. For "h_likelihood": `form`,
        `correlation`, `position`, `rho`, `unsampled`, `variances`, `reml`, `errors`.
        For "bayes": `nodes`, `draws`, `seed`. The manual describes each.

    Returns
    -------
    MultilevelFit
        The coefficients, variance components and predicted effects.

    Raises
    ------
    DataError
        If a column has missing or invalid values, or the model matrix is singular.
    ConvergenceError
        If the fit has no finite solution.

    Examples
    --------
    >>> import jaxsurvey as js
    >>> model = js.multilevel.fit(
    ...     "score ~ hours",
    ...     js.examples.pupils(),
    ...     cluster="school",
    ...     cluster_weights="school_weight",
    ... )
    >>> model.method, list(model.variances.index)
    ('pseudo', ['Intercept', 'residual'])
    """
    if method is not None:
        check_choice("method", method, METHODS)
    check_choice("family", family, FAMILIES)
    scaling = scaling or "none"
    check_choice("scaling", scaling, ("default", *SCALINGS))
    if family == "gaussian":  # whose integrals are exact
        options.pop("nodes", None)
    if "weights" in options:
        raise SurveyError(
            "Each level has weights of its own: give `cluster_weights`, and "
            "`unit_weights` or `overall_weights`."
        )
    weight_columns = WeightColumns(cluster_weights, unit_weights, overall_weights)
    sample = encode_sample(
        formula,
        data,
        as_list(cluster),
        random,
        weight_columns,
        as_list(strata),
        family,
        missing,
    )
    method = method or choose_method(sample, scaling, options)
    option_names = list(signature(METHODS[method]).parameters)[2:]
    for option in options:
        check_choice(f"{method} option", option, option_names)
    plan = METHODS[method](sample, scaling, **options)
    plan.arguments.update(family=family, coefficient_map=sample.uncentring_matrix)
    sample = plan.sample
    if isinstance(data, Design):
        check_design(data, sample.index, plan, method)
    array_fit = plan.function(
        sample.data, design=sample.build_design(), **plan.arguments
    )
    if not array_fit.ok:
        raise _build_error(sample, method, array_fit)
    if isinstance(data, Design):
        array_fit, notes = apply_design_variance(array_fit, data, sample.index, plan)
        sample = sample.add_notes(*notes)
    result = MultilevelFit(array_fit, sample.labels, method)
    if plan.add_results is not None:
        plan.add_results(result, array_fit)
    return result
