"""What quantizing needs from a graph. Each backend has one kind of Network, and nothing else asks which it is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from narrowcast.data.feeds import Feeds, OpenFile
from narrowcast.data.signature import TensorSpec
from narrowcast.errors import TrialError
from narrowcast.quantization.calibrated_plan import CalibratedPlan, WeightCache
from narrowcast.quantization.capabilities import Capabilities
from narrowcast.quantization.hard_swish import HardSwish, Silu
from narrowcast.quantization.layer import Layer
from narrowcast.quantization.merging import MergePoint
from narrowcast.quantization.passes import Pass, PassRecord
from narrowcast.quantization.pins import Claims
from narrowcast.quantization.plan import Plan
from narrowcast.quantization.pruning.block import Block, Cut, Stage
from narrowcast.quantization.rules import FloatRequest, Rules
from narrowcast.quantization.statistics import Observation
from narrowcast.quantization.unpadding import Padding, Unpadding

SWITCH = "narrowcast_switch"
Shapes = Mapping[str, Sequence[int | None]]
"""By input, the size of each axis. None leaves it as it is."""
AbsMax = Mapping[str, float]
"""The largest finite size that each tensor held on the samples."""


class Network(ABC):
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    source: Path
    source_files: list[Path]
    """The user's own files, which no output may replace."""
    op_types: Sequence[str] = ()
    has_halves = False
    """It came with 16-bit floats in it."""
    unpadding: Unpadding | None = None

    @property
    @abstractmethod
    def sha256(self) -> str: ...

    @property
    def runnable(self) -> Path:
        """The float model, as a runtime can load it."""
        return self.source

    @abstractmethod
    def layers(self) -> list[Layer]:
        """In the order in which they run. Raises TrialError if the model cannot be prepared."""

    @abstractmethod
    def claims(self, rules: Rules) -> Claims:
        """The pins that hold on each layer and op. Raises InputError for one that matches nothing, or cannot hold."""

    @abstractmethod
    def weights_by_input(self, layer: str) -> np.ndarray:
        """[input channels, the weights that read each], for a linear layer."""

    @abstractmethod
    def observe(self, feeds: Iterable[Feeds], count: int, open_file: OpenFile) -> dict[str, Observation]:
        """Run `count` feeds in float. Tensors that held inf or NaN are left out of the result."""

    @abstractmethod
    def build(self, calibrated: CalibratedPlan, passes: Sequence[Pass], file: Path | None = None) -> Path:
        """Write a plan through a target's passes. Without `file`, the result lasts until it is discarded."""

    @abstractmethod
    def build_switched(self, calibrated: CalibratedPlan, groups: Sequence[Collection[str]]) -> Path:
        """A file with one more input, SWITCH: the index of the one group of layers that runs quantized."""

    def build_for(self, calibrated: CalibratedPlan, target: Capabilities) -> Path:
        return self.build(calibrated, target.passes())

    def new_cache(self) -> WeightCache:
        return WeightCache()

    def refusal(self, plan: Plan, target: Capabilities) -> str | None:
        """Why some valid input would get a wrong result on `target`, whatever the samples show."""
        return None

    def files(self, file: Path) -> list[Path]:
        """A built file and its weights, ready to be saved."""
        return [file]

    def size(self, file: Path) -> int:
        """Bytes on disk, weights included."""
        return file.stat().st_size

    def discard(self, file: Path) -> None:
        if file != self.source:
            for part in self.files(file):
                part.unlink()

    @abstractmethod
    def digest(self, file: Path) -> bytes:
        """Equal for files that are the same, as when a rewrite finds nothing to do."""

    # A backend that knows only its layers, and not the ops between them, leaves the rest as it is.

    def owners(self) -> dict[str, str | None]:
        """The layer, if any, that each node and each result is part of. Runtimes name their kernels after either."""
        return {}

    def op_names(self) -> set[str]:
        return set()

    def padding(self) -> Padding | None:
        """None unless the work on padding can be skipped."""
        return None

    def unpad(self, unpadding: Unpadding) -> None:
        """From here on, its layers are those of the model that skips that work. Raises TrialError if it cannot."""
        raise TrialError("only an ONNX graph can skip its padding.")

    def merge_points(self) -> list[MergePoint]:
        return []

    def blocks(self) -> list[Block]:
        """Those that can be pruned, in the order in which they run."""
        return []

    def stages(self, blocks: Collection[str]) -> list[Stage]:
        """One for each of these. Their files last until they are discarded."""
        raise NotImplementedError

    def build_switched_cuts(self, cuts: Sequence[Cut]) -> Path:
        """A file in float with one more input, SWITCH: the index of the one cut that is made."""
        raise NotImplementedError

    def silus(self) -> list[Silu]:
        """Those that a hard-swish can replace."""
        return []

    def observe_silus(self, feeds: Iterable[Feeds], count: int, open_file: OpenFile) -> dict[str, Observation]:
        """Each one's input, by channel."""
        raise NotImplementedError

    def build_switched_hard_swishes(self, fits: Sequence[HardSwish]) -> Path:
        """A file in float with one more input, SWITCH: the index of the one SiLU that is replaced."""
        raise NotImplementedError

    def absmax(self, feeds: Iterable[Feeds], open_file: OpenFile) -> AbsMax:
        return {}

    def choose_floats(
        self, plan: Plan, rules: Rules, asked: FloatRequest, target: Capabilities, absmax: Callable[[], AbsMax | None]
    ) -> tuple[Plan, list[str]]:
        """`plan` with a choice for every float op outside its quantized layers, and warnings."""
        return plan, []

    def fix_shapes(self, shapes: Shapes) -> None:
        """From here on, this is the model with those sizes in the place of its free dimensions."""
        raise NotImplementedError

    def trace(self, calibrated: CalibratedPlan, passes: Sequence[Pass], folder: Path | None) -> list[PassRecord]:
        """Build afresh from the user's file, so that every pass shows its real cost. `folder` gets each one's graph."""
        return []
