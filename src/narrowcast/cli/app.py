"""The program: its commands, and how it ends on bad input."""

from __future__ import annotations

import signal
import sys
import warnings
from typing import Annotated

import typer
from typer import Option

from narrowcast.cli.commands.bench import bench
from narrowcast.cli.commands.check import check
from narrowcast.cli.commands.compare import compare
from narrowcast.cli.commands.compile import compile
from narrowcast.cli.commands.convert import convert
from narrowcast.cli.commands.generate import generate
from narrowcast.cli.commands.graph import graph
from narrowcast.cli.commands.inspect import inspect
from narrowcast.cli.commands.optimize import optimize
from narrowcast.cli.commands.run import run
from narrowcast.cli.commands.targets import targets
from narrowcast.cli.commands.verify import verify
from narrowcast.cli.streams import guard_streams
from narrowcast.errors import InputError
from narrowcast.store.shortage import explain_shortage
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


for _command in (optimize, generate, check, convert, verify, bench, compare, compile, run, inspect, targets):
    app.command()(_command)
# Its flags apply from left to right, so it reads them itself.
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(graph)


def _interrupt(*_: object) -> None:
    # `timeout` signals the process and then its group, and the second must not stop the saving.
    signal.signal(signal.SIGTERM, lambda *_: None)
    raise KeyboardInterrupt


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    before = signal.signal(signal.SIGTERM, _interrupt)
    try:
        with guard_streams():
            app(prog_name="narrowcast")
    except Exception as error:
        shortage = explain_shortage(error)
        if not shortage and not isinstance(error, InputError | OSError):
            raise
        from narrowcast.report.terminal import printable

        with guard_streams():
            print(f"Error: {printable(shortage or error)}", file=sys.stderr)
        sys.exit(2)
    finally:
        signal.signal(signal.SIGTERM, before)
