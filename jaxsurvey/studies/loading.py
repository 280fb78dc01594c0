"""From a config file, or a built-in name, to a study that is ready to run."""

import sys
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import jax

from jaxsurvey import simulation
from jaxsurvey.core.errors import SurveyError, format_suggestion
from jaxsurvey.core.precision import float64
from jaxsurvey.simulation import BatchedStudy, Replicate, Results, Study
from jaxsurvey.simulation.execution import devices
from jaxsurvey.simulation.reporting.report import Sections
from jaxsurvey.simulation.study import check_study
from jaxsurvey.studies import grids
from jaxsurvey.studies.config_registry import built_in_names, built_in_path
from jaxsurvey.studies.settings import Settings, validate
from jaxsurvey.tables.text import decode_text

# Each is a package here, with `Config`, `build(config, directory)` and `sections`.
KINDS = (
    "allocation",
    "calibration",
    "informative_clusters",
    "nonprobability",
    "pps_clusters",
    "small_areas",
    "two_phase",
)


@dataclass(frozen=True)
class Job:
    """A study with the settings of its config, as `load` returns it.

    Attributes
    ----------
    name
        The config's file name, without its suffix.
    study
        The study to run.
    config
        The validated keys, with their defaults.
    """

    name: str
    study: Study | BatchedStudy
    config: dict[str, Any]

    def with_estimators(self, **estimators: Callable[[Any], Any]) -> Job:
        """Return the same job with more estimators, which see the same draws."""
        return replace(self, study=self.study.with_estimators(**estimators))

    def run(self, **options: Any) -> Results:
        """Run the study with `simulation.run`, whose `options` override the config."""
        keys = ("replicates", "seed", "precision", "store")
        if options.get("seed", self.config["seed"]) != self.config["seed"]:
            raise SurveyError("Give the seed to `load`: populations can depend on it.")
        config = self.config | {key: options.pop(key) for key in keys if key in options}
        settings = {key: config[key] for key in keys if key in config}
        return simulation.run(self.study, config=config, **settings, **options)

    def replay(self, replicate: int, *, scenario: Any = 0) -> Replicate:
        """Recompute one replicate, with its data, as `simulation.replay` does."""
        seed = self.config["seed"]
        return simulation.replay(self.study, replicate, scenario=scenario, seed=seed)


def _import_study_package(kind: str) -> ModuleType:
    return import_module(f"jaxsurvey.studies.{kind}")


def report_sections(kind: str) -> Sections | None:
    return _import_study_package(kind).sections if kind in KINDS else None


@float64
def load(source: str | Path, **overrides: Any) -> Job:
    """Build a study from a config.

    Parameters
    ----------
    source
        The path of a TOML file, or the name of a built-in config.
    **overrides
        Values that replace the config's top-level keys.

    Returns
    -------
    Job
        The study and its settings, ready to run.

    Raises
    ------
    SurveyError
        If the config, or a file or module that it names, is missing or invalid.
    """
    path = _find_config(source)
    try:
        values = tomllib.loads(decode_text(path.read_bytes(), path)) | overrides
    except OSError as error:
        raise SurveyError(f"{path} cannot be read: {error.strerror}.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise SurveyError(f"{path} is not valid TOML: {error}.") from None
    kind = values.get("study")
    with jax.default_device(
        devices.get_host_device()
    ):  # the same inputs on every device
        if kind in KINDS:
            config, study = _build_built_in_study(
                _import_study_package(kind), values, path
            )
        elif isinstance(kind, str) and ":" in kind:
            config = validate(Settings, values, path)
            study = _import_object("study", kind, path.parent, call=True)
            check_study(study, f"study = {kind!r}")
            if config.grid:
                study = grids.apply_grid(study, config.grid)
        else:
            problem = (
                f"Unknown study {kind!r}" if kind else "The key 'study' is missing"
            )
            raise SurveyError(
                f"{path}: {problem}. {format_suggestion(kind, KINDS)} "
                'Name your own study as "module:name".'
            )
        estimators = {
            name: _import_object(f"estimators.{name}", reference, path.parent)
            for name, reference in (config.estimators or {}).items()
        }
    settings = config.model_dump(mode="json", exclude_none=True)
    return Job(path.stem, study.with_estimators(**estimators), settings)


def _build_built_in_study(
    package: ModuleType, values: dict[str, Any], path: Path
) -> tuple[Settings, BatchedStudy]:
    config = validate(package.Config, values, path)
    if not config.grid:
        return config, package.build(config, path.parent)
    cell_configs = [
        (labels, validate(package.Config, cell_values, path))
        for labels, cell_values in grids.iterate_configs(values, config.grid)
    ]
    studies = [
        (labels, package.build(each, path.parent)) for labels, each in cell_configs
    ]
    return config, grids.join_studies(studies)


def _find_config(source: str | Path) -> Path:
    if Path(source).is_file():
        return Path(source)
    if str(source) not in built_in_names():
        raise SurveyError(
            f"{source} is neither a config file nor a built-in study. "
            + format_suggestion(source, built_in_names())
        )
    return built_in_path(str(source))


def _import_object(
    key: str, reference: str, directory: Path, *, call: bool = False
) -> Any:
    """Import `module:name` from `directory`, the working directory or sys.path."""
    module, _, name = reference.partition(":")
    if not name:
        raise SurveyError(f'{key} = {reference!r} must have the form "module:name".')
    sys.path[:0] = [
        p for p in (str(directory.resolve()), str(Path.cwd())) if p not in sys.path
    ]
    try:
        imported = getattr(import_module(module), name)
        return imported() if call and callable(imported) else imported
    except Exception as error:
        raise SurveyError(
            f"{key} = {reference!r} cannot be loaded. {type(error).__name__}: {error}"
        ) from error
