"""A script's dataloaders: their batches of `(inputs, labels)`, as the core's samples and as calls of a module."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from itertools import tee
from typing import Any

import numpy as np

from narrowcast.compat._modules import LABEL_COUNT
from narrowcast.compat._source import Source
from narrowcast.data.feeds import Feeds
from narrowcast.data.readers.objects import ANSWERS
from narrowcast.data.samples import SampleReader
from narrowcast.data.signature import as_numpy
from narrowcast.errors import InputError

_LABELS = ("labels", "label")


def read_pairs(loader: Any, what: str, source: Source) -> Iterator[tuple[Any, Any]]:
    """Each batch's inputs, and its labels or None. A bare dict is left whole."""
    if isinstance(loader, str | bytes | Mapping) or not isinstance(loader, Iterable):
        raise InputError(f"{what} is a {type(loader).__name__}. Give a dataloader that yields (inputs, labels).")
    seen = False
    for batch in loader:
        seen, labels = True, None
        if isinstance(batch, Mapping):
            labels = next((batch[key] for key in _LABELS if key in batch), None)
        elif isinstance(batch, tuple | list) and len(batch) == 2:
            batch, labels = batch
        if len(source.inputs) == 1 and isinstance(batch, list) and len(batch) > 1:  # rows that nobody has stacked
            batch = np.stack([as_numpy(row) for row in batch])
        if _takes_one_row(source) and (rows := _rows(batch)) > 1 and not _lacks_batch_axis(batch, source):
            yield from ((_row(batch, place, rows), _row(labels, place, rows)) for place in range(rows))
        else:
            yield batch, labels
    if not seen:
        raise InputError(f"{what} yields no batch. Give a dataloader with samples, that can be read more than once.")


def take_samples(loader: Any, what: str, source: Source, samples: int) -> Iterator[Any]:
    """As many batches as hold `samples`, as items of the core's data."""
    for inputs, _ in read_pairs(loader, what, source):
        yield as_item(inputs)
        rows = 1 if _takes_one_row(source) else getattr(loader, "batch_size", None) or _rows(inputs)
        if (samples := samples - rows) <= 0:
            return


def drop_answers(inputs: Any, kept: Container[str] = ()) -> Any:
    if not isinstance(inputs, Mapping):
        return inputs
    return {key: value for key, value in inputs.items() if key not in ANSWERS or key in kept}


def as_item(inputs: Any) -> Any:
    """With a place for a label, so that the last of several inputs is not taken for one."""
    several = isinstance(inputs, tuple | list) and any(hasattr(part, "shape") for part in inputs)
    return (inputs, None) if several else inputs


def read_labelled_feeds(loader: Any, what: str, source: Source) -> Iterator[tuple[Feeds, Any]]:
    """For a source whose inputs are known."""
    for_inputs, for_labels = tee(read_pairs(loader, what, source))
    reader = SampleReader((as_item(inputs) for inputs, _ in for_inputs), source.inputs, {}, None)
    return ((sample.feeds, labels) for sample, (_, labels) in zip(reader, for_labels, strict=True))


def _parts(inputs: Any) -> Iterable[Any]:
    return inputs.values() if isinstance(inputs, Mapping) else inputs if isinstance(inputs, tuple | list) else [inputs]


def _rows(inputs: Any) -> int:
    return max(next((len(part) for part in _parts(inputs) if getattr(part, "ndim", 0)), 1), 1)


def _takes_one_row(source: Source) -> bool:
    return source.target.capabilities.shapes == "batch of 1" or {
        spec.fixed(0) for spec in source.inputs if spec.shape
    } == {1}


def _lacks_batch_axis(inputs: Any, source: Source) -> bool:
    ranks = [getattr(part, "ndim", 0) for part in _parts(inputs)]
    return max(ranks) < max((len(spec.shape or ()) for spec in source.inputs), default=0)


def _row(batch: Any, place: int, rows: int) -> Any:
    """A batch of one. What has no row for each sample, such as a scalar, goes with every one."""
    if isinstance(batch, Mapping):
        return {key: _row(part, place, rows) for key, part in batch.items()}
    if isinstance(batch, tuple | list) and any(getattr(part, "ndim", 0) for part in batch):
        return [_row(part, place, rows) for part in batch]
    has_rows = isinstance(batch, tuple | list) or getattr(batch, "ndim", 0) > 0
    return batch[place : place + 1] if has_rows and len(batch) == rows else batch


def call(module: Any, inputs: Any, device: str) -> Any:
    import torch

    def to_device(part: Any) -> Any:
        return torch.as_tensor(part).to(device) if hasattr(part, "shape") else part

    with torch.no_grad():
        if isinstance(inputs, Mapping):
            return module(**{name: to_device(part) for name, part in inputs.items()})
        return module(*map(to_device, inputs if isinstance(inputs, tuple | list) else [inputs]))


def by_name(module: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(module.forward).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    given = (*zip(names, args, strict=False), *kwargs.items())
    return {name: value for name, value in given if value is not None and name != LABEL_COUNT}


def record_calls(module: Any, function: Callable[[Any], object], what: str, samples: int) -> list[Any]:
    """The inputs with which `function` calls `module`, until they hold `samples`."""
    import torch

    calls: list[Any] = []

    def record(_: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if sum(map(_rows, calls)) < samples:
            given = by_name(module, args, kwargs) if kwargs else args
            # A script may fill the same tensor again.
            calls.append(torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, given))

    with module.register_forward_pre_hook(record, with_kwargs=True), torch.no_grad():
        function(module)
    if not calls:
        raise InputError(f"{what} never called the model, so there are no samples. Call model(...), not its forward.")
    return list(map(as_item, calls))
