"""plan.json: a Plan, and the statistics that complete it."""

from __future__ import annotations

import base64
import io
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from narrowcast.plan.plan import Plan
from narrowcast.plan.statistics import Statistics, TensorStatistics
from narrowcast.store.folder import FORMAT, read_stored


def plan_json(target: str, plan: Plan, statistics: Statistics) -> dict[str, Any]:
    packed = {
        tensor: {field.name: _packed(getattr(seen, field.name)) for field in fields(seen)}
        for tensor, seen in (statistics.items() if plan.integer_layers else ())
    }
    return {"format": FORMAT, "target": target, **plan.to_json(), "statistics": packed}


def read_plan(file: Path) -> tuple[str, Plan, Statistics]:
    stored = read_stored(file)
    statistics = {
        tensor: TensorStatistics(**{name: np.load(io.BytesIO(base64.b64decode(text))) for name, text in packed.items()})
        for tensor, packed in stored["statistics"].items()
    }
    return stored["target"], Plan.from_json(stored), statistics


def _packed(array: np.ndarray) -> str:
    """An .npy file in base64: exact, and a fraction of the size of decimals."""
    buffer = io.BytesIO()
    np.save(buffer, array)
    return base64.b64encode(buffer.getvalue()).decode()
