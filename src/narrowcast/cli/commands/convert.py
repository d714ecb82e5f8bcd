from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from narrowcast.cli import arguments
from narrowcast.cli.arguments import KeepF32, Pin
from narrowcast.cli.data_flags import DATA, reads_data
from narrowcast.cli.flags import Json, Many, Model, OpLibraries, Portable, Quiet


@reads_data
def convert(
    model: Model,
    dt: Annotated[list[str], Option("--dt", metavar="SPEC", help="bf16, f16, int8, e5m6..., or NAME:int8+NAME:f32.")],
    output: Annotated[Path, Option("--output", "-o", help="The .onnx file to write.")],
    data: Annotated[str | None, DATA] = None,
    target: Annotated[str | None, Option(help="The runtime that must load it. Default: standard ONNX.")] = None,
    keep_f32: KeepF32 = None,
    pin: Pin = None,
    ops: Annotated[Many, Option(metavar="TYPE,...", help="Convert only these op types.")] = None,
    convert_io: Annotated[bool, Option("--convert-io", help="Make the inputs and outputs f16 or bf16 too.")] = False,
    op_library: OpLibraries = None,
    portable: Portable = False,
    calibration: Annotated[str, Option(help="auto, minmax, percentile, entropy or mse.")] = "auto",
    method: Annotated[Many, Option(metavar="NAME=SETTING", help="Such as smooth=0.7 or gptq=off.")] = None,
    quiet: Quiet = False,
    as_json: Json = False,
    **data_options: Any,
) -> None:
    """Convert a model to the types that you name."""
    from narrowcast.api.convert import convert
    from narrowcast.cli.views import output_console
    from narrowcast.report.conversion import show_conversion

    report = convert(
        model,
        "+".join(dt),
        output,
        data,
        target,
        keep_f32=keep_f32,
        pins=arguments.pins(pin),
        ops=ops,
        convert_io=convert_io,
        op_libraries=op_library or (),
        portable=portable,
        calibration=calibration,
        methods=arguments.pairs("--method", method),
        progress=not (quiet or as_json),
        **data_options,
    )
    if as_json:
        print(json.dumps(report, indent=1))
    elif not quiet:
        show_conversion(output_console(), report)
