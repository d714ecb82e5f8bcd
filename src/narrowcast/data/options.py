"""How a user's data is read. Every public verb that takes data takes these as keyword arguments."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, TypedDict

IMAGE_OPTIONS = ("resize", "crop", "letterbox", "pixel_scale", "mean", "std", "layout", "channel_order")


class Preparation(TypedDict):
    """How a saved result's samples were prepared, so that later data is prepared alike without the model's files."""

    options: dict[str, Any]
    preprocessor: dict[str, Any] | None


class DataOptions(TypedDict, total=False):
    labels: str | None
    tokenizer: str | os.PathLike[str] | None
    max_length: int | None
    text_column: str | None
    pair_column: str | None
    preprocessor: str | os.PathLike[str] | None
    resize: int | Sequence[int] | str | None
    crop: int | Sequence[int] | str | None
    letterbox: str | None
    pixel_scale: float | None
    mean: float | Sequence[float] | str | None
    std: float | Sequence[float] | str | None
    layout: str | None
    channel_order: str | None


def check_keywords(function: str, options: DataOptions) -> None:
    """A mistyped keyword lands among the data's options, which nothing reads unless there is data."""
    if unknown := options.keys() - DataOptions.__annotations__.keys():
        raise TypeError(f"{function}() got an unexpected keyword argument {unknown.pop()!r}")
