"""The nested-error model y = x'beta + u + e, with an optional penalised spline."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxsurvey.core import newton
from jaxsurvey.core.columns import Columns, inner
from jaxsurvey.core.mixed import gaussian
from jaxsurvey.core.mixed.model import Clustered
from jaxsurvey.core.newton import Matrix, Vector
from jaxsurvey.smallarea.likelihood.model import (
    FittedParameters,
    Predictions,
    compute_boundary_variance,
    draw_normal,
    is_converged,
)


class SampleMeans(NamedTuple):
    """Weighted statistics of each area's sample."""

    x: Float[Array, "columns areas"]
    y: Float[Array, " areas"]
    squared_shares: Float[Array, " areas"]  # one over the effective sample size
    counts: Float[Array, " areas"]

    def compute_gamma(self, variances: Vector) -> Array:
        """The weight of an area's own sample in its predicted effect."""
        total = variances[0] + variances[-1] * self.squared_shares
        return (self.counts > 0) * variances[0] / total


class UnitModel(eqx.Module):
    """The nested-error regression model of Battese, Harter and Fuller.

    Attributes
    ----------
    x, area
        The sample's model matrix, and each row's index in `means`.
    means
        The population means of the columns, with a row for each area.
    present
        Zero for padding, whose values must be finite.
    sizes
        Population sizes. With them, the target is the finite population's mean.
    weights
        Survey weights. With them, the predictor is You and Rao's pseudo-EBLUP.
    reml
        Whether the likelihood is restricted.
    penalised
        The number of trailing columns whose coefficients are random, as a spline's.
    """

    x: Float[Any, "rows columns"]
    area: Int[Any, " rows"]
    means: Float[Any, "areas columns"]
    present: Any = 1.0
    sizes: Float[Any, " areas"] | None = None
    weights: Float[Any, " rows"] | None = None
    reml: bool = eqx.field(static=True, default=True)
    penalised: int = eqx.field(static=True, default=0)

    @property
    def row_mask(self) -> Array:
        return jnp.broadcast_to(jnp.asarray(self.present, float), self.area.shape)

    @property
    def _fixed_count(self) -> int:
        return self.x.shape[1] - self.penalised

    def group_by_area(self, y: Any, weights: Any = None) -> Clustered:
        """The sample as clusters, whose `totals` are by area."""
        data = Clustered(
            self.x.T,
            y,
            jnp.ones((1, len(self.area))),
            self.area,
            self.row_mask if weights is None else self.row_mask * weights,
            jnp.ones(len(self.means)),
        )
        return data._replace(cluster_weights=1.0 * (data.totals(1.0) > 0))

    def compute_df(self, y: Array) -> Array:
        return self.group_by_area(y).cluster_weights.sum() - 1

    def summarize(self, y: Array) -> gaussian.Gaussian:
        return gaussian.moments(self.group_by_area(y), self.reml, self.penalised)

    def compute_sample_means(self, y: Array) -> SampleMeans:
        data = self.group_by_area(y, self.weights)
        is_sampled = data.cluster_weights > 0
        total = jnp.where(is_sampled, data.totals(1.0), 1.0)
        return SampleMeans(
            data.totals(data.x) / total,
            data.totals(y) / total,
            jnp.where(is_sampled, data.totals(data.unit_weights) / total**2, 1.0),
            self.group_by_area(y).totals(1.0),
        )

    def _compute_log_determinants(
        self, moments: gaussian.Gaussian, variances: Vector
    ) -> tuple[Array, Array]:
        """Of V and of X'V^-1 X. They are smooth at zero, and give the information."""
        area, residual, counts = variances[0], variances[-1], moments.sizes
        of_outcomes = moments.weights @ (
            (counts - 1) * jnp.log(residual) + jnp.log(residual + counts * area)
        )
        sums = moments.zx[0]
        between = inner(sums * area / (residual + counts * area), sums)
        is_spline = jnp.arange(len(sums)) >= self._fixed_count
        matrix = jnp.where(is_spline, variances[1], 1.0)[:, None] * (
            (moments.xx - between) / residual
        )
        return of_outcomes, jnp.linalg.slogdet(matrix + jnp.diag(1.0 * is_spline))[1]

    def _fit_at_ratios(
        self, moments: gaussian.Gaussian, root_ratios: Vector, scale: Any = 1.0
    ) -> FittedParameters:
        """The profile fit, with `scale` times the residual variance; no information."""
        profile = moments.profile(root_ratios)
        variances = scale * profile.residual * jnp.append(root_ratios**2, 1.0)
        fixed = slice(self._fixed_count)
        return FittedParameters(
            profile.beta,
            scale * profile.cov,
            variances,
            jnp.zeros((len(variances),) * 2),
            profile.deviance,
            newton.is_regular(moments.xx[fixed, fixed]),
            -profile.deviance / 2,
        )

    def fit(self, y: Array, free: Any = None) -> FittedParameters:
        moments = self.summarize(y)
        solution = moments.best(free)
        fitted = self._fit_at_ratios(moments, solution.theta)

        def compute_log_determinant(variances: Vector) -> Array:
            of_outcomes, of_columns = self._compute_log_determinants(moments, variances)
            return of_outcomes + of_columns if self.penalised else of_outcomes

        fitted = fitted._replace(
            information=-jax.hessian(compute_log_determinant)(fitted.variances) / 2,
            ok=fitted.ok
            & is_converged(solution, solution.theta)
            & jnp.isfinite(fitted.deviance),
        )
        return fitted if self.weights is None else self.weight_coefficients(y, fitted)

    def weight_coefficients(
        self, y: Array, fitted: FittedParameters
    ) -> FittedParameters:
        """Solve You and Rao's weighted estimating equations."""
        sample, data = self.compute_sample_means(y), self.group_by_area(y, self.weights)
        shrunken_means = sample.compute_gamma(fitted.variances) * sample.x
        instruments = data.unit_weights * (data.x - shrunken_means[:, self.area])
        bread = jnp.linalg.inv(inner(instruments, data.x))
        sums = self.group_by_area(y).totals(instruments)
        meat = fitted.variances[-1] * inner(instruments, instruments)
        meat += fitted.variances[0] * inner(sums, sums)
        return fitted._replace(
            beta=bread @ (instruments @ y), cov=bread @ meat @ bread.T
        )

    def _predict_with_errors(
        self, y: Array, fitted: FittedParameters, variance_cov: Matrix, bias: Vector
    ) -> Predictions:
        """`variance_cov` and `bias` are those of the estimated variances."""
        area, residual = fitted.variances[0], fitted.variances[-1]
        sample = self.compute_sample_means(y)
        gamma = sample.compute_gamma(fitted.variances)
        fraction = 0.0 if self.sizes is None else sample.counts / self.sizes
        # The sampled fraction of the area is known, and the rest is predicted.
        weight = fraction + (1 - fraction) * gamma
        contrast = self.means.T - weight * sample.x
        leading, leading_bias = jax.jvp(
            lambda v: (1 - fraction) ** 2 * (1 - sample.compute_gamma(v)) * v[0],
            (fitted.variances,),
            (bias,),
        )
        if self.sizes is not None:
            leading += (1 - fraction) * residual / self.sizes
        ratio_variance = (
            residual**2 * variance_cov[0, 0]
            + area**2 * variance_cov[-1, -1]
            - 2 * area * residual * variance_cov[0, -1]
        )
        g2 = (fitted.cov @ contrast * contrast).sum(0)
        g3 = (
            (sample.counts > 0)
            * ((1 - fraction) * sample.squared_shares) ** 2
            * ratio_variance
            / (area + residual * sample.squared_shares) ** 3
        )
        return Predictions(
            weight * sample.y + fitted.beta @ contrast,
            leading,
            leading + g2 + 2 * g3 - leading_bias,
            gamma * (sample.y - fitted.beta @ sample.x),
            compute_boundary_variance(
                area, jnp.sqrt(variance_cov[0, 0]), (1 - weight) ** 2, g3
            ),
        )

    def predict(self, y: Array, fitted: FittedParameters) -> Predictions:
        """The mean squared error is Prasad and Rao's, with ML's bias allowed for."""
        variance_cov = newton.solve_symmetric(
            fitted.information, jnp.eye(len(fitted.variances))
        )
        bias = jnp.zeros(len(variance_cov))
        if not self.reml:
            moments = self.summarize(y)
            gradient = jax.grad(lambda v: self._compute_log_determinants(moments, v)[1])
            bias = variance_cov @ gradient(fitted.variances) / 2
        return self._predict_with_errors(y, fitted, variance_cov, bias)

    def compute_marginal_moments(self, fitted: FittedParameters) -> tuple[Array, Array]:
        """They are conditional on the coefficients of any spline."""
        mean = Columns(self.x.T).times(fitted.beta)
        return mean, fitted.variances[0] + fitted.variances[-1]

    def simulate(
        self, key: PRNGKeyArray, y: Array, fitted: FittedParameters
    ) -> tuple[Array, Array]:
        keys, deviations = jax.random.split(key, 3), jnp.sqrt(fitted.variances)
        spline = deviations[1] * draw_normal(keys[0], (self.penalised,))
        beta = jnp.append(fitted.beta[: self._fixed_count], spline)
        effects, unsampled_errors = draw_normal(keys[1], (2, len(self.means)))
        errors = deviations[-1] * draw_normal(keys[2], y.shape)
        effects *= deviations[0]
        truth, data = self.means @ beta + effects, self.group_by_area(y)
        if self.sizes is not None:
            unsampled_errors *= deviations[-1] * jnp.sqrt(self.sizes - data.totals(1.0))
            truth += (data.totals(errors) + unsampled_errors) / self.sizes
        return Columns(data.x).times(beta) + effects[self.area] + errors, truth

    def locate_posterior(self, fitted: FittedParameters) -> Vector:
        variances = fitted.variances + jnp.diag(fitted.information) ** -0.5
        return jnp.log(variances[:-1] / fitted.variances[-1])

    def compute_log_posterior(
        self, summary: gaussian.Gaussian, log_variances: Vector, prior: str
    ) -> Array:
        """Flat in log sigma^2, the areas' variance ratio and a spline's deviation."""
        deviance = summary.profile(jnp.exp(log_variances / 2)).deviance
        return log_variances[0] + log_variances[1:].sum() / 2 - deviance / 2

    def condition_on_variances(
        self, y: Array, summary: gaussian.Gaussian, log_variances: Vector
    ) -> tuple[FittedParameters, Predictions]:
        # Every posterior variance is linear in sigma^2, so its mean is enough.
        df = self.row_mask.sum() - self._fixed_count
        fitted = self._fit_at_ratios(summary, jnp.exp(log_variances / 2), df / (df - 2))
        zeros = fitted.information
        return fitted, self._predict_with_errors(y, fitted, zeros, zeros[0])

    def draw_residuals(
        self,
        key: PRNGKeyArray,
        y: Array,
        summary: gaussian.Gaussian,
        log_variances: Vector,
    ) -> tuple[Vector, Array]:
        keys, df = jax.random.split(key, 3), self.row_mask.sum() - self._fixed_count
        scale = df / jax.random.chisquare(keys[0], df)
        fitted = self._fit_at_ratios(summary, jnp.exp(log_variances / 2), scale)
        beta = jax.random.multivariate_normal(keys[1], fitted.beta, fitted.cov)
        sample = self.compute_sample_means(y)
        gamma = sample.compute_gamma(fitted.variances)
        noise = draw_normal(keys[2], gamma.shape)
        effects = gamma * (sample.y - beta @ sample.x)
        effects += jnp.sqrt((1 - gamma) * fitted.variances[0]) * noise
        residuals = y - Columns(self.x.T).times(beta) - effects[self.area]
        return fitted.variances, residuals / jnp.sqrt(fitted.variances[-1])
