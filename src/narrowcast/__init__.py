"""Make a neural network faster by lowering its precision, inside an accuracy budget."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING

from narrowcast.errors import EvaluatorError, InputError
from narrowcast.version import __version__ as __version__

# The runtimes and the hub client report usage unless these are set before they are imported.
for _switch in ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT", "HF_HUB_DISABLE_TELEMETRY"):
    os.environ.setdefault(_switch, "1")

if TYPE_CHECKING:
    from narrowcast.api.check import CheckResult, check
    from narrowcast.api.convert import convert
    from narrowcast.api.load import load
    from narrowcast.api.optimize import optimize
    from narrowcast.api.preprocess import load_preprocessor
    from narrowcast.api.result import Interrupted, Result
    from narrowcast.runtimes.runner import Runner
    from narrowcast.tools.verify.job import Verification, verify

__all__ = [
    "CheckResult",
    "EvaluatorError",
    "InputError",
    "Interrupted",
    "Result",
    "Runner",
    "Verification",
    "check",
    "convert",
    "load",
    "load_preprocessor",
    "optimize",
    "verify",
]

# Imported on first use, so that `--help` and worker processes start quickly.
_HOMES = {
    "load": "api.load",
    "load_preprocessor": "api.preprocess",
    "optimize": "api.optimize",
    "check": "api.check",
    "CheckResult": "api.check",
    "convert": "api.convert",
    "verify": "tools.verify.job",
    "Verification": "tools.verify.job",
    "Interrupted": "api.result",
    "Result": "api.result",
    "Runner": "runtimes.runner",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'narrowcast' has no attribute {name!r}")
    return getattr(importlib.import_module(f"narrowcast.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
