"""A quantized module that can stand in for the original in a script, and in Hugging Face's Trainer."""

from __future__ import annotations

import inspect
import weakref
from pathlib import Path
from typing import Any

from narrowcast.api.load import load
from narrowcast.backends.torch.calls import Calls
from narrowcast.models.artifact import open_artifact

LABEL_COUNT = "num_items_in_batch"
"""A Trainer adds this to its calls. A model that is not given it counts the labels itself."""

FOLDERS: weakref.WeakKeyDictionary[Any, tuple[Path, object]] = weakref.WeakKeyDictionary()
"""For each loaded module: the folder from which a worker can load it too, and whatever keeps that folder there."""


def load_module(folder: Path, config: object, keeper: object = None) -> Any:
    module = make_stand_in(load(folder).model, open_artifact(folder).file, config)
    FOLDERS[module] = folder, keeper
    return module


def make_stand_in(module: Any, file: Path, config: object) -> Any:
    """`config` is the original's, if it has one. A Trainer picks a dataset's columns by the class's `forward`."""
    kind, calls = type(module), Calls.read(file)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return kind.forward(self, *args, **{name: value for name, value in kwargs.items() if name != LABEL_COUNT})

    names = ["self", *calls.arguments]
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    vars(forward)["__signature__"] = inspect.Signature(parameters)
    module.__class__ = type(kind.__name__, (kind,), {"forward": forward})
    if config is not None:
        module.config = config
    return module
