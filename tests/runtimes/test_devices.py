"""Each row of the device table, through a cross build."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

import narrowcast
from narrowcast import InputError
from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.runtimes.devices import OPENVINO_DEVICES, ORT_DEVICES
from narrowcast.runtimes.ort.runtime import OrtRuntime
from narrowcast.runtimes.registry import TARGETS, find_target

from graphs import convnet, encoder, encoder_feeds, error_energy, mlp, mlp_feeds, normal, ops, parse, run, saved

ROWS = {row.name: row for row in (*ORT_DEVICES, *OPENVINO_DEVICES)}
FAMILIES = [
    (name, family)
    for name in ROWS
    for family in dict.fromkeys(recipe.family for recipe in TARGETS[name].capabilities.recipes(frozenset()))
    if family != "f32"
]
QUANTIZERS = {"QLinearConv": "Conv", "MatMulInteger": "MatMul", "QLinearAdd": "Add"}


@pytest.fixture(autouse=True)
def untimed(stopwatch):
    yield
    assert stopwatch.groups == []


def images(count, seed=0):
    return [{"image": normal(1, 3, 12, 16, seed=(seed, index))} for index in range(count)]


def texts(count, seed=0):
    tokens = np.random.default_rng(seed).integers(100, size=(count, 1, 12))
    return [
        {"input_ids": row, "attention_mask": (np.arange(12) < 6 + i % 7)[None].astype(int)}
        for i, row in enumerate(tokens)
    ]


def built(folder, model, data, target, **settings):
    result = narrowcast.optimize(model, data, targets=target, cross=True, threads=1, **settings)
    result.save(folder)
    return result.report, onnx.load(folder / "model.onnx")


def run_without_saturating(model, feeds):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run(None, feeds)


def dims(value):
    return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]


def assert_obeys(model, row, family):
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    makers = {node.output[0]: node.op_type for node in model.graph.node}
    assert {node.op_type for node in model.graph.node if node.domain} <= set(row.microsoft_ops)
    for value in (*model.graph.input, *model.graph.output):
        assert value.type.tensor_type.elem_type != onnx.TensorProto.FLOAT16
        assert (dims(value)[0] == 1) == (row.shapes != "free")
        assert row.shapes != "static" or all(isinstance(size, int) for size in dims(value))
    has_halves = any(array.dtype == np.float16 for array in constants.values())
    if family == "f16":
        assert has_halves == (row.f16 == "in the file")
        return
    assert row.f16 == "in the file" or not has_halves
    way = next(way for way in row.integers if family == ("dynamic" if way.activations.dynamic else way.form))
    quantized = {QUANTIZERS[node.op_type] for node in model.graph.node if node.op_type in QUANTIZERS}
    assert bool(quantized) == (way.form == "qoperator")
    for node in model.graph.node:
        if node.op_type == "QuantizeLinear":
            assert constants[node.input[2]].dtype == way.activations.element
            assert not way.activations.symmetric or constants[node.input[2]] == 0
        elif node.op_type == "DequantizeLinear" and node.input[0] in constants:
            assert constants[node.input[0]].dtype in ((np.int8,) if row.float_bias else (np.int8, np.int32))
            assert constants[node.input[1]].ndim == (0 if row.one_weight_scale else 1)
            assert not constants[node.input[2]].any()
        elif node.op_type == "QLinearConv":
            assert constants[node.input[4]].ndim == (0 if row.one_weight_scale else 1)
        elif node.input[1:] and all(makers.get(name) == "DequantizeLinear" for name in node.input[:2]):
            quantized.add(node.op_type)
    assert quantized
    assert quantized <= set(way.ops)
    assert not any(
        constants.get(n.input[0], np.ones(1)).dtype == np.int8 for n in model.graph.node if n.op_type == "Gather"
    )


@pytest.mark.parametrize(("name", "family"), FAMILIES)
@pytest.mark.parametrize(("build", "feeds"), [(convnet, images), (encoder, texts)])
def test_a_file_is_valid_obeys_its_row_and_is_close_to_float(name, family, build, feeds, tmp_path):
    report, model = built(tmp_path / "out", build(), feeds(36), name, recipes=family, budget="5%")
    assert report["verdict"].startswith("Chose")
    onnx.checker.check_model(model, full_check=True)
    assert_obeys(model, ROWS[name], family)
    runs = run if family in ("qdq", "f16") else run_without_saturating
    wanted, got = ([call(each, feed)[0] for feed in feeds(4, seed=1)] for call, each in ((run, build()), (runs, model)))
    assert error_energy(wanted, got) < (1e-5 if family == "f16" else 3e-3)


def test_the_report_and_the_terminal_say_that_speed_was_not_measured(cli, tmp_path):
    np.savez("data.npz", x=normal(40, 64))
    status, out, _ = cli(
        "optimize", saved(mlp(), tmp_path / "m.onnx"), "--data", "data.npz", "--target", "ort-tensorrt", "--cross",
        "--budget", "5%", "-o", "out",
    )  # fmt: skip
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert status == 0
    assert "speed was not measured" in report["verdict"]
    assert "Speed-up     not measured" in out
    assert "('TensorrtExecutionProvider', {'trt_int8_enable': 'True'" in out
    assert [report[key] for key in ("speedup", "latency_ms", "float_latency_ms", "samples_per_second")] == [None] * 4
    assert {trial["latency_ms"] for trial in report["trials"]} == {None}
    assert (report["cpu_features"], report["cross"], report["kernels"]) == ([], {"stand_in": "ort-cpu"}, None)
    assert list(report["host"]["targets"]) == ["ort-cpu"]
    assert "have not run on its hardware" in " ".join(report["warnings"])


def test_the_most_quantized_plan_in_budget_wins(tmp_path):
    def winner(budget):
        report, _ = built(
            tmp_path / "out", mlp(), mlp_feeds(90), "ort-migraphx", budget=budget, output_kinds={"y": "values"}
        )
        assert report["quality"]["in_budget"]
        return next(trial for trial in report["trials"] if trial["status"] == "chosen"), report["verdict"]

    assert winner("5%")[0]["integer_layers"] == 3
    assert winner("0.001%")[0]["name"] == "f16"
    chosen, verdict = winner(0)
    assert chosen["form"] == "original"
    assert verdict.startswith("No lower precision fits the budget")


@pytest.mark.parametrize(("name", "family"), [("ort-cuda", "f16"), ("ort-tensorrt", "qdq"), ("ort-dml", "qoperator")])
def test_the_one_sensitive_layer_falls_back_and_the_plan_replays(name, family, tmp_path):
    # The middle layer's result is a small difference of large numbers.
    model = parse(
        """g (float[n, 32] x) => (float[n, 32] y) { a = MatMul(x, w1)  side = MatMul(x, w2)
            lifted = Mul(x, big)  both = Concat<axis = 1>(lifted, x)  fragile = MatMul(both, w3)
            y = Sum(a, side, fragile) }""",
        w1=normal(32, 32, seed=1),
        w2=normal(32, 32, seed=2),
        big=512.0,
        w3=np.vstack([w := normal(32, 32, seed=3, scale=0.5), normal(32, 32, seed=4) - 512 * w]),
    )
    feeds = [{"x": row[None]} for row in normal(90, 32)]
    settings = {"budget": "0.01%" if family == "f16" else "0.2%", "output_kinds": {"y": "values"}}
    report, first = built(tmp_path / "a", model, feeds, name, recipes=family, **settings)
    layers = json.loads((tmp_path / "a/plan.json").read_text())["layers"]
    assert " of 3 layers" in report["verdict"]
    assert [layers[name]["weight"]["format"] == "f32" for name in ("a_node", "fragile_node")] == [False, True]
    assert built(tmp_path / "b", model, None, None, plan=tmp_path / "a")[1] == first


def test_an_op_that_would_overflow_f16_stays_in_f32(tmp_path):
    model = parse(
        "g (float[n, 32] x) => (float[n, 32] y) { a = MatMul(x, w)  huge = Exp(a)  b = Log(huge)  y = MatMul(b, w) }",
        w=normal(32, 32),
    )
    built(tmp_path / "out", model, [{"x": row[None]} for row in normal(30, 32)], "ort-cuda")
    layers = json.loads((tmp_path / "out/plan.json").read_text())["layers"]
    assert [layers[name]["compute"]["format"] for name in ("a_node", "huge_node")] == ["f16", "f32"]


@pytest.mark.parametrize("name", ["ort-tensorrt", "ort-dnnl", "ort-dml", "openvino-npu"])
def test_a_plan_rebuilds_its_folder(name, tmp_path):
    first, model = built(tmp_path / "a", encoder(), texts(24), name, budget="5%")
    again, rebuilt = built(tmp_path / "b", encoder(), None, None, plan=tmp_path / "a")
    assert rebuilt == model
    assert again["runtime_options"] == first["runtime_options"]
    measured, _ = built(tmp_path / "c", encoder(), texts(24), None, plan=tmp_path / "b", budget="5%")
    assert measured["quality"]["loss"]["value"] == pytest.approx(first["quality"]["loss"]["value"])
    assert measured["speedup"] is None


@pytest.mark.parametrize(
    ("name", "role", "format", "message"),
    [
        ("ort-dml", "weight", "int8/channel", "takes uint8 inputs and int8 weights"),
        ("ort-dml", "input", "int8", "takes its input in uint8"),
        ("ort-tensorrt", "input", "uint8", "takes int8 inputs"),
        ("ort-cuda", "compute", "bf16", "cannot be bf16"),
    ],
)
def test_an_edit_that_breaks_the_row_is_refused(name, role, format, message, tmp_path):
    built(tmp_path / "a", mlp(), mlp_feeds(24), name, budget="5%")
    plan = json.loads((file := tmp_path / "a/plan.json").read_text())
    plan["layers"]["first_node"][role] = format
    file.write_text(json.dumps(plan))
    with pytest.raises(InputError, match=message):
        narrowcast.optimize(mlp(), plan=file, cross=True)


def test_pins_hold_in_f16_and_cannot_break_the_row(tmp_path):
    _, model = built(tmp_path / "a", mlp(), mlp_feeds(24), "ort-cuda", keep_f32="second_node")
    types = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    assert (types["w1"], types["w2"]) == (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT)
    with pytest.raises(InputError, match="and not int4/g32"):
        built(tmp_path / "b", mlp(), mlp_feeds(24), "ort-dml", pins={"second_node": "int4/g32"})


def test_the_original_gets_the_fixed_batch_too(tmp_path):
    report, model = built(tmp_path / "out", mlp(), mlp_feeds(24), "ort-dml", budget=0, objective="throughput")
    assert "the result is the original model" in report["verdict"]
    assert (ops(model), dims(model.graph.input[0]), dims(model.graph.output[0])) == (ops(mlp()), [1, 64], [1, 16])


@pytest.mark.parametrize(
    ("name", "feeds", "settings", "message"),
    [
        ("ort-dml", encoder_feeds, {}, "ort-dml takes a batch of exactly 1, and sample 1 has 'input_ids' in the shape"),
        ("ort-dml", texts, {"batch": 4}, r"exactly 1, and the serving shape has .* \[4, 12\].*Leave out --batch"),
        ("openvino-npu", encoder_feeds, {}, "one fixed shape for each input, and sample .* Pad or cut"),
        ("openvino-npu", texts, {"input_dims": {"input_ids": [1, 20]}}, r"\[1, 20\], not \[1, 12\]"),
        (None, texts, {}, "exactly one --target"),
        (["ort-dml", "ort-cuda"], texts, {}, "exactly one --target"),
        ("ort-cpu", texts, {}, "ort-cpu is none"),
        (
            "ort-tensorrt",
            texts,
            {"recipes": "qoperator"},
            "no qoperator recipe for ort-tensorrt. Choose from: qdq, f16",
        ),
    ],
)
def test_a_conflict_gets_one_message(name, feeds, settings, message):
    with pytest.raises(InputError, match=message):
        narrowcast.optimize(encoder(), feeds(6), targets=name, cross=True, **settings)


def test_an_output_gets_the_batch_by_its_name_where_inference_loses_it(tmp_path):
    model = parse(
        """g (float[n, 8] x) => (float[n, 8] y, int64[m, k] where) {
            size = Shape(x)  same = Abs(size)  rows = Reshape(x, same)  y = MatMul(rows, w)  where = NonZero(w) }""",
        w=normal(8, 8),
    )
    network = OnnxNetwork(saved(model, tmp_path / "model.onnx"), tmp_path)
    network.fix_shapes({"x": (1, 8)})
    assert [spec.shape for spec in network.outputs] == [(1, 8), (2, "k")]


def test_a_model_whose_batch_is_fixed_at_more_is_refused():
    model = parse("g (float[4, 8] x) => (float[4, 8] y) { y = MatMul(x, w) }", w=normal(8, 8))
    with pytest.raises(InputError, match=r"exactly 1, and the model takes x float32\[4, 8\]"):
        narrowcast.optimize(model, [{"x": normal(4, 8)}], targets="ort-dml", cross=True)


@pytest.mark.parametrize(("name", "family"), [pair for pair in FAMILIES if pair[1] not in ("f16", "dynamic")])
def test_the_largest_products_do_not_saturate_on_the_stand_in(name, family, tmp_path):
    model = parse(
        "g (float[1, 64, 8, 64] x) => (float[1, 64, 8, 64] y) { c = Conv(x, filters)  y = MatMul(c, w) }",
        filters=np.ones((64, 64, 1, 1), np.float32),
        w=np.ones((64, 64), np.float32),
    )
    feeds = [{"x": np.ones((1, 64, 8, 64), np.float32)}] * 3
    report, _ = built(tmp_path / "out", model, feeds, name, recipes=family, methods={"centre": False, "clip": False})
    assert report["verdict"].startswith("Chose int8")
    assert report["quality"]["loss"]["value"] < 1e-6


def test_a_stand_in_without_vnni_takes_its_safe_path_or_refuses(monkeypatch, tmp_path):
    monkeypatch.setattr(TARGETS["ort-cpu"].runtime, "features", frozenset())
    file = saved(mlp(), tmp_path / "model.onnx")
    options = find_target("ort-dml", cross=True).runtime.open(file, {}, 1).model.get_session_options()
    assert options.get_session_config_entry("session.x64quantprecision") == "1"
    monkeypatch.setattr(OrtRuntime, "sums_exactly", lambda self, options: False)
    with pytest.raises(RuntimeError, match="cannot stand in"):
        find_target("ort-dml", cross=True).runtime.open(file, {}, 1)
