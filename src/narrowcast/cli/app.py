"""The commands. Each imports its job only when it runs, so that `--help` answers at once."""

from __future__ import annotations

import json
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from narrowcast.cli import arguments
from narrowcast.errors import InputError
from narrowcast.version import __version__

app = typer.Typer(
    help="Make a neural network faster by lowering its precision, inside an accuracy budget.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

Model = Annotated[str, Argument(metavar="MODEL", help="An .onnx file, or hf://owner/name[/file].")]
DataFile = Annotated[Path, Option("--data", help="Samples: an .npz file, or a .txt file with one on each line.")]
Tokenizer = Annotated[str | None, Option(help="For text: a tokenizer.json or hf://owner/name. Default: the model's.")]
Threads = Annotated[int | None, Option(min=1, help="Threads for the runtime.")]
Json = Annotated[bool, Option("--json", help="Print JSON and nothing else.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Print nothing but errors.")]
Many = list[str] | None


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


@app.command()
def optimize(
    model: Model,
    data: DataFile,
    output: Annotated[Path, Option("--output", "-o", help="The folder for the result.")],
    budget: Annotated[str, Option(help="The loss allowed: relative (1%) or absolute (0.005).")] = "1%",
    target: Annotated[Many, Option(help="A target to consider; repeatable. Default: all that run here.")] = None,
    objective: Annotated[str, Option(help="latency, throughput or size.")] = "latency",
    metric: Annotated[str | None, Option(help="Score on labels: accuracy, top5, f1, mae, mse or rmse.")] = None,
    labels: Annotated[str | None, Option(help="The labels' array in the data. Default: label or labels.")] = None,
    output_kind: Annotated[Many, Option(metavar="NAME=KIND", help="classes, tokens, values or exact.")] = None,
    tokenizer: Tokenizer = None,
    threads: Threads = None,
    batch: Annotated[int | None, Option(help="Time at this batch size.")] = None,
    input_dim: Annotated[Many, Option(metavar="NAME=1x128", help="Time with an input at this shape.")] = None,
    time_limit: Annotated[float | None, Option(metavar="SECONDS", help="Stop by then, with the best so far.")] = None,
    portable: Annotated[bool, Option("--portable", help="Rely on no CPU feature.")] = False,
    recipe: Annotated[Many, Option(help="Try only these: qdq, qoperator, dynamic, bf16 or f32.")] = None,
    calibration: Annotated[str, Option(help="auto, minmax, percentile, entropy or mse.")] = "auto",
    method: Annotated[Many, Option(metavar="NAME=SETTING", help="Such as smooth=0.7 or gptq=off.")] = None,
    trace: Annotated[bool, Option("--trace", help="Show each pass, its time and what it changed.")] = False,
    trace_dir: Annotated[Path | None, Option(help="Trace, and save the graph there after each pass.")] = None,
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """Find the fastest version of a model that stays inside the budget."""
    from narrowcast.cli.views import show_result
    from narrowcast.jobs.optimize import optimize
    from narrowcast.store.folder import check_destination

    check_destination(output, [Path(model)])
    result = optimize(
        model,
        data,
        budget=budget,
        objective=objective,
        targets=target,
        threads=threads,
        time_limit=time_limit,
        metric=metric,
        labels=labels,
        output_kinds=arguments.pairs("--output-kind", output_kind),
        tokenizer=tokenizer,
        batch=batch,
        input_dims=arguments.shapes("--input-dim", input_dim),
        portable=portable,
        recipes=recipe,
        calibration=calibration,
        methods=arguments.pairs("--method", method),
        trace=trace_dir or trace,
        progress=not (quiet or as_json),
    )
    result.save(output)
    if as_json:
        print(json.dumps(result.report, indent=1))
    elif not quiet:
        show_result(result.report, output)


@app.command()
def run(
    folder: Annotated[Path, Argument(metavar="FOLDER", help="A folder that optimize wrote.")],
    data: DataFile,
    output: Annotated[Path, Option("--output", "-o", help="The .npz file for the model's outputs.")],
    tokenizer: Tokenizer = None,
    threads: Threads = None,
    quiet: Quiet = False,
) -> None:
    """Run a saved result on samples."""
    from narrowcast.jobs.run import run
    from narrowcast.report.terminal import printable

    count = run(folder, data, output, tokenizer, threads)
    if not quiet:
        print(f"Ran {count} feeds and wrote the outputs to {printable(output)}.")


@app.command()
def inspect(model: Model, as_json: Json = False) -> None:
    """Show a model's inputs, outputs, ops and the layers that can be lowered."""
    from narrowcast.cli.views import show_model
    from narrowcast.jobs.inspect import inspect

    contents = inspect(model)
    if as_json:
        print(json.dumps(contents, indent=1))
    else:
        show_model(contents)


@app.command()
def targets(as_json: Json = False) -> None:
    """Show which runtimes can run here, and what they can do on this CPU."""
    from narrowcast.cli.views import show_host
    from narrowcast.jobs.inspect import targets

    host = targets()
    if as_json:
        print(json.dumps(host, indent=1))
    else:
        show_host(host)


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        app(prog_name="narrowcast")
    except (InputError, OSError) as error:
        from narrowcast.report.terminal import printable

        print(f"Error: {printable(error)}", file=sys.stderr)
        sys.exit(2)
