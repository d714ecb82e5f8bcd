"""The architectures that have a fused form, by the model_type in their config.json."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from narrowcast.backends.onnx.architectures.checkpoint import Checkpoint, Unfusable
from narrowcast.backends.onnx.architectures.gpt2 import write_gpt2
from narrowcast.backends.onnx.architectures.llama import write_llama
from narrowcast.backends.onnx.architectures.t5 import write_t5
from narrowcast.backends.onnx.architectures.whisper import write_whisper

ARCHITECTURES: dict[str, Callable[[Checkpoint, Path], list[Path]]] = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), write_llama),
    "gpt2": write_gpt2,
    "whisper": write_whisper,
    "t5": write_t5,
}


def write_fused(checkpoint: Checkpoint, folder: Path) -> list[Path]:
    """The decoder, and then the encoder if there is one. Raises Unfusable."""
    if (kind := checkpoint.setting("model_type")) not in ARCHITECTURES:
        raise Unfusable(f"there is no fused form of {kind}")
    if checkpoint.config.get("quantization_config"):
        raise Unfusable("its weights are quantized already")
    files = ARCHITECTURES[kind](checkpoint, folder)
    if checkpoint.unread:
        raise Unfusable(f"the fused form of {kind} has no place for its weight {min(checkpoint.unread)}")
    return files
