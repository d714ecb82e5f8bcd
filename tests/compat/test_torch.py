"""Scripts for Neural Compressor 2.x, on PyTorch modules. Programs run uncompiled here, which takes far less time."""

import inspect
import json
import re

import pytest

from narrowcast import InputError
from narrowcast.compat import (
    Metric,
    MixedPrecisionConfig,
    PostTrainingQuantConfig,
    benchmark,
    mix_precision,
    quantization,
)
from narrowcast.compat.config import AccuracyCriterion, BenchmarkConfig
from narrowcast.compat.data import DataLoader
from narrowcast.compat.utils.pytorch import load
from narrowcast.runtimes.registry import TARGETS

from graphs import error_energy
from in_process import run_workers_here

torch = pytest.importorskip("torch")
CPU = TARGETS["torch-cpu"]
pytestmark = [
    pytest.mark.usefixtures("stopwatch"),
    pytest.mark.workers,
    pytest.mark.skipif(bool(CPU.runtime.absence()), reason="torch-cpu cannot run here"),
]

X, GATE = (torch.randn(12, 32, generator=torch.Generator().manual_seed(seed)) for seed in (0, 1))
FP32 = {"weight": {"dtype": "fp32"}, "activation": {"dtype": "fp32"}}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = torch.nn.Linear(32, 32), torch.nn.Linear(32, 4)
        self.requires_grad_(False)

    def forward(self, x, gate=None):
        return {"logits": self.head(self.body(x).relu() * gate)}


@pytest.fixture(autouse=True)
def uncompiled(monkeypatch):
    from narrowcast.runtimes.torch import engines as torch_engines

    run_workers_here(monkeypatch)
    monkeypatch.setattr(torch_engines, "compiled", torch_engines.eager)


def error(model):
    return error_energy([Net()(X, GATE)["logits"].numpy()], [model(X, gate=GATE)["logits"].numpy()])


def weight_formats(result, folder):
    result.save(folder)
    layers = json.loads((folder / "plan.json").read_text())["layers"]
    return {name: roles["weight"]["format"].partition("/")[0] for name, roles in layers.items()}


def test_a_module_is_calibrated_by_a_function_saved_loaded_and_timed(tmp_path, capsys):
    net, got = Net(), []

    def calib_func(model):
        for x, gate in zip(X.split(4), GATE.split(4), strict=True):
            model(x, gate=gate)

    def eval_func(model):
        got.append(model)
        return 1 - error(model)

    conf = PostTrainingQuantConfig(backend="ipex", op_name_dict={"head": FP32}, excluded_precisions=["bf16"])
    result = quantization.fit(net, conf, calib_func=calib_func, eval_func=eval_func)
    assert [model is net for model in got] == [True, False]
    assert weight_formats(result, tmp_path) == {"body": "int8", "head": "f32"}
    loaded = load(tmp_path).eval()
    assert isinstance(loaded, torch.nn.Module)
    assert 0 < error(loaded) == error(result) == error(result.model) < 0.001

    batches = DataLoader("pytorch", [({"x": x, "gate": gate}, 0) for x, gate in zip(X, GATE, strict=True)], 3)
    for model in (net, loaded):
        benchmark.fit(model, BenchmarkConfig(backend="ipex"), batches)
        assert re.search("torch-cpu.* batches: 4\nBatch size = 3\nLatency", capsys.readouterr().out)


def test_mixed_precision_is_scored_by_a_metric(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(CPU.runtime, "features", frozenset({"bf16"}))  # a CPU without it emulates it
    batches = [((X, GATE), torch.zeros(12, 4))]
    conf = MixedPrecisionConfig(op_name_dict={"body": FP32}, accuracy_criterion=AccuracyCriterion(False))
    result = mix_precision.fit(Net(), conf, eval_dataloader=batches, eval_metric=Metric("MSE"))
    assert weight_formats(result, tmp_path) == {"body": "f32", "head": "bf16"}
    assert 0 < error(result) < 0.001
    wanted = Net()(X, GATE)["logits"].double().square().mean()
    assert f"and the float model {wanted:.6g}." in capsys.readouterr().err


def test_dynamic_takes_example_inputs_alone(tmp_path):
    conf = PostTrainingQuantConfig(approach="dynamic", example_inputs=(X[:2] / 100, GATE[:2]))
    result = quantization.fit(Net(), conf)
    assert weight_formats(result, tmp_path) == {"body": "int8", "head": "int8"}
    assert 0 < error(result) < 0.001


def test_a_module_that_is_evaluated_as_by_a_trainer_keeps_its_loss_and_signature():
    class WithLoss(Net):
        config = "the original's"

        def forward(self, x, gate=None, labels=None, **options):
            output = super().forward(x, gate)
            loss = {} if labels is None else {"loss": torch.nn.functional.cross_entropy(output["logits"], labels)}
            return {**loss, **output}

    def eval_func(model):
        return model(**batch, num_items_in_batch=torch.tensor(12))["loss"].item()

    batch = {"x": X, "gate": GATE, "labels": torch.arange(12) % 4, "token_type_ids": X}
    conf = PostTrainingQuantConfig(excluded_precisions=["bf16"], accuracy_criterion=AccuracyCriterion(False))
    with pytest.warns(UserWarning, match="needs them in every call"):
        model = quantization.fit(WithLoss(), conf, [batch], eval_func=eval_func).model
    assert eval_func(model) == pytest.approx(eval_func(WithLoss()), rel=0.01)
    assert (list(inspect.signature(model.forward).parameters), model.config) == (list(batch)[:3], WithLoss.config)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mix_precision.fit(Net(), MixedPrecisionConfig()), "No model .* runs in bf16 on torch-cpu"),
        (lambda: quantization.fit(Net(), PostTrainingQuantConfig(approach="dynamic")), "Give example_inputs"),
        (lambda: quantization.fit(Net(), PostTrainingQuantConfig(approach="weight_only")), "Choose from: dynamic"),
        (lambda: quantization.fit(Net(), PostTrainingQuantConfig(), calib_func=id), "never called the model"),
        (lambda: quantization.fit(Net(), PostTrainingQuantConfig(device="gpu")), "pairs that work are .* ipex on xpu"),
    ],
)
def test_refusals(call, message, monkeypatch):
    monkeypatch.setattr(CPU.runtime, "features", frozenset())
    with pytest.raises(InputError, match=message):
        call()


def test_an_old_checkpoint_is_refused(tmp_path):
    (tmp_path / "best_model.pt").touch()
    with pytest.raises(InputError, match="was not saved by narrowcast"):
        load(tmp_path)
