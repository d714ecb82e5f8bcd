"""A saved folder: its files, and how they are run on this machine."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, cast

from narrowcast.backends.torch.calls import Calls
from narrowcast.data import hub
from narrowcast.data.options import Preparation
from narrowcast.data.signature import TensorSpec
from narrowcast.errors import InputError
from narrowcast.formats.format import Format
from narrowcast.runtimes.engine_cache import EngineCache
from narrowcast.runtimes.generation.manifest import MANIFEST, Manifest
from narrowcast.runtimes.generation.runtime import generating
from narrowcast.runtimes.registry import OpLibraries, find_target
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.workers.remote import Launch
from narrowcast.store.contents import CONFIG, TOKENIZER_SETTINGS
from narrowcast.store.folder import DEPLOYMENT, REPORT, read_json_file
from narrowcast.store.report import SavedModel

# By the name of the report's `file`. A kind is imported only for a folder of its own, so the core needs no tool.
_KINDS = {
    "model.pt2": "narrowcast.models.artifact:TorchArtifact",
    MANIFEST: "narrowcast.models.artifact:GeneratingArtifact",
    DEPLOYMENT: "narrowcast.tools.deploy.artifact:CompiledArtifact",
}
Signature = tuple[list[TensorSpec], list[TensorSpec]]


def is_saved(name: str) -> bool:
    return Path(name).is_dir() and not hub.is_pretrained(name, or_beside_onnx=False)


def open_artifact(folder: Path) -> Artifact:
    stored = read_json_file(folder / REPORT, SavedModel.FIX)
    file = stored.get("file") if isinstance(stored, dict) else None
    module, _, name = _KINDS.get(str(file), f"{__name__}:Artifact").partition(":")
    kind: type[Artifact] = getattr(importlib.import_module(module), name)
    return kind(folder, kind.schema.parse(stored, folder / REPORT))


@dataclass(frozen=True)
class Artifact:
    """A result that is one ONNX graph."""

    folder: Path
    saved: SavedModel
    schema: ClassVar[type[SavedModel]] = SavedModel
    command: ClassVar[str] = "optimize"
    """The one that writes it."""
    holds: ClassVar[str | None] = None
    """What it is, if it is anything but one ONNX graph, and so runs on its own target alone."""

    @property
    def file(self) -> Path:
        return self.folder / self.saved.file

    @property
    def origin(self) -> str:
        """The name beside which its tokenizer or preprocessor may lie."""
        name = self.saved.model or ""
        is_remote = name.startswith(hub.SCHEME) and not self.saved.standalone
        return name if is_remote else str(self.folder / self.file.name)

    @property
    def preparation(self) -> Preparation | None:
        stored, own = cast(Preparation | None, self.saved.preparation), self.folder / hub.TOKENIZER
        if stored and stored["options"].get("tokenizer") and self.saved.files and own.is_file():
            return {**stored, "options": {**stored["options"], "tokenizer": str(own.absolute())}}
        return stored

    def tokenizer_files(self) -> dict[str, bytes]:
        """With the config, which says how long a text may be. The report holds the settings for images and sound."""
        files = [self.folder / name for name in (hub.TOKENIZER, CONFIG, *TOKENIZER_SETTINGS)]
        has_own = self.saved.files and files[0].is_file()
        return {file.name: file.read_bytes() for file in files if has_own and file.is_file()}

    def signature(self) -> Signature:
        from narrowcast.backends.onnx.network import OnnxNetwork  # `load` has no need of the graph libraries

        network = OnnxNetwork(self.file, self.folder)
        return network.inputs, network.outputs

    def formats(self) -> set[Format]:
        """The narrow ones, where no one graph shows them."""
        return set()

    def launch(self, threads: int | None = None, op_libraries: OpLibraries = ()) -> Launch:
        """How it runs on this CPU."""
        target, needed = find_target(self.saved.target, op_libraries), self.saved.cpu_features
        if not self.file.is_file():
            raise InputError(
                f"{self.file} is missing. Copy the whole folder, or run `narrowcast {self.command}` again."
            )
        options = target.options_here(self.file, needed, self.saved.runtime_options)
        return Launch(target, self.file, options, threads or self.saved.threads, EngineCache.named())

    def open_on(self, cluster: str, threads: int | None, op_libraries: OpLibraries) -> Runner:
        raise InputError(f"A cluster runs a compiled folder. Make one with `narrowcast compile {self.folder}`.")


class TorchArtifact(Artifact):
    holds = "a PyTorch program"

    def signature(self) -> Signature:
        calls = Calls.read(self.file)
        return [port.spec for port in calls.inputs], [port.spec for port in calls.outputs]


class GeneratingArtifact(Artifact):
    holds = "a model that generates"

    def signature(self) -> Signature:
        return Manifest.read(self.file).signature

    def launch(self, threads: int | None = None, op_libraries: OpLibraries = ()) -> Launch:
        """Each graph's CPU features are checked as it is opened."""
        target = generating(find_target(self.saved.target, op_libraries))
        return Launch(target, self.file, self.saved.runtime_options, threads or self.saved.threads)
