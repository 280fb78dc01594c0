"""Multilevel fits for `jit`, `vmap` and `grad`. They never raise on data values.

Every fit takes these arguments:

- `data`, a `Clustered` record. Its weights are used as they are: see `scaled`.
- `design`, an `ArrayDesign` with one row for each cluster, for example with strata. By
  default the clusters are drawn with replacement.
- `coefficient_map`, a matrix that turns the fitted coefficients into the reported
  ones, for example to undo a centring of the columns.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Float, Int, PRNGKeyArray

from jaxsurvey.core.errors import SurveyError, check_choice
from jaxsurvey.core.execution import jit
from jaxsurvey.core.families import Family
from jaxsurvey.core.mixed import gaussian
from jaxsurvey.core.mixed.cluster_moments import ClusterMoments, compute_cluster_moments
from jaxsurvey.core.mixed.model import Clustered as ClusteredRows
from jaxsurvey.core.precision import require_float64
from jaxsurvey.designs.arrays import ArrayDesign, single_stage
from jaxsurvey.multilevel import likelihood
from jaxsurvey.multilevel.bayes import (
    ModelWithPrior,
    calibrate_draws,
    sample_pseudo_posterior,
)
from jaxsurvey.multilevel.em import EMProblem, fit_em
from jaxsurvey.multilevel.hierarchical_likelihood import (
    Correlation,
    fit_hierarchical_likelihood,
)
from jaxsurvey.multilevel.inference import (
    ERRORS,
    MultilevelArrayFit,
    ParameterFit,
    summarize_fit,
)
from jaxsurvey.multilevel.likelihood import SCALINGS, compute_working_gram
from jaxsurvey.multilevel.pair_weights import compute_pair_weights, list_pairs
from jaxsurvey.multilevel.pairwise import fit_pairwise

__all__ = [
    "FAMILIES",
    "SCALINGS",
    "Clustered",
    "MultilevelArrayFit",
    "bayes",
    "em",
    "h_likelihood",
    "list_pairs",
    "pairwise",
    "pseudo",
    "scaled",
]

FAMILIES = ("gaussian", "binomial", "poisson")


class Clustered(NamedTuple):
    """Units in clusters, in any order. Padding is finite and has weight zero.

    Attributes
    ----------
    x, y, z
        The model matrix, the outcome, and the model matrix of the random effects.
    cluster
        Each row's cluster, numbered from zero.
    unit_weights, cluster_weights
        The inverse probability of each row given its cluster, and of each cluster.
    """

    x: Float[Any, "rows columns"]
    y: Float[Any, " rows"]
    z: Float[Any, "rows effects"]
    cluster: Int[Any, " rows"]
    unit_weights: Float[Any, " rows"]
    cluster_weights: Float[Any, " clusters"]

    def transpose_matrices(self) -> ClusteredRows:
        """Put the rows on the last axis, as the mixed-model algebra expects."""
        require_float64()
        x, y, z, unit_weights, cluster_weights = (
            jnp.asarray(array, float) for array in (*self[:3], *self[4:])
        )
        for name, matrix in {"x": x, "z": z}.items():
            if matrix.ndim != 2 or len(matrix) != len(y):
                raise SurveyError(
                    f"`{name}` has shape {matrix.shape}, but needs the shape "
                    f"(rows, columns), with the {len(y)} rows of `y`."
                )
        cluster = jnp.asarray(self.cluster)
        return ClusteredRows(x.T, y, z.T, cluster, unit_weights, cluster_weights)


def _prepare_inputs(
    data: Clustered, design: ArrayDesign | None, family: str
) -> tuple[ClusteredRows, ArrayDesign, Family]:
    """Give clusters without rows a weight of zero, and supply the default design."""
    check_choice("family", family, FAMILIES)
    rows = data.transpose_matrices()
    weights = rows.cluster_weights * (rows.count_rows() > 0)
    if design is None:
        design = single_stage(weights, stratum=1 * (weights == 0))
    return rows._replace(cluster_weights=weights), design, Family.named(family)


def _summarize_rows(
    fit: ParameterFit,
    rows: ClusteredRows,
    family: Family,
    moments: ClusterMoments | None,
    *arguments: Any,
    **details: Any,
) -> MultilevelArrayFit:
    """Call `summarize_fit` with the working model: `moments`, if they are known."""
    if family.name != "gaussian":
        fit = likelihood.detect_separation(rows, fit)
    gram = moments.gram if moments else compute_working_gram(rows, family, fit)
    return summarize_fit(fit, gram, rows.cluster_weights, *arguments, **details)


def _normalize_cluster_weights(rows: ClusteredRows) -> ClusteredRows:
    weights = rows.cluster_weights
    return rows._replace(cluster_weights=weights * (weights != 0).sum() / weights.sum())


@partial(jit, static_argnames="scaling")
def scaled(data: Clustered, scaling: str = "size") -> Clustered:
    """Rescale the unit weights within each cluster.

    Parameters
    ----------
    data
        The sample.
    scaling
        "size" makes a cluster's weights add up to its number of rows, "effective" to
        (sum w)^2 / sum w^2, and "none" leaves them unchanged.

    Returns
    -------
    Clustered
        The sample with new `unit_weights`.

    References
    ----------
    Pfeffermann, Skinner, Holmes, Goldstein and Rasbash (1998), JRSS B 60, 23-40.
    """
    check_choice("scaling", scaling, SCALINGS)
    rows = likelihood.scale_unit_weights(data.transpose_matrices(), scaling)
    return data._replace(unit_weights=rows.unit_weights)


@partial(jit, static_argnames=("family", "nodes", "reml", "errors"))
def pseudo(
    data: Clustered,
    design: ArrayDesign | None = None,
    *,
    family: str = "gaussian",
    nodes: int | None = None,
    reml: bool = False,
    errors: str = "sandwich",
    coefficient_map: Any = None,
) -> MultilevelArrayFit:
    """Maximise the pseudo-likelihood::

        sum_i w_i log integral exp(sum_j w_ij log f(y_ij | v)) N(v; 0, G) dv

    Parameters
    ----------
    data, design, coefficient_map
        As the module's description says.
    family, nodes, reml, errors
        As for `jaxsurvey.multilevel.fit`.

    Returns
    -------
    MultilevelArrayFit
        The estimates, or NaN if the fit failed.

    Examples
    --------
    >>> import jax, numpy as np
    >>> ones, y = np.ones((6, 1)), np.array([1.0, 3, 5, 7, 9, 11])
    >>> data = Clustered(ones, y, ones, np.arange(6) // 2, np.ones(6), np.ones(3))
    >>> with jax.enable_x64(True):
    ...     pseudo(data).values.round(2).tolist()
    [6.0, 9.67, 2.0]
    """
    check_choice("errors", errors, ERRORS)
    rows, design, distribution = _prepare_inputs(data, design, family)
    if family == "gaussian":
        moments = likelihood.compute_linear_moments(rows)
        fit = likelihood.fit_linear_model(moments, rows.cluster_weights, reml, errors)
    else:
        model = likelihood.build_generalised_model(rows, distribution, nodes)
        moments, fit = None, likelihood.fit_generalised_model(model, errors)
    return _summarize_rows(fit, rows, distribution, moments, design, coefficient_map)


@partial(jit, static_argnames=("family", "nodes", "errors"))
def pairwise(
    data: Clustered,
    design: ArrayDesign | None = None,
    *,
    family: str = "gaussian",
    pairs: Any = None,
    cluster_sizes: Any = None,
    nodes: int | None = None,
    errors: str = "sandwich",
    coefficient_map: Any = None,
) -> MultilevelArrayFit:
    """Maximise the weighted pairwise likelihood::

        sum_i w_i sum_(j < k) w_ijk log f(y_ij, y_ik)

    The pair weight w_ijk is w_ij w_ik / (M_i (M_i - 1)) for a cluster of M_i units.

    Parameters
    ----------
    data, design, coefficient_map
        As the module's description says. The unit weights must not be scaled.
    pairs
        The result of `list_pairs`. A linear model whose `z` is a column of ones does
        not need it, and its cost is then linear in the rows.
    cluster_sizes
        Each cluster's number of units M_i in the population. By default it is
        estimated from the unit weights.
    family, nodes, errors
        As for `jaxsurvey.multilevel.fit`.

    Returns
    -------
    MultilevelArrayFit
        `details["size_exponent"]` is 0 if the M_i were given or appear to be equal,
        and 1 if they were estimated for each cluster.

    Raises
    ------
    SurveyError
        If the model needs `pairs` and they are missing.

    References
    ----------
    Rao, Verret and Hidiroglou (2013), Survey Methodology 39, 263-282.
    """
    check_choice("errors for the pairwise likelihood", errors, ERRORS[:2])
    rows, design, distribution = _prepare_inputs(data, design, family)
    is_linear = family == "gaussian"
    if pairs is None and not (is_linear and len(rows.z) == 1):
        raise SurveyError(
            "Only a linear random-intercept model can omit `pairs`. Pass "
            "pairs=list_pairs(cluster)."
        )
    factors, exponent = compute_pair_weights(rows, cluster_sizes)
    rows = likelihood.scale_unit_weights(rows, "size")
    moments = likelihood.compute_linear_moments(rows) if is_linear else None
    fit = fit_pairwise(rows, distribution, factors, pairs, moments, nodes, errors)
    has_pairs = rows.sum_by_cluster(jnp.sign(factors[0])) > 1
    rows = rows._replace(cluster_weights=rows.cluster_weights * has_pairs)
    return _summarize_rows(
        fit,
        rows,
        distribution,
        moments,
        design,
        coefficient_map,
        has_random_weights=True,
        size_exponent=exponent,
    )


@partial(jit, static_argnames=("family", "trace_length"))
def em(
    data: Clustered,
    is_cluster_level: Any,
    design: ArrayDesign | None = None,
    *,
    family: str = "gaussian",
    correction: bool = False,
    trace_length: int = 0,
    coefficient_map: Any = None,
) -> MultilevelArrayFit:
    """Fit a random intercept by a reconstruction of Kim, Park and Lee's EM algorithm.

    Parameters
    ----------
    data, design, coefficient_map
        As the module's description says. `data.z` is not used.
    is_cluster_level
        For each column of `data.x`, whether it models the mean of the effects. Such a
        column must be constant within clusters.
    family, correction
        As for `jaxsurvey.multilevel.fit`.
    trace_length
        The number of iterations whose relative change `details["trace"]` records.

    Returns
    -------
    MultilevelArrayFit
        `details` also has "iterations", "is_monotone", and each cluster's "direct"
        estimate with its "direct_variance".

    References
    ----------
    Cohen (2016), "Discussion: Statistical Inference with Clustered Data in Survey
    Sampling", Joint Statistical Meetings, section 2.
    """
    check_choice("family for EM", family, FAMILIES[:2])
    rows, design, distribution = _prepare_inputs(data, design, family)
    rows, is_linear = rows._replace(z=jnp.ones((1, len(rows.y)))), family == "gaussian"
    weights, mask = rows.cluster_weights, jnp.asarray(is_cluster_level, float)
    if mask.shape != (len(rows.x),):
        raise SurveyError(
            f"`is_cluster_level` has shape {mask.shape}, for {len(rows.x)} columns."
        )
    moments = likelihood.compute_linear_moments(rows)
    squared = compute_cluster_moments(rows, moments.origin, rows.unit_weights**2)
    problem = EMProblem.from_moments(
        moments,
        squared,
        rows.count_rows(),
        weights,
        mask,
        correction,
        None if is_linear else rows,
    )
    fit, details = fit_em(problem, weights, trace_length)
    effective = moments.scale_weights(problem.compute_effective_factors())
    return _summarize_rows(
        fit,
        problem.scale_to_effective_size(rows),
        distribution,
        effective if is_linear else None,
        design,
        coefficient_map,
        **details,
    )


@partial(jit, static_argnames=("family", "form", "reml", "errors"))
def h_likelihood(
    data: Clustered,
    design: ArrayDesign | None = None,
    *,
    family: str = "gaussian",
    form: str = "weighted",
    correlation: Correlation | None = None,
    variances: Any = None,
    reml: bool = True,
    errors: str = "sandwich",
    coefficient_map: Any = None,
) -> MultilevelArrayFit:
    """Maximise the adjusted profile h-likelihood of a random intercept::

        p_v = h - log det(H_vv / 2 pi) / 2,   p_(beta, v) = h - log det(H / 2 pi) / 2

    Parameters
    ----------
    data, design, coefficient_map
        As the module's description says. `data.z` is not used.
    correlation
        The correlation between clusters; by default they are independent.
    variances
        Fixed values of tau^2 and any sigma^2, with NaN for those to estimate.
    family, form, reml, errors
        As for `jaxsurvey.multilevel.fit`.

    Returns
    -------
    MultilevelArrayFit
        `details["adjustment"]` is p_(beta, v) - p_v, or zero without `reml`.
    """
    check_choice("errors", errors, ERRORS)
    check_choice("form", form, ("weighted", "stated"))
    rows, design, distribution = _prepare_inputs(data, design, family)
    rows = rows._replace(z=jnp.ones((1, len(rows.y))))
    if form == "stated":
        rows = rows._replace(
            unit_weights=rows.overall_weights,
            cluster_weights=jnp.sign(rows.cluster_weights),
        )
    rows = _normalize_cluster_weights(rows)
    fit = fit_hierarchical_likelihood(
        rows, distribution, correlation, variances, reml, errors
    )
    return _summarize_rows(
        fit,
        rows,
        distribution,
        None,
        design,
        coefficient_map,
        adjustment=fit.terms.adjustment,
    )


@partial(jit, static_argnames=("family", "nodes", "chains", "warmup", "draws"))
def bayes(
    key: PRNGKeyArray,
    data: Clustered,
    design: ArrayDesign | None = None,
    *,
    family: str = "gaussian",
    nodes: int | None = None,
    coefficient_map: Any = None,
    **sampler_options: int,
) -> MultilevelArrayFit:
    """Sample the pseudo-posterior by NUTS, and rescale it to the sandwich covariance.

    Parameters
    ----------
    key
        The random key.
    data, design, coefficient_map
        As the module's description says.
    family, nodes
        As for `jaxsurvey.multilevel.fit`.
    **sampler_options
        The numbers of `chains`, `warmup` steps and `draws`.

    Returns
    -------
    MultilevelArrayFit
        `details["draws"]` has draws of the `values`.
    """
    rows, design, distribution = _prepare_inputs(data, design, family)
    rows = _normalize_cluster_weights(rows)
    weights = rows.cluster_weights
    if family == "gaussian":
        moments = likelihood.compute_linear_moments(rows)
        model, solution = gaussian.maximize_likelihood(moments, weights)
        start = solution.theta
    else:
        model = likelihood.build_generalised_model(rows, distribution, nodes)
        start = model.start()
    fit, details = sample_pseudo_posterior(
        key, ModelWithPrior(model, len(rows.x)), start, design, **sampler_options
    )
    summary = _summarize_rows(
        fit, rows, distribution, None, design, coefficient_map, **details
    )
    return calibrate_draws(summary, coefficient_map)
