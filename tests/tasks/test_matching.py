from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from narrowcast.backends.onnx.io.signature import signature_of
from narrowcast.data.signature import TensorSpec
from narrowcast.tasks.matching import align_rows, pair_up

from graphs import normal, parse

ROWS = TensorSpec("rows", np.dtype(np.float32), (1, "n", 4), computed_shape=True, picks_rows=True, is_ranked=True)
LABELS = replace(ROWS, dtype=np.dtype(np.int64), shape=("n",))


def test_the_greatest_gains_are_paired_first():
    rows, columns = pair_up(np.array([[3.0, 2, 0], [4, 1, 0], [0, 0, -1]]))
    assert dict(zip(rows, columns, strict=True)) == {1: 0, 0: 1}


def test_rows_are_put_in_one_order_and_a_lone_row_faces_a_blank():
    rows, labels = 3 * np.eye(4, dtype=np.float32)[None], np.array([0, 1, 2, 3])
    wanted, got, lone = align_rows({0: ROWS, 1: LABELS}, [rows[:, :3], labels[:3]], [rows[:, [2, 0]], labels[[2, 0]]])
    np.testing.assert_array_equal(wanted[0], rows[:, :3])
    np.testing.assert_array_equal(got[0], rows[:, :3] * [[1], [0], [1]])
    assert (got[1].tolist(), lone) == ([0, -1, 2], {0: 1, 1: 1})
    wanted, got, _ = align_rows({1: LABELS}, [rows, labels[:1]], [rows, labels[[1, 0]]])
    assert (wanted[1].tolist(), got[1].tolist()) == ([0, -1], [0, 1])


@pytest.mark.parametrize(("marks", "count"), [({"is_ranked": False}, 3), ({"computed_shape": False}, 2)])
def test_rows_that_the_graph_does_not_pick_keep_their_places(marks, count):
    rows = normal(1, 3, 4)
    other = rows[:, ::-1][:, :count]
    assert align_rows({0: replace(ROWS, **marks)}, [rows], [other])[1][0] is other


@pytest.mark.parametrize(
    ("nodes", "marks"),
    [
        ("h = MatMul(x, w) s = Shape(h) y = Reshape(h, s)", (False, False)),
        ("i = NonZero(x) g = Gather(x, i) y = MatMul(g, w)", (False, False)),
        ("h = MatMul(x, w) i = NonZero(h) y = Gather(x, i)", (True, False)),
        ("h = MatMul(x, w) i = NonZero(h) s = Shape(i) y = ConstantOfShape(s)", (True, False)),
        ("h = MatMul(x, w) i = NonMaxSuppression(x, h) y = Gather(x, i)", (True, True)),
        ("h = MatMul(x, w) v, i = TopK(h, w) j = NonZero(i) y = ScatterND(x, j, h)", (False, False)),
        ("h = MatMul(x, w) n = ReduceSum(h) y = Range(w, n, w)", (True, False)),
    ],
)
def test_the_graph_shows_which_outputs_it_picks(nodes, marks, tmp_path):
    model = parse(f"g (float[n, 4] x) => (float[m, 4] y) {{ {nodes} }}", w=normal(4, 4))
    [spec] = signature_of(ir.from_proto(model).graph, tmp_path)[1]
    assert (spec.computed_shape, spec.is_ranked) == marks


def test_frames_keep_their_order():
    frames = normal(1, 5, 4)
    got = align_rows({0: replace(ROWS, picks_rows=False)}, [frames], [frames[:, :0:-1]])[1][0]
    np.testing.assert_array_equal(got[:, :4], frames[:, :0:-1])
