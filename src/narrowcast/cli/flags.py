"""Arguments that several commands take."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Model = Annotated[
    str, Argument(metavar="MODEL", help="An .onnx file, a Hugging Face folder, or hf://owner/name[/file].")
]
Threads = Annotated[int | None, Option(min=1, help="Threads for the runtime.")]
OpLibraries = Annotated[
    list[Path] | None, Option("--op-library", metavar="PATH", help="A library of the model's custom ops; repeatable.")
]
Portable = Annotated[bool, Option("--portable", help="Leave out recipes that need this CPU's features, such as bf16.")]
AlwaysPortable = Annotated[bool, Option("--portable", help="No effect: this command adds no need of a CPU feature.")]
Json = Annotated[bool, Option("--json", help="Print JSON and nothing else.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Print nothing but errors.")]
Many = list[str] | None
Trace = Annotated[bool, Option("--trace", help="Show each pass, its time and what it changed.")]
TimedDims = Annotated[Many, Option(metavar="NAME=1x128", help="Time with an input at this shape.")]
CalibrationMethod = Annotated[str, Option(help="auto, minmax, percentile, entropy or mse.")]
Methods = Annotated[Many, Option(metavar="NAME=SETTING", help="Such as smooth=0.7 or gptq=off.")]
KeepF32 = Annotated[Many, Option(metavar="PATTERN", help="Leave these nodes or tensors in f32; repeatable.")]
Pin = Annotated[Many, Option(metavar="PATTERN:FORMAT", help="Give these nodes or tensors a format; repeatable.")]
