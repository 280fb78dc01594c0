"""Degrees of freedom of a multilevel model's coefficients and variances."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsurvey.core.mixed.batched_linalg import invert_symmetric
from jaxsurvey.core.newton import Matrix, Vector
from jaxsurvey.designs.satterthwaite import compute_effective_df


def compute_coefficient_df(
    information: Float[Array, "columns columns clusters"],
    weights: Float[Array, " clusters"],
    contrasts: Float[Array, "contrasts columns"],
    design_df: Array,
    max_df: Vector | float,
) -> Vector:
    """Compute the effective degrees of freedom of each contrast's sandwich variance.

    The fitted model gives the covariance C of the clusters' estimated influence
    values, a diagonal matrix plus one of low rank. Satterthwaite's degrees of freedom
    are tr(C)^2 / tr(C^2) (Bell and McCaffrey 2002), but at most `max_df`. They are
    reduced further to make up for the sandwich's downward bias.
    """
    count = (weights != 0).sum()
    weighted = information * weights
    inverse = invert_symmetric(weighted.sum(-1))
    coefficient_cov = inverse @ (weighted @ weights) @ inverse

    def compute_moments(direction: Vector) -> tuple[Array, Array]:
        # A cluster's estimated influence is its true one less gradient' error.
        gradients: Matrix = jnp.tensordot(direction, weighted, 1)
        variances = weights * (direction @ gradients)
        partners = coefficient_cov @ gradients / 2 - inverse @ gradients * weights
        low_rank_diagonal = 2 * (gradients * partners).sum(0)
        trace = (variances + low_rank_diagonal).sum()
        cross = gradients @ partners.T
        squared_norm = variances @ (variances + 2 * low_rank_diagonal) + 2 * jnp.sum(
            cross * cross.T + (gradients @ gradients.T) * (partners @ partners.T)
        )
        return trace**2 / (jnp.abs(squared_norm) + 1e-300), trace / variances.sum()

    df, bias = jax.lax.map(compute_moments, contrasts @ inverse, batch_size=8)
    df *= jnp.minimum(design_df / (count - 1), 1)  # for the strata
    df = jnp.maximum(jnp.minimum(df, jnp.minimum(design_df, max_df)), 1)
    bias = jnp.clip(bias * count / (count - 1), 1e-6, 1)
    # With few df Satterthwaite's interval is conservative, which offsets some bias.
    return compute_effective_df(df, bias ** (df / (df + 3)), design_df)


def compute_empirical_df(influence: Float[Array, "values clusters"]) -> Vector:
    """Compute Welch's degrees of freedom, with one for each cluster's influence."""
    squares = influence**2
    return (squares.sum(1) ** 2 + 1e-300) / ((squares**2).sum(1) + 1e-300)
