"""What a model is built for: the files that are taken, and the runtime that runs them."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from narrowcast.errors import InputError
from narrowcast.quantization.capabilities import Capabilities, Options
from narrowcast.runtimes.runtime import Runtime


@dataclass(frozen=True)
class Target:
    capabilities: Capabilities
    runtime: Runtime
    """In a cross build, another target's, which stands in for the device's."""

    @property
    def name(self) -> str:
        return self.capabilities.name

    @property
    def on_request(self) -> bool:
        """It joins no search unless it is named, and its own float model is the reference for its results."""
        return self.capabilities.stand_in is not None or self.runtime.on_request

    def with_libraries(self, libraries: tuple[Path, ...]) -> Target:
        return replace(self, runtime=self.runtime.with_libraries(libraries))

    def options_here(
        self,
        what: object,
        needed: Iterable[str],
        options: Options,
        has: frozenset[str] | None = None,
        worker: str | None = None,
    ) -> Options:
        """Those under which a file that relies on `needed` is right here, or on a worker that `has` these features."""
        where = f"on {worker}" if worker else "here"
        for feature in needed:
            if feature in (self.runtime.features if has is None else has):
                continue
            problem = f"{what} relies on the CPU feature {feature}, which {self.name} does not have {where}"
            if (safe := self.runtime.options_without(feature, options)) is None:
                raise InputError(
                    f"{problem}, so its results would be wrong. Optimize on this machine, or with --portable."
                )
            warnings.warn(f"{problem}. It runs on a slower path; optimize on this machine for speed.", stacklevel=4)
            options = safe
        return options
