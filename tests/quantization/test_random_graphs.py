"""Every format, on every target, gives a valid file that is as close as its rounding allows."""

import re

import numpy as np
import onnx
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from narrowcast.formats.format import Format
from narrowcast.quantization.plan import BF16_KERNELS

from building import ORT, Calibrated
from converting import converter
from graphs import normal
from random_graphs import SEEDED, assert_within, float_noise, random_graphs

converted = pytest.fixture(converter)


def integer_noise(levels):
    """A uniform error over one step: of a tensor's whole range, and of each output channel's largest weight."""
    return (
        lambda tensor: ((max(tensor.max(), 0) - min(tensor.min(), 0)) / 254) ** 2 / 12,
        lambda weight: np.square(np.abs(weight).max(axis=1) / levels).mean() / 12,
    )


@SEEDED
@given(graph=random_graphs(), in_a_branch=st.booleans(), methods=st.booleans())
def test_each_recipe(target, tmp_path_factory, graph, in_a_branch, methods):
    feeds = [{"x": normal(*graph.shape, seed=seed)} for seed in range(2)]
    calibrated = Calibrated(graph.model(in_a_branch), feeds, tmp_path_factory.mktemp("graph"))
    feed = feeds[0]
    # int8 beside bf16 is two formats at once, and is in the targets' own tests.
    alone = [recipe for recipe in target.capabilities.recipes(target.runtime.features) if recipe.family == BF16_KERNELS]
    for recipe in dict.fromkeys([*target.capabilities.recipes(target.runtime.features - {BF16_KERNELS}), *alone]):
        if recipe.note or recipe.weights:  # the first differ in attention alone, and the others have their own test
            continue
        plan = calibrated.plan(target, recipe, clip=False, **dict.fromkeys(("smooth", "centre", "equalize"), methods))
        file = calibrated.build(target, plan)
        onnx.checker.check_model(file, full_check=True)
        levels = [
            choice.format.limits[1]
            for site, choice in plan.choices
            if site.role == "weight" and choice.format.is_integer
        ]
        noise = integer_noise(min(levels)) if levels else float_noise(7 if plan.asks_for_bf16 else 19)
        assert_within(target.runtime.open(file, dict(plan.options), 1), graph, feed, noise)


def noise_of(format):
    if format.is_integer:  # a kernel may round the input of weights in groups, to signed bytes
        of_bytes, of_weights = integer_noise(7 if format.bits == 4 else 127)
        return lambda tensor: of_bytes(tensor) * (4 if format.in_groups else 2.0**-14), of_weights
    of_tensor, of_weights = float_noise(format.float_type.mantissa_bits)
    return (integer_noise(127)[0] if format.in_groups and not format.dynamic else of_tensor), of_weights


@pytest.mark.parametrize(
    "dt",
    ["int4/g16", "uint4/g32", "int8/gall", "mxfp4", "mxfp8/dynamic", "fp8_e4m3", "fp8_e5m2", "int16"],
)
@settings(SEEDED, max_examples=6)
@given(data=st.data(), in_a_branch=st.booleans(), standard=st.booleans())
def test_each_format(converted, target, dt, data, in_a_branch, standard):
    if target.capabilities.scaled_refusal(format := Format.parse(dt)):
        pytest.skip("the runtime would not run it as written")
    graph = data.draw(random_graphs(st.just(False) if format.in_groups else st.booleans()))
    assume(any(re.search(r"MatMul|Gemm|Conv\b", line) for line in graph.lines))  # ConvTranspose takes int8 alone
    feeds = [{"x": normal(*graph.shape, seed=seed)} for seed in range(2)]
    # ONNX Runtime runs these standard files as they are.
    standard &= target is ORT and dt != "mxfp4"
    converted(graph.model(in_a_branch), dt, feeds, target=None if standard else target.name)
    assert dt in converted.report["formats"]
    options = converted.report["runtimes"][target.name]["runtime_options"]
    assert_within(target.runtime.open(converted.file, options, 1), graph, feeds[0], noise_of(format))
