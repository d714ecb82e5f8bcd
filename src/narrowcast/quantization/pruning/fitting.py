"""Running the samples through a model one block at a time: to rank each block's units, and to refit what stays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, dropwhile
from pathlib import Path

import numpy as np

from narrowcast.data.feeds import Feeds, OpenFile
from narrowcast.data.spool import Spool
from narrowcast.errors import TrialError
from narrowcast.quantization.pruning.block import Cut, Refit, Stage
from narrowcast.quantization.pruning.least_squares import Moments, remove_units

_TRIED_SHARES = (0.3, 0.65)


@dataclass(frozen=True)
class Ranking:
    """The order in which one block's units go."""

    order: np.ndarray
    removed: np.ndarray
    """How many have gone after each step."""
    errors: np.ndarray
    """The mean squared error of the block's result after each step."""
    tried: np.ndarray
    """The few steps at which to measure what that error does to the outputs."""


class Fitter:
    """Only one block's covariance is in memory at a time. The samples' tensors wait on disk."""

    def __init__(
        self, stages: Sequence[Stage], feeds: Iterable[tuple[Feeds, float]], open_file: OpenFile, folder: Path
    ) -> None:
        """Each feed comes with how much its rows count."""
        self._stages, self._open_file = stages, open_file
        self._files = (folder / f"fit{number}" for number in count())
        self._feeds: Spool[Feeds] = self._spool()
        self._shares = []
        for feed, share in feeds:
            self._feeds.append(feed)
            self._shares.append(share)
        self._targets: dict[str, Spool[np.ndarray]] = {}
        """By block, the float model's residual stream after it."""

    def rank(self, advance: Callable[[], None]) -> tuple[dict[str, Ranking], list[Cut]]:
        """With a cut for each step that is to be tried."""
        rankings, cuts = {}, []
        for stage, moments in self._run_float():
            rankings[stage.block.name], examples = _rank(stage, moments)
            cuts += examples
            advance()
        return rankings, cuts

    def discard(self) -> None:
        self._feeds.discard()
        for spool in self._targets.values():
            spool.discard()

    def refit(self, removed: Mapping[str, tuple[int, ...]], advance: Callable[[], None]) -> tuple[Cut, ...]:
        """Each block is fitted on the pruned model's own inputs, towards the float model's residual stream.

        So it also makes up for what the blocks before it lost.
        """
        if len(self._targets) < len(self._stages):
            for _ in self._run_float():
                pass
        cuts, states = [], self._feeds
        refitted = {stage.block.name for stage in dropwhile(lambda s: not removed.get(s.block.name), self._stages)}
        for stage in self._stages:
            name, moments = stage.block.name, Moments()
            kept = stage.block.kept_channels(gone := removed.get(name, ()))
            weights, bias, waiting = stage.weights[kept], stage.bias, self._spool()
            for tensors, target, share in zip(self._run(stage, states), self._targets[name], self._shares, strict=True):
                inputs = tensors.pop(stage.closing_input).take(kept, axis=-1)
                tensors[stage.result] = _product(inputs, weights) + bias
                if name in refitted:
                    errors = target - _stream(stage, tensors)
                    moments.add(_rows(inputs), _rows(errors), share)
                waiting.append((_carried(stage, tensors), inputs if name in refitted else None))
            refit = moments.finish().refit() if name in refitted else None
            cuts += [Cut(name, gone, refit)] if refit else []
            states = self._replace(states, _corrected(stage, waiting, refit))
            waiting.discard()
            advance()
        states.discard()
        return tuple(cuts)

    def _run_float(self) -> Iterator[tuple[Stage, Moments]]:
        states = self._feeds
        for stage in self._stages:
            moments, targets, following = Moments(), self._spool(), self._spool()
            for tensors, share in zip(self._run(stage, states), self._shares, strict=True):
                inputs = tensors[stage.closing_input]
                tensors[stage.result] = _product(inputs, stage.weights) + stage.bias
                if not np.isfinite(target := _stream(stage, tensors)).all():
                    raise TrialError(f"the result of {stage.block.name} holds inf or NaN.")
                rows = _rows(inputs)
                moments.add(rows, rows[:, :0], share)
                targets.append(target)
                following.append(_carried(stage, tensors))
            if states is not self._feeds:
                states.discard()
            states, self._targets[stage.block.name] = following, targets
            yield stage, moments
        states.discard()

    def _run(self, stage: Stage, states: Iterable[Feeds]) -> Iterator[dict[str, np.ndarray]]:
        with self._open_file(stage.file) as run:
            for state in states:
                outputs = run({name: state[name] for name in stage.inputs})
                yield {**state, **dict(zip(stage.outputs, outputs, strict=True))}

    def _replace(self, old: Spool[Feeds], states: Iterable[Feeds]) -> Spool[Feeds]:
        new = self._spool()
        for state in states:
            new.append(state)
        if old is not self._feeds:
            old.discard()
        return new

    def _spool(self) -> Spool:  # type: ignore[type-arg]
        return Spool(next(self._files))


def _rank(stage: Stage, moments: Moments) -> tuple[Ranking, list[Cut]]:
    block, seen = stage.block, moments.finish()
    order, removed, errors, examples = list[int](), [], [], list[Cut]()
    for step in remove_units(block, seen.inputs, stage.weights):
        order += step.units.tolist()
        removed.append(len(order))
        errors.append(step.error)
        is_last = len(order) + block.step >= block.units
        if len(examples) < len(_TRIED_SHARES) and (len(order) >= _TRIED_SHARES[len(examples)] * block.units or is_last):
            kept = block.kept_channels(order)
            lost = np.delete(seen.mean_input, kept) @ np.delete(stage.weights, kept, axis=0)
            refit = Refit.of(step.weights - stage.weights[kept], seen.mean_input[kept], lost)
            examples.append(Cut(block.name, tuple(order), refit))
    tried = np.searchsorted(removed, [len(cut.removed) for cut in examples])
    return Ranking(np.array(order), np.array(removed), np.cumsum(errors), tried), examples


def _corrected(stage: Stage, waiting: Iterable[tuple[Feeds, np.ndarray]], refit: Refit | None) -> Iterator[Feeds]:
    change = refit.weights if refit else None
    for state, inputs in waiting:
        if refit and change is not None and stage.result in state:
            state = {**state, stage.result: state[stage.result] + _product(inputs, change) + refit.bias}
        yield state


def _stream(stage: Stage, tensors: Feeds) -> np.ndarray:
    result = tensors[stage.result]
    if stage.residual is None or np.broadcast_shapes(result.shape, tensors[stage.residual].shape) != result.shape:
        return result
    return np.asarray(result + tensors[stage.residual])


def _carried(stage: Stage, tensors: Feeds) -> Feeds:
    return {name: tensors[name] for name in stage.carried}


def _rows(tensor: np.ndarray) -> np.ndarray:
    return tensor.reshape(-1, tensor.shape[-1])


def _product(inputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.asarray(_rows(inputs) @ weights).reshape(*inputs.shape[:-1], weights.shape[1])
