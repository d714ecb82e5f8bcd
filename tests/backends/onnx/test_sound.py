"""What models of sound need: lengths that convolutions set, and the leftovers of their export."""

import numpy as np
import pytest

from narrowcast.backends.onnx.passes.idle import drop_open_masks, fold_instance_gains
from narrowcast.backends.onnx.passes.reshapes import fix_reshapes

from graphs import assert_same, normal, ops, parse, rewritten

CLIPS = [{"x": normal(2, 4, length)} for length in (40, 43, 47, 56)]


def graph(body, **constants):
    return parse(f"g (float[n, 4, t] x) => (float[a, b, c] y) {{ {body} }}", **constants)


@pytest.mark.parametrize(("offset", "trim", "is_proved"), [(-5, -1, True), (-4, -1, False), (-5, -2, False)])
def test_a_length_that_is_computed_again_is_known_to_be_the_convolutions(offset, trim, is_proved):
    model = graph(
        """first = Conv<strides = [2]>(x, w)  second = Conv<strides = [3]>(first, w)
        longer = Conv<pads = [1, 1]>(second, even)  same = Slice(longer, zero, trim, two)
        length = Shape<start = 2>(x)  half = Div(length, two)  less = Add(offset, half)  third = Div(less, three)
        frames = Add(third, one)  batch = Shape<end = 1>(x)  shape = Concat<axis = 0>(batch, four, frames)
        cut = Reshape(same, shape)  y = Neg(cut)""",
        w=normal(4, 4, 4), even=normal(4, 4, 2), zero=[0], one=[1], two=[2], three=[3], four=[4], trim=[trim],
        offset=[offset],
    )  # fmt: skip
    fixed = rewritten(model, fix_reshapes)
    assert ("Div" not in ops(fixed)) == is_proved
    assert_same(model, fixed, *(CLIPS if is_proved else ()))


@pytest.mark.parametrize(("least", "batch", "is_dropped"), [(0, 1, True), (1, 1, False), (0, 3, False)])
def test_a_mask_that_hides_nothing_is_dropped(least, batch, is_dropped):
    model = parse(
        """g (float[1, 4, t] x) => (float[a, b, c] y) {
            sizes = Shape<start = 2>(x)  length = Squeeze(sizes)  count = Range(zero, length, one)
            row = Unsqueeze(count, first)  seen = GreaterOrEqual(row, least)  shape = Concat<axis = 0>(lead, sizes)
            whole = Expand(seen, shape)  mask = Where(whole, nothing, low)
            masked = Add(x, mask)  y = Softmax(masked) }""",
        zero=0, one=1, first=[0], least=least, lead=[batch, 1], nothing=0.0, low=-np.inf,
    )  # fmt: skip
    dropped = rewritten(model, drop_open_masks)
    assert ("Where" not in ops(dropped)) == is_dropped
    assert_same(model, dropped, {"x": normal(1, 4, 9)})


@pytest.mark.parametrize(("shape", "is_folded"), [((4, 1), True), ((4,), False)])
def test_gains_fold_into_an_instance_norm_only_along_its_channels(shape, is_folded):
    model = graph(
        "normed = InstanceNormalization<epsilon = 0.1>(x, g, b)  scaled = Mul(normed, by)  y = Add(scaled, by)",
        g=normal(4), b=normal(4, seed=1), by=normal(*shape, seed=2),
    )  # fmt: skip
    folded = rewritten(model, fold_instance_gains)
    assert ("Mul" not in ops(folded)) == is_folded
    assert_same(model, folded, {"x": normal(2, 4, 4)})
