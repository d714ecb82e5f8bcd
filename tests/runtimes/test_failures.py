"""A call that fails raises, and the calls after it are right."""

import numpy as np
import pytest

from narrowcast.runtimes.engine_cache import EngineCache
from narrowcast.runtimes.registry import TARGETS

from graphs import normal, parse, run, saved

needs_openvino = pytest.mark.skipif(bool(TARGETS["openvino-cpu"].runtime.absence()), reason="OpenVINO is not installed")


def ramps(**sizes):
    return {name: np.linspace(0, len(name), size, dtype=np.float32) for name, size in sizes.items()}


FAILURES = {
    "add": (
        parse("g (float[N] a, float[M] b) => (float[N] y) { s = Add(a, b)  y = Softmax(s) }"),
        ramps(a=3, b=3),
        ramps(a=3, b=4),
    ),
    # The failure comes after other ops have taken on the new shape.
    "reshape": (
        parse("g (float[N] a) => (float[2, M] y) { e = Exp(a)  r = Reshape(e, two)  y = Softmax(r) }", two=[2, -1]),
        ramps(a=6),
        ramps(a=3001),
    ),
}


def assert_survives(runner, model, good, bad):
    for scale in (1, 2, 3):
        feeds = {name: array * scale for name, array in good.items()}
        np.testing.assert_allclose(runner(feeds)[0], run(model, feeds)[0], rtol=1e-4, atol=1e-6)
        with pytest.raises(Exception, match=r"(?i)shape|broadcast|dimension"):
            runner(bad)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("case", FAILURES)
def test_a_failed_call_raises_and_leaves_the_runner_sound(target, case, threads, tmp_path):
    file = saved(FAILURES[case][0], tmp_path / "model.onnx")
    runner = target.runtime.open(file, target.capabilities.float_options, threads)
    file.unlink()
    assert_survives(runner, *FAILURES[case])


@pytest.mark.parametrize("case", FAILURES)
def test_so_does_one_from_the_engine_cache(target, case, tmp_path):
    file = saved(FAILURES[case][0], tmp_path / "model.onnx")
    for _ in ("built", "found"):
        assert_survives(target.runtime.open_cached(file, {}, 1, EngineCache(tmp_path / "cache")), *FAILURES[case])


@pytest.mark.parametrize("product", ["MatMul(f, w)", "Gemm<transB = 1>(f, w)"])
@pytest.mark.parametrize("width", [3, 5])
def test_so_does_one_with_rows_of_another_width_than_the_weights(target, product, width, tmp_path):
    text = f"g (float[N, H, W] a) => (float[N, 16] y) {{ r = Relu(a)  f = Flatten(r)  y = {product} }}"
    model = parse(text, w=normal(16, 16))
    runner = target.runtime.open(saved(model, tmp_path / "model.onnx"), target.capabilities.float_options, 1)
    assert_survives(runner, model, {"a": normal(2, 4, 4)}, {"a": normal(2, 4, width)})


@needs_openvino
def test_so_does_one_where_openvino_chose_a_single_thread_itself(tmp_path):
    file = saved(FAILURES["reshape"][0], tmp_path / "model.onnx")
    assert_survives(
        TARGETS["openvino-cpu"].runtime.open(file, {"INFERENCE_NUM_THREADS": "1"}, None), *FAILURES["reshape"]
    )


@pytest.mark.parametrize("case", FAILURES)
def test_the_printed_code_raises(target, case, tmp_path):
    model, good, bad = FAILURES[case]
    code = "\n".join(
        target.runtime.plain_code(str(saved(model, tmp_path / "model.onnx")), target.capabilities.float_options, 1)
    )

    def printed(feeds):
        exec(code, names := {"feeds": feeds})
        return names["outputs"]

    assert_survives(printed, model, good, bad)
