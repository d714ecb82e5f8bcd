"""A table that is also the head, and one weight in two branches, are stored once."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import to_array

from narrowcast.backends.onnx.passes.sharing import share_weights
from narrowcast.formats.format import F32, INT8_WEIGHTS
from narrowcast.runtimes.registry import TARGETS

from building import ORT, Calibrated, recipe_of
from converting import converter, graphs_of
from graphs import assert_same, dense, error_energy, normal, parse, rewritten, run

converted = pytest.fixture(converter)

WORDS = 300
WEIGHT = dense(64, WORDS, 0)
IDS = [{"ids": ids} for ids in np.random.default_rng(0).integers(0, WORDS, (8, 1, 32))]
ROWS = [{"x": normal(16, 64, seed=seed), "flag": np.array(seed % 4 < 2)} for seed in range(16)]
EVERY_WORD = {"ids": np.arange(WORDS)[None]}


def large(model):
    """The tensors of the shared weight's size. Four-bit values may be packed in bytes."""
    model = model if isinstance(model, onnx.ModelProto) else onnx.load(model)
    return [t for graph in graphs_of(model.graph) for t in graph.initializer if np.prod(t.dims) >= WEIGHT.size // 2]


def language_model(width=64, head=None):
    """It also gives the rows that it looks up. A few channels of the head's input are loud, for AWQ and smoothing."""
    table = normal(WORDS, width)
    text = f"""g (int64[1, n] ids) => (float[1, n, {WORDS}] y, float[1, n, {width}] rows) {{
        rows = Gather(table, ids)  bent = Tanh(rows)  loud = Mul(bent, gain)  hidden = Abs(loud)
        w = Transpose({"table" if head is None else "head"})  y = MatMul(hidden, w) }}"""
    gain = np.where(np.arange(width) % 16, 1, 8).astype(np.float32)
    return parse(text, table=table, gain=gain, **({} if head is None else {"head": head(table)})), table


def branches(gain=1.5, other=WEIGHT, weight=WEIGHT):
    text = f"""g (float[n, 64] x, bool flag) => (float[n, {WORDS}] y) {{ y = If(flag) <
        then_branch = a () => (float[n, {WORDS}] first) {{ first = MatMul(x, w) }},
        else_branch = b () => (float[n, {WORDS}] second) {{
            s = Mul(x, gain)  h = Abs(s)  second = MatMul(h, v) }} > }}"""
    return parse(text, w=weight, v=other, gain=gain)


def nudged(weight):
    weight = weight.copy()
    weight[-2, -2] = np.nextafter(weight[-2, -2], np.float32(9))
    return weight


def open_exactly(target, file):
    options = {name: "0" for name, _ in recipe_of(target, "w4").options if "GROUP_SIZE" in name}
    return target.runtime.open(file, {**target.capabilities.float_options, **options}, 1)


@pytest.mark.parametrize(("other", "copies"), [(WEIGHT, 1), (nudged(WEIGHT), 2)])
def test_only_equal_weights_become_one(other, copies):
    shared = rewritten(model := branches(other=other), share_weights)
    assert len(large(shared)) == copies
    assert_same(model, shared, *ROWS[1:3])


@pytest.mark.parametrize(("head", "copies"), [(np.copy, 1), (nudged, 2)])
def test_a_float_result_holds_a_tied_table_once(tmp_path, target, head, copies):
    model, _ = language_model(head=head)
    calibrated = Calibrated(model, IDS, tmp_path)
    file = calibrated.build(target, calibrated.plan(target, recipe_of(target, "f32")))
    assert len(large(file)) == copies
    assert_same(model, onnx.load(file), *IDS[:2])


@pytest.mark.parametrize("name", [None, "ort-cpu", "openvino-cpu"])
@pytest.mark.parametrize(
    ("dt", "width", "methods", "most_error"),
    [
        ("int8/gall", 64, {}, 2e-4),
        ("int8/g32", 96, {"awq": 0.5}, 5e-4),
        ("uint4/g32", 64, {}, 3e-2),
        ("int8/g32", 72, {}, 2e-4),
        ("int8", 64, {"smooth": False}, 5e-4),
    ],
)
def test_a_tied_table_is_looked_up_in_the_head(converted, name, dt, width, methods, most_error):
    model, table = language_model(width)
    assert len(large(converted(model, dt, IDS, target=name, methods=methods))) == 1
    runner = open_exactly(TARGETS[name] if name else ORT, converted.file)
    logits, rows = runner(EVERY_WORD)
    assert error_energy([table], [rows]) < most_error
    assert error_energy(run(model, EVERY_WORD)[:1], [logits]) < 10 * most_error


def test_the_rows_are_the_heads_own_weights(converted):
    model = converted(language_model()[0], "int8/gall", IDS)
    (head,) = large(model)
    scale = next(tensor for tensor in model.graph.initializer if list(tensor.dims) == [1, WORDS])
    np.testing.assert_array_equal(run(model, EVERY_WORD)[1][0], (to_array(head) * to_array(scale)).T)


def test_a_lookup_on_onnx_runtime_expands_only_its_rows(converted):
    converted(language_model()[0], "int8/g32", IDS, target=ORT.name)
    kernels = {kernel.op for kernel in ORT.runtime.profile(converted.file, {}, 1, IDS[0])}
    assert {"GatherBlockQuantized", "MatMulNBits"} <= kernels
    assert not {"DequantizeLinear", "Reshape", "Transpose"} & kernels


@pytest.mark.parametrize("case", ["fewer bits", "float head", "smoothed", "off", "near equal"])
def test_the_table_keeps_its_own_copy_where_the_head_cannot_serve(tmp_path, case):
    model, table = language_model(head=nudged if case == "near equal" else None)
    calibrated = Calibrated(model, IDS, tmp_path)
    recipe = recipe_of(ORT, {"fewer bits": "w4", "smoothed": "qdq"}.get(case, "w8"))
    plan = calibrated.plan(ORT, recipe, smooth=0.5, tied=case != "off")
    methods = plan.to_json()["layers"]["rows_node"]["weight"]["methods"]
    assert methods == ([] if case in ("off", "near equal") else ["tied"])
    file = calibrated.build(ORT, plan.widen({"y_node": ""}, F32) if case == "float head" else plan)
    steps = np.abs(table).max(axis=1, keepdims=True) / 127
    np.testing.assert_allclose(run(onnx.load(file), EVERY_WORD)[1][0], np.rint(table / steps) * steps, atol=1e-6)


def test_a_pinned_table_keeps_its_format(converted):
    model = converted(language_model()[0], "int8/gall", pins={"rows_node": "int4/g32"})
    assert {tensor.data_type for tensor in large(model)} == {onnx.TensorProto.INT4, onnx.TensorProto.INT8}


@pytest.mark.parametrize("name", [None, "ort-cpu", "openvino-cpu"])
@pytest.mark.parametrize(
    ("dt", "most_error"), [("int8", 2e-3), ("int8/g32", 2e-4), ("int4/g32", 2e-2), ("uint4/g32", 2e-2)]
)
def test_two_branches_share_their_quantized_weight(converted, name, dt, most_error):
    assert len(large(converted(model := branches(), dt, ROWS, target=name))) == 1
    runner = open_exactly(TARGETS[name] if name else ORT, converted.file)
    for feed in ROWS[1:3]:
        assert error_energy(run(model, feed), runner(feed)) < most_error


def test_branches_with_unlike_inputs_keep_their_own_ranges(converted):
    quantized = converted(model := branches(gain=100.0), "int8", ROWS)
    for feed in ROWS[1:3]:
        assert error_energy(run(model, feed), run(quantized, feed)) < 2e-3


def test_a_branch_that_no_sample_reached_takes_no_range_from_its_twin(tmp_path):
    calibrated = Calibrated(branches(), [feed for feed in ROWS if feed["flag"]], tmp_path)
    assert len(calibrated.plan(ORT, recipe_of(ORT, "qdq")).integer_layers) == 1


@pytest.mark.parametrize("family", ["qdq", "qoperator", "dynamic"])
@pytest.mark.parametrize("in_branches", [True, False])
def test_the_safe_mode_for_cpus_without_vnni_still_reaches_shared_weights(tmp_path, family, in_branches):
    extreme = np.sign(WEIGHT)
    side_by_side = f"""g (float[n, 64] x, bool flag) => (float[n, {WORDS}] y, float[n, {WORDS}] z)
        {{ y = MatMul(x, w)  h = Neg(x)  z = MatMul(h, w) }}"""
    model = branches(other=extreme, weight=extreme) if in_branches else parse(side_by_side, w=extreme)
    calibrated = Calibrated(model, ROWS, tmp_path)
    planner = calibrated.planner(gptq=False, smooth=False)
    file = calibrated.build(ORT, planner.plan(replace(recipe_of(ORT, family), pairs=False), INT8_WEIGHTS))
    assert len(large(file)) == (1 if in_branches else 2)
    runner = ORT.runtime.open(file, {"session.x64quantprecision": "1"}, 1)
    for feed in ROWS[1:3]:
        assert error_energy(run(model, feed), runner(feed)) < 2e-3
