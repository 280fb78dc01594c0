"""Which rows, variables and domains an estimate is about."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxsurvey.core.errors import DataError, SurveyError, check_choice
from jaxsurvey.core.status import Status
from jaxsurvey.core.tracing import (
    get_namespace,
    is_traced,
    may_hold,
)
from jaxsurvey.designs.checks import check_rows, fail_if
from jaxsurvey.designs.design import as_list, convert_to_design
from jaxsurvey.designs.domains import Domains
from jaxsurvey.tables.frames import Table, compact, cross_columns

MAX_LEVELS = 10_000


class Variable:
    """A numeric variable: its `values`, and the rows `used`."""

    def __init__(
        self, label: Any, values: np.ndarray, used: np.ndarray, is_share: bool
    ) -> None:
        self.label, self._values = label, values
        self.used, self.is_share = used, is_share

    @property
    def values(self) -> np.ndarray:
        return self._values


class LevelVariable(Variable):
    """The indicator of one level. All levels share `codes`, which is -1 if unused."""

    def __init__(
        self, label: Any, codes: np.ndarray, used: np.ndarray, code: int
    ) -> None:
        super().__init__(label, codes, used, True)
        self.codes, self.code = codes, code

    @property
    def values(self) -> np.ndarray:
        return self.codes == self.code


def list_variables(variables: Any) -> list[Any]:
    """List several names, expressions or Series; a list of numbers is one variable."""
    items = as_list(variables)
    is_several = all(isinstance(each, str) or np.ndim(each) == 1 for each in items[:1])
    return items if is_several else [variables]


def _select_present_rows(
    table: Table, name: str, missing: str, row_mask: Any
) -> tuple[Any, list[str], Any]:
    """Return the rows of `row_mask` with a value, notes, and a status code."""
    is_missing = table.get_column(name).missing
    if is_missing is None or not may_hold(is_missing := is_missing & row_mask):
        return row_mask, [], 0
    if missing != "drop":
        remedy = 'Pass missing="drop" to leave such rows out.'
        return row_mask, [], check_rows(table, name, is_missing, "has no value", remedy)
    if is_traced(is_missing):
        return row_mask & ~is_missing, [], 0
    note = f"Rows left out for lack of {name!r}: {is_missing.sum():,}."
    return row_mask & ~is_missing, [note], 0


def _check_not_empty(row_mask: Any, name: str | None = None) -> None:
    """Raise if there are no rows. Under a trace, each estimate gets that status."""
    message = f"No rows are left that have a value of {name!r}."
    message = "The subset holds no rows." if name is None else message
    fail_if(~row_mask.any(), Status.EMPTY_DOMAIN, lambda: DataError(message))


def select_complete_rows(
    table: Table, names: Iterable[str], missing: str, row_mask: np.ndarray | None = None
) -> tuple[np.ndarray, list[str]]:
    """Return the rows of `row_mask` that have a value in each column, and notes.

    Other rows are refused unless `missing="drop"`.
    """
    check_choice("missing", missing, ("error", "drop"))
    row_mask, notes = np.ones(len(table), bool) if row_mask is None else row_mask, []
    for name in names:
        row_mask, new_notes, _ = _select_present_rows(table, name, missing, row_mask)
        notes += new_notes
        _check_not_empty(row_mask, name)
    return row_mask, notes


class Selection:
    """The rows of a design, less those that missing values put outside the domain.

    `design` may be any object with a method `to_design()`. Use `self.design` after.
    """

    def __init__(self, design: Any, missing: str) -> None:
        self.design = convert_to_design(design)
        check_choice("missing", missing, ("error", "drop"))
        self._missing = missing
        self.inside, self.notes = self.design.inside, []
        status = self.design.status
        fail_if(
            status != 0,
            status,
            lambda: DataError(f"This design failed: {Status(int(status)).name}."),
        )
        _check_not_empty(self.inside)

    def add_status(self, status: Any) -> None:
        """Fail the estimates of `self.design` wherever the traced `status` is not 0."""
        self.design = self.design.add_status(status)

    def having(self, table: Table, name: str) -> np.ndarray:
        """Return the rows that have a value; refuse others unless `missing="drop"`."""
        row_mask, notes, status = _select_present_rows(
            table, name, self._missing, self.inside
        )
        self.add_status(status)
        self.notes += notes
        return row_mask

    def require(self, table: Table, names: Iterable[str]) -> None:
        """Keep only the rows that have a value in each of these columns."""
        for name in names:
            self.inside = self.having(table, name)
            _check_not_empty(self.inside, name)

    def resolve(
        self, variable: Any, parameter: str, table: Table | None = None
    ) -> tuple[Table, str]:
        """Find a column, an expression or values, as `Table.resolve` does."""
        table = self.design.table if table is None else table
        table.check_boolean_outcome(variable, self.inside)
        return table.resolve(variable, parameter, self.inside)

    def get_numbers(self, variable: Any, parameter: str) -> np.ndarray:
        """Read a numeric variable that every remaining row must have; 0 elsewhere."""
        table, name = self.resolve(variable, parameter)
        self.require(table, [name])
        values = table.get_numbers(name, allow_missing=True)
        return get_namespace(values, self.inside).where(self.inside, values, 0.0)

    def domains(self, by: Any) -> Domains:
        """Partition the rows by the combinations of one variable or several."""
        table, names = self.design.table, []
        for variable in list_variables(by):
            if isinstance(variable, str):
                _check_not_sum(variable, table)
            resolved, name = self.resolve(variable, "by")
            if name in names:
                name, source = f"{name}_{len(names) + 1}", name
                resolved = resolved.assign({name: resolved.get_column(source)})
            table = table.assign({name: resolved.get_column(name)})
            names.append(name)
        if not names:
            return Domains(self.design)
        self.require(table, names)
        return Domains(self.design, *cross_columns(table, tuple(names), self.inside))

    def variables(self, y: Any, *, as_shares: bool = False) -> list[Variable]:
        """List numeric variables as they are, and each level of the others.

        Only levels that occur in the rows used are listed.
        """
        inputs, variables = list_variables(y), []
        if not inputs:
            raise SurveyError("Name at least one variable.")
        for each in inputs:
            table, name = self.resolve(each, "y")
            used = self.having(table, name)
            if table.is_numeric(name):
                values = table.get_numbers(name, allow_missing=True)
                is_share = table.get_column(name).is_boolean
                if as_shares and not is_share:
                    is_share = is_binary(values, used)
                if is_traced(is_share):  # levels cannot depend on the values
                    self.add_status((is_share ^ True) * int(Status.INVALID_DATA))
                    is_share = True
                if is_share or not as_shares:
                    variables.append(Variable(name, values, used, bool(is_share)))
                    continue
            codes, levels = table.get_labels(name, allow_missing=True)
            if not as_shares:
                table.check_mistyped_numbers(name, levels)
            _check_not_empty(used, name)
            if is_traced(codes, used):
                codes = get_namespace(codes, used).where(used, codes, -1)
            elif not used.all():
                present_codes, present = compact(codes[used], len(levels))
                codes, levels = np.full(len(used), -1, np.int32), levels[present]
                codes[used] = present_codes
            if len(levels) > MAX_LEVELS:
                raise SurveyError(
                    f"Column {name!r} has too many levels: {len(levels):,}. The limit "
                    f"is {MAX_LEVELS:,}; js.total(design, by={name!r}) has no limit."
                )
            variables += [
                LevelVariable(
                    f"{name}={level}" if len(inputs) > 1 else level, codes, used, code
                )
                for code, level in enumerate(levels)
            ]
        return variables


def is_binary(values: Any, row_mask: Any = np.True_) -> Any:
    """Test whether every value in `row_mask` is 0 or 1."""
    return ((values == 0) | (values == 1) | ~row_mask).all()


def _check_not_sum(expression: str, table: Table) -> None:
    """Refuse R's "a + b" for two grouping columns, which would group by their sum."""
    if "+" in expression and expression not in table.columns:
        names = [name.strip(" `~") for name in expression.split("+")]
        if all(name in table.columns for name in names):
            raise SurveyError(
                f"To group by several columns, write by={names!r}. To group by their "
                f'sum, write by="({expression})".'
            )
