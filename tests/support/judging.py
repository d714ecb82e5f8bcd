"""A task, fitted to outputs that a test makes up."""

import json

import numpy as np

from narrowcast.data.samples import SampleReader
from narrowcast.data.signature import TensorSpec
from narrowcast.tasks.output_kind import LOSS, worst_ratio
from narrowcast.tasks.task import Clues, Example


def specs_of(arrays, **marks):
    return [
        TensorSpec(name, array.dtype, ("batch", *["?"] * (array.ndim - 1)), **marks) for name, array in arrays.items()
    ]


def clues_of(feeds, outputs, folder=None, files=None, label=None, **marks):
    """`files` are written into `folder`, where the model is taken to lie."""
    for name, content in (files or {}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    reader = SampleReader([], specs_of(feeds), {}, folder and str(folder / "model.onnx"))
    examples = [Example(feeds, list(outputs.values()), label)]
    return Clues(
        specs_of(feeds), specs_of(outputs, **marks), reader.files, lambda places: examples * (0 in places), list
    )


def loss_of(task, feeds, own, other, measure=LOSS):
    decoded = [task.keep_decoded(feeds, list(outputs.values())) for outputs in (own, other)]
    return worst_ratio(np.stack([task.terms(*decoded)[measure]]))


def score_of(task, feeds, outputs, label):
    [metric] = task.metrics.values()
    decoded = task.keep_decoded(feeds, list(outputs.values()))
    return metric.score_all(np.stack([metric.tally(*task.for_metric(decoded, np.asarray(label)))]))
