"""Holding one run of `bench` against an earlier one."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path

from narrowcast.errors import InputError
from narrowcast.tools.bench.bench_file import BenchFile, CaseResult, Speed, read_bench_file
from narrowcast.tools.bench.compare_view import Pair, RunComparison, Status
from narrowcast.tools.bench.regression import Change, change

_SETTINGS = ("target", "dt", "runtime_options", "instances", "cores_per_instance", "shapes")
_BLIND = 3  # noise of this many thresholds could hide a regression that anyone would notice


def compare(old_file: Path, new_file: Path, threshold: str) -> RunComparison:
    share, old, new = _share(threshold), read_bench_file(old_file), read_bench_file(new_file)
    warnings = list(_host_warnings(old, new))
    # On another CPU, the control and a model have no reason to change alike.
    paced = old.control == new.control and _machine(old) == _machine(new)
    matches = list(_match_cases(old, new))
    timed = sum(bool(before and before.speed and after and after.speed) for before, after in matches)
    pairs = []
    for before, after in matches:
        if after is None or after.speed is None:
            pairs.append(Pair(before, after, "failed" if after else "missing"))
        elif before is None or before.speed is None:
            pairs.append(Pair(before, after, "new"))
        else:
            alike = (before.instances, before.cores_per_instance) == (after.instances, after.cores_per_instance)
            found = _change(before.speed, after.speed, paced and alike, timed)
            pairs.append(Pair(before, after, _status(found, share), found))
            warnings += _case_warnings(before, after)
    if not timed and {pair.status for pair in pairs} == {"missing", "new"}:
        warnings.append("The runs share no case. Cases are matched by name and batch: see `narrowcast bench --name`.")
    return RunComparison(pairs, share, warnings)


def _share(threshold: str) -> float:
    try:
        number = float(threshold.strip().removesuffix("%"))
    except ValueError:
        number = math.nan
    if not 0 <= number < 100:
        raise InputError(f"The threshold is {threshold!r}. Give a percentage below 100, such as 5%.")
    if "%" not in threshold and 0 < number < 1:
        raise InputError(f"The threshold {threshold} could mean {number:g}% or {100 * number:g}%. Write the % sign.")
    return number / 100


def _match_cases(old: BenchFile, new: BenchFile) -> Iterator[tuple[CaseResult | None, CaseResult | None]]:
    """By name and batch. A case that failed early has no batch, and matches any."""
    left = list(old.cases)
    for case in new.cases:
        same = [c for c in left if c.name == case.name and (c.batch == case.batch or None in (c.batch, case.batch))]
        if same:
            left.remove(same[0])
        yield same[0] if same else None, case
    yield from ((case, None) for case in left)


def _change(old: Speed, new: Speed, paced: bool, cases: int) -> Change:
    rates = [[load.rate for load in speed.loads] for speed in (old, new)]
    before, after = ([load.control_rate for load in speed.loads if load.control_rate] for speed in (old, new))
    whole = len(before) == len(old.loads) and len(after) == len(new.loads)
    return change(rates[0], rates[1], (before, after) if paced and whole else None, cases)


def _status(found: Change, threshold: float) -> Status:
    if found.is_slower(threshold):
        return "regression"
    if found.is_faster(threshold):
        return "faster"
    moved = abs(math.expm1(found.net)) > threshold
    return "too noisy" if moved or found.noise > _BLIND * threshold else "same"


def _machine(run: BenchFile) -> str:
    return f"{run.host.cpu}, {run.host.cores} cores, {run.host.system}"


def _host_warnings(old: BenchFile, new: BenchFile) -> Iterator[str]:
    if _machine(old) != _machine(new):
        yield f"The hosts differ, which alone can move any rate. Old: {_machine(old)}. New: {_machine(new)}."
    elif old.control != new.control:
        yield (
            f"The control changed from {old.control} to {new.control}, so a change in the machine's own speed "
            "between the runs is not taken out."
        )
    for name, target in new.host.targets.items():
        for key in ("version", "features"):
            if name in old.host.targets and (before := old.host.targets[name].get(key)) != target.get(key):
                yield f"The {key} of {name} changed from {before} to {target.get(key)}."


def _case_warnings(old: CaseResult, new: CaseResult) -> Iterator[str]:
    for key in _SETTINGS:
        if (before := getattr(old, key)) != (after := getattr(new, key)):
            yield f"{new.label}: {key} changed from {before} to {after}."
    if (
        old.accuracy
        and old.accuracy.result != "not checked"
        and (not new.accuracy or new.accuracy.result == "not checked")
    ):
        yield f"{new.label}: its accuracy was checked in the old run only."
    limits = [case.accuracy.tolerance for case in (old, new) if case.accuracy and case.accuracy.tolerance is not None]
    if len(set(limits)) > 1:
        yield f"{new.label}: its tolerance changed from {limits[0]:.3g} to {limits[1]:.3g}."
