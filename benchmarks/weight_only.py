"""Four-bit weights in a language model: narrowcast beside ONNX Runtime's round-to-nearest quantizer.

The model takes `input_ids`, and its first output is the logits. Both data files are .npz, with a row for each window.
"""

from __future__ import annotations

import argparse
import logging
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from narrowcast.api.convert import convert
from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.measure.timing import time_interleaved
from narrowcast.report.terminal import console, table
from narrowcast.runtimes.registry import find_target
from narrowcast.runtimes.runner import Runner

ORT = find_target("ort-cpu")


def perplexity(runner: Runner, windows: dict[str, np.ndarray]) -> float:
    losses = []
    for row, tokens in enumerate(windows["input_ids"]):
        logits = runner({name: array[row : row + 1] for name, array in windows.items()})[0][0, :-1]
        logits = logits - logits.max(axis=1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), tokens[1:]])
    return float(np.exp(np.mean(losses, dtype=np.float64)))


def round_to_nearest(source: Path, group: int, file: Path, **settings: object) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.disable(logging.INFO)
    quantizer = MatMulNBitsQuantizer(
        str(source), block_size=group, op_types_to_quantize=("MatMul", "Gather"), **settings
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(file))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--test", type=Path, required=True)
    parser.add_argument("--group", type=int, default=32)
    parser.add_argument("--threads", type=int, default=2)
    given = parser.parse_args()
    windows, group = dict(np.load(given.test)), given.group

    with tempfile.TemporaryDirectory() as scratch:
        # The peer passes over Gemm, so it gets the prepared graph, in which both tools see the same MatMuls.
        prepared = OnnxNetwork(given.model, Path(scratch)).write([])
        peer = partial(round_to_nearest, prepared, group)
        ours = partial(convert, given.model, target=ORT.name)
        makers: dict[str, Callable[[Path], object]] = {
            "ONNX Runtime, defaults": peer,
            "ONNX Runtime, symmetric": partial(peer, is_symmetric=True),
            "ONNX Runtime, accuracy_level=4": partial(peer, accuracy_level=4),
            f"int4/g{group}": partial(ours, f"int4/g{group}", data=given.calibration),
        }
        files, seconds = {"f32": given.model}, {"f32": 0.0}
        for name, make in makers.items():
            started, files[name] = time.perf_counter(), Path(scratch) / f"{len(files)}.onnx"
            make(files[name])
            seconds[name] = time.perf_counter() - started
        openers = {name: partial(ORT.runtime.open, file, {}, given.threads) for name, file in files.items()}
        scores = {name: perplexity(opener(), windows) for name, opener in openers.items()}
        timed = time_interleaved(openers, {name: array[:1, :1] for name, array in windows.items()}, seconds=15.0)
        rows = [
            (
                name,
                f"{file.stat().st_size / 1e6:.1f}",
                f"{scores[name]:.2f}",
                f"{scores[name] - scores['f32']:+.2f}",
                f"{timed.latency(name).value:.1f}",
                f"{seconds[name]:.0f}",
            )
            for name, file in files.items()
        ]
    columns = ("Model", "MB", "Perplexity", "Added", "One token, ms", "To make, s")
    console().print(table(columns, rows, right=columns[1:]))


if __name__ == "__main__":
    main()
