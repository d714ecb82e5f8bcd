"""The metrics, by the names under which scripts import them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from narrowcast.compat._metrics import BUILT_IN, Metric
from narrowcast.errors import require_one_of

__all__ = ["METRICS", "Metric"]


class METRICS:
    """`METRICS(framework)[name](**kwargs)` is a built-in metric. Every framework has the same."""

    def __init__(self, framework: str) -> None:
        self.metrics = {name: partial(Metric, name) for name in BUILT_IN}

    def __getitem__(self, name: str) -> Callable[..., Metric]:
        require_one_of("metric", name, self.metrics)
        return self.metrics[name]
