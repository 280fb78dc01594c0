"""The keys that every config has, and error messages for those that are invalid."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
)

from jaxsurvey.core.errors import SurveyError, format_suggestion
from jaxsurvey.tables.frames import Table
lazy from jaxsurvey.tables.files import read_for_job


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def _reject_duplicates(names: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(names)) < len(names):
        raise ValueError("it has a duplicate")
    return names


Whole = Annotated[int, BeforeValidator(_reject_boolean)]
Count = Annotated[Whole, Field(ge=1)]
Number = Annotated[float, BeforeValidator(_reject_boolean), Field(allow_inf_nan=False)]
Listed = BeforeValidator(
    lambda value: value if isinstance(value, list | tuple) else [value]
)
Names = Annotated[
    tuple[str, ...],
    Listed,
    Field(min_length=1, max_length=200),
    AfterValidator(_reject_duplicates),
]


class Section(BaseModel):
    """A table of a config, in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class Settings(Section):
    """The top-level keys of every config."""

    study: str
    replicates: Count = 1000
    seed: Annotated[Whole, Field(ge=0)] = 1
    precision: dict[str, Number] | None = None
    store: bool = True
    estimators: dict[str, str] | None = None
    grid: dict[str, Any] | None = None


class FileSettings(Section):
    """A data file, relative to the config, and the options of `jaxsurvey.read`."""

    path: str
    encoding: str | None = None
    decimal: str | None = None
    missing: Names | None = None
    sheet: str | None = None
    member: str | None = None

    def read(
        self, directory: Path, numbers: Sequence[str], labels: Sequence[str] = ()
    ) -> tuple[Table, str]:
        """Return the table, and a hash of the content that ignores the file's name."""
        path, digest = directory / self.path, hashlib.sha256()
        keys = set(FileSettings.model_fields) - {"path"}
        options = self.model_dump(include=keys, exclude_none=True)
        table = read_for_job(path, numbers=numbers, labels=labels, **options)
        # The subdirectories of a Parquet directory hold the values of a column.
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            name = b"" if file == path else bytes(file.relative_to(path))
            digest.update(name + (b"" if file.is_dir() else file.read_bytes()))
        return table, digest.hexdigest()


def validate[Model: Section](
    model: type[Model], values: dict[str, Any], source: object
) -> Model:
    """Validate a config, or raise one SurveyError that names every invalid key."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        messages: dict[str, str] = {}
        for detail in error.errors():
            key, allowed_keys = _locate_key(model, detail["loc"])
            if detail["type"] == "extra_forbidden":
                suggestion = format_suggestion(detail["loc"][-1], allowed_keys)
                message = f"Unknown key {key!r}. {suggestion}"
            elif detail["type"] == "missing":
                message = f"The key {key!r} is missing."
            else:
                reason = detail["msg"].removeprefix("Value error, ")
                reason = reason.replace("Input", "it")
                message = f"{key} = {detail['input']!r} is not valid: {reason}."
            messages.setdefault(key, message)
        raise SurveyError(f"{source}: {' '.join(messages.values())}") from None


def _locate_key(model: type[Section], path: tuple[Any, ...]) -> tuple[str, list[str]]:
    """Return the dotted key of an error, and the keys that its section allows."""
    field = model.model_fields.get(path[0])
    for section in (field.annotation, *get_args(field.annotation)) if field else ():
        if len(path) > 1 and isinstance(section, type) and issubclass(section, Section):
            key, allowed_keys = _locate_key(section, path[1:])
            return f"{path[0]}.{key}", allowed_keys
    return str(path[0]), list(model.model_fields)
