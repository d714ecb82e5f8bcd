"""The manual's own commands and Python blocks, run in order on small stand-ins for the files that they name."""

import io
import json
import re
import shlex
import shutil
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import typer.main
from PIL import Image
from shipping import renamed_output, ship, write_repository

import narrowcast
from narrowcast.cli.app import app
from narrowcast.measure.cores import usable_cpus

from graphs import dense, encoder, normal, parse, run, saved
from places import ROOT
from words import write_tokenizer

PAGES = {page.relative_to(ROOT).as_posix(): page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}
del PAGES["docs/benchmarks.md"]  # its commands are the benchmarks themselves
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMANDS = typer.main.get_command(app).commands
# These need a download, a device, another machine or a slow import. Their flags or syntax are still checked.
CANNOT_RUN = re.compile(
    r"hf://|--cluster|--target ort-cuda|--op-library|--for transformers.js|narrowcast (graph|targets)"
    r"|smollm2/|yolox_nano|generate| runs/|sentence_transformers|\(module, "
)
LOCAL_COPIES = {
    "hf://Xenova/all-MiniLM-L6-v2": "minilm/onnx/model.onnx",
    "hf://sentence-transformers/all-MiniLM-L6-v2": "minilm/onnx/model.onnx",
}
TOKENS = np.random.default_rng(0).integers(1, 100, (12, 6))
LINES = [" ".join(f"w{token}" for token in row) for row in TOKENS]


def blocks(page):
    return BLOCK.findall(PAGES[page].read_text(encoding="utf-8"))


def commands(block):
    lines = block.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith("narrowcast ")]


def examples(page):
    """Those that can run: a command as its words, and a Python block as its text."""
    for language, block in blocks(page):
        for name, copy in LOCAL_COPIES.items():
            block = block.replace(name, copy)
        yield from (words for words in commands(block) if not CANNOT_RUN.search(" ".join(words)))
        if language == "python" and not CANNOT_RUN.search(block):
            yield block


def classifier():
    model = parse(
        """g (int64[b, n] input_ids) => (float[b, 16] logits) {
            embedded = Gather(table, input_ids)  mean = ReduceMean<keepdims = 0>(embedded, one)
            hidden = MatMul(mean, "fc1.weight")  lit = Relu(hidden)  logits = MatMul(lit, "fc2.weight") }""",
        **{"table": normal(100, 32), "one": [1], "fc1.weight": dense(32, 32, 1), "fc2.weight": 9 * dense(32, 16, 2)},
    )
    model.graph.node[-1].name = "/head/lm_head"
    return model


def image_classifier():
    text = """g (float[b, 3, 224, 224] x) => (float[b, 16] y) {
        mean = GlobalAveragePool(x)  flat = Flatten(mean)  y = MatMul(flat, w) }"""
    return parse(text, w=dense(3, 16, 1))


def embedder():
    text = """g (int64[b, n] input_ids, int64[b, n] attention_mask) => (float[b, n, 32] last_hidden_state) {
        embedded = Gather(table, input_ids)  last_hidden_state = MatMul(embedded, w) }"""
    return parse(text, table=normal(100, 32), w=dense(32, 32, 1))


def yolo():
    """As YOLOv8 at 64 pixels: a box and a score for each of 84 cells. It finds the first cell's box."""
    boxes = np.r_[np.full((4, 84), 32.0), [np.eye(84)[0] * 0.8], np.zeros((1, 84))]
    text = """g (float[1, 3, 64, 64] images) => (float[1, 6, 84] output0) {
        mean = GlobalAveragePool(images)  flat = Flatten(mean)  bit = MatMul(flat, w)  output0 = Add(bit, boxes) }"""
    return parse(text, w=np.abs(normal(3, 84, scale=0.001)), boxes=boxes[None])


# The pages call every model `model.onnx`, and its data shows which kind it is.
MODELS = {"photos": image_classifier, "padded.npz": lambda: renamed_output(encoder(), "last_hidden_state")}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The files that the pages take the reader to have."""
    folder = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_repository(Path("minilm"), model=embedder())
    write_tokenizer(folder)
    for name in ("model.onnx", "other.onnx", "encoder.onnx"):
        saved(classifier(), folder / name)
    saved(yolo(), folder / "yolov8n.onnx")
    labels = run(classifier(), {"input_ids": TOKENS})[0].argmax(axis=1)
    for name in ("samples.npz", "new.npz"):
        np.savez(folder / name, input_ids=TOKENS)
    np.savez(folder / "labelled.npz", input_ids=TOKENS, label=labels)
    np.savez(folder / "padded.npz", input_ids=TOKENS, attention_mask=np.tile([1, 1, 1, 0, 0, 0], (len(TOKENS), 1)))
    (folder / "examples").mkdir()
    for name in ("text.txt", "this-month.txt", "more.txt", "examples/sentences.txt"):
        (folder / name).write_text("\n".join(LINES))
    rows = "".join(f"{line},{line},{label},{label}\n" for line, label in zip(LINES, labels, strict=True))
    for name in ("reviews.csv", "this-month.csv"):
        (folder / name).write_text("text,body,label,stars\n" + rows)
    for place in ("photos", "dataset/images/train", "dataset/images/val"):
        boxes = folder / place.replace("images", "labels")
        for made in {folder / place, boxes}:
            made.mkdir(parents=True)
        for number in range(6):
            Image.new("RGB", (32, 32), (40 * number, 99, 0)).save(folder / place / f"{number}.jpg")
            if place != "photos":
                (boxes / f"{number}.txt").write_text("0 0.5 0.5 0.5 0.5")
    shutil.copy(folder / "photos/1.jpg", folder / "photo.jpg")
    (folder / "suite.toml").write_text(dict(blocks("docs/bench.md"))["toml"])
    (folder / "strategy.toml").write_text(dict(blocks("docs/deploy.md"))["toml"] + f"devices = {usable_cpus()[:1] * 2}")
    return folder, labels


def prepare(words):
    """Makes what a command takes from an earlier page, and returns the flags that keep it short."""
    saved(next((MODELS[word] for word in words if word in MODELS), classifier)(), "model.onnx")
    reads = [word for before, word in pairwise(words) if before != "-o"]
    if not Path("fast").exists() and any(word.split("/")[0] == "fast" for word in reads):
        ship("model.onnx", "samples.npz", "fast", budget="20%")
    if "edited.json" in words:
        plan = json.loads(Path("fast/plan.json").read_text())
        plan["layers"]["/head/lm_head"] = {"input": "f32", "weight": "f32"}
        Path("edited.json").write_text(json.dumps(plan))
    if words[1] == "compare":
        shutil.copy("new.json", "old.json")
    if words[1] == "optimize" and not {"--target", "--plan", "--recipe"} & set(words):
        return ["--target", "ort-cpu", "--recipe", "qdq", *([] if "--budget" in words else ["--budget", "50%"])]
    return ["--iterations", "2", "--warmup", "1", "--loads", "1"] if words[1] == "bench" else []


@pytest.mark.parametrize("page", PAGES)
def test_every_command_takes_its_flags(page):
    for language, block in blocks(page):
        if language == "python":
            compile(block, page, "exec")
        for _, name, *arguments in commands(block):
            left = COMMANDS[name].make_context(name, arguments).args
            # Only `graph` has any left, as it reads oneDNN's itself.
            assert all(flag.partition("=")[0] in COMMANDS[name].help for flag in left)


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))])
def test_the_examples_run(page, project, stopwatch, cli, monkeypatch):
    folder, labels = project
    shutil.copytree(folder, ".", dirs_exist_ok=True)
    monkeypatch.setattr(narrowcast, "optimize", partial(narrowcast.optimize, targets="ort-cpu", recipes="qdq"))
    monkeypatch.setattr("narrowcast.measure.estimate._RESAMPLES", 40)
    monkeypatch.setattr("narrowcast.report.sensitivity._MOST_SAMPLES", 1)
    pairs = [({"input_ids": row[None]}, label) for row, label in zip(TOKENS, labels, strict=True)]
    names = {"__name__": "page", "narrowcast": narrowcast, "feeds": pairs[0][0], "evaluate": lambda _: 1.0}
    names |= {"loader": pairs, "validation": pairs}
    for example in examples(page):
        if isinstance(example, str):
            exec(example, names)
        else:
            words = [word for word in example if word != "--explain"]  # it would measure for 20 seconds
            status, out, error = cli(*words[1:], *prepare(words))
            assert status == 0, f"{shlex.join(words)}\n{out}{error}"
    if page == "docs/guides/embeddings.md":
        body = json.dumps([LINES[0], "w1 w2", LINES[0]]).encode()
        [answer] = names["app"]({"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": len(body)}, lambda *_: None)
        wanted = (normal(100, 32)[[1, 2]] @ dense(32, 32, 1)).mean(axis=0)
        assert json.loads(answer)[1] @ wanted / np.linalg.norm(wanted) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    for file, heading in re.findall(r"\]\(([\w/.-]*)(?:#([\w-]+))?\)", (ROOT / page).read_text(encoding="utf-8")):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], file
