"""Parse an expression, in Python's or R's spelling, to a syntax tree.

The tree is interpreted by `jaxsurvey.tables.expressions`, and is never compiled.
"""

import ast
import keyword
import re
from collections.abc import Iterator
from functools import lru_cache

from jaxsurvey.core.errors import SurveyError

MAX_EXPRESSION_LENGTH = 10_000
_MAX_DEPTH = 200
_TOKEN = re.compile(
    r"""(?P<text>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')
    | `(?P<quoted>[^`]*)`
    | (?P<number>(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)
    | (?P<name>[^\W\d]\w*(?:\.\w+)*)(?P<call>\s*\()?
    | &&? | \|\|? | !(?!=) | \^ | %in% | %% | %/% | \n | \#""",
    re.VERBOSE,
)
# As in R and `DataFrame.query`, & and | bind less tightly than comparisons.
_OPERATORS = {
    "&": " and ",
    "&&": " and ",
    "|": " or ",
    "||": " or ",
    "!": " not ",
    "^": "**",
    "%in%": " in ",
    "%%": "%",
    "%/%": "//",
    "\n": " ",
    "#": "?",  # a syntax error, where Python would ignore the remainder
}
_KEYWORDS = {"and", "or", "not", "in", "if", "else", "True", "False", "None"}
_CASTS: dict[object, str] = {
    "int": "trunc",
    "float": "number",
    "str": "C",
    "category": "C",
}
_MODULE_PREFIX = re.compile(r"(np|numpy|math|pd)\.")
_DOTTED_FUNCTION = re.compile(r"(is|as|contr)\.\w+")


class ExpressionError(SurveyError):
    """An expression is malformed, or uses an operation that is not supported."""


def _translate_token(token: re.Match[str]) -> str:
    if token["quoted"] is not None:
        return f" Q({token['quoted']!r}) "
    if token["text"]:
        return repr(token[0][1:-1].replace("\\" + token[0][0], token[0][0]))
    if not (name := token["name"]) or name in _KEYWORDS:
        return _OPERATORS.get(token[0], token[0])
    if not token["call"]:
        return _quote_name(name)
    if prefix := _MODULE_PREFIX.match(name):
        return f"{name[prefix.end() :].replace('.', '_')}("
    if _DOTTED_FUNCTION.fullmatch(name):
        return f"{name.replace('.', '_')}("
    receiver, _, method = name.rpartition(".")
    return f"{_quote_name(receiver)}.{method}(" if receiver else token[0]


def _quote_name(name: str) -> str:
    """Quote a name that Python would reject, split at a dot or normalise."""
    is_plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return name if is_plain else f"Q({name!r})"


class _Normaliser(ast.NodeTransformer):
    """Rewrite Q("a b") as a name, x.f(y) as f(x, y), and c(1, 2) as a list."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Name("Q"), [ast.Constant(str(name))], []):
                return ast.Name(name)
            case ast.Call(ast.Name("c"), elements, []):
                return ast.List(elements)
            case ast.Call(
                ast.Attribute(receiver, "astype"), [ast.Name(name) | ast.Constant(name)]
            ) if name in _CASTS:
                return ast.Call(ast.Name(_CASTS[name]), [receiver], [])
            case ast.Call(ast.Attribute(receiver, "where"), [condition, *others], []):
                others = others or [ast.Constant(None)]
                return ast.Call(ast.Name("where"), [condition, receiver, *others], [])
            case ast.Call(ast.Attribute(receiver, method), arguments, keywords):
                # The method of pandas divides by n - 1, and NumPy's function by n.
                method = "sd" if method == "std" else method
                return ast.Call(ast.Name(method), [receiver, *arguments], keywords)
        return node


def _measure_depth(node: ast.AST) -> int:
    return 1 + max(map(_measure_depth, ast.iter_child_nodes(node)), default=0)


@lru_cache(512)
def parse_expression(text: str) -> ast.expr:
    """Parse `text`, or raise ExpressionError. The tree must not be modified."""
    if len(text) > MAX_EXPRESSION_LENGTH:
        raise ExpressionError(f"it exceeds {MAX_EXPRESSION_LENGTH:,} characters.")
    try:
        source = _TOKEN.sub(_translate_token, text).strip()
        tree = _Normaliser().visit(ast.parse(source, mode="eval").body)
        if _measure_depth(tree) > _MAX_DEPTH:
            raise RecursionError
    except RecursionError, MemoryError:
        raise ExpressionError("it is nested too deeply.") from None
    except SyntaxError, ValueError:
        raise ExpressionError(
            "its syntax is invalid. Compare with ==, quote text, and put backticks "
            "around a column name that holds spaces or symbols."
        ) from None
    return tree


def iterate_names(node: ast.AST) -> Iterator[str]:
    """Yield the names in `node` that are not the name of a called function."""
    if isinstance(node, ast.Name):
        yield node.id
    for child in ast.iter_child_nodes(node):
        if not (isinstance(node, ast.Call) and child is node.func):
            yield from iterate_names(child)
