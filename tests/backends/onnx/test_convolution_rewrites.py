"""The exact rewrites round convolutions: equal to the original, and declining where they would be wrong."""

import pytest

from narrowcast.backends.onnx.passes.concats import split_concats
from narrowcast.backends.onnx.passes.focus import fuse_focus
from narrowcast.backends.onnx.passes.pools import chain_pools, pool_means

from graphs import assert_same, normal, ops, parse, rewritten

CONSTANTS = {
    **{f"at{index}": [index] for index in range(5)},
    **{"end": [2**62], "both": [2, 3], "last_two": [-1, -2], "twice": [1.0, 1.0, 2.0, 2.0], "b": normal(5)},
    **{"stem": normal(5, 12, 3, 3), "point": normal(5, 6, 1, 1), "wide": normal(5, 6, 3, 3)},
}


def applied(body, rewrite, size=8, outputs="float[?, ?, ?, ?] y"):
    model = parse(f"g (float[2, 3, {size}, 8] x) => ({outputs}) {{ {body} }}", **CONSTANTS)
    result = rewritten(model, rewrite)
    assert_same(model, result, {"x": normal(2, 3, 8, 8) - 1})
    return result


def focus(conv="pads = [1, 1, 1, 1]", end="end", step="at2"):
    rows = " ".join(f"r{i} = Slice(x, at{i}, {end}, at2, {step})" for i in range(2))
    parts = " ".join(f"p{i}{j} = Slice(r{i}, at{j}, end, at3, at2)" for i in range(2) for j in range(2))
    return f"{rows} {parts} dealt = Concat<axis = 1>(p00, p10, p01, p11) y = Conv<{conv}>(dealt, stem, b)"


@pytest.mark.parametrize("conv", ["pads = [1, 1, 1, 1]", "pads = [0, 1, 2, 0], strides = [2, 1]"])
def test_focus_is_one_convolution(conv):
    assert ops(applied(focus(conv), fuse_focus)) == {"Conv": 1}


@pytest.mark.parametrize(
    ("body", "size"),
    [
        (focus(end="at4"), 8),
        (focus(step="at4"), 8),
        (focus("dilations = [2, 2], pads = [1, 1, 1, 1]"), 8),
        (focus('auto_pad = "SAME_UPPER"'), 8),
        (focus(), "height"),
    ],
)
def test_focus_declines(body, size):
    assert ops(applied(body, fuse_focus, size))["Concat"] == 1


def upsampled(mode):
    return f"""
        small = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)  large = Resize<mode = "{mode}">(small, , twice)
        joined = Concat<axis = 1>(large, x)
    """


@pytest.mark.parametrize(("mode", "resized"), [("nearest", "Conv"), ("linear", "MaxPool")])
def test_a_pointwise_convolution_reads_each_part_of_a_concat(mode, resized):
    result = applied(f"{upsampled(mode)} y = Conv(joined, point, b)", split_concats)
    makers = {node.output[0]: node.op_type for node in result.graph.node}
    assert (ops(result)["Concat"], ops(result)["Conv"]) == (0, 2)
    assert [makers[node.input[0]] for node in result.graph.node if node.op_type == "Resize"] == [resized]


@pytest.mark.parametrize(
    "readers",
    [
        "y = Conv(joined, wide, b)",
        "y = Conv<strides = [2, 2]>(joined, point, b)",
        "y = Conv<pads = [1, 1, 1, 1]>(joined, point, b)",
        "c = Conv(joined, point, b) y = Concat<axis = 1>(c, joined)",
    ],
)
def test_other_readers_keep_their_concat(readers):
    assert ops(applied(f"{upsampled('nearest')} {readers}", split_concats))["Conv"] == 1


@pytest.mark.parametrize(("axes", "pools"), [("both", 1), ("last_two", 1), ("at3", 0), ("at1", 0)])
def test_only_a_mean_over_all_positions_is_a_pool(axes, pools):
    assert ops(applied(f"y = ReduceMean(x, {axes})", pool_means))["GlobalAveragePool"] == pools


@pytest.mark.parametrize(
    ("last", "windows"),
    [
        ("kernel_shape = [7, 7], pads = [3, 3, 3, 3]", [3, 3, 3]),
        ("kernel_shape = [7, 7], pads = [2, 2, 4, 4]", [3, 3, 7]),
        ("kernel_shape = [4, 4], pads = [3, 3, 3, 3], dilations = [2, 2]", [3, 3, 4]),
    ],
)
def test_a_pyramid_of_pools_becomes_a_chain(last, windows):
    body = f"""
        a = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x)
        c = MaxPool<kernel_shape = [5, 5], pads = [2, 2, 2, 2]>(x)
        d = MaxPool<{last}>(x)  y = Concat<axis = 1>(x, a, c, d)
    """
    attributes = [given for node in applied(body, chain_pools).graph.node for given in node.attribute]
    assert sorted(given.ints[0] for given in attributes if given.name == "kernel_shape") == windows
