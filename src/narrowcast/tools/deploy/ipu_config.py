"""Paddle Inference's IPU config, read as a strategy's keys."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from narrowcast.errors import InputError

KEYS = {
    "ipu_device_num": "num_devices",
    "ipu_micro_batch_size": "micro_batch_size",
    "ipu_enable_pipelining": "pipelining",
    "ipu_batches_per_step": "batches_per_step",
    "ipu_enable_fp16": "precision",
    "ipu_replica_num": "replicas",
    "ipu_available_memory_proportion": "available_memory_proportion",
    "ipu_enable_half_partial": "half_partials",
    "ipu_enable_model_runtime_executor": "queued",
    "ipu_custom_ops_info": "custom_ops",
    "ipu_custom_patterns": "patterns",
}
# Paddle takes any other word for false, and so a slip of the pen too.
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_ROW = r"\[([^\[\]]*)\]"


def parse(text: str, file: Path) -> dict[str, Any]:
    """A value that is not of its key's kind stays text, for the strategy to refuse."""
    found: dict[str, Any] = {}
    for number, line in enumerate(text.splitlines(), 1):
        line = re.sub(r"""[\s"']""", "", line).rstrip(",")
        if not line or line.startswith("#"):
            continue
        key, _, value = line.partition(",")
        if (key := key.lower()) not in KEYS:
            raise InputError(
                f"Line {number} of {file} has the unknown key {key[:60]!r}. Write `key,value`, with a key from: "
                f"{', '.join(KEYS)}."
            )
        setting = _setting(key, value, f"Line {number} of {file}")
        if found.setdefault(KEYS[key], setting) != setting:
            raise InputError(f"Line {number} of {file} gives {key} a second value. Keep one.")
    return found


def _setting(key: str, value: str, where: str) -> object:
    if key.startswith("ipu_enable"):
        on = _boolean(value, f"{where} sets {key}")
        return ("f16" if on else None) if key == "ipu_enable_fp16" else on
    if key == "ipu_custom_ops_info":
        rows = _rows(value, 4, f"{where} is not written as {key},[[op, name, domain, version], ...].")
        return [[*row[:3], _number(row[3])] for row in rows]
    if key == "ipu_custom_patterns":
        rows = _rows(value, 2, f"{where} is not written as {key},[[name, true], ...].")
        return {name: _boolean(on, f"{where} sets {name}") for name, on in rows}
    return _number(value)


def _boolean(text: str, where: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise InputError(f"{where} to {text[:60]!r}. Give true, 1, false or 0.")
    return _BOOLEANS[text.lower()]


def _number(text: str) -> float | str:
    with suppress(ValueError):
        return int(number) if (number := float(text)).is_integer() else number
    return text


def _rows(text: str, width: int, problem: str) -> list[list[str]]:
    rows = [row.split(",") for row in re.findall(_ROW, text[1:-1])]
    if not re.fullmatch(rf"\[({_ROW},?)*\]", text) or any(len(row) != width for row in rows):
        raise InputError(problem)
    return rows
