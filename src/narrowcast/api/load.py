"""Opening a saved result or a compiled folder, on this machine or another."""

from __future__ import annotations

import os
from pathlib import Path

from narrowcast.errors import explain_failure
from narrowcast.models.artifact import open_artifact
from narrowcast.runtimes.registry import OpLibraries
from narrowcast.runtimes.runner import Runner


def load(
    folder: str | os.PathLike[str],
    threads: int | None = None,
    *,
    op_libraries: OpLibraries = (),
    cluster: str | None = None,
) -> Runner:
    """A Runner on the chosen target, with the chosen options and, unless `threads` says otherwise, thread count.

    On a CPU that lacks a feature which the file relies on, it warns and takes a slower path that is right, or raises
    InputError if the runtime has none. `cluster` is the address of a dask scheduler, for a folder that `compile` wrote.
    """
    artifact = open_artifact(Path(folder))

    def cannot_open(cause: str) -> str:
        # A library is code, so a folder never gets one loaded by naming it.
        needed, again = ", ".join(artifact.saved.op_libraries), f"Run `narrowcast {artifact.command}` again."
        fix = f"It was made with {needed}: give that with --op-library." if needed else again
        return f"{artifact.saved.target} cannot open {artifact.file}: {cause} {fix}"

    with explain_failure(cannot_open):
        if cluster is None:
            return artifact.launch(threads, op_libraries).open()
        return artifact.open_on(cluster, threads, op_libraries)
