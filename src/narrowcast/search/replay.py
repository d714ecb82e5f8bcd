"""Building a saved plan, which its user may have edited, without searching."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.errors import InputError, TrialError, require_one_of
from narrowcast.formats.format import F32, UINT8
from narrowcast.measure.evaluator import Evaluator
from narrowcast.quantization.fixed_shapes import fit_shapes, without_shapes
from narrowcast.quantization.layer import INPUT, WEIGHT, Layer
from narrowcast.quantization.network import Network
from narrowcast.quantization.plan import AWQ, CORRECT_BIAS, GPTQ, Plan
from narrowcast.quantization.recipe import family_of
from narrowcast.quantization.statistics import Statistics
from narrowcast.quantization.validation import settled
from narrowcast.report.summary import relied_on
from narrowcast.runtimes.registry import OpLibraries, find_target
from narrowcast.runtimes.target import BF16, VNNI, Target
from narrowcast.search.candidates import check_layers
from narrowcast.search.checks import score_float
from narrowcast.search.outcome import Outcome
from narrowcast.search.testbed import Testbed
from narrowcast.store.folder import PLAN
from narrowcast.store.plan_file import read_plan
from narrowcast.store.trial import Trial

_TIMING_SECONDS = 4.0


@dataclass(frozen=True)
class Replay:
    """A plan that has been checked against its model and its target."""

    target: Target
    plan: Plan
    statistics: Statistics
    layers: Sequence[Layer]
    notes: list[str]

    @classmethod
    def read(
        cls, path: Path, network: Network, model_digest: str, op_libraries: OpLibraries, cross: bool = False
    ) -> Replay:
        file = path / PLAN if path.is_dir() else path
        name, plan, statistics = read_plan(file, model_digest)
        try:
            target = find_target(name, op_libraries, cross)
            plan, shapes = without_shapes(plan, target)
            _check_for_target(plan, target)
            fit_shapes(network, [target], None, saved=shapes)
            plan = replace(plan, options=tuple({**target.float_options, **dict(plan.options)}.items()))
            if plan.form == "original" and not plan.choices:  # the model may be one that cannot be prepared
                return cls(target, plan, statistics, [], [])
            layers = network.layers()
            in_file = {r.floats for r in target.recipes(frozenset({VNNI, BF16})) if r.floats_by_layer} - {F32}
            ops = network.op_names() if in_file and isinstance(network, OnnxNetwork) else ()
            plan, notes = settled(plan, layers, in_file, ops)
            check_layers(plan, layers, target)
            _check_recurrent(plan, layers, target)
            _check_statistics(plan, statistics, layers, network)
        except InputError as error:
            raise InputError(f"{file}: {error}") from error
        except TrialError as error:
            raise InputError(f"The model cannot be prepared for a plan: {error} Check it with onnx.checker.") from error
        return cls(target, plan, statistics, layers, notes)

    def check_agrees(self, targets: Sequence[Target] | None, families: Collection[str] | None, portable: bool) -> None:
        """With what else the user asked for."""
        fix = "Leave that out, or edit the plan."
        if targets is not None and self.target.name not in [target.name for target in targets]:
            raise InputError(f"The plan is for {self.target.name}, which is not among the targets given. {fix}")
        if families is not None and self._family not in (*families, "original"):
            raise InputError(f"The plan follows the recipe {self._family}, which is not among those given. {fix}")
        if portable and (features := self._relied_on):
            raise InputError(f"The plan relies on the CPU feature {features[0]}, so it cannot be portable. {fix}")

    @property
    def _relied_on(self) -> list[str]:
        return relied_on(self.plan, self.layers) if self.target.on_cpu else []

    @property
    def _family(self) -> str:
        if self.plan.form == "float":
            return str(next(iter(self.plan.formats), self.plan.runtime_floats))
        products = {layer.name for layer in self.layers if layer.kind == "matmul"}
        named = {
            family_of(self.plan.at(layer.name, INPUT).format, self.plan.at(layer.name, WEIGHT).format)
            for layer in self.layers
            if layer.kind != "embedding" and self.plan.at(layer.name, WEIGHT).format.is_scaled
        }
        if named and None not in named:
            return min(filter(None, named))  # a repaired w4 plan also holds w8 layers
        dynamic = any(choice.format.dynamic for site, choice in self.plan.choices if site.layer in products)
        return "dynamic" if dynamic else self.plan.form

    def run(self, testbed: Testbed, evaluator: Evaluator | None, baseline: Trial) -> Outcome:
        """Without a judge there are no samples, and the file is only built and opened."""
        outcome = Outcome(baseline, baseline, None, None, self.layers, self.statistics, ending="replayed")
        outcome.warnings += self.notes
        options = self._options_here(outcome.warnings, measured=evaluator is not None)
        if evaluator:
            score_float(testbed, evaluator, outcome)
        count = len(testbed.trials)
        trial = testbed.add("the plan", self.target, self.plan, self.statistics)
        if trial is None and len(testbed.trials) > count:
            raise InputError(f"The plan cannot be built: {testbed.trials[-1].note} Undo your edit, or search again.")
        outcome.winner = trial = trial or baseline
        testbed.launches[trial] = replace(testbed.launches[trial], options=options)
        try:
            if evaluator is None:
                testbed.open(trial).close()
            else:
                _measure(testbed, evaluator, outcome, timed=self.target.runs_on is self.target)
        except TrialError as error:
            raise InputError(
                f"{self.target.name} cannot run the plan's model: {error} Check the plan's options and your edits."
            ) from error
        trial.status = "chosen"
        return outcome

    def _options_here(self, warnings: list[str], measured: bool) -> dict[str, str]:
        """The options under which the file is right on this CPU."""
        options = dict(self.plan.options)
        lacking = set(self._relied_on) - self.target.features
        for feature in sorted(lacking if self.target.runs_on is self.target else ()):
            problem = f"The plan relies on the CPU feature {feature}, which {self.target.name} does not have here"
            if (safe := self.target.options_without(feature, options)) is None and measured:
                raise InputError(
                    f"{problem}, so its results would be wrong. Give no data, to build it for another machine, "
                    "or add /7bit to the formats of its weights and of attention's input1."
                )
            if safe is None:
                warnings.append(f"{problem}. Its results on this machine are wrong, and `load` refuses it.")
            else:
                options = dict(safe)
                warnings.append(f"{problem}. Here it runs on a slower path, with the report's runtime_options.")
        return options


def _measure(testbed: Testbed, evaluator: Evaluator, outcome: Outcome, timed: bool) -> None:
    baseline, trial = outcome.baseline, outcome.winner
    if timed:
        timings = testbed.time(list(dict.fromkeys([baseline, trial])), _TIMING_SECONDS, loads=2, trusted=True)
        if timings.failures:
            raise TrialError(" ".join(timings.failures.values()))
        outcome.speedup, outcome.busy = timings.speedup(trial, over=baseline), timings.busy
    if trial is not baseline:
        with testbed.candidate(trial) as candidate:
            outcome.final = evaluator.final_check(candidate)
        trial.loss, trial.score = outcome.final.loss, outcome.final.score


def _check_for_target(plan: Plan, target: Target) -> None:
    recipes = target.recipes(frozenset({VNNI, BF16}))
    forms = ["original", *dict.fromkeys(recipe.form for recipe in recipes)]
    require_one_of(f"form for {target.name}", plan.form, forms)
    rewrites = dict.fromkeys(name for recipe in recipes for name in recipe.rewrites)
    for name in plan.rewrites:
        require_one_of(f"rewrite for {target.name}", name, rewrites)
    if reason := next(filter(None, map(target.scaled_refusal, plan.formats)), None):
        raise InputError(f"{reason}. Change those sites to a format that it takes, or to f32.")
    if plan.form == "original" and plan.rewrites:
        raise InputError("The form original leaves the model as it is. Remove the rewrites, or make the form float.")


def _check_recurrent(plan: Plan, layers: Sequence[Layer], target: Target) -> None:
    if all(recipe.expands_weights for recipe in target.recipes(frozenset())):
        return
    for name in (layer.name for layer in layers if layer.kind == "recurrent"):
        if plan.at(name, WEIGHT).format.is_integer and plan.at(name, INPUT).format != UINT8:
            raise InputError(
                f"The input of {name!r} must be uint8, or {target.name} cannot run its int8 weight. "
                "Make it that, or set the weight to f32."
            )


def _check_statistics(plan: Plan, statistics: Statistics, layers: Sequence[Layer], network: Network) -> None:
    for layer in layers:
        for role, tensor in layer.activations.items():
            weighted = role == INPUT and layer.kind in ("matmul", "conv")
            choice = plan.at(layer.name, WEIGHT if weighted else role)
            if not choice.format.is_scaled:
                continue
            if choice.format.in_groups and tensor not in statistics and not choice.method(AWQ, GPTQ, CORRECT_BIAS):
                continue
            where = f"The {role} of {layer.name!r}"
            if tensor not in statistics:
                raise InputError(
                    f"{where} needs the statistics of {tensor!r}, which the plan lacks. "
                    "Set that layer to f32, or start from the plan of an int8 result for this model."
                )
            if weighted:
                channels, stored = len(network.weights_by_input(layer.name)), len(statistics[tensor].low)
                if channels != stored:
                    raise InputError(
                        f"{where} has {channels} channels, and its statistics have {stored}. "
                        "Give the model that the plan was made for."
                    )
