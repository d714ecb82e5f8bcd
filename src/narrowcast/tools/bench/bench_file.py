"""What `bench --json` stores, and `compare` reads."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from narrowcast.errors import InputError
from narrowcast.store.folder import read_json_file, staged
from narrowcast.store.outputs import check_output
from narrowcast.store.report import Host
from narrowcast.versioned import Stored

Positive = Annotated[float, Field(gt=0)]


class _Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Interval(_Record):
    value: Positive
    low: float | None
    high: float | None
    samples: int


class Latency(_Record):
    p50: float
    p90: float
    p99: float


class LoadRecord(_Record):
    rate: Positive
    control_rate: Positive | None
    calls: int
    latency_ms: Latency
    load_seconds: float
    peak_bytes: int


class Speed(_Record):
    rate: Interval
    """Samples a second, of all instances together."""
    calls: int
    latency_ms: Latency
    load_seconds: float
    peak_bytes: int
    loads: list[LoadRecord] = Field(min_length=1)


class Accuracy(_Record):
    result: Literal["passed", "failed", "not checked"]
    detail: str
    reference: str | None = None
    error: float | None = None
    tolerance: float | None = None


class ProfileLine(_Record):
    op: str
    precision: str
    kernels: int
    milliseconds: float


class CaseResult(_Record):
    name: str
    model: str
    batch: int | None
    """None if the case failed before its inputs were known."""
    dt: str | None = None
    target: str | None = None
    runtime_options: dict[str, str] = {}
    instances: int = 1
    cores_per_instance: int | None = None
    """None for a model that has devices of its own."""
    shapes: dict[str, list[int]] = {}
    failure: str | None = None
    speed: Speed | None = None
    accuracy: Accuracy | None = None
    profile: list[ProfileLine] | None = None
    notes: list[str] = []

    @property
    def label(self) -> str:
        return self.name if self.batch in (None, 1) else f"{self.name} at batch {self.batch}"

    @property
    def fails_accuracy(self) -> bool:
        return self.accuracy is not None and self.accuracy.result == "failed"


class BenchHost(Host):
    python: str


class BenchFile(Stored, _Record):
    FIX = "Give a file that `narrowcast bench --json` wrote."

    format: int = 1
    date: str
    host: BenchHost
    control: str
    cases: list[CaseResult] = Field(min_length=1)

    @model_validator(mode="after")
    def _has_each_case_once(self) -> Self:
        if len({(case.name, case.batch) for case in self.cases}) < len(self.cases):
            raise ValueError("a case is there twice")
        return self


def read_bench_file(file: Path) -> BenchFile:
    if isinstance(stored := read_json_file(file, BenchFile.FIX), dict) and "format" in stored and "cases" not in stored:
        raise InputError(f"{file} has no cases. {BenchFile.FIX}")
    return BenchFile.parse(stored, file)


def check_destination(file: Path) -> None:
    """Before minutes are spent: the file can be written, and only earlier results are lost with it."""
    if check_output(file):
        try:
            read_bench_file(file)
        except InputError:
            raise InputError(f"{file} exists and holds no earlier results. Give --json another file.") from None
    with staged(file.absolute().parent):
        pass


def write_bench_file(file: Path, results: BenchFile) -> None:
    with staged(file.absolute().parent) as stage:
        stage.write_text(results.to_text(), encoding="utf-8")
        stage.replace(file)
