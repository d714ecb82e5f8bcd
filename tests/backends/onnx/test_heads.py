"""Attention as timm and torch.export spell it."""

import numpy as np
import pytest

from narrowcast.backends.onnx.passes.attention import fuse_attention
from narrowcast.backends.onnx.passes.heads import respell_heads

from graphs import assert_same, normal, ops, parse, rewritten

FUSED = "qkv = MatMul(x, w) five = Reshape<allowzero=1>(qkv, cut5) parts = Transpose<perm=[2, 0, 3, 1, 4]>(five)"
SQUEEZES = "q = Squeeze(q1, at0) k = Squeeze(k1, at0) v = Squeeze(v1, at0)"
CUTS = {
    "split": f"{FUSED} q1, k1, v1 = Split<num_outputs=3>(parts) {SQUEEZES}",
    "slice": f"{FUSED} q1 = Slice(parts, at0, at1, at0) k1 = Slice(parts, at1, at2, at0)"
    f" v1 = Slice(parts, at2, at3, at0) {SQUEEZES}",
    "gather": f"{FUSED} q = Gather(parts, two) k = Gather(parts, zero) v = Gather(parts, one)",
    "apart": " ".join(
        f"{n}3 = MatMul(x, w{n}) {n}4 = Reshape<allowzero=1>({n}3, cut4) {n} = Transpose<perm=[0, 2, 1, 3]>({n}4)"
        for n in "qkv"
    ),
}
FEEDS = [{"x": normal(batch, 5, 8)} for batch in (1, 3)]


def attention(cut, visible=(True,) * 5, **shapes):
    text = f"""g (float[batch, 5, 8] x) => (float[batch, 5, 8] y) {{ {cut}
        flat = Reshape(k, flatten) swapped = Transpose<perm=[0, 2, 1]>(flat) kt = Reshape(swapped, restore)
        width = Cast<to=1>(at2) root = Sqrt(width) scale = Div(unit, root)
        qs = Mul(q, scale) ks = Mul(kt, scale) s = MatMul(qs, ks)
        n = Shape<end=1>(x) size = Concat<axis=0>(n, at1, at1, at1) flags = Expand(visible, size)
        mask = Where(flags, nothing, lowest) masked = Add(s, mask) p = Softmax(masked)
        nan = IsNaN(p) guarded = Where(nan, nothing, p) pv = MatMul(guarded, v)
        back = Transpose<perm=[0, 2, 1, 3]>(pv) y = Reshape<allowzero=1>(back, join) }}"""
    shapes = {"cut5": [-1, 5, 3, 2, 4], "cut4": [-1, 5, 2, 4], "flatten": [-1, 5, 4], "restore": [-1, 2, 4, 5]} | shapes
    numbers = {"zero": 0, "one": 1, "two": 2, "unit": 1.0, "nothing": 0.0, "lowest": -1e30}
    numbers |= {f"at{index}": [index] for index in range(4)}
    weights = {"w": normal(8, 24)} | {f"w{n}": normal(8, 8, seed=seed, scale=0.5) for seed, n in enumerate("qkv")}
    return parse(text, **shapes, **numbers, **weights, join=[-1, 5, 8], visible=np.reshape(visible, (1, 1, 1, 5)))


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("last_is_visible", [True, False])
def test_respelled_attention_equals_the_original_and_fuses(cut, last_is_visible):
    model = attention(CUTS[cut], (True,) * 4 + (last_is_visible,))
    assert not ops(rewritten(model, fuse_attention))["MultiHeadAttention"]
    respelled, fused = rewritten(model, respell_heads), rewritten(model, respell_heads, fuse_attention)
    assert {"q", "kt", "v", "qs", "ks"} <= {name for node in respelled.graph.node for name in node.output}
    assert ops(fused)["MultiHeadAttention"] == 1
    assert bool(ops(fused)["Where"]) != last_is_visible
    assert_same(model, respelled, *FEEDS)
    assert_same(model, fused, *FEEDS)


@pytest.mark.parametrize(
    "model",
    [
        attention(CUTS["split"].replace("[2, 0, 3, 1, 4]", "[3, 0, 2, 1, 4]"), cut5=[-1, 5, 2, 3, 4]),
        attention(CUTS["apart"].replace("Transpose<perm=[0, 2, 1, 3]>(q4)", "Reshape(q3, other)"), other=[-1, 2, 5, 4]),
    ],
    ids=["each head's Q, K and V together", "heads cut across the tokens"],
)
def test_other_layouts_are_left_alone(model):
    assert ops(rewritten(model, respell_heads)) == ops(rewritten(model))
