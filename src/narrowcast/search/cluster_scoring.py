"""Spreading a trial's samples over those workers of a cluster that compute what this machine would."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from narrowcast.errors import InputError, TrialError, WorkerLost, brief
from narrowcast.progress import Clock
from narrowcast.quantization.layer import Layer
from narrowcast.quantization.plan import VNNI, Plan, cpu_features
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.target import Target
from narrowcast.runtimes.workers.cluster import Cluster
from narrowcast.runtimes.workers.pool import Pool
from narrowcast.runtimes.workers.remote import Launch

_MOST_ASKED_AT_ONCE = 64


class ClusterScoring:
    def __init__(self, cluster: Cluster, targets: Sequence[Target]) -> None:
        """Refuses a worker whose software differs, before any work is done."""
        self._cluster = cluster
        self._calls, self._counting = Counter[str | None](), threading.Lock()
        self._troubles: dict[str, str] = {}
        """The first of each worker."""

        def ask(worker: str, target: Target) -> None:
            try:
                self._cluster.features(target, worker)
            except TrialError as error:
                self.failed(worker, error)

        self._calls.update(dict.fromkeys(workers := self._cluster.workers(), 0))
        threads = ThreadPoolExecutor(_MOST_ASKED_AT_ONCE)
        try:
            for asked in [threads.submit(ask, worker, target) for target in targets for worker in workers]:
                asked.result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def open(
        self, launch: Launch, plan: Plan, layers: Sequence[Layer], open_here: Callable[[], Runner], clock: Clock
    ) -> Runner:
        """On the workers that are there now, each with its own number of threads."""
        needed = set(cpu_features(plan, layers))
        if plan.has_groups:
            needed.add(VNNI)  # it is right without, but a kernel may round its input only with it
        ours, launch = launch.target.runtime.executor.features & needed, replace(launch, threads=None)

        def open_on(worker: str, clock: Clock) -> Runner:
            if needed and (odd := (self._cluster.features(launch.target, worker, clock) & needed) ^ ours):
                raise InputError(
                    f"The worker {worker} differs from this machine in the CPU feature {', '.join(sorted(odd))}, "
                    "so it scored no candidate that relies on that."
                )
            return self._cluster.open(launch, worker, clock)

        workers = self._cluster.workers()
        for worker in set(self._calls) - {None, *workers}:
            self.failed(str(worker), WorkerLost(f"the worker {worker} left the cluster"))
        return Pool({worker: partial(open_on, worker) for worker in workers}, open_here, clock, self)

    def answered(self, worker: str | None) -> None:
        with self._counting:
            self._calls[worker] += 1

    def failed(self, worker: str, error: Exception) -> None:
        reason = brief(error) if isinstance(error, WorkerLost) else f"on the worker {worker}, {brief(error)}"
        moved = f"Some samples were run elsewhere, as {reason.rstrip('.')}."
        self._troubles.setdefault(worker, str(error) if isinstance(error, InputError) else moved)

    @property
    def warnings(self) -> list[str]:
        return [warning for _, warning in sorted(self._troubles.items())]

    def to_json(self) -> dict[str, Any]:
        calls = {worker: count for worker, count in self._calls.items() if worker}
        return {"calls": dict(sorted(calls.items())), "calls_here": self._calls[None]}
