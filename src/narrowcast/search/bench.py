"""Where trials are built, opened and timed. All latencies are kept on one scale."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from narrowcast.errors import TrialError
from narrowcast.measure.timing import Race, race
from narrowcast.networks.network import Network
from narrowcast.plan.plan import Plan
from narrowcast.plan.statistics import Statistics
from narrowcast.progress import Clock, Progress
from narrowcast.store.trial import Trial
from narrowcast.targets.runner import Feeds, Runner
from narrowcast.targets.target import Target
from narrowcast.workers.remote import Launch, RemoteRunner

# Every model in a heat is in memory at once, and a runtime may hold a float model twice over.
HEAT = 4
_FLOAT_HEAT = 2


@dataclass
class Bench:
    network: Network
    feeds: Feeds
    """What candidates are timed on."""
    threads: int | None
    clock: Clock
    progress: Progress
    trials: list[Trial] = field(default_factory=list)
    launches: dict[Trial, Launch] = field(default_factory=dict)
    _seen: set[object] = field(default_factory=set)

    def add(self, name: str, target: Target, plan: Plan, statistics: Statistics) -> Trial | None:
        """Build a trial. None if it cannot be built, or comes to the same as an earlier one."""
        self.clock.check()
        trial = Trial(name, target.name, plan)
        with self.progress.stage(f"Building {name} for {target.name}"):
            try:
                file = self.network.build(plan, statistics, target, self.clock)
            except TrialError as error:
                self.trials.append(trial)
                self.fail(trial, str(error))
                return None
        if (identity := (target.name, plan.options, self.network.digest(file))) in self._seen:
            self.network.discard(file)
            return None
        self._seen.add(identity)
        self.trials.append(trial)
        trial.size, self.launches[trial] = (
            self.network.size(file),
            Launch(target, file, dict(plan.options), self.threads),
        )
        return trial

    def fail(self, trial: Trial, reason: str) -> None:
        trial.status, trial.note = "failed", reason

    def open(self, trial: Trial) -> Runner:
        return RemoteRunner(self.launches[trial], self.clock)

    def open_file(self, target: Target, file: Path) -> Runner:
        return RemoteRunner(Launch(target, file, target.float_options, self.threads), self.clock)

    def time_new(self, trials: Sequence[Trial], seconds: float, beside: Trial | None = None) -> None:
        """In heats, each beside a trial that already has a latency, which ties the heat to the others."""
        waiting = list(trials)
        while waiting:
            timed = [trial for trial in self.trials if trial.latency and trial.status != "failed"]
            link = beside or min(timed, key=milliseconds, default=None)
            heat = HEAT if any(trial.lowered for trial in waiting) else _FLOAT_HEAT
            room = heat - (link is not None)
            self.time([link, *waiting[:room]] if link else waiting[:room], seconds)
            del waiting[:room]

    def time(self, trials: Sequence[Trial], seconds: float, loads: int = 1, trusted: bool = False) -> Race[Trial]:
        """Time `trials` interleaved. With `trusted`, their figures stand, and all others are scaled to match."""
        with self.progress.stage(f"Timing {len(trials)} candidates in turn"):
            result = race({trial: partial(self.open, trial) for trial in trials}, self.feeds, seconds, loads)
        for trial, reason in result.failures.items():
            self.fail(trial, reason)
        latencies = {trial: result.latency(trial) for trial in result.rounds}
        ratios = [milliseconds(trial) / latency.value for trial, latency in latencies.items() if trial.latency]
        drift = sum(ratios) / len(ratios) if ratios else 1.0
        for trial in self.trials:
            if trial in latencies:
                trial.latency = latencies[trial].times(1.0 if trusted else drift)
            elif trusted and trial.latency:
                trial.latency = trial.latency.times(1 / drift)
        return result


def milliseconds(trial: Trial) -> float:
    assert trial.latency is not None
    return trial.latency.value
