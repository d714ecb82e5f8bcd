"""The settings under which torch exports and compiles."""

from __future__ import annotations

import importlib
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def silence_warnings() -> Iterator[None]:
    """torch's compilers and torchao warn of their own internals, which a user can do nothing about."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


@contextmanager
def free_recurrence() -> Iterator[None]:
    """Left alone, tracing unrolls an LSTM or a GRU, which fixes the length."""
    patches = importlib.import_module("torch.export._patches")
    with patches.register_lstm_while_loop_decomposition(), patches.register_gru_while_loop_decomposition():
        yield


def register_integer_ops() -> None:
    """PT2E's quantize and dequantize ops, and the Inductor passes that fuse them, for a CPU and an XPU alike."""
    with silence_warnings():
        importlib.import_module("torchao.quantization.pt2e.quantizer.x86_inductor_quantizer")
