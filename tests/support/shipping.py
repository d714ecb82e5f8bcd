"""A model's folder as the hub has it, and a result that is made from it at once."""

import json
from pathlib import Path

import onnx

import narrowcast

from graphs import parse, saved
from words import write_tokenizer

MODULES = [
    {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
    {"idx": 1, "name": "1", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    {"idx": 2, "name": "2", "path": "2_Normalize", "type": "sentence_transformers.models.Normalize"},
]
CARRIED = {"config.json", "tokenizer.json", "tokenizer_config.json", "modules.json", "1_Pooling/config.json"}
OWN = {"plan.json", "report.json", "report.html"}


def write_repository(folder, output="last_hidden_state", model=None):
    """Unless another `model` is given, one that returns each token's id, and 0 for padding."""
    (folder / "onnx").mkdir(parents=True)
    text = f"""ids (int64[batch, n] input_ids, int64[batch, n] attention_mask) => (float[batch, n] {output}) {{
        real = Mul(input_ids, attention_mask)  {output} = Cast<to = 1>(real) }}"""
    write_tokenizer(folder)
    write_json(folder / "config.json", {"model_type": "bert", "architectures": ["BertModel"]})
    write_json(folder / "tokenizer_config.json", {"pad_token": "w0"})
    write_json(folder / "modules.json", MODULES)
    write_json(folder / "1_Pooling/config.json", {"pooling_mode_mean_tokens": True})
    Path("lines.txt").write_text("".join(f"w{n} w{n + 1} w{n + 2}\n" for n in range(1, 13)))
    return saved(model or parse(text), folder / "onnx/model.onnx")


def write_json(file, content):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(content))


def renamed_output(model, name):
    old, graph = model.graph.output[0].name, model.graph
    graph.node.append(onnx.helper.make_node("Identity", [old], [name], "renamed"))
    graph.output[0].name = name
    return model


def ship(model, data="lines.txt", folder="out", **settings):
    result = narrowcast.optimize(model, data, **{"targets": "ort-cpu", "recipes": "qdq", "threads": 1} | settings)
    result.save(folder)
    return result


def files_in(folder):
    return {
        file.relative_to(folder).as_posix(): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()
    }
