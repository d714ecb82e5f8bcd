"""The two examples, on small models and data."""

import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from PIL import Image

from graphs import ops, parse, saved
from in_process import run_workers_here
from places import ROOT

EXAMPLES = ROOT / "examples/neural_compressor"


@pytest.mark.workers
def test_image_classification_tunes_on_some_images_and_scores_the_rest(stopwatch, monkeypatch, tmp_path, capsys):
    def example(*flags):
        monkeypatch.setattr(sys, "argv", ["example", "--images=.", "--labels=labels.txt", "--tuning-images=6", *flags])
        runpy.run_path(str(EXAMPLES / "image_classification.py"), run_name="__main__")
        return capsys.readouterr().out

    run_workers_here(monkeypatch)
    monkeypatch.chdir(tmp_path)
    text = """colour (float[batch, 3, 224, 224] x) => (float[batch, 3] y) {
        mapped = Conv(x, w)  pooled = GlobalAveragePool(mapped)  y = Flatten(pooled) }"""
    saved(parse(text, w=np.eye(3)[..., None, None]), "float.onnx")
    for number in range(10):
        Image.new("RGB", (40, 30), ("red", "lime", "blue")[number % 3]).save(f"image {number}.png")
    Path("labels.txt").write_text("".join(f"image {number}.png {number % 3}\n" for number in range(10)))
    example("--model=float.onnx", "--tune", "--quant-format=QOperator", "--output=int8.onnx")
    assert ops(onnx.load("int8.onnx"))["QLinearConv"] == 1
    assert example("--model=int8.onnx", "--benchmark", "--mode=accuracy").startswith("Accuracy: 1.00000 on 4 images")
    assert "batches: 3\n" in example("--model=int8.onnx", "--benchmark", "--iteration=3")


def test_question_answering_finds_an_answer_in_a_later_window(tmp_path):
    transformers = pytest.importorskip("transformers")
    example = SimpleNamespace(**runpy.run_path(str(EXAMPLES / "question_answering.py")))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "hay", "red", "needle"]
    tokenizer = transformers.BertTokenizer({word: number for number, word in enumerate(words)})
    rows = [{"question": "needle?", "answers": [{"text": text}]} for text in ("the Red needle.", "needle")]
    paragraph = {"context": "hay " * 200 + "red needle hay", "qas": rows}
    (tmp_path / "dev.json").write_text(json.dumps({"data": [{"paragraphs": [paragraph]}]}))
    windows = example.Windows(example.read_questions(tmp_path / "dev.json"), tokenizer, 96, 16)

    def model(input_ids, **others):
        return SimpleNamespace(start_logits=input_ids == 6, end_logits=input_ids == 7)

    # The guess is "red needle". It matches the first answer, and shares one of three words with the second.
    assert example.f1(model, example.DataLoader("pytorch", windows, 4), "cpu") == pytest.approx(100 * (1 + 2 / 3) / 2)
    assert len(windows) == 2 * 3
