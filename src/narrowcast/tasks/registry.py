"""The tasks. An output whose kind is not given goes to the first that recognizes it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from narrowcast.data.signature import TensorSpec, kind_of
from narrowcast.errors import InputError
from narrowcast.tasks.audio import Audio
from narrowcast.tasks.classification import Classification
from narrowcast.tasks.ctc import Ctc
from narrowcast.tasks.detection.task import Detection
from narrowcast.tasks.embeddings import Embeddings
from narrowcast.tasks.exact import Exact
from narrowcast.tasks.language_modelling import Cache, LanguageModelling
from narrowcast.tasks.model_task import Clues, ModelTask
from narrowcast.tasks.question_answering import QuestionAnswering
from narrowcast.tasks.regression import Regression
from narrowcast.tasks.task import Task
from narrowcast.tasks.token_labels import TokenLabels

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Exact, LanguageModelling, Classification, Regression, Cache)
}
KINDS = [name for name, task in TASKS.items() if not task.is_fed_back]
"""Those that a user can give."""
MODEL_TASKS: dict[str, type[ModelTask]] = {
    task.name: task for task in (Detection, Embeddings, TokenLabels, QuestionAnswering, Ctc, Audio)
}
NO_TASK = "none"
METRICS = {name: metric for task in (*TASKS.values(), *MODEL_TASKS.values()) for name, metric in task.metrics.items()}


def fit_task(spec: TensorSpec, examples: Sequence[np.ndarray], kind: str | None) -> Task:
    # A narrow float rounds its own sums.
    examples = [e.astype(np.float32) if kind_of(e.dtype) == "f" and e.dtype.itemsize < 4 else e for e in examples]
    task = TASKS[kind] if kind else next(task for task in TASKS.values() if task.recognizes(spec, examples))
    return task.fit(spec, examples)


def task_of(metric: str | None) -> str | None:
    """The task that a metric scores, unless it scores the first output."""
    return next((name for name, task in MODEL_TASKS.items() if metric in task.metrics), None)


def guess_task(clues: Clues) -> ModelTask | None:
    for task in MODEL_TASKS.values():
        with suppress(InputError):
            if task.is_plain(clues):
                return task.of(clues)
    return None
