"""An nn.Module on its way to an ONNX target: how it is called, and what is refused."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from torch import nn

import narrowcast
from narrowcast import InputError
from narrowcast.backends.torch.loading import capture_module
from narrowcast.data.samples import SampleReader
from narrowcast.data.signature import TensorSpec

from modules import Reader, error, perceptron, seeded, sentences, tensors

pytestmark = pytest.mark.usefixtures("stopwatch")
QUICK = {"targets": "ort-cpu", "recipes": "qdq", "threads": 1}
IDS = TensorSpec("input_ids", np.dtype("int64"), ("batch", "length"))


class Pair(nn.Module):
    def forward(self, x, scale=None):
        return x * (2 if scale is None else scale)


def inputs_of(module, data=None, example=None):
    return [str(port) for port in capture_module(module, None, data, example, {})[0].calls.inputs]


def test_the_result_is_plain_onnx_with_a_free_batch_and_length(tmp_path):
    model = seeded(Reader).train()
    result = narrowcast.optimize(model, iter(sentences(45)), **QUICK)
    result.save(tmp_path)
    assert model.training and model.block.training
    assert result.report["quality"]["samples"]["search"] == 30
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert [port.name for port in session.get_inputs()] == ["tokens", "mask"]
    assert session.get_inputs()[0].shape == ["batch", "length"]
    tokens, mask = torch.arange(100).reshape(5, 20), torch.ones(5, 20, dtype=torch.int64)
    states, mean = session.run(["states", "extras_0"], {"tokens": tokens.numpy(), "mask": mask.numpy()})
    wanted = model.eval()(tokens, mask=mask)
    assert 1e-7 < error(wanted.states, states) < 0.01 and error(wanted.extras[0], mean) < 0.01
    assert __file__.rpartition("test_")[0].encode() not in (tmp_path / "model.onnx").read_bytes()


def test_a_plan_for_a_module_replays_to_the_same_bytes(tmp_path):
    narrowcast.optimize(seeded(perceptron), tensors(30, 1, 32), **QUICK).save(tmp_path / "first")
    again = narrowcast.optimize(seeded(perceptron), example_inputs=torch.ones(3, 32), plan=tmp_path / "first")
    again.save(tmp_path / "second")
    assert (tmp_path / "first/model.onnx").read_bytes() == (tmp_path / "second/model.onnx").read_bytes()


def test_a_folder_that_transformers_saved_is_read_with_its_head(tmp_path, cli):
    sizes = {"dim": 32, "hidden_dim": 64, "n_layers": 1, "n_heads": 2, "vocab_size": 90}
    model = seeded(transformers.DistilBertForQuestionAnswering, transformers.DistilBertConfig(**sizes))
    model.save_pretrained(tmp_path / "saved")
    (tmp_path / "texts.txt").write_text("w1 w2 w3\nw4 w5")
    with pytest.raises(InputError, match=r"no tokenizer\.json"):
        list(SampleReader("texts.txt", [IDS], {}, "saved"))
    (tmp_path / "saved/vocab.txt").write_text("[PAD] [UNK] [CLS] [SEP] [MASK] w1 w2 w3 w4 w5".replace(" ", "\n"))
    assert list(SampleReader("texts.txt", [IDS], {}, "saved"))[1].feeds["input_ids"].tolist() == [[2, 8, 9, 3]]
    assert cli("convert", "saved", "--dt", "f16", "--data", "texts.txt", "-o", "f16.onnx", "-q")[0] == 0
    assert cli("verify", "saved", "f16.onnx", "--data", "texts.txt", "-q")[0] == 0
    assert "attention.q_lin" in cli("inspect", "saved")[1]
    tokens = torch.arange(90).reshape(3, 30)
    feeds = {"input_ids": tokens.numpy(), "attention_mask": (tokens % 30 < 25).long().numpy()}
    (found,) = onnxruntime.InferenceSession(tmp_path / "f16.onnx").run(["end_logits"], feeds)
    assert error(model(tokens, torch.from_numpy(feeds["attention_mask"])).end_logits, found) < 1e-4


X, SCALE, LABEL = torch.ones(2, 4), torch.ones(2, 4), torch.zeros(2, dtype=torch.int64)
ONE, BOTH = ["x float32[batch, length]"], ["x float32[batch, length]", "scale float32[batch, length]"]


@pytest.mark.parametrize(
    ("data", "wanted"),
    [
        ([X.double().numpy()], ONE),
        ([(X, LABEL)], ONE),
        ([(X, SCALE)], BOTH),
        ([((X, SCALE), LABEL)], BOTH),
        ([({"scale": SCALE, "x": X, "id": ["a", "b"], "weight": X}, LABEL)], BOTH),
        ({"x": X, "label": LABEL}, ONE),
        (torch.utils.data.TensorDataset(X, LABEL), ONE),
        (torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, SCALE, LABEL)), BOTH),
    ],
)
def test_the_data_shows_how_the_module_is_called(data, wanted):
    assert inputs_of(Pair(), data) == wanted


def test_an_example_or_an_array_file_does_too(tmp_path):
    np.savez(tmp_path / "data.npz", x=X, labels=LABEL)
    assert inputs_of(Pair(), tmp_path / "data.npz") == inputs_of(Pair(), example=(X, 3.0)) == ONE
    assert inputs_of(Pair(), "random", {"scale": SCALE, "x": X}) == BOTH
    with pytest.raises(InputError, match="give example_inputs"):
        inputs_of(Pair(), "random")


def test_an_image_has_free_sides_only_if_they_vary():
    net = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4))
    assert inputs_of(net, [torch.ones(3, 8, 6)]) == ["input float32[batch, 3, 8, 6]"]
    assert inputs_of(net, [torch.ones(1, 3, 8, 6), torch.ones(1, 3, 8, 9)]) == ["input float32[batch, 3, 8, length]"]


class Does(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.work = work

    def forward(self, x):
        return self.work(x)


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "torch.export cannot export the module"),
        (lambda x: x + 1 if x.shape[0] == 1 else x, "gives another 'output' than the module"),
        (lambda x: x + torch.rand_like(x), "gives another 'output' than the module"),
        (lambda x: (x, object()), "'output_1' is a object"),
        (lambda x: x @ torch.ones(7, 7), r"fails on x float32\[1, 4\]"),
    ],
)
def test_an_export_that_would_be_wrong_is_refused(work, message):
    with pytest.raises(InputError, match=message):
        narrowcast.optimize(Does(work), [torch.ones(1, 4)], **QUICK)


@pytest.mark.parametrize(
    ("work", "notes"),
    [
        (lambda x: x if x.shape[1] <= 8 else -x, ["only where that is 1 to 8"]),
        (lambda x: x + torch.ones(1, 8)[:, : x.shape[1]], []),
        (lambda x: x.reshape(1, 4), ["fixes its batch size"]),
    ],
)
def test_sizes_that_only_the_export_rules_out_are_noted(work, notes):
    found = capture_module(Does(work), None, [torch.ones(1, 4)], None, {})[0].notes
    assert [note for note, text in zip(notes, found, strict=True) if note not in text] == []


def test_a_module_in_bf16_is_widened_and_left_as_it_was():
    model = seeded(perceptron).bfloat16()
    module, _ = capture_module(model, None, [torch.ones(1, 32, dtype=torch.bfloat16)], None, {})
    assert "taken in f32" in module.notes[0] and module.calls.outputs[0].dtype == "float32"
    assert model[0].weight.dtype == torch.bfloat16


def test_a_recurrent_layer_keeps_its_length_and_its_batch_free():
    sequences = [torch.ones(length, 1, 4) for length in (1, 5)]  # the batch is second
    module, _ = capture_module(model := seeded(nn.GRU, 4, 8), None, sequences, None, {})
    (longer,) = tensors(1, 9, 3, 4)
    assert error(model(longer)[0], module.program.module()(longer)[0]) < 1e-10


def test_a_tensor_for_kwargs_is_an_input_only_if_the_module_reads_it():
    class Open(nn.Module):
        def forward(self, x, **others):
            return x * others.get("scale", 1)

    class Strict(nn.Module):
        def forward(self, x, **others):
            return Pair()(x, **others)

    data = [{"x": X, "scale": SCALE, "weight": X}]
    calls = capture_module(Open(), None, data, None, {})[0].calls
    assert list(calls.bind([X], {"scale": SCALE, "weight": X})) == ["x", "scale"]
    with pytest.raises(TypeError, match="exported without 'wieght'"):
        calls.bind([X], {"scale": SCALE, "wieght": X})
    assert inputs_of(Strict(), data) == BOTH


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(32, 32)

    def forward(self, x):
        return self.dense(x) if x.shape[1] <= 8 else -self.dense(x)


@pytest.mark.workers
def test_a_size_that_takes_another_branch_is_refused_by_the_file(tmp_path, target):
    model, samples = seeded(Branching), [torch.randn(1, 4 + number % 3, 32) for number in range(30)]
    narrowcast.optimize(model, samples, **QUICK | {"targets": target.name}).save(tmp_path)
    runner, x = narrowcast.load(tmp_path), torch.randn(2, 9, 32)
    np.testing.assert_allclose(runner({"x": x[:, :8].numpy()})[0], model(x[:, :8]).detach(), atol=0.1)
    with pytest.raises(Exception, match=r"(?i)reshape"):
        runner({"x": x.numpy()})
