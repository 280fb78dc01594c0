"""Translate a jaxpr into a flat list of NumPy operations, and run it.

Calls are inlined, constants folded, repeated subexpressions merged and unused values
removed. Loops and conditionals hold plans of their own.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Literal

from jaxsurvey.core.execution import indexing_rules, linalg_rules, random_rules, rules
from jaxsurvey.core.execution.random_rules import get_storage_dtype, is_key
from jaxsurvey.core.execution.rules import UnsupportedPrimitiveError

# JAX's own classes declare no shape or dtype on the types of their variables.
type ClosedJaxpr = Any
type JaxprEqn = Any

RULES = rules.RULES | indexing_rules.RULES | linalg_rules.RULES | random_rules.RULES
# The parameter that holds the body of each primitive that only calls it.
_CALL_BODIES = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}
_IDENTITIES = {"copy", "stop_gradient", "optimization_barrier", "xla_metadata_value"}
_MAX_FOLDED_SIZE = 4096
_EXPECTED_ITERATIONS = 4  # of a `while` loop

# Nominal nanoseconds for an operation, and for each element of its largest array.
_DEFAULT_WORK = 1500, 0.7
_WORK = {
    **dict.fromkeys(rules.VIEWS, (1500, 0)),
    **dict.fromkeys(("exp", "log", "log1p", "expm1", "logistic", "cumsum"), (1500, 6)),
    **dict.fromkeys(("pow", *rules.SPECIAL_FUNCTIONS), (2000, 25)),
    **dict.fromkeys(indexing_rules.RULES, (12_000, 5)),
    **dict.fromkeys(random_rules.RULES, (100_000, 60)),
    **dict.fromkeys(linalg_rules.RULES, (10_000, 0)),
    "dynamic_slice": (3000, 0),
    "dynamic_update_slice": (3000, 0.7),
    "select_n": (2000, 1.5),
    "sort": (5000, 0),  # XLA's sort is no faster than NumPy's
}


class BudgetExceededError(Exception):
    """The counted work of one call passed its limit."""


@dataclass(slots=True)
class Budget:
    """The work that one call may spend, and the work that it has spent."""

    max_work: float
    spent_work: float = 0.0


class _Operation(NamedTuple):
    function: Callable[..., Any]
    inputs: Sequence[int]
    outputs: int | Sequence[int]
    released: Sequence[int]  # slots whose last use this is


@dataclass(frozen=True, slots=True)
class Plan:
    """Operations on numbered slots. Slot 0 holds the budget, and the inputs follow."""

    input_dtypes: list[Any]
    constants: list[Any]  # the initial values of the remaining slots
    operations: list[_Operation]
    outputs: list[int]
    work: float  # of one run, without the bodies of its loops and conditionals
    expected_work: float  # with them
    operation_count: int

    def run(self, budget: Budget, *inputs: Any) -> list[Any]:
        budget.spent_work += self.work
        if budget.spent_work > budget.max_work:
            raise BudgetExceededError
        slots = [budget, *inputs, *self.constants]
        read = slots.__getitem__
        for function, arguments, outputs, released in self.operations:
            if isinstance(outputs, int):
                slots[outputs] = function(*map(read, arguments))
            else:
                values = function(*map(read, arguments))
                for slot, value in zip(outputs, values, strict=True):
                    slots[slot] = value
            for slot in released:
                slots[slot] = None
        return list(map(read, self.outputs))


class _ControlFlow(NamedTuple):
    function: Callable[..., Any]  # of the budget and the operands
    bodies: Sequence[Plan]
    expected_runs: float  # of each body


def _build_while(equation: JaxprEqn) -> _ControlFlow:
    params = equation.params
    condition, body = build_plan(params["cond_jaxpr"]), build_plan(params["body_jaxpr"])
    body_start = params["cond_nconsts"]
    state_start = body_start + params["body_nconsts"]

    def run_while(budget: Budget, *operands: Any) -> Sequence[Any]:
        state = operands[state_start:]
        while (
            active := condition.run(budget, *operands[:body_start], *state)[0]
        ).any():
            updated = body.run(budget, *operands[body_start:state_start], *state)
            if not active.all():  # under vmap, finished elements keep their state
                updated = [
                    np.where(active[..., *[None] * (new.ndim - active.ndim)], new, old)
                    for new, old in zip(updated, state, strict=True)
                ]
            state = updated
        return state

    return _ControlFlow(run_while, [condition, body], _EXPECTED_ITERATIONS)


def _build_scan(equation: JaxprEqn) -> _ControlFlow:
    params = equation.params
    body, length = build_plan(params["jaxpr"]), params["length"]
    constant_count, state_count, _ = map(len, params["ft_in"].unpack())
    stacked_types = [each.aval for each in equation.outvars[state_count:]]
    indices = range(length)[:: -1 if params["reverse"] else 1]

    def run_scan(budget: Budget, *operands: Any) -> Sequence[Any]:
        constants, sequences = operands[:constant_count], operands[constant_count:]
        state, sequences = sequences[:state_count], sequences[state_count:]
        stacked = [np.empty(t.shape, get_storage_dtype(t.dtype)) for t in stacked_types]
        for index in indices:
            outputs = body.run(
                budget, *constants, *state, *[x[index] for x in sequences]
            )
            state = outputs[:state_count]
            for array, value in zip(stacked, outputs[state_count:], strict=True):
                array[index] = value
        return [*state, *stacked]

    return _ControlFlow(run_scan, [body], length)


def _build_cond(equation: JaxprEqn) -> _ControlFlow:
    branches = [build_plan(branch) for branch in equation.params["branches"]]

    def run_branch(budget: Budget, index: Any, *operands: Any) -> Sequence[Any]:
        return branches[index].run(budget, *operands)

    return _ControlFlow(run_branch, branches, 1 / len(branches))


_CONTROL_FLOW = {"while": _build_while, "scan": _build_scan, "cond": _build_cond}


def _build_operation(equation: JaxprEqn) -> Callable[..., Any]:
    name = equation.primitive.name
    if name not in RULES or any(
        get_storage_dtype(each.aval.dtype).kind not in "biuf"
        for each in (*equation.invars, *equation.outvars)
    ):
        raise UnsupportedPrimitiveError(name)
    return RULES[name](equation)


def _count_work(equation: JaxprEqn) -> float:
    name, variables = equation.primitive.name, equation.outvars
    fixed_work, element_work = _WORK.get(name, _DEFAULT_WORK)
    if name in linalg_rules.RULES:  # Python loops over the matrices; LAPACK is shared
        return fixed_work * max(1, prod(equation.invars[0].aval.shape[:-2]))
    if name != "gather":
        variables = (*equation.invars, *variables)
    return fixed_work + element_work * max(each.aval.size for each in variables)


class _Graph:
    """The equations of a jaxpr and of the functions that it calls, on shared slots."""

    def __init__(self, input_count: int) -> None:
        self.values: list[Any] = [None] * (1 + input_count)  # None unless constant
        self.nodes: list[tuple[JaxprEqn, tuple[int, ...], Sequence[int]]] = []
        self._slots_by_expression: dict[Hashable, Sequence[int]] = {}

    def _allocate_slots(self, values: Sequence[Any]) -> range:
        self.values += values
        return range(len(self.values) - len(values), len(self.values))

    def _add_constant(self, value: Any, dtype: Any) -> int:
        if is_key(dtype):
            raise UnsupportedPrimitiveError("constant key")
        value = np.asarray(value, get_storage_dtype(dtype))
        key = id(value) if value.ndim else (value.dtype, value.tobytes())
        if key not in self._slots_by_expression:
            stored = value if value.ndim else value[()]
            self._slots_by_expression[key] = self._allocate_slots([stored])
        return self._slots_by_expression[key][0]

    def inline(self, closed: ClosedJaxpr, inputs: Sequence[int]) -> list[int]:
        jaxpr = closed.jaxpr
        slots = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, value in zip(jaxpr.constvars, closed.consts, strict=True):
            slots[variable] = self._add_constant(value, variable.aval.dtype)

        def get_slot(atom: Any) -> int:
            if isinstance(atom, Literal):
                return self._add_constant(atom.val, atom.aval.dtype)
            return slots[atom]

        for equation in jaxpr.eqns:
            outputs = self._add_equation(
                equation, tuple(map(get_slot, equation.invars))
            )
            slots.update(zip(equation.outvars, outputs, strict=True))
        return list(map(get_slot, jaxpr.outvars))

    def _add_equation(
        self, equation: JaxprEqn, inputs: tuple[int, ...]
    ) -> Sequence[int]:
        name, params = equation.primitive.name, equation.params
        if name in _CALL_BODIES:
            return self.inline(params[_CALL_BODIES[name]], inputs)
        if name == "custom_linear_solve":
            lengths = params["const_lengths"]
            start = lengths.matvec + lengths.vecmat
            operands = inputs[start : start + lengths.solve] + inputs[sum(lengths) :]
            return self.inline(params["jaxprs"].solve, operands)
        if name == "cond" and (index := self.values[inputs[0]]) is not None:
            return self.inline(params["branches"][index], inputs[1:])
        if name in _IDENTITIES or (
            name == "convert_element_type"
            and equation.invars[0].aval.dtype == params["new_dtype"]
        ):
            return inputs
        key = name, inputs, *params.values()
        if (outputs := self._slots_by_expression.get(key)) is not None:
            return outputs
        operands = [self.values[slot] for slot in inputs]
        if (
            name in RULES
            and all(operand is not None for operand in operands)
            and (
                name in rules.VIEWS or equation.outvars[0].aval.size <= _MAX_FOLDED_SIZE
            )
        ):
            values = _build_operation(equation)(*operands)
            is_multiple = equation.primitive.multiple_results
            outputs = self._allocate_slots(values if is_multiple else [values])
        else:
            outputs = self._allocate_slots([None] * len(equation.outvars))
            self.nodes.append((equation, inputs, outputs))
        self._slots_by_expression[key] = outputs
        return outputs


def build_plan(closed: ClosedJaxpr) -> Plan:
    """Translate a traced program.

    Raises
    ------
    UnsupportedPrimitiveError
        If the program has side effects, or uses a primitive that has no rule.
    """
    if closed.effects:
        raise UnsupportedPrimitiveError("side effect")
    input_count = len(closed.in_avals)
    graph = _Graph(input_count)
    with np.errstate(all="ignore"):
        plan_outputs = graph.inline(closed, range(1, 1 + input_count))
    live, operations = set(plan_outputs), []
    work = nested_work = 0.0
    nested_count = 0
    for equation, inputs, outputs in reversed(graph.nodes):
        if live.isdisjoint(outputs):
            continue
        released = [slot for slot in {*inputs, *outputs} if slot not in live]
        live.update(inputs)
        if equation.primitive.name in _CONTROL_FLOW:
            function, bodies, runs = _CONTROL_FLOW[equation.primitive.name](equation)
            nested_work += runs * sum(body.expected_work for body in bodies)
            nested_count += sum(body.operation_count for body in bodies)
            inputs = (0, *inputs)
        else:
            function = _build_operation(equation)
            work += _count_work(equation)
        slots = outputs if equation.primitive.multiple_results else outputs[0]
        operations.append(_Operation(function, inputs, slots, released))
    constants = [v if slot in live else None for slot, v in enumerate(graph.values)]
    work += _DEFAULT_WORK[0]
    return Plan(
        [each.dtype for each in closed.in_avals],
        constants[1 + input_count :],
        operations[::-1],
        plan_outputs,
        work,
        work + nested_work,
        len(operations) + nested_count,
    )
