"""What opens and profiles a target's files."""

from __future__ import annotations

import copy
import importlib.util
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from narrowcast.data.feeds import Feeds
from narrowcast.errors import brief
from narrowcast.formats.format import F32, Format
from narrowcast.quantization.capabilities import NO_OPTIONS, Capabilities, Options
from narrowcast.quantization.plan import BF16_KERNELS, INT8_PAIRS, VNNI, Plan
from narrowcast.runtimes.contents import Weights, no_weights, onnx_weights
from narrowcast.runtimes.engine_cache import EngineCache
from narrowcast.runtimes.runner import Runner

if TYPE_CHECKING:  # most workers have no need of these
    from narrowcast.data.drivers.decoder import Decoder
    from narrowcast.progress import Clock
    from narrowcast.runtimes.steps import OpenDecoder

OLDEST_VERSIONS = {"ort-cpu": "1.27.0", "openvino-cpu": "2026.3.0", "ort-web": "1.22.0"}
"""Those that `make test-oldest` installs."""


@dataclass(frozen=True)
class KernelRun:
    """One line of a runtime's profile."""

    nodes: tuple[str, ...]
    """The names under which the runtime knows the nodes that this kernel ran."""
    op: str
    multiplies: bool
    """It is a matrix product or a convolution, not a step between them."""
    integer: bool
    """It reads its weights as quantized values."""
    milliseconds: float
    precision: str = "unknown"
    """The type that it computes on, in the spelling of `--dt`."""


class Runtime(ABC):
    """A subclass imports its library on first use."""

    module: ClassVar[str]
    names_kernels = True
    """Its profile shows which layers ran on integer kernels."""
    stands_in = False
    """It runs the files of a device that is not here, so they can be scored but not timed."""
    on_request = False
    """Though it is no device's, it is used only where it is named."""
    yielding_options = NO_OPTIONS
    """Those under which its threads stop spinning as soon as a call ends."""

    def __init__(self, capabilities: Capabilities, libraries: tuple[Path, ...] = ()) -> None:
        self.capabilities, self.name, self.libraries = capabilities, capabilities.name, libraries
        """Of custom ops, for this runtime or another."""

    def __reduce__(self) -> tuple[type[Runtime], tuple[Any, ...]]:
        return type(self), (self.capabilities, self.libraries)  # a worker makes its own, without the library's objects

    def with_libraries(self, libraries: tuple[Path, ...]) -> Runtime:
        (twin := copy.copy(self)).libraries = libraries
        return twin

    @property
    def executor(self) -> Runtime:
        """The one that does the work, where this only passes it on."""
        return self

    @contextmanager
    def _custom_ops(self, register: Callable[[str], object]) -> Iterator[None]:
        """A library serves one runtime, so one that this runtime refuses matters only if the model then fails."""
        refusals = []
        for library in self.libraries:
            try:
                register(str(library))
            except Exception as error:  # the runtimes share no base class for their errors
                refusals.append(f"It refused the op library {library.name}: {brief(error, 120)}")
        try:
            yield
        except Exception as error:
            if not refusals:
                raise
            raise RuntimeError(" ".join([brief(error, 180), *refusals])) from error

    def absence(self) -> str | None:
        """Why this target cannot run here, and what to do about it."""
        return None if importlib.util.find_spec(self.module) else f"it is not installed (pip install {self.module})"

    def version(self) -> str:
        return str(importlib.import_module(self.module).__version__).partition("-")[0]

    def oldest_version(self, plan: Plan) -> str | None:
        """The oldest release on which files like this plan's pass the tests. None if no older one was tried."""
        formats = (*plan.formats, plan.runtime_floats)
        was_tested = all(format == F32 or (format.is_integer and format.bits <= 8) for format in formats)
        return OLDEST_VERSIONS.get(self.name) if was_tested and not plan.encoder else None

    @cached_property
    def features(self) -> frozenset[str]:
        """What the runtime can do on this CPU, found by asking it and by running probes, not from the CPU's name."""
        exact = self.sums_exactly(self.capabilities.float_options)
        pairs = self.capabilities.takes_pairs and (exact or self._pairs_neighbours())
        found = {VNNI: exact, INT8_PAIRS: pairs, BF16_KERNELS: self._has_bf16()}
        return frozenset(feature for feature, present in found.items() if present)

    def probe(self) -> frozenset[str]:
        """`features`, as a call that can be made in another process."""
        return self.features

    def sums_exactly(self, options: Options) -> bool:
        from narrowcast.runtimes.probe import sums_exactly

        return self._passes(sums_exactly, options)

    def _pairs_neighbours(self) -> bool:
        from narrowcast.runtimes.probe import pairs_neighbours

        return self._passes(pairs_neighbours, self.capabilities.float_options)

    def _passes(self, probe: Callable[[Callable[[Path], Runner], Path], bool], options: Options) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            return probe(lambda path: self.open(path, options, threads=1), Path(folder))

    def _has_bf16(self) -> bool:
        return False

    def options_without(self, feature: str, options: Options) -> Options | None:
        """Options under which a file that relies on `feature` is still right without it, if there are any."""
        return None

    def float_note(self, format: Format) -> str:
        """What the runtime really does with ops in a narrow float."""
        return ""

    def scaled_note(self, format: Format) -> str:
        """What the runtime really does with a format other than plain int8."""
        return f"It has no kernel for {format.element}, and multiplies in f32."

    def sources(self, path: Path) -> dict[Path, Weights]:
        """All that opening this file reads: itself, then the op libraries, each with the way to find its weights."""
        weights = onnx_weights if self.capabilities.reads == "onnx" else no_weights
        return {path: weights, **dict.fromkeys(self.libraries, no_weights)}

    def cache_refusal(self, options: Options) -> str | None:
        """Why the engine cache cannot keep what it compiles."""
        return f"narrowcast cannot keep the engines of {self.name}"

    def open_cached(self, path: Path, options: Options, threads: int | None, cache: EngineCache) -> Runner:
        """As `open`, for a target that has no `cache_refusal`."""
        raise NotImplementedError

    @abstractmethod
    def open(self, path: Path, options: Options, threads: int | None) -> Runner: ...

    def open_isolated(self, path: Path, options: Options, threads: int | None, clock: Clock) -> Runner | None:
        """For a runtime that has a process of its own, which `clock` can end. None asks for a worker."""
        return None

    def open_decoder(self, path: Path, decoder: Decoder, options: Options, threads: int | None) -> OpenDecoder:
        from narrowcast.runtimes.steps import ArrayDecoder

        return ArrayDecoder(decoder, self.open(path, options, threads))

    @abstractmethod
    def profile(self, path: Path, options: Options, threads: int | None, feeds: Feeds) -> list[KernelRun]: ...

    @abstractmethod
    def plain_code(self, path: str, options: Options, threads: int | None) -> list[str]:
        """Python that runs the file without narrowcast."""
