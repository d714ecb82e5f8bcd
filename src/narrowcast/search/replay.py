"""Building a saved plan, which its user may have edited, without searching."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from narrowcast.errors import InputError, TrialError
from narrowcast.measure.evaluator import Evaluator
from narrowcast.measure.quality import Fit
from narrowcast.quantization.fixed_shapes import fit_shapes, without_shapes
from narrowcast.quantization.layer import INPUT, WEIGHT, Layer
from narrowcast.quantization.plan import Plan, cpu_features
from narrowcast.quantization.quantizer import Quantizer
from narrowcast.quantization.recipe import family_of
from narrowcast.runtimes.target import Target
from narrowcast.search.checks import score_float
from narrowcast.search.outcome import Outcome
from narrowcast.search.padding import compare_filled
from narrowcast.search.testbed import Testbed
from narrowcast.search.trial import Trial
from narrowcast.store.plan_file import PlanFile

_TIMING_SECONDS = 4.0


@dataclass(frozen=True)
class Replay:
    """A plan that has been checked against its model and its target."""

    target: Target
    plan: Plan
    layers: Sequence[Layer]
    guarded: bool = False

    @classmethod
    def read(cls, stored: PlanFile, file: Path, quantizer: Quantizer, target: Target) -> Replay:
        network, capabilities = quantizer.network, target.capabilities
        try:
            if "model_sha256" in stored.model_fields_set and stored.model_sha256 != network.sha256:
                raise InputError(
                    "The plan was made for another model, or other weights. Give that model, or search again. "
                    "To use its ranges on this one all the same, remove 'model_sha256' from it."
                )
            plan, shapes = without_shapes(stored.plan, capabilities)
            fit_shapes(network, [capabilities], None, saved=shapes)
            plan = quantizer.validate(plan, stored.statistics, capabilities)
        except InputError as error:
            raise InputError(f"{file}: {error}") from error
        except TrialError as error:
            raise InputError(f"The model cannot be prepared for a plan: {error} Check it with onnx.checker.") from error
        return cls(target, plan, network.layers() if plan.choices else [], stored.guarded and plan.is_fitted)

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
        return cpu_features(self.plan, self.layers) if self.target.capabilities.on_cpu else []

    @property
    def _family(self) -> str:
        if self.plan.form == "float":
            return str(next(iter(self.plan.formats), self.plan.runtime_floats))
        products = {layer.name for layer in self.layers if layer.type.rowwise}
        named = {
            family_of(self.plan.at(layer.name, INPUT).format, self.plan.at(layer.name, WEIGHT).format)
            for layer in self.layers
            if layer.type.multiplies and self.plan.at(layer.name, WEIGHT).format.is_scaled
        }
        if named and None not in named:
            return min(filter(None, named))  # a w4 plan with fallbacks also holds w8 layers
        dynamic = any(choice.format.dynamic for site, choice in self.plan.choices if site.layer in products)
        return "dynamic" if dynamic else self.plan.form

    def run(self, testbed: Testbed, evaluator: Evaluator | None, baseline: Trial) -> Outcome:
        """Without an evaluator there are no samples, and the file is only built and opened."""
        outcome = Outcome(baseline, baseline, layers=self.layers, ending="replayed", guarded=self.guarded)
        outcome.warnings += testbed.quantizer.warnings
        options = self._options_here(outcome.warnings, measured=evaluator is not None)
        if evaluator:
            score_float(testbed, evaluator, outcome)
            compare_filled(evaluator.comparison, testbed.network, self.plan.unpadding)
        count = len(testbed.trials)
        trial = testbed.add("the plan", self.target, self.plan)
        if trial is None and len(testbed.trials) > count:
            raise InputError(f"The plan cannot be built: {testbed.trials[-1].note} Undo your edit, or search again.")
        outcome.winner = trial = trial or baseline
        trial.fit = Fit(frozenset(), trusted=True) if self.plan.is_fitted else None
        testbed.launches[trial] = replace(testbed.launches[trial], options=options)
        try:
            if evaluator is None:
                testbed.context.open(testbed.launches[trial]).close()
            else:
                _measure(testbed, evaluator, outcome, timed=not self.target.runtime.stands_in)
        except TrialError as error:
            raise InputError(
                f"{self.target.name} cannot run the plan's model: {error} Check the plan's options and your edits."
            ) from error
        trial.status = "chosen"
        return outcome

    def _options_here(self, warnings: list[str], measured: bool) -> dict[str, str]:
        """The options under which the file is right on this CPU."""
        options = dict(self.plan.options)
        runtime = self.target.runtime
        for feature in () if runtime.stands_in else sorted(set(self._relied_on) - runtime.features):
            problem = f"The plan relies on the CPU feature {feature}, which {self.target.name} does not have here"
            if (safe := runtime.options_without(feature, options)) is None and measured:
                raise InputError(
                    f"{problem}, so its results would be wrong. Give no data, to build it for another machine, "
                    "or end the formats of its weights and of attention's input1 in /7bit."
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
        if outcome.guarded:
            outcome.final = evaluator.guarded(outcome.final)
        trial.loss, trial.score = outcome.final.loss, outcome.final.score
