"""What is needed to repeat a run: its arguments, as a command and as a call, and what they stood for."""

from __future__ import annotations

import inspect
import math
import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any

import numpy as np

from narrowcast.store.report import Repeat

# These change where the work is kept and what is shown of it, not the result.
_INCIDENTAL = ("workdir", "trace", "progress")
_BULKY = ("data", "example_inputs")
"""Even as plain lists, samples are not copied into a report."""
_ALWAYS_SPELLED = ("model", "budget")
_FLAGS = {
    "for_": "for", "targets": "target", "recipes": "recipe", "methods": "method", "pins": "pin",
    "output_kinds": "output-kind", "input_dims": "input-dim", "op_libraries": "op-library",
}  # fmt: skip
_WITHOUT_FLAG = {"evaluate", "higher_is_better", "example_inputs"}
_LIBRARIES = ("numpy", "onnx", "onnx_ir", "onnxscript", "torch", "torchao", "transformers")
_OUTPUT = "repeated"


class _NoLiteral(Exception):
    """The value is an object of the user's, such as a module, a loader or a function."""


def describe_call(
    function: Callable[..., object], arguments: Mapping[str, Any], model_digest: str, data_digest: str | None
) -> Repeat:
    """`arguments` holds what `function`, which is `optimize`, received for each of its parameters."""
    given, defaults = dict[str, object](), {}
    for name, parameter in inspect.signature(function).parameters.items():
        given |= arguments[name] if parameter.kind is parameter.VAR_KEYWORD else {name: arguments[name]}
        defaults[name] = parameter.default
    settings: dict[str, Any] = {}
    objects = {}
    for name, value in given.items():
        if name not in _INCIDENTAL and not name.startswith("_"):
            try:
                if name in _BULKY and not isinstance(value, str | os.PathLike | None):
                    raise _NoLiteral
                settings[name] = _literal(value)
            except _NoLiteral:
                objects[name] = getattr(value, "__qualname__", type(value).__qualname__)
    changed = {
        name: value
        for name, value in settings.items()
        if name in _ALWAYS_SPELLED or (value not in ([], {}) and value != defaults.get(name))
    }
    spelled = {name: name if name in objects else repr(changed[name]) for name in given if name in changed | objects}
    call = [f"    {name}={text}," for name, text in spelled.items()]
    versions = {name: str(sys.modules[name].__version__) for name in _LIBRARIES if sys.modules.get(name)}
    return Repeat(
        command=None if objects or _WITHOUT_FLAG & set(changed) else _command(changed),
        call=["import narrowcast", "result = narrowcast.optimize(", *call, ")", f"result.save({_OUTPUT!r})"],
        settings=settings,
        objects=objects,
        model_sha256=model_digest,
        data_sha256=data_digest,
        versions={"python": platform.python_version(), **versions},
        finished=datetime.now(UTC).isoformat(timespec="seconds"),
    )


def _literal(value: object) -> Any:
    """As JSON and Python can both write it. No limit is what an infinite one means."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return {str(key): _literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_literal(item) for item in value]
    raise _NoLiteral


def _command(settings: Mapping[str, Any]) -> str | None:
    """For this system's shell. None if an argument has a character that a page or a terminal would not show."""
    model = settings["model"]
    words = ["narrowcast", "optimize", os.curdir + os.sep + model if model.startswith("-") else model]
    for name, value in settings.items():
        flag = "--" + _FLAGS.get(name, name.replace("_", "-"))
        if value is True:
            words.append(flag)
        elif name != "model":
            for text in _flag_values(name, value):
                words += [f"{flag}={text}"] if text.startswith("-") else [flag, text]
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return command if (command := join([*words, "-o", _OUTPUT])).isprintable() else None


def _flag_values(name: str, value: Any) -> list[str]:
    """One for each time that the flag is given."""
    if isinstance(value, dict):
        return [f"{key}{':' if name == 'pins' else '='}{_word(item, 'x')}" for key, item in value.items()]
    if isinstance(value, list) and name != "outputs" and all(isinstance(item, str) for item in value):
        return value
    return [_word(value, "x" if name in ("resize", "crop") else ",")]


def _word(value: Any, separator: str) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return separator.join(map(str, value)) if isinstance(value, list) else str(value)
