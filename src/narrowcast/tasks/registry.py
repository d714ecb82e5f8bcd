"""The tasks, and the kinds of output. An output whose kind is not given goes to the first that recognizes it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from narrowcast.data.readers.reading import GUESS
from narrowcast.data.signature import TensorSpec, kind_of
from narrowcast.errors import InputError
from narrowcast.tasks.audio import Audio
from narrowcast.tasks.classification import Classification
from narrowcast.tasks.ctc import Ctc
from narrowcast.tasks.detection.task import Detection
from narrowcast.tasks.embeddings import Embeddings
from narrowcast.tasks.exact import Exact
from narrowcast.tasks.language_modelling import Cache, LanguageModelling
from narrowcast.tasks.output_kind import OutputKind
from narrowcast.tasks.question_answering import QuestionAnswering
from narrowcast.tasks.regression import Regression
from narrowcast.tasks.task import Clues, Task
from narrowcast.tasks.token_labels import TokenLabels

OUTPUT_KINDS: dict[str, type[OutputKind]] = {
    task.name: task for task in (Exact, LanguageModelling, Classification, Regression, Cache)
}
KINDS = [name for name, task in OUTPUT_KINDS.items() if not task.is_fed_back]
"""Those that a user can give."""
TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Detection, Embeddings, TokenLabels, QuestionAnswering, Ctc, Audio)
}
NO_TASK = "none"
METRICS = {name: metric for task in (*OUTPUT_KINDS.values(), *TASKS.values()) for name, metric in task.metrics.items()}


def fit_kind(spec: TensorSpec, examples: Sequence[np.ndarray], kind: str | None) -> OutputKind:
    # A narrow float rounds its own sums.
    examples = [e.astype(np.float32) if kind_of(e.dtype) == "f" and e.dtype.itemsize < 4 else e for e in examples]
    found = OUTPUT_KINDS[kind] if kind else next(one for one in OUTPUT_KINDS.values() if one.recognizes(spec, examples))
    return found.fit(spec, examples)


def task_of(metric: str | None) -> str | None:
    """The task that a metric scores, unless it scores the first output."""
    return next((name for name, task in TASKS.items() if metric in task.metrics), None)


def task_to_read(metric: str | None, task: str | None) -> str | None:
    """As the user or their metric named it. It is guessed only where neither says what the outputs are."""
    return task_of(metric) if metric else None if task == NO_TASK else task or GUESS


def guess_task(clues: Clues) -> Task | None:
    for task in TASKS.values():
        with suppress(InputError):
            if task.is_plain(clues):
                return task.of(clues)
    return None
