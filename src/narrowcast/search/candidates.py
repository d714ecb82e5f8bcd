"""The first trials: the user's model as it is, and each target's whole-model recipes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from narrowcast.data.samples import Samples
from narrowcast.data.signature import Feeds
from narrowcast.errors import InputError, TrialError
from narrowcast.formats.format import INT7_WEIGHTS, INT8_WEIGHTS, Format
from narrowcast.measure.comparison import Comparison
from narrowcast.quantization.layer import INPUT, Layer
from narrowcast.quantization.plan import ROW_SCALE, Plan
from narrowcast.quantization.planner import Planner
from narrowcast.quantization.recipe import Occasion, Recipe
from narrowcast.quantization.statistics import Observation
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.target import VNNI, Target
from narrowcast.search.fallback import Fallback
from narrowcast.search.halves import Halves
from narrowcast.search.sensitivity import MEMORY_BOUND_ROWS, typical_rows
from narrowcast.search.testbed import Testbed
from narrowcast.store.calibration import CALIBRATION, from_arrays, to_arrays
from narrowcast.store.journal import Arrays
from narrowcast.store.trial import Trial

_FEWEST_CALIBRATION_SAMPLES, _MOST_CALIBRATION_SAMPLES = 16, 256
# Fewer fit in a core's cache and in a fraction of a megabyte, so narrowing them alone gains nothing.
_FEWEST_WEIGHTS = 2**16


def usable_features(target: Target, portable: bool) -> frozenset[str]:
    return frozenset() if portable and target.on_cpu else target.features


def weight_format(target: Target) -> Format:
    """Without VNNI, pairs of products are added in int16, which seven-bit weights cannot overflow.

    A file for a CPU may be copied to any other, so it does not matter what this one has.
    """
    return INT8_WEIGHTS if not target.on_cpu and VNNI in target.features else INT7_WEIGHTS


def takes_row_scales(target: Target) -> bool:
    """A device that takes static int8 alone would run the ops for them elsewhere, or not at all."""
    return target.reads == "onnx" and target.stand_in is None


def offered(targets: Sequence[Target], families: Collection[str] | None, portable: bool) -> list[tuple[Target, Recipe]]:
    """Every target's likeliest recipe comes before any target's second, in case time runs short."""
    pairs = [
        (place, target, recipe)
        for target in targets
        for place, recipe in enumerate(dict.fromkeys(target.recipes(usable_features(target, portable))))
    ]
    if absent := set(families or ()) - {recipe.family for _, _, recipe in pairs}:
        here = ", ".join(dict.fromkeys(recipe.family for _, _, recipe in pairs))
        where = " or ".join(target.name for target in targets) + (
            " when portable" if portable else " on this CPU"
        ) * all(target.on_cpu for target in targets)
        raise InputError(f"There is no {absent.pop()} recipe for {where}. Choose from: {here}.")
    pairs.sort(key=lambda pair: pair[0])
    if families is None:
        return [(target, recipe) for _, target, recipe in pairs if recipe.occasion != "request"]
    return [(target, replace(recipe, occasion="always")) for _, target, recipe in pairs if recipe.family in families]


def occasions(testbed: Testbed, planner: Planner, samples: Samples, calibrated: int, by_size: bool) -> set[Occasion]:
    """Which of the recipes for weights alone could win. The empty set rules them out, even as a fallback."""
    if sum(layer.weights for layer in planner.layers if layer.kind in ("matmul", "embedding")) < _FEWEST_WEIGHTS:
        return set()
    if by_size:
        return {"always", "few rows", "size"}
    # The timed call may be shorter than the samples, as a decoder's step is. Its first input tells by how much.
    first = testbed.network.inputs[0].name
    indices = samples.for_calibration(calibrated)
    sizes = [np.size(feeds.get(first, 0)) for index in indices for feeds in samples.calibration_feeds(index)]
    share = np.size(testbed.feeds.get(first, 0)) / max(float(np.mean(sizes)), 1)
    few = share * typical_rows(planner.layers, planner.observations) <= MEMORY_BOUND_ROWS
    return {"always", "few rows"} if few else {"always"}


def add_original(testbed: Testbed, target: Target) -> Trial | None:
    return testbed.add("original", target, Plan("original", options=tuple(target.float_options.items())), {})


def open_baseline(testbed: Testbed, targets: Sequence[Target], sample: Feeds) -> tuple[Trial, float]:
    """The user's model on the first target that loads it, and the seconds that one sample takes."""
    for target in targets:
        if trial := add_original(testbed, target):
            try:
                return trial, testbed.journal.recall(
                    "pace", testbed.keys[trial], partial(_pace, testbed, trial, sample)
                )
            except TrialError as error:
                testbed.fail(trial, str(error))
    reasons = " ".join(f"{trial.target}: {trial.note}" for trial in testbed.trials)
    raise InputError(f"No target can load the model. {reasons} Check it with onnx.checker, or export it again.")


def _pace(testbed: Testbed, trial: Trial, sample: Feeds) -> float:
    with testbed.open(trial) as runner:
        seconds = _seconds(runner, sample, "the data")
        _seconds(runner, testbed.feeds, "the serving shape")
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
    try:
        return min(runner._time(feeds, 0.0))
    except TrialError as error:
        raise InputError(f"The float model fails on {what}: {error} Check the inputs' shapes and values.") from error


def calibrate(
    testbed: Testbed, target: Target, comparison: Comparison, affordable: float
) -> tuple[dict[str, Observation], int]:
    """The observations, and how many samples they come from."""
    samples = comparison.samples
    own = min(int(np.clip(affordable, _FEWEST_CALIBRATION_SAMPLES, _MOST_CALIBRATION_SAMPLES)), len(samples.search))
    indices = samples.for_calibration(own)

    def measure() -> Arrays:
        with testbed.progress.stage("Calibrating", len(indices)) as advance:

            def feeds() -> Iterator[Feeds]:
                for index in indices:
                    yield from samples.calibration_feeds(index)
                    advance()

            try:
                count = samples.calibration_count(indices)
                return to_arrays(testbed.network.observe(feeds(), count, partial(testbed.open_file, target)))
            except TrialError:
                comparison.prepare(indices)  # if a sample is at fault, this says which
                raise

    return from_arrays(testbed.journal.recall_arrays(CALIBRATION, [target.name, own, samples.conditions], measure)), own


def check_layers(plan: Plan, layers: Sequence[Layer], target: Target) -> None:
    """A target's own recipes pass. A user's edits, pins and rules may not."""
    integers = plan.integer_layers
    for layer in layers:
        if plan.at(layer.name, INPUT).method(ROW_SCALE) and not takes_row_scales(target):
            raise InputError(f"{target.name} takes no {ROW_SCALE}, which {layer.name!r} has. Remove that method.")
        if layer.name in integers and (reason := target.layer_refusal(layer, plan)):
            raise InputError(
                f"The layer {layer.name!r} cannot be lowered so: {reason}. Change that, or keep it in f32."
            )


def add_recipe(
    testbed: Testbed, planner: Planner, halves: Halves, target: Target, recipe: Recipe
) -> tuple[Trial, Fallback] | None:
    with testbed.progress.stage(f"Choosing methods for {recipe}"):
        plan = planner.plan(recipe, weight_format(target), testbed.clock)
    if recipe.activations is not None and not plan.integer_layers:
        return None
    check_layers(plan, planner.layers, target)
    try:
        plan = halves.completed(plan, recipe, target)
    except TrialError as error:
        testbed.trials.append(failed := Trial(str(recipe), target.name, plan))
        testbed.fail(failed, str(error))
        return None
    has_attention = any(layer.kind in ("scoring", "mixing") for layer in planner.layers)
    recipe = recipe if has_attention or recipe.lean or recipe.row_scales == "always" else replace(recipe, note="")
    trial = testbed.add(str(recipe), target, plan, planner.statistics)
    return (trial, Fallback(recipe, plan)) if trial else None
