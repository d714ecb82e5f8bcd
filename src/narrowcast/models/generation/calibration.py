"""Calibrating the graphs of a model that generates, each on the calls that the samples lead to."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack

import numpy as np

from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.data.drivers.script import text_name
from narrowcast.data.feeds import Feeds, OpenFile, Run
from narrowcast.quantization.statistics import Observation, Observer
from narrowcast.runtimes.generation.manifest import DECODER, ENCODER, Manifest
from narrowcast.runtimes.generation.pipeline import Pipeline, recorded
from narrowcast.runtimes.steps import ArrayDecoder

_BRANCH_STEPS = 8
_CACHE_TEXTS = 12


def observe_graphs(
    graphs: Mapping[str, OnnxNetwork],
    manifest: Manifest,
    cache: Sequence[str],
    feeds: Iterable[Feeds],
    count: int,
    open_file: OpenFile,
) -> dict[str, Observation]:
    """`cache` names the outputs that are observed too."""
    decoder, scripts = manifest.steps, list[Feeds]()
    with ExitStack() as stack:
        encoder = stack.enter_context(open_file(graphs[ENCODER].runnable)) if ENCODER in graphs else None
        calls: list[Feeds] = []
        run = stack.enter_context(open_file(graphs[DECODER].runnable)) if decoder.branches else lambda _: []
        pipeline = Pipeline(manifest, ArrayDecoder(decoder, recorded(run, calls)), encoder)

        def decoder_calls() -> Iterator[Feeds]:
            """One call shows the layers a whole text, unless later steps have layers of their own."""
            for script in feeds:
                scripts.append(script)
                tokens, context = script[text_name(script)], pipeline.encode(script)
                if not decoder.branches:
                    yield decoder.step(tokens, 0, {}, context)
                    continue
                steps, first = pipeline.start(context, tokens.size), max(tokens.size - _BRANCH_STEPS, 1)
                steps.feed(tokens[0, :first].tolist())
                if tokens.size > first:
                    steps.feed(tokens[0, first:].tolist())
                yield from calls
                calls.clear()

        found = graphs[DECODER].observe(decoder_calls(), count * (1 + _BRANCH_STEPS * decoder.branches), open_file)
    if ENCODER in graphs:
        found |= graphs[ENCODER].observe(map(pipeline.encoder_feed, scripts), count, open_file)
    if cache and ENCODER not in graphs:
        with open_file(graphs[DECODER].runnable) as run:
            found |= _observe_cache(run, manifest, cache, scripts[-_CACHE_TEXTS:])  # the long texts come last
    return found


def _observe_cache(
    run: Run, manifest: Manifest, cache: Sequence[str], scripts: Iterable[Feeds]
) -> dict[str, Observation]:
    decoder, observers = manifest.steps, {name: Observer() for name in cache}
    for script in scripts:
        for spec, output in zip(decoder.outputs, run(decoder.step(script[text_name(script)], 0, {}, {})), strict=True):
            if spec.name in observers:
                rows = np.moveaxis(output[0], 1, 0).reshape(output.shape[2], -1)
                observers[spec.name].add(
                    rows.min(axis=0), rows.max(axis=0), rows.sum(axis=0), len(rows), rows[-1:].copy()
                )
    return {name: seen for name, observer in observers.items() if (seen := observer.finish(None))}
