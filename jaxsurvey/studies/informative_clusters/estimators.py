"""All of the study's estimators, from one set of sufficient statistics."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Float

from jaxsurvey.core.mixed.cluster_moments import ClusterMoments
from jaxsurvey.core.mixed.model import NaturalParameters
from jaxsurvey.core.newton import Solution, Vector
from jaxsurvey.designs.arrays import single_stage
from jaxsurvey.multilevel.em import EMProblem, fit_em
from jaxsurvey.multilevel.inference import (
    MultilevelArrayFit,
    ParameterFit,
    summarize_fit,
)
from jaxsurvey.multilevel.likelihood import (
    SCALINGS,
    compute_scaling_factors,
    fit_linear_model,
)
from jaxsurvey.studies.informative_clusters.samples import BlockedSample

LEVEL = 0.95
ESTIMATORS = (
    "unweighted",
    "pseudo_unscaled",
    "pseudo_size",
    "pseudo_effective",
    "h_stated",
    "h_weighted",
    "em",
    "em_corrected",
    "em_unit_intercept",
)
# For independent clusters, the weighted h-likelihood's p_v is the pseudo-likelihood
# with size scaling, and the stated one is that with the overall weights on the units.
_FIT_INDICES = np.array([0, 1, 2, 3, 4, 2, 5, 6, 7])
_EM_CORRECTIONS = np.array([False, True, False])
_EM_CLUSTER_LEVEL_MASKS = np.array([[1.0, 0.0], [1.0, 0.0], [0.0, 0.0]])


def tabulate_fit(fit: MultilevelArrayFit) -> Float[Array, "6 targets"]:
    """Stack estimates, errors, limits, and the EM's iterations and monotonicity."""
    limits = fit.compute_limits(LEVEL)
    if "draws" in fit.details:
        probabilities = jnp.array([1 - LEVEL, 1 + LEVEL]) / 2
        limits = jnp.quantile(fit.details["draws"], probabilities, 0)
    iterations = fit.details.get("iterations", 0)
    has_rise = jnp.logical_not(fit.details.get("is_monotone", True))
    se = jnp.sqrt(fit.cov.diagonal())
    return jnp.stack(
        jnp.broadcast_arrays(fit.values, se, *limits, iterations, has_rise)
    )


def _unflatten_values(values: Vector) -> NaturalParameters:
    return NaturalParameters(values[:-2], values[-2].reshape(1, 1), values[-1])


def _convert_to_values(fit: ParameterFit) -> ParameterFit:
    """Reparametrise a fit by its reported values, so that all fits can be stacked."""

    def compute_values(theta: Vector) -> Vector:
        return fit.transform_parameters(theta).flatten()

    theta, ok = fit.solution.theta, fit.solution.ok
    return fit._replace(
        transform_parameters=Partial(_unflatten_values),
        solution=Solution(compute_values(theta), ok),
        influence=jax.jacfwd(compute_values)(theta) @ fit.influence,
    )


def fit_estimators(sample: BlockedSample) -> Float[Array, "estimators 6 targets"]:
    """Fit and tabulate `ESTIMATORS`, with one pass over the rows."""
    unweighted, weighted, squared = sample.compute_moments()
    totals = [each.weight_totals for each in (unweighted, weighted, squared)]
    is_sampled = jnp.sign(totals[0])
    weights = sample.cluster_weights * is_sampled
    design = single_stage(is_sampled, stratum=1 * (is_sampled == 0))

    def fit_pseudo(moments: ClusterMoments, weights: Array) -> tuple[Any, ...]:
        fit = _convert_to_values(fit_linear_model(moments, weights))
        return fit, moments.gram, weights, jnp.array(0), jnp.array(True)

    def fit_em_variant(options: tuple[Any, Any]) -> tuple[Any, ...]:
        problem = EMProblem.from_moments(
            weighted, squared, totals[0], weights, *options
        )
        fit, details = fit_em(problem, weights)
        gram = weighted.gram * problem.compute_effective_factors()
        path = details["iterations"], details["is_monotone"]
        return _convert_to_values(fit), gram, weights, *path

    def summarize(
        fit: ParameterFit,
        gram: Array,
        weights: Array,
        iterations: Any,
        is_monotone: Any,
    ) -> Array:
        details = {"iterations": iterations, "is_monotone": is_monotone}
        return tabulate_fit(summarize_fit(fit, gram, weights, design, **details))

    pseudo_inputs = [
        (unweighted, is_sampled),
        *(
            (weighted.scale_weights(compute_scaling_factors(scaling, *totals)), weights)
            for scaling in SCALINGS
        ),
        (weighted.scale_weights(weights), is_sampled),
    ]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *pseudo_inputs)
    fits = jax.tree.map(
        lambda *leaves: jnp.concatenate(leaves),
        jax.vmap(fit_pseudo)(*stacked),
        # In turn, since the last takes many times as many iterations as the others.
        lax.map(fit_em_variant, (_EM_CLUSTER_LEVEL_MASKS, _EM_CORRECTIONS)),
    )
    return jax.vmap(summarize)(*fits)[_FIT_INDICES]
