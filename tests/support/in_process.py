"""The one stand-in for worker processes, each of which would cost a test a second to start."""

import os

from narrowcast.errors import TrialError, WorkerLost, brief
from narrowcast.runtimes.workers.remote import WorkerProcess


class Opened(list):
    """Each Launch that was opened, and in `cpus` those that its worker was to be pinned to."""

    def __init__(self):
        self.cpus = []


def run_workers_here(monkeypatch, open_runner=None):
    """`open_runner` makes a fake Runner for a Launch."""
    opened = Opened()

    class Here(WorkerProcess):
        def __init__(self, clock, cpus=()):
            clock.check()
            self.subject, self.pid, self.cpus = None, os.getpid(), cpus

        def open(self, launch):
            opened.append(launch)
            opened.cpus.append(self.cpus)
            if open_runner is None:
                return super().open(launch)
            self.subject = open_runner(launch)
            return 0.0, []

        def call(self, method, *arguments, on=None, keep=False):
            try:
                value = getattr(on or self.subject, method)(*arguments)
            except WorkerLost:
                raise
            except Exception as error:
                raise TrialError(brief(error)) from error
            self.subject = value if keep else self.subject
            return [] if keep else value

        def close(self):
            pass

    monkeypatch.setattr("narrowcast.runtimes.workers.remote.WorkerProcess", Here)
    return opened
