"""The translation against the reference, the reference against worked values, and the check against planted faults."""

import ast
import copy
import math
from pathlib import Path

import numpy as np
import onnx
import pytest

import narrowcast.tools.onednn
from narrowcast.runtimes.ort.runtime import OrtRuntime
from narrowcast.runtimes.registry import TARGETS
from narrowcast.tools.onednn import running
from narrowcast.tools.onednn.dtypes import NUMPY
from narrowcast.tools.onednn.flags import Rewrites
from narrowcast.tools.onednn.kinds import BINARY, KINDS, REDUCTIONS, UNARY
from narrowcast.tools.onednn.reading import read_case
from narrowcast.tools.onednn.reference import noisy, products
from narrowcast.tools.onednn.reference.evaluation import evaluate
from narrowcast.tools.onednn.rewriting import rewrite_case

from faulty import on_ort
from graph_cases import COMPRESSED, QUANTIZED, attention, op, states, write
from in_process import run_workers_here

NCX = {"data_format": "NCX"}
PADDED = {"strides": [2, 1], "pads_begin": [1, 0], "pads_end": [0, 2]}
PARAMETERS = {"alpha": 0.3, "beta": 0.6, "min": -0.5, "max": 1.5}
CAUSAL = (
    op("GenIndex", "0[2x9x6]", "1:s32", axis=-2),
    op("GenIndex", "0", "2:s32", axis=2),
    op("Add", "1 3:s32[]", "4:s32"),
    op("Subtract", "4 5:s32[]", "6:s32"),
    op("GreaterEqual", "6 2", "7:boolean"),
    op("Select", "7 0 8[1]", "9"),
    op("SoftMax", "9", "10 11", axis=-1, mode="inf_as_zero"),
)
FLOAT_OPS = [
    *(op(kind, "0[4x33]", "1", **{n: v for n, v in PARAMETERS.items() if n in UNARY[kind].attrs}) for kind in UNARY),
    *(op(kind, "0[3x1x5] 1[4x5]", "2:boolean" if kind == "GreaterEqual" else "2") for kind in BINARY),
    *(op(kind, "0[3x4x5]", "1", axes=[-1, 0], keep_dims=len(kind) % 2 == 0) for kind in REDUCTIONS),
    op("GELU", "0[64]", "1", mode="gelu_tanh"),
    op("Select", "0:boolean[4x1] 1[] 2[3x4x5]", "3"),
    op("GenIndex", "0[3x4x5]", "1:s32", axis=1),
    op("SoftMax", "0[3x4x5]", "1 2"),
    op("LogSoftmax", "0[3x4x5]", "1"),
    op("Dropout", "0[5x900] 1:s64[] 2:s64[] 3[]", "4"),
    op("Reorder", "0[3x4]", "1"),
    op("StaticReshape", "0[3x4x5]", "1", shape=[0, -1, 2], special_zero=True),
    op("StaticTranspose", "0[3x4x5]", "1", order=[]),
    op("StaticTranspose", "0[3x4x5]", "1", order=[-1, 0, 1]),
    op("Concat", "0[2x3] 1[2x0] 2[2x4]", "3", axis=-1),
    op("MatMul", "0[2x1x7x3] 1[4x5x7] 2[5]", "3", transpose_a=True, transpose_b=True),
    op("MatMul", "0[7] 1[2x7x5]", "2"),
    op("MatMul", "0[7] 1[7]", "2", transpose_a=True),
    op("BiasAdd", "0[2x3x3] 1[3]", "2", **NCX),
    op("PReLU", "0[2x3x3] 1[3]", "2", **NCX),
    op("PReLU", "0[2x3x3] 1[3]", "2", per_channel_broadcast=False, **NCX),
    op("Convolution", "0[2x7x8x4] 1[3x2x2x6] 2[6]", "3", groups=2, dilations=[1, 2], **PADDED),
    op("Convolution", "0[1x3x8] 1[4x3x3]!", "2", strides=[2], auto_pad="SAME_LOWER", weights_format="OIX", **NCX),
    op("Convolution", "0[1x4x5x6x2] 1[2x2x2x2x3]", "2", auto_pad="SAME_UPPER", dilations=[3, 1, 1]),
    op("ConvTranspose", "0[2x4x5x4] 1[3x2x3x4] 2[6]", "3", groups=2, output_padding=[1, 0], **PADDED),
    op("ConvTranspose", "0[1x3x5] 1[3x2x3]", "2", strides=[2], auto_pad="SAME_UPPER", weights_format="IOX", **NCX),
    op("MaxPool", "0[2x7x8x3]", "1", kernel=[3, 2], dilations=[1, 2], rounding_type="ceil", **PADDED),
    op("AvgPool", "0[2x3x7x8]", "1", kernel=[3, 3], exclude_pad=False, rounding_type="ceil", **PADDED, **NCX),
    op("AvgPool", "0[2x9x3]", "1", kernel=[3], exclude_pad=True, strides=[2], pads_begin=[1], pads_end=[-1]),
    op("LayerNorm", "0[3x4x5] 1[20] 2[20]", "3 4 5", begin_norm_axis=1),
    op("LayerNorm", "0[3x8]", "1", use_affine=False, keep_stats=False, epsilon=0.5),
    op("RMSNorm", "0[3x8] 1[8]", "2"),
    op("GroupNorm", "0[2x5x6] 1[6] 2[6]", "3 4 5", groups=3),
    op("GroupNorm", "0[2x6x3x2] 1[6] 2[6]", "3", groups=2, keep_stats=False, **NCX),
    op("BatchNormInference", "0[2x5x3] 1[3] 2[3] 3[3] 4[3]", "5", epsilon=0.1),
    op("BatchNormForwardTraining", "0[4x3x5] 1[3] 2[3] 3[3] 4[3]", "5 6 7 8 9", epsilon=0.1, momentum=0.9, **NCX),
    op("Interpolate", "0[2x12x5x3]", "1", mode="nearest", sizes=[7, 9]),
    op("Interpolate", "0[2x3x21]", "1", mode="nearest", scales=[0.81], **NCX),
    op("Interpolate", "0[1x2x3x5x7]", "1", mode="trilinear", scales=[1.7, 0.7, 2.0], **NCX),
]
TYPED_OPS = [
    op("TypeCast", "0[64]", "1:bf16"),
    op("TypeCast", "0:f16[64]", "1"),
    *(op("Quantize", "0[8x32]", f"1:{dtype}", scales=[0.3], zps=[3]) for dtype in ("s8", "u8", "s4", "u4")),
    *(op("Quantize", "0[8x32]", f"1:{dtype}", scales=[0.3]) for dtype in ("f8_e4m3", "f8_e5m2")),
    op("Quantize", "0[4x3x8]", "1:s8", scales=[0.3, 1.0], zps=[2, -4], qtype="per_channel"),
    *(op("Dequantize", f"0:{dtype}[8x32]", "1", scales=[0.3]) for dtype in ("s8", "u4", "f8_e4m3", "f8_e5m2")),
    op("Dequantize", "0:s8[4x3x8]", "1:bf16", scales=[0.3, 1.0], zps=[200], qtype="per_channel", axis=0),
    op("DynamicQuantize", "0[4x3x8] 1[3] 2:s32[3]", "3:u8", qtype="per_channel"),
    op("DynamicDequantize", "0:u8[4x8] 1[1]", "2"),
    op("DynamicDequantize", "0:u4[4x6] 1:bf16[2x2] 2:u8[2x2]", "3:bf16", qtype="per_group", group_shape=[2, 3]),
]


@pytest.fixture(autouse=True)
def _in_this_process(monkeypatch):
    run_workers_here(monkeypatch)


def test_every_kind_is_tried():
    assert {kind for kind, *_ in FLOAT_OPS + TYPED_OPS} == KINDS.keys() - {"End"}


def test_each_op_passes_in_each_float_type(cli, target):
    cases = [write(f"{number}.json", one) for number, one in enumerate(FLOAT_OPS)]
    cases += [write("causal.json", *CAUSAL), write("attention.json", *attention())]
    dtypes = ["f32", "bf16", "f16"] if target.name == "ort-cpu" else ["f32"]  # OpenVINO is slow to load a model
    status, out, _ = cli("graph", "--target", target.name, f"--dt={','.join(dtypes)}", *cases)
    assert (status, states(out)) == (0, ["PASSED"] * len(dtypes) * len(cases)), out


def test_casts_and_quantizers_pass(cli, target):
    misrounded = () if target.name == "ort-cpu" else ("1:bf16", "1:f8_e4m3", "1:f8_e5m2")  # by OpenVINO's Convert
    graphs = [*([one] for one in TYPED_OPS if one[2][0] not in misrounded), COMPRESSED, QUANTIZED]
    cases = [write(f"{number}.json", *ops) for number, ops in enumerate(graphs)]
    status, out, _ = cli("graph", "--target", target.name, "--save", "saved", *cases)
    assert (status, states(out)) == (0, ["PASSED"] * len(cases)), out
    for model in Path("saved").glob("*/model.onnx"):
        onnx.checker.check_model(model, full_check=True)


def test_the_reference_is_the_same_in_small_blocks(cli, monkeypatch):
    monkeypatch.setattr(noisy.blocks, "__defaults__", ((), 7))
    monkeypatch.setattr(products, "BLOCK", 1)
    cases = [write(f"{number}.json", one) for number, one in enumerate(FLOAT_OPS + TYPED_OPS)]
    cases.append(write("wide.json", op("MatMul", "0[2x130x3] 1[3x130]", "2")))
    assert states(cli("graph", *cases)[1]) == ["PASSED"] * len(cases)


def test_patterns_that_onnx_runtime_would_fuse_wrongly_pass(cli):
    relu = op("ReLU", "0[8x8]", "1"), op("Quantize", "1", "2:f8_e4m3", scales=[1.0])
    transposed = (
        op("Dequantize", "0:s8[1x4x4x3]", "1", scales=[1.0]),
        op("BatchNormInference", "1 2[3]! 3[3]! 4[3]! 5[3]!", "6"),
        op("Quantize", "6", "7:s8", scales=[1.0]),
    )
    keys = op("Dequantize", "0:f8_e4m3[2x4x8]", "1", scales=[1.0]), op("MatMul", "2[2x4x8] 1", "3", transpose_b=True)
    cases = write("relu.json", *relu), write("transposed.json", *transposed), write("keys.json", *keys)
    assert states(cli("graph", *cases)[1]) == ["PASSED"] * 3


def test_empty_tensors_pass(cli):
    conv = write("conv.json", op("Convolution", "0[0x4x4x2] 1[1x1x2x2]", "2"), op("SoftMax", "2", "3"))
    add = write("add.json", op("Add", "0[2x0] 1[2x1]", "2"))
    assert states(cli("graph", "--dt=f32,bf16", conv, add)[1]) == ["PASSED"] * 4


INF = math.inf
WORKED = [
    (op("Quantize", "0[5]", "1:s8", scales=[0.3], zps=[1]), [[0.25, 0.75, -0.25, 99, -99]], [2, 2, 0, 127, -128]),
    (op("Quantize", "0[3]", "1:f8_e4m3", scales=[1.0]), [[17, 19, 1000]], [16, 20, 448]),
    (
        op("Dequantize", "0:u8[3]", "1", scales=[1.0, 3.0], zps=[5], qtype="per_channel", axis=0),
        [[7, 7, 7]],
        [2, 28, 7],
    ),
    (
        op("DynamicDequantize", "0:s4[4] 1[2] 2:s4[2]", "3", qtype="per_group", group_shape=[2]),
        [[1, 2, 3, 4], [10, 100], [1, -1]],
        [0, 10, 400, 500],
    ),
    (op("Round", "0[3]", "1"), [[0.5, 1.5, -2.5]], [0, 2, -2]),
    (op("GELU", "0[2]", "1"), [[1, -2]], [0.8413447461, -0.0455002639]),
    (op("SoftMax", "0[2x2]", "1", mode="inf_as_zero"), [[[-INF, -INF], [0, math.log(3)]]], [[0, 0], [0.25, 0.75]]),
    (op("SoftMax", "0[1x2]", "1"), [[[-INF, -INF]]], [[math.nan] * 2]),
    (op("Convolution", "0[1x3x1] 1[2x1x1]", "2", auto_pad="SAME_UPPER"), [[1, 2, 3], [1, 10]], [21, 32, 3]),
    (op("Convolution", "0[1x3x1] 1[2x1x1]", "2", auto_pad="SAME_LOWER"), [[1, 2, 3], [1, 10]], [10, 21, 32]),
    (
        op("ConvTranspose", "0[1x2x1] 1[3x1x1]", "2", strides=[2], pads_begin=[1], output_padding=[1]),
        [[1, 2], [1, 10, 100]],
        [10, 102, 20, 200, 0],
    ),
    (op("AvgPool", "0[1x3x1]", "1", kernel=[2], pads_begin=[1], exclude_pad=True), [[2, 4, 8]], [2, 3, 6]),
    (op("AvgPool", "0[1x3x1]", "1", kernel=[2], pads_begin=[1], exclude_pad=False), [[2, 4, 8]], [1, 3, 6]),
    (op("MaxPool", "0[1x3x1]", "1", kernel=[2], strides=[2], rounding_type="ceil"), [[-1, -2, -3]], [-1, -3]),
    (op("Interpolate", "0[1x4x1]", "1", mode="nearest", sizes=[2]), [[1, 2, 3, 4]], [2, 4]),
    (op("Interpolate", "0[1x2x1]", "1", mode="linear", scales=[2.0]), [[0, 4]], [0, 1, 3, 4]),
    (op("LayerNorm", "0[2] 1[2] 2[2]", "3", epsilon=3.0), [[1, 3], [2, 4], [10, 20]], [9, 22]),
    (op("BatchNormInference", "0[1x1] 1[1] 2[1] 3[1] 4[1]", "5", epsilon=1.0), [[7], [5], [1], [3], [3]], [11]),
]


@pytest.mark.parametrize(("one", "given", "expected"), WORKED, ids=[one[0] for one, _, _ in WORKED])
def test_worked_values(cli, monkeypatch, one, given, expected):
    flag = write("case.json", one)
    case, _ = rewrite_case(read_case(Path("case.json")), Rewrites())
    inputs = {t: np.reshape(v, case.shape(t)).astype(NUMPY[case.dtype(t)]) for t, v in enumerate(given)}
    monkeypatch.setattr(running, "fill_inputs", lambda case: inputs)
    status, _, _ = cli("graph", "--save", "saved", flag)
    [reference], [ran] = evaluate(case, inputs).values(), np.load("saved/0/outputs.npz").values()
    assert status == 0
    for values in (reference.values, ran):
        np.testing.assert_allclose(values.ravel(), np.ravel(expected), rtol=1e-5)


def test_dropout_drops_its_share_and_scales_the_rest(cli):
    cli("graph", "--save", "saved", write("case.json", op("Dropout", "0[200x300] 1:s64[] 2:s64[] 3[]", "4")))
    inputs, y = np.load("saved/0/inputs.npz"), np.load("saved/0/outputs.npz")["4"]
    dropped, chance = y == 0, inputs["3"]
    assert dropped.mean() == pytest.approx(chance, abs=0.01)
    assert (dropped[:, 1:] & dropped[:, :-1]).mean() == pytest.approx(chance**2, abs=0.01)
    np.testing.assert_allclose(y[~dropped], inputs["0"][~dropped] / (1 - chance), rtol=1e-6)


def attribute(id, name, change):
    def plant(case, inputs):
        [attrs] = (op.attrs for op in case.ops if op.id == id)
        attrs[name] = [change(value) for value in attrs[name]] if isinstance(attrs[name], list) else change(attrs[name])

    return plant


def values(tensor, change):
    def plant(case, inputs):
        inputs[tensor] = np.asarray(change(inputs[tensor].astype(np.float32))).astype(inputs[tensor].dtype)

    return plant


FAULTS = {
    "a scale 0.01% off in f32": (attention(), values(3, lambda scale: scale * 1.0001)),
    "a scale 2% off in f16": (attention("f16"), values(3, lambda scale: scale * 1.02)),
    "a scale 10% off in bf16": (attention("bf16"), values(3, lambda scale: scale * 1.1)),
    "a weight's scale 5% off": (QUANTIZED, attribute(1, "scales", lambda scale: scale * 1.05)),
    "an output's scale 5% off": (QUANTIZED, attribute(6, "scales", lambda scale: scale * 1.05)),
    "a group's scale 2% off": (COMPRESSED, values(1, lambda scale: scale * 1.02)),
    "a swapped transpose in bf16": (attention("bf16"), attribute(0, "transpose_b", lambda swap: not swap)),
    "a swapped transpose of codes": (QUANTIZED, attribute(4, "transpose_b", lambda swap: not swap)),
    "an input's zero point off by one": (QUANTIZED, attribute(0, "zps", lambda zero: zero + 1)),
    "an output's zero point off by one": (QUANTIZED, attribute(6, "zps", lambda zero: zero - 1)),
    "a group's zero point off by one": (COMPRESSED, values(2, lambda zero: zero + 1)),
    "a cast that is one step off": (TYPED_OPS[:1], values(0, lambda x: x * (1 + 2**-11))),
    "a NaN": (attention(), values(5, lambda mask: mask * np.nan)),
}


@pytest.mark.parametrize(("ops", "plant"), FAULTS.values(), ids=FAULTS)
def test_a_fault_in_the_model_is_caught(cli, monkeypatch, ops, plant):
    flag, translate = write("case.json", *ops), running.translate
    assert states(cli("graph", flag)[1]) == ["PASSED"]

    def faulty(case, inputs, target):
        plant(case := copy.deepcopy(case), inputs := dict(inputs))
        return translate(case, inputs, target)

    monkeypatch.setattr(running, "translate", faulty)
    status, out, _ = cli("graph", flag)
    assert (status, states(out)) == (1, ["FAILED"])
    assert "(errors:" in out
    assert "failed:1" in out


def test_ties_may_fall_either_way_in_a_long_sum(cli):
    ops = (
        op("SoftMax", "0:bf16[512x64]", "1:bf16"),
        op("Quantize", "1", "2:u8", scales=[0.005]),
        op("Dequantize", "2", "3", scales=[0.005]),
        op("MatMul", "3 4[64x64]", "5"),
    )
    assert states(cli("graph", write("case.json", *ops))[1]) == ["PASSED"]


def test_a_result_of_zeros_is_mistrusted(cli):
    flag = write("case.json", op("Subtract", "0[64] 0", "1"))
    status, out, _ = cli("graph", flag, write("clamp.json", op("Clamp", "0[64]", "1", min=0.0, max=0.0)))
    assert (status, states(out)) == (0, ["MISTRUSTED", "PASSED"])
    assert "mistrusted:1" in out


def test_a_widened_op_is_rounded_at_each_tensor_and_says_so(cli):
    flag = write("case.json", op("Square", "0[256]", "1"), op("Sqrt", "1", "2"))
    _, out, _ = cli("graph", "--save", "saved", "--dt=1:bf16,1:f16", flag)
    for number, dtype in enumerate(("bf16", "f16")):
        x, y = np.load(f"saved/{number}/inputs.npz")["0"], np.load(f"saved/{number}/outputs.npz")["2"]
        np.testing.assert_allclose(y, np.sqrt((x * x).astype(NUMPY[dtype]).astype(np.float32)), rtol=1e-6)
        assert f"in run {number}, Square, Sqrt computed wider than {dtype}, with f32 kernels, and rounded" in out


def test_a_target_with_the_kernel_gets_the_narrow_op(cli, monkeypatch):
    class HasHalves(OrtRuntime):
        def float_note(self, format):
            return ""

    monkeypatch.setitem(TARGETS, "ort-cpu", on_ort(HasHalves))
    _, out, _ = cli("graph", "--save", "saved", "--dt=f16,bf16", write("case.json", op("MatMul", "0[4x8] 1[8x4]", "2")))
    assert states(out) == ["PASSED"] * 2
    assert [node.op_type for node in onnx.load("saved/0/model.onnx").graph.node] == ["MatMul"]
    assert "in run 0" not in out
    assert "in run 1, MatMul computed wider than bf16" in out


def test_the_reference_and_the_translation_share_only_the_case():
    def imports(package):
        files = (Path(narrowcast.tools.onednn.__file__).parent / package).glob("*.py")
        nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
        return {node.module for node in nodes if isinstance(node, ast.ImportFrom) and "narrowcast" in node.module}

    shared = imports("reference") & imports("translation")
    assert shared == {f"narrowcast.tools.onednn.{name}" for name in ("case", "dtypes", "kinds")}
