"""From a sentence, an image or a clip to an output, by `load_preprocessor` and by the code that is printed."""

import shutil
import subprocess
import textwrap
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image
from shipping import ship, write_repository

import narrowcast
from narrowcast import InputError
from narrowcast.layouts.example import Example
from narrowcast.layouts.layout import Layout, Package
from narrowcast.models.companions import Companions
from narrowcast.runtimes.registry import TARGETS
from narrowcast.runtimes.workers.remote import Launch

from graphs import parse, saved

WEB = TARGETS["ort-web"]
PACKAGES = None if WEB.runtime.absence() else Path(WEB.runtime.package()["folder"]).parent  # found from this folder


@pytest.fixture(autouse=True)
def here(stopwatch, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def negating(shape):
    return saved(parse(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = Neg(x) }}"), Path("m.onnx"))


def sentences():
    return [write_repository(Path("repo")), "--data", "lines.txt"], np.zeros((1, 5))  # five unknown tokens


def images():
    Path("images").mkdir()
    for name in ("images/a.png", "images/b.png", "photo.jpg"):
        Image.new("RGB", (9, 6), "white").save(name)
    flags = ["--data", "images", "--mean", "0.2", "--std", "0.5"]
    return [negating("n, 3, 4, 4"), *flags], np.full((1, 3, 4, 4), -1.6)


def clips():
    Path("clips").mkdir()
    for name in ("clips/a.wav", "clips/b.wav", "clip.wav"):
        soundfile.write(name, np.full(800, 0.25), 16000)
    return [negating("n, samples"), "--data", "clips"], np.full((1, 800), -0.25)


def arrays():
    np.savez("rows.npz", x=np.full((4, 3), 7, np.float32))
    return [negating("n, 3"), "--data", "rows.npz"], np.full((1, 3), -1)


@pytest.mark.parametrize("case", [sentences, images, clips, arrays])
def test_the_printed_code_runs_as_it_is(cli, case, target):
    arguments, expected = case()
    status, out, _ = cli("optimize", *arguments, "--target", target.name, "--threads", 1, "-o", "it's fast")
    assert status == 0
    listings = out[out.index("Saved in") :].split("\n\n")[:2]
    assert "plain runtime" in listings[1]
    for listing in listings:
        exec(textwrap.dedent(listing.partition("\n")[2]), names := {})
        np.testing.assert_allclose(names["outputs"][0], expected, atol=1e-6)


def test_texts_share_a_padded_batch():
    ship(write_repository(Path("repo")))
    shutil.rmtree("repo")
    prepare = narrowcast.load_preprocessor("out")
    feeds = prepare(["w5 w6 w7", "w8", ("w1", "w2")])
    assert feeds["input_ids"].tolist() == [[5, 6, 7], [8, 0, 0], [1, 2, 0]]
    assert feeds["attention_mask"].tolist() == [[1, 1, 1], [1, 0, 0], [1, 1, 0]]
    assert narrowcast.load_preprocessor("out", max_length=2)("w5 w6 w7")["input_ids"].tolist() == [[5, 6]]
    for wrong, cause in (([], "is empty"), (7, "takes text"), (Path("a.txt"), "takes text")):
        with pytest.raises(InputError, match=cause):
            prepare(wrong)


def test_a_fixed_batch_is_filled_and_never_overfilled():
    model = parse("g (int64[2, 3] input_ids) => (int64[2, 3] y) { y = Neg(input_ids) }")
    ship(write_repository(Path("repo"), model=model))
    prepare = narrowcast.load_preprocessor("out")
    assert prepare("w5 w6")["input_ids"].tolist() == [[5, 6, 0]] * 2
    with pytest.raises(InputError, match="but the model takes"):
        prepare(["w1", "w2", "w3"])


@pytest.mark.skipif(PACKAGES is None, reason="onnxruntime-web is not installed")
def test_the_printed_javascript_runs_as_it_is():
    file = saved(parse("g (int64[n, 2] mask) => (float[n, 2] y) { y = Cast<to = 1>(mask) }"), Path("model.onnx"))
    Path("node_modules").symlink_to(PACKAGES)
    example, launch = Example("arrays", {"mask": np.ones((1, 2), np.int64)}), Launch(WEB, file, {}, 1)
    lines = Layout().code(Package([], [], Companions()), launch, file, Path(), example)
    script = "\n".join([*lines, "console.log(outputs.y.data.join());"])
    command = ["node", "--liftoff-only", "--input-type=module", "--eval", script]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "1,1\n"


def test_files_share_a_batch_if_their_sizes_agree():
    ship(clips()[0][0], "clips")
    prepare = narrowcast.load_preprocessor("out")
    assert prepare(["clip.wav", Path("clips/a.wav")])["x"].shape == (2, 800)
    soundfile.write("short.wav", np.zeros(400), 16000)
    for wrong, cause in (
        (["clip.wav", "short.wav"], "different sizes"),
        ("Hello", "takes no text"),
        ("x.wav", "exist"),
    ):
        with pytest.raises(InputError, match=cause):
            prepare(wrong)
