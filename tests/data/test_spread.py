"""The calls that are timed span the sizes that will be served."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import narrowcast
from narrowcast.data.samples import Sample, Samples
from narrowcast.data.signature import TensorSpec
from narrowcast.data.spread import served_calls
from narrowcast.measure.timing import Step, Timings, time_interleaved
from narrowcast.report.page import render_page

MODEL = onnx.parser.parse_model("""
    <ir_version: 9, opset_import: ["" : 18]>
    masked (float[batch, length] x, float[batch, length] attention_mask) => (float[batch] y) {
        y = Einsum<equation = "bl,bl->b">(x, attention_mask)
    }""")
INPUTS = [TensorSpec(name, np.dtype(np.float32), ("batch", "length")) for name in ("x", "attention_mask")]
LENGTHS = np.random.default_rng(0).permutation(np.arange(1, 61)).tolist()


def text(length, padded_to=0):
    mask = (np.arange(max(length, padded_to)) < length).astype(np.float32)[None]
    return {"x": mask * length, "attention_mask": mask}


@pytest.mark.parametrize("padded_to", [0, 64])
@pytest.mark.parametrize(
    ("seconds", "wanted"), [(0.001, [6, 36, 16, 46, 26, 56]), (0.1, [11, 51, 31]), (1.0, [16, 46])]
)
def test_calls_lie_at_even_quantiles_of_the_real_length_in_a_mixed_order(tmp_path, padded_to, seconds, wanted):
    samples = Samples((Sample(text(length, padded_to), None) for length in LENGTHS), tmp_path / "spool")
    assert [call["attention_mask"].sum() for call in served_calls(samples, INPUTS, None, seconds)] == wanted
    assert samples.typical()["attention_mask"].sum() == 31


def test_a_latency_is_the_mean_and_every_call_pays_for_its_change_of_shape(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now, process_time=lambda: 0, sleep=lambda _: None)
    monkeypatch.setattr("narrowcast.runtimes.runner.time", clock)

    class Reshaping(Step):
        last = None

        def __call__(self, feeds):
            clock.now += (feeds["x"].size + 10 * (feeds["x"].size != self.last)) / 1000
            self.last = feeds["x"].size

    timings = time_interleaved({"model": lambda: Reshaping(None, None)}, [text(1), text(30), text(2)], 0.0)
    assert timings.latency("model").value == pytest.approx(11 + 10)


def test_a_latency_does_not_flip_with_the_machine():
    for slow_rounds in (5, 15):
        pace = np.where(np.arange(20) < slow_rounds, 1.6, 1.0)
        assert Timings({"float": 3 * pace, "int8": pace}, {}).latency("float").value == pytest.approx(3)


@pytest.fixture
def timed(stopwatch, monkeypatch):
    """Runs a search. Returns its result, and the calls that the timer got."""
    seen = []

    def timer(openers, calls, *_):
        seen[:] = calls
        return Timings({trial: np.full(8, 10.0) for trial in openers}, {})

    monkeypatch.setattr("narrowcast.search.testbed.time_interleaved", timer)
    monkeypatch.setattr("narrowcast.search.candidates._seconds", lambda *_: 1e-4)

    def search(data, **options):
        seen.clear()
        return narrowcast.optimize(MODEL, data, targets="ort-cpu", **options), list(seen)

    return search


def test_the_report_says_what_was_timed_and_where_the_time_went(timed):
    result, calls = timed([text(length, 64) for length in LENGTHS])
    report, page = result.report, render_page(result._report)
    real = [call["attention_mask"].sum() for call in calls]
    assert [call["real_tokens"] for call in report["timed_calls"]] == real == [6, 36, 16, 46, 26, 56]
    assert "mean of 6 calls, with x at 1x64 and 6 to 56 real tokens" in report["coverage"]["text"]
    assert "[1, 64] with 36 real tokens" in page and "Time taken" in page
    assert {"Opening the model", "Reading the samples", "Timing"} <= report["stages"].keys()
    assert sum(report["stages"].values()) <= report["seconds"] + 0.2


def test_a_batch_holds_different_samples_padded_to_the_longest(timed):
    result, calls = timed([text(length) for length in LENGTHS], batch=4)
    assert len(calls) == 6
    for call in calls:
        lengths = call["attention_mask"].sum(axis=1)
        assert len(set(lengths)) == 4 and call["x"].shape == (4, lengths.max())
    assert result.report["timed_shapes"] in [call["shapes"] for call in result.report["timed_calls"]]
    assert result.report["samples_per_second"] == pytest.approx(400)


def test_the_rate_counts_the_rows_of_every_call(timed):
    data = [{name: array.repeat(rows, 0) for name, array in text(8).items()} for rows in (1, 1, 1, 1, 1, 7)]
    assert timed(data)[0].report["samples_per_second"] == pytest.approx(200)


@pytest.mark.parametrize(("lengths", "options"), [([9] * 20, {}), (LENGTHS, {"input_dims": {"x": [1, 9]}})])
def test_one_call_is_timed_where_the_size_is_known(timed, lengths, options):
    assert [call["x"].shape for call in timed([text(length) for length in lengths], **options)[1]] == [(1, 9)]


def test_a_stored_timing_serves_only_the_same_calls(timed, monkeypatch, tmp_path):
    data = [text(length) for length in LENGTHS]
    assert [len(timed(data, workdir=tmp_path)[1]) for _ in range(2)] == [6, 0]
    monkeypatch.setattr("narrowcast.data.spread._CALLS", 4)
    assert len(timed(data, workdir=tmp_path)[1]) == 4
