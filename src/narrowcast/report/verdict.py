"""The outcome in a sentence or two. Where nothing was gained, it gives the reason."""

from __future__ import annotations

from collections.abc import Sequence

from narrowcast.report.summary import RANDOM_DATA
from narrowcast.search.objective import TIE
from narrowcast.search.outcome import Outcome
from narrowcast.search.trial import Trial, milliseconds

_LOST_TOO_MUCH = ("over budget", "too close", "failed final check")
BUSY_MACHINE = (
    "Other programs kept this machine busy, and no quiet run could be had, so the timings and the choice may be wrong: "
    "run it again when the machine is idle."
)
_REPLAYED = {
    True: "It is in budget.",
    False: "It is over budget.",
    None: "No data was given, so neither its speed nor its loss was measured.",
}


def verdict(
    outcome: Outcome,
    trials: Sequence[Trial],
    by_size: bool,
    in_budget: bool | None,
    synthetic: bool,
    stand_in: str | None = None,
) -> str:
    """`stand_in` is the target that ran the files of a cross build."""
    winner = outcome.winner
    if outcome.ending == "replayed":
        text = f"Built the plan: {winner}. {_REPLAYED[in_budget]}"
    elif (winner.quantized or winner.fit) and outcome.ending == "interrupted":
        text = f"The search was interrupted. The best so far is {winner}."
    elif winner.quantized or winner.fit:
        text = f"Chose {winner}."
    else:
        kept = "the original model" if winner.plan.form == "original" else "the float model, with exact rewrites,"
        text = (
            f"{_why_float(outcome, trials, by_size, timed=not stand_in)}, so the result is {kept} on {winner.target}."
        )
    if stand_in and in_budget is not None:
        text += f" Its speed was not measured, and its loss was measured on {stand_in}, not on the device."
    return f"{text} {RANDOM_DATA}" if synthetic else text


def _why_float(outcome: Outcome, trials: Sequence[Trial], by_size: bool, timed: bool) -> str:
    if outcome.ending == "interrupted":
        return "The search was interrupted before any lower precision passed its checks"
    if outcome.ending == "out of time":
        return "The time limit came before any lower precision passed its checks"
    if outcome.ending == "unprepared":
        return "The model could not be prepared for quantizing"
    if outcome.baseline.status == "failed" or (timed and not outcome.winner.latency):
        return "The original failed while it was being timed, and nothing could be compared with it"
    if not (quantized := [trial for trial in trials if trial.quantized]):
        return (
            "The recipes found no layer to quantize"
            if outcome.layers
            else "The model has no layer that can be quantized"
        )
    if not (ran := [trial for trial in quantized if (trial.latency or not timed) and trial.status != "failed"]):
        return "No lower precision could be run and scored"
    ones = "lower precision" if len(ran) == len(quantized) else "lower precision that ran"
    if not timed:
        return f"No {ones} fits the budget" + " and makes the file smaller" * by_size
    fastest = min(ran, key=milliseconds)
    ratio = milliseconds(fastest) / milliseconds(outcome.winner)
    if by_size and all(TIE * (trial.size or 0) >= (outcome.winner.size or 0) for trial in ran):
        return f"No {ones} made the file smaller"
    if not by_size and ratio > TIE:
        slower = f"the fastest, {fastest}, took {ratio:.2f} times as long"
        return f"Every {ones} was slower than float ({slower})"
    if not by_size and ratio * TIE >= 1:
        return f"No {ones} was measurably faster than float"
    if all(trial.status in _LOST_TOO_MUCH for trial in ran):
        return f"No {ones} fits the budget"
    better = "smaller" if by_size else "measurably faster"
    if any(trial.status in _LOST_TOO_MUCH for trial in ran):
        return f"Each {ones} either lost too much or was not {better} than float"
    return f"No {ones} was {better} than float"
