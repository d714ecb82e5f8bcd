"""A list of array bundles that lives on disk."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Spool(Generic[Item]):
    """Only ever reads back what this process wrote."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._offsets: list[int] = []

    def append(self, item: Item) -> int:
        with self._file.open("ab") as stream:
            self._offsets.append(stream.tell())
            pickle.dump(item, stream, protocol=pickle.HIGHEST_PROTOCOL)
        return len(self._offsets) - 1

    def discard(self) -> None:
        self._file.unlink(missing_ok=True)
        self._offsets.clear()

    def __getitem__(self, index: int) -> Item:
        with self._file.open("rb") as stream:
            stream.seek(self._offsets[index])
            item: Item = pickle.load(stream)
        return item

    def __iter__(self) -> Iterator[Item]:
        return map(self.__getitem__, range(len(self)))

    def __len__(self) -> int:
        return len(self._offsets)
