"""A quantized language model beside ONNX Runtime's round-to-nearest int4 quantizer: size, perplexity and decode speed.

The text must be one that the quantized model was not calibrated on. export_decoder.py makes a float model with a cache.
"""

from __future__ import annotations

import argparse
import logging
import math
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.data import hub
from narrowcast.data.drivers.decoder import Decoder
from narrowcast.measure.timing import time_interleaved
from narrowcast.models.artifact import open_artifact
from narrowcast.models.model import open_model
from narrowcast.progress import NO_LIMIT
from narrowcast.report.summary import describe_host
from narrowcast.report.terminal import console, say, size_text, table
from narrowcast.runtimes.context import Context
from narrowcast.runtimes.registry import find_target
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.workers.remote import Launch, RemoteRunner

ORT = find_target("ort-cpu")
FLOAT = "float"
# The quantizer's default multiplies in float. Its accuracy level 4 rounds the activations to int8, and is faster.
PEERS = {"ORT int4": None, "ORT int4, level 4": 4}


def round_to_nearest(model: Path, accuracy_level: int | None, file: Path) -> Path:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.disable(logging.INFO)  # it logs a line for every node
    quantizer = MatMulNBitsQuantizer(str(model), bits=4, block_size=32, accuracy_level=accuracy_level)
    quantizer.process()
    quantizer.model.save_model_to_file(str(file), use_external_data_format=True)
    return file


def perplexity(runner: Runner, decoder: Decoder, windows: np.ndarray) -> float:
    """Each window is one prompt step."""
    surprise = []
    for tokens in windows:
        logits = runner(decoder.step(tokens[None, :-1], 0, {}, {}))[decoder.logits][0].astype(np.float64)
        logits -= logits.max(axis=1, keepdims=True)
        surprise.append(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), tokens[1:]])
    return math.exp(np.mean(surprise))


def compare(given: argparse.Namespace, folder: Path) -> None:
    network = open_model(given.model, Context(folder)).network
    decoder = Decoder.of(network.inputs, network.outputs)
    if decoder is None or decoder.follows_encoder or not decoder.takes_prompts:
        raise SystemExit(f"{given.model} is not a language model with a KV cache. See docs/decoders.md.")
    tokenizer = Tokenizer.from_file(str(hub.tokenizer_file(given.model, beside_model=True)))
    tokenizer.no_truncation()
    tokens = np.array(tokenizer.encode(given.text.read_text(encoding="utf-8")).ids)
    count = min(given.windows, len(tokens) // given.length)
    if not count or len(tokens) <= given.cached:
        raise SystemExit(f"{given.text} has only {len(tokens)} tokens. Give a longer text.")
    windows = tokens[: count * given.length].reshape(count, -1)

    files = {FLOAT: network.source}
    files |= {name: round_to_nearest(network.source, level, folder / f"{level}.onnx") for name, level in PEERS.items()}
    launches = {name: Launch(ORT, file, {}, given.threads) for name, file in files.items()}
    for ours in given.ours:
        plain = Launch(ORT, ours, {}, given.threads)
        launches[str(ours)] = open_artifact(ours).launch(given.threads) if ours.is_dir() else plain
    openers = {name: partial(RemoteRunner, launch, NO_LIMIT) for name, launch in launches.items()}

    with openers[FLOAT]() as runner:
        cache = decoder.after(runner(decoder.step(tokens[None, : given.cached], 0, {}, {})), 0, {})
    step = decoder.step(tokens[None, given.cached : given.cached + 1], given.cached, cache, {})
    timings = time_interleaved(openers, step, given.seconds, given.loads)
    rival, rows = min(PEERS, key=lambda name: timings.latency(name).value), []
    for name in timings.rounds:
        launch, speedup = launches[name], timings.speedup(name, over=rival)
        with openers[name]() as runner:
            score = perplexity(runner, decoder, windows)
        size, (low, high) = OnnxNetwork(launch.file, folder).size(launch.file), speedup.interval
        rate, against = 1000 / timings.latency(name).value, f"{speedup.value:.2f}x ({low:.2f} to {high:.2f})"
        rows.append((name, launch.target.name, size_text(size), f"{score:.3f}", f"{rate:.1f}", against))
    out, columns = console(width=120), ("Model", "Target", "Size", "Perplexity", "Tokens/s", f"vs {rival}")
    out.print(table(columns, rows, right=columns[2:]))
    for name, reason in timings.failures.items():
        say(out, f"{name} did not run: {reason}")
    say(out, f"{describe_host([]).cpu}. One token after {given.cached}; {count} windows of {given.length} tokens.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the float .onnx file with its tokenizer.json beside it, or hf://owner/name")
    parser.add_argument("text", type=Path, help="for the perplexity")
    parser.add_argument("ours", type=Path, nargs="+", help="result folders, or .onnx files to run on ort-cpu")
    parser.add_argument("--windows", type=int, default=32)
    parser.add_argument("--length", type=int, default=512, help="tokens in a window")
    parser.add_argument("--cached", type=int, default=128, help="tokens in the cache of the timed step")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seconds", type=float, default=30.0, help="for the timing")
    parser.add_argument("--loads", type=int, default=3, help="how often each model is loaded for the timing")
    with tempfile.TemporaryDirectory() as folder:
        compare(parser.parse_args(), Path(folder))


if __name__ == "__main__":
    main()
