import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from narrowcast.backends.onnx.layers.registry import find_layers
from narrowcast.backends.onnx.passes.last_logits import keep_last_logits
from narrowcast.backends.onnx.passes.shortlist import add_shortlist
from narrowcast.backends.onnx.pipeline import run_passes
from narrowcast.quantization.passes import Pass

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
