"""onnxruntime-genai, for which a causal model's folder already has a genai_config.json."""

from __future__ import annotations

from importlib.util import find_spec

from narrowcast.data.hub import TOKENIZER
from narrowcast.layouts.layout import Layout, Package
from narrowcast.runtimes.generation.manifest import GENAI_CONFIG


class GenAi(Layout):
    name, target, generates = "genai", "ort-cpu", True

    def refusal(self, package: Package) -> str | None:
        if GENAI_CONFIG not in (files := package.generating_files or ()):
            return "narrowcast writes its config only for a causal language model with the usual cache. Leave --for out"
        if TOKENIZER not in files:
            return f"it needs the model's {TOKENIZER}. Give that with --tokenizer"
        if not find_spec("onnxruntime_genai"):
            return "it is not installed, so nothing could be timed in it. Run `pip install onnxruntime-genai`"
        return None
