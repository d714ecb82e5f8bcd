"""Taking heads and channels out of a graph, against the same layer in NumPy."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import onnx
import pytest

from narrowcast.backends.onnx.analysis.shapes import infer_shapes
from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.backends.onnx.passes.attention import fuse_attention
from narrowcast.backends.onnx.passes.pruning import prune
from narrowcast.quantization.network import SWITCH
from narrowcast.quantization.passes import Pass
from narrowcast.quantization.pruning.block import Cut
from narrowcast.quantization.pruning.fitting import Fitter
from narrowcast.quantization.unpadding import Unpadding

from encoders import encoder, feeds_of
from graphs import error_energy, normal, ops, run, saved
from prunable import CHANNELS, HEADS, LENGTH, WIDTH, Layer, layer_feeds

X = normal(3, LENGTH, WIDTH)
SPELLINGS = [Layer(), Layer("joined", "gated"), Layer(ffn="gated in one", position_bias=True)]


def network_of(model, folder):
    return OnnxNetwork(saved(model, folder / "float.onnx"), folder)


def pruned(network, cuts, *then):
    passes = [Pass("prune", partial(prune, cuts=cuts)), Pass("infer_shapes", infer_shapes)]
    return network.write([*passes, *(Pass("then", step) for step in then)])


def fitter_of(network, folder, feeds):
    stages = network.stages([block.name for block in network.blocks()])
    return Fitter(stages, [(feed, 1.0) for feed in feeds], lambda file: nullcontext(partial(run, file)), folder)


@pytest.mark.parametrize("layer", SPELLINGS)
def test_a_cut_equals_silencing_those_units_and_attention_still_fuses(layer, tmp_path):
    network, heads, channels = network_of(layer.model(), tmp_path), (0, 2, 3), (1, 5, 6, 63)
    assert [(b.name, b.kind, b.units) for b in network.blocks()] == [
        ("o_node", "heads", HEADS),
        ("d_node", "channels", CHANNELS),
    ]
    cuts = [Cut("o_node", heads), Cut("d_node", channels)]
    np.testing.assert_allclose(run(pruned(network, cuts), {"x": X})[0], layer.answer(X, heads, channels), atol=2e-5)
    fused = onnx.load(file := pruned(network, cuts, fuse_attention))
    assert ops(fused)["MultiHeadAttention"] == 1
    assert {(WIDTH // HEADS, WIDTH), (CHANNELS - 4, WIDTH)} <= {tuple(t.dims) for t in fused.graph.initializer}
    np.testing.assert_allclose(run(file, {"x": X})[0], layer.answer(X, heads, channels), atol=2e-5)


@pytest.mark.parametrize(
    ("seen", "left"), [("p", "d_node"), ("kh", "d_node"), ("v", "d_node"), ("ub", "o_node"), ("a", "o_node")]
)
def test_a_block_whose_inside_is_read_elsewhere_is_left_alone(seen, left, tmp_path):
    network = network_of(Layer(more=f"extra = Neg({seen})").model(), tmp_path)
    assert [block.name for block in network.blocks()] == [left]


@pytest.mark.parametrize("layer", [Layer().with_twins(), Layer("joined", "gated").with_twins()])
def test_the_ranking_finds_what_is_repeated_and_the_refit_makes_up_for_it(layer, tmp_path):
    network = network_of(layer.model(), tmp_path)
    fitter = fitter_of(network, tmp_path, layer_feeds(60))
    heads = tuple(fitter.rank(lambda: None)[0]["o_node"].order[: HEADS // 2].tolist())
    assert sorted(head % 2 for head in heads) == [0, 1]
    channels = tuple(range(CHANNELS // 2))
    cuts = fitter.refit({"o_node": heads, "d_node": channels}, lambda: None)
    wanted = layer.answer(X)
    silenced = error_energy([wanted], [layer.answer(X, heads, channels)])
    assert error_energy([wanted], run(pruned(network, cuts), {"x": X})) < 0.02 * silenced


def test_a_later_block_makes_up_for_an_earlier_one(tmp_path):
    layer = Layer()
    network, feeds = network_of(layer.model(), tmp_path), layer_feeds(100)
    cuts = fitter_of(network, tmp_path, feeds).refit({"o_node": (1,)}, lambda: None)
    x = np.concatenate([feed["x"] for feed in feeds])
    both, first = (error_energy([layer.answer(x)], run(pruned(network, own), {"x": x})) for own in (cuts, cuts[:1]))
    assert [cut.removed for cut in cuts] == [(1,), ()]
    assert both < 0.9 * first


def test_each_position_of_the_switch_equals_that_cut_alone(tmp_path):
    layer = Layer()
    network = network_of(layer.model(), tmp_path)
    _, cuts = fitter_of(network, tmp_path, layer_feeds(30)).rank(lambda: None)
    switched = network.build_switched_cuts(cuts)
    assert len(cuts) == 4
    for index, cut in enumerate(cuts):
        got = run(switched, {"x": X, SWITCH: np.array(index)})[0]
        np.testing.assert_allclose(got, run(pruned(network, [cut]), {"x": X})[0], atol=2e-5)


@pytest.mark.parametrize("pack", [False, True])
def test_a_model_that_skips_its_padding_can_be_pruned(pack, tmp_path):
    network, feeds = network_of(encoder(head="mean"), tmp_path), feeds_of("111000", "111110")
    cuts = [Cut("o0_node", (1,)), Cut("down1_node", tuple(range(16)))]
    wanted = run(pruned(network, cuts), feeds)[0]
    network.unpad(Unpadding("mask", pack))
    np.testing.assert_allclose(run(pruned(network, cuts), feeds)[0], wanted, atol=2e-5)
    assert len(fitter_of(network, tmp_path, [feeds] * 4).refit({"o0_node": (1,)}, lambda: None)) == 4
