"""The error model reads a sample of the rows and columns, and must not miss the few that matter."""

import numpy as np
import pytest

from narrowcast.formats.format import INT7_WEIGHTS, UINT8
from narrowcast.quantization.encoding import Encoding
from narrowcast.quantization.error_model import ErrorModel
from narrowcast.quantization.methods.registry import parse_method
from narrowcast.quantization.plan import Choice
from narrowcast.quantization.statistics import Observer

from graphs import normal


@pytest.mark.parametrize("methods", [[], ["smooth=0.5"], ["smooth=0.8", "centre"], ["clip=0.4:0.4"]], ids=str)
def test_it_agrees_with_quantizing_all_rows_and_columns(methods):
    rows, weights = normal(2000, 256), normal(256, 3000)
    rows[1001, 5] = 30
    rows[:, 7] *= 5
    weights[7, 1234] = 1000
    observer = Observer()
    observer.add(rows.min(axis=0), rows.max(axis=0), rows.sum(axis=0), len(rows), rows)
    seen, choice = observer.finish(np.ones(256, np.float32)), Choice(UINT8, tuple(map(parse_method, methods)))

    encoding = Encoding.of(choice, seen.statistics)
    inputs, scaled = encoding.transformed(rows), weights * encoding.divisor[:, None]
    from_inputs = np.sum(((encoding.rounded(inputs) - inputs) @ scaled) ** 2) / len(rows)
    steps = np.abs(scaled).max(axis=0) / 63
    from_weights = np.sum(steps**2) / 12 * inputs.var(axis=0).sum()
    estimate = ErrorModel(seen, [weights], INT7_WEIGHTS).within_samples(choice)
    assert estimate == pytest.approx(from_inputs + from_weights, rel=0.1)
