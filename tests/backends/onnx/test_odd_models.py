"""Models as exporters leave them: half precision, unknown ops, notes, external data, and past the limits."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import narrowcast
from narrowcast.backends.onnx.io.files import files_of
from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.models.model import open_model
from narrowcast.runtimes.context import Context

from building import ORT, Calibrated, recipe_of
from graphs import all_nodes, dense, error_energy, mlp, mlp_feeds, normal, parse, run, saved

QUICK = {"targets": "ort-cpu", "recipes": "qdq", "threads": 1}


def quantized(model, feeds, folder, family="qdq"):
    calibrated = Calibrated(model, feeds, folder)
    plan = calibrated.plan(ORT, recipe_of(ORT, family))
    assert plan.integer_layers
    onnx.checker.check_model(file := calibrated.build(ORT, plan), full_check=True)
    return onnx.load(file)


def test_a_half_precision_model_is_quantized_and_keeps_its_types(tmp_path):
    model = parse(
        """g (float16[n, 32] x, bool flag) => (float16[n, 32] y, float16[n, 32] h, float[n, 32] z) {
            h = Gemm(x, w, b)  z = Cast<to = 1>(h)  r = Relu(z)  back = Cast<to = 10>(r)
            y = If(flag) <then_branch = a () => (float16[n, 32] p) { p = MatMul(back, w) },
                          else_branch = e () => (float16[n, 32] q) { q = Neg(back) }> }""",
        w=dense(32, 32, 0).astype(np.float16),
        b=normal(32).astype(np.float16),
    )
    feeds = [{"x": normal(8, 32, seed=seed).astype(np.float16), "flag": np.array(seed != 1)} for seed in range(16)]
    result = quantized(model, feeds, tmp_path, "qoperator")
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    assert sum(node.op_type == "MatMulIntegerToFloat" for node in all_nodes(result.graph)) == 2
    for feed in feeds[:2]:
        assert error_energy(run(model, feed), run(result, feed)) < 1e-3


@pytest.mark.parametrize("opset", [11, 20])
def test_metadata_survives(opset, tmp_path):
    model = parse(
        "g (float[n, 8] x) => (float[n, 8] y) { p = Gemm(x, w, b)  y = Tanh(p) }", opset, w=dense(8, 8, 0), b=normal(8)
    )
    model.producer_name, model.producer_version, model.domain, model.model_version = "maker", "1.2", "org.mine", 7

    def parts(of):
        nodes = {node.name: node for node in of.graph.node}
        return of, of.graph, of.graph.input[0], of.graph.output[0], nodes["p_node"], nodes["y_node"]

    for number, part in enumerate(parts(model)):
        part.doc_string = f"note {number}"
        part.metadata_props.add(key="owner", value=f"tëam {number}")
    model.ir_version = 10
    result = quantized(model, [{"x": normal(16, 8)}], tmp_path)
    for field in ("producer_name", "producer_version", "domain", "model_version"):
        assert getattr(result, field) == getattr(model, field)
    assert result.graph.name == "g"
    for wanted, got in zip(parts(model), parts(result), strict=True):
        assert got.doc_string == wanted.doc_string
        assert wanted.metadata_props[0] in got.metadata_props


def test_odd_duplicate_and_missing_names(tmp_path):
    model = mlp()
    for node, name in zip(model.graph.node, ["", "same", "same", "same", "", "/a b:0/名前"], strict=True):
        node.name = name
    model.graph.input[0].name = model.graph.node[0].input[0] = "serving_default_input:0"
    feeds = [{"serving_default_input:0": feed["x"]} for feed in mlp_feeds(64)]
    result = quantized(model, feeds, tmp_path)
    assert len({node.name for node in result.graph.node}) == len(result.graph.node)
    (tmp_path / "proto").mkdir()
    wanted = run(mlp(), mlp_feeds(64)[0])
    assert error_energy(wanted, run(result, feeds[0])) < 3e-3
    np.testing.assert_array_equal(
        run(open_model(model, Context(tmp_path / "proto")).network.runnable, feeds[0]), wanted
    )


@pytest.mark.parametrize("opset", [11, 20])
def test_an_input_with_a_default_can_still_be_fed(opset, tmp_path):
    model = parse(
        "g (float[n, 8] x, float[1] gain) => (float[n, 8] y) { p = MatMul(x, w)  y = Mul(p, gain) }",
        opset,
        w=dense(8, 8, 0),
        gain=[2.0],
    )
    result = quantized(model, [{"x": normal(64, 8)}], tmp_path)
    for feed in ({"x": normal(64, 8)}, {"x": normal(64, 8), "gain": np.array([-5], np.float32)}):
        assert error_energy(run(model, feed), run(result, feed)) < 1e-3


def test_weights_listed_as_inputs_are_quantized(tmp_path):
    model = parse("g (float[n, 8] x, float[8, 8] w) => (float[n, 8] y) { y = MatMul(x, w) }", 9, w=dense(8, 8, 0))
    assert [value.name for value in quantized(model, [{"x": normal(64, 8)}], tmp_path).graph.input] == ["x"]


@pytest.mark.parametrize("opset", [12, 20])
def test_an_op_that_onnx_does_not_define_stays_as_it_is(opset, tmp_path):
    model = parse(
        """g (float[n, 8] x) => (float[n, 8] y) {
            p = MatMul(x, w)  q = com.microsoft.QuickGelu<alpha = 1.5>(p)  y = MatMul(q, w) }""",
        opset,
        w=dense(8, 8, 0),
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    result, feed = quantized(model, [{"x": normal(64, 8)}], tmp_path), {"x": normal(64, 8)}
    (kept,) = (node for node in result.graph.node if node.domain)
    assert (kept.name, kept.op_type, kept.attribute) == ("q_node", "QuickGelu", model.graph.node[1].attribute)
    assert error_energy(run(model, feed), run(result, feed)) < 2e-3


def test_probabilities_as_a_list_of_dicts_are_compared(stopwatch, tmp_path):
    model = mlp(width=3)
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    zip_map = helper.make_node("ZipMap", ["p"], ["chances"], domain="ai.onnx.ml", classlabels_int64s=[0, 1, 2])
    model.graph.node.extend([helper.make_node("Softmax", ["y"], ["p"]), zip_map])
    row = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    model.graph.output[0].CopyFrom(helper.make_value_info("chances", helper.make_sequence_type_proto(row)))
    narrowcast.optimize(model, mlp_feeds(90), budget="5%", **QUICK).save(tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    assert onnx.load(tmp_path / "model.onnx").graph.output == model.graph.output
    assert report["verdict"].startswith("Chose int8")
    assert report["quality"]["output_kinds"] == {"chances": "classes"}


@pytest.mark.workers
def test_custom_ops_come_from_a_library_in_every_command(cli, stopwatch, tmp_path):
    library = pytest.importorskip("onnxruntime_extensions").get_library_path()
    model = parse(
        """g (float[n, 8] x) => (float[n, 8] y) {
            p = MatMul(x, w)  minus, plus = ai.onnx.contrib.NegPos(p)  y = MatMul(plus, w) }""",
        w=dense(8, 8, 0),
    )
    model.opset_import.add(domain="ai.onnx.contrib", version=1)
    saved(model, tmp_path / "model.onnx")
    np.savez("data.npz", x=(rows := normal(300, 8)))
    optimize = ("optimize", "model.onnx", "--data", "data.npz", "-o", "out", "--recipe", "qdq", "--quiet")
    run_it = ("run", "out", "--data", "data.npz", "-o", "y.npz")
    assert "NegPos" in cli(*optimize)[2]
    assert "refused the op library data.npz" in cli(*optimize, "--op-library", "data.npz", "--target", "ort-cpu")[2]
    assert "absent.so is not a file" in cli(*optimize, "--op-library", "absent.so")[2]
    assert cli(*optimize, "--op-library", library)[0] == 0
    assert json.loads(Path("out/report.json").read_text())["kernels"]["lowered_layers"] == 2
    assert Path(library).name in cli(*run_it)[2]
    assert cli(*run_it, "--op-library", library)[0] == 0
    assert error_energy([np.maximum(rows @ dense(8, 8, 0), 0) @ dense(8, 8, 0)], [np.load("y.npz")["y"]]) < 3e-3


def with_external_data(folder, **settings):
    folder.mkdir(exist_ok=True)
    onnx.save(mlp(), folder / "model.onnx", save_as_external_data=True, size_threshold=0, **settings)
    return folder / "model.onnx"


@pytest.mark.parametrize("one_file", [True, False])
def test_large_weights_stay_on_disk_at_every_step(one_file, stopwatch, monkeypatch, tmp_path):
    monkeypatch.setattr("narrowcast.backends.onnx.io.files._LARGEST_INLINED_FROM_DISK", 1000)
    monkeypatch.setattr("narrowcast.backends.onnx.io.external._SMALLEST_MAPPED_BYTES", 1000)
    source = with_external_data(tmp_path / "source", all_tensors_to_one_file=one_file)
    result = narrowcast.optimize(source, mlp_feeds(90), **QUICK)
    result.save(tmp_path / "out")
    model, weights = files_of(tmp_path / "out/model.onnx")
    assert model.stat().st_size < weights.stat().st_size < 0.3 * mlp().ByteSize()
    assert result.report["size_bytes"] == model.stat().st_size + weights.stat().st_size
    assert 0 < error_energy(run(mlp(), {"x": normal(50, 64)}), run(model, {"x": normal(50, 64)})) < 0.01


def test_a_hub_models_weights_are_fetched_into_a_cache_of_links(monkeypatch, tmp_path):
    blobs, snapshot = with_external_data(tmp_path / "blobs", location="weights").parent, tmp_path / "snapshot"

    def download(repository, file):
        (link := snapshot / file).parent.mkdir(parents=True, exist_ok=True)
        if not link.exists():
            link.symlink_to(blobs / link.name)
        return link

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    network = open_model("hf://owner/name", Context(tmp_path)).network
    np.testing.assert_array_equal(network.weights_by_input("second_node"), dense(128, 128, 2))
    assert (snapshot / "onnx/weights").is_file()


def pointing_at(location, place):
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[8, 8], data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=location)
    model = parse("g (float[n, 8] x) => (float[n, 8] y) { y = MatMul(x, w) }")
    node = helper.make_node("Constant", [], ["w"], value=tensor)
    if place == "initializer":
        model.graph.initializer.append(tensor)
    elif place == "sparse":
        model.graph.sparse_initializer.add(values=tensor)
    elif place == "function":
        model.functions.append(helper.make_function("mine", "Weight", [], ["w"], [node], model.opset_import))
    else:
        body = helper.make_graph([], "body", [], [], [tensor])
        model.graph.node.insert(0, node if place == "constant" else helper.make_node("Loop", [], ["w"], body=body))
    return model


@pytest.mark.parametrize("place", ["initializer", "constant", "body", "function", "sparse"])
@pytest.mark.parametrize("location", ["../outside", "inner/../../outside", "..\\outside", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(location, place, tmp_path):
    (tmp_path / "outside").write_bytes(bytes(256))
    (tmp_path / "model/inner").mkdir(parents=True)
    (tmp_path / "model/link").symlink_to(tmp_path / "outside")
    model = pointing_at(str(tmp_path / "outside") if location == "absolute" else location, place)
    (tmp_path / "model/model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(narrowcast.InputError, match="leads outside its folder"):
        OnnxNetwork(tmp_path / "model/model.onnx", tmp_path)


def test_a_constant_nodes_external_data_is_read(tmp_path):
    (tmp_path / "inner").mkdir()
    dense(8, 8, 0).tofile(tmp_path / "inner/w.bin")
    (tmp_path / "model.onnx").write_bytes(pointing_at("inner/w.bin", "constant").SerializeToString())
    network = OnnxNetwork(tmp_path / "model.onnx", tmp_path)
    feed = {"x": np.eye(8, dtype=np.float32)}
    np.testing.assert_array_equal(run(network.files(network.source)[0], feed)[0], dense(8, 8, 0))


def test_a_proto_without_its_weights_is_refused():
    with pytest.raises(narrowcast.InputError, match="Give the model's path"):
        narrowcast.optimize(pointing_at("w.bin", "initializer"), [])


def nested(depth):
    model = parse("g (float[1] x) => (float[1] y) { y = Neg(x) }")
    graph = model.graph
    for _ in range(depth):
        graph = graph.node.add(op_type="Loop").attribute.add(name="body", type=onnx.AttributeProto.GRAPH).g
    return model


def doubling(levels, calls_itself=False):
    """Each function calls the next twice."""
    model = parse("g (float[1] x) => (float[1] y) { y = mine.F0(x) }")
    for level in range(levels):
        inner = "mine.F0" if calls_itself else f"mine.F{level + 1}" if level + 1 < levels else "Neg"
        text = f'<domain: "mine", opset_import: ["" : 20]> F{level} (a) => (c) {{ b = {inner}(a)  c = {inner}(b) }}'
        model.functions.append(onnx.parser.parse_function(text))
    return model


def oversized():
    model = mlp()
    model.graph.initializer[0].dims[:] = [2**20, 2**20]
    return model


def misshapen():
    model = mlp()
    model.graph.initializer[0].dims[0] += 1
    return model


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: nested(25), "more than 24 deep"),
        (lambda: nested(60), "more than 24 deep"),
        (lambda: doubling(1, calls_itself=True), "calls itself"),
        (lambda: doubling(23), "8,388,608 nodes"),
        (oversized, "weights, and the limit is"),
        (misshapen, "cannot be read as ONNX"),
    ],
)
def test_a_model_past_a_limit_is_refused(build, cause, tmp_path):
    (tmp_path / "model.onnx").write_bytes(build().SerializeToString())
    with pytest.raises(narrowcast.InputError, match=cause):
        OnnxNetwork(tmp_path / "model.onnx", tmp_path)


def test_an_input_knows_the_table_that_it_indexes(tmp_path):
    model = parse(
        """g (int32[n] ids) => (float[n, 1, 8] y) {
            wide = Cast<to = 7>(ids)  column = Unsqueeze(wide, one)  y = Gather(table, column) }""",
        one=[1],
        table=normal(37, 8),
    )
    assert OnnxNetwork(saved(model, tmp_path / "model.onnx"), tmp_path).inputs[0].index_limit == 37


ROWS = "g (float[n, 128] x) => (float[?, ?] y)"
WEIGHT, ONES = dense(128, 128, 0), np.ones(128)
EXPORTS = {
    "a weight cut where a shape says": (
        f"""{ROWS} {{ size = Shape<start = 1>(x)  half = Div(size, two)  cut = Slice(w, zero, half)
            turned = Transpose(cut)  y = MatMul(x, turned) }}""",
        20,
    ),
    "a split weight": (f"{ROWS} {{ a, b = Split<axis = 1, num_outputs = 2>(w)  y = MatMul(x, b) }}", 20),
    "weight normalization": (
        f"{ROWS} {{ norm = ReduceL2<axes = [0]>(w)  unit = Div(w, norm)  y = MatMul(x, unit) }}",
        17,
    ),
    "a low-rank adapter": (f"{ROWS} {{ more = MatMul(down, up)  sum = Add(w, more)  y = MatMul(x, sum) }}", 20),
    "a runtime's op among ONNX's": (f"{ROWS} {{ n = SimplifiedLayerNormalization(x, ones)  y = MatMul(n, w) }}", 14),
    "an op from a later opset": (f"{ROWS} {{ n = LayerNormalization(x, ones, ones)  y = MatMul(n, w) }}", 12),
    "tf2onnx's nearest neighbours": (
        f"""{ROWS} {{ y0 = MatMul(x, w)  y = Resize<coordinate_transformation_mode = "tf_half_pixel_for_nn",
            nearest_mode = "floor">(y0, none, scales) }}""",
        11,
    ),
    "a function at another opset": (
        f"""{ROWS} {{ y = mine.F<slope = 0.3>(x, w) }} <domain: "mine", opset_import: ["" : 16]>
            F<slope>(i, m) => (o) {{ u = MatMul(i, m)  o = LeakyRelu<alpha: float = @slope>(u) }}""",
        17,
    ),
    "a loop with no condition or state": (
        """g (float[n, 128] x) => (float[?, ?, ?] y) { y = Loop(turns, "") <body = b (int64 i, bool c)
            => (bool d, float[n, 128] r) { d = Identity(c)  r = MatMul(x, w) }> }""",
        17,
    ),
    "a state that grows": (
        f"""{ROWS} {{ y = Loop(turns, "", x) <body = b (int64 i, bool c, float[64, 128] s)
            => (bool d, float[128, 128] r) {{ d = Identity(c)  u = MatMul(s, w)  r = Concat<axis = 0>(s, u) }}> }}""",
        20,
    ),
}


@pytest.mark.parametrize("case", EXPORTS)
def test_what_exporters_write_is_quantized_and_right(case, tmp_path):
    constants = {"w": WEIGHT, "ones": ONES, "down": dense(128, 4, 1), "up": dense(4, 128, 2), "two": [2], "zero": [0]}
    model = parse(*EXPORTS[case], **constants, turns=2, none=np.zeros(0), scales=[1.5, 2.0])
    model.opset_import.add(domain="mine", version=1)
    feeds = [{"x": normal(64, 128, seed=seed)} for seed in range(4)]
    calibrated = Calibrated(model, feeds, tmp_path)
    file = calibrated.build(ORT, calibrated.plan(ORT, recipe_of(ORT, "qdq")))
    assert 1e-6 < error_energy(run(model, feeds[0]), run(file, feeds[0])) < 2e-3


OLD_OPS = [
    ("ImageScaler<scale = 2.0, bias = [1.0, 2.0, 3.0, 4.0]>(x)", 7),
    ("Affine<alpha = 2.0, beta = 1.0>(x)", 7),
    ("Scale<scale = 2.0>(x)", 8),
    ("ScaledTanh<alpha = 2.0, beta = 0.3>(x)", 8),
    ("ParametricSoftplus<alpha = 2.0, beta = 0.3>(x)", 8),
    ("Crop<border = [1, 2, 0, 1]>(x)", 8),
    ("Crop<border = [1, 2, 0, 0], scale = [2, 3]>(x)", 8),
    ("DynamicSlice(x, one, three, three)", 9),
    ("MeanVarianceNormalization<across_channels = 1>(x)", 7),
    ("MeanVarianceNormalization<normalize_variance = 0>(x)", 8),
    ("MeanVarianceNormalization(x)", 9),
    ("BatchNormalization<spatial = 0>(x, gain, shift, gain, variance)", 7),
    ("Resize(x, scales)", 10),
]


@pytest.mark.parametrize(("op", "opset"), OLD_OPS)
def test_an_op_that_changed_or_left_keeps_its_result(op, opset, tmp_path):
    constants = {"gain": normal(4, 6, 6), "shift": normal(4, 6, 6, seed=1), "variance": normal(4, 6, 6, seed=2) ** 2}
    text = f"g (float[2, 4, 6, 6] x) => (float[?, ?, ?, ?] y) {{ y = {op} }}"
    model = parse(text, opset, **constants, one=[1], three=[3], scales=[1, 1, 0.6, 1.5])
    file, feed = OnnxNetwork(saved(model, tmp_path / "old.onnx"), tmp_path).write([]), {"x": normal(2, 4, 6, 6)}
    onnx.checker.check_model(file, full_check=True)
    np.testing.assert_allclose(run(file, feed)[0], run(model, feed)[0], rtol=1e-4, atol=2e-5, strict=True)


@pytest.mark.parametrize("flat", [True, False])
def test_a_sparse_weight_is_quantized(flat, tmp_path):
    model, weight = parse(f"{ROWS} {{ y = MatMul(x, w) }}"), np.triu(WEIGHT)
    places = np.flatnonzero(weight) if flat else np.argwhere(weight)
    parts = onnx.numpy_helper.from_array(weight[weight != 0], "w"), onnx.numpy_helper.from_array(places)
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, weight.shape))
    feed = {"x": normal(64, 128)}
    assert 1e-6 < error_energy([feed["x"] @ weight], run(quantized(model, [feed], tmp_path), feed)) < 2e-3


def test_a_half_precision_layer_after_an_unknown_op_is_quantized(tmp_path):
    text = "g (float16[n, 32] x) => (float16[n, 32] y) { g = com.microsoft.FastGelu(x)  y = MatMul(g, w) }"
    model = parse(text, w=dense(32, 32, 0).astype(np.float16))
    model.opset_import.add(domain="com.microsoft", version=1)
    feed = {"x": normal(64, 32).astype(np.float16)}
    assert error_energy(run(model, feed), run(quantized(model, [feed], tmp_path), feed)) < 1e-3


def test_scores_from_a_last_convolution_are_classes_and_take_labels(stopwatch):
    text = "g (float[1, 8, 4, 4] x) => (float[1, 5, 1, 1] y) { c = Conv(x, w)  y = Softmax<axis = 1>(c) }"
    model = parse(text, w=normal(5, 8, 4, 4))
    images = [normal(1, 8, 4, 4, seed=seed) for seed in range(30)]
    pairs = [(x, run(model, {"x": x})[0].argmax()) for x in images]
    quality = narrowcast.optimize(model, pairs, metric="accuracy", budget="50%", **QUICK).report["quality"]
    assert (quality["output_kinds"], quality["float_score"]) == ({"y": "classes"}, 1)


ALREADY_QUANTIZED = {
    "a bias that int32 could not hold": """w = DequantizeLinear<axis = 1>(codes, tiny, zeros)
        p = MatMul(d, w)  y = Add(p, five)""",
    "a bias on a scale of its own": """k = DequantizeLinear<axis = 0>(filters, steps, zeros)
        b = DequantizeLinear(ints, step)
        image = Reshape(d, cube)  iq = QuantizeLinear(image, step, middle)  i = DequantizeLinear(iq, step, middle)
        c = Conv(i, k, b)  cq = QuantizeLinear(c, step, middle)  cd = DequantizeLinear(cq, step, middle)
        y = Flatten(cd)""",
}


@pytest.mark.parametrize("case", ALREADY_QUANTIZED)
@pytest.mark.parametrize("family", ["qdq", "qoperator"])
def test_a_models_own_quantized_layers_are_left_alone(case, family, tmp_path):
    codes, steps = np.rint(normal(8, 8, scale=20)).astype(np.int8), np.full(8, 0.01)
    model = parse(
        f"""g (float[n, 8] x) => (float[n, 8] y) {{
            q = QuantizeLinear(x, step, middle)  d = DequantizeLinear(q, step, middle)  {ALREADY_QUANTIZED[case]} }}""",
        **{"step": 0.05, "middle": np.uint8(128), "zeros": np.zeros(8, np.int8), "five": np.full(8, 5.0)},
        **{"codes": codes, "filters": codes[..., None, None], "steps": steps, "tiny": np.r_[1e-9, steps[1:]]},
        ints=np.arange(8, dtype=np.int32) * 9,
        cube=[-1, 8, 1, 1],
    )
    feed = {"x": normal(16, 8)}
    calibrated = Calibrated(model, [feed], tmp_path)
    file = calibrated.build(ORT, calibrated.plan(ORT, recipe_of(ORT, family)))
    np.testing.assert_allclose(run(file, feed), run(model, feed), atol=1e-5)


def test_a_vector_keeps_its_shape(target, tmp_path):
    model = parse(
        "g (float[16] x) => (float[16] y) { p = MatMul(x, w)  y = Add(p, b) }", w=dense(16, 16, 0), b=normal(16)
    )
    feeds = [{"x": normal(16, seed=seed)} for seed in range(64)]
    calibrated = Calibrated(model, feeds, tmp_path)
    (got,) = target.runtime.open(calibrated.build(target, calibrated.plan(target, recipe_of(target, "qdq"))), {}, 1)(
        feeds[0]
    )
    np.testing.assert_allclose(got, run(model, feeds[0])[0], atol=0.1, strict=True)
