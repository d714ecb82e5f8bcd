"""Stages and replicas on the workers of a cluster."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from narrowcast.errors import InputError, TrialError
from narrowcast.quantization.capabilities import Options
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.workers.cluster import Cluster
from narrowcast.runtimes.workers.remote import Launch

_JOINING_SECONDS = 3.0
_RETURNING_SECONDS = 20.0
_POLL_SECONDS = 0.2

OptionsFor = Callable[[frozenset[str], str], Options]
"""The options for a CPU with these features, on the worker of this name."""


class ClusterSite:
    """One worker for each device. A lost one's stage goes to a spare worker or, failing that, shares the least used."""

    def __init__(self, address: str, launches: Sequence[Launch], replicas: int, options_for: OptionsFor | None) -> None:
        self._launches, self._options_for = launches, options_for
        self._placed: dict[tuple[int, int], str] = {}
        self._placing, self._closed = threading.Lock(), threading.Event()
        self._cluster, needed = Cluster(address), len(launches) * replicas
        try:
            if len(workers := self._await_workers(needed, _JOINING_SECONDS)) < needed:
                raise InputError(
                    f"num_devices ({len(launches)}) x replicas ({replicas}) needs {needed} workers, and the cluster at "
                    f"{address} has {len(workers)}. Start more, or compile for fewer."
                )
        except BaseException:
            self.close()
            raise

    def _await_workers(self, count: int, seconds: float) -> list[str]:
        until = time.monotonic() + seconds
        while not self._closed.is_set():
            if len(workers := self._cluster.workers()) >= count or time.monotonic() > until:
                return workers
            self._closed.wait(_POLL_SECONDS)
        return []

    def open(self, stage: int, replica: int) -> Runner:
        if not (workers := self._await_workers(1, _RETURNING_SECONDS)):
            raise TrialError(f"the cluster at {self._cluster.address} has no workers left")
        with self._placing:
            self._placed.pop((stage, replica), None)
            worker = self._placed[stage, replica] = min(workers, key=Counter(self._placed.values()).__getitem__)
        launch = self._launches[stage]
        if self._options_for:
            launch = replace(launch, options=self._options_for(self._cluster.features(launch.target, worker), worker))
        return self._cluster.open(launch, worker)

    def close(self) -> None:
        self._closed.set()
        self._cluster.close()
