"""Where trials are built, opened and timed. All latencies are kept on one scale."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from narrowcast.data.feeds import Feeds
from narrowcast.data.samples import arrays_digest
from narrowcast.errors import TrialError
from narrowcast.measure.quality import Candidate
from narrowcast.measure.timing import Timings, time_interleaved
from narrowcast.quantization.network import Network
from narrowcast.quantization.plan import Plan
from narrowcast.quantization.quantizer import Quantizer
from narrowcast.runtimes.context import Context
from narrowcast.runtimes.runner import Borrowed, Runner
from narrowcast.runtimes.same_noise import draws_noise, open_repeatable
from narrowcast.runtimes.target import Target
from narrowcast.runtimes.workers.remote import Launch
from narrowcast.search.cluster_scoring import ClusterScoring
from narrowcast.search.trial import Trial, milliseconds
from narrowcast.store.journal import BUSY, NOTE, Arrays, Journal, Value, fingerprint, stop_if_disk_full

# Every model in a group is in memory at once, and a runtime may hold a float model twice over.
GROUP_SIZE = 4
_FLOAT_GROUP_SIZE = 2
_KEPT_BYTES = 2**29
_LARGE_BYTES = 10**9
_LARGE_SHARE = 1.1
"""For a large model, the files that are open at once add up to no more than this share of it."""
_PATIENCE_SECONDS = 20.0
"""How long a timing waits for a busy machine to fall quiet. After one has waited in vain, the next waits less."""
_SHORT_PATIENCE_SECONDS = 2.0


@dataclass
class Testbed:
    quantizer: Quantizer
    feeds: Feeds
    """The typical call."""
    context: Context
    journal: Journal
    cluster: ClusterScoring | None = None
    spread: Sequence[Feeds] = ()
    """Calls of the sizes that will be served, if the typical one does not stand for them all."""
    trials: list[Trial] = field(default_factory=list)
    launches: dict[Trial, Launch] = field(default_factory=dict)
    keys: dict[Trial, str] = field(default_factory=dict)
    """What the journal knows a trial by: its target, its options and the content of its file."""
    disturbed: set[Trial] = field(default_factory=set)
    """Those whose latency comes from a timing on a busy machine."""
    _was_busy: bool = False
    _kept: dict[Trial, Runner] = field(default_factory=dict)

    @property
    def network(self) -> Network:
        return self.quantizer.network

    @property
    def calls(self) -> Sequence[Feeds]:
        """What candidates are timed on, one after another. A latency is their mean."""
        return self.spread or [self.feeds]

    def add(self, name: str, target: Target, plan: Plan) -> Trial | None:
        """Build a trial. None if it cannot be built, or comes to the same as an earlier one."""
        self.context.clock.check()
        trial = Trial(name, target.name, plan)
        with self.context.progress.stage(f"Building {name} for {target.name}"):
            try:
                if reason := self.network.refusal(plan, target.capabilities):
                    raise TrialError(reason)
                file = self.quantizer.build_for(plan, target.capabilities, self.context.clock)
            except TrialError as error:
                self.trials.append(trial)
                self.fail(trial, str(error))
                return None
        if (key := fingerprint([target.name, plan.options, self.network.digest(file).hex()])) in self.keys.values():
            if plan.form != "original":  # which is the earlier trial's own file
                self.network.discard(file)
            return None
        self.keys[trial] = key
        self.trials.append(trial)
        trial.size = self.network.size(file)
        self.launches[trial] = Launch(target, file, dict(plan.options), self.context.threads)
        return trial

    def fail(self, trial: Trial, reason: str) -> None:
        stop_if_disk_full(reason)
        trial.status, trial.note = "failed", reason

    def steer(self, name: str, key: object, value: Value) -> Value:
        """`value`, unless an earlier run had another here."""
        return self.journal.recall(NOTE, [name, key], lambda: {name: value})[name]

    @property
    def _room(self) -> float:
        """Bytes of files that may be open at once."""
        source = max((trial.size or 0 for trial in self.trials if trial.plan.form == "original"), default=0)
        return _LARGE_SHARE * source if source > _LARGE_BYTES else math.inf

    def fitting(self, trials: Sequence[Trial], most: int = GROUP_SIZE) -> list[Trial]:
        """As many of the first as one interleaved timing can hold, and never fewer than two."""
        totals = itertools.accumulate(trial.size or 0 for trial in trials[:most])
        return list(trials[: max(sum(total <= self._room for total in totals), 2)])

    @contextmanager
    def candidate(self, trial: Trial, anywhere: bool = False) -> Iterator[Candidate]:
        """Unless it may be measured `anywhere`, each of its figures is this machine's own."""
        with ExitStack() as stack:
            yield _Recorded(self, trial, stack, stays_open=math.isinf(self._room), anywhere=anywhere)

    def open(self, trial: Trial) -> Runner:
        """For its outputs. A model that draws noise gives each sample the same as every other trial does."""
        if trial in self._kept:
            return Borrowed(self._kept[trial])
        return open_repeatable(self.network, self.launches[trial], self.context.open)

    def _open_timed(self, trial: Trial) -> Runner:
        """The file as it would be saved, since drawing noise takes time too."""
        return self.context.open(self.launches[trial]) if draws_noise(self.network) else self.open(trial)

    @contextmanager
    def keeping_open(self, trial: Trial) -> Iterator[None]:
        """One load serves every use, unless the model is too large to stay in memory beside the others."""
        with ExitStack() as stack:
            if (trial.size or 0) <= _KEPT_BYTES:
                self._kept[trial] = stack.enter_context(self.open(trial))
                stack.callback(self._kept.pop, trial)
            yield

    def open_anywhere(self, trial: Trial) -> Runner:
        """For its outputs, never for timing."""
        if self.cluster is None or draws_noise(self.network):
            return self.open(trial)
        layers = self.network.layers() if trial.plan.choices else ()
        return self.cluster.open(
            self.launches[trial], trial.plan, layers, partial(self.open, trial), self.context.clock
        )

    def open_file(self, target: Target, file: Path) -> Runner:
        return open_repeatable(self.network, self.context.float_launch(target, file), self.context.open)

    def time_new(self, trials: Sequence[Trial], seconds: float, beside: Trial | None = None) -> None:
        """In groups, each beside a trial that already has a latency, which ties the group to the others."""
        waiting = list(trials)
        while waiting:
            timed = [trial for trial in self.trials if trial.latency and trial.status != "failed"]
            # Where memory is short, the smallest makes the best link.
            order = milliseconds if math.isinf(self._room) else lambda trial: trial.size or 0
            link = beside or min(timed, key=order, default=None)
            most = GROUP_SIZE if any(trial.quantized for trial in waiting) else _FLOAT_GROUP_SIZE
            group = self.fitting([link, *waiting] if link else waiting, most)
            self.time(group, seconds)
            waiting = [trial for trial in waiting if trial not in group]

    def time_again(self, trials: Sequence[Trial], seconds: float) -> bool:
        """Those that were timed on a busy machine. Returns whether any now has a quiet figure."""
        waiting = [trial for trial in trials if trial in self.disturbed and trial.status != "failed"]
        before = len(self.disturbed)
        while waiting:
            quiet = [t for t in self.trials if t.latency and t.status != "failed" and t not in self.disturbed]
            group = self.fitting([*sorted(quiet, key=milliseconds)[:1], *waiting])
            if self.time(group, seconds).busy:
                break
            waiting = [trial for trial in waiting if trial not in group]
        return len(self.disturbed) < before

    def time(self, trials: Sequence[Trial], seconds: float, loads: int = 1, trusted: bool = False) -> Timings[Trial]:
        """Time `trials` interleaved. With `trusted`, their figures stand, and all others are scaled to match."""
        result = self._time_or_recall(trials, seconds, loads)
        for trial, reason in result.failures.items():
            self.fail(trial, reason)
        latencies = {trial: result.latency(trial) for trial in result.rounds}
        # A figure from a busy machine is no link to a quiet one.
        links = [trial for trial in latencies if trial.latency and (result.busy or trial not in self.disturbed)]
        ratios = [milliseconds(trial) / latencies[trial].value for trial in links]
        if result.busy:
            self.disturbed |= {trial for trial in latencies if trusted or not trial.latency}
            latencies = {trial: latency for trial, latency in latencies.items() if trial in self.disturbed}
        else:
            self.disturbed -= latencies.keys()
        speed_change = sum(ratios) / len(ratios) if ratios else 1.0
        for trial in self.trials:
            if trial in latencies:
                trial.latency = latencies[trial].times(1.0 if trusted else speed_change)
            elif trusted and trial.latency:
                trial.latency = trial.latency.times(1 / speed_change)
        return result

    def _time_or_recall(self, trials: Sequence[Trial], seconds: float, loads: int) -> Timings[Trial]:
        by_key = {self.keys[trial]: trial for trial in trials}

        def measure() -> dict[str, Any]:
            patience = _SHORT_PATIENCE_SECONDS if self._was_busy else _PATIENCE_SECONDS
            patience = self.context.clock.allowance(patience, 0.1)
            openers = {trial: partial(self._open_timed, trial) for trial in trials}
            with self.context.progress.stage(f"Timing {len(trials)} candidates in turn"):
                result = time_interleaved(openers, self.calls, seconds, loads, patience, self.context.threads)
            self._was_busy = result.busy
            return {
                "busy": result.busy,
                "rounds": {self.keys[trial]: times.tolist() for trial, times in result.rounds.items()},
                "failures": {self.keys[trial]: reason for trial, reason in result.failures.items()},
            }

        def faults(new: dict[str, Any]) -> list[str]:
            return [*new["failures"].values(), *([BUSY] if new["busy"] else [])]

        spread = [arrays_digest([call.values()]) for call in self.spread]
        stored = self.journal.recall("race", [sorted(by_key), loads, *spread], measure, faults)
        return Timings(
            {by_key[key]: np.array(times) for key, times in stored["rounds"].items()},
            {by_key[key]: reason for key, reason in stored["failures"].items()},
            stored["busy"],
        )


class _Recorded(Candidate):
    """A trial that is opened only for what the journal does not hold."""

    def __init__(self, testbed: Testbed, trial: Trial, stack: ExitStack, stays_open: bool, anywhere: bool) -> None:
        self.name, self._testbed, self._trial, self._stack, self._stays_open = (
            trial.name,
            testbed,
            trial,
            stack,
            stays_open,
        )
        self._anywhere, self._open = anywhere, testbed.open_anywhere if anywhere else testbed.open
        self._runner: Runner | None = None
        self.unseen_share, self.mixes_rows, self.fit = trial.unseen_share, trial.plan.mixes_rows, trial.fit

    @contextmanager
    def running(self) -> Iterator[Runner]:
        self._runner = self._runner or self._stack.enter_context(self._open(self._trial))
        yield self._runner
        if not self._stays_open:  # the float model may be opened next
            self._stack.close()
            self._runner = None

    def results(self, key: object, measure: Callable[[], Arrays]) -> Arrays:
        return self._testbed.journal.recall_arrays("readings", self._key("readings", key), measure)

    def score(self, key: object, measure: Callable[[], float]) -> float:
        return self._testbed.journal.recall("score", self._key("score", key), measure)

    def _key(self, kind: str, key: object) -> list[object]:
        """A cluster's figures are kept apart, so that they serve any later search, but never its final check."""
        here = [self._testbed.keys[self._trial], key]
        afar, journal = [*here, "cluster"], self._testbed.journal
        from_afar = journal.holds(kind, afar) or (self._testbed.cluster and not journal.holds(kind, here))
        return afar if self._anywhere and from_afar else here
