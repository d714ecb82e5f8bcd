"""The input from which the printed code starts: one of the kind that the user's samples were."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from narrowcast.data.feeds import Feeds
from narrowcast.data.signature import TensorSpec

_SOURCES = {"text": "A sentence to try.", "images": "photo.jpg", "sound": "clip.wav"}


@dataclass(frozen=True)
class Example:
    medium: str
    """text, images, sound or arrays."""
    feeds: Feeds
    """Of these, only the shapes and the types are shown, and settings such as a sample rate."""

    @classmethod
    def of(cls, medium: str, inputs: Sequence[TensorSpec], typical: Feeds) -> Example:
        """A plan that is built without data has no `typical` call."""
        shapes = {spec: [size if isinstance(size, int) else 1 for size in spec.shape or ()] for spec in inputs}
        blank = {spec.name: np.broadcast_to(np.zeros((), spec.dtype), shape) for spec, shape in shapes.items()}
        return cls(medium, typical or blank)

    @property
    def source(self) -> str | None:
        return _SOURCES.get(self.medium)

    def python(self, folder: Path, imported: bool = False) -> list[str]:
        """Lines that make `feeds`. With `imported`, narrowcast already is."""
        if self.source:
            lines = [f"prepare = narrowcast.load_preprocessor({str(folder)!r})", f"feeds = prepare({self.source!r})"]
            return lines if imported else ["import narrowcast", *lines]
        arrays = [
            f"{name!r}: np.full({array.shape}, {_fill(name, array)!r}, {array.dtype.name!r})"
            for name, array in self.feeds.items()
        ]
        # NumPy knows bfloat16 and its like by name only once ml_dtypes is imported.
        is_narrow = any(array.dtype.type.__module__ != "numpy" for array in self.feeds.values())
        start = "import ml_dtypes, numpy as np" if is_narrow else "import numpy as np"
        if len(arrays) == 1:
            return [start, f"feeds = {{{arrays[0]}}}  # put your own input here"]
        return [start, "feeds = {  # put your own inputs here", *(f"    {array}," for array in arrays), "}"]

    def javascript(self) -> list[str]:
        lines = []
        for name, array in self.feeds.items():
            kind = "string" if array.dtype.hasobject else array.dtype.name
            fill = _fill(name, array)
            value = f"{fill}n" if kind.endswith("int64") else json.dumps(fill)
            tensor = f'new ort.Tensor("{kind}", Array({array.size}).fill({value}), {list(array.shape)})'
            lines.append(f"  {json.dumps(name)}: {tensor},")
        return ["const feeds = {  // put your own inputs here", *lines, "};"]


def _fill(name: str, array: np.ndarray) -> int | str:
    if array.dtype.hasobject:
        return _SOURCES["text"]
    if array.dtype.kind not in "iub" or "mask" in name:
        return 1
    return int(array.item()) if array.size == 1 and "ids" not in name else 0
