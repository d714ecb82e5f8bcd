"""What the verdict holds for: the shapes and streams that were checked, and the calls that were timed."""

from __future__ import annotations

import math
from collections.abc import Sequence

from narrowcast.data.drivers.decoder import TOKENS
from narrowcast.data.drivers.script import KEPT, SCORED, WITH_TEXT
from narrowcast.data.feeds import Feeds
from narrowcast.data.samples import Samples, real_tokens
from narrowcast.measure.quality import Quality
from narrowcast.store.report import Coverage, finite


def describe_coverage(
    samples: Samples, final: Quality | None, timed: Sequence[Feeds], is_fitted: bool = False
) -> Coverage:
    """`timed` is empty if nothing was. The original model has no `final` check, and needs none."""
    spans = samples.own_shapes if is_fitted else samples.shapes  # beyond its samples, a fit may exceed the budget
    spans = {name: span for name, span in spans.items() if name not in (SCORED, WITH_TEXT)}
    shapes = {name: {"from": least, "to": list(greatest)} for name, (least, greatest) in spans.items()}
    for name in samples.stacker.batched if samples.stacker else ():
        assert samples.stacker is not None
        shapes[name]["to"][0] = max(shapes[name]["to"][0], samples.stacker.rows)
    data = [name for name in shapes if name not in samples.state]
    main = TOKENS if TOKENS in shapes else max(data, key=lambda name: math.prod(shapes[name]["to"]), default=None)
    sentences = []
    if final and main:
        least, greatest = _shape_text(shapes[main]["from"]), _shape_text(shapes[main]["to"])
        span = f"at {least}" if least == greatest else f"from {least} to {greatest}"
        fed = ", ".join(f"{output} fed back as {name}" for name, output in samples.state.items())
        stream = f", and over {samples.steps} calls with {fed}" if fed else ""
        sentences.append(f"The loss was checked with {main} {span}{stream}.")
    if timed and (kept := int(timed[0].get(KEPT, 0))):
        steps = int(timed[0][SCORED]) - 1
        prompt = timed[0][TOKENS].size - kept - steps
        sentences.append(f"The speed is that of reading {prompt} tokens and writing {steps}, after {kept}.")
    elif main and timed and main in timed[0]:
        sentences.append(_speed_text(main, timed))
    checks = [{"where": risk.where, "loss": finite(risk.loss)} for risk in (final.risks if final else ())]
    return Coverage(
        shapes=shapes, state=dict(samples.state), steps=samples.steps, checks=checks, text=" ".join(sentences)
    )


def _speed_text(main: str, calls: Sequence[Feeds]) -> str:
    shapes = sorted((call[main].shape for call in calls), key=math.prod)
    least, greatest = _shape_text(shapes[0]), _shape_text(shapes[-1])
    if len(calls) == 1:
        return f"The speed was measured with {main} at {least}."
    span = f"at {least}" if least == greatest else f"from {least} to {greatest}"
    real = [real_tokens(call) or 0 for call in calls]
    padding = f" and {min(real)} to {max(real)} real tokens" if least == greatest and min(real) < max(real) else ""
    return f"The speed is the mean of {len(calls)} calls, with {main} {span}{padding}."


def _shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "one value"
