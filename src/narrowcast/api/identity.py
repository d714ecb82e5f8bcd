"""What a job's measurements depend on. If any of it changes, the job gets a new journal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import psutil

from narrowcast.backends.onnx.io.files import files_digest
from narrowcast.data.feeds import Feeds
from narrowcast.data.samples import Sample, Samples, arrays_digest
from narrowcast.measure.cores import CAN_PIN
from narrowcast.report.summary import describe_host
from narrowcast.runtimes.target import Target


def _held(sample: Sample) -> list[np.ndarray | None]:
    return [
        *(array for feeds in sample.calls for array in feeds.values()),
        sample.sequence.tokens if sample.sequence else sample.label,
    ]


def samples_digest(samples: Samples) -> str:
    """Of the arrays that the model is fed, and their labels, whatever files they came from."""
    return arrays_digest(_held(samples[index]) for index in range(len(samples)))


def job_identity(
    model_digest: str, data_digest: str, timed: Feeds, targets: Sequence[Target], settings: Mapping[str, object]
) -> dict[str, Any]:
    """Candidates are known by their content, so what only shapes them, or only judges a figure, is no part of this.

    `timed` is the typical call. The spread of calls around it is in the key of each timing.
    """
    process = psutil.Process()
    return {
        "model": model_digest,
        "data": data_digest,
        "timed": arrays_digest([timed.values()]),
        "targets": [target.name for target in targets],
        "op_libraries": [files_digest([library]) for library in targets[0].runtime.libraries],
        "host": describe_host(targets).model_dump(),
        "usable_cpus": len(process.cpu_affinity() or ()) if CAN_PIN else None,
        **settings,
    }
