"""The folder that `compile` writes: a file for each stage, and how they are joined and run."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

from narrowcast.data.signature import TensorSpec
from narrowcast.errors import InputError
from narrowcast.store.folder import DEPLOYMENT, REPORT, check_destination, listed_files, read_stored, staged
from narrowcast.store.replacing import replace_files
from narrowcast.store.report import Host, SavedModel
from narrowcast.versioned import Json, Stored

_STAGE_FILE = r"stage-\d+\.onnx"
_FIX = "Copy the whole folder, or run `narrowcast compile` again."

Devices = int | list[int] | list[list[int]] | None
"""How many there are; the cores or GPUs to use; or the cores of each. None for whatever the machine has."""


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True)


class Port(_Stored):
    name: str
    dtype: str
    shape: tuple[int | str, ...] | None
    index_limit: int | None = None
    batch_axis: NonNegativeInt | None = None
    """Where a batch is split or joined. An input without one goes whole to every micro-batch."""

    @classmethod
    def of(cls, spec: TensorSpec, batch_axis: int | None) -> Port:
        shape = spec.shape
        if shape and batch_axis is not None and spec.fixed(batch_axis):
            shape = (*shape[:batch_axis], "batch", *shape[batch_axis + 1 :])
        return cls(
            name=spec.name, dtype=spec.dtype.name, shape=shape, index_limit=spec.index_limit, batch_axis=batch_axis
        )

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.name, np.dtype(self.dtype), self.shape, self.index_limit)

    @model_validator(mode="after")
    def _has_a_type(self) -> Self:
        if self.dtype not in np.sctypeDict:
            raise ValueError(f"{self.dtype!r} is no type")
        return self


def batch_axes(ports: Sequence[Port]) -> dict[str, int]:
    return {port.name: port.batch_axis for port in ports if port.batch_axis is not None}


class Stage(_Stored):
    file: Annotated[str, Field(pattern=f"^{_STAGE_FILE}$")]
    inputs: list[str]
    outputs: list[str]
    releases: list[str]
    """The tensors that no later stage reads."""


class Deployment(Stored):
    FIX = _FIX

    format: int = 1
    inputs: list[Port]
    outputs: list[Port]
    stages: Annotated[list[Stage], Field(min_length=1)]
    formats: list[str]
    """The narrow types that the stages hold."""
    micro_batch_size: PositiveInt | None
    replicas: PositiveInt
    in_flight: PositiveInt
    """Micro-batches in one replica at a time. With 1, its stages take turns."""
    queued: bool
    devices: Devices
    cores_per_device: PositiveInt | None
    half_partials: bool
    cache_dir: str | None
    cache_key: str

    @model_validator(mode="after")
    def _is_joined_up(self) -> Self:
        held = {port.name for port in self.inputs}
        for stage in self.stages:
            if missing := set(stage.inputs) - held:
                raise ValueError(f"nothing gives {stage.file} its {missing.pop()!r}")
            held = held.union(stage.outputs).difference(stage.releases)
        if missing := {port.name for port in self.outputs} - held:
            raise ValueError(f"no stage gives the output {missing.pop()!r}")
        return self


def _add_later_keys(old: Json) -> Json:
    return {"preparation": None, "result_verdict": None} | old


class CompiledReport(SavedModel):
    """docs/deploy.md has the keys."""

    FIX = _FIX
    UPGRADES: ClassVar = {1: _add_later_keys}

    format: int = 2
    origin: str
    outputs: list[str]
    strategy: Json
    timed_shapes: dict[str, list[int]]
    stages: list[Json]
    memory_limit_bytes: int | None
    normalized_error: float | None
    prediction: Json
    devices_here: int
    result_verdict: Json | None
    warnings: list[str]
    host: Host
    trace: list[Json]


def read_deployment(file: Path) -> Deployment:
    deployment = read_stored(Deployment, file)
    for stage in deployment.stages:
        if not file.with_name(stage.file).is_file():
            raise InputError(f"{file.with_name(stage.file)} is missing. {_FIX}")
    return deployment


def _files_in(folder: Path) -> list[Path]:
    """The report comes last."""
    stages = sorted(file for file in folder.glob("stage-*") if re.fullmatch(rf"{_STAGE_FILE}(\.data)?", file.name))
    others = (folder / name for name in (*listed_files(folder), DEPLOYMENT, REPORT))
    return [*stages, *(file for file in others if file.exists())]


def check_deployment_folder(folder: Path, sources: Sequence[Path], carried: Collection[str] = ()) -> None:
    """Refuse a folder in which saving would destroy anything but an earlier deployment."""
    taken = _files_in(folder)
    if others := [folder / name for name in carried if os.path.lexists(folder / name) and folder / name not in taken]:
        raise InputError(f"{others[0]} exists, and `narrowcast compile` did not write it. Choose another folder.")
    if taken:
        if not _is_deployment(folder):
            raise InputError(f"{taken[0]} exists, and `narrowcast compile` did not write it. Choose another folder.")
        for source in sources:
            if any(map(source.samefile, taken)):
                raise InputError(f"Saving in {folder} would overwrite the input {source}. Choose another folder.")
    elif not folder.is_dir():
        check_destination(folder, ())


def _is_deployment(folder: Path) -> bool:
    with suppress(InputError):
        return read_stored(CompiledReport, folder / REPORT).file == DEPLOYMENT
    return False


def write_deployment(
    folder: Path, built: Path, deployment: Deployment, report: CompiledReport, carried: Mapping[str, bytes]
) -> None:
    """`built` holds the stages, on the same disk, and is used up."""
    for name, text in carried.items():
        (built / name).write_bytes(text)
    for name, content in ((DEPLOYMENT, deployment), (REPORT, report)):
        (built / name).write_text(content.to_text(), encoding="utf-8")
    if not folder.exists():
        built.rename(folder)
        return
    with staged(folder) as stage:
        replace_files(stage.parent, _files_in(folder), _files_in(built))
