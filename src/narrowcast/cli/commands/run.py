from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Option

from narrowcast.cli.data_flags import DATA, reads_data
from narrowcast.cli.flags import OpLibraries, Quiet, Threads


@reads_data
def run(
    folder: Annotated[Path, Argument(metavar="FOLDER", help="A folder that optimize or compile wrote.")],
    data: Annotated[str, DATA],
    output: Annotated[Path, Option("--output", "-o", help="The .npz file for the model's outputs.")],
    op_library: OpLibraries = None,
    threads: Threads = None,
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="Put a compiled folder's devices on this dask scheduler's workers.")
    ] = None,
    quiet: Quiet = False,
    **data_options: Any,
) -> None:
    """Run a saved result on samples."""
    from narrowcast.api.run import run
    from narrowcast.data.options import DataOptions
    from narrowcast.report.terminal import printable

    count, notes = run(folder, data, output, threads, op_library or (), cast(DataOptions, data_options), cluster)
    if not quiet:
        for note in notes:
            print(f"Note: {printable(note)}")
        print(f"Ran {count} feeds and wrote the outputs to {printable(output)}.")
