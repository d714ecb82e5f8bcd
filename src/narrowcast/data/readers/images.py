"""Image files as feeds."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from narrowcast.data import limits
from narrowcast.data.readers.boxes import Placement, place_boxes
from narrowcast.data.readers.image_classes import is_known
from narrowcast.data.readers.image_processor import PIXELS, ImageProcessor
from narrowcast.data.readers.image_steps import ImageSteps, final_size, image_layout, image_steps
from narrowcast.data.readers.listing import Labelled
from narrowcast.data.readers.preprocessor import Preprocessor, find_preprocessor
from narrowcast.data.readers.reading import Item, Reading
from narrowcast.data.signature import kind_of, require_names
from narrowcast.errors import InputError, brief

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
# Pillow goes by the content, and would hand some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_MASK = "pixel_mask"
_LETTERBOX_GREY = "rgb(114, 114, 114)"  # as YOLO models are trained


def read_images(files: Labelled, source: Path, reading: Reading) -> Iterator[Item]:
    preprocessor = find_preprocessor(reading, "images")
    if preprocessor and _needs_transformers(preprocessor, reading):
        return _by_transformers(files, source, preprocessor, reading)
    return _by_steps(files, source, preprocessor, reading)


def stated_size(reading: Reading) -> tuple[int, ...] | None:
    """The height and width that the options or the preprocessor file give an image, for a model that takes any."""
    preprocessor = find_preprocessor(reading, "images")
    if preprocessor and _needs_transformers(preprocessor, reading):
        arrays = ImageProcessor(preprocessor, reading, raw=False)([Image.new("RGB", (512, 512))], "an image")
        return tuple(arrays[PIXELS].shape[-2:]) if PIXELS in arrays else None
    return final_size(preprocessor, reading)


def _needs_transformers(preprocessor: Preprocessor, reading: Reading) -> bool:
    given = {name for name in ("resize", "mean", "std") if reading.option(name) is not None}
    return not is_known(preprocessor) and len(given) < 3 and not reading.option("letterbox")


def _by_transformers(files: Labelled, source: Path, preprocessor: Preprocessor, reading: Reading) -> Iterator[Item]:
    spec = next((spec for spec in reading.inputs if spec.name == PIXELS), reading.inputs[0])
    process = ImageProcessor(preprocessor, reading, raw=kind_of(spec.dtype) != "f")
    # Some classes give patches or tiles, which have no layout of ours.
    is_plain = len(spec.shape or "nchw") == 4 and bool({spec.fixed(1), spec.fixed(3)} & {None, 1, 3})
    layout = image_layout(spec, reading.option("layout")) if is_plain else ""
    is_grey = bool(layout) and spec.fixed(layout.index("c")) == 1
    reading.notes.append(f"Images went through {preprocessor.class_name} of transformers, as {preprocessor.file} says.")
    for batch in reading.batches(files, spec.fixed(0)):
        arrays = process([_decode(file, "L" if is_grey else "RGB") for file, _ in batch], batch[0][0])
        if PIXELS in arrays:
            pixels = arrays.pop(PIXELS)
            if layout and pixels.ndim == 4:
                pixels = pixels[:, :: -1 if process.flips else 1].transpose(["nchw".index(axis) for axis in layout])
            arrays[spec.name] = np.ascontiguousarray(pixels, spec.dtype)
            if layout and _MASK not in arrays:
                arrays[_MASK] = np.ones([pixels.shape[layout.index(axis)] for axis in "nhw"], np.int64)
        require_names(arrays, reading.inputs, f"What {preprocessor.class_name} makes of the images in {source}")
        feeds = {spec.name: arrays[spec.name] for spec in reading.inputs}
        height, width = (
            (feeds[spec.name].shape[(layout or "nchw").index(axis) - 4] for axis in "hw") if is_plain else (1, 1)
        )
        yield reading.labelled(feeds, place_boxes([label for _, label in batch], [(0, 0, width, height)] * len(batch)))


def _by_steps(files: Labelled, source: Path, preprocessor: Preprocessor | None, reading: Reading) -> Iterator[Item]:
    spec, mask = reading.only_input(source, "one image for each sample", _MASK)
    steps = image_steps(spec, preprocessor, reading)
    if len(sides := steps.crop or steps.resize) == 2:
        pixels = sides[0] * sides[1] * (1 if steps.colours == "grey" else 3)
        limits.check_amount(source, len(files), len(files) * pixels * spec.dtype.itemsize)
    # Axes that the layout lacks have size 1, so they are moved to the end and dropped.
    order = ["nhwc".index(axis) for axis in dict.fromkeys(steps.layout + "nhwc")]
    for batch in reading.batches(files, spec.fixed(0) if "n" in steps.layout else 1):
        images, placements = zip(*(_pixels(file, steps) for file, _ in batch), strict=True)
        if len({image.shape for image in images}) > 1:
            raise InputError(f"The images in {source} differ in size, but must share a batch. Give --crop.")
        array = np.stack(images)
        if kind_of(spec.dtype) == "f":
            array = (array * np.float32(steps.scale) - np.array(steps.mean, "f")) / np.array(steps.std, "f")
        ordered = np.ascontiguousarray(array.transpose(order))
        feeds = {spec.name: ordered.reshape(ordered.shape[: len(steps.layout)])}
        if mask:
            feeds[_MASK] = np.ones([mask.fixed(axis) or array.shape[axis] for axis in range(3)], mask.dtype)
        yield reading.labelled(feeds, place_boxes([label for _, label in batch], placements))


def _pixels(file: Path, steps: ImageSteps) -> tuple[np.ndarray, Placement]:
    """uint8 [height, width, channels]."""
    image = _decode(file, "L" if steps.colours == "grey" else "RGB")
    if steps.resize:
        height, width = _resize(image.height, image.width, steps)
        limits.check_shape(f"Once resized, {file}", (height, width, 3))
        image = image.resize((width, height), steps.resample)
    (left, top), size = (0, 0), image.size
    if steps.crop:
        height, width = steps.crop
        limits.check_shape("The crop", (height, width, 3))
        left, top = (_offset(side - own, steps) for side, own in zip((width, height), size, strict=True))
        canvas = Image.new(image.mode, (width, height), _LETTERBOX_GREY if steps.letterbox else "black")
        canvas.paste(image, (left, top))
        image = canvas
    return np.atleast_3d(np.asarray(image))[..., :: -1 if steps.colours == "bgr" else 1], (left, top, *size)


def _offset(room: int, steps: ImageSteps) -> int:
    """Of an image in its frame. Each library splits an odd pixel in its own way."""
    if steps.letterbox:
        return room // 2 if steps.letterbox == "centre" else 0
    return round(room / 2) if steps.rounds_crop else -(-room // 2)


def _decode(file: Path, mode: str) -> Image.Image:
    try:
        with Image.open(file, formats=_FORMATS) as stored:
            # Pillow widens 16-bit PGM files to this mode. In a TIFF file it means a range that nothing states.
            if stored.mode == "F" or (stored.mode == "I" and stored.format == "TIFF"):
                raise ValueError("its pixels are floats, signed, or of more than 16 bits")
            image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # Pillow itself would clip at 255
            image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
        return (image.convert("RGBA") if image.mode == "P" else image).convert(mode)
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise InputError(f"{file} cannot be read as an image ({brief(error, 160)}). Replace or remove it.") from error


def _resize(height: int, width: int, steps: ImageSteps) -> tuple[int, int]:
    if steps.letterbox:
        factor = min(steps.crop[0] / height, steps.crop[1] / width)
        return max(round(height * factor), 1), max(round(width * factor), 1)
    if len(steps.resize) == 2:
        tall, wide = steps.resize
        return tall or max(height * wide // width, 1), wide or max(width * tall // height, 1)
    least, most = sorted((height, width))
    exact: float = steps.resize[0]
    if steps.longest and most / least * exact > steps.longest:
        exact = steps.longest * least / most
    short = max(round(exact), 1)
    long = most if short == least else int(exact * most / least)  # rounded as transformers rounds it
    return (short, long) if height <= width else (long, short)
