"""A result for a torch-* target beside its Hugging Face model in eager PyTorch, timed in turn on one text."""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np
import torch

import narrowcast
from narrowcast.backends.torch.pretrained import load_pretrained, usual_call
from narrowcast.data.feeds import Feeds
from narrowcast.measure.timing import time_interleaved
from narrowcast.runtimes.runner import Runner


class Called(Runner):
    """Both modules are called as a script would call them."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __call__(self, feeds: Feeds) -> list[np.ndarray]:
        with torch.inference_mode():
            answer = self._module(**{name: torch.from_numpy(array) for name, array in feeds.items()})
        return [output.cpu().numpy() for output in answer.values()]

    @property
    def model(self) -> Any:
        return self._module


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="hf://owner/name, or a folder")
    parser.add_argument("result", help="the folder that was saved from it")
    parser.add_argument("--length", type=int, default=384)
    parser.add_argument("--seconds", type=float, default=60.0)
    given = parser.parse_args()
    eager, quantized = load_pretrained(given.model).eval(), narrowcast.load(given.result).model
    call = usual_call(eager, None, {}) or {}
    # The last token is padding, so that eager PyTorch applies the mask, as it does to padded text.
    feeds = {name: np.resize(array, (1, given.length)) for name, array in call.items()}
    feeds["attention_mask"][:, -1] = 0
    timings = time_interleaved(
        {"eager": lambda: Called(eager), "lowered": lambda: Called(quantized)}, feeds, given.seconds
    )
    speedup = timings.speedup("lowered", over="eager")
    low, high = speedup.interval or (np.nan, np.nan)
    print(f"{timings.latency('eager').value:.0f} ms to {timings.latency('lowered').value:.0f} ms", end=", ")
    print(f"{speedup.value:.2f}x (95% interval {low:.2f} to {high:.2f}), on {torch.get_num_threads()} threads")


if __name__ == "__main__":
    main()
