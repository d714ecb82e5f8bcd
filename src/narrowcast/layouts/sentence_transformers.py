"""sentence-transformers, which loads model.onnx through Optimum, and pools as modules.json says."""

from __future__ import annotations

from pathlib import Path

from narrowcast.data.options import DataOptions
from narrowcast.layouts.example import Example
from narrowcast.layouts.layout import TEXT_INPUTS, Layout, Package, lacks_files, session_lines
from narrowcast.runtimes.workers.remote import Launch
from narrowcast.store.contents import MODULE_SETTINGS, MODULES


class SentenceTransformers(Layout):
    name, target = "sentence-transformers", "ort-cpu"
    passes_options, generates, prepares_inputs = False, False, True
    model_folder = "onnx"

    def refusal(self, package: Package) -> str | None:
        if problem := package.companions.module_problem:
            return f"narrowcast cannot carry the model's modules, as {problem}. Leave --for out"
        if package.companions.notes:  # without them, it would pool or cut the text in another way
            return "some of the model's files could not be copied"
        if not package.gives(needed := "logits" if _reranks(package) else "last_hidden_state"):
            return f"it reads the output {needed}, which the model does not give. Use an export that has it"
        return lacks_files(package, TEXT_INPUTS)

    def data_options(self, package: Package) -> DataOptions:
        """It cuts text at its own length, so a loss on longer text does not matter."""
        length = package.companions.settings(MODULE_SETTINGS[0]).get("max_seq_length")
        positions = package.companions.config.get("max_position_embeddings")
        if any(spec.fixed(1) for spec in package.inputs) or not (
            isinstance(length, int) and isinstance(positions, int)
        ):
            return {}
        return {"max_length": length} if 2 < length < positions - 2 else {}  # RoBERTa has two positions fewer

    def notes(self, package: Package, options: DataOptions) -> list[str]:
        guess = f"The model has no {MODULES}, so {self.name} will take the mean of the tokens, and not normalize it."
        is_stated = MODULES in package.companions.files or _reranks(package)
        return [*super().notes(package, options), *([] if is_stated else [guess])]

    def code(self, package: Package, launch: Launch, file: Path, folder: Path, example: Example) -> list[str]:
        kind, use = "SentenceTransformer", "encode(['A sentence to try.'])"
        if _reranks(package):
            kind, use = "CrossEncoder", "predict([('A question?', 'A passage to rank.')])"
        lines, arguments = session_lines(launch)
        settings = ", ".join(f"{name!r}: {value}" for name, value in arguments.items())
        return [
            f"from sentence_transformers import {kind}",
            *lines,
            f"model = {kind}({str(folder)!r}, backend='onnx', model_kwargs={{{settings}}})",
            f"outputs = model.{use}",
        ]


def _reranks(package: Package) -> bool:
    is_classifier = package.companions.architecture.endswith("ForSequenceClassification")
    return is_classifier and not package.gives("last_hidden_state")
