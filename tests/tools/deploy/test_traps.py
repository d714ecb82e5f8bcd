"""Ways in which a deployment could answer wrongly, or not at all."""

import os
import shutil

import numpy as np
import pytest

import narrowcast
from narrowcast.errors import InputError, WorkerLost
from narrowcast.measure.cores import usable_cpus
from narrowcast.runtimes.ort.runner import OrtRunner

from deploying import assert_runs_as, compiled, hurry
from graphs import mlp, normal, parse


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    hurry(monkeypatch)


@pytest.mark.parametrize(
    "text",
    [
        """f (float[batch, 4] x, float[batch, 4] mask) => (float[batch, 4] y) {
            flat = Reshape(mask, all)  mean = ReduceMean(flat)  y = Div(x, mean) }""",
        """f (float[2, 4] x, int64[2] lengths) => (float[2, 4] y) {
            most = ReduceMax(lengths)  wide = Cast<to = 1>(most)  y = Div(x, wide) }""",
    ],
)
def test_rows_that_mix_through_a_mask_or_their_lengths_are_refused(tmp_path, text):
    with pytest.raises(InputError, match="mixes rows"):
        compiled(tmp_path, parse(text, all=[-1]), "micro_batch_size = 2")


def test_a_mask_that_keeps_to_its_row_and_an_input_without_a_batch_are_taken(tmp_path):
    model = parse("""f (float[batch, n] x, float[batch, n] mask, float[n] place) => (float[batch, n] y) {
        kept = Mul(x, mask)  y = Add(kept, place) }""")
    folder, _ = compiled(tmp_path, model, "micro_batch_size = 2")
    assert_runs_as(model, folder, {"x": normal(5, 7), "mask": normal(5, 7, seed=1), "place": normal(7)})


def test_a_cut_leaves_free_a_rank_that_depends_on_the_feed(tmp_path):
    text = "f (float[batch, 4] x) => (float[] y) { a = MatMul(x, v)  b = Squeeze(a)  y = MatMul(b, w) }"
    model = parse(text, v=normal(4, 8), w=normal(8, 2))
    assert_runs_as(model, compiled(tmp_path, model, "num_devices = 2")[0], {"x": normal(3, 4)}, {"x": normal(1, 4)})


def test_an_old_batch_norm_in_training_form_gets_its_running_statistics(tmp_path):
    text = (
        "f (float[batch, 2] x) => (float[batch, 2] y) { y, a, b, c, d = BatchNormalization(x, one, nil, mean, four) }"
    )
    model = parse(text, opset=13, one=[1.0, 1.0], nil=[0.0, 0.0], mean=[1.0, 3.0], four=[4.0, 4.0])
    with narrowcast.load(compiled(tmp_path, model, "micro_batch_size = 2")[0]) as runner:
        np.testing.assert_allclose(runner({"x": np.float32([[3, 3]])})[0], [[1, 0]], atol=1e-5)


def test_a_lost_worker_is_not_replaced_from_a_folder_that_was_compiled_anew(tmp_path, monkeypatch):
    folder, newer = (compiled(tmp_path, mlp(), "num_devices = 2")[0] for _ in range(2))
    losses, call = [WorkerLost("killed")], OrtRunner.__call__

    def dying_once(self, feeds):
        if losses:
            raise losses.pop()
        return call(self, feeds)

    with narrowcast.load(folder) as runner:
        shutil.rmtree(folder)
        newer.rename(folder)
        monkeypatch.setattr(OrtRunner, "__call__", dying_once)
        with pytest.raises(RuntimeError, match="has changed since it was loaded"):
            runner({"x": normal(1, 64)})


def test_a_call_after_a_fork_raises_and_spares_the_parent(tmp_path, monkeypatch):
    with narrowcast.load(compiled(tmp_path, mlp())[0]) as runner:
        with monkeypatch.context() as child:
            child.setattr(os, "getpid", lambda: 0)
            with pytest.raises(RuntimeError, match="fork"):
                runner({"x": normal(1, 64)})
            runner._pipeline.stop()
        assert runner({"x": normal(1, 64)})[0].shape == (1, 16)


def test_settings_without_effect_say_so(tmp_path):
    strategy = f"devices = [99999, {usable_cpus()[0]}]\npatterns = {{fuse_gelu = false, fuse_attention = true}}"
    warnings = " ".join(compiled(tmp_path, mlp(), strategy)[1]["warnings"])
    assert "passed over: [[99999]]" in warnings
    assert "may still fuse" in warnings
    assert "fuse_attention has no effect" in warnings
