import os

for switch in ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT", "NNCF_CI", "HF_HUB_DISABLE_TELEMETRY"):
    os.environ[switch] = "1"

import sys  # noqa: E402

import numpy as np  # noqa: E402
import pytest  # noqa: E402

from narrowcast.cli.app import main  # noqa: E402
from narrowcast.measure.contention import Contention  # noqa: E402
from narrowcast.measure.timing import Timings  # noqa: E402
from narrowcast.runtimes.registry import TARGETS, find_targets  # noqa: E402

from in_process import run_workers_here  # noqa: E402


@pytest.fixture(params=[target.name for target in find_targets(None)])
def target(request):
    """The CPU's ONNX runtimes, which take every format. test_targets.py widens this to the devices that are here."""
    return TARGETS[request.param]


@pytest.fixture(autouse=True)
def quiet_machine(monkeypatch, request):
    """Tests run side by side, and would otherwise wait for one another to fall quiet."""
    if not request.node.get_closest_marker("contention"):
        monkeypatch.setattr(Contention, "was_busy", lambda self: False)


@pytest.fixture
def stopwatch(monkeypatch, request):
    """Replaces timing by a rule, so that what the search picks does not depend on the machine.

    By default each integer layer saves time. Set `stopwatch.milliseconds` to another function of a trial, and
    `stopwatch.at_length` to one that overrules it in the longer races. `stopwatch.heats` lists who met in each race.
    Models run in this process, which is quicker, unless the test is marked `workers`.
    """

    class Stopwatch:
        at_length = None

        @staticmethod
        def milliseconds(trial):
            return 10 * 0.8 ** len(trial.plan.integer_layers)

    Stopwatch.groups = []

    def time_interleaved(openers, feeds, seconds, loads=1, patience=0, threads=None):
        Stopwatch.groups.append(list(openers))
        rule = Stopwatch.at_length if Stopwatch.at_length and loads > 1 else Stopwatch.milliseconds
        return Timings({trial: np.full(8, rule(trial)) for trial in openers}, {})

    monkeypatch.setattr("narrowcast.search.testbed.time_interleaved", time_interleaved)
    if not request.node.get_closest_marker("workers"):
        run_workers_here(monkeypatch)
    return Stopwatch


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs a command in a scratch folder. Returns its exit status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["narrowcast", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return (stop.value.code, *capsys.readouterr())

    return call
