"""Sharding, pipelining and replicating a model by a strategy."""

from __future__ import annotations

import itertools
import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from narrowcast.backends.onnx.io.files import read_model
from narrowcast.backends.onnx.passes.static import fix_shapes
from narrowcast.backends.onnx.pipeline import run_passes
from narrowcast.data.feeds import Feeds
from narrowcast.data.options import DataOptions
from narrowcast.data.readers.arrays import as_array
from narrowcast.data.samples import Generated, Samples
from narrowcast.data.serving import rows_in, serving_feed
from narrowcast.errors import InputError, TrialError, brief
from narrowcast.formats.format import F16, F32
from narrowcast.models.artifact import Artifact, GeneratingArtifact, is_saved, open_artifact
from narrowcast.models.model import open_model
from narrowcast.progress import Progress
from narrowcast.quantization.fixed_shapes import fit_shapes
from narrowcast.quantization.passes import Pass
from narrowcast.report.summary import describe_host, untried
from narrowcast.runtimes.context import Context
from narrowcast.runtimes.registry import find_targets
from narrowcast.runtimes.target import Target
from narrowcast.runtimes.workers.remote import Launch
from narrowcast.store.folder import DEPLOYMENT, REPORT, read_stored, staged, without_users_own
from narrowcast.store.report import Report
from narrowcast.tools.deploy import abilities
from narrowcast.tools.deploy.artifact import CompiledArtifact
from narrowcast.tools.deploy.deployment import (
    CompiledReport,
    Deployment,
    Port,
    check_deployment_folder,
    write_deployment,
)
from narrowcast.tools.deploy.devices import Device, LocalSite, devices_here, occupy, with_half_partials
from narrowcast.tools.deploy.precision import (
    Typed,
    convert_precision,
    parse_precision,
    rewrite_in_float,
    write_unchanged,
)
from narrowcast.tools.deploy.rehearsal import rehearse
from narrowcast.tools.deploy.runner import DeployedRunner
from narrowcast.tools.deploy.sharding import Sharding
from narrowcast.tools.deploy.source import Log, MicroBatch, explain_run_failure, forward_network, micro_batch
from narrowcast.tools.deploy.strategy import Strategy, read_strategy
from narrowcast.tools.deploy.verdict import Verdict, check_verdict, keep_full_micro_batches, reference_outputs
from narrowcast.tools.deploy.view import prediction_json, stages_json
from narrowcast.tools.verify.agreement import Tolerance, tensor_error

_GENERATED_SAMPLES = 8


def compile(
    model: str,
    strategy_file: Path,
    folder: Path | None,
    *,
    target: str | None = None,
    data: str | None = None,
    input_dims: Mapping[str, Sequence[int]] = {},
    op_libraries: Sequence[Path] = (),
    explain: bool = False,
    shown: Progress | None = None,
    data_options: DataOptions | None = None,
) -> dict[str, Any]:
    """Write the deployment to `folder`, if there is one, and return its report. docs/deploy.md has the rest."""
    strategy, warnings = read_strategy(strategy_file)
    result, log, shown = _open_saved_result(model, target, strategy), Log(warnings), shown or Progress()
    saved = read_stored(Report, result.folder / REPORT) if result else None
    chosen = find_targets(saved.target if saved else target, [*strategy.libraries, *op_libraries])[0]
    if chosen.capabilities.reads != "onnx":
        raise InputError(f"compile cuts ONNX graphs, which {chosen.name} does not run. Choose another target.")
    warnings += abilities.check_devices(strategy, chosen, explain)
    rules = parse_precision(strategy.precision, chosen, data is not None)
    carried = result.tokenizer_files() if result else {}
    if folder:
        carried = without_users_own(folder, carried)
        check_deployment_folder(folder, [strategy_file], carried)
    beside = Path(tempfile.gettempdir()) if folder is None else folder if folder.exists() else folder.absolute().parent
    with staged(beside) as scratch, _as_input_errors(), ExitStack() as held:
        scratch.mkdir()
        source = open_model(
            result.file if result else model, Context(scratch, chosen.runtime.libraries, progress=shown)
        )
        if folder:
            check_deployment_folder(folder, source.network.source_files)
        network = forward_network(source.network.source, strategy.custom_ops, scratch / "forward", log)
        origin, earlier = (result.origin, result.preparation) if result else (model, None)
        source = replace(source, network=network, name=origin)  # which lets go of one copy of the weights

        given = Generated(_GENERATED_SAMPLES if saved else 1, shapes=input_dims) if data is None else data
        reader = source.reader(given, data_options or {}, shapes=input_dims, earlier=earlier)
        samples = Samples(reader, scratch / "samples")
        feeds = serving_feed(samples.typical(), network.inputs, None, input_dims, network.outputs)
        warnings += reader.notes if data else []
        fit_shapes(network, [chosen.capabilities], samples, feeds)

        plain, batch = Typed.of(network, chosen, saved), MicroBatch(feeds)
        if size := strategy.micro_batch_size:
            with shown.stage("Checking that the rows are independent"):
                batch = micro_batch(network, plain.whole(), samples, feeds, size, Tolerance(plain.formats), log)
        with shown.stage("Rewriting the graph"):
            if rules and (rules.formats != {F32} or network.has_halves):
                calibration = None if data is None else partial(source.calibration, samples, reader)
                typed = reference = convert_precision(network, plain, rules, calibration, strategy.patterns)
            elif saved or plain.formats:
                typed, reference = replace(plain, file=write_unchanged(network)), plain
            else:
                typed, reference = rewrite_in_float(network, plain, strategy.patterns, scratch), plain
        warnings += [*typed.warnings, *_note_idle_patterns(strategy, log, chosen)]
        inputs = [Port.of(spec, batch.input_axes.get(spec.name)) for spec in network.inputs]
        outputs = [Port.of(spec, batch.output_axes.get(spec.name)) for spec in network.outputs]
        generated, preparation = reader.synthetic, reader.preparation
        calibration = None
        del network, source, reader

        here = devices_here(chosen, strategy.devices, strategy.cores_per_device)
        devices = held.enter_context(occupy(here[: strategy.devices_needed], strategy.devices))
        with shown.stage("Cutting and timing the stages"):
            cutting = _Cutting(strategy, typed, batch, inputs, outputs, devices, log, explain)
            cutting.cut(reference, scratch)
        verdict = None
        if saved:
            with shown.stage("Comparing with the result"):
                steps = (step for index in (*samples.held_out, *samples.search) for step in samples[index].steps())
                verdict = cutting.compare_with_result(saved, steps, generated)
            warnings += [verdict.conclusion] if verdict.status == "unchecked" else []
        if explain:
            with shown.stage("Rehearsing"):
                cutting.rehearse()
        report = cutting.report(
            model=model,
            origin=origin,
            files=list(carried),
            preparation=preparation,
            devices_here=len(here),
            result_verdict=asdict(verdict) if verdict else None,
        )
        if folder:
            write_deployment(folder, cutting.sharding.built.folder, cutting.deployment, report, carried)
    return report.model_dump()


def _open_saved_result(model: str, target: str | None, strategy: Strategy) -> Artifact | None:
    """If `model` is a folder that `optimize` wrote."""
    if not is_saved(model):
        return None
    if isinstance(result := open_artifact(Path(model)), CompiledArtifact):
        raise InputError(f"{model} is compiled already. Give the model that it was made from.")
    if isinstance(result, GeneratingArtifact):
        raise InputError(f"{model} holds {result.holds}, and `compile` takes one graph. Give an ONNX file.")
    if target not in (None, result.saved.target):
        raise InputError(f"{model} was optimized for {result.saved.target}, not {target}. Leave --target out.")
    if strategy.precision:
        raise InputError(f"`optimize` chose the precision of {model}. Leave it out of the strategy.")
    return result


@contextmanager
def _as_input_errors() -> Iterator[None]:
    try:
        yield
    except TrialError as error:
        if isinstance(error.__cause__, InputError):  # a pass refused
            raise error.__cause__ from None
        raise InputError(f"The model cannot be compiled: {error} Check it with onnx.checker.") from error


def _note_idle_patterns(strategy: Strategy, log: Log, target: Target) -> list[str]:
    ran, fused = {step.name for step in log.trace}, {step.name for step in log.trace if step.changes}
    warnings = []
    for name, on in strategy.patterns.items():
        if on and name not in ran:
            why = f"{target.name} does not apply it to a model of this precision"
            warnings.append(f"The pattern {name} has no effect: {why}.")
        elif on and name.startswith("fuse_") and name not in fused:
            warnings.append(f"The pattern {name} has no effect: nothing in the model matches it.")
        elif not on and name in ("fuse_gelu", "fuse_layer_norm"):
            warnings.append(f"{name} is off in the files, but {target.name} may still fuse those ops as it loads them.")
    return warnings


@dataclass
class _Cutting:
    """The passes from the typed graph to the deployment."""

    strategy: Strategy
    typed: Typed
    batch: MicroBatch
    inputs: list[Port]
    outputs: list[Port]
    devices: Sequence[Device]
    log: Log
    explain: bool
    _rehearsed: float | None = None

    def cut(self, reference: Typed, scratch: Path) -> None:
        """The stages must give the outputs of `reference`."""
        strategy, typed, batch, log = self.strategy, self.typed, self.batch, self.log
        target = typed.target
        with explain_run_failure(whole := reference.whole()):
            runner = whole.open()
            self._wanted, self._again = runner(batch.feeds), runner(batch.feeds)
            del runner
        self._half_partials, warnings = abilities.half_partials(strategy, target, F16 in typed.formats)
        log.warnings.extend([*warnings, *abilities.cache_warnings(strategy, target, typed.options)])
        log.warnings.extend([] if target.capabilities.stand_in is None else [untried(target)])
        launch = replace(typed.launch(), target=(self._half_partials and with_half_partials(target)) or target)
        memory, devices = abilities.memory_limit(strategy, target), self.devices or [Device()]
        self.sharding = Sharding(launch, typed.whole(), devices, batch.feeds, strategy.num_devices, memory, scratch)
        model = read_model(typed.file)
        if size := strategy.micro_batch_size:
            ranks = {name: range(batch.feeds[name].ndim) for name in batch.input_axes}
            fix_shapes(
                model, {n: [size if a == axis else None for a in ranks[n]] for n, axis in batch.input_axes.items()}
            )
        passes = [
            Pass("infer_shapes", self.sharding.infer_shapes),
            Pass("shard", partial(self.sharding.shard, timed=self.explain)),
            Pass("plan_buffers", self.sharding.plan_buffers),
            Pass("build_engines", self.sharding.build_engines),
            Pass("wrap_runner", self.wrap_runner),
        ]
        run_passes(model, passes, log.record)

    def wrap_runner(self, model: ir.Model) -> None:
        strategy, self._error = self.strategy, self._check_stages()
        self.deployment = Deployment(
            inputs=self.inputs,
            outputs=self.outputs,
            stages=self.sharding.stages,
            formats=sorted(map(str, self.typed.formats)),
            micro_batch_size=strategy.micro_batch_size,
            replicas=strategy.replicas,
            in_flight=strategy.in_flight,
            queued=strategy.queued,
            devices=strategy.devices,
            cores_per_device=strategy.cores_per_device,
            half_partials=self._half_partials,
            cache_dir=strategy.cache_dir,
            cache_key=strategy.digest,
        )

    def _check_stages(self) -> float | None:
        """Of the stages against the whole, on the sample. None if the whole does not agree with itself."""
        # Some devices compute f32 in fewer bits than the CPU that stands in for them.
        limit = Tolerance(self.typed.formats | (set() if self.typed.target.capabilities.on_cpu else {F16})).default
        errors = []
        for port, wanted, again in zip(self.outputs, self._wanted, self._again, strict=True):
            got = self.sharding.built.tensors[port.name]
            if tensor_error(as_array(wanted), as_array(again)) > limit:
                self.log.warnings.append(f"{port.name} is random, so the stages could not be checked on it.")
                continue
            errors.append(error := tensor_error(as_array(wanted), as_array(got)))
            if error > limit:
                raise InputError(
                    f"The stages do not give the model's {port.name!r}: their error is {error:.3g}, and {limit:.3g} is "
                    "allowed. Switch patterns off, or choose another target."
                )
        return max(errors, default=None)

    def compare_with_result(self, saved: Report, feeds: Iterable[Feeds], generated: bool) -> Verdict:
        """Through the deployment's own Runner, so that splitting a batch counts as well as cutting the graph."""
        stages, devices = len(self.deployment.stages), self.devices or [Device()]
        if stages > 1 and self.sharding.launch.options != self.typed.options:
            return Verdict.unchecked("this CPU cannot run it as it was scored. Compile it on one that can.")
        site = LocalSite(self._stage_launches(), list(itertools.islice(itertools.cycle(devices), stages)))
        try:
            with devices[0].open(self.typed.launch()) as whole:
                references = reference_outputs(whole, feeds)
            if self.batch.shares_scales and (size := self.strategy.micro_batch_size):
                references = keep_full_micro_batches(references, self.batch.input_axes, size)
            if not references:
                return Verdict.unchecked("too few samples have one shape to fill a micro-batch. Give more --data.")
            given, wanted = zip(*references, strict=True)
            with DeployedRunner(self.deployment.model_copy(update={"replicas": 1}), site) as runner:
                got = [list(map(as_array, outputs)) for outputs in runner.stream(given)]
        except (TrialError, InputError) as error:  # the uncut model may be too large for one device
            return Verdict.unchecked(f"the two could not be compared here ({brief(error, 200)}).")
        return check_verdict(saved, [port.spec for port in self.outputs], wanted, got, generated)

    def _stage_launches(self) -> list[Launch]:
        folder = self.sharding.built.folder
        return [replace(self.sharding.launch, file=folder / stage.file) for stage in self.deployment.stages]

    def rehearse(self) -> None:
        strategy, built = self.strategy, self.sharding.built
        if len(self.devices) < strategy.devices_needed:
            return
        site = LocalSite(self._stage_launches(), self.devices)
        expected = built.period(strategy.pipelining, strategy.replicas)
        try:
            self._rehearsed = rehearse(self.deployment, site, self.batch.feeds, expected)
        except TrialError as error:  # it may be meant for a machine with more memory
            self.log.warnings.append(f"The whole deployment could not be run here: {error}")

    def report(self, **rest: Any) -> CompiledReport:
        strategy, typed, feeds = self.strategy, self.typed, self.batch.feeds
        rows = strategy.micro_batch_size or rows_in(feeds)
        return CompiledReport(
            target=typed.target.name,
            file=DEPLOYMENT,
            runtime_options=dict(typed.options),
            cpu_features=list(typed.cpu_features),
            outputs=[port.name for port in self.outputs],
            op_libraries=list(map(str, typed.target.runtime.libraries)),
            strategy=strategy.model_dump(mode="json"),
            timed_shapes={name: list(array.shape) for name, array in feeds.items()},
            stages=stages_json(self.sharding.built),
            memory_limit_bytes=None if math.isinf(self.sharding.memory) else int(self.sharding.memory),
            normalized_error=self._error,
            prediction=prediction_json(self.sharding, strategy, rows, self.explain, self._rehearsed),
            warnings=list(dict.fromkeys(self.log.warnings)),
            host=describe_host([typed.target]),
            trace=list(map(asdict, self.log.trace)),
            **rest,
        )
