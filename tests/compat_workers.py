"""Spares the tests of `narrowcast.compat` the start of worker processes."""

from narrowcast.errors import TrialError
from narrowcast.workers.remote import WorkerProcess


class _Here(WorkerProcess):
    def __init__(self, *arguments):
        self.subject = self.pid = None

    def call(self, method, *arguments, on=None, keep=False):
        try:
            value = getattr(on or self.subject, method)(*arguments)
        except Exception as error:
            raise TrialError(str(error)) from error
        self.subject = value if keep else self.subject
        return [] if keep else value

    def close(self):
        pass


def run_workers_here(monkeypatch):
    """The RemoteRunners stay, as a script's eval_func is given their files."""
    monkeypatch.setattr("narrowcast.workers.remote.WorkerProcess", _Here)
