"""Quantize an ONNX image classifier through the Neural Compressor 2.x interface, and measure the result.

The images are shuffled with a fixed seed. Tuning sees the first --tuning-images, and accuracy is reported on the rest.
"""

from __future__ import annotations

import argparse
import random
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from PIL import Image

from narrowcast import InputError
from narrowcast.compat import Metric, PostTrainingQuantConfig, benchmark, quantization
from narrowcast.compat.config import BenchmarkConfig
from narrowcast.compat.data import DataLoader

BACKENDS = {"cpu": "default", "npu": "onnxrt_dml_ep"}
PROVIDERS = {"cpu": "CPUExecutionProvider", "npu": ("DmlExecutionProvider", {"device_filter": "npu"})}
RESIZE, CROP = 256, 224
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


class Images:
    """Pixels, prepared as for ImageNet, and their class numbers."""

    def __init__(self, entries: Sequence[tuple[Path, int]]) -> None:
        self.entries = entries

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        file, label = self.entries[index]
        with Image.open(file) as image:
            side = min(image.size) * CROP / RESIZE
            left, top = (image.width - side) / 2, (image.height - side) / 2
            middle = image.convert("RGB").resize((CROP, CROP), box=(left, top, left + side, top + side))
        return ((np.asarray(middle, np.float32) / 255 - MEAN) / STD).transpose(2, 0, 1), label


def read_labels(folder: Path, file: Path) -> list[tuple[Path, int]]:
    """Shuffled, since such files are often sorted by class."""
    entries = []
    for number, line in enumerate(file.read_text(encoding="utf-8").splitlines(), 1):
        if not (fields := line.strip().rsplit(maxsplit=1)):
            continue
        if len(fields) != 2 or not fields[1].isdecimal():
            raise InputError(f"Line {number} of {file} is not an image's name and its class number.")
        if not (image := folder / fields[0]).is_file():
            raise InputError(f"Line {number} of {file} names {image}, which is not a file. Check --images.")
        entries.append((image, int(fields[1])))
    random.Random(0).shuffle(entries)
    return entries


def top1(model: onnx.ModelProto | str, loader: DataLoader, device: str) -> float:
    source = model if isinstance(model, str) else model.SerializeToString()
    session, metric = onnxruntime.InferenceSession(source, providers=[PROVIDERS[device]]), Metric("topk", k=1)
    if device == "npu" and "DmlExecutionProvider" not in session.get_providers():
        raise InputError("ONNX Runtime fell back to the CPU. The NPU needs onnxruntime-directml and its driver.")
    for pixels, labels in loader:
        metric.update(session.run(None, {session.get_inputs()[0].name: pixels}), labels)
    return float(metric.result())


def run(given: argparse.Namespace) -> None:
    entries = read_labels(given.images, given.labels)[: given.max_images]
    seen, unseen = (
        DataLoader("onnxruntime", Images(part), given.batch_size)
        for part in (entries[: given.tuning_images], entries[given.tuning_images :])
    )
    model, place = str(given.model), {"device": given.device, "backend": BACKENDS[given.device]}
    if given.benchmark and given.mode == "accuracy" and not len(unseen):
        raise InputError(f"All {len(entries)} images are for tuning, and none is left to score. Lower --tuning-images.")

    if given.tune:
        conf = PostTrainingQuantConfig(quant_format=given.quant_format, **place)
        q_model = quantization.fit(model, conf, seen, eval_func=lambda candidate: top1(candidate, seen, given.device))
        if q_model is None:
            sys.exit("No quantized model is within 1% of the float model's accuracy.")
        q_model.save(model := str(given.output))
        print(f"Saved {model}")

    if given.benchmark and given.mode == "accuracy":
        print(
            f"Accuracy: {top1(model, unseen, given.device):.5f} on {len(unseen.dataset)} images that tuning did not see"
        )
    elif given.benchmark:
        conf = BenchmarkConfig(
            warmup=given.warmup,
            iteration=given.iteration,
            cores_per_instance=given.cores_per_instance,
            num_of_instance=given.num_of_instance,
            **place,
        )
        benchmark.fit(model, conf, b_dataloader=seen)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True, help="an .onnx file that takes [batch, 3, 224, 224]")
    parser.add_argument("--images", type=Path, required=True, help="the image folder")
    parser.add_argument("--labels", type=Path, required=True, help="on each line, a path in that folder and its class")
    parser.add_argument("--tune", action="store_true", help="quantize, within 1%% of top-1")
    parser.add_argument("--output", type=Path, default=Path("int8.onnx"), help="where --tune saves")
    parser.add_argument("--quant-format", choices=["QDQ", "QOperator"], default="default")
    parser.add_argument("--device", choices=list(BACKENDS), default="cpu")
    parser.add_argument("--benchmark", action="store_true", help="measure --model, or the result of --tune")
    parser.add_argument("--mode", choices=["performance", "accuracy"], default="performance")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--tuning-images", type=int, default=500)
    parser.add_argument("--max-images", type=int, help="in all")
    parser.add_argument("--warmup", type=int, default=10)
    parser.add_argument("--iteration", type=int, default=200)
    parser.add_argument("--cores-per-instance", type=int)
    parser.add_argument("--num-of-instance", type=int, default=1)
    given = parser.parse_args()
    if not (given.tune or given.benchmark):
        parser.error("give --tune, --benchmark or both")
    if not given.model.is_file():
        parser.error(f"the model {given.model} is not a file")
    try:
        run(given)
    except (InputError, OSError) as error:
        parser.exit(2, f"Error: {error}\n")


if __name__ == "__main__":
    main()
