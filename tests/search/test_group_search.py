"""When a search tries formats other than plain int8, and how it repairs and replays them."""

import json

import numpy as np
import pytest

from narrowcast import InputError, load, optimize

from graphs import dense, error_energy, normal, parse, run
from in_process import run_workers_here

ORT_ONLY = {"targets": ["ort-cpu"], "threads": 1}


@pytest.fixture(autouse=True)
def no_workers(monkeypatch):
    run_workers_here(monkeypatch)


def branches():
    """The first branch is four times as large in the result, so its error is most of the whole."""
    text = """g (float[1, n, 192] x) => (float[1, n, 192] y)
        { loud = MatMul(x, w_loud)  other = Tanh(x)  quiet = MatMul(other, w_quiet)  y = Add(loud, quiet) }"""
    return parse(text, w_loud=4 * dense(192, 192, 0), w_quiet=dense(192, 192, 1))


def feeds(rows):
    return [{"x": normal(1, rows, 192, seed=seed)} for seed in range(24)]


def by_bits(trial):
    return float(sum(c.format.bits for site, c in trial.plan.choices if site.role == "weight") or 64)


def tried(result):
    return {trial["name"].split(",")[0] for trial in result.report["trials"]} & {
        "w4",
        "w8",
        "mxfp4",
        "mxfp8",
        "fp8",
        "int16",
    }


@pytest.mark.parametrize(
    ("options", "wanted"),
    [({}, set()), ({"input_dims": {"x": [1, 1, 192]}}, {"w4", "w8"}), ({"objective": "size"}, {"w4", "w8", "mxfp4"})],
)
def test_weights_alone_are_tried_where_they_could_win(stopwatch, options, wanted):
    assert tried(optimize(branches(), feeds(40), budget="5%", **ORT_ONLY, **options)) == wanted


def test_weights_alone_are_the_fallback_for_int8_inputs(stopwatch):
    # Rows of very different sizes, which no one scale for the whole tensor can serve.
    sizes = np.where(np.arange(40) == 0, 300, 1).astype(np.float32)[:, None]
    text = "g (float[1, n, 256] x) => (float[1, n, 256] y) { product = MatMul(x, w)  y = LpNormalization(product) }"
    data = [{"x": normal(1, 40, 256, seed=seed) * sizes} for seed in range(24)]
    result = optimize(parse(text, w=dense(256, 256, 0)), data, **ORT_ONLY)
    assert [trial["name"] for trial in result.report["trials"] if trial["status"] == "chosen"] == ["w8"]


def test_a_repair_raises_four_bits_to_eight_and_the_plan_replays(stopwatch, target, tmp_path):
    stopwatch.milliseconds = by_bits
    model, data = branches(), feeds(40)
    result = optimize(model, data, budget="0.2%", recipes=["w4"], targets=[target.name], methods={"awq": 0.5})
    result.save(first := tmp_path / "first")
    plan = json.loads((first / "plan.json").read_text())
    formats = {name: roles["weight"]["format"] for name, roles in plan["layers"].items()}
    assert formats == {"loud_node": "int8/gall", "quiet_node": "int4/g32"}
    assert (result.report["kernels"]["not_on_integer_kernels"], result.report["cpu_features"]) == ([], [])
    new = {"x": normal(1, 9, 192)}
    assert error_energy(run(model, new), load(first)(new)) < 0.002

    optimize(model, None, plan=first / "plan.json", recipes=["w4"]).save(tmp_path / "again")
    assert (tmp_path / "again" / "model.onnx").read_bytes() == (first / "model.onnx").read_bytes()

    plan["layers"]["quiet_node"]["input"] = "uint8"
    (edited := tmp_path / "edited.json").write_text(json.dumps(plan))
    with pytest.raises(InputError, match="takes an input in float"):
        optimize(model, None, plan=edited)


def test_a_format_without_a_kernel_is_tried_on_request_and_reported(stopwatch):
    report = optimize(branches(), feeds(8), budget="5%", recipes=["fp8"], **ORT_ONLY).report
    assert report["kernels"]["not_on_integer_kernels"] == ["loud_node", "quiet_node"]


def test_mxfp4_layers_can_be_ranked_and_raised(stopwatch):
    stopwatch.milliseconds = by_bits
    result = optimize(branches(), feeds(40), budget="0.3%", recipes=["mxfp4"], **ORT_ONLY)
    assert [trial["name"] for trial in result.report["trials"] if trial["status"] == "chosen"] == ["mxfp4, 1 fell back"]
