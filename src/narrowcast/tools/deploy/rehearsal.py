"""Running a deployment for a short while, which shows what timing its stages one by one cannot."""

from __future__ import annotations

import itertools
from functools import partial

import numpy as np

from narrowcast.data.feeds import Feeds
from narrowcast.measure.timing import Step
from narrowcast.tools.deploy.deployment import Deployment
from narrowcast.tools.deploy.pipeline import Site
from narrowcast.tools.deploy.runner import DeployedRunner

# A shared machine's speed wanders over seconds, so fewer would not do.
_MOST_SECONDS = 20.0
_ENOUGH_MICRO_BATCHES = 2000
_LEAST_FOR_A_DEVICE = 4


def rehearse(deployment: Deployment, site: Site, feeds: Feeds, expected_milliseconds: float) -> float:
    """The mean milliseconds from one micro-batch's outputs to the next one's, while there is always work."""
    least = _LEAST_FOR_A_DEVICE * deployment.replicas * len(deployment.stages)
    seconds = min(_ENOUGH_MICRO_BATCHES * expected_milliseconds / 1000, _MOST_SECONDS)
    with DeployedRunner(deployment, site) as runner:
        outputs = runner.stream(itertools.repeat(feeds))
        gaps = Step(runner, partial(next, outputs))._time_calls([{}], least, least, seconds)
    return 1000 * float(np.mean(gaps))
