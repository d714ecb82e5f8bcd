import narrowcast

from graphs import error_energy, normal, parse, run


def test_an_int8_convolution_keeps_its_bias_in_a_graph_that_reads_its_batch_size(target, tmp_path):
    model = parse(
        """g (float[n, 3, 16, 16] x) => (float[n, 16, 16, 16] y, float[n, 8] ones) {
            batch = Shape <end = 1> (x)
            sizes = Concat <axis = 0> (batch, eight)
            ones = Expand(one, sizes)
            first = Conv <pads = [1, 1, 1, 1]> (x, w1, b)
            lit = Relu(first)
            y = Conv(lit, w2, b)
        }""",
        **{"w1": normal(16, 3, 3, 3, scale=0.2), "w2": normal(16, 16, 1, 1), "b": normal(16), "eight": [8], "one": 1.0},
    )
    feeds = [{"x": normal(2, 3, 16, 16, seed=seed)} for seed in range(8)]
    narrowcast.convert(model, "int8", file := tmp_path / "int8.onnx", feeds, target.name)
    with target.runtime.open(file, target.capabilities.float_options, 1) as runner:
        assert error_energy(run(model, feeds[0])[:1], runner(feeds[0])[:1]) < 0.005
