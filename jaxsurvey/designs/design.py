"""The sample design that every estimator takes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxsurvey.core.errors import DataError, SurveyError, check_choice, positive
from jaxsurvey.core.padding import compute_coarse_length, pad
from jaxsurvey.core.precision import float64
from jaxsurvey.core.status import Status
from jaxsurvey.core.tracing import (
    get_namespace,
    is_traced,
    may_hold,
)
from jaxsurvey.designs.arrays import ArrayDesign
from jaxsurvey.designs.checks import check_complete, check_rows, fail_if, merge_status
from jaxsurvey.designs.controls import Targets
from jaxsurvey.designs.leverage import compute_weighting_leverage
from jaxsurvey.designs.replicates import Replication, build_replication
from jaxsurvey.designs.satterthwaite import Leverage
from jaxsurvey.designs.stage_encoding import LONELY_RULES, Fraction, Layout, read_stages
from jaxsurvey.designs.stages import Stage, independent_rows
from jaxsurvey.designs.weighting import Weighting
from jaxsurvey.tables.frames import Frame, Table, cross_columns
from jaxsurvey.tables.pickling import Float64State
from jaxsurvey.tables.traced import build_series
lazy from jaxsurvey.designs.diagnostics import WeightDiagnostics

Names = str | Sequence[str] | None


def as_list(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


def convert_to_design(design: Any) -> Design:
    """Accept a `Design`, or an object whose method `to_design()` returns one."""
    if not isinstance(design, Design) and hasattr(design, "to_design"):
        design = design.to_design()
    if not isinstance(design, Design):
        raise SurveyError(f"Expected a Design, not {type(design).__name__}.")
    return design


@jax.tree_util.register_pytree_node_class
class Design(Float64State):
    """A sample, how it was drawn, and how it has been weighted.

    Every method returns a new design.

    Parameters
    ----------
    weights
        A column, or values. By default the inverse of the sampling fractions, or one.
    strata, clusters
        Columns; clusters from the first stage down. Labels may repeat across strata.
    population, fraction
        For each stage, a column or a number: the units that it was drawn from, or
        the share drawn. A stage without one is taken to be with replacement.
    lonely
        For a stratum with one sampled unit: "error", "remove" or "certainty" (it
        adds no variance), "adjust" (it is compared with the overall mean) or
        "average" (it adds the mean of the other strata).
    selection
        For single rows drawn with probability 1 / weight: "poisson" if
        independently, "pps" if in a sample of fixed size.
    df
        The degrees of freedom of intervals: "effective" (Satterthwaite's, for each
        estimate), "design" (first-stage units less strata, as in R), or a number.
    negative_weights
        "error", or "keep" for a producer's weights that calibration made negative.
    """

    @float64
    def __init__(
        self,
        data: Frame,
        *,
        weights: Any = None,
        strata: Names = None,
        clusters: Names = None,
        population: Fraction | Sequence[Fraction] = None,
        fraction: Fraction | Sequence[Fraction] = None,
        lonely: str = "error",
        selection: str = "simple",
        df: str | float = "effective",
        negative_weights: str = "error",
    ) -> None:
        check_choice("negative_weights", negative_weights, ("error", "keep"))
        check_choice("lonely", lonely, LONELY_RULES)
        check_choice("selection", selection, ("simple", "poisson", "pps"))
        if population is not None and fraction is not None:
            raise SurveyError("Give `population` or `fraction`, not both.")
        table = Table(data)
        base, status = None, 0
        if weights is not None:
            base, status = _read_weights(table, weights, negative_weights)
        plan = (
            as_list(strata),
            as_list(clusters),
            as_list(population),
            as_list(fraction),
        )
        if selection == "simple":
            layout = read_stages(table, *plan, lonely)
        else:
            if base is None or any(plan[1:]):
                raise SurveyError(
                    f"selection={selection!r} takes weights, "
                    "and no clusters or corrections."
                )
            is_invalid = _restrict(base < 1, table)
            status = merge_status(
                status,
                fail_if(
                    is_invalid,
                    Status.INVALID_DATA,
                    lambda: DataError(
                        f"The weight in row {is_invalid.argmax() + 1} is below 1, so "
                        "it is not an inverse probability."
                    ),
                ),
            )
            probability = 1 / (base + (base == 0))
            stage = replace(independent_rows(probability), is_sampled=table.row_mask)
            layout = Layout((stage,), probability)
            if selection == "pps":
                layout = read_stages(table, *plan, lonely, probability)
        if base is None:
            base = np.ones(len(table))
            if any(plan[2:]):
                is_unknown = np.zeros(len(table), bool) | (layout.fraction == 0)
                status = fail_if(
                    _restrict(is_unknown, table),
                    Status.INVALID_DATA,
                    lambda: SurveyError(
                        "Give `weights`, or a correction for every stage."
                    ),
                )
                base = 1 / (layout.fraction + is_unknown)

        layout = layout._replace(status=merge_status(status, layout.status))
        self._initialise(table, base, layout, df)
        self.strata = plan[0]

    def _initialise(
        self, table: Table, base: np.ndarray, layout: Layout, df: str | float
    ) -> None:
        if isinstance(df, str):
            check_choice("df", df, ("effective", "design"))
        elif df != np.inf:
            positive("df", df)
        self.df_option = df if isinstance(df, str) else float(df)
        is_static = is_traced(base) or any(stage.is_traced for stage in layout.stages)
        is_static |= table.is_traced  # a study compiles one shape, so needs no padding
        rows = len(table) if is_static else compute_coarse_length(len(table))
        sources = tuple(stage.source(rows) for stage in layout.stages)
        if table.row_mask is not None:
            base = get_namespace(base, table.row_mask).where(table.row_mask, base, 0.0)
        padded = pad(base, rows, 0, float)
        self.stages, self.strata = layout.stages, []
        arrays = ArrayDesign(padded, sources, padded, np.True_)
        self.weighting = Weighting(table, arrays, status=layout.status)
        self.replication: Replication | None = None
        self.reference: Design | None = None  # a survey that the weights depend on
        self._subset: np.ndarray | None = None
        # The share of a later source's variance that the earlier ones do not show.
        self._unseen = layout.fraction

    @classmethod
    def from_stages(
        cls,
        data: Frame,
        weights: np.ndarray,
        stages: Sequence[Stage],
        *,
        fraction: np.ndarray | float = 0.0,
        df: str | float = "effective",
    ) -> Design:
        """Build a design from independent sources of variance over the same rows.

        Parameters
        ----------
        data, weights
            The rows, and their base weights.
        stages
            One record for each source, such as the two phases of a double sample. Put
            first the source whose units give the degrees of freedom.
        fraction
            Each row's sampling fraction over all stages. A later nonresponse adjustment
            adds this share of the variance of response as a source of its own.
        df
            As for `Design`.
        """
        design = object.__new__(cls)
        design._initialise(Table(data), weights, Layout(tuple(stages), fraction), df)
        return design

    def _with(self, **changes: Any) -> Design:
        design = object.__new__(type(self))
        vars(design).update(vars(self), **changes)
        if changes.keys() & {"weighting", "stages"}:
            vars(design).pop("_leverage", None)
        return design

    def assign(self, **columns: Any) -> Design:
        """Add or replace columns, keeping the design and its weights.

        Parameters
        ----------
        **columns
            For each name, an expression such as "age >= 40", a number, or one value for
            each row. An expression is missing where its inputs are, and may use the
            names before it.

        Examples
        --------
        >>> design = Design({"age": [30, 50, None]}).assign(older="age >= 40")
        >>> design.table.get_numbers("older", allow_missing=True)
        array([ 0.,  1., nan])
        """
        table = self.table.assign(columns, self.inside)
        return self._with(weighting=replace(self.weighting, table=table))

    @property
    def table(self) -> Table:
        """The rows and their columns."""
        return self.weighting.table

    @property
    def status(self) -> Any:
        """0, or under a trace the `Status` code of the first check that failed."""
        return self.weighting.status

    def add_status(self, status: Any) -> Design:
        """Return this design, failed wherever the traced `status` is not 0."""
        if not is_traced(status):
            return self
        return self._with(weighting=self.weighting.add_status(status))

    @property
    def is_census(self) -> Any:
        """Whether no source has any variance."""
        has_variance = False
        for stage in self.stages:
            has_variance = has_variance | (stage.scale != 0).any()
        return has_variance ^ True

    @property
    def weighting_leverage(self) -> Leverage | None:
        """The share of each first-stage unit's residual that weighting absorbs."""
        if "_leverage" in vars(self):
            return vars(self)["_leverage"]
        leverage = compute_weighting_leverage(self.stages[0], self.weighting)
        if get_namespace(leverage) is np:  # a tracer must not outlive its trace
            vars(self)["_leverage"] = leverage
        return leverage

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        fraction = None if self.has_no_fraction else self._unseen
        arrays = self.weighting, self.stages, self.replication, self.reference
        return (*arrays, self._subset, fraction), (self.df_option, tuple(self.strata))

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> Design:
        design = object.__new__(cls)
        design.weighting, design.stages, design.replication = children[:3]
        design.reference, design._subset, fraction = children[3:]
        design._unseen = 0.0 if fraction is None else fraction
        design.df_option, design.strata = static[0], list(static[1])
        return design

    @property
    def fixed_df(self) -> float | None:
        """The number that replaces the count of units less strata, if there is one."""
        if isinstance(self.df_option, float):
            return self.df_option
        return self.replication.df if self.replication else None

    def self_selected(
        self, weighting: Weighting, probability: np.ndarray, reference: Design
    ) -> Design:
        """These rows as volunteers, who joined independently with `probability`."""
        return self._with(
            weighting=weighting,
            stages=(independent_rows(probability),),
            reference=reference,
            _unseen=probability,
        )

    @property
    def arrays(self) -> ArrayDesign:
        """The design for array functions, with rows of weight zero as padding."""
        arrays = self.weighting.arrays
        if self._subset is None:
            return arrays
        mask = pad(self._subset, len(arrays.base), False)
        weights = arrays.weights * mask
        return replace(arrays, weights=weights, domain_mask=mask)

    @property
    def weights(self) -> pd.Series:
        """The final weights; zero for nonrespondents and outside a subset."""
        weights = self.weighting.weights * self.inside + 0.0
        return build_series(weights, self.table.index, "weight")

    @property
    def inside(self) -> np.ndarray:
        """The rows that an estimate uses."""
        weighted = self.weighting.weights != 0
        return weighted if self._subset is None else weighted & self._subset

    @property
    def df(self) -> float:
        """Degrees of freedom: sampled first-stage units less strata."""
        return self.compute_degrees_of_freedom(self.inside)

    @property
    def reference_df(self) -> float:
        """Those of the reference survey; infinite if none is there to vary."""
        other = self.reference
        return np.inf if other is None or other.is_census else other.df

    @property
    def has_no_fraction(self) -> bool:
        """Whether nothing but the weights tells how much of the population this is."""
        return not may_hold(self._unseen)

    def compute_degrees_of_freedom(self, rows: np.ndarray) -> float:
        """The degrees of freedom of an estimate from these rows."""
        if self.fixed_df is not None:
            return self.fixed_df
        counts: Any = sum(stage.split(None, 1).census(rows, 1) for stage in self.stages)
        df = get_namespace(counts).minimum(
            counts[0, 0] - counts[1, 0], self.reference_df
        )
        return df if is_traced(df) else float(df)

    def __repr__(self) -> str:
        if get_namespace(self) is not np:
            return f"Design({len(self.table):,} traced rows)"
        steps = "".join(f", {record.name}" for record in self.weighting.records)
        count = (
            sum(len(each.scale) for each in self.replication.sets)
            if self.replication
            else 0
        )
        errors = f"{count} replicates" if self.replication else "linearisation"
        size = f"{self.inside.sum():,} rows, {self.df:g} df"
        return f"Design({size}{steps}; errors by {errors})"

    def subset(self, condition: Any) -> Design:
        """Restrict estimates to a domain. The other rows stay in the design.

        Parameters
        ----------
        condition
            An expression such as "age >= 40", a Boolean column, or values.

        Raises
        ------
        DataError
            If the condition is missing, or neither true nor false, in a weighted row.

        Examples
        --------
        >>> Design({"age": [30, 50, 70]}).subset("age >= 40").weights.tolist()
        [0.0, 1.0, 1.0]
        """
        table, name = self.table.resolve(condition, "condition", self.inside)
        values = table.get_numbers(name, allow_missing=True)
        is_invalid = self.inside & (values != 0) & (values != 1)
        status = check_rows(
            table, name, is_invalid, "is {value}", "It must be true or false."
        )
        subset = (values == 1) if self._subset is None else (values == 1) & self._subset
        return self._with(_subset=subset).add_status(status)

    def with_replicates(
        self,
        method: str | Sequence[str] = "own",
        *,
        columns: str | Sequence[str] | None = None,
        multiplier: float | Sequence[float] | None = None,
        rho: float | None = None,
        replicates: int | None = None,
        seed: int = 1,
        centre: str = "replicates",
        failed: str = "error",
        df: float | None = None,
    ) -> Design:
        """Estimate variances by replicates, redoing every weighting step in each.

        Parameters
        ----------
        method
            "jackknife", "brr", "fay" (with `rho`, 0.5 by default) or "bootstrap"
            (with `replicates`, 500 by default, and `seed`).
        columns
            The names of a producer's replicates of the base weights, or of factors for
            them; or a regular expression for those names. `method`, which can then be
            "successive_differences" too, or `multiplier` gives their scale.
        centre
            Deviations are from the mean of the "replicates", or from the "estimate".
        failed
            With "drop", replicates that fail are left out, and a note counts them.
        """
        if not isinstance(method, str):
            method, columns = "own", list(method)
        other = self.reference
        replication = build_replication(
            self.table,
            self.weighting.arrays.base[: len(self.table)],
            self.stages,
            method,
            columns=columns,
            multiplier=multiplier,
            rho=rho,
            count=replicates,
            seed=seed,
            centre=centre,
            failed=failed,
            df=df,
            reference=None if other is None else other.replication or other.stages,
        )
        is_counted = df is not None and self.df_option == "effective"
        df_option = "design" if is_counted else self.df_option
        return self._with(replication=replication, df_option=df_option)

    @property
    def _unrestricted_weighting(self) -> Weighting:
        if self._subset is not None:
            raise SurveyError(
                "Weight the whole sample first, and take the subset after."
            )
        return self.weighting

    @float64
    def calibrate(
        self,
        controls: Targets,
        *,
        size: float | None = None,
        method: str = "linear",
        bounds: tuple[float, float] | None = None,
        model_variance: str | None = None,
        errors: str = "exact",
        constant_within: Names = None,
    ) -> Design:
        """Adjust the weights to known totals.

        Parameters
        ----------
        controls
            A total for each numeric column, and totals by level for each categorical
            column or tuple of columns. With `size`, these may be shares.
        method
            "linear" (GREG), "raking", "empirical_likelihood", or with `bounds` on
            the factors "logit" or "truncated".
        model_variance
            A column proportional to the working model's variance.
        errors
            "exact" differentiates the estimator. "r_survey" regresses with the
            weights before this step, as R's `calibrate` does.
        constant_within
            Columns that identify households, or other groups inside the first-stage
            units. All rows of one get the same factor (Lemaitre and Dufour 1987).

        Raises
        ------
        ConvergenceError
            If the controls cannot be met; it names those that are missed.
        """
        options = size, method, bounds, model_variance, errors
        options += (self._encode_groups(tuple(as_list(constant_within))),)
        return self._with(
            weighting=self._unrestricted_weighting.calibrate(controls, *options)
        )

    def _encode_groups(self, columns: tuple[str, ...]) -> np.ndarray | None:
        if not columns:
            return None
        is_weighted, unit = self.weighting.weights != 0, self.stages[0].unit
        group = cross_columns(self.table, columns, is_weighted).codes
        if unit is not None:
            unit_of_group = np.zeros(group.max() + 1, int)
            unit_of_group[group[is_weighted]] = unit[is_weighted]
            self.table.raise_if_invalid(
                columns[-1],
                is_weighted & (unit_of_group[group] != unit),
                "has {value}, which is also in another cluster,",
                "If labels repeat, list the strata and clusters in `constant_within`.",
            )
        return group

    def poststratify(self, by: str | Sequence[str], totals: Any) -> Design:
        """Scale the weights in each cell to its population count.

        Parameters
        ----------
        by
            The column or columns whose combinations are the cells.
        totals
            A count for each level, or for each tuple of levels.

        Examples
        --------
        >>> design = Design({"sex": ["f", "f", "m"]})
        >>> design.poststratify("sex", {"f": 10, "m": 8}).weights.round(6).tolist()
        [5.0, 5.0, 8.0]
        """
        return self.calibrate({by if isinstance(by, str) else tuple(by): totals})

    @float64
    def trim(self, upper: float | None = None, *, lower: float | None = None) -> Design:
        """Limit the weights, and share the excess equally among the other rows.

        Parameters
        ----------
        upper, lower
            The largest and the smallest weight. Give at least one.

        Raises
        ------
        SurveyError
            If the mean weight lies outside the limits, so the total cannot be kept.
        """
        return self._with(weighting=self._unrestricted_weighting.trim(lower, upper))

    @float64
    def adjust_nonresponse(
        self, responded: Any, *, formula: str | None = None, cells: Names = None
    ) -> Design:
        """Pass the nonrespondents' weight to the respondents.

        Parameters
        ----------
        responded
            A column, an expression or values: true or 1 for the respondents.
        formula, cells
            The predictors of a weighted logistic model of response, or else the columns
            whose combinations are the cells. They must be known for every sampled row.

        Raises
        ------
        DataError
            If a cell has no respondents.
        ConvergenceError
            If the model has no finite fit, because some group never responds.
        """
        if (formula is None) == (cells is None):
            raise SurveyError("Give either `formula` or `cells`.")
        weighting, has_responded = self._unrestricted_weighting.read_response(responded)
        if formula is not None:
            return self._after_response(weighting.by_propensity(has_responded, formula))
        return self._after_response(
            weighting.by_cells(has_responded, tuple(as_list(cells)))
        )

    @float64
    def single_stage_weighting(
        self,
        responded: Any,
        controls: Targets,
        *,
        size: float | None = None,
        soft: Targets | None = None,
        strength: float = 1.0,
        bounds: tuple[float, float] | None = None,
        stiffness: float = 100.0,
    ) -> Design:
        """Adjust for nonresponse, calibrate and compress weights in one step.

        The respondents' factors g meet `controls` exactly, and minimise::

            sum d [(g - 1)^2 + stiffness (g - clip(g, bounds))^2] + strength |gap|^2

        with `gap` that to the `soft` controls. A soft control of None is the whole
        sample's own total.
        """
        weighting, has_responded = self._unrestricted_weighting.read_response(responded)
        options = size, soft or {}, strength, bounds, stiffness
        return self._after_response(
            weighting.in_one_stage(has_responded, controls, *options)
        )

    def _after_response(self, weighting: Weighting) -> Design:
        """Add response as a source, for the share that corrections hide."""
        if self.has_no_fraction:
            return self._with(weighting=weighting)
        before, after = self.weighting.weights, weighting.weights
        probability = (
            get_namespace(after)
            .where(after == 0, 1.0, before / (after + (after == 0)))
            .clip(0, 1)
        )
        stage: Stage = replace(
            independent_rows(1 - self._unseen * (1 - probability)),
            counted=np.zeros(1, bool),
            response=len(weighting.records) - 1,
            is_sampled=self.table.row_mask,
        )
        sources = (*self.weighting.arrays.sources, stage.source(weighting.rows))
        return self._with(
            weighting=replace(
                weighting, arrays=replace(weighting.arrays, sources=sources)
            ),
            stages=(*self.stages, stage),
            replication=self.replication and self.replication.with_stage(stage),
            _unseen=self._unseen * probability,
        )

    @float64
    def diagnose(self) -> WeightDiagnostics:
        """Weights and factors at each step, and the gap to each control."""
        return WeightDiagnostics(self.weighting)


def _restrict(mask: Any, table: Table) -> Any:
    """Exclude a table's padding rows from `mask`."""
    return mask if table.row_mask is None else mask & table.row_mask


def _read_weights(
    table: Table, variable: Any, negative_weights: str
) -> tuple[Any, Any]:
    """Return the weights and a status code."""
    table, name = table.resolve(variable, "weights", table.row_mask)
    quoted = name if str(name).isidentifier() else f"`{name}`"
    remedy = (
        "If such rows are outside a subsample, give them a weight of zero, with "
        f'weights="fillna({quoted}, 0)".'
    )
    codes = [check_complete(table, name, table.row_mask, remedy)]
    weights = table.get_numbers(name, allow_missing=True)
    if table.row_mask is not None:
        weights = get_namespace(weights, table.row_mask).where(
            table.row_mask, weights, 0.0
        )
    if negative_weights == "error" and may_hold(weights.min() < 0):
        remedy = 'If calibration made weights negative, pass negative_weights="keep".'
        codes.append(check_rows(table, name, weights < 0, "is {value}", remedy))
    message = f"Every weight in column {name!r} is zero."
    codes.append(
        fail_if(weights.max() <= 0, Status.INVALID_DATA, lambda: DataError(message))
    )
    return weights, merge_status(*codes)
