from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Option

from narrowcast.cli import arguments
from narrowcast.cli.data_flags import DATA, reads_data
from narrowcast.cli.flags import AlwaysPortable, Json, Many, OpLibraries, Quiet, Trace
from narrowcast.errors import InputError


@reads_data
def compile(
    model: Annotated[
        str, Argument(metavar="MODEL", help="An .onnx file, hf://owner/name[/file], or a folder that optimize wrote.")
    ],
    strategy: Annotated[Path, Option(metavar="FILE", help="A TOML strategy, or Paddle Inference's IPU config.")],
    output: Annotated[Path | None, Option("--output", "-o", help="The folder to write.")] = None,
    target: Annotated[str | None, Option(help="The runtime. Default: a saved result's own, or ort-cpu.")] = None,
    data: Annotated[str | None, DATA] = None,
    input_dim: Annotated[Many, Option(metavar="NAME=1x128", help="Measure with an input at this shape.")] = None,
    op_library: OpLibraries = None,
    portable: AlwaysPortable = False,
    explain: Annotated[bool, Option("--explain", help="Show each stage, and predict rates. -o is optional.")] = False,
    trace: Trace = False,
    quiet: Quiet = False,
    as_json: Json = False,
    **data_options: Any,
) -> None:
    """Shard, pipeline and replicate a model by a strategy."""
    if output is None and not explain:
        raise InputError("Give a folder with -o, or ask only for a prediction with --explain.")
    from narrowcast.cli.views import output_console
    from narrowcast.data.options import DataOptions
    from narrowcast.report.terminal import Bars, say, show_passes
    from narrowcast.tools.deploy.job import compile
    from narrowcast.tools.deploy.view import show_deployment

    report = compile(
        model,
        strategy,
        output,
        target=target,
        data=data,
        input_dims=arguments.parse_input_dims(input_dim),
        op_libraries=op_library or (),
        explain=explain,
        shown=None if quiet or as_json else Bars(),
        data_options=cast(DataOptions, data_options),
    )
    if as_json:
        print(json.dumps(report, indent=1))
    elif not quiet:
        out = output_console()
        if trace:
            show_passes(out, report["trace"])
        show_deployment(out, report, explain)
        if output:
            libraries = f", op_libraries={report['op_libraries']!r}" if report["op_libraries"] else ""
            say(out, f"Saved in {output}. To run it: narrowcast.load({str(output)!r}{libraries})(feeds)")
