"""The Runtime that opens a generation.json. Whatever loads, times or profiles a Launch thus takes such a folder too."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from narrowcast.data.drivers.script import KEPT, SCORED, timed_call
from narrowcast.data.feeds import Feeds
from narrowcast.errors import InputError
from narrowcast.quantization.capabilities import Options
from narrowcast.quantization.network import SWITCH
from narrowcast.quantization.plan import BF16_KERNELS
from narrowcast.runtimes.generation.manifest import DECODER, ENCODER, GRAPH_FILES, MANIFEST, Manifest
from narrowcast.runtimes.generation.pipeline import Pipeline, recorded
from narrowcast.runtimes.generation.runner import GeneratingRunner
from narrowcast.runtimes.registry import cpu_targets, find_target
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.runtime import KernelRun, Runtime
from narrowcast.runtimes.steps import ArrayDecoder, OpenDecoder
from narrowcast.runtimes.target import Target

_Place = tuple[Runtime, Path, Options]


def generating(target: Target) -> Target:
    return Target(target.capabilities, Generating(target.runtime))


class Generating(Runtime):
    def __init__(self, inner: Runtime) -> None:
        """`inner` is the decoder's, and opens any plain file."""
        super().__init__(inner.capabilities, inner.libraries)
        self._inner = inner

    def __reduce__(self) -> tuple[type[Runtime], tuple[Any, ...]]:
        return type(self), (self._inner,)

    @property
    def executor(self) -> Runtime:
        return self._inner

    @cached_property
    def features(self) -> frozenset[str]:
        """The encoder may run in bf16 on another runtime."""
        has_bf16 = any(BF16_KERNELS in target.runtime.features for target in cpu_targets("onnx"))
        return self._inner.features | ({BF16_KERNELS} if has_bf16 else set())

    def options_without(self, feature: str, options: Options) -> Options | None:
        return self._inner.options_without(feature, options)

    def _places(self, path: Path, manifest: Manifest, given: Options) -> dict[str, _Place]:
        """The `given` options are this runtime's, and so are for the decoder."""
        places = {}
        for name, entry in ((DECODER, manifest.decoder), (ENCODER, manifest.encoder)):
            if entry:
                target, file = find_target(entry.target, self.libraries), path.with_name(GRAPH_FILES[name])
                # Graphs take turns on the same cores, so the threads of one must not spin while the other runs.
                more = target.runtime.yielding_options if name == ENCODER else {}
                options = {**entry.options, **(given if name == DECODER and entry.target == self.name else more)}
                places[name] = target.runtime, file, target.options_here(file, entry.cpu_features, options)
        return places

    def open(self, path: Path, options: Options, threads: int | None) -> Runner:
        if path.name != MANIFEST:
            return self._inner.open(path, options, threads)
        manifest, switch = Manifest.read(path), dict[str, np.ndarray]()
        if missing := [name for name in manifest.files if not path.with_name(name).is_file()]:
            raise InputError(f"{path.with_name(missing[0])} is missing. Copy the whole folder.")
        places = self._places(path, manifest, options)
        runtime, file, own = places[DECODER]
        decoder: OpenDecoder
        if any(port.name == SWITCH for port in manifest.decoder.inputs):
            run = runtime.open(file, own, threads)
            decoder = ArrayDecoder(manifest.steps, lambda feeds: run({**feeds, **switch}))
        else:
            decoder = runtime.open_decoder(file, manifest.steps, own, threads)
        encoder = places[ENCODER][0].open(*places[ENCODER][1:], threads) if ENCODER in places else None
        return GeneratingRunner(path.parent, Pipeline(manifest, decoder, encoder), switch)

    def profile(self, path: Path, options: Options, threads: int | None, feeds: Feeds) -> list[KernelRun]:
        """Of the encoder and of the decode steps, in a short text."""
        manifest, calls = Manifest.read(path), defaultdict[str, list[Feeds]](list)
        places, steps = self._places(path, manifest, options), int(feeds[SCORED])
        runs = {name: recorded(on.open(file, own, threads), calls[name]) for name, (on, file, own) in places.items()}
        pipeline = Pipeline(manifest, ArrayDecoder(manifest.steps, runs[DECODER]), runs.get(ENCODER))
        short = timed_call(feeds, 0, 4, 1) if feeds.get(KEPT) else feeds
        pipeline.follow(short, pipeline.encode(short))
        counts = [(DECODER, -1, steps), *([(DECODER, 0, 1)] if manifest.steps.branches else [])]
        found = []
        for name, place, count in [*counts, *([(ENCODER, 0, 1)] if manifest.encoder else [])]:
            runtime, file, own = places[name]
            kernels = runtime.profile(file, own, threads, calls[name][place])
            found += [replace(kernel, milliseconds=count * kernel.milliseconds) for kernel in kernels]
        return found

    def plain_code(self, path: str, options: Options, threads: int | None) -> list[str]:
        """For a folder that onnxruntime-genai loads."""
        return [
            "import onnxruntime_genai as og",
            f"model = og.Model({str(Path(path).parent)!r})",
            "tokenizer, settings = og.Tokenizer(model), og.GeneratorParams(model)",
            "settings.set_search_options(max_length=64)",
            "generator = og.Generator(model, settings)",
            "generator.append_tokens(tokenizer.encode('The sky is'))",
            "while not generator.is_done():",
            "    generator.generate_next_token()",
            "print(tokenizer.decode(generator.get_sequence(0)))",
        ]
