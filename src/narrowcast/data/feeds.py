"""What a model is called with. Workers import this, so it imports little."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

Feeds = Mapping[str, np.ndarray]

Run = Callable[[Feeds], list[np.ndarray]]

OpenFile = Callable[[Path], AbstractContextManager[Run]]
