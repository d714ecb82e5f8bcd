"""The report of a search, with the checks that only the winner needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.data.drivers.decoder import TOKENS, Decoder
from narrowcast.data.serving import rows_in
from narrowcast.errors import TrialError
from narrowcast.formats.format import F16
from narrowcast.measure.budget import Budget
from narrowcast.measure.comparison import Comparison
from narrowcast.measure.evaluator import Evaluator
from narrowcast.measure.profile import LayerTime, layers_run_in_float, time_by_layer
from narrowcast.progress import OutOfTime
from narrowcast.quantization.plan import Plan
from narrowcast.quantization.validation import some
from narrowcast.report.coverage import coverage_json
from narrowcast.report.layers import layers_json, sensitivity_json
from narrowcast.report.summary import host_json, nearest_miss, quality_json, relied_on, untried
from narrowcast.report.verdict import BUSY_MACHINE, verdict
from narrowcast.runtimes.target import Target
from narrowcast.runtimes.workers.remote import profile
from narrowcast.search.outcome import Outcome
from narrowcast.search.sensitivity import Sensitivity
from narrowcast.search.testbed import Testbed
from narrowcast.store.folder import FORMAT
from narrowcast.store.trial import estimate_json

Survey = Callable[[Outcome, Testbed, Comparison], Sensitivity | None]


def describe(
    outcome: Outcome,
    testbed: Testbed,
    evaluator: Evaluator | None,
    targets: Sequence[Target],
    objective: str,
    method: str,
    budget: Budget,
    synthetic: bool,
    survey: Survey | None,
) -> dict[str, Any]:
    """`judge` is None if there were no samples."""
    winner, baseline, layers = outcome.winner, outcome.baseline, outcome.layers
    target = testbed.launches[winner].target
    stand_in = None if target.runs_on is target else target.runs_on.name
    shown = _Profile()
    missing = {"time": _step(outcome, evaluator, partial(shown.read, outcome, testbed))}
    if outcome.sensitivity is None:
        missing["sensitivity"] = _step(outcome, evaluator, partial(_survey, survey, outcome, testbed))
    kernels, network = shown.kernels, testbed.network
    has_halves = isinstance(network, OnnxNetwork) and network.has_halves
    miss, quality = nearest_miss(testbed.trials), quality_json(outcome, evaluator, method, synthetic)
    batch = rows_in(testbed.feeds)
    coverage = evaluator and coverage_json(
        evaluator.comparison.samples, outcome.final, {} if stand_in else testbed.feeds
    )
    decided = verdict(outcome, testbed.trials, objective == "size", quality["in_budget"], synthetic, stand_in)
    busy = outcome.busy or any(trial.status in ("chosen", "not scored", "no faster") for trial in testbed.disturbed)
    remarks = [coverage["text"] if coverage and outcome.final else "", BUSY_MACHINE if busy else ""]
    return {
        "format": FORMAT,
        "verdict": " ".join(filter(None, [decided, *remarks])),
        "busy": busy,
        "coverage": coverage,
        "interrupted": outcome.ending == "interrupted",
        "replayed": outcome.ending == "replayed",
        "cross": stand_in and {"stand_in": stand_in},
        "measurements": {"new": testbed.journal.measured, "reused": testbed.journal.reused},
        "target": winner.target,
        "runtime_options": dict(testbed.launches[winner].options),
        "threads": testbed.threads,
        "cpu_features": relied_on(winner.plan, layers) if target.on_cpu else [],
        "objective": objective,
        "budget": str(budget),
        "quality": quality,
        "speedup": estimate_json(outcome.speedup),
        "latency_ms": estimate_json(winner.latency),
        "float_latency_ms": estimate_json(baseline.latency),
        "samples_per_second": winner.latency and 1000 * batch / winner.latency.value,
        "decoder": None if stand_in else _decoder(outcome, testbed),
        "timed_shapes": {name: list(array.shape) for name, array in testbed.feeds.items() if not stand_in},
        "size_bytes": winner.size,
        "float_size_bytes": baseline.size,
        "outputs": [spec.name for spec in testbed.network.outputs],
        "kernels": kernels,
        "layers": layers_json(outcome, shown.times, kernels["not_on_integer_kernels"] if kernels else (), has_halves),
        "sensitivity": sensitivity_json(outcome.sensitivity),
        "time_outside_layers": shown.outside_layers,
        "not_measured": {figure: reason for figure, reason in missing.items() if reason},
        "nearest_miss": miss and miss.to_json(),
        "warnings": [
            *outcome.warnings,
            *_warnings(outcome, testbed, kernels, objective),
            *_device_warnings(winner.plan, target),
        ],
        "trials": [trial.to_json() for trial in testbed.trials],
        "host": host_json(targets),
    }


def _decoder(outcome: Outcome, testbed: Testbed) -> dict[str, Any] | None:
    """The step that was timed, if the model has a KV cache."""
    if not testbed.feeds or (decoder := Decoder.of(testbed.network.inputs, testbed.network.outputs)) is None:
        return None
    tokens, result, original = testbed.feeds[TOKENS], outcome.winner.latency, outcome.baseline.latency
    return {
        "batch": len(tokens),
        "new_tokens": tokens.shape[1],
        "cached_tokens": decoder.cached(testbed.feeds),
        "tokens_per_second": result and 1000 * tokens.size / result.value,
        "float_tokens_per_second": original and 1000 * tokens.size / original.value,
    }


def _step(outcome: Outcome, evaluator: Evaluator | None, measure: Callable[[Comparison], str | None]) -> str | None:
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


def _survey(survey: Survey | None, outcome: Outcome, testbed: Testbed, comparison: Comparison) -> str | None:
    if survey is None:
        return "this interface ranks layers only when it must raise some"
    outcome.sensitivity = survey(outcome, testbed, comparison)
    if outcome.sensitivity is None and outcome.ending == "out of time":
        raise OutOfTime
    return None if outcome.sensitivity else "no candidate lowered its layers one by one"


@dataclass
class _Profile:
    """What the runtime's own profile of the result shows."""

    kernels: dict[str, Any] | None = None
    """None if nothing was lowered to integers."""
    times: dict[str, LayerTime] = field(default_factory=dict)
    outside_layers: dict[str, float] | None = None

    def read(self, outcome: Outcome, testbed: Testbed, comparison: Comparison) -> str | None:
        """Returns why the layers have no times, if they have none."""
        launch, network, samples = testbed.launches[outcome.winner], testbed.network, comparison.samples
        if launch.target.runs_on is not launch.target:
            return "a cross build times nothing"
        nameless = f"the profile of {launch.target.name} does not name the layers"
        products = {layer.name for layer in outcome.layers if layer.kind not in ("embedding", "glue")}
        quantized = sorted(products & outcome.winner.plan.integer_layers)
        if not outcome.layers:
            return "there are no layers"
        if not launch.target.names_kernels or not (quantized or isinstance(network, OnnxNetwork)):
            return nameless
        with testbed.progress.stage("Reading the runtime's profile"):
            seen = runs = profile(launch, testbed.feeds, testbed.clock)
            if quantized and (decoder := samples.decoder) and decoder.branches:  # the timed step reaches one branch
                other = samples[samples.median].feeds if decoder.cached(testbed.feeds) else samples.typical()
                seen = [*runs, *profile(launch, other, testbed.clock)]
        if quantized:
            in_integers = sum(run.milliseconds for run in runs if run.integer and run.multiplies)
            self.kernels = {
                "lowered_layers": len(quantized),
                "not_on_integer_kernels": layers_run_in_float(seen, products, quantized),
                "integer_share_of_time": in_integers / (sum(run.milliseconds for run in runs) or 1.0),
            }
        if not isinstance(network, OnnxNetwork):
            return nameless
        self.times, self.outside_layers = time_by_layer(runs, network.owners())
        return None if self.times else nameless


def _device_warnings(plan: Plan, target: Target) -> list[str]:
    if target.stand_in is None:
        return []
    warnings = [untried(target)]
    if target.runs_on is not target and (F16 in plan.formats or plan.runtime_floats == F16):
        warnings.append("The CPU computes f16 ops in f32, so the device may lose more than was measured.")
    return warnings


def _warnings(outcome: Outcome, testbed: Testbed, kernels: dict[str, Any] | None, objective: str) -> list[str]:
    warnings = []
    if outcome.ending == "out of time":
        warnings.append("The time limit cut the search short. A longer one may find a better result.")
    tensors = dict.fromkeys(tensor for layer in outcome.layers for tensor in layer.activations.values())
    if outcome.calibration_samples and (unusable := [tensor for tensor in tensors if tensor not in outcome.statistics]):
        warnings.append(
            "Layers stayed in float where a tensor held inf or NaN, was empty, "
            f"or lies in a branch that no sample reached: {some(unusable)}."
        )
    if any(choice.format.dynamic for _, choice in outcome.winner.plan.choices):
        warnings.append(
            "Dynamic int8 takes its scales from the whole batch, so a row's result depends on its batch mates."
        )
    if kernels and (floats := kernels["not_on_integer_kernels"]):
        warnings.append(f"The runtime's profile shows no integer kernel for these lowered layers: {some(floats)}.")
    if outcome.speedup and outcome.speedup.value < 1:
        best = "The smallest model in budget" if objective == "size" else "The lowered model"
        subject = "The plan's model" if outcome.ending == "replayed" else best
        warnings.append(f"{subject} is slower than the original.")
    if failed := [trial for trial in testbed.trials if trial.status == "failed" and trial.note not in outcome.warnings]:
        first = failed[0]
        warnings.append(
            f"{len(failed)} of the candidates failed. The first, {first.name} on {first.target}: {first.note}"
        )
    return warnings
