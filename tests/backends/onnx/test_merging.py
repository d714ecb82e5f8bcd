"""Token merging, against the same transformer in NumPy."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from narrowcast.backends.onnx.analysis.indices import index_floats
from narrowcast.backends.onnx.analysis.tokens import find_merge_points
from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.backends.onnx.passes.merging import merge_tokens
from narrowcast.backends.onnx.passes.preparation import PREPARATION
from narrowcast.quantization.calibrated_plan import CalibratedPlan
from narrowcast.quantization.passes import Pass
from narrowcast.runtimes.registry import TARGETS

from building import Calibrated, recipes_of
from graphs import normal, run, saved
from vits import DEPTH, PATCHES, WIDTH, Vit

FIRST, SECOND, LAST = (f"p{layer}_node" for layer in range(DEPTH))
MERGES = {FIRST: 5, SECOND: 3}


def network_of(vit, folder, merges=None):
    network = OnnxNetwork(saved(vit.model(), folder / "vit.onnx"), folder)
    if merges is not None:
        network.preparation = [*PREPARATION, Pass("merge_tokens", lambda model: merge_tokens(model, merges))]
    return network


def prepared(vit, folder):
    return ir.load(network_of(vit, folder).write([]))


def answers(target, file, images):
    with target.runtime.open(file, target.capabilities.float_options, 1) as runner:
        return runner({"image": images})[0]


@pytest.mark.parametrize("target", ["ort-cpu", "openvino-cpu"])
@pytest.mark.parametrize(
    ("vit", "merges"),
    [
        (Vit(), MERGES),
        (Vit(), {SECOND: PATCHES - 1, FIRST: 0}),
        (Vit("two", special=2), MERGES),
        (Vit("class", special=3, inner=16), MERGES),
        (Vit("mean", special=0), MERGES | {LAST: 2}),
        (Vit("patches"), MERGES),
        (Vit("both"), MERGES | {LAST: 2}),
    ],
)
def test_merged_model_matches_numpy(tmp_path, target, vit, merges):
    file = network_of(vit, tmp_path, merges).write([])
    for images in (normal(1, 3, 8, 8), normal(3, 3, 8, 8)):
        wanted = np.array([vit.answer(image, merges) for image in images])
        np.testing.assert_allclose(answers(TARGETS[target], file, images), wanted, rtol=1e-4, atol=2e-5)
        assert np.abs(wanted - [vit.answer(image, {}) for image in images]).max() > 1e-3


@pytest.mark.parametrize("head", ["class", "both"])
def test_merging_copies_equals_the_original(tmp_path, head):
    vit, images = Vit(head, positions=0), normal(2, 3, 8, 8)
    images[:, :, 2:] = np.tile(images[:, :, :2, :2], (3, 4))  # 13 patches are one
    file = network_of(vit, tmp_path, {FIRST: 12}).write([])
    np.testing.assert_allclose(run(file, {"image": images}), run(vit.model(), {"image": images}), rtol=1e-4, atol=2e-5)


def test_points_have_their_tokens_and_work(tmp_path):
    points = find_merge_points(prepared(Vit("both", special=2), tmp_path))
    assert [(point.name, point.tokens, point.protected) for point in points] == [
        (n, 18, 2) for n in (FIRST, SECOND, LAST)
    ]
    ffn, attention = 2 * WIDTH * 48, 4 * WIDTH * WIDTH + 2 * 18 * WIDTH
    total = PATCHES * 12 * WIDTH + 18 * DEPTH * (ffn + attention) + WIDTH * 10
    assert [point.work * total for point in points] == pytest.approx([ffn + n * (ffn + attention) for n in (2, 1, 0)])


def test_a_patch_that_is_read_by_position_is_protected(tmp_path):
    assert {point.protected for point in find_merge_points(prepared(Vit("two"), tmp_path))} == {2}


@pytest.mark.parametrize(
    ("edits", "reason"),
    [
        ({"10] y)": "10] y, float[batch, 17, 32] z)"}, "every token of 'z' is needed"),
        ({"10] y)": "10] y, float[batch, 2, 17, 17] p2)"}, "inside of the attention|'qc2_node'"),
        ({"p2 = Softmax(s2)": "b2 = Add(s2, bias) p2 = Softmax(b2)"}, "has a mask or a position bias"),
        ({"x2 = Add(r1, d1)": "e = Add(r1, d1) x2 = Add(e, position)"}, "'x2_node' depends on the tokens' number"),
        ({"x2 = Add(r1, d1)": "x2 = Add(x0, d1)"}, "'x2_node' depends"),
        ({"f1 = Relu(u1)": "f1 = CumSum(u1, one)"}, "CumSum 'f1_node' depends"),
        ({"f1 = Relu(u1)": "f1 = Softmax<axis=1>(u1)"}, "Softmax 'f1_node' depends"),
        ({"v2 = MatMul(h2": "v2 = MatMul(h0"}, "keys or values from elsewhere"),
        ({"(z, zero)": "(z, last)"}, "Gather .* depends"),
        ({"Gather<axis=1>(z, zero)": "ReduceSum<keepdims=0>(z, ones)"}, "ReduceSum 'pooled_node' depends"),
    ],
)
def test_declines_where_tokens_are_needed(tmp_path, edits, reason):
    model = prepared(Vit(edits=edits), tmp_path)
    assert FIRST not in [point.name for point in find_merge_points(model)]
    with pytest.raises(ValueError, match=reason):
        merge_tokens(model, {FIRST: 2})


def test_declines_text(tmp_path):
    edits = {"image) =>": "image, int64[batch, 17] ids) =>", "x0 = Add(all, position)": "x0 = Gather(table, ids)"}
    model = prepared(Vit(edits=edits), tmp_path)
    assert find_merge_points(model) == []
    with pytest.raises(ValueError, match="do not come from images"):
        merge_tokens(model, {FIRST: 2})


@pytest.mark.parametrize(
    ("merges", "reason"),
    [
        ({"nowhere": 1}, "'nowhere': it is not the Softmax of an attention"),
        ({FIRST: -1}, "whole number from 0, not -1"),
        ({FIRST: 1.5}, "whole number from 0, not 1.5"),
        ({SECOND: 6, FIRST: 10}, "6 tokens cannot be merged at 'p1_node': the most is 5"),
    ],
)
def test_a_schedule_that_does_not_fit_is_refused(tmp_path, merges, reason):
    with pytest.raises(ValueError, match=reason):
        merge_tokens(prepared(Vit(), tmp_path), merges)


@pytest.mark.parametrize("name", ["ort-cpu", "openvino-cpu"])
def test_the_unmerged_models_plans_build_the_merged_one(tmp_path, name):
    vit, target, images = Vit("both"), TARGETS[name], normal(16, 3, 8, 8)
    (tmp_path / "merged").mkdir()
    unmerged, merged = (
        Calibrated(vit.model(), [{"image": images}], tmp_path),
        network_of(vit, tmp_path / "merged", MERGES),
    )
    before, after = ([replace(layer, type=layer.type.name) for layer in n.layers()] for n in (unmerged.network, merged))
    assert before == after
    assert not index_floats(ir.load(merged.write([])))
    wanted = np.array([vit.answer(image, MERGES) for image in images])
    for recipe in recipes_of(target)[:3]:
        plan = unmerged.plan(target, recipe)
        assert merged.refusal(plan, target.capabilities) is None
        file = merged.build(CalibratedPlan(plan, unmerged.statistics, merged.new_cache()), target.capabilities.passes())
        assert np.linalg.norm(answers(target, file, images) - wanted) < 0.08 * np.linalg.norm(wanted)
        if "fuse_attention" in plan.rewrites:
            assert sum(node.op_type in ("QAttention", "Attention") for node in ir.load(file).graph) == DEPTH
