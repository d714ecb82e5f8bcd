"""The first trials: the user's model as it is, and each target's whole-model recipes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from narrowcast.data.feeds import Feeds
from narrowcast.data.samples import Samples
from narrowcast.data.spread import timed_samples
from narrowcast.errors import InputError, TrialError
from narrowcast.quantization.plan import Plan
from narrowcast.quantization.recipe import Recipe
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.target import Target
from narrowcast.search.fallback import Fallback
from narrowcast.search.testbed import Testbed
from narrowcast.search.trial import Trial


def add_original(testbed: Testbed, target: Target) -> Trial | None:
    return testbed.add("original", target, Plan("original", options=tuple(target.capabilities.float_options.items())))


def open_baseline(testbed: Testbed, targets: Sequence[Target], samples: Samples) -> tuple[Trial, float]:
    """The user's model on the first target that loads it, and the seconds that one sample takes."""
    for target in targets:
        if trial := add_original(testbed, target):
            try:
                return trial, testbed.journal.recall(
                    "pace", testbed.keys[trial], partial(_pace, testbed, trial, samples)
                )
            except TrialError as error:
                testbed.fail(trial, str(error))
    reasons = " ".join(f"{trial.target}: {trial.note}" for trial in testbed.trials)
    raise InputError(f"No target can load the model. {reasons} Check it with onnx.checker, or export it again.")


def _pace(testbed: Testbed, trial: Trial, samples: Samples) -> float:
    with testbed.open(trial) as runner:
        seconds = _seconds(runner, samples[samples.median].feeds, "the data")
        _seconds(runner, testbed.feeds, "the serving shape")
        for index in () if samples.decoder else timed_samples(samples):  # or a bad one would fail every candidate
            with _blaming(f"sample {index + 1}"):
                runner(samples[index].feeds)
    return seconds


def analysis_target(testbed: Testbed, preferred: Target, baseline: Trial) -> Target:
    """`preferred`, unless the model loads only elsewhere, as with another runtime's custom ops."""
    launch = testbed.launches[baseline]
    if preferred.name != baseline.target:
        try:
            testbed.journal.recall("load", preferred.name, lambda: testbed.open_file(preferred, launch.file).close())
        except TrialError:
            return launch.target
    return preferred


def _seconds(runner: Runner, feeds: Feeds, what: str) -> float:
    with _blaming(what):
        return min(runner._time([feeds], 0.0))


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except TrialError as error:
        raise InputError(f"The float model fails on {what}: {error} Check the inputs' shapes and values.") from error


def add_recipe(testbed: Testbed, target: Target, recipe: Recipe) -> tuple[Trial, Fallback] | None:
    try:
        with testbed.context.progress.stage(f"Choosing the methods: {recipe}"):
            plan = testbed.quantizer.plan(recipe, target.capabilities, testbed.context.clock)
    except TrialError as error:
        testbed.trials.append(failed := Trial(str(recipe), target.name, Plan(recipe.form)))
        testbed.fail(failed, str(error))
        return None
    if recipe.activations is not None and not plan.integer_layers:
        return None
    if not any(layer.type.in_attention for layer in testbed.network.layers()):
        recipe = replace(recipe, attention_note="")
    trial = testbed.add(str(recipe), target, plan)
    return (trial, Fallback(recipe, plan)) if trial else None
