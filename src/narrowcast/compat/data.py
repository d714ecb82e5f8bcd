"""Batches from a dataset."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from narrowcast.compat._notices import no_effect
from narrowcast.compat._values import require_whole
from narrowcast.errors import InputError, require_one_of

__all__ = ["DataLoader"]

_FRAMEWORKS = (
    "onnxruntime", "onnxrt_integerops", "onnxrt_qdq", "onnxrt_qdqops", "onnxrt_qlinearops", "pytorch", "pytorch_fx",
    "pytorch_ipex", "keras", "tensorflow", "tensorflow_itex",
)  # fmt: skip


class DataLoader:
    """For PyTorch the batches hold tensors. Otherwise they hold NumPy arrays, and always come in order."""

    def __init__(
        self,
        framework: str,
        dataset: Any,
        batch_size: int = 1,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        last_batch: str = "rollover",
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        pin_memory: bool = False,
        shuffle: bool = False,
        distributed: bool = False,
    ) -> None:
        require_one_of("framework", framework, _FRAMEWORKS)
        if not hasattr(dataset, "__iter__") and not hasattr(dataset, "__getitem__"):
            raise InputError(f"The dataset is a {type(dataset).__name__}. Give one with __getitem__ or __iter__.")
        if distributed:
            no_effect("distributed", "one process reads all of the dataset")
        options = {
            "sampler": sampler, "batch_sampler": batch_sampler, "num_workers": num_workers, "pin_memory": pin_memory,
            "shuffle": shuffle,
        }  # fmt: skip
        self._torch_options = {name: value for name, value in options.items() if value not in (None, False)}
        if not framework.startswith("pytorch"):
            for name in self._torch_options:
                no_effect(name, "it is for PyTorch")
            self._torch_options = {}
        elif collate_fn is None:
            from torch.utils.data import default_collate

            collate_fn = default_collate
        self.dataset, self.collate_fn, self.last_batch = dataset, collate_fn or _collate, last_batch
        self.batch(batch_size)

    def batch(self, batch_size: int, last_batch: str | None = None) -> None:
        """Any `last_batch` but "rollover" drops a last batch that is short."""
        require_whole("batch_size", batch_size, 1)
        self.batch_size, self.last_batch = batch_size, last_batch or self.last_batch

    @property
    def _drops_last(self) -> bool:
        return self.last_batch != "rollover"

    def _torch_loader(self) -> Any:
        import torch.utils.data

        return torch.utils.data.DataLoader(
            self.dataset, self.batch_size, collate_fn=self.collate_fn, drop_last=self._drops_last, **self._torch_options
        )

    def __iter__(self) -> Iterator[Any]:
        if self._torch_options:
            yield from self._torch_loader()
            return
        # Such a dataset may never raise the IndexError that would end a plain loop over it.
        indexed = not hasattr(self.dataset, "__iter__") and isinstance(self.dataset, Sized)
        samples = (self.dataset[index] for index in range(len(self.dataset))) if indexed else iter(self.dataset)
        while batch := list(itertools.islice(samples, self.batch_size)):
            if len(batch) == self.batch_size or not self._drops_last:
                yield self.collate_fn(batch)

    def __len__(self) -> int:
        if self._torch_options:
            return len(self._torch_loader())
        whole, rest = divmod(len(self.dataset), self.batch_size)
        return whole + bool(rest and not self._drops_last)


def _collate(samples: Sequence[Any]) -> Any:
    first = samples[0]
    if isinstance(first, Mapping):
        return {key: _collate([sample[key] for sample in samples]) for key in first}
    holds_parts = isinstance(first, list) and not all(np.isscalar(part) for part in first)
    if (isinstance(first, tuple) or holds_parts) and all(len(sample) == len(first) for sample in samples):
        return [_collate(parts) for parts in zip(*samples, strict=True)]
    if hasattr(first, "shape") and all(np.shape(sample) == first.shape for sample in samples):
        return np.stack(samples)
    return list(samples)  # plain labels, and arrays that differ in shape
