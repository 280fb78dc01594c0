"""Parse Wilkinson's formula notation to terms, less the spellings that mislead."""

import ast
import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from jaxsurvey.core.errors import SurveyError
from jaxsurvey.tables.expression_syntax import (
    MAX_EXPRESSION_LENGTH,
    ExpressionError,
    parse_expression,
)

MAX_COLUMNS = 2000
_MAX_INTERACTION_ORDER = 10
_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|`[^`]*`"""
_LEXEME = re.compile(rf"{_QUOTED}|[\w.]+|\*\*|%in%|\S")
_OPERATORS = {"+", "-", "*", "/", ":", "**", "^", "%in%", "(", ")", "~"}
_HINTS = {
    "offset": 'give an offset as an argument, such as offset="log(exposure)".',
    "cbind": "for s successes and f failures, write the outcome as s / (s + f), and "
    "multiply the weights by s + f.",
    "Surv": 'give the predictors alone, with time="..." and event="...".',
    "ns": "for a natural spline, write cr(x, df=3, constraints='center').",
    "s": "for a spline, write bs(x, df=5).",
    "interaction": "for an interaction, write C(a):C(b).",
    "ordered": "for polynomial contrasts, write C(x, contr.poly).",
}


class Factor(NamedTuple):
    """A column, or an expression if `code` is given. `label` names its coefficients."""

    label: str
    code: str | None = None

    @property
    def tree(self) -> ast.expr:
        return (
            ast.Name(self.label) if self.code is None else parse_expression(self.code)
        )


type Term = tuple[Factor, ...]  # empty for the intercept
type Token = str | Factor


def format_term(term: Term) -> str:
    """Join the factors' labels, quoting those that hold a colon themselves."""
    labels = (f"`{f.label}`" if ":" in f.label else f.label for f in term)
    return ":".join(labels) or "1"


def _normalise_code(code: str) -> str:
    """Format as Python does, so that spacing does not change a coefficient's name."""
    names = []

    def hide_name(match: re.Match[str]) -> str:
        if not match[0].startswith("`"):
            return match[0]
        names.append(match[0])
        return f"_quoted_{len(names) - 1}_"

    try:
        text = ast.unparse(ast.parse(re.sub(_QUOTED, hide_name, code), mode="eval"))
    except SyntaxError:  # R's spelling
        return code
    for index, name in enumerate(names):
        text = text.replace(f"_quoted_{index}_", name)
    return text


def _build_factor(code: str) -> Factor:
    for node in ast.walk(parse_expression(code)):
        match node:
            case ast.Call(ast.Name(name)) if name in _HINTS:
                raise ExpressionError(_HINTS[name])
    return Factor(_normalise_code(code), code)


def _tokenize(text: str) -> list[tuple[Token, int]]:
    """Split into operators, numbers and factors, each with its offset in `text`."""
    lexemes, tokens, index = list(_LEXEME.finditer(text)), [], 0
    while index < len(lexemes):
        first = lexemes[index]
        word, index = first[0], index + 1
        is_name = re.fullmatch(r"`.*`|[\w.]+", word, re.DOTALL) is not None
        is_number = re.fullmatch(r"[\d.]+", word) is not None
        has_suffix = index < len(lexemes) and lexemes[index][0][0] in "([."
        if word == "{" or (is_name and not is_number and has_suffix):
            depth = int(word == "{")
            while index < len(lexemes) and (depth or lexemes[index][0][0] in "([."):
                bracket, index = lexemes[index][0][0], index + 1
                depth += (bracket in "([{") - (bracket in ")]}")
            code = text[first.start() : lexemes[index - 1].end()]
            is_braced = word == "{" and code.endswith("}")
            token = _build_factor(code[1:-1].strip() if is_braced else code)
        else:
            token = Factor(word.strip("`")) if is_name and not is_number else word
        tokens.append((token, first.start()))
    return tokens


def _merge_terms(terms: Iterable[Term]) -> list[Term]:
    """Keep the first of the terms that have the same factors."""
    distinct: dict[frozenset[Factor], Term] = {}
    for term in terms:
        distinct.setdefault(frozenset(term), tuple(dict.fromkeys(term)))
        if len(distinct) > MAX_COLUMNS or len(set(term)) > _MAX_INTERACTION_ORDER:
            raise ExpressionError(
                f"it exceeds {MAX_COLUMNS:,} terms, or {_MAX_INTERACTION_ORDER} "
                "factors in a term."
            )
    return list(distinct.values())


def _cross_terms(left: list[Term], right: list[Term]) -> list[Term]:
    if len(left) == 1 and left == right:
        raise ExpressionError(f"for a power, write I({format_term(left[0])}**2).")
    return _merge_terms(a + b for a in left for b in right)


class _Parser:
    """Recursive descent. From loosest to tightest: + -, then * / %in%, :, and **."""

    def __init__(self, tokens: list[Token]) -> None:
        self.tokens = tokens[::-1]

    def pop_token(self, *expected: str) -> Token | None:
        return (
            self.tokens.pop() if self.tokens and self.tokens[-1] in expected else None
        )

    def parse_sum(self, terms: list[Term], *, is_nested: bool) -> list[Term]:
        is_first = True
        while (is_first and self.tokens) or self.tokens[-1:] in (["+"], ["-"]):
            is_first, is_removal = False, False
            while sign := self.pop_token("+", "-"):
                is_removal ^= sign == "-"
            if not is_nested and self.pop_token("0"):
                operand, is_removal = [()], not is_removal
            else:
                operand = self.parse_product()
            if not is_removal:
                terms = _merge_terms(terms + operand)
                continue
            removed = set(map(frozenset, operand))
            remaining = [term for term in terms if frozenset(term) not in removed]
            if remaining == terms and (is_nested or operand != [()]):
                raise ExpressionError(
                    f"there is no term {format_term(operand[0])!r} to remove. For a "
                    "difference write I(a - b), and for a name with a hyphen `a-b`."
                )
            terms = remaining
        return terms

    def parse_product(self) -> list[Term]:
        left = self.parse_interaction()
        while operator := self.pop_token("*", "/", "%in%"):
            right = self.parse_interaction()
            if operator == "*":
                left = _merge_terms(left + right + _cross_terms(left, right))
                continue
            outer, inner = (left, right) if operator == "/" else (right, left)
            left = _merge_terms(outer + _cross_terms([tuple(chain(*outer))], inner))
        return left

    def parse_interaction(self) -> list[Term]:
        left = self.parse_power()
        while self.pop_token(":"):
            left = _cross_terms(left, self.parse_power())
        return left

    def parse_power(self) -> list[Term]:
        base = terms = self.parse_operand()
        if self.pop_token("**", "^"):
            exponent = self.pop_token(*"123456789")
            if exponent is None or len(base) == 1:
                raise ExpressionError(
                    f"for a power, write I({format_term(base[0])}**2)."
                )
            for _ in range(int(str(exponent)) - 1):
                terms = _cross_terms(terms, base)
        return terms

    def parse_operand(self) -> list[Term]:
        if self.tokens and isinstance(factor := self.tokens[-1], Factor):
            self.tokens.pop()
            return [(factor,)]
        if self.pop_token("1"):
            return [()]
        if self.pop_token("("):
            terms = self.parse_sum([], is_nested=True)
            if terms and self.pop_token(")"):
                return terms
        raise self.build_error()

    def build_error(self) -> ExpressionError:
        if "|" in self.tokens:
            return ExpressionError(
                "for random effects such as (1 + x | g), call multilevel.fit with "
                'cluster="g" and random="x".'
            )
        if not self.tokens:
            return ExpressionError("it ends too soon.")
        token = self.tokens[-1]
        if token == ".":
            return ExpressionError(
                "list the predictors, as in y ~ a + b, since a dot would take in the "
                "weights and the other design columns."
            )
        if isinstance(token, Factor):
            return ExpressionError(
                f"an operator is missing before {token.label!r}. Put backticks around "
                "a column name that holds spaces."
            )
        hint = " Put arithmetic and comparisons inside I()." * (token not in _OPERATORS)
        return ExpressionError(f"{token!r} is unexpected.{hint}")


def _build_formula_error(formula: object, reason: object) -> SurveyError:
    return SurveyError(f"The formula {formula!r} is not valid: {reason}")


@lru_cache(256)
def parse_terms(predictors: str) -> tuple[Term, ...]:
    """Parse the right-hand side of a formula. Terms are sorted by their order."""
    try:
        parser = _Parser([token for token, _ in _tokenize(predictors)])
        terms = parser.parse_sum([()], is_nested=False)
        if parser.tokens:
            raise parser.build_error()
    except ExpressionError as error:
        raise _build_formula_error(predictors.strip(), error) from None
    except RecursionError:
        raise _build_formula_error(predictors, "it is nested too deeply.") from None
    return tuple(sorted(terms, key=len))


def split_formula(formula: str) -> tuple[str | None, str]:
    """Return the outcome, or None, and the predictors; both are checked."""
    if not isinstance(formula, str):
        raise _build_formula_error(formula, 'it must be text, such as "y ~ x".')
    if len(formula) > 10 * MAX_EXPRESSION_LENGTH:
        raise _build_formula_error(formula[:50] + "...", "it is too long.")
    return _split_text(formula)


@lru_cache(256)
def _split_text(formula: str) -> tuple[str | None, str]:
    try:
        tokens = _tokenize(formula)
        symbols = [token for token, _ in tokens]
        outcome, predictors = "", formula
        if "~" in symbols:
            tilde = tokens[token_count := symbols.index("~")][1]
            outcome, predictors = formula[:tilde].strip(), formula[tilde + 1 :]
            if token_count > 1:  # in an outcome, a - b is a difference
                parse_expression(outcome := f"I({outcome})")
            elif outcome.startswith("{"):
                outcome = f"I({outcome[1:-1]})"
    except ExpressionError as error:
        raise _build_formula_error(formula, error) from None
    parse_terms(predictors)
    return outcome or None, predictors
