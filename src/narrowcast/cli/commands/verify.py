from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from narrowcast.cli import arguments
from narrowcast.cli.data_flags import DATA, reads_data
from narrowcast.cli.flags import Json, Many, OpLibraries, Quiet, Threads
from narrowcast.errors import InputError


@reads_data
def verify(
    model: Annotated[str, Argument(metavar="MODEL", help="The reference: a file, hf://owner/name or a saved result.")],
    other: Annotated[str, Argument(metavar="OTHER", help="The model to check, in any of those forms.")],
    data: Annotated[str | None, DATA] = None,
    target: Annotated[str | None, Option(help="Runs both. Default: the first that can load each.")] = None,
    other_target: Annotated[str | None, Option(help="Runs OTHER instead.")] = None,
    tolerance: Annotated[float | None, Option(help="On the normalized error. Default: by the formats.")] = None,
    atol: Annotated[float | None, Option(help="Absolute tolerance on each value.")] = None,
    rtol: Annotated[float | None, Option(help="Relative tolerance on each value.")] = None,
    seed: Annotated[int, Option(help="For the inputs that are generated without --data.")] = 0,
    fill0: Annotated[Many, Option(metavar="NAME", help="Generate this input as zeros.")] = None,
    fill1: Annotated[Many, Option(metavar="NAME", help="Generate this input as ones.")] = None,
    input_dim: Annotated[Many, Option(metavar="NAME=1x128", help="Generate this input at this shape.")] = None,
    per_op: Annotated[bool, Option("--per-op", help="Show each op's own and accumulated error.")] = False,
    bisect: Annotated[bool, Option("--bisect", help="Find and save the first op where the two part.")] = False,
    output: Annotated[Path | None, Option("--output", "-o", help="Bisect, and save the op in this new folder.")] = None,
    op_library: OpLibraries = None,
    threads: Threads = None,
    quiet: Quiet = False,
    as_json: Json = False,
    **data_options: Any,
) -> None:
    """Check that two models agree, and find where they part."""
    from narrowcast.report.terminal import console
    from narrowcast.tools.verify.job import verify
    from narrowcast.tools.verify.view import show_verification

    if both := set(fill0 or ()) & set(fill1 or ()):
        raise InputError(f"{both.pop()!r} is given to both --fill0 and --fill1. Choose one.")
    result = verify(
        model,
        other,
        data,
        target=target,
        other_target=other_target,
        tolerance=tolerance,
        atol=atol,
        rtol=rtol,
        seed=seed,
        fills=dict.fromkeys(fill0 or (), 0) | dict.fromkeys(fill1 or (), 1),
        input_dims=arguments.parse_input_dims(input_dim),
        per_op=per_op,
        bisect=output or bisect,
        threads=threads,
        op_libraries=op_library or (),
        **data_options,
    )
    if as_json:
        print(json.dumps(result.report, indent=1))
    elif not quiet:
        show_verification(console(), result.report)
    if not result:
        raise Exit(1)
