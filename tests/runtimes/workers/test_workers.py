"""What crosses to a worker process and back."""

import threading

import numpy as np
import pytest

from narrowcast.progress import NO_LIMIT
from narrowcast.runtimes.registry import find_target
from narrowcast.runtimes.workers.remote import Launch, RemoteRunner

from graphs import normal, parse, saved


def test_large_arrays_cross_in_any_layout_and_a_feed_that_cannot_leaves_the_worker_whole(tmp_path):
    model = saved(parse("g (float[n, m] x) => (float[n, m] y) { y = Neg(x) }"), tmp_path / "model.onnx")
    large = normal(700, 900)
    locked = np.frombuffer(large.tobytes(), np.float32).reshape(large.shape)
    with RemoteRunner(Launch(find_target("ort-cpu"), model, {}, 1), NO_LIMIT) as runner:
        with pytest.raises(TypeError, match="cannot pickle"):
            runner({"x": large, "after": threading.Lock()})
        for array in (large, large.T, large[100:600], large[:, ::2], locked):
            np.testing.assert_array_equal(runner({"x": array})[0], -array, strict=True)
