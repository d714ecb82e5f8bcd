"""Small random graphs of the ops that are quantized, and the error that rounding should leave in their result."""

from dataclasses import dataclass, field

import numpy as np
import onnx
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from graphs import normal, parse, run


@dataclass
class Step:
    result: str
    inputs: list[str]
    gain: float = 1.0
    """What the op does to the variance of independent noise in its inputs."""
    weight: np.ndarray | None = None
    """[output channels, the weights of each]."""


@dataclass
class RandomGraph:
    shape: list[int]
    seed: int
    lines: list[str] = field(default_factory=list)
    constants: dict = field(default_factory=dict, repr=False)
    steps: list[Step] = field(default_factory=list, repr=False)

    def constant(self, array):
        self.constants[name := f"c{len(self.constants)}"] = array
        return name

    def weights(self, *shape, fan_in):
        return normal(*shape, seed=(self.seed, len(self.constants)), scale=fan_in**-0.5)

    def add(self, op, inputs, constants=(), gain=1.0, weight=None):
        result = f"t{len(self.steps)}"
        self.lines.append(f"{result} = {op}({', '.join([*inputs, *map(self.constant, constants)])})")
        gain = gain if weight is None else np.square(weight).sum(axis=1).mean()
        self.steps.append(Step(result, inputs, gain, weight))
        return result

    def model(self, in_a_branch=False):
        free, body = ", ".join("?" * len(self.shape)), " ".join(self.lines)
        last = self.steps[-1].result
        if in_a_branch:  # on a condition that always holds, but that nothing can fold
            body = f"""top = ReduceMax<keepdims = 0>(x)  holds = Equal(top, top)
                y = If(holds) <then_branch = a () => (float[{free}] {last}) {{ {body} }},
                               else_branch = b () => (float[{free}] other) {{ other = Neg(x) }}>"""
        else:
            body += f" y = Identity({last})"
        return parse(f"g (float{self.shape} x) => (float[{free}] y) {{ {body} }}", **self.constants)

    def noise(self, feed, of_tensor, of_weights):
        """The variance of the result's error, if every tensor and every weight is rounded with the given variance."""
        model, names = self.model(), [step.result for step in self.steps]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        values = {"x": feed["x"], **dict(zip(names, run(model, feed)[1:], strict=True))}
        variance = {"x": of_tensor(values["x"])}
        for step in self.steps:
            own = of_tensor(values[step.result])
            if step.weight is not None:
                own += np.square(values[step.inputs[0]]).mean() * step.weight.shape[1] * of_weights(step.weight)
            variance[step.result] = step.gain * sum(variance[name] for name in step.inputs) + own
        return variance[names[-1]]


def _dense(draw, graph, x, width, outputs):
    weight, bias = graph.weights(outputs, width, fan_in=width), graph.weights(outputs, fan_in=4)
    if draw(st.booleans()):
        product = graph.add("MatMul", [x], [weight.T], weight=weight)
        return graph.add("Add", [product], [bias]) if draw(st.booleans()) else product
    transposed, alpha = draw(st.booleans()), draw(st.sampled_from([1.0, -0.5]))
    constants = [weight if transposed else weight.T, bias][: draw(st.integers(1, 2))]
    op = f"Gemm<transB = {int(transposed)}, alpha = {alpha}, beta = {draw(st.sampled_from([1.0, 2.0]))}>"
    return graph.add(op, [x], constants, weight=alpha * weight)


def _convolution(draw, graph, x, width, outputs):
    groups = draw(st.sampled_from([g for g in (1, 2, width) if width % g == outputs % g == 0]))
    size, dilation, transposed = draw(st.sampled_from([1, 3])), draw(st.integers(1, 2)), draw(st.integers(0, 3)) == 3
    filters = graph.weights(outputs, width // groups, size, size, fan_in=width // groups * size**2)
    stored = filters
    if transposed:
        stored = filters.reshape(groups, -1, *filters.shape[1:]).swapaxes(1, 2).reshape(width, -1, size, size)
    settings = f"group = {groups}, dilations = {[dilation] * 2}, pads = {[dilation * (size // 2)] * 4}"
    constants = [stored, graph.weights(outputs, fan_in=4)][: draw(st.integers(1, 2))]
    op = f"{'ConvTranspose' if transposed else 'Conv'}<{settings}>"
    return graph.add(op, [x], constants, weight=filters.reshape(outputs, -1))


@st.composite
def random_graphs(draw, of_images=None):
    widths, images = st.sampled_from([4, 6, 16, 33]), draw(st.booleans() if of_images is None else of_images)
    x, width = "x", draw(widths)
    graph = RandomGraph([2, width, 7, 6] if images else [48, width], draw(st.integers(0, 99)))
    layer = _convolution if images else _dense
    followers = ["", "Relu", "Clip", "norm", "residual", "join", *(["MaxPool", "AveragePool"] * images)]
    for _ in range(draw(st.integers(1, 3))):
        follower = draw(st.sampled_from(followers))
        before, inputs, width = x, width, width if follower == "residual" else draw(widths)
        x = layer(draw, graph, before, inputs, width)
        if follower == "Relu":
            x = graph.add("Relu", [x])
        elif follower == "Clip":
            x = graph.add("Clip", [x], [-0.5, 2.0])
        elif follower == "norm":
            gain = np.linspace(-1.5, 1.4, width)
            x = graph.add("BatchNormalization", [x], [gain, gain / 3, gain / 5, np.ones(width)], np.square(gain).mean())
        elif follower == "residual":
            x = graph.add("Add", [x, before])
        elif follower == "join":
            x, width = (
                graph.add("Concat<axis = 1>", [x, layer(draw, graph, before, inputs, width)], gain=0.5),
                2 * width,
            )
        elif follower:
            x = graph.add(f"{follower}<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>", [x])
    return graph


SEEDED = settings(
    derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)

# The prediction takes all errors as independent, and counts more roundings than any form makes.
MARGIN = 3


def float_noise(mantissa_bits):
    def noise(array):
        return np.square(array).mean() * 4.0**-mantissa_bits / 12

    return noise, noise


def assert_within(runner, graph, feed, noise):
    (wanted,), (got,) = run(graph.model(), feed), runner(feed)
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    assert np.square(got - wanted).mean() <= MARGIN * graph.noise(feed, *noise)
