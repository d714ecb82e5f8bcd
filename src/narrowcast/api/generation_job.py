"""A call of `optimize` for a model that generates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from narrowcast.api.arguments import Candidates, Scoring, Serving
from narrowcast.api.job import Job
from narrowcast.data.drivers.decoder import TOKENS
from narrowcast.data.drivers.script import DECODER_TOKENS, KEPT, WITH_TEXT, timed_call
from narrowcast.data.feeds import Feeds
from narrowcast.data.generation_samples import GenerationReader
from narrowcast.data.samples import SampleReader, Samples
from narrowcast.data.spread import spread
from narrowcast.errors import InputError
from narrowcast.models.generation.opening import GeneratingModel, may_generate, open_generating
from narrowcast.models.generation.quantizer import GenerationQuantizer
from narrowcast.models.model import Examples, ModelSource, model_name
from narrowcast.progress import Clock
from narrowcast.report.generation import describe_generation
from narrowcast.runtimes.context import Context
from narrowcast.runtimes.generation.manifest import DECODER, ENCODER
from narrowcast.runtimes.generation.runtime import generating
from narrowcast.runtimes.target import Target
from narrowcast.search.base import Search
from narrowcast.search.generation import GenerationSearch, Graphs
from narrowcast.search.outcome import Outcome
from narrowcast.store.report import GenerationRecord
from narrowcast.store.workdir import Workdir
from narrowcast.tasks.language_modelling import LanguageModelling

# A chat reads about as much as it writes. So many tokens are in the cache, so many are read, and so many written.
_TIMED_CONTEXT, _TIMED_PROMPT, _TIMED_STEPS = 512, 8, 8
_TIMED_SOURCES = 2


def open_if_generating(
    source: ModelSource,
    context: Context,
    examples: Examples,
    candidates: Candidates,
    scoring: Scoring,
    asked: list[str],
) -> tuple[GeneratingModel | None, list[str]]:
    """With notes. `asked` are the flags given that only a single graph can take."""
    name = model_name(source)
    if name is None or (candidates.plan and not candidates.plan[0].generates) or candidates.policy.at_face_value:
        return None, []
    others = [t.name for t in candidates.targets if t.on_request or t.capabilities.reads != "onnx"]
    asked = [*asked, *(f"--target {target}" for target in others)]
    if not (candidates.plan or may_generate(name, scoring.metric)):
        return None, []
    if asked and (candidates.plan or scoring.labels == "transcripts"):
        raise InputError(f"A model that generates is run one text at a time on the CPU. Leave out {asked[0]}.")
    if asked:
        return None, [f"With {asked[0]}, the result is one graph, and does not generate."]
    if (model := open_generating(name, context, examples.options)) or name.endswith(".onnx"):
        return model, []
    return None, [f"{name} has neither an export with a KV cache nor safetensors, so the result does not generate."]


class GenerationJob(Job):
    model: GeneratingModel
    quantizer_class = GenerationQuantizer

    def __init__(self, model: GeneratingModel, candidates: Candidates, scoring: Scoring, work: Workdir) -> None:
        takes_text = model.network.inputs[0].name == TOKENS
        fitting = {"next tokens": model.network.is_causal, "transcripts": not takes_text, "given": not scoring.metric}
        if not fitting[scoring.labels]:
            fix = "Use perplexity" if model.network.is_causal else "Leave it out" if takes_text else "Use wer"
            raise InputError(f"The metric {scoring.metric} does not fit what {model.name} generates. {fix}.")
        plan = candidates.plan and (*candidates.plan[:2], generating(candidates.plan[2]))
        candidates = replace(candidates, targets=list(map(generating, candidates.targets)), plan=plan)
        super().__init__(model, candidates, replace(scoring, output_kinds={"logits": LanguageModelling.name}), work)

    @property
    def _float_targets(self) -> Sequence[Target]:
        return self.model.cpu_targets

    def _typical_call(self, samples: Samples, serving: Serving) -> Feeds:
        network = self.model.network
        if not network.is_causal:
            return _timed_whole(samples[samples.median].feeds)
        kept = min(_TIMED_CONTEXT, (network.manifest.context_length or 0) // 2)
        text = np.concatenate([samples[index].feeds[TOKENS] for index in samples.search], axis=1)
        return timed_call({TOKENS: text}, kept, min(_TIMED_PROMPT, kept // 2), min(_TIMED_STEPS, kept // 2))

    def _add_probes(self, samples: Samples, reader: SampleReader, serving: Serving) -> None:
        assert isinstance(reader, GenerationReader)
        reader.add_long_texts(samples)

    def _spread_calls(self, samples: Samples, serving: Serving) -> None:
        if not self.model.network.is_causal:
            lengths = [(samples[index].feeds[DECODER_TOKENS].size, 0) for index in range(len(samples))]
            self.testbed.spread = [_timed_whole(samples[index].feeds) for index in spread(lengths, _TIMED_SOURCES)]

    def run(self, clock: Clock) -> Outcome:
        self.rank_layers = None  # for the report, it would take a whole text for each layer
        return super().run(clock)

    def _search(self) -> Search:
        assert self.evaluator is not None
        return GenerationSearch(
            self.testbed, self.evaluator, self._goal, self._baseline, self._sample_seconds, self._graphs
        )

    def _graphs(self) -> Graphs:
        network = self.model.network
        encoder = None if network.is_causal else network.layer_names(ENCODER)
        return Graphs(network.layer_names(DECODER), encoder, network.abilities)

    def describe_generation(self, outcome: Outcome) -> GenerationRecord:
        samples = self.evaluator.comparison.samples if self.evaluator else None
        return describe_generation(self.model.network, self.testbed, outcome, samples)


def _timed_whole(feeds: Feeds) -> Feeds:
    """The encoder, and then each step of the float model's own text."""
    return {name: array for name, array in feeds.items() if name != WITH_TEXT} | {KEPT: np.array(0)}
