"""Each stage's time, as it is kept and shown."""

from types import SimpleNamespace

import pytest

from narrowcast.progress import Progress, stage_kind
from narrowcast.report.terminal import Bars


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("narrowcast.progress.time", clock)
    return clock


@pytest.mark.parametrize(
    ("description", "kind"),
    [
        ("Building qdq for ort-cpu", "Building"),
        ("Pruning 30% of the work", "Pruning"),
        ("Reading the samples", "Reading the samples"),
        ("Choosing the methods: w8", "Choosing the methods"),
        ("Final check", "Final check"),
    ],
)
def test_a_kind_leaves_out_what_changes_between_repeats(description, kind):
    assert stage_kind(description) == kind


def test_an_inner_stage_counts_once_even_if_it_fails(clock):
    progress = Progress()
    with progress.stage("Searching"):
        clock.now += 1
        with progress.stage("Building a"):
            clock.now += 2
            with pytest.raises(KeyError), progress.stage("Building b"):
                clock.now += 4
                raise KeyError
    assert progress.seconds == {"Searching": 1, "Building": 6}


@pytest.mark.parametrize("terminal", [False, True])
def test_repeats_are_folded_and_their_lines_add_up(clock, capsys, monkeypatch, terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    bars = Bars()
    with bars.stage("Opening the model"):
        assert "Opening the model" in capsys.readouterr().err
    for number in range(8):
        with bars.stage(f"Building {number}"):
            clock.now += 2
    bars.flush()
    shown = capsys.readouterr().err
    assert shown.count(" s  Building") == 3
    assert all(line in shown for line in ("2.0 s  Building 0", "10.0 s  Building (5 more)", "4.0 s  Building (2 more)"))
