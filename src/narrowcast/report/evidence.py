"""The measurements that only the winner needs, and the warnings about it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from narrowcast.errors import TrialError
from narrowcast.formats.format import F16
from narrowcast.measure.comparison import Comparison
from narrowcast.measure.evaluator import Evaluator
from narrowcast.measure.profile import LayerTime, layers_run_in_float, time_by_layer
from narrowcast.progress import OutOfTime
from narrowcast.quantization.validation import some
from narrowcast.report.summary import untried
from narrowcast.runtimes.workers.remote import profile
from narrowcast.search.objective import Objective
from narrowcast.search.outcome import Outcome
from narrowcast.search.sensitivity import Sensitivity
from narrowcast.search.testbed import Testbed
from narrowcast.store.report import Kernels

RankLayers = Callable[[Outcome, Testbed, Comparison], Sensitivity | None]


@dataclass
class Evidence:
    kernels: Kernels | None = None
    """From the runtime's own profile. None if no layer is in integers."""
    times: dict[str, LayerTime] = field(default_factory=dict)
    outside_layers: dict[str, float] | None = None
    missing: dict[str, str] = field(default_factory=dict)
    """Why each figure that was not measured was not."""

    @classmethod
    def gather(
        cls, outcome: Outcome, testbed: Testbed, evaluator: Evaluator | None, rank: RankLayers | None
    ) -> Evidence:
        """`evaluator` is None if there were no samples. This also gives the outcome its layers' sensitivity."""
        evidence = cls()
        reasons = {"time": _try_measuring(outcome, evaluator, partial(evidence._read_profile, outcome, testbed))}
        if outcome.sensitivity is None:
            reasons["sensitivity"] = _try_measuring(outcome, evaluator, partial(_rank, rank, outcome, testbed))
        evidence.missing = {figure: reason for figure, reason in reasons.items() if reason}
        return evidence

    @property
    def on_float_kernels(self) -> list[str]:
        return self.kernels.not_on_integer_kernels if self.kernels else []

    def _read_profile(self, outcome: Outcome, testbed: Testbed, comparison: Comparison) -> str | None:
        """Returns why the layers have no times, if they have none."""
        launch, samples, clock = testbed.launches[outcome.winner], comparison.samples, testbed.context.clock
        if launch.target.runtime.stands_in:
            return "a cross build times nothing"
        if not outcome.layers:
            return "there are no layers"
        nameless, owners = f"the profile of {launch.target.name} does not name the layers", testbed.network.owners()
        multiplying = {layer.name for layer in outcome.layers if layer.type.multiplies}
        quantized = sorted(multiplying & outcome.winner.plan.integer_layers)
        if not launch.target.runtime.names_kernels or not (quantized or owners):
            return nameless
        with testbed.context.progress.stage("Reading the runtime's profile"):
            seen = runs = profile(launch, testbed.feeds, clock)
            if quantized and (decoder := samples.decoder) and decoder.branches:  # the timed step reaches one branch
                other = samples[samples.median].feeds if decoder.cached(testbed.feeds) else samples.typical()
                seen = [*runs, *profile(launch, other, clock)]
        if quantized:
            in_integers = sum(run.milliseconds for run in runs if run.integer and run.multiplies)
            self.kernels = Kernels(
                lowered_layers=len(quantized),
                not_on_integer_kernels=layers_run_in_float(seen, multiplying, quantized),
                integer_share_of_time=in_integers / (sum(run.milliseconds for run in runs) or 1.0),
            )
        if owners:
            self.times, self.outside_layers = time_by_layer(runs, owners)
        return None if self.times else nameless


def _try_measuring(
    outcome: Outcome, evaluator: Evaluator | None, measure: Callable[[Comparison], str | None]
) -> str | None:
    """Take a measurement that the result can do without. Returns why it is missing, if it is."""
    if evaluator is None:
        return "no data was given"
    if outcome.ending == "interrupted":
        return "the search was interrupted"
    try:
        return measure(evaluator.comparison)
    except TrialError as error:
        return f"the run for it failed: {error}"
    except OutOfTime:
        return "the time limit came first"
    except KeyboardInterrupt:
        if outcome.ending == "replayed":
            raise
        outcome.ending = "interrupted"
        return "the search was interrupted"


def _rank(rank: RankLayers | None, outcome: Outcome, testbed: Testbed, comparison: Comparison) -> str | None:
    if rank is None:
        return "this interface ranks layers only when some must fall back"
    outcome.sensitivity = rank(outcome, testbed, comparison)
    if outcome.sensitivity is None and outcome.ending == "out of time":
        raise OutOfTime
    return None if outcome.sensitivity else "no candidate quantized its layers one by one"


def list_warnings(outcome: Outcome, testbed: Testbed, evidence: Evidence, objective: Objective) -> list[str]:
    warnings, plan, target = [], outcome.winner.plan, testbed.launches[outcome.winner].target
    if outcome.ending == "out of time" and (outcome.winner.quantized or outcome.winner.fit):  # else the verdict says so
        warnings.append("The time limit cut the search short. A longer one may find a better result.")
    tensors = dict.fromkeys(tensor for layer in outcome.layers for tensor in layer.activations.values())
    unusable = [tensor for tensor in tensors if tensor not in testbed.quantizer.statistics]
    if outcome.calibration_samples and unusable:
        warnings.append(
            "Layers stayed in float where a tensor held inf or NaN, was empty, "
            f"or lies in a branch that no sample reached: {some(unusable)}."
        )
    if bad := {name: seen.bad_calls for name, seen in testbed.quantizer.observations.items() if seen.bad_calls}:
        warnings.append(
            f"On {max(bad.values())} of the samples these tensors held inf or NaN, so the others gave their ranges: "
            f"{some(list(bad))}. A quantized model may turn such values into ordinary numbers."
        )
    if any(choice.format.dynamic for _, choice in plan.choices):
        warnings.append(
            "Dynamic int8 takes its scales from the whole batch, so a row's result depends on its batch mates."
        )
    if floats := evidence.on_float_kernels:
        warnings.append(f"The runtime's profile shows no integer kernel for these quantized layers: {some(floats)}.")
    if outcome.speedup and outcome.speedup.value < 1:
        best = "The smallest model in budget" if objective.for_size else "The quantized model"
        subject = "The plan's model" if outcome.ending == "replayed" else best
        warnings.append(f"{subject} is slower than the original.")
    if failed := [trial for trial in testbed.trials if trial.status == "failed" and trial.note not in outcome.warnings]:
        first = failed[0]
        warnings.append(
            f"{len(failed)} of the candidates failed. The first, {first.name} on {first.target}: {first.note}"
        )
    if target.capabilities.stand_in:
        warnings.append(untried(target))
    if target.runtime.stands_in and F16 in (*plan.formats, plan.runtime_floats):
        warnings.append("The CPU computes f16 ops in f32, so the device may lose more than was measured.")
    return warnings
