"""`narrowcast compare`, on runs whose figures are written here."""

import copy
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt

from narrowcast.measure.estimate import geometric_mean, student_t
from narrowcast.tools.bench.regression import change

from places import SAMPLES

STORED = SAMPLES / "bench-format-1/results.json"
STEADY, NOISY = np.array([1.01, 0.99, 1, 1.005, 0.995, 1]), np.array([1.3, 0.7, 1, 1.2, 0.8, 1.1])


def case(name="a", rate=100, *, machine=1.0, noise=STEADY, **keys):
    made = copy.deepcopy(json.loads(STORED.read_text())["cases"][0])
    load = made["speed"]["loads"][0]
    made["speed"]["loads"] = [load | {"rate": rate * factor, "control_rate": 50 * machine} for factor in noise]
    made["speed"]["rate"]["value"] = rate
    return made | {"name": name, "batch": 1} | keys


def run(*cases, **keys):
    return json.loads(STORED.read_text()) | {"cases": list(cases)} | keys


@pytest.fixture
def compare(cli):
    def call(old, new, *flags):
        for name, content in (("old.json", old), ("new.json", new)):
            Path(name).write_text(json.dumps(content if "cases" in content else run(content)))
        status, out, err = cli("compare", "old.json", "new.json", *flags)
        return status, out + err

    return call


@pytest.mark.parametrize(
    ("new", "flags", "status", "words"),
    [
        ({"rate": 100}, [], 0, "+0.0%  same"),
        ({"rate": 96}, [], 0, "-4.0%  same"),
        ({"rate": 93}, [], 1, "-7.0%  REGRESSION"),
        ({"rate": 93}, ["--threshold", "10%"], 0, "-7.0%  same"),
        ({"rate": 96}, ["--threshold", "3"], 1, "REGRESSION"),
        ({"rate": 120}, [], 0, "+20.0%  faster"),
        ({"rate": 87, "noise": NOISY}, [], 0, "Cannot tell: 1 case slowed"),
        ({"rate": 100, "noise": NOISY}, [], 0, "1 too noisy to tell"),
        ({"rate": 50, "noise": NOISY}, [], 1, "REGRESSION"),
        ({"rate": 50, "noise": [1]}, [], 0, "noise unknown"),
        ({"rate": 85, "machine": 0.85}, [], 0, "-15.0%  same (+0.0%"),
        ({"rate": 100, "machine": 1.15}, [], 1, "+0.0%  REGRESSION (-13.0%"),
    ],
)
def test_a_regression_is_past_both_the_threshold_and_the_noise(compare, new, flags, status, words):
    found, out = compare(case(), case(**new), *flags)
    assert found == status
    assert words in out.replace("-0.0%", "+0.0%")
    assert out.splitlines()[-1].startswith("Do not merge: 1 regression." if status else ("OK to merge", "Cannot tell"))
    assert ("OK to merge" in out) == (not status and (new["rate"] > 90 or "noise" not in new))


def test_a_slower_runtime_does_not_pass_for_a_slower_machine(compare):
    status, out = compare(case(), run(case(rate=85, machine=0.85), control="1 on ort-cpu 9.9"))
    assert status == 1
    assert "is not taken out" in out


def test_other_hosts_warn_and_are_compared_as_measured(compare):
    new = run(case(rate=200, machine=2))
    new["host"]["cpu"] = "Abacus"
    status, out = compare(case(), new)
    assert status == 0
    assert "Warning: The hosts differ" in out
    assert "faster (+100.0%" in out
    assert "Warning" not in compare(case(), case())[1]


def test_changed_settings_warn(compare):
    out = compare(case(), case(shapes={"x": [1, 9]}, accuracy=None))[1]
    assert "shapes changed" in out
    assert "checked in the old run only" in out
    assert "accuracy was not checked in 1" in out
    old, new = ({"result": "passed", "detail": "", "error": x, "tolerance": 2 * x} for x in (0.002, 0.4))
    out = compare(case(accuracy=old), case(accuracy=new))[1]
    assert "The old run's error was 0.002." in out
    assert "tolerance changed from 0.004 to 0.8" in out


FAILED = {"speed": None, "failure": "It crashed.", "accuracy": None}
WRONG = {"accuracy": {"result": "failed", "detail": "Too far."}}


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ([{}, {"name": "b"}], [{}], "Do not merge: 1 missing case."),
        ([{}], [{"batch": 8}], "Do not merge: 1 missing case."),
        ([{}], [FAILED | {"batch": None}], "Do not merge: 1 failed case."),
        ([{}], [{}, FAILED | {"name": "b"}], "Do not merge: 1 failed case."),
        ([{}], [WRONG | {"rate": 80}], "Do not merge: 1 regression, 1 failed accuracy check."),
        (
            [WRONG],
            [{}, {"name": "b"}],
            "OK to merge: no regression past 5% in 1 case, and every accuracy check passed.",
        ),
        ([FAILED], [{}], "OK to merge: no regression past 5% in 0 cases, and every accuracy check passed."),
        ([{"batch": 8, "rate": 500}, {}], [{}, {"batch": 8, "rate": 500}], "OK to merge: no regression past 5% in 2"),
    ],
)
def test_the_verdict(compare, old, new, verdict):
    status, out = compare(*(run(*(case(**keys) for keys in side)) for side in (old, new)))
    assert out.splitlines()[-1].startswith(verdict)
    assert status == verdict.startswith("Do not")


@pytest.mark.parametrize(
    "name", ["a|b", r"a\|b", "`x` ``y``", "<img src=x>", "[a](b) @all #1 *c*", "two\nlines\x1b[2J", "[red]x"]
)
def test_names_stay_text(compare, name):
    shown = name.replace("\n", r"\n").replace("\x1b", r"\x1b")
    odd = case(name, accuracy={"result": "failed", "detail": name}, dt=name)
    assert compare(case(name), odd)[1].splitlines()[2].startswith(shown)
    tokens = MarkdownIt("commonmark").enable("table").parse(compare(case(name), odd, "--markdown")[1])
    inline = [token.children for token in tokens if token.type == "inline"]
    heads = [children[0].content for children in inline[:12]]
    assert heads[:11] == [
        "Test",
        "Batch",
        "Rate new",
        "Rate old",
        "Diff",
        "Compare",
        shown,
        "1",
        "100.0",
        "100.0",
        "+0.0%",
    ]
    assert {child.type for children in inline for child in children} == {
        "text",
        "code_inline",
        "strong_open",
        "strong_close",
    }


def test_an_output_that_cannot_hold_a_name(tmp_path):
    (file := tmp_path / "run.json").write_text(json.dumps(run(case("模型"))))
    command = [sys.executable, "-m", "narrowcast", "compare", file, file, "--markdown"]
    out = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert rb"\u6a21\u578b" in out


def test_a_stored_run_opens(cli):
    status, out, _ = cli("compare", STORED, STORED)
    assert status == 1
    assert out.splitlines()[-1] == "Do not merge: 1 failed case."
    assert "accuracy passed" in out


@pytest.mark.parametrize(
    ("new", "flags", "words"),
    [
        (run(case(), format=2), [], "Upgrade narrowcast"),
        (run(), [], "damaged at cases"),
        (run(case(), case()), [], "there twice"),
        (run(case(rate=0)), [], "damaged at cases.0.speed.rate.value"),
        (run(case(rate=math.nan)), [], "damaged"),
        (run(case()), ["--threshold", "0.05"], "could mean 0.05% or 5%"),
        (run(case()), ["--threshold", "lots"], "such as 5%"),
    ],
)
def test_bad_input(compare, new, flags, words):
    status, out = compare(case(), new, *flags)
    assert status == 2
    assert words in out


@pytest.mark.parametrize(("tail", "freedom", "printed"), [(0.025, 1, 12.706), (0.025, 10, 2.228), (0.001, 5, 5.893)])
def test_student_t_is_that_of_the_tables(tail, freedom, printed):
    assert student_t(tail, freedom) == pytest.approx(printed, abs=1e-3)


def test_the_interval_of_a_rate():
    found = geometric_mean(np.exp([1, 2, 3]))
    assert np.log([found.value, *found.interval]) == pytest.approx([2, 2 - 2.4841, 2 + 2.4841], abs=1e-3)


@pytest.mark.parametrize("cases", [1, 10])
def test_noise_alone_fails_about_one_comparison_in_forty_however_many_cases_it_has(cases):
    loads = np.exp(np.random.default_rng(0).normal(0, 0.3, (400, cases, 2, 6)))
    alarms = sum(any(change(*pair, cases=cases).is_slower(0) for pair in suite) for suite in loads)
    assert 2 <= alarms <= 18
