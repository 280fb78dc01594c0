"""The `jaxsurvey` command. Heavy imports wait until a command needs them."""

import sys

import typer

from jaxsurvey.cli import allocate, studies
from jaxsurvey.core.errors import SurveyError

app = typer.Typer(
    description="Survey estimation and fast Monte Carlo studies.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(studies.run)
app.command("list")(studies.list_built_in)
app.command()(studies.init)
app.command()(studies.report)
app.command()(allocate.allocate)


def main(args: list[str] | None = None) -> None:
    try:
        app(args, prog_name="jaxsurvey")
    except (SurveyError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
