import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from narrowcast.backends.onnx.analysis.shapes import infer_shapes
from narrowcast.backends.onnx.layers.registry import find_layers
from narrowcast.backends.onnx.passes.last_logits import keep_last_logits
from narrowcast.backends.onnx.passes.rotation import choose_rotations, find_divisors, rotate_inputs
from narrowcast.backends.onnx.passes.shortlist import add_shortlist
from narrowcast.backends.onnx.pipeline import run_passes
from narrowcast.quantization.passes import Pass
from narrowcast.quantization.rotation import BLOCK, evened_name, with_evened
from narrowcast.quantization.statistics import TensorStatistics

from graphs import normal, parse

WEIGHTS = {"table": normal(50, 16), "w": normal(16, 16, seed=1), "head": normal(16, 50, seed=2), "one": 1}
TOKENS = {"input_ids": np.array([[3, 4, 5, 6], [9, 8, 7, 1]])}


def model(body):
    text = f"g (int64[b, n] input_ids) => (float[b, n, 50] logits) {{ x = Gather(table, input_ids) {body} }}"
    return ir.from_proto(parse(text, **WEIGHTS))


def logits(graph, *passes):
    run_passes(graph, [Pass("edit", edit, changes_signature=True) for edit in passes])
    return onnxruntime.InferenceSession(ir.to_proto(graph).SerializeToString()).run(None, TOKENS)[0]


def test_the_last_logits_are_the_whole_models_and_layers_keep_their_inputs_names():
    body = "s = CumSum(x, one) h = MatMul(s, w) y = Add(h, x) logits = MatMul(y, head)"
    wanted = logits(model(body))[:, -1:]
    np.testing.assert_allclose(logits(graph := model(body), keep_last_logits), wanted, rtol=1e-5)
    first = next(node for node in graph.graph if node.op_type == "MatMul").inputs[0]
    assert (first.name, first.producer().op_type) == ("s", "GatherND")


def test_logits_that_mix_the_tokens_are_left_whole():
    body = "y = MatMul(x, head) logits = CumSum(y, one)"
    np.testing.assert_array_equal(logits(model(body), keep_last_logits), logits(model(body)))


@pytest.mark.parametrize("count", [1, 5])
def test_a_shortlist_scores_the_coarse_heads_best_again_and_leaves_the_rest(count):
    def coarsen(graph):
        add_shortlist(graph, find_layers(graph.graph)[-1], count, {})
        graph.graph.initializers["head"].const_value = ir.tensor(WEIGHTS["head"].round())

    found, rows = logits(model("logits = MatMul(x, head)"), coarsen), WEIGHTS["table"][TOKENS["input_ids"]]
    coarse, exact = rows @ WEIGHTS["head"].round(), rows @ WEIGHTS["head"]
    is_best = coarse >= np.sort(coarse)[..., -count, None]
    np.testing.assert_allclose(found, np.where(is_best, exact, coarse), atol=0.1)
    assert np.abs(coarse - exact)[is_best].max() > 0.5


def statistics_of(rows):
    """With all of the correlation, so that what follows from it is exact."""
    rows = rows.reshape(-1, rows.shape[-1])
    sizes, directions = np.linalg.eigh(np.corrcoef(rows.T))
    components = (directions * np.sqrt(sizes.clip(0))).T.astype(np.float32)
    return TensorStatistics(rows.min(0), rows.max(0), rows.mean(0), rows.std(0), components, np.ones(rows.shape[1]))


@pytest.mark.parametrize("width", [2 * BLOCK, BLOCK + 8])
@pytest.mark.parametrize("outlier", [0, 1e4])
def test_a_rotation_keeps_the_logits_and_the_tie_and_its_statistics_are_those_of_the_new_inputs(width, outlier):
    table, w = normal(60, width) * np.linspace(0.2, 5, width, dtype=np.float32) + 1, normal(width, width, seed=1) / 8
    body = "x = Gather(table, input_ids) h = MatMul(x, w) y = Tanh(h) logits = MatMul(y, head)"
    text = f"g (int64[b, n] input_ids) => (float[b, n, 60] logits) {{ {body} }}"
    graph = ir.from_proto(parse(text, table=table, w=w, head=table.T.copy()))
    infer_shapes(graph)
    seen = {"x": statistics_of(table), "y": statistics_of(np.tanh(table @ w))}
    seen["x"].high[3] += outlier
    _, first, head = (found.layer.name for found in find_layers(graph.graph))
    divisors = find_divisors(find_layers(graph.graph), seen)
    chosen, fits = choose_rotations(find_layers(graph.graph), seen, divisors, [head]), width % BLOCK == 0
    assert chosen == {first: fits and outlier > 0, head: fits}

    found = logits(graph, lambda model: rotate_inputs(model, divisors, chosen))
    np.testing.assert_allclose(found, np.tanh(table[TOKENS["input_ids"]] @ w) @ table.T, atol=2e-3)
    assert find_layers(graph.graph)[0].layer.is_tied

    name = evened_name("y", fits)
    graph.graph.outputs.append(next(node.outputs[0] for node in graph.graph if node.outputs[0].name == name))
    session = onnxruntime.InferenceSession(ir.to_proto(graph).SerializeToString())
    rows, derived = session.run([name], {"input_ids": np.arange(60)[None]})[0][0], with_evened(seen, divisors)[name]
    np.testing.assert_allclose([derived.mean, derived.deviation], [rows.mean(0), rows.std(0)], atol=1e-3)
