"""The flags that say how data is read, which every command with --data shares."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

from typer import Option

DATA = Option(
    "--data",
    metavar="PATH",
    help=(
        "Samples: .npz, .npy, .txt, .jsonl, .csv, .tsv, .conll, SQuAD's .json, "
        "a folder of arrays, images or sound, or `random`."
    ),
)


def _flag(kind: type, metavar: str, help: str) -> Any:
    return Annotated[kind | None, Option(metavar=metavar, help=help, rich_help_panel="Data")]


_FLAGS = {
    "labels": _flag(str, "NAME", "The labels' array or column, or a folder's list, YOLO folder or COCO JSON."),
    "tokenizer": _flag(str, "PATH", "For text: a tokenizer.json or hf://owner/name. Default: the model's."),
    "max_length": _flag(int, "TOKENS", "Cut text to this many tokens. Default: the most that the model takes."),
    "text_column": _flag(str, "NAME", "The column that holds the text."),
    "pair_column": _flag(str, "NAME", "The column that holds the second text of a pair."),
    "preprocessor": _flag(str, "PATH", "A preprocessor_config.json or hf://owner/name. Default: the model's."),
    "resize": _flag(str, "SIZE", "Resize images: 256 for the shorter side, or HEIGHTxWIDTH."),
    "crop": _flag(str, "SIZE", "Then keep their centre: 224, or HEIGHTxWIDTH."),
    "letterbox": _flag(str, "PLACE", "Or fit the whole image into that size, and pad it: centre or corner."),
    "pixel_scale": _flag(float, "FACTOR", "Then multiply the pixels, 0 to 255, by this. Default: 1/255."),
    "mean": _flag(str, "R,G,B", "Then subtract this."),
    "std": _flag(str, "R,G,B", "Then divide by this."),
    "layout": _flag(str, "AXES", "nchw, nhwc, chw, hwc or nhw. Default: as the input's shape shows."),
    "channel_order": _flag(str, "ORDER", "rgb or bgr."),
}


def reads_data(command: Callable[..., None]) -> Callable[..., None]:
    """Gives `command` the flags above. It receives those that were set as its `**data_options`."""
    own = [p for p in inspect.signature(command, eval_str=True).parameters.values() if p.kind is not p.VAR_KEYWORD]
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=flag)
        for name, flag in _FLAGS.items()
    ]

    @wraps(command)
    def call(**given: Any) -> None:
        command(**{name: value for name, value in given.items() if name not in _FLAGS or value is not None})

    call.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *added)}
    return call
