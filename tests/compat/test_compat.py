"""Scripts for Neural Compressor 2.x, on ONNX models. Results are checked on a plain InferenceSession."""

import random
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

from narrowcast import InputError
from narrowcast.compat import (
    Metric,
    MixedPrecisionConfig,
    PostTrainingQuantConfig,
    mix_precision,
    quantization,
    set_random_seed,
    set_resume_from,
    set_workspace,
)
from narrowcast.compat.config import AccuracyCriterion, TuningCriterion
from narrowcast.compat.data import DataLoader
from narrowcast.runtimes.ort.providers import OrtProvider
from narrowcast.runtimes.registry import TARGETS

from faulty import unprobed
from graphs import convnet, encoder, encoder_feeds, error_energy, mlp, normal, ops, saved
from in_process import run_workers_here

pytestmark = [
    pytest.mark.usefixtures("stopwatch"),
    pytest.mark.workers,
    pytest.mark.filterwarnings("error::UserWarning"),
]

FP32 = {"weight": {"dtype": ["fp32"]}, "activation": {"dtype": ["fp32"]}}
INT8 = {"weight": {"dtype": ["int8"]}, "activation": {"dtype": ["uint8"]}}
ROWS = normal(40, 64, seed=1)
IMAGES = normal(12, 3, 12, 16)


@pytest.fixture(autouse=True)
def in_one_process(monkeypatch):
    run_workers_here(monkeypatch)


def plain(model, **feeds):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"]).run(None, feeds)


def loader(rows=ROWS, labels=None, batch_size=2):
    samples = [(row, 0 if labels is None else labels[place]) for place, row in enumerate(rows)]
    return DataLoader("onnxruntime", samples, batch_size)


def quantized(model=None, rows=ROWS, **settings):
    return quantization.fit(model or mlp(), PostTrainingQuantConfig(**settings), loader(rows)).model


def weights(model):
    """The type of each matrix or filter, by its shape."""
    arrays = map(onnx.numpy_helper.to_array, model.graph.initializer)
    return {tuple(sorted(array.shape)): array.dtype.name for array in arrays if array.ndim > 1}


def constants(model, op, position):
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    return [arrays[node.input[position]] for node in model.graph.node if node.op_type == op]


def scripted(*scores):
    """An eval_func that gives these scores in turn, then the last again. It keeps the models that it got."""

    def eval_func(model):
        eval_func.models.append(model)
        return scores[min(len(eval_func.models), len(scores)) - 1]

    eval_func.models = []
    return eval_func


@pytest.mark.parametrize(
    ("form", "present", "absent"),
    [("default", "QLinearConv", "Conv"), ("QOperator", "QLinearConv", "Conv"), ("QDQ", "Conv", "QLinearConv")],
)
def test_each_form_is_right_on_a_plain_session(form, present, absent, tmp_path):
    source = saved(convnet(), tmp_path / "float.onnx")
    result = quantization.fit(str(source), PostTrainingQuantConfig(quant_format=form), loader(IMAGES))
    result.save(file := tmp_path / "new" / "int8.onnx")
    counts = ops(onnx.load(file))
    assert (counts[present], counts[absent]) == (4, 0)
    assert min(counts["QuantizeLinear"], counts["DequantizeLinear"]) >= (5 if form == "QDQ" else 1)
    assert set(weights(onnx.load(file)).values()) == {"int8"}
    unseen = normal(4, 3, 12, 16)
    assert 0 < error_energy(plain(source, image=unseen), plain(file, image=unseen)) < 0.01


def test_eval_func_gets_the_float_model_and_then_the_one_that_is_returned():
    eval_func = scripted(1.0, 0.99)
    result = quantization.fit(mlp(), PostTrainingQuantConfig(), loader(), eval_func=eval_func)
    assert eval_func.models == [mlp(), result.model]


def test_layers_go_back_to_float_until_the_criterion_is_met():
    def eval_func(model):
        return 1.0 if Counter(weights(model).values())["int8"] < 3 else 0.98

    result = quantization.fit(mlp(), PostTrainingQuantConfig(quant_format="QDQ"), loader(), eval_func=eval_func)
    assert set(weights(result.model).values()) == {"int8", "float32"}


def test_none_comes_back_after_max_trials(capsys):
    eval_func, conf = scripted(1.0, 0.9), PostTrainingQuantConfig(tuning_criterion=TuningCriterion(max_trials=2))
    assert quantization.fit(mlp(), conf, loader(), eval_func=eval_func) is None
    assert len(eval_func.models) == 3
    assert "scores 0.9 against 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("criterion", "score", "passes"),
    [
        (AccuracyCriterion(criterion="absolute", tolerable_loss=0.5), 9.4, False),
        (AccuracyCriterion(criterion="relative", tolerable_loss=0.5), 9.4, True),
        (AccuracyCriterion(higher_is_better=False), 10.2, False),
        (AccuracyCriterion(higher_is_better=False), 5.0, True),
    ],
)
def test_the_accuracy_criterion_decides(criterion, score, passes):
    conf = PostTrainingQuantConfig(accuracy_criterion=criterion, tuning_criterion=TuningCriterion(max_trials=1))
    assert (quantization.fit(mlp(), conf, loader(), eval_func=scripted(10.0, score)) is not None) == passes


@pytest.mark.parametrize("error", [KeyError("a bug in the script"), KeyboardInterrupt(), SystemExit(3)])
def test_what_eval_func_raises_on_a_candidate_reaches_the_script(error):
    def eval_func(model):
        if model != mlp():
            raise error
        return 1.0

    with pytest.raises(type(error)):
        quantization.fit(mlp(), PostTrainingQuantConfig(), loader(), eval_func=eval_func)


def test_a_metric_scores_the_eval_dataloader(capsys):
    labels = plain(mlp(), x=ROWS)[0].argmax(axis=1)
    labels[:10] = (labels[:10] + 8) % 16
    conf = PostTrainingQuantConfig(accuracy_criterion=AccuracyCriterion(tolerable_loss=0.2))
    batches = loader(labels=labels, batch_size=3)
    result = quantization.fit(mlp(), conf, batches, eval_dataloader=batches, eval_metric=Metric("topk", k=1))
    score = np.mean(plain(result.model, x=ROWS)[0].argmax(axis=1) == labels)
    assert f"It scores {score:g}, and the float model 0.75." in capsys.readouterr().err


def test_an_error_can_be_taken_from_the_float_models_own_outputs(capsys):
    conf = PostTrainingQuantConfig(accuracy_criterion=AccuracyCriterion(criterion="absolute", tolerable_loss=1.0))
    with pytest.warns(UserWarning, match="lower is better"):
        result = quantization.fit(mlp(), conf, eval_dataloader=loader(), eval_metric={"MAE": {"compare_label": False}})
    score = float(capsys.readouterr().err.partition("It scores ")[2].partition(",")[0])
    assert score == pytest.approx(np.abs(plain(mlp(), x=ROWS)[0] - plain(result.model, x=ROWS)[0]).mean(), rel=1e-3)


@pytest.mark.parametrize(
    "spell",
    [
        lambda feeds: (feeds, 7),
        lambda feeds: ([feeds["input_ids"], feeds["attention_mask"]], 7),
        lambda feeds: {**feeds, "labels": 7},
    ],
)
def test_a_scripts_own_metric_gets_the_outputs_and_labels_of_any_kind_of_batch(spell):
    seen = []

    class Own:
        def reset(self):
            pass

        def update(self, preds, labels):
            seen.append((preds, labels))

        def result(self):
            return 1

    [feeds] = encoder_feeds(1)
    conf, batches = PostTrainingQuantConfig(quant_format="QDQ"), [spell(feeds)]
    assert quantization.fit(encoder(), conf, batches, eval_dataloader=batches, eval_metric=Metric("own", Own))
    assert [labels for _, labels in seen] == [7, 7]
    np.testing.assert_allclose(seen[0][0], plain(encoder(), **feeds), atol=1e-5)


@pytest.mark.parametrize("batches", [loader(batch_size=8), [(row, 0) for row in ROWS]])
def test_a_model_with_a_batch_of_one_is_given_single_rows(batches):
    model = mlp()
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 1
    result = quantization.fit(model, PostTrainingQuantConfig(), batches)
    assert error_energy(plain(model, x=ROWS[-1:]), plain(result.model, x=ROWS[-1:])) < 0.01


def test_only_the_sampling_size_is_read_for_calibration():
    rows = np.concatenate([ROWS[:6], 1000 * ROWS[6:]])
    model = quantized(rows=rows, calibration_sampling_size=[2, 5], quant_format="QDQ")
    assert error_energy(plain(mlp(), x=ROWS[:6]), plain(model, x=ROWS[:6])) < 0.01


@pytest.mark.parametrize(
    ("settings", "in_float"),
    [
        ({"op_name_dict": {"sec.*_node": FP32}}, [(128, 128)]),
        ({"op_type_dict": {"Gemm": {"activation": {"dtype": "fp32"}}}}, [(16, 128)]),
        ({"op_type_dict": {".*": FP32}, "op_name_dict": {"y_node": INT8}}, [(64, 128), (128, 128)]),
        ({"recipes": {"first_conv_or_matmul_quantization": False}}, [(64, 128)]),
        ({"recipes": {"last_conv_or_matmul_quantization": False}}, [(16, 128)]),
    ],
)
def test_layers_stay_in_float_as_asked(settings, in_float):
    assert sorted(shape for shape, kind in weights(quantized(**settings)).items() if kind == "float32") == in_float


def test_a_model_with_every_layer_excluded_gives_none():
    assert quantization.fit(mlp(), PostTrainingQuantConfig(op_type_dict={".*": FP32}), loader()) is None


def test_scheme_granularity_algorithm_and_range_reach_the_file():
    rule = {"weight": {"granularity": "per_tensor"}, "activation": {"scheme": ["sym"], "algorithm": ["minmax"]}}
    settings = {"quant_format": "QDQ", "reduce_range": True, "recipes": {"smooth_quant": False}}
    model = quantized(op_name_dict={"first_node": rule}, **settings)
    zero_points = constants(model, "QuantizeLinear", 2)
    assert [point.dtype.name for point in zero_points] == ["int8", "uint8", "uint8"]
    assert zero_points[0] == 0
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    matrices = {
        arrays[node.input[0]].shape: (np.abs(arrays[node.input[0]]).max(), len(np.unique(arrays[node.input[1]])))
        for node in model.graph.node
        if node.op_type == "DequantizeLinear" and np.ndim(arrays.get(node.input[0])) == 2
    }
    assert matrices == {(64, 128): (63, 1), (128, 128): (63, 128), (128, 16): (63, 16)}


def test_smooth_quant_takes_its_alpha():
    rows, recipes = ROWS * np.geomspace(1, 8, 64), {"smooth_quant": True, "smooth_quant_args": {"alpha": 0.9}}
    [factors] = [a for a in constants(quantized(rows=rows, recipes=recipes), "Mul", 1) if a.size == 64]
    # SmoothQuant divides each channel by its range to the power alpha.
    slope = np.polyfit(np.log(np.ptp(rows, axis=0)), np.log(factors), 1)[0]
    assert slope == pytest.approx(-0.9, abs=0.04)


def test_dynamic_needs_no_data():
    model = quantization.fit(mlp(), PostTrainingQuantConfig(approach="dynamic")).model
    assert ops(model)["DynamicQuantizeMatMul"] == 3
    assert error_energy(plain(mlp(), x=500 * ROWS), plain(model, x=500 * ROWS)) < 0.01


@pytest.mark.parametrize(
    ("weight", "batches", "bits", "block"),
    [
        ({}, None, 4, 32),
        ({"bits": 8, "group_size": 64, "algorithm": "RTN"}, None, 8, 64),
        ({"bits": 4, "group_size": 16, "scheme": "asym", "algorithm": "GPTQ"}, loader(), 4, 16),
    ],
)
def test_weight_only(weight, batches, bits, block):
    conf = PostTrainingQuantConfig(approach="weight_only", op_type_dict={".*": {"weight": weight}})
    model = quantization.fit(mlp(), conf, batches).model
    packed = [{a.name: a.i for a in node.attribute} for node in model.graph.node if node.op_type == "MatMulNBits"]
    assert [(settings["bits"], settings["block_size"]) for settings in packed] == [(bits, block)] * 3
    assert error_energy(plain(mlp(), x=ROWS), plain(model, x=ROWS)) < (0.05 if bits == 4 else 0.001)


def test_each_argument_without_effect_gets_one_warning_at_the_scripts_line():
    conf = PostTrainingQuantConfig(
        domain="cv",
        inputs=["x"],
        quant_level=1,
        recipes={"gemm_to_matmul": False},
        op_type_dict={"LSTM": FP32, "MatMul": {"weight": {"scheme": "asym"}}},
        tuning_criterion=TuningCriterion(strategy="mse"),
    )
    with pytest.warns(UserWarning, match="has no effect") as caught:
        quantization.fit(mlp(), conf, loader(), calib_func=print)
    words = ["domain", "inputs", "quant_level", "gemm_to_matmul", "'LSTM'", "'asym'", "strategy", "calib_func"]
    assert [sum(word in str(warning.message) for warning in caught) for word in words] == [1] * len(caught)
    assert {warning.filename for warning in caught} == {__file__}


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"backend": "ipex"}, {}, "cannot run ONNX models. The pairs that work are default on cpu, onnxrt_dnnl_ep on"),
        ({}, {"calib_dataloader": None}, "Static quantization needs samples"),
        ({}, {"calib_dataloader": []}, "calib_dataloader yields no batch"),
        ({}, {"calib_dataloader": loader(IMAGES)}, r"the model takes x float32\[batch, 64\]"),
        ({}, {"eval_metric": Metric("topk")}, "go together"),
        ({}, {"eval_dataloader": loader(), "eval_metric": "topk"}, "is no metric"),
        ({}, {"eval_func": lambda model: None}, "must return one finite number"),
        ({"approach": "dynamic", "recipes": {"smooth_quant": True}}, {"calib_dataloader": None}, "works from samples"),
    ],
)
def test_bad_arguments(settings, arguments, message):
    with pytest.raises(InputError, match=message):
        quantization.fit(mlp(), PostTrainingQuantConfig(**settings), **{"calib_dataloader": loader(), **arguments})


def test_a_config_is_checked_again_once_the_script_has_changed_it():
    conf = PostTrainingQuantConfig()
    conf.accuracy_criterion.absolute = -1
    with pytest.raises(InputError, match="tolerable_loss cannot be -1"):
        quantization.fit(mlp(), conf, loader())


def test_an_absent_device_gets_the_cores_error(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    monkeypatch.setitem(TARGETS, "ort-dml", unprobed(TARGETS["ort-dml"]))
    with pytest.raises(InputError, match=r"ort-dml cannot run here.*onnxruntime-directml"):
        quantization.fit(mlp(), PostTrainingQuantConfig(backend="onnxrt_dml_ep", device="npu"), loader())


@pytest.fixture
def mock_devices(monkeypatch):
    """Every provider is here, and is really the CPU's. It computes Q/DQ in float, so that nothing saturates."""

    def open_on_cpu(self, path, options, threads):
        return TARGETS["ort-cpu"].runtime.open(path, self.capabilities.options_on_stand_in(options), threads)

    monkeypatch.setattr(OrtProvider, "absence", lambda self: None)
    monkeypatch.setattr(OrtProvider, "open", open_on_cpu)


@pytest.mark.usefixtures("mock_devices")
def test_an_npu_gets_batches_of_one_and_single_scales(capsys):
    labels = plain(convnet(), image=IMAGES)[0].argmax(axis=1)
    labels[:3] += 1 - 2 * (labels[:3] > 0)
    criterion, batches = AccuracyCriterion(tolerable_loss=0.5), loader(IMAGES, labels, batch_size=5)
    conf = PostTrainingQuantConfig("npu", "onnxrt_dml_ep", quant_format="QDQ", accuracy_criterion=criterion)
    model = quantization.fit(convnet(), conf, batches, eval_dataloader=batches, eval_metric=Metric("Accuracy")).model
    assert "and the float model 0.75." in capsys.readouterr().err
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 1
    assert {scale.size for scale in constants(model, "DequantizeLinear", 1)} == {1}


@pytest.mark.usefixtures("mock_devices")
def test_tensorrt_gets_qdq_whatever_is_asked():
    with pytest.warns(UserWarning, match="quant_format has no effect: on ort-tensorrt this model is QDQ"):
        model = quantized(device="gpu", backend="onnxrt_trt_ep", quant_format="QOperator", excluded_precisions=["fp16"])
    assert [(point.dtype, point) for point in constants(model, "QuantizeLinear", 2)] == [(np.int8, 0)] * 3


@pytest.mark.usefixtures("mock_devices")
def test_fp16_for_a_gpu_is_in_the_file_except_where_excluded():
    conf = MixedPrecisionConfig("gpu", "onnxrt_cuda_ep", "fp16", op_type_dict={"Relu": FP32, "Gemm": FP32})
    model = mix_precision.fit(mlp(), conf, eval_func=scripted(1.0)).model
    assert weights(model) == {(64, 128): "float16", (128, 128): "float16", (16, 128): "float32"}
    types = {value.name: value.type.tensor_type for value in onnx.shape_inference.infer_shapes(model).graph.value_info}
    relus = [types[node.output[0]].elem_type for node in model.graph.node if node.op_type == "Relu"]
    assert relus == [onnx.TensorProto.FLOAT] * 2
    assert 0 < error_energy(plain(mlp(), x=ROWS), plain(model, x=ROWS)) < 1e-5


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_is_refused_where_it_would_run_in_f32(precision):
    with pytest.raises(InputError, match=f"No model .* runs in {precision} on ort-cpu"):
        mix_precision.fit(mlp(), config=MixedPrecisionConfig(precisions=precision))


def test_a_run_is_resumed_only_when_the_script_asks(tmp_path):
    def evaluations():
        quantization.fit(mlp(), PostTrainingQuantConfig(), loader(), eval_func=(eval_func := scripted(1.0)))
        return len(eval_func.models)

    try:
        set_workspace(tmp_path)
        assert [evaluations(), evaluations()] == [2, 2]
        set_resume_from(tmp_path)
        assert evaluations() == 1
    finally:
        set_workspace(None)
        set_resume_from(None)


def test_the_seed_repeats_a_shuffle():
    draws = []
    for _ in range(2):
        set_random_seed(9527)
        draws.append((random.random(), np.random.rand()))
    assert draws[0] == draws[1]
