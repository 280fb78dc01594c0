"""Hashes that suggest whether a user's Python code and objects have changed."""

import ast
import hashlib
import inspect
import pickle
import sys
import sysconfig
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

_HAS_DOCSTRING = getattr(inspect, "CO_HAS_DOCSTRING", 0)


def is_user_module(module: ModuleType | None) -> bool:
    """Whether a module is neither jaxsurvey's nor that of an installed package."""
    if not isinstance(module, ModuleType):
        return False
    name, file = (vars(module).get(key) for key in ("__name__", "__file__"))
    if str(name).partition(".")[0] == "jaxsurvey":
        return False
    if not isinstance(file, str):
        return name == "__main__"
    path = Path(file)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return not (is_installed or path.is_relative_to(sysconfig.get_path("stdlib")))


def list_user_files() -> list[str]:
    """List the files of the user's imported modules.

    The main script is left out, since it also holds the options of the run.
    """
    main = sys.modules.get("__main__")
    modules = [m for m in list(sys.modules.values()) if m is not main]
    return [
        str(vars(m)["__file__"])
        for m in modules
        if is_user_module(m) and "__file__" in vars(m)
    ]


class _DocstringRemover(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


def hash_source(file: str) -> str | None:
    """Hash a file, without Python's comments and docstrings. None if it is absent."""
    try:
        content = Path(file).read_bytes()
    except OSError:
        return None
    with suppress(SyntaxError, ValueError):  # an extension module is hashed as it is
        content = ast.dump(_DocstringRemover().visit(ast.parse(content))).encode()
    return hashlib.sha256(content).hexdigest()


def hash_state(value: Any) -> str:
    """Hash an object as pickle sees it, with the user's functions and classes by value.

    An equal hash is no proof of equal behaviour, and a different one is no proof of a
    change. It only decides how many stored replicates a resumed run recomputes.
    """
    digest = hashlib.sha256()
    file: Any = SimpleNamespace(write=digest.update)
    try:
        _StatePickler(file, 4).dump(value)
    except Exception:
        return uuid.uuid4().hex
    return digest.hexdigest()


class _StatePickler(pickle.Pickler):
    """Writes pickles that are only hashed, and are never loaded."""

    def persistent_id(self, obj: Any) -> Any:
        # Neither the order of a set nor the identity of equal strings is reproducible.
        if isinstance(obj, set | frozenset):
            return repr(sorted(map(repr, obj))).encode()
        return obj.encode(errors="replace") if type(obj) is str else None

    def reducer_override(self, obj: Any) -> Any:
        if obj is dict:
            return NotImplemented
        if (state := _get_definition(obj)) is None:
            try:
                if not isinstance(reduced := obj.__reduce_ex__(4), str):
                    return reduced
                state = [reduced]
            except Exception:  # a lock, an open file or a descriptor
                state = [
                    type(obj),
                    *(getattr(obj, n, None) for n in ("__wrapped__", "fget")),
                ]
        return dict, (), state


def _get_definition(value: Any) -> list[Any] | None:
    """List what defines a function, class or module. None for other objects."""
    if isinstance(value, CodeType):
        has_docstring = bool(value.co_flags & _HAS_DOCSTRING)
        return [value.co_code, value.co_consts[has_docstring:], value.co_names]
    if isinstance(value, ModuleType):
        return [value.__name__, *_list_attributes(value) * is_user_module(value)]
    if not isinstance(value, FunctionType | type):
        return None
    is_user_code = is_user_module(sys.modules.get(value.__module__))
    if isinstance(value, type):
        members = [value.__bases__, *_list_attributes(value)] if is_user_code else []
        return [value.__qualname__, *members]
    state = [value.__qualname__, getattr(value, "__wrapped__", None)]
    if is_user_code:
        names = dict.fromkeys(_iterate_names(value.__code__))
        state += [value.__code__, value.__defaults__, value.__kwdefaults__, vars(value)]
        state += [value.__globals__[n] for n in names if n in value.__globals__]
    if is_user_code or "<locals>" in value.__qualname__:
        state += [cell.cell_contents for cell in value.__closure__ or ()]
    return state


def _list_attributes(namespace: Any) -> list[Any]:
    return [
        (name, value)
        for name, value in vars(namespace).items()
        if not name.startswith("__") or isinstance(value, FunctionType)
    ]


def _iterate_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)
