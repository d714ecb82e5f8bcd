"""report.json: what a search found, with the evidence. Every view is drawn from it. docs/folders.md has the keys."""

from __future__ import annotations

import math
from typing import ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from narrowcast.measure.estimate import Estimate
from narrowcast.store.slices import Slices
from narrowcast.versioned import Json, Stored

Status = Literal[
    "chosen", "in budget", "over budget", "too close", "failed final check", "no faster", "not scored", "failed"
]
Shape = list[int]


class Figure(BaseModel):
    """With its 95% interval. JSON has no infinity, so an end without bound is null."""

    value: float | None
    low: float | None
    high: float | None
    samples: int | None = None

    @classmethod
    def of(cls, estimate: Estimate | None) -> Self | None:
        if estimate is None:
            return None
        low, high = estimate.interval or (None, None)
        return cls(value=finite(estimate.value), low=finite(low), high=finite(high), samples=estimate.samples)


def finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


class Measurement(Figure):
    value: float


class TrialRecord(BaseModel):
    name: str
    description: str = ""
    """In plain words. Earlier releases gave none."""
    target: str
    status: Status
    note: str
    form: str
    runtime_options: dict[str, str]
    integer_layers: int
    latency_ms: Measurement | None
    size_bytes: int | None
    loss: Figure | None
    score: float | None

    @property
    def in_words(self) -> str:
        description = self.description or self.name
        return f"{description}{',' if ',' in description else ''} on {self.target}"

    @property
    def milliseconds(self) -> float:
        return self.latency_ms.value if self.latency_ms else math.inf


class TaskRecord(BaseModel):
    name: str
    guessed: bool
    reading: str
    """How the outputs were read."""

    def __str__(self) -> str:
        return f"{self.name}{' (a guess)' if self.guessed else ''}: {self.reading}"


class QualityRecord(BaseModel):
    """The defaults are those of a plan that was built without data."""

    method: str | None = None
    output_kinds: dict[str, str] = {}
    task: TaskRecord | None = None
    meaning: str = ""
    """A sentence that says what the loss measures."""
    float_score: float | None = None
    score: float | None = None
    loss: Figure | None = None
    distance: Figure | None = None
    in_budget: bool | None = None
    certain: bool = False
    conclusion: str = "No data was given, so nothing was measured."
    samples: dict[str, int] = {"calibration": 0, "search": 0, "held_out": 0}
    slices: Slices = Slices()


class PrunedBlock(BaseModel):
    layer: str
    kind: str
    before: int
    after: int


class LessWorkRecord(BaseModel):
    text: str
    unpadding: Literal["trim", "pack"] | None
    fills: dict[str, float]
    pruned: list[PrunedBlock]
    merges: dict[str, int]
    hard_swishes: list[str] = []
    fitted_samples: int
    label_free_loss: Figure | None
    unfitted: TrialRecord | None


class LayerRecord(BaseModel):
    name: str
    op: str
    weights: int
    format: str
    formats: dict[str, str]
    methods: list[str]
    float_reason: str | None
    on_float_kernel: bool
    sensitivity: Json | None
    time: Json | None


class Kernels(BaseModel):
    lowered_layers: int
    not_on_integer_kernels: list[str]
    integer_share_of_time: float


class DecoderStep(BaseModel):
    batch: int
    new_tokens: int
    cached_tokens: int
    tokens_per_second: float | None
    float_tokens_per_second: float | None


class Speed(BaseModel):
    """Of one call that reads or writes so many `tokens`, after a `context` of so many."""

    stage: str
    context: int
    tokens: int
    ms: float
    float_ms: float


class GeneratedText(BaseModel):
    source: str
    float_text: str
    text: str


class GenerationRecord(BaseModel):
    source: Literal["text", "sound"]
    plain_reason: str | None
    """Why the graphs are not in the fused form."""
    encoder_target: str | None
    loads_in_genai: bool
    speeds: list[Speed] = []
    examples: list[GeneratedText] = []


class TimedCall(BaseModel):
    shapes: dict[str, Shape]
    real_tokens: int | None
    """Those that the attention mask keeps, if there is one."""


class Coverage(BaseModel):
    shapes: dict[str, dict[str, Shape]]
    state: dict[str, str]
    steps: int
    checks: list[Json]
    text: str


class Repeat(BaseModel):
    command: str | None = None
    call: list[str] = []
    settings: Json = {}
    objects: dict[str, str] = {}
    model_sha256: str | None = None
    data_sha256: str | None = None
    versions: dict[str, str] = {}
    finished: str = ""


class Host(BaseModel):
    cpu: str
    cores: int | None
    system: str
    narrowcast: str
    targets: dict[str, Json]


def _add_later_keys(old: Json) -> Json:
    """Version 1 gained keys from release to release. It had a result's data options only among `repeat`'s."""
    options = (old.get("repeat") or {}).get("settings") or {}
    absent: Json = dict.fromkeys(("coverage", "cross", "cluster", "decoder", "sensitivity", "time_outside_layers"))
    absent |= dict.fromkeys(("busy", "interrupted", "replayed"), False) | {"layers": [], "code": [], "repeat": {}}
    absent |= {"op_libraries": [], "not_measured": {}, "measurements": {"new": 0, "reused": 0}}
    return absent | {"preparation": {"options": options, "preprocessor": None}} | old


class SavedModel(Stored):
    """All that opening a saved folder needs of its report."""

    FIX = "Give the folder that `narrowcast optimize` wrote."
    UPGRADES: ClassVar = {1: _add_later_keys}

    format: int = 2
    target: str
    file: str
    runtime_options: dict[str, str]
    cpu_features: list[str]
    oldest_runtime: str | None = None
    """The oldest release that it is known to be right on. None if that is the one that measured it."""
    threads: int | None = None
    op_libraries: list[str] = Field(default_factory=list)
    model: str | None = None
    preparation: Json | None = None
    files: list[str] = Field(default_factory=list)
    """Those that were saved with the plan and the reports. Earlier releases listed none."""
    standalone: bool = False
    """The folder holds all that its inputs are prepared with, so the hub need not be asked."""


class Report(SavedModel):
    model_config = ConfigDict(extra="allow")

    verdict: str
    advice: list[str] = Field(default_factory=list)
    """What to do next."""
    objective: str
    budget: str
    quality: QualityRecord
    coverage: Coverage | None
    speedup: Measurement | None
    latency_ms: Measurement | None
    float_latency_ms: Measurement | None
    samples_per_second: float | None
    decoder: DecoderStep | None
    timed_shapes: dict[str, Shape]
    timed_calls: list[TimedCall] = Field(default_factory=list)
    size_bytes: int
    float_size_bytes: int
    outputs: list[str]
    busy: bool
    interrupted: bool
    replayed: bool
    portable: bool
    cross: dict[str, str] | None
    cluster: Json | None
    measurements: dict[str, int]
    kernels: Kernels | None
    layers: list[LayerRecord]
    sensitivity: Json | None
    time_outside_layers: dict[str, float] | None
    not_measured: dict[str, str]
    nearest_miss: TrialRecord | None
    warnings: list[str]
    trials: list[TrialRecord]
    host: Host
    library: str | None = None
    loading_code: list[str] = Field(default_factory=list)
    code: list[str]
    repeat: Repeat
    seconds: float
    stages: dict[str, float] = Field(default_factory=dict)
    less_work: LessWorkRecord | None = None
    generation: GenerationRecord | None = None
    second_choice: TrialRecord | None = None
    """The fastest trial that was in budget on another runtime."""
    trace: Json | None = None

    def milliseconds_of(self, trial: TrialRecord) -> float:
        """The result's follow from its speed-up, which is paired round by round, so that the two agree when shown."""
        if trial.status == "chosen" and self.speedup and self.float_latency_ms:
            return self.float_latency_ms.value / self.speedup.value
        return trial.milliseconds

    def speedup_of(self, trial: TrialRecord) -> float | None:
        return (
            self.float_latency_ms.value / self.milliseconds_of(trial)
            if trial.latency_ms and self.float_latency_ms
            else None
        )
