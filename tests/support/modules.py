"""Small PyTorch modules, and ways to run them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn


def seeded(build, *arguments):
    torch.manual_seed(0)
    return build(*arguments).eval()


def tensors(count, *shape, seed=1):
    return list(torch.randn(count, *shape, generator=torch.Generator().manual_seed(seed)))


def perceptron():
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 48))


class Residual(nn.Module):
    """With a batch norm to fold, ops that write in place, groups, and a layer that is called twice."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16)
        self.block = nn.Conv2d(16, 16, 3, padding="same", groups=2)
        self.along = nn.utils.parametrizations.weight_norm(nn.Conv1d(16, 8, 3, stride=2))
        self.matrix = nn.Parameter(torch.randn(8, 40))
        self.norm.running_mean.normal_(), self.norm.running_var.uniform_(0.5, 2), self.norm.weight.data.uniform_(1, 2)

    def forward(self, image):
        x = self.norm(self.stem(image)).relu_()
        x += self.block(x)
        return self.along(self.block(x).flatten(2)).mean(2) @ self.matrix


@dataclass
class Answer:
    states: torch.Tensor
    extras: tuple


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(100, 32)
        self.block = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)

    def forward(self, tokens, labels=None, *, mask=None, gain=1.0):
        states = self.block(self.words(tokens), src_key_padding_mask=mask == 0) * gain
        return Answer(states, (states.mean(1), None))


def sentences(count, batch=1, seed=0):
    random = np.random.default_rng(seed)
    lengths = random.integers(3, 12, count)
    return [
        {
            "mask": torch.tensor([[1] * (length - 1) + [0]] * batch),
            "tokens": torch.from_numpy(random.integers(0, 100, (batch, length))),
            "labels": torch.zeros(batch),
        }
        for length in lengths
    ]


def error(wanted, found):
    """Error energy over signal energy."""
    wanted, found = (np.asarray(x.detach() if torch.is_tensor(x) else x, np.float64) for x in (wanted, found))
    assert wanted.shape == found.shape
    return np.sum((found - wanted) ** 2) / np.sum(wanted**2)
