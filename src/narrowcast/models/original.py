"""The model that a saved result was made from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from narrowcast.data import hub
from narrowcast.errors import InputError
from narrowcast.models.artifact import Artifact, GeneratingArtifact, TorchArtifact
from narrowcast.models.generation.opening import open_generating
from narrowcast.models.model import Examples, Model, ModelSource, model_name, open_model
from narrowcast.runtimes.context import Context
from narrowcast.runtimes.registry import TARGETS
from narrowcast.store.report import Report

_GIVE_IT = "Give the model that was optimized with --model (in Python, model=...)."


def find_original(folder: Path, report: Report) -> str:
    """By the name that the search was given. A relative path is looked for here, and then beside the folder."""
    name = report.repeat.settings.get("model") or report.model
    if not isinstance(name, str):
        raise InputError(f"{folder} was made from a Python object, so its report names no original. {_GIVE_IT}")
    if name.startswith(hub.SCHEME):
        return name
    for path in (Path(name), folder.resolve().parent / name):
        if path.exists() and path.resolve() != (folder / report.file).resolve():
            return str(path)
    raise InputError(f"{folder} was made from {name}, which is not there now. {_GIVE_IT}")


def open_original(
    source: ModelSource,
    artifact: Artifact,
    sha256: str | None,
    context: Context,
    examples: Examples,
    outputs: Sequence[str],
) -> Model[Any]:
    """It must have this `sha256`, which the earliest releases did not store."""
    model: Model[Any] | None
    if isinstance(artifact, GeneratingArtifact):
        name = model_name(source)
        if (model := open_generating(name, context, examples.options) if name else None) is None:
            raise InputError(f"{artifact.folder} generates, and {name or 'that model'} does not. {_GIVE_IT}")
    else:
        model = open_model(source, context, TARGETS[artifact.saved.target].capabilities.reads, examples, outputs)
    network, name, folder = model.network, model_name(source) or "The model", artifact.folder
    if sha256 and network.sha256 != sha256:
        is_file = network.source.parent != context.scratch and not isinstance(artifact, TorchArtifact)
        export = "" if is_file else " A module also needs the same example_inputs and version of torch."
        raise InputError(
            f"{name} is not the model that {folder} was made from: its sha256 starts {network.sha256[:12]}, not "
            f"{sha256[:12]}. {_GIVE_IT}{export} If the model has changed, run `narrowcast optimize` on the new one."
        )
    if sha256:
        return model
    if network.source.samefile(artifact.file):
        raise InputError(f"{name} is the result itself. {_GIVE_IT}")
    for own, saved in zip((network.inputs, network.outputs), artifact.signature(), strict=True):
        if [spec.name for spec in own] != [spec.name for spec in saved]:
            raise InputError(f"{name} has other inputs or outputs than {artifact.file}. {_GIVE_IT}")
    note = f"{folder} holds no sha256 of its original, so nothing confirms that this is it."
    return replace(model, notes=[*model.notes, note])
