"""How images become a model's input: from the options, else its preprocessor file, else its signature."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from narrowcast.data import hub
from narrowcast.data.readers.image_classes import FILTERS, is_known, stated_steps
from narrowcast.data.readers.preprocessor import PREPROCESSOR, Preprocessor
from narrowcast.data.readers.reading import Reading
from narrowcast.data.serving import has_thousands_mark
from narrowcast.data.signature import TensorSpec, kind_of
from narrowcast.errors import InputError, brief, require_one_of

LAYOUTS = ("nchw", "nhwc", "chw", "hwc", "nhw")
_UNREADABLE = (KeyError, TypeError, ValueError, ZeroDivisionError, OverflowError)
_NOT_FOLLOWED = ("do_pad", "size_divisor", "keep_aspect_ratio", "rescale_offset", "include_top", "do_thumbnail")


@dataclass(frozen=True)
class ImageSteps:
    layout: str
    colours: str
    """rgb, bgr or grey."""
    resize: tuple[int, ...]
    """Nothing, the shorter side, or the height and width, of which a 0 follows from the proportions."""
    longest: int | None
    resample: int
    crop: tuple[int, ...]
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    letterbox: str | None = None
    """centre or corner: the whole image is fitted into `crop`, and lies there."""
    rounds_crop: bool = False

    def __str__(self) -> str:
        size = "x".join(str(side or "any") for side in self.resize)
        if len(self.resize) == 1:
            size += " on the shorter side"
        steps = [f"resized to {size} ({FILTERS[self.resample]})" if self.resize else "not resized"]
        steps += [f"cropped to {self.crop[0]}x{self.crop[1]}"] if self.crop else []
        if self.letterbox:
            steps = [f"fitted into {size} at its {self.letterbox} and padded with grey"]
        mean, std = (",".join(f"{value:g}" for value in values) for values in (self.mean, self.std))
        return ", ".join(
            [*steps, f"scaled to 0..{255 * self.scale:g}", f"mean {mean}", f"std {std}", self.colours, self.layout]
        )


def image_steps(spec: TensorSpec, preprocessor: Preprocessor | None, reading: Reading) -> ImageSteps:
    stated = _read_stated(preprocessor)
    layout = image_layout(spec, reading.option("layout"))
    order = channel_order(reading, stated.get("channel_order", "rgb"))
    grey = "c" not in layout or spec.fixed(layout.index("c")) == 1
    resize, crop = _sizes(spec, layout, *(reading.option(name, stated.get(name)) for name in ("resize", "crop")))
    if letterbox := _letterbox(reading):
        resize = crop = ((crop or resize) * 2)[:2]
        if not crop or not all(crop):
            raise InputError(f"--letterbox needs a size, and the model takes {spec}. Give one with --resize.")
    scale, mean, std = _normalization(spec, stated, 1 if grey else 3, reading)
    longest = stated.get("longest") if reading.option("resize") is None else None
    colours = "grey" if grey else order
    resample, rounds_crop = stated.get("resample", 2), stated.get("rounds_crop", False)
    steps = ImageSteps(layout, colours, resize, longest, resample, crop, scale, mean, std, letterbox, rounds_crop)
    note = f"Images were {steps}."
    if preprocessor:
        note += f" What no option set is from {preprocessor.file}."
        is_complete = preprocessor.class_name and is_known(preprocessor)
        if not is_complete and (skipped := [name for name in _NOT_FOLLOWED if preprocessor.settings.get(name)]):
            note += f" Its {', '.join(skipped)} was not applied."
    elif kind_of(spec.dtype) == "f" and all(reading.option(name) is None for name in ("pixel_scale", "mean", "std")):
        note += (
            f" That normalization is a guess, as the model has no {PREPROCESSOR}: "
            f"give --mean and --std, or --preprocessor, if it was trained on another.{hub.offline_hint(reading.model)}"
        )
    reading.notes.append(note)
    return steps


def _letterbox(reading: Reading) -> str | None:
    if (given := reading.option("letterbox")) is None:
        return None
    place = str(given).lower().replace("center", "centre")
    require_one_of("letterbox", place, ("centre", "corner"))
    return place


def channel_order(reading: Reading, default: str = "rgb") -> str:
    order = str(reading.option("channel_order", default)).lower()
    require_one_of("channel order", order, ("rgb", "bgr"))
    return order


def final_size(preprocessor: Preprocessor | None, reading: Reading) -> tuple[int, ...] | None:
    """The height and width that the options or the preprocessor file give a square image."""
    stated = _read_stated(preprocessor)
    resize, crop = (parse_sides(name, reading.option(name, stated.get(name))) for name in ("resize", "crop"))
    return ((crop or resize) * 2)[:2] or None


def _read_stated(preprocessor: Preprocessor | None) -> dict[str, Any]:
    if preprocessor is None:
        return {}
    try:
        return stated_steps(preprocessor)
    except _UNREADABLE as error:
        raise InputError(
            f"The image settings in {preprocessor.file} cannot be read ({brief(error)}). "
            "Give another with --preprocessor."
        ) from error


def image_layout(spec: TensorSpec, given: object) -> str:
    def channels(layout: str) -> int | None:
        return spec.fixed(layout.index("c")) if "c" in layout else 1

    possible = [
        layout for layout in LAYOUTS if len(spec.shape or "nchw") == len(layout) and channels(layout) in (None, 1, 3)
    ]
    if not possible:
        raise InputError(f"The model takes {spec}, which is not an image of 1 or 3 channels. Give it an .npz file.")
    if given is not None:
        require_one_of("layout", str(given).lower(), LAYOUTS)
        if str(given).lower() not in possible:
            raise InputError(f"The layout {given} does not fit {spec}. Choose from: {', '.join(possible)}.")
        return str(given).lower()

    def evidence(layout: str) -> int:
        if "c" not in layout:
            return 1 if spec.fixed(1) and spec.fixed(2) else -1
        is_named = spec.shape is not None and re.search("^c$|chan", str(spec.shape[layout.index("c")]).lower())
        return 3 if channels(layout) == 3 else 2 if channels(layout) or is_named else 0

    return max(possible, key=evidence)


def _sizes(spec: TensorSpec, layout: str, resize: object, crop: object) -> tuple[tuple[int, ...], tuple[int, ...]]:
    height, width = fixed = tuple(spec.fixed(layout.index(axis)) or 0 for axis in "hw")
    resized, cropped = parse_sides("resize", resize), (parse_sides("crop", crop) * 2)[:2]
    if not resized and not cropped and any(fixed):
        resized = fixed
    elif len(resized) == 1 and not cropped and all(fixed):
        cropped = fixed
    final = cropped or resized
    if len(final) == 2 and (height not in (0, final[0]) or width not in (0, final[1])):
        raise InputError(
            f"The images would be {final[0]}x{final[1]}, but the model takes {spec}. "
            f"Give that height and width with {'--crop' if cropped else '--resize'}."
        )
    return resized, cropped


def parse_sides(name: str, given: object) -> tuple[int, ...]:
    sides = () if given is None or (isinstance(given, str) and has_thousands_mark(given)) else parse_numbers(given)
    if given is not None and not (len(sides) in (1, 2) and all(side >= 1 and side.is_integer() for side in sides)):
        raise InputError(
            f"The {name} cannot be {given!r}. Give one size such as 224, or a height and width as 240x320."
        )
    return tuple(map(int, sides))


def _normalization(
    spec: TensorSpec, stated: Mapping[str, Any], channels: int, reading: Reading
) -> tuple[float, tuple[float, ...], tuple[float, ...]]:
    defaults = {"pixel_scale": 1 / 255, "mean": 0, "std": 1}
    if kind_of(spec.dtype) != "f":
        if any(reading.option(name) is not None for name in defaults):
            raise InputError(f"The model takes {spec}, which are raw pixels. Leave out the scale, mean and std.")
        return 1, (0,), (1,)
    values = {}
    for name, default in defaults.items():
        given = reading.option(name, stated.get(name, default))
        values[name] = numbers = parse_numbers(given)
        counts = {1} if name == "pixel_scale" else {1, channels}
        if len(numbers) not in counts or (name != "mean" and min(numbers) <= 0):
            how_many = "one number or three" if 3 in counts else "one number"
            bound = "" if name == "mean" else ", above 0"
            raise InputError(f"The {name} cannot be {given!r}. Give {how_many}{bound}.")
    (scale,), mean, std = values.values()
    if max(*mean, *std) > max(255 * scale, 1) * 1.001 and reading.option("pixel_scale") is None:
        raise InputError(
            f"The mean {list(mean)} and std {list(std)} are too large for pixels from 0 to {255 * scale:g}. "
            "Add --pixel-scale 1 if they are for pixels from 0 to 255."
        )
    return scale, mean, std


def parse_numbers(given: Any) -> tuple[float, ...]:
    """Empty unless all are finite numbers."""
    try:
        parts = re.split(r"[\sxX,]+", given.strip(" []()")) if isinstance(given, str) else np.ravel(given)
        numbers = tuple(map(float, parts))
    except (TypeError, ValueError):
        return ()
    return numbers if all(map(math.isfinite, numbers)) else ()
