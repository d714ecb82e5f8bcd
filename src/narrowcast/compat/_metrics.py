"""The old interface's metrics: objects that are given each batch's predictions and labels."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from narrowcast.compat._values import require_whole
from narrowcast.data.signature import as_numpy
from narrowcast.errors import InputError, require_one_of
from narrowcast.tasks import metrics
from narrowcast.tasks.classification import top_k
from narrowcast.tasks.registry import METRICS

_METHODS = ("update", "reset", "result")


class Metric:
    """A built-in metric by `name`, or else one of `metric_cls`. Either is made with `kwargs`."""

    def __init__(self, name: str = "user_metric", metric_cls: Callable[..., Any] | None = None, **kwargs: Any) -> None:
        if metric_cls is None:
            require_one_of("metric", name, BUILT_IN)
            for key in kwargs.keys() - (known := inspect.signature(BUILT_IN[name]).parameters).keys():
                raise InputError(f"The metric {name} has no argument {key!r}. It takes {', '.join(known) or 'none'}.")
        self._meter = as_meter((metric_cls or BUILT_IN[name])(**kwargs))

    def update(self, preds: Any, labels: Any) -> None:
        self._meter.update(preds, labels)

    def reset(self) -> None:
        self._meter.reset()

    def result(self) -> Any:
        return self._meter.result()


def as_meter(given: Any) -> Any:
    """An object with `update`, `reset` and `result`, from any spelling of `eval_metric`."""
    if isinstance(given, Mapping) and len(given) == 1:  # {"topk": 1}, or {"MSE": {"compare_label": False}}
        [(name, setting)] = given.items()
        given = Metric(name, **(setting if isinstance(setting, Mapping) else {} if setting is None else {"k": setting}))
    if isinstance(given, type) or not all(callable(getattr(given, method, None)) for method in _METHODS):
        raise InputError(f"{given!r:.80} is no metric. Give a Metric, or an object with update, reset and result.")
    return given._meter if isinstance(given, Metric) else given


@dataclass
class BuiltIn:
    """One of the core's metrics, on the model's first output."""

    metric: metrics.Metric
    arrange: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]] = lambda preds, labels: (preds, labels)
    compare_label: bool = True
    """If not, the float model's output stands for the labels."""
    _counts: np.ndarray | None = None

    def update(self, preds: Any, labels: Any) -> None:
        if labels is None and self.metric is not _LOSS:
            raise InputError("A batch has no labels for the metric. Make the loader yield (inputs, labels).")
        counts = self.metric.tally(*self.arrange(first_output(preds), as_numpy(labels)))
        self._counts = counts if self._counts is None else _add_counts(self._counts, counts)

    def reset(self) -> None:
        self._counts = None

    def result(self) -> float:
        if self._counts is None:
            raise InputError("The metric was given no batch. Give a loader that can be read more than once.")
        return self.metric.score(self._counts)


def first_output(outputs: Any) -> np.ndarray:
    if isinstance(outputs, Mapping):
        outputs = list(outputs.values())
    several = isinstance(outputs, list | tuple) and len(outputs) > 0 and getattr(outputs[0], "ndim", 0) > 0
    return as_numpy(outputs[0] if several else outputs)


def _add_counts(counts: np.ndarray, more: np.ndarray) -> np.ndarray:
    """Counts by class are the shorter for a batch of answers that lacks the last classes."""
    if len(counts) == len(more):
        return np.asarray(counts + more)
    short, long = sorted((counts.reshape(2, -1), more.reshape(2, -1)), key=np.size)
    return np.ravel(long + np.pad(short, ((0, 0), (0, long.shape[1] - short.shape[1]))))


def _scores(preds: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scores with the classes last, from scores with the classes second, or from the answers themselves."""
    if preds.size != labels.size:
        return (np.moveaxis(preds, 1, -1) if preds.ndim > 2 else preds), labels
    if (preds != preds // 1).any() or preds.min() < 0:
        raise InputError(
            "The model gives one number for each label, and it is no class number. "
            "Give a score for each class, or use an eval_func."
        )
    return preds.reshape(-1, 1) == np.arange(max(preds.max(), labels.max(), 1) + 1), labels


def _rows(preds: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scores = preds.reshape(len(preds) if preds.ndim > 1 else 1, -1)
    one_hot = labels.size == scores.size
    return scores, labels.reshape(scores.shape).argmax(axis=1) if one_hot else labels


def _topk(k: int = 1) -> BuiltIn:
    require_whole("k", k, 1)
    return BuiltIn(replace(METRICS["accuracy"], tally=top_k(k)), _rows)


def _f1(counts: np.ndarray) -> float:
    """That of class 1 where there are two classes, and otherwise the mean over the classes."""
    right, named = counts.reshape(2, -1)
    return float(2 * right[1] / max(named[1], 1)) if len(right) == 2 else METRICS["f1"].score(counts)


def _error(name: str, /, compare_label: bool = True) -> BuiltIn:
    return BuiltIn(METRICS[name], compare_label=compare_label)


# The model's output is itself the loss.
_LOSS = replace(METRICS["mae"], tally=lambda loss, _: np.array([loss.sum(dtype=float), len(np.atleast_1d(loss))]))
BUILT_IN: dict[str, Callable[..., BuiltIn]] = {
    "topk": _topk,
    "Accuracy": lambda: BuiltIn(METRICS["accuracy"], _scores),
    "F1": lambda: BuiltIn(replace(METRICS["f1"], score=_f1), _scores),
    "Loss": lambda: BuiltIn(_LOSS),
    **{name: partial(_error, name.lower()) for name in ("MAE", "MSE", "RMSE")},
}
