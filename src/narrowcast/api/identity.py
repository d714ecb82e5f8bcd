"""What a job's measurements depend on. If any of it changes, the job gets a new journal."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from narrowcast.data.samples import Sample, Samples
from narrowcast.data.signature import Feeds
from narrowcast.measure.cores import CAN_PIN
from narrowcast.report.summary import host_json
from narrowcast.runtimes.target import Target


def files_digest(files: Iterable[Path]) -> str:
    """Of their content, in order. For one file, that is its SHA-256."""
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            while block := stream.read(2**20):
                digest.update(block)
    return digest.hexdigest()


def _arrays_digest(bundles: Iterable[Iterable[np.ndarray | None]]) -> str:
    digest = hashlib.sha256()
    for bundle in bundles:
        for array in map(np.asarray, bundle):
            digest.update(f"{array.dtype}{array.shape}".encode())
            digest.update(ascii(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
    return digest.hexdigest()


def _held(sample: Sample) -> list[np.ndarray | None]:
    return [*sample.feeds.values(), sample.sequence.tokens if sample.sequence else sample.label]


def samples_digest(samples: Samples) -> str:
    """Of the arrays that the model is fed, and their labels, whatever files they came from."""
    return _arrays_digest(_held(samples[index]) for index in range(len(samples)))


def job_identity(
    model_digest: str, samples: Samples, timed: Feeds, targets: Sequence[Target], settings: Mapping[str, object]
) -> dict[str, Any]:
    """Candidates are known by their content, so what only shapes them, or only judges a figure, is no part of this."""
    process = psutil.Process()
    return {
        "model": model_digest,
        "data": samples_digest(samples),
        "timed": _arrays_digest([timed.values()]),
        "targets": [target.name for target in targets],
        "op_libraries": [files_digest([library]) for library in targets[0].libraries],
        "host": host_json(targets),
        "usable_cpus": len(process.cpu_affinity() or ()) if CAN_PIN else None,
        **settings,
    }
