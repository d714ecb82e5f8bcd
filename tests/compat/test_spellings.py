"""What Neural Compressor 2.6 accepts is accepted, and what it keeps in f32 stays there."""

import numpy as np
import onnx
import pytest

from narrowcast.compat import MixedPrecisionConfig, PostTrainingQuantConfig, quantization
from narrowcast.compat._backends import ONNX, target_for
from narrowcast.compat.config import BenchmarkConfig
from narrowcast.compat.data import DataLoader
from narrowcast.compat.metric import METRICS
from narrowcast.compat.utils.constant import FP32, INT8_SYM_MINMAX_PERTENSOR

from graphs import mlp, normal
from in_process import run_workers_here

pytestmark = [pytest.mark.usefixtures("stopwatch"), pytest.mark.workers]

FIRST, SECOND, LAST = (64, 128), (128, 128), (16, 128)


@pytest.fixture(autouse=True)
def in_one_process(monkeypatch):
    run_workers_here(monkeypatch)


def matrices(**settings):
    loader = DataLoader("onnxruntime", [(row, 0) for row in normal(20, 64)], 2)
    model = quantization.fit(mlp(), PostTrainingQuantConfig(**settings), loader).model
    arrays = map(onnx.numpy_helper.to_array, model.graph.initializer)
    return {tuple(sorted(array.shape)): array for array in arrays if array.ndim > 1}


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ({"second_node": {"weight": {"dtype": ["int8", "fp32"]}}}, SECOND),
        ({"second_node": {"activation": {"dtype": ["uint8", "fp32"]}}}, SECOND),
        ({"first.*": FP32}, FIRST),
        ({"y_node_MatMul": FP32}, LAST),
    ],
)
def test_a_layer_that_the_old_release_keeps_stays_in_f32(rules, kept):
    assert {shape for shape, array in matrices(op_name_dict=rules).items() if array.dtype == np.float32} == {kept}


def test_by_default_the_weights_cannot_saturate_on_any_cpu():
    found = matrices(approach="post_training_static_quant", model_name="mlp")
    assert {np.abs(array).max() for array in found.values()} == {63}


def test_a_constant_sets_one_part_of_a_rule():
    weights = matrices(op_name_dict={"second_node": {"weight": INT8_SYM_MINMAX_PERTENSOR}}, quant_format="QDQ")
    assert np.mean(np.abs(weights[SECOND]).max(axis=0) == 63) < 0.1 < np.mean(np.abs(weights[FIRST]).max(axis=0) == 63)


@pytest.mark.parametrize(("backend", "name"), [("onnxrt_cuda_ep", "ort-cuda"), ("onnxrt_trt_ep", "ort-tensorrt")])
def test_a_provider_implies_its_device(backend, name, monkeypatch):
    monkeypatch.setattr("narrowcast.compat._backends.find_target", lambda name, *_: name)
    conf = PostTrainingQuantConfig(backend=backend)
    assert target_for(ONNX, conf.backend, conf.device) == name


def test_the_old_names_of_settings():
    assert PostTrainingQuantConfig(approach="post_training_dynamic_quant").approach == "dynamic"
    assert MixedPrecisionConfig(precision="fp16", model_name="m").precisions == "fp16"
    assert BenchmarkConfig(model_name="m").model_name == "m"
    metric = METRICS("onnxrt_qlinearops")["topk"](k=1)
    metric.update(np.eye(4), [0, 1, 2, 0])
    assert metric.result() == 0.75


def test_a_loader_shuffles_for_pytorch_alone_and_can_drop_a_short_batch():
    numbers = list(range(50))
    shuffled = [int(batch) for batch in DataLoader("pytorch", numbers, shuffle=True)]
    assert sorted(shuffled) == numbers != shuffled
    with pytest.warns(UserWarning, match="shuffle"):
        loader = DataLoader("onnxruntime", numbers, 8, shuffle=True, last_batch="discard")
    assert (len(loader), np.concatenate(list(loader)).tolist()) == (6, numbers[:48])
