"""A model as transformers saves it: config.json, and weights in safetensors files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (it gives NumPy the bfloat16 that most checkpoints hold)
import numpy as np
from safetensors import SafetensorError, safe_open

from narrowcast.data import hub
from narrowcast.data.readers.reading import read_json
from narrowcast.data.signature import kind_of
from narrowcast.errors import InputError, brief

_WEIGHTS = "model.safetensors"


class Unfusable(Exception):
    """Why the fused form would not compute what this checkpoint does."""


def find_weights(name: str) -> list[Path]:
    """None at all if the model has none in safetensors, or lacks a shard."""
    if whole := hub.companion_file(name, _WEIGHTS, beside_model=True):
        return [whole]
    index = hub.companion_file(name, f"{_WEIGHTS}.index.json", beside_model=True)
    shards = sorted({Path(shard).name for shard in read_json(index).get("weight_map", {}).values()}) if index else []
    files = [file for shard in shards if (file := hub.companion_file(name, shard, beside_model=True))]
    return files if len(files) == len(shards) else []


class Checkpoint:
    def __init__(self, config: Mapping[str, Any], files: Sequence[Path]) -> None:
        self.config, self._files = config, dict[str, Path]()
        for file in files:
            try:
                with safe_open(file, "numpy") as opened:
                    self._files |= dict.fromkeys(opened.keys(), file)
            except SafetensorError as error:
                raise InputError(f"{file} cannot be read ({brief(error, 120)}). Download or save it again.") from error
        self.unread = set(self._files)

    def setting(self, key: str, default: Any = None) -> Any:
        if (value := self.config.get(key)) is None and default is None:
            raise Unfusable(f"its config.json has no {key}")
        return default if value is None else value

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self:
            raise Unfusable(f"it has no weight {name}")
        with safe_open(self._files[name], "numpy") as opened:
            weight: np.ndarray = opened.get_tensor(name)
        if kind_of(weight.dtype) != "f":
            raise Unfusable(f"its weight {name} is {weight.dtype}")
        self.unread.discard(name)
        return weight.astype(np.float32, copy=False)

    def ignore(self, *endings: str) -> None:
        """Buffers and copies that older versions of transformers saved."""
        self.unread = {name for name in self.unread if not name.endswith(endings)}
