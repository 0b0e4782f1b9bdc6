"""The `mhrl` command. Results go to standard output, and progress and errors to standard error."""

import sys

import typer

from mhrl.cli import reading, running, views
from mhrl.errors import MhrlError

app = typer.Typer(
    help="Train a coding model by RL through several agent harnesses, and measure what carries over.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

app.add_typer(running.app)
app.add_typer(reading.app)


def main() -> None:
    try:
        app(prog_name="mhrl")
    except MhrlError as error:
        views.complain(str(error))
        sys.exit(error.exit_code)
    except OSError as error:  # A full disk or a folder that is not ours needs no traceback.
        views.complain(str(error))
        sys.exit(1)
