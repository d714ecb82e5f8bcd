"""Losses, metrics and intervals, against worked values."""

import numpy as np
import pytest

from narrowcast import InputError
from narrowcast.data.signature import TensorSpec
from narrowcast.errors import TrialError
from narrowcast.measure.budget import Budget
from narrowcast.measure.estimate import bootstrap
from narrowcast.measure.timing import time_interleaved
from narrowcast.runtimes.runner import Runner
from narrowcast.tasks.output_kind import EXPECTED, LOSS, worst_ratio
from narrowcast.tasks.registry import METRICS, OUTPUT_KINDS, fit_kind

from graphs import normal


def task_for(name, example, kind=None):
    return fit_kind(TensorSpec(name, example.dtype, example.shape), [example], kind)


def loss(task, reference, output, measure=LOSS):
    return worst_ratio(task.terms(np.asarray(reference), np.asarray(output))[None, measure])


@pytest.mark.parametrize(
    ("name", "example", "kind"),
    [
        ("logits", normal(4, 10), "classes"),
        ("output", np.full((4, 5), 0.2, np.float32), "classes"),
        ("logits", normal(1, 4, 2000), "tokens"),
        ("last_hidden_state", normal(1, 4, 2000), "values"),
        ("scores", np.full((4, 5), 0.9, np.float32), "values"),
        ("logits", normal(4, 1), "values"),
        ("label", np.arange(4), "exact"),
    ],
)
def test_the_kind_is_guessed(name, example, kind):
    assert task_for(name, example).name == kind


def test_class_loss():
    own, other = np.log([[0.6, 0.4], [0.9, 0.1]]), np.log([[0.4, 0.6], [0.8, 0.2]])
    assert loss(OUTPUT_KINDS["classes"](), own, other) == pytest.approx(1 - (0.4 + 0.9) / (0.6 + 0.9))
    assert loss(OUTPUT_KINDS["classes"](probabilities=True), np.exp(own), np.exp(other)) == pytest.approx(1 - 1.3 / 1.5)


def test_the_foretold_class_loss_agrees_with_a_large_count():
    own = normal(40_000, 10, scale=2)
    other = own + normal(40_000, 10, seed=1, scale=0.3)
    task = OUTPUT_KINDS["classes"]()
    assert loss(task, own[:2000], other[:2000], EXPECTED) == pytest.approx(loss(task, own, other), rel=0.2)


def test_token_loss_is_the_mean_kl_divergence():
    own, other = np.log([[[0.5, 0.5], [0.9, 0.1]]]), np.log([[[0.25, 0.75], [0.9, 0.1]]])
    assert loss(OUTPUT_KINDS["tokens"](), own, other + 7) == pytest.approx((0.5 * np.log(2) + 0.5 * np.log(2 / 3)) / 2)


def test_value_loss_is_error_energy_over_signal_energy():
    assert loss(OUTPUT_KINDS["values"](), [3.0, 4.0], [3.0, 4.5]) == pytest.approx(0.01)


def test_small_values_beside_large_ones_count_separately():
    boxes_and_scores = normal(1, 50, 6) * np.float32([300, 300, 300, 300, 0.5, 0.5])
    without_scores = boxes_and_scores * np.float32([1, 1, 1, 1, 0, 0])
    assert loss(task_for("y", boxes_and_scores), boxes_and_scores, without_scores) == pytest.approx(1)


@pytest.mark.parametrize("kind", ["classes", "tokens", "values"])
def test_a_new_nan_or_shape_is_never_in_budget_but_a_shared_mask_is_no_loss(kind):
    assert loss(OUTPUT_KINDS[kind](), [[1.0, 2.0]], [[np.nan, 2.0]]) == np.inf
    assert loss(OUTPUT_KINDS[kind](), [[1.0, 2.0]], [[1.0, 2.0, 0.0]]) == np.inf
    assert loss(OUTPUT_KINDS[kind](), [[-np.inf, 1.0, 2.0]], [[-np.inf, 1.0, 2.0]]) == 0


SCORES = np.array([[9, 5, 4, 3, 2, 1], [1, 9, 5, 4, 3, 2], [9, 5, 4, 3, 2, 1], [9, 5, 4, 3, 2, 1]], np.float32)


@pytest.mark.parametrize(
    ("name", "output", "labels", "score"),
    [
        ("accuracy", SCORES, [0, 1, 1, 5], 0.5),
        ("accuracy", SCORES, [0, 1, 1, -100], 2 / 3),
        ("top5", SCORES, [0, 1, 1, 5], 0.75),
        ("f1", SCORES, [0, 1, 1, 0], (4 / 5 + 2 / 3) / 2),
        ("mae", np.array([1.0, 2.0]), [2, 5], 2),
        ("mse", np.array([1.0, 2.0]), [2, 5], 5),
        ("rmse", np.array([1.0, 2.0]), [2, 5], 5**0.5),
    ],
)
def test_metrics(name, output, labels, score):
    assert METRICS[name].score(METRICS[name].tally(output, np.array(labels))) == pytest.approx(score)


@pytest.mark.parametrize("labels", [[0, 1, 1, 6], [0, 1], [0.5, 1, 1, 1], ["a", "b", "c", "d"]])
def test_labels_that_do_not_fit_are_refused(labels):
    with pytest.raises(InputError, match="labels"):
        METRICS["accuracy"].tally(SCORES, np.array(labels))


def test_budgets():
    assert Budget.parse(" 1 % ").loss(0.72, 0.8, higher_is_better=True) == pytest.approx(0.1)
    assert Budget.parse("1%").loss(-22, -20, higher_is_better=True) == pytest.approx(0.1)
    assert Budget.parse(0.005).loss(21, 20, higher_is_better=False) == 1


def test_an_interval_covers_the_truth_about_95_times_in_100():
    intervals = [bootstrap(normal(30, seed=seed), np.mean).interval for seed in range(200)]
    assert 182 <= sum(low < 0 < high for low, high in intervals) <= 198


def test_an_event_that_never_happened_still_widens_the_interval():
    assert bootstrap(np.zeros(50), np.mean, unseen=1 / 50).interval == pytest.approx((0, 1.96 / 50))


def test_a_race_cancels_drift_and_survives_a_failure():
    runs = []

    class Scripted(Runner):
        model = __call__ = None

        def __init__(self, seconds):
            self.seconds = seconds

        def _time(self, feeds, seconds, warm_up):
            if self.seconds is None:
                raise TrialError("refused")
            runs.append(self)
            return [self.seconds * 1.02 ** len(runs)]  # a machine that slows down all the while

    openers = {"slow": lambda: Scripted(0.003), "bad": lambda: Scripted(None), "fast": lambda: Scripted(0.001)}
    result = time_interleaved(openers, {}, seconds=1000)
    assert result.failures == {"bad": "refused"}
    assert result.speedup("fast", over="slow").value == pytest.approx(3, rel=0.005)


@pytest.mark.parametrize(("seconds", "calls", "made"), [(0.01, 1, 15), (1, 1, 7), (0.01, 3, 19), (1, 3, 15)])
def test_slow_calls_are_warmed_up_only_once(seconds, calls, made):
    counts = []

    class Counted(Runner):
        model = __call__ = None

        def _time_calls(self, batches, warmup, calls, _):
            counts.append(warmup + calls)
            return [seconds] * calls

    assert time_interleaved({"only": Counted}, [{}] * calls, 0).latency("only").value == pytest.approx(1000 * seconds)
    assert sum(counts) == made
