"""The objects in images, from YOLO's label files or COCO's JSON."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from narrowcast.data.readers.classes import compose, number_in
from narrowcast.data.readers.listing import Labelled
from narrowcast.data.readers.reading import Reading, read_json, read_utf8, some
from narrowcast.data.readers.tables import numbered_lines
from narrowcast.errors import InputError, brief

# COCO's 80 classes have ids up to 90. Some models give a class's place in that order, and others its id.
COCO_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})
_COLUMNS = 7
_OVERHANG = 0.1
_FIX = "Put YOLO's files in a folder labels beside images, or name their folder or a COCO JSON file with --labels."

Placement = tuple[float, float, float, float]
"""Where an image lies in the model's input, in pixels: left, top, width and height."""


@dataclass(frozen=True)
class Boxes:
    rows: Sequence[Sequence[float]]
    """Corners as shares of the image, the class's place, its id, and 1 for a crowd."""


def place_boxes(labels: Sequence[object], placements: Sequence[Placement]) -> Sequence[object]:
    """A batch's Boxes in the input's pixels, filled up with rows of -1. Other labels stay as they are."""
    boxes = [label for label in labels if isinstance(label, Boxes)]
    if len(boxes) < len(labels):
        return labels
    placed = np.full((len(boxes), max(1, *(len(one.rows) for one in boxes)), _COLUMNS), -1.0)
    for table, one, (left, top, width, height) in zip(placed, boxes, placements, strict=True):
        rows = np.reshape(one.rows, (-1, _COLUMNS))
        table[: len(rows)] = np.c_[rows[:, :4] * np.tile([width, height], 2) + np.tile([left, top], 2), rows[:, 4:]]
    return list(placed)


def label_boxes(files: Sequence[Path], source: Path, reading: Reading) -> Labelled:
    folder = source if source.is_dir() else source.parent
    given = reading.option("labels")
    place = next((path for path in (Path(given), folder / given) if path.exists()), None) if given else None
    if given and place is None:
        raise InputError(f"The labels {given} do not exist. Give a folder of YOLO's label files, or a COCO JSON file.")
    if place and not place.is_dir():
        return _from_coco(files, place, reading)
    texts = [_yolo_file(file, folder, place) for file in files]
    if any(texts):
        if lacking := texts.count(None):
            reading.notes.append(f"{lacking} of the {len(files)} images have no label file, and were taken as empty.")
        found = [_from_yolo(text) if text else [] for text in texts]
        last = max((number for objects in found for _, number in objects), default=0)
        ids = COCO_IDS if len(COCO_IDS) * 3 // 4 <= last < len(COCO_IDS) else range(1, last + 2)
        labels = [Boxes([[*corners, number, ids[number], 0] for corners, number in objects]) for objects in found]
        return list(zip(files, labels, strict=True))
    whole = folder.absolute()
    near = [*folder.glob("*.json"), *(whole.parent / "annotations").glob(f"instances_{whole.name}.json")]
    try:
        if len(near) == 1 and not place:
            return _from_coco(files, near[0], reading)
        reading.label_problem = f"No labels were found for the images in {source}. {_FIX}"
    except InputError as error:  # it matters only to a metric
        reading.label_problem = str(error)
    return [(file, None) for file in files]


def _yolo_file(image: Path, folder: Path, given: Path | None) -> Path | None:
    if given:
        places = [given / image.relative_to(folder)] if image.is_relative_to(folder) else []
        places.append(given / image.name)
    else:
        whole = image.absolute()
        above = [parent for parent in whole.parents if parent.name.lower() == "images"][:1]
        places = [one.with_name(name) / whole.relative_to(one) for one in above for name in ("labels", "Labels")]
        places.append(image)
    return next(
        (text for place in places for end in (".txt", ".TXT") if (text := place.with_suffix(end)).is_file()), None
    )


def _from_yolo(path: Path) -> list[tuple[np.ndarray, int]]:
    rows: list[tuple[np.ndarray, int]] = []
    for line, text in numbered_lines(read_utf8(path), path):
        cells = text.partition("#")[0].replace(";", " ").split()
        cells = re.split(r"[\s,]+", " ".join(cells).strip(", ")) if len(cells) == 1 or ", " in text else cells
        numbers = [number for number in map(number_in, cells) if number is not None]
        if not any(cells) or not (rows or numbers):  # empty, or a header
            continue
        if len(numbers) < max(len(cells), 5) or numbers[0] % 1 or numbers[0] < 0:
            raise InputError(f"Line {line} of {path} is not a class number, then a box's centre and size. Mend it.")
        if len(numbers) % 2 and len(numbers) > 5:  # the outline of a segment
            points = np.reshape(numbers[1:], (-1, 2))
            corners = np.r_[points.min(axis=0), points.max(axis=0)]
        else:
            centre, size = np.reshape(numbers[1:5], (2, 2))
            corners = np.r_[centre - size / 2, centre + size / 2]
        if (np.abs(corners - 0.5) > 1 + _OVERHANG).any():
            raise InputError(f"Line {line} of {path} seems to be in pixels. Give shares of the image, from 0 to 1.")
        rows.append((corners, int(numbers[0])))
    return rows


def _from_coco(files: Sequence[Path], path: Path, reading: Reading) -> Labelled:
    content, by_image = read_json(path), defaultdict[object, list[list[float]]](list)
    try:
        images = {image["id"]: image for image in content["images"]}
        ids = sorted({int(one["id"]) for one in content["categories"]})
        places = {number: place for place, number in enumerate(ids)}
        for one in content["annotations"]:
            image, number = images[one["image_id"]], int(one["category_id"])
            corner, size = np.array(one["bbox"], float).reshape(2, 2) / (float(image["width"]), float(image["height"]))
            if not np.isfinite([corner, size]).all():
                raise ValueError(f"bbox {one['bbox']} does not fit {image['file_name']}")
            by_image[image["id"]].append(
                [*corner, *corner + size, places[number], number, int(one.get("iscrowd") or 0)]
            )
        named = defaultdict[str, list[tuple[str, object]]](list)
        for key, image in images.items():
            name = _fold(image["file_name"].replace("\\", "/"))
            named[PurePosixPath(name).name].append((name, key))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is not in COCO's form ({type(error).__name__}: {brief(error, 80)}). It needs images with their "
            "file_name, width and height, categories, and annotations with their image_id, category_id and bbox."
        ) from error
    labelled: Labelled = []
    for file in files:
        keys = named[_fold(file.name)]
        keys = (
            keys if len(keys) < 2 else [one for one in keys if _fold(file.absolute().as_posix()).endswith(f"/{one[0]}")]
        )
        if len(keys) > 1:
            raise InputError(f"{path} lists {file.name} {len(keys)} times. Give each image's path in its file_name.")
        labelled += [(file, Boxes(by_image[key])) for _, key in keys]
    if not labelled:
        raise InputError(f"{path} names none of the images, such as {some([file.name for file in files], 2)}.")
    if missing := len(files) - len(labelled):
        reading.notes.append(f"{missing} images are not in {path.name}, and were left out.")
    return labelled


def _fold(name: str) -> str:
    return compose(name).casefold()
