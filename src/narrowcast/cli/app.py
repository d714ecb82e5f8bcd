"""The program: its commands, and how it ends on bad input."""

from __future__ import annotations

import io
import sys
import warnings
from typing import Annotated

import typer
from typer import Option

from narrowcast.cli.commands.bench import bench
from narrowcast.cli.commands.compare import compare
from narrowcast.cli.commands.compile import compile
from narrowcast.cli.commands.convert import convert
from narrowcast.cli.commands.graph import graph
from narrowcast.cli.commands.inspect import inspect
from narrowcast.cli.commands.optimize import optimize
from narrowcast.cli.commands.run import run
from narrowcast.cli.commands.targets import targets
from narrowcast.cli.commands.verify import verify
from narrowcast.errors import InputError
from narrowcast.version import __version__

app = typer.Typer(
    help="Make a neural network faster by lowering its precision, inside an accuracy budget.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


for _command in (optimize, convert, verify, bench, compare, compile, run, inspect, targets):
    app.command()(_command)
# Its flags apply from left to right, so it reads them itself.
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(graph)


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may hold what the output's encoding cannot
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="narrowcast")
    except (InputError, OSError) as error:
        from narrowcast.report.terminal import printable

        print(f"Error: {printable(error)}", file=sys.stderr)
        sys.exit(2)
