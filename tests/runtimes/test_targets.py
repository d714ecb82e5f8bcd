"""The contract that every target keeps."""

import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest

from narrowcast.errors import TrialError
from narrowcast.formats.format import F32
from narrowcast.measure.profile import layers_run_in_float
from narrowcast.progress import Clock
from narrowcast.quantization.rules import FloatRequest, Rules
from narrowcast.quantization.validation import align_floats
from narrowcast.runtimes.probe import sums_exactly
from narrowcast.runtimes.registry import TARGETS
from narrowcast.runtimes.workers.remote import Launch, RemoteRunner

from building import Calibrated, recipe_of
from graphs import (
    convnet,
    convnet_feeds,
    encoder,
    encoder_feeds,
    error_energy,
    mlp,
    mlp_feeds,
    normal,
    parse,
    run,
    saved,
)

SUM_AND_PRODUCT = """g (float[n, 4] a, float[n, 4] b) => (float[n, 4] sum, float[n, 4] product, int64[n] largest) {
    product = Mul(a, b)  sum = Add(a, b)  largest = ArgMax<axis = 1, keepdims = 0>(a) }"""


@pytest.fixture(
    params=[
        name for name, found in TARGETS.items() if found.capabilities.reads == "onnx" and not found.runtime.absence()
    ]
)
def target(request, cold_web):
    return TARGETS[request.param]


def lowest_error(target):
    """Of a float model. A device that has no true f32 keeps at least the bits of f16."""
    return 1e-10 if target.capabilities.stand_in is None or target.capabilities.device.true_f32 else 1e-5


def fitted(model, target):
    """With a batch of 1, for a target that takes no other."""
    for value in (*model.graph.input, *model.graph.output) if target.capabilities.shapes != "free" else ():
        value.type.tensor_type.shape.dim[0].dim_value = 1
    return model


def needs_free_shapes(target):
    if target.capabilities.shapes != "free":
        pytest.skip(f"{target.name} fixes shapes, and test_devices.py covers it")


def shows_integer_kernels(target):
    """On ARM, OpenVINO is made to compute int8 files in float."""
    on_arm = platform.machine().lower() in ("aarch64", "arm64")
    return target.runtime.names_kernels and not (on_arm and target.name == "openvino-cpu")


def needs_python(target):
    if target.name == "ort-web":
        pytest.skip("it is JavaScript, and test_web.py covers it")


@pytest.fixture(params=["here", "in a worker"])
def runner(request, target, tmp_path):
    needs_free_shapes(target)
    if request.param == "in a worker":
        needs_python(target)
    launch = Launch(
        target, saved(parse(SUM_AND_PRODUCT), tmp_path / "model.onnx"), target.capabilities.float_options, 1
    )
    with (
        target.runtime.open(launch.file, launch.options, 1)
        if request.param == "here"
        else RemoteRunner(launch, Clock()) as r
    ):
        yield r


def pair(rows, seed=0):
    return {"b": normal(rows, 4, seed=seed), "a": normal(rows, 4, seed=seed + 1)}


def test_outputs_come_in_order_at_any_size_and_later_calls_leave_them_alone(runner):
    feeds = [pair(3), pair(3, seed=2), pair(1), pair(50)]
    for feed, (total, product, largest) in zip(feeds, [runner(feed) for feed in feeds], strict=True):
        np.testing.assert_array_equal(total, feed["a"] + feed["b"], strict=True)
        np.testing.assert_array_equal(product, feed["a"] * feed["b"], strict=True)
        np.testing.assert_array_equal(largest, feed["a"].argmax(axis=1), strict=True)


def test_the_model_is_the_runtimes_own_object(target, tmp_path):
    needs_python(target)
    runner = target.runtime.open(
        saved(fitted(mlp(), target), tmp_path / "model.onnx"), target.capabilities.float_options, 1
    )
    assert type(runner.model).__name__ in ("InferenceSession", "CompiledModel")


def test_a_missing_input_is_an_error_and_the_runner_lives_on(runner):
    runner(pair(2))
    with pytest.raises((ValueError, TrialError), match="'b'"):
        runner({"a": normal(2, 4)})
    assert runner(pair(5))[0].shape == (5, 4)


def test_threads_may_share_a_runner(runner):
    feeds = [pair(1 + seed % 7, seed) for seed in range(60)]
    with ThreadPoolExecutor(4) as pool:
        for feed, outputs in zip(feeds, pool.map(runner, feeds), strict=True):
            np.testing.assert_array_equal(outputs[0], feed["a"] + feed["b"])


def test_a_float_model_runs_at_full_precision(target, tmp_path):
    feed = mlp_feeds(1)[0]
    runner = target.runtime.open(
        saved(fitted(mlp(), target), tmp_path / "model.onnx"), target.capabilities.float_options, 1
    )
    assert error_energy(run(mlp(), feed), runner(feed)) < lowest_error(target)


@pytest.mark.parametrize(("build", "feeds"), [(mlp, mlp_feeds), (convnet, convnet_feeds), (encoder, encoder_feeds)])
def test_every_recipe_is_valid_close_to_float_and_on_integer_kernels(target, build, feeds, tmp_path):
    if build is not mlp:
        needs_free_shapes(target)
    model, unseen = fitted(build(), target), feeds(4, seed=1)
    calibrated = Calibrated(model, feeds(96), tmp_path)
    products = {layer.name for layer in calibrated.network.layers() if layer.type.linear}
    wanted = [run(model, feed)[0] for feed in unseen]
    for recipe in dict.fromkeys(r for r in target.capabilities.recipes(target.runtime.features) if not r.weights):
        plan = calibrated.plan(target, recipe)
        if recipe.floats_by_layer:
            asked = FloatRequest(recipe.floats)
            plan = align_floats(
                calibrated.network.choose_floats(plan, Rules(), asked, target.capabilities, lambda: None)[0]
            )
        file = calibrated.build(target, plan)
        built = onnx.load(file)
        onnx.checker.check_model(built)
        assert (built.graph.input, built.graph.output) == (model.graph.input, model.graph.output)
        runner = target.runtime.open(file, dict(plan.options), 1)
        bound = lowest_error(target) if recipe.family == "f32" else 3e-3
        assert error_energy(wanted, [runner(feed)[0] for feed in unseen]) < bound, recipe
        quantized = products & plan.integer_layers
        assert bool(quantized) == (recipe.activations is not None)
        if not shows_integer_kernels(target):
            continue
        runs = target.runtime.profile(file, dict(plan.options), 1, unseen[0])
        assert layers_run_in_float(runs, products, quantized) == [], recipe


def test_the_profile_shows_a_layer_that_ran_in_float(target, tmp_path):
    if not shows_integer_kernels(target):
        pytest.skip("its profile names no layer that ran in integers")
    calibrated = Calibrated(mlp(), mlp_feeds(16), tmp_path)
    whole = calibrated.plan(target, recipe_of(target, "qdq"))
    file = calibrated.build(target, whole.widen({"first_node": ""}, F32))
    runs = target.runtime.profile(file, target.capabilities.float_options, 1, mlp_feeds(1)[0])
    assert layers_run_in_float(runs, whole.integer_layers, whole.integer_layers) == ["first_node"]


def test_the_largest_products_do_not_saturate(target, tmp_path):
    rows = 64 if target.capabilities.shapes == "static" else "n"
    model = parse(
        f"g (float[1, {rows}, 64] x) => (float[1, {rows}, 64] y) {{ y = MatMul(x, w) }}",
        w=np.ones((64, 64), np.float32),
    )
    feed = {"x": np.ones((1, 64, 64), np.float32)}
    calibrated = Calibrated(model, [feed], tmp_path)
    plan = calibrated.plan(target, replace(recipe_of(target, "qdq"), floats=F32), smooth=False, centre=False)
    assert plan.at("y_node", "weight").format.limits[1] == (63 if target.capabilities.on_cpu else 127)
    np.testing.assert_allclose(
        target.runtime.open(calibrated.build(target, plan), target.capabilities.integer_options, 1)(feed)[0],
        64,
        rtol=1e-3,
    )


def test_the_probe_tells_exact_sums_from_saturated_ones(tmp_path):
    def answering(total):
        return lambda path: lambda feeds: [np.full(4, total), np.full(4, 64 * 255 * 127)]

    assert sums_exactly(answering(64 * 255 * 127), tmp_path)
    assert not sums_exactly(answering(32 * 32767), tmp_path)


def test_the_printed_code_runs_the_file(target, tmp_path):
    needs_python(target)
    file, names = saved(fitted(mlp(), target), tmp_path / "it's a model.onnx"), {"feeds": mlp_feeds(1)[0]}
    exec("\n".join(target.runtime.plain_code(str(file), target.capabilities.float_options, 1)), names)
    assert error_energy(run(file, names["feeds"]), names["outputs"]) < lowest_error(target)


def test_a_worker_imports_only_what_its_runtime_needs():
    """Each of these takes seconds, and a search starts dozens of workers."""
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-c",
        "import narrowcast.runtimes.workers.serve, narrowcast.runtimes.registry",
    ]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "numpy" in imported
    assert not imported & {"ml_dtypes", "onnx", "onnx_ir"}
