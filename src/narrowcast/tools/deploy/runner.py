"""Stages and replicas as one Runner."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from narrowcast.data.feeds import Feeds
from narrowcast.data.signature import require_names
from narrowcast.errors import InputError, TrialError, brief
from narrowcast.runtimes.runner import Runner
from narrowcast.tools.deploy.batching import can_stack, count_rows, rows_between, split, stack
from narrowcast.tools.deploy.callbacks import Answer
from narrowcast.tools.deploy.deployment import Deployment, batch_axes
from narrowcast.tools.deploy.pipeline import Site, StagePipeline, Tensors

_LEAST_QUEUE = 16


class DeployedRunner(Runner):
    """Any number of threads may call it at once."""

    def __init__(self, deployment: Deployment, site: Site) -> None:
        self._deployment, self._inputs = deployment, [port.spec for port in deployment.inputs]
        self._input_axes, self._output_axes = batch_axes(deployment.inputs), batch_axes(deployment.outputs)
        self._backlog = 2 * deployment.replicas * deployment.in_flight
        self._queue = threading.Semaphore(max(self._backlog, _LEAST_QUEUE))
        self._pipeline = StagePipeline(deployment, site)
        weakref.finalize(self, self._pipeline.stop_soon).atexit = False  # workers watch for the program's end

    def __call__(self, feeds: Feeds) -> list[np.ndarray]:
        answer = self._start(self._check(feeds))
        try:
            return answer.result()
        finally:
            answer.cancel()  # after Ctrl-C, the rest of the batch is not run

    def submit(self, feeds: Feeds) -> Answer:
        """A future of the outputs. It waits while the queue is full. `feeds` may be changed once it has returned."""
        if not self._deployment.queued:
            raise InputError("submit() needs `queued = true` in the strategy. Set it, and compile again.")
        feeds = self._check(feeds)
        self._queue.acquire()
        try:
            answer = self._start(feeds)
        except BaseException:
            self._queue.release()
            raise
        answer.add_cleanup(self._queue.release)
        return answer

    def stream(self, batches: Iterable[Feeds]) -> Iterator[list[np.ndarray]]:
        """The outputs of each feed, in order. It reads ahead, and small feeds share a micro-batch."""
        started = deque[tuple[list[Tensors], Answer]]()
        try:
            for group in self._group(map(self._check, batches)):
                started.append((group, self._start(stack(group, self._input_axes))))
                if len(started) > self._backlog:
                    yield from self._part_outputs(*started.popleft())
            while started:
                yield from self._part_outputs(*started.popleft())
        finally:
            for _, answer in started:
                answer.cancel()

    def _group(self, batches: Iterable[Tensors]) -> Iterator[list[Tensors]]:
        size, axes = self._deployment.micro_batch_size, self._input_axes
        group, rows = list[Tensors](), 0
        for feeds in batches:
            if group and not (size and rows < size and can_stack(group[0], feeds, axes)):
                yield group
                group, rows = [], 0
            group.append(feeds)
            rows += count_rows(feeds, axes) if size else 0
        if group:
            yield group

    def _part_outputs(self, group: Sequence[Tensors], answer: Answer) -> Iterator[list[np.ndarray]]:
        if len(group) == 1:
            yield answer.result()
        elif answer.exception():  # one by one, so that the error comes at the feed that causes it
            yield from map(self, group)
        else:
            stop = 0
            for feeds in group:
                start, stop = stop, stop + count_rows(feeds, self._input_axes)
                yield self._rows(answer.result(), start, stop)

    def _rows(self, outputs: Iterable[np.ndarray], start: int, stop: int) -> list[np.ndarray]:
        pairs = zip(outputs, self._deployment.outputs, strict=True)
        return [np.ascontiguousarray(rows_between(x, self._output_axes[port.name], start, stop)) for x, port in pairs]

    def _check(self, feeds: Feeds) -> Tensors:
        """A copy, as the work goes on after the caller has its arrays back."""
        require_names(feeds, self._inputs, "The feed")
        if unknown := feeds.keys() - {spec.name for spec in self._inputs}:
            raise InputError(f"The feed has {unknown.pop()!r}, which is no input of the compiled model. Leave it out.")
        return {spec.name: np.array(spec.conform(feeds[spec.name], "The feed"), order="C") for spec in self._inputs}

    def _start(self, feeds: Tensors) -> Answer:
        if not (size := self._deployment.micro_batch_size):
            return self._pipeline.put([dict(feeds)], partial(self._join, None))
        pieces = split(feeds, self._input_axes, size)
        return self._pipeline.put(pieces, partial(self._join, count_rows(feeds, self._input_axes)))

    def _join(self, rows: int | None, pieces: Sequence[Tensors]) -> list[np.ndarray]:
        names = [port.name for port in self._deployment.outputs]
        if rows is None:
            return [pieces[0][name] for name in names]
        try:
            whole = stack([{name: piece[name] for name in names} for piece in pieces], self._output_axes)
        except ValueError as error:
            raise TrialError(
                f"The outputs of the micro-batches differ in shape ({brief(error)}). Leave out micro_batch_size."
            ) from error
        return self._rows((whole[name] for name in names), 0, rows)

    @cached_property
    def model(self) -> Any:
        """A list, with the runtime's own object for each stage."""
        return [self._pipeline.runners[stage, 0].model for stage in range(len(self._deployment.stages))]

    def close(self) -> None:
        self._pipeline.stop()
        self._pipeline.join()
