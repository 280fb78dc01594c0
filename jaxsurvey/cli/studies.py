"""The commands that run studies and show their results."""

import shutil
import sys
import textwrap
from pathlib import Path
from typing import Annotated, Literal

import typer

from jaxsurvey.cli import process
from jaxsurvey.core.errors import SurveyError
from jaxsurvey.studies.config_registry import built_in_names, built_in_path
lazy from jaxsurvey import simulation
lazy from jaxsurvey.cli.program_cache import enable_program_cache
lazy from jaxsurvey.simulation.reporting.report import add_study_sections, write_report
lazy from jaxsurvey.simulation.reporting.text_tables import TextTable
lazy from jaxsurvey.simulation.storage.output_directory import REPORT
lazy from jaxsurvey.studies.loading import load, report_sections

_INTERRUPT_EXIT_CODE = 130


def _declare_option(
    description: str, *names: str, metavar: str | None = None
) -> object:
    return typer.Option(*names, description=description, metavar=metavar)


def run(
    config: Annotated[
        str, typer.Argument(description="A config file, or a built-in name.")
    ],
    out: Annotated[
        Path | None, _declare_option("The output directory.  [default: results/NAME]")
    ] = None,
    replicates: Annotated[
        int | None, _declare_option("Overrides the config's.")
    ] = None,
    seed: Annotated[int | None, _declare_option("Overrides the config's.")] = None,
    precision: Annotated[
        list[str] | None,
        _declare_option("Stop at this Monte Carlo error.", metavar="MEASURE=ERROR"),
    ] = None,
    no_store: Annotated[
        bool, _declare_option("Keep only the summaries.", "--no-store")
    ] = False,
    device: Annotated[
        str | None, _declare_option("cpu, gpu, or a list such as gpu:0,1.")
    ] = None,
    workers: Annotated[
        int | None, _declare_option("Threads.  [default: one a core]")
    ] = None,
    scheduler: Annotated[
        str | None, _declare_option("Run on this Dask cluster.", metavar="ADDRESS")
    ] = None,
    chunk_size: Annotated[
        int | None, _declare_option("Replicates computed at once.")
    ] = None,
    overwrite: Annotated[
        bool, _declare_option("Replace any existing results.", "--overwrite")
    ] = False,
) -> None:
    """Run a Monte Carlo study, or resume one, and write its output directory."""
    process.prepare()
    overrides = {
        "replicates": replicates,
        "seed": seed,
        "precision": dict(p.partition("=")[::2] for p in precision)
        if precision
        else None,
        "store": False if no_store else None,
    }
    try:
        job = load(config, **{k: v for k, v in overrides.items() if v is not None})
        if scheduler is None:
            job = enable_program_cache(job)
        out = out or Path("results", job.name)
        results = job.run(
            out=out,
            device=device,
            workers=workers,
            scheduler=scheduler,
            chunk_size=chunk_size,
            overwrite=overwrite,
        )
    except KeyboardInterrupt:
        command = "The same command" + " without --overwrite" * overwrite
        print(
            f"Stopped. {command} resumes from the finished partitions.", file=sys.stderr
        )
        raise typer.Exit(_INTERRUPT_EXIT_CODE) from None
    _print_results(results, out)


def list_built_in() -> None:
    """List the built-in studies."""
    for name in built_in_names():
        first_line = built_in_path(name).read_text("utf-8").splitlines()[0]
        print(f"{name}: {first_line.removeprefix('# ')}")


def init(name: Annotated[str, typer.Argument(description="A built-in name.")]) -> None:
    """Copy a built-in study's config here, to edit."""
    source = built_in_path(name)
    if Path(source.name).exists():
        raise SurveyError(f"{source.name} exists already.")
    shutil.copyfile(source, source.name)
    print(f"Wrote {source.name}. Run it with: jaxsurvey run {source.name}")


def report(
    directory: Annotated[Path, typer.Argument(description="An output directory.")],
    tables: Annotated[
        Literal["markdown", "latex"] | None,
        _declare_option("Only print the report's tables, in this format."),
    ] = None,
) -> None:
    """Show a finished run's results, and write its report again."""
    results = simulation.load(directory)
    results = add_study_sections(results, report_sections(results.manifest["kind"]))
    if tables is None:
        write_report(results, directory / REPORT)
        _print_results(results, directory)
        return
    blocks = [block for section in results.sections for block in section.blocks]
    for block in (results.table("ranking"), *blocks, results.table("summary")):
        if isinstance(block, TextTable):
            print(getattr(block, tables)(), end="\n\n")


def _print_results(results: simulation.Results, directory: Path) -> None:
    manifest = results.manifest
    blocks = [b for each in results.sections if each.headline for b in each.blocks]
    if manifest["added"] or not any(isinstance(b, TextTable) for b in blocks):
        blocks.insert(0, results.table("ranking"))
    print(f"{manifest['title']}, {manifest['replicates']:,} replicates")
    for block in blocks:
        if isinstance(block, TextTable):
            print(f"\n{block.text()}")
        else:
            print(f"\n{textwrap.fill(str(block), 80, break_on_hyphens=False)}")
    print(f"\nReport: {directory / REPORT}")
