from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from narrowcast.cli.data_flags import DATA, reads_data
from narrowcast.cli.flags import Json, OpLibraries, Quiet, Threads


@reads_data
def check(
    folder: Annotated[Path, Argument(metavar="FOLDER", help="A folder that optimize wrote.")],
    data: Annotated[str, DATA],
    model: Annotated[str | None, Option(help="The original. Default: the one that the report names.")] = None,
    budget: Annotated[str | None, Option(help="Such as 1% or 0.005. Default: the result's.")] = None,
    metric: Annotated[str | None, Option(help="Score the data's labels by this. Default: the result's.")] = None,
    op_library: OpLibraries = None,
    threads: Threads = None,
    quiet: Quiet = False,
    as_json: Json = False,
    **data_options: Any,
) -> None:
    """Measure a saved result on new data. Exits with 1 if it is over budget."""
    from narrowcast.api.check import check
    from narrowcast.cli.views import output_console
    from narrowcast.report.check import show_check

    result = check(
        folder,
        data,
        model=model,
        budget=budget,
        metric=metric,
        threads=threads,
        op_libraries=op_library or (),
        progress=not (quiet or as_json),
        **data_options,
    )
    if as_json:
        print(json.dumps(result.report, indent=1))
    elif not quiet:
        show_check(output_console(), result._report)
    if not result:
        raise Exit(1)
