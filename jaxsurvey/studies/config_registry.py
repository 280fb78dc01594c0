"""Locate the built-in configs, without importing JAX."""

from pathlib import Path

from jaxsurvey.core.errors import check_choice


def _get_config_directory() -> Path:
    package = Path(__file__).parents[1]
    in_wheel = package / "configs"
    return in_wheel if in_wheel.is_dir() else package.parent / "configs"


def built_in_names() -> list[str]:
    """List the names of the built-in studies, in alphabetical order.

    Examples
    --------
    >>> "two_phase" in built_in_names()
    True
    """
    return sorted(path.stem for path in _get_config_directory().glob("*.toml"))


def built_in_path(name: str) -> Path:
    """Return the path of a built-in study's config.

    Parameters
    ----------
    name
        One of `built_in_names()`.

    Raises
    ------
    SurveyError
        If there is no built-in study of that name.

    Examples
    --------
    >>> built_in_path("two_phase").name
    'two_phase.toml'
    """
    check_choice("built-in study", name, built_in_names())
    return _get_config_directory() / f"{name}.toml"
