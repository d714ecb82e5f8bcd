import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from narrowcast import InputError
from narrowcast.api.convert import convert
from narrowcast.formats.format import BF16 as BF16_FORMAT
from narrowcast.formats.format import INT7_WEIGHTS, Format
from narrowcast.quantization.dt import parse_types
from narrowcast.quantization.layer import WEIGHT
from narrowcast.quantization.planner import Planner
from narrowcast.quantization.recipe import FAMILIES, Recipe
from narrowcast.quantization.rules import Rules, parse_pins
from narrowcast.runtimes.registry import TARGETS
from narrowcast.search.recipes import filter_by_pins

from building import ORT, Calibrated, recipe_of
from converting import (
    BF16,
    F16,
    F32,
    chained_casts,
    converter,
    nodes_of,
    quantized,
    result_types,
    run_narrow,
    weight_types,
)
from faulty import RefusesAll, on_ort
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

converted = pytest.fixture(converter)
FEEDS = mlp_feeds(24)
needs_openvino = pytest.mark.skipif(bool(TARGETS["openvino-cpu"].runtime.absence()), reason="OpenVINO is not installed")


def largest_code(model):
    weights = [w for w in model.graph.initializer if w.data_type == onnx.TensorProto.INT8]
    return max(np.abs(onnx.numpy_helper.to_array(weight)).max() for weight in weights)


def test_the_dt_grammar():
    assert parse_types("bf16") == BF16_FORMAT
    assert parse_types("onnx::MatMul_7:s8+x:0:f32") == {"onnx::MatMul_7": Format("int8"), "x:0": Format("f32")}


@pytest.mark.parametrize(
    "text", ["bf16+a:int8", "a:int8+bf16", "bf16+f16", "a:int8+", ":f16", "a:f16+a:int8", "a:int9"]
)
def test_a_bad_dt_is_found_before_the_model_is_read(cli, text):
    status, _, err = cli("convert", "absent.onnx", "--dt", text, "-o", "out.onnx")
    assert status == 2
    assert "absent" not in err


@pytest.mark.parametrize(
    ("model", "feeds", "layers"),
    [
        (mlp, mlp_feeds, "first second y"),
        (convnet, convnet_feeds, "stem wide depthwise narrow y"),
        (encoder, encoder_feeds, "q0 k0 v0 attended up down"),
    ],
)
def test_int8_is_standard_and_takes_the_ops_with_weights(converted, model, feeds, layers):
    result, feed = converted(model(), "int8", feeds(24)), feeds(1, seed=5)[0]
    assert quantized(result) == {f"{name}_node" for name in layers.split()}
    assert {node.domain for node in nodes_of(result)} == {""}
    assert not {"scores_node", "mixed_node", "joined_node"} & converted.report["ops"].keys()
    assert 0 < error_energy(run(model(), feed), run(result, feed)) < 0.01


def test_an_e5m2_layers_bias_survives_the_runtimes_rewrites(converted):
    text = "m (float[n, 16] x) => (float[n, 16] y) { a = Gemm(x, w, b)  r = Relu(a)  y = MatMul(r, v) }"
    model = parse(text, w=normal(16, 16, seed=1, scale=0.2), b=np.full(16, 5.0), v=normal(16, 16, seed=2))
    result = converted(model, "fp8_e5m2", [feed := {"x": normal(32, 16)}])
    assert error_energy(run(result, feed), ORT.runtime.open(converted.file, {}, 1)(feed)) < 1e-3
    assert error_energy(run(model, feed), run(result, feed)) < 0.02


def test_weights_that_no_kernel_takes_are_accounted_for(converted):
    text = """m (float[16, 16] x) => (float[16, 16] y) {
        a = MatMul(x, w)  b = MatMul(left, a)  c = Einsum<equation = "ij,jk->ik">(b, v)  y = MatMul(c, bad) }"""
    weights = {name: normal(16, 16, seed=seed) for seed, name in enumerate(("w", "left", "v"))}
    converted(parse(text, **weights, bad=np.full((16, 16), np.inf)), "int8/gall")
    ops = converted.report["ops"]
    assert {name: op["format"] for name, op in ops.items()} == {
        "a_node": "int8/gall",
        **{f"{n}_node": "f32" for n in "bcy"},
    }
    assert ["take int8/gall" in ops[f"{name}_node"]["reason"] for name in "bc"] == [True, True]
    assert "no kernel" in ops["y_node"]["reason"]


def test_a_mistyped_keyword_is_not_ignored(converted):
    with pytest.raises(TypeError, match="keep_fp32"):
        converted(mlp(), "f16", keep_fp32="w2")


def test_a_method_that_groups_never_take_needs_no_data(converted):
    converted(mlp(), "int4/g32", methods={"smooth": "on"})
    assert converted.report["formats"] == ["int4/g32"]


def test_convert_io_says_when_it_changes_nothing(converted):
    converted(mlp(), "w2:f16", convert_io=True)
    assert ["--convert-io" in warning for warning in converted.report["warnings"]] == [True]
    converted(mlp(), "f16", convert_io=True)
    assert not converted.report["warnings"]


def test_int8_for_a_target(converted, target):
    converted(convnet(), "int8", convnet_feeds(24), target=target.name)
    feed, options = convnet_feeds(1, seed=5)[0], converted.report["runtimes"][target.name]["runtime_options"]
    assert 0 < error_energy(run(convnet(), feed), target.runtime.open(converted.file, options, 1)(feed)) < 0.01


def test_weights_cannot_saturate_unless_the_format_is_spelled_out(converted):
    assert largest_code(converted(mlp(), "int8", FEEDS)) == 63
    assert largest_code(converted(mlp(), "int8", FEEDS, portable=True)) == 63
    assert converted.report["formats"] == ["int8/channel/7bit", "uint8"]
    assert largest_code(converted(mlp(), "int8/channel", FEEDS, portable=True)) == 127
    assert largest_code(converted(mlp(), "w2:int8/channel/4bit", FEEDS)) == 7


@pytest.mark.parametrize(
    ("dt", "options", "layers"),
    [
        ("w2:int8+w1:f32", {}, "second"),
        ("w3:int8", {}, "y"),
        ("y_node:int8+x:uint8", {}, "first y"),
        ("int8", {"keep_f32": "y_node"}, "first second"),
        ("int8", {"keep_f32": ["w3", "b1"]}, "second"),
        ("int8", {"keep_f32": "hidden"}, "first y"),
        ("int8", {"keep_f32": "*_node", "pins": {"w1": "int8"}}, "first"),
        ("int8", {"ops": "Gemm"}, "y"),
        ("int8", {"ops": "MatMul"}, "first second"),
        ("f32", {"pins": {"[fs]*_node": "int8"}}, "first second"),
    ],
)
def test_names_choose_the_layers(converted, dt, options, layers):
    assert quantized(converted(mlp(), dt, FEEDS, **options)) == {f"{name}_node" for name in layers.split()}


def test_a_named_activation_gets_the_named_type(converted):
    result = converted(mlp(), "hidden:int8", FEEDS)
    (quantize,) = (node for node in nodes_of(result) if node.op_type == "QuantizeLinear")
    assert weight_types(result)[quantize.input[2]] == onnx.TensorProto.INT8
    assert error_energy(run(mlp(), FEEDS[0]), run(result, FEEDS[0])) < 0.01


def test_named_floats_change_only_their_ops(converted):
    result = converted(mlp(), "w1:bf16+deeper:f16")
    assert weight_types(result) == {"w1": BF16, "b1": F32, "w2": F32, "w3": F32, "b3": F32}
    assert [result_types(result)[f"{name}_node"] for name in ("first", "second", "deeper")] == [BF16, F32, F16]


@pytest.mark.parametrize(("dt", "pins"), [("int8", {"y_node": "f16"}), ("f16", {"w[12]": "int8"})])
def test_integers_and_floats_in_one_file(converted, dt, pins):
    result = converted(mlp(), dt, FEEDS, pins=pins)
    assert quantized(result) == {"first_node", "second_node"}
    assert result_types(result)["y_node"] == F16
    assert error_energy(run(mlp(), FEEDS[0]), run(result, FEEDS[0])) < 0.01


def test_nodes_that_are_fused_or_folded_keep_their_names(converted):
    assert "stem_node" not in quantized(converted(convnet(), "int8", convnet_feeds(8), keep_f32="normed_node"))
    result = converted(encoder(), "f16", encoder_feeds(8), keep_f32="erf_node", pins={"wq": "int8"})
    (gelu,) = (node.name for node in nodes_of(result) if node.op_type == "Gelu")
    assert [result_types(result)[name] for name in ("up_node", gelu, "down_node")] == [F16, F32, F16]
    text = "m (float[n, 64] x) => (float[n, 64] y) { t = Transpose(w)  h = MatMul(x, t)  y = MatMul(h, v) }"
    model = parse(text, w=normal(64, 64), v=normal(64, 64, seed=1))
    for name in ("w", "t", "t_node"):
        assert quantized(converted(model, f"{name}:int8", FEEDS)) == {"h_node"}


def test_unnamed_and_duplicate_nodes(converted, cli):
    model = mlp()
    for node, name in zip(model.graph.node, ["twin", "", "", "twin", "", ""], strict=True):
        node.name = name
    assert quantized(converted(model, "int8", FEEDS, keep_f32="twin")) == {"Gemm:y"}
    assert quantized(converted(model, "twin:second:int8+Gemm:y:int8", FEEDS)) == {"twin:second", "Gemm:y"}
    status, out, _ = cli("inspect", saved(model, "model.onnx"), "--names")
    assert status == 0
    assert all(name in out for name in ("twin:second", "Gemm:y", "deeper", "w3"))


RESIZE = parse("m (float[1, 1, 4, 4] x) => (float[1, 1, 8, 8] y) { y = Resize(x, , scales) }", scales=[1.0, 1, 2, 2])


@pytest.mark.parametrize(
    ("model", "dt", "options", "words"),
    [
        (mlp(), "hiden:f16", {}, ["hiden", "'hidden'"]),
        (mlp(), "f16", {"keep_f32": "block*"}, ["--keep-f32 block*", "matches no"]),
        (mlp(), "b3:int8", {}, ["'b3'", "Gemm", "f16"]),
        (mlp(), "biased:int8", {}, ["'biased'", "Relu", "f16"]),
        (mlp(), "w1:uint8", {}, ["'w1'", "MatMul", "int8/channel"]),
        (mlp(), "w1:f16+first:bf16", {}, ["disagree", "MatMul"]),
        (mlp(), "w1:int8+x:f32", {}, ["disagree", "MatMul"]),
        (mlp(), "w1:bf16", {"target": "ort-cpu"}, ["'w1'", "MatMul", "no bf16 kernel", "f16 or f32"]),
        (RESIZE, "scales:f16", {}, ["'scales'", "Resize", "is f32"]),
        (encoder(), "input_ids:f16", {}, ["'input_ids'", "Gather", "int64"]),
        (mlp(), "int4", {}, ["int4", "cannot be written"]),
        (mlp(), "int8/tensor", {}, ["int8/channel"]),
        (mlp(), "f16", {"ops": "MatMul,Rilu"}, ["'Rilu'", "Relu"]),
        (mlp(), "f16", {"ops": "Conv"}, ["no op that the model has"]),
        (mlp(), "int8", {"convert_io": True}, ["--convert-io"]),
        (mlp(), "int8", {"data": None}, ["--data"]),
        *(
            pytest.param(mlp(), dt, {"target": "openvino-cpu", **options}, ["override", word], marks=needs_openvino)
            for dt, options, word in [
                ("bf16", {"keep_f32": "w1"}, "w1"),
                ("bf16", {"ops": "Relu"}, "--ops"),
                ("w1:bf16", {}, "w1"),
            ]
        ),
    ],
)
def test_what_cannot_be_done_is_refused(converted, tmp_path, model, dt, options, words):
    with pytest.raises(InputError) as refusal:
        converted(model, dt, **{"data": FEEDS if "int8" in dt else None, **options})
    assert [word for word in words if word not in str(refusal.value)] == []
    assert list(tmp_path.iterdir()) == []


def test_the_command(cli):
    saved(mlp(), "model.onnx")
    np.savez("data.npz", x=normal(9, 64))
    status, out, _ = cli(
        "convert", "model.onnx", "--dt", "e5m6", "--pin", "w1:int8", "--data", "data.npz", "-o", "new/a.onnx"
    )
    assert status == 0
    assert "e5m6 is simulated" in out
    assert "ort-cpu loads it" in out
    status, out, err = cli("convert", "new/a.onnx", "--dt", "f16", "--target", "ort-cpu", "-o", "new/b.onnx", "--json")
    assert (status, err, json.loads(out)["formats"]) == (0, "", ["f16"])
    assert "e5m6" in str(onnx.load("new/b.onnx").metadata_props)
    assert sorted(path.name for path in Path("new").iterdir()) == ["a.onnx", "b.onnx"]


def test_no_input_is_overwritten(cli):
    onnx.save(mlp(), "model.onnx", save_as_external_data=True, location="other.onnx.data")
    np.savez("data.npz", x=normal(9, 64))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for output in ("model.onnx", "other.onnx", "other.onnx.data", "data.npz", "."):
        assert cli("convert", "model.onnx", "--dt", "f16", "--data", "data.npz", "-o", output)[0] == 2
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_external_weights_are_named_after_the_file_and_a_failure_leaves_the_old_one(converted, tmp_path, monkeypatch):
    monkeypatch.setattr("narrowcast.backends.onnx.io.files._LARGEST_INLINE_BYTES", 0)
    converted(mlp(), "f16")
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert before.keys() == {"converted.onnx", "converted.onnx.data"}
    assert error_energy(run(mlp(), FEEDS[0]), run(converted.file, FEEDS[0])) < 1e-4
    monkeypatch.setitem(TARGETS, "ort-cpu", on_ort(RefusesAll))
    with pytest.raises(InputError, match="ort-cpu cannot load"):
        convert(mlp(), "bf16", converted.file, target="ort-cpu")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_search_plan_holds_its_pins(tmp_path):
    calibrated, rules = Calibrated(mlp(), FEEDS, tmp_path), Rules(parse_pins("w1", {"y_node": "int8/channel"}))
    plan = Planner(calibrated.network, calibrated.observations, rules, False).plan(recipe_of(ORT, "qdq"), INT7_WEIGHTS)
    assert (plan.integer_layers, plan.widenable_layers) == ({"second_node", "y_node"}, {"second_node"})
    assert [str(plan.at(name, WEIGHT).format) for name in ("second_node", "y_node")] == [
        "int8/channel/7bit",
        "int8/channel",
    ]


def test_recipes_that_would_override_a_pin_are_ruled_out(tmp_path):
    network = Calibrated(mlp(), FEEDS, tmp_path).network
    recipes = [
        (ORT, recipe)
        for recipe in (*ORT.capabilities.recipes(frozenset()), Recipe("bf16", "float", floats=BF16_FORMAT))
    ]

    def left(keep_f32=None, **pins):
        return {recipe.family for _, recipe in filter_by_pins(recipes, Rules(parse_pins(keep_f32, pins)), network)[0]}

    assert left("w1") == set(FAMILIES) - {"bf16", "f16"}
    assert left(w1="int8") == {"qoperator", "qdq"}
    assert left(w1="int4/g32") == set(FAMILIES) - {"bf16", "f16", "f32"}
    with pytest.raises(InputError, match="needs --recipe fp8"):
        left(w1="fp8_e4m3")
    assert left(w1="bf16") == {"bf16"}
    with pytest.raises(InputError, match="would override --pin w1:f16"):
        left(w1="f16")
    with pytest.raises(InputError, match="Choose from: int8/channel, int8/channel/7bit"):
        left(w1="int8/channel/4bit")


def test_a_half_precision_model_is_converted_from_its_own_values(converted):
    half = converted(mlp(), "f16")
    for dt, dtype in (("f32", F32), ("bf16", BF16), ("f16", F16)):
        result = converted(half, dt)
        assert set(weight_types(result).values()) == {dtype}
        assert not chained_casts(result)
        assert error_energy(run(mlp(), FEEDS[0]), run_narrow(result, FEEDS[0])) < 1e-3


def test_a_name_that_two_branches_use_matches_in_both(converted):
    branch = "b () => (float[n, 64] p) { u = MatMul(x, w)  p = Tanh(u) }"
    text = f"""m (float[n, 64] x, bool go) => (float[n, 64] y) {{
        y = If(go) <then_branch = {branch}, else_branch = {branch}> }}"""
    result = converted(parse(text, w=normal(64, 64)), "u:f16")
    assert [result_types(result)[node.name] for node in nodes_of(result) if node.op_type == "MatMul"] == [F16, F16]
