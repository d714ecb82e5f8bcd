"""One call of `optimize`, from its opened model to its outcome."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from narrowcast.api.arguments import Candidates, Scoring, Serving
from narrowcast.api.identity import job_identity, samples_digest
from narrowcast.data.drivers.decoder import Decoder
from narrowcast.data.drivers.decoding import RunnableGraph
from narrowcast.data.feeds import Feeds
from narrowcast.data.options import DataOptions
from narrowcast.data.probes import Prober
from narrowcast.data.samples import Data, SampleReader, Samples, call_size
from narrowcast.data.serving import serving_feed
from narrowcast.data.spread import served_calls
from narrowcast.errors import InputError, require_one_of
from narrowcast.measure.comparison import Comparison
from narrowcast.measure.evaluator import Evaluator
from narrowcast.models.model import Model
from narrowcast.progress import Clock
from narrowcast.quantization.fixed_shapes import fit_shapes
from narrowcast.quantization.quantizer import Quantizer
from narrowcast.report.evidence import RankLayers
from narrowcast.report.sensitivity import rank_layers
from narrowcast.runtimes.target import Target
from narrowcast.search.base import Search
from narrowcast.search.candidates import add_original, analysis_target, open_baseline
from narrowcast.search.cluster_scoring import ClusterScoring
from narrowcast.search.data_dependent import leave_out_bad_samples, spread_by_time
from narrowcast.search.loop import QueueSearch
from narrowcast.search.outcome import Goal, Outcome
from narrowcast.search.recipes import filter_by_pins, gather_recipes
from narrowcast.search.replay import Replay
from narrowcast.search.testbed import Testbed
from narrowcast.search.trial import Trial
from narrowcast.store.journal import Journal
from narrowcast.store.report import GenerationRecord
from narrowcast.store.workdir import Workdir
from narrowcast.tasks.registry import METRICS


class Job:
    model: Model[Any]
    testbed: Testbed
    _baseline: Trial
    quantizer_class: ClassVar[type[Quantizer]] = Quantizer

    def __init__(self, model: Model[Any], candidates: Candidates, scoring: Scoring, work: Workdir) -> None:
        self.model, self.candidates, self.scoring, self._work = model, candidates, scoring, work
        self.targets, self.notes = candidates.targets, list(model.notes)
        self.quantizer = self.quantizer_class(model.network, candidates.rules, candidates.objective.for_size)
        self.evaluator: Evaluator | None = None
        self.reader: SampleReader | None = None
        self.data_sha256: str | None = None
        self.rank_layers: RankLayers | None = None
        for output in scoring.output_kinds:
            require_one_of("output", output, [spec.name for spec in model.network.outputs])
        self._replay = None
        if candidates.plan:
            stored, file, target = candidates.plan
            self._replay = Replay.read(stored, file, self.quantizer, target)
            given = self.targets if candidates.targets_given else None
            self._replay.check_agrees(given, candidates.families, candidates.portable)
            self.targets = [target] if target.on_request else self.targets

    def prepare_without_data(self) -> None:
        assert self._replay is not None
        self.testbed = Testbed(self.quantizer, {}, self.model.context, self._work.journal(None))
        baseline = add_original(self.testbed, self._replay.target)
        assert baseline is not None
        self._baseline = baseline

    def prepare(self, data: Data, options: DataOptions, serving: Serving, cluster: ClusterScoring | None) -> None:
        """Read the samples, open the float model, and make the samples that stand for other lengths and batches."""
        model, network, scoring, policy = self.model, self.model.network, self.scoring, self.candidates.policy
        self.reader = reader = model.reader(
            data, options, shapes=serving.input_dims, labels=scoring.labels, task=scoring.task_to_read
        )
        samples = self._read_samples(reader, options)
        self.notes += leave_out_bad_samples(samples, network)
        timed = self._typical_call(samples, serving)
        fit_shapes(network, [target.capabilities for target in self.targets], samples, timed)
        offers = (
            []
            if self._replay
            else gather_recipes(self.targets, self.candidates.families, self.candidates.portable, policy)
        )
        offers, ruled_out = filter_by_pins(offers, self.candidates.rules, network)
        self.notes += ruled_out

        self.testbed = testbed = Testbed(self.quantizer, timed, model.context, self._journal(samples, timed), cluster)
        progress = model.context.progress
        with progress.stage("Loading the float model"):
            self._baseline, self._sample_seconds = open_baseline(testbed, self._float_targets, samples)
            analyst = analysis_target(testbed, model.cpu_targets[0], self._baseline)
        open_float = partial(testbed.open, self._baseline)
        if not policy.at_face_value:
            with progress.stage("Making the longer inputs, batches and streams"):
                self._add_probes(samples, reader, serving)
        self._spread_calls(samples, serving)
        self.notes += reader.notes
        if samples.labelled and not (scoring.metric or scoring.evaluate):
            self.notes.append("The data has labels, but no metric was named, so they were not used.")

        metric, file = METRICS.get(scoring.metric or ""), model.context.scratch / "outputs"
        anywhere = partial(testbed.open_anywhere, self._baseline)
        comparison = Comparison(
            samples, network.outputs, open_float, scoring.output_kinds, metric, file, progress, anywhere
        )
        if not policy.at_face_value:
            scoring.settle_task(comparison, network.inputs, reader)
        self.evaluator = Evaluator(
            comparison, scoring.budget, scoring.evaluate, scoring.higher_is_better, metric, progress
        )
        self._goal = Goal(offers, analyst, self.candidates.objective, policy, reader.synthetic)
        self.rank_layers = None if policy.at_face_value else partial(rank_layers, analyst, self._sample_seconds)

    def run(self, clock: Clock) -> Outcome:
        """The time limit starts to bind here: without the float model there would be no result at all."""
        stage = self.model.context.progress.stage
        if self._replay:
            if math.isfinite(clock.limit):
                self.notes.append("A plan is not searched for, so the time limit was not used.")
            with stage("Replaying the plan"):
                outcome = self._replay.run(self.testbed, self.evaluator, self._baseline)
        else:
            self.testbed.context = replace(self.testbed.context, clock=clock)
            with stage("Searching"):
                outcome = self._search().run()
        cluster = self.testbed.cluster
        outcome.warnings = [*self.notes, *outcome.warnings, *(cluster.warnings if cluster else ())]
        return outcome

    def describe_generation(self, outcome: Outcome) -> GenerationRecord | None:
        return None

    @property
    def _float_targets(self) -> Sequence[Target]:
        return self.targets

    def _search(self) -> Search:
        assert self.evaluator is not None
        return QueueSearch(self.testbed, self.evaluator, self._goal, self._baseline, self._sample_seconds)

    def _typical_call(self, samples: Samples, serving: Serving) -> Feeds:
        network = self.model.network
        return serving_feed(
            samples.typical(), network.inputs, self._batch(serving), serving.input_dims, network.outputs
        )

    def _add_probes(self, samples: Samples, reader: SampleReader, serving: Serving) -> None:
        network = self.model.network
        graph = RunnableGraph(network.inputs, network.outputs, partial(self.testbed.open, self._baseline))
        with ExitStack() as runners:
            prober = Prober(samples, graph, self._sample_seconds, runners)
            prober.add_state(serving.state)
            prober.add_lengths(reader)
            prober.add_serving_shape(self.testbed.feeds)

    def _read_samples(self, reader: SampleReader, options: DataOptions) -> Samples:
        context, metric = self.model.context, self.scoring.metric
        if reader.synthetic and metric:
            raise InputError(f"Random data has no labels, so it has no {metric}. Give real data, or no metric.")
        with context.progress.stage("Reading the samples"):
            samples = Samples(reader, context.scratch / "samples", holds_out=not self.candidates.policy.at_face_value)
        self.scoring.check_samples(samples, reader, options.get("labels"))
        return samples

    def _spread_calls(self, samples: Samples, serving: Serving) -> None:
        """After the probes, which find out whether samples can share a batch."""
        testbed, network = self.testbed, self.model.network
        if serving.input_dims or Decoder.of(network.inputs, network.outputs):
            return
        seconds = self._sample_seconds * call_size(testbed.feeds)[0] / max(samples.sizes[samples.median][0], 1)
        testbed.spread = served_calls(samples, network.inputs, self._batch(serving), seconds)
        if testbed.spread and samples.stacker:  # a batch is as long as its longest sample, and not as the typical one
            testbed.feeds = sorted(testbed.spread, key=call_size)[len(testbed.spread) // 2]
        serve = partial(serving_feed, inputs=network.inputs, batch=self._batch(serving), shapes={})
        spread_by_time(testbed, self._baseline, samples, seconds, serve)

    def _batch(self, serving: Serving) -> int | None:
        is_free = any(spec.shape and not spec.fixed(0) for spec in self.model.network.inputs)
        is_free &= all(target.capabilities.shapes == "free" for target in self.targets)
        return serving.batch or (self.candidates.objective.batch if is_free and not serving.input_dims else None)

    def _journal(self, samples: Samples, timed: Feeds) -> Journal:
        self.data_sha256 = samples_digest(samples)
        if self._work.folder is None or self._replay:
            return self._work.journal(None)
        scoring, targets = self.scoring, [*self.targets, self.model.cpu_targets[0]]
        settings = {
            "threads": self.model.context.threads,
            "metric": scoring.metric,
            "output_kinds": dict(scoring.output_kinds),
        }
        return self._work.journal(job_identity(self.model.network.sha256, self.data_sha256, timed, targets, settings))
