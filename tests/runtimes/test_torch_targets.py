"""Searches that stay in PyTorch. Compiling takes long, so most run the quantized program as it stands."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

import narrowcast
from narrowcast import InputError
from narrowcast.formats.format import INT8_WEIGHTS
from narrowcast.quantization.plan import BF16_KERNELS, VNNI
from narrowcast.runtimes.registry import TARGETS
from narrowcast.runtimes.torch import engines as torch_engines

from graphs import mlp, mlp_feeds
from modules import Answer, Reader, Residual, error, perceptron, seeded, sentences, tensors
from places import SAMPLES

pytestmark = pytest.mark.usefixtures("stopwatch")
CPU = TARGETS["torch-cpu"]
PRESENT = [
    name for name, target in TARGETS.items() if target.capabilities.reads == "torch" and not target.runtime.absence()
]


@pytest.fixture
def uncompiled(monkeypatch):
    monkeypatch.setattr(torch_engines, "compiled", torch_engines.eager)
    monkeypatch.setitem(vars(CPU.runtime), "features", CPU.runtime.features - {BF16_KERNELS})


@pytest.fixture
def with_bf16(monkeypatch, stopwatch, uncompiled):
    monkeypatch.setitem(vars(CPU.runtime), "features", CPU.runtime.features | {BF16_KERNELS})
    stopwatch.milliseconds = lambda trial: 10 - sum(choice.format.bits < 32 for _, choice in trial.plan.choices) / 2


def search(model, data, folder, recipes="qdq", target="torch-cpu", **settings):
    result = narrowcast.optimize(model, data, targets=target, recipes=recipes, threads=1, **settings)
    result.save(folder)
    layers = json.loads((folder / "plan.json").read_text())["layers"]
    return result.report, {
        name: roles.get("weight", roles.get("input"))["format"][:4] for name, roles in layers.items()
    }


@pytest.mark.parametrize("name", PRESENT)
def test_compiled_int8_loads_in_a_new_process_and_keeps_the_contract(name, tmp_path, monkeypatch):
    monkeypatch.setitem(vars(TARGETS[name].runtime), "features", TARGETS[name].runtime.features - {BF16_KERNELS})
    model = seeded(Reader)
    report, formats = search(model, sentences(45), tmp_path / "out", target=name)
    assert sorted(file.name for file in (tmp_path / "out").iterdir() if file.stem == "model") == ["model.pt2"]
    assert (report["file"], formats["words"], formats["block.linear1"]) == ("model.pt2", "int8", "int8")
    if name == "torch-cpu":
        assert report["kernels"]["not_on_integer_kernels"] == [] and report["kernels"]["integer_share_of_time"] > 0

    tokens, mask = torch.arange(100).reshape(20, 5).T, torch.ones(5, 20, dtype=torch.int64)  # not contiguous
    wanted, runner = model(tokens, mask=mask), narrowcast.load(tmp_path / "out")
    found = runner.model(tokens, mask=mask, gain=1.0)
    assert type(found) is Answer and found.extras[1] is None
    assert 1e-7 < error(wanted.states, found.states.cpu()) < 0.01
    for feeds, message in (
        ({"tokens": tokens.numpy()}, "lacks the model's inputs"),
        ({"tokens": tokens.numpy(), "mask": np.ones((5, 19), np.int64)}, "has the shape"),
        ({"tokens": tokens.numpy() + 0.5, "mask": mask.numpy()}, "takes torch.int64"),
        ({"tokens": tokens.numpy() + 1, "mask": mask.numpy()}, "'tokens' holds 100"),
    ):
        with pytest.raises(ValueError, match=message):
            runner(feeds)
    least = {"tokens": tokens[:1, :1], "mask": mask[:1, :1]}
    assert error(model(**least).states, runner({name: x.numpy() for name, x in least.items()})[0]) < 0.01
    samples = [{key: sample[key].numpy() for key in ("tokens", "mask")} for sample in sentences(24, batch=2)]
    alone = [runner(sample)[0].copy() for sample in samples]
    with ThreadPoolExecutor(4) as pool:
        for wanted, outputs in zip(alone, list(pool.map(runner, samples)), strict=True):
            np.testing.assert_array_equal(outputs[0], wanted)

    code = """import narrowcast, torch
answer = narrowcast.load("out").model(torch.arange(100).reshape(20, 5).T, mask=torch.ones(5, 20, dtype=torch.int64))
torch.save(answer.states.cpu(), "states.pt")"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert torch.equal(torch.load(tmp_path / "states.pt"), found.states.cpu())


def test_compiled_convolutions_run_on_integer_kernels_and_the_printed_code_agrees(tmp_path, monkeypatch):
    monkeypatch.setitem(vars(CPU.runtime), "features", CPU.runtime.features - {BF16_KERNELS})
    model, images = seeded(Residual), torch.cat(tensors(3, 1, 3, 12, 12, seed=2))
    report, formats = search(model, tensors(45, 1, 3, 12, 12), tmp_path, calibration="minmax")
    assert formats == dict.fromkeys(["stem", "block", "block#2", "along", "linear"], "int8")
    assert report["kernels"]["not_on_integer_kernels"] == []
    found = narrowcast.load(tmp_path).model(images)
    assert 1e-8 < error(model(images), found) < 1e-3
    names = {"feeds": {"x": images.numpy()}}
    with torch.no_grad():
        exec(
            "\n".join(CPU.runtime.plain_code(str(tmp_path / "model.pt2"), CPU.capabilities.float_options, None)), names
        )
    assert error(names["outputs"], found) < 1e-5


def test_exact_rewrites_change_nothing(tmp_path, stopwatch, uncompiled):
    stopwatch.milliseconds = lambda trial: 2 if trial.name == "original" else 1
    model, images = seeded(Residual), torch.cat(tensors(3, 1, 3, 12, 12, seed=2))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    report, _ = search(model, tensors(6, 1, 3, 12, 12), tmp_path, "f32")
    assert "with exact rewrites" in report["verdict"]
    assert error(model(images), narrowcast.load(tmp_path).model(images)) < 1e-12
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


def touchy():
    """Its middle layer takes a small difference of large numbers."""
    model = seeded(perceptron)
    model[0].weight.data[32:], model[0].bias.data[32:] = model[0].weight.data[:32], model[0].bias.data[:32]
    large = 30 * torch.randn(64, 32)
    model[2].weight.data += torch.cat([large, -large], 1)
    return model


def test_only_the_layer_that_loses_too_much_leaves_bf16(tmp_path, with_bf16):
    model, rows = touchy(), torch.cat(tensors(50, 1, 32, seed=2))
    report, formats = search(model, tensors(60, 1, 32), tmp_path, "bf16")
    assert formats == {"0": "bf16", "2": "f32", "4": "bf16"}
    assert report["cpu_features"] == [BF16_KERNELS]
    assert 1e-7 < error(model(rows), narrowcast.load(tmp_path).model(rows)) < 1e-3


def test_only_the_layer_that_loses_too_much_leaves_int8_and_its_plan_replays(tmp_path, uncompiled):
    report, formats = search(touchy(), tensors(60, 1, 32), tmp_path / "first")
    assert formats == {"0": "int8", "2": "f32", "4": "int8"}
    assert report["cpu_features"] == []
    narrowcast.optimize(touchy(), tensors(60, 1, 32), plan=tmp_path / "first").save(tmp_path / "second")
    assert (tmp_path / "first/model.pt2").read_bytes() == (tmp_path / "second/model.pt2").read_bytes()
    with pytest.raises(InputError, match="made for another model"):
        narrowcast.optimize(seeded(perceptron), tensors(2, 1, 32), plan=tmp_path / "first")


def test_bf16_takes_in_attention_obeys_keep_f32_and_replays(tmp_path, with_bf16):
    model, (sample,) = seeded(Reader), sentences(1, batch=3, seed=5)
    _, formats = search(model, sentences(12), tmp_path / "first", "bf16", keep_f32="*.linear2")
    assert formats.pop("block.linear2") == "f32" and set(formats.values()) == {"bf16"}
    assert "block.self_attn.attention" in formats
    narrowcast.optimize(model, sentences(12), plan=tmp_path / "first").save(tmp_path / "second")
    found = narrowcast.load(tmp_path / "second").model(sample["tokens"], mask=sample["mask"])
    assert 1e-7 < error(model(**sample).states, found.states) < 1e-3


def test_a_hugging_face_model_is_called_as_before(tmp_path, uncompiled, cli):
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=90, bos_token_id=0, eos_token_id=0)
    model, tokens = seeded(transformers.GPT2LMHeadModel, config), torch.arange(90).reshape(3, 30)
    data = [{"input_ids": row["tokens"] % 90, "labels": row["tokens"]} for row in sentences(30)]
    _, formats = search(model, data, tmp_path / "out", "dynamic")
    assert formats["transformer.h.0.attn.c_attn"] == formats["lm_head"] == "int8"
    quantized, wanted = narrowcast.load(tmp_path / "out").model, model(tokens)
    found = quantized(input_ids=tokens, attention_mask=None, return_dict=True, output_attentions=False)
    assert type(found) is type(wanted) and 1e-7 < error(wanted.logits, found.logits) < 0.01
    assert torch.equal(quantized(tokens, return_dict=False)[0], found[0])
    for name in ("labels", "attention_mask"):
        with pytest.raises(TypeError, match=f"exported without '{name}'"):
            quantized(tokens, **{name: tokens})
    np.savez(tmp_path / "tokens.npz", input_ids=tokens[:1])
    assert cli("run", "out", "--data", "tokens.npz", "-o", "logits.npz")[0] == 0
    assert error(quantized(tokens[:1]).logits, np.load(tmp_path / "logits.npz")["logits"]) == 0
    assert "holds a PyTorch program" in cli("verify", "out", "out")[2]


def test_without_vnni_a_full_range_model_runs_uncompiled(tmp_path, monkeypatch, uncompiled):
    monkeypatch.setitem(vars(CPU.runtime), "features", frozenset({VNNI}))
    monkeypatch.setattr(
        "narrowcast.quantization.capabilities.INT7_WEIGHTS", INT8_WEIGHTS
    )  # as a stored folder may have
    model, rows = seeded(perceptron), torch.cat(tensors(50, 1, 32, seed=2))
    search(model, tensors(60, 1, 32), tmp_path, budget="90%")
    monkeypatch.setitem(vars(CPU.runtime), "features", frozenset())
    monkeypatch.setattr(torch_engines, "compiled", None)
    with pytest.warns(UserWarning, match="relies on the CPU feature vnni"):
        assert error(model(rows), narrowcast.load(tmp_path).model(rows)) < 0.01


def test_a_stored_folder_still_opens(tmp_path, uncompiled):
    shutil.copytree(SAMPLES / "torch-format-1", tmp_path / "stored")
    rows = np.linspace(-1, 1, 16, dtype=np.float32).reshape(2, 8)
    wanted = rows @ np.sin(np.arange(64)).reshape(8, 8).T
    assert 0 < error(wanted, narrowcast.load(tmp_path / "stored").model(torch.from_numpy(rows))) < 0.01


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"targets": ["torch-cpu", "ort-cpu"]}, "Run one search for each"),
        ({"targets": "torch-cpu", "pins": {"0": "int4/g32"}}, "can be f32, bf16 or int8"),
        ({"targets": "torch-cpu", "keep_f32": "head"}, "matches no"),
        ({"targets": "torch-cpu", "trace": True}, "Leave it out"),
    ],
)
def test_what_cannot_be_done_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        narrowcast.optimize(seeded(perceptron), tensors(4, 1, 32), **settings)


def test_an_onnx_model_is_refused():
    with pytest.raises(InputError, match=r"torch target takes an nn\.Module"):
        narrowcast.optimize(mlp(), mlp_feeds(2), targets="torch-cpu")


@pytest.mark.parametrize(("name", "inputs"), [("torch-cuda", "uint8"), ("torch-xpu", "int8")])
def test_an_absent_gpu_is_refused_unless_it_is_a_cross_build(name, inputs, tmp_path, monkeypatch):
    monkeypatch.setattr(getattr(torch, TARGETS[name].capabilities.device), "is_available", lambda: False)
    model, rows = seeded(perceptron), torch.cat(tensors(50, 1, 32, seed=2))
    with pytest.raises(InputError, match="build of torch"):
        search(model, [rows], tmp_path, target=name)
    report, formats = search(model, tensors(45, 1, 32), tmp_path, None, name, cross=True)
    assert (report["target"], report["speedup"], set(formats.values())) == (name, None, {"int8"})
    assert json.loads((tmp_path / "plan.json").read_text())["layers"]["0"]["input"]["format"] == inputs
    assert 1e-7 < error(model(rows), torch.export.load(tmp_path / "model.pt2").module()(rows)) < 0.01
