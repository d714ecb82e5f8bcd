"""Showing, and saving, what each pass of a result did."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import onnx_ir as ir

from narrowcast.backends.onnx.io.files import files_of, write_model
from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.backends.onnx.pipeline import PassRecord
from narrowcast.errors import InputError
from narrowcast.search.outcome import Outcome
from narrowcast.search.testbed import Testbed


def trace_folder(folder: Path, source: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot save the trace in {folder}: {error.strerror}. Choose another folder.") from error
    if any(file.exists() and file.samefile(source) for file in folder.glob("[0-9][0-9]-*")):
        raise InputError(f"A trace in {folder} could overwrite the input model {source}. Choose another folder.")
    return folder


def trace_json(network: OnnxNetwork, testbed: Testbed, outcome: Outcome, folder: Path | None) -> dict[str, Any] | None:
    """The winner's passes or, if the original won, those of the first candidate that was built."""
    trial = next((t for t in (outcome.winner, *testbed.launches) if t.plan.form != "original"), None)
    if trial is None:
        return None
    records = []

    def record(step: PassRecord, model: ir.Model) -> None:
        records.append(asdict(step))
        if folder:
            file = folder / f"{len(records):02}-{step.name}.onnx"
            for earlier in files_of(file):
                earlier.unlink()  # it may be a link, whose target is not ours
            write_model(model, file)

    network.trace(trial.plan, outcome.statistics, testbed.launches[trial].target, record)
    return {"trial": trial.name, "target": trial.target, "passes": records}
