"""Optimum's ORTModel classes, each of which reads its outputs by name."""

from __future__ import annotations

from pathlib import Path

from narrowcast.layouts.example import Example
from narrowcast.layouts.layout import TEXT_INPUTS, Layout, Package, lacks_files, session_lines
from narrowcast.runtimes.workers.remote import Launch
from narrowcast.store.contents import PREPROCESSORS

_IMAGES, _SOUND, _LOGITS = ("pixel_values",), ("input_values", "attention_mask"), ("logits",)
# By the end of the architecture's name, which is also that of the class: what it can feed, and what it reads.
_HEADS = {
    "ForMaskedLM": (TEXT_INPUTS, _LOGITS),
    "ForQuestionAnswering": (TEXT_INPUTS, ("start_logits", "end_logits")),
    "ForSequenceClassification": (TEXT_INPUTS, _LOGITS),
    "ForTokenClassification": (TEXT_INPUTS, _LOGITS),
    "ForImageClassification": (_IMAGES, _LOGITS),
    "ForSemanticSegmentation": (_IMAGES, _LOGITS),
    "ForCTC": (_SOUND[:1], _LOGITS),
}


class Optimum(Layout):
    name, target = "optimum", "ort-cpu"
    passes_options, generates, prepares_inputs = False, False, True

    def refusal(self, package: Package) -> str | None:
        return lacks_files(package, [spec.name for spec in package.inputs])  # one of its classes takes any

    def code(self, package: Package, launch: Launch, file: Path, folder: Path, example: Example) -> list[str]:
        kind, (lines, arguments), place = f"ORTModel{_head(package)}", session_lines(launch), repr(str(folder))
        names = {spec.name for spec in package.inputs}
        feeds = example.python(folder)
        if TEXT_INPUTS[0] in names and names <= set(TEXT_INPUTS) and "Custom" not in kind:
            feeds = [
                "from transformers import AutoTokenizer",
                f"feeds = AutoTokenizer.from_pretrained({place})('A sentence to try.', return_tensors='np')",
            ]
        elif names == set(_IMAGES) and PREPROCESSORS[0] in package.companions.files:
            feeds = [
                "from PIL import Image",
                "from transformers import AutoImageProcessor",
                f"prepare = AutoImageProcessor.from_pretrained({place})",
                "feeds = prepare(Image.open('photo.jpg').convert('RGB'), return_tensors='np')",
            ]
        settings = ", ".join(f"{name}={value}" for name, value in arguments.items())
        return [
            f"from optimum.onnxruntime import {kind}",
            *lines,
            f"model = {kind}.from_pretrained({place}, {settings})",
            *feeds,
            "outputs = model(**feeds)",
        ]


def _head(package: Package) -> str:
    names = {spec.name for spec in package.inputs}
    for head, (inputs, outputs) in _HEADS.items():
        if package.companions.architecture.endswith(head) and names <= set(inputs) and package.gives(*outputs):
            return head
    is_usual = names <= {*TEXT_INPUTS, *_IMAGES, *_SOUND} and package.gives("last_hidden_state")
    return "ForFeatureExtraction" if is_usual else "ForCustomTasks"
