"""A Runner that overwrites the padded positions of its outputs, as a model that skips its padding does."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from narrowcast.data.feeds import Feeds
from narrowcast.quantization.unpadding import Padding, Unpadding
from narrowcast.runtimes.runner import Item, Runner, Value, Wrapper


class Filled(Wrapper):
    def __init__(self, runner: Runner, outputs: Sequence[str], padding: Padding, unpadding: Unpadding) -> None:
        """`outputs` names all of the runner's outputs, in their order. Closing this closes `runner`."""
        super().__init__(runner)
        self._mask = padding.mask
        self._fills = [(outputs.index(name), padding.outputs[name], fill) for name, fill in unpadding.fills]
        self.saw_padding = False

    def __call__(self, feeds: Feeds) -> list[np.ndarray]:
        outputs, padded = list(self._runner(feeds)), np.asarray(feeds[self._mask]) == 0
        if padded.any():
            self.saw_padding = True
            for place, axes, fill in self._fills:
                outputs[place] = np.array(outputs[place])
                np.moveaxis(outputs[place], axes, (0, 1))[padded] = fill
        return outputs

    def close(self) -> None:
        self._runner.close()

    def _map(self, work: Callable[[Item], Value], items: Sequence[Item]) -> Iterator[Value]:
        return self._runner._map(work, items)
