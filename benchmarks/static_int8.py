"""Quantized image classifiers beside ONNX Runtime's own static int8, timed in turn on sessions with no options.

The peer is `quantize_static` in both forms, after its own preprocessing, on every op, with u8 activations and
per-channel s8 weights. Each file is compared with the faster of the two.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.data.feeds import Feeds
from narrowcast.data.samples import SampleReader
from narrowcast.measure.timing import time_interleaved
from narrowcast.progress import NO_LIMIT
from narrowcast.quantization.plan import VNNI
from narrowcast.report.terminal import console, say, table
from narrowcast.runtimes.registry import find_target
from narrowcast.runtimes.workers.remote import Launch, RemoteRunner

ORT, FLOAT = find_target("ort-cpu"), "float"


def peers(model: Path, feeds: Sequence[Feeds], folder: Path) -> dict[str, Path]:
    from onnxruntime import quantization
    from onnxruntime.quantization.shape_inference import quant_pre_process

    class Reader(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self.feeds = iter(feeds)

        def get_next(self) -> Feeds | None:
            return next(self.feeds, None)

    quant_pre_process(model, prepared := folder / "prepared.onnx", skip_symbolic_shape=True)
    files = {}
    for form in (quantization.QuantFormat.QDQ, quantization.QuantFormat.QOperator):
        files[f"ORT static, {form}"] = file = folder / f"{form}.onnx"
        quantization.quantize_static(
            prepared,
            file,
            Reader(),
            quant_format=form,
            per_channel=True,
            reduce_range=VNNI not in ORT.runtime.features,
            activation_type=quantization.QuantType.QUInt8,
        )
    return files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the float model")
    parser.add_argument("files", type=Path, nargs="+", help="quantized from it")
    parser.add_argument("--images", type=Path, required=True, help="a folder, on which the peer is calibrated")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seconds", type=float, default=30.0, help="for the timing")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        options = {"resize": 256, "crop": 224, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
        samples = SampleReader(given.images, OnnxNetwork(given.model, Path(scratch)).inputs, options, None)
        feeds = [sample.feeds for sample, _ in zip(samples, range(32), strict=False)]
        rivals = peers(given.model, feeds, Path(scratch))
        files = {FLOAT: given.model, **rivals, **{str(file): file for file in given.files}}
        launches = {name: Launch(ORT, file, {}, given.threads) for name, file in files.items()}
        openers = {name: partial(RemoteRunner, launch, NO_LIMIT) for name, launch in launches.items()}
        timings = time_interleaved(openers, feeds[0], given.seconds, loads=3)
    out, columns = console(), ("Model", "ms", "vs float", "vs the faster peer")
    for name, reason in timings.failures.items():
        say(out, f"{name} did not run: {reason}")
    rival = min(rivals.keys() & timings.rounds.keys(), key=lambda name: timings.latency(name).value)
    rows = [
        (
            name,
            f"{timings.latency(name).value:.3g}",
            *(f"{timings.speedup(name, o).value:.2f}x" for o in (FLOAT, rival)),
        )
        for name in timings.rounds
    ]
    out.print(table(columns, rows, right=columns[1:]))


if __name__ == "__main__":
    main()
