import numpy as np
import pytest

from narrowcast.data.samples import Sample, Samples
from narrowcast.data.signature import TensorSpec
from narrowcast.measure.comparison import Comparison
from narrowcast.measure.filled import Filled
from narrowcast.progress import Progress
from narrowcast.quantization.unpadding import LOW_LOGIT, Padding, Unpadding
from narrowcast.runtimes.runner import Runner
from narrowcast.search.padding import choose_unpadding, fill_refusal, padding_shares, score_by_metric
from narrowcast.tasks.classification import Classification
from narrowcast.tasks.registry import METRICS
from narrowcast.tasks.regression import Regression

from encoders import feeds_of

PADDING, UNPADDING = Padding("mask", {"y": (0, 1)}), Unpadding("mask", fills=(("y", LOW_LOGIT),))
PADDED = feeds_of("1100", "1000")


class Tagger(Runner):
    """Class 1 wins at every token."""

    model = None

    def __call__(self, feeds):
        return [np.zeros((*feeds["mask"].shape, 2), np.float32) + np.float32([0, 1])]


def refusal(score, unpadding=UNPADDING, **settings):
    return fill_refusal(PADDING, unpadding, ["y"], Tagger, score, **settings)


def test_the_shares_of_padding():
    assert padding_shares("mask", [PADDED]) == (0.5, 0.25)
    assert padding_shares("mask", [feeds_of("00")]) == (0, 0)


@pytest.mark.parametrize(
    ("rows", "pack"), [(["1111", "1111"], None), (["1100"], False), (["1111", "1100"], True), (["1110", "1000"], True)]
)
def test_only_what_pays_is_chosen(rows, pack):
    chosen = choose_unpadding(Padding("mask", {}), [feeds_of(*rows)], {})
    assert chosen == (None if pack is None else Unpadding("mask", pack))


@pytest.mark.parametrize(
    ("task", "fill"), [(Regression(), 0), (Classification(), LOW_LOGIT), (Classification(probabilities=True), 0)]
)
def test_only_logits_are_filled_with_a_low_value(task, fill):
    assert choose_unpadding(PADDING, [PADDED], {"y": task}).fills == (("y", fill),)


def test_a_runner_overwrites_padded_positions_along_the_outputs_own_axes():
    ones = np.ones((2, 3, 4))
    padding, unpadding = Padding("mask", {"y": (0, 2)}), Unpadding("mask", fills=(("y", 0.0),))
    other, filled = Filled(lambda feeds: [ones, ones], ["x", "y"], padding, unpadding)(PADDED)
    np.testing.assert_array_equal(filled, np.repeat(PADDED["mask"][:, None], 3, axis=1))
    assert other.all()


def test_a_score_that_reads_only_real_tokens_allows_fills():
    assert refusal(lambda runner: runner(PADDED)[0][PADDED["mask"] == 1].mean()) is None


@pytest.mark.parametrize(
    ("score", "reason"),
    [
        (None, "there is no score"),
        (lambda runner: runner(PADDED)[0].mean(), "changes your score"),
        (lambda runner: runner(feeds_of("11"))[0].mean(), "not computed on padded inputs"),
    ],
)
def test_otherwise_the_user_must_ask(score, reason):
    assert reason in refusal(score)
    assert "--method unpad=on" in refusal(score)
    assert refusal(score, forced=True) is None
    assert refusal(score, Unpadding("mask")) is None


@pytest.mark.parametrize(("padded_label", "is_allowed"), [(-100, True), (1, False)])
def test_a_metric_allows_fills_if_it_ignores_padding(padded_label, is_allowed, tmp_path):
    samples = Samples([Sample(PADDED, np.where(PADDED["mask"], 1, padded_label))], tmp_path / "samples")
    outputs, metric = [TensorSpec("y", np.dtype(np.float32), None)], METRICS["accuracy"]
    comparison = Comparison(samples, outputs, Tagger, {}, metric, tmp_path / "outputs", Progress())
    assert (refusal(score_by_metric(metric, comparison, "mask")) is None) == is_allowed
