"""The labelled results that estimators return."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from html import escape
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure
lazy from scipy.special import chdtrc, fdtrc, stdtr, stdtrit

from jaxsurvey.core import student
from jaxsurvey.core.errors import SurveyError, check_choice, check_level
from jaxsurvey.core.execution import jit
from jaxsurvey.core.precision import float64
from jaxsurvey.core.tracing import (
    always_holds,
    get_namespace,
    is_traced,
    may_hold,
)
from jaxsurvey.tables.covariance import LazyCovariance, ScaledCovariance
from jaxsurvey.tables.export import Exportable
from jaxsurvey.tables.pickling import Float64State
from jaxsurvey.tables.traced import TracedSeries, build_frame, build_series
lazy from jaxsurvey.tables.coefficient_plot import plot_coefficients

# For each scale of an interval: the transform, its derivative and its inverse. Each
# takes an array namespace and the values.
_INTERVAL_SCALES: dict[str, tuple[Callable[[Any, Any], Any], ...]] = {
    "identity": (),
    "log": (lambda xp, x: xp.log(x), lambda _, x: 1 / x, lambda xp, x: xp.exp(x)),
    "logit": (
        lambda xp, p: xp.log(p / (1 - p)),
        lambda _, p: 1 / (p * (1 - p)),
        lambda xp, x: 1 / (1 + xp.exp(-x)),
    ),
    "fisher": (
        lambda xp, r: xp.arctanh(r),
        lambda _, r: 1 / (1 - r**2),
        lambda xp, x: xp.tanh(x),
    ),
    "log_log": (
        lambda xp, p: -xp.log(-xp.log(p)),
        lambda xp, p: -1 / (p * xp.log(p)),
        lambda xp, x: xp.exp(-xp.exp(-x)),
    ),
}


class Tabular(Exportable, Float64State):
    """Prints as its `to_frame()`, in a terminal and in a notebook."""

    def __repr__(self) -> str:
        if isinstance(vars(self).get("estimate"), TracedSeries):
            return f"{self.title} (traced)"
        return "\n".join([self.title, repr(self.to_frame()), *self.notes]).strip()

    def _repr_html_(self) -> str:
        title, *notes = (f"<p>{escape(text)}</p>" for text in (self.title, *self.notes))
        return "".join([title, self.to_frame().to_html(max_rows=60), *notes])


def compute_t_quantile(level: float, df: Any) -> Any:
    """Compute an interval's half-width in standard errors; NaN where `df` is 0."""
    check_level(level)
    if is_traced(df):
        return student.compute_t_quantile(level, df)
    df = np.asarray(df, float)
    distinct, inverse = np.unique(df, return_inverse=True) if df.size > 16 else (df, ())
    return stdtrit(np.where(distinct > 0, distinct, np.nan), (1 + level) / 2)[inverse]


def compute_limits(
    estimate: np.ndarray, margin: np.ndarray, scale: str = "identity"
) -> tuple[np.ndarray, np.ndarray]:
    """Compute limits that are symmetric on `scale`, by the delta method."""
    if scale == "identity":
        return estimate - margin, estimate + margin
    transform, derivative, inverse = _INTERVAL_SCALES[scale]
    xp = get_namespace(estimate, margin)
    with np.errstate(all="ignore"):
        centre, half_width = transform(xp, estimate), margin * derivative(xp, estimate)
        return (
            xp.where(margin == 0, estimate, inverse(xp, centre - half_width)),
            xp.where(margin == 0, estimate, inverse(xp, centre + half_width)),
        )


class Test(Tabular):
    """A `statistic` and its `pvalue`: F if there are two `df`, else chi-square."""

    __test__ = False  # not for pytest to collect

    def __init__(self, title: str, statistic: float, *df: float, **extra: Any) -> None:
        self.title = title
        self.statistic = float(statistic)
        self.df = tuple(map(float, df))
        if len(df) == 2 and np.isinf(df[1]):
            self.pvalue = float(chdtrc(df[0], df[0] * statistic))
        else:
            tail = fdtrc if len(df) == 2 else chdtrc
            self.pvalue = float(tail(*df, statistic)) if min(df) > 0 else np.nan
        if np.isnan(self.pvalue):
            self.notes = [
                "The design leaves no degrees of freedom or variance to test with."
            ]
        vars(self).update(extra)

    def to_frame(self) -> pd.DataFrame:
        df = dict(zip(("df", "denominator_df"), self.df, strict=False))
        return pd.DataFrame(
            [{"statistic": self.statistic, **df, "pvalue": self.pvalue}]
        )


class Estimate(Tabular):
    """Estimates with standard errors, a covariance matrix and t intervals.

    Parameters
    ----------
    estimate
        The labelled estimates.
    covariance
        Their covariance record, kept as `covariance_record`.
    df
        Degrees of freedom. By default those of the record.
    title, notes
        Text to print before and after the table. Notes give the reason for any NaN.
    interval_scale
        The scale on which intervals are symmetric: "identity", "log", "logit",
        "fisher" (for correlations) or "log_log" (for survival probabilities).
    """

    def __init__(
        self,
        estimate: pd.Series,
        covariance: LazyCovariance,
        *,
        df: Any = None,
        title: str = "",
        notes: Sequence[str] = (),
        interval_scale: str = "identity",
    ) -> None:
        check_choice("interval_scale", interval_scale, _INTERVAL_SCALES)
        is_named = estimate.name == "estimate"
        self.estimate = estimate if is_named else estimate.rename("estimate")
        self.covariance_record = covariance
        if df is not None:
            self.covariance_record = _FixedDegreesOfFreedom(covariance, df)
        self.title, self.interval_scale = title, interval_scale
        self.notes = [*notes, *covariance.notes]

    def _label(self, values: Any, name: str) -> pd.Series:
        return build_series(values, self.estimate.index, name)

    @cached_property
    def status(self) -> Any:
        """0, or the `Status` code of each estimate that failed in a study."""
        return self.covariance_record.status

    @cached_property
    def _se(self) -> np.ndarray:
        variances = self.covariance_record.variances()
        xp = get_namespace(variances)
        return xp.sqrt(xp.maximum(variances, 0))

    @cached_property
    def _df(self) -> Any:
        df, shape = self.covariance_record.df, (len(self.estimate),)
        if is_traced(df):
            return jnp.broadcast_to(df, shape)
        df = np.broadcast_to(df, shape)
        is_integer = np.isfinite(df).all() and (df == np.round(df)).all()
        return df.astype(int if is_integer else float)

    @cached_property
    def se(self) -> pd.Series:
        """The standard errors."""
        return self._label(self._se, "se")

    @cached_property
    def df(self) -> pd.Series:
        """The degrees of freedom of each interval."""
        return self._label(self._df, "df")

    @property
    def reference_se(self) -> pd.Series:
        """For a nonprobability sample, the part of the error due to its reference."""
        variances = np.maximum(self.covariance_record.from_reference, 0)
        return self._label(np.sqrt(variances) + 0 * self._se, "reference_se")

    @cached_property
    def cov(self) -> pd.DataFrame:
        """The covariance matrix, computed when first read; under a trace, an array."""
        xp, labels = get_namespace(self._se), self.estimate.index
        is_unknown, matrix = xp.isnan(self._se), self.covariance_record.covariance()
        matrix = xp.where(is_unknown[:, None] | is_unknown, np.nan, matrix)
        return matrix if is_traced(matrix) else pd.DataFrame(matrix, labels, labels)

    def _compute_margins(self, level: float) -> np.ndarray:
        margin = compute_t_quantile(level, self._df) * self._se
        return get_namespace(margin).where(self._se == 0, 0.0, margin)

    def _limits(self, level: float) -> tuple[Any, Any]:
        return compute_limits(
            self.estimate.to_numpy(), self._compute_margins(level), self.interval_scale
        )

    def confint(self, level: float = 0.95) -> pd.DataFrame:
        """Return the columns "lower" and "upper" of intervals at this `level`."""
        check_level(level)
        lower, upper = self._limits(level)
        return build_frame({"lower": lower, "upper": upper}, self.estimate.index)

    def to_frame(self, level: float = 0.95) -> pd.DataFrame:
        """Return the estimates, standard errors, limits at `level`, and finite df."""
        return build_frame(self._build_columns(level), self.estimate.index)

    def _build_columns(self, level: float) -> dict[str, Any]:
        check_level(level)
        lower, upper = self._limits(level)
        columns = {"estimate": self.estimate.to_numpy(), "se": self._se}
        columns |= {"lower": lower, "upper": upper}
        return columns | ({"df": self._df} if may_hold(self._df < np.inf) else {})

    def plot(
        self,
        *,
        terms: Sequence[Hashable] | None = None,
        level: float = 0.95,
        ax: Any = None,
    ) -> Figure:
        """Plot the estimates labelled `terms` with intervals at `level`, on `ax`."""
        return plot_coefficients(self, terms=terms, level=level, ax=ax)

    @float64
    def apply(self, function: Callable[[Mapping[Any, Any]], Any]) -> Estimate:
        """Compute a smooth function of the estimates, by the delta method.

        Parameters
        ----------
        function
            Takes a mapping from labels to estimates, and returns a number or a dict of
            numbers. Write it with `jax.numpy`.

        Returns
        -------
        Estimate
            One estimate for each returned number, with its own degrees of freedom.

        Examples
        --------
        >>> import jaxsurvey as js
        >>> means = js.mean(js.Design({"a": [1, 3], "b": [3, 5]}), ["a", "b"])
        >>> means.apply(lambda e: e["b"] / e["a"]).estimate.item()
        2.0
        """
        lookup, names = _EstimatesByLabel(self.estimate.index), []

        def evaluate(estimates: jax.Array) -> tuple[jax.Array, jax.Array]:
            lookup.estimates = estimates
            output = function(lookup)
            output = output if isinstance(output, Mapping) else {"value": output}
            names[:] = output
            if not output or any(jnp.ndim(value) for value in output.values()):
                raise SurveyError(
                    "The function must return a number, or a dict of numbers."
                )
            values = jnp.array(list(output.values()), float)
            return values, values

        differentiate = jax.jacrev(evaluate, has_aux=True)
        point = self.estimate.to_numpy(float)
        try:
            jacobian, values = jit(differentiate)(point)
        except jax.errors.ConcretizationTypeError:  # it branches on an estimate
            if is_traced(point):
                raise
            jacobian, values = map(np.asarray, differentiate(point))
        is_used = np.isin(np.arange(len(point)), list(lookup.used_indices))
        jacobian = get_namespace(jacobian).where(is_used, jacobian, 0.0)
        return self._derive(Estimate, values, jacobian, names, is_used)

    def contrast(self, coefficients: Mapping[Any, Any] | pd.DataFrame) -> Contrasts:
        """Compute linear combinations of the estimates, each with a t test of zero.

        Parameters
        ----------
        coefficients
            A coefficient for each label that is used, such as `{"b": 1, "a": -1}`.
            For several combinations, a dict of such dicts, or a frame with a row for
            each combination and a column for each label.

        Returns
        -------
        Contrasts
            Estimates with their own degrees of freedom, and `pvalue`.

        Raises
        ------
        SurveyError
            If a label is unknown, or a coefficient is not a finite number.

        Examples
        --------
        >>> import jaxsurvey as js
        >>> means = js.mean(js.Design({"a": [1, 3], "b": [3, 6]}), ["a", "b"])
        >>> means.contrast({"b": 1, "a": -1}).estimate.item()
        2.5
        """
        if isinstance(coefficients, pd.DataFrame):
            names, rows = coefficients.index, [r for _, r in coefficients.iterrows()]
        elif not hasattr(coefficients, "items") or not len(coefficients):
            raise SurveyError('Give a coefficient by label, such as {"b": 1, "a": -1}.')
        elif all(hasattr(row, "items") for _, row in coefficients.items()):
            names, rows = list(coefficients), list(coefficients.values())
        else:
            names, rows = ["contrast"], [coefficients]
        lookup = _EstimatesByLabel(self.estimate.index)
        matrix = np.zeros((len(rows), len(lookup)))
        for matrix_row, row in zip(matrix, rows, strict=True):
            for label, value in row.items():
                if np.asarray(value).dtype.kind not in "biuf" or not np.isfinite(value):
                    raise SurveyError(
                        f"The coefficient of {label!r} must be a number, not {value!r}."
                    )
                matrix_row[lookup.get_index(label)] = value
        point = self.estimate.to_numpy()
        values = get_namespace(point).where(matrix != 0, matrix * point, 0.0).sum(1)
        return self._derive(Contrasts, values, matrix, names)

    def _derive[T: Estimate](
        self,
        result_type: type[T],
        values: Any,
        jacobian: Any,
        names: Any,
        pattern: Any = None,
    ) -> T:
        xp, jacobian_xp = get_namespace(values), get_namespace(jacobian)
        has_gradient = jacobian_xp.isfinite(jacobian).all(1)
        record = self.covariance_record.combine(
            jacobian_xp.where(has_gradient[:, None], jacobian, 0.0), pattern
        )
        is_finite = xp.isfinite(values)
        if not always_holds(is_valid := is_finite & has_gradient):
            record = ScaledCovariance(record, xp.where(is_valid, 1.0, np.nan))
        estimate = build_series(xp.where(is_finite, values, np.nan), names, "estimate")
        result = result_type(estimate, record)
        if not is_traced(result._se) and np.isnan(result._se).any():
            result.notes = [
                "The function is not finite here, or uses an estimate without an error."
            ]
        return result

    def exponentiate(self) -> Exponentiated:
        """Exponentiate the estimates and their limits, as for odds or rate ratios.

        Returns
        -------
        Exponentiated
            Its intervals are asymmetric, its `se` is the delta method's, and its
            `pvalue` tests a ratio of one. `log_scale` is this result.
        """
        return Exponentiated(self)

    def wald_test(self, *labels: Hashable) -> Test:
        """Test that the estimates with these `labels`, or else all, are zero.

        For k estimates with Wald statistic W, W / k is referred to F. With effective
        df v, it is Hotelling's W (v - k + 1) / (k v) on F(k, v - k + 1).

        Returns
        -------
        Test
            Its p-value is NaN if the covariance matrix is singular.
        """
        indices = [index for label in labels for index in self._places(label)]
        indices = list(dict.fromkeys(indices or range(len(self.estimate))))
        count, se, df = len(indices), self._se[indices], self._df[indices]
        statistic, denominator_df = np.nan, df.min()
        if (se > 0).all():
            cov = self.covariance_record.covariance()[np.ix_(indices, indices)]
            correlation = cov / np.outer(se, se)
            t = self.estimate.to_numpy()[indices] / se
            if np.linalg.eigvalsh(correlation)[0] > 1e-12:
                statistic = t @ np.linalg.solve(correlation, t) / count
        if (df > 0).all() and (np.isfinite(df) & (df != np.round(df))).any():
            harmonic_df = 1 / (1 / df).mean()
            denominator_df = max(harmonic_df - count + 1, min(df.min(), 1))
            statistic *= denominator_df / (denominator_df + count - 1)
        return Test("Wald test", statistic, count, denominator_df)

    def _places(self, label: Hashable) -> list[int]:
        return [_EstimatesByLabel(self.estimate.index).get_index(label)]


class _FixedDegreesOfFreedom(LazyCovariance):
    """Another record's covariance, with degrees of freedom that the caller sets."""

    def __init__(self, record: LazyCovariance, df: Any) -> None:
        self._record, self.df = record, df if is_traced(df) else np.asarray(df)
        self.status = record.status
        self.notes, self.from_reference = record.notes, record.from_reference

    def variances(self) -> np.ndarray:
        return self._record.variances()

    def covariance(self) -> np.ndarray:
        return self._record.covariance()

    def _transform(self, jacobian: np.ndarray) -> LazyCovariance:
        return self._record.combine(jacobian)


class Contrasts(Estimate):
    """Estimates with a two-sided t test of zero for each, in `pvalue`."""

    def _compute_pvalues(self) -> Any:
        with np.errstate(all="ignore"):
            t = abs(self.estimate.to_numpy() / self._se)
        if is_traced(t):
            df = jnp.where(self._df > 0, jnp.minimum(self._df, 1e8), np.nan)
            return jax.scipy.special.betainc(df / 2, 0.5, df / (df + t**2))
        return 2 * stdtr(np.where(self._df > 0, self._df, np.nan), -t)

    @property
    def pvalue(self) -> pd.Series:
        """The two-sided p-values."""
        return self._label(self._compute_pvalues(), "pvalue")

    def _build_columns(self, level: float) -> dict[str, Any]:
        return super()._build_columns(level) | {"pvalue": self._compute_pvalues()}


class Coefficients(Contrasts):
    """A model's parameters.

    If `df` is given, each parameter after the first costs one of them, unless they are
    `residual` degrees of freedom already. By default they are those of `covariance`.
    """

    def __init__(
        self,
        estimate: pd.Series,
        covariance: LazyCovariance,
        *,
        df: Any = None,
        residual: bool = False,
        **details: Any,
    ) -> None:
        if df is not None and not residual:
            df = np.maximum(df + 1 - len(estimate), 0)
        super().__init__(estimate, covariance, df=df, **details)
        if df is not None and not np.any(df):
            note = "The design leaves no degrees of freedom for intervals or tests."
            self.notes = [*self.notes, note]


class Exponentiated(Contrasts):
    """The exponentials of `log_scale`'s estimates and limits, with its tests."""

    def __init__(self, log_scale: Estimate) -> None:
        with np.errstate(over="ignore"):
            values = log_scale.estimate.to_numpy()
            values = get_namespace(values).exp(values)
        super().__init__(
            log_scale._label(values, "estimate"),
            ScaledCovariance(log_scale.covariance_record, values),
            title=f"{log_scale.title}, exponentiated".lstrip(", "),
            notes=log_scale.notes,
            interval_scale="log",
        )
        self.log_scale = log_scale

    def _limits(self, level: float) -> tuple[Any, Any]:
        with np.errstate(over="ignore"):
            limits = self.log_scale._limits(level)
            lower, upper = map(get_namespace(limits).exp, limits)
        return lower, upper

    def _compute_pvalues(self) -> Any:
        log_scale: Any = self.log_scale
        if isinstance(log_scale, Contrasts):
            return log_scale.pvalue.to_numpy()
        return Contrasts._compute_pvalues(log_scale)

    def wald_test(self, *labels: Hashable) -> Test:
        """Test that the ratios with these `labels`, or else all, are one."""
        return self.log_scale.wald_test(*labels)


class _EstimatesByLabel(Mapping[Any, Any]):
    """A mapping from labels to `estimates` that records which ones are read."""

    def __init__(self, labels: pd.Index) -> None:
        self._indices = {label: index for index, label in enumerate(labels)}
        self._count = len(labels)
        self.used_indices: set[int] = set()
        self.estimates: Any = None

    def get_index(self, label: Hashable) -> int:
        if label not in self._indices:
            check_choice("estimate", label, self._indices)
        return self._indices[label]

    def __getitem__(self, label: Hashable) -> Any:
        self.used_indices.add(index := self.get_index(label))
        return self.estimates[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._indices)

    def __len__(self) -> int:
        return self._count


class Posterior(Estimate):
    """A posterior's mean, deviation and central interval; `draws`, `diagnostics`."""

    def __init__(self, name: str, draws: np.ndarray, diagnostics: Any) -> None:
        super().__init__(
            pd.Series({name: draws.mean()}),
            LazyCovariance.from_covariance([[draws.var(ddof=1)]]),
            title=f"Posterior of {name}",
        )
        self.draws, self.diagnostics = draws, diagnostics

    def _limits(self, level: float) -> tuple[Any, Any]:
        lower, upper = np.quantile(self.draws, [(1 - level) / 2, (1 + level) / 2])
        return lower, upper
