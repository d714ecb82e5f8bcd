import pytest

from narrowcast.runtimes.web.runner import WebRunner


@pytest.fixture
def cold_web(monkeypatch):
    """No test here reads a real time, so none need wait for V8 to optimize the kernels."""
    monkeypatch.setattr(WebRunner, "warm_up", lambda self, batches, seconds: None)
