"""A script's way to score a model, as the core's `evaluate`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from narrowcast.compat._backends import ONNX, PYTORCH
from narrowcast.compat._batches import by_name, call, drop_answers, read_labelled_feeds, read_pairs
from narrowcast.compat._metrics import BuiltIn, as_meter, first_output
from narrowcast.compat._modules import make_stand_in
from narrowcast.compat._notices import no_effect
from narrowcast.compat._result import onnx_model
from narrowcast.compat._source import Source
from narrowcast.data.readers.objects import ANSWERS
from narrowcast.errors import InputError, TrialError
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.workers.remote import RemoteRunner


class ScriptError(BaseException):
    """Carries a script's exception through the search, which would take it for one candidate's failure."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class GivesAnswers(BaseException):
    """`eval_func` gives the module labels, which its export does not take."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments


@dataclass
class ScriptEvaluator:
    source: Source
    function: Callable[[Any], Any] | None
    loader: Any
    meter: Any
    takes: Collection[str] = ()
    """The labels that a module is exported with."""
    _scored_float: bool = False
    _float_outputs: list[np.ndarray] = field(default_factory=list)

    @classmethod
    def of(cls, source: Source, eval_func: Any, eval_dataloader: Any, eval_metric: Any) -> ScriptEvaluator | None:
        if eval_func is not None:
            if not callable(eval_func):
                raise InputError(f"eval_func is a {type(eval_func).__name__}. Give a function of the model.")
            if eval_metric is not None:
                no_effect("eval_metric", "eval_func gives the score")
            return cls(source, eval_func, eval_dataloader, None)
        if (eval_dataloader is None) != (eval_metric is None):
            raise InputError("eval_dataloader and eval_metric go together. Give both, or an eval_func.")
        return None if eval_metric is None else cls(source, None, eval_dataloader, as_meter(eval_metric))

    @property
    def measures_error(self) -> bool:
        return isinstance(self.meter, BuiltIn) and not self.meter.metric.higher_is_better

    def __call__(self, runner: Runner) -> Any:
        """A search scores the float model first."""
        is_float = not self._scored_float
        try:
            if not self.function:
                score = self._run_metric(runner, is_float)
            elif is_float and self.source.framework == PYTORCH:
                with self.source.model.register_forward_pre_hook(self._check_call, with_kwargs=True):
                    score = self.function(self.source.model)
            else:
                score = self.function(self._model(runner, is_float))
        except TrialError:
            raise
        except Exception as error:
            raise ScriptError(error) from None
        self._scored_float = True
        return score

    def _check_call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self.takes and any(kwargs.get(key) is not None for key in ANSWERS):
            raise GivesAnswers(by_name(module, args, kwargs))

    def _model(self, runner: Runner, is_float: bool) -> Any:
        assert isinstance(runner, RemoteRunner)
        if self.source.framework != PYTORCH:
            return onnx_model(runner.launch.file)
        return self.source.model if is_float else make_stand_in(runner.model, runner.launch.file, self.source.config)

    def _run_metric(self, runner: Runner, is_float: bool) -> Any:
        self.meter.reset()
        for number, (outputs, labels) in enumerate(self._predictions(runner, is_float)):
            if isinstance(self.meter, BuiltIn) and not self.meter.compare_label:
                self._float_outputs += [first_output(outputs)] if is_float else []
                labels = self._float_outputs[number]
            self.meter.update(outputs, labels)
        return self.meter.result()

    def _predictions(self, runner: Runner, is_float: bool) -> Iterator[tuple[Any, Any]]:
        """Each batch's outputs, in the form that the framework gives, and its labels."""
        source = self.source
        if source.framework == PYTORCH:
            module, device = self._model(runner, is_float), source.target.name.removeprefix("torch-")
            for inputs, labels in read_pairs(self.loader, "eval_dataloader", source):
                yield call(module, drop_answers(inputs, self.takes), device), labels
            return
        for feeds, labels in read_labelled_feeds(self.loader, "eval_dataloader", source):
            outputs = runner(feeds)
            yield outputs if source.framework == ONNX or len(outputs) > 1 else outputs[0], labels
