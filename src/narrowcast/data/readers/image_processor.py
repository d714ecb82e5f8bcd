"""Images through transformers itself, for the classes whose steps we do not know."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from narrowcast.data.readers.image_steps import channel_order, parse_numbers, parse_sides
from narrowcast.data.readers.preprocessor import Preprocessor, quiet_transformers
from narrowcast.data.readers.reading import Reading
from narrowcast.errors import InputError, brief

PIXELS = "pixel_values"
_INSTEAD = "give --resize, --mean and --std, or the model's inputs in an .npz file"


class ImageProcessor:
    def __init__(self, preprocessor: Preprocessor, reading: Reading, raw: bool) -> None:
        """With `raw`, the pixels stay whole numbers from 0 to 255."""
        changes = _translate_options(reading) | ({"do_rescale": False, "do_normalize": False} if raw else {})
        self._name, self._processor = preprocessor.class_name, preprocessor.in_transformers(changes, _INSTEAD)
        self.flips = channel_order(reading) == "bgr"

    def __call__(self, images: Sequence[Image.Image], source: object) -> dict[str, np.ndarray]:
        try:
            with quiet_transformers():
                made = self._processor(images=list(images), return_tensors="np")
        except Exception as error:  # transformers lets its libraries' errors through
            raise InputError(
                f"{self._name} fails on {source}: {brief(error, 160)} Check that image, or {_INSTEAD}."
            ) from error
        return dict(made)


def _translate_options(reading: Reading) -> dict[str, Any]:
    """The user's options, as the settings of transformers."""
    changes: dict[str, Any] = {}
    if size := parse_sides("resize", reading.option("resize")):
        names = ("height", "width") if len(size) == 2 else ("shortest_edge",)
        changes |= {"do_resize": True, "size": dict(zip(names, size, strict=True))}
    if crop := parse_sides("crop", reading.option("crop")):
        changes |= {"do_center_crop": True, "crop_size": {"height": crop[0], "width": crop[-1]}}
    for name, key, switch in (
        ("pixel_scale", "rescale_factor", "do_rescale"),
        ("mean", "image_mean", "do_normalize"),
        ("std", "image_std", "do_normalize"),
    ):
        if (given := reading.option(name)) is not None:
            numbers = parse_numbers(given)
            if len(numbers) not in (1, 3) or (name != "mean" and min(numbers) <= 0):
                raise InputError(f"The {name} cannot be {given!r}. Give one number for each channel, or one for all.")
            changes |= {switch: True, key: numbers[0] if len(numbers) == 1 else numbers}
    return changes
