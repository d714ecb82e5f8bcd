"""The loss by class and by length, of candidates whose damage is known."""

from contextlib import nullcontext

import numpy as np
import pytest

from narrowcast.data.samples import Sample, Samples
from narrowcast.data.signature import TensorSpec
from narrowcast.measure.budget import Budget
from narrowcast.measure.comparison import Comparison
from narrowcast.measure.estimate import jackknife
from narrowcast.measure.evaluator import Evaluator
from narrowcast.measure.slices import UNKNOWN, SliceLoss, measure_slices
from narrowcast.progress import Progress
from narrowcast.report.slices import describe_slices
from narrowcast.report.terminal import console, show_slices
from narrowcast.runtimes.runner import Runner
from narrowcast.tasks.registry import METRICS


class Function(Runner):
    """A model and a candidate."""

    model, name, unseen_share, mixes_rows, fit = None, "candidate", 0.0, False, None

    def __init__(self, function):
        self.function = function

    def __call__(self, feeds):
        return [self.function(feeds)]

    def running(self):
        return nullcontext(self)

    def results(self, key, measure):
        return measure()

    score = results


@pytest.fixture
def measured(tmp_path):
    def measure(samples, original, candidate, kind, metric=None, evaluate=None, budget="1%"):
        samples, metric = Samples(samples, tmp_path / "samples", holds_out=False), METRICS.get(metric)
        outputs, file = [TensorSpec("y", np.dtype(np.float32), None)], tmp_path / "outputs"
        comparison = Comparison(samples, outputs, lambda: Function(original), {"y": kind}, metric, file, Progress())
        comparison.fit_kinds()
        evaluator = Evaluator(comparison, Budget.parse(budget), evaluate, True, metric, Progress())
        if evaluate:
            evaluator.score_float(Function(original))
        return evaluator.check(Function(candidate), samples.search, "Checking")

    return measure


def numbered(count, labels=None):
    return [Sample({"n": np.array([n])}, None if labels is None else np.array([labels[n]])) for n in range(count)]


def classifier(answers):
    return lambda feeds: 30 * np.eye(3, dtype=np.float32)[np.asarray(answers)[feeds["n"]]]


def ruined(quality):
    return [part.name for part in quality.slices if part.ruined]


ANSWERS = [0] * 600 + [1] * 590 + [2] * 10
WITHOUT_CLASS_2 = [0] * 600 + [1] * 600


@pytest.mark.parametrize("scoring", [{}, {"metric": "accuracy"}, {"evaluate": lambda run: 1.0}])
def test_a_lost_class_shows_behind_a_mean_that_is_in_budget(measured, scoring):
    quality = measured(numbered(1200, ANSWERS), classifier(ANSWERS), classifier(WITHOUT_CLASS_2), "classes", **scoring)
    assert {part.name: (part.loss.samples, round(part.loss.value, 6)) for part in quality.slices} == {
        "class 0": (600, 0),
        "class 1": (590, 0),
        "class 2": (10, 1),
    }
    assert all(part.is_distance == (scoring.get("metric") != "accuracy") for part in quality.slices)
    assert quality.loss.value < 0.01
    assert not quality.within(Budget.parse("1%"))
    assert quality.worst_risk.where == "on class 2"
    assert sorted(quality.worst_risk.samples) == list(range(1190, 1200))


def test_f1_means_nothing_within_one_class_so_the_distance_is_sliced(measured):
    labels = [0, 1] * 10
    quality = measured(numbered(20, labels), classifier(labels), classifier([1, *labels[1:]]), "classes", "f1")
    assert [(part.is_distance, round(part.loss.value, 6)) for part in quality.slices] == [(True, 0.1), (True, 0)]


def test_the_label_decides_the_class_and_a_metric_is_relative_to_the_slice(measured):
    labels, own, other = [0] * 20 + [1] * 20, [0] * 30 + [1] * 10, [1] * 2 + [0] * 33 + [1] * 5
    quality = measured(numbered(40, labels), classifier(own), classifier(other), "classes", "accuracy")
    assert [(part.name, part.loss.value) for part in quality.slices] == [
        ("class 0", pytest.approx(0.1)),
        ("class 1", pytest.approx(0.5)),
    ]


def padded(lengths):
    return [Sample({"attention_mask": (np.arange(64) < n)[None].astype(np.int64)}, None) for n in lengths]


def off_by(error):
    return lambda feeds: np.float32([[1 + error(feeds["attention_mask"].sum())]])


def test_lengths_are_counted_by_the_mask(measured):
    lengths = [4, 5, 6] * 60 + [20] * 30 + [60, 64] * 4
    quality = measured(padded(lengths), off_by(lambda n: 0), off_by(lambda n: 0.4 * (n > 50)), "values")
    assert [(part.name, part.loss.samples) for part in quality.slices] == [
        ("lengths 4 to 6", 180),
        ("length 20", 30),
        ("lengths 60 to 64", 8),
    ]
    assert quality.slices[-1].loss.value == pytest.approx(0.16)
    assert quality.loss.value < 0.01
    assert ruined(quality) == ["lengths 60 to 64"]


def test_without_a_mask_the_length_is_the_axis_that_varies(measured):
    def mean(feeds):
        return feeds["x"].mean(axis=(1, 2))

    samples = [Sample({"x": np.ones((1, 80, n), np.float32)}, None) for n in [10, 40] * 6]
    assert [part.name for part in measured(samples, mean, mean, "values").slices] == ["length 10", "length 40"]


def test_samples_of_one_length_have_no_slices(measured):
    assert measured(padded([9] * 20), off_by(lambda n: 0), off_by(lambda n: 0.01), "values").slices == []


@pytest.mark.parametrize(("long_error", "expected"), [(0.35, []), (0.7, ["length 60"])])
def test_evaluate_excuses_a_distance_that_all_slices_share(measured, long_error, expected):
    candidate = off_by(lambda n: long_error if n > 50 else 0.3)
    quality = measured(padded([5, 60] * 30), off_by(lambda n: 0), candidate, "values", evaluate=lambda run: 1.0)
    assert all(part.loss.interval[0] > 0.03 for part in quality.slices)
    assert ruined(quality) == expected
    assert quality.within(Budget.parse("1%")) == (not expected)


def counted(classes, changed, budget=0.01):
    rows = np.stack([changed, np.ones(len(changed))], axis=1)
    loss = SliceLoss(rows, lambda total: total[0] / total[1], 1.0, budget, True)
    return measure_slices(range(len(rows)), np.asarray(classes), np.full(len(rows), UNKNOWN), loss)


@pytest.mark.parametrize("size", [5, 20, 500])
def test_one_changed_answer_ruins_nothing_at_any_budget(size):
    slices = counted([0] * size + [1] * 5, np.arange(size + 5) == 0, budget=0)
    assert [part.ruined for part in slices] == [False, False]


def test_classes_of_one_sample_are_judged_together_or_not_at_all():
    assert counted(range(1000), np.arange(1000) < 9) == []
    slices = counted([0] * 980 + list(range(1, 21)), np.arange(1000) >= 985)
    assert [(part.name, part.ruined) for part in slices] == [("class 0", False), ("rare classes", True)]


@pytest.mark.parametrize("classes", [2, 10, 60])
def test_chance_seldom_ruins_a_slice_even_at_the_limit(classes):
    random = np.random.default_rng(0)
    trials = [counted(np.arange(300) % classes, random.random(300) < 0.03) for _ in range(40)]
    assert sum(any(part.ruined for part in slices) for slices in trials) <= 1


def test_the_jackknife_of_a_mean_is_students_interval():
    # The standard error is the root of 2.5 / 5, and t is 2.776 for four degrees of freedom.
    estimate = jackknife(np.array([[x, 1.0] for x in (-2, -1, 0, 1, 2)]), lambda total: total[0] / total[1], 0.025)
    assert estimate.interval == pytest.approx((-1.963, 1.963), abs=1e-3)


def test_a_report_lists_only_the_worst_classes(capsys):
    classes = np.arange(2000) % 100
    record = describe_slices(counted(classes, classes == 57))
    assert (record.measured, len(record.listed)) == (100, 10)
    show_slices(console(width=200), record, "1%")
    lines = capsys.readouterr().out.splitlines()
    assert lines[3].split()[:4] + lines[3].split()[-2:] == ["class", "57", "20", "100.00%", "3.00%", "ruined"]
    assert "90 more" in lines[-1]


@pytest.mark.parametrize(("affordable", "read"), [(np.inf, 200), (150, 150), (10, 128)])
def test_a_time_limit_shortens_the_final_check(tmp_path, affordable, read):
    samples, model = Samples(numbered(600), tmp_path / "samples"), Function(lambda feeds: 1.0 + feeds["n"])
    outputs = [TensorSpec("y", np.dtype(np.float32), None)]
    comparison = Comparison(samples, outputs, lambda: model, {}, None, tmp_path / "outputs", Progress())
    comparison.fit_kinds()
    evaluator = Evaluator(comparison, Budget.parse("1%"), None, True, None, Progress())
    evaluator.limit_samples(affordable)
    assert evaluator.final_check(model).loss.samples == read
