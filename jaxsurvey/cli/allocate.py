"""The command that plans a survey from a frame, with a pilot or a prior."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from jaxsurvey.cli import process
from jaxsurvey.core.errors import SurveyError
lazy from jaxsurvey import allocation
lazy from jaxsurvey.allocation.stratification import list_label_columns
lazy from jaxsurvey.tables.files import read_for_job
lazy from jaxsurvey.tables.output import encode_csv, replace_atomically

_PER_STRATUM = "A number, a column of the frame, or STRATUM=NUMBER, repeated."
_PER_TARGET = "A number, or OUTCOME=, DOMAIN= or OUTCOME:DOMAIN=NUMBER, repeated."


def allocate(
    frame: Annotated[Path, typer.Argument(description="Every unit, with its size.")],
    pilot: Annotated[
        Path | None, typer.Argument(description="Pilot units, with size and outcome.")
    ] = None,
    *,
    size: Annotated[str | None, Option(description="The column of sizes.")] = None,
    outcome: Annotated[
        list[str] | None, Option(description="An outcome column; repeatable.")
    ] = None,
    strata: Annotated[
        list[str] | None,
        Option(description="A column or a number of size classes; repeat to cross."),
    ] = None,
    domains: Annotated[
        list[str] | None, Option(description="A column to publish by; repeatable.")
    ] = None,
    cut: Annotated[
        list[float] | None, Option(description="A size to cut at; repeatable.")
    ] = None,
    n: Annotated[
        int | None, Option("--n", description="The total sample size.")
    ] = None,
    budget: Annotated[
        float | None, Option(description="Or the most it may cost.")
    ] = None,
    target_se: Annotated[
        list[str] | None, Option(description=f"Or standard errors. {_PER_TARGET}")
    ] = None,
    target_cv: Annotated[
        list[str] | None, Option(description=f"Or CVs. {_PER_TARGET}")
    ] = None,
    loss_weights: Annotated[list[str] | None, Option(description=_PER_TARGET)] = None,
    prior: Annotated[
        list[str] | None,
        Option(
            description="slope=, correlation= and sample_size=, each a number or "
            "a column "
            "of the frame. Write OUTCOME:slope= for one outcome."
        ),
    ] = None,
    method: Annotated[
        str, Option(description="bayes, neyman, cochran, rule_root and others.")
    ] = "bayes",
    b: Annotated[
        str, Option("--b", description='The variance exponent, or "estimate".')
    ] = "1",
    costs: Annotated[list[str] | None, Option(description=_PER_STRATUM)] = None,
    minimum: Annotated[list[str] | None, Option(description=_PER_STRATUM)] = None,
    maximum: Annotated[list[str] | None, Option(description=_PER_STRATUM)] = None,
    response_rate: Annotated[list[str] | None, Option(description=_PER_STRATUM)] = None,
    take_all: Annotated[
        list[str] | None, Option(description="A stratum to take whole.")
    ] = None,
    take_all_above: Annotated[
        float | None, Option(description="Take all units from this size.")
    ] = None,
    out: Annotated[Path, Option(description="Where to write the allocation.")] = Path(
        "allocation.csv"
    ),
    sample: Annotated[
        Path | None, Option(description="Draw the sample, and write it here.")
    ] = None,
    targets: Annotated[
        Path | None, Option(description="Write the expected precision here.")
    ] = None,
    seed: Annotated[
        int, Option(description="For the sample, and for estimating b.")
    ] = 1,
    encoding: Annotated[str | None, Option(description="Of both files.")] = None,
    decimal: Annotated[
        str | None, Option(description='Their decimal mark, "." or ",".')
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", description="Replace existing files.")
    ] = False,
) -> None:
    """Allocate a stratified sample, and draw it on request."""
    process.prepare()
    files = [path.resolve() for path in (out, sample, targets) if path]
    if len({*files} - {frame.resolve(), pilot and pilot.resolve()}) < len(files):
        raise SurveyError(
            "--out, --sample and --targets must differ from each other and from "
            "the inputs."
        )
    strata_spec = [int(text) if text.isdecimal() else text for text in strata or []]
    outcomes, domains = outcome or [], domains or []
    by_stratum = _parse_options(
        costs=costs, minimum=minimum, maximum=maximum, response_rate=response_rate
    )
    by_target = _parse_options(
        outcomes, target_cv=target_cv, target_se=target_se, loss_weights=loss_weights
    )
    prior_values = _parse_pairs("prior", prior or [])

    def read_table(path: Path, numbers: list[Any], labels: list[str]) -> Any:
        return read_for_job(
            path,
            numbers=[name for name in (size, *numbers) if isinstance(name, str)],
            labels=list(dict.fromkeys([*list_label_columns(strata_spec), *labels])),
            encoding=encoding,
            decimal=decimal,
        )

    pilot_table = read_table(pilot, outcomes, []) if pilot else None
    if (
        pilot
        and pilot_table
        and (shared := [n for n in domains if n in pilot_table.columns])
    ):
        pilot_table = read_table(pilot, outcomes, shared)  # so that they stay text
    plan = allocation.allocate(
        read_table(frame, [*by_stratum.values(), *prior_values.values()], domains),
        pilot_table,
        size=size,
        outcome=outcomes[0] if len(outcomes) == 1 else outcome,
        strata=strata_spec,
        domains=domains,
        cuts=cut or None,
        n=n,
        budget=budget,
        prior=_nest_by_outcome(prior_values) or None,
        method=method,
        b=_parse_number(b),
        take_all=take_all or (),
        take_all_above=take_all_above,
        seed=seed,
        **by_stratum,
        **by_target,
    )
    contents = {out: encode_csv(plan.to_frame().rename_axis("stratum").reset_index())}
    if sample:
        contents[sample] = encode_csv(plan.draw(seed))
    if targets:
        if plan.targets is None:
            raise SurveyError("--targets needs a pilot with --outcome, or --prior.")
        contents[targets] = encode_csv(plan.targets.reset_index())
    _write_files(contents, overwrite=overwrite)
    print(plan)
    if plan.targets is not None and len(plan.targets) > 1:
        print(plan.targets.to_string(max_rows=60, float_format="{:.4g}".format))
    print(*(f"Wrote {path}" for path in contents), sep="\n")


def _parse_number(text: str) -> float | str:
    """A number if `text` is one, and otherwise the text."""
    try:
        return float(text)
    except ValueError:
        return text


def _parse_pairs(option: str, values: list[str]) -> dict[str, Any]:
    if not all("=" in value for value in values):
        flag = option.replace("_", "-")
        raise SurveyError(f"Write each --{flag} as NAME=VALUE, not {values!r}.")
    pairs = (value.rpartition("=") for value in values)
    return {name.strip(): _parse_number(text) for name, _, text in pairs}


def _parse_options(
    default_keys: Sequence[str] = (), **options: list[str] | None
) -> dict[str, Any]:
    """Read each option as one value or as pairs.

    A single value among pairs applies to those of `default_keys` that no pair names.
    """
    parsed: dict[str, Any] = {}
    for option, values in options.items():
        defaults = [_parse_number(text) for text in values or [] if "=" not in text]
        pairs = [text for text in values or [] if "=" in text]
        if len(defaults) == 1 and not pairs:
            parsed[option] = defaults[0]
        elif len(defaults) == 1 and default_keys:
            parsed[option] = dict.fromkeys(default_keys, defaults[0]) | _parse_pairs(
                option, pairs
            )
        elif values:
            parsed[option] = _parse_pairs(option, values)
    return parsed


def _nest_by_outcome(prior: dict[str, Any]) -> dict[str, Any]:
    """Turn keys such as "sales:slope" into a prior for each outcome.

    A key without an outcome then applies to all of those.
    """
    common = {key: value for key, value in prior.items() if ":" not in key}
    by_outcome: dict[str, Any] = {}
    for key, value in prior.items():
        outcome, separator, name = key.rpartition(":")
        if separator:
            by_outcome.setdefault(outcome, dict(common))[name] = value
    return by_outcome or common


def _write_files(contents: dict[Path, bytes], *, overwrite: bool) -> None:
    for path, content in contents.items():
        if not overwrite and path.exists() and path.read_bytes() != content:
            raise SurveyError(
                f"{path} holds something else. Choose another name, or --overwrite."
            )
    for path, content in contents.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
