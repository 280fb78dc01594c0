"""Pickle a study for workers that have none of the user's files."""

import dataclasses
import io
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import cloudpickle
import equinox as eqx
from jax import tree_util

from jaxsurvey.core.errors import SurveyError
from jaxsurvey.simulation.execution.fingerprint import is_user_module


def serialize_study(value: Any) -> bytes:
    """Pickle `value`, with the code of the user's own modules inside it."""
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [
        module
        for name, module in list(sys.modules.items())
        if is_user_module(module) and module.__name__ == name and name not in registered
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        _PytreePickler(file := io.BytesIO()).dump(value)
        return file.getvalue()
    except Exception as error:
        raise SurveyError(f"The study cannot be sent to workers: {error}.") from error
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


class _PytreePickler(cloudpickle.Pickler):
    """A class pickled by value is a new class, which JAX must register again."""

    def reducer_override(self, obj: Any) -> Any:
        reduced = cast(Any, super().reducer_override(obj))
        is_class_by_value = (
            isinstance(obj, type)
            and reduced is not NotImplemented
            and len(reduced) == 6
        )
        if not is_class_by_value or not _is_registered(obj):
            return reduced
        create_class, arguments, state, _, _, set_state = reduced
        if issubclass(
            obj, eqx.Module
        ):  # its metaclass registers the fields at creation
            create_class = partial(
                _create_module_class, create_class, _describe_fields(obj)
            )
        else:
            set_state = partial(_restore_class, set_state, _get_registration(obj))
        return create_class, arguments, state, None, None, set_state


def _is_registered(cls: type) -> bool:
    """A named tuple is a pytree without registration."""
    return not issubclass(cls, tuple) and tree_util.is_tree_node(cls)


def _describe_fields(cls: Any) -> dict[str, dict[str, Any]]:
    return {each.name: dict(each.metadata) for each in dataclasses.fields(cls)}


def _create_module_class(
    create_class: Callable[..., type],
    fields: dict[str, dict[str, Any]],
    metaclass: type,
    name: str,
    bases: tuple[type, ...],
    namespace: dict[str, Any],
    *arguments: Any,
) -> type:
    namespace = namespace | {
        field_name: dataclasses.field(metadata=metadata, kw_only=True)
        for field_name, metadata in fields.items()
    }
    namespace["__annotations__"] = dict.fromkeys(fields, Any)
    return create_class(metaclass, name, bases, namespace, *arguments)


def _get_registration(cls: Any) -> Callable[[Any], Any]:
    """Infer how a class was registered, which JAX does not expose."""
    if hasattr(cls, "tree_flatten"):
        return tree_util.register_pytree_node_class
    if hasattr(cls, "tree_flatten_with_keys"):
        return tree_util.register_pytree_with_keys_class
    if dataclasses.is_dataclass(cls):
        markers = {each.name: object() for each in dataclasses.fields(cls) if each.init}
        instance = object.__new__(cls)
        for name, marker in markers.items():
            object.__setattr__(instance, name, marker)
        children = list(tree_util.flatten_one_level(instance)[0])
        names = {id(marker): name for name, marker in markers.items()}
        if all(id(child) in names for child in children):
            data_fields = [names[id(child)] for child in children]
            return partial(
                tree_util.register_dataclass,
                data_fields=data_fields,
                meta_fields=[name for name in markers if name not in data_fields],
            )
    raise TypeError(
        f"the pytree class {cls.__qualname__} was registered with separate functions. "
        "Use register_dataclass or register_pytree_node_class, or install its module "
        "on the workers"
    )


def _restore_class(
    set_state: Callable[[type, Any], Any],
    register: Callable[[type], Any],
    cls: type,
    state: Any,
) -> None:
    set_state(cls, state)
    if not tree_util.is_tree_node(cls):
        register(cls)
