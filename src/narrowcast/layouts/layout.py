"""What a library needs of a result. This base is the folder that no `--for` asked for."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from narrowcast.data.hub import TOKENIZER
from narrowcast.data.options import DataOptions
from narrowcast.data.signature import TensorSpec
from narrowcast.layouts.example import Example
from narrowcast.models.companions import Companions
from narrowcast.runtimes.web.runtime import WebRuntime
from narrowcast.runtimes.workers.remote import Launch
from narrowcast.store.contents import CONFIG

TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
# These only say where the samples are, or are carried as files.
_NEEDLESS = ("labels", "text_column", "pair_column", "tokenizer", "preprocessor")


@dataclass(frozen=True)
class Package:
    """A model, as it goes into a folder."""

    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    companions: Companions
    generating_files: Collection[str] | None = None
    """Those of its folder, if it generates."""

    def gives(self, *names: str) -> bool:
        return set(names) <= {spec.name for spec in self.outputs}


class Layout:
    name: ClassVar[str | None] = None
    target: ClassVar[str | None] = None
    """The one on which the library runs a file."""
    passes_options: ClassVar[bool] = True
    """It can be given the runtime's options from the folder."""
    generates: ClassVar[bool | None] = None
    """Whether it takes only models that generate, or none of them."""
    prepares_inputs: ClassVar[bool] = False
    """It does so by the model's own files, and knows nothing of the data's options."""
    model_folder: ClassVar[str] = ""

    def refusal(self, package: Package) -> str | None:
        """Why the library would not load this model, or would run it wrongly, and what to do about it."""
        return None

    def data_options(self, package: Package) -> DataOptions:
        """Those that the library applies by itself."""
        return {}

    def notes(self, package: Package, options: DataOptions) -> list[str]:
        given = [f"--{name.replace('_', '-')}" for name, value in options.items() if value and name not in _NEEDLESS]
        note = f"{self.name} prepares inputs as the model's own files say, and will not apply {', '.join(given)}."
        return [note] if given and self.prepares_inputs else []

    def files(self, package: Package, launch: Launch | None) -> Mapping[str, bytes]:
        """All but the model. Before there is a `launch` of it, only their names matter."""
        return package.companions.files

    def code(self, package: Package, launch: Launch, file: Path, folder: Path, example: Example) -> list[str]:
        """From the user's input to an output. `file` is the model's place in the `folder`."""
        runtime = launch.target.runtime
        lines = runtime.plain_code(str(folder / file), launch.options, launch.threads)
        if package.generating_files is not None:
            return lines
        if isinstance(runtime, WebRuntime):
            return [lines[0], *example.javascript(), *lines[1:]]
        return [*example.python(folder), *lines]


def lacks_files(package: Package, inputs: Collection[str]) -> str | None:
    """For the libraries that load a folder as transformers does, and can feed only these `inputs`."""
    files, names = package.companions.files, [spec.name for spec in package.inputs]
    if other := next((name for name in names if name not in inputs), None):
        return f"it cannot feed the input {other!r}. Export the model with only {', '.join(inputs)}"
    if CONFIG not in files:
        return f"it needs the model's {CONFIG}. Put that beside the model, or give the model's hub name"
    if TEXT_INPUTS[0] in names and TOKENIZER not in files:
        return f"it needs the model's {TOKENIZER}. Give that with --tokenizer"
    return None


def session_lines(launch: Launch) -> tuple[list[str], dict[str, str]]:
    """For Optimum: the lines that come first, and its keyword arguments as code."""
    arguments = {"provider": repr("CPUExecutionProvider")}
    if not launch.threads:
        return [], arguments
    lines = ["import onnxruntime", "options = onnxruntime.SessionOptions()"]
    return [*lines, f"options.intra_op_num_threads = {launch.threads}"], arguments | {"session_options": "options"}
