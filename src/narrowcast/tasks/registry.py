"""The tasks. An output whose kind is not given goes to the first that recognizes it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from narrowcast.data.signature import TensorSpec, kind_of
from narrowcast.tasks.classification import Classification
from narrowcast.tasks.exact import Exact
from narrowcast.tasks.language_modelling import Cache, LanguageModelling
from narrowcast.tasks.regression import Regression
from narrowcast.tasks.task import Task

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Exact, LanguageModelling, Classification, Regression, Cache)
}
KINDS = [name for name, task in TASKS.items() if not task.is_fed_back]
"""Those that a user can give."""
METRICS = {name: metric for task in TASKS.values() for name, metric in task.metrics.items()}


def fit_task(spec: TensorSpec, examples: Sequence[np.ndarray], kind: str | None) -> Task:
    # A narrow float rounds its own sums.
    examples = [e.astype(np.float32) if kind_of(e.dtype) == "f" and e.dtype.itemsize < 4 else e for e in examples]
    task = TASKS[kind] if kind else next(task for task in TASKS.values() if task.recognizes(spec, examples))
    return task.fit(spec, examples)
