"""A config's `[grid]`: values of scenario columns, or of a built-in study's keys."""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

from jaxsurvey.core.errors import SurveyError, check_choice
from jaxsurvey.simulation import BatchedStudy, Study, grid
from jaxsurvey.simulation.storage.manifest import flatten_config
from jaxsurvey.simulation.study import compute_scenario_key
from jaxsurvey.studies.settings import Settings

MAX_CONFIGS = 200


def _list_combinations(values: Mapping[str, Any]) -> list[dict[str, Any]]:
    columns = flatten_config(values)
    for key, values in columns.items():
        if not isinstance(values, list | tuple) or not values:
            raise SurveyError(f"grid.{key} must be a list of values, not {values!r}.")
    return grid(**columns)


def apply_grid(study: Study | BatchedStudy, values: Mapping[str, Any]) -> Study:
    """Return the study with `values` in their columns, and its own in the others."""
    if not isinstance(study, Study):
        raise SurveyError("A grid needs a Study: a BatchedStudy fixes its scenarios.")
    combinations = _list_combinations(values)
    for column in combinations[0] if study.scenarios[0] else ():
        check_choice("scenario column in the grid", column, study.scenarios[0])
    others = {
        compute_scenario_key(each, list(combinations[0])): each
        for each in study.scenarios
    }
    pairs = grid(own=others.values(), cell=combinations)
    return replace(study, scenarios=[{**each["own"], **each["cell"]} for each in pairs])


def iterate_configs(
    config: Mapping[str, Any], values: Mapping[str, Any]
) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Yield each combination of the grid's values, and the config that has them."""
    combinations = _list_combinations(values)
    if len(combinations) > MAX_CONFIGS:
        raise SurveyError(
            f"A built-in study's grid has at most {MAX_CONFIGS} combinations, "
            f"not {len(combinations):,}."
        )
    for combination in combinations:
        changed = deepcopy(dict(config))
        for key, value in combination.items():
            *sections, last = key.split(".")
            if key in Settings.model_fields:
                raise SurveyError(f"The key {key!r} is the run's, and cannot vary.")
            section = changed
            for name in sections:
                if not isinstance(section := section.get(name), dict):
                    raise SurveyError(
                        f"grid.{key}: the config has no section {name!r}."
                    )
            section[last] = value
        yield combination, changed


def join_studies(
    studies: Sequence[tuple[Mapping[str, Any], BatchedStudy]],
) -> BatchedStudy:
    """Return one study, whose scenarios lead with the grid's columns."""
    columns, first = studies[0]
    for labels, study in studies:
        if study.names != first.names:
            raise SurveyError(
                f"The grid must not change the estimators, as {labels} does."
            )
    hashes = dict.fromkeys(study.facts.get("input_hash") for _, study in studies)
    return replace(
        first,
        groups=[
            group._replace(scenarios=[{**labels, **each} for each in group.scenarios])
            for labels, study in studies
            for group in study.groups
        ],
        title=f"The {first.kind.replace('_', ' ')} study, by {', '.join(columns)}",
        kind="grid",
        facts={"input_hash": " ".join(filter(None, hashes)) or None},
        sections=None,
    )
