"""report.json: what the search found, with the evidence. Every other view is drawn from it."""

from __future__ import annotations

import math
import platform
from collections.abc import Sequence
from typing import Any

import archspec.cpu
import psutil

from narrowcast.formats import format as formats
from narrowcast.measure.evaluator import Evaluator
from narrowcast.quantization.layer import INPUT, OUTPUT, Layer
from narrowcast.quantization.plan import Plan
from narrowcast.quantization.recipe import WIDE_INPUTS
from narrowcast.runtimes.target import BF16, VNNI, Target
from narrowcast.search.outcome import Outcome
from narrowcast.store.trial import Trial, estimate_json
from narrowcast.version import __version__

RANDOM_DATA = "The data is random, so the accuracy means nothing."


def host_json(targets: Sequence[Target]) -> dict[str, Any]:
    return {
        "cpu": f"{archspec.cpu.brand_string() or platform.processor()} ({archspec.cpu.host().name})".strip(),
        "cores": psutil.cpu_count(logical=False),
        "system": f"{platform.system()} {platform.machine()}",
        "narrowcast": __version__,
        "targets": {
            target.name: {"version": target.version(), "features": sorted(target.features) if target.on_cpu else []}
            for target in (given.runs_on for given in targets)
        },
    }


def untried(target: Target) -> str:
    return (
        f"{target.name} follows its runtime's documents, and narrowcast's own tests have not run on its hardware. "
        + ("Check the file there with `narrowcast verify`." if target.reads == "onnx" else "Check its accuracy there.")
    )


def relied_on(plan: Plan, layers: Sequence[Layer]) -> list[str]:
    """The CPU features without which this plan would not compute what was measured."""
    tables = {layer.name for layer in layers if layer.kind == "embedding"}
    features = set()
    for site, choice in plan.choices:
        right_operand = site.role not in (INPUT, OUTPUT) and site.layer not in tables
        # Kernels for weights in groups sum exactly, and no kernel multiplies 16-bit inputs in integers.
        right_operand &= not choice.format.in_groups and plan.at(site.layer, INPUT).format not in WIDE_INPUTS
        if choice.format == formats.BF16:
            features.add(BF16)
        elif right_operand and choice.format.element == "int8" and not choice.format.used_bits:
            features.add(VNNI)
    return sorted(features | ({BF16} if plan.asks_for_bf16 else set()))


def nearest_miss(trials: Sequence[Trial]) -> Trial | None:
    """The lowered trial that came closest, if none was chosen."""
    scored = [trial for trial in trials if trial.quantized and trial.loss]
    if any(trial.status == "chosen" for trial in scored):
        return None
    return min(scored, key=lambda trial: trial.loss.value if trial.loss else 0.0, default=None)


def quality_json(outcome: Outcome, evaluator: Evaluator | None, method: str, synthetic: bool) -> dict[str, Any]:
    if evaluator is None:
        figures = dict.fromkeys(("method", "float_score", "score", "loss", "distance", "in_budget"))
        counts = dict.fromkeys(("calibration", "search", "held_out"), 0)
        conclusion = "No data was given, so nothing was measured."
        return {**figures, "output_kinds": {}, "certain": False, "conclusion": conclusion, "samples": counts}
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
    score = final.score if final else evaluator.baseline
    return {
        "method": method,
        "output_kinds": {
            spec.name: gauge.kind
            for spec, gauge in zip(evaluator.comparison.outputs, evaluator.comparison.gauges, strict=False)
        },
        "float_score": final.float_score if final else evaluator.baseline,
        "score": score if score is not None and math.isfinite(score) else None,
        "loss": estimate_json(final.loss if final else outcome.baseline.loss),
        "distance": estimate_json(final.distance if final else None),
        "in_budget": in_budget,
        "certain": not synthetic
        and (final is None or (in_budget and bool(samples.held_out) and evaluator.tells(final.loss))),
        "conclusion": conclusion,
        "samples": {
            "calibration": outcome.calibration_samples,
            "search": len(samples.search),
            "held_out": len(samples.held_out),
        },
    }
