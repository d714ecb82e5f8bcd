"""What every step of a job needs besides its own inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from narrowcast.errors import InputError, TrialError, brief
from narrowcast.progress import NO_LIMIT, Clock, Progress
from narrowcast.runtimes.registry import OpLibraries
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.target import Target
from narrowcast.runtimes.workers.remote import Launch, RemoteRunner


@dataclass(frozen=True)
class Context:
    scratch: Path
    """An existing folder that lasts as long as the job."""
    op_libraries: OpLibraries = ()
    threads: int | None = None
    progress: Progress = field(default_factory=Progress)
    clock: Clock = NO_LIMIT

    def inside(self, name: str) -> Context:
        (self.scratch / name).mkdir(parents=True)
        return replace(self, scratch=self.scratch / name)

    def open(self, launch: Launch) -> Runner:
        """In a worker, so that a runtime which crashes costs only this model."""
        isolated = launch.target.runtime.open_isolated(launch.file, launch.options, launch.threads, self.clock)
        return isolated or RemoteRunner(launch, self.clock)

    def float_launch(self, target: Target, file: Path) -> Launch:
        return Launch(target, file, target.capabilities.float_options, self.threads)

    def open_first(self, launches: Sequence[Launch], name: object) -> tuple[Launch, Runner, list[str]]:
        """The first that loads, its Runner, and why those before it did not."""
        refusals: list[str] = []
        for launch in launches:
            try:
                return launch, self.open(launch), refusals
            except TrialError as error:
                refusals.append(f"{launch.target.name} cannot load {name}: {brief(error, 240)}")
        raise InputError(f"{' '.join(refusals)} Check it with onnx.checker, or give its custom ops with --op-library.")
