"""The libraries that `--for` names."""

from __future__ import annotations

from narrowcast.errors import require_one_of
from narrowcast.layouts.genai import GenAi
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.optimum import Optimum
from narrowcast.layouts.sentence_transformers import SentenceTransformers
from narrowcast.layouts.transformers_js import TransformersJs
from narrowcast.layouts.triton import Triton

LAYOUTS = {str(kind.name): kind() for kind in (SentenceTransformers, Optimum, TransformersJs, GenAi, Triton)}


def find_layout(name: str | None) -> Layout:
    if name is None:
        return Layout()
    require_one_of("library", name, LAYOUTS)
    return LAYOUTS[name]
