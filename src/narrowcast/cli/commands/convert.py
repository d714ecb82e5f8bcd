from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from narrowcast.cli import arguments, flags
from narrowcast.cli.data_flags import DATA, reads_data
from narrowcast.cli.flags import Many


@reads_data
def convert(
    model: flags.Model,
    dt: Annotated[list[str], Option("--dt", metavar="SPEC", help="bf16, f16, int8, e5m6..., or NAME:int8+NAME:f32.")],
    output: Annotated[Path, Option("--output", "-o", help="The .onnx file to write.")],
    data: Annotated[str | None, DATA] = None,
    target: Annotated[str | None, Option(help="The runtime that must load it. Default: standard ONNX.")] = None,
    keep_f32: flags.KeepF32 = None,
    pin: flags.Pin = None,
    ops: Annotated[Many, Option(metavar="TYPE,...", help="Convert only these op types.")] = None,
    convert_io: Annotated[bool, Option("--convert-io", help="Make the inputs and outputs f16 or bf16 too.")] = False,
    op_library: flags.OpLibraries = None,
    portable: flags.AlwaysPortable = False,
    calibration: flags.CalibrationMethod = "auto",
    method: flags.Methods = None,
    quiet: flags.Quiet = False,
    as_json: flags.Json = False,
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
        pins=arguments.parse_pins(pin),
        ops=ops,
        convert_io=convert_io,
        op_libraries=op_library or (),
        portable=portable,
        calibration=calibration,
        methods=arguments.parse_keywords("--method", method),
        progress=not (quiet or as_json),
        **data_options,
    )
    if as_json:
        print(json.dumps(report, indent=1))
    elif not quiet:
        show_conversion(output_console(), report)
