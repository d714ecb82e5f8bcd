"""What a check of a saved result on new data found, and its view."""

from __future__ import annotations

import math

from pydantic import BaseModel
from rich.console import Console

from narrowcast.measure.evaluator import Evaluator
from narrowcast.measure.quality import Quality
from narrowcast.report.slices import describe_slices
from narrowcast.report.summary import RANDOM_DATA, describe_task
from narrowcast.report.terminal import estimate_text, kinds_text, say, show_labelled, show_slices
from narrowcast.store.report import Figure, TaskRecord, finite
from narrowcast.store.slices import Slices


class CheckReport(BaseModel):
    in_budget: bool
    certain: bool
    """The whole interval is on the same side of the budget as the loss."""
    verdict: str
    budget: str
    method: str
    samples: int
    loss: Figure | None
    distance: Figure | None
    float_score: float | None
    score: float | None
    slices: Slices
    output_kinds: dict[str, str]
    task: TaskRecord | None
    model: str | None
    notes: list[str]


def describe_check(
    quality: Quality, evaluator: Evaluator, method: str, synthetic: bool, model: str | None, notes: list[str]
) -> CheckReport:
    (verdict, certain), comparison = _judge(quality, evaluator, synthetic), evaluator.comparison
    return CheckReport(
        in_budget=quality.within(evaluator.budget),
        certain=certain,
        verdict=verdict,
        budget=str(evaluator.budget),
        method=method,
        samples=len(comparison.samples),
        loss=Figure.of(quality.loss),
        distance=Figure.of(quality.distance),
        float_score=finite(quality.float_score),
        score=finite(quality.score),
        slices=describe_slices(quality.slices),
        output_kinds=comparison.criteria.output_kinds,
        task=describe_task(comparison),
        model=model,
        notes=notes,
    )


def _judge(quality: Quality, evaluator: Evaluator, synthetic: bool) -> tuple[str, bool]:
    """The verdict, and whether it is certain."""
    budget, loss, risk = evaluator.budget, quality.loss, quality.worst_risk
    if quality.within(budget):
        verdict, certain = "In budget.", evaluator.tells(loss)
    elif risk and loss.value <= budget.amount:
        verdict, certain = f"Over budget {risk.where}.", any(part.ruined for part in quality.slices)
    else:
        verdict, certain = "Over budget.", loss.interval is not None and loss.interval[0] > budget.amount
    if not math.isfinite(loss.value):
        return f"{verdict} The loss has no bound, as when outputs have new NaN or inf, or another shape.", True
    if synthetic:
        return f"{verdict} {RANDOM_DATA}", False
    return verdict if certain or evaluator.evaluate else f"{verdict} More samples could show otherwise.", certain


def show_check(out: Console, report: CheckReport) -> None:
    say(out, report.verdict, "bold")
    lines = {}
    if report.loss:
        loss = estimate_text(report.loss, report.budget.endswith("%"))
        lines["Loss"] = f"{loss} by {report.method}; the budget is {report.budget}"
    if report.score is not None and report.float_score is not None:
        lines["Score"] = f"{report.float_score:.4g} to {report.score:.4g}"
    if report.distance and report.method != "distance":
        lines["Distance"] = estimate_text(report.distance, True)
    if report.task:
        lines["Task"] = str(report.task)
    if report.output_kinds:
        lines["Compared"] = kinds_text(report.output_kinds)
    if report.model:
        lines["Original"] = report.model
    show_labelled(out, lines)
    show_slices(out, report.slices, report.budget)
    for note in report.notes:
        say(out, f"Note: {note}", "yellow")
