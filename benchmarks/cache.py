"""How long a model takes to open without the engine cache, with a cold one and a warm one, each in a new process."""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from narrowcast.data.feeds import Feeds
from narrowcast.measure.timing import time_interleaved
from narrowcast.progress import NO_LIMIT
from narrowcast.runtimes.engine_cache import EngineCache
from narrowcast.runtimes.registry import find_target, find_targets
from narrowcast.runtimes.workers.remote import Launch, RemoteRunner

_HASHED = "warm, model hashed"


def opened(launch: Launch, feeds: Feeds) -> tuple[float, float, list[np.ndarray]]:
    """Seconds to load, and to the first answer, since a runtime may put work off until then."""
    with RemoteRunner(launch, NO_LIMIT) as runner:
        started = time.perf_counter()
        outputs = runner(feeds)
        return runner.load_seconds, runner.load_seconds + time.perf_counter() - started, outputs


def compare(plain: Launch, feeds: Feeds, rounds: int, seconds: float, folder: Path) -> None:
    cached = replace(plain, cache=EngineCache(folder / "cache"))
    always_caches = plain.target.capabilities.reads == "torch"  # so without a cache it is cold
    turns = [("warm", cached)] if always_caches else [("no cache", plain), ("warm", cached)]
    times, answers = defaultdict(list), []
    for state, launch in [("cold", cached), *turns * rounds, (_HASHED, cached)]:
        if state == _HASHED:
            for note in folder.glob("cache/*/*.contents"):
                note.unlink()
        *took, outputs = opened(launch, feeds)
        times[state].append(took)
        answers.append(outputs)
    print(plain.target.name)
    for state, took in times.items():
        (load, answer), (least, _), (most, _) = np.median(took, axis=0), np.min(took, axis=0), np.max(took, axis=0)
        print(f"  {state:<19}load {load:.3f} s ({least:.3f} to {most:.3f}), first answer at {answer:.3f} s")
    print(f"  the same outputs: {all(all(map(np.array_equal, answers[0], other)) for other in answers)}", flush=True)
    if not always_caches:
        openers = {"fresh": partial(RemoteRunner, plain, NO_LIMIT), "cached": partial(RemoteRunner, cached, NO_LIMIT)}
        speed = time_interleaved(openers, feeds, seconds, loads=2).speedup("cached", over="fresh")
        low, high = speed.interval or (np.nan, np.nan)
        print(f"  speed, cached over fresh: {speed.value:.3f} (95% interval {low:.3f} to {high:.3f})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an .onnx file, or the model.pt2 of a result for torch-cpu")
    parser.add_argument("data", type=Path, help="an .npz file, whose first sample is run")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4.0, help="for timing a cached engine beside a fresh one")
    given = parser.parse_args()
    feeds = {name: array[:1] for name, array in np.load(given.data).items()}
    in_torch = given.model.suffix == ".pt2"
    for target in [find_target("torch-cpu")] if in_torch else find_targets(None):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(folder, "inductor"))  # or cold would be half warm
            options = {"compiler": "inductor"} if in_torch else target.capabilities.float_options
            launch = Launch(target, given.model, options, given.threads)
            compare(launch, feeds, given.rounds, given.seconds, Path(folder))


if __name__ == "__main__":
    main()
