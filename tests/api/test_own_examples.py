"""The programs in examples/, on small models."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from shipping import write_json, write_repository

from graphs import normal, parse, saved
from places import ROOT


@pytest.fixture
def example(stopwatch, monkeypatch, tmp_path, capsys):
    def call(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    monkeypatch.chdir(tmp_path)
    return call


def test_the_search_finds_the_sentence_with_the_same_words(example):
    text = "g (int64[batch, n] input_ids) => (float[batch, n, 16] y) { y = Gather(table, input_ids) }"
    model = write_repository(Path("repo"), model=parse(text, table=normal(100, 16)))
    assert (
        example("embed_sentences.py", "w7 w5 w6", "--model", model, "--sentences", "lines.txt")[-3] == "1.00  w5 w6 w7"
    )


def test_the_classifier_names_the_photos_class(example):
    text = "g (float[n, 3, 4, 4] x) => (float[n, 3] y) { mean = GlobalAveragePool(x)  y = Flatten(mean) }"
    saved(parse(text), Path("m.onnx"))
    write_json(Path("config.json"), {"model_type": "own", "id2label": {"1": "green"}})
    Path("val").mkdir()
    for number, colour in enumerate(np.tile(["red", "lime", "blue"], 2)):
        Image.new("RGB", (4, 4), str(colour)).save(f"val/{number}.png")
    Path("val.txt").write_text("".join(f"{number}.png {number % 3}\n" for number in range(6)))
    flags = ["--model", "m.onnx", "--images", "val", "--labels", "val.txt"]
    assert example("classify_images.py", "val/4.png", *flags)[-1] == "green"
