from dataclasses import replace

import numpy as np
import onnx
import pytest

import narrowcast
from narrowcast.errors import InputError
from narrowcast.formats.format import INT7_WEIGHTS, PAIRED_WEIGHTS
from narrowcast.quantization.quantizer import Quantizer
from narrowcast.runtimes.registry import TARGETS

from building import ORT, Calibrated, recipe_of
from graphs import error_energy, normal, ops, parse, run, saved

FEEDS = [{"x": normal(2, 16, length, seed=length)} for length in range(60, 76)]


def graph(body, channels=16, **weights):
    return parse(f"g (float[n, {channels}, t] x) => (float[n, c, s] y) {{ {body} }}", **weights)


def built(model, folder, feeds=FEEDS, family="qoperator", **changes):
    calibrated = Calibrated(model, feeds, folder)
    plan = calibrated.plan(ORT, replace(recipe_of(ORT, family), **changes))
    return plan, calibrated.build(ORT, plan)


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        ("Conv", (32, 16, 1)),
        ("Conv<pads = [4, 1], dilations = [3], strides = [2]>", (32, 16, 3)),
        ("ConvTranspose<strides = [4], pads = [2, 2]>", (16, 32, 8)),
        ("ConvTranspose<strides = [3], pads = [1, 0]>", (16, 32, 7)),
        ("ConvTranspose<strides = [3]>", (16, 32, 2)),
        ("ConvTranspose<strides = [2]>", (16, 32, 2)),
    ],
)
def test_it_runs_as_a_matmul_with_a_float_result(op, shape, tmp_path):
    model = graph(f"c = {op}(x, w, b)  y = LeakyRelu(c)", w=normal(*shape), b=normal(32))
    plan, file = built(model, tmp_path, pairs=True)
    assert plan.at("c_node", "weight").format == PAIRED_WEIGHTS
    assert ops(onnx.load(file))["MatMulIntegerToFloat"] == 1
    wanted, got = run(model, FEEDS[3]), run(file, FEEDS[3])
    assert wanted[0].shape == got[0].shape and error_energy(wanted, got) < 5e-4


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("c = Conv(x, w)  r = Relu(c)  y = Conv(r, next)", (32, 16, 3)),  # whose integers go on
        ("y = Conv<group = 2>(x, w)", (32, 8, 3)),
        ('y = Conv<auto_pad = "SAME_UPPER">(x, w)', (32, 16, 3)),
        ("y = ConvTranspose<strides = [2], output_padding = [1]>(x, w)", (16, 32, 4)),
        ("y = ConvTranspose<dilations = [2]>(x, w)", (16, 32, 4)),
    ],
)
def test_any_other_stays_a_convolution(body, shape, tmp_path):
    model = graph(body, w=normal(*shape), next=normal(4, 32, 3))
    _, file = built(model, tmp_path, pairs=True)
    assert "MatMulIntegerToFloat" not in ops(onnx.load(file))
    assert error_energy(run(model, FEEDS[3]), run(file, FEEDS[3])) < 2e-3


def test_a_residual_stream_stays_in_float(tmp_path):
    body = "a = Conv(x, first)  l = LeakyRelu(a)  b = Conv<pads = [1, 1]>(l, w)  s = Add(a, b)  y = Tanh(s)"
    model = graph(body, first=normal(32, 16, 1, scale=0.1), w=normal(32, 32, 3, scale=0.1))
    plan, file = built(model, tmp_path, family="qdq", convs_as_matmuls=True)
    assert plan.integer_layers == {"a_node", "b_node"}
    got = ORT.runtime.open(file, dict(plan.options), 1)(FEEDS[3])
    assert error_energy(run(model, FEEDS[3]), got) < 1e-3


@pytest.mark.parametrize("quiet", [32, 6])
def test_quiet_windows_keep_their_bits(tmp_path, quiet):
    model = graph("c = Conv<strides = [2], pads = [1, 0]>(x, w)  y = Relu(c)", 256, w=normal(256, 256, 4))
    loudness = np.repeat(np.float32([1, 1e-3]), [64 - quiet, quiet])
    feeds = [{"x": normal(1, 256, 64, seed=i) * loudness} for i in range(8)]
    _, file = built(model, tmp_path, feeds, row_scales="heavy tails")
    [wanted], [got] = run(model, feeds[0]), run(file, feeds[0])
    last = slice(33 - quiet // 2, None)
    assert wanted.shape == got.shape and error_energy([wanted[..., last]], [got[..., last]]) < 2e-3


def test_paired_weights_are_only_for_the_matmul(tmp_path):
    calibrated = Calibrated(graph("y = Conv(x, w)", w=normal(32, 16, 3)), FEEDS, tmp_path)
    recipe = replace(recipe_of(ORT, "qoperator"), pairs=True)
    assert calibrated.plan(ORT, replace(recipe, convs_as_matmuls=False)).at("y_node", "weight").format == INT7_WEIGHTS
    plan = calibrated.plan(ORT, recipe)
    rounded = tuple((site, plan.at("y_node", "input") if site.role == "output" else c) for site, c in plan.choices)
    with pytest.raises(InputError, match="does not run as a MatMul"):
        Quantizer(calibrated.network).validate(replace(plan, choices=rounded), calibrated.statistics, ORT.capabilities)


def test_a_convolution_that_would_round_for_no_reader_stays_in_float(tmp_path):
    body = "a = Conv(x, w)  l = LeakyRelu(a)  y = Conv(l, last)"
    calibrated = Calibrated(graph(body, w=normal(32, 16, 3), last=normal(1, 32, 3)), FEEDS, tmp_path)
    assert calibrated.plan(ORT, recipe_of(ORT, "qoperator")).integer_layers == {"a_node"}
    assert calibrated.plan(ORT, recipe_of(ORT, "qdq")).integer_layers == {"a_node", "y_node"}


def test_a_transposed_convolution_evens_out_its_channels(tmp_path):
    sizes = np.geomspace(1, 1000, 16, dtype=np.float32)[:, None]
    model = graph("y = ConvTranspose<strides = [2]>(x, w)", w=normal(16, 32, 4) / sizes[..., None])
    feeds = [{"x": feed["x"] * sizes} for feed in FEEDS]
    _, file = built(model, tmp_path, feeds)
    assert error_energy(run(model, feeds[3]), run(file, feeds[3])) < 1e-2


@pytest.mark.parametrize(
    ("target", "runtime"),
    [(None, "ort-cpu"), (None, "openvino-cpu"), ("ort-cpu", "ort-cpu"), ("openvino-cpu", "openvino-cpu")],
)
def test_convert_keeps_the_quiet_channels_that_a_norm_brings_back(target, runtime, tmp_path):
    body = """a = Conv(x, first)  e = InstanceNormalization(a, gain, shift)  b = Conv(e, second)
        l = LeakyRelu(b)  c = Conv<pads = [1, 1]>(l, third)  y = Add(b, c)"""
    model = graph(
        body,
        1,
        first=normal(32, 1, 10) * np.geomspace(0.01, 10, 32, dtype=np.float32)[:, None, None],
        gain=np.ones(32),
        shift=np.zeros(32),
        second=normal(32, 32, 1, scale=0.2),
        third=normal(32, 32, 3, scale=0.1),
    )
    feeds = [{"x": normal(2, 1, 80, seed=seed)} for seed in range(8)]
    narrowcast.convert(saved(model, tmp_path / "float.onnx"), "int8", tmp_path / "int8.onnx", feeds, target)
    got = TARGETS[runtime].runtime.open(tmp_path / "int8.onnx", TARGETS[runtime].capabilities.float_options, 1)(
        feeds[0]
    )
    assert error_energy(run(model, feeds[0]), got) < 2e-3
