"""Estimators on an `ArrayDesign`. Each hands its derivative in the weights on."""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ops import segment_sum
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxsurvey.core import linear
from jaxsurvey.core.execution import jit
from jaxsurvey.core.families import Family, Rows
from jaxsurvey.core.linear import Regression
from jaxsurvey.core.newton import is_regular, minimize_with_aux
from jaxsurvey.core.precision import require_float64
from jaxsurvey.core.tracing import (
    get_namespace,
    take,
)
from jaxsurvey.descriptive.density_family import DensityFamily
from jaxsurvey.designs.arrays import ArrayDesign
from jaxsurvey.designs.linearisation import Values, covariance

_WARM_START_ROWS = 1 << 15


class ArrayEstimate(eqx.Module):
    """If the weighting or the fit failed, `ok` is false and the rest is NaN."""

    estimate: Float[Array, "..."]
    se: Float[Array, "..."]
    cov: Float[Array, "estimates estimates"]
    ok: Bool[Array, ""]


class Linearised(NamedTuple):
    """Two tables with axes (variable, domain), and derivatives by (variable, row)."""

    estimate: Array
    denominator: Array
    values: Values


def domain_totals(values: Values, domain: Array | None, domains: int) -> Array:
    if domain is None:
        return values.sum(-1, keepdims=True)
    return jax.vmap(lambda row: segment_sum(row, domain, domains))(values)


@partial(jit, static_argnames="domains")
def linearise(
    weights: Rows,
    y: Values,
    x: Any,
    used: Any,
    domain: Array | None = None,
    domains: int = 1,
) -> Linearised:
    """Totals of `y` if `x` is None; else the solutions of sum w (y - R x) = 0."""

    def total(values: Values) -> Array:
        return domain_totals(weights * values, domain, domains)

    def by_row(table: Array) -> Array:
        return table if domain is None else table[:, domain]

    y = jnp.where(used, y, 0.0)
    if x is None:
        return Linearised(total(y), jnp.ones((len(y), domains)), y)
    x = jnp.atleast_2d(jnp.where(used, x, 0.0))
    denominator = total(x)
    divisor = jnp.where(denominator == 0, jnp.inf, denominator)
    estimate = total(y) / divisor
    # A second step recovers the digits that outcomes far from zero would lose.
    residual = y - by_row(estimate) * x
    rest = total(residual) / divisor
    values = (residual - by_row(rest) * x) / by_row(divisor)
    estimate = jnp.where(denominator == 0, jnp.nan, estimate + rest)
    return Linearised(estimate, jnp.broadcast_to(denominator, estimate.shape), values)


def _result(
    design: ArrayDesign, estimate: Array, cov: Array, ok: Any = True
) -> ArrayEstimate:
    ok &= design.ok & jnp.isfinite(estimate).all() & jnp.isfinite(cov).all()
    se = jnp.sqrt(jnp.diag(cov)).reshape(estimate.shape)
    return ArrayEstimate(
        *(jnp.where(ok, part, jnp.nan) for part in (estimate, se, cov)), ok
    )


@jit
def _of_totals(design: ArrayDesign, y: Array, x: Any) -> ArrayEstimate:
    require_float64()
    found = linearise(
        design.weights, jnp.atleast_2d(y.T).astype(float), x, design.weights != 0
    )
    return _result(
        design, found.estimate.reshape(y.shape[1:]), covariance(design, found.values)
    )


def total(design: ArrayDesign, y: Float[ArrayLike, "rows ..."]) -> ArrayEstimate:
    """The weighted total of a variable, or of each column of a matrix."""
    return _of_totals(design, y, None)


def mean(design: ArrayDesign, y: Float[ArrayLike, "rows ..."]) -> ArrayEstimate:
    """The weighted mean. For a domain, take the `ratio` of `y * inside` to `inside`."""
    return _of_totals(design, y, 1.0)


def ratio(
    design: ArrayDesign, y: Float[ArrayLike, "rows ..."], x: Float[ArrayLike, " rows"]
) -> ArrayEstimate:
    return _of_totals(design, y, x)


def sorted_quantile(y: Any, weights: Any, p: Any) -> Any:
    """The first sorted `y` at which the weighted cdf reaches `p`; NumPy or JAX."""
    xp = get_namespace(y, weights, p)
    cdf = xp.cumsum(weights) / xp.sum(weights)
    cdf = np.maximum.accumulate(cdf) if xp is np else lax.cummax(cdf)
    place = xp.searchsorted(cdf, xp.maximum(p - 1e-12, 1e-300))
    return xp.where(
        (p >= -1e-12) & (p <= 1 + 1e-12), take(y, xp.minimum(place, len(y) - 1)), xp.nan
    )


@jit
def quantile(
    design: ArrayDesign, y: Rows, p: Float[ArrayLike, "..."], t: float = 1.959964
) -> ArrayEstimate:
    """Quantiles, with the errors of Woodruff's interval of `t` standard errors."""
    order, p = jnp.argsort(y), jnp.asarray(p)
    at = partial(sorted_quantile, y[order], design.weights[order])
    estimate = at(p)
    below = mean(design, y[:, None] <= estimate.ravel())
    width = at(below.estimate + t * below.se) - at(below.estimate - t * below.se)
    scale = width / (2 * t * below.se)
    return _result(design, estimate, below.cov * jnp.outer(scale, scale))


class Regressed(NamedTuple):
    theta: Array
    ok: Bool[Array, ""]
    cov: Array | None


def _start(family: Family, data: Regression, weights: Rows) -> Array:
    """On a large sample, fit a part, and go on with that part's Hessian.

    A pass over all rows for the gradient alone costs a quarter of Newton's.
    """
    start = linear.compute_starting_values(family, data, weights)
    step = len(weights) // _WARM_START_ROWS
    if step < 8 or family.link == "identity":
        return start
    start, data, weights = lax.stop_gradient((start, data, weights))
    whole = data, weights
    part = jax.tree.map(lambda a: a[..., ::step][..., :_WARM_START_ROWS], whole)

    def derivatives(rows: Any, theta: Array) -> tuple[Array, Array, Array, Array]:
        value, gradient, hessian = linear.derivatives(family, theta, *rows)
        return value, gradient, hessian, hessian

    size, part_size = jnp.abs(weights).sum(), jnp.abs(part[1]).sum()
    rough, hessian = minimize_with_aux(derivatives, part, start, part_size)
    inverse = jnp.linalg.inv(hessian) * part_size / size

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        theta, change, before, _ = state
        gradient = derivatives(whole, theta - change)[1]
        distance = gradient @ inverse @ gradient
        theta = jnp.where(distance < before, theta - change, theta)
        gaining = (distance < before / 16) & (distance > 1e-11 * size)
        change = jnp.where(distance < before / 16, inverse @ gradient, 0.0)
        return theta, change, distance, gaining

    state = rough.theta, jnp.zeros_like(start), jnp.array(jnp.inf), rough.ok
    theta, change, *_ = lax.while_loop(lambda state: state[3], advance, state)
    return jnp.where(rough.ok, theta - change, start)


def fit_regression(
    family: Family, data: Regression, weights: Rows, start: Array | None = None
) -> tuple[Array, Array, Array]:
    """Return the coefficients, whether they are finite and unique, and the Hessian."""
    if isinstance(family, DensityFamily):
        return family.fit(data, weights, start)
    start = _start(family, data, weights) if start is None else start
    fit = linear.fit(family, start, data, weights)
    hessian = linear.derivatives(family, fit.theta, data, weights)[2]
    return fit.theta, fit.ok & is_regular(hessian), hessian


def linearise_regression(
    family: Family, theta: Array, data: Regression, weights: Rows, transform: Array
) -> tuple[Any, Any, Any]:
    """Return `transform` times each row's score, as a matrix and two row factors.

    With one predictor, the matrix times the first factor is that product, and times
    the second it is the loadings. With several, the factors are None.
    """
    eta = linear.predictors(family, theta, data.x, data.offset)
    _, score, curvature = (
        jnp.where(weights != 0, each, 0.0)
        for each in linear.compute_row_derivatives(family, eta, data.y)
    )
    if len(eta) == 1:
        matrix, root = transform @ data.x, jnp.sqrt(jnp.abs(curvature[0, 0]))
        return matrix, score[0], root
    slopes = (score[: family.predictors, None] * data.x).reshape(-1, len(weights))
    return transform @ jnp.concatenate([slopes, score[family.predictors :]]), None, None


@partial(jit, static_argnums=0)
def regress(
    family: Family,
    data: Regression,
    weights: Rows,
    design: ArrayDesign | None = None,
    start: Array | None = None,
) -> Regressed:
    """Fit a regression, and with a `design` compute its sandwich covariance."""
    theta, ok, hessian = fit_regression(family, data, weights, start)
    if design is None:
        return Regressed(theta, ok, None)
    meat = covariance(design, linear.scores(family, theta, data, weights))
    return Regressed(theta, ok, linear.sandwich(hessian, meat))


@partial(jit, static_argnames=("family", "link", "levels"))
def glm(
    design: ArrayDesign,
    x: Float[Array, "rows columns"],
    y: Rows,
    *,
    family: str = "gaussian",
    link: str | None = None,
    levels: int = 2,
    offset: Rows | None = None,
) -> ArrayEstimate:
    """A regression on the columns of `x`. Categories are 0 to `levels - 1`."""
    require_float64()
    data = Regression(x.T.astype(float), y.astype(float), offset)
    fit = regress(Family.named(family, link, levels), data, design.weights, design)
    return _result(design, fit.theta, fit.cov, fit.ok)
