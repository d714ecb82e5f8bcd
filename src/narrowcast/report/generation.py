"""The report's part on generating: the graphs, the speeds in tokens a second, and a few texts side by side."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial

import numpy as np

from narrowcast.data.drivers.decoder import TOKENS
from narrowcast.data.drivers.prompts import Prompts
from narrowcast.data.drivers.script import WITH_TEXT, timed_call
from narrowcast.data.feeds import Feeds
from narrowcast.data.generation_samples import LONG_CONTEXT
from narrowcast.data.hub import TOKENIZER
from narrowcast.data.samples import Samples
from narrowcast.errors import TrialError
from narrowcast.measure.timing import time_interleaved
from narrowcast.models.generation.graph_set import GraphSet
from narrowcast.progress import OutOfTime
from narrowcast.runtimes.generation.manifest import GENAI_CONFIG, Manifest
from narrowcast.runtimes.runner import Borrowed, Runner
from narrowcast.search.outcome import Outcome
from narrowcast.search.testbed import Testbed
from narrowcast.search.trial import Trial
from narrowcast.store.report import GeneratedText, GenerationRecord, Speed

Generate = Callable[[Runner], str]
_SHORT_CONTEXT, _STEPS = 128, 8
_AFTER_ENCODER = (8, 256)
_EXAMPLES, _EXAMPLE_PROMPT, _EXAMPLE_TOKENS = 3, 24, 32


def describe_generation(
    network: GraphSet, testbed: Testbed, outcome: Outcome, samples: Samples | None
) -> GenerationRecord:
    manifest = Manifest.read(testbed.launches[outcome.winner].file)
    record = GenerationRecord(
        source="text" if network.inputs[0].name == TOKENS else "sound",
        plain_reason=network.plain_reason,
        encoder_target=manifest.encoder.target if manifest.encoder else None,
        loads_in_genai=GENAI_CONFIG in manifest.files,
    )
    if samples is None or outcome.ending in ("interrupted", "out of time"):
        return record
    trials = dict.fromkeys([outcome.baseline, outcome.winner])
    try:
        with testbed.context.progress.stage("Generating for the report"), ExitStack() as stack:
            runners = {trial: stack.enter_context(testbed.open(trial)) for trial in trials}
            record.speeds = list(_measure_speeds(runners, outcome, manifest, samples, testbed.context.threads))
            if TOKENIZER in manifest.files:
                prompts = Prompts(network.source.parent)
                for index in (samples.held_out or samples.search)[:_EXAMPLES]:
                    source, generate = _example(samples[index].feeds, index, prompts, network.is_causal)
                    texts = {trial: generate(runner) for trial, runner in runners.items()}
                    own, result = texts[outcome.baseline], texts[outcome.winner]
                    record.examples.append(GeneratedText(source=source, float_text=own, text=result))
    except OutOfTime:
        outcome.warnings.append("The time limit came before all of the report's speeds and texts were made.")
    except KeyboardInterrupt:
        outcome.ending = "interrupted"
    except TrialError as error:
        outcome.warnings.append(f"Generating for the report failed: {error}")
    return record


def _measure_speeds(
    runners: Mapping[Trial, Runner], outcome: Outcome, manifest: Manifest, samples: Samples, threads: int | None
) -> Iterator[Speed]:
    feeds, room = samples[samples.median].feeds, (manifest.context_length or LONG_CONTEXT) - _STEPS
    if manifest.encoder is None:
        contexts, prompt = (_SHORT_CONTEXT, LONG_CONTEXT), min(_SHORT_CONTEXT, room)
        calls = [("prompt", 0, prompt, timed_call(feeds, 0, prompt, 0))]
    else:
        contexts, calls = _AFTER_ENCODER, [("encoder", 0, 0, timed_call(feeds, 0, 1, 0))]
    for context in sorted({min(context, room) for context in contexts if room > 0}):
        calls.append(("decode", context, _STEPS, timed_call(feeds, context, 1, _STEPS - 1)))
    for stage, context, tokens, call in calls:
        openers = {trial: partial(Borrowed, runner) for trial, runner in runners.items()}
        if (timings := time_interleaved(openers, call, 0.0, threads=threads)).failures:
            raise TrialError(" ".join(timings.failures.values()))
        own, result = (timings.latency(trial).value for trial in (outcome.baseline, outcome.winner))
        yield Speed(stage=stage, context=context, tokens=tokens, ms=result, float_ms=own)


def _example(feeds: Feeds, index: int, prompts: Prompts, is_causal: bool) -> tuple[str, Generate]:
    if TOKENS not in feeds:
        return f"Clip {index + 1}", lambda runner: runner({**feeds, WITH_TEXT: np.array(True)})[1].item().strip()
    source = prompts.decode(feeds[TOKENS][0, : _EXAMPLE_PROMPT if is_causal else None].tolist())
    return source, lambda runner: runner.generate(source, _EXAMPLE_TOKENS, raw=True) if source.strip() else ""
