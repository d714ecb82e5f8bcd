"""The parts of a report that describe the host, the quality and a decoder's step."""

from __future__ import annotations

import platform
from collections.abc import Sequence

import archspec.cpu
import psutil

from narrowcast.data.drivers.decoder import TOKENS, Decoder
from narrowcast.data.feeds import Feeds
from narrowcast.measure.comparison import Comparison
from narrowcast.measure.evaluator import Evaluator
from narrowcast.quantization.network import Network
from narrowcast.report.slices import describe_slices
from narrowcast.runtimes.target import Target
from narrowcast.search.outcome import Outcome
from narrowcast.search.trial import Trial, milliseconds
from narrowcast.store.report import DecoderStep, Figure, Host, QualityRecord, TaskRecord, finite
from narrowcast.version import __version__

RANDOM_DATA = "The data is random, so the accuracy means nothing."


def describe_host(targets: Sequence[Target]) -> Host:
    return Host(
        cpu=f"{archspec.cpu.brand_string() or platform.processor()} ({archspec.cpu.host().name})".strip(),
        cores=psutil.cpu_count(logical=False),
        system=f"{platform.system()} {platform.machine()}",
        narrowcast=__version__,
        targets={
            runtime.name: {
                "version": runtime.version(),
                "features": sorted(runtime.features) if runtime.capabilities.on_cpu else [],
            }
            for runtime in (target.runtime.executor for target in targets)
        },
    )


def untried(target: Target) -> str:
    check = "the file there with `narrowcast verify`" if target.capabilities.reads == "onnx" else "its accuracy there"
    return (
        f"{target.name} follows its runtime's documents, and narrowcast's own tests have not run on its hardware. "
        f"Check {check}."
    )


def describe_step(outcome: Outcome, network: Network, timed: Feeds) -> DecoderStep | None:
    """The one that was timed, if the model has a KV cache."""
    if not timed or (decoder := Decoder.of(network.inputs, network.outputs)) is None:
        return None
    tokens, result, original = timed[TOKENS], outcome.winner.latency, outcome.baseline.latency
    return DecoderStep(
        batch=len(tokens),
        new_tokens=tokens.shape[1],
        cached_tokens=decoder.cached(timed),
        tokens_per_second=1000 * tokens.size / result.value if result else None,
        float_tokens_per_second=1000 * tokens.size / original.value if original else None,
    )


def nearest_miss(trials: Sequence[Trial]) -> Trial | None:
    """The quantized trial that came closest, if none was chosen, and no fitted one either."""
    scored = [trial for trial in trials if trial.quantized and trial.loss]
    if any(trial.status == "chosen" and (trial in scored or trial.fit) for trial in trials):
        return None
    return min(scored, key=lambda trial: trial.loss.value if trial.loss else 0.0, default=None)


def second_choice(trials: Sequence[Trial], winner: Trial) -> Trial | None:
    others = [t for t in trials if t.target != winner.target and t.status == "in budget" and t.quantized and t.latency]
    return min(others, key=milliseconds, default=None)


def describe_task(comparison: Comparison) -> TaskRecord | None:
    task, guessed = comparison.criteria.task, comparison.criteria.is_guess
    return TaskRecord(name=task.name, guessed=guessed, reading=task.reading) if task else None


def _explain_loss(evaluator: Evaluator) -> str:
    if evaluator.evaluate or evaluator.metric:
        score = f"{evaluator.metric.meaning} on your labels" if evaluator.metric else "the score from your evaluate"
        return f"The loss is how much worse {score} gets{', as a share of the original' * evaluator.budget.relative}."
    meanings = list(
        dict.fromkeys(task.meaning for _, task in evaluator.comparison.criteria.in_order[::-1] if task.meaning)
    )
    if not meanings:  # the search stopped before it compared anything
        return ""
    return f"The loss is {'the greater of: ' * (len(meanings) > 1)}{'; and '.join(meanings)}."


def describe_quality(outcome: Outcome, evaluator: Evaluator | None, method: str, synthetic: bool) -> QualityRecord:
    if evaluator is None:
        return QualityRecord()
    final, samples = outcome.final, evaluator.comparison.samples
    in_budget = final is None or final.within(evaluator.budget)
    if synthetic:
        conclusion = RANDOM_DATA
    elif final is None:
        conclusion = "This is the original model, so nothing is lost."
    elif not in_budget:
        risk = final.worst_risk if final.loss.value <= evaluator.budget.amount else None
        conclusion = f"The loss is over the budget{f' {risk.where}' if risk else ''}."
    elif evaluator.evaluate:
        conclusion = (
            "evaluate gives one number, so the loss has no interval; the distance from the float model has one."
        )
    elif not samples.held_out:
        conclusion = "Too few samples to tell: none was held out from calibration."
    elif evaluator.tells(final.loss):
        conclusion = "The whole interval is within the budget."
    else:
        conclusion = f"Too few samples to tell: in budget on these {final.loss.samples}, but more could show otherwise."
    comparison, counts = evaluator.comparison, {"search": len(samples.search), "held_out": len(samples.held_out)}
    is_shown = final is None or (in_budget and bool(samples.held_out) and evaluator.tells(final.loss))
    return QualityRecord(
        method=method,
        output_kinds=comparison.criteria.output_kinds,
        task=describe_task(comparison),
        meaning=_explain_loss(evaluator),
        float_score=final.float_score if final else evaluator.baseline,
        score=finite(final.score if final else evaluator.baseline),
        loss=Figure.of(final.loss if final else outcome.baseline.loss),
        distance=Figure.of(final.distance if final else None),
        in_budget=in_budget,
        certain=is_shown and not synthetic,
        conclusion=conclusion,
        samples={"calibration": outcome.calibration_samples, **counts},
        slices=describe_slices(final.slices if final else ()),
    )
