"""A Plan on a Target, and what was measured."""

from __future__ import annotations

from dataclasses import dataclass

from narrowcast.measure.estimate import Estimate
from narrowcast.measure.quality import Fit, Risk
from narrowcast.quantization.plan import Plan
from narrowcast.quantization.wording import describe_plan
from narrowcast.store.report import Figure, Measurement, Status, TrialRecord, finite


@dataclass(eq=False)
class Trial:
    name: str
    target: str
    plan: Plan
    status: Status = "not scored"
    note: str = ""
    latency: Estimate | None = None
    """Milliseconds."""
    size: int | None = None
    """Bytes."""
    loss: Estimate | None = None
    score: float | None = None
    unseen_share: float = 0.0
    """The loss to expect from values beyond the samples, as a share of the loss on values like theirs."""

    width: float = 1.0
    """Its layers' bits as a share of f32's, which ranks it where nothing can be timed."""
    fit: Fit | None = None
    risk: Risk | None = None
    """The one that ruled it out, if its loss on the samples did not."""

    @property
    def quantized(self) -> bool:
        return self.plan.asks_for_bf16 or any(choice.format.bits < 32 for _, choice in self.plan.choices)

    def __str__(self) -> str:
        return self.record().in_words

    def record(self) -> TrialRecord:
        return TrialRecord(
            name=self.name,
            description=describe_plan(self.plan),
            target=self.target,
            status=self.status,
            note=self.note,
            form=self.plan.form,
            runtime_options=dict(self.plan.options),
            integer_layers=len(self.plan.integer_layers),
            latency_ms=Measurement.of(self.latency),
            size_bytes=self.size,
            loss=Figure.of(self.loss),
            score=finite(self.score),
        )


def milliseconds(trial: Trial) -> float:
    assert trial.latency is not None
    return trial.latency.value
