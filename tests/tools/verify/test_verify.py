import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from narrowcast.tools.verify.job import verify

from building import ORT, Calibrated, recipe_of
from graphs import convnet, convnet_feeds, dense, encoder, encoder_feeds, normal, parse, saved
from in_process import run_workers_here


@pytest.fixture(autouse=True)
def in_process(request, monkeypatch):
    """Each worker costs a second to start, so only the tests that ask for `workers` get them."""

    if "workers" not in request.fixturenames:
        run_workers_here(monkeypatch)


@pytest.fixture
def workers():
    pass


def chain(x="float[n, 8]", y="float[n, 8]", body="y = Tanh(b)", **constants):
    text = f"g ({x} x) => ({y} y) {{ f = Cast<to = 1>(x) a = MatMul(f, w) r = Relu(a) b = MatMul(r, v) {body} }}"
    return parse(text, **{"w": dense(8, 8, 1), "v": dense(8, 8, 2), **constants})


def scaled(model, node_name, factor):
    """With one node's weight, or the scale of its integer weight, multiplied."""
    model = onnx.load(model) if isinstance(model, Path) else model
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    node = next(node for node in model.graph.node if node.name == node_name)
    name = node.input[{"QLinearConv": 4, "MatMulIntegerToFloat": 3}.get(node.op_type, 1)]
    if name not in constants:
        name = next(maker for maker in model.graph.node if name in maker.output).input[1]
    weight = onnx.numpy_helper.to_array(constants[name]) * np.float32(factor)
    constants[name].CopyFrom(onnx.numpy_helper.from_array(weight, name))
    return model


def test_a_model_agrees_with_itself_across_targets(target):
    result = verify(encoder(), encoder(), encoder_feeds(3), target="ort-cpu", other_target=target.name, threads=1)
    assert result and result.passed and "The models agree." in str(result)
    assert (result.report["other"]["target"], result.report["samples"]) == (target.name, 3)


def test_narrow_inputs_and_outputs_are_converted():
    narrow = chain("bfloat16[n, 8]", "bfloat16[n, 8]", "t = Tanh(b) y = Cast<to = 16>(t)")
    result = verify(chain(), narrow, threads=1)
    (output,) = result.report["outputs"]
    assert result and output["types"] == ["float32", "bfloat16"] and 35 < output["sqnr_db"] < 60


def test_a_model_that_one_target_refuses_runs_on_the_next(workers):
    pytest.importorskip("openvino")
    body = "h = Cast<to = 16>(x) e = Softsign(h) y = Cast<to = 1>(e)"
    models = [parse(f"g (float[2, 8] x) => (float[2, 8] y) {{ {nodes} }}", 22) for nodes in ("y = Softsign(x)", body)]
    result = verify(*models, threads=1)
    assert result and [result.report[side]["target"] for side in ("reference", "other")] == ["ort-cpu", "openvino-cpu"]
    assert "ort-cpu cannot load" in str(result)


def test_every_output_is_matched_by_name():
    first = "g (float[4] x) => (float[4] a, int64 b, float[4] c) { a = Relu(x) b = ArgMax<keepdims = 0>(x) c = Neg(x) }"
    second = (
        "g (float[4] x) => (int64 b, float[4] a, float[4] d) { a = Relu(x) b = ArgMin<keepdims = 0>(x) d = Neg(x) }"
    )
    result = verify(parse(first), parse(second), threads=1)
    assert not result
    a, b = result.report["outputs"]
    assert (a["name"], a["problems"], b["name"]) == ("a", [], "b")
    assert b["problems"] == [f"8 of 8 values differ, by at most {b['max_absolute_error']:.0f}"]
    assert "Only the reference has the output 'c'" in str(result) and "other model has the output 'd'" in str(result)


def test_generated_inputs_take_fills_and_shapes(cli):
    for name, op in (("a.onnx", "Mul"), ("b.onnx", "Div")):
        saved(parse(f"g (float[n] x, float[m] k) => (float[n] y) {{ y = {op}(x, k) }}"), name)
    flags = ("--input-dim", "x=5", "--input-dim", "k=5", "--threads", 1)
    assert cli("verify", "a.onnx", "b.onnx", "--fill1", "k", "-q", *flags) == (0, "", "")
    status, out, _ = cli("verify", "a.onnx", "b.onnx", "--fill0", "k", "--json", *flags)
    assert (status, json.loads(out)["outputs"][0]["new_nan_or_inf"]) == (1, 8 * 5)


def test_generated_inputs_fit_a_model_with_fixed_sizes():
    free = parse("g (float[n, ?] x, float[n, 1] k) => (float[n, ?] y) { y = Mul(x, k) }")
    for op, agrees in (("Mul", True), ("Add", False)):
        fixed = parse(f"g (float[4, 3] x, float[m, 1] k) => (float[4, 3] y) {{ y = {op}(x, k) }}")
        result = verify(free, fixed, atol=0, threads=1)
        assert result.passed == agrees and (agrees or "of 96 values" in str(result))


def test_a_pass_that_shows_little_says_so():
    assert not verify(chain(), chain(), threads=1).report["notes"]
    assert "shows little" in str(verify(chain(), chain(v=dense(8, 8, 3)), fills={"x": 0}, threads=1))
    halved = chain(body="h = Cast<to = 10>(b) t = Tanh(h) y = Cast<to = 1>(t)")
    assert "may compute f16 ops in f32" in str(verify(chain(), halved, threads=1))


def test_a_saved_result_runs_with_its_target_and_options(target, tmp_path):
    saved(chain(), tmp_path / "model.onnx")
    options = dict.fromkeys(target.capabilities.float_options, "bf16")
    report = {"format": 1, "target": target.name, "file": "model.onnx", "runtime_options": options, "cpu_features": []}
    (tmp_path / "report.json").write_text(json.dumps(report))
    result = verify(chain(), tmp_path, threads=1)
    assert result and result.report["other"] == {
        "model": str(tmp_path),
        "target": target.name,
        "runtime_options": options,
    }
    assert result.report["tolerance"]["narrowest_format"] == ("bf16" if options else "f32")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.onnx"], "does not exist"),
        (["renamed.onnx"], "matched by name"),
        (["a.onnx", "--atol", "-1"], "0 or more"),
        (["a.onnx", "--data", "x.npz", "--fill0", "x"], "generated inputs"),
        (["a.onnx", "--fill0", "x", "--fill1", "x"], "both"),
        (["a.onnx", "-o", "a.onnx"], "nothing is overwritten"),
        (["a.onnx", "--target", "tpu"], "Unknown target"),
    ],
)
def test_bad_input_is_one_message(cli, arguments, message):
    saved(chain(), "a.onnx")
    saved(parse("g (float[n, 8] z) => (float[n, 8] y) { y = Relu(z) }"), "renamed.onnx")
    status, out, error = cli("verify", "a.onnx", *arguments)
    assert (status, out, error.count("\n")) == (2, "", 1) and message in error


def test_own_errors_stay_at_the_fault_while_accumulated_ones_go_on():
    x = normal(16, 8)
    result = verify(chain(), chain(w=1.25 * dense(8, 8, 1)), [{"x": x}], per_op=True, threads=1)
    ops = {step["node"]: step for step in result.report["per_op"]["ops"]}
    own, accumulated = ([ops[f"{name}_node"][key] for name in "arb"] for key in ("own_error", "accumulated_error"))
    assert own == pytest.approx([0.25, 0, 0], abs=1e-5)
    assert accumulated == pytest.approx([0.25] * 3, abs=1e-5)


def test_bisect_saves_the_op_and_its_inputs(cli, target):
    """With weights in another file, and a folder in the way."""
    onnx.save(chain(), "a.onnx", save_as_external_data=True, location="a.bin", size_threshold=0)
    saved(chain(v=dense(8, 8, 2).T), "b.onnx")
    Path("narrowcast-bisect").mkdir()
    np.savez("x.npz", x=(x := normal(1, 8)))
    status, out, _ = cli("verify", "a.onnx", "b.onnx", "--data", "x.npz", "--bisect", "--other-target", target.name)
    assert status == 1 and "They part at b_node (MatMul)" in out
    folder = Path("narrowcast-bisect-2")
    with np.load(folder / "inputs.npz") as inputs:
        feeds = {"r": inputs["r"][0]}
    np.testing.assert_allclose(feeds["r"], np.maximum(x @ dense(8, 8, 1), 0), atol=1e-6)
    for name, weight in (("reference.onnx", dense(8, 8, 2)), ("other.onnx", dense(8, 8, 2).T)):
        onnx.checker.check_model(folder / name, full_check=True)
        assert [node.name for node in onnx.load(folder / name).graph.node] == ["b_node"]
        (got,) = onnxruntime.InferenceSession(folder / name).run(None, feeds)
        np.testing.assert_allclose(got, feeds["r"] @ weight, atol=1e-6)
    assert cli(*shlex.split(out.splitlines()[-1])[1:], "-q") == (1, "", "")


@pytest.mark.parametrize("flag", ["--tolerance", "--atol"])
def test_the_saved_op_fails_under_the_printed_command(cli, flag):
    saved(chain(), "a.onnx")
    saved(chain(v=dense(8, 8, 2) * np.float32(1.00005)), "b.onnx")
    status, out, _ = cli("verify", "a.onnx", "b.onnx", flag, "1e-6", "--bisect", "--threads", 1)
    assert status == cli(*shlex.split(out.splitlines()[-1])[1:])[0] == 1


def test_a_difference_that_is_undone_is_not_blamed(tmp_path):
    gains = np.exp(normal(8))
    other = chain(body="y = Sigmoid(b)", w=dense(8, 8, 1) * gains, v=dense(8, 8, 2) / gains[:, None])
    result = verify(chain(), other, [{"x": normal(2, 8)}], bisect=tmp_path / "op", threads=1)
    assert result.report["bisect"]["nodes"] == ["y_node"]


def test_a_fault_in_a_body_is_its_outer_nodes(workers, tmp_path):
    def branching(op):
        branches = f"then_branch = t () => (p) {{ p = {op}(b, r) }}, else_branch = e () => (q) {{ q = Neg(b) }}"
        return chain(
            body=f"top = ReduceMax<keepdims = 0>(r) c = Greater(top, low) i = If(c) <{branches}> y = Tanh(i)", low=-1.0
        )

    result = verify(branching("Add"), branching("Sub"), bisect=tmp_path, threads=1)
    assert result.report["bisect"]["nodes"] == ["i_node"]
    assert set(np.load(tmp_path / "inputs.npz")) == {"b", "r", "c"}


def test_a_row_that_was_sliced_early_is_still_matched(tmp_path):
    signature, constants = "g (float[1, 6, 8] x) => (float[1, 1, 8] y)", {"w": dense(8, 8, 1), "row": [4]}
    late = parse(f"{signature} {{ a = MatMul(x, w) b = Tanh(a) c = Exp(b) y = Gather<axis = 1>(c, row) }}", **constants)
    early = parse(f"{signature} {{ s = Gather<axis = 1>(x, row) a = MatMul(s, w) b = Sin(a) y = Exp(b) }}", **constants)
    assert verify(late, early, bisect=tmp_path, threads=1).report["bisect"]["nodes"] == ["b_node"]
    again = verify(tmp_path / "reference.onnx", tmp_path / "other.onnx", tmp_path / "inputs.npz", threads=1)
    assert "normalized error" in again.report["outputs"][0]["problems"][0]


@pytest.mark.parametrize(
    ("make", "samples", "family", "node"),
    [
        (encoder, encoder_feeds, "qdq", "up_node"),
        (encoder, encoder_feeds, "qoperator", "attended_node"),
        (convnet, convnet_feeds, "qoperator", "stem_node"),
    ],
)
def test_a_quantized_model_passes_and_a_fault_in_it_is_found(make, samples, family, node, tmp_path):
    calibrated = Calibrated(make(), samples(16), tmp_path)
    quantized = calibrated.build(ORT, calibrated.plan(ORT, recipe_of(ORT, family), smooth="0.5", centre="on"))
    assert verify(make(), quantized, samples(4), threads=1)
    result = verify(make(), scaled(quantized, node, 3), samples(4), bisect=tmp_path / "op", threads=1)
    assert not result and result.report["bisect"]["node"] == node


def test_a_fault_that_barely_reaches_the_outputs_is_a_note(tmp_path):
    body = "s = Mul(b, small) y = Add(s, f)"
    models = chain(body=body, small=1e-5), chain(body=body, small=1e-5, v=2 * dense(8, 8, 2))
    result = verify(*models, bisect=tmp_path / "op", threads=1)
    assert result and "b_node has an own error of 1," in str(result) and not (tmp_path / "op").exists()
    assert verify(*models, tolerance=1e-6, bisect=tmp_path / "op", threads=1).report["bisect"]["node"] == "b_node"


def test_sequences_and_text_are_compared(tmp_path):
    def model(op):
        body = f"r = {op}(x) s = SequenceConstruct(x, r) t = Cast<to = 8>(r)"
        return parse(f"g (float[3] x) => (seq(float[3]) s, string[3] t) {{ {body} }}")

    assert verify(model("Relu"), model("Relu"), target="ort-cpu")
    result = verify(model("Relu"), model("Abs"), target="ort-cpu", bisect=tmp_path)
    assert all(output["problems"] for output in result.report["outputs"])
    assert result.report["bisect"]["node"] == "r_node"


def test_a_sequence_that_is_cut_elsewhere_differs():
    text = "g (float[6] x) => (seq(float[n]) s) { s = SplitToSequence(x, sizes) }"
    result = verify(parse(text, sizes=[2, 4]), parse(text, sizes=[4, 2]), target="ort-cpu", threads=1)
    assert not result and "shapes [[4], [2]], but" in str(result)


def test_a_model_that_fails_on_a_sample_is_a_mismatch(workers):
    fixed = chain(body="y = Reshape(b, shape)", shape=[1, 8])
    result = verify(chain(), fixed, [{"x": normal(1, 8)}, {"x": normal(2, 8)}], target="ort-cpu", threads=1)
    assert not result and "fails on sample 2" in str(result)


@pytest.mark.parametrize("op", ["Identity", "Dropout"])
def test_ops_that_a_runtime_drops_do_not_stop_the_search(target, op, tmp_path):
    models = (chain(body=f"d = {op}(b) t = {wrong}(d) y = {op}(t)") for wrong in ("Tanh", "Sin"))
    assert verify(*models, other_target=target.name, bisect=tmp_path, threads=1).report["bisect"]["node"] == "t_node"
