"""A runtime on a device."""

from __future__ import annotations

import copy
import importlib.util
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from narrowcast.data.signature import Feeds
from narrowcast.errors import brief
from narrowcast.runtimes.contents import Weights, no_weights, onnx_weights
from narrowcast.runtimes.engine_cache import EngineCache
from narrowcast.runtimes.runner import Runner

if TYPE_CHECKING:
    import onnx_ir as ir

    from narrowcast.backends.onnx.pipeline import Pass
    from narrowcast.backends.onnx.writers.qdq import CalibratedPlan
    from narrowcast.formats.format import Format
    from narrowcast.quantization.layer import Layer
    from narrowcast.quantization.plan import Plan
    from narrowcast.quantization.recipe import Recipe

Options = Mapping[str, str]
ShapeRule = Literal["free", "batch of 1", "static"]

VNNI = "vnni"
"""u8 x s8 products are summed without saturating. On x86 that takes VNNI or AMX."""
BF16 = "bf16"


@dataclass(frozen=True)
class KernelRun:
    """One line of a runtime's profile."""

    nodes: tuple[str, ...]
    """The names under which the runtime knows the nodes that this kernel ran."""
    op: str
    multiplies: bool
    """It is a matrix product or a convolution, not a step between them."""
    integer: bool
    """It reads its weights as codes."""
    milliseconds: float
    precision: str = "unknown"
    """The type that it computes on, in the spelling of `--dt`."""


class Target(ABC):
    """Subclasses import their runtime and their passes on first use, as a worker needs only the runtime."""

    name: str
    module: ClassVar[str]
    sets_floats_itself: ClassVar[bool] = False
    """One option sets the precision of every float op, and the types in a file only say how it is stored."""
    reads: Literal["onnx", "torch"] = "onnx"
    """The kind of Network whose files it runs."""
    shapes: ShapeRule = "free"
    names_kernels: ClassVar[bool] = True
    """Its profile shows which layers ran on integer kernels."""
    stand_in: str | None = None
    """For a device: the CPU target that scores its files in a cross build."""
    assumed_features = frozenset({VNNI, BF16})
    """What a cross build takes the device to have."""

    def __init__(self, libraries: tuple[Path, ...] = ()) -> None:
        self.libraries = libraries
        """Of custom ops, for this runtime or another."""

    def __reduce__(self) -> tuple[type[Target], tuple[Any, ...]]:
        return type(self), (self.libraries,)  # a worker makes its own, without the runtime's objects

    def with_libraries(self, libraries: tuple[Path, ...]) -> Target:
        (twin := copy.copy(self)).libraries = libraries
        return twin

    @property
    def float_options(self) -> Options:
        """The options that run a float model at full precision."""
        return {}

    @property
    def integer_options(self) -> Options:
        """Those that a file with int8 in it needs besides."""
        return {}

    @property
    def on_cpu(self) -> bool:
        """Its kernels are the CPU's, so a file may rely on that CPU's features."""
        return self.stand_in is None

    @property
    def runs_on(self) -> Target:
        """Another, in a cross build."""
        return self

    def options_on_stand_in(self, options: Options) -> Options:
        return options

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

    @cached_property
    def features(self) -> frozenset[str]:
        """What the runtime can do on this CPU, found by asking it and by running probes, not from the CPU's name."""
        found = {VNNI: self.sums_exactly(self.float_options), BF16: self._has_bf16()}
        return frozenset(feature for feature, present in found.items() if present)

    def probe(self) -> frozenset[str]:
        """`features`, as a call that can be made in another process."""
        return self.features

    def sums_exactly(self, options: Options) -> bool:
        from narrowcast.runtimes.probe import sums_exactly

        with tempfile.TemporaryDirectory() as folder:
            return sums_exactly(lambda path: self.open(path, options, threads=1), Path(folder))

    def _has_bf16(self) -> bool:
        return False

    def options_without(self, feature: str, options: Options) -> Options | None:
        """Options under which a file that relies on `feature` is still right without it, if there are any."""
        return None

    def float_refusal(self, op: str, opset: int, format: Format) -> str | None:
        """Why a file with this op in a narrow float would not load, or would be wrong."""
        return None

    def forced_float(self, options: Options) -> str | None:
        """The narrow float in which these options let any op compute, whatever its type in the file."""
        return None

    def model_refusal(self, model: ir.Model, options: Options) -> str | None:
        """Why some valid input would get a wrong result from this graph, whatever the samples show."""
        from narrowcast.backends.onnx.analysis.indices import index_floats

        if (narrow := self.forced_float(options)) and (exact := index_floats(model)):
            name = min(exact, key=lambda value: (value.is_initializer(), str(value.name))).name
            return f"{self.name} would compute every op in {narrow}, and {name!r} feeds an index, so it must be exact."
        return None

    def float_note(self, format: Format) -> str:
        """What the runtime really does with ops in a narrow float."""
        return ""

    def scaled_refusal(self, format: Format) -> str | None:
        """Why the runtime would not compute what a file with codes in this format says."""
        return None

    def layer_refusal(self, layer: Layer, plan: Plan) -> str | None:
        """Why it would not run this integer layer as the plan has it."""
        return None

    def scaled_note(self, format: Format) -> str:
        """What the runtime really does with a format other than plain int8."""
        return f"It has no kernel for {format.element}, and multiplies in f32."

    def options_for(self, whole: Format) -> Options:
        """For a file whose float ops are all in `whole`."""
        return self.float_options

    def file_options(self, floats: Format, has_integers: bool) -> Options:
        return {**self.options_for(floats), **(self.integer_options if has_integers else {})}

    def sources(self, path: Path) -> dict[Path, Weights]:
        """All that opening this file reads: itself, then the op libraries, each with the way to find its weights."""
        return {path: onnx_weights if self.reads == "onnx" else no_weights, **dict.fromkeys(self.libraries, no_weights)}

    def cache_refusal(self, options: Options) -> str | None:
        """Why the engine cache cannot keep what it compiles."""
        return f"narrowcast cannot keep the engines of {self.name}"

    def open_cached(self, path: Path, options: Options, threads: int | None, cache: EngineCache) -> Runner:
        """As `open`, for a target that has no `cache_refusal`."""
        raise NotImplementedError

    @abstractmethod
    def recipes(self, features: frozenset[str]) -> list[Recipe]:
        """What may be fastest on a CPU with these features, the likeliest first."""

    @abstractmethod
    def passes(self, calibrated: CalibratedPlan) -> list[Pass]:
        """Every pass from the user's model to the file that this target runs, in order."""

    @abstractmethod
    def open(self, path: Path, options: Options, threads: int | None) -> Runner: ...

    @abstractmethod
    def profile(self, path: Path, options: Options, threads: int | None, feeds: Feeds) -> list[KernelRun]: ...

    @abstractmethod
    def plain_code(self, path: str, options: Options, threads: int | None) -> list[str]:
        """Python that runs the file without narrowcast."""
