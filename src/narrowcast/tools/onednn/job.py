"""Running oneDNN's graph cases."""

from __future__ import annotations

import tempfile
from collections.abc import Generator, Sequence
from pathlib import Path

from narrowcast.backends.onnx.io.files import files_of
from narrowcast.errors import InputError
from narrowcast.runtimes.context import Context
from narrowcast.runtimes.registry import TARGETS, find_target
from narrowcast.store.folder import belongs_to_result, read_onnx
from narrowcast.store.scratch import Scratch
from narrowcast.tools.onednn.running import INPUTS, MODEL, OUTPUTS, CaseOutcome, CaseRunner
from narrowcast.tools.onednn.script import Run, read_runs


def run_cases(
    flags: Sequence[str], target: str, root: Path, save: Path | None, threads: int | None
) -> Generator[tuple[Run, CaseOutcome]]:
    """Each run with its outcome, as it ends."""
    if not root.is_dir():
        raise InputError(f"--root {root} is not a folder. Give the folder that holds the cases.")
    if save and save.exists() and not save.is_dir():
        raise InputError(f"--save {save} is a file. Give a folder.")
    if target in TARGETS and TARGETS[target].capabilities.reads != "onnx":
        usable = ", ".join(name for name, other in TARGETS.items() if other.capabilities.reads == "onnx")
        raise InputError(f"Cases run as ONNX, which {target} does not read. Choose from: {usable}.")
    runs, found = read_runs(flags, root), find_target(target)
    if save:
        for number in range(len(runs)):
            _check_saved_run(save / str(number))
    scratch = Scratch(Path(tempfile.gettempdir()), 0o700)
    try:
        case_runner = CaseRunner(found, Context(scratch.path, threads=threads))
        for number, run in enumerate(runs):
            folder = save and save / str(number)
            # What an earlier command left there would pass for this run's.
            for file in _saved_files(folder) if folder else ():
                file.unlink(missing_ok=True)
            yield run, case_runner.execute(run, folder)
    finally:
        scratch.remove()


def _saved_files(folder: Path) -> list[Path]:
    return [file for file in (*files_of(folder / MODEL), folder / INPUTS, folder / OUTPUTS) if file.exists()]


def _check_saved_run(folder: Path) -> None:
    if taken := _saved_files(folder):
        model = read_onnx(folder / MODEL)
        if not model or model.producer_name != "narrowcast" or belongs_to_result(folder / MODEL):
            raise InputError(f"{taken[0]} exists and is not part of an earlier run. Give --save another folder.")
