"""transformers.js, which takes the name of the file in onnx/ from a `dtype`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

from narrowcast.layouts.example import Example
from narrowcast.layouts.layout import TEXT_INPUTS, Layout, Package, lacks_files
from narrowcast.runtimes.contents import onnx_weights
from narrowcast.runtimes.workers.remote import Launch
from narrowcast.store.contents import CONFIG, PREPROCESSORS, TOKENIZER_SETTINGS
from narrowcast.versioned import json_text

_INPUTS = (*TEXT_INPUTS, "pixel_values", "pixel_mask", "input_values", "input_features")
_TEXT, _IMAGE, _CLIP, _LOGITS = '"A sentence to try."', '"photo.jpg"', '"clip.wav"', ("logits",)
# By the end of the architecture's name and the first input: the pipeline, what it is given, and what it reads.
_PIPELINES = {
    ("ForSequenceClassification", "input_ids"): ("text-classification", _TEXT, _LOGITS),
    ("ForTokenClassification", "input_ids"): ("token-classification", _TEXT, _LOGITS),
    ("ForQuestionAnswering", "input_ids"): ("question-answering", '"Who?", "Ann did."', ("start_logits", "end_logits")),
    ("ForImageClassification", "pixel_values"): ("image-classification", _IMAGE, _LOGITS),
    ("ForObjectDetection", "pixel_values"): ("object-detection", _IMAGE, ("logits", "pred_boxes")),
    ("ForCTC", "input_values"): ("automatic-speech-recognition", _CLIP, _LOGITS),
    ("Classification", "input_values"): ("audio-classification", _CLIP, _LOGITS),
    ("Classification", "input_features"): ("audio-classification", _CLIP, _LOGITS),
    ("", "input_ids"): ("feature-extraction", _TEXT, ()),
    ("", "pixel_values"): ("image-feature-extraction", _IMAGE, ()),
}
_FEATURES = {"last_hidden_state", "logits", "token_embeddings", "image_embeds"}


class TransformersJs(Layout):
    name, target = "transformers.js", "ort-web"
    passes_options, generates, prepares_inputs = False, False, True
    model_folder = "onnx"

    def refusal(self, package: Package) -> str | None:
        if problem := lacks_files(package, _INPUTS):
            return problem
        takes_text = any(spec.name == TEXT_INPUTS[0] for spec in package.inputs)
        if (needed := TOKENIZER_SETTINGS[0] if takes_text else PREPROCESSORS[0]) not in package.companions.files:
            return f"it needs the model's {needed}. Put that beside the model"
        if _pipeline(package) is None:
            return "none of its pipelines reads the model's outputs. Use an export with the names of transformers"
        return None

    def files(self, package: Package, launch: Launch | None) -> Mapping[str, bytes]:
        # Left to itself, it would ask for model_quantized.onnx in a browser and for model.onnx under Node.
        config = package.companions.config | {"transformers.js_config": {"dtype": "fp32"}}
        return {**package.companions.files, CONFIG: json_text(config).encode()}

    def code(self, package: Package, launch: Launch, file: Path, folder: Path, example: Example) -> list[str]:
        task, given = _pipeline(package) or ("", "")
        # A bare name would be looked up on the hub.
        place = folder.as_posix() if folder.is_absolute() or folder == Path() else f"./{folder.as_posix()}"
        weights = [{"path": name, "data": f"{self.model_folder}/{name}"} for name in onnx_weights(launch.file)]
        settings = f", {json.dumps({'session_options': {'externalData': weights}})}" if weights else ""
        return [
            'import { env, pipeline } from "@huggingface/transformers";',
            "env.allowLocalModels = true;",
            f'const run = await pipeline("{task}", {json.dumps(place)}{settings});',
            f"const outputs = await run({given});",
        ]


def _pipeline(package: Package) -> tuple[str, str] | None:
    inputs = {spec.name for spec in package.inputs}
    for (head, first), (task, given, outputs) in _PIPELINES.items():
        if package.companions.architecture.endswith(head) and first in inputs:
            return (
                (task, given) if (package.gives(*outputs) if outputs else any(map(package.gives, _FEATURES))) else None
            )
    return None
