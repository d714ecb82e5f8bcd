"""One run: rewrite its case, translate it, run it on the target, and check or time it."""

from __future__ import annotations

import shutil
import statistics
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from narrowcast.backends.onnx.io.files import files_of, write_model
from narrowcast.errors import TrialError
from narrowcast.progress import Clock, OutOfTime
from narrowcast.runtimes.context import Context
from narrowcast.runtimes.target import Target
from narrowcast.tools.onednn.case import Case, CaseError, RewriteError, UnknownKindError
from narrowcast.tools.onednn.checking import compare
from narrowcast.tools.onednn.dtypes import storable
from narrowcast.tools.onednn.filling import fill_inputs
from narrowcast.tools.onednn.kinds import is_gradient
from narrowcast.tools.onednn.rewriting import check_ids, rewrite_case
from narrowcast.tools.onednn.script import Run
from narrowcast.tools.onednn.translation.model import translate

MODEL, INPUTS, OUTPUTS = "model.onnx", "inputs.npz", "outputs.npz"
_MOST_SECONDS = 900
_WARMUP_CALLS, _FEWEST_CALLS, _TIMING_SECONDS = 1, 5, 1.0


@dataclass
class CaseOutcome:
    state: str = "PASSED"
    reason: str = ""
    detail: str = ""
    """What went wrong, where the format fixes the reason or leaves it out."""
    errors: int = 0
    total: int = 0
    notes: list[str] = field(default_factory=list)
    ran: bool = False
    milliseconds: float = 0
    """For all of the run, with the reference."""
    latency: tuple[float, float] | None = None
    """The least and the mean of the timed calls, in milliseconds."""

    @property
    def failed(self) -> bool:
        return self.state not in ("PASSED", "SKIPPED", "MISTRUSTED")


@dataclass(frozen=True)
class CaseRunner:
    target: Target
    context: Context

    @property
    def _model_file(self) -> Path:
        return self.context.scratch / MODEL

    def execute(self, run: Run, save: Path | None) -> CaseOutcome:
        outcome, started = CaseOutcome(), time.perf_counter()
        try:
            self._execute(run, save, outcome)
        except RewriteError as error:
            outcome.state, outcome.reason, outcome.detail = "UNTESTED_FAILED", "Rewriter failed", str(error)
        except CaseError as error:
            outcome.state = "UNIMPLEMENTED" if isinstance(error, UnknownKindError) else "INVALID_ARGUMENTS"
            outcome.reason = str(error)
        except TrialError as error:
            outcome.state, outcome.reason = "FAILED", f"{self.target.name}: {error}"
        except OutOfTime:
            outcome.state, outcome.reason = "FAILED", f"{self.target.name} gave no answer in {_MOST_SECONDS} s"
        except MemoryError:
            outcome.state, outcome.reason = "FAILED", "there is not enough memory for this case"
        outcome.milliseconds = 1000 * (time.perf_counter() - started)
        return outcome

    def _execute(self, run: Run, save: Path | None, outcome: CaseOutcome) -> None:
        check_ids(run.case, run.rewrites)
        for op in run.case.ops:
            if is_gradient(op.kind):
                outcome.state, outcome.reason = "SKIPPED", f"op {op.id} is a gradient op"
                return
        case, outcome.notes = rewrite_case(run.case, run.rewrites)
        inputs = fill_inputs(case)
        feeds = self._write_model(case, inputs, outcome.notes)
        if save:
            save.mkdir(parents=True, exist_ok=True)
            for file in files_of(self._model_file):
                shutil.copyfile(file, save / file.name)
            _save_arrays(case, inputs, save / INPUTS)
        context = replace(self.context, clock=Clock(_MOST_SECONDS))
        with context.open(context.float_launch(self.target, self._model_file)) as runner:
            outputs = dict(zip(case.outputs(), runner(feeds), strict=True)) if save or not run.timed else {}
            if run.timed:
                seconds = runner._time_calls([feeds], _WARMUP_CALLS, _FEWEST_CALLS, _TIMING_SECONDS)
                outcome.latency = 1000 * min(seconds), 1000 * statistics.fmean(seconds)
        outcome.ran = True
        if save:
            _save_arrays(case, outputs, save / OUTPUTS)
        if run.timed:
            return
        found = compare(case, inputs, outputs)
        if found.errors:
            outcome.state, outcome.detail = "FAILED", found.first_error
            outcome.errors, outcome.total = found.errors, found.total
        elif found.doubt:
            outcome.state, outcome.reason = "MISTRUSTED", found.doubt

    def _write_model(self, case: Case, inputs: dict[int, np.ndarray], notes: list[str]) -> dict[str, np.ndarray]:
        """Returns the feeds."""
        translation = translate(case, inputs, self.target)
        for file in files_of(self._model_file):
            file.unlink()
        write_model(translation.model, self._model_file)
        may_drop = self.target.capabilities.sets_floats_itself
        dropped = f", though {self.target.name} may drop a rounding between two ops" if may_drop else ""
        for dtype, kinds in translation.widened.items():
            notes.append(
                f"{', '.join(kinds)} computed wider than {dtype}, with f32 kernels, "
                f"and rounded at each tensor{dropped}."
            )
        if case.fpmath != "strict":
            notes.append(f"fpmath {case.fpmath} permits lower precision, and none was asked of the target.")
        return translation.feeds


def _save_arrays(case: Case, arrays: dict[int, np.ndarray], path: Path) -> None:
    named = {str(tensor): storable(array, case.dtype(tensor)) for tensor, array in arrays.items()}
    np.savez(path, allow_pickle=False, **named)
